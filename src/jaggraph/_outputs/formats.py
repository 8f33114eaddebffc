"""Writes tables of predictions as Parquet, ROOT or HDF5, and reads back the stamp of such a file.

Parquet takes the tables as they are. ROOT and HDF5 have no nulls and no structs, and at most one level of
lists whose length varies, so the tables are first made into flat columns.
"""

import io
import math
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaggraph.core import Array, field_in, format_by_suffix, is_list, list_lengths

PASSED = "passed"  # in a format without nulls, the column that says which events passed the cut

_COMPRESSION = re.compile(r"\.(gz|bz2|xz|zst)$", re.IGNORECASE)
# These are of formats that jaggraph does not read either.
_FOREIGN_SUFFIXES = (
    ".txt",
    ".json",
    ".jsonl",
    ".npy",
    ".npz",
    ".pt",
    ".pth",
    ".pkl",
    ".pickle",
    ".orc",
    ".avro",
)

_VERSIONS = {"Parquet": 1, "HDF5": 1, "ROOT": 2}  # of each format that is written
_VERSION_KEY = "jaggraph.predictions"
_STAMP_KEYS = ("jaggraph.made_from", "jaggraph.checks")  # in the order of the fields of `Stamp`
_TREE_NAME = "Events"
_NOT_IN_BRANCHES = re.compile(r"[/:\[\]\0]")  # ROOT takes these for a branch's type, leaves and shape
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


class Stamp(NamedTuple):
    """What an output says of how it was made. `finished.py` writes and reads the two texts."""

    made_from: str | None
    checks: str | None


def format_of(name: str) -> str:
    """The format that an output's suffix asks for. It is an error if its library is not installed."""
    row = format_by_suffix(name)
    if row is None or row.name not in _VERSIONS:
        return "Parquet"
    if message := row.missing_extra(f"Writing {name}"):
        raise ValueError(message)
    return row.name


def suffix_of_other_format(name: str) -> str | None:
    """The end of a name, if it promises a format that the writer does not write, such as ".csv.gz"."""
    uncompressed = _COMPRESSION.sub("", name)
    row = format_by_suffix(uncompressed)
    if row is None:
        is_other = uncompressed.lower().endswith(_FOREIGN_SUFFIXES)
    elif uncompressed == name:
        is_other = row.name not in _VERSIONS
    else:
        is_other = row.name != "Parquet"  # It compresses itself, so `a.parquet.gz` is a name in common use.
    return name[uncompressed.rindex(".") :] if is_other else None


def has_nulls(file_format: str) -> bool:
    return file_format == "Parquet"


def check_copies(file_format: str, table: Any) -> None:
    """Raises if the format cannot hold some rows of the input's columns."""
    if file_format != "Parquet":
        _flat_columns(file_format, table, copies=table.column_names)


def write_tables(
    file_format: str, tables: Iterator[Any], copies: Collection[str], stamp: Stamp | None, file: Any
) -> None:
    """Writes one or more tables of one schema. `copies` names the columns that are the input's."""
    metadata = {_VERSION_KEY: str(_VERSIONS[file_format])}
    if stamp is not None:
        for key, text in zip(_STAMP_KEYS, stamp, strict=True):
            metadata[key] = str(text)
    if file_format == "Parquet":
        _write_parquet(tables, metadata, file)
        return

    flat_tables = (_flat_columns(file_format, table, copies) for table in tables)
    # Both libraries go back and forth in the file, which an object store does not allow.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "output")
        if file_format == "ROOT":
            _write_root(flat_tables, metadata, path)
        else:
            _write_hdf5(flat_tables, metadata, path)
        with path.open("rb") as written:
            shutil.copyfileobj(written, file)


def read_stamp(file_format: str, file: Any) -> Stamp:
    """The stamp of an open file. It is an error, of the library's own type, if the file is cut short."""
    if file_format == "Parquet":
        return _read_parquet_stamp(file)
    if file_format == "ROOT":
        return _read_root_stamp(file)
    return _read_hdf5_stamp(file)


# Parquet


def _write_parquet(tables: Iterator[Any], metadata: dict[str, str], file: Any) -> None:
    first = next(tables)
    with pq.ParquetWriter(file, first.schema.with_metadata(metadata), compression="zstd") as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _read_parquet_stamp(file: Any) -> Stamp:
    metadata = pq.read_metadata(file).metadata or {}
    texts = [metadata.get(key.encode(), b"").decode() or None for key in _STAMP_KEYS]
    return Stamp(*texts)


# Flat columns, for ROOT and HDF5


