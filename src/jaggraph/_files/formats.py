"""The table of file formats. To add a format, write its reader and give it a row here.

Everything that depends on a file's format reads this table: listing a folder, opening a file, `file()`, and
the messages that name the formats.
"""

import re
from collections.abc import Callable
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, NamedTuple

from jaggraph._errors import needs_extra

MAGIC_BYTES = 8  # the longest `magic`
CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}  # pyarrow's name for each suffix
# It begins with a letter, since the number in `run.12` or `mass_0.5` tells the file from others.
_ANY_SUFFIX = re.compile(rf"(?<=.)\.[a-z][a-z0-9]*(\.({'|'.join(CODECS)}|xz))?$", re.IGNORECASE)


class Extra(NamedTuple):
    """An optional dependency: the module to import, and the extra of ours that installs it."""

    module: str
    name: str


class Format(NamedTuple):
    """One file format.

    Attributes:
        name: For messages.
        suffixes: In lower case, with their dots.
        magic: The bytes that a file can begin with. A format without any is known by its suffix alone.
        open: `open(file, wanted, options)` gives a `FileReader`: see `_dataset/reader.py`.
        extra: What must be installed to read it.
        is_read_whole: Whether opening a file reads all of it, as to find the types of a text's columns.
        has_trees: Whether a source can name a part of a file, as in `a.root:Events`.
        may_lack_magic: Whether the magic may come later, so that the suffix is enough to try the reader.
        trusts_suffix: Whether listing a folder takes the suffix for proof, which saves a request for each
            file. Otherwise what a file begins with counts first.
        if_not_it: The message for a file that has the suffix but not the magic, if more is to be said.
        rank: A folder's data are its files of the lowest rank. Formats in which people also keep notes and
            side products, such as JSON, have a higher one than 0.
    """

    name: str
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...]
    open: Callable[..., Any]
    extra: Extra | None = None
    is_read_whole: bool = False
    has_trees: bool = False
    may_lack_magic: bool = False
    trusts_suffix: bool = False
    if_not_it: str | None = None
    rank: int = 0

    def missing_extra(self, action: str) -> str | None:
        """If the format's library is not installed, the message for an `action` such as "Reading a.root"."""
        if self.extra is None or find_spec(self.extra.module) is not None:
            return None
        return needs_extra(action, self.extra.name)


def _plug_in(name: str) -> Callable[..., Any]:
    """Imports a reader when it is first called, because its library may be absent or slow to import."""

    def open_file(*args: Any) -> Any:
        return resolve_name(f"jaggraph._formats.{name}")(*args)

    return open_file


def _also_compressed(*suffixes: str) -> tuple[str, ...]:
    return (*suffixes, *_compressed(*suffixes))


def _compressed(*suffixes: str) -> tuple[str, ...]:
    return tuple(f"{suffix}.{codec}" for suffix in suffixes for codec in CODECS)


def _converted(name: str, suffixes: tuple[str, ...], reader: str, rank: int = 1) -> Format:
    """A format that is read through `_formats/converted.py`."""
    return Format(name, suffixes, (), _plug_in(reader), is_read_whole=True, rank=rank)


_ROWS = [
    Format(
        "Parquet",
        (".parquet", ".parq", ".pq", ".pqt"),
        (b"PAR1", b"PARE"),
        _plug_in("parquet:ParquetReader"),
        trusts_suffix=True,
    ),
    Format(
        "ROOT",
        (".root",),
        (b"root\0",),
        _plug_in("root:open_root"),
        Extra("uproot", "root"),
        has_trees=True,
    ),
    Format(
        "Arrow",
        (".arrow", ".arrows", ".feather", ".ipc"),
        (b"ARROW1", b"\xff\xff\xff\xff"),
        _plug_in("ipc:IpcReader"),
        if_not_it="is not an Arrow IPC file. Leave it out of the source. If it is a legacy stream or "
        "Feather 1, write it again with pyarrow.",
    ),
    Format(
        "HDF5",
        (".h5", ".hdf5", ".hdf", ".he5"),
        (b"\x89HDF\r\n\x1a\n",),
        _plug_in("hdf5:Hdf5Reader"),
        Extra("h5py", "hdf5"),
        may_lack_magic=True,  # A block of the user's own may come first, as in MATLAB's files.
    ),
    Format(
        "XYZ",
        (".xyz", ".extxyz"),
        (),
        _plug_in("xyz:XyzReader"),
        Extra("ase", "xyz"),
        is_read_whole=True,
    ),
    Format(
        "CSV",
        _also_compressed(".csv", ".tsv"),
        (),
        _plug_in("csv:CsvReader"),
        is_read_whole=True,
        trusts_suffix=True,
    ),
    _converted("NPZ", (".npz",), "numpy_arrays:NumpyReader"),
    _converted("NPY", (".npy",), "numpy_arrays:NumpyReader"),
    _converted("JSON lines", _also_compressed(".jsonl", ".ndjson"), "json_lines:JsonLinesReader"),
    _converted("JSON", _also_compressed(".json"), "json_lines:JsonLinesReader", rank=2),  # as Spark writes it
    _converted("compressed XYZ", _compressed(".xyz", ".extxyz"), "xyz:CompressedXyzReader")._replace(
        extra=Extra("ase", "xyz")
    ),
]
FORMATS = {row.name: row for row in _ROWS}
BY_FUNCTION = _converted("any", (), "converted:FunctionReader")  # for the files of a `Source` with a `reader`


def format_by_suffix(name: str) -> Format | None:
    return next((row for row in FORMATS.values() if name.lower().endswith(row.suffixes)), None)


def format_by_magic(head: bytes) -> Format | None:
    return next((row for row in FORMATS.values() if head.startswith(row.magic)), None)


def codec_of(name: str) -> str | None:
    """pyarrow's name for how a file is compressed, going by its last suffix."""
    return CODECS.get(name.lower().rpartition(".")[2])


def all_suffixes() -> list[str]:
    return [suffix for row in FORMATS.values() for suffix in row.suffixes]


def without_suffix(name: str, of_any_format: bool = False) -> str:
    """A file's name less the suffix of its format: `a` for `a.csv.gz`."""
    for suffix in all_suffixes():
        if name.lower().endswith(suffix):
            return name[: -len(suffix)]
    return _ANY_SUFFIX.sub("", name) if of_any_format else name


def format_names() -> str:
    """The formats of rank 0, as in "Parquet, ROOT or CSV"."""
    *names, last = [row.name for row in FORMATS.values() if row.rank == 0]
    return f"{', '.join(names)} or {last}"
