"""Takes a column straight from awkward's buffers. For one event, the way through Arrow takes far longer."""

from typing import Any

import numpy as np

from jaggraph._program.lists import ranges
from jaggraph._read.column import Array, Column, Level, even_level, offsets_of
from jaggraph._read.schema import Leaf


def plain_column(layout: Any, leaf: Leaf, seen: dict[bytes, Level]) -> Column | None:
    """A copy of one leaf of an awkward layout; `None` unless it is plain numbers with no nulls.

    Columns with equal lists share one level through `seen`, so later steps compare them by identity.
    """
    if leaf.kind not in ("bool", "int", "float"):
        return None
    names, levels = iter(leaf.path), []
    at: Array = np.arange(layout.length)  # the positions in `layout` of the items that the events reach
    while not layout.is_numpy:
        if layout.is_record:
            layout = layout.contents[layout.field_to_index(next(names))]
            continue
        if layout.is_list:
            starts, stops = _bounds(layout, at)
            offsets = offsets_of(stops - starts)
            levels.append(seen.setdefault(offsets.tobytes(), Level(offsets)))
            at = ranges(starts, offsets)
        elif layout.is_indexed:
            at = _integers(layout.index, at)
            if at.min(initial=0) < 0:
                return None
        elif not np.asarray(layout.mask_as_bool(valid_when=True))[at].all():
            return None
        layout = layout.content
    values = np.asarray(layout.data)[at]
    if values.dtype == np.uint64 and values.max(initial=0) >= 2**63:
        return None
    lists = len(values)
    for size in values.shape[1:]:
        levels.append(even_level(lists, size))
        lists *= size
    dtype = np.int64 if leaf.kind == "int" else np.float32 if values.dtype == np.float16 else values.dtype
    return Column(values.astype(dtype, copy=False).reshape(-1), None, tuple(levels))


def _bounds(lists: Any, at: Array) -> tuple[Array, Array]:
    """Where the lists at those positions start and stop in their content."""
    if lists.is_regular:
        return at * lists.size, (at + 1) * lists.size
    if hasattr(lists, "offsets"):
        return _integers(lists.offsets, at), _integers(lists.offsets, at + 1)
    return _integers(lists.starts, at), _integers(lists.stops, at)


def _integers(index: Any, at: Array) -> Array:
    integers: Array = np.asarray(index.data)[at].astype(np.int64, copy=False)
    return integers
