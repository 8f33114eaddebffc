"""The columns of an HDF5 file: which datasets are columns, why others are not, and their values as Arrow."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np
import pyarrow as pa

from jaggraph._dataset.schema import UNFIT, is_named
from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._formats.hdf5_file import H5pyStream, UnreadableDataset, open_finished, walk_datasets
from jaggraph._formats.hdf5_values import CfPacking, DatasetValues, locate_values, packing_of
from jaggraph._offsets import Array, offsets_of

_FieldPath = tuple[str, ...]  # the names that lead to a field of a compound dataset; `()` for any other
_ShapesByPath = Mapping[str, tuple[int, ...]]

_SAMPLE_ROWS = 16  # This many rows of a ragged dataset are read to estimate its size.
_TYPICAL_VALUE_BYTES = 4
_SPLIT_NAMES = re.compile("train|test", re.IGNORECASE)
_SWAPPED_LISTS = "h5py swaps the bytes of its big-endian lists. Write it again with little-endian numbers"
_PANDAS_BLOCK = (
    "it is part of a pandas DataFrame, which stores its columns side by side in blocks. "
    "Write the frame with pandas.read_hdf(...).to_parquet(...)"
)


class MeasuredDataset(NamedTuple):
    """A dataset, with the sizes by which its reads and row groups are planned.

    Attributes:
        block_rows: The rows that are best read together: those of an HDF5 chunk, or 1 if any will do.
        row_bytes: About how many bytes a row takes once it is decoded.
        is_ragged: Whether it has lists or text of varying length.
    """

    values: DatasetValues
    block_rows: int
    row_bytes: int
    is_ragged: bool

    @property
    def rows(self) -> int:
        return self.values.shape[0]


class Hdf5Column(NamedTuple):
    """A dataset, or one field of a compound dataset. `values_per_row` is an estimate if it is ragged."""

    dataset: MeasuredDataset
    field_path: _FieldPath
    packing: CfPacking
    arrow_type: Any
    values_per_row: int

    @property
    def can_stay_in_records(self) -> bool:
        """Whether it is a field of a table `[rows, items]`, whose numbers NumPy can use where they lie."""
        values = self.dataset.values
        if (
            len(self.field_path) != 1
            or len(values.shape) != 2
            or not values.shape[1]
            or values.dtype.hasobject
        ):
            return False
        dtype = values.dtype[self.field_path[0]]
        return dtype.kind in "biuf" and dtype.isnative and self.packing == CfPacking()

    def to_arrow(self, rows: Array) -> Any:
        """This column as an Arrow array, from some rows of its dataset."""
        values, is_null = self.packing.unpack(_select_field(rows, self.field_path))
        return _to_arrow(values, is_null)


class Hdf5Contents:
    """What a file has, by column name.

    Attributes:
        columns: Those that h5py can decode. Some of them are refused too.
        refused: For each column that cannot be read, the reason.
        rowless: The columns that are known to have no rows.
    """

    def __init__(self, file: File, wanted: frozenset[str] | None) -> None:
        self.columns: dict[str, Hdf5Column] = {}
        self.refused: dict[str, str] = {}
        self.rowless: set[str] = set()
        self._file = file
        with open_finished(file) as root:
            for path, dataset_or_reason in walk_datasets(root):
                if isinstance(dataset_or_reason, str):
                    self.refused[self._register(path)] = dataset_or_reason
                else:
                    self._add_dataset(root, path, dataset_or_reason)
        self._refuse_single_events(wanted)

    def accepted(self) -> dict[str, Hdf5Column]:
        """The columns that are not refused."""
        return {name: column for name, column in self.columns.items() if name not in self.refused}

    def _add_dataset(self, root: Any, path: str, dataset: Any) -> None:
        # A virtual dataset is not asked for its shape, for which HDF5 might open its sources.
        is_rowless = not dataset.is_virtual and (not dataset.shape or len(dataset) == 0)
        try:
            values = locate_values(self._file, path, dataset)
        except UnreadableDataset as reason:
            self.refused[self._register(path, is_rowless=is_rowless)] = str(reason)
            return

        packing = CfPacking()
        packing_fault = None
        try:
            packing = packing_of(dataset)
        except UnreadableDataset as reason:
            packing_fault = str(reason)

        columns, unfit_fields = _columns_of(values, packing)
        for field_path, fault in unfit_fields.items():
            self.refused[self._register(path, field_path, is_rowless)] = fault
        for column in columns:
            name = self._register(path, column.field_path, is_rowless)
            self.columns[name] = column
            stored_dtype = _select_field(np.empty(0, values.dtype), column.field_path).dtype
            if _is_pandas_block(root, path, column.field_path):
                self.refused[name] = _PANDAS_BLOCK
            elif _has_swapped_lists(stored_dtype):
                self.refused[name] = _SWAPPED_LISTS
            elif packing_fault:
                self.refused[name] = packing_fault

    def _register(self, path: str, field_path: _FieldPath = (), is_rowless: bool = False) -> str:
        """Gives a new column its name, and notes whether it has no rows.

        The field `pt` of the dataset `event/jets` is named `event.jets.pt`.
        """
        name = ".".join([*path.split("/"), *field_path])
        if name in self.columns or name in self.refused:
            raise DataError(f'{self._file.name} has several columns named "{name}". Rename them.')
        if is_rowless:
            self.rowless.add(name)
        return name

    def _refuse_single_events(self, wanted: frozenset[str] | None) -> None:
        """Refuses the datasets that seem to hold one event each, unless they are asked for by name."""
        values_by_name = {name: column.dataset.values for name, column in self.accepted().items()}
        reasons = _single_event_datasets({values.path: values.shape for values in values_by_name.values()})
        for name, values in values_by_name.items():
            if values.path not in reasons:
                continue
            is_asked_for = wanted is not None and is_named(name, wanted)
            if not is_asked_for:
                self.refused[name] = reasons[values.path]


def _columns_of(values: DatasetValues, packing: CfPacking) -> tuple[list[Hdf5Column], dict[_FieldPath, str]]:
    """The columns of one dataset; and for each of its fields that Arrow cannot hold, the reason."""
    row_count, *inner_shape = values.shape
    is_ragged = values.dtype.hasobject
    if is_ragged:
        sample = values.read(0, min(row_count, _SAMPLE_ROWS), lambda file: h5py.File(H5pyStream(file), "r"))
    else:
        sample = np.empty((0, *inner_shape), values.dtype)

    arrays = {}
    unfit_fields = {}
    for field_path, stored in _innermost_fields(sample):
        try:
            unpacked, is_null = packing.unpack(stored)
            arrays[field_path] = _to_arrow(unpacked, is_null)
        except (pa.ArrowException, TypeError):
            unfit_fields[field_path] = UNFIT.format(stored.dtype)

    if is_ragged:
        # Its chunks hold only pointers, so they do not matter, and its size is taken from the sample.
        field_bytes = {path: array.nbytes // max(len(sample), 1) for path, array in arrays.items()}
        values_per_row = {path: size // _TYPICAL_VALUE_BYTES for path, size in field_bytes.items()}
        row_bytes = sum(field_bytes.values())
        block_rows = 1
    else:
        values_per_row = {path: math.prod(_select_field(sample, path).shape[1:]) for path in arrays}
        row_bytes = values.dtype.itemsize * math.prod(inner_shape)
        block_rows = values.chunk_rows

    dataset = MeasuredDataset(values, block_rows, max(row_bytes, 1), is_ragged)
    columns = [
        Hdf5Column(dataset, field_path, packing, array.type, max(values_per_row[field_path], 1))
        for field_path, array in arrays.items()
    ]
    return columns, unfit_fields


# From NumPy to Arrow


def _innermost_fields(values: Array, above: _FieldPath = ()) -> Iterator[tuple[_FieldPath, Array]]:
    """The innermost fields of a structured array. Any other array is its own only field."""
    if values.dtype.names is None:
        yield above, values
        return
    for name in values.dtype.names:
        yield from _innermost_fields(values[name], (*above, name))


def _select_field(values: Array, field_path: _FieldPath) -> Array:
    for name in field_path:
        values = values[name]
    return values


def _to_arrow(values: Array, is_null: Array | None = None) -> Any:
    """A NumPy array from h5py as an Arrow array, with a fixed-size list for each inner axis.

    Raises `TypeError` for a type that no column can have, such as complex numbers.
    """
    flat = values.reshape(-1)
    if h5py.check_string_dtype(values.dtype):
        array = pa.array(flat.tolist(), pa.large_binary())
    elif h5py.check_vlen_dtype(values.dtype) is not None:
        item_dtype = h5py.check_vlen_dtype(values.dtype)
        items = np.concatenate([np.empty(0, item_dtype), *flat], dtype=item_dtype)
        lengths = np.array([len(one_list) for one_list in flat], int)
        array = pa.LargeListArray.from_arrays(offsets_of(lengths), _to_arrow(items))
    elif names := values.dtype.names:
        array = pa.StructArray.from_arrays([_to_arrow(flat[name]) for name in names], names)
    elif values.dtype.kind in "biufMm":  # booleans, numbers, times and durations
        in_native_order = np.ascontiguousarray(flat, flat.dtype.newbyteorder("="))
        mask = None if is_null is None else is_null.reshape(-1)
        array = pa.array(in_native_order, mask=mask)
    else:
        raise TypeError(values.dtype)

    for axis in reversed(range(1, values.ndim)):
        list_type = pa.list_(array.type, values.shape[axis])
        list_count = math.prod(values.shape[:axis])
        array = pa.Array.from_buffers(list_type, list_count, [None], children=[array])
    return array


# Datasets that h5py can decode, but that are not a column with a row for each event


def _has_swapped_lists(dtype: Any) -> bool:
    """Whether `dtype` has lists of numbers in the other byte order, which h5py takes for the native one."""
    if dtype.names:
        return any(_has_swapped_lists(dtype[name].base) for name in dtype.names)
    if h5py.check_string_dtype(dtype):
        return False
    item_dtype = h5py.check_vlen_dtype(dtype)
    if item_dtype is None:
        return False
    if not item_dtype.names and not item_dtype.base.isnative:
        return True
    return _has_swapped_lists(item_dtype)


def _is_pandas_block(root: Any, path: str, field_path: _FieldPath) -> bool:
    """Whether that field of a dataset is pandas' own storage. The data columns of a table are not."""
    if "/_i_table/" in f"/{path}":  # the indexes of a table
        return True
    group, _, name = path.rpartition("/")
    if name == "table":
        is_named_like_a_block = "".join(field_path).startswith("values_block_")
    else:
        is_named_like_a_block = re.match(r"axis\d|block\d+_", name) is not None
    return is_named_like_a_block and "pandas_type" in root[f"/{group}"].attrs