def _flat_columns(file_format: str, table: Any, copies: Collection[str]) -> dict[str, ak.Array]:
    """The columns without structs and nulls, and with at most one level of lists whose length varies."""
    columns: list[tuple[str, ak.Array]] = []
    for column_name in table.column_names:
        array = table[column_name].combine_chunks()
        is_output = column_name not in copies and column_name != PASSED
        for fields in _leaf_fields(array.type):
            name = ".".join((column_name, *fields))
            try:
                column = ak.Array(_without_nulls(field_in(array, fields), is_output, is_in_list=False))
            except TypeError as error:
                raise _cannot_hold(file_format, name, str(error)) from None
            if file_format == "ROOT":
                columns += _branches(name, column)
            else:
                columns.append((name, column))
    _check_names(file_format, [name for name, _ in columns])
    return dict(columns)


def _leaf_fields(arrow_type: Any) -> Iterator[tuple[str, ...]]:
    """The fields that lead to each leaf of a type. A type without structs has one leaf, `()`."""
    if pa.types.is_struct(arrow_type):
        for field in arrow_type:
            for inner_fields in _leaf_fields(field.type):
                yield field.name, *inner_fields
    elif is_list(arrow_type):
        yield from _leaf_fields(arrow_type.value_type)
    else:
        yield ()


def _without_nulls(array: Any, is_output: bool, is_in_list: bool) -> Any:
    """An awkward layout with NaN, -1, empty text or an empty list in place of each null.

    It raises a `TypeError` with the reason if there is no such layout.
    """
    arrow_type = array.type
    if pa.types.is_fixed_size_list(arrow_type):
        items = _without_nulls(_fixed_size_items(array), is_output, is_in_list=True)
        return ak.contents.RegularArray(items, arrow_type.list_size, len(array))
    if is_list(arrow_type):
        if is_in_list:
            raise TypeError("it has lists within lists")
        items = _without_nulls(array.flatten(), is_output, is_in_list=True)
        return ak.unflatten(items, list_lengths(array)).layout
    if pa.types.is_floating(arrow_type) or pa.types.is_null(arrow_type):
        float_type = pa.float64() if arrow_type == pa.float64() else pa.float32()
        floats = array.cast(float_type).fill_null(math.nan)
        return ak.contents.NumpyArray(floats.to_numpy(zero_copy_only=False))
    if pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type) or pa.types.is_temporal(arrow_type):
        integers = _integers_without_nulls(array, is_output)
        return ak.contents.NumpyArray(integers.to_numpy(zero_copy_only=False))
    if is_in_list:
        raise TypeError(f"it has lists of {arrow_type}")
    if arrow_type in _TEXT_TYPES:
        return ak.drop_none(ak.from_arrow(_as_text(array))).layout
    raise TypeError(f"it has {arrow_type}")


def _fixed_size_items(lists: Any) -> Any:
    """The items of lists of a fixed size. A null list gives as many null items."""
    size = lists.type.list_size
    positions = lists.offset * size + np.arange(len(lists) * size)
    is_null = lists.is_null().to_numpy(zero_copy_only=False).repeat(size)
    return lists.values.take(pa.array(positions, mask=is_null))


def _integers_without_nulls(array: Any, is_output: bool) -> Any:
    """Integers, booleans or times with -1 for each null.

    An output always gets a signed type, as any event may be cut. A copied column keeps its own.
    """
    arrow_type = array.type
    if pa.types.is_temporal(arrow_type):
        array = array.view(pa.int64() if arrow_type.bit_width == 64 else pa.int32())
    elif is_output and not pa.types.is_signed_integer(arrow_type):
        array = array.cast(pa.int8() if pa.types.is_boolean(arrow_type) else pa.int64())
    if array.null_count == 0:
        return array
    if not pa.types.is_signed_integer(array.type):
        raise TypeError(f"it has a null, and its type ({arrow_type}) has no -1")
    return array.fill_null(-1)


def _as_text(array: Any) -> Any:
    """Text or bytes as UTF-8 without any NUL character, and empty for each null."""
    with suppress(pa.ArrowInvalid):
        text = array.cast(pa.large_string()).fill_null("")
        if pc.match_substring(text, "\0").true_count == 0:
            return text
    raise TypeError("it has bytes that are not text")


def _is_text(column: ak.Array) -> bool:
    return bool(column.layout.parameter("__array__") == "string")


def _varies_in_length(column: ak.Array) -> bool:
    """Whether each row of a column of numbers is a list of its own length."""
    return bool(column.layout.is_list and not column.layout.is_regular)


