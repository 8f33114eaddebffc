"""Parses expressions into terms. Nothing here, or downstream, runs a user's text as code."""

import ast
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import EllipsisType
from typing import Any

from jaggraph._errors import FUNCTION_AS_EXPRESSION
from jaggraph._expressions import habits
from jaggraph._expressions.functions import FUNCTIONS
from jaggraph._expressions.shapes import IndexPart
from jaggraph._expressions.terms import FILE, Expression, Kind, Path, Term, Trait

MAX_LENGTH = 4000
MAX_DEPTH = 100

_ALIASES = {"absolute": "abs", "round": "rint", "radians": "deg2rad", "degrees": "rad2deg", "pow": "power"}
_ALIASES |= {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_ALIASES |= {"linalg.norm": "norm", "amin": "min", "amax": "max"}
_CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}
OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.Pow: "power",
    ast.FloorDiv: "floor_divide", ast.Mod: "mod", ast.LShift: "left_shift", ast.RShift: "right_shift",
    ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor", ast.Invert: "invert",
    ast.And: "logical_and", ast.Or: "logical_or", ast.Not: "logical_not", ast.USub: "negative",
    ast.Eq: "equal", ast.NotEq: "not_equal", ast.Lt: "less", ast.LtE: "less_equal",
    ast.Gt: "greater", ast.GtE: "greater_equal",
}  # fmt: skip


class _Refused(Exception):
    """Why a text is no expression. `Parser.parse` adds the argument and the text."""


