"""A flat as the PyG batch that `Batch.from_data_list` would give.

This is the only module that touches PyG's private parts: the attributes of a batch and of its stores that
begin with an underscore. `tests/batch/test_pyg_private.py` checks what we assume of them.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import AttrType, BaseStorage, GlobalStorage, NodeStorage

from jaggraph._jit import kernel
from jaggraph._offsets import Array, lengths_of, offsets_of
from jaggraph._prepare.flat import Flat
from jaggraph._settings.recipe import RelationKey

# Calling `Batch` works out its class anew each time, and PyG's constructors and assignments take longer than
# the rest of a small batch. So a batch is put together from its parts, the constant ones of which are these.
_NEW = {False: Batch(_base_cls=Data), True: Batch(_base_cls=HeteroData)}
_CLASSES = {named: type(batch) for named, batch in _NEW.items()}
_NEW_DATA_ATTRIBUTES = vars(Data())
_NEW_ATTRIBUTES = {named: vars(batch) for named, batch in _NEW.items()}


def to_graph(flat: Flat, named: bool) -> Any:
    """The nodes and event tensors of a batch, which shares the flat's memory."""
    batch = _without_attributes(named)
    vars(batch).update(_NEW_ATTRIBUTES[named])
    num_events = len(flat)
    no_increments = torch.from_numpy(np.zeros(num_events, np.int64))
    slices: dict[str, Any] = {}
    increments: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    of_batch = {"_num_graphs": num_events, "_slice_dict": slices, "_inc_dict": increments}
    node_stores = {}

    for name, nodes in flat.nodes.items():
        of_nodes: dict[str, Any] = {key: torch.from_numpy(array) for key, array in nodes.arrays.items()}
        node_slices = dict.fromkeys(of_nodes, torch.from_numpy(nodes.offsets))
        node_increments = dict.fromkeys(of_nodes, no_increments)
        of_store = {}
        if "x" not in of_nodes and "pos" not in of_nodes:  # from which PyG would count the nodes
            of_store["_num_nodes"] = lengths_of(nodes.offsets).tolist()
            of_nodes["num_nodes"] = int(nodes.offsets[-1])
        of_nodes["batch"] = torch.from_numpy(_event_of_rows(nodes.offsets))
        of_nodes["ptr"] = torch.from_numpy(nodes.offsets.copy())
        if named:
            node_stores[name] = _store(NodeStorage, batch, of_nodes, of_store | {"_key": name})
            slices[name] = node_slices
            increments[name] = node_increments
        else:
            tensors |= of_nodes
            slices |= node_slices
            increments |= node_increments
            of_batch |= of_store

    tensors |= {name: torch.from_numpy(array) for name, array in flat.event.items()}
    slices |= dict.fromkeys(flat.event, torch.from_numpy(np.arange(num_events + 1)))
    increments |= dict.fromkeys(flat.event, no_increments)
    if named:
        vars(batch)["_global_store"] = _store(BaseStorage, batch, tensors, of_batch)
        vars(batch)["_node_store_dict"] = node_stores
        vars(batch)["_edge_store_dict"] = {}
    else:
        vars(batch)["_store"] = _store(GlobalStorage, batch, tensors, of_batch)
    return batch


