"""What square brackets do. Each function works on a column's first lists."""

import numpy as np

from jaggraph._program.broadcasting import broadcast
from jaggraph._program.lists import Filter, from_awkward, positions, repeated, take
from jaggraph._read.column import Array, Column, Level, offsets_of


def picked(lists: Column, index: Column, owners: Array | None = None, most: int | None = None) -> Column:
    """`a[i]`, where `i` is a constant, or an integer or lists of them for each list. Out of range is null.

    Only a constant counts from the end: in files, a negative index means that there is no such item.
    `owners` has the list that each event of `index` looks in, if that is not its own.
    """
    level = lists.levels[0]
    owner = Column(np.arange(len(lists)) if owners is None else owners)
    for below in index.levels:
        owner = repeated(owner, below.counts)
    starts, counts = level.offsets[owner.values], level.counts[owner.values]
    number = np.asarray(np.clip(index.values, -(2**62), 2**62)).astype(np.int64)
    if level.stretch is not None:
        number = np.where(level.stretch[owner.values] & (number >= 0 if number.ndim else True), 0, number)
    if not index.values.ndim:
        number = np.where(number < 0, number + counts, number)
    found = (number >= 0) & (number < counts) & (True if index.null is None else ~index.null)
    return take(lists.below(), np.where(found, starts + number, -1), most).under(*index.levels)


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