class Parser:
    """Parses the expressions of one set of arguments, with `define` written in.

    Args:
        explode: What `explode` names. A definition among that stands for one item of its list.

    Attributes:
        exploded: Those definitions, as they are computed for a whole row.
        defined: Each definition. It comes after those that it uses.
        constants: Which of the names `pi`, `inf` and `nan` were used, which a column must then not have.
    """

    def __init__(self, define: Mapping[str, str], explode: Collection[str] = ()) -> None:
        self._define = define
        self._measures_edges = False
        self.exploded = _exploded_definitions(define, explode)
        self._terms: dict[Any, Term] = {}
        self._being_defined: list[str] = []
        self.constants: set[str] = set()
        self.defined: dict[str, Expression] = {}
        for name in define:
            self._definition(name, 0)

    def parse(self, argument: str, text: str, depth: int = 0) -> Expression:
        try:
            if len(text) > MAX_LENGTH:
                raise _Refused(f"it is longer than {MAX_LENGTH} characters. Split it with define.")
            tree = ast.parse(one_line(text), mode="eval")
            return Expression(argument, text, self._visit(tree.body, depth))
        except (SyntaxError, RecursionError, MemoryError, UnicodeError) as error:
            problem = getattr(error, "msg", "too deep")
            reason = (
                f"it is not an expression ({problem}). {habits.for_syntax_error(one_line(text), problem)}"
            )
        except _Refused as error:
            reason = str(error)
        raise ValueError(f'{argument} "{text[:200]}": {reason}')

    def condition(self, argument: str, text: str) -> Expression:
        """An expression with its `steps`."""
        whole = self.parse(argument, text)
        line = one_line(text)
        steps = []
        for node in _steps(ast.parse(line, mode="eval").body):
            steps.append(self.parse(argument, str(ast.get_source_segment(line, node))))
        return replace(whole, steps=tuple(steps))

    @contextmanager
    def measuring_edges(self, measures: bool = True) -> Iterator[None]:
        """Meanwhile the name `distance` means an edge's length, outside definitions and `source(a)`."""
        before = self._measures_edges
        self._measures_edges = measures
        try:
            yield
        finally:
            self._measures_edges = before

    def both(self, first: Expression, second: Expression) -> Expression:
        """The condition that two conditions hold."""
        term = self._term("logical_and", first.term, second.term)
        return Expression(
            f"{first.argument} and {second.argument}",
            f"({first.text}) and ({second.text})",
            term,
            first.steps + second.steps,
        )

    def _term(self, op: str, *args: Term, value: Any = None, lacks_axis: bool = False) -> Term:
        """The one term that is that function of those operands."""
        if Trait.ORDERS in FUNCTIONS[op].traits and any(arg.has(Trait.ALPHABETICAL) for arg in args):
            value = True  # the argument `by_characters`
        key = (op, args, repr(value), lacks_axis)
        if key not in self._terms:
            depth = 1 + max((arg.depth for arg in args), default=0)
            self._terms[key] = Term(op, FUNCTIONS[op], args, value, depth, lacks_axis)
            for arg in args:
                arg.users += 1
        _check_depth(self._terms[key].depth)
        return self._terms[key]

    def _definition(self, name: str, depth: int) -> Term:
        if name in self._being_defined:
            circle = " -> ".join([*self._being_defined[self._being_defined.index(name) :], name])
            raise _Refused(f"the definitions are circular: {circle}. Rename one of them.")
        if name in self.exploded and name not in self.defined:
            of_row = self.exploded[name]
            self.defined[name] = replace(of_row, term=self._term("exploded", of_row.term, value=name))
        if name not in self.defined:
            self._being_defined.append(name)
            self.defined[name] = self.parse(f"define.{name}", self._define[name], depth + 1)
            self._being_defined.pop()
        return self.defined[name].term

    def _name(self, path: Path, depth: int) -> Term:
        name = ".".join(path)
        # Inside its own definition, a name means the stored column.
        if name in self._define and self._being_defined[-1:] != [name]:
            return self._definition(name, depth)
        return self._term("column", value=path)

    def _visit(self, node: ast.expr, depth: int) -> Term:
        depth += 1
        _check_depth(depth)
        match node:
            case ast.Constant(value=bool() | int() | float() | str()):
                return self._term("constant", value=_literal(node))
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
                return self._term("constant", value=_literal(node))
            case ast.Name(id=name) if name in _CONSTANTS and name not in self._define:
                self.constants.add(name)
                return self._term("constant", value=_CONSTANTS[name])
            case ast.Attribute(value=ast.Name(id="np"), attr=name) if name in _CONSTANTS:
                return self._term("constant", value=_CONSTANTS[name])
            case ast.Name(id="distance") if self._measures_edges and "distance" not in self._define:
                return self._term("distance")
            case ast.Name() | ast.Attribute():
                return self._name(_path(node), depth)
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self._visit(operand, depth)
            case ast.UnaryOp(op=unary, operand=operand):
                return self._term(OPERATORS[type(unary)], self._visit(operand, depth))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
                return self._term(OPERATORS[type(op)], self._visit(left, depth), self._visit(right, depth))
            case ast.BoolOp(op=logical, values=values):
                return self._chain(
                    OPERATORS[type(logical)], [self._visit(operand, depth) for operand in values]
                )
            case ast.Compare():
                return self._compare(node, depth)
            case ast.Subscript(value=value, slice=index):
                _refuse_varying_slice(node)
                return self._subscript(self._visit(value, depth), index, depth)
            case ast.Call(func=function, args=args, keywords=keywords):
                spelling = ".".join(_path(function))
                name = spelling.removeprefix("np.")
                if name == "windows":
                    return self._windows(args, keywords, depth)
                return self._with_keywords(spelling, self._call(name, args, depth, keywords), keywords, depth)
            case ast.List(elts=items) | ast.Tuple(elts=items) if items:
                return self._vector(items, depth)
            case ast.Lambda():
                raise _Refused(f"it is a function. {FUNCTION_AS_EXPRESSION}")
        raise _Refused(habits.for_other_syntax(node))

    def _windows(self, args: list[ast.expr], keywords: list[ast.keyword], depth: int) -> Term:
        """`windows(a, 64, 8)` or `windows(a, length=64, stride=8)`. The sizes may be names from `define`."""
        names = ("a", "length", "stride")
        given = dict(zip(names, args, strict=False)) | {str(word.arg): word.value for word in keywords}
        is_each_once = len(given) == len(args) + len(keywords)
        if not (is_each_once and {"a", "length"} <= given.keys() <= set(names)):
            raise _Refused("windows is written windows(a, length, stride), as in windows(price, 64, 8).")
        sizes = [self._visit(given.get(name, ast.Constant(1)), depth) for name in names[1:]]
        if not all(
            size.op == "constant" and type(size.value) is int and 0 < size.value < 2**31 for size in sizes
        ):
            raise _Refused("the length and the stride of windows are positive integers, such as 64.")
        return self._term(
            "windows", self._visit(given["a"], depth), value=tuple(size.value for size in sizes)
        )

    def _vector(self, items: list[ast.expr], depth: int) -> Term:
        """`[1, -1, -1]`, or a matrix of such rows."""
        terms = [self._visit(item, depth) for item in items]
        if not all(term.is_constant or term.is_constant_vector for term in terms):
            raise _Refused(
                "a list inside an expression can hold only constants. For the columns of a tensor, give a "
                "list of strings, with an expression in each. To lay these values side by side here, "
                f"write stack({ast.unparse(ast.List(items))}, axis=-1). To join them end to end, write "
                f"{habits.call('concat', items)}."
            )
        return self._term("stack", *terms)

    def _subscript(self, value: Term, index: ast.expr, depth: int) -> Term:
        """A "subscript" takes an expression for the first axis. "inner" and "index" take literals."""
        parts = index.elts if isinstance(index, ast.Tuple) else [index]
        if sum(isinstance(part, ast.List) for part in parts) > 1:
            raise _Refused("only one axis can take a list of indices at a time. Use two pairs of brackets.")
        match parts:
            case [ast.Slice(None, None, None), *inner]:
                return self._term("inner", value, value=tuple(map(_literal_index, inner)))
            case [ast.Slice() | ast.List() | ast.Constant(value=None | EllipsisType()), *_]:
                return self._term("index", value, value=tuple(map(_literal_index, parts)))
            case [first, *inner]:
                if inner:
                    value = self._term("inner", value, value=tuple(map(_literal_index, inner)))
                return self._term("subscript", value, self._visit(first, depth))
        raise _Refused("there is nothing between the brackets.")

    def _with_keywords(self, spelling: str, term: Term, keywords: list[ast.keyword], depth: int) -> Term:
        """`term` is the same call without its `keywords`, and `spelling` its name as it was written."""
        given = {keyword.arg: keyword.value for keyword in keywords}
        is_reducer = term.kind is Kind.REDUCER and term.axis is not None
        if is_reducer and given.keys() == {"by"}:
            key = self._visit(given["by"], depth)
            return self._term("by", term.args[0], key, *term.args[1:], value=term.op)
        allowed = {"axis", "keepdims"} if is_reducer else {"axis"}
        if given and (term.axis is None or not given.keys() <= allowed):
            takes = "axis and keepdims, or else by" if is_reducer else "only axis"
            if term.axis is None:
                takes = "no argument by name"
            raise _Refused(f"{spelling} was given {' and '.join(map(str, given))}, but it takes {takes}.")
        if term.axis is None:
            return term

        keeps_axis = "keepdims" in given and bool(_literal(given["keepdims"]))
        if "axis" in given:
            term = self._along(term, given["axis"], keeps_axis)
        elif term.has(Trait.NEEDS_AXIS) or (is_reducer and spelling.startswith("np.")):
            term = self._term(term.op, *term.args, value=term.value, lacks_axis=True)
        return self._term("keepdims", term, term.args[0], value=term.axis) if keeps_axis else term

    def _along(self, term: Term, axis: ast.expr, keeps_axis: bool) -> Term:
        """The same function along an axis. `None` takes all of the event's values."""
        takes_all = isinstance(axis, ast.Constant) and axis.value is None
        if takes_all and not keeps_axis and (term.kind is Kind.REDUCER or term.has(Trait.NEEDS_AXIS)):
            first, *others = term.args
            return self._term(term.op, self._term("flatten", first), *others, value=term.value)
        try:
            number = _integer(axis)
        except _Refused:
            raise _Refused("the axis is one integer, or in a reducer without keepdims None.") from None
        return term if number == term.default_axis else self._term(term.op, *term.args, value=number)

    def _chain(self, op: str, terms: list[Term]) -> Term:
        """`a and b and c and d` as a balanced tree, so that a long chain does not count as deep."""
        if len(terms) == 1:
            return terms[0]
        half = len(terms) // 2
        return self._term(op, self._chain(op, terms[:half]), self._chain(op, terms[half:]))

    def _compare(self, node: ast.Compare, depth: int) -> Term:
        for middle in node.comparators[:-1]:
            if isinstance(middle, ast.BinOp) and isinstance(middle.op, ast.BitAnd | ast.BitOr):
                raise _Refused('"&" and "|" bind tighter than comparisons. Add brackets, or use "and", "or".')
        tests = []
        for left, op, right in zip([node.left, *node.comparators], node.ops, node.comparators, strict=False):
            first = self._visit(left, depth)
            if isinstance(right, ast.Constant) and right.value is None:
                raise _Refused(habits.for_null_test(left, op))
            if isinstance(op, ast.In | ast.NotIn):
                test = self._term("isin", first, value=_literals(right))
                tests.append(test if isinstance(op, ast.In) else self._term("logical_not", test))
            elif type(op) in OPERATORS:
                tests.append(self._term(OPERATORS[type(op)], first, self._visit(right, depth)))
            else:
                raise _Refused('"is" is not part of the expression language. Use == or !=.')
        return self._chain("logical_and", tests)

    def _call(
        self, name: str, args: list[ast.expr], depth: int, keywords: Sequence[ast.keyword] = ()
    ) -> Term:
        """A function of its `args`. The `keywords` serve only to show an unknown one's call mended."""
        name = _ALIASES.get(name, name)
        # The calls that have a form of their own
        match name, args:
            case "col", [ast.Constant(value=str() as column)]:
                return self._name((column,), depth)
            case "file", []:
                return self._term("column", value=(FILE,))
            case "code", [value, categories]:
                return self._term("code", self._visit(value, depth), value=_literals(categories))
            case "lookup", [value, ast.Dict(keys=[_, *_] as keys, values=values)] if None not in keys:
                names = _literals(ast.List([key for key in keys if key is not None]))
                results = _literals(ast.List(values))
                if len(set(names)) < len(names):
                    raise _Refused("the table of lookup has a key twice.")
                return self._term(
                    "lookup", self._visit(value, depth), value=tuple(zip(names, results, strict=True))
                )
            case "argmax", [ast.List(elts=items) | ast.Tuple(elts=items)] if items:
                return self._term("argmax", *(self._visit(item, depth) for item in items))
            case "argmax", [value]:
                return self._term("argmax", self._visit(value, depth), value=0)
            case "isin", [value, ast.List() | ast.Tuple() | ast.Set() as categories]:
                return self._term("isin", self._visit(value, depth), value=_literals(categories))
            case "isin", [value, within]:
                place = self._term("index_of", self._visit(value, depth), self._visit(within, depth))
                return self._term("logical_not", self._term("isnull", place))
            case "stack", [ast.List(elts=items) | ast.Tuple(elts=items)] if items:
                return self._term("stack", *(self._visit(item, depth) for item in items))
            case "source" | "target", [value]:
                with self.measuring_edges(False):
                    return self._term(name, self._visit(value, depth))
            case "concat", [_, *_]:
                return self._term("concat", *(self._visit(arg, depth) for arg in args))
            case "reshape", [value, ast.List() | ast.Tuple() as sizes] if _is_shape(_literals(sizes)):
                return self._term("reshape", self._visit(value, depth), value=_literals(sizes))
            case "reindex", [value]:
                return self._term("reindex", self._visit(value, depth))
            case "reindex", [value, ast.Constant(value=str() as collection)]:
                return self._term("reindex", self._visit(value, depth), value=collection)
            case "clip", [value, ast.Constant(value=None), high]:
                return self._call("minimum", [value, high], depth)
            case "clip", [value, low, ast.Constant(value=None)]:
                return self._call("maximum", [value, low], depth)
        if name == "col":
            raise _Refused('col is written col("name").')

        # All others take just operands.
        named = {name: function for name, function in FUNCTIONS.items() if function.arguments is not None}
        if name not in named:
            raise _Refused(habits.for_unknown_function(name, args, keywords, [*named, "col"]))
        arguments = named[name].arguments
        if isinstance(arguments, str):
            raise _Refused(f"{name} is written {arguments}. {named[name].manual.removesuffix('.')}.")
        if len(args) != arguments:
            problem = f"{name} takes {arguments} argument(s), not {len(args)}."
            if name in ("min", "max") and len(args) == 2:
                problem += f" To compare two values, write {habits.call(f'{name}imum', args)}."
            if named[name].kind is Kind.REDUCER and len(args) > (arguments or 0):
                problem += " Give an axis by its name, as in axis=0."
            if name == "clip":
                problem += " Give both bounds without their names, with None for no bound."
            raise _Refused(problem)
        return self._term(name, *(self._visit(arg, depth) for arg in args))


