"""An event's way from its row to its tensors. Start reading here.

A chunk is an `ak.Array` of records, with a field for each column that is read. `prepare` turns it into a
`Flat`, whose offsets become a batch's `ptr` once the events have been shuffled.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import awkward as ak
import numpy as np

from jaggraph._dataset.chunks import place_in
from jaggraph._errors import Unusable, blaming, located
from jaggraph._expressions import lists
from jaggraph._expressions.arithmetic import passing
from jaggraph._expressions.buffers import records, take
from jaggraph._expressions.evaluator import Evaluator, field_of, kept_field
from jaggraph._expressions.terms import ENTRY, SUBENTRY, Path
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
    if program.event_lists is None:
        return rows
    event_lists = rows[field_of(program.event_lists)]
    counts = lists.counts_of(event_lists)
    row_of_event = np.arange(len(rows)).repeat(counts)
    exploded = {field_of(path): path for path in program.exploded}

    fields = {SUBENTRY: ak.flatten(ak.local_index(event_lists, axis=1))}
    for name in rows.fields:
        column = ak.Array(rows.layout[name])
        if name in exploded:
            _check_equally_long(program.event_lists, counts, exploded[name], lists.unpacked(column).counts)
            fields[name] = ak.flatten(column)
        else:
            # This copies no values: the events of a row share its lists.
            fields[name] = take(column, row_of_event)
    return records({name: array.layout for name, array in fields.items()}, len(row_of_event))


def _check_equally_long(first: Path, first_counts: Array, other: Path, other_counts: Array) -> None:
    differ = first_counts != other_counts
    if differ.any():
        row = differ.argmax()
        with blaming("explode:"):
            raise Unusable(
                f'"{".".join(first)}" has {first_counts[row]} items but "{".".join(other)}" '
                f"has {other_counts[row]}. Name only lists that are equally long"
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
