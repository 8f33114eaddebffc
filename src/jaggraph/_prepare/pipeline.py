"""An event's way from its row to its tensors. Start reading here.

A chunk is an `ak.Array` of records, with a field for each column that is read. `prepare` turns it into a
`Flat`, whose offsets become a batch's `ptr` once the events have been shuffled.
"""

from collections.abc import Iterator

import awkward as ak

from jaggraph._dataset.chunks import naming_the_row
from jaggraph._errors import blaming
from jaggraph._expressions.arithmetic import passing
from jaggraph._expressions.evaluator import Evaluator, kept_field
from jaggraph._expressions.terms import ENTRY, SUBENTRY
from jaggraph._offsets import even_parts, offsets_of
from jaggraph._prepare.edges import carried_to_edges
from jaggraph._prepare.exploding import explode, in_parts
from jaggraph._prepare.flat import PLACE, Flat, Ragged
from jaggraph._prepare.nodes import EVALUATION, NodeItems, TooManyNodes, select
from jaggraph._prepare.program import Fitted, Program
from jaggraph._prepare.tensors import EventItems
from jaggraph._prepare.weights import weight_tensors


def prepare(
    rows: ak.Array, program: Program, fitted: Fitted, salt: int | None = EVALUATION
) -> Iterator[Flat]:
    """The events of a chunk as one flat, or as several if `explode` makes much of few rows.

    `salt` decides which nodes `keep="random"` and `keep="window"` keep; with `None`, all.
    """
    for events in in_parts(explode(rows, program), program):  # ak.flatten
        yield from prepare_events(events, program, fitted, salt)


@naming_the_row
def prepare_events(
    events: ak.Array, program: Program, fitted: Fitted, salt: int | None = EVALUATION
) -> Iterator[Flat]:
    """The steps after `explode`."""
    events = cut(events, program)  # a mask
    for evaluator, nodes in _select_nodes(events, program, salt):  # a mask, ak.argsort and a slice
        yield _tensors(evaluator, nodes, program, fitted)  # ak.num and ak.flatten


def cut(events: ak.Array, program: Program) -> ak.Array:
    """The events that pass the cut."""
    if program.recipe.cut is None:
        return events
    condition = EventItems(program.evaluator(events), program).values(program.recipe.cut)
    with blaming(program.recipe.cut):
        return events[passing(condition)]


def _select_nodes(
    events: ak.Array, program: Program, salt: int | None
) -> Iterator[tuple[Evaluator, dict[str, NodeItems]]]:
    """The nodes that each collection keeps, with the evaluator of their events.

    All events go at once, unless they were exploded and would copy too many nodes from their rows.
    """
    evaluator = program.evaluator(events)
    try:
        nodes = {name: select(evaluator, program, name, salt) for name in program.recipe.nodes}
    except TooManyNodes as error:
        num_parts = min(error.parts, len(events))
    else:
        yield evaluator, nodes
        return
    for start, stop in even_parts(len(events), num_parts):
        yield from _select_nodes(events[start:stop], program, salt)


def _tensors(evaluator: Evaluator, nodes: dict[str, NodeItems], program: Program, fitted: Fitted) -> Flat:
    """Computes the tensors of the events and of the `nodes` that they keep."""
    recipe = program.recipe
    for name in recipe.reindexed:
        evaluator.events[kept_field(name)] = nodes[recipe.collection(name)].places

    flat = Flat({}, {}, {})
    for relation in recipe.relations:
        if relation.index or relation.has_expressions:
            flat.edges.update(carried_to_edges(program, relation, nodes))

    for name, kept in nodes.items():
        arrays = kept.tensors(program.node_outputs(name), fitted.scales_of(name))
        if fitted.weights and program.weighted_collection == name:
            arrays |= weight_tensors(kept, fitted.weights)
        if program.with_places:
            arrays[PLACE] = kept.flat_places
            flat.stored_counts[name] = kept.stored
        flat.nodes[name] = Ragged(offsets_of(kept.counts), arrays)

    events = EventItems(evaluator, program)
    flat.event.update(events.tensors(recipe.event, fitted.scales_of(None)))
    if fitted.weights and program.weighted_collection is None:
        flat.event.update(weight_tensors(events, fitted.weights))
    flat.event["entry"] = evaluator.numbers(ENTRY)
    if recipe.explode:
        flat.event["subentry"] = evaluator.numbers(SUBENTRY)
    return flat