def _exploded_definitions(define: Mapping[str, str], explode: Collection[str]) -> dict[str, Expression]:
    """One such as `"pt": "pt / 1000"` has the name of a column, and it is the column that is exploded."""
    names = [name for name in explode if name in define]
    of_rows = Parser(define).defined if names else {}
    return {name: of_rows[name] for name in names if name not in map(".".join, of_rows[name].term.columns)}


def one_line(text: str) -> str:
    """A YAML block may hold line breaks."""
    return " ".join(text.splitlines()).strip()


def _steps(node: ast.expr) -> list[ast.expr]:
    """The parts of `a and b and c`, or of `(a > 0) & (b > 0)`."""
    match node:
        case ast.BoolOp(op=ast.And(), values=parts):
            return [step for part in parts for step in _steps(part)]
        case ast.BinOp(left=left, op=ast.BitAnd(), right=right):
            steps = _steps(left) + _steps(right)
            # Between integers, & is another function.
            return steps if all(isinstance(step, ast.Compare) for step in steps) else [node]
    return [node]


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise _Refused(f"it is nested more than {MAX_DEPTH} deep, definitions included. Use transform.")


def _path(node: ast.expr) -> Path:
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    if not isinstance(node, ast.Name):
        raise _Refused('a dot may only follow a column name, as in "jets.pt[0]".')
    path = (node.id, *reversed(names))
    if any(name.startswith("__") for name in path):
        raise _Refused('names that start with "__" are not allowed. For a column, write col("name").')
    return path


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() as value) if value >= 2**64:
            raise _Refused("integers must be below 2**64.")
        case ast.Constant(value=int() | float() | str() as constant):
            return constant
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float()) as operand):
            return -_literal(operand)
    raise _Refused("only plain numbers and strings can stand here.")


