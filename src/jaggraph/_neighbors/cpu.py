"""The CPU backend. With a `k`, it shares the events out between brute force and the tree."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jaggraph._jit import kernel
from jaggraph._neighbors import small, tree, uncapped
from jaggraph._neighbors.limit import empty_index
from jaggraph._neighbors.metric import Integers, folded_array
from jaggraph._neighbors.search import Search


def find(search: Search) -> tuple[Tensor, Integers]:
    """The edges `[2, E]` and their offsets per event, `[B + 1]`."""
    if not search.capped:
        return uncapped.find(search)
    pos = folded_array(search.pos, search.period)
    source = pos if search.same else folded_array(search.source, search.period)
    limit = np.inf if search.limit is None else search.limit
    has_edges, suits_tree = search.degree > 0, _suits_tree(search)
    small_events, large_events = (
        np.flatnonzero(has_edges & ~suits_tree),
        np.flatnonzero(has_edges & suits_tree),
    )
    degree = search.degree.repeat(np.diff(search.ptr))  # of each node

    def run(starts: Integers, neighbors: Integers) -> None:
        points, output = (pos, search.ptr, source, search.source_ptr), (degree, starts, neighbors)
        if len(small_events):
            small.search(*points, small_events, search.period, search.same, small.limit_key(limit), *output)
        if len(large_events):
            tree.search(*points, large_events, search.period, search.same, limit, *output)

    if search.limit is not None:
        run(np.empty(0, np.int64), np.empty(0, np.int64))
    index = empty_index(int(degree.sum()) + search.loop * len(degree))
    starts = _lay_out(degree, search.loop, index)
    run(starts, index[0])
    return torch.from_numpy(index), starts[search.ptr] - search.loop


def _suits_tree(search: Search) -> NDArray[np.bool_]:
    """Per event, whether the tree is the faster way, or the only one."""
    if search.pos.dtype == torch.float64:
        return np.ones(len(search.degree), bool)
    # A tree prunes less with every further column, and a few centres do not pay for building it.
    size = 256 << min(max(search.pos.shape[1], 3), 22)
    # Selecting by blocks costs candidates times degree, where the tree's heap costs a logarithm.
    most = 2048 if search.limit is None else len(search.source)
    is_large = (np.diff(search.ptr) > 64) & (np.diff(search.source_ptr) > size)
    return is_large | (search.degree > most)


@kernel
def _lay_out(degree: Integers, loop: bool, index: Integers) -> Integers:
    """Write the centres and the loops, and return where each centre's other neighbours go, `[N + 1]`."""
    starts, start = np.empty(len(degree) + 1, np.int64), 0
    for centre in range(len(degree)):
        starts[centre], stop = start + loop, start + loop + degree[centre]
        for edge in range(start, stop):
            index[1, np.uint64(edge)] = centre
        if loop:
            index[0, start] = centre
        start = stop
    starts[-1] = start + loop
    return starts
