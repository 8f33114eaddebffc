"""Binds a recipe to the columns of some files or of an array. Every `Program` comes from here."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from jaggraph._dataset.chunks import ChunkReader
from jaggraph._dataset.dataset import NoColumn
from jaggraph._dataset.schema import matching
from jaggraph._expressions.terms import GROUP, Expression
from jaggraph._prepare.program import Program, declare
from jaggraph._settings.recipe import CELL, Output, Recipe


def bind(
    recipe: Recipe,
    columns: ChunkReader,
    *,
    has_group: bool = False,
    may_lack_targets: bool = False,
    may_lack_definitions: bool = False,
    lengths: Mapping[str, int | None] | None = None,
) -> Program:
    """The program of a recipe for those `columns`. It shows every error that their types can.

    Args:
        has_group: Whether `group()` has a number for these events.
        may_lack_targets: Events to predict on need no labels. So the `event` and `extra` tensors and the
            weight are left out if their columns are absent. The program's `absent` names those. A collection
            that has nothing else, such as the true particles of a mask model, goes too, with its edges.
        may_lack_definitions: Without it, even a definition that no tensor uses must have its columns.
        lengths: As for `Evaluator`.
    """
    recipe = recipe.for_columns([leaf.name for leaf in columns.leaves()])
    if not may_lack_definitions:
        declare(columns, [*recipe.defined.values(), *recipe.expressions()])
    absent: list[str] = []
    if may_lack_targets:
        recipe = _without_absent_targets(recipe, columns, has_group, absent)
    return Program(recipe, columns, has_group, lengths, absent)


def _without_absent_targets(
    recipe: Recipe, columns: ChunkReader, has_group: bool, absent: list[str]
) -> Recipe:
    """The names of the tensors that are left out are added to `absent`."""

    def is_present(name: str, expressions: Iterable[Expression]) -> bool:
        with suppress(NoColumn):
            declare(columns, expressions)
            if has_group or not any(GROUP in expression.term.positions for expression in expressions):
                return True
        absent.append(name)
        return False

    def present(outputs: dict[str, Output], needed: Iterable[str] = ()) -> dict[str, Output]:
        return {
            name: output
            for name, output in outputs.items()
            if name in needed or is_present(name, output.expressions)
        }

    # If nothing at all would be left of the nodes or of a flat table, it stays, and gives its error.
    nodes = {}
    for name, collection in recipe.nodes.items():
        if outputs := present(collection.outputs, needed=("x", "pos")):
            nodes[name] = replace(collection, outputs=outputs)
    nodes = nodes or recipe.nodes
    weighting = recipe.weighting
    if weighting and not is_present("weight", weighting.expressions()):
        weighting = None
    event = present(recipe.event, needed=CELL if recipe.has_cell else ())
    if not nodes and not event:
        event = recipe.event
    relations = tuple(replace(relation, extra=present(relation.extra)) for relation in recipe.relations)

    explode = recipe.explode
    exploded = recipe.exploded
    if absent:  # A label may be one of the lists that `explode` names.
        exploded = {name: each for name, each in exploded.items() if is_present(name, [each])} or exploded
        names = [*(leaf.name for leaf in columns.leaves()), *exploded]
        explode = tuple(pattern for pattern in explode if matching(pattern, names)) or explode
    reduced = replace(
        recipe,
        event=event,
        relations=relations,
        weighting=weighting,
        explode=explode,
        exploded=exploded,
    ).with_collections(nodes)
    # If a tensor that is left names nodes that are gone, those stay too, and give their error.
    return reduced if reduced.reindexed <= {None, *nodes} else recipe
