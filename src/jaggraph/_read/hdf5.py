"""The reader of an HDF5 file, whose datasets have a row for each event."""

import io
import math
from collections import Counter
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import pairwise
from threading import Event
from typing import Any, NamedTuple

import h5py
import numpy as np
import pyarrow as pa

from jaggraph._errors import DataError
from jaggraph._read import row_groups
from jaggraph._read.column import Array, offsets_of
from jaggraph._read.file_reader import Batches, FileReader
from jaggraph._read.remote import RangeFile
from jaggraph._read.row_groups import group_rows, side_by_side
from jaggraph._read.schema import UNFIT, Leaf, is_named, shared_schema

_BLOCK = 1 << 13
_ELSEWHERE = "its values lie in other files, which can be given as the source instead"


class _Stored(NamedTuple):
    """A dataset. `block` is the rows of one of its HDF5 chunks, and `ragged` that it has lists or text."""

    path: str
    rows: int
    block: int
    row_bytes: int
    ragged: bool


class _Column(NamedTuple):
    """A dataset, or one of its fields. `values` is about how many a row holds."""

    stored: _Stored
    fields: tuple[str, ...]
    type: Any
    values: int


class Hdf5Reader(FileReader):
    """A column is a dataset's path with dots, or a field of a compound dataset.

    The file has as many rows as most of the wanted columns; a dataset of another length is unreadable.
    """

    def _describe(self, wanted: frozenset[str] | None) -> None:
        found: dict[str, _Column | str] = {}
        with h5py.File(_Stream(self.file.ranges()), "r") as file:
            for name, column in (each for item in _datasets(file, (file,)) for each in _columns(*item)):
                if name in found:
                    raise DataError(f'{self.name} has several columns named "{name}". Rename them.')
                found[name] = column
        lengths = {name: each.stored.rows for name, each in found.items() if isinstance(each, _Column)}
        votes = Counter([n for name, n in lengths.items() if is_named(name, wanted)] or lengths.values())
        total = max(votes, key=lambda length: (votes[length], length), default=0)
        for name, length in lengths.items():
            if length != total:
                found[name] = f"it has {length:,} rows where the other columns have {total:,}"
        self._columns = {name: each for name, each in found.items() if isinstance(each, _Column)}
        fields = [pa.field(name, each.type, nullable=False) for name, each in self._columns.items()]
        unreadable = {name: reason for name, reason in found.items() if isinstance(reason, str)}
        self.schema = shared_schema(pa.schema(fields), None, unreadable)
        self._edges = _edges({each.stored for each in self._columns.values()}, total)
        self.rows = np.diff(self._edges)
        leaves = self.schema.under(wanted)
        self.values = {leaf.index: self.rows * self._columns[leaf.path[0]].values for leaf in leaves}

    def _read(
        self, group: int, leaves: Collection[Leaf], rows: int, stop: Event | None, hold: bool
    ) -> Batches:
        datasets: dict[_Stored, dict[str, _Column]] = {}
        for name in (leaf.path[0] for leaf in sorted(leaves, key=lambda leaf: leaf.index)):
            datasets.setdefault(self._columns[name].stored, {})[name] = self._columns[name]
        stream, (first, last) = _Stream(self.file.ranges(stop)), self._edges[group : group + 2].tolist()
        yield from side_by_side(
            [_blocks(stream, *each, first, last, rows) for each in datasets.items()], rows
        )


