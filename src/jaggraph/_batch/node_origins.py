"""Follows nodes through the user's functions, which may drop, repeat, reorder or add them.

Edge expressions need to know which node is which, since `source(a)` is a value that travels beside the batch.
So does a writer that puts a value for each node back into the file's order.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from jaggraph._batch import graphs
from jaggraph._batch.view import BatchView
from jaggraph._offsets import Array, lengths_of
from jaggraph._settings.recipe import Recipe

NEW = -1  # the origin of a node that a function has added

_NUMBER = "jaggraph_node"  # It counts from 1, since a function that adds nodes tends to give them zeros.
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # mixes the bits of a hash


class NodeTracker:
    """Numbers the nodes of some collections, in a tensor of the batch that `remove` takes out again.

    The numbers show what `subgraph` did, or any code that treats all of a node's tensors alike. Code that
    moves the nodes tensor by tensor leaves the numbers behind. That shows in the nodes' values.
    """

    def __init__(self, view: BatchView, recipe: Recipe, collections: Iterable[str]) -> None:
        self._recipe = recipe
        self._counts: dict[str, Array] = {}
        self._hashes: dict[str, Array] = {}
        for name in collections:
            offsets = view.offsets(name).copy()
            numbers = torch.arange(1, offsets[-1] + 1, device="cpu")
            store = view.nodes(name)
            if view.is_dense:
                store[_NUMBER] = numbers.new_zeros(store["mask"].shape).masked_scatter(store["mask"], numbers)
            else:
                store[_NUMBER] = numbers
                graphs.set_nodes(view.batch, name, [_NUMBER], offsets)
            self._counts[name] = lengths_of(offsets)
            self._hashes[name] = self._node_hashes(view, name)

    def origins(self, view: BatchView, name: str) -> Array | None:
        """For each real node, its number among those that the batch began with, or `NEW`.

        It is `None` if the nodes have changed in a way that the numbers do not show.
        """
        before = self._hashes[name]
        after = self._node_hashes(view, name)
        has_same_counts = np.array_equal(lengths_of(view.offsets(name)), self._counts[name])

        numbers = view.nodes(name).get(_NUMBER)
        if isinstance(numbers, Tensor) and numbers.shape == _node_axes(view, name):
            origins: Array = _real_values(view, name, _NUMBER).astype(np.int64) - 1
        elif has_same_counts:  # as when the padding has been cut short
            origins = np.arange(len(before))
        else:
            return None
        if ((origins < NEW) | (origins >= len(before))).any():
            return None

        is_old = origins != NEW
        expected = before[origins[is_old]]
        if np.array_equal(after[is_old], expected):
            return origins
        if np.array_equal(np.sort(after[is_old]), np.sort(expected)):
            return None  # The same nodes are in other places.
        if view.is_dense and not has_same_counts and _may_have_closed_up(view, name, origins):
            return None
        return origins

    def remove(self, view: BatchView, collections: Iterable[str]) -> None:
        for name in collections:
            if view.is_dense:
                view.nodes(name).pop(_NUMBER, None)
            else:
                graphs.drop_node_tensor(view.batch, name, _NUMBER)

    def _node_hashes(self, view: BatchView, name: str) -> Array:
        """A number for each node that depends on all of its values."""
        num_nodes = int(view.offsets(name)[-1])
        hashes = np.zeros(num_nodes, np.uint64)
        axes = _node_axes(view, name)
        for tensor in self._recipe.nodes[name].outputs:
            is_there = num_nodes and isinstance(view.nodes(name).get(tensor), Tensor)
            if is_there and view.node_tensor(name, tensor).shape[: len(axes)] == axes:
                columns = _real_values(view, name, tensor).reshape(num_nodes, -1).T
                for bits in columns.view(np.uint64):
                    hashes = (hashes ^ bits ^ (bits >> 32)) * _ODD_MULTIPLIER
        return hashes


def _may_have_closed_up(view: BatchView, name: str, origins: Array) -> bool:
    """Whether each event of a dense batch has a run of its nodes with no gap, going by the numbers.

    That is also what the numbers would say if the nodes had been moved together without them.
    """
    events = np.arange(view.num_events).repeat(lengths_of(view.offsets(name)))
    return bool((np.diff(origins)[events[1:] == events[:-1]] == 1).all())


def _node_axes(view: BatchView, name: str) -> torch.Size:
    """`[N]`, or `[B, L]`."""
    shape: torch.Size = view.nodes(name)["mask" if view.is_dense else "batch"].shape
    return shape


def _real_values(view: BatchView, name: str, tensor: str) -> Array:
    """A tensor as float64 `[N, ...]`, without padding."""
    return view.real(name, view.node_tensor(name, tensor).detach().double().numpy())
