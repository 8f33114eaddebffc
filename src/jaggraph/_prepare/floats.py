"""Writes a float tensor: scales its columns, checks their rounding, and lays them side by side."""

import math
from collections.abc import Sequence

import numpy as np

from jaggraph._errors import Unusable, blaming
from jaggraph._expressions.buffers import Values
from jaggraph._expressions.terms import Expression
from jaggraph._jit import kernel
from jaggraph._offsets import Array
from jaggraph._prepare.program import Scale

_LARGE = 1e4  # Float32 holds smaller values to a thousandth or better.
_COARSEST = 0.001  # the largest step between float32 values that is accepted, in standard deviations
_PIECE = 1 << 15  # Values are judged so many at a time, since those that lie together are compared.


def write_floats(
    out: Array,
    expressions: Sequence[Expression],
    columns: Sequence[Values],
    scale: Scale | None,
    missing: str | float,
    checks_rounding: bool,
) -> None:
    """Writes the values of some expressions side by side into `out`, some rows of a float tensor."""
    widths = [math.prod(values.data.shape[1:]) for values in columns]
    table = out.reshape(len(out), sum(widths))
    if scale is not None and table.size and scale[0].size != sum(widths):
        with blaming(expressions[0]):
            raise Unusable(f"its tensor has {sum(widths)} values, but standardize has {scale[0].size}")

    floats = []
    start = 0
    with np.errstate(all="ignore"):
        for expression, (data, null), width in zip(expressions, columns, widths, strict=True):
            if scale is not None:  # This comes before the cast, so that times keep their digits.
                data = _standardized(data, scale, slice(start, start + width))
            if checks_rounding and out.dtype == np.float32:
                with blaming(expression):
                    check_rounding(data, null, expression.text)
            data = data.astype(out.dtype, copy=False)
            if null is not None:
                data = np.where(null, np.nan, data)
            floats.append(data.reshape(len(out), width))
            start += width

    all_finite = write_columns(floats, table)
    if all_finite or missing == "keep":
        return
    if missing != "raise":
        table[~np.isfinite(table)] = missing
        return
    for expression, values, written in zip(expressions, columns, floats, strict=True):
        wrong = np.flatnonzero(~np.isfinite(written))
        if len(wrong):
            with blaming(expression):
                raise Unusable(
                    f'it is {_fault(values, wrong[0])}. Set missing to a number or "keep", or mend it with '
                    "fill, where or a cut"
                )


def _standardized(data: Array, scale: Scale, columns: slice) -> Array:
    """`data` is those `columns` of the tensor that `scale` is for."""
    dtype = np.float32 if data.dtype == np.float32 else np.float64
    means, deviations = scale
    mean = means.flat[columns].reshape(data.shape[1:]).astype(dtype)
    deviation = deviations.flat[columns].reshape(data.shape[1:]).astype(dtype)
    standardized: Array = np.subtract(data.astype(dtype, copy=False), mean) / deviation
    return standardized


def _fault(values: Values, position: int) -> str:
    """Why the value at that position is not finite in a float tensor."""
    if values.null is not None and values.null.flat[position]:
        return "null"
    value = float(values.data.flat[position])
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "infinite"
    return f"{value:g}, too large for float32"


class TooCoarse(Unusable):
    """Float32 would blur large values that lie close together, as it does times since 1970."""


def check_rounding(data: Array, null: Array | None, text: str) -> None:
    """Raises if float32 is too coarse for the values of the expression `text`."""
    if data.dtype in (np.float32, bool):
        return
    known = data.reshape(-1) if null is None else data[~null]
    if known.min(initial=0) >= -_LARGE and known.max(initial=0) <= _LARGE:
        return
    for start in range(0, len(known), _PIECE):
        piece = known[start : start + _PIECE]
        sizes = np.abs(piece.astype(np.float64, copy=False))
        large = piece[(sizes > _LARGE) & (sizes <= np.finfo(np.float32).max)]
        if len(large) and _is_blurred(large):
            lowest = large.min()
            highest = large.max()
            exact = f"float64({text})" if large.dtype.kind == "f" else text
            origin = f"- {int(lowest)}" if lowest > 0 else f"+ {-int(lowest)}"
            raise TooCoarse(
                f"float32 cannot tell large values apart that lie as close together as these, from {lowest} "
                f"to {highest}. Either subtract an origin, as in ({text}) {origin}; or give {exact} a tensor "
                f"of its own, and not a place in a list; or accept the rounding with float32({text})"
            )


def _is_blurred(large: Array) -> bool:
    values = large.astype(np.float64)
    largest = np.abs(values).max()
    step = float(np.spacing(np.float32(largest)))
    deviation = values.std()
    if step <= _COARSEST * deviation:
        return False
    # Floats that differ by a few roundings of float64 were meant to be equal.
    if large.dtype.kind == "f" and deviation <= 1e-14 * largest:
        return False
    distinct = np.unique(large)
    is_exact = all(float(np.float32(value)) == value for value in distinct.tolist())
    # A few values say little of their column's spread, so the step may be as large as the gaps between them.
    return len(distinct) > 1 and not is_exact and step > deviation / len(distinct)


_WIDE = 4  # NumPy is as fast with arrays that are wider than this
_AT_ONCE = 8  # columns, whose addresses then fit in the processor's registers
_EXPONENT = np.uint32(0x7F800000)  # These bits of a float32 are all set in NaN and infinity.


def write_columns(arrays: Sequence[Array], out: Array) -> bool:
    """Lays arrays `[n, width]` side by side in `out`, and tells whether all their values are finite."""
    is_for_numpy = (
        out.dtype != np.float32 or len(arrays) == 1 or max(array.shape[1] for array in arrays) > _WIDE
    )
    if is_for_numpy:
        np.concatenate(arrays, axis=1, out=out)
        return bool(np.isfinite(out).all())

    columns = [
        np.require(column, np.float32, ["C", "A"]).view(np.uint32) for array in arrays for column in array.T
    ]
    if any(len(column) != len(out) for column in columns) or len(columns) != out.shape[1]:
        raise RuntimeError("the columns do not fit their matrix. Please report this.")
    for column in columns:
        column.flags.writeable = False  # Numba needs them all to be of one type.
    bits = out.view(np.uint32)
    all_finite = True
    for first in range(0, len(columns), _AT_ONCE):
        if _write(tuple(columns[first : first + _AT_ONCE]), bits, first):
            all_finite = False
    return all_finite


@kernel
def _write(columns: tuple[Array, ...], out: Array, first: int) -> bool:
    """Writes the columns of `out` from `first` on, and tells whether any value is NaN or infinite."""
    highest = np.uint32(0)
    for row in range(len(out)):
        for column in range(len(columns)):
            value = columns[column][row]
            out[row, np.uint64(first + column)] = value
            highest = max(highest, np.uint32(value & _EXPONENT))
    return bool(highest == _EXPONENT)
