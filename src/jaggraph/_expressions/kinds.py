"""The kind of value that each operation gives, and the kinds that it refuses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._expressions.numbers import fits_float32
from jaggraph._expressions.types import Domain, Kind, Step, Untypable
from jaggraph._recipe.expression import COMPARISONS, FLOAT_FUNCTIONS, FLOAT_PAIR_FUNCTIONS
from jaggraph._sources.column import Array
from jaggraph._sources.schema import Leaf

FLOATS = ("float32", "float64")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")


def of_column(leaf: Leaf) -> Kind:
    if leaf.kind == "float":
        return "float32" if leaf.type in (pa.float16(), pa.float32()) else "float64"
    kinds: dict[str, Kind] = {"bool": "bool", "text": "text", "null": "float32"}
    return kinds.get(leaf.kind, "int")


def of_constant(value: Array) -> Kind:
    kinds: dict[str, Kind] = {"b": "bool", "T": "text", "f": "float64"}
    return kinds.get(value.dtype.kind, "int")


def of_result(op: str, args: Sequence[Step], literals: Any = None) -> Kind:
    """The kind that an elementwise operation or a reducer gives."""
    match op:
        case "isnull":
            return "bool"
        case "full_like":
            return args[1].type.kind
        case "count":
            if args[0].type.kind == "bool":
                raise Untypable(
                    "count of booleans would count the false ones too. Use sum, or count(a[mask])"
                )
            return "int"
        case "hash":
            if args[0].type.kind in FLOATS:
                raise Untypable(
                    "hash takes integers and text. For a whole number stored as a float, use int(a)"
                )
            return "int"
        case "isin" | "code":
            _same_sort([args[0].type.kind == "text", isinstance(literals[0], str)])
            return "bool" if op == "isin" else "int"
        case "logical_and" | "logical_or" | "logical_not" | "any" | "all":
            check_conditions(*args)
            return "bool"
        case "fill" | "concat":
            return _common(args)
        case "where":
            check_conditions(args[0])
            return _common(args[1:])
        case _ if op in COMPARISONS:
            _common(args)
            return "bool"
    check_numbers(*args)
    return _of_arithmetic(op, args)


def _of_arithmetic(op: str, args: Sequence[Step]) -> Kind:
    floats = any(arg.type.kind in FLOATS for arg in args)
    if op in (*_BITWISE, "left_shift", "right_shift"):
        if floats:
            raise Untypable(
                '"&", "|", "^", "~" and shifts need booleans or integers. Put comparisons in brackets'
            )
        return "bool" if op in _BITWISE and all(arg.type.kind == "bool" for arg in args) else "int"
    if op in ("isnan", "isinf", "isfinite"):
        return "bool"
    if op in ("int", "argmin", "argmax"):
        return "int"
    if op == "float64":
        return "float64"
    if op == "power":
        floats = floats or args[1].type.domain != Domain.CONSTANT or bool(np.less(args[1].value.values, 0))
    if floats or op in (*FLOAT_FUNCTIONS, *FLOAT_PAIR_FUNCTIONS, "hypot", "delta_phi", "float", "mean"):
        return precision(args)
    return "int"


def precision(args: Sequence[Step]) -> Kind:
    """The precision that `numbers.reals` computes in."""
    constants = [arg.value.values for arg in args if arg.type.domain == Domain.CONSTANT]
    columns = {arg.type.kind for arg in args if arg.type.domain != Domain.CONSTANT} - {"bool"}
    return "float32" if columns == {"float32"} and all(map(fits_float32, constants)) else "float64"


def _common(args: Sequence[Step]) -> Kind:
    kinds = {arg.type.kind for arg in args}
    _same_sort([kind == "text" for kind in kinds])
    if kinds.intersection(FLOATS):
        return precision(args)
    return kinds.pop() if len(kinds) == 1 else "int"


def _same_sort(is_text: list[bool]) -> None:
    if any(is_text) and not all(is_text):
        raise Untypable("it mixes text with numbers")


def check_numbers(*args: Step) -> None:
    if any(arg.type.kind == "text" for arg in args):
        raise Untypable('text is not a number. Compare it with == or in, or use code(a, ["u", "g"])')


def check_conditions(*args: Step) -> None:
    if any(arg.type.kind not in ("bool", "int") for arg in args):
        raise Untypable("a condition must be boolean or integer. Compare the value with something")
