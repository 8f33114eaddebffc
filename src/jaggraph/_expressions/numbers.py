"""Brings operands to one kind of number, and does integer arithmetic that never wraps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaggraph._sources.arrow import narrowed
from jaggraph._sources.column import Array, Unusable

MAX_BITS = 256
_FLOAT32: np.dtype[Any] = np.dtype(np.float32)
_FLOAT64: np.dtype[Any] = np.dtype(np.float64)


def constant(value: bool | int | float | str) -> Array:
    """A literal as an array with no dimensions."""
    if type(value) is int:
        return narrowed(np.array(value, object))
    return np.array(value, np.dtypes.StringDType() if isinstance(value, str) else None)


def is_text(values: Array) -> bool:
    return bool(values.dtype.kind == "T")


def is_float(values: Array) -> bool:
    return bool(values.dtype.kind == "f")


def fits_float32(literal: Any) -> bool:
    size = abs(float(literal))
    return not (1e38 < size < np.inf or 0 < size < 1e-37)


def reals(*operands: Array) -> list[Array]:
    """The operands as floats of one precision: float32 if every column of numbers among them is float32.

    A constant takes the columns' precision if that can hold it.
    """
    dtype = _FLOAT64
    for values in operands:
        if values.ndim and values.dtype == _FLOAT32:
            dtype = _FLOAT32
        elif values.dtype.kind != "b" and (values.ndim or not fits_float32(values)):
            dtype = _FLOAT64
            break
    return [values.astype(dtype, copy=False) for values in operands]


def numbers(*operands: Array) -> list[Array]:
    """`reals` if any is a float, otherwise integers."""
    if any(map(is_float, operands)):
        return reals(*operands)
    return [values.astype(np.int64) if values.dtype == bool else values for values in operands]


def alike(*operands: Array) -> Sequence[Array]:
    """All text, all booleans or all numbers of one kind."""
    same = is_text(operands[0]) or all(each.dtype == bool for each in operands)
    return operands if same else numbers(*operands)


def truth(values: Array) -> Array:
    """Booleans, or integers as whether they are not zero."""
    return values.astype(bool, copy=False)


def bits(values: Array) -> int:
    """The length in bits of the largest magnitude."""
    return max(int(values.max(initial=0)), -int(values.min(initial=0))).bit_length()


def exactly(function: Callable[..., Any], operands: list[Array], needed: int) -> Array:
    """`function` of integers, in Python's own if the result may need more bits than int64 has."""
    if needed > MAX_BITS:
        raise Unusable(f"an integer may grow past {MAX_BITS} bits. Use float(a)")
    if needed <= 63 and all(values.dtype != object for values in operands):
        return np.asarray(function(*operands))
    return narrowed(np.asarray(function(*(values.astype(object) for values in operands)), object))
