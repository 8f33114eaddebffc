"""Which nodes a collection keeps and in what order: cut, then sort, then limit."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import permutations

import awkward as ak
import numpy as np

from jaggraph._errors import as_typed, blaming
from jaggraph._expressions import lists
from jaggraph._expressions.arithmetic import passing
from jaggraph._expressions.buffers import Values, array_of, innermost, take, values_of, without_nulls
from jaggraph._expressions.evaluator import Evaluator
from jaggraph._expressions.lists import (
    UnequalLists,
    check_lengths,
    counts_of,
    grouped,
    positions_of,
    unpacked,
)
from jaggraph._expressions.matching import sort_keys
from jaggraph._expressions.reshaping import reindex
from jaggraph._expressions.terms import ENTRY, SUBENTRY, Expression, Term, Trait
from jaggraph._expressions.writing import argument_text, one_item_hint
from jaggraph._hashing import scrambled
from jaggraph._offsets import Array, lengths_of, offsets_of, ranges
from jaggraph._prepare.flat import Flat, Ragged
from jaggraph._prepare.pairs_as_edges import as_edges, second_axis
from jaggraph._prepare.program import Program
from jaggraph._prepare.runs import SHORTEST_RUN, copied_runs, values_per_item
from jaggraph._prepare.tensors import Fetched, Items
from jaggraph._settings.recipe import Recipe

EVALUATION = 0  # the salt of every split but train


class TooManyNodes(Exception):
    """Exploded events would copy so many nodes from their rows that they must be prepared in `parts`."""

    def __init__(self, parts: int) -> None:
        self.parts = parts


class NodeItems(Items):
    """Some items of each event's list of nodes, or of stored edges.

    Args:
        term: The term that gives those lists.
        stored: Their lengths.
        counts: How many items each event keeps.
        chosen: The kept items' numbers among all the stored ones, laid end to end. By default, each event
            keeps its first items, in order.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        program: Program,
        term: Term,
        stored: Array,
        counts: Array,
        chosen: Array | None = None,
    ) -> None:
        self.evaluator = evaluator
        self.stored = stored
        self.counts = counts
        self._term = term
        self._chosen = chosen
        self._found: list[tuple[Array, slice | Array]] = []  # what `_positions` has given for some starts
        super().__init__(program, int(counts.sum()))

    @classmethod
    def of(cls, evaluator: Evaluator, program: Program, term: Term) -> "NodeItems":
        """All the items of a term's lists."""
        stored = (evaluator.plain_lists(term) or unpacked(evaluator(term))).counts
        return cls(evaluator, program, term, stored, stored)

    def _with(self, counts: Array, chosen: Array | None) -> "NodeItems":
        return NodeItems(self.evaluator, self.program, self._term, self.stored, counts, chosen)

    def keeping(self, places: ak.Array) -> "NodeItems":
        """The items at those places of each stored list."""
        counts = unpacked(places).counts
        return self._with(counts, ak.to_numpy(ak.flatten(places)) + self._stored_starts.repeat(counts))

    def where(self, keep: Array) -> "NodeItems":
        """The items for which `keep`, which has a value for each, is true."""
        counts = lengths_of(offsets_of(keep)[offsets_of(self.counts)])
        kept = np.flatnonzero(keep)
        if self._chosen is None and self.counts is self.stored:
            remaining = self._with(counts, kept)
        else:
            chosen = ranges(self._stored_starts, self.counts) if self._chosen is None else self._chosen
            remaining = self._with(counts, chosen[kept])
        for starts, positions in self._found:
            of_kept = kept + positions.start if isinstance(positions, slice) else positions[kept]
            remaining._found.append((starts, of_kept))
        return remaining

    def first(self, limit: int) -> "NodeItems":
        """Just the first `limit` items of each stored list."""
        return self._with(np.minimum(self.stored, limit), None)

    @cached_property
    def _stored_starts(self) -> Array:
        return offsets_of(self.stored)[:-1]

    @cached_property
    def flat_places(self) -> Array:
        """Each item's place in its event's stored list."""
        if self._chosen is None:
            return ranges(np.zeros_like(self.counts), self.counts)
        places: Array = self._chosen - self._stored_starts.repeat(self.counts)
        return places

    @cached_property
    def places(self) -> ak.Array:
        return grouped(ak.Array(self.flat_places), self.counts)

    @cached_property
    def event_of_item(self) -> Array:
        return np.arange(len(self.counts)).repeat(self.counts)

    def renumbered(self, places: Array, counts: Array) -> Array:
        """Places in the stored lists, `counts` for each event, as places among the kept items or else -1."""
        if self._chosen is None:
            return np.where(places < self.counts.repeat(counts), places, -1)
        return np.asarray(ak.to_numpy(ak.flatten(reindex(grouped(ak.Array(places), counts), self.places))))

    def is_input(self, term: Term) -> bool:
        """What has one value for each event, or a list for each exploded row, is computed once for that."""
        term_type = self.evaluator.type(term)
        if term_type.matches_inner_axes or not term_type.sizes:
            return True
        return len(term_type.sizes) == 1 and self._is_list(term) and self.evaluator.is_of_row(term)

    def _is_list(self, term: Term) -> bool:
        """Whether the term's first axis is these items."""
        term_type = self.evaluator.type(term)
        return term_type.has_nodes or (term_type.inner and self.evaluator.type(self._term).inner)

    def _pairs_as_edges(self, subject: object) -> str | None:
        if not isinstance(subject, Expression) or (second := second_axis(subject.term)) is None:
            return None
        return as_edges(self.program, subject, self._collection_as_long_as(second))

    def _collection_as_long_as(self, term: Term) -> str | None:
        """The collection whose nodes are the items of a term's lists, going by their numbers and columns."""
        program = self.program
        counts = counts_of(self.evaluator(term))
        fitting = [
            name
            for name in program.recipe.nodes
            if np.array_equal(counts, counts_of(self.evaluator(program.node_lists[name])))
        ]
        by_columns = [name for name in fitting if set(program.node_lists[name].columns) & set(term.columns)]
        return next(iter(by_columns or fitting), None)

    def fetch(self, terms: Mapping[Term, object]) -> dict[Term, Fetched]:
        fetched: dict[Term, Fetched] = {}
        for term, subject in terms.items():
            with blaming(subject):
                fetched[term] = self._fetched(term)
        return fetched

    def _fetched(self, term: Term) -> Fetched:
        if not self._is_list(term):
            return self._repeated(self.evaluator(term))
        if self.evaluator.type(term).sizes[0] == 1:
            return self._repeated(ak.flatten(self.evaluator(term)))

        lists = self.evaluator.plain_lists(term) or unpacked(self._with_null_nodes(self.evaluator(term)))
        if lists.counts is not self.stored:
            self._check_lengths(term, lists.counts)
        item_values = values_per_item(lists.items)
        are_long_runs = self._chosen is None and self.length * item_values > SHORTEST_RUN * len(self.counts)
        if are_long_runs and (lists.starts[1:] != lists.starts[:-1] + self.counts[:-1]).any():
            return ak.Array(copied_runs(lists.items, lists.starts, self.counts)), None

        positions = self._positions(lists.starts)
        if isinstance(positions, slice):
            return ak.Array(lists.items[positions]), None
        if item_values >= SHORTEST_RUN:
            return ak.Array(copied_runs(lists.items, positions, np.ones_like(positions))), None
        return ak.Array(lists.items), positions

    def _check_lengths(self, term: Term, counts: Array) -> None:
        """Raises unless the term's lists have an item for each of the stored nodes."""
        try:
            check_lengths(counts, self.stored)
        except UnequalLists as error:
            given = argument_text(term)
            nodes = argument_text(self._term)
            collections = as_typed({"first": {"x": [nodes]}, "second": {"x": [given]}})
            remedy = one_item_hint(term) or (
                f"Those are {given} and {nodes}, but all tensors of one collection need an item for each of "
                f"its nodes. To keep both lists, make two collections, as in nodes={collections}. Or reduce "
                f"one to a single value, as in mean({given})"
            )
            raise UnequalLists(*error.lengths, remedy) from None

    def _positions(self, starts: Array) -> slice | Array:
        """Where the kept items lie, if the stored lists start there. Lists that lie alike share it."""
        for other_starts, positions in self._found:
            if other_starts is starts or np.array_equal(other_starts, starts):
                return positions
        if self._chosen is None:
            positions = positions_of(starts, self.counts)
        elif np.array_equal(starts, self._stored_starts):
            positions = self._chosen
        else:
            positions = self._chosen + (starts - self._stored_starts).repeat(self.counts)
        self._found.append((starts, positions))
        return positions

    def _with_null_nodes(self, lists: ak.Array) -> ak.Array:
        """`lists`, with a null for each of the event's nodes in place of a null list."""
        _, null = without_nulls(lists)
        if null is None or not self.stored[null].any():
            return lists
        starts, counts, items = unpacked(lists)
        counts = np.where(null, self.stored, counts)
        positions = np.where(null.repeat(counts), -1, ranges(starts, counts))
        return grouped(take(ak.Array(items), positions), counts)

    def _repeated(self, of_events: ak.Array) -> Fetched:
        """An event's value for each of its items."""
        are_plain_numbers = (
            of_events.ndim == 1 and not of_events.layout.is_option and innermost(of_events).is_numpy
        )
        if are_plain_numbers:
            return array_of(Values(values_of(of_events).data.repeat(self.counts))), None
        return of_events, self.event_of_item


