"""The operations that work on each value by itself, on flat NumPy arrays.

A result is null where an operand is null, unless the operation says otherwise. The operands' kinds have
been checked (see `kinds.py`).
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from jaggraph._expressions.hashing import hashed
from jaggraph._expressions.numbers import (
    alike,
    bits,
    constant,
    exactly,
    is_float,
    numbers,
    reals,
    truth,
)
from jaggraph._jit import kernel
from jaggraph._recipe.expression import COMPARISONS, FLOAT_FUNCTIONS, FLOAT_PAIR_FUNCTIONS, ROUNDINGS
from jaggraph._sources.arrow import narrowed
from jaggraph._sources.column import Array, Column

Null = Array | None
# For integer operands of these lengths in bits, the most that the result can need.
_GROWTH: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("add", "subtract"), lambda a, b: max(a, b) + 1),
    **dict.fromkeys(("abs", "negative", "sign", "minimum", "maximum", "clip"), lambda *each: max(each)),
    "multiply": lambda a, b: a + b,
    "square": lambda a: 2 * a,
}


def apply(op: str, literal: Any, operands: Sequence[Column]) -> Column:
    """`op` of flat operands, each of which is a constant or as long as the others."""
    values, null = _apply(op, literal, [each.values for each in operands], [each.null for each in operands])
    values = np.asarray(values)
    return Column(values, None if null is None or not null.any() else np.broadcast_to(null, values.shape))


def _apply(op: str, literal: Any, values: Sequence[Array], nulls: Sequence[Null]) -> tuple[Array, Null]:
    if op in ("bitwise_and", "bitwise_or") and all(each.dtype == bool for each in values):
        op = op.replace("bitwise", "logical")
    if op in _NULL_AWARE:
        return _NULL_AWARE[op](values, nulls)
    if op in ("isin", "code"):
        codes = _code(values[0], literal)
        return (codes >= 0, nulls[0]) if op == "isin" else (codes, _either(nulls[0], codes < 0))
    if op in _PARTIAL:
        result, undefined = _PARTIAL[op](*values)
        return result, _either(*nulls, undefined)
    return _total(op, values), _either(*nulls)


def _either(*nulls: Null) -> Null:
    present = [null for null in nulls if null is not None]
    return reduce(np.logical_or, present) if present else None


def _total(op: str, values: Sequence[Array]) -> Any:
    if op in _SPECIAL:
        return _SPECIAL[op](*values)
    function = getattr(np, op)
    if op in FLOAT_FUNCTIONS or op in FLOAT_PAIR_FUNCTIONS:
        return function(*reals(*values))
    if op in COMPARISONS:
        return function(*alike(*values))
    if op in ("bitwise_and", "bitwise_or", "bitwise_xor", "invert"):
        if all(each.dtype == bool for each in values):
            return function(*values)
        return exactly(function, numbers(*values), 0)
    operands = numbers(*values)
    if is_float(operands[0]):
        return function(*operands)
    return operands[0] if op in ROUNDINGS else exactly(function, operands, _GROWTH[op](*map(bits, operands)))


def _code(values: Array, categories: Sequence[Any]) -> Array:
    codes = np.full(values.shape, -1)
    for number, category in reversed(list(enumerate(categories))):
        np.copyto(codes, number, where=np.equal(*alike(values, constant(category))))
    return codes


def _hypot(first: Array, second: Array) -> Any:
    a, b = reals(first, second)
    if a.dtype != np.float32 or a.shape != b.shape:
        return np.hypot(a, b)
    out, views = np.empty(a.shape, np.float32), [a.ravel()[:], b.ravel()[:]]
    for view in views:
        view.flags.writeable = False  # as Arrow's are: one compilation serves both
    _hypot32(views[0], views[1], out.reshape(-1))
    return out


@kernel
def _hypot32(a: Array, b: Array, out: Array) -> None:
    """The same expression as in `_prepare/arithmetic.py`. The squares are float64, so they cannot overflow."""
    for i in range(len(out)):
        out[i] = np.sqrt(np.float64(a[i]) * a[i] + np.float64(b[i]) * b[i])


def _delta_phi(a: Array, b: Array) -> Any:
    gap = np.subtract(*reals(a, b))
    return gap - math.tau * np.floor((gap + math.pi) / math.tau)


def _power(base: Array, exponent: Array) -> Any:
    operands = numbers(base, exponent)
    if not is_float(operands[0]) and not exponent.ndim and exponent >= 0:
        return exactly(np.power, operands, bits(operands[0]) * int(exponent))
    a, b = reals(base, exponent)
    return np.square(a) if not b.ndim and b == 2 else np.power(a, b)


def _quotient(function: Callable[..., Any], first: Array, second: Array) -> tuple[Array, Null]:
    a, b = numbers(first, second)
    if is_float(a):
        return function(a, b), None
    return exactly(function, [a, np.where(b == 0, 1, b)], bits(a)), np.asarray(b == 0)


def _shift(left: bool, first: Array, second: Array) -> tuple[Array, Null]:
    a, b = numbers(first, second)
    needed = bits(a) + left * int(b.max(initial=0))
    return exactly(np.left_shift if left else np.right_shift, [a, np.where(b < 0, 0, b)], needed), b < 0


def _int(values: Array) -> tuple[Array, Null]:
    (values,) = numbers(values)
    if not is_float(values):
        return values, None
    finite = np.isfinite(values)
    values = np.where(finite, values, 0)
    if np.abs(values).max(initial=0) < 2.0**63:
        return values.astype(np.int64), ~finite
    return narrowed(np.asarray(np.frompyfunc(int, 1, 1)(values), object)), ~finite


def _isnull(values: Sequence[Array], nulls: Sequence[Null]) -> tuple[Array, Null]:
    return np.zeros(values[0].shape, bool) if nulls[0] is None else nulls[0], None


def _fill(values: Sequence[Array], nulls: Sequence[Null]) -> tuple[Array, Null]:
    null = _isnull(values, nulls)[0]
    return np.where(null, *alike(values[1], values[0])), None if nulls[1] is None else null & nulls[1]


def _where(values: Sequence[Array], nulls: Sequence[Null]) -> tuple[Array, Null]:
    test, null = truth(values[0]), None
    if nulls[1] is not None or nulls[2] is not None:
        null = np.where(test, *(False if each is None else each for each in nulls[1:]))
    return np.where(test, *alike(*values[1:])), _either(nulls[0], null)


def _full_like(values: Sequence[Array], nulls: Sequence[Null]) -> tuple[Array, Null]:
    return np.full(np.broadcast(*values).shape, values[1], values[1].dtype), nulls[1]


def _logic(decisive: bool, values: Sequence[Array], nulls: Sequence[Null]) -> tuple[Array, Null]:
    """As in SQL, `null or true` is true and `null and false` is false."""
    a, b = map(truth, values)
    null = _either(*nulls)
    if null is None:
        return a | b if decisive else a & b, None
    known = [True if each is None else ~each for each in nulls]
    decided = ((a == decisive) & known[0]) | ((b == decisive) & known[1])
    return decided == decisive, null & ~decided


_SPECIAL: dict[str, Callable[..., Any]] = {
    "hypot": _hypot,
    "delta_phi": _delta_phi,
    "power": _power,
    "logical_not": lambda values: ~truth(values),
    "float": lambda values: reals(values)[0],
    "float64": lambda values: values.astype(np.float64, copy=False),
    "hash": hashed,
}
_PARTIAL: dict[str, Callable[..., tuple[Array, Null]]] = {
    "mod": partial(_quotient, np.mod),
    "floor_divide": partial(_quotient, np.floor_divide),
    "left_shift": partial(_shift, True),
    "right_shift": partial(_shift, False),
    "int": _int,
}
_NULL_AWARE: dict[str, Callable[..., tuple[Array, Null]]] = {
    "isnull": _isnull,
    "fill": _fill,
    "where": _where,
    "full_like": _full_like,
    "logical_and": partial(_logic, False),
    "logical_or": partial(_logic, True),
}
