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
from jaggraph._expressions.lists import check_lengths, counts_of, wrapped
from jaggraph._expressions.reducers import with_default
from jaggraph._expressions.terms import Expression, Kind, Term
from jaggraph._offsets import Array, offsets_of
from jaggraph._prepare.flat import EdgePart, Flat, Ragged
from jaggraph._prepare.nodes import NodeItems
from jaggraph._prepare.program import EACH_EDGE, Program, several_values
from jaggraph._prepare.tensors import Fetched, Items
from jaggraph._settings.recipe import Relation

R = TypeVar("R")
# Beside each input goes an int8 flag, since a flat has neither nulls nor integers beyond int64.
_NULL = 1
_UNSIGNED = 2


def carried_to_edges(
    program: Program, relation: Relation, nodes: Mapping[str, NodeItems]
) -> dict[EdgePart, Ragged]:
    """What goes with a relation's stored "edge"s, and with its "source" and "target" nodes."""
    items = {"source": nodes[relation.source], "target": nodes[relation.target]}
    arrays: dict[str, dict[str, Array]] = {}
    if relation.index:
        items["edge"], index = _stored_edges(relation, items["source"], items["target"])
        arrays["edge"] = {"index": index}
    for number, (place, term, expression) in enumerate(program.edge_inputs[relation.key].values()):
        with blaming(expression):
            packed = _packed(items[place].values(expression, term))
        arrays.setdefault(place, {}).update(zip(_array_names(number), packed, strict=True))
    return {
        EdgePart(relation.key, place): Ragged(offsets_of(items[place].counts), arrays[place])
        for place in arrays
    }


def _array_names(number: int) -> tuple[str, str]:
    """The two arrays that carry a relation's input of that number."""
    return f"values {number}", f"flags {number}"


def _stored_edges(relation: Relation, sources: NodeItems, targets: NodeItems) -> tuple[NodeItems, Array]:
    """The stored edges that keep both their ends, and those ends `[E, 2]` as numbers of kept nodes."""
    with blaming(relation.index[0]):
        if relation.both_ends is not None:
            _check_two_rows(counts_of(sources.evaluator(relation.both_ends.term)))
        edges = NodeItems.of(sources.evaluator, sources.program, relation.index[0].term)
    ends = []
    for expression, nodes in zip(relation.index, (sources, targets), strict=True):
        with blaming(expression):
            places = _node_places(expression, edges, nodes)
        ends.append(nodes.renumbered(places, edges.counts))
    has_both_ends = (ends[0] >= 0) & (ends[1] >= 0)
    if not has_both_ends.all():
        edges = edges.where(has_both_ends)
        ends = [end[has_both_ends] for end in ends]
    return edges, np.stack(ends, axis=1)


def _check_two_rows(counts: Array) -> None:
    wrong = counts[(counts != 2) & (counts != 0)]
    if len(wrong):
        raise Unusable(
            f"it must have the shape [2, E], but has {wrong[0]} lists. For a pair of numbers for each "
            'edge, give two expressions, as in ["a[:, 0]", "a[:, 1]"]'
        )


def _node_places(expression: Expression, edges: NodeItems, nodes: NodeItems) -> Array:
    """One end of each stored edge, as a place in the file's list of nodes, or -1 for none."""
    items = NodeItems.of(edges.evaluator, edges.program, expression.term)
    check_lengths(edges.stored, items.stored)
    places = with_default(items.values(expression), -1).data
    num_nodes = nodes.stored[edges.event_of_item]
    is_outside = places >= num_nodes
    if is_outside.any():
        edge = is_outside.argmax()
        raise Unusable(
            f"it names node {places[edge]} in an event of {num_nodes[edge]} nodes. Numbers "
            "start at 0, and a negative one drops the edge"
        )
    return np.maximum(places, -1).astype(np.int64)


def _packed(values: Values) -> tuple[Array, Array]:
    """Values of one fixed type, and their flags."""
    data, null = values
    flags = np.zeros(data.shape, np.int8)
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
    unsigned = flags == _UNSIGNED
    if unsigned.any():
        data = data.astype(object) + unsigned.astype(object) * 2**64
    return Values(data, flags == _NULL)


