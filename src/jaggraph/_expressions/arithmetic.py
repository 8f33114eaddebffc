"""The functions that work on each value by itself. They are NumPy on buffers that have been lined up.

A result is null where an operand is null, unless the function says otherwise. Integers never wrap.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._errors import OPERAND, Unusable
from jaggraph._expressions.buffers import TEXT, Values, narrowed
from jaggraph._expressions.text import as_numbers, in_order, nanoseconds
from jaggraph._hashing import scrambled
from jaggraph._offsets import Array

MAX_BITS = 256
NOT_A_NUMBER = (
    f"{OPERAND} is text, where a number is needed. To number its values from 0, list them all, as in "
    f'code({OPERAND}, ["first value", "second value"]). If it spells numbers, write float({OPERAND})'
)

_SYMBOLS = """H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br
    Kr Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu
    Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr Rf Db Sg Bh
    Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og"""
_ELEMENTS = {symbol: number for number, symbol in enumerate(_SYMBOLS.split(), 1)}

Elementwise = Callable[..., Values]


# Bringing operands to one type


def constant(value: bool | int | float | str) -> Values:
    if type(value) is int:
        return Values(narrowed(np.array(value, object)))
    return Values(np.array(value, TEXT if isinstance(value, str) else None))


def is_float(data: Array) -> bool:
    return bool(data.dtype.kind == "f")


def reals(*operands: Array) -> list[Array]:
    """The operands as floats of one precision: float32 if every column of numbers among them is float32.

    A constant takes the columns' precision if that can hold it. Booleans fit either.
    """
    has_float32 = False
    needs_float64 = False
    for data in operands:
        if data.dtype.kind == "T":
            raise Unusable(NOT_A_NUMBER, data)
        is_column = data.ndim > 0
        if is_column and data.dtype.char == "f":
            has_float32 = True
        elif data.dtype.kind != "b" and (is_column or not _fits_float32(float(data))):
            needs_float64 = True
    dtype = np.float32 if has_float32 and not needs_float64 else np.float64
    return [data.astype(dtype, copy=False) for data in operands]


def _fits_float32(literal: float) -> bool:
    return not (1e38 < abs(literal) < math.inf or 0 < abs(literal) < 1e-37)


def numbers(*operands: Array) -> list[Array]:
    """`reals` if any is a float, and otherwise integers."""
    for data in operands:
        if data.dtype.kind in "fT":
            return reals(*operands)
    return [data.astype(np.int64) if data.dtype == bool else data for data in operands]


def alike(*operands: Array) -> Sequence[Array]:
    """All text, all booleans, or `numbers`. Beside integers, a constant such as "2024-06-01" is a time."""
    kinds = {data.dtype.kind for data in operands}
    if kinds == {"T", "i"} and not any(data.ndim for data in operands if data.dtype == TEXT):
        with suppress(pa.ArrowInvalid):
            return [nanoseconds(data) if data.dtype == TEXT else data for data in operands]
    if "T" in kinds and len(kinds) > 1:
        text = next(data for data in operands if data.dtype == TEXT)
        raise Unusable(
            f"it mixes text with numbers: {OPERAND} is text. Put quotes around text, and none around a "
            f"number. To read text as a number, write float({OPERAND})",
            text,
        )
    return operands if kinds in ({"T"}, {"b"}) else numbers(*operands)


def truth(data: Array) -> Array:
    """Booleans, or integers as whether they are not zero."""
    if data.dtype.kind in "fT":
        kind, example = ("text", '""') if data.dtype == TEXT else ("a float", "0")
        raise Unusable(
            f"a condition must be boolean or integer, but {OPERAND} is {kind}. Compare it with something, as "
            f"in {OPERAND} != {example}",
            data,
        )
    return data.astype(bool, copy=False)


def passing(condition: Values) -> Array:
    """Where a condition is true. A null is false."""
    return truth(condition.data) if condition.null is None else truth(condition.data) & ~condition.null


def either(*nulls: Array | None) -> Array | None:
    """Where any of those masks is true. `None` is a mask that is false everywhere."""
    present = [null for null in nulls if null is not None]
    return reduce(np.logical_or, present) if present else None


def bits(integers: Array) -> int:
    """The length in bits of the largest magnitude."""
    return max(int(integers.max(initial=0)), -int(integers.min(initial=0))).bit_length()


def exactly(function: Callable[..., Any], operands: Sequence[Array], needed: int) -> Array:
    """`function` of integers, in Python's own if the result may need more bits than int64 has."""
    if needed > MAX_BITS:
        raise Unusable(f"an integer may grow past {MAX_BITS} bits. Use float({OPERAND})")
    if needed <= 63 and all(data.dtype != object for data in operands):
        return np.asarray(function(*operands))
    return narrowed(np.asarray(function(*(data.astype(object) for data in operands)), object))


