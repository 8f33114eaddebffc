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
from jaggraph._prepare.flat import Flat
from jaggraph._settings.recipe import RelationKey

# Calling `Batch` works out this class anew each time, which costs more than the rest of a small batch.
_CLASSES = {False: type(Batch(_base_cls=Data)), True: type(Batch(_base_cls=HeteroData))}


def to_graph(flat: Flat, named: bool) -> Any:
    """The nodes and event tensors of a batch, which shares the flat's memory."""
    batch = type.__call__(_CLASSES[named])
    num_events = len(flat)
    no_increments = torch.from_numpy(np.zeros(num_events, np.int64))
    batch._num_graphs = num_events
    batch._slice_dict = {}
    batch._inc_dict = {}

    for name, nodes in flat.nodes.items():
        store, slices, increments = _tables(batch, name)
        offsets = torch.from_numpy(nodes.offsets)
        counts = lengths_of(nodes.offsets)
        for key, array in nodes.arrays.items():
            store._mapping[key] = torch.from_numpy(array)
            slices[key] = offsets
            increments[key] = no_increments
        if "x" not in nodes.arrays and "pos" not in nodes.arrays:  # from which PyG would count the nodes
            store._num_nodes = counts.tolist()
            store.num_nodes = int(nodes.offsets[-1])
        store._mapping["batch"] = torch.from_numpy(np.arange(num_events).repeat(counts))
        store._mapping["ptr"] = torch.from_numpy(nodes.offsets.copy())

    store = batch._global_store if named else batch._store
    one_row_each = torch.from_numpy(np.arange(num_events + 1))
    for name, array in flat.event.items():
        store._mapping[name] = torch.from_numpy(array)
        batch._slice_dict[name] = one_row_each
        batch._inc_dict[name] = no_increments
    return batch


def reduced(value: Any) -> Any:
    """How to pickle a batch without calling `Batch`, as `__reduce__` would say it; else `NotImplemented`."""
    if type(value) not in _CLASSES.values():
        return NotImplemented
    return _without_attributes, (isinstance(value, HeteroData),), value.__dict__


def _without_attributes(named: bool) -> Any:
    return object.__new__(_CLASSES[named])


def tell_kinds(batch: Any, of_events: Iterable[str], of_edges: Iterable[str]) -> None:
    """Tells PyG which tensors have a row for each event or edge. The others have one for each node.

    `subgraph` would guess by their lengths, and so cut the labels of a batch with as many nodes as events.
    """
    if isinstance(batch, HeteroData):
        for store in batch.node_stores:
            store._cached_attr = defaultdict(set, {AttrType.OTHER: {"ptr"}})
        return
    other = {"ptr", "num_nodes", *of_events}
    edges = {"edge_index", *of_edges}
    nodes = set(batch.keys()) - other - edges
    kinds = {AttrType.OTHER: other, AttrType.EDGE: edges, AttrType.NODE: nodes}
    batch._store._cached_attr = defaultdict(set, kinds)


def copy_tables(batch: Any) -> None:
    """Gives the batch tables of its own. After `subgraph`, it shares them with the batch it came from."""
    for name in ("_slice_dict", "_inc_dict"):
        table = getattr(batch, name, {})
        setattr(batch, name, {key: dict(own) if isinstance(own, dict) else own for key, own in table.items()})


def set_events(batch: Any, num_events: int, names: Iterable[str]) -> None:
    """Makes the batch one of `num_events` events, each with a row of the tensors `names`."""
    one_row_each = torch.from_numpy(np.arange(num_events + 1))
    no_increments = torch.from_numpy(np.zeros(num_events, np.int64))
    batch._num_graphs = num_events
    for name in names:
        batch._slice_dict[name] = one_row_each
        batch._inc_dict[name] = no_increments


def set_real_events(batch: Any, count: int) -> None:
    """Notes that the graphs after the first `count` are padding."""
    # These are two, since compiled code that only asks whether there is padding must not depend on the count.
    batch._is_padded = True
    batch._real_events = count


def is_padded(batch: Any) -> bool:
    return bool(getattr(batch, "_is_padded", False))


