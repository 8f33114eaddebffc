"""The recipe: what a batch holds, with every expression parsed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from jaggraph._spec.expression import Formula
from jaggraph._spec.settings import (
    Edges,
    Pad,
    Reweight,
)

SOLE = "nodes"  # the name of the collection when there is just one, unnamed


@dataclass(frozen=True)
class Output:
    """One tensor: a matrix with a column per formula, or a single formula as it is."""

    formulas: tuple[Formula, ...]
    matrix: bool


def formulas_of(outputs: Mapping[str, Output]) -> Iterator[Formula]:
    return (formula for output in outputs.values() for formula in output.formulas)


@dataclass(frozen=True)
class NodeRecipe:
    outputs: dict[str, Output]
    cut: Formula | None
    sort_by: Formula | None
    limit: int | None
    keep: str
    standardize: bool

    def formulas(self) -> Iterator[Formula]:
        yield from formulas_of(self.outputs)
        yield from filter(None, (self.cut, self.sort_by))


@dataclass(frozen=True)
class Relation:
    """One kind of edge.

    Attributes:
        index: The two formulas of edges stored in the file, or nothing.
        attr: The columns of `edge_attr`: formulas, and the names in `GEOMETRY`.
        extra: The other tensors with a value for each edge.
    """

    argument: str
    source: str
    name: str
    target: str
    settings: Edges
    index: tuple[Formula, ...]
    cut: Formula | None
    attr: tuple[Formula | str, ...]
    extra: dict[str, Output]

    @cached_property
    def geometry(self) -> list[str]:
        return [each for each in self.attr if isinstance(each, str)]

    @cached_property
    def outputs(self) -> dict[str, Output]:
        """The tensors that expressions give. Its `edge_attr` lacks the columns of `geometry`."""
        attr = tuple(each for each in self.attr if isinstance(each, Formula))
        return ({"edge_attr": Output(attr, matrix=True)} if attr else {}) | self.extra

    def edge_formulas(self) -> Iterator[Formula]:
        """The formulas with a value for each edge."""
        yield from filter(None, [self.cut])
        yield from formulas_of(self.outputs)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.source, self.name, self.target


@dataclass(frozen=True)
class Weighting:
    formulas: tuple[Formula, ...]  # the class, then the flattened expressions
    base: Formula | None
    settings: Reweight

    def all_formulas(self) -> list[Formula]:
        return [*self.formulas, *filter(None, [self.base])]


@dataclass(frozen=True)
class Recipe:
    """What a batch holds, as far as it is known without the files.

    Attributes:
        named: Whether the collections of nodes have names.
        cut: The cut of all splits; or after `for_split`, all that applies to that split.
        split_cuts: The whole cut of each split that has one of its own.
        pads: Empty for graphs.
    """

    nodes: dict[str, NodeRecipe]
    named: bool
    event: dict[str, Output]
    defined: dict[str, Formula]
    constants: frozenset[str]
    explode: tuple[str, ...]
    cut: Formula | None
    split_cuts: dict[str, Formula]
    relations: tuple[Relation, ...]
    pads: dict[str, Pad]
    missing: Literal["raise", "keep"] | float
    weighting: Weighting | None

    def formulas(self) -> Iterator[Formula]:
        for nodes in self.nodes.values():
            yield from nodes.formulas()
        yield from formulas_of(self.event)
        for relation in self.relations:
            yield from (*relation.index, *relation.edge_formulas())
        yield from self.weighting.all_formulas() if self.weighting else ()
        yield from filter(None, [self.cut, *self.split_cuts.values()])

    def for_split(self, split: str) -> "Recipe":
        return replace(self, cut=self.split_cuts.get(split, self.cut), split_cuts={})

    @cached_property
    def reindexed(self) -> set[str | None]:
        """The collections that `reindex` names; `None` stands for the only one."""
        return {term.value for formula in self.formulas() for term in formula.term.uses("reindex")}

    def collection(self, name: str | None) -> str:
        return name or next(iter(self.nodes))
