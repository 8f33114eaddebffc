"""An event's way from its row to its tensors. Start reading here.

A chunk is an `ak.Array` of records, with a field for each column that is read. `prepare` turns it into a
`Flat`, whose offsets become a batch's `ptr` once the events have been shuffled.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import wraps
from itertools import pairwise
from typing import Concatenate, ParamSpec, TypeVar

import awkward as ak
import numpy as np

from jaggraph._dataset.chunks import place_in
from jaggraph._errors import Unusable, blaming, located
from jaggraph._expressions import lists
from jaggraph._expressions.arithmetic import passing
from jaggraph._expressions.buffers import records, take
from jaggraph._expressions.evaluator import ENTRY, SUBENTRY, Evaluator, field_of, kept_field
from jaggraph._offsets import Array, offsets_of
from jaggraph._prepare.edges import carried_to_edges
from jaggraph._prepare.flat import PLACE, Flat, Ragged
from jaggraph._prepare.nodes import NodeItems, TooManyNodes, select
from jaggraph._prepare.program import Program
from jaggraph._prepare.tensors import EventItems
from jaggraph._prepare.weights import Fitted, weight_tensors

P = ParamSpec("P")
R = TypeVar("R")
Steps = Callable[Concatenate[ak.Array, P], Iterator[R]]


def naming_the_row(steps: Steps[P, R]) -> Steps[P, R]:
    """Makes an error in a chunk's values a `DataError` with the expression, the file and the row."""

    @wraps(steps)
    def named(rows: ak.Array, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        try:
            yield from steps(rows, *args, **kwargs)
        except Unusable as error:
            raise located(
                error, lambda some: list(steps(rows[some], *args, **kwargs)), len(rows), place_in(rows)
            ) from None

    return named


@naming_the_row
def prepare(rows: ak.Array, program: Program, fitted: Fitted, salt: int | None = 0) -> Iterator[Flat]:
    """The events of a chunk as one flat, or as several if `explode` makes much of few rows.

    `salt` decides which nodes `keep="random"` keeps; with `None`, all.
    """
    recipe = program.recipe
    events = explode(rows, program)  # ak.flatten
    events = cut(events, program)  # a mask

    def selected(evaluator: Evaluator) -> dict[str, NodeItems]:
        """A mask, `ak.argsort` and a slice."""
        return {name: select(evaluator, program, name, salt) for name in recipe.nodes}

    for evaluator, nodes in _in_parts(selected, events, program):
        for name in recipe.reindexed:
            evaluator.events[kept_field(name)] = nodes[recipe.collection(name)].places

        flat = Flat({}, {}, carried_to_edges(program, nodes))
        for name, kept in nodes.items():
            arrays = kept.tensors(program.node_outputs(name), fitted.scales_of(name))  # ak.flatten
            arrays |= weight_tensors(kept, fitted) if name == program.weighted_collection else {}
            flat.nodes[name] = Ragged(offsets_of(kept.counts), arrays)  # ak.num
            if program.with_places:
                arrays[PLACE], flat.stored_counts[name] = kept.flat_places, kept.stored

        own = EventItems(evaluator, program)
        flat.event.update(own.tensors(recipe.event, fitted.scales_of(None)))
        flat.event.update({} if program.weighted_collection else weight_tensors(own, fitted))
        flat.event["entry"] = evaluator.numbers(ENTRY)
        if recipe.explode:
            flat.event["subentry"] = evaluator.numbers(SUBENTRY)
        yield flat


def explode(rows: ak.Array, program: Program) -> ak.Array:
    """Makes each item of the lists that `explode` names an event. The row's other columns repeat."""
    if program.event_lists is None:
        return rows
    counts = lists.counts_of(leading := rows[field_of(program.event_lists)])
    row, exploded = np.arange(len(rows)).repeat(counts), {field_of(path): path for path in program.exploded}
    fields = {SUBENTRY: ak.flatten(ak.local_index(leading, axis=1))}
    for name in rows.fields:
        column = ak.Array(rows.layout[name])
        if (path := exploded.get(name)) is None:
            fields[name] = take(column, row)  # This copies no values: the events of a row share its lists.
            continue
        if len(wrong := np.flatnonzero((own := lists.unpacked(column)[1]) != counts)):
            with blaming("explode:"):
                raise Unusable(
                    f'"{".".join(program.event_lists)}" has {counts[wrong[0]]} items but "{".".join(path)}" '
                    f"has {own[wrong[0]]}. Name only lists that are equally long"
                )
        fields[name] = ak.flatten(column)
    return records({name: each.layout for name, each in fields.items()}, len(row))


def cut(events: ak.Array, program: Program) -> ak.Array:
    """The events that pass the cut."""
    if program.recipe.cut is None:
        return events
    return events[passing(EventItems(program.evaluator(events), program).values(program.recipe.cut))]


def with_positions(flat: Flat, program: Program) -> Flat:
    """`flat` with every `pos` that was left out for being in `x`. That keeps the shuffle's window small."""
    nodes = dict(flat.nodes)
    for name, columns in program.pos_in_x.items():
        x = nodes[name].arrays["x"]
        pos = _columns(x, columns)
        nodes[name] = Ragged(nodes[name].offsets, {"x": x, "pos": pos} | nodes[name].arrays)
    return replace(flat, nodes=nodes)


def _columns(x: Array, columns: Sequence[int]) -> Array:
    """`x[:, columns]`, contiguous. NumPy copies short rows slowly, so adjacent columns go as one item."""
    if list(columns) != list(range(columns[0], columns[-1] + 1)):
        return np.stack([x[:, column] for column in columns], axis=1)
    return x[:, columns[0] : columns[-1] + 1].view(f"V{x.itemsize * len(columns)}").copy().view(x.dtype)


def _in_parts(
    function: Callable[[Evaluator], R], events: ak.Array, program: Program
) -> Iterator[tuple[Evaluator, R]]:
    """`function` of all events; or of a few at a time, if they would copy too many nodes from their rows."""
    evaluator, count = program.evaluator(events), 1
    try:
        yield evaluator, function(evaluator)
    except TooManyNodes as error:
        count = min(error.parts, len(events))
    for start, stop in pairwise(np.arange(count + 1) * len(events) // count) if count > 1 else ():
        yield from _in_parts(function, events[start:stop], program)