def real_events(batch: Any) -> int:
    return int(batch._real_events if is_padded(batch) else batch.num_graphs)


def set_augmented(batch: Any) -> None:
    """Notes that the batch came from `augment`, so its events may be longer than those in the files."""
    batch._is_augmented = True


def is_augmented(batch: Any) -> bool:
    return bool(getattr(batch, "_is_augmented", False))


def set_max_seqlen(store: Any, length: int) -> None:
    """Notes the most nodes that an event has in a collection's store, in this batch or any of its split."""
    store._max_seqlen = length


def max_seqlen(store: Any) -> int:
    return int(store._max_seqlen)


def set_nodes(batch: Any, collection: str, names: Iterable[str], offsets: Array) -> None:
    """Gives a collection the offsets, in `ptr` and for its tensors `names` and any that PyG slices alike."""
    store, slices, increments = _tables(batch, collection)
    node_tensors = {name for name in names if name in store}
    for name in list(slices):
        if name not in store:
            del slices[name]
        elif (
            name not in node_tensors and np.array_equal(slices[name], store.ptr) and store.is_node_attr(name)
        ):
            node_tensors.add(name)

    no_increments = torch.from_numpy(np.zeros(len(offsets) - 1, np.int64))
    for name in node_tensors:
        slices[name] = torch.from_numpy(offsets)
        increments[name] = no_increments
    store.ptr = torch.from_numpy(offsets.copy())
    if "num_nodes" in store:
        store._num_nodes = lengths_of(offsets).tolist()
        store.num_nodes = int(offsets[-1])


def drop_node_tensor(batch: Any, collection: str, name: str) -> None:
    for table in _tables(batch, collection):
        table.pop(name, None)


def _tables(batch: Any, key: str | RelationKey) -> tuple[Any, dict[Any, Any], dict[Any, Any]]:
    """The store of a collection or a relation, and where `batch[i]` looks up its slices and increments."""
    if not isinstance(batch, HeteroData):
        return batch._store, batch._slice_dict, batch._inc_dict
    pyg_key = key if isinstance(key, str) else tuple(key)
    return batch[pyg_key], batch._slice_dict.setdefault(pyg_key, {}), batch._inc_dict.setdefault(pyg_key, {})


def set_edges(
    batch: Any, key: RelationKey, tensors: dict[str, Tensor], offsets: Array, node_offsets: list[Array]
) -> None:
    """Puts in `edge_index` and its like. `node_offsets` are those of the source and of the target."""
    store, slices, increments = _tables(batch, key)
    # PyG subtracts each event's first nodes from `edge_index` when it takes that event out of the batch.
    if isinstance(batch, HeteroData):
        first_nodes = np.stack([end[:-1] for end in node_offsets], axis=1)[:, :, None]
    else:
        first_nodes = node_offsets[0][:-1].copy()
    no_increments = np.zeros(len(first_nodes), np.int64)
    for name, tensor in tensors.items():
        store[name] = tensor
        slices[name] = torch.from_numpy(offsets)
        increments[name] = torch.from_numpy(first_nodes if name == "edge_index" else no_increments)


def host_ptr(batch: Any, collection: str) -> Tensor:
    """A collection's `ptr` on the CPU. PyG leaves a copy there when it moves a batch, which spares a wait."""
    slices = getattr(batch, "_slice_dict", {})
    if isinstance(batch, HeteroData):
        store = batch[collection]
        slices = slices.get(collection, {})
    else:
        store = batch._store

    ptr: Tensor
    if "x" in slices:
        ptr = slices["x"]
    elif "pos" in slices:
        ptr = slices["pos"]
    elif getattr(store, "_num_nodes", None) is not None:
        ptr = torch.from_numpy(offsets_of(np.array(store._num_nodes, np.int64)))
    else:
        ptr = store.ptr
    return ptr.cpu()


def edge_offsets(batch: Any, key: RelationKey) -> Array:
    """The offsets that `set_edges` was given."""
    _, slices, _ = _tables(batch, key)
    offsets: Array = slices["edge_index"].numpy()
    return offsets
