"""Making a graph undirected."""

from typing import Literal, overload

import numpy as np
import torch
from torch import Tensor

from jaggraph._jit import kernel
from jaggraph._neighbors.metric import Integers
from jaggraph._neighbors.transfer import upload
from jaggraph._offsets import offsets_of


@overload
def symmetrize(index: Tensor, edge_ptr: Integers) -> tuple[Tensor, Integers]: ...
@overload
def symmetrize(
    index: Tensor, edge_ptr: Integers, *, origins: Literal[True]
) -> tuple[Tensor, Integers, Tensor]: ...
def symmetrize(index: Tensor, edge_ptr: Integers, *, origins: bool = False) -> tuple[Tensor | Integers, ...]:
    """The union of `index` `[2, E]` and its reverse, each edge once, and its new offsets `[B + 1]`.

    The edges come grouped by event, as `edge_ptr` says, and leave grouped by event and then by centre.
    A centre's own edges come first and then those that it gains, both in their order in `index`.
    Nodes may be numbered within the batch or within their event.

    With `origins=True` there is a third result, int64 `[E']`: the column of `index` that each new edge
    came from, so `values[origins]` gives the new edges their values. That is the edge's first copy in
    `index`, or, for an edge that was added, the first copy of its reverse.
    """
    edge_ptr = np.array(edge_ptr, np.int64)
    if edge_ptr[0] != 0 or edge_ptr[-1] != index.shape[1] or (np.diff(edge_ptr) < 0).any():
        raise ValueError(f"the edge offsets must rise from 0 to the {index.shape[1]} edges")
    if index.shape[1] == 0:
        return (index.long(), edge_ptr, index[0].long())[: 2 + origins]
    if not index.is_cpu:
        return with_torch(index.long(), edge_ptr)[: 2 + origins]
    edges = np.ascontiguousarray(index.numpy(), np.int64)
    rows, new_ptr = np.empty((2 + origins, 2 * edges.shape[1]), np.int64), np.zeros_like(edge_ptr)
    _unite(edges, edge_ptr, rows, new_ptr)
    rows = rows[:, : new_ptr[-1]]
    return torch.from_numpy(rows[:2].copy()), new_ptr, *(torch.from_numpy(row.copy()) for row in rows[2:])


def with_torch(index: Tensor, edge_ptr: Integers) -> tuple[Tensor, Integers, Tensor]:
    """The same three results on any device, for at least one edge."""
    counts = upload(np.diff(edge_ptr), index.device)
    events = torch.repeat_interleave(counts, output_size=index.shape[1]).repeat(2)
    both = torch.cat([index, index.flip(0)], dim=1)
    groups = events * (index.max() + 1) + both[1]
    # Stable sorts put the copies of an edge side by side, the earliest first.
    order = both[0].argsort(stable=True)
    order = order[groups[order].argsort(stable=True)]
    fresh = torch.ones_like(order, dtype=torch.bool)
    fresh[order[1:]] = (groups[order].diff() != 0) | (both[0, order].diff() != 0)
    order = groups.argsort(stable=True)
    order = order[fresh[order]]
    new_ptr = offsets_of(events[order].bincount(minlength=len(counts)).cpu().numpy())
    return both[:, order], new_ptr, order % index.shape[1]


@kernel
def _unite(index: Integers, edge_ptr: Integers, out: Integers, new_ptr: Integers) -> None:
    """Per event, a counting sort of both directions by centre, then one pass that drops the repeats.

    If `out` has a third row, it gets the origins.
    """
    traced = len(out) == 3
    # Unsigned indices spare Numba's test for negative ones.
    written = np.uint64(0)
    for event in range(len(edge_ptr) - 1):
        start, stop = edge_ptr[event], edge_ptr[event + 1]
        if stop > start:
            neighbors, centres = index[0, start:stop], index[1, start:stop]
            low = high = centres[0]
            for edge in range(len(centres)):
                low = min(low, neighbors[edge], centres[edge])
                high = max(high, neighbors[edge], centres[edge])
            size = high - low + 1
            ends, seen_by = np.empty(size + 1, np.int64), np.empty(size + 1, np.int64)
            for node in range(size + 1):
                ends[node], seen_by[node] = 0, -1
            for edge in range(len(centres)):
                ends[np.uint64(neighbors[edge] - low + 1)] += 1
                ends[np.uint64(centres[edge] - low + 1)] += 1
            for node in range(size):
                ends[node + 1] += ends[node]
            others = np.empty(2 * len(centres), np.int64)
            origins = np.empty(len(others) if traced else 0, np.int64)
            for heads, tails in ((centres, neighbors), (neighbors, centres)):
                for edge in range(len(heads)):
                    head = np.uint64(heads[edge] - low)
                    slot = ends[head]
                    others[np.uint64(slot)], ends[head] = tails[edge], slot + 1
                    if traced:
                        origins[slot] = start + edge
            for centre in range(size):
                for slot in range(ends[centre - 1] if centre else 0, ends[centre]):
                    other = others[np.uint64(slot)]
                    out[0, written], out[1, written] = other, low + centre
                    if traced:
                        out[2, written] = origins[slot]
                    written += np.uint64(seen_by[np.uint64(other - low)] != centre)
                    seen_by[np.uint64(other - low)] = centre
        new_ptr[event + 1] = written
