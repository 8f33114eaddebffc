"""Casts the values of expressions to the arrays of a batch, and deals with values that are missing."""

import math
import warnings
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, NoReturn

import numpy as np

from jaggraph._expressions.evaluator import Evaluator
from jaggraph._expressions.numbers import is_float
from jaggraph._expressions.program import Program
from jaggraph._expressions.types import Step
from jaggraph._prepare.arithmetic import Arithmetic
from jaggraph._prepare.fusing import Fuser, is_plain
from jaggraph._prepare.nodes import Kept, at_nodes
from jaggraph._recipe.expression import Expression
from jaggraph._recipe.recipe import Output
from jaggraph._sources.column import Array, Column, Level, Unusable, event_of

Scale = tuple[Array, Array]  # the means and deviations of a tensor's columns, float64
_CHECKED = 512  # values of each chunk that are checked for digits lost to float32


class Values(NamedTuple):
    """An expression's values as `[n, ...]`. `levels` has the events' lists of nodes or edges, if any."""

    expression: Expression
    values: Array
    null: Array | None
    levels: tuple[Level, ...]


def values_of(
    evaluator: Evaluator, expression: Expression, column: Column, depth: int, step: Step | None = None
) -> Values:
    """The items `depth` levels down in the column of an expression, or of one `step` of it."""
    with evaluator.blaming(expression):
        values, null = evaluator.tensor(step or evaluator.steps[expression], column, depth)
    return Values(expression, values, null, column.levels[:depth])


def event_values(evaluator: Evaluator, expressions: Iterable[Expression]) -> list[Values]:
    return [
        values_of(evaluator, expression, evaluator.per_event(expression), 0) for expression in expressions
    ]


def node_values(
    evaluator: Evaluator, expressions: Sequence[Expression], kept: Kept
) -> tuple[list[Values], Array | None]:
    """The expressions at the kept nodes; or at all stored nodes, with the `rows` that are still to be taken.

    The second spares a copy of each column, as the rows are taken while the tensor is written.
    """
    kept, rows = _computed_at(evaluator, expressions, kept)
    return [_node_values(evaluator, expression, kept) for expression in expressions], rows


def _computed_at(
    evaluator: Evaluator, expressions: Sequence[Expression], kept: Kept
) -> tuple[Kept, Array | None]:
    types = [evaluator.steps[expression].type for expression in expressions]
    if (
        kept.rows is not None
        and evaluator.chunk.row is None
        and all(len(each.axes) == each.has_nodes for each in types)
    ):
        return Kept(kept.stored, kept.stored), kept.rows
    return kept, None


def _node_values(evaluator: Evaluator, expression: Expression, kept: Kept) -> Values:
    return values_of(evaluator, expression, at_nodes(evaluator, expression, kept), 1)


def node_array(
    program: Program, evaluator: Evaluator, output: Output, kept: Kept, scale: Scale | None
) -> Array:
    """One tensor of the kept nodes."""
    if output.matrix:
        out, finite = _node_matrix(program, evaluator, output.expressions, kept, scale)
        if finite or program.recipe.missing != "raise":
            return out if finite else _mended(out, program.recipe.missing)
    # For a matrix, this way only finds the value that is missing, and names it.
    return to_array(program, evaluator, output, *node_values(evaluator, output.expressions, kept), scale)


def _node_matrix(
    program: Program, evaluator: Evaluator, expressions: Sequence[Expression], kept: Kept, scale: Scale | None
) -> tuple[Array, bool]:
    """The matrix that `to_array` gives, but with float32 arithmetic done while it is written."""
    kept, rows = _computed_at(evaluator, expressions, kept)
    arithmetic, slots = Arithmetic(), list[int]()

    def leaf(step: Step) -> int | None:
        column = at_nodes(evaluator, expression, kept, step)
        plain = column.null is None and column.values.dtype == np.float32
        return arithmetic.columns(np.ascontiguousarray(column.values))[0] if plain else None

    fuser = Fuser(arithmetic, leaf)
    for expression in expressions:
        step = evaluator.steps[expression]
        if not is_plain(step) or (slot := fuser.slot(step)) is None:
            column = _standardized(_node_values(evaluator, expression, kept), scale, len(slots))
            slots += arithmetic.columns(_floats(program, column, np.float32))
        elif scale is None:
            slots.append(slot)
        else:
            mean, deviation = (arithmetic.constant(each[len(slots)]) for each in scale)
            slots.append(arithmetic.apply("divide", arithmetic.apply("subtract", slot, mean), deviation))
    return arithmetic.matrix(slots, int(kept.offsets[-1]), rows)