def _single_event_datasets(shapes: _ShapesByPath) -> dict[str, str]:
    """The datasets that seem to belong to one event each, as `mol0/pos` and `mol1/pos` do, and why.

    Shapes cannot prove it, so this only decides what is offered to someone who has named no column.
    """
    reasons = {}
    for family in _families(shapes):
        if len(family) < 2 or not _is_one_event_each(family, shapes):
            continue
        first, second, *_ = family
        reason = (
            f'"{first}", "{second}" and their like seem to be one event each, or tables of their own, '
            "and not columns. Write one row for each event; or if the first axis does count events, "
            "name the dataset in an expression or in convert's --columns"
        )
        for path in _datasets_in(family):
            reasons[path] = reason
    return reasons


def _families(shapes: _ShapesByPath) -> list[dict[str, _ShapesByPath]]:
    """Sorts all groups and datasets into families of siblings that are alike.

    Groups are alike if they have the same members, and datasets if only a number tells their names apart.
    A family gives the shape of each member of each sibling, and a dataset is its own only member, `""`:

        {"mol0": {"/pos": (5, 3), "/z": (5,)}, "mol1": {"/pos": (8, 3), "/z": (8,)}}
        {"event0": {"": (5, 3)}, "event1": {"": (8, 3)}}
    """
    members_of: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for path, shape in shapes.items():
        for slash_or_end in re.finditer("/|$", path):
            cut = slash_or_end.start()
            members_of[path[:cut]][path[cut:]] = shape

    families: dict[Any, dict[str, _ShapesByPath]] = defaultdict(dict)
    for path, members in members_of.items():
        parent, _, _ = path.rpartition("/")
        is_dataset = path in shapes
        name_pattern = re.sub(r"\d+", "0", path) if is_dataset else None
        families[parent, frozenset(members), name_pattern][path] = members
    return list(families.values())


