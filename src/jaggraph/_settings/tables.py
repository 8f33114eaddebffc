"""Events in memory that are no `ak.Array`: data frames, dicts of arrays, data sets and lists of records.

Each becomes a `Table` as soon as it is given. So one that cannot work is refused at once, and a stream that
can be read only once is. No library of the user's is imported here.
"""

import sys
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._offsets import offsets_of

TABLES = "an ak.Array, a data frame, an Arrow table, a dict of arrays or a list of records"  # for messages
_NOT_ARROW = (pa.ArrowException, ValueError, TypeError, OverflowError)  # what a conversion raises


class Table:
    """Events as Arrow columns.

    Attributes:
        unreadable: For each column that Arrow cannot hold, the reason. It is an error only if it is used.
        identity: The `id` of what the user gave, which shows if two splits have the same.
    """

    def __init__(self, arrow: Any, unreadable: Mapping[str, str] | None = None) -> None:
        self._arrow = arrow
        self._given = arrow
        self.schema = arrow.schema
        self.unreadable = dict(unreadable or {})
        self.identity = id(arrow)

    def standing_for(self, given: Any) -> "Table":
        self._given = given  # It is kept, so that nothing else gets its id.
        self.identity = id(given)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_given": None}

    def __len__(self) -> int:
        return len(self._arrow)

    def batches(self, start: int, stop: int, names: Sequence[str]) -> list[Any]:
        """Some columns of the rows from `start` to `stop`, as record batches."""
        batches: list[Any] = self._arrow.select(names).slice(start, stop - start).to_batches()
        return batches


class _HuggingFaceTable(Table):
    """A `datasets.Dataset`, in the order that `select`, `filter` or `shuffle` gave it. It stays on disk."""

    def __init__(self, dataset: Any) -> None:
        as_arrow = dataset.with_format("arrow")
        super().__init__(as_arrow[:0])
        self._arrow = as_arrow
        self._with_columns: dict[tuple[str, ...], Any] = {}

    def batches(self, start: int, stop: int, names: Sequence[str]) -> list[Any]:
        key = tuple(names)
        if key not in self._with_columns:
            self._with_columns[key] = self._arrow.select_columns(list(names))
        # After a shuffle, each row comes as a batch of its own.
        batches: list[Any] = self._with_columns[key][start:stop].combine_chunks().to_batches()
        return batches


def is_instance(value: Any, module: str, name: str) -> bool:
    """Whether `value` is of a library's class. This imports nothing, and so never waits."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(value: Any) -> bool:
    return is_instance(value, "awkward", "Array")


def is_in_memory(item: Any) -> bool:
    """Whether one of a source's items is events, and no path or `Source`."""
    return isinstance(item, Table) or is_array(item)


def identity(events: Any) -> int:
    """Equal only for the same `ak.Array`, or for `Table`s that stand for the same object."""
    return events.identity if isinstance(events, Table) else id(events)


def is_table(value: Any) -> bool:
    """Whether `as_table` takes it. A dict is one if it has a column. Others are sources or named groups."""
    if isinstance(value, Mapping):
        return "files" not in value and any(map(_is_column, value.values()))
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None
    if isinstance(value, list | tuple):
        return len(value) > 0 and _is_record(value[0])
    is_arrow = hasattr(value, "__arrow_c_stream__") and not is_array(value)
    return is_arrow or isinstance(value, Table) or is_instance(value, "datasets", "Dataset")


def _is_column(value: Any) -> bool:
    if is_array(value):
        return not value.fields
    if isinstance(value, np.ndarray):
        return value.dtype.names is None
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        first = next((item for item in value if item is not None), "")
        return isinstance(first, int | float | list | tuple | np.generic) or _is_column(first)
    is_series = hasattr(value, "__array__") and hasattr(value, "dtype")
    return is_series or isinstance(value, pa.Array | pa.ChunkedArray)


def _is_record(value: Any) -> bool:
    if isinstance(value, Mapping):
        is_source = "files" in value
        return not is_source and not all(isinstance(item, str | PathLike) for item in value.values())
    return is_instance(value, "torch_geometric.data", "Data") or is_instance(value, "ase", "Atoms")


