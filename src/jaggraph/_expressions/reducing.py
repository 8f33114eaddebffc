"""The reducers, which awkward computes, and `argmax([a, b])`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._expressions.broadcasting import lengths_of, stretched_items
from jaggraph._expressions.lists import as_awkward, emptied, from_awkward, ranges
from jaggraph._expressions.numbers import bits, exactly, is_float, numbers, reals, truth
from jaggraph._sources.column import Array, Column, Level, offsets_of, with_null_lists

_OF_NOTHING = {"sum": False, "any": False, "all": True}  # the others give null
_LIMB = 24  # bits, so that no list is long enough for a sum of them to overflow


def reduced(op: str, column: Column, last_axis: bool) -> Column:
    """One item for each of the column's first lists. `count` counts items; the others pass over nulls."""
    # For some reducers it does not matter how often a list that stretches repeats its item.
    if last_axis or op not in ("min", "max", "mean", "any", "all"):
        column = emptied(column)
    if op == "count":
        return Column(column.levels[0].counts)
    column, levels = _lined_up(column)
    result = _reduced(op, column)
    empty = [(level.offsets, None if level.counts.all() else level.counts == 0) for level in result.levels]
    result = with_null_lists(result.below(len(empty)), empty, _OF_NOTHING.get(op))
    return result if levels is None else result.below(len(levels)).under(*levels)


def _lined_up(column: Column) -> tuple[Column, list[Level] | None]:
    """Stretches each inner list that can be to the longest that it is reduced with.

    Also gives the levels of the result, in which a list stretches if no item gave it a length; `None` if
    nothing stretched.
    """
    if all(level.stretch is None for level in column.levels[1:]):
        return column, None
    levels, count = [], len(column)
    targets = np.arange(count).repeat(column.levels[0].counts)  # the list of the result that each list joins
    for depth in range(1, len(column.levels)):
        lengths, longest = lengths_of(column.levels[depth]), np.zeros(count, np.int64)
        np.maximum.at(longest, targets, lengths)
        levels.append(Level(offsets_of(np.maximum(longest, 1)), longest == 0))
        counts = np.where(lengths < 0, levels[-1].counts[targets], lengths)
        items = stretched_items(column.below(depth), lengths < 0, counts)
        column = items.under(*column.levels[:depth], Level(offsets_of(counts)))
        targets, count = ranges(levels[-1].offsets[targets], offsets_of(counts)), levels[-1].offsets[-1]
    return column, levels


def _reduced(op: str, column: Column) -> Column:
    def fold(function: Any, values: Array) -> Column:
        return from_awkward(function(as_awkward(Column(values, column.null, column.levels)), axis=1))

    if op in ("any", "all"):
        return fold(getattr(ak, op), truth(column.values))
    (values,) = reals(column.values) if op == "mean" else numbers(column.values)
    if op in ("sum", "mean") and is_float(values):
        total = fold(ak.sum, values.astype(np.float64))
        if op == "sum":
            return Column(total.values.astype(values.dtype), None, total.levels)
        known = fold(ak.count, values).values
        return Column((total.values / known).astype(values.dtype), known == 0, total.levels)
    if op == "sum":
        needed = bits(values) + bits(column.levels[0].counts)
        levels = fold(ak.count, values.astype(bool)).levels if len(column.levels) > 1 else ()
        return Column(exactly(partial(_integer_sum, fold), [values], needed), None, levels)
    if op.startswith("arg") and len(column.levels) > 1:
        keys, span = _rank_then_place(values, column.levels, op == "argmax")
        best = fold(ak.min, keys)
        return Column(best.values % span, best.null, best.levels)
    if values.dtype == object:
        # Awkward cannot hold these integers, but their ranks are in the same order.
        distinct, ranks = np.unique(np.append(values, 0), return_inverse=True)
        best = fold(getattr(ak, op), ranks[:-1])
        return best if op.startswith("arg") else Column(distinct[best.values], best.null, best.levels)
    if not is_float(values) or not np.isnan(values).any():
        return fold(getattr(ak, op), values)
    # As in NumPy, NaN is both the least and the greatest. Awkward would pass over it.
    best, has_nan = fold(getattr(ak, op), values), fold(ak.any, np.isnan(values)).values
    nan = fold(ak.argmax, np.isnan(values)).values if op.startswith("arg") else np.nan
    return Column(np.where(has_nan, nan, best.values), best.null, best.levels)


def _rank_then_place(values: Array, levels: Sequence[Level], greatest: bool) -> tuple[Array, int]:
    """Keys whose least is the best value's first node, which is the key modulo the second result.

    Older awkward miscounts the nodes in `argmin` and `argmax` when inner lists differ in length.
    """
    places = ranges(np.zeros(len(levels[0].counts), np.int64), levels[0].offsets)
    for level in levels[1:]:
        places = places.repeat(level.counts)
    ranks, span = np.unique(values, return_inverse=True)[1] + 1, int(places.max(initial=0)) + 1
    ranks = len(values) + 1 - ranks if greatest else ranks
    return np.where(values != values, 0, ranks) * span + places, span


def _integer_sum(fold: Any, values: Array) -> Array:
    """Python's own integers are summed a few bits at a time."""
    if values.dtype != object:
        total: Array = fold(ak.sum, values).values
        return total
    *lower, top = range(0, bits(values) + 1, _LIMB)
    limbs = {shift: (values >> shift) % 2**_LIMB for shift in lower} | {top: values >> top}
    sums = (
        fold(ak.sum, limb.astype(np.int64)).values.astype(object) << shift for shift, limb in limbs.items()
    )
    return np.asarray(sum(sums))


def one_hot(tables: Sequence[tuple[Array, Array | None]]) -> Column:
    """The column that is largest among `[n, width]` values and nulls laid side by side; null if all are 0."""
    columns = [
        np.where(np.isnan(values) if null is None else np.isnan(values) | null, 0, values)
        for values, (_, null) in zip(reals(*(values for values, _ in tables)), tables, strict=True)
    ]
    table = np.concatenate(columns, axis=1)
    best = table.argmax(axis=1) if table.size else np.zeros(len(table), np.int64)
    return Column(best, np.asarray(~table.any(axis=1)))
