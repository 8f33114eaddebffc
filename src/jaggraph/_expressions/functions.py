"""The table of the language's functions. The parser, the evaluator and the manual all read it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from jaggraph._expressions import arithmetic, matching, reducers, reshaping, text
from jaggraph._expressions.arithmetic import (
    alike,
    bitwise,
    exact,
    logic,
    ordering,
    quotient,
    reals,
    rounding,
    shift,
    strict,
    truth,
)


class Function(NamedTuple):
    """One function of the language.

    Attributes:
        call: Takes the operands, and then any literal, such as a shape. `None` if the chunk has the values.
        arguments: The number of operands; or how a call is written, if it has a form of its own; or `None`
            if it has only an operator.
        manual: Its line in the manual. Functions with the same line are listed together.
        elementwise: Whether `call` works on NumPy `Values` that have been lined up. If not, it works on
            awkward arrays with an item for each event.
    """

    call: Callable[..., Any] | None
    arguments: int | str | None
    manual: str
    elementwise: bool


def _each(call: Callable[..., Any], arguments: int | str | None, manual: str) -> Function:
    return Function(call, arguments, manual, elementwise=True)


def _whole(call: Callable[..., Any] | None, arguments: int | str | None, manual: str) -> Function:
    return Function(call, arguments, manual, elementwise=False)


def _reducer(name: str, reducer: reducers.Reducer, manual: str) -> Function:
    return _whole(partial(reducers.reduce, name, reducer), 1, manual)


def _by_key(array: Any, key: Any, *rest: Any) -> Any:
    """`rest` has any further operands of the reducer, and then its name."""
    *more, name = rest
    call = FUNCTIONS[name].call
    assert call is not None
    return matching.by_key(lambda lists: call(lists, *more), array, key, name in ("argmin", "argmax"))


_AS_IN_NUMPY = "As in NumPy"
_OPERATOR = "The operators, under NumPy's names"
_REDUCER = (
    "Reduce the nodes (`axis=0`), or with `axis=-1` the innermost lists, or with `by=key` each key's items"
)
_EDGE = "In `Edges`, the value of `a` at that end of the edge"
_OF_REALS = """log log2 log10 log1p exp exp2 expm1 sqrt cbrt reciprocal sin cos tan sinh cosh tanh arcsin
    arccos arctan arcsinh arccosh arctanh arctan2 copysign logaddexp deg2rad rad2deg isnan isinf isfinite"""
ORDERINGS = ("less", "less_equal", "greater", "greater_equal")

FUNCTIONS: dict[str, Function] = {
    **{
        name: _each(strict(getattr(np, name), reals), getattr(np, name).nin, _AS_IN_NUMPY)
        for name in _OF_REALS.split()
    },
    **{f.__name__: _each(rounding(f), 1, _AS_IN_NUMPY) for f in (np.floor, np.ceil, np.trunc, np.rint)},
    "hypot": _each(strict(arithmetic.hypot, reals), 2, _AS_IN_NUMPY),
    "square": _each(exact(np.square, lambda a: 2 * a), 1, _AS_IN_NUMPY),
    "abs": _each(exact(np.abs), 1, _AS_IN_NUMPY),
    "sign": _each(exact(np.sign), 1, _AS_IN_NUMPY),
    "minimum": _each(exact(np.minimum), 2, _AS_IN_NUMPY),
    "maximum": _each(exact(np.maximum), 2, _AS_IN_NUMPY),
    "clip": _each(exact(np.ndarray.clip), 3, _AS_IN_NUMPY),
    "where": _each(arithmetic.where, 3, _AS_IN_NUMPY),
    "add": _each(exact(np.add, lambda a, b: max(a, b) + 1), 2, _OPERATOR),
    "subtract": _each(exact(np.subtract, lambda a, b: max(a, b) + 1), 2, _OPERATOR),
    "multiply": _each(exact(np.multiply, lambda a, b: a + b), 2, _OPERATOR),
    "divide": _each(strict(np.divide, reals), 2, _OPERATOR),
    "floor_divide": _each(quotient(np.floor_divide), 2, _OPERATOR),
    "mod": _each(quotient(np.mod), 2, _OPERATOR),
    "power": _each(strict(arithmetic.power), 2, _OPERATOR),
    "negative": _each(exact(np.negative), 1, _OPERATOR),
    "logical_and": _each(logic(False), 2, _OPERATOR),
    "logical_or": _each(logic(True), 2, _OPERATOR),
    "logical_not": _each(strict(lambda a: ~truth(a)), 1, _OPERATOR),
    **{f.__name__: _each(strict(f, alike), None, _OPERATOR) for f in (np.equal, np.not_equal)},
    **{name: _each(ordering(getattr(np, name)), None, _OPERATOR) for name in ORDERINGS},
    "bitwise_and": _each(bitwise(np.bitwise_and, logic(False)), None, _OPERATOR),
    "bitwise_or": _each(bitwise(np.bitwise_or, logic(True)), None, _OPERATOR),
    "bitwise_xor": _each(bitwise(np.bitwise_xor), None, _OPERATOR),
    "invert": _each(bitwise(np.invert), None, _OPERATOR),
    "left_shift": _each(shift(np.left_shift), None, _OPERATOR),
    "right_shift": _each(shift(np.right_shift), None, _OPERATOR),
    "isin": _each(arithmetic.isin, None, _OPERATOR),
    "constant": _each(arithmetic.constant, None, _OPERATOR),
    "column": _whole(None, None, _OPERATOR),
    "subscript": _whole(reshaping.subscript, None, _OPERATOR),
    "index": _whole(reshaping.index, None, _OPERATOR),
    "inner": _whole(reshaping.inner_index, None, _OPERATOR),
    "delta_phi": _each(strict(arithmetic.delta_phi, reals), 2, "`a - b` in [-π, π)"),
    "int": _each(arithmetic.to_int, 1, "Truncates, or reads text such as `01`. NaN and infinity give null."),
    "float": _each(arithmetic.to_float(), 1, "Converts a number or text to a float"),
    "float32": _each(arithmetic.to_float(np.float32), 1, "Rounds to float32, even if values become equal"),
    "float64": _each(
        arithmetic.to_float(np.float64),
        1,
        "Computes in float64. A tensor stays float64 if this is the outermost function of all its columns.",
    ),
    text.ALPHABETICAL: _each(
        strict(text.alphabetical), 1, "Lets `<`, `argsort` and `sort_by` order text by its characters"
    ),
    "isnull": _each(arithmetic.isnull, 1, "Whether `a` is null. NaN is not: use `isnan`."),
    "fill": _each(arithmetic.fill, 2, "`b` where `a` is null"),
    "full_like": _each(arithmetic.full_like, 2, "`b` in the shape of `a`"),
    "hash": _each(strict(arithmetic.hashed), 1, "Of an integer or text, for folds: `hash(patient) % 5`"),
    "code": _each(arithmetic.code, 'code(a, ["u", "g"])', "The place of `a` in the list; null if unlisted"),
    "lookup": _each(
        arithmetic.lookup, 'lookup(a, {"u": 1.5})', "The value under the key `a`; null if unlisted"
    ),
    "atomic_number": _each(arithmetic.atomic_number, 1, "Of an element's symbol; null for other text"),
    "count": _whole(reducers.count, 1, _REDUCER),
    "sum": _reducer("sum", reducers.total, _REDUCER),
    "mean": _reducer("mean", reducers.mean, _REDUCER),
    "min": _reducer("min", partial(reducers.extreme, ak.min), _REDUCER),
    "max": _reducer("max", partial(reducers.extreme, ak.max), _REDUCER),
    "any": _reducer("any", partial(reducers.logical, ak.any), _REDUCER),
    "all": _reducer("all", partial(reducers.logical, ak.all), _REDUCER),
    "argmin": _reducer("argmin", partial(reducers.place_of_extreme, ak.argmin), _REDUCER),
    "argmax": _reducer("argmax", partial(reducers.place_of_extreme, ak.argmax), _REDUCER),
    "quantile": _whole(reducers.quantile, 2, _REDUCER),
    "by": _whole(_by_key, None, _OPERATOR),
    "argsort": _whole(
        matching.argsort, 1, "The order of the innermost lists: rising, stable, null and NaN last"
    ),
    "index_of": _whole(matching.index_of, 2, "The first place in the list `b` of each value of `a`, or null"),
    "concat": _whole(reshaping.concat, "concat(a, b, ...)", "Joins lists"),
    "flatten": _whole(reshaping.flatten, 1, "All of an event's values as one list"),
    "reshape": _whole(reshaping.reshape, "reshape(a, [-1, 3])", "Takes positive sizes and at most one -1"),
    "local_index": _whole(reshaping.local_index, 1, "Numbers the items of the innermost lists"),
    "entry": _whole(None, 0, "The row's number in its split"),
    "subentry": _whole(None, 0, "The event's place in its row, under `explode`"),
    "group": _whole(None, 0, "The number of the event's named group, in `train`'s order of names"),
    "file": _whole(None, 0, "The name of the event's file, without its folders and its format's suffixes"),
    "reindex": _whole(
        reshaping.reindex,
        'reindex(i), or reindex(i, "collection")',
        "The place of node `i` once the nodes are cut and sorted",
    ),
    "source": _whole(None, 1, _EDGE),
    "target": _whole(None, 1, _EDGE),
}

REDUCERS = tuple(name for name, function in FUNCTIONS.items() if function.manual == _REDUCER)
