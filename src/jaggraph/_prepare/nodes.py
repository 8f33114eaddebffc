"""Which nodes a collection keeps and in what order: cut, then sort, then limit."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._errors import blaming
from jaggraph._expressions import lists
from jaggraph._expressions.arithmetic import passing
from jaggraph._expressions.buffers import Values, array_of, innermost, take, values_of, without_nulls
from jaggraph._expressions.evaluator import ENTRY, SUBENTRY, Evaluator
from jaggraph._expressions.lists import check_lengths, counts_of, filtered, grouped, unpacked
from jaggraph._expressions.matching import sort_keys
from jaggraph._expressions.reshaping import reindex
from jaggraph._expressions.terms import Term
from jaggraph._expressions.text import ALPHABETICAL
from jaggraph._hashing import scrambled
from jaggraph._offsets import Array, offsets_of, ranges
from jaggraph._prepare.flat import EdgePart, Flat, Ragged
from jaggraph._prepare.program import Program
from jaggraph._prepare.tensors import Fetched, Items
from jaggraph._settings.recipe import Recipe


class TooManyNodes(Exception):
    """Exploded events would copy so many nodes from their rows that they must be prepared in `parts`."""

    def __init__(self, parts: int) -> None:
        self.parts = parts


class NodeItems(Items):
    """Some items of each event's list of nodes, or of stored edges.

    Args:
        term: The term that gives those lists.
        stored: Their lengths.
        places: For each event, the places in its list of the items that are kept. By default all, in order.

    Attributes:
        counts: How many items each event keeps.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        program: Program,
        term: Term,
        stored: Array,
        places: ak.Array | None = None,
    ) -> None:
        self.evaluator, self._term, self._chosen = evaluator, term, places
        self.stored, self.counts = stored, stored if places is None else unpacked(places)[1]
        super().__init__(program, int(self.counts.sum()))

    @classmethod
    def of(cls, evaluator: Evaluator, program: Program, term: Term) -> "NodeItems":
        """All the items of a term's lists."""
        return cls(evaluator, program, term, counts_of(evaluator(term)))

    def keeping(self, places: ak.Array) -> "NodeItems":
        return NodeItems(self.evaluator, self.program, self._term, self.stored, places)

    def first(self, limit: int) -> "NodeItems":
        """Just the first `limit` items of each stored list. Unlike `keeping`, it needs no place for each."""
        kept = NodeItems(self.evaluator, self.program, self._term, self.stored)
        kept.counts = np.minimum(self.stored, limit)
        kept.length = int(kept.counts.sum())
        return kept

    @cached_property
    def places(self) -> ak.Array:
        if self._chosen is not None:
            return self._chosen
        return ak.local_index(grouped(array_of(Values(np.empty(self.length, bool))), self.counts))

    @cached_property
    def flat_places(self) -> Array:
        return np.ascontiguousarray(ak.to_numpy(ak.flatten(self.places)))

    @cached_property
    def event_of_item(self) -> Array:
        return np.arange(len(self.counts)).repeat(self.counts)

    def renumbered(self, places: Array, counts: Array) -> Array:
        """Places in the stored lists, `counts` for each event, as places among the kept items or else -1."""
        if self._chosen is None:
            return np.where(places < self.counts.repeat(counts), places, -1)
        return np.asarray(ak.to_numpy(ak.flatten(reindex(grouped(ak.Array(places), counts), self._chosen))))

    def is_input(self, term: Term) -> bool:
        """What has one value for each event, or a list for each exploded row, is computed once for that."""
        if self.evaluator.type(term).matches_inner_axes:
            return True
        sizes = self.evaluator.type(term).sizes
        return not sizes or (len(sizes) == 1 and self._is_list(term) and self.evaluator.is_of_row(term))

    def _is_list(self, term: Term) -> bool:
        own = self.evaluator.type(term)
        return own.has_nodes or (own.inner and self.evaluator.type(self._term).inner)

    def fetch(self, terms: Mapping[Term, object]) -> dict[Term, Fetched]:
        fetched: dict[Term, Fetched] = {}
        parallel: dict[bytes, dict[Term, Any]] = {}  # the items of the lists, by where those start
        for term, subject in terms.items():
            with blaming(subject):
                value, is_list = self.evaluator(term), self._is_list(term)
                if is_list and self.evaluator.type(term).sizes[0] != 1:
                    starts, counts, items = unpacked(self._with_null_nodes(value))
                    check_lengths(self.stored, counts)
                    parallel.setdefault(starts.tobytes(), {})[term] = items
                else:
                    fetched[term] = self._repeated(ak.flatten(value) if is_list else value)
        for key, items in parallel.items():
            fetched |= zip(
                items, self._flattened(np.frombuffer(key, np.int64), list(items.values())), strict=True
            )
        return fetched

    def _with_null_nodes(self, lists: ak.Array) -> ak.Array:
        """`lists`, with a null for each of the event's nodes in place of a null list."""
        null = without_nulls(lists)[1]
        if null is None or not self.stored[null].any():
            return lists
        starts, counts, items = unpacked(lists)
        counts = np.where(null, self.stored, counts)
        positions = np.where(null.repeat(counts), -1, ranges(starts, counts))
        return grouped(take(ak.Array(items), positions), counts)

    def _repeated(self, of_events: ak.Array) -> Fetched:
        if of_events.ndim == 1 and not of_events.layout.is_option and innermost(of_events).is_numpy:
            return array_of(Values(values_of(of_events).data.repeat(self.counts))), None
        return of_events, self.event_of_item

    def _flattened(self, starts: Array, items: list[Any]) -> list[Fetched]:
        """Flattens lists that lie alike as one list of records, which is quicker than one by one."""
        if self._chosen is not None:
            positions = self.flat_places + starts.repeat(self.counts)
            return [(ak.Array(each), positions) for each in items]
        ends = map(ak.index.Index64, (starts, starts + self.counts))
        nodes = ak.flatten(
            ak.contents.ListArray(*ends, ak.contents.RecordArray(items, None)), highlevel=False
        )
        # Where the lists have gaps between them, awkward gives an index in place of a copy.
        records, index = (nodes.content, nodes.index.data) if nodes.is_indexed else (nodes, None)
        return [(ak.Array(records.content(number)), index) for number in range(len(items))]


