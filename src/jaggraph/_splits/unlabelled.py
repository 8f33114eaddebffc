"""Events to predict on need no labels."""

from collections.abc import Iterable
from dataclasses import replace

from jaggraph._dataset.chunks import ChunkReader
from jaggraph._dataset.dataset import NoColumn
from jaggraph._dataset.schema import matching
from jaggraph._expressions.terms import GROUP, Expression
from jaggraph._prepare.program import declare
from jaggraph._settings.recipe import CELL, Output, Recipe


def without_absent_targets(
    recipe: Recipe, reader: ChunkReader, has_group: bool = True
) -> tuple[Recipe, list[str]]:
    """The recipe less the `event` and `extra` tensors and the weight that lack columns, and their names.

    Without `has_group`, those that use `group()` are left out too.
    """
    absent = []

    def present(name: str, expressions: Iterable[Expression]) -> bool:
        try:
            declare(reader, expressions)
            found = has_group or not any(GROUP in expression.term.positions for expression in expressions)
        except NoColumn:
            found = False
        if not found:
            absent.append(name)
        return found

    def kept(outputs: dict[str, Output], needed: Iterable[str] = ()) -> dict[str, Output]:
        return {
            name: each for name, each in outputs.items() if name in needed or present(name, each.expressions)
        }

    nodes = {
        name: replace(each, outputs=kept(each.outputs, ("x", "pos")) or each.outputs)
        for name, each in recipe.nodes.items()
    }
    weighting = (
        recipe.weighting if recipe.weighting and present("weight", recipe.weighting.expressions()) else None
    )
    event = kept(recipe.event, CELL * recipe.has_cell)
    relations = tuple(replace(relation, extra=kept(relation.extra)) for relation in recipe.relations)
    event = event if nodes else event or recipe.event
    explode = recipe.explode
    if absent:
        # A label may be a list that `explode` names.
        leaves = reader.leaves()
        explode = tuple(each for each in explode if matching(each, (leaf.name for leaf in leaves))) or explode
    changed = replace(
        recipe, nodes=nodes, event=event, relations=relations, weighting=weighting, explode=explode
    )
    return changed, absent
