"""Casts evaluated expressions to the arrays of a batch, and deals with what is missing."""

from collections.abc import Sequence
from typing import Literal, NoReturn

import numpy as np

from jaggraph._extract.copying import interleave, row_bytes
from jaggraph._extract.evaluator import Evaluator
from jaggraph._extract.numbers import is_float, refuse_text
from jaggraph._read.column import Array, Column, Unusable, event_of
from jaggraph._spec.expression import Formula
from jaggraph._spec.recipe import Output

Missing = Literal["raise", "keep"] | float
Scale = tuple[Array, Array]  # means and deviations, float32


def to_array(
    evaluator: Evaluator,
    output: Output,
    columns: Sequence[Column],
    rows: Array | None,
    missing: Missing,
    scale: Scale | None = None,
) -> Array:
    """The `rows` of one tensor's columns. Values outside `rows` may be anything."""
    for formula, column in zip(output.formulas, columns, strict=True):
        with evaluator.blaming(formula):
            refuse_text(column.values)
    if not output.matrix and not is_float(columns[0].values) and scale is None:
        return _whole_numbers(evaluator, output.formulas[0], columns[0], rows)
    floats = [_floats(column) for column in columns]
    if output.matrix:
        out, finite = interleave(floats, rows)
    else:
        out = floats[0] if rows is None else floats[0].take(rows, axis=0)
        finite = missing == "keep" or bool(np.isfinite(out).all())
    if not finite and missing == "raise":
        for formula, column, values in zip(output.formulas, columns, floats, strict=True):
            if (place := _first(~np.isfinite(values), rows)) is not None:
                _refuse_float(evaluator, formula, column, place)
    if scale is not None:
        out = out - scale[0]
        out /= scale[1]
    if not finite and not isinstance(missing, str):
        out = np.where(np.isfinite(out), out, np.float32(missing))
    return out


def _floats(column: Column) -> Array:
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(column.values, np.float32)
    return values if column.null is None else np.ascontiguousarray(np.where(column.null, np.nan, values))


def _whole_numbers(evaluator: Evaluator, formula: Formula, column: Column, rows: Array | None) -> Array:
    values = column.values
    with evaluator.blaming(formula):
        if column.null is not None and (place := _first(column.null, rows)) is not None:
            raise Unusable(
                "it is null, which an integer or boolean tensor cannot hold. Use fill(a, value), or a cut",
                event_of(column.offsets, place[0]),
            )
        if values.dtype == object and (place := _first((values >= 2**63) | (values < -(2**63)), rows)):
            raise Unusable(
                f"{values[place]} does not fit in int64. Shorten it, as in a % 2**63; PredictionWriter can "
                "copy the column whole",
                event_of(column.offsets, place[0]),
            )
    kept = values if rows is None else values.take(rows, axis=0)
    return np.ascontiguousarray(kept, bool if values.dtype == bool else np.int64)


def _first(wrong: Array, rows: Array | None) -> tuple[int, ...] | None:
    """The index of a true value within `rows`."""
    flagged = np.asarray(wrong.reshape(len(wrong), row_bytes(wrong)).any(axis=1))
    found = np.flatnonzero(flagged) if rows is None else rows[flagged[rows]]
    return (found[0], *np.argwhere(wrong[found[0]])[0]) if len(found) else None


def _refuse_float(evaluator: Evaluator, formula: Formula, column: Column, place: tuple[int, ...]) -> NoReturn:
    value = float(column.values[place])
    what = (
        "NaN" if np.isnan(value) else "infinite" if np.isinf(value) else f"{value:g}, too large for float32"
    )
    if column.null is not None and column.null[place]:
        what = "null"
    with evaluator.blaming(formula):
        raise Unusable(
            f'it is {what}. Set missing to a number or "keep", or mend it with fill, where or a cut',
            event_of(column.offsets, place[0]),
        )
