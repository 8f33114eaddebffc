"""The expressions of `Edges`: what an event takes along for them, and their values once edges are known."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TypeVar

import awkward as ak
import numpy as np

from jaggraph._errors import Unusable, blaming, located
from jaggraph._expressions.arithmetic import passing
from jaggraph._expressions.buffers import Values, array_of, sizes_of
from jaggraph._expressions.evaluator import Evaluator
from jaggraph._expressions.lists import check_lengths, filtered, wrapped
from jaggraph._expressions.terms import Term
from jaggraph._offsets import Array, offsets_of
from jaggraph._prepare.flat import EdgePart, Flat, Ragged
from jaggraph._prepare.nodes import NodeItems
from jaggraph._prepare.program import EACH_EDGE, Program, several_values
from jaggraph._prepare.tensors import Fetched, Items
from jaggraph._settings.recipe import Relation

R = TypeVar("R")
# Beside each input goes an int8 flag, since a flat has neither nulls nor integers beyond int64.
_NULL, _UNSIGNED = 1, 2


def carried_to_edges(program: Program, nodes: Mapping[str, NodeItems]) -> dict[EdgePart, Ragged]:
    """For each relation, what goes with its stored "edge"s and with its "source" and "target" nodes."""
    carried: dict[EdgePart, Ragged] = {}
    for relation in program.recipe.relations:
        places = {"source": nodes[relation.source], "target": nodes[relation.target]}
        if relation.index:
            places["edge"], index = _stored_edges(relation, *places.values())
            carried[EdgePart(relation.key, "edge")] = Ragged(
                offsets_of(places["edge"].counts), {"index": index}
            )
        for number, (place, term, expression) in enumerate(program.edge_inputs[relation.key].values()):
            with blaming(expression):
                values, flags = _packed(places[place].values(expression, term))
            own = carried.setdefault(
                EdgePart(relation.key, place), Ragged(offsets_of(places[place].counts), {})
            )
            own.arrays.update({f"values {number}": values, f"flags {number}": flags})
    return carried


def _stored_edges(relation: Relation, *nodes: NodeItems) -> tuple[NodeItems, Array]:
    """The stored edges that keep both their ends, and those ends `[E, 2]` as numbers of kept nodes."""
    evaluator, ends = nodes[0].evaluator, []
    with blaming(relation.index[0]):
        edges = NodeItems.of(evaluator, nodes[0].program, relation.index[0].term)
    for expression, kept in zip(relation.index, nodes, strict=True):
        with blaming(expression):
            own = NodeItems.of(evaluator, edges.program, expression.term)
            check_lengths(edges.stored, own.stored)
            data, null = own.values(expression)
            numbers, sizes = (
                data if null is None else np.where(null, -1, data),
                kept.stored[edges.event_of_item],
            )
            if len(wrong := np.flatnonzero(numbers >= sizes)):
                raise Unusable(
                    f"it names node {numbers[wrong[0]]} in an event of {sizes[wrong[0]]} nodes. Numbers "
                    "start at 0, and a negative one drops the edge"
                )
        ends.append(kept.renumbered(np.maximum(numbers, -1).astype(np.int64), edges.counts))
    alive = (ends[0] >= 0) & (ends[1] >= 0)
    if not alive.all():
        edges = edges.keeping(filtered(edges.places, alive))
    return edges, np.stack(ends, axis=1)[alive]


def _packed(values: Values) -> tuple[Array, Array]:
    """Values of one fixed type, and their flags."""
    (data, null), flags = values, np.zeros(values.data.shape, np.int8)
    if data.dtype == object:
        data = data if null is None else np.where(null, 0, data)
        if ((data < -(2**63)) | (data >= 2**64)).any():
            raise Unusable("an integer of over 64 bits cannot travel to the edges. Use hash(a) to compare it")
        flags[data >= 2**63] = _UNSIGNED
        data = np.where(flags, data - 2**64, data).astype(np.int64)
    if null is not None:
        flags[null] = _NULL
    return np.ascontiguousarray(data), flags


def _unpacked(data: Array, flags: Array) -> Values:
    if not flags.any():
        return Values(data)
    if (unsigned := flags == _UNSIGNED).any():
        data = data.astype(object) + unsigned.astype(object) * 2**64
    return Values(data, flags == _NULL)


class EdgeValues:
    """The cut and the tensors of one relation, for the events of a flat.

    In every method, `index` is `[2, E]` with nodes numbered through the flat, and `origins` says which stored
    edge each edge is.
    """

    def __init__(self, program: Program, relation: Relation, flat: Flat) -> None:
        self.program, self.relation, self.flat = program, relation, flat

    @cached_property
    def inputs(self) -> dict[Term, tuple[ak.Array, str]]:
        """What travelled with the events, and the place that each has an item for."""
        inputs = {}
        for number, (term, own) in enumerate(self.program.edge_inputs[self.relation.key].items()):
            arrays = self.flat.edges[EdgePart(self.relation.key, own.place)].arrays
            inputs[term] = (
                array_of(_unpacked(arrays[f"values {number}"], arrays[f"flags {number}"])),
                own.place,
            )
        return inputs

    def check(self) -> None:
        """Computes everything for no edges, which shows the errors that the types do."""
        index = np.zeros((2, 0), np.int64)
        self.tensors(index, index[0])
        if self.relation.cut:
            self.passing(index, index[0])

    def passing(self, index: Array, origins: Array | None = None) -> Array:
        """Which edges pass the cut. Each condition of `a and b` is computed only for the edges still left."""
        return self._naming_the_row(self._passing, index, origins)

    def tensors(self, index: Array, origins: Array | None = None) -> dict[str, Array]:
        """The relation's `outputs`."""
        return self._naming_the_row(lambda edges: edges.tensors(self.relation.outputs), index, origins)

    def _passing(self, edges: "EdgeItems") -> Array:
        cut, keep, left = self.relation.cut, np.zeros(edges.length, bool), None
        assert cut is not None
        none = edges.at(slice(0))
        for condition in cut.term.conditions(lambda part: none.values(cut, part).data.dtype == bool):
            values = edges.values(cut, condition)
            with blaming(cut):
                if values.data.ndim > 1:
                    raise Unusable(several_values("edge"))
                passed = np.flatnonzero(passing(values))
            edges, left = edges.at(passed), passed if left is None else left.take(passed)
        keep[left] = True
        return keep

    def _naming_the_row(self, work: Callable[["EdgeItems"], R], index: Array, origins: Array | None) -> R:
        def place(edge: int | None) -> str:
            if edge is None:
                return "the split"
            event = self.flat.nodes[self.relation.target].offsets.searchsorted(index[1, edge], "right") - 1
            return f"row {self.flat.event['entry'][event]} of the split"

        ends = {"source": index[0], "target": index[1]}
        edges = EdgeItems(self, ends if origins is None else ends | {"edge": origins})
        try:
            return work(edges)
        except Unusable as error:
            raise located(error, lambda some: work(edges.at(some)), edges.length, place) from None


