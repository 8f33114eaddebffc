"""Takes one event out of a graph or dense batch, as NumPy arrays without padding.

The user may have added tensors to the batch, such as scores. So a tensor is taken to be of the nodes or of
the edges if its first axes are theirs.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from jaggraph.core import BatchView, RelationKey

Tables = dict[str, NDArray[Any]]  # tensors by name, each `[nodes or edges, width]`, as int64 or float64


class Links(NamedTuple):
    """One event's edges of one relation.

    Attributes:
        source: The collection in which they begin.
        target: The collection in which they end.
        ends: The source and the target of each edge, `[2, E]`, numbered among the event's real nodes.
        tables: The edges' tensors.
    """

    source: str
    target: str
    ends: NDArray[Any]
    tables: Tables


def view_of(batch: Any, channels_first: bool | None) -> BatchView:
    """A view of the batch that knows which of its dense tensors are `[B, F, L]`.

    The shapes tell, unless `F` equals `L`. Then `channels_first` decides.
    """
    batch = _as_batch(batch)
    view = BatchView.of(batch)
    if not view.is_dense:
        return view
    transposed = []
    for collection in view.collections:
        _, length = _node_shape(view, collection)
        for name, tensor in _tensors_in(view.nodes(collection)).items():
            if _has_channels_first(name, tensor, length, channels_first):
                transposed.append((collection, name))
    return BatchView.of(batch, transposed)


def _as_batch(given: Any) -> Any:
    """A batch as it is, and a single event, such as `batch[0]` or `loader.dataset[0]`, as a batch of one."""
    if isinstance(given, BaseData):
        return given if isinstance(given, Batch) else Batch.from_data_list([given])
    if not isinstance(given, Mapping):
        raise ValueError(
            f"plot.event takes a batch or one event, not this {type(given).__name__}. Pass "
            "data.preview(), or if you have a batch_transform, loader.dataset[0]."
        )
    entry = given.get("entry")
    is_one_event = isinstance(entry, Tensor) and entry.ndim == 0
    return apply_to_collection(given, Tensor, lambda tensor: tensor[None]) if is_one_event else given


def _has_channels_first(name: str, tensor: Tensor, length: int, channels_first: bool | None) -> bool:
    """Whether a tensor of a collection that is padded to `length` is `[B, F, L]`."""
    if tensor.ndim != 3 or tensor.shape[2] != length:
        return False
    if tensor.shape[1] != length:
        return True
    if channels_first is None and length > 1 and name in ("pos", "x"):
        raise ValueError(f"{name} is {length} by {length}. Pass channels_first=True or False.")
    return bool(channels_first)


def nodes_of_event(view: BatchView, collection: str, index: int) -> Tables:
    """A collection's tensors, with a row for each real node of event `index`."""
    shape = _node_shape(view, collection)
    start, stop = view.offsets(collection)[index : index + 2]
    tables = {}
    for name in _tensors_in(view.nodes(collection)):
        tensor = view.node_tensor(collection, name)
        if tensor.shape[: len(shape)] == shape:
            rows = view.real(collection, _as_array(tensor))
            tables[name] = _as_table(rows[start:stop])
    return tables


def links_of_event(view: BatchView, relation: RelationKey, index: int) -> Links:
    """A relation's real edges in event `index`."""
    edges = view.edge_list(relation)
    in_event = edges.events == index
    mask = view.edge_mask(relation)
    shape = edges.events.shape if mask is None else mask.shape
    tables = {}
    for name, tensor in _tensors_in(view.edges(relation)).items():
        if tensor.shape[: len(shape)] == shape:
            rows = view.real_edges(relation, _as_array(tensor))
            tables[name] = _as_table(rows[in_event])
    return Links(relation.source, relation.target, edges.ends[:, in_event], tables)


def _node_shape(view: BatchView, collection: str) -> tuple[int, ...]:
    """The first axes of a collection's tensors, with any padding: `[N]` or `[B, L]`."""
    mask = view.node_mask(collection)
    if mask is None:
        return (int(view.offsets(collection)[-1]),)
    return tuple(mask.shape)


def _tensors_in(store: Any) -> dict[str, Tensor]:
    """A store's tensors, less `edge_index`, which would pass for a tensor of two nodes or edges."""
    return {
        name: value for name, value in store.items() if isinstance(value, Tensor) and name != "edge_index"
    }


def _as_array(tensor: Tensor) -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        tensor = tensor.float()  # NumPy has no bfloat16.
    return tensor.numpy()


def _as_table(rows: NDArray[Any]) -> NDArray[Any]:
    """`[n, ...]` as `[n, width]`, in float64 or int64."""
    dtype = np.float64 if rows.dtype.kind == "f" else np.int64
    return rows.reshape(len(rows), math.prod(rows.shape[1:])).astype(dtype)