# Making a function of the language from one of NumPy's


def strict(function: Callable[..., Any], cast: Callable[..., Any] = lambda *data: data) -> Elementwise:
    """`function` of the operands after `cast`. It is null where any of them is."""

    def call(*operands: Values) -> Values:
        data, nulls = zip(*operands, strict=True)
        return Values(np.asarray(function(*cast(*data))), either(*nulls))

    return call


def exact(
    function: Callable[..., Any], growth: Callable[..., int] = lambda *sizes: max(sizes)
) -> Elementwise:
    """A function of floats or integers. For integers of so many bits, `growth` bounds those of the result."""

    def call(*data: Array) -> Any:
        return function(*data) if is_float(data[0]) else exactly(function, data, growth(*map(bits, data)))

    return strict(call, numbers)


subtract = exact(np.subtract, lambda a, b: max(a, b) + 1)


def ordering(function: Callable[..., Any]) -> Elementwise:
    """`<` and its like. The parser passes `by_characters` if an operand is `alphabetical(a)`."""
    compare = strict(function, alike)

    def call(first: Values, second: Values, by_characters: bool = False) -> Values:
        if first.data.dtype == second.data.dtype == TEXT and not by_characters:
            first = in_order(first)
            second = in_order(second)
        return compare(first, second)

    return call


def rounding(function: Callable[..., Any]) -> Elementwise:
    return strict(lambda data: function(data) if is_float(data) else data, numbers)


def quotient(function: Callable[..., Any]) -> Elementwise:
    """`//` or `%`, which for integers is null where the divisor is zero."""

    def call(first: Values, second: Values) -> Values:
        a, b = numbers(first.data, second.data)
        null = either(first.null, second.null)
        if is_float(a):
            return Values(np.asarray(function(a, b)), null)
        return Values(exactly(function, [a, np.where(b == 0, 1, b)], bits(a)), either(null, b == 0))

    return call


def bitwise(function: Callable[..., Any], of_booleans: Elementwise | None = None) -> Elementwise:
    """`&` and its like. `of_booleans` takes its place between conditions, if it treats nulls otherwise."""
    of_integers = strict(lambda *data: exactly(function, data, 0), _integers)
    of_conditions = of_booleans or strict(function)

    def call(*operands: Values) -> Values:
        if all(operand.data.dtype == bool for operand in operands):
            return of_conditions(*operands)
        return of_integers(*operands)

    return call


def shift(function: Callable[..., Any]) -> Elementwise:
    """`<<` or `>>`, which is null for a negative distance."""

    def call(first: Values, second: Values) -> Values:
        a, b = _integers(first.data, second.data)
        needed = bits(a)
        if function is np.left_shift:
            needed += int(b.max(initial=0))
        shifted = exactly(function, [a, np.where(b < 0, 0, b)], needed)
        return Values(shifted, either(first.null, second.null, b < 0))

    return call


def _integers(*operands: Array) -> list[Array]:
    integers = numbers(*operands)
    if is_float(integers[0]):
        raise Unusable(
            '"&", "|", "^", "~" and shifts need booleans or integers. For a power, write "**" in place of '
            '"^". To join comparisons, put each in brackets, or write "and" and "or"'
        )
    return integers


def logic(decisive: bool) -> Elementwise:
    """`or` if true decides, and else `and`. As in SQL, `null or true` is true and `null and false` false."""

    def call(first: Values, second: Values) -> Values:
        a = truth(first.data)
        b = truth(second.data)
        null = either(first.null, second.null)
        if null is None:
            return Values(np.asarray(a | b if decisive else a & b))
        is_decided = passing(Values(a == decisive, first.null)) | passing(Values(b == decisive, second.null))
        return Values(np.asarray(is_decided if decisive else ~is_decided), null & ~is_decided)

    return call


# The functions that NumPy lacks, or has with another meaning


def power(base: Array, exponent: Array) -> Any:
    """Integers stay integers if the exponent is a constant that is not negative."""
    operands = numbers(base, exponent)
    if not is_float(operands[0]) and not exponent.ndim and exponent >= 0:
        return exactly(np.power, operands, bits(operands[0]) * int(exponent))
    a, b = reals(base, exponent)
    return np.square(a) if not b.ndim and b == 2 else np.power(a, b)


def hypot(a: Array, b: Array) -> Any:
    """`np.hypot` is ten times slower, so it is kept for the values whose squares overflow or vanish."""
    result = np.asarray(a * a + b * b)
    np.sqrt(result, out=result)
    if not (result.min(initial=1) > 1e-15 and result.max(initial=1) < 1e15):
        np.hypot(a, b, out=result, where=~((result > 1e-15) & (result < 1e15)))
    return result