def _datasets_in(family: Mapping[str, _ShapesByPath]) -> _ShapesByPath:
    """The shape of every dataset in a family, by its whole path."""
    shapes = {}
    for sibling, members in family.items():
        for member, shape in members.items():
            shapes[sibling + member] = shape
    return shapes


def _is_one_event_each(family: Mapping[str, _ShapesByPath], all_shapes: _ShapesByPath) -> bool:
    """Whether each sibling in a family seems to be an event, or a table of its own."""
    inside = _datasets_in(family)
    lengths = {shape[0] for shape in inside.values()}
    # A dataset of the same length outside the family suggests that this length counts events.
    has_peer = any(shape[0] in lengths for path, shape in all_shapes.items() if path not in inside)
    are_numbered = all(re.search(r"\d[^/]*$", sibling) for sibling in family)

    member_lengths = [{member: shape[0] for member, shape in members.items()} for members in family.values()]
    differ_in_length = any(other != member_lengths[0] for other in member_lengths)
    if differ_in_length:
        are_splits = any(_SPLIT_NAMES.search(sibling) for sibling in family)
        return are_numbered or not (has_peer or are_splits)

    # Equally long datasets are columns, unless they are all that numbered groups of matrices have.
    are_groups = not any(sibling in all_shapes for sibling in family)
    has_matrices = any(len(shape) > 1 for shape in inside.values())
    return are_groups and are_numbered and has_matrices and not has_peer
