"""A recipe bound to the columns of one dataset."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import awkward as ak
import numpy as np

from jaggraph._dataset.chunks import ChunkReader
from jaggraph._dataset.schema import Leaf
from jaggraph._errors import DataError, Unusable, did_you_mean
from jaggraph._expressions.evaluator import SUBENTRY, Evaluator, Sizes, Type, field_of, kept_field
from jaggraph._expressions.functions import REDUCERS
from jaggraph._expressions.terms import ENDS, Expression, Path, Term, columns_of
from jaggraph._settings.recipe import NodeRecipe, Output, Recipe, Relation, expressions_of

PER_NODE = (
    "it has a value for each node, where one for each event is needed. Reduce it with sum, max, any or [0], "
    "or put it under nodes"
)
EACH_EDGE = (
    "an edge's expression works on each edge by itself. Move reducers and subscripts inside, as in "
    "source(a / sum(a)); on inner axes, use axis=-1 and [:, 0]"
)


class EdgeInput(NamedTuple):
    """A part of an edge's expression that is computed before the edges are known, and travels to them.

    It is `computed` for the nodes of the "source" or of the "target", or for each stored "edge".
    """

    place: str
    computed: Term
    expression: Expression


def declare(reader: ChunkReader, expressions: Iterable[Expression]) -> list[Path]:
    """The columns that the expressions read, each checked against every file."""
    columns = columns_of(expressions)
    for path, expression in columns.items():
        try:
            reader.declare(path)
        except DataError as error:
            raise type(error)(f"{expression}: {error}") from None
    return list(columns)


def is_named_by(pattern: str, leaf: Leaf) -> bool:
    """Whether a pattern of `explode` names the column."""
    return leaf.within(pattern) or fnmatchcase(leaf.name, pattern)


class Program:
    """A recipe that has been tried on a chunk of no events. Making one reads no data.

    `has_group` says whether `group()` has a number for these files. `lengths` is as for `Evaluator`.

    Attributes:
        paths: The columns that it reads.
        exploded: Those of them that `explode` names.
        event_lists: With `explode`, the column whose items are counted as the events.
        node_lists: For each collection, the term whose lists are its nodes.
        pos_in_x: The collections whose `pos` is just some columns of `x`, and those columns. A flat holds
            them only once: see `with_positions`.
        edge_inputs: For each relation, what travels to its edges.
        sizes: The sizes of the tensors' inner axes. Those that the types lack are found in the first rows.
        results: The type of each expression of a tensor that has been computed, for one node, edge or event.
        with_places: Whether a flat also tells where its nodes were in the file.
        is_scan: Whether it comes from `only`.
        weighed: The collection whose nodes get `weight`, if the events do not.
    """

    def __init__(
        self,
        recipe: Recipe,
        reader: ChunkReader,
        has_group: bool,
        lengths: Mapping[str, int | None] | None = None,
    ) -> None:
        self.recipe, self._reader, self._file = recipe, reader, reader.dataset.readers[0].name
        self._has_group, self.with_places, self.is_scan = has_group, False, False
        self.paths = declare(reader, recipe.expressions())
        for name in recipe.constants.intersection(leaf.name for leaf in reader.dataset.leaves()):
            raise DataError(f'"{name}" is both a column and a constant. Write col("{name}") or np.{name}.')
        self.event_lists = self._event_lists() if recipe.explode else None
        self.paths = list(dict.fromkeys([*self.paths, *filter(None, [self.event_lists])]))
        self.exploded = [path for path, leaf in reader.types.items() if self.is_exploded(leaf)]
        self.sizes: Sizes = {}
        self.results: dict[Expression, Type] = {}
        exploded = self.exploded if recipe.explode else None
        self._blank = Evaluator(self._no_events(), self.sizes, exploded, lengths=lengths)
        self.node_lists = {name: self._node_lists(nodes) for name, nodes in recipe.nodes.items()}
        self.pos_in_x = {name: found for name, own in recipe.nodes.items() if (found := self._pos_in_x(own))}
        self.weighted_collection = self._weighed()
        self._check_event()
        self.edge_inputs = {relation.key: self._edge_inputs(relation) for relation in recipe.relations}

    def evaluator(self, events: ak.Array) -> Evaluator:
        return self._blank.on(events, self.sizes)

    def no_rows(self) -> ak.Array:
        """The chunk of no rows."""
        return self._reader.empty(0 if self._has_group else None)

    def node_outputs(self, collection: str) -> dict[str, Output]:
        """The tensors that a flat holds of a collection."""
        outputs = self.recipe.nodes[collection].outputs
        return {name: outputs[name] for name in outputs if name != "pos" or collection not in self.pos_in_x}

    def width(self, expression: Expression) -> int:
        """How many columns of a matrix a tensor's expression fills."""
        return math.prod(size or 0 for size in self.results[expression].sizes)

    def only(
        self,
        nodes: Mapping[str, NodeRecipe] | None = None,
        event: Mapping[str, Output] | None = None,
        *,
        weighted: bool = False,
        with_edges: bool = False,
    ) -> "Program":
        """A program for a scan: the same events, with just those tensors, and no value refused as missing."""
        program, recipe = copy.copy(self), self.recipe
        program.pos_in_x, program.is_scan = {}, True
        if weighted and self.weighted_collection:
            nodes = {
                self.weighted_collection: replace(recipe.nodes[self.weighted_collection], outputs={})
            } | dict(nodes or {})
        program.recipe = replace(
            recipe,
            nodes=dict(nodes or {}),
            event=dict(event or {}),
            relations=recipe.relations if with_edges else (),
            weighting=recipe.weighting if weighted else None,
        )
        terms = [each.term for each in program.recipe.expressions()] + [
            self.node_lists[n] for n in nodes or ()
        ]
        paths = [*(path for term in terms for path in term.columns), *filter(None, [self.event_lists])]
        program.paths = list(dict.fromkeys(paths))
        return program

    def counting(self, collections: Iterable[str]) -> "Program":
        """A program whose flats have just the offsets of those collections, after their cuts alone."""
        nodes = self.recipe.nodes
        return self.only(
            {name: replace(nodes[name], outputs={}, sort_by=None, limit=None) for name in collections}
        )

    # Explode

    def is_exploded(self, leaf: Leaf) -> bool:
        return bool(leaf.shape) and any(is_named_by(pattern, leaf) for pattern in self.recipe.explode)

    def copies_nodes(self, collection: str) -> bool:
        """Whether, under `explode`, a collection's nodes come from lists that a row's events share."""
        paths = self.node_lists[collection].columns if self.recipe.explode else ()
        return any(self._reader.types[path].shape and path not in self.exploded for path in paths)

    def _event_lists(self) -> Path:
        leaves = self._reader.leaves()
        for pattern in self.recipe.explode:
            if not any(leaf.shape and is_named_by(pattern, leaf) for leaf in leaves):
                near = did_you_mean(pattern, (leaf.name for leaf in leaves if leaf.shape))
                raise DataError(f'explode: "{pattern}" names no list column in {self._file}. {near}')
        if used := [path for path in self.paths if self.is_exploded(self._reader.types[path])]:
            return used[0]
        path = min(filter(self.is_exploded, leaves), key=lambda leaf: len(leaf.shape)).path
        try:
            self._reader.declare(path)
        except DataError as error:
            raise DataError(f"explode: {error}") from None
        return path

    def _no_events(self) -> ak.Array:
        rows, integers = self.no_rows(), ak.Array(np.empty(0, np.int64))
        fields = {name: rows[name] for name in rows.fields}
        fields |= {field_of(path): ak.flatten(rows[field_of(path)]) for path in self.exploded}
        fields |= {kept_field(name): ak.unflatten(integers, integers) for name in self.recipe.reindexed}
        return ak.Array(fields | ({SUBENTRY: integers} if self.recipe.explode else {}))

    # What the types show

    @contextmanager
    def _checking(self, expression: Expression) -> Iterator[None]:
        try:
            yield
        except Unusable as error:
            raise DataError(f"{expression} in {self._file}: {error}.") from None

    def type(self, expression: Expression) -> Type:
        with self._checking(expression):
            return self._blank.type(expression.term)

    def term_type(self, term: Term) -> Type:
        """The type of a part of an expression that has been checked."""
        return self._blank.type(term)

    def _refuse(self, expression: Expression, reason: str) -> None:
        raise DataError(f"{expression} in {self._file}: {reason}.")

    def _node_lists(self, nodes: NodeRecipe) -> Term:
        types = {expression: self.type(expression) for expression in nodes.expressions()}
        # An inner axis counts as the nodes where no other list stands beside it.
        lists = [each for each, own in types.items() if own.has_nodes] or [e for e in types if types[e].sizes]
        if not lists:
            raise DataError(
                f"{next(iter(types))}: nothing in these nodes is a list in {self._file}. Put the event's own "
                "values under event. If the file has one row per hit, name the column of its events: "
                '{"files": FILES, "group_by": COLUMN}'
            )
        for expression in filter(None, (nodes.cut, nodes.sort_by)):
            if len(types[expression].sizes) > (expression in lists):
                self._refuse(expression, several_values("node"))
        # A list of the fixed size 1 is repeated to fit the others, and one that a file lacks is null there.
        candidates = [
            self._blank.lengths_from(expression.term, self._is_in_every_row)
            for expression in lists
            if types[expression].sizes[0] != 1
        ] or [self._blank.lengths_from(lists[0].term)]
        found = next(filter(self._is_in_every_row, candidates), candidates[0])
        if found.uses("reindex"):
            raise DataError(
                f"{next(iter(types))}: reindex cannot decide what the nodes are. Name a list before it."
            )
        return found

    def _is_in_every_row(self, term: Term) -> bool:
        return not any(map(self._reader.may_be_absent, term.columns))

    def _pos_in_x(self, nodes: NodeRecipe) -> list[int] | None:
        x, pos = nodes.outputs.get("x"), nodes.outputs.get("pos")
        if not (x and pos and x.matrix and pos.matrix) or x.standardize:
            return None
        if (x.missing, x.float64) != (pos.missing, pos.float64):
            return None
        terms, types = [each.term for each in x.expressions], list(map(self.type, x.expressions))
        if any(len(own.sizes) > own.has_nodes for own in types) or any(
            e.term not in terms for e in pos.expressions
        ):
            return None
        self.results |= {each: Type(self.type(each).dtype, (), inner=True) for each in pos.expressions}
        return [terms.index(each.term) for each in pos.expressions]

    def _weighed(self) -> str | None:
        recipe, weighting = self.recipe, self.recipe.weighting
        if not weighting or not recipe.nodes or not self.type(by := weighting.expressions[0]).has_nodes:
            return None
        lists = {path for path in by.term.columns if self._reader.types[path].shape}
        names = [
            name
            for name, own in recipe.nodes.items()
            if len(recipe.nodes) == 1 or lists & columns_of(own.expressions()).keys()
        ]
        if len(names) != 1:
            self._refuse(
                by, "it has a value for each node, but of which collection? Use its column in just one"
            )
        if weighting.settings.sample:
            self._refuse(by, "it has a value for each node, and sample draws whole events. Unset sample")
        if "weight" in recipe.nodes[names[0]].outputs:
            self._refuse(by, 'it gives the nodes the tensor "weight", which they have already. Rename that')
        return names[0]

    def _check_event(self) -> None:
        recipe, blank = self.recipe, self._blank
        for expression in expressions_of(recipe.event):
            with self._checking(expression):
                for term in expression.term.inputs(lambda part: blank.type(part).matches_inner_axes):
                    varies = blank.type(term).has_nodes and not blank.stored(term).layout.purelist_isregular
                    if (
                        varies
                        and not term.is_one_hot
                        and blank.lengths_from(term) in self.node_lists.values()
                    ):
                        raise Unusable(PER_NODE)
        weighed = recipe.weighting.all_expressions() if recipe.weighting else []
        for expression in filter(None, [recipe.cut, *weighed]):
            of_nodes = self.weighted_collection is not None and expression is not recipe.cut
            if len((own := self.type(expression)).sizes) > (of_nodes and own.has_nodes):
                self._refuse(expression, several_values("node") if of_nodes else PER_NODE)
        if weighed and self.type(weighed[0]).dtype.startswith("float"):
            self._refuse(weighed[0], "a class must be an integer or a boolean. Use int(a) or code(a, [...])")

    def _edge_inputs(self, relation: Relation) -> dict[Term, EdgeInput]:
        """Edges are found after the shuffle, when the columns are gone. So each expression is cut in two."""
        for expression in relation.index:
            if len((own := self.type(expression)).sizes) != 1 or own.dtype != "int64":
                self._refuse(expression, "it must be a list of integers, the nodes' numbers within the event")
        inputs: dict[Term, EdgeInput] = {}
        for expression in relation.edge_expressions():
            with self._checking(expression):
                for term in _below_the_edges(expression.term):
                    inputs.setdefault(term, self._edge_input(term, relation, expression))
        return inputs

    def _edge_input(self, term: Term, relation: Relation, expression: Expression) -> EdgeInput:
        computed = term.args[0] if term.op in ENDS else term
        if computed.uses(*ENDS):
            raise Unusable("source and target take an expression of nodes, not one of edges")
        if (own := self._blank.type(computed)).dtype == "text":
            raise Unusable("text cannot travel to the edges. Use code or hash inside, as in source(hash(a))")
        if term.op in ENDS:
            return EdgeInput(term.op, computed, expression)
        if own.has_nodes and not relation.index:
            raise Unusable(
                "it has a list where a value for each edge is needed. For a node's value, say at which end, "
                "as in source(a) or target(a). Only edges that index reads can have a list of their own"
            )
        # An event's value is carried by the nodes.
        return EdgeInput("edge" if own.has_nodes else "target", computed, expression)


def _below_the_edges(whole: Term) -> list[Term]:
    """The outermost parts of an edge's expression that need no edges: `source(a)`, or an event's value."""
    found: dict[Term, bool] = {}

    def visit(term: Term) -> None:
        if term.is_constant or term in found:
            return
        found[term] = term.op in ENDS or not term.uses(*ENDS)
        of_inner_axes = term.op == "inner" or (term.op == "index" and term.value[0] is Ellipsis)
        each_edge = term.is_one_hot or of_inner_axes or (term.op in REDUCERS and term.value == -1)
        if not (found[term] or term.elementwise or each_edge):
            raise Unusable(EACH_EDGE)
        for arg in () if found[term] else term.args:
            visit(arg)

    visit(whole)
    return [term for term, is_input in found.items() if is_input]


def several_values(item: str) -> str:
    return f"it has several values for each {item}. Choose one, as in a[:, 0], or reduce them with axis=-1"
