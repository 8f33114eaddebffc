"""Takes a column straight from awkward's buffers. For one event, the way through Arrow takes far longer."""

from typing import Any

import awkward as ak
import numpy as np

from jaggraph._expressions.lists import ranges
from jaggraph._sources.column import Array, Column, Level, even_level, offsets_of
from jaggraph._sources.schema import Leaf

Places = slice | Array  # the items of a layout that the events reach


def plain_column(layout: Any, leaf: Leaf, seen: dict[bytes, Level]) -> Column | None:
    """One leaf of an awkward layout; `None` unless it is plain numbers with no nulls.

    Columns with equal lists share one level through `seen`, so later steps compare them by identity.
    """
    if leaf.kind not in ("bool", "int", "float"):
        return None
    names, levels = iter(leaf.path), []
    at: Places = slice(0, layout.length)
    while not layout.is_numpy:
        if layout.is_record:
            layout = layout.contents[layout.field_to_index(next(names))]
            continue
        if layout.is_list:
            offsets, at = _lists(layout, at)
            levels.append(seen.setdefault(offsets.tobytes(), Level(offsets)))
        elif layout.is_indexed:
            at = _integers(layout.index, at)
            if at.min(initial=0) < 0:
                return None
        elif _has_null(layout, at):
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
    return Column(np.ascontiguousarray(values, dtype).reshape(-1), None, tuple(levels))


def _lists(lists: Any, at: Places) -> tuple[Array, Places]:
    """The offsets of those lists laid end to end, and the places of their items in the content."""
    if isinstance(at, slice) and isinstance(lists, ak.contents.ListOffsetArray):
        offsets = _integers(lists.offsets, slice(at.start, at.stop + 1))
        return offsets - offsets[0], slice(int(offsets[0]), int(offsets[-1]))
    if lists.is_regular:
        starts = (np.arange(at.start, at.stop) if isinstance(at, slice) else at) * lists.size
        stops = starts + lists.size
    else:
        starts, stops = _integers(lists.starts, at), _integers(lists.stops, at)
    offsets = offsets_of(stops - starts)
    return offsets, ranges(starts, offsets)


def _has_null(masked: Any, at: Places) -> bool:
    if isinstance(masked, ak.contents.UnmaskedArray):
        return False
    return not np.asarray(masked.mask_as_bool(valid_when=True))[at].all()


def _integers(index: Any, at: Places) -> Array:
    integers: Array = np.asarray(index.data)[at].astype(np.int64, copy=False)
    return integers