def select(evaluator: Evaluator, program: Program, name: str, salt: int | None) -> NodeItems:
    """The nodes that a collection keeps. `salt` is as for `_limited`."""
    recipe = program.recipe.nodes[name]
    with blaming(next(recipe.expressions(), f"nodes.{name}")):
        nodes = NodeItems.of(evaluator, program, program.node_lists[name])

    if recipe.cut:
        nodes = _cut(nodes, recipe.cut, program.copies_nodes(name))
    elif program.copies_nodes(name):
        _check_copies(nodes.counts)

    if recipe.sort_by:
        with blaming(recipe.sort_by):
            keys = sort_keys(nodes.values(recipe.sort_by), recipe.sort_by.term.has(Trait.ALPHABETICAL))
        order = ak.argsort(grouped(ak.Array(keys), nodes.counts), axis=1, stable=True)
        nodes = nodes.keeping(nodes.places[order] if recipe.cut else order)

    if recipe.limit and nodes.counts.max(initial=0) > recipe.limit:
        if recipe.keep == "first" and not (recipe.cut or recipe.sort_by):
            return nodes.first(recipe.limit)
        entries = evaluator.numbers(ENTRY)
        subentries = evaluator.numbers(SUBENTRY) if program.recipe.explode else None
        nodes = nodes.keeping(_limited(nodes.places, program, name, entries, subentries, salt))
    return nodes


