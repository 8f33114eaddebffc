"""The table of the language's functions. The parser, the evaluator and the manual all read it.

To add a function, give it a row. For one that works on each value by itself, that is all:

    "softplus": elementwise(strict(lambda a: np.logaddexp(0, a), reals), 1, "`log(1 + exp(a))`")
"""

import copyreg
from collections.abc import Callable
from functools import partial
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._expressions import arithmetic, matching, reducers, reshaping, running, shapes, text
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
from jaggraph._expressions.terms import ENTRY, GROUP, SUBENTRY, Function, Kind, Trait


def elementwise(
    call: Callable[..., Any], arguments: int | str | None, manual: str, traits: Trait = Trait.NONE
) -> Function:
    return Function(Kind.ELEMENTWISE, call, arguments, manual, shapes.LIKE_OPERANDS, traits)


def structural(
    call: Callable[..., Any],
    arguments: int | str | None,
    manual: str,
    shape: shapes.ShapeRule,
    traits: Trait = Trait.NONE,
    axis: int | None = None,
) -> Function:
    return Function(Kind.STRUCTURAL, call, arguments, manual, shape, traits, axis=axis)


def reducer(
    name: str, call: reducers.Reducer, of_nothing: int | bool | None = None, traits: Trait = Trait.NONE
) -> Function:
    of_arrays = partial(reducers.reduce, name, call, of_nothing)
    return Function(Kind.REDUCER, of_arrays, 1, _REDUCER, shapes.REDUCED, traits, of_nothing)


def _position(field: str, manual: str) -> Function:
    return Function(Kind.POSITION, None, 0, manual, shapes.LIKE_OPERANDS, field=field)


def _by_key(array: Any, key: Any, *rest: Any) -> Any:
    """A reducer with `by=key`. `rest` has any further operands of the reducer, and then its name."""
    *operands, name = rest
    function = FUNCTIONS[name]
    call = function.call
    assert call is not None
    gives_places = Trait.GIVES_PLACES in function.traits
    return matching.by_key(lambda lists: call(lists, *operands), array, key, gives_places)


_AS_IN_NUMPY = "As in NumPy"
_OPERATOR = "The operators, under NumPy's names"
_REDUCER = (
    "The [reducers](#reducing), which take `axis` and `keepdims`, or else `by`. `std` and `var` divide by "
    "the number of values, as in NumPy."
)
_EDGE = "In `edges`, the value of `a` at that end of the edge"
_OF_REALS = """log log2 log10 log1p exp exp2 expm1 sqrt cbrt reciprocal sin cos tan sinh cosh tanh arcsin
    arccos arctan arcsinh arccosh arctanh arctan2 copysign logaddexp deg2rad rad2deg isnan isinf isfinite"""

