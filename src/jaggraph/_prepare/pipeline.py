"""An event's way from its row to its tensors. Start reading here.

A chunk is an `ak.Array` of records, with a field for each column that is read. `prepare` turns it into a
`Flat`, whose offsets become a batch's `ptr` once the events have been shuffled.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import awkward as ak
import numpy as np

from jaggraph._dataset.chunks import place_in
from jaggraph._errors import Unusable, blaming, located
from jaggraph._expressions import lists
from jaggraph._expressions.arithmetic import passing
from jaggraph._expressions.buffers import records, take
from jaggraph._expressions.evaluator import Evaluator, exploded_field, field_of, kept_field
from jaggraph._expressions.terms import ENTRY, SUBENTRY
from jaggraph._offsets import Array, even_parts, offsets_of
from jaggraph._prepare.edges import carried_to_edges
from jaggraph._prepare.flat import PLACE, Flat, Ragged
from jaggraph._prepare.nodes import NodeItems, TooManyNodes, select
from jaggraph._prepare.program import Fitted, Program
from jaggraph._prepare.tensors import EventItems
from jaggraph._prepare.weights import weight_tensors

P = ParamSpec("P")
R = TypeVar("R")
ChunkSteps = Callable[Concatenate[ak.Array, P], Iterator[R]]


def naming_the_row(steps: ChunkSteps[P, R]) -> ChunkSteps[P, R]:
    """Makes an error in a chunk's values a `DataError` with the expression, the file and the row."""

    @wraps(steps)
    def named(rows: ak.Array, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        try:
            yield from steps(rows, *args, **kwargs)
        except Unusable as error:

            def retry(some: slice) -> list[R]:
                return list(steps(rows[some], *args, **kwargs))

            raise located(error, retry, len(rows), place_in(rows)) from None

    return named


@naming_the_row
def prepare(rows: ak.Array, program: Program, fitted: Fitted, salt: int | None = 0) -> Iterator[Flat]:
    """The events of a chunk as one flat, or as several if `explode` makes much of few rows.

    `salt` decides which nodes `keep="random"` keeps; with `None`, all.
    """
    events = explode(rows, program)  # ak.flatten
    events = cut(events, program)  # a mask
    for evaluator, nodes in _select_nodes(events, program, salt):  # a mask, ak.argsort and a slice
        yield _tensors(evaluator, nodes, program, fitted)  # ak.num and ak.flatten


def explode(rows: ak.Array, program: Program) -> ak.Array:
    """Makes each item of the lists that `explode` names an event. The row's other columns repeat."""
    if not program.recipe.explode:
        return rows
    exploded = _lists_to_explode(rows, program)
    first = next(iter(exploded.values()))
    counts = lists.counts_of(first.lists)
    row_of_event = np.arange(len(rows)).repeat(counts)

    fields = {SUBENTRY: ak.flatten(ak.local_index(first.lists, axis=1))}
    for field, other in exploded.items():
        _check_equally_long(first.name, counts, other.name, lists.unpacked(other.lists).counts)
        fields[field] = ak.flatten(other.lists)
    for field in rows.fields:
        if field not in exploded:
            # This copies no values: the events of a row share its lists.
            fields[field] = take(ak.Array(rows.layout[field]), row_of_event)
    return records({field: array.layout for field, array in fields.items()}, len(row_of_event))


def events_in_rows(rows: ak.Array, program: Program) -> Array:
    """How many events `explode` makes of each row."""
    first = next(iter(_lists_to_explode(rows, program).values()))
    return lists.counts_of(first.lists)


class _NamedLists(NamedTuple):
    name: str
    lists: ak.Array


def _lists_to_explode(rows: ak.Array, program: Program) -> dict[str, _NamedLists]:
    """The columns and the definitions that `explode` names, by the field that each gets among the events."""
    exploded = {}
    for path in [*filter(None, [program.event_lists]), *program.exploded]:
        if field_of(path) in rows.fields:
            exploded[field_of(path)] = _NamedLists(".".join(path), ak.Array(rows.layout[field_of(path)]))
    evaluator = program.row_evaluator(rows)
    for name, expression in program.recipe.exploded.items():
        with blaming(expression):
            exploded[exploded_field(name)] = _NamedLists(name, evaluator(expression.term))
    return exploded


def _check_equally_long(first: str, first_counts: Array, other: str, other_counts: Array) -> None:
    differ = first_counts != other_counts
    if differ.any():
        row = differ.argmax()
        with blaming("explode:"):
            raise Unusable(
                f'"{first}" has {first_counts[row]} items but "{other}" has {other_counts[row]}. Name only '
                "lists that are equally long"
            )


def cut(events: ak.Array, program: Program) -> ak.Array:
    """The events that pass the cut."""
    if program.recipe.cut is None:
        return events
    condition = EventItems(program.evaluator(events), program).values(program.recipe.cut)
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
