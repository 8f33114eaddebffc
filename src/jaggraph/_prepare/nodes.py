"""Which nodes a collection keeps and in what order, and the values of expressions at those nodes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._expressions.broadcasting import check_lengths
from jaggraph._expressions.evaluator import Evaluator
from jaggraph._expressions.indexing import passing
from jaggraph._expressions.lists import as_awkward, check_size, from_awkward, full, ranges, repeated, take
from jaggraph._expressions.program import Program
from jaggraph._expressions.types import Domain, Step
from jaggraph._hashing import scrambled
from jaggraph._recipe.expression import Expression
from jaggraph._recipe.recipe import NodeRecipe
from jaggraph._sources.column import Array, Column, Level, offsets_of

_LAST = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Kept:
    """The nodes that are kept of each event's stored list.

    Attributes:
        stored: The offsets of the stored lists. With `explode`, a row's list counts once for each event.
        offsets: The offsets of the kept nodes.
        rows: The position of each kept node among the stored ones; `None` for all of them, in order.
        known: What has been worked out for these nodes, so that all tensors share it.
    """

    stored: Array
    offsets: Array
    rows: Array | None = None
    known: dict[object, Any] = field(default_factory=dict, compare=False)

    @cached_property
    def level(self) -> Level:
        return Level(self.offsets)

    def at(self, starts: Array) -> Array:
        """The kept nodes' positions in a column in which the events' lists begin at `starts`."""
        if self.rows is None:
            return ranges(starts, self.offsets)
        at: Array = self.rows + (starts - self.stored[:-1]).repeat(self.level.counts)
        return at

    def numbers(self) -> Column:
        """For each event, the places that its kept nodes have in its stored list."""
        return Column(self.at(np.zeros(len(self.stored) - 1, np.int64))).under(self.level)

    def then(self, chosen: Array, offsets: Array) -> "Kept":
        """Keeps, of the nodes kept so far, those at the positions `chosen`."""
        return Kept(self.stored, offsets, chosen if self.rows is None else self.rows[chosen])


def kept_nodes(
    program: Program, evaluator: Evaluator, name: str, salt: int | None = 0, cut_only: bool = False
) -> Kept:
    """Cut, sort, then limit.

    `salt` and each event's `entry` decide what `keep="random"` keeps. With no salt, it keeps all.
    """
    nodes, lists = program.recipe.nodes[name], program.node_lists[name]

    def select(part: Evaluator) -> Kept:
        kept = _after_cut(part, nodes.cut, _stored(part, lists))
        if cut_only:
            return kept
        return limited(_sorted(part, nodes.sort_by, kept), nodes, part.chunk.entry, part.chunk.subentry, salt)

    with evaluator.blaming(nodes.cut or next(nodes.expressions())):
        if evaluator.owners(lists) is None:
            return select(evaluator)
        # Every event of a row starts with all of the row's list, so only a few events choose at a time.
        numbers, stored = evaluator.in_parts(lambda part: select(part).numbers()), _stored(evaluator, lists)
    return Kept(
        stored, numbers.levels[0].offsets, numbers.values + stored[:-1].repeat(numbers.levels[0].counts)
    )


def _stored(evaluator: Evaluator, lists: Step) -> Array:
    level, owners = evaluator.value(lists).levels[0], evaluator.owners(lists)
    return level.offsets if owners is None else offsets_of(level.counts[owners])


def _after_cut(evaluator: Evaluator, cut: Expression | None, stored: Array) -> Kept:
    conditions = evaluator.steps[cut].conditions() if cut else []
    linked = (_linked(evaluator, each, stored) for each in conditions)
    if (kept := next(filter(None, linked), None)) and len(conditions) == 1:
        return kept
    kept = kept or Kept(stored, stored)
    check_size(kept.offsets[-1], evaluator.most)
    if cut is None:
        return kept
    chosen = np.flatnonzero(passing(at_nodes(evaluator, cut, kept)))
    return kept.then(chosen, chosen.searchsorted(kept.offsets))


def _linked(evaluator: Evaluator, cut: Step, stored: Array) -> Kept | None:
    """The nodes that pass a condition such as `jet_of_link == subentry()`; `None` for any other.

    They are found by sorting the links, which spares comparing every link with every event of its row.
    """
    row = evaluator.chunk.row
    if row is None or cut.op != "elementwise":
        return None
    sides = {(arg.type.domain, arg.type.has_nodes): arg for arg in cut.args if arg.type.kind == "int"}
    if cut.term.op != "equal" or sides.keys() != {(Domain.ROW, True), (Domain.EVENT, False)}:
        return None
    links, own = evaluator.value(sides[Domain.ROW, True]), evaluator.value(sides[Domain.EVENT, False])
    level, low, high = links.levels[0], int(own.values.min(initial=0)), int(own.values.max(initial=0))
    span = high - low + 2  # with one more number, for the links that match no event
    if level.stretch is not None or max(span * len(links), high, -low) >= 2**62:
        return None
    check_lengths(stored, offsets_of(level.counts[row]))
    matches = (links.values >= low) & (links.values <= high) & (True if links.null is None else ~links.null)
    keys = np.where(matches, links.values - low, span - 1).astype(np.int64, copy=False)
    keys += (np.arange(len(links)) * span).repeat(level.counts)
    order = np.argsort(keys, kind="stable")
    sought = (own.values - low).astype(np.int64) + row * span
    starts, stops = keys[order].searchsorted([sought, sought + 1])
    stops = stops if own.null is None else np.where(own.null, starts, stops)
    offsets = offsets_of(stops - starts)
    check_size(offsets[-1], evaluator.most)
    rows = order[ranges(starts, offsets)] + (stored[:-1] - level.offsets[row]).repeat(stops - starts)
    return Kept(stored, offsets, rows)


def _sorted(evaluator: Evaluator, sort_by: Expression | None, kept: Kept) -> Kept:
    if sort_by is None:
        return kept
    return kept.then(_argsort(_sort_keys(at_nodes(evaluator, sort_by, kept)), kept.level), kept.offsets)


def _argsort(keys: Array, level: Level) -> Array:
    """The positions that put each event's keys in rising order, with equal keys as they were."""
    order = from_awkward(ak.argsort(as_awkward(Column(keys).under(level)), axis=1, stable=True))
    at: Array = order.values + level.offsets[:-1].repeat(level.counts)
    return at


