"""Moves whole items of a column, nested or not, and shows a column to awkward.

Selecting and repeating are plain NumPy on the offsets. The epoch is 1.14 and 1.06 times as fast as with
awkward's mask and broadcast (`benchmarks/kernels.py`).
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._recipe.expression import Path
from jaggraph._sources.column import Array, Column, Level, Unusable, even_level, offsets_of

MOST_VALUES = 1 << 27


class TooLarge(Unusable):
    """A result would hold `size` values, which is more than its caller allows."""

    def __init__(self, size: int) -> None:
        super().__init__(
            f"it would make {size:,} values or more at once, and the limit is {MOST_VALUES:,}. Shorten the "
            "lists with a mask or a slice before you pair them, or find near pairs with Edges"
        )
        self.size = int(size)


def check_size(size: int, most: int | None) -> None:
    if most is not None and size > most:
        raise TooLarge(size)


def as_awkward(column: Column) -> Any:
    """An awkward view of a column's buffers. A list that stretches shows as its one item."""
    layout = ak.contents.NumpyArray(column.values)
    if column.null is not None:
        mask = ak.index.Index8(np.ascontiguousarray(column.null).view(np.int8))
        layout = ak.contents.ByteMaskedArray(mask, layout, valid_when=False)
    for level in reversed(column.levels):
        layout = ak.contents.ListOffsetArray(ak.index.Index64(level.offsets), layout)
    return ak.Array(layout)


def from_awkward(array: Any) -> Column:
    """The reverse of `as_awkward`."""
    layout, levels = array.layout, []
    while layout.is_list:
        layout = layout.to_ListOffsetArray64(True)
        levels.append(Level(layout.offsets.data))
        layout = layout.content[: layout.offsets[-1]]
    values = ak.to_numpy(layout)
    null = np.ma.getmaskarray(values) if np.ma.is_masked(values) else None
    return Column(np.ma.filled(values, 0), null, tuple(levels))


def positions(level: Level, first: int = 0) -> Any:
    """The lists of `level` as awkward lists of their items' positions, counted from `first`.

    Awkward rearranges these, and `take` then fetches the items, which may be text or very large integers.
    """
    return as_awkward(Column(np.arange(first, first + level.offsets[-1]), None, (level,)))


def ranges(starts: Array, offsets: Array) -> Array:
    """For each list of `offsets`, as many consecutive numbers as it has items, from its start on."""
    numbers: Array = (starts - offsets[:-1]).repeat(offsets[1:] - offsets[:-1])
    numbers += np.arange(len(numbers))
    return numbers


def take(column: Column, at: Array, most: int | None = None) -> Column:
    """The items at those positions, with a null for -1. Past `most` values, it raises `TooLarge`."""
    missing = at < 0 if at.min(initial=0) < 0 else None
    if not column.levels:
        if not len(column):
            return Column(np.zeros(len(at), column.values.dtype), np.ones(len(at), bool))
        null = None if column.null is None else column.null.take(at)
        return Column(column.values.take(at), null if missing is None else _either(missing, null))
    level = column.levels[0]
    starts, counts = level.offsets[at], level.offsets[at + 1] - level.offsets[at]
    stretch = None if level.stretch is None or not len(column) else level.stretch[at]
    if missing is not None:
        starts[missing], counts[missing], stretch = -1, 1, _either(missing, stretch)
    offsets = offsets_of(counts)
    check_size(offsets[-1], most)
    return take(column.below(), ranges(starts, offsets), most).under(Level(offsets, stretch))


def _either(mask: Array, other: Array | None) -> Array:
    return mask if other is None else mask | other


def repeated(column: Column, counts: Array, most: int | None = None) -> Column:
    """Each item `counts` times over. A constant stays as it is."""
    if not column.values.ndim:
        return column
    if column.levels:
        return take(column, np.arange(len(counts)).repeat(counts), most)
    return Column(column.values.repeat(counts), None if column.null is None else column.null.repeat(counts))


def full(column: Column, length: int) -> Column:
    """A constant as `length` values. Any other column stays as it is."""
    if column.values.ndim:
        return column
    return Column(column.values.repeat(length), None if column.null is None else column.null.repeat(length))


class Filter:
    """Keeps the same items of many columns. Columns that share their offsets share the work."""

    def __init__(self, keep: Array) -> None:
        self._keep = keep
        self._levels: dict[int, tuple[Level, Filter, Level]] = {}

    def __call__(self, column: Column) -> Column:
        if not column.levels:
            return Column(column.values[self._keep], None if column.null is None else column.null[self._keep])
        level = column.levels[0]
        if id(level) not in self._levels:
            stretch = None if level.stretch is None else level.stretch[self._keep]
            kept = Level(offsets_of(level.counts[self._keep]), stretch)
            self._levels[id(level)] = kept, Filter(self._keep.repeat(level.counts)), level
        kept, items, _ = self._levels[id(level)]
        return items(column.below()).under(kept)


class Filtered(Mapping[Path, Column]):
    """Some rows of the columns `whole`. A column is copied only if it is asked for."""

    def __init__(self, columns: Mapping[Path, Column], keep: Array) -> None:
        if isinstance(columns, Filtered):
            both = columns.keep.copy()
            both[columns.keep] = keep
            columns, keep = columns.whole, both
        self.whole: Mapping[Path, Column] = columns
        self.keep: Array = keep
        self._filter, self._copied = Filter(keep), dict[Path, Column]()

    def __getitem__(self, path: Path) -> Column:
        if path not in self._copied:
            self._copied[path] = self._filter(self.whole[path])
        return self._copied[path]

    def __iter__(self) -> Iterator[Path]:
        return iter(self.whole)

    def __len__(self) -> int:
        return len(self.whole)


def emptied(column: Column, depth: int = 0) -> Column:
    """`column` with the null lists at that depth made empty."""
    level = column.levels[depth]
    if level.stretch is None:
        return column
    items = Filter((~level.stretch).repeat(level.counts))(column.below(depth + 1))
    return items.under(*column.levels[:depth], Level(offsets_of(level.counts * ~level.stretch)))


def wrapped(column: Column, stretch: bool = False) -> Column:
    """Each item in a list of its own."""
    return column.under(
        Level(even_level(len(column), 1).offsets, np.ones(len(column), bool) if stretch else None)
    )


def end_to_end(columns: Sequence[Column]) -> Column:
    """The items of several columns of the same depth, in turn."""
    levels = []
    for same in zip(*(column.levels for column in columns), strict=True):
        stretch = _masks([level.stretch for level in same], [len(level.counts) for level in same])
        levels.append(Level(offsets_of(np.concatenate([level.counts for level in same])), stretch))
    null = _masks([column.null for column in columns], [len(column.values) for column in columns])
    return Column(np.concatenate([column.values for column in columns]), null, tuple(levels))


def _masks(masks: list[Array | None], lengths: list[int]) -> Array | None:
    if all(mask is None for mask in masks):
        return None
    return np.concatenate(
        [np.zeros(n, bool) if m is None else m for m, n in zip(masks, lengths, strict=True)]
    )
