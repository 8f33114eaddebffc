"""Networks on flat nodes, `[N, F]`, with each node's event in `batch`, `[N]`.

Each returns node states `[N, width]` and event summaries `[size, 2 * width + 1]`, where `size` is the
number of events, empty ones included.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import EdgeConv

from jaggraph import knn_graph
from jaggraph.models._layers import at_least_float32, mlp, summarize


class DynamicEdgeConv(EdgeConv):  # type: ignore[misc]
    """An EdgeConv layer that finds each node's nearest neighbours in its input features.

    It is like PyG's `DynamicEdgeConv`, but does not need pyg-lib. It takes one tensor of nodes, and not a
    pair.

    Args:
        nn: The network that makes a message from a node `i` and its neighbour `j`. It gets
            `cat([x_i, x_j - x_i])`, of the shape `[E, 2 * F]`.
        k: The number of neighbours, within the same event. As in PyG, the node itself is one of them.
        aggr: How a node's messages are combined, such as `"max"` or `"mean"`.
    """

    def __init__(self, nn: Callable[[Tensor], Tensor], k: int, aggr: str = "max", **kwargs: Any) -> None:
        super().__init__(nn, aggr, **kwargs)
        self.k = k

    def forward(self, x: Tensor, batch: Tensor | None = None, *, ptr: Tensor | None = None) -> Tensor:
        """The new features of the nodes `x`, `[N, F]`, whose events are `batch`, `[N]`.

        If you also pass `ptr`, the events' offsets on the CPU, the search does not have to wait for the GPU.
        """
        edge_index = knn_graph(x, self.k, batch, loop=True, ptr=ptr)
        out: Tensor = super().forward(x, edge_index)
        return out

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nn={self.nn}, k={self.k})"


class DeepSets(nn.Module):
    """Applies one MLP to every node, and then takes the maximum and the mean over each event.

    Args:
        in_features: The number of features of each node.
        width: The number of hidden features.
        depth: The number of layers.
        dropout: The dropout rate.
    """

    def __init__(self, in_features: int, width: int = 64, depth: int = 2, dropout: float = 0.0) -> None:
        super().__init__()
        self.layers = mlp(in_features, width, depth, dropout)

    def forward(self, x: Tensor, batch: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The states of the nodes, `[N, width]`, and a summary of each event, `[B, 2 * width + 1]`.

        Args:
            x: The nodes' features, `[N, F]`.
            batch: Each node's event, `[N]`.
            size: `B`, the number of events, counting those that have no nodes.
        """
        states = self.layers(x)
        return states, _pool(states, batch, size)


class EdgeConvNet(nn.Module):
    """Applies residual EdgeConv layers, and then takes the maximum and the mean over each event.

    Args:
        in_features: The number of features of each node.
        width: The number of hidden features.
        depth: The number of layers.
        dropout: The dropout rate.
        k: The number of neighbours, wherever the network searches for them itself.
        dynamic: Whether the layers after the first search for neighbours in the learned features, as in
            ParticleNet.
        edge_features: The number of features in `edge_attr`. Every layer that uses the given edges adds them
            to its messages.
    """

    def __init__(
        self,
        in_features: int,
        width: int = 64,
        depth: int = 2,
        dropout: float = 0.0,
        k: int = 16,
        dynamic: bool = False,
        edge_features: int = 0,
    ) -> None:
        super().__init__()
        self.k = k
        self.dynamic = dynamic
        self.embed = mlp(in_features, width, 1)
        self.layers = nn.ModuleList(_EdgeLayer(width, dropout) for _ in range(depth))
        # `edge_attr` describes the given edges, which a dynamic network uses in its first layer only.
        if not edge_features:
            layers_with_edge_attr = 0
        elif dynamic:
            layers_with_edge_attr = 1
        else:
            layers_with_edge_attr = depth
        self.edge_inputs = nn.ModuleList(
            nn.Linear(edge_features, width, bias=False) for _ in range(layers_with_edge_attr)
        )

    def forward(
        self,
        x: Tensor,
        batch: Tensor,
        size: int,
        *,
        edge_index: Tensor | None = None,
        pos: Tensor | None = None,
        ptr: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The states of the nodes, `[N, width]`, and a summary of each event, `[B, 2 * width + 1]`.

        Args:
            x, batch, size: As for `DeepSets.forward`.
            edge_index, edge_attr: The edges, and their features. Without `edge_index`, each node is joined to
                its `k` nearest.
            pos: The coordinates in which to find the nearest. Without them, `x` is used.
            ptr: The events' offsets, as for `knn_graph`.
        """
        if len(self.edge_inputs) > 0 and (edge_index is None or edge_attr is None):
            raise ValueError("a network with edge_features needs edge_index and edge_attr")
        if edge_index is None:
            points = x if pos is None else pos
            edge_index = knn_graph(points, self.k, batch, ptr=ptr)
        states = self.embed(x)
        for number, layer in enumerate(self.layers):
            if self.dynamic and number > 0:
                edge_index = knn_graph(states, self.k, batch, ptr=ptr)
            edge_states = None
            if number < len(self.edge_inputs):
                edge_states = self.edge_inputs[number](edge_attr)
            states = states + layer(states, edge_index, edge_states)
        return states, _pool(states, batch, size)


class _EdgeLayer(nn.Module):
    """EdgeConv with one hidden layer and mean aggregation.

    The message from node `j` to node `i` is `relu(centre(x_i) + difference(x_j - x_i))`. The linear maps
    commute with gathering and averaging, so they run per node rather than per edge.
    """

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.centre = nn.Linear(width, width)
        self.difference = nn.Linear(width, width, bias=False)
        self.update = mlp(width, width, 1, dropout)

    def forward(self, x: Tensor, edge_index: Tensor, edge_states: Tensor | None = None) -> Tensor:
        """Takes and gives `[N, width]`. `edge_states`, `[E, width]`, is added to the messages."""
        sources = edge_index[0]
        targets = edge_index[1]
        source_term = self.difference(x)
        target_term = self.centre(x) - source_term

        # The messages are the largest tensor, so they are changed in place.
        messages = source_term.index_select(0, sources)
        messages.add_(target_term.index_select(0, targets))
        if edge_states is not None:
            messages.add_(edge_states)
        messages.relu_()

        num_nodes = x.shape[0]  # `len` would fix it at the example's in an exported model.
        totals = _sums(messages, targets, num_nodes)
        degrees = _counts(targets, num_nodes)
        out: Tensor = self.update(totals / degrees.clamp(min=1)[:, None])
        return out


def _sums(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Adds each row of `values`, `[M, W]`, to the row `index`, `[M]`, of a result of `[size, W]`."""
    sums = values.new_zeros(size, values.shape[1])
    # `index_add` exports as ScatterND, whose threads in onnxruntime lose terms of a repeated index.
    return sums.scatter_add_(0, index[:, None].expand_as(values), values)


def _counts(index: Tensor, size: int) -> Tensor:
    """How often each of the numbers below `size` occurs in `index`."""
    # `bincount` would wait for the accelerator.
    return index.new_zeros(size).scatter_add_(0, index, torch.ones_like(index))


def _pool(states: Tensor, batch: Tensor, num_events: int) -> Tensor:
    """Each event's summary, from the maximum and the mean of its nodes' states. Both are 0 without nodes."""
    zeros = states.new_zeros(num_events, states.shape[1])
    events = batch[:, None].expand_as(states)
    maxima = zeros.scatter_reduce(0, events, states, "amax", include_self=False)
    totals = _sums(at_least_float32(states), batch, num_events)
    return summarize(maxima, totals, _counts(batch, num_events))