class EdgeValues:
    """The cut and the tensors of one relation, for the events of a flat.

    In every method, `index` is `[2, E]` with nodes numbered through the batch, and `origins` says which
    stored edge each edge is. `distances` has each edge's length, if the relation `reads_distance`.

    Args:
        node_origins: If `augment` may have moved nodes, the number in the flat of each source and target.
    """

    def __init__(
        self,
        program: Program,
        relation: Relation,
        flat: Flat,
        node_origins: tuple[Array, Array] | None = None,
    ) -> None:
        self._node_origins = node_origins
        self.program = program
        self.relation = relation
        self.flat = flat

    @cached_property
    def inputs(self) -> dict[Term, tuple[ak.Array, str]]:
        """What travelled with the events, and the place that each has an item for."""
        inputs = {}
        for number, (term, edge_input) in enumerate(self.program.edge_inputs[self.relation.key].items()):
            arrays = self.flat.edges[EdgePart(self.relation.key, edge_input.place)].arrays
            values, flags = _array_names(number)
            inputs[term] = array_of(_unpacked(arrays[values], arrays[flags])), edge_input.place
        return inputs

    def check(self) -> None:
        """Computes everything for no edges, which shows the errors that the types do."""
        index = np.zeros((2, 0), np.int64)
        distances = np.zeros(0, np.float32)
        self.tensors(index, index[0], distances)
        if self.relation.cut:
            self.passing(index, index[0], distances)

    def passing(self, index: Array, origins: Array | None = None, distances: Array | None = None) -> Array:
        """Which edges pass the cut. Each condition of `a and b` is computed only for the edges still left."""
        return self._naming_the_row(self._passing, index, origins, distances)

    def tensors(
        self, index: Array, origins: Array | None = None, distances: Array | None = None
    ) -> dict[str, Array]:
        """The relation's `outputs`."""
        outputs = self.relation.outputs
        return self._naming_the_row(lambda edges: edges.tensors(outputs), index, origins, distances)

    def _passing(self, edges: "EdgeItems") -> Array:
        cut = self.relation.cut
        assert cut is not None
        keep = np.zeros(edges.length, bool)
        no_edges = edges.at(slice(0))
        survivors = None  # the numbers of the edges that have passed so far, once some have been dropped
        for condition in cut.term.conditions(lambda part: no_edges.values(cut, part).data.dtype == bool):
            values = edges.values(cut, condition)
            with blaming(cut):
                if values.data.ndim > 1:
                    raise Unusable(several_values("edge"))
                passed = np.flatnonzero(passing(values))
            edges = edges.at(passed)
            survivors = passed if survivors is None else survivors.take(passed)
        keep[survivors] = True
        return keep

    def _naming_the_row(
        self, work: Callable[["EdgeItems"], R], index: Array, origins: Array | None, distances: Array | None
    ) -> R:
        if self._node_origins is not None:
            index = np.stack([numbers[end] for numbers, end in zip(self._node_origins, index, strict=True)])

        def place(edge: int | None) -> str:
            if edge is None:
                return "the split"
            event = self.flat.nodes[self.relation.target].offsets.searchsorted(index[1, edge], "right") - 1
            return f"row {self.flat.event['entry'][event]} of the split"

        positions = {"source": index[0], "target": index[1]}
        if origins is not None:
            positions["edge"] = origins
        inputs = self.inputs
        if distances is not None:
            positions["found"] = np.arange(len(distances))
            terms = (
                term for each in self.relation.edge_expressions() for term in each.term.uses(Kind.EDGE_LENGTH)
            )
            inputs = inputs | dict.fromkeys(terms, (ak.Array(distances), "found"))
        edges = EdgeItems(self.program, inputs, positions)
        try:
            return work(edges)
        except Unusable as error:
            raise located(error, lambda some: work(edges.at(some)), edges.length, place) from None


class EdgeItems(Items):
    """Some edges. `positions` has, for each place, where each edge finds its items of the `inputs`."""

    def __init__(
        self, program: Program, inputs: Mapping[Term, tuple[ak.Array, str]], positions: dict[str, Array]
    ) -> None:
        super().__init__(program, len(positions["source"]))
        self._inputs = inputs
        self._positions = positions

    def at(self, chosen: Array | slice) -> "EdgeItems":
        """Some of these edges."""
        positions = {
            place: numbers[chosen] if isinstance(chosen, slice) else numbers.take(chosen)
            for place, numbers in self._positions.items()
        }
        return EdgeItems(self.program, self._inputs, positions)

    def is_input(self, term: Term) -> bool:
        return term in self._inputs

    def fetch(self, terms: Mapping[Term, object]) -> dict[Term, Fetched]:
        fetched = {}
        for term, subject in terms.items():
            with blaming(subject):
                fetched[term] = self._fetch(term)
        return fetched

    def _fetch(self, term: Term) -> Fetched:
        inputs = self._inputs
        if term in inputs:
            items, place = inputs[term]
            return items, self._positions[place]

        # It is a function of inner axes. For the evaluator, each edge stands for an event with one node.
        given = {
            part: wrapped(items[self._positions[place]])
            for part, (items, place) in inputs.items()
            if part in term.parts
        }
        events = ak.Array(np.empty(self.length, bool))
        lists = Evaluator(events, self.program.sizes, given=given)(term)
        if sizes_of(lists)[:1] != (1,):
            raise Unusable(EACH_EDGE)
        return ak.flatten(lists), None
