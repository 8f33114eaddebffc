"""`concat`, `flatten`, `reshape` and `local_index`."""

import math
from collections.abc import Sequence

import awkward as ak
import numpy as np

from jaggraph._expressions.lists import (
    as_awkward,
    emptied,
    end_to_end,
    from_awkward,
    full,
    positions,
    take,
    wrapped,
)
from jaggraph._expressions.numbers import alike
from jaggraph._sources.column import Column, Level, Unusable, offsets_of


def concatenated(columns: Sequence[Column], depth: int, length: int) -> Column:
    """Joins the first lists of `length` events. A column with fewer than `depth` levels adds one item."""
    lists = []
    for column, values in zip(columns, alike(*(column.values for column in columns)), strict=True):
        column = full(Column(values, column.null, column.levels), length)
        lists.append(emptied(column) if len(column.levels) == depth else wrapped(column))
    firsts = offsets_of(np.array([len(column.below()) for column in lists]))
    numbered = [positions(column.levels[0], first) for column, first in zip(lists, firsts, strict=False)]
    order = from_awkward(ak.concatenate(numbered, axis=1))
    return take(end_to_end([column.below() for column in lists]), order.values).under(*order.levels)


def flattened(column: Column) -> Column:
    """All of an event's values as one list, as in NumPy. Null lists add nothing."""
    for depth in range(len(column.levels)):
        column = emptied(column, depth)
    offsets = column.levels[0].offsets
    for level in column.levels[1:]:
        offsets = level.offsets[offsets]
    return Column(column.values, column.null, (Level(offsets),))


def reshaped(flat: Column, shape: Sequence[int]) -> Column:
    """Each event's flat list with that shape, in which -1 is whatever size fits."""
    counts, known = flat.levels[0].counts, abs(math.prod(shape))
    if len(wrong := np.flatnonzero(counts % known if -1 in shape else counts != known)):
        raise Unusable(
            f"a list of {counts[wrong[0]]} values does not fit the shape {list(shape)}. Check the shape, or "
            "leave such events out with a cut",
            int(wrong[0]),
        )
    levels, lists = [], np.ones(len(counts), np.int64)
    for size in shape:
        each = counts // known if size == -1 else np.full(len(counts), size)
        levels.append(Level(offsets_of(each.repeat(lists))))
        lists = lists * each
    return flat.below().under(*levels)


def local_index(lists: Column) -> Column:
    """Each item's place in its list."""
    level = emptied(lists).levels[0]
    numbers = ak.local_index(as_awkward(Column(np.empty(level.offsets[-1], bool), None, (level,))), axis=1)
    return Column(from_awkward(numbers).values, None, (level,))


def place_in(lists: Column, wanted: Column) -> Column:
    """Where each integer of `wanted` stands in its event's list of distinct integers, or else -1."""
    level, events = lists.levels[0], np.arange(len(lists))
    span = int(lists.values.max(initial=0)) + 1
    keys = lists.values + (events * span).repeat(level.counts)
    order = np.argsort(keys, kind="stable")
    for below in wanted.levels:
        events = events.repeat(below.counts)
    numbers = np.clip(wanted.values, -1, span).astype(np.int64)
    possible = (numbers >= 0) & (numbers < span) & (True if wanted.null is None else ~wanted.null)
    sought, keys = numbers + events * span, np.append(keys[order], -1)
    at = keys[:-1].searchsorted(sought)
    places = np.append(order, 0)[at] - level.offsets[events]
    return Column(np.where(possible & (keys[at] == sought), places, -1), None, wanted.levels)
