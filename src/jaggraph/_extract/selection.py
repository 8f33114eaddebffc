"""Which nodes a collection keeps, in what order, and what becomes of the edges stored with them."""

from dataclasses import dataclass

import numpy as np

from jaggraph._extract.evaluator import Evaluator
from jaggraph._extract.flat import Ragged
from jaggraph._extract.numbers import truth
from jaggraph._extract.sorting import sort_keys, sorted_positions
from jaggraph._extract.structure import check_lengths
from jaggraph._order.hashing import scrambled
from jaggraph._read.column import Array, Column, Unusable, event_of, kept_offsets, local_numbers, offsets_of
from jaggraph._spec.recipe import NodeRecipe, Relation


@dataclass(frozen=True)
class Kept:
    """The offsets in the file, those that remain, and the kept nodes' positions (`None`: all, in order)."""

    stored: Array
    offsets: Array
    rows: Array | None


def passing(column: Column) -> Array:
    """Where a cut is true. A null is false."""
    return truth(column.values) if column.null is None else truth(column.values) & ~column.null


def after_cut(evaluator: Evaluator, recipe: NodeRecipe, stored: Array) -> Kept:
    if recipe.cut is None:
        return Kept(stored, stored, None)
    with evaluator.blaming(recipe.cut):
        rows = np.flatnonzero(passing(evaluator.per_node(recipe.cut, stored)))
    return Kept(stored, kept_offsets(stored, rows), rows)


def kept_nodes(evaluator: Evaluator, recipe: NodeRecipe, stored: Array, salt: int) -> Kept:
    """Cut, sort, then limit. `salt` and each event's `entry` decide what `keep="random"` keeps."""
    kept = after_cut(evaluator, recipe, stored)
    offsets, rows = kept.offsets, kept.rows
    if recipe.sort_by is not None:
        key = evaluator.per_node(recipe.sort_by, stored)
        keys = sort_keys(key.values, key.null)
        rows = _within(rows, sorted_positions(offsets, keys if rows is None else keys[rows]))
    counts = np.diff(offsets)
    if recipe.limit is not None and counts.max(initial=0) > recipe.limit:
        limited = np.minimum(counts, recipe.limit)
        starts = offsets[1:] - limited if recipe.keep == "last" else offsets[:-1]
        new = offsets_of(limited)
        chosen = np.arange(new[-1]) + (starts - new[:-1]).repeat(limited)
        if recipe.keep == "random":
            seeds = scrambled(scrambled(evaluator.chunk.entry) ^ salt).repeat(counts)
            chosen = np.sort(sorted_positions(offsets, scrambled(seeds + local_numbers(offsets)))[chosen])
        offsets, rows = new, _within(rows, chosen)
    return Kept(stored, offsets, rows)


def _within(rows: Array | None, chosen: Array) -> Array:
    return chosen if rows is None else rows[chosen]


def stored_edges(evaluator: Evaluator, relation: Relation, ends: tuple[Kept, Kept]) -> Ragged:
    """The file's edges in the kept nodes' numbers. Those that touch a dropped node go with it."""
    offsets, numbers = None, []
    for formula, kept in zip(relation.index, ends, strict=True):
        column = evaluator.natural(formula)
        with evaluator.blaming(formula):
            if column.offsets is None or column.values.ndim != 1 or column.values.dtype.kind not in "iO":
                raise Unusable("it must be a list of integers, the nodes' numbers within the event")
            offsets = column.offsets if offsets is None else offsets
            check_lengths(offsets, column.offsets)
            numbers.append(_renumbered(column, offsets, kept))
    assert offsets is not None
    index = np.stack(numbers, axis=1)
    alive = np.flatnonzero((numbers[0] >= 0) & (numbers[1] >= 0))
    return Ragged(kept_offsets(offsets, alive), {"index": index[alive]})


def _renumbered(column: Column, offsets: Array, kept: Kept) -> Array:
    edges = np.diff(offsets)
    sizes = np.diff(kept.stored).repeat(edges)
    null = np.zeros(len(sizes), bool) if column.null is None else column.null
    for edge in np.flatnonzero((column.values < 0) | (column.values >= sizes) | null)[:1]:
        raise Unusable(
            f"it names node {'null' if null[edge] else column.values[edge]} in an event of {sizes[edge]} "
            "nodes. Numbers start at 0; leave out placeholders with a mask, as in a[a >= 0]",
            event_of(offsets, edge),
        )
    numbers = column.values.astype(np.int64)
    if kept.rows is None:
        return numbers
    new = np.full(kept.stored[-1], -1)
    new[kept.rows] = local_numbers(kept.offsets)
    renumbered: Array = new[numbers + kept.stored[:-1].repeat(edges)]
    return renumbered
