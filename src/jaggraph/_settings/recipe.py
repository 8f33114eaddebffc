"""The recipe: what a batch holds, with every expression parsed.

Predictions store a digest of the fields of these classes, in their order. So a new field must be one that is
not compared, or `skip_existing` would refuse the outputs of earlier releases.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from jaggraph._expressions.terms import Expression, Kind, Path, Trait
from jaggraph._settings.public import Edges, Pad, Reweight, Scaling

Missing = Literal["raise", "keep"] | float
# A collection, or `None` for the event; and the name of one of its tensors.
TensorKey = tuple[str | None, str]

CELL = ("cell", "pbc")  # the event tensors that `Edges.cell` adds
SOLE = "nodes"  # the name of the collection when there is just one, unnamed
DEFAULT_RELATION = "to"  # the name of a relation that was given none


class RelationKey(NamedTuple):
    """Names a relation, as an edge type does in PyG."""

    source: str
    name: str
    target: str

    @property
    def dense_suffix(self) -> str:
        """Ends the names of its tensors in a dense batch. `adjacency` from "hit" is `adjacency_hit`."""
        return "" if self.source == self.target else f"_{self.source}"


@dataclass(frozen=True)
class Output:
    """One tensor: a matrix with a column per expression, or a single expression as it is.

    Attributes:
        float64: Whether floats stay float64.
        missing: What a null, NaN or infinity among them does.
        standardize: Whether it is standardised, or the statistics that were given for that.
    """

    expressions: tuple[Expression, ...]
    matrix: bool
    float64: bool = False
    missing: Missing = "raise"
    standardize: bool | Scaling = False

    def unrounded(self) -> "Output":
        """The same values as one float64 matrix, for a scan."""
        return Output(self.expressions, matrix=True, float64=True, missing="keep")


def all_float64(columns: Iterable[Expression | str]) -> bool:
    """Whether a tensor stays float64: each of its columns is `float64(...)`."""
    return all(isinstance(column, Expression) and column.term.has(Trait.KEEPS_FLOAT64) for column in columns)


def expressions_of(outputs: Mapping[str, Output]) -> Iterator[Expression]:
    return (expression for output in outputs.values() for expression in output.expressions)


@dataclass(frozen=True)
class NodeRecipe:
    """A `Nodes`, with its expressions parsed. `limit` is also that of its `Pad`."""

    outputs: dict[str, Output]
    cut: Expression | None
    sort_by: Expression | None
    limit: int | None
    keep: str

    def expressions(self) -> Iterator[Expression]:
        yield from expressions_of(self.outputs)
        yield from filter(None, (self.cut, self.sort_by))


@dataclass(frozen=True)
class Relation:
    """One kind of edge.

    Attributes:
        index: The two expressions of edges stored in the file, or nothing.
        attr: The columns of `edge_attr`: expressions, and the names in `GEOMETRY`.
        extra: The other tensors with a value for each edge.
        missing: The rule of `edge_attr`.
        both_ends: If `Edges.index` is one expression, that. Its two rows are `index`.
        with_stored_distance: If its expressions name `distance`, the relation for files with such a column.
    """

    argument: str
    source: str
    name: str
    target: str
    settings: Edges
    index: tuple[Expression, ...]
    cut: Expression | None
    attr: tuple[Expression | str, ...]
    extra: dict[str, Output]
    missing: Missing
    both_ends: Expression | None = field(default=None, compare=False)
    with_stored_distance: "Relation | None" = field(default=None, compare=False)

    @property
    def attr_is_matrix(self) -> bool:
        return not isinstance(self.settings.attr, str)

    @cached_property
    def reads_distance(self) -> bool:
        """Whether an expression has the edges' lengths in it."""
        return any(expression.term.uses(Kind.EDGE_LENGTH) for expression in self.edge_expressions())

    @cached_property
    def geometry(self) -> list[str]:
        """The columns of `attr` that come from `pos`."""
        return [column for column in self.attr if isinstance(column, str)]

    @property
    def joins_all_pairs(self) -> bool:
        """Whether every source is joined to every target of its event, before any cut."""
        return not self.index and self.settings.k is None and self.settings.radius is None

    @cached_property
    def needs_pos(self) -> bool:
        """Whether it measures distances, to find its edges or for their tensors."""
        is_searched = not self.index and (not self.joins_all_pairs or self.settings.period is not None)
        return is_searched or bool(self.geometry) or self.reads_distance

    @property
    def dense_name(self) -> str:
        """The tensor that holds the edges in a dense batch."""
        return "adjacency" if self.settings.k is None else "neighbors"

    @cached_property
    def outputs(self) -> dict[str, Output]:
        """The tensors that expressions give. Its `edge_attr` lacks the columns of `geometry`."""
        attr = tuple(column for column in self.attr if isinstance(column, Expression))
        if not attr:
            return dict(self.extra)
        return {
            "edge_attr": Output(attr, self.attr_is_matrix, all_float64(self.attr), self.missing)
        } | self.extra

    @property
    def has_expressions(self) -> bool:
        """Whether anything is computed for each edge, besides its geometry."""
        return bool(self.cut or self.outputs)

    @property
    def is_within_one_collection(self) -> bool:
        return self.source == self.target

    @cached_property
    def periods(self) -> list[float | None] | None:
        """`Edges.period` as numbers."""
        if self.settings.period is None:
            return None
        return [math.tau if isinstance(period, str) else period for period in self.settings.period]

    def edge_expressions(self) -> Iterator[Expression]:
        """The expressions with a value for each edge."""
        yield from filter(None, [self.cut])
        yield from expressions_of(self.outputs)

    @property
    def key(self) -> RelationKey:
        return RelationKey(self.source, self.name, self.target)

    @property
    def ends(self) -> tuple[str, str]:
        """The collections of the source and of the target."""
        return self.source, self.target


