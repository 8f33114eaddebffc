"""The columns of an HDF5 file, and their values as Arrow arrays."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np
import pyarrow as pa

from jaggraph._dataset.schema import UNFIT, is_named
from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._formats.hdf5_file import Stream, Unreadable, datasets, open_finished
from jaggraph._formats.hdf5_layouts import PANDAS, is_pandas_block, single_events
from jaggraph._formats.hdf5_packing import Packing, packing_of
from jaggraph._formats.hdf5_values import Values, locate
from jaggraph._offsets import Array, offsets_of

_SWAPPED = "h5py swaps the bytes of its big-endian lists. Write it again with little-endian numbers"


class Stored(NamedTuple):
    """A dataset. `block` is the rows to read together, and `ragged` that it has lists or text."""

    values: Values
    block: int
    row_bytes: int
    ragged: bool

    @property
    def rows(self) -> int:
        return self.values.shape[0]


class Hdf5Column(NamedTuple):
    """A dataset, or one of its fields. `values` is about how many a row holds."""

    stored: Stored
    fields: tuple[str, ...]
    packing: Packing
    type: Any
    values: int

    def array(self, rows: Array) -> Any:
        """This column of some of the dataset's rows."""
        return _to_arrow(*self.packing.unpack(_field(rows, self.fields)))


class Survey:
    """What a file has, by column name.

    Attributes:
        columns: Those that h5py can decode. Some of them are refused too.
        refused: Why each of those that cannot be read cannot.
        rowless: Those that are known to have no rows.
    """

    def __init__(self, file: File, wanted: frozenset[str] | None) -> None:
        self.columns: dict[str, Hdf5Column] = {}
        self.refused: dict[str, str] = {}
        self.rowless: set[str] = set()
        self._file = file
        with open_finished(file) as root:
            for path, dataset in datasets(root):
                self._add(root, path, dataset)
        stored = {name: each.stored.values for name, each in self.columns.items() if name not in self.refused}
        events = single_events({each.path: each.shape for each in stored.values()})
        for name, each in stored.items():
            if each.path in events and not (wanted and is_named(name, wanted)):
                self.refused[name] = events[each.path]

    def _add(self, root: Any, path: str, dataset: Any) -> None:
        if isinstance(dataset, str):
            self.refused[self._name(path)] = dataset
            return
        is_empty = not dataset.is_virtual and not (dataset.shape and len(dataset))
        try:
            values = locate(self._file, path, dataset)
        except Unreadable as reason:
            self.refused[name := self._name(path)] = str(reason)
            self.rowless.update([name] * is_empty)
            return
        try:
            packing, unclear = packing_of(dataset), None
        except Unreadable as reason:
            packing, unclear = Packing(), str(reason)
        for fields, column in _columns(values, packing):
            name = self._name(path, *fields)
            self.rowless.update([name] * is_empty)
            if isinstance(column, str):
                self.refused[name] = column
                continue
            self.columns[name] = column
            if is_pandas_block(root, path, fields):
                self.refused[name] = PANDAS
            elif _has_swapped_lists(_field(np.empty(0, values.dtype), fields).dtype):
                self.refused[name] = _SWAPPED
            elif unclear:
                self.refused[name] = unclear

    def _name(self, path: str, *fields: str) -> str:
        name = ".".join([*path.split("/"), *fields])
        if name in self.columns or name in self.refused:
            raise DataError(f'{self._file.name} has several columns named "{name}". Rename them.')
        return name


def _columns(values: Values, packing: Packing) -> Iterator[tuple[tuple[str, ...], Hdf5Column | str]]:
    """The fields that lead to each column of a dataset, with the column or the reason why it is none."""
    (rows, *inner), ragged = values.shape, values.dtype.hasobject
    sample = np.empty((0, *inner), values.dtype)
    if ragged:
        sample = values.read(0, min(rows, 16), lambda file: h5py.File(Stream(file), "r"))
    arrays = {}
    for fields, stored in _fields(sample):
        try:
            arrays[fields] = _to_arrow(*packing.unpack(stored))
        except (pa.ArrowException, TypeError):
            yield fields, UNFIT.format(stored.dtype)
    # The chunks of a ragged dataset hold only pointers, so its size is taken from the sample.
    sizes = {fields: array.nbytes // max(len(sample), 1) for fields, array in arrays.items()}
    row_bytes = sum(sizes.values()) if ragged else values.dtype.itemsize * math.prod(inner)
    dataset = Stored(values, 1 if ragged else values.block, max(row_bytes, 1), ragged)
    for fields, array in arrays.items():
        count = sizes[fields] // 4 if ragged else math.prod(_field(sample, fields).shape[1:])
        yield fields, Hdf5Column(dataset, fields, packing, array.type, max(count, 1))


def _has_swapped_lists(kind: Any) -> bool:
    """Whether `kind` has lists of numbers in the other byte order, which h5py mistakes for this machine's."""
    if kind.names:
        return any(_has_swapped_lists(kind[name].base) for name in kind.names)
    inner = None if h5py.check_string_dtype(kind) else h5py.check_vlen_dtype(kind)
    return inner is not None and (not (inner.names or inner.base.isnative) or _has_swapped_lists(inner))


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


def _to_arrow(values: Array, null: Array | None = None) -> Any:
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
        native = np.ascontiguousarray(flat, flat.dtype.newbyteorder("="))
        array = pa.array(native, mask=None if null is None else null.reshape(-1))
    else:
        raise TypeError(values.dtype)
    for axis in range(values.ndim - 1, 0, -1):
        kind = pa.list_(array.type, values.shape[axis])
        array = pa.Array.from_buffers(kind, math.prod(values.shape[:axis]), [None], children=[array])
    return array