def _sort_keys(column: Column) -> Array:
    """int64 keys in the order of the values, with null and NaN last."""
    values, null = column.values, column.null
    if values.dtype.kind == "f":
        bits = (values.astype(np.float64) + 0.0).view(np.int64)  # adding zero turns -0.0 into 0.0
        keys = np.where(np.isnan(values), _LAST, bits ^ ((bits >> 63) & _LAST))
    elif values.dtype.kind in "TO" or (null is not None and values.max(initial=0) == _LAST):
        keys = np.unique(values, return_inverse=True)[1]
    else:
        keys = values.astype(np.int64)
    return keys if null is None else np.where(null, _LAST, keys)


def limited(kept: Kept, nodes: NodeRecipe, entry: Array, subentry: Array | None, salt: int | None) -> Kept:
    level, postponed = kept.level, salt is None and nodes.keep == "random"
    if nodes.limit is None or postponed or level.counts.max(initial=0) <= nodes.limit:
        return kept
    counts = np.minimum(level.counts, nodes.limit)
    offsets = offsets_of(counts)
    chosen = ranges(level.offsets[1:] - counts if nodes.keep == "last" else level.offsets[:-1], offsets)
    if nodes.keep == "random":
        seeds = scrambled(scrambled(entry) ^ (salt or 0))
        seeds = seeds if subentry is None else scrambled(seeds + subentry)
        chosen = np.sort(_argsort(scrambled(ranges(seeds, level.offsets)), level)[chosen])
    return kept.then(chosen, offsets)


def at_nodes(evaluator: Evaluator, expression: Expression, kept: Kept, step: Step | None = None) -> Column:
    """The expression, or one `step` of it, as a list for each event with an item for each kept node."""
    with evaluator.blaming(expression):
        column = _at_nodes(evaluator, step or evaluator.steps[expression], kept)
    return column if column.levels else full(column, kept.offsets[-1]).under(kept.level)


def _at_nodes(evaluator: Evaluator, step: Step, kept: Kept) -> Column:
    if step in kept.known:
        known: Column = kept.known[step]
        return known
    if step.op == "elementwise" and step.type.domain == Domain.EVENT and step.type.has_nodes:
        # This step joins a row's lists with an event's values. Taking the kept nodes of each operand first
        # spares computing it for every item of the row in every event.
        column = evaluator.elementwise(step, [_at_nodes(evaluator, arg, kept) for arg in step.args])
    else:
        column = evaluator.value(step)
        column = (
            _kept_items(evaluator, step, column, kept).under(kept.level) if column.values.ndim else column
        )
    if step.shared or step.op != "elementwise":
        kept.known[step] = column
    return column


def _kept_items(evaluator: Evaluator, step: Step, column: Column, kept: Kept) -> Column:
    if not step.type.has_nodes or step.type.sizes[0] == 1:
        each = evaluator.for_events(step, column.below() if step.type.has_nodes else column)
        return repeated(each, kept.level.counts, evaluator.most)
    level, owners = column.levels[0], evaluator.owners(step)
    if owners is not None:
        if id(level) not in kept.known:
            check_lengths(kept.stored, offsets_of(level.counts[owners]))
            kept.known[id(level)] = kept.at(level.offsets[owners]), level
        return take(column.below(), kept.known[id(level)][0], evaluator.most)
    check_lengths(kept.stored, level.offsets)
    return column.below() if kept.rows is None else take(column.below(), kept.rows)
