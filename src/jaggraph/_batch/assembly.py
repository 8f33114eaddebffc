"""The steps from a flat to the batch that a model gets."""

from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from jaggraph._batch.dense import to_dense
from jaggraph._batch.edges import add_edges, add_stored_edges, has_edges, layouts
from jaggraph._batch.graphs import to_graph
from jaggraph._extract.flat import Flat
from jaggraph._spec.recipe import Recipe


def assemble(
    flat: Flat, recipe: Recipe, augment: Callable[[Any], Any] | None = None, defer: bool = False
) -> Any:
    """A batch. With `defer`, edges that are `on_device` are left to `move`."""
    if recipe.pads or not recipe.nodes:
        batch = to_dense(flat, recipe)
    else:
        batch = to_graph(flat, recipe.named)
        add_stored_edges(batch, recipe, flat)
    if augment is not None and (batch := augment(batch)) is None:
        raise ValueError("augment must return the batch")
    relations = [relation for relation in recipe.relations if not (defer and relation.settings.on_device)]
    layout = layouts(batch, recipe, relations)
    for relation in relations:
        add_edges(batch, recipe, relation, layout)
    return batch


def each_tensor(batch: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Applies `function` to a batch's tensors. A graph batch changes in place, and keeps its slice tables."""
    if hasattr(batch, "stores"):
        return batch.apply(lambda value: function(value) if isinstance(value, Tensor) else value)
    return apply_to_collection(batch, Tensor, function)


def pinned(batch: Any, device: torch.device) -> Any:
    """The batch in page-locked memory. A new thread's device is GPU 0, so the rank's own is named."""
    with torch.cuda.device(device):
        return each_tensor(batch, Tensor.pin_memory)


def move(batch: Any, recipe: Recipe, device: torch.device) -> Any:
    """The batch on `device`, with the edges that were deferred."""
    relations = [r for r in recipe.relations if r.settings.on_device and not has_edges(batch, recipe, r)]
    layout = layouts(batch, recipe, relations)
    # A copy to the CPU or MPS that does not block may be read before it has arrived.
    batch = each_tensor(
        batch, lambda tensor: tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))
    )
    for relation in relations:
        add_edges(batch, recipe, relation, layout)
    return batch
