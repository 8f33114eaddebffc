"""Writes the expressions of an old checkpoint so that today they mean what its model was trained on.

Up to release 0.3:

- `np.max(pos)` reduced the nodes alone. Today that is `max(pos)`.
- Any text had an order. Today that needs `alphabetical(a)`.
- In `pos - origin`, a list of fixed size was matched with the nodes. Today that is `origin[..., None]`.
- A tensor given as a list of columns was never float64. Today it is, if all are `float64(...)`.
"""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._dataset.columns import empty_column
from jaggraph._dataset.schema import Leaf, saved_leaf
from jaggraph._errors import DataError, Unusable
from jaggraph._expressions.evaluator import Evaluator, field_of
from jaggraph._expressions.functions import FUNCTIONS
from jaggraph._expressions.parser import Parser, one_line
from jaggraph._expressions.terms import ENTRY, GROUP, SUBENTRY, Kind, Term, Trait, ValueType
from jaggraph._settings.options import SPLITS
from jaggraph._settings.parsing import Respellings, make_recipe
from jaggraph._settings.recipe import Recipe
from jaggraph._splits.catalog import Catalog
from jaggraph._state import ModuleState, features_of


def respellings(recipe: Recipe, columns: Mapping[str, Leaf]) -> Respellings:
    """What to change in a recipe's expressions. `columns` has the types that one event had."""
    define = {name: expression.text for name, expression in recipe.defined.items()}
    changes: Respellings = {}

    def respell(argument: str, text: str) -> str:
        respelt = _Respeller(define, columns).respelt(argument, text)
        if respelt != text:
            changes[argument, text] = respelt
        return respelt

    # A definition comes after those that it uses.
    for name in list(define):
        define[name] = respell(f"define.{name}", define[name])
    for argument, text in recipe.texts:
        respell(argument, text)
    for argument, text in _first_columns_in_float64(recipe):
        changes[argument, text] = f"float({changes.get((argument, text), text)})"
    return changes


def _first_columns_in_float64(recipe: Recipe) -> list[tuple[str, str]]:
    firsts = [output.expressions[0] for output in recipe.outputs() if output.matrix and output.float64]
    return [(expression.argument, expression.text) for expression in firsts]