def delta_phi(a: Array, b: Array) -> Any:
    gap = a - b
    return gap - math.tau * np.floor((gap + math.pi) / math.tau)


def to_int(operand: Values) -> Values:
    """Truncates. NaN and infinity become null."""
    operand = as_numbers(operand, int)
    (data,) = numbers(operand.data)
    if not is_float(data):
        return Values(data, operand.null)
    finite = np.isfinite(data)
    data = np.where(finite, data, 0)
    null = either(operand.null, ~finite)
    if np.abs(data).max(initial=0) < 2.0**63:
        return Values(data.astype(np.int64), null)
    return Values(narrowed(np.asarray(np.frompyfunc(int, 1, 1)(data), object)), null)


def to_float(dtype: Any = None) -> Elementwise:
    """Converts to `dtype`, or without one to the precision that arithmetic would have."""

    def call(operand: Values) -> Values:
        data, null = as_numbers(operand, float)
        return Values(data.astype(dtype, copy=False) if dtype else reals(data)[0], null)

    return call


def isnull(operand: Values) -> Values:
    return Values(np.broadcast_to(False if operand.null is None else operand.null, operand.data.shape))


def fill(operand: Values, filler: Values) -> Values:
    return where(isnull(operand), filler, Values(operand.data))


def where(condition: Values, first: Values, second: Values) -> Values:
    test = truth(condition.data)
    null = None
    if first.null is not None or second.null is not None:
        null = np.where(test, isnull(first).data, isnull(second).data)
    return Values(np.where(test, *alike(first.data, second.data)), either(condition.null, null))


def full_like(like: Values, filler: Values) -> Values:
    return Values(np.broadcast_arrays(like.data, filler.data)[1], filler.null)


def code(operand: Values, categories: Sequence[Any]) -> Values:
    """The place of each value among the `categories`: the first, if it is listed twice."""
    codes = np.full(operand.data.shape, -1)
    for number, category in reversed(list(enumerate(categories))):
        np.copyto(codes, number, where=np.equal(*alike(operand.data, constant(category).data)))
    return Values(codes, either(operand.null, codes < 0))


def lookup(operand: Values, table: Sequence[tuple[Any, Any]]) -> Values:
    keys, values = zip(*table, strict=True)
    places, null = code(operand, keys)
    results = np.stack(alike(*(constant(value).data for value in values)))
    return Values(results.take(places.reshape(-1)).reshape(places.shape), null)


def atomic_number(operand: Values) -> Values:
    if operand.data.dtype != TEXT:
        raise Unusable("atomic_number takes text, such as 'Fe'")
    symbols, places = np.unique(operand.data, return_inverse=True)
    of_symbols = np.array([_ELEMENTS.get(symbol, 0) for symbol in symbols.tolist()], np.int64)
    elements = np.reshape(of_symbols.take(places), operand.data.shape)
    return Values(elements, either(operand.null, elements == 0))


def isin(operand: Values, categories: Sequence[Any]) -> Values:
    return Values(np.asarray(code(operand, categories).data >= 0), operand.null)


def hashed(data: Array) -> Array:
    """`hash(a)`. Users split their data by it, so its results must never change."""
    if is_float(data):
        raise Unusable(
            f"hash takes integers and text, but {OPERAND} is a float. If it holds whole numbers, write "
            f"hash(int({OPERAND}))"
        )
    flat = data.reshape(-1)
    if flat.dtype == TEXT:
        keys = _text_keys(flat)
    elif flat.dtype == object:
        # An integer that fits in 64 bits is its own key, and a longer one counts as its digits.
        fits = (flat >= -(2**63)) & (flat < 2**64)
        as_int64 = (flat % 2**64).astype(np.uint64).view(np.int64)
        keys = np.where(fits, as_int64, _text_keys(flat.astype(TEXT)))
    else:
        keys = flat.astype(np.int64)
    hashes: Array = (scrambled(keys) & (2**63 - 1)).reshape(data.shape)
    return hashes


def _text_keys(texts: Array) -> Array:
    """For each text, the sum over its UTF-8 bytes of `scrambled(256 * place + byte)`, modulo 2**64."""
    _, ends, data = pa.array(texts.astype(object), pa.large_string()).buffers()
    offsets = np.frombuffer(ends, np.int64, len(texts) + 1)
    places = np.arange(offsets[-1]) - offsets[:-1].repeat(np.diff(offsets))
    totals = np.append(0, scrambled(256 * places + np.frombuffer(data, np.uint8, offsets[-1])).cumsum())
    return np.diff(totals[offsets])
