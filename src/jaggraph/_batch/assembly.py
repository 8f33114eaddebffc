"""The steps from a flat to the batch that a model gets."""

from collections.abc import Callable, Iterable
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._batch.augmenting import augmented
from jaggraph._batch.dense import to_dense
from jaggraph._batch.edges import add_edges, add_stored_edges, has_edges, layouts
from jaggraph._batch.fixed import Shapes, pad_graph
from jaggraph._batch.graphs import to_graph
from jaggraph._batch.view import batches_in
from jaggraph._prepare.edges import EdgeValues
from jaggraph._prepare.flat import Flat, Pool
from jaggraph._prepare.pipeline import prepare, with_positions
from jaggraph._prepare.program import Program
from jaggraph._prepare.weights import Fitted
from jaggraph._settings.recipe import Recipe


def one_batch(chunks: Iterable[ak.Array], program: Program, fitted: Fitted) -> Any:
    """All the events of one or more chunks as a batch, which shares no memory with them."""
    pool = Pool.of(flat for chunk in chunks for flat in prepare(chunk, program, fitted))
    return assemble(pool.take([np.arange(len(pool))])[0], program)


def assemble(
    flat: Flat,
    program: Program,
    augment: Callable[[Any], Any] | None = None,
    defer: bool = False,
    shapes: Shapes | None = None,
) -> Any:
    """A batch. With `defer`, edges that are `on_device` are left to `device.move`.

    `shapes` is for `fixed_shapes`.
    """
    recipe, flat = program.recipe, with_positions(flat, program)
    values = {relation.key: EdgeValues(program, relation, flat) for relation in recipe.relations}
    if recipe.pads or not recipe.nodes:
        batch = to_dense(flat, program)
    else:
        batch = to_graph(flat, recipe.named)
        for relation in (relation for relation in recipe.relations if relation.index):
            add_stored_edges(batch, recipe, relation, flat, values[relation.key])
    if augment is not None:
        batch = augmented(batch, augment, recipe, flat)
        _refuse_own_edges(batch, recipe)
    relations = [relation for relation in recipe.relations if not (defer and relation.settings.on_device)]
    if relations:
        views = list(batches_in(batch, recipe))
        if not views:
            raise ValueError("augment must return the batch, or a list or dict of batches, to add edges to")
        for view in views:
            layout = layouts(view, recipe, relations)
            for relation in relations:
                add_edges(view, recipe, relation, layout, values[relation.key])
    if shapes is not None:
        for view in {id(view): view for view in batches_in(batch, recipe)}.values():
            pad_graph(view, recipe, shapes, relations, program.weighed)
    return batch


def _refuse_own_edges(batches: Any, recipe: Recipe) -> None:
    """Raises if `augment` has made edges that the search would replace."""
    for batch in batches_in(batches, recipe):
        for relation in recipe.relations:
            if not relation.index and has_edges(batch, recipe, relation):
                tensor = "neighbors" if recipe.pads else "edge_index"
                raise ValueError(
                    f'augment sets "{tensor}", but {relation.argument} is built after it and would replace '
                    f"that. Unset {relation.argument} to keep your own edges, or give them another name."
                )
