"""The steps from a flat to the batch that a model gets."""

from collections.abc import Callable, Iterable
from typing import Any

import awkward as ak

from jaggraph._batch.augmenting import augmented
from jaggraph._batch.cached_edges import cached_edges
from jaggraph._batch.dense import to_dense
from jaggraph._batch.edges import add_edges, add_stored_edges, real_nodes
from jaggraph._batch.fixed import FixedShapes, pad_graph
from jaggraph._batch.graphs import to_graph
from jaggraph._batch.view import BatchView
from jaggraph._prepare.edges import EdgeValues
from jaggraph._prepare.flat import Flat, Pool
from jaggraph._prepare.pipeline import prepare
from jaggraph._prepare.program import Fitted, Program
from jaggraph._settings.recipe import Recipe


def one_batch(chunks: Iterable[ak.Array], program: Program, fitted: Fitted) -> Any:
    """All the events of one or more chunks as a batch, which shares no memory with them."""
    flats = [flat for chunk in chunks for flat in prepare(chunk, program, fitted)]
    # A flat's tensors are new arrays, but what it carries to the edges may be a view of a column.
    is_ready = len(flats) == 1 and not flats[0].edges
    return assemble(flats[0] if is_ready else Pool(flats).take_all(), program)


def assemble(
    flat: Flat,
    program: Program,
    augment: Callable[[Any], Any] | None = None,
    defer: bool = False,
    shapes: FixedShapes | None = None,
) -> Any:
    """The batch of a flat's events.

    Args:
        defer: Leave the edges that are `on_device` to `device.move`.
        shapes: With `fixed_shapes`, what the batch is padded to.
    """
    recipe = program.recipe
    flat = program.with_positions(flat)
    edge_values = {
        relation.key: EdgeValues(program, relation, flat)
        for relation in recipe.relations
        if relation.index or relation.has_expressions
    }

    # 1. The nodes and the event tensors, and the edges that are stored in the file.
    if recipe.gives_graphs:
        batch = to_graph(flat, recipe.named)
        for relation in recipe.relations:
            if relation.index:
                add_stored_edges(batch, relation, flat, edge_values[relation.key])
    else:
        batch = to_dense(flat, program)
    if augment is None and not recipe.relations and shapes is None:
        return batch

    # 2. The user's augmentation. It may return several batches, as for contrastive training.
    if augment is None:
        views = [BatchView.of(batch, recipe.channels_first)]
    else:
        batch, views = augmented(batch, augment, recipe, flat)
        _refuse_own_edges(views, recipe)

    # 3. The edges that depend on the positions.
    relations = [relation for relation in recipe.relations if not (defer and relation.settings.on_device)]
    if relations and not views:
        raise ValueError("augment must return the batch, or a list or dict of batches, to add edges to")
    for view in views:
        nodes = real_nodes(view, relations)
        for relation in relations:
            cached = cached_edges(flat, relation) if flat.edges else None
            add_edges(view, relation, nodes, edge_values.get(relation.key), cached)

    # 4. The padding of `fixed_shapes`.
    if shapes is not None:
        for view in views:
            pad_graph(view, recipe, shapes, relations, program.weighted_collection)
    return batch


def _refuse_own_edges(views: list[BatchView], recipe: Recipe) -> None:
    """Raises if `augment` has made edges that the search would replace."""
    for view in views:
        for relation in recipe.relations:
            if not relation.index and view.has_edges(relation.key):
                tensor = "neighbors" if view.is_dense else "edge_index"
                raise ValueError(
                    f'augment sets "{tensor}", but {relation.argument} is built after it and would replace '
                    f"that. Unset {relation.argument} to keep your own edges, or give them another name."
                )
