"""Scans for what the plan needs of each row group: its events, and the total of their weights."""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby, repeat
from typing import Any

import numpy as np

from jaggraph._errors import DataError
from jaggraph._expressions.terms import Kind
from jaggraph._offsets import Array
from jaggraph._order.lanes import NO_OPEN_UNIT, EventIndex
from jaggraph._order.mixing import capacity, next_fit
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.program import Fitted, Program, WeightTable
from jaggraph._settings.options import Options
from jaggraph._splits.split import Split
from jaggraph._workers import Team

# The last unit of a block is half empty on average, so small row groups are joined into longer blocks.
_BLOCK_UNITS = 32


def count_events(split: Split, options: Options, team: Team) -> EventIndex:
    """That takes a scan only with a cut, `explode` or a node budget."""
    recipe = split.recipe
    budget = options.node_budget
    if (recipe.cut is None and budget is None and not recipe.explode) or not len(split.dataset):
        return EventIndex.of_events(split.rows)

    copied = [name for name in recipe.nodes if split.program.copies_nodes(name)]
    program = split.program.counting(recipe.nodes if budget else copied)
    depends_on = [budget, copied, node_count_key(split) if budget or copied else None]
    count = partial(_count, split, program, copied, budget)
    table = split.scan(f"Indexing {split.name}", program, count, team, depends_on)
    index = EventIndex(*np.ascontiguousarray(table.T))

    if index.oversize.any():
        example = split.dataset.reader(int(index.oversize.argmax())).name
        fault = (
            f"{split.name}: {index.oversize.sum()} event(s) have more nodes than node_budget={budget}, "
            f"such as in {example}."
        )
        if options.fixed_shapes:
            raise DataError(f"{fault} With fixed_shapes, all must fit. Raise the budget, or set Nodes.limit.")
        if team.rank == 0:
            warnings.warn(
                f"{fault} Each travels alone, in a batch over the budget. See Nodes.limit.", stacklevel=1
            )
    return index


def node_count_key(split: Split) -> list[Any]:
    """What an event's number of nodes depends on. Checkpoints store a digest of it."""
    key = []
    for name, nodes in split.recipe.nodes.items():
        lists = split.program.node_lists[name]
        cut = nodes.cut.term.digest if nodes.cut else None
        key.append((lists.value if lists.kind is Kind.COLUMN else lists.digest, cut, nodes.limit))
    return key


def _count(split: Split, program: Program, copied: list[str], budget: int | None, numbers: Array) -> Array:
    """A row of the `EventIndex` for each row group. `copied` has the collections that `explode` repeats."""
    limits = split.recipe.limits
    rows = []
    fill = NO_OPEN_UNIT  # the nodes in the unit that is open
    events_in_unit = 0
    units_in_block = 0
    for flats in _of_each(numbers, split.flats(numbers, program)):
        if units_in_block >= _BLOCK_UNITS:
            fill = NO_OPEN_UNIT
            units_in_block = 0
        carry = fill
        events = units = oversize = copies = longest = 0
        fullest = 1
        for flat in flats:
            events += len(flat)
            copies += int(flat.node_counts({name: limits[name] for name in copied}).sum())
            if budget:
                nodes = np.maximum(flat.node_counts(limits), 1)
                bins, fill = next_fit(nodes, capacity(budget, split.name == "train"), fill)
                units += bins[-1] + 1
                oversize += int((nodes > budget).sum())
                longest = max(longest, int(nodes.max()))
                # The first of these is bin -1, the unit that was open.
                events_per_unit = np.bincount(bins + 1)
                events_per_unit[0] += events_in_unit
                fullest = max(fullest, int(events_per_unit.max()))
                events_in_unit = int(events_per_unit[-1])
        rows.append((events, units if budget else events, carry, oversize, copies, fullest, longest))
        units_in_block += units
    return np.array(rows, np.int64)


def _of_each(numbers: Array, flats: Iterable[tuple[int, Flat]]) -> Iterator[Iterable[Flat]]:
    """The flats of each of some consecutive row groups, also of those that have none."""
    following = int(numbers[0])
    for number, numbered in groupby(flats, key=lambda pair: pair[0]):
        yield from repeat([], number - following)
        yield (flat for _, flat in numbered)
        following = number + 1
    yield from repeat([], int(numbers[-1]) + 1 - following)


def total_weights(split: Split, table: WeightTable, table_id: str, team: Team) -> Array:
    """The sum of the sizes of the weights in each row group."""
    program = split.program.only(weighted=True)

    def add_up(numbers: Array) -> Array:
        totals = np.zeros(len(numbers))
        for number, flat in split.flats(numbers, program, Fitted(weights=table)):
            totals[number - numbers[0]] += np.abs(flat.event["weight"]).sum(dtype=np.float64)
        return totals

    totals = split.scan("Adding up the weights", program, add_up, team, [table_id])
    if not totals.any():
        raise DataError("reweight.sample: every training event has the weight 0, so none can be drawn.")
    return totals
