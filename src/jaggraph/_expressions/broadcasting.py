"""Gives columns the same lists, and checks that lists which must be equally long are."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from jaggraph._expressions.lists import check_size, repeated
from jaggraph._sources.column import Array, Column, Level, Unusable, even_level, event_of, offsets_of


def broadcast(
    columns: Sequence[Column], depth: int, has_nodes: bool, most: int | None
) -> tuple[list[Level], list[Column]]:
    """The first `depth` levels that the columns come to share, and each column's items below those.

    A column with fewer levels has its values repeated, and so has a list that stretches. Past `most` values,
    it raises `TooLarge` before they are made.
    """
    levels: list[Level] = []
    items = list(columns)
    for _ in range(depth):
        own = [column.levels[0] for column in items if column.levels]
        if all(each.stretch is None and _equal(each.offsets, own[0].offsets) for each in own):
            level = own[0]
            items = [_below(each, level) for each in items]
        else:
            level, items = _stretched(items, levels, bool(levels) or not has_nodes, most)
        levels.append(level)
    return levels, items


def _below(column: Column, level: Level) -> Column:
    """A value for each item of `level`. A constant needs no counts, which take time to work out."""
    if column.levels:
        return column.below()
    return repeated(column, level.counts) if column.values.ndim else column


def _equal(offsets: Array, other: Array) -> bool:
    return offsets is other or np.array_equal(offsets, other)


def _stretched(
    columns: list[Column], above: list[Level], inner: bool, most: int | None
) -> tuple[Level, list[Column]]:
    """One level of `broadcast` in which lists differ. Below, a length of -1 is a list that stretches."""
    lengths = {number: lengths_of(column.levels[0]) for number, column in enumerate(columns) if column.levels}
    longest = np.max(list(lengths.values()), axis=0)
    even = inner and all(np.ptp(each[each >= 0]) == 0 for each in lengths.values() if (each >= 0).any())
    if even and any(((each == 1) & (longest > 1)).any() for each in lengths.values()):
        # Inner lists of one size each are the axes of tensors whose type does not say so. As in NumPy, an
        # axis of size 1 stretches.
        lengths = {number: np.where(each == 1, -1, each) for number, each in lengths.items()}
        longest = np.max(list(lengths.values()), axis=0)
    for each in lengths.values():
        if len(wrong := np.flatnonzero((each >= 0) & (each != longest))):
            refuse_lengths(each[wrong[0]], longest[wrong[0]], event_of(above, wrong[0]))
    counts = np.abs(longest)
    level = Level(offsets_of(counts), longest < 0 if (longest < 0).any() else None)
    check_size(level.offsets[-1], most)
    items = []
    for number, column in enumerate(columns):
        if number not in lengths:
            items.append(repeated(column, counts))
        else:
            items.append(stretched_items(column, lengths[number] < 0, counts, most))
    return level, items


def lengths_of(level: Level) -> Array:
    return level.counts if level.stretch is None else np.where(level.stretch, -1, level.counts)


def stretched_items(column: Column, stretch: Array, counts: Array, most: int | None = None) -> Column:
    """The items of the first lists, of which those marked in `stretch` grow to `counts`."""
    if not stretch.any():
        return column.below()
    return repeated(column.below(), np.where(stretch, counts, 1).repeat(column.levels[0].counts), most)


def refuse_lengths(first: int, second: int, event: int) -> NoReturn:
    raise Unusable(
        f"it joins lists of different lengths, {first} and {second}. Lists that differ are separate "
        "collections: give each its own Nodes, reduce one with sum, max or [0], or pair them as in "
        "a[:, None] - b[None, :]",
        event,
    )


def check_lengths(offsets: Array, other: Array) -> None:
    """Raises unless two sets of offsets, with a list for each event, are the same."""
    if not _equal(offsets, other):
        event = int(np.flatnonzero(offsets != other)[0]) - 1
        refuse_lengths(offsets[event + 1] - offsets[event], other[event + 1] - other[event], event)


class WrongSize(Unusable):
    """A list does not have the size of its axis."""


def sized(column: Column, sizes: Sequence[int | None]) -> Column:
    """`column` with every list as long as its level's entry in `sizes`. `None` leaves a level as it is."""
    for depth, size in enumerate(sizes):
        if size is None:
            continue
        level, above = column.levels[depth], column.levels[:depth]
        lengths = lengths_of(level)
        if len(wrong := np.flatnonzero((lengths != size) & (lengths >= 0))):
            reason = f"a list has {lengths[wrong[0]]} values where others have {size}"
            raise WrongSize(reason, event_of(above, wrong[0]))
        if level.stretch is not None:
            items = (
                column.below(depth + 1)
                if size == 1
                else stretched_items(column.below(depth), level.stretch, np.array(size))
            )
            column = items.under(*above, even_level(len(lengths), size))
    return column
