"""The operations that look at an event's nodes together: broadcasting, reducers and subscripts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaggraph._extract.numbers import bits, exactly, is_float, numbers, reals, truth
from jaggraph._read.column import Array, Column, Unusable, as_lists, kept_offsets


def check_lengths(offsets: Array, other: Array) -> None:
    if other is not offsets and not np.array_equal(offsets, other):
        event = int(np.flatnonzero(offsets != other)[0]) - 1
        a, b = (each[event + 1] - each[event] for each in (offsets, other))
        raise Unusable(
            f"it joins lists of different lengths, {a} and {b}. Lists that differ are separate collections: "
            "give each its own Nodes, or reduce one with sum, max or [0]",
            event,
        )


def spread(column: Column, offsets: Array) -> Column:
    """`column` with a value for each of those nodes. A literal stays as it is."""
    if column.offsets is not None:
        check_lengths(offsets, column.offsets)
        return column
    if not column.values.ndim:
        return column
    counts = offsets[1:] - offsets[:-1]
    null = None if column.null is None else column.null.repeat(counts, axis=0)
    return Column(column.values.repeat(counts, axis=0), null, offsets)


def aligned(columns: Sequence[Column]) -> tuple[list[Array], list[Array | None], Array | None]:
    """Values and nulls that broadcast, and their offsets. As in awkward, outer axes are matched first."""
    offsets = next((column.offsets for column in columns if column.offsets is not None), None)
    if offsets is not None:
        columns = [spread(column, offsets) for column in columns]
    ndim = max(column.values.ndim for column in columns)

    def deepened(array: Array) -> Array:
        return array.reshape(array.shape + (1,) * (ndim - array.ndim)) if 0 < array.ndim < ndim else array

    nulls = [None if column.null is None else deepened(column.null) for column in columns]
    return [deepened(column.values) for column in columns], nulls, offsets


def reduced(op: str, column: Column) -> Column:
    """One value per event. `count` counts nodes; the others pass over nulls."""
    values, null, offsets = _lists(column, f"{op} needs")
    counts = np.diff(offsets)
    if op == "count":
        if values.dtype == bool:
            raise Unusable("count of booleans would count the false ones too. Use sum, or count(a[mask])")
        return Column(counts)

    def fold(function: Any, array: Array, neutral: Any = 0) -> Array:
        out = np.full((len(counts), *array.shape[1:]), neutral, array.dtype)
        array = array if null is None else np.where(null, np.array(neutral, array.dtype), array)
        out[counts > 0] = function.reduceat(array, offsets[:-1][counts > 0])
        return out

    if op in ("any", "all"):
        return Column(fold(np.logical_or if op == "any" else np.logical_and, truth(values), op == "all"))
    (values,) = reals(values) if op == "mean" else numbers(values)
    if op == "sum" and not is_float(values):
        return Column(exactly(lambda a: fold(np.add, a), [values], bits(values) + bits(counts)))
    known = counts.reshape(-1, *[1] * (values.ndim - 1)) if null is None else fold(np.add, 1 - null)
    if op in ("sum", "mean"):
        total = fold(np.add, values.astype(np.float64))
        result = (total if op == "sum" else total / known).astype(values.dtype)
    elif op == "min":
        result = fold(np.minimum, values, np.inf if is_float(values) else values.max(initial=0))
    else:
        result = fold(np.maximum, values, -np.inf if is_float(values) else values.min(initial=0))
    return Column(result, None if op == "sum" else np.broadcast_to(known == 0, result.shape))


def subscript(column: Column, index: Column) -> Column:
    """`a[mask]`, or `a[i]` for a literal, an event's or a node's integer.

    Only a literal counts from the end: in files, a negative index means that there is no such node.
    """
    values, null, offsets = _lists(column, "[...] needs")
    if index.values.ndim > 1 or index.values.dtype.kind not in "biO":
        raise Unusable("an index must be an integer, or a boolean for each node")
    if index.values.dtype == bool:
        if index.offsets is None:
            raise Unusable("a mask needs a boolean for each node")
        check_lengths(offsets, index.offsets)
        keep = np.flatnonzero(index.values if index.null is None else index.values & ~index.null)
        return Column(values[keep], None if null is None else null[keep], kept_offsets(offsets, keep))
    starts, counts = offsets[:-1], np.diff(offsets)
    if index.offsets is not None:
        starts, counts = (each.repeat(np.diff(index.offsets)) for each in (starts, counts))
    number = np.asarray(np.clip(index.values, -(2**62), 2**62)).astype(np.int64)
    if not number.ndim and number < 0:
        number = number + counts
    found = (number >= 0) & (number < counts) & (True if index.null is None else ~index.null)
    result = np.zeros((len(counts), *values.shape[1:]), values.dtype)
    result_null, rows = np.ones(result.shape, bool), (starts + number)[found]
    result[found], result_null[found] = values[rows], False if null is None else null[rows]
    return Column(result, result_null, index.offsets)


def inner(column: Column, index: tuple[int | slice, ...]) -> Column:
    """`a[:, ...]`, which indexes the axes after an event's first."""
    full = (*[slice(None)] * (2 if column.offsets is None else 1), *index)
    try:
        return Column(column.values[full], None if column.null is None else column.null[full], column.offsets)
    except IndexError:
        shape = list(column.values.shape[len(full) - len(index) :])
        raise Unusable(f"the index does not fit the inner axes, which have the shape {shape}") from None


def _lists(column: Column, what: str) -> tuple[Array, Array | None, Array]:
    if column.offsets is None:
        if column.values.ndim < 2:
            raise Unusable(f"{what} a list for each event, but this is a single value")
        column = as_lists(column.values, column.null)
    assert column.offsets is not None
    return column.values, column.null, column.offsets