def _store(kind: type, batch: Any, tensors: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """One of a batch's stores, as its constructor and assignments would leave it."""
    store: Any = object.__new__(kind)
    vars(store).update(attributes, _mapping=tensors, _parent=weakref.ref(batch))
    return store


@kernel
def _event_of_rows(offsets: Array) -> Array:
    """As `np.repeat` of the events' numbers, which is slow on short lists."""
    events = np.zeros(offsets[-1] + 1, np.int64)
    for start in offsets[1:-1]:
        events[start] += 1
    for row in range(1, len(events)):
        events[row] += events[row - 1]
    return events[:-1]


def separate(batch: Any) -> list[Any]:
    """The graphs of a batch, as `to_data_list` gives them but several times as fast, and contiguous.

    Several of PyG's transforms refuse an `edge_index` that is not contiguous.
    """
    tables = [(store, *_tables_of(batch, store)) for store in batch.stores]
    is_plain = type(batch) in _CLASSES.values() and all(
        _is_plain(name, store[name]) for store, slices, _ in tables for name in slices if name in store
    )
    if not is_plain:
        return [graph.contiguous() for graph in batch.to_data_list()]

    named = isinstance(batch, HeteroData)
    graphs = [_empty_graph(named) for _ in range(batch.num_graphs)]
    for store, slices, increments in tables:
        pieces = {
            name: _pieces(name, store[name], slices[name], increments[name])
            for name in slices
            if name in store
        }
        if "_num_nodes" in vars(store):
            pieces["num_nodes"] = store._num_nodes
        for number, graph in enumerate(graphs):
            own_store = graph.stores[0] if store._key is None else graph[store._key]
            own_store._mapping.update({name: of_graphs[number] for name, of_graphs in pieces.items()})
    return graphs


def _tables_of(batch: Any, store: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The slices and the increments of a store's attributes."""
    if store._key is None:
        return batch._slice_dict, batch._inc_dict
    return batch._slice_dict.setdefault(store._key, {}), batch._inc_dict.setdefault(store._key, {})


def _is_plain(name: str, value: Any) -> bool:
    """Whether it is `edge_index`, or a tensor that PyG joins along its first axis and does not increment."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or not value.ndim:
        return False
    if name == "edge_index":
        return value.dtype == torch.int64 and value.ndim == 2 and value.is_cpu
    return "index" not in name and "batch" not in name and name != "face"


def _pieces(name: str, tensor: Tensor, slices: Tensor, increments: Tensor) -> Sequence[Any]:
    """Each graph's part of a plain tensor."""
    if name != "edge_index":
        return tensor.contiguous().split_with_sizes(slices.diff().tolist())
    index = tensor.numpy()
    bounds = zip(pairwise(slices.tolist()), increments.numpy(), strict=True)
    return [
        torch.from_numpy(np.subtract(index[:, start:stop], first_nodes, order="C"))
        for (start, stop), first_nodes in bounds
    ]


def _empty_graph(named: bool) -> Any:
    if named:
        return HeteroData()
    graph = object.__new__(Data)
    vars(graph).update(_NEW_DATA_ATTRIBUTES, _store=_store(GlobalStorage, graph, {}, {}))
    return graph


def adopt_added(batch: Any) -> dict[tuple[Any, str], Any]:
    """Has `separate` share out the tensors that `augment` added, if they have a row for each node or event.

    PyG would leave them out. Returns all other added attributes, by their store's key and their name.
    """
    others = {}
    for store in batch.stores:
        slices, increments = _tables_of(batch, store)
        for name in store.keys() - slices.keys() - {"batch", "ptr", "num_nodes"}:
            value = store[name]
            by_length = {batch.num_graphs: torch.arange(batch.num_graphs + 1)}
            if "ptr" in store:
                by_length[int(store.ptr[-1])] = store.ptr
            if _is_plain(name, value) and len(value) in by_length:
                slices[name] = by_length[len(value)]
                increments[name] = torch.zeros(batch.num_graphs, dtype=torch.int64)
            else:
                others[store._key, name] = value
    return others


def collate(graphs: list[Any]) -> Any:
    """What `Batch.from_data_list` gives. For `Data` with plain tensors, it is several times as fast."""
    if not all(map(_is_plain_data, graphs)) or not graphs[0]._store.can_infer_num_nodes:
        return Batch.from_data_list(graphs)

    num_nodes = [graph._store.num_nodes for graph in graphs]
    node_offsets = offsets_of(np.array(num_nodes, np.int64))
    mappings = [graph._store._mapping for graph in graphs]
    tensors: dict[str, Any] = {}
    slices: dict[str, Tensor] = {}
    increments: dict[str, Tensor] = {}
    of_batch = {"_num_graphs": len(graphs), "_slice_dict": slices, "_inc_dict": increments}
    for name in mappings[0]:
        if name == "num_nodes":
            of_batch["_num_nodes"] = num_nodes
            tensors[name] = sum(num_nodes)
            continue
        pieces = [mapping[name] for mapping in mappings]
        tensors[name], slices[name], increments[name] = _joined(name, pieces, node_offsets)
    tensors["batch"] = torch.from_numpy(_event_of_rows(node_offsets))
    tensors["ptr"] = torch.from_numpy(node_offsets)

    batch = _without_attributes(named=False)
    vars(batch).update(_NEW_ATTRIBUTES[False], _store=_store(GlobalStorage, batch, tensors, of_batch))
    return batch


def _is_plain_data(graph: Any) -> bool:
    """A subclass may have its own rules for joining. PyG skips a graph's `ptr`."""
    if type(graph) is not Data or "ptr" in graph._store._mapping:
        return False
    return all(
        name == "num_nodes" or (_is_plain(name, value) and value.is_cpu)
        for name, value in graph._store._mapping.items()
    )


def _joined(name: str, pieces: list[Tensor], node_offsets: Array) -> tuple[Tensor, Tensor, Tensor]:
    """The opposite of `_pieces`: a plain tensor of a batch, with its slices and its increments."""
    axis = 1 if name == "edge_index" else 0
    lengths = np.array([piece.shape[axis] for piece in pieces], np.int64)
    tensor = torch.cat(pieces, axis)
    increments = np.zeros(len(pieces), np.int64)
    if name == "edge_index":
        increments = node_offsets[:-1].copy()
        tensor.numpy()[:] += np.repeat(increments, lengths)
    return tensor, torch.from_numpy(offsets_of(lengths)), torch.from_numpy(increments)


def attribute_names(graph: Any) -> set[str]:
    """The attributes in all of a graph's stores, as errors show them."""
    return {
        f'"{name}"' if store._key is None else f'"{name}" in {store._key}'
        for store in graph.stores
        for name in store._mapping
    }


def replaced(value: Any, replacements: Mapping[int, Any]) -> Any:
    """A batch, or a container of batches, in which each has given way to what its `id` names."""
    return apply_to_collection(value, BaseData, lambda batch: replacements.get(id(batch), batch))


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
    """Notes that the batch came from a user's function, so its events may be longer than the files'."""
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
    if isinstance(batch, HeteroData):
        store = batch[key if isinstance(key, str) else tuple(key)]
    else:
        store = batch._store
    return store, *_tables_of(batch, store)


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
