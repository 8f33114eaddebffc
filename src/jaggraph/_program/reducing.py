"""The reducers, which awkward computes, and `argmax([a, b])`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._program.lists import as_awkward, emptied, from_awkward
from jaggraph._program.numbers import bits, exactly, is_float, numbers, reals, truth
from jaggraph._read.column import Array, Column, with_null_lists

_OF_NOTHING = {"sum": False, "any": False, "all": True}  # the others give null
_LIMB = 24  # bits, so that no list is long enough for a sum of them to overflow


def reduced(op: str, column: Column) -> Column:
    """One item for each of the column's first lists. `count` counts items; the others pass over nulls."""
    if op == "count":
        return Column(emptied(column).levels[0].counts)
    for depth in range(len(column.levels)):
        column = emptied(column, depth)
    result = _reduced(op, column)
    # Inner lists get their length from the items. With no items, they fit any length.
    levels = [(level.offsets, None if level.counts.all() else level.counts == 0) for level in result.levels]
    return with_null_lists(result.below(len(levels)), levels, _OF_NOTHING.get(op))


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
    return Column(table.argmax(axis=1) if table.size else np.zeros(len(table), np.int64), ~table.any(axis=1))
