"""Writes tables of predictions as Parquet, ROOT or HDF5. A stamp says what a file was made from."""

import io
import math
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import accumulate, chain, product
from pathlib import Path
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaggraph._dataset.schema import is_list
from jaggraph._expressions.buffers import innermost, sizes_of
from jaggraph._files.formats import FORMATS
from jaggraph._formats.arrow_arrays import field_in, list_lengths

VERSIONS = {"Parquet": 1, "HDF5": 1, "ROOT": 2}
PASSED = "passed"
TREE = "Events"
_VERSION_KEY = "jaggraph.predictions"
_STAMP_KEYS = ("jaggraph.made_from", "jaggraph.checks")
_NOT_IN_BRANCHES = re.compile(r"[/:\[\]\0]")  # ROOT takes these for a branch's type, leaves and shape


class Stamp(NamedTuple):
    """What an output says of how it was made. `finished.py` writes and reads the two texts."""

    made_from: str | None
    checks: str | None


def format_of(name: str) -> str:
    """The format that an output's suffix asks for."""
    for kind in ("ROOT", "HDF5"):
        if name.lower().endswith(FORMATS[kind].suffixes):
            if message := FORMATS[kind].missing_extra(f"Writing {name}"):
                raise ValueError(message)
            return kind
    return "Parquet"


def write_tables(
    kind: str, tables: Iterator[Any], copies: Collection[str], stamp: Stamp | None, file: Any
) -> None:
    """Writes one or more tables of one schema. `copies` names the columns that are the input's."""
    first = next(tables)
    metadata = {_VERSION_KEY: str(VERSIONS[kind])}
    if stamp:
        metadata |= dict(zip(_STAMP_KEYS, map(str, stamp), strict=True))
    if kind == "Parquet":
        with pq.ParquetWriter(file, first.schema.with_metadata(metadata), compression="zstd") as writer:
            for table in chain([first], tables):
                writer.write_table(table)
        return
    columns = (_flat_columns(kind, table, copies) for table in chain([first], tables))
    # Both libraries go back and forth in the file, which an object store does not allow.
    with tempfile.TemporaryDirectory() as folder:
        (_write_root if kind == "ROOT" else _write_hdf5)(columns, metadata, path := Path(folder, "output"))
        with path.open("rb") as written:
            shutil.copyfileobj(written, file)


def check_copies(kind: str, table: Any) -> None:
    """Raises if the format cannot hold some rows of the input's columns."""
    if kind != "Parquet":
        _flat_columns(kind, table, table.column_names)


def read_stamp(kind: str, file: Any) -> Stamp:
    """Raises if the file is cut short."""
    if kind == "Parquet":
        metadata = pq.read_metadata(file).metadata or {}
        return Stamp(*(metadata.get(key.encode(), b"").decode() or None for key in _STAMP_KEYS))
    if kind == "ROOT":
        import uproot

        size = file.seek(0, io.SEEK_END)
        with uproot.open(file) as root:
            if size < root.file.fEND:
                raise OSError(f"it has {size:,} of its {root.file.fEND:,} bytes")
            keys = [key.replace(".", "_") for key in _STAMP_KEYS]
            return Stamp(*(str(root[key]) if key in root else None for key in keys))
    import h5py

    with h5py.File(file, "r") as root:
        return Stamp(*map(root.attrs.get, _STAMP_KEYS))


def _flat_columns(kind: str, table: Any, copies: Collection[str]) -> dict[str, ak.Array]:
    """The columns without structs and nulls, and with at most one level of lists whose length varies."""
    columns: list[tuple[str, ak.Array]] = []
    for top in table.column_names:
        is_output = top not in (*copies, PASSED)
        for path in _paths(table[top].type):
            name = ".".join((top, *path))
            try:
                column = ak.Array(
                    _filled(field_in(table[top].combine_chunks(), path), is_output, may_vary=True)
                )
            except TypeError as error:
                raise _cannot_hold(kind, name, str(error)) from None
            columns += _branches(name, column) if kind == "ROOT" else [(name, column)]
    _check_names(kind, [name for name, _ in columns])
    return dict(columns)


def _branches(name: str, column: ak.Array) -> list[tuple[str, ak.Array]]:
    """A column as branches that `TTree::Draw` and `RDataFrame` read."""
    name = name.replace(".", "_")
    if _is_text(column):
        return [(name, column)]
    if innermost(column).dtype in (np.int8, np.uint8):  # which ROOT takes for text
        column = ak.values_astype(column, np.int32)
    first, *inner = sizes_of(column) or [0]
    if first is not None or not inner:
        return [(name, column)]
    # RDataFrame crashes on a branch such as `scores[n][3]`.
    places = product(*(range(size or 0) for size in inner))
    return [("_".join([name, *map(str, place)]), column[:, :, *place]) for place in places]