def to_array(
    program: Program,
    evaluator: Evaluator,
    output: Output,
    columns: Sequence[Values],
    rows: Array | None = None,
    scale: Scale | None = None,
) -> Array:
    """One tensor, of the `rows` of its columns. Values outside `rows` may be anything."""
    first, missing = columns[0], program.recipe.missing
    if not output.matrix and not is_float(first.values) and scale is None:
        return whole_numbers(evaluator, first, rows)
    dtype = np.float64 if not output.matrix and first.expression.term.op == "float64" else np.float32
    starts = accumulate((math.prod(column.values.shape[1:]) for column in columns), initial=0)
    columns = [_standardized(column, scale, start) for column, start in zip(columns, starts, strict=False)]
    floats = [_floats(program, column, dtype) for column in columns]
    if output.matrix:
        arithmetic = Arithmetic()
        slots = [slot for values in floats for slot in arithmetic.columns(values)]
        out, finite = arithmetic.matrix(slots, len(first.values), rows)
    else:
        out = floats[0] if rows is None else floats[0].take(rows, axis=0)
        finite = missing == "keep" or bool(np.isfinite(out).all())
    if finite or missing != "raise":
        return out if finite else _mended(out, missing)
    places = (_first(~np.isfinite(values), rows) for values in floats)
    return _refuse_float(
        evaluator, *next((c, place) for c, place in zip(columns, places, strict=True) if place)
    )


def _mended(out: Array, missing: str | float) -> Array:
    return out if missing == "keep" else np.where(np.isfinite(out), out, out.dtype.type(missing))


def _standardized(column: Values, scale: Scale | None, start: int) -> Values:
    """Scales the tensor's columns from `start` on. It comes before the cast, so times keep their digits."""
    if scale is None:
        return column
    shape, dtype = column.values.shape[1:], np.float32 if column.values.dtype == np.float32 else np.float64
    mean, deviation = (
        each.flat[start : start + math.prod(shape)].reshape(shape).astype(dtype) for each in scale
    )
    with np.errstate(all="ignore"):
        values = np.subtract(column.values.astype(dtype, copy=False), mean)
        values /= deviation
    return column._replace(values=values)


def _floats(program: Program, column: Values, dtype: type[np.floating]) -> Array:
    with np.errstate(all="ignore"):
        if dtype == np.float32 and column.values.dtype not in (np.float32, bool):
            _warn_if_flattened(program, column)
        values = np.ascontiguousarray(column.values, dtype)
    return values if column.null is None else np.ascontiguousarray(np.where(column.null, np.nan, values))


def _warn_if_flattened(program: Program, column: Values) -> None:
    """Warns, once, if float32 makes over a quarter of the neighbouring values equal that were not."""
    if column.expression in program.flattened:
        return
    values = column.values.reshape(-1)[:_CHECKED]
    values = np.sort(values if column.null is None else values[~column.null.reshape(-1)[:_CHECKED]])
    gaps, narrow = np.diff(values), values.astype(np.float32)
    # Floats that differ by a few roundings were meant to be equal.
    differ = gaps > 1e-14 * np.abs(values[1:]) if is_float(values) else gaps != 0
    if 4 * np.count_nonzero(lost := differ & (np.diff(narrow) == 0)) > np.count_nonzero(differ):
        program.flattened.add(column.expression)
        at, text = int(lost.argmax()), column.expression.text
        warnings.warn(
            f"{column.expression}: float32 cannot tell {values[at]} from {values[at + 1]}, so the batch has "
            f'them as equal. Subtract an origin, as in "({text}) - {int(values[at])}", or give it a tensor '
            f'of its own: "{f"float64({text})" if is_float(values) else text}", not in a list.',
            stacklevel=1,
        )


def whole_numbers(evaluator: Evaluator, column: Values, rows: Array | None = None) -> Array:
    """An int64 or boolean tensor."""
    values = column.values
    with evaluator.blaming(column.expression):
        if column.null is not None and (place := _first(column.null, rows)) is not None:
            raise Unusable(
                "it is null, which an integer or boolean tensor cannot hold. Use fill(a, value), or a cut",
                event_of(column.levels, place[0]),
            )
        if values.dtype == object and (place := _first((values >= 2**63) | (values < -(2**63)), rows)):
            raise Unusable(
                f"{values[place]} does not fit in int64. Shorten it, as in a % 2**63; PredictionWriter can "
                "copy the column whole",
                event_of(column.levels, place[0]),
            )
    kept = values if rows is None else values.take(rows, axis=0)
    return np.ascontiguousarray(kept, bool if values.dtype == bool else np.int64)


def _first(wrong: Array, rows: Array | None) -> tuple[int, ...] | None:
    """The index of the first true value within `rows`."""
    flagged = np.asarray(wrong.any(axis=tuple(range(1, wrong.ndim))))
    found = np.flatnonzero(flagged) if rows is None else rows[flagged[rows]]
    return (found[0], *np.argwhere(wrong[found[0]])[0]) if len(found) else None


def _refuse_float(evaluator: Evaluator, column: Values, place: tuple[int, ...]) -> NoReturn:
    value = float(column.values[place])
    what = (
        "NaN" if np.isnan(value) else "infinite" if np.isinf(value) else f"{value:g}, too large for float32"
    )
    if column.null is not None and column.null[place]:
        what = "null"
    with evaluator.blaming(column.expression):
        raise Unusable(
            f'it is {what}. Set missing to a number or "keep", or mend it with fill, where or a cut',
            event_of(column.levels, place[0]),
        )
