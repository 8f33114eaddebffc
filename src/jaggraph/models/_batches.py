"""Reads graph and dense batches alike, and lays their nodes out as a network wants them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from jaggraph.models._graph import DeepSets, EdgeConvNet
from jaggraph.models._padded import GRU, Transformer

Network = DeepSets | EdgeConvNet | Transformer | GRU


def as_columns(tensor: Tensor, axes: int) -> Tensor:
    """`tensor` with everything after its first `axes` axes flattened into one."""
    return tensor.reshape(*tensor.shape[:axes], math.prod(tensor.shape[axes:]))


def count_events(batch: Any) -> int:
    return len(batch["entry"]) if isinstance(batch, Mapping) else int(batch.num_graphs)


def event_tensor(batch: Any, name: str) -> Tensor | None:
    # Indexing a `HeteroData` with a name that it lacks would add a node type.
    tensor = batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)
    return tensor if isinstance(tensor, Tensor) else None


@dataclass(frozen=True)
class GraphNodes:
    """One collection of a PyG batch. Tensors are `[N, ...]`, and `ptr` is on the CPU."""

    tensors: Mapping[str, Tensor]
    batch: Tensor
    ptr: Tensor
    edge_index: Tensor | None
    mask = None
    axes = 1

    def spread(self, values: Tensor) -> Tensor:
        """Each event's row of `values`, for each of its nodes."""
        return values.index_select(0, self.batch)

    def run(self, network: Network, x: Tensor) -> tuple[Tensor, Tensor]:
        """The network's node states, `[N, W]`, and event summaries."""
        size = len(self.ptr) - 1
        result: tuple[Tensor, Tensor]
        if isinstance(network, EdgeConvNet):
            pos = self.tensors.get("pos")
            result = network(x, self.batch, size, edge_index=self.edge_index, pos=pos, ptr=self.ptr)
        elif isinstance(network, DeepSets):
            result = network(x, self.batch, size)
        else:
            result = self._run_padded(network, x)
        return result

    def _run_padded(self, network: Network, x: Tensor) -> tuple[Tensor, Tensor]:
        lengths = self.ptr.diff()
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        where = tuple(mask.nonzero().T.to(x.device))
        padded = x.new_zeros(*mask.shape, x.shape[1]).index_put(where, x)
        nodes = DenseNodes({"lengths": lengths}, mask.to(x.device))
        states, summary = nodes.run(network, padded)
        return states[where], summary


@dataclass(frozen=True)
class DenseNodes:
    """One collection of a dense batch. Tensors are `[B, L, ...]`, channels last."""

    tensors: Mapping[str, Tensor]
    mask: Tensor
    axes = 2

    def spread(self, values: Tensor) -> Tensor:
        """Each event's row of `values`, for each of its nodes."""
        return values[:, None].expand(-1, self.mask.shape[1], *values.shape[1:])

    def run(self, network: Network, x: Tensor) -> tuple[Tensor, Tensor]:
        """The network's node states, `[B, L, W]`, and event summaries."""
        result: tuple[Tensor, Tensor]
        if isinstance(network, Transformer):
            result = network(x, self.mask)
        elif isinstance(network, GRU):
            result = network(x, self.tensors["lengths"])
        else:
            result = self._run_flat(network, x)
        return result

    def _run_flat(self, network: Network, x: Tensor) -> tuple[Tensor, Tensor]:
        where = self.mask.nonzero(as_tuple=True)
        ptr = pad(self.tensors["lengths"].cumsum(0), (1, 0))
        edge_index = None
        if "neighbors" in self.tensors:
            neighbors = self.tensors["neighbors"][where]
            centres, slots = (neighbors >= 0).nonzero(as_tuple=True)
            edge_index = torch.stack([neighbors[centres, slots] + ptr[where[0][centres]], centres])
        pos = {"pos": self.tensors["pos"][where]} if "pos" in self.tensors else {}
        states, summary = GraphNodes(pos, where[0], ptr.cpu(), edge_index).run(network, x[where])
        return states.new_zeros(*self.mask.shape, states.shape[1]).index_put(where, states), summary


NodeSet = GraphNodes | DenseNodes


def dotted(collection: str | None, tensor: str) -> str:
    return tensor if collection is None else f"{collection}.{tensor}"


def nodes_of(batch: Any, name: str | None, channels_first: bool | Collection[str]) -> NodeSet:
    """The collection `name`, or the only one. `channels_first` is as for `EventModel`."""
    store = batch if name is None else batch[name]
    if isinstance(batch, Mapping):
        tensors = dict(store)
        for key in tensors.keys() & {"x", "pos", "y"}:
            named = (
                channels_first if isinstance(channels_first, bool) else dotted(name, key) in channels_first
            )
            if named and tensors[key].ndim == 3:
                tensors[key] = tensors[key].transpose(1, 2)
        return DenseNodes(tensors, store["mask"])
    tensors = {key: store[key] for key in ("x", "pos", "y") if key in store}
    # PyG leaves these offsets on the CPU when it moves a batch.
    slices = getattr(batch, "_slice_dict", {})
    slices = slices if name is None else slices.get(name, {})
    ptr = next((slices[key] for key in ("x", "pos") if key in slices), store.ptr).cpu()
    stores = [batch] if name is None else [batch[key] for key in batch.edge_types if key[0] == key[2] == name]
    edges = [edges.edge_index for edges in stores if "edge_index" in edges]
    edge_index = torch.cat(edges, dim=1) if len(edges) > 1 else next(iter(edges), None)
    return GraphNodes(tensors, store.batch, ptr, edge_index)


def features_of(nodes: NodeSet) -> Tensor:
    """`x`, or else `pos`, with one axis of features."""
    for key in ("x", "pos"):
        if key in nodes.tensors:
            return as_columns(nodes.tensors[key], nodes.axes)
    raise ValueError("the model needs x or pos in every collection of nodes")
