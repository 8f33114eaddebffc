"""What an event takes along for its edges: those stored in the file, and the inputs of edge expressions."""

import numpy as np

from jaggraph._expressions.broadcasting import check_lengths
from jaggraph._expressions.evaluator import Evaluator
from jaggraph._expressions.program import Program
from jaggraph._expressions.reshaping import place_in
from jaggraph._expressions.types import Step
from jaggraph._prepare.flat import Ragged
from jaggraph._prepare.nodes import Kept, at_nodes
from jaggraph._prepare.tensors import values_of
from jaggraph._recipe.expression import Expression
from jaggraph._recipe.recipe import Relation
from jaggraph._sources.column import Array, Column, Unusable, event_of

# Beside each input goes an int8 flag, since a flat has neither nulls nor integers beyond int64.
NULL, UNSIGNED = 1, 2
_DTYPES = {"bool": bool, "int": np.int64, "float32": np.float32, "float64": np.float64}


def carried_to_edges(
    program: Program, evaluator: Evaluator, kept: dict[str, Kept]
) -> dict[tuple[str, ...], Ragged]:
    """For each relation, what goes with its stored "edge"s and with its "source" and "target" nodes."""
    carried: dict[tuple[str, ...], Ragged] = {}
    for relation in program.recipe.relations:
        places = {"source": kept[relation.source], "target": kept[relation.target]}
        if relation.index:
            places["edge"], index = _stored_edges(evaluator, relation, places)
            carried[*relation.key, "edge"] = Ragged(places["edge"].offsets, {"index": index})
        for number, step in enumerate(program.edge_inputs[relation.key]):
            expression = next(each for each in relation.edge_expressions() if each.term.contains(step.term))
            values, flags = _packed(evaluator, expression, step.args[0], places[step.value])
            own = carried.setdefault((*relation.key, step.value), Ragged(places[step.value].offsets, {}))
            own.arrays.update({f"values {number}": values, f"flags {number}": flags})
    return carried


def _stored_edges(evaluator: Evaluator, relation: Relation, nodes: dict[str, Kept]) -> tuple[Kept, Array]:
    """The stored edges that keep both their ends, and those ends `[E, 2]` as numbers of kept nodes."""
    columns, ends = [evaluator.per_event(expression) for expression in relation.index], []
    stored = columns[0].levels[0].offsets
    for expression, column, kept in zip(relation.index, columns, nodes.values(), strict=True):
        with evaluator.blaming(expression):
            check_lengths(stored, column.levels[0].offsets)
            ends.append(_renumbered(column, kept))
    alive = np.flatnonzero((ends[0] >= 0) & (ends[1] >= 0))
    return Kept(stored, alive.searchsorted(stored), alive), np.stack(ends, axis=1)[alive]


def _renumbered(column: Column, kept: Kept) -> Array:
    """Stored node numbers as numbers of kept nodes; -1 for a dropped node, a negative number or a null."""
    numbers = column.values if column.null is None else np.where(column.null, -1, column.values)
    sizes = np.diff(kept.stored).repeat(column.levels[0].counts)
    if len(wrong := np.flatnonzero(numbers >= sizes)):
        raise Unusable(
            f"it names node {numbers[wrong[0]]} in an event of {sizes[wrong[0]]} nodes. Numbers start at 0, "
            "and a negative one drops the edge",
            event_of(column.levels, wrong[0]),
        )
    if kept.rows is None:
        return np.maximum(numbers, -1).astype(np.int64)
    return place_in(kept.numbers(), column).values


def _packed(evaluator: Evaluator, expression: Expression, step: Step, kept: Kept) -> tuple[Array, Array]:
    """A step at the kept nodes or edges, as values of one fixed type and their flags."""
    _, values, null, levels = values_of(
        evaluator, expression, at_nodes(evaluator, expression, kept, step), 1, step
    )
    flags = np.zeros(values.shape, np.int8)
    if values.dtype == object:
        values = values if null is None else np.where(null, 0, values)
        with evaluator.blaming(expression):
            if len(wrong := np.argwhere((values < -(2**63)) | (values >= 2**64))):
                reason = "an integer of over 64 bits cannot travel to the edges. Use hash(a) to compare it"
                raise Unusable(reason, event_of(levels, wrong[0, 0]))
        flags[values >= 2**63] = UNSIGNED
        values = np.where(flags, values - 2**64, values)
    if null is not None:
        flags[null] = NULL
    return np.ascontiguousarray(values, _DTYPES[step.type.kind]), flags


def unpacked(values: Array, flags: Array) -> tuple[Array, Array | None]:
    """The values and nulls that were packed."""
    if not flags.any():
        return values, None
    if (unsigned := flags == UNSIGNED).any():
        values = values.astype(object) + unsigned.astype(object) * 2**64
    return values, flags == NULL