def _cut(nodes: NodeItems, cut: Expression, are_copies: bool) -> NodeItems:
    """The nodes that pass. `are_copies` says that they come from lists that exploded events share."""
    conditions = cut.term.conditions(lambda part: nodes.evaluator.type(part).dtype == "bool")
    with blaming(cut):
        for condition in conditions:
            linked = _linked(nodes, condition)
            if linked is not None:
                nodes = nodes.keeping(linked)
                break
        if linked is None and are_copies:
            _check_copies(nodes.counts)
        if linked is not None and len(conditions) == 1:
            return nodes
        return nodes.where(passing(nodes.values(cut)))


def _check_copies(counts: Array) -> None:
    total = int(counts.sum())
    if len(counts) > 1 and total > lists.PART_VALUES:
        raise TooManyNodes(2 * total // lists.PART_VALUES)


def _sides_of_link(evaluator: Evaluator, condition: Term) -> tuple[Term, Term] | None:
    """If a condition equates a row's list of integers with an integer of the event, those two terms."""
    if not condition.has(Trait.EQUALITY):
        return None
    for links, event_id in permutations(condition.args):
        are_integers = all(
            evaluator.type(side).dtype == "int64" and not side.is_constant for side in condition.args
        )
        is_list_of_row = evaluator.is_of_row(links) and evaluator.type(links).sizes == (None,)
        is_value_of_event = not evaluator.is_of_row(event_id) and evaluator.type(event_id).sizes == ()
        if are_integers and is_list_of_row and is_value_of_event:
            return links, event_id
    return None


def _linked(nodes: NodeItems, condition: Term) -> ak.Array | None:
    """The places that pass a condition such as `jet_of_link == subentry()`; `None` for any other.

    They are found by sorting each row's links, which spares comparing every link with every event of the row.
    """
    evaluator = nodes.evaluator
    sides = _sides_of_link(evaluator, condition)
    if sides is None:
        return None
    links_term, id_term = sides
    link_lists = evaluator.rows(links_term)
    links = values_of(ak.flatten(link_lists))
    num_links = unpacked(link_lists).counts
    ids = values_of(evaluator(id_term))
    row_of_event = evaluator.row_of_event

    # A key holds a row and an id: `row * span + id - lowest`.
    lowest = int(ids.data.min(initial=0))
    highest = int(ids.data.max(initial=0))
    span = highest - lowest + 2  # with one more number, for the links that match no event
    if max(span * len(link_lists), highest, -lowest) >= 2**62:
        return None
    check_lengths(nodes.stored, num_links[row_of_event])
    may_match = passing(Values((links.data >= lowest) & (links.data <= highest), links.null))
    link_keys = np.where(may_match, links.data - lowest, span - 1).astype(np.int64, copy=False)
    link_keys += (np.arange(len(link_lists)) * span).repeat(num_links)
    event_keys = (ids.data - lowest).astype(np.int64) + row_of_event * span

    order = link_keys.argsort(stable=True)
    starts, stops = link_keys[order].searchsorted([event_keys, event_keys + 1])
    counts = stops - starts if ids.null is None else np.where(ids.null, 0, stops - starts)
    _check_copies(counts)
    first_links = offsets_of(num_links)[row_of_event]
    places = order[ranges(starts, counts)] - first_links.repeat(counts)
    return grouped(ak.Array(places), counts)


def _limited(
    places: ak.Array, program: Program, name: str, entries: Array, subentries: Array | None, salt: int | None
) -> ak.Array:
    """At most `limit` of each event's places, in their order.

    `keep="random"` and `keep="window"` choose by `salt`, and the event's entry and subentry. With no salt
    they keep all, for `thinned` to choose later.
    """
    recipe = program.recipe.nodes[name]
    assert recipe.limit is not None
    if recipe.keep == "first":
        return places[:, : recipe.limit]
    if recipe.keep == "last":
        return places[:, -recipe.limit :]
    if salt is None:
        return places

    # All collections share their window's seed, so that lists which run side by side are cropped alike.
    collection_number = list(program.node_lists).index(name) if recipe.keep == "random" else 0
    seeds = scrambled(scrambled(entries) ^ salt ^ collection_number)
    if subentries is not None:
        seeds = scrambled(seeds + subentries)
    counts = counts_of(places)
    if recipe.keep == "window":
        kept_counts = np.minimum(counts, recipe.limit)
        starts = offsets_of(counts)[:-1] + _window_starts(counts - kept_counts, seeds, salt)
        return grouped(ak.flatten(places)[ranges(starts, kept_counts)], kept_counts)

    random_keys = grouped(ak.Array(scrambled(ranges(seeds, counts))), counts)
    chosen = ak.argsort(random_keys, axis=1, stable=True)[:, : recipe.limit]
    return places[ak.sort(chosen, axis=1)]


def _window_starts(spare: Array, seeds: Array, salt: int) -> Array:
    """How many of each event's `spare` nodes come before its window. In evaluation, it is half of them."""
    if salt == EVALUATION:
        return spare // 2
    fractions = seeds & (2**31 - 1)  # in units of 2**-31
    starts: Array = fractions * (spare + 1) >> 31
    return starts


def random_collections(recipe: Recipe) -> list[str]:
    """The collections whose nodes differ from one pass of training to the next."""
    return [
        name for name, nodes in recipe.nodes.items() if nodes.keep in ("random", "window") and nodes.limit
    ]


def can_thin(recipe: Recipe) -> bool:
    """False if some tensor holds the numbers of such nodes, which thinning would leave stale."""
    numbered = {recipe.collection(name) for name in recipe.reindexed}
    numbered |= {end for relation in recipe.relations if relation.index for end in relation.ends}
    return numbered.isdisjoint(random_collections(recipe))


def thinned(flat: Flat, program: Program, salt: int) -> Flat:
    """The flat that `prepare` gives with `salt`, from the cache's, which it gave with none."""
    recipe = program.recipe
    nodes = dict(flat.nodes)
    edges = dict(flat.edges)
    subentries = flat.event["subentry"] if recipe.explode else None
    for name in random_collections(recipe):
        offsets = nodes[name].offsets
        all_rows = grouped(ak.Array(np.arange(offsets[0], offsets[-1])), np.diff(offsets))
        kept = _limited(all_rows, program, name, flat.event["entry"], subentries, salt)
        nodes[name] = _taken(nodes[name], kept)
        # What these nodes carry to their edges is thinned alike.
        for part in edges:
            collection_at = {"source": part.relation.source, "target": part.relation.target}
            if collection_at.get(part.place) == name:
                edges[part] = _taken(edges[part], kept)
    return replace(flat, nodes=nodes, edges=edges)


def _taken(nodes: Ragged, kept: ak.Array) -> Ragged:
    rows = ak.to_numpy(ak.flatten(kept))
    arrays = {name: array.take(rows, axis=0) for name, array in nodes.arrays.items()}
    return Ragged(offsets_of(counts_of(kept)), arrays)
