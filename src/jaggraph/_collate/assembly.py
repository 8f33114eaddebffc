"""The steps from a flat to the batch that a model gets."""

from collections.abc import Callable
from typing import Any

from jaggraph._collate.augmenting import augmented
from jaggraph._collate.containers import batches_in
from jaggraph._collate.dense import to_dense
from jaggraph._collate.edge_values import EdgeValues
from jaggraph._collate.edges import add_edges, add_stored_edges, layouts
from jaggraph._collate.graphs import to_graph
from jaggraph._expressions.program import Program
from jaggraph._prepare.flat import Flat


def assemble(
    flat: Flat, program: Program, augment: Callable[[Any], Any] | None = None, defer: bool = False
) -> Any:
    """A batch. With `defer`, edges that are `on_device` are left to `device.move`."""
    recipe = program.recipe
    values = {relation.key: EdgeValues(program, relation, flat) for relation in recipe.relations}
    if recipe.pads or not recipe.nodes:
        batch = to_dense(flat, program)
    else:
        batch = to_graph(flat, recipe.named)
        for relation in (relation for relation in recipe.relations if relation.index):
            add_stored_edges(batch, recipe, relation, flat, values[relation.key])
    if augment is not None:
        batch = augmented(batch, augment, recipe, flat)
    relations = [relation for relation in recipe.relations if not (defer and relation.settings.on_device)]
    if relations:
        views = list(batches_in(batch, recipe))
        if not views:
            raise ValueError("augment must return the batch, or a list or dict of batches, to add edges to")
        for view in views:
            layout = layouts(view, recipe, relations)
            for relation in relations:
                add_edges(view, recipe, relation, layout, values[relation.key])
    return batch
