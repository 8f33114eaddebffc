"""Reads graph and dense batches alike, and lays their nodes out as a network wants them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from jaggraph._batch.graphs import host_ptr, is_padded, real_events
from jaggraph.models._graph import DeepSets, EdgeConvNet
from jaggraph.models._padded import GRU, Transformer

Network = DeepSets | EdgeConvNet | Transformer | GRU
_NO_EDGES = "the model needs edges, and the batch has none. Set edges in the data module."


def as_columns(tensor: Tensor, axes: int) -> Tensor:
    """`tensor` with everything after its first `axes` axes flattened into one."""
    return tensor.reshape(*tensor.shape[:axes], math.prod(tensor.shape[axes:]))


def count_events(batch: Any) -> int:
    """The events of a batch, less any padding."""
    return len(batch["entry"]) if isinstance(batch, Mapping) else real_events(batch)


def event_mask(batch: Any) -> Tensor | None:
    """With `fixed_shapes`, which events are real."""
    return batch.event_mask if is_padded(batch) else None


def event_tensor(batch: Any, name: str) -> Tensor | None:
    # Indexing a `HeteroData` with a name that it lacks would add a node type.
    tensor = batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)
    return tensor if isinstance(tensor, Tensor) else None


@dataclass(frozen=True)
class GraphNodes:
    """One collection of a PyG batch. Tensors are `[N, ...]`, or `[E, ...]` for edges."""

    tensors: Mapping[str, Tensor]
    batch: Tensor
    ptr: Tensor
    edge_index: Tensor | None
    mask: Tensor | None = None
    edge_mask: Tensor | None = None
    axes = edge_axes = 1

    def spread(self, values: Tensor) -> Tensor:
        """Each event's row of `values`, for each of its nodes."""
        return values.index_select(0, self.batch)

    def ends(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of `values`, `[N, W]`, at each edge's source and at its target. Both are `[E, W]`."""
        if self.edge_index is None:
            raise ValueError(_NO_EDGES)
        return values.index_select(0, self.edge_index[0]), values.index_select(0, self.edge_index[1])

    def run(
        self, network: Network, x: Tensor, edge_attr: Tensor | None = None, both_ways: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The network's node states, `[N, W]`, and event summaries.

        With `both_ways`, messages also go against the edges, and `edge_attr` gains a column: the direction.
        """
        size, edge_index = self.ptr.shape[0] - 1, self.edge_index
        result: tuple[Tensor, Tensor]
        if isinstance(network, EdgeConvNet):
            if both_ways and edge_index is not None:
                attr = x.new_zeros(edge_index.shape[1], 0) if edge_attr is None else edge_attr
                edge_attr = torch.cat([pad(attr, (0, 1), value=1.0), pad(attr, (0, 1), value=-1.0)])
                edge_index = torch.cat([edge_index, edge_index.flip(0)], dim=1)
            pos = self.tensors.get("pos")
            result = network(
                x, self.batch, size, edge_index=edge_index, pos=pos, ptr=self.ptr, edge_attr=edge_attr
            )
        elif isinstance(network, DeepSets):
            result = network(x, self.batch, size)
        else:
            result = self._run_padded(network, x)
        return result

    def _run_padded(self, network: Network, x: Tensor) -> tuple[Tensor, Tensor]:
        lengths = self.ptr.cpu().diff()
        # The last graph with nodes is the padding of `fixed_shapes`, which may be far longer than any event.
        lengths = lengths if self.mask is None else lengths[: int(lengths.nonzero()[-1])]
        mask = torch.arange(lengths.max().item(), device="cpu") < lengths[:, None]
        where = tuple(mask.nonzero().T.to(x.device))
        real = x if self.mask is None else x[: len(where[0])]
        padded = x.new_zeros(*mask.shape, x.shape[1]).index_put(where, real)
        states, summary = DenseNodes({}, mask.to(x.device)).run(network, padded)
        if self.mask is None:
            return states[where], summary
        spare_nodes, spare_graphs = len(x) - len(real), len(self.ptr) - 1 - len(lengths)
        return pad(states[where], (0, 0, 0, spare_nodes)), pad(summary, (0, 0, 0, spare_graphs))


@dataclass(frozen=True)
class DenseNodes:
    """One collection of a dense batch. Tensors are `[B, L, ...]`, or `[B, L, k, ...]` for edges."""

    tensors: Mapping[str, Tensor]
    mask: Tensor
    axes, edge_axes = 2, 3

    @property
    def edge_mask(self) -> Tensor:
        return self._neighbors() >= 0

    def _neighbors(self) -> Tensor:
        if "neighbors" not in self.tensors:
            raise ValueError(_NO_EDGES)
        return self.tensors["neighbors"]

    def spread(self, values: Tensor) -> Tensor:
        """Each event's row of `values`, for each of its nodes."""
        return values[:, None].expand(-1, self.mask.shape[1], *values.shape[1:])

    def ends(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of `values`, `[B, L, W]`, at each edge's source and target. Both are `[B, L, k, W]`."""
        events = torch.arange(values.shape[0], device=values.device)[:, None, None]
        sources = values[events, self._neighbors().clamp(min=0)]
        return sources, values[:, :, None].expand_as(sources)

    def run(
        self, network: Network, x: Tensor, edge_attr: Tensor | None = None, both_ways: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The network's node states, `[B, L, W]`, and event summaries. See `GraphNodes.run`."""
        result: tuple[Tensor, Tensor]
        if isinstance(network, Transformer):
            result = network(x, self.mask)
        elif isinstance(network, GRU):
            # The GRU wants the real nodes first, and the padding may be in front.
            real, lengths = self.mask.long(), self.mask.sum(1)
            places = real.cumsum(1).where(self.mask, lengths[:, None] + (1 - real).cumsum(1))[..., None] - 1
            states, summary = network(torch.zeros_like(x).scatter(1, places.expand_as(x), x), lengths)
            result = states.gather(1, places.expand_as(states)), summary
        else:
            result = self._run_flat(network, x, edge_attr, both_ways)
        return result

    def _run_flat(
        self, network: Network, x: Tensor, edge_attr: Tensor | None, both_ways: bool
    ) -> tuple[Tensor, Tensor]:
        where = self.mask.nonzero(as_tuple=True)
        ptr = pad(self.mask.sum(1).cumsum(0), (1, 0))
        edge_index = None
        if "neighbors" in self.tensors:
            numbers = self.mask.flatten().cumsum(0).view_as(self.mask) - 1  # of the real nodes, in the batch
            neighbors = self.tensors["neighbors"][where]
            centres, slots = (neighbors >= 0).nonzero(as_tuple=True)
            # Torch's own bound on this size can overflow int64, which fails an export to ONNX.
            torch._check(centres.shape[0] < 1 << 62)
            edge_index = torch.stack([numbers[where[0][centres], neighbors[centres, slots]], centres])
            edge_attr = None if edge_attr is None else edge_attr[where][centres, slots]
        pos = {"pos": self.tensors["pos"][where]} if "pos" in self.tensors else {}
        flat = GraphNodes(pos, where[0], ptr.cpu(), edge_index)
        states, summary = flat.run(network, x[where], edge_attr, both_ways)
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
    tensors = {key: store[key] for key in ("x", "pos", "y", "weight") if key in store}
    # Batches of fixed shapes are copied into one another, which leaves the host's copy of `ptr` stale.
    ptr = store.ptr if is_padded(batch) else host_ptr(batch, name or "")
    stores = [batch] if name is None else [batch[key] for key in batch.edge_types if key[0] == key[2] == name]
    edges = _joined([each for each in stores if "edge_index" in each])
    masks = []
    if is_padded(batch):
        masks = [store.node_mask, *([torch.cat([each.edge_mask for each in stores])] if edges else [])]
    return GraphNodes(tensors | edges, store.batch, ptr, edges.get("edge_index"), *masks)


def _joined(relations: list[Any]) -> dict[str, Tensor]:
    """Several relations as one. Each has its own columns of `edge_attr`, which are NaN for the others."""
    if len(relations) == 1:
        (only,) = relations
        return {key: only[key] for key in ("edge_index", "edge_attr", "edge_label") if key in only}
    if not relations:
        return {}
    joined = {"edge_index": torch.cat([each.edge_index for each in relations], dim=1)}
    columns, before = [], 0
    for each in relations:
        if "edge_attr" in each:
            after = joined["edge_index"].shape[1] - before - each.edge_attr.shape[0]
            columns.append(pad(as_columns(each.edge_attr, 1), (0, 0, before, after), value=math.nan))
        before += each.edge_index.shape[1]
    return joined | ({"edge_attr": torch.cat(columns, dim=1)} if columns else {})


def edge_columns(nodes: NodeSet, name: str) -> Tensor:
    """The edge tensor `name` with one axis of features."""
    if name not in nodes.tensors:
        raise ValueError(f'the model needs the edge tensor "{name}". Add it to edges.')
    return as_columns(nodes.tensors[name], nodes.edge_axes)


def features_of(nodes: NodeSet) -> Tensor:
    """`x`, or else `pos`, with one axis of features."""
    for key in ("x", "pos"):
        if key in nodes.tensors:
            return as_columns(nodes.tensors[key], nodes.axes)
    raise ValueError("the model needs x or pos in every collection of nodes")
