"""Tells the file formats apart, and opens a file with the reader of its format."""

from collections.abc import Collection
from importlib.util import find_spec
from itertools import chain

from jaggraph._dataset.reader import FileReader, TextOptions, naming
from jaggraph._errors import DataError, needs_extra
from jaggraph._files.location import File
from jaggraph._formats.csv import CODECS, CsvReader
from jaggraph._formats.parquet import ParquetReader

SUFFIXES = {
    "Parquet": (".parquet", ".parq", ".pq", ".pqt"),
    "ROOT": (".root",),
    "Arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "HDF5": (".h5", ".hdf5", ".hdf", ".he5"),
    "XYZ": (".xyz", ".extxyz"),
    "CSV": tuple(base + end for base in (".csv", ".tsv") for end in ("", *(f".{each}" for each in CODECS))),
}
EXTRAS = {"ROOT": ("uproot", "root"), "HDF5": ("h5py", "hdf5"), "XYZ": ("ase", "xyz")}  # module, extra
_STARTS = {
    "Parquet": (b"PAR1", b"PARE"),
    "ROOT": (b"root\0",),
    "Arrow": (b"ARROW1", b"\xff\xff\xff\xff"),
    "HDF5": (b"\x89HDF\r\n\x1a\n",),
}


def format_by_name(file: File) -> str | None:
    name = file.name.removesuffix(f":{file.tree}").lower()
    return next((kind for kind, suffixes in SUFFIXES.items() if name.endswith(suffixes)), None)


def stem(file: File) -> str:
    """A file's name without its folders and the suffixes of its format."""
    name = file.name.removesuffix(f":{file.tree}").rpartition("/")[2]
    return next((name[: -len(end)] for end in chain(*SUFFIXES.values()) if name.lower().endswith(end)), name)


def format_by_start(file: File) -> str | None:
    head = file.head(8)
    return next((kind for kind, starts in _STARTS.items() if head.startswith(starts)), None)


def open_file(
    file: File, wanted: Collection[str] | None = None, options: TextOptions | None = None
) -> FileReader:
    """Reads the schema and row groups of `file`. `wanted` names the columns to be read; `None` means all."""
    with naming(file):
        kind, named = format_by_start(file), format_by_name(file)
    options = options or TextOptions()
    if named is None and options.csv is not None:
        named = "CSV"
    if not file.size:
        raise DataError(f"{file.name} is cut short: it has no bytes. Copy or write it again.")
    # An HDF5 file may begin with a block of the user's own, as MATLAB's do.
    if kind is None and named not in ("HDF5", "XYZ", "CSV"):
        expected = (
            "an Arrow IPC" if named == "Arrow" else f"a {named or 'Parquet, ROOT, Arrow, HDF5, XYZ or CSV'}"
        )
        old = " If it is a legacy stream or Feather 1, write it again with pyarrow." * (named == "Arrow")
        other = "" if named else ' If it is CSV, say so: {"files": FILES, "csv": {}}.'
        raise DataError(f"{file.name} is not {expected} file. Leave it out of the source.{old}{other}")
    if file.tree is not None and kind != "ROOT":
        raise DataError(f"{file.name} is not a ROOT file, so it has no trees. Name the file alone.")
    if kind == "Parquet":
        return ParquetReader(file, wanted)
    if kind is None and named == "CSV":
        return CsvReader(file, wanted, options)
    # The other readers are imported here, because their libraries are optional or slow to import.
    if kind == "Arrow":
        from jaggraph._formats.ipc import IpcReader

        return IpcReader(file, wanted)
    kind = kind or named
    module, extra = EXTRAS[str(kind)]
    if find_spec(module) is None:
        raise DataError(needs_extra(f"Reading {file.name}", extra))
    if kind == "XYZ":
        from jaggraph._formats.xyz import XyzReader

        return XyzReader(file, wanted, options)
    if kind == "HDF5":
        from jaggraph._formats.hdf5 import Hdf5Reader

        return Hdf5Reader(file, wanted)
    from jaggraph._formats.rntuple import NTupleReader
    from jaggraph._formats.root_file import is_ttree, open_tree
    from jaggraph._formats.ttree import TreeReader

    with naming(file):
        tree = open_tree(file).tree
    return (TreeReader if is_ttree(tree) else NTupleReader)(file, wanted)
