"""What square brackets do. Each function works on a column's first lists."""

import numpy as np

from jaggraph._expressions.broadcasting import broadcast
from jaggraph._expressions.lists import Filter, from_awkward, positions, take
from jaggraph._sources.column import Array, Column, Level, offsets_of


def looked_up(level: Level, index: Column, owners: Array | None = None) -> Array:
    """The positions of `a[i]` among the items of `a`'s lists, with -1 where `i` is null or out of range.

    `i` is a constant, or an integer or lists of them for each list. Only a constant counts from the end: in
    files, a negative index means that there is no such item. `owners` has the list that each event of
    `index` looks in, if that is not its own.
    """

    def beside_index(values: Array) -> Array:
        values = values if owners is None else values[owners]
        for below in index.levels:
            values = values.repeat(below.counts)
        return values

    number, counts = index.values, beside_index(level.counts)
    if number.dtype == object:
        number = np.asarray(np.clip(number, -(2**62), 2**62)).astype(np.int64)
    if level.stretch is not None:
        number = np.where(beside_index(level.stretch) & (number >= 0 if number.ndim else True), 0, number)
    if not index.values.ndim:
        number = np.where(number < 0, number + counts, number)
    at: Array = beside_index(level.offsets[:-1]) + number
    at[(number < 0) | (number >= counts) | (False if index.null is None else index.null)] = -1
    return at


def masked(lists: Column, mask: Column, depth: int, most: int | None) -> Column:
    """`a[mask]`, which shortens the lists of the mask's innermost level. A null is false."""
    levels, (items, flags) = broadcast([lists, mask], depth, True, most)
    keep, last = passing(flags), levels[-1]
    if last.stretch is not None:
        keep = keep & ~last.stretch.repeat(last.counts)
    return Filter(keep)(items).under(*levels[:-1], Level(np.flatnonzero(keep).searchsorted(last.offsets)))


def passing(condition: Column) -> Array:
    """Where a condition is true. A null is false."""
    values = condition.values.astype(bool, copy=False)
    return values if condition.null is None else values & ~condition.null


def sliced(lists: Column, part: slice) -> Column:
    """`a[start:stop:step]`. A null list stays null."""
    level = lists.levels[0]
    chosen = from_awkward(positions(level)[:, part])
    counts, at = chosen.levels[0].counts, chosen.values
    if level.stretch is not None:
        at, counts = at[~level.stretch.repeat(counts)], counts * ~level.stretch
        at = np.insert(at, offsets_of(counts)[:-1][level.stretch], level.offsets[:-1][level.stretch])
        counts = counts + level.stretch
    return take(lists.below(), at).under(Level(offsets_of(counts), level.stretch))
