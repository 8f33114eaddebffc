"""Writes a float tensor: scales its columns, checks their rounding, and lays them side by side."""

import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import types
from numba.extending import intrinsic

from jaggraph import _jit
from jaggraph._errors import Unusable, blaming
from jaggraph._expressions.buffers import Values
from jaggraph._expressions.terms import Expression
from jaggraph._jit import address, kernel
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
                    check_rounding(data, null, expression)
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
                raise _not_finite(expression, values, wrong[0])


def _standardized(data: Array, scale: Scale, columns: slice) -> Array:
    """`data` is those `columns` of the tensor that `scale` is for."""
    dtype = np.float32 if data.dtype == np.float32 else np.float64
    means, deviations = scale
    mean = means.flat[columns].reshape(data.shape[1:]).astype(dtype)
    deviation = deviations.flat[columns].reshape(data.shape[1:]).astype(dtype)
    standardized: Array = np.subtract(data.astype(dtype, copy=False), mean) / deviation
    return standardized


def _not_finite(expression: Expression, values: Values, position: int) -> Unusable:
    """The error for the value at that position, which a float tensor would not hold as a finite number."""
    fault = _fault(values, position)
    text = expression.text
    remedies = 'To put 0 in place of all such values, set missing=0. To let them through, set missing="keep"'
    if fault == "null":
        is_valid = f"not isnull({text})"
        remedies += f". To replace them here alone, write fill({text}, 0)"
    else:
        is_valid = f"isfinite(float32({text}))" if "float32" in fault else f"isfinite({text})"
        remedies += f". To replace them here alone, write where({is_valid}, {text}, 0)"
    # The argument starts with "nodes", "edges" or "event", and the cut of the events is the data module's.
    items = expression.argument.partition(".")[0]
    cut = (
        f"those {items}, give {items} the cut" if items in ("nodes", "edges") else "those events, set the cut"
    )
    return Unusable(f"it is {fault}. {remedies}. To drop {cut} {is_valid}")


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


def check_rounding(data: Array, null: Array | None, expression: Expression) -> None:
    """Raises if float32 is too coarse for the values of an expression."""
    if data.dtype == np.float32 or data.itemsize <= 2:  # which float32 holds exactly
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
            text = expression.text
            exact = f"float64({text})" if large.dtype.kind == "f" else text
            origin = f"- {int(lowest)}" if lowest > 0 else f"+ {-int(lowest)}"
            operand = f"({text})" if expression.term.elementwise else text
            raise TooCoarse(
                f"float32 cannot tell large values apart that lie as close together as these, from {lowest} "
                f"to {highest}. Subtract an origin, as in {operand} {origin}. Or keep all digits, by giving "
                f"{exact} as a tensor of its own, outside any list of expressions. Or accept the rounding, "
                f"with float32({text})"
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
_SIDE = 4  # of the squares in which columns are turned into rows
_TILE_ROWS = 128  # that are checked while they are still in the processor's first cache
_EXPONENT = np.uint32(0x7F800000)  # These bits of a float32 are all set in NaN and infinity.


def write_columns(arrays: Sequence[Array], out: Array) -> bool:
    """Lays arrays `[n, width]` side by side in `out`, and tells whether all their values are finite."""
    is_for_numpy = (
        out.dtype != np.float32 or len(arrays) == 1 or max(array.shape[1] for array in arrays) > _WIDE
    )
    if is_for_numpy:
        np.concatenate(arrays, axis=1, out=out)
        return bool(np.isfinite(out).all())

    columns = [np.require(column, np.float32, ["C", "A"]) for array in arrays for column in array.T]
    fits = all(len(column) == len(out) for column in columns) and len(columns) == out.shape[1]
    if not fits or not out.flags.c_contiguous:
        raise RuntimeError("the columns do not fit their matrix. Please report this.")
    addresses = np.array([address(column) for column in columns], np.int64)
    return not _write(addresses, out.view(np.uint32))


@kernel
def _write(addresses: Array, out: Array) -> bool:
    """Writes the columns at those addresses into `out`, and tells whether any value is NaN or infinite."""
    num_rows, width = out.shape
    target = np.int64(out.ctypes.data)
    rows_in_squares = num_rows - num_rows % _SIDE if width >= _SIDE else 0
    highest = np.uint32(0)
    for start in range(0, num_rows, _TILE_ROWS):
        stop = min(start + _TILE_ROWS, num_rows)

        # 1. Squares of values. The last of a row may overlap the one before it.
        for row in range(start, min(stop, rows_in_squares), _SIDE):
            for next_column in range(0, width, _SIDE):
                column = min(next_column, width - _SIDE)
                sources = (
                    addresses[column],
                    addresses[column + 1],
                    addresses[column + 2],
                    addresses[column + 3],
                )
                _transpose(sources, 4 * row, target + 4 * (row * width + column), 4 * width)

        # 2. The rows that fill no square.
        for column in range(width):
            values = numba.carray(_jit.pointer(addresses[column]), num_rows, np.uint32)
            for row in range(max(start, rows_in_squares), stop):
                out[np.uint64(row), column] = values[np.uint64(row)]

        written = numba.carray(_jit.pointer(target + 4 * start * width), (stop - start) * width, np.uint32)
        for value in range(len(written)):
            highest = max(highest, np.uint32(written[value] & _EXPONENT))
    return bool(highest == _EXPONENT)


@intrinsic  # type: ignore[untyped-decorator]
def _transpose(_: Any, sources: Any, offset: Any, target: Any, stride: Any) -> Any:
    """Reads four values `offset` bytes past each of four addresses, and writes them as four rows of four.

    The rows begin at the address `target`, `stride` bytes apart. This is done in vector registers, which
    LLVM does not find by itself.
    """

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        sources, offset, target, stride = args
        vector = ir.VectorType(ir.IntType(32), _SIDE)

        def load(number: int) -> Any:
            source = builder.add(builder.extract_value(sources, number), offset)
            return builder.load(builder.inttoptr(source, vector.as_pointer()), align=4)

        def mixed(first: Any, second: Any, picks: list[int]) -> Any:
            return builder.shuffle_vector(first, second, ir.Constant(vector, picks))

        a, b, c, d = map(load, range(_SIDE))
        for half in ([0, 4, 1, 5], [2, 6, 3, 7]):
            ab = mixed(a, b, half)  # such as a0 b0 a1 b1
            cd = mixed(c, d, half)
            for pair in ([0, 1, 4, 5], [2, 3, 6, 7]):
                builder.store(mixed(ab, cd, pair), builder.inttoptr(target, vector.as_pointer()), align=4)
                target = builder.add(target, stride)

    return types.void(sources, types.int64, types.int64, types.int64), generate
