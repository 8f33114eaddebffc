"""What `prepare` runs: a recipe that is bound to the columns of one dataset, and what was fitted for it."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import awkward as ak
import numpy as np

from jaggraph._dataset.chunks import ChunkReader
from jaggraph._dataset.schema import Leaf, matching
from jaggraph._errors import EXPRESSION, DataError, Unusable, as_typed, blaming, did_you_mean
from jaggraph._expressions.evaluator import Evaluator, InnerSizes, exploded_field, field_of, kept_field
from jaggraph._expressions.reshaping import needs_lists
from jaggraph._expressions.terms import (
    OF_EDGES,
    SUBENTRY,
    Expression,
    Kind,
    Path,
    Term,
    Trait,
    ValueType,
    columns_of,
)
from jaggraph._expressions.writing import argument_text
from jaggraph._offsets import Array
from jaggraph._prepare.flat import Flat, Ragged
from jaggraph._settings.recipe import NodeRecipe, Output, Recipe, Relation, TensorKey, expressions_of

PER_NODE = "it has a value for each node, where one for each event is needed"
ONE_VALUE = (
    f"Reduce it, as in max({EXPRESSION}). If all its items are equal, as after group_by, take the first: "
    f"({EXPRESSION})[0]. Or to keep them all, move it to nodes"
)
_CUT_PER_NODE = (
    f"{PER_NODE}. To choose events, write any({EXPRESSION}) or all({EXPRESSION}). To choose nodes, move the "
    "cut into nodes"
)
_SEVERAL_PER_EVENT = (
    "it has several values for each event, since a reducer with no axis reduces only the nodes. To reduce "
    f"all values, give that reducer axis=None, or write all({EXPRESSION}, axis=None)"
)
EACH_EDGE = (
    "an edge's expression works on each edge by itself. Move reducers and subscripts inside, as in "
    "source(a / sum(a)); on inner axes, use axis=-1 and [:, 0]"
)


Scale = tuple[Array, Array]  # the means and deviations of a tensor's columns, float64


@dataclass(frozen=True)
class WeightTable:
    """A factor for each of the rising `classes` and each bin, `[C, bins]`, and one for any `other` class."""

    classes: Array
    weights: Array
    other: float = 1.0


@dataclass(frozen=True)
class Fitted:
    """The `scales` of the tensors that are standardised, and the table of `reweight`.

    With "unfitted" for the table, the items get what it is fitted from: their `class`, `bin` and `base`.
    """

    scales: dict[TensorKey, Scale] = field(default_factory=dict)
    weights: WeightTable | Literal["unfitted"] | None = None

    def scales_of(self, collection: str | None) -> dict[str, Scale]:
        """The scales of a collection's tensors, or with `None` of the event's."""
        return {name: scale for (owner, name), scale in self.scales.items() if owner == collection}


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


class Program:
    """A recipe that has been tried on a chunk of no events. Making one reads no data.

    `bind` makes one, and explains its arguments.

    Attributes:
        absent: The tensors that are left out, because these events lack their columns.
        paths: The columns that it reads.
        exploded: Those of them that `explode` names.
        event_lists: If `explode` names columns, the one whose items are counted as the events.
        node_lists: For each collection, the term whose lists are its nodes.
        pos_in_x: The collections whose `pos` is just some columns of `x`, and those columns. A flat holds
            them only once: see `with_positions`.
        edge_inputs: For each relation, what travels to its edges.
        sizes: The sizes of the tensors' inner axes. Those that the types lack are found in the first rows.
        results: The type of each expression of a tensor that has been computed, for one node, edge or event.
        with_places: Whether a flat also tells where its nodes were in the file.
        is_scan: Whether it comes from `only`.
        weighted_collection: The collection whose nodes get `weight`, if the events do not.
    """

    def __init__(
        self,
        recipe: Recipe,
        reader: ChunkReader,
        has_group: bool,
        lengths: Mapping[str, int | None] | None,
        absent: list[str],
    ) -> None:
        self.recipe = recipe
        self.absent = absent
        self.with_places = False
        self.is_scan = False
        self._reader = reader
        self._has_group = has_group
        self._file = reader.dataset.readers[0].name  # which errors name

        # 1. The columns, and their types.
        self.paths = declare(reader, recipe.expressions())
        self._refuse_hidden_columns()
        self._exploded_names = self._match_explode()
        self.event_lists = self._event_lists() if self._exploded_names else None
        if self.event_lists is not None and self.event_lists not in self.paths:
            self.paths.append(self.event_lists)
        self.exploded = [path for path, leaf in reader.types.items() if self.is_exploded(leaf)]

        # 2. What running the expressions on no events shows.
        self.sizes: InnerSizes = {}
        self.results: dict[Expression, ValueType] = {}
        exploded = self.exploded if recipe.explode else None
        no_rows = self.no_rows()
        self._typed_rows = Evaluator(no_rows, self.sizes, lengths=lengths)
        self._typed = Evaluator(self._no_events(no_rows), self.sizes, exploded, lengths=lengths)
        self.node_lists = {name: self._node_lists(nodes) for name, nodes in recipe.nodes.items()}
        self.pos_in_x: dict[str, list[int]] = {}
        for name, nodes in recipe.nodes.items():
            if columns := self._pos_in_x(nodes):
                self.pos_in_x[name] = columns
        self.weighted_collection = self._weighted_collection()
        self._check_event()
        self.edge_inputs = {relation.key: self._edge_inputs(relation) for relation in recipe.relations}

    def evaluator(self, events: ak.Array) -> Evaluator:
        return self._typed.on(events, self.sizes)

    def row_evaluator(self, rows: ak.Array) -> Evaluator:
        """An evaluator of rows that have yet to be exploded."""
        return self._typed_rows.on(rows, self.sizes)

    def no_rows(self) -> ak.Array:
        """The chunk of no rows."""
        return self._reader.empty(0 if self._has_group else None)

    def node_outputs(self, collection: str) -> dict[str, Output]:
        """The tensors that a flat holds of a collection."""
        outputs = self.recipe.nodes[collection].outputs
        return {name: outputs[name] for name in outputs if name != "pos" or collection not in self.pos_in_x}

    def with_positions(self, flat: Flat) -> Flat:
        """`flat` with every `pos` that was left out, to keep the shuffle's window small."""
        nodes = dict(flat.nodes)
        for name, columns in self.pos_in_x.items():
            x = nodes[name].arrays["x"]
            nodes[name] = Ragged(
                nodes[name].offsets, {"x": x, "pos": _columns(x, columns)} | nodes[name].arrays
            )
        return Flat(flat.event, nodes, flat.edges, flat.stored_counts)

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
        with_places: bool = False,
    ) -> "Program":
        """A program for a scan: the same events, with just those tensors, and no value refused as missing."""
        recipe = self.recipe
        nodes = dict(nodes or {})
        if weighted and self.weighted_collection:
            nodes = {
                self.weighted_collection: replace(recipe.nodes[self.weighted_collection], outputs={})
            } | nodes

        program = copy.copy(self)
        program.is_scan = True
        program.with_places = with_places
        program.pos_in_x = {}
        program.recipe = replace(
            recipe,
            nodes=nodes,
            event=dict(event or {}),
            relations=recipe.relations if with_edges else (),
            weighting=recipe.weighting if weighted else None,
        )
        paths = list(columns_of(program.recipe.expressions()))
        for name in nodes:
            paths += self.node_lists[name].columns
        program.paths = list(dict.fromkeys([*paths, *self.explode_paths]))
        return program

    def counting(self, collections: Iterable[str]) -> "Program":
        """A program whose flats have just the offsets of those collections, after their cuts alone."""
        nodes = self.recipe.nodes
        return self.only(
            {name: replace(nodes[name], outputs={}, sort_by=None, limit=None) for name in collections}
        )

    # Explode

    @property
    def explode_paths(self) -> list[Path]:
        """The columns that tell how many events a row has."""
        return [*filter(None, [self.event_lists]), *columns_of(self.recipe.exploded.values())]

    def is_exploded(self, leaf: Leaf) -> bool:
        return bool(leaf.shape) and leaf.name in self._exploded_names

    def _match_explode(self) -> set[str]:
        """The names of the list columns that `explode` names."""
        if not self.recipe.explode:
            return set()
        leaves = [*self._reader.leaves(), *self._reader.types.values()]
        lists = list(dict.fromkeys(leaf.name for leaf in leaves if leaf.shape))
        names: set[str] = set()
        for pattern in self.recipe.explode:
            if pattern in self.recipe.exploded:
                continue
            matches = matching(pattern, lists)
            if not matches:
                near = did_you_mean(pattern, lists)
                raise DataError(f'explode: "{pattern}" names no list column in {self._file}. {near}')
            names.update(matches)
        return names

    def copies_nodes(self, collection: str) -> bool:
        """Whether, under `explode`, a collection's nodes come from lists that a row's events share."""
        paths = self.node_lists[collection].columns if self.recipe.explode else ()
        return any(self._reader.types[path].shape and path not in self.exploded for path in paths)

    def _event_lists(self) -> Path:
        """An exploded column that is read anyway, or else one with the fewest levels."""
        for path in self.paths:
            if self.is_exploded(self._reader.types[path]):
                return path
        path = min(filter(self.is_exploded, self._reader.leaves()), key=lambda leaf: len(leaf.shape)).path
        try:
            self._reader.declare(path)
        except DataError as error:
            raise DataError(f"explode: {error}") from None
        return path

    def _no_events(self, rows: ak.Array) -> ak.Array:
        """`no_rows`, as it is after `explode` and the choice of nodes."""
        no_integers = ak.Array(np.empty(0, np.int64))
        fields = {name: rows[name] for name in rows.fields}
        for path in self.exploded:
            fields[field_of(path)] = ak.flatten(rows[field_of(path)])
        for name, expression in self.recipe.exploded.items():
            with self._checking(expression):
                lists = needs_lists(self._typed_rows(expression.term), "explode")
            fields[exploded_field(name)] = ak.flatten(lists)
        for collection in self.recipe.reindexed:
            fields[kept_field(collection)] = ak.unflatten(no_integers, no_integers)
        if self.recipe.explode:
            fields[SUBENTRY] = no_integers
        return ak.Array(fields)

    # What the types show

    @contextmanager
    def _checking(self, expression: Expression) -> Iterator[None]:
        try:
            with blaming(expression):
                yield
        except Unusable as error:
            raise DataError(f"{expression} in {self._file}: {error}.") from None

    def type(self, expression: Expression) -> ValueType:
        with self._checking(expression):
            return self._typed.type(expression.term)

    def term_type(self, term: Term) -> ValueType:
        """The type of a part of an expression that has been checked."""
        return self._typed.type(term)

    def _refuse_hidden_columns(self) -> None:
        """Raises if a constant that is used, such as `pi`, is also the name of a column."""
        columns = {leaf.name for leaf in self._reader.dataset.leaves()}
        if names := self.recipe.constants & columns:
            name = min(names)
            raise DataError(f'"{name}" is both a column and a constant. Write col("{name}") or np.{name}.')
        # pandas numbers the columns that have no names.
        for expression in self.recipe.expressions():
            name = expression.text
            if expression.term.is_constant and name in columns and name.isdecimal():
                self._refuse(
                    expression,
                    f'it is both a column and a number. For the column, write col("{name}"), and for the '
                    f"number, +{name}",
                )

    def _refuse(self, expression: Expression, reason: str) -> None:
        with self._checking(expression):
            raise Unusable(reason)

    def _node_lists(self, nodes: NodeRecipe) -> Term:
        """The term whose lists are a collection's nodes."""
        types = {expression: self.type(expression) for expression in nodes.expressions()}
        first = next(iter(types))
        lists = [expression for expression in types if types[expression].has_nodes]
        if not lists:  # An inner axis counts as the nodes where no other list stands beside it.
            lists = [expression for expression in types if types[expression].sizes]
        if not lists:
            raise DataError(
                f"{first}: nodes need a list in each row, but this has a single value in each row of "
                f"{self._file}. If several rows make one event, name the column that they share, as in "
                'Source(..., group_by="event_id"). If each row is an event with no nodes, leave out nodes, '
                f'and write event={{"features": [{as_typed(first.text)}]}}.'
            )
        for expression in filter(None, (nodes.cut, nodes.sort_by)):
            allowed_axes = 1 if expression in lists else 0
            if len(types[expression].sizes) > allowed_axes:
                self._refuse(expression, several_values("node"))

        # A list of the fixed size 1 is repeated to fit the others, and one that a file lacks is null there.
        # So neither tells how many nodes there are, unless there is nothing else.
        candidates = [
            self._typed.lengths_from(expression.term, self._is_in_every_row)
            for expression in lists
            if types[expression].sizes[0] != 1
        ]
        if not candidates:
            candidates = [self._typed.lengths_from(lists[0].term)]
        chosen = next(filter(self._is_in_every_row, candidates), candidates[0])
        if chosen.uses(Kind.REINDEX):
            raise DataError(f"{first}: reindex cannot decide what the nodes are. Name a list before it.")
        return chosen

    def _is_in_every_row(self, term: Term) -> bool:
        return not any(map(self._reader.may_be_absent, term.columns))

    def _pos_in_x(self, nodes: NodeRecipe) -> list[int] | None:
        """The columns of `x` that `pos` is, if it has exactly the same values."""
        x = nodes.outputs.get("x")
        pos = nodes.outputs.get("pos")
        if x is None or pos is None or not (x.matrix and pos.matrix):
            return None
        if x.standardize or x.missing != pos.missing or x.float64 != pos.float64:
            return None
        terms = [expression.term for expression in x.expressions]
        if any(_has_inner_axes(self.type(expression)) for expression in x.expressions):
            return None
        if any(expression.term not in terms for expression in pos.expressions):
            return None
        # `pos` is never computed, so its types are noted here.
        for expression in pos.expressions:
            self.results[expression] = ValueType(self.type(expression).dtype, (), inner=True)
        return [terms.index(expression.term) for expression in pos.expressions]

    def _weighted_collection(self) -> str | None:
        recipe = self.recipe
        if recipe.weighting is None or not recipe.nodes:
            return None
        by = recipe.weighting.by
        if not self.type(by).has_nodes:
            return None

        names = list(recipe.nodes)
        if len(names) > 1:
            lists = {path for path in by.term.columns if self._reader.types[path].shape}
            names = [name for name in names if lists & columns_of(recipe.nodes[name].expressions()).keys()]
        if len(names) != 1:
            self._refuse(
                by, "it has a value for each node, but of which collection? Use its column in just one"
            )
        if recipe.weighting.settings.sample:
            self._refuse(by, "it has a value for each node, and sample draws whole events. Unset sample")
        if "weight" in recipe.nodes[names[0]].outputs:
            self._refuse(by, 'it gives the nodes the tensor "weight", which they have already. Rename that')
        return names[0]

    def _check_event(self) -> None:
        """Raises if something has a value for each node where the event needs one."""
        recipe = self.recipe
        for expression in expressions_of(recipe.event):
            with self._checking(expression):
                inputs = expression.term.inputs(lambda part: self._typed.type(part).matches_inner_axes)
                if any(map(self._is_as_long_as_nodes, inputs)):
                    raise Unusable(f"{PER_NODE}. {ONE_VALUE}")
        if recipe.cut and self.type(recipe.cut).sizes:
            self._refuse(recipe.cut, _SEVERAL_PER_EVENT if self.type(recipe.cut).inner else _CUT_PER_NODE)
        if recipe.weighting is None:
            return
        for expression in recipe.weighting.expressions():
            if self.weighted_collection is None and self.type(expression).sizes:
                self._refuse(expression, f"{PER_NODE}. {ONE_VALUE}")
            if _has_inner_axes(self.type(expression)):
                self._refuse(expression, several_values("node"))
        if self.type(recipe.weighting.by).dtype.startswith("float"):
            self._refuse(
                recipe.weighting.by,
                "a class must be an integer or a boolean. If it holds whole numbers, write "
                f"int({EXPRESSION})",
            )

    def _is_as_long_as_nodes(self, term: Term) -> bool:
        """Whether a term's lists have an item for each node of some collection, whose number may vary."""
        varies = self._typed.type(term).has_nodes and not self._typed.stored(term).layout.purelist_isregular
        return varies and not term.is_one_hot and self._typed.lengths_from(term) in self.node_lists.values()

    def _edge_inputs(self, relation: Relation) -> dict[Term, EdgeInput]:
        """Edges are found after the shuffle, when the columns are gone. So each expression is cut in two."""
        if relation.both_ends and len(self.type(relation.both_ends).sizes) != 2:
            self._refuse(relation.both_ends, "it must be a list of two lists, the sources and the targets")
        for expression in relation.index:
            index_type = self.type(expression)
            if len(index_type.sizes) != 1 or index_type.dtype != "int64":
                self._refuse(expression, "it must be a list of integers, the nodes' numbers within the event")
        inputs: dict[Term, EdgeInput] = {}
        for expression in relation.edge_expressions():
            with self._checking(expression):
                for term in _below_the_edges(expression.term):
                    inputs.setdefault(term, self._edge_input(term, relation, expression))
        return inputs

    def _edge_input(self, term: Term, relation: Relation, expression: Expression) -> EdgeInput:
        is_of_an_end = term.kind is Kind.EDGE_END
        computed = term.args[0] if is_of_an_end else term
        if computed.uses(*OF_EDGES):
            raise Unusable("source and target take an expression of nodes, not one of edges")
        computed_type = self._typed.type(computed)
        if computed_type.dtype == "text":
            hashed = f"hash({argument_text(computed)})"
            raise Unusable(
                f"the edges cannot use text. Turn it into numbers with code or hash, as in {hashed}"
            )
        if is_of_an_end:
            return EdgeInput(term.op, computed, expression)
        if not computed_type.has_nodes:
            return EdgeInput("target", computed, expression)  # An event's value is carried by the nodes.
        if computed.is_constant_vector:
            raise Unusable("a constant vector stands inside source or target, as in source(p * [1, -1, -1])")
        if not relation.index:
            text = argument_text(computed)
            raise Unusable(
                f"{text} is a list, where a value for each edge is needed. If it belongs to the nodes, say "
                f"at which end of the edge: write source({text}) or target({text}). A list can belong to the "
                "edges only if they are read from the file, with index"
            )
        return EdgeInput("edge", computed, expression)


