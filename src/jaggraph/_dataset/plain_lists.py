"""The quick way for the commonest column: one level of lists of numbers, with no nulls.

It gives what `columns.py` would, but for two things that spare later work on wide data. Columns whose lists
are equally long share one array of offsets, so that they are lined up once. And narrow numbers stay narrow,
and in their records, so that only those of the nodes that are kept get converted: see `buffers.widened`.
"""

from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
import pyarrow as pa

from jaggraph._dataset.record_columns import fields_of
from jaggraph._dataset.schema import Leaf, is_list
from jaggraph._expressions.buffers import WIDER
from jaggraph._expressions.lists import positions_of, unpacked
from jaggraph._offsets import Array, offsets_of


class _Lists(NamedTuple):
    """Lists that lie among some stored items from `starts` to `stops`.

    Attributes:
        offsets: Their offsets once they are packed, as awkward's index.
        positions: Those of their items among the stored ones.
        size: Their length, if all have the same.
    """

    starts: Array
    stops: Array
    offsets: Any
    positions: slice | Array
    size: int | None


class PlainLists:
    """Converts the columns of the rows `stored`, which are an Arrow batch or awkward events."""

    def __init__(self, stored: Any) -> None:
        self._stored = stored
        self._in_records = {} if isinstance(stored, ak.Array) else fields_of(stored)
        self._seen: list[_Lists] = []
        self._bounds_by_size: dict[int, tuple[Array, Array]] = {}

    def column(self, leaf: Leaf, common: Leaf) -> Any:
        """As `column_of`; or `None` if the column is not that simple."""
        stored = self._stored
        are_numbers = leaf.kind in ("bool", "int", "float") and leaf.tensor is None
        if not are_numbers or len(leaf.shape) != 1 or len(common.shape) != 1 or not len(stored):
            return None
        opened = _of_awkward(stored, leaf) if isinstance(stored, ak.Array) else self._of_arrow(stored, leaf)
        if opened is None:
            return None
        starts, stops, items = opened
        if WIDER.get(items.dtype, items.dtype) != common.dtype:
            return None

        lists = self._lists(starts, stops)
        (size,) = common.shape
        if size is not None and lists.size != size:
            return None
        content = ak.contents.NumpyArray(items[lists.positions])
        if size is None:
            return ak.contents.ListOffsetArray(lists.offsets, content)
        return ak.contents.RegularArray(content, size, len(stored))

    def _of_arrow(self, batch: Any, leaf: Leaf) -> tuple[Array, Array, Array] | None:
        """The starts, stops and items of a column's lists."""
        if leaf.path[0] in self._in_records:
            values = self._in_records[leaf.path[0]]
            return *self._fixed_bounds(values.shape[1]), values.reshape(-1)

        names = list(leaf.path[1:])
        lists = _below_structs(batch.column(leaf.path[0]), names)
        if lists.null_count or not is_list(lists.type):
            return None
        if isinstance(lists, pa.FixedSizeListArray):
            starts, stops = self._fixed_bounds(lists.type.list_size)
            items = lists.flatten()
        else:
            offsets = lists.offsets.to_numpy()
            starts = offsets[:-1]
            stops = offsets[1:]
            items = lists.values
        items = _below_structs(items, names)
        if items.null_count or not pa.types.is_primitive(items.type):
            return None
        return starts, stops, items.to_numpy(zero_copy_only=False)

    def _fixed_bounds(self, size: int) -> tuple[Array, Array]:
        if size not in self._bounds_by_size:
            offsets = np.arange(len(self._stored) + 1) * size
            self._bounds_by_size[size] = offsets[:-1], offsets[1:]
        return self._bounds_by_size[size]

    def _lists(self, starts: Array, stops: Array) -> _Lists:
        for lists in self._seen[::-1]:  # The columns of one collection usually follow each other.
            if lists.starts is starts:
                return lists
            is_likely_equal = lists.stops[-1] == stops[-1]
            if (
                is_likely_equal
                and np.array_equal(lists.starts, starts)
                and np.array_equal(lists.stops, stops)
            ):
                return lists
        counts = np.subtract(stops, starts, dtype=np.int64)
        size = int(counts[0]) if (counts == counts[0]).all() else None
        offsets = ak.index.Index64(offsets_of(counts))
        new = _Lists(starts, stops, offsets, positions_of(starts, counts), size)
        self._seen.append(new)
        return new


def _below_structs(array: Any, names: list[str]) -> Any:
    """Follows `names` into structs, and takes them off the list. It stops at a struct that has nulls."""
    while isinstance(array, pa.StructArray) and not array.null_count:
        array = array.field(names.pop(0))
    return array


def _of_awkward(events: ak.Array, leaf: Leaf) -> tuple[Array, Array, Array] | None:
    lists = _without_mask(reduce(getitem, leaf.path, events.layout))
    if lists.is_option:
        return None
    starts, counts, items = unpacked(ak.Array(lists))
    items = _without_mask(items)
    return (starts, starts + counts, np.asarray(items.data)) if items.is_numpy else None


def _without_mask(layout: Any) -> Any:
    """What comes from Arrow has option types even where it has no nulls."""
    return layout.content if isinstance(layout, ak.contents.UnmaskedArray) else layout
