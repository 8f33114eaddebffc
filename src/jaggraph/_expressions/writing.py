"""Writes a parsed expression as text again, with `define` written out and each function under one name."""

import ast
import keyword
import math
from collections.abc import Iterable
from functools import cache
from typing import Any

from jaggraph._expressions.habits import bracketed
from jaggraph._expressions.parser import OPERATORS
from jaggraph._expressions.terms import FILE, Expression, Path, Term, Trait

MOST_CHARACTERS = 2_000_000
_MOST_PARTS_SHOWN = 12
_SYNTAX = {name: kind() for kind, name in OPERATORS.items()}
_TAKEN = ("pi", "inf", "nan", "np")


def check_length(expressions: Iterable[Expression]) -> None:
    """Definitions that each use the one before twice double in length, so this counts before any writing."""

    @cache
    def length(term: Term) -> int:
        return 4 + len(term.op if term.value is None else repr(term.value)) + sum(map(length, term.args))

    lengths = {expression: length(expression.term) for expression in expressions}
    total = sum(lengths.values())
    if total > MOST_CHARACTERS:
        raise ValueError(
            f"describe: with define written out, the expressions would have about {total:,} characters, and "
            f"the limit is {MOST_CHARACTERS:,}. The longest is {max(lengths, key=lengths.__getitem__)}. "
            "Simplify it, or store its value as a column."
        )


def written(expression: Expression | None) -> str | None:
    return None if expression is None else whole_text(expression.term)


def whole_text(term: Term) -> str:
    return ast.unparse(_tree(term))


def text_of(term: Term) -> str:
    """A part of an expression for a message, as something that can take a subscript."""
    return "(...)" if len(term.parts) > _MOST_PARTS_SHOWN else bracketed(_tree(term))


def argument_text(term: Term) -> str:
    """A part of an expression for a message, as the argument of a function."""
    return "..." if len(term.parts) > _MOST_PARTS_SHOWN else whole_text(term)


def one_item_hint(term: Term) -> str:
    """If the term's arithmetic has a slice such as `a[:1]`, which NumPy would repeat, what to write."""
    for part in term.inputs():
        if not (part.has(Trait.LITERAL_INDEX) or part.has(Trait.INNER_INDEX)):
            continue
        *others, last = part.value
        if isinstance(last, slice) and last.stop == (last.start or 0) + 1 and not others:
            whole = text_of(part.args[0])
            item = last.start or 0
            picked = f"{whole}[:, {item}, None]" if part.has(Trait.INNER_INDEX) else f"{whole}[{item}]"
            return f"A slice of one item is not repeated to fit, so for {text_of(part)}, write {picked}"
    return ""


def _tree(term: Term) -> ast.expr:
    args = [_tree(arg) for arg in term.args]
    value = term.value
    match _SYNTAX.get(term.op, term.op):
        case ast.operator() as operator:
            return ast.BinOp(args[0], operator, args[1])
        case ast.unaryop() as unary:
            return ast.UnaryOp(unary, args[0])
        case ast.boolop() as logical:
            return ast.BoolOp(logical, args)
        case ast.cmpop() as comparison:
            return ast.Compare(args[0], [comparison], args[1:])
        case "constant":
            return _literal(value)
        case "column":
            return _column(value)
        case "keepdims":
            reducer = args[0]
            assert isinstance(reducer, ast.Call)
            return ast.Call(
                reducer.func, reducer.args, [*reducer.keywords, ast.keyword("keepdims", ast.Constant(True))]
            )
        case "exploded":
            return _column((value,))
        case "isin":
            return ast.Compare(args[0], [ast.In()], [_literal(value)])
        case "by":
            return ast.Call(ast.Name(value), [args[0], *args[2:]], [ast.keyword("by", args[1])])
        case "lookup":
            table = ast.Dict([_literal(key) for key, _ in value], [_literal(result) for _, result in value])
            return ast.Call(ast.Name("lookup"), [args[0], table], [])
        case "windows":
            return ast.Call(ast.Name("windows"), [args[0], *map(_literal, value)], [])
        case "subscript":
            return ast.Subscript(args[0], args[1])
        case "inner" | "index":
            index = (slice(None), *value) if term.op == "inner" else value
            parts = [_literal(part) for part in index]
            return ast.Subscript(args[0], parts[0] if len(parts) == 1 else ast.Tuple(parts))
    name = ast.Name(term.op)
    if term.has(Trait.ORDERS):  # Its `value` follows from its operands.
        return ast.Call(name, args, [])
    if term.is_one_hot:
        return ast.Call(name, [ast.List(args)], [])
    if term.axis is not None:
        names_axis = term.axis != term.default_axis or (term.has(Trait.NEEDS_AXIS) and not term.lacks_axis)
        keywords = [ast.keyword("axis", _literal(term.axis))] if names_axis else []
        return ast.Call(name, [ast.List(args)] if term.op == "stack" else args, keywords)
    return ast.Call(name, args if value is None else [*args, _literal(value)], [])


def _column(path: Path) -> ast.expr:
    is_name = (
        part.isascii() and part.isidentifier() and not keyword.iskeyword(part) and not part.startswith("__")
        for part in path
    )
    if path == (FILE,) or (all(is_name) and path[0] not in _TAKEN):
        return ast.Name(".".join(path))
    return ast.Call(ast.Name("col"), [ast.Constant(".".join(path))], [])


def _literal(value: Any) -> ast.expr:
    match value:
        case tuple():
            return ast.List([_literal(item) for item in value])
        case slice():
            start, stop, step = (
                None if part is None else _literal(part) for part in (value.start, value.stop, value.step)
            )
            return ast.Slice(start, stop, step)
        case float() if math.isnan(value):
            return ast.Name("nan")
        case int() | float() if math.copysign(1, value) < 0:
            # As a constant, -2 in (-2) ** a would be written without its brackets.
            return ast.UnaryOp(ast.USub(), _literal(-value))
        case float() if math.isinf(value):
            return ast.Name("inf")
    return ast.Constant(value)