def select(evaluator: Evaluator, program: Program, name: str, salt: int | None) -> NodeItems:
    """The nodes that a collection keeps. `salt` is as for `limited`."""
    recipe = program.recipe.nodes[name]
    with blaming(next(recipe.expressions(), f"nodes.{name}")):
        nodes = NodeItems.of(evaluator, program, program.node_lists[name])
    conditions = (
        recipe.cut.term.conditions(lambda part: evaluator.type(part).dtype == "bool") if recipe.cut else []
    )
    with blaming(recipe.cut):
        linked = next((places for each in conditions if (places := _linked(nodes, each)) is not None), None)
        if linked is not None:
            nodes = nodes.keeping(linked)
        elif program.copies_nodes(name):
            _check_copies(nodes.counts)
        if recipe.cut and (linked is None or len(conditions) > 1):
            nodes = nodes.keeping(filtered(nodes.places, passing(nodes.values(recipe.cut))))
    if recipe.sort_by:
        with blaming(recipe.sort_by):
            keys = sort_keys(nodes.values(recipe.sort_by), recipe.sort_by.term.op == ALPHABETICAL)
        order = ak.argsort(grouped(ak.Array(keys), nodes.counts), axis=1, stable=True)
        nodes = nodes.keeping(nodes.places[order] if recipe.cut else order)
    if recipe.limit and nodes.counts.max(initial=0) > recipe.limit:
        if recipe.keep == "first" and not (recipe.cut or recipe.sort_by):
            return nodes.first(recipe.limit)
        numbers = [
            evaluator.numbers(field) for field in (ENTRY, SUBENTRY) if field in evaluator.events.fields
        ]
        nodes = nodes.keeping(_limited(nodes.places, program, name, numbers, salt))
    return nodes


