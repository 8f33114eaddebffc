"""A flat as the PyG batch that `Batch.from_data_list` would give.

This is the only module that touches PyG's private parts: a store's `_mapping` and `_num_nodes`, and a
batch's `_store`, `_global_store`, `_num_graphs`, `_slice_dict` and `_inc_dict`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from jaggraph._jit import brief
from jaggraph._prepare.flat import Flat, Key
from jaggraph._read.column import Array

# Calling `Batch` works out this class anew each time, which costs more than the rest of a small batch.
_CLASSES = {False: type(Batch(_base_cls=Data)), True: type(Batch(_base_cls=HeteroData))}


def to_graph(flat: Flat, named: bool) -> Any:
    """The nodes and event tensors of a batch, which shares the flat's memory."""
    batch = type.__call__(_CLASSES[named])
    size = len(flat)
    zeros, each = map(torch.from_numpy, _event_tables(size))
    slices: dict[Any, Any] = {}
    increments: dict[Any, Any] = {}
    for name, nodes in flat.nodes.items():
        store = batch[name] if named else batch._store
        store._mapping.update((key, torch.from_numpy(array)) for key, array in nodes.arrays.items())
        if "x" not in nodes.arrays and "pos" not in nodes.arrays:
            store._num_nodes, store.num_nodes = np.diff(nodes.offsets).tolist(), int(nodes.offsets[-1])
        owners, ptr = map(torch.from_numpy, _owners(nodes.offsets))
        store._mapping.update(batch=owners, ptr=ptr)
        for table, value in ((slices, torch.from_numpy(nodes.offsets)), (increments, zeros)):
            (table.setdefault(name, {}) if named else table).update(dict.fromkeys(nodes.arrays, value))
    store = batch._global_store if named else batch._store
    for name, array in flat.event.items():
        store._mapping[name], slices[name], increments[name] = torch.from_numpy(array), each, zeros
    batch._num_graphs, batch._slice_dict, batch._inc_dict = size, slices, increments
    return batch


def set_edges(
    batch: Any, key: Key | None, tensors: dict[str, Tensor], offsets: Array, ends: list[Array]
) -> None:
    """Puts in `edge_index` and its like, given the offsets of the edges and of their two ends."""
    store, slices, increments = batch, batch._slice_dict, batch._inc_dict
    shift, zeros = _edge_tables(ends[0])
    if key is not None:
        store, slices, increments = batch[key], slices.setdefault(key, {}), increments.setdefault(key, {})
        shift = np.stack([end[:-1] for end in ends], axis=1)[:, :, None]
    for name, tensor in tensors.items():
        store[name], slices[name] = tensor, torch.from_numpy(offsets)
        increments[name] = torch.from_numpy(shift if name == "edge_index" else zeros)


def host_ptr(batch: Any, name: str | None) -> Tensor:
    """A collection's `ptr` on the CPU. PyG leaves a copy there when it moves a batch, which spares a wait."""
    slices = getattr(batch, "_slice_dict", {})
    slices, store = (slices, batch) if name is None else (slices.get(name, {}), batch[name])
    ptr: Tensor = next((slices[key] for key in ("x", "pos") if key in slices), store.ptr).cpu()
    return ptr


def edge_offsets(batch: Any, key: Key | None) -> Array:
    """The offsets that `set_edges` was given."""
    offsets: Array = (batch._slice_dict if key is None else batch._slice_dict[key])["edge_index"].numpy()
    return offsets


@brief
def _event_tables(size: int) -> tuple[Array, Array]:
    return np.zeros(size, np.int64), np.arange(size + 1)


@brief
def _edge_tables(offsets: Array) -> tuple[Array, Array]:
    return offsets[:-1].copy(), np.zeros(len(offsets) - 1, np.int64)


@brief
def _owners(offsets: Array) -> tuple[Array, Array]:
    """`batch`, and a `ptr` of its own."""
    owners = np.empty(offsets[-1], np.int64)
    for event in range(len(offsets) - 1):
        owners[offsets[event] : offsets[event + 1]] = event
    return owners, offsets.copy()