class _Respeller(ast.NodeTransformer):
    """Works from the inside out, so that the operands of a function already have their old types."""

    def __init__(self, define: Mapping[str, str], columns: Mapping[str, Leaf]) -> None:
        self._define = define
        self._columns = columns

    def respelt(self, argument: str, text: str) -> str:
        # Inside its own definition, a name means the stored column.
        others = {name: other for name, other in self._define.items() if f"define.{name}" != argument}
        self._parser = Parser(others)
        tree = ast.parse(one_line(text), mode="eval").body
        before = ast.unparse(tree)
        tree = self.visit(tree)
        if argument.endswith(".sort_by") and not argument.startswith("define."):
            tree = self._alphabetical(tree)
        return text if ast.unparse(tree) == before else ast.unparse(tree)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        node.left, node.right = self._from_outside([self.visit(node.left), self.visit(node.right)])
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        node.values = self._from_outside([self.visit(operand) for operand in node.values])
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if any(isinstance(op, ast.In | ast.NotIn) for op in node.ops):
            return node
        operands = [node.left, *node.comparators]
        is_ordering = any(not isinstance(op, ast.Eq | ast.NotEq) for op in node.ops)
        if is_ordering and all(map(self._is_text, operands)):
            operands = list(map(self._alphabetical, operands))
        node.left, *node.comparators = self._from_outside(operands)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        term = self._term(node)
        if term.lacks_axis and isinstance(node.func, ast.Attribute):
            operand = self._type(term.args[0])
            if operand is None or len(operand.sizes) > 1:
                node.func = ast.Name(node.func.attr)
        elif term.has(Trait.ORDERS):
            node.args = list(map(self._alphabetical, node.args))
        elif term.elementwise and len(term.args) == len(node.args):
            node.args = self._from_outside(node.args)
        return node

    def _alphabetical(self, node: ast.expr) -> ast.expr:
        is_needed = self._is_text(node) and not isinstance(node, ast.Constant)
        return ast.Call(ast.Name("alphabetical"), [node], []) if is_needed else node

    def _from_outside(self, operands: list[ast.expr]) -> list[ast.expr]:
        """The operands of a function, with axes added to any that today would be matched from the inside."""
        terms = list(map(self._term, operands))
        types = [operand_type for term in terms if (operand_type := self._type(term))]
        if len(types) < len(terms):
            return operands
        together = Term("add", FUNCTIONS["add"], tuple(terms), None, 0)
        with suppress(Unusable):  # which says that today it is ambiguous
            if not self._evaluator(together).new_axes(together):
                return operands
        depth = max(len(operand_type.sizes) + operand_type.inner for operand_type in types)
        return [
            _with_last_axes(operand, depth - len(operand_type.sizes)) if operand_type.has_nodes else operand
            for operand, operand_type in zip(operands, types, strict=True)
        ]

    def _term(self, node: ast.expr) -> Term:
        return self._parser.parse("", ast.unparse(node)).term

    def _is_text(self, node: ast.expr) -> bool:
        operand_type = self._type(self._term(node))
        return operand_type is not None and operand_type.dtype == "text"

    def _type(self, term: Term) -> ValueType | None:
        """`None` if the columns' types do not tell, as for the values of edges."""
        if term.uses(Kind.REINDEX) or any(".".join(path) not in self._columns for path in term.columns):
            return None
        try:
            return self._evaluator(term).type(term)
        except Unusable:
            return None

    def _evaluator(self, term: Term) -> Evaluator:
        fields = {field_of(path): empty_column(self._columns[".".join(path)]) for path in term.columns}
        fields |= dict.fromkeys((ENTRY, SUBENTRY, GROUP), ak.Array(np.empty(0, np.int64)))
        return Evaluator(ak.Array(fields), {})


def _with_last_axes(node: ast.expr, count: int) -> ast.expr:
    """`node[..., None]`, with `count` new axes."""
    if count == 0:
        return node
    return ast.Subscript(node, ast.Tuple([ast.Constant(...), *[ast.Constant(None)] * count]))


def with_meanings(state: ModuleState, settings_now: Mapping[str, Any], catalog: Catalog) -> ModuleState:
    """Completes the state of an old release with its "features" and "respellings".

    `settings_now` has the arguments of today's recipe. They stand in if the checkpoint's are not known.
    """
    if "old_settings" not in state:
        return state
    state = state.copy()
    settings = {name: value for name, value in state.pop("old_settings").items() if name in settings_now}
    recipe = make_recipe(**(settings or settings_now))
    changes = respellings(recipe, _columns(state.get("types"), catalog))
    state["features"] = features_of(recipe)
    state["respellings"] = [[argument, old, new] for (argument, old), new in changes.items()]
    if changes:
        # These hold the old spelling. What a state does not tell is taken to be as it is now.
        fitted_on = state["statistics"].get("reweight", {}).get("on", {})
        for name in ("cut", "events"):
            fitted_on.pop(name, None)
        for name in ("cut", "node_selection"):
            state.get("order", {}).pop(name, None)
    return state


def _columns(types: Mapping[str, Any] | None, catalog: Catalog) -> dict[str, Leaf]:
    """The type of each column in one event. Release 0.1 saved none, so then the files tell."""
    columns = {}
    if types is not None:
        for name, saved in types["inputs"].items():
            leaf = saved_leaf(name, saved)
            columns[name] = replace(leaf, shape=leaf.shape[1:]) if saved["exploded"] else leaf
        return columns
    for split in reversed(SPLITS):
        with suppress(DataError):  # Its files are on another machine.
            if split in catalog.sources:
                return {leaf.name: leaf for leaf in catalog.dataset(split).leaves()}
    return columns
