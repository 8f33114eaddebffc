"""Scans for what the plan needs of each row group: its events, and the total of their weights."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from jaggraph._errors import DataError
from jaggraph._expressions.terms import Expression, Kind, Path
from jaggraph._files import store
from jaggraph._hashing import digest
from jaggraph._offsets import Array
from jaggraph._order.lanes import CLOSED, Index
from jaggraph._order.mixing import capacity, next_fit
from jaggraph._prepare.program import Fitted, Program, WeightTable
from jaggraph._settings.options import Options
from jaggraph._splits.split import Split
from jaggraph._workers import Team

_TASK_ROWS = 1 << 17
# The last unit of a block is half empty on average, so small row groups are joined into longer blocks.
_BLOCK_UNITS = 32


def count_events(split: Split, options: Options, team: Team, workers: int) -> Index:
    dataset, recipe, budget = split.dataset, split.recipe, options.node_budget
    if (recipe.cut is None and budget is None and not recipe.explode) or not len(dataset):
        return Index.of_events(split.rows)
    copied = [name for name in recipe.nodes if split.program.copies_nodes(name)]
    program = split.program.counting(recipe.nodes if budget else copied)
    key = cache_key(split, program.paths, budget)
    key = key and (digest([key, copied, weighing(split)]) if copied else key)
    table = None if key is None else store.load(key)
    if not all(team.gather(table is not None)) or table is None:
        count = partial(_count, split, program, copied, budget)
        table = np.concatenate(team.map(count, tasks_of(split), workers, f"Indexing {split.name}"))
        if key is not None and team.rank == 0:
            store.save(key, table)
    index = Index(*np.ascontiguousarray(table.T))
    if index.oversize.any():
        first = dataset.readers[dataset.file[index.oversize.argmax()]].name
        fault = (
            f"{split.name}: {index.oversize.sum()} event(s) have more nodes than node_budget={budget}, "
            f"such as in {first}."
        )
        if options.fixed_shapes:
            raise DataError(f"{fault} With fixed_shapes, all must fit. Raise the budget, or set Nodes.limit.")
        if team.rank == 0:
            warnings.warn(
                f"{fault} Each travels alone, in a batch over the budget. See Nodes.limit.", stacklevel=1
            )
    return index


def tasks_of(split: Split) -> list[Array]:
    """The row groups, in lots that are worth giving to a worker. No lot spans two named groups."""
    dataset = split.dataset
    cuts = np.flatnonzero(np.diff(dataset.first[:-1] // _TASK_ROWS) | np.diff(dataset.group)) + 1
    return np.split(np.arange(len(dataset)), cuts)


def weighing(split: Split) -> list[Any]:
    """What an event's number of nodes depends on. Checkpoints store a digest of it."""
    terms = split.program.node_lists
    return [
        (
            terms[name].value if terms[name].kind is Kind.COLUMN else terms[name].digest,
            _digest(nodes.cut),
            nodes.limit,
        )
        for name, nodes in split.recipe.nodes.items()
    ]


def _digest(expression: Expression | None) -> str | None:
    return expression.term.digest if expression else None


def cache_key(split: Split, paths: list[Path], budget: int | None) -> str | None:
    """`None` where nothing would show that the index is stale."""
    if (files := split.identities(paths)) is None:
        return None
    packing = budget and (budget, split.name == "train", weighing(split))
    groups = split.dataset.group.tolist(), split.dataset.names, split.numbers, split.left_out
    exploded = split.program.event_lists, split.recipe.explode
    return digest([files, groups, split.share, _digest(split.recipe.cut), packing, exploded])


def _count(split: Split, program: Program, copied: list[str], budget: int | None, numbers: Array) -> Array:
    """A row of the index for each row group. `copied` has the collections that `explode` repeats."""
    table, fill, in_block = np.zeros((len(numbers), 6), np.int64), CLOSED, 0
    limits, in_unit = split.recipe.limits, 0  # the events of the unit that is open
    for line, number in enumerate(numbers):
        if in_block >= _BLOCK_UNITS:
            fill, in_block = CLOSED, 0
        events, units, carry, oversize, copies, fullest = 0, 0, fill, 0, 0, 1
        for flat in split.flats(number, program, Fitted()):
            events += len(flat)
            copies += int(flat.node_counts({name: limits[name] for name in copied}).sum())
            if budget and len(flat):
                weights = np.maximum(flat.node_counts(limits), 1)
                bins, fill = next_fit(weights, capacity(budget, split.name == "train"), fill)
                units, oversize = units + bins[-1] + 1, oversize + int((weights > budget).sum())
                sizes = np.bincount(bins + 1)
                sizes[0] += in_unit
                fullest, in_unit = max(fullest, int(sizes.max())), int(sizes[-1])
        table[line] = events, units if budget else events, carry, oversize, copies, fullest
        in_block += units
    return table


def total_weights(split: Split, table: WeightTable, name: str, team: Team, workers: int) -> Array:
    """One scan of the columns that the weights need, cached as the index is. `name` identifies `table`."""
    program = split.program.only(weighted=True)
    key = cache_key(split, program.paths, None)
    key = key and digest([key, "weights", name])
    totals = store.load(key) if key else None
    if not all(team.gather(totals is not None)) or totals is None:
        add_up = partial(_add_up, split, program, Fitted(weights=table))
        totals = np.concatenate(team.map(add_up, tasks_of(split), workers, "Adding up the weights"))
        if key and team.rank == 0:
            store.save(key, totals)
    if not totals.any():
        raise DataError("reweight.sample: every training event has the weight 0, so none can be drawn.")
    return totals


def _add_up(split: Split, program: Program, fitted: Fitted, numbers: Array) -> Array:
    totals = np.zeros(len(numbers))
    for line, number in enumerate(numbers):
        for flat in split.flats(number, program, fitted):
            totals[line] += np.abs(flat.event["weight"]).sum(dtype=np.float64)
    return totals