class EdgeItems(Items):
    """Some edges. `positions` has, for each place, where each edge finds its inputs."""

    def __init__(self, values: EdgeValues, positions: dict[str, Array]) -> None:
        super().__init__(values.program, len(positions["source"]))
        self._values, self._positions = values, positions

    def at(self, chosen: Array | slice) -> "EdgeItems":
        return EdgeItems(
            self._values,
            {
                place: own[chosen] if isinstance(chosen, slice) else own.take(chosen)
                for place, own in self._positions.items()
            },
        )

    def is_input(self, term: Term) -> bool:
        return term in self._values.inputs

    def fetch(self, terms: Mapping[Term, object]) -> dict[Term, Fetched]:
        fetched = {}
        for term, subject in terms.items():
            with blaming(subject):
                fetched[term] = self._fetch(term)
        return fetched

    def _fetch(self, term: Term) -> Fetched:
        inputs = self._values.inputs
        if term in inputs:
            return inputs[term][0], self._positions[inputs[term][1]]
        # A function of inner axes. Each edge stands for an event with one node.
        used = {part: inputs[part] for part in inputs if part in term.parts}
        given = {part: wrapped(items[self._positions[place]]) for part, (items, place) in used.items()}
        lists = Evaluator(ak.Array(np.empty(self.length, bool)), self.program.sizes, given=given)(term)
        if sizes_of(lists)[:1] != (1,):
            raise Unusable(EACH_EDGE)
        return ak.flatten(lists), None
