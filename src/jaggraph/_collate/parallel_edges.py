"""Makes stored edges undirected, where two nodes may be joined more than once."""

from collections.abc import Iterable

import numpy as np
import torch

from jaggraph._neighbors import symmetrize
from jaggraph._offsets import Array


def with_reverses(index: Array, offsets: Array, values: Iterable[Array]) -> tuple[Array, Array, Array]:
    """Every edge of `index` `[2, E]`, and the reverse of each that has none of its own, grouped by centre.

    Returns the edges, their offsets, and the stored edge that each one is or is the reverse of. `values` has
    arrays `[E, ...]`. Opposite edges pair up one to one, those with equal values first. A loop is its own
    reverse.
    """
    both, new_offsets, origins = symmetrize(torch.from_numpy(index), offsets, origins=True)
    if np.bincount(origins.numpy(), minlength=index.shape[1]).all():  # It merged no edges.
        return both.numpy(), new_offsets, origins.numpy()

    ends, forward = np.sort(index, axis=0).T, index[0] < index[1]
    lone = np.flatnonzero(index[0] != index[1])
    for keys in (_numbers([ends, *values]), _numbers([ends])):
        lone = lone[_unpaired(keys[lone], forward[lone])]
    edges = np.hstack([index, index[::-1, lone]])
    order = edges[1].argsort(stable=True)
    return edges[:, order], offsets + lone.searchsorted(offsets), np.r_[: index.shape[1], lone][order]


def _numbers(arrays: list[Array]) -> Array:
    """A number for each row, which is the same for rows that are the same in every array."""
    rows = np.hstack([np.ascontiguousarray(each.reshape(len(each), -1)).view(np.uint8) for each in arrays])
    return np.unique(rows.view(f"V{rows.shape[1]}").ravel(), return_inverse=True)[1]


def _unpaired(keys: Array, forward: Array) -> Array:
    """Which edges are left when those of one key pair up, in order, with those that go the other way."""
    groups, opposite = 2 * keys + forward, 2 * keys + ~forward
    order = groups.argsort(stable=True)
    ranked = groups[order]
    place_in_group = order.argsort() - ranked.searchsorted(groups)
    left: Array = place_in_group >= ranked.searchsorted(opposite, "right") - ranked.searchsorted(opposite)
    return left