def as_table(argument: str, value: Any) -> Table:
    """A value for which `is_table` holds. `argument` names it in errors."""
    if isinstance(value, Table):
        return value
    if is_instance(value, "datasets", "Dataset"):
        if value.format["type"] == "custom":
            raise ValueError(
                f"{argument}: the Dataset has a transform of its own, which would not be applied. Apply it "
                "with Dataset.map, or remove it with with_format(None)."
            )
        return _HuggingFaceTable(value).standing_for(value)

    columns = _columns_of(argument, value)
    if columns is not None:
        return table_of_columns(argument, columns).standing_for(value)
    try:
        arrow = pa.table(value)
    except _NOT_ARROW as error:
        raise ValueError(
            f"{argument}: this {type(value).__name__} is no table of columns ({error}). For one column, "
            'pass {"name": values}.'
        ) from None
    _refuse_repeats(argument, arrow.schema.names)
    return Table(arrow).standing_for(value)


def _columns_of(argument: str, value: Any) -> Mapping[Any, Any] | None:
    """The columns by name, if they have to be converted one by one."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, np.ndarray):
        return {name: value[name] for name in value.dtype.names or ()}
    if isinstance(value, list | tuple):
        records = [_fields_of(argument, record) for record in value]
        names = dict.fromkeys(name for record in records for name in record)
        return {name: [record.get(name) for record in records] for name in names}
    if is_instance(value, "pandas", "DataFrame"):
        # pandas' own conversion refuses the whole frame for one column of objects, or of matrices.
        _refuse_repeats(argument, [str(name) for name in value.columns])
        indexes = {name: value.index.get_level_values(name) for name in value.index.names if name is not None}
        return indexes | dict(value.items())
    return None


def _refuse_repeats(argument: str, names: Sequence[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f'{argument} has several columns named "{name}". Rename them.')


def _fields_of(argument: str, record: Any) -> Mapping[str, Any]:
    """One event's values. ASE's have the names that they get when they are read from an XYZ file."""
    if isinstance(record, Mapping):
        return record
    if is_instance(record, "torch_geometric.data", "Data"):
        fields: Mapping[str, Any] = record.to_dict()
        return fields
    if is_instance(record, "ase", "Atoms"):
        results = getattr(record.calc, "results", {})
        own = {"symbols": record.get_chemical_symbols(), "cell": record.cell.array, "pbc": record.pbc}
        return {**record.info, **results, **record.arrays, **own}
    raise ValueError(f"{argument}: the list has records, but also a {type(record).__name__}.")


def table_of_columns(argument: str, columns: Mapping[Any, Any]) -> Table:
    arrays = {}
    unreadable = {}
    lengths = {}
    for key, values in columns.items():
        name = str(key)
        if isinstance(values, str | bytes) or not hasattr(values, "__len__") or _has_no_axis(values):
            raise ValueError(
                f'{argument}: "{name}" is a single {type(values).__name__}, but a column has a value for '
                "each event."
            )
        lengths[name] = len(values)
        try:
            arrays[name] = to_column(values)
        except _NOT_ARROW as error:
            unreadable[name] = f"its values are not of one plain type ({error})"

    first, *others = lengths or [""]
    for name in others:
        if lengths[name] != lengths[first]:
            raise ValueError(
                f'{argument}: the column "{name}" has {lengths[name]:,} values, but "{first}" has '
                f"{lengths[first]:,}. Each needs one for each event."
            )
    if not arrays:
        reasons = "".join(f' In "{name}", {reason}.' for name, reason in unreadable.items())
        raise ValueError(f"{argument} has no column that can be read.{reasons}")
    return Table(pa.table(arrays), unreadable)


def _has_no_axis(values: Any) -> bool:
    return getattr(values, "ndim", 1) == 0


# One column


def to_column(values: Any) -> Any:
    """An Arrow array with an item for each of `values`. The further axes of an array become lists."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if is_array(values):
        return sys.modules["awkward"].to_arrow(values)
    if is_instance(values, "pandas", "Series") or is_instance(values, "pandas", "Index"):
        return _of_items(list(values), from_pandas=True) if values.dtype == object else pa.array(values)
    if hasattr(values, "__arrow_c_stream__"):
        return pa.chunked_array(values)
    if not hasattr(values, "__array__"):
        return _of_items(list(values))
    array = _as_numpy(values)
    return _of_items(list(array)) if array.dtype == object else _of_numpy(array)