def _blocks(
    stream: "_Stream", stored: _Stored, columns: dict[str, _Column], first: int, last: int, rows: int
) -> Iterator[Any]:
    """Rows `first:last` of some columns of one dataset, a few whole HDF5 chunks at a time."""
    step = stored.block * math.ceil(row_groups.READ_BYTES / stored.row_bytes / stored.block)
    if stored.block == 1:
        # Without chunks, the caller's own step saves joining the batches.
        step = rows if stored.ragged else rows * max(step // rows, 1)
    for start, end in pairwise([first, *range(first - first % stored.block + step, last, step), last]):
        # No h5py object outlives this block. If the garbage collector freed one on fsspec's thread while
        # another thread held h5py's lock and waited for fsspec, both would hang.
        with h5py.File(stream, "r", rdcc_nbytes=0) as file:
            values = file[stored.path][start:end]
        del file
        yield pa.RecordBatch.from_pydict({n: _to_arrow(_field(values, c.fields)) for n, c in columns.items()})


def _columns(path: str, dataset: Any) -> Iterator[tuple[str, _Column | str]]:
    """The name of each column of a dataset, with the column or the reason why it cannot be read."""
    name = path.replace("/", ".")
    if reason := dataset if isinstance(dataset, str) else _obstacle(dataset):
        yield name, reason
        return
    ragged = dataset.dtype.hasobject
    sample = dataset[:16] if ragged else np.empty((0, *dataset.shape[1:]), dataset.dtype)
    arrays = {}
    for fields, values in _fields(sample):
        try:
            arrays[fields] = _to_arrow(values)
        except (pa.ArrowException, TypeError):
            yield ".".join([name, *fields]), UNFIT.format(values.dtype)
    # The chunks of a ragged dataset hold only pointers, so its size is taken from the sample.
    sizes = {fields: array.nbytes // max(len(sample), 1) for fields, array in arrays.items()}
    row_bytes = sum(sizes.values()) if ragged else dataset.dtype.itemsize * math.prod(dataset.shape[1:])
    block = dataset.chunks[0] if dataset.chunks and not ragged else 1
    stored = _Stored(path, len(dataset), block, max(row_bytes, 1), ragged)
    for fields, array in arrays.items():
        count = sizes[fields] // 4 if ragged else math.prod(_field(sample, fields).shape[1:])
        yield ".".join([name, *fields]), _Column(stored, fields, array.type, max(count, 1))


def _datasets(group: Any, above: tuple[Any, ...], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The path of each dataset under `group`, with the dataset or the reason why it is out of reach."""
    for name in group:
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            yield prefix + name, _ELSEWHERE
        elif isinstance(link, h5py.SoftLink) and group.get(name) is None:
            yield prefix + name, f"it links to {link.path}, which is not in the file"
        elif isinstance(item := group[name], h5py.Dataset):
            yield prefix + name, item
        elif isinstance(item, h5py.Group) and item not in above:
            yield from _datasets(item, (*above, item), f"{prefix}{name}/")


def _obstacle(dataset: Any) -> str | None:
    """Why a dataset cannot be a column, if it cannot."""
    if not dataset.shape:
        return "it is a single value, not one for each row"
    # Where such a file is missing, HDF5 silently gives the fill value.
    if dataset.is_virtual or dataset.external:
        return _ELSEWHERE
    options = dataset.id.get_create_plist()
    for code, *_ in map(options.get_filter, range(options.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            return f"it is compressed with filter {code}, which h5py lacks (importing hdf5plugin adds most)"
    try:
        dataset.dtype  # noqa: B018
    except TypeError:
        return "h5py cannot read its type"
    return None


def _edges(datasets: set[_Stored], total: int) -> Array:
    """Where row groups begin and end: at the HDF5 chunks of the largest dataset."""
    block = max(datasets, key=lambda each: (each.row_bytes, each.path)).block if datasets else 1
    step = block * math.ceil(group_rows(sum(each.row_bytes for each in datasets)) / block)
    return np.append(np.arange(0, total, step), total)


def _fields(values: Array, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Array]]:
    """The innermost fields of a structured array. Any other array is its own only field."""
    if values.dtype.names is None:
        yield above, values
    for name in values.dtype.names or ():
        yield from _fields(values[name], (*above, name))


def _field(values: Array, fields: tuple[str, ...]) -> Array:
    for name in fields:
        values = values[name]
    return values


def _to_arrow(values: Array) -> Any:
    """A NumPy array from h5py as an Arrow array, with a fixed-size list for each inner axis."""
    flat = values.reshape(-1)
    if h5py.check_string_dtype(values.dtype):
        array = pa.array(flat.tolist(), pa.large_binary())
    elif (inner := h5py.check_vlen_dtype(values.dtype)) is not None:
        items = _to_arrow(np.concatenate([np.empty(0, inner), *flat], dtype=inner))
        array = pa.LargeListArray.from_arrays(offsets_of(np.array([len(each) for each in flat], int)), items)
    elif names := values.dtype.names:
        array = pa.StructArray.from_arrays([_to_arrow(flat[name]) for name in names], names)
    elif values.dtype.kind in "biufMm":
        array = pa.array(np.ascontiguousarray(flat, flat.dtype.newbyteorder("=")))
    else:
        raise TypeError(values.dtype)
    for axis in range(values.ndim - 1, 0, -1):
        kind = pa.list_(array.type, values.shape[axis])
        array = pa.Array.from_buffers(kind, math.prod(values.shape[:axis]), [None], children=[array])
    return array


class _Stream(io.RawIOBase):
    """A file for h5py. It keeps the latest small reads, which hold the indexes that each read consults."""

    def __init__(self, ranges: RangeFile) -> None:
        self._ranges = ranges
        self._block = lru_cache(128)(lambda number: ranges.between(number * _BLOCK, (number + 1) * _BLOCK))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._ranges.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, size = self._ranges.tell(), len(buffer)
        if size > _BLOCK:
            data = self._ranges.between(start, start + size)
        else:
            blocks = range(start // _BLOCK, (start + size - 1) // _BLOCK + 1)
            data = b"".join(map(self._block, blocks))[start % _BLOCK :][:size]
        memoryview(buffer)[: len(data)] = data
        self.seek(len(data), io.SEEK_CUR)
        return len(data)