def _check_copies(counts: Array) -> None:
    if len(counts) > 1 and (total := int(counts.sum())) > lists.PART_VALUES:
        raise TooManyNodes(2 * total // lists.PART_VALUES)


def _linked(nodes: NodeItems, condition: Term) -> ak.Array | None:
    """The places that pass a condition such as `jet_of_link == subentry()`; `None` for any other.

    They are found by sorting each row's links, which spares comparing every link with every event of the row.
    """
    evaluator = nodes.evaluator
    integers = [arg for arg in condition.args if evaluator.type(arg).dtype == "int64" and not arg.is_constant]
    sides = {(evaluator.is_of_row(arg), evaluator.type(arg).sizes): arg for arg in integers}
    if condition.op != "equal" or sides.keys() != {(True, (None,)), (False, ())}:
        return None
    of_rows, own = evaluator.rows(sides[True, (None,)]), values_of(evaluator(sides[False, ()]))
    links, counts, row = values_of(ak.flatten(of_rows)), unpacked(of_rows)[1], evaluator.row_of_event
    low, high = int(own.data.min(initial=0)), int(own.data.max(initial=0))
    span = high - low + 2  # with one more number, for the links that match no event
    if max(span * len(of_rows), high, -low) >= 2**62:
        return None
    check_lengths(nodes.stored, counts[row])
    matches = passing(Values((links.data >= low) & (links.data <= high), links.null))
    keys = np.where(matches, links.data - low, span - 1).astype(np.int64, copy=False)
    keys += (np.arange(len(of_rows)) * span).repeat(counts)
    order, sought = keys.argsort(stable=True), (own.data - low).astype(np.int64) + row * span
    starts, stops = keys[order].searchsorted([sought, sought + 1])
    found = stops - starts if own.null is None else np.where(own.null, 0, stops - starts)
    _check_copies(found)
    return grouped(ak.Array(order[ranges(starts, found)] - offsets_of(counts)[row].repeat(found)), found)


def _limited(
    places: ak.Array, program: Program, name: str, numbers: list[Array], salt: int | None
) -> ak.Array:
    """At most `limit` of each event's places, in their order.

    `keep="random"` chooses by `salt`, the collection, and the event's `numbers`: its entry and any subentry.
    With no salt it keeps all, for `thinned` to choose later.
    """
    recipe = program.recipe.nodes[name]
    assert recipe.limit is not None
    if recipe.keep != "random":
        return places[:, : recipe.limit] if recipe.keep == "first" else places[:, -recipe.limit :]
    if salt is None:
        return places
    seeds = scrambled(scrambled(numbers[0]) ^ salt ^ list(program.node_lists).index(name))
    seeds, counts = seeds if len(numbers) == 1 else scrambled(seeds + numbers[1]), counts_of(places)
    keys = grouped(ak.Array(scrambled(ranges(seeds, counts))), counts)
    return places[ak.sort(ak.argsort(keys, axis=1, stable=True)[:, : recipe.limit], axis=1)]


def random_collections(recipe: Recipe) -> list[str]:
    """The collections whose nodes differ from one pass of training to the next."""
    return [name for name, nodes in recipe.nodes.items() if nodes.keep == "random" and nodes.limit]


def can_thin(recipe: Recipe) -> bool:
    """False if some tensor holds the numbers of such nodes, which thinning would leave stale."""
    numbered = {recipe.collection(name) for name in recipe.reindexed}
    numbered |= {end for relation in recipe.relations if relation.index for end in relation.ends}
    return numbered.isdisjoint(random_collections(recipe))


def thinned(flat: Flat, program: Program, salt: int) -> Flat:
    """The flat that `prepare` gives with `salt`, from the cache's, which it gave with none."""
    recipe, nodes, edges = program.recipe, dict(flat.nodes), dict(flat.edges)
    numbers = [flat.event[name] for name in ("entry", "subentry")[: 1 + bool(recipe.explode)]]
    for name in random_collections(recipe):
        offsets = nodes[name].offsets
        every = grouped(ak.Array(np.arange(offsets[0], offsets[-1])), np.diff(offsets))
        kept = _limited(every, program, name, numbers, salt)
        nodes[name] = _taken(nodes[name], kept)
        for relation in recipe.relations:
            for end in ("source", "target"):
                if getattr(relation, end) == name and (key := EdgePart(relation.key, end)) in edges:
                    edges[key] = _taken(edges[key], kept)
    return replace(flat, nodes=nodes, edges=edges)


def _taken(nodes: Ragged, kept: ak.Array) -> Ragged:
    rows = ak.to_numpy(ak.flatten(kept))
    return Ragged(
        offsets_of(counts_of(kept)), {name: a.take(rows, axis=0) for name, a in nodes.arrays.items()}
    )
