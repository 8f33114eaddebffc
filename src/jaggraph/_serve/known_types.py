"""The types and sizes that only the files can tell, as plain values that a checkpoint can hold."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from jaggraph._collate.edge_values import EdgeValues
from jaggraph._errors import DataError
from jaggraph._expressions import kinds
from jaggraph._expressions.evaluator import Shapes
from jaggraph._expressions.program import Program
from jaggraph._expressions.types import Step
from jaggraph._recipe.expression import Expression, columns_of
from jaggraph._recipe.recipe import Recipe
from jaggraph._scan.split import Split
from jaggraph._sources.schema import Leaf

_LEAVES = {
    "bool": ("bool", pa.bool_()),
    "int64": ("int", pa.int64()),
    "float32": ("float", pa.float32()),
    "float64": ("float", pa.float64()),
    "time": ("time", pa.timestamp("ns")),
    "text": ("text", pa.large_string()),
}


class KnownTypes(TypedDict):
    """Expressions go by their digests, so what is known of one that has since changed is never used.

    Attributes:
        explode: The patterns under which the rest holds.
        inputs: Each column that is read, by name, as `describe` shows it.
        formulas: The `dtype` of each expression, and its `shape` for one node, edge or event.
        sizes: The program's `shapes`, with `None` where the files had only empty lists.
    """

    explode: list[str]
    inputs: dict[str, dict[str, Any]]
    formulas: dict[str, dict[str, Any]]
    sizes: dict[str, list[int | None]]


def nothing_known() -> KnownTypes:
    return {"explode": [], "inputs": {}, "formulas": {}, "sizes": {}}


def expression_key(expression: Expression) -> str:
    return f"{expression.argument} {expression.term.digest}"


def types_of(split: Split, recipe: Recipe) -> KnownTypes:
    """What an open split tells about `recipe`, which has the cuts of all splits. This reads no file."""
    program, reader = split.program, split.reader
    for relation in program.recipe.relations:
        # The sizes of the edges' tensors are found when those are first computed.
        EdgeValues(program, relation, split.blank).tensors(np.zeros((2, 0), np.int64), np.zeros(1, np.int64))
    leaves = {leaf.name: leaf for leaf in reversed(reader.leaves())}
    inputs = {}
    for path in dict.fromkeys([*program.paths, *columns_of(recipe.expressions())]):
        if leaf := reader.types.get(path) or leaves.get(".".join(path)):
            inputs[".".join(path)] = {
                "dtype": "time" if leaf.kind == "time" else _dtype(kinds.of_column(leaf)),
                "shape": list(leaf.shape),
                "exploded": program.is_exploded(leaf),
                "from_transform": reader.is_made(path),
            }
    shapes, expressions = dict(program.shapes), {}
    for expression in program.recipe.expressions():
        step = program.steps[expression]
        shape = shapes.get((step, len(step.type.axes) - step.type.has_nodes), ())
        expressions[expression_key(expression)] = {
            "dtype": _dtype(step.type.kind),
            "shape": [n or 0 for n in shape],
        }
    sizes = {f"{step.term.digest} {axes}": [n or None for n in each] for (step, axes), each in shapes.items()}
    return {"explode": list(recipe.explode), "inputs": inputs, "formulas": expressions, "sizes": sizes}


def _dtype(kind: str) -> str:
    return "int64" if kind == "int" else kind


def merged(weaker: KnownTypes, stronger: KnownTypes) -> KnownTypes:
    return {
        "explode": weaker["explode"] or stronger["explode"],
        "inputs": weaker["inputs"] | stronger["inputs"],
        "formulas": weaker["formulas"] | stronger["formulas"],
        "sizes": weaker["sizes"] | stronger["sizes"],
    }


def typed(leaf: Leaf, name: str, known: KnownTypes) -> Leaf:
    """A column of only empty lists and nulls has no type of its own. It gets the one it had in the files."""
    before = known["inputs"].get(name)
    if leaf.kind != "null" or before is None or len(before["shape"]) < len(leaf.shape):
        return leaf
    kind, arrow_type = _LEAVES[before["dtype"]]
    return replace(leaf, kind=kind, type=arrow_type, shape=(*leaf.shape, *before["shape"][len(leaf.shape) :]))


def known_shapes(program: Program, known: KnownTypes) -> Shapes:
    """The inner sizes that the files had, so that an event with no nodes gives tensors as wide as any."""
    shapes: Shapes = {}
    for step in _with_operands(program.steps.values()):
        for axes in range(1, len(step.type.axes) + 1):
            if before := known["sizes"].get(f"{step.term.digest} {axes}"):
                own = step.type.sizes[-axes:]
                shapes[step, axes] = [new or old for new, old in zip(own, before, strict=True)]
    for expression, step in program.steps.items():
        axes = len(step.type.axes) - step.type.has_nodes
        was, now = (
            known["formulas"].get(expression_key(expression), {}).get("shape"),
            shapes.get((step, axes)),
        )
        if was and now and all(was) and was != now:
            raise DataError(f"{expression} in events: its shape is {now}, but it was {was} in the files.")
    return shapes


def _with_operands(steps: Iterable[Step]) -> set[Step]:
    found, waiting = set[Step](), list(steps)
    while waiting:
        if (step := waiting.pop()) not in found:
            found.add(step)
            waiting += step.args
    return found