def _check_names(file_format: str, names: list[str]) -> None:
    """Raises if the format would merge two of the columns, or change the name of one."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f'PredictionWriter: two columns would be called "{name}". Leave one out.')
        if file_format == "ROOT":
            mark = _NOT_IN_BRANCHES.search(name)
            if mark:
                raise _cannot_hold(file_format, name, f"the name of a branch cannot have {mark[0]!r}")
        # In HDF5, "dE/dx" is the dataset "dx" in the group "dE".
        parts = name.split("/")
        if "" in parts or "." in parts or "\0" in name:
            raise _cannot_hold(file_format, name, "that is no name of a dataset")
        groups = {"/".join(parts[:depth]) for depth in range(1, len(parts))}
        if clashes := groups.intersection(names):
            reason = f'it needs a group "{min(clashes)}", and that is a column too'
            raise _cannot_hold(file_format, name, reason)


def _cannot_hold(file_format: str, name: str, reason: str) -> ValueError:
    return ValueError(
        f'PredictionWriter: {file_format} cannot hold "{name}": {reason}. Leave it out, or write Parquet.'
    )


# ROOT


def _root_name(name: str) -> str:
    return name.replace(".", "_")


def _branches(name: str, column: ak.Array) -> list[tuple[str, ak.Array]]:
    """A flat column as named branches that `TTree::Draw` and `RDataFrame` read."""
    name = _root_name(name)
    if _is_text(column):
        return [(name, column)]

    fixed_sizes = []
    item_type = column.type.content
    while not isinstance(item_type, ak.types.NumpyType):
        if isinstance(item_type, ak.types.RegularType):
            fixed_sizes.append(item_type.size)
        item_type = item_type.content
    if item_type.primitive in ("int8", "uint8"):  # which ROOT takes for text
        column = ak.values_astype(column, np.int32)
    if not (_varies_in_length(column) and fixed_sizes):
        return [(name, column)]

    # RDataFrame crashes on a branch such as `scores[n][3]`. It becomes `scores_0[n]` to `scores_2[n]`.
    branches = []
    for indices in product(*(range(size) for size in fixed_sizes)):
        suffix = "_".join(str(index) for index in indices)
        branches.append((f"{name}_{suffix}", column[:, :, *indices]))
    return branches


def _write_root(tables: Iterator[dict[str, ak.Array]], metadata: dict[str, str], path: Path) -> None:
    import uproot

    with uproot.recreate(path) as root:
        first = next(tables)
        branch_types = {}
        for name, column in first.items():
            if column.ndim > 1 and f"n{name}" in first:
                raise ValueError(
                    f'PredictionWriter: ROOT counts "{name}" in a branch "n{name}". Leave that column out.'
                )
            branch_types[name] = "string" if _is_text(column) else column.type.content
        tree = root.mktree(_TREE_NAME, branch_types)
        for columns in chain([first], tables):
            if len(columns["entry"]):
                tree.extend(columns)
        for key, text in metadata.items():
            root[_root_name(key)] = text


def _read_root_stamp(file: Any) -> Stamp:
    import uproot

    size = file.seek(0, io.SEEK_END)
    with uproot.open(file) as root:
        if size < root.file.fEND:
            raise OSError(f"it has {size:,} of its {root.file.fEND:,} bytes")
        keys = [_root_name(key) for key in _STAMP_KEYS]
        texts = [str(root[key]) if key in root else None for key in keys]
    return Stamp(*texts)


# HDF5


class _DatasetRows(NamedTuple):
    """A flat column as h5py takes it.

    Attributes:
        item_shape: For lists whose length varies, the inner axes, which `values` has flattened.
    """

    values: Array
    item_shape: tuple[int, ...] = ()


def _dataset_rows(column: ak.Array) -> _DatasetRows:
    import h5py

    if _is_text(column):
        return _DatasetRows(np.array(column.to_list(), h5py.string_dtype()))
    if not _varies_in_length(column):
        return _DatasetRows(ak.to_numpy(column))
    items = ak.to_numpy(ak.flatten(column))
    ends = np.cumsum(ak.to_numpy(ak.num(column)))
    items_by_row = np.split(items, ends)[:-1]  # The piece after the last end is empty.
    values = np.empty(len(column), h5py.vlen_dtype(items.dtype))
    for row, row_items in enumerate(items_by_row):
        values[row] = row_items.reshape(-1)
    return _DatasetRows(values, items.shape[1:])


def _append_rows(root: Any, name: str, rows: _DatasetRows) -> None:
    """Appends to a dataset of an open HDF5 file, and makes the dataset if it is not there."""
    values = rows.values
    if name not in root:
        row_shape = values.shape[1:]
        root.create_dataset(name, (0, *row_shape), values.dtype, maxshape=(None, *row_shape), chunks=True)
        if rows.item_shape:
            root[name].attrs["item_shape"] = rows.item_shape
    dataset = root[name]
    start = len(dataset)
    dataset.resize(start + len(values), axis=0)
    if len(values):  # Assignment would take lists of one length for a matrix.
        dataset.write_direct(np.ascontiguousarray(values), dest_sel=np.s_[start:])


def _write_hdf5(tables: Iterator[dict[str, ak.Array]], metadata: dict[str, str], path: Path) -> None:
    import h5py

    with h5py.File(path, "w") as root:
        root.attrs.update(metadata)
        for columns in tables:
            for name, column in columns.items():
                _append_rows(root, name, _dataset_rows(column))


def _read_hdf5_stamp(file: Any) -> Stamp:
    import h5py

    with h5py.File(file, "r") as root:
        texts = [root.attrs.get(key) for key in _STAMP_KEYS]
    return Stamp(*texts)