def _below_the_edges(whole: Term) -> list[Term]:
    """The outermost parts of an edge's expression that need no edges: `source(a)`, or an event's value."""
    inputs = []
    visited = set()

    def visit(term: Term) -> None:
        if term.is_constant or term.kind is Kind.EDGE_LENGTH or term in visited:
            return
        visited.add(term)
        if term.kind is Kind.EDGE_END or not term.uses(*OF_EDGES):
            inputs.append(term)
        elif _works_on_each_edge(term):
            for arg in term.args:
                visit(arg)
        else:
            raise Unusable(EACH_EDGE)

    visit(whole)
    return inputs


def _works_on_each_edge(term: Term) -> bool:
    """Whether a function leaves the first axis alone, and works on the values or their inner axes."""
    if term.has(Trait.LITERAL_INDEX):
        return term.value[0] is Ellipsis
    return term.elementwise or term.is_one_hot or term.has(Trait.INNER_INDEX) or term.axis not in (None, 0)


def _has_inner_axes(value_type: ValueType) -> bool:
    return value_type.inner or len(value_type.sizes) > 1


def several_values(item: str) -> str:
    return (
        f"it has several values for each {item}. Choose one, as in ({EXPRESSION})[:, 0], or reduce them, as "
        f"in max({EXPRESSION}, axis=-1)"
    )


def _columns(x: Array, columns: Sequence[int]) -> Array:
    """`x[:, columns]`, contiguous."""
    are_adjacent = list(columns) == list(range(columns[0], columns[-1] + 1))
    if not are_adjacent:
        return np.stack([x[:, column] for column in columns], axis=1)
    # NumPy copies short rows slowly, so each row goes as one item of raw bytes.
    as_bytes = x[:, columns[0] : columns[-1] + 1].view(f"V{x.itemsize * len(columns)}")
    return as_bytes.copy().view(x.dtype)