def _literals(node: ast.expr) -> tuple[Any, ...]:
    if not isinstance(node, ast.List | ast.Tuple | ast.Set) or not node.elts:
        raise _Refused('"in" and code need a list of values, such as ["cat", "dog"].')
    values = tuple(map(_literal, node.elts))
    if len({isinstance(value, str) for value in values}) > 1:
        raise _Refused("a list of values cannot mix numbers and strings.")
    return values


def _is_shape(sizes: tuple[Any, ...]) -> bool:
    are_sizes = all(type(size) is int and (0 < size < 2**31 or size == -1) for size in sizes)
    return are_sizes and sizes.count(-1) <= 1


def _refuse_varying_slice(node: ast.Subscript) -> None:
    """Raises for `price[:n]`, where `n` is no number, and shows the mask that does the same."""
    match node.slice:
        case ast.Slice(lower=None, upper=ast.Name() | ast.Attribute() | ast.Call() as stop, step=None):
            mask = f"{habits.call('local_index', [node.value])} < {ast.unparse(stop)}"
            raise _Refused(
                "the bounds of a slice must be plain integers. For one that varies, use a mask: write "
                f"{habits.bracketed(node.value)}[{mask}]."
            )


def _literal_index(node: ast.expr) -> IndexPart:
    match node:
        case ast.List(elts=[_, *_] as places):
            return tuple(map(_integer, places))
        case ast.Constant(value=None | EllipsisType() as value):
            return value
        case ast.Slice(lower=start, upper=stop, step=step):
            bounds = [None if part is None else _integer(part) for part in (start, stop, step)]
            if bounds[2] == 0:
                raise _Refused("the step of a slice cannot be 0.")
            return slice(*bounds)
    return _integer(node)


def _integer(node: ast.expr) -> int:
    with suppress(_Refused):
        value = _literal(node)
        if type(value) is int and abs(value) < 2**62:
            return value
    raise _Refused(
        f"slices and inner axes take plain integers, as in pose[:, 0, :2], and not {ast.unparse(node)}."
    )