@dataclass(frozen=True)
class Weighting:
    """A `Reweight`, with its expressions parsed. `axes` are those of its table: `by`, and then `flatten`."""

    axes: tuple[Expression, ...]
    base: Expression | None
    settings: Reweight

    @property
    def by(self) -> Expression:
        return self.axes[0]

    @property
    def flattened(self) -> tuple[Expression, ...]:
        return self.axes[1:]

    def expressions(self) -> list[Expression]:
        return [*self.axes, *filter(None, [self.base])]


@dataclass(frozen=True)
class Recipe:
    """What a batch holds, as far as it is known without the files.

    Attributes:
        named: Whether the collections of nodes have names.
        cut: The cut of all splits; or after `for_split`, all that applies to that split.
        split_cuts: The whole cut of each split that has one of its own.
        pads: Empty for graphs.
        missing: The rule of the tensors that were given none of their own.
        expecting_nulls: The expressions of the tensors whose own rule of `missing` accepts nulls.
        stored_pbc: If `Edges.pbc` is unset, the tensor `pbc` for files that have a column of that name.
        exploded: The definitions that `explode` names, as they are computed for a whole row.
        texts: Each expression as it was given, after its argument.
        checks_rounding: Whether values that float32 cannot tell apart are refused.
    """

    nodes: dict[str, NodeRecipe]
    named: bool
    event: dict[str, Output]
    defined: dict[str, Expression]
    constants: frozenset[str]
    explode: tuple[str, ...]
    cut: Expression | None
    split_cuts: dict[str, Expression]
    relations: tuple[Relation, ...]
    pads: dict[str, Pad]
    missing: Missing
    weighting: Weighting | None
    expecting_nulls: frozenset[Expression] = field(default=frozenset(), compare=False)
    stored_pbc: Output | None = field(default=None, compare=False)
    exploded: dict[str, Expression] = field(default_factory=dict, compare=False)
    texts: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    checks_rounding: bool = field(default=True, compare=False)

    def outputs(self) -> Iterator[Output]:
        """Every tensor that expressions give."""
        for nodes in self.nodes.values():
            yield from nodes.outputs.values()
        yield from self.event.values()
        for relation in self.relations:
            yield from relation.outputs.values()

    def expressions(self) -> Iterator[Expression]:
        for nodes in self.nodes.values():
            yield from nodes.expressions()
        yield from expressions_of(self.event)
        for relation in self.relations:
            yield from (*relation.index, *relation.edge_expressions())
        if self.weighting:
            yield from self.weighting.expressions()
        yield from filter(None, [self.cut, *self.split_cuts.values()])
        yield from self.exploded.values()

    def optional_columns(self) -> set[Path]:
        """The columns that a file may lack, since every expression that reads them expects nulls.

        A rule of `missing` for all tensors does not count. It would hide a column that was renamed.
        """
        expected = {path for definition in self.defined.values() for path in definition.term.filled_columns}
        needed: set[Path] = set()
        for expression in self.expressions():
            columns = set(expression.term.columns)
            handled = columns if expression in self.expecting_nulls else expression.term.filled_columns
            expected |= handled
            needed |= columns - handled
        return expected - needed

    def for_split(self, split: str) -> "Recipe":
        return replace(self, cut=self.split_cuts.get(split, self.cut), split_cuts={})

    def for_columns(self, names: Collection[str]) -> "Recipe":
        """The recipe for files that have those columns."""
        recipe = self
        if self.stored_pbc is not None and ("pbc" in names or "pbc" in self.defined):
            recipe = replace(recipe, event=self.event | {"pbc": self.stored_pbc})
        if "distance" in names:
            relations = tuple(relation.with_stored_distance or relation for relation in self.relations)
            recipe = replace(recipe, relations=relations)
        return recipe

    def with_collections(self, nodes: dict[str, NodeRecipe]) -> "Recipe":
        """The recipe with only those of its collections, and the padding and the edges that go with them."""
        return replace(
            self,
            nodes=nodes,
            pads={name: pad for name, pad in self.pads.items() if name in nodes},
            relations=tuple(each for each in self.relations if nodes.keys() >= set(each.ends)),
        )

    @cached_property
    def of_inputs(self) -> "Recipe":
        """The recipe with only the collections that have `x` or `pos`; or with all, if none has."""
        inputs = {name: nodes for name, nodes in self.nodes.items() if nodes.outputs.keys() & {"x", "pos"}}
        return self.with_collections(inputs or self.nodes)

    @property
    def is_empty(self) -> bool:
        """Whether nothing has been chosen for a batch to hold."""
        return not (self.nodes or self.event or self.weighting)

    @cached_property
    def reindexed(self) -> set[str | None]:
        """The collections that `reindex` names; `None` stands for the only one."""
        return {
            term.value for expression in self.expressions() for term in expression.term.uses(Kind.REINDEX)
        }

    @property
    def named_relations(self) -> dict[str, Relation]:
        """The relations by the names that users call them, as in the writer's `per_edge`."""
        name_counts = Counter(relation.name for relation in self.relations)
        relations = {}
        for relation in self.relations:
            # One unnamed `Edges` gives every collection a relation "to". Those go by their collection.
            name = relation.name if name_counts[relation.name] == 1 else relation.target
            relations[name] = relation
        return relations

    @property
    def has_cell(self) -> bool:
        return any(relation.settings.cell is not None for relation in self.relations)

    @property
    def draws_by_weight(self) -> bool:
        return self.weighting is not None and self.weighting.settings.sample

    @property
    def gives_graphs(self) -> bool:
        """Whether batches are PyG's. If not, they are dicts: of padded tensors, or of a flat table's."""
        return bool(self.nodes) and not self.pads

    @cached_property
    def channels_first(self) -> frozenset[tuple[str, str]]:
        """The collection and the name of each tensor that is padded as `[B, F, L]`."""
        return frozenset(
            (collection, name)
            for collection, pad in self.pads.items()
            for name, output in self.nodes[collection].outputs.items()
            if pad.channels_first and output.matrix
        )

    @property
    def standardized(self) -> dict[TensorKey, Output]:
        owners = {None: self.event} | {name: nodes.outputs for name, nodes in self.nodes.items()}
        return {
            (owner, name): output
            for owner, outputs in owners.items()
            for name, output in outputs.items()
            if output.standardize
        }

    @property
    def limits(self) -> dict[str, int | None]:
        return {name: nodes.limit for name, nodes in self.nodes.items()}

    def collection(self, name: str | None) -> str:
        """The collection of that name, or with `None` the only one."""
        return name or next(iter(self.nodes))
