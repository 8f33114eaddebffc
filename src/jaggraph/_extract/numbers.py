"""The kinds of value in an expression, and integer arithmetic that never wraps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaggraph._read.arrow import narrowed
from jaggraph._read.column import Array, Unusable

MAX_BITS = 256


def constant(value: bool | int | float | str) -> Array:
    """A literal as an array with no dimensions."""
    if type(value) is int:
        return narrowed(np.array(value, object))
    return np.array(value, np.dtypes.StringDType() if isinstance(value, str) else None)


def is_text(values: Array) -> bool:
    return bool(values.dtype.kind == "T")


def is_float(values: Array) -> bool:
    return bool(values.dtype.kind == "f")


def refuse_text(*operands: Array) -> None:
    if any(map(is_text, operands)):
        raise Unusable('text is not a number. Compare it with == or in, or use code(a, ["u", "g"])')


def reals(*operands: Array) -> list[Array]:
    """Floats of one precision: float32 if that is the only one among them and no column is an integer.

    A literal takes the columns' precision if that can hold it.
    """
    refuse_text(*operands)
    columns = [values.dtype for values in operands if values.ndim and values.dtype != bool]
    narrow = bool(columns) and all(dtype == np.float32 for dtype in columns)
    narrow = narrow and not any(1e38 < abs(v) < np.inf or 0 < abs(v) < 1e-37 for v in operands if not v.ndim)
    return [values.astype(np.float32 if narrow else np.float64, copy=False) for values in operands]


def numbers(*operands: Array) -> list[Array]:
    """`reals` if any is a float, otherwise integers."""
    refuse_text(*operands)
    if any(map(is_float, operands)):
        return reals(*operands)
    return [values.astype(np.int64) if values.dtype == bool else values for values in operands]


def integers(*operands: Array) -> list[Array]:
    if any(map(is_float, operands)):
        raise Unusable('"&", "|", "^", "~" and shifts need booleans or integers. Put comparisons in brackets')
    return numbers(*operands)


def truth(values: Array) -> Array:
    """Booleans, or integers as whether they are not zero."""
    if is_float(values) or is_text(values):
        raise Unusable("a condition must be boolean or integer. Compare the value with something")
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
