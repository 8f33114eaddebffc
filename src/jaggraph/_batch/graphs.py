"""A flat as the PyG batch that `Batch.from_data_list` would give.

This is the only module that touches PyG's private parts: a store's `_mapping`, `_num_nodes` and
`_cached_attr`, and a batch's `_store`, `_global_store`, `_num_graphs`, `_slice_dict` and `_inc_dict`.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.storage import AttrType

from jaggraph._offsets import Array, lengths_of, offsets_of
from jaggraph._prepare.flat import Flat, Key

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
            store._num_nodes, store.num_nodes = lengths_of(nodes.offsets).tolist(), int(nodes.offsets[-1])
        owners, ptr = map(
            torch.from_numpy, (np.arange(size).repeat(lengths_of(nodes.offsets)), nodes.offsets.copy())
        )
        store._mapping.update(batch=owners, ptr=ptr)
        for table, value in ((slices, torch.from_numpy(nodes.offsets)), (increments, zeros)):
            (table.setdefault(name, {}) if named else table).update(dict.fromkeys(nodes.arrays, value))
    store = batch._global_store if named else batch._store
    for name, array in flat.event.items():
        store._mapping[name], slices[name], increments[name] = torch.from_numpy(array), each, zeros
    batch._num_graphs, batch._slice_dict, batch._inc_dict = size, slices, increments
    return batch


def tell_kinds(batch: Any, of_events: Iterable[str], of_edges: Iterable[str]) -> None:
    """Tells PyG which tensors have a row for each event or edge. The others have one for each node.

    `subgraph` would guess by their lengths, and so cut the labels of a batch with as many nodes as events.
    """
    if isinstance(batch, HeteroData):
        for store in batch.node_stores:
            store._cached_attr = defaultdict(set, {AttrType.OTHER: {"ptr"}})
    else:
        other, edges = {"ptr", "num_nodes", *of_events}, {"edge_index", *of_edges}
        kinds = {
            AttrType.OTHER: other,
            AttrType.EDGE: edges,
            AttrType.NODE: set(batch.keys()) - other - edges,
        }
        batch._store._cached_attr = defaultdict(set, kinds)


def copy_tables(batch: Any) -> None:
    """Gives the batch tables of its own. After `subgraph`, it shares them with the batch it came from."""
    for name in ("_slice_dict", "_inc_dict"):
        table = getattr(batch, name, {})
        setattr(batch, name, {key: dict(own) if isinstance(own, dict) else own for key, own in table.items()})


def set_events(batch: Any, size: int, names: Iterable[str]) -> None:
    """Makes the batch one of `size` events, each with a row of the tensors `names`."""
    zeros, each = map(torch.from_numpy, _event_tables(size))
    batch._num_graphs = size
    for name in names:
        batch._slice_dict[name], batch._inc_dict[name] = each, zeros


def set_real_events(batch: Any, count: int) -> None:
    """Notes that the graphs after the first `count` are padding."""
    # Compiled code that only asks whether there is padding must not depend on the count.
    batch._is_padded, batch._real_events = True, count


def is_padded(batch: Any) -> bool:
    return bool(getattr(batch, "_is_padded", False))


def real_events(batch: Any) -> int:
    return int(batch._real_events if is_padded(batch) else batch.num_graphs)


def real_offsets(batch: Any, ptr: Tensor) -> Array:
    """A collection's `ptr` without the graphs that are padding."""
    return ptr.numpy(force=True)[: real_events(batch) + 1 if is_padded(batch) else None]


def set_nodes(batch: Any, collection: str | None, names: Iterable[str], offsets: Array) -> None:
    """Gives a collection the offsets, in `ptr` and for its tensors `names` and any that PyG slices alike."""
    store, slices, increments = _tables(batch, collection)
    names, zeros = set(names), torch.from_numpy(_event_tables(len(offsets) - 1)[0])
    for name in list(slices):
        if name not in store:
            del slices[name]
        elif name not in names and np.array_equal(slices[name], store.ptr) and store.is_node_attr(name):
            names.add(name)
    for name in filter(store.__contains__, names):
        slices[name], increments[name] = torch.from_numpy(offsets), zeros
    store.ptr = torch.from_numpy(offsets.copy())
    if "num_nodes" in store:
        store._num_nodes, store.num_nodes = lengths_of(offsets).tolist(), int(offsets[-1])


def drop_node_tensor(batch: Any, collection: str | None, name: str) -> None:
    for table in _tables(batch, collection):
        table.pop(name, None)


def _tables(batch: Any, key: str | Key | None) -> tuple[Any, dict[Any, Any], dict[Any, Any]]:
    """The store of a collection or a relation, and where `batch[i]` looks up its slices and increments."""
    if key is None:
        return batch._store, batch._slice_dict, batch._inc_dict
    return batch[key], batch._slice_dict.setdefault(key, {}), batch._inc_dict.setdefault(key, {})


def set_edges(
    batch: Any, key: Key | None, tensors: dict[str, Tensor], offsets: Array, ends: list[Array]
) -> None:
    """Puts in `edge_index` and its like, given the offsets of the edges and of their two ends."""
    store, slices, increments = _tables(batch, key)
    shift, zeros = ends[0][:-1].copy(), np.zeros(len(ends[0]) - 1, np.int64)
    if key is not None:
        shift = np.stack([end[:-1] for end in ends], axis=1)[:, :, None]
    for name, tensor in tensors.items():
        store[name], slices[name] = tensor, torch.from_numpy(offsets)
        increments[name] = torch.from_numpy(shift if name == "edge_index" else zeros)


def host_ptr(batch: Any, name: str | None) -> Tensor:
    """A collection's `ptr` on the CPU. PyG leaves a copy there when it moves a batch, which spares a wait."""
    slices = getattr(batch, "_slice_dict", {})
    slices, store = (slices, batch) if name is None else (slices.get(name, {}), batch[name])
    ptr: Tensor | None = next((slices[key] for key in ("x", "pos") if key in slices), None)
    if ptr is None and (counts := getattr(store if name else batch._store, "_num_nodes", None)) is not None:
        return torch.from_numpy(offsets_of(np.array(counts, np.int64)))
    return (store.ptr if ptr is None else ptr).cpu()


def edge_offsets(batch: Any, key: Key | None) -> Array:
    """The offsets that `set_edges` was given."""
    offsets: Array = (batch._slice_dict if key is None else batch._slice_dict[key])["edge_index"].numpy()
    return offsets


def _event_tables(size: int) -> tuple[Array, Array]:
    """The increments and the slices of a tensor that has a row for each event."""
    return np.zeros(size, np.int64), np.arange(size + 1)