def _as_numpy(values: Any) -> Any:
    return values.numpy(force=True) if is_instance(values, "torch", "Tensor") else np.asanyarray(values)


def _of_numpy(array: Any) -> Any:
    flat = array.reshape(-1)
    names = array.dtype.names
    if names:
        column = pa.StructArray.from_arrays([_of_numpy(flat[name]) for name in names], names)
    else:
        column = pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))
    for axis in reversed(range(1, array.ndim)):
        size = array.shape[axis]
        count = int(np.prod(array.shape[:axis]))
        column = pa.FixedSizeListArray.from_arrays(column, size) if size else _lists([0] * count, column)
    return column


def _of_items(items: list[Any], from_pandas: bool = False) -> Any:
    """Python values, or an array for each event. With `from_pandas`, a NaN in place of an item is a null."""
    is_tensor = [hasattr(item, "__array__") and not isinstance(item, np.generic) for item in items]
    if not any(is_tensor):
        return pa.array(items, from_pandas=from_pandas)
    items = [_as_numpy(item) if tensor else item for item, tensor in zip(items, is_tensor, strict=True)]
    is_absent = [item is None or (from_pandas and isinstance(item, float) and item != item) for item in items]
    arrays = [np.asanyarray(item) for item, absent in zip(items, is_absent, strict=True) if not absent]
    column = _of_arrays(arrays)
    if not any(is_absent):
        return column
    places = np.cumsum(np.logical_not(is_absent)) - 1
    return column.take(pa.array(places, mask=np.array(is_absent)))


def _of_arrays(arrays: list[Any]) -> Any:
    """An item for each array. No axis gets a fixed size, since the next file's events may have another."""
    # An empty array tends to be of floats and of one axis, whatever the others are.
    filled = [array for array in arrays if array.size] or arrays[:1]
    depth = filled[0].ndim
    if any(array.ndim != depth for array in filled):
        raise ValueError("its arrays have different numbers of axes")
    column = to_column(np.concatenate([array.reshape(-1) for array in filled]))
    shapes = np.array([array.shape if array.ndim == depth else (0,) * depth for array in arrays], np.int64)
    for axis in reversed(range(depth)):
        column = _lists(shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1)), column)
    return column


def _lists(counts: Any, items: Any) -> Any:
    return pa.LargeListArray.from_arrays(offsets_of(np.asarray(counts, np.int64)), items)


# What is no table

_HINTS = [
    ("polars", "LazyFrame", "Pass frame.collect(), or the files that it scans."),
    ("datasets", "DatasetDict", 'Pass one of its splits, as in dataset["train"].'),
    ("datasets", "IterableDataset", "Its length is unknown. Pass its files, or load it without streaming."),
    ("torch_geometric.data", "HeteroData", "Pass a dict with a list of tensors for each column."),
    ("torch_geometric.data", "Dataset", "Pass list(dataset)."),
    ("torch_geometric.data", "Batch", "Pass batch.to_data_list()."),
    ("torch_geometric.data", "Data", "Pass a list of graphs, as in [graph]."),
    ("ase", "Atoms", "Pass a list of them, as in [atoms]."),
    ("awkward", "Record", "For one event of an array, pass events[i : i + 1]."),
    ("numpy", "ndarray", 'Give it a name, as in {"x": array}.'),
    ("torch", "Tensor", 'Give it a name, as in {"x": tensor}.'),
]


def hint_for(value: Any) -> str:
    """What to pass in place of a value that is no table, if that is known. It begins with a space."""
    return next((f" {hint}" for module, name, hint in _HINTS if is_instance(value, module, name)), "")


def as_events(argument: str, value: Any) -> Any:
    """An `ak.Array` as it is, and any other table as a `Table`."""
    if is_array(value):
        return value
    if is_table(value):
        return as_table(argument, value)
    if isinstance(value, Mapping) and value and not hint_for(value):
        return table_of_columns(argument, value).standing_for(value)  # Here no dict means named groups.
    sample = value[0] if isinstance(value, list | tuple) and value else value
    raise ValueError(f"{argument} must be {TABLES}, not this {type(value).__name__}.{hint_for(sample)}")
