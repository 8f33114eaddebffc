"""Takes one collection of nodes from a batch, and lays it out as a network wants it.

`DeepSets` and `EdgeConvNet` take flat nodes, `[N, F]`. `Transformer` and `GRU` take padded ones, `[B, L, F]`.
Any of them runs on a graph batch (`GraphNodes`) or a dense one (`DenseNodes`), and the nodes' states come
back in the batch's layout.

A collection is given by its name, or as `None` if it is the batch's only one and has no name.
All of this is traced by `torch.compile` and by the export to ONNX.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from jaggraph.core import SOLE, BatchView, DenseView, GraphView, RelationKey
from jaggraph.models._graph import DeepSets, EdgeConvNet
from jaggraph.models._padded import GRU, Transformer

Network = DeepSets | EdgeConvNet | Transformer | GRU

MATRICES = ("x", "pos", "y")  # the node tensors that the model reads and that may have their channels first
_NODE_TENSORS = (*MATRICES, "weight")
_EDGE_TENSORS = ("edge_attr", "edge_label")
_NO_EDGES = "the model needs edges, and the batch has none. Set edges in the data module."
_MOST_EDGES = 1 << 62


def as_columns(tensor: Tensor, axes: int) -> Tensor:
    """`tensor` with everything after its first `axes` axes flattened into one."""
    return tensor.reshape(*tensor.shape[:axes], math.prod(tensor.shape[axes:]))


@dataclass(frozen=True)
class GraphNodes:
    """One collection of a graph batch, with the edges within it.

    Attributes:
        node_tensors: Those that the model may read, each `[N, ...]`.
        edge_tensors: The same for the edges, each `[E, ...]`.
        batch: The event of each node, `[N]`.
        ptr: Where each event's nodes begin, and then their number, `[B + 1]`.
        edge_index: The source and the target of each edge, `[2, E]`, or `None` if there are no edges.
        mask: With `fixed_shapes`, which nodes are real, `[N]`.
        edge_mask: With `fixed_shapes`, which edges are real, `[E]`.
    """

    node_axes: ClassVar[int] = 1
    edge_axes: ClassVar[int] = 1

    node_tensors: Mapping[str, Tensor]
    edge_tensors: Mapping[str, Tensor]
    batch: Tensor
    ptr: Tensor
    edge_index: Tensor | None
    mask: Tensor | None = None
    edge_mask: Tensor | None = None

    def spread(self, values: Tensor) -> Tensor:
        """Repeats each event's row of `values` for each of its nodes: `[B, ...]` to `[N, ...]`."""
        return values.index_select(0, self.batch)

    def ends(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of `values`, `[N, W]`, at each edge's source and at its target. Both are `[E, W]`."""
        if self.edge_index is None:
            raise ValueError(_NO_EDGES)
        at_sources = values.index_select(0, self.edge_index[0])
        at_targets = values.index_select(0, self.edge_index[1])
        return at_sources, at_targets

    def run(
        self, network: Network, x: Tensor, edge_attr: Tensor | None = None, both_ways: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Runs the network on `x`, `[N, F]`, and gives its node states, `[N, W]`, and event summaries.

        With `both_ways`, messages also go against the edges, and `edge_attr` gains a column: the direction.
        """
        num_events = self.ptr.shape[0] - 1
        if isinstance(network, EdgeConvNet):
            edge_index = self.edge_index
            if both_ways and edge_index is not None:
                if edge_attr is None:
                    edge_attr = x.new_zeros(edge_index.shape[1], 0)
                edge_index, edge_attr = _with_reversed_edges(edge_index, edge_attr)
            pos = self.node_tensors.get("pos")
            states, summary = network(
                x, self.batch, num_events, edge_index=edge_index, pos=pos, ptr=self.ptr, edge_attr=edge_attr
            )
        elif isinstance(network, DeepSets):
            states, summary = network(x, self.batch, num_events)
        else:
            states, summary = self._run_padded(network, x)
        return states, summary

    def _run_padded(self, network: Transformer | GRU, x: Tensor) -> tuple[Tensor, Tensor]:
        """Pads the events to the longest, runs the network, and makes its states flat again."""
        has_fixed_shapes = self.mask is not None
        lengths = self.ptr.cpu().diff()
        if has_fixed_shapes:
            # The last graph with nodes is the padding, which may be far longer than any event.
            padding_graph = int(lengths.nonzero()[-1])
            lengths = lengths[:padding_graph]

        # The slots are worked out on the CPU, since `nonzero` would wait for the accelerator.
        mask = torch.arange(lengths.max().item(), device="cpu") < lengths[:, None]  # [B, L]
        events, slots = mask.nonzero().T.to(x.device)  # of each real node
        real_x = x[: len(events)] if has_fixed_shapes else x
        padded_x = x.new_zeros(*mask.shape, x.shape[1]).index_put((events, slots), real_x)

        dense = DenseNodes(node_tensors={}, edge_tensors={}, mask=mask.to(x.device))
        padded_states, summary = dense.run(network, padded_x)
        states = padded_states[events, slots]
        if has_fixed_shapes:
            states = _pad_rows(states, after=len(x) - len(real_x))
            summary = _pad_rows(summary, after=len(self.ptr) - 1 - len(lengths))
        return states, summary


def _with_reversed_edges(edge_index: Tensor, edge_attr: Tensor) -> tuple[Tensor, Tensor]:
    """The edges and then their reverses. A last column of `edge_attr` tells them apart, as 1 and -1."""
    forward_attr = pad(edge_attr, (0, 1), value=1.0)
    backward_attr = pad(edge_attr, (0, 1), value=-1.0)
    both_directions = torch.cat([edge_index, edge_index.flip(0)], dim=1)
    return both_directions, torch.cat([forward_attr, backward_attr])


def _pad_rows(matrix: Tensor, *, before: int = 0, after: int = 0, value: float | None = None) -> Tensor:
    """`matrix` with more rows at either end, which hold `value` or else 0."""
    return pad(matrix, (0, 0, before, after), value=value)


@dataclass(frozen=True)
class DenseNodes:
    """One collection of a dense batch, with the edges within it.

    Attributes:
        node_tensors: Those that the model may read, each `[B, L, ...]`.
        edge_tensors: The same for the edges, each `[B, L, k, ...]`.
        mask: Which nodes are real, `[B, L]`. The padding may be at either end.
        neighbors: The slots of each node's sources, `[B, L, k]`, or `None` if there are no edges.
            For a batch with `adjacency`, `k` is `L`.
        edge_mask: Which of `neighbors` are real. The others are -1.
    """

    node_axes: ClassVar[int] = 2
    edge_axes: ClassVar[int] = 3

    node_tensors: Mapping[str, Tensor]
    edge_tensors: Mapping[str, Tensor]
    mask: Tensor
    neighbors: Tensor | None = None
    edge_mask: Tensor | None = None

    def spread(self, values: Tensor) -> Tensor:
        """Repeats each event's row of `values` for each of its slots: `[B, ...]` to `[B, L, ...]`."""
        return values[:, None].expand(-1, self.mask.shape[1], *values.shape[1:])

    def ends(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of `values`, `[B, L, W]`, at each edge's source and target. Both are `[B, L, k, W]`."""
        if self.neighbors is None:
            raise ValueError(_NO_EDGES)
        events = torch.arange(values.shape[0], device=values.device)[:, None, None]
        at_sources = values[events, self.neighbors.clamp(min=0)]
        at_targets = values[:, :, None].expand_as(at_sources)
        return at_sources, at_targets

    def run(
        self, network: Network, x: Tensor, edge_attr: Tensor | None = None, both_ways: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Runs the network on `x`, `[B, L, F]`, and gives its node states, `[B, L, W]`, and event summaries.

        `both_ways` is as for `GraphNodes.run`.
        """
        if isinstance(network, Transformer):
            states, summary = network(x, self.mask)
        elif isinstance(network, GRU):
            states, summary = self._run_real_first(network, x)
        else:
            states, summary = self._run_flat(network, x, edge_attr, both_ways)
        return states, summary

    def _run_real_first(self, network: GRU, x: Tensor) -> tuple[Tensor, Tensor]:
        """Moves each event's real nodes to the front, as the GRU wants them, and moves their states back.

        With the mask `[0, 0, 1, 1, 1]`, the five slots move to `[3, 4, 0, 1, 2]`.
        """
        is_real = self.mask.long()
        lengths = self.mask.sum(1)
        slots_if_real = is_real.cumsum(1) - 1
        slots_if_padding = lengths[:, None] + (1 - is_real).cumsum(1) - 1
        new_slots = torch.where(self.mask, slots_if_real, slots_if_padding)[..., None]  # [B, L, 1]

        moved_x = torch.zeros_like(x).scatter(1, new_slots.expand_as(x), x)
        moved_states, summary = network(moved_x, lengths)
        return moved_states.gather(1, new_slots.expand_as(moved_states)), summary

    def _run_flat(
        self, network: DeepSets | EdgeConvNet, x: Tensor, edge_attr: Tensor | None, both_ways: bool
    ) -> tuple[Tensor, Tensor]:
        """Makes a graph of the real nodes and edges, runs the network, and pads its states again."""
        events, slots = self.mask.nonzero(as_tuple=True)  # of each real node
        ptr = pad(self.mask.sum(1).cumsum(0), (1, 0))

        edge_index = None
        if self.neighbors is not None:
            # For each real slot, the number of its node among all real nodes of the batch.
            node_numbers = self.mask.flatten().cumsum(0).view_as(self.mask) - 1  # [B, L]
            neighbors = self.neighbors[events, slots]  # [N, k]
            targets, ranks = (neighbors >= 0).nonzero(as_tuple=True)  # of each real edge
            # Torch's own bound on this size can overflow int64, which fails an export to ONNX.
            torch._check(targets.shape[0] < _MOST_EDGES)
            sources = node_numbers[events[targets], neighbors[targets, ranks]]
            edge_index = torch.stack([sources, targets])
            if edge_attr is not None:
                edge_attr = edge_attr[events, slots][targets, ranks]

        node_tensors = {}
        if "pos" in self.node_tensors:
            node_tensors["pos"] = self.node_tensors["pos"][events, slots]
        graph = GraphNodes(node_tensors, edge_tensors={}, batch=events, ptr=ptr.cpu(), edge_index=edge_index)
        states, summary = graph.run(network, x[events, slots], edge_attr, both_ways)
        padded_states = states.new_zeros(*self.mask.shape, states.shape[1])
        return padded_states.index_put((events, slots), states), summary


NodeSet = GraphNodes | DenseNodes


def features_of(nodes: NodeSet) -> Tensor:
    """The nodes' `x`, or else their `pos`, with one axis of features."""
    for name in ("x", "pos"):
        if name in nodes.node_tensors:
            return as_columns(nodes.node_tensors[name], nodes.node_axes)
    raise ValueError("the model needs x or pos in every collection of nodes")


def edge_columns(nodes: NodeSet, name: str) -> Tensor:
    """The edge tensor `name`, with one axis of features."""
    if name not in nodes.edge_tensors:
        raise ValueError(f'the model needs the edge tensor "{name}". Add it to edges.')
    return as_columns(nodes.edge_tensors[name], nodes.edge_axes)


def event_columns(view: BatchView, name: str) -> Tensor:
    """The event tensor `name`, as `[B, F]`."""
    tensor = view.event_tensor(name)
    if tensor is None:
        raise ValueError(f'the model needs the event tensor "{name}". Add it to event.')
    return as_columns(tensor, 1)


# From a batch to a `NodeSet`


def name_in_view(collection: str | None) -> str:
    """What a view or a recipe calls a collection."""
    return SOLE if collection is None else collection


def dotted(collection: str | None, tensor: str) -> str:
    """What `EventModel`'s argument `channels_first` calls a tensor: `"x"`, or `"jet.x"`."""
    return tensor if collection is None else f"{collection}.{tensor}"


def channels_first_tensors(
    channels_first: bool | Sequence[str], collections: Iterable[str | None]
) -> list[tuple[str, str]]:
    """Turns `EventModel`'s argument into the pairs that a view takes: `["jet.x"]` into `[("jet", "x")]`."""
    if channels_first is False:
        return []
    return [
        (name_in_view(collection), tensor)
        for collection in collections
        for tensor in MATRICES
        if channels_first is True or dotted(collection, tensor) in channels_first
    ]


def nodes_of(view: BatchView, collection: str | None) -> NodeSet:
    """A collection of the batch, with the edges that begin and end in it."""
    if view.is_named != (collection is not None):
        # A view of an unnamed collection would give its nodes for any name.
        wanted = "one unnamed collection of nodes" if collection is None else f'the collection "{collection}"'
        raise ValueError(f"the model needs {wanted}. Use the data settings that the model was made for.")

    name = name_in_view(collection)
    store = view.nodes(name)
    node_tensors = {tensor: view.node_tensor(name, tensor) for tensor in _NODE_TENSORS if tensor in store}
    relations = [key for key in view.relations if key.source == name and key.target == name]
    if isinstance(view, GraphView):
        return _graph_nodes(view, name, node_tensors, relations)
    assert isinstance(view, DenseView)
    return _dense_nodes(view, name, node_tensors, relations)


def _dense_nodes(
    view: DenseView, name: str, node_tensors: Mapping[str, Tensor], relations: list[RelationKey]
) -> DenseNodes:
    mask = view.node_mask(name)
    if not relations:
        return DenseNodes(node_tensors, edge_tensors={}, mask=mask)
    (relation,) = relations  # A dense batch has room for only one within a collection.
    edge_tensors = _edge_tensors(view.edges(relation))
    return DenseNodes(node_tensors, edge_tensors, mask, view.neighbors(relation), view.edge_mask(relation))


def _graph_nodes(
    view: GraphView, name: str, node_tensors: Mapping[str, Tensor], relations: list[RelationKey]
) -> GraphNodes:
    store = view.nodes(name)
    mask = view.node_mask(name)
    # Batches of fixed shapes are copied into one another, which leaves the host's copy of `ptr` stale.
    has_fixed_shapes = mask is not None
    ptr = store.ptr if has_fixed_shapes else view.host_ptr(name)
    edge_index, edge_tensors, edge_mask = _joined_edges(view, relations)
    return GraphNodes(node_tensors, edge_tensors, store.batch, ptr, edge_index, mask, edge_mask)


def _edge_tensors(edges: Any) -> dict[str, Tensor]:
    """The tensors that the model may read, from a relation's store."""
    return {name: edges[name] for name in _EDGE_TENSORS if name in edges}


def _joined_edges(
    view: GraphView, relations: list[RelationKey]
) -> tuple[Tensor | None, dict[str, Tensor], Tensor | None]:
    """The `edge_index`, `edge_tensors` and `edge_mask` of `GraphNodes`, with several relations as one.

    Each relation has its own columns of `edge_attr`, which are NaN for the edges of the others.
    Only a single relation keeps its `edge_label`.
    """
    if not relations:
        return None, {}, None
    stores = [view.edges(relation) for relation in relations]
    if len(relations) == 1:
        return stores[0]["edge_index"], _edge_tensors(stores[0]), view.edge_mask(relations[0])

    edge_index = torch.cat([edges["edge_index"] for edges in stores], dim=1)
    attr_blocks = []
    edges_before = 0
    for edges in stores:
        if "edge_attr" in edges:
            attr = as_columns(edges["edge_attr"], 1)
            edges_after = edge_index.shape[1] - edges_before - attr.shape[0]
            attr_blocks.append(_pad_rows(attr, before=edges_before, after=edges_after, value=math.nan))
        edges_before += edges["edge_index"].shape[1]
    edge_tensors = {"edge_attr": torch.cat(attr_blocks, dim=1)} if attr_blocks else {}

    # With `fixed_shapes` every relation has a mask, and otherwise none has.
    masks = [view.edge_mask(relation) for relation in relations]
    given_masks = [mask for mask in masks if mask is not None]
    edge_mask = torch.cat(given_masks) if given_masks else None
    return edge_index, edge_tensors, edge_mask