FUNCTIONS: dict[str, Function] = {
    **{
        name: elementwise(strict(getattr(np, name), reals), getattr(np, name).nin, _AS_IN_NUMPY)
        for name in _OF_REALS.split()
    },
    "floor": elementwise(rounding(np.floor), 1, _AS_IN_NUMPY),
    "ceil": elementwise(rounding(np.ceil), 1, _AS_IN_NUMPY),
    "trunc": elementwise(rounding(np.trunc), 1, _AS_IN_NUMPY),
    "rint": elementwise(rounding(np.rint), 1, _AS_IN_NUMPY),
    "hypot": elementwise(strict(arithmetic.hypot, reals), 2, _AS_IN_NUMPY),
    "square": elementwise(exact(np.square, lambda a: 2 * a), 1, _AS_IN_NUMPY),
    "abs": elementwise(exact(np.abs), 1, _AS_IN_NUMPY),
    "sign": elementwise(exact(np.sign), 1, _AS_IN_NUMPY),
    "minimum": elementwise(exact(np.minimum), 2, _AS_IN_NUMPY),
    "maximum": elementwise(exact(np.maximum), 2, _AS_IN_NUMPY),
    "clip": elementwise(exact(np.ndarray.clip), 3, _AS_IN_NUMPY),
    "where": elementwise(arithmetic.where, 3, _AS_IN_NUMPY),
    "add": elementwise(exact(np.add, lambda a, b: max(a, b) + 1), 2, _OPERATOR),
    "subtract": elementwise(arithmetic.subtract, 2, _OPERATOR),
    "multiply": elementwise(exact(np.multiply, lambda a, b: a + b), 2, _OPERATOR),
    "divide": elementwise(strict(np.divide, reals), 2, _OPERATOR),
    "floor_divide": elementwise(quotient(np.floor_divide), 2, _OPERATOR),
    "mod": elementwise(quotient(np.mod), 2, _OPERATOR),
    "power": elementwise(strict(arithmetic.power), 2, _OPERATOR),
    "negative": elementwise(exact(np.negative), 1, _OPERATOR),
    "logical_and": elementwise(logic(False), 2, _OPERATOR, Trait.AND),
    "logical_or": elementwise(logic(True), 2, _OPERATOR),
    "logical_not": elementwise(strict(lambda a: ~truth(a)), 1, _OPERATOR),
    "equal": elementwise(strict(np.equal, alike), None, _OPERATOR, Trait.EQUALITY),
    "not_equal": elementwise(strict(np.not_equal, alike), None, _OPERATOR),
    "less": elementwise(ordering(np.less), None, _OPERATOR, Trait.ORDERS),
    "less_equal": elementwise(ordering(np.less_equal), None, _OPERATOR, Trait.ORDERS),
    "greater": elementwise(ordering(np.greater), None, _OPERATOR, Trait.ORDERS),
    "greater_equal": elementwise(ordering(np.greater_equal), None, _OPERATOR, Trait.ORDERS),
    "bitwise_and": elementwise(bitwise(np.bitwise_and, logic(False)), None, _OPERATOR, Trait.AND),
    "bitwise_or": elementwise(bitwise(np.bitwise_or, logic(True)), None, _OPERATOR),
    "bitwise_xor": elementwise(bitwise(np.bitwise_xor), None, _OPERATOR),
    "invert": elementwise(bitwise(np.invert), None, _OPERATOR),
    "left_shift": elementwise(shift(np.left_shift), None, _OPERATOR),
    "right_shift": elementwise(shift(np.right_shift), None, _OPERATOR),
    "isin": elementwise(arithmetic.isin, "isin(a, [1, 2]), or isin(a, b)", "Whether `a` is in the list"),
    "constant": elementwise(arithmetic.constant, None, _OPERATOR),
    "column": Function(Kind.COLUMN, None, None, _OPERATOR, shapes.NEW_LISTS),
    "subscript": structural(reshaping.subscript, None, _OPERATOR, shapes.SUBSCRIPT),
    "index": structural(reshaping.index, None, _OPERATOR, shapes.LITERAL_INDEX, Trait.LITERAL_INDEX),
    "inner": structural(reshaping.inner_index, None, _OPERATOR, shapes.INNER_INDEX, Trait.INNER_INDEX),
    "delta_phi": elementwise(
        strict(arithmetic.delta_phi, reals), 2, "The difference of two angles: `a - b`, wrapped into [-π, π)"
    ),
    "int": elementwise(
        arithmetic.to_int,
        1,
        "Drops a float's fraction, or reads text such as `01` as a number. NaN and infinity give null.",
        Trait.TO_INTEGER,
    ),
    "float": elementwise(arithmetic.to_float(), 1, "Converts a number or text to a float"),
    "float32": elementwise(
        arithmetic.to_float(np.float32),
        1,
        "Rounds to float32, with no error if [large values](formats.md#types) become equal",
    ),
    "float64": elementwise(
        arithmetic.to_float(np.float64),
        1,
        "Computes in float64. A tensor stays float64 if each of its expressions is wrapped in this.",
        Trait.KEEPS_FLOAT64,
    ),
    "alphabetical": elementwise(
        strict(text.alphabetical),
        1,
        "Lets `<`, `argsort` and `sort_by` order text by its characters",
        Trait.ALPHABETICAL,
    ),
    "isnull": elementwise(
        arithmetic.isnull, 1, "Whether `a` is null. For NaN, use `isnan`.", Trait.HANDLES_NULLS
    ),
    "fill": elementwise(arithmetic.fill, 2, "`a`, with `b` in place of its nulls", Trait.HANDLES_NULLS),
    "full_like": elementwise(arithmetic.full_like, 2, "`b` in the shape of `a`"),
    "hash": elementwise(
        strict(arithmetic.hashed),
        1,
        "A repeatable hash of an integer or text, as in `hash(patient) % 5`",
        Trait.HASHES,
    ),
    "code": elementwise(
        arithmetic.code, 'code(a, ["cat", "dog"])', "The index of `a` in the list, or null if it is not there"
    ),
    "lookup": elementwise(
        arithmetic.lookup, 'lookup(a, {"cat": 1.5})', "The value under the key `a`, or null if there is none"
    ),
    "atomic_number": elementwise(
        arithmetic.atomic_number, 1, "The number of an element's symbol, such as 8 for `O`, or null"
    ),
    "count": Function(Kind.REDUCER, reducers.count, 1, _REDUCER, shapes.REDUCED),
    "sum": reducer("sum", reducers.total, of_nothing=0),
    "mean": reducer("mean", reducers.mean),
    "min": reducer("min", partial(reducers.extreme, ak.min)),
    "max": reducer("max", partial(reducers.extreme, ak.max)),
    "any": reducer("any", partial(reducers.logical, ak.any), of_nothing=False),
    "all": reducer("all", partial(reducers.logical, ak.all), of_nothing=True),
    "argmin": reducer("argmin", partial(reducers.place_of_extreme, ak.argmin), traits=Trait.GIVES_PLACES),
    "argmax": reducer("argmax", partial(reducers.place_of_extreme, ak.argmax), traits=Trait.GIVES_PLACES),
    "quantile": Function(Kind.REDUCER, reducers.quantile, 2, _REDUCER, shapes.REDUCED),
    "median": Function(Kind.REDUCER, reducers.median, 1, _REDUCER, shapes.REDUCED),
    "std": reducer("std", reducers.deviation),
    "var": reducer("var", reducers.variance),
    "norm": reducer("norm", reducers.norm, of_nothing=0, traits=Trait.NEEDS_AXIS),
    "len": structural(reshaping.length, 1, "The number of items in the event's list", shapes.NEW_LISTS),
    "cumsum": structural(
        running.cumsum,
        1,
        "Running sums along `axis`. A null stays null and adds nothing.",
        shapes.LIKE_OPERANDS,
        Trait.NEEDS_AXIS,
        axis=0,
    ),
    "diff": structural(
        running.diff,
        1,
        "Each item minus the one before it, along `axis`, which by default is the last",
        shapes.SHORTENED,
        axis=-1,
    ),
    "stack": structural(
        reshaping.stack,
        "stack([a, b]), or stack([a, b], axis=-1)",
        "Joins values of the same shape along a new `axis`, which by default is the first",
        shapes.STACKED,
        axis=0,
    ),
    "keepdims": structural(reshaping.with_axis_kept, None, _OPERATOR, shapes.AXIS_KEPT, axis=0),
    "by": structural(_by_key, None, _OPERATOR, shapes.LIKE_FIRST),
    "argsort": structural(
        matching.argsort,
        1,
        "The indices that would sort each innermost list. The sort is stable, with null and NaN last.",
        shapes.LIKE_OPERANDS,
        Trait.ORDERS,
    ),
    "index_of": structural(
        matching.index_of,
        2,
        "For each value of `a`, the first index at which the list `b` has it, or null",
        shapes.LIKE_FIRST,
    ),
    "concat": structural(reshaping.concat, "concat(a, b, ...)", "Joins lists end to end", shapes.NEW_LISTS),
    "flatten": structural(reshaping.flatten, 1, "All of an event's values as one list", shapes.NEW_LISTS),
    "reshape": structural(
        reshaping.reshape,
        "reshape(a, [-1, 3])",
        "Gives a list that shape. The sizes must be positive, with at most one -1.",
        shapes.NEW_LISTS,
    ),
    "windows": structural(
        reshaping.windows,
        "windows(a, length, stride)",
        "A list of the windows of `length` items that start every `stride` items. `stride` is 1 by default.",
        shapes.NEW_LISTS,
    ),
    "local_index": structural(
        reshaping.local_index, 1, "Numbers the items of the innermost lists", shapes.LIKE_OPERANDS
    ),
    "entry": _position(ENTRY, "The number of the event's row, counted through all files of its split"),
    "subentry": _position(SUBENTRY, "With `explode`, the event's index within its row"),
    "group": _position(
        GROUP, "The number of the event's named group: 0 for the first name in `train`, and so on"
    ),
    # The parser makes it the column `FILE`.
    "file": Function(
        Kind.COLUMN,
        None,
        0,
        "The name of the event's file, without its folders and its format's suffixes",
        shapes.NEW_LISTS,
    ),
    "reindex": Function(
        Kind.REINDEX,
        reshaping.reindex,
        'reindex(i), or reindex(i, "collection")',
        "The index that node `i` has after the nodes are cut, sorted and limited, or -1 if it was dropped",
        shapes.LIKE_OPERANDS,
    ),
    "source": Function(Kind.EDGE_END, None, 1, _EDGE, shapes.LIKE_OPERANDS),
    "target": Function(Kind.EDGE_END, None, 1, _EDGE, shapes.LIKE_OPERANDS),
    "distance": Function(
        Kind.EDGE_LENGTH,
        None,
        0,
        "In `edges`, the edge's length. [Plain `distance`](edges.md) usually means the same.",
        shapes.NEW_LISTS,
    ),
    # What a definition that `explode` names stands for
    "exploded": Function(Kind.EXPLODED, None, None, _OPERATOR, shapes.NEW_LISTS),
}


def _row_named(name: str) -> Function:
    return FUNCTIONS[name]


def _pickle_by_name(function: Function) -> tuple[Callable[[str], Function], tuple[str]]:
    """A row holds closures, which cannot be pickled. So another process finds it in its own table."""
    name = next(name for name, row in FUNCTIONS.items() if row is function)
    return _row_named, (name,)


copyreg.pickle(Function, _pickle_by_name)