def _check_names(kind: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f'PredictionWriter: two columns would be called "{name}". Leave one out.')
        if kind == "ROOT" and (mark := _NOT_IN_BRANCHES.search(name)):
            raise _cannot_hold(kind, name, f"the name of a branch cannot have {mark[0]!r}")
        # In HDF5, "dE/dx" is the dataset "dx" in the group "dE".
        parts = name.split("/")
        if {"", "."}.intersection(parts) or "\0" in name:
            raise _cannot_hold(kind, name, "that is no name of a dataset")
        if groups := set(accumulate(parts[:-1], "{}/{}".format)).intersection(names):
            raise _cannot_hold(kind, name, f'it needs a group "{min(groups)}", and that is a column too')


def _cannot_hold(kind: str, name: str, reason: str) -> ValueError:
    return ValueError(
        f'PredictionWriter: {kind} cannot hold "{name}": {reason}. Leave it out, or write Parquet.'
    )


def _paths(kind: Any) -> Iterator[tuple[str, ...]]:
    """The fields that lead to each leaf."""
    if pa.types.is_struct(kind):
        yield from ((each.name, *path) for each in kind for path in _paths(each.type))
    else:
        yield from _paths(kind.value_type) if is_list(kind) else [()]


def _filled(array: Any, is_output: bool, may_vary: bool) -> Any:
    """A layout with NaN, -1, empty text or an empty list in place of each null."""
    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        # A null list gives as many null items.
        places = np.arange(len(array) * kind.list_size) + array.offset * kind.list_size
        null = array.is_null().to_numpy(zero_copy_only=False).repeat(kind.list_size)
        items = _filled(array.values.take(pa.array(places, mask=null)), is_output, may_vary=False)
        return ak.contents.RegularArray(items, kind.list_size, len(array))
    if is_list(kind):
        if not may_vary:
            raise TypeError("it has lists within lists")
        return ak.unflatten(_filled(array.flatten(), is_output, may_vary=False), list_lengths(array)).layout
    if pa.types.is_floating(kind) or pa.types.is_null(kind):
        array = array.cast(pa.float64() if kind == pa.float64() else pa.float32()).fill_null(math.nan)
    elif pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_temporal(kind):
        if pa.types.is_temporal(kind):
            array = array.view(pa.int64() if kind.bit_width == 64 else pa.int32())
        elif is_output and not pa.types.is_signed_integer(kind):
            array = array.cast(pa.int8() if pa.types.is_boolean(kind) else pa.int64())
        if array.null_count and not pa.types.is_signed_integer(array.type):
            raise TypeError(f"it has a null, and its type ({kind}) has no -1")
        array = array.fill_null(-1) if array.null_count else array
    elif may_vary and kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return ak.drop_none(ak.from_arrow(_as_text(array))).layout
    else:
        raise TypeError(f"it has {'' if may_vary else 'lists of '}{kind}")
    return ak.contents.NumpyArray(array.to_numpy(zero_copy_only=False))


def _as_text(array: Any) -> Any:
    with suppress(pa.ArrowInvalid):
        text = array.cast(pa.large_string()).fill_null("")
        if not pc.match_substring(text, "\0").true_count:
            return text
    raise TypeError("it has bytes that are not text")


def _write_root(tables: Iterator[dict[str, ak.Array]], metadata: dict[str, str], path: Path) -> None:
    import uproot

    with uproot.recreate(path) as root:
        first = next(tables)
        for name in (name for name, each in first.items() if each.ndim > 1 and f"n{name}" in first):
            raise ValueError(
                f'PredictionWriter: ROOT counts "{name}" in a branch "n{name}". Leave that column out.'
            )
        types = {k: "string" if _is_text(each) else each.type.content for k, each in first.items()}
        tree = root.mktree(TREE, types)
        for columns in chain([first], tables):
            if len(columns["entry"]):
                tree.extend(columns)
        for key, text in metadata.items():
            root[key.replace(".", "_")] = text


def _write_hdf5(tables: Iterator[dict[str, ak.Array]], metadata: dict[str, str], path: Path) -> None:
    import h5py

    with h5py.File(path, "w") as root:
        root.attrs.update(metadata)
        for columns in tables:
            for name, column in columns.items():
                inner = None
                if _is_text(column):
                    values = np.array(column.to_list(), h5py.string_dtype())
                elif column.layout.is_list and not column.layout.is_regular:
                    items = ak.to_numpy(ak.flatten(column))
                    ends, inner = np.cumsum(ak.to_numpy(ak.num(column))), items.shape[1:]
                    values = np.empty(len(column), h5py.vlen_dtype(items.dtype))
                    for row, own in enumerate(np.split(items, ends)[:-1]):
                        values[row] = own.reshape(-1)
                else:
                    values = ak.to_numpy(column)
                if name not in root:
                    shape = values.shape[1:]
                    root.create_dataset(name, (0, *shape), values.dtype, maxshape=(None, *shape), chunks=True)
                    root[name].attrs.update({"item_shape": inner} if inner else {})
                start = len(dataset := root[name])
                dataset.resize(start + len(values), axis=0)
                if len(values):  # Assignment would take lists of one length for a matrix.
                    dataset.write_direct(np.ascontiguousarray(values), dest_sel=np.s_[start:])


def _is_text(column: ak.Array) -> bool:
    return bool(column.layout.parameter("__array__") == "string")
