"""Takes batches to the accelerator: pins them, copies them, and builds the edges that waited for it."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch_geometric.data.data import BaseData

from jaggraph._batch.edges import add_edges, real_nodes
from jaggraph._batch.fixed import pad_edges
from jaggraph._batch.graphs import is_padded
from jaggraph._batch.view import each_tensor, views_in
from jaggraph._settings.recipe import Recipe

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}  # NumPy has no bfloat16 or float8


@runtime_checkable
class _Movable(Protocol):
    def to(self, device: torch.device) -> Any: ...


def pinned(batch: Any, device: torch.device) -> Any:
    """The batch in page-locked memory. The rank's own device is named, or GPU 0 might be opened."""
    with torch.cuda.device(device):
        return each_tensor(batch, pinned_copy)


def pinned_copy(tensor: Tensor) -> Tensor:
    """`Tensor.pin_memory` would start a team of threads, and refuses an expanded tensor."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad:
        return tensor
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    dtype = _SAME_WIDTH.get(tensor.element_size(), tensor.dtype)
    np.copyto(copy.view(dtype).numpy(), tensor.view(dtype).numpy(force=True))
    return copy


def move(value: Any, recipe: Recipe, device: torch.device) -> Any:
    """`value` on `device`. It is a batch or a container of batches, and each gets its `on_device` edges."""
    on_device = [relation for relation in recipe.relations if relation.settings.on_device]
    if not on_device:
        return _all_moved(value, device)

    recipe = recipe.of_inputs  # A batch to predict on may lack a collection that holds only targets.

    # Where the nodes are is read before the move, so that nothing has to wait for the device afterwards.
    pending = []
    for view in views_in(value, recipe):
        present = [relation for relation in on_device if set(relation.ends) <= set(view.collections)]
        relations = [relation for relation in present if not view.has_built(relation)]
        pending.append((relations, real_nodes(view, relations)))

    value = _all_moved(value, device)
    for view, (relations, nodes) in zip(views_in(value, recipe), pending, strict=False):
        for relation in relations:
            add_edges(view, relation, nodes)
            if is_padded(view.batch):
                pad_edges(view, relation, ["edge_attr"] if relation.attr else [])
    return value


def _all_moved(value: Any, device: torch.device) -> Any:
    return apply_to_collection(value, (Tensor, BaseData, _Movable), _moved, device)


def _moved(item: Any, device: torch.device) -> Any:
    if not isinstance(item, Tensor | BaseData):
        return move_data_to_device(item, device)
    return each_tensor(item, lambda tensor: _copied(tensor, device))


def _copied(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "mps" and tensor.dtype == torch.float64:
        raise ValueError(
            f"the batch has a float64 tensor, of shape {list(tensor.shape)}, and Apple's MPS has no float64. "
            'Subtract an origin in place of float64(...), as in "t - 59000", or use accelerator="cpu".'
        )
    # A copy to the CPU or MPS that does not block may be read before it has arrived.
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))
