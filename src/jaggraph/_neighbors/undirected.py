"""Making a graph undirected."""

from typing import Literal, overload

import numpy as np
import torch
from torch import Tensor

from jaggraph._hashing import Integers
from jaggraph._jit import kernel
from jaggraph._neighbors.portable import upload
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
        new_index = index.long()
        new_ptr = edge_ptr
        edge_origins = new_index[0]
    elif index.is_cpu:
        return _with_kernel(index, edge_ptr, origins)
    else:
        new_index, new_ptr, edge_origins = with_torch(index.long(), edge_ptr)
    if origins:
        return new_index, new_ptr, edge_origins
    return new_index, new_ptr


def with_torch(index: Tensor, edge_ptr: Integers) -> tuple[Tensor, Integers, Tensor]:
    """The edges, offsets and origins of `symmetrize` on any device, for at least one edge."""
    edge_count = index.shape[1]
    counts = upload(np.diff(edge_ptr), index.device)
    # Every edge, and then every reverse: [2, 2 * E].
    both_ways = torch.cat([index, index.flip(0)], dim=1)
    neighbors, centres = both_ways
    events = torch.repeat_interleave(counts, output_size=edge_count).repeat(2)
    # A number that orders the edges by event and then by centre.
    groups = events * (index.max() + 1) + centres

    # Stable sorts put the copies of an edge side by side, the earliest first.
    order = neighbors.argsort(stable=True)
    order = order[groups[order].argsort(stable=True)]
    is_first_copy = torch.ones_like(order, dtype=torch.bool)
    is_first_copy[order[1:]] = (groups[order].diff() != 0) | (neighbors[order].diff() != 0)

    order = groups.argsort(stable=True)
    kept = order[is_first_copy[order]]
    new_counts = events[kept].bincount(minlength=len(counts))
    return both_ways[:, kept], offsets_of(new_counts.cpu().numpy()), kept % edge_count


def _with_kernel(index: Tensor, edge_ptr: Integers, origins: bool) -> tuple[Tensor | Integers, ...]:
    """The results of `symmetrize` on the CPU, where the origins are traced only if they are wanted."""
    edges = np.ascontiguousarray(index.numpy(), np.int64)
    row_count = 3 if origins else 2
    rows = np.empty((row_count, 2 * edges.shape[1]), np.int64)
    new_ptr = np.zeros_like(edge_ptr)
    _unite(edges, edge_ptr, rows, new_ptr)

    edge_count = new_ptr[-1]
    new_index = torch.from_numpy(rows[:2, :edge_count].copy())
    if origins:
        return new_index, new_ptr, torch.from_numpy(rows[2, :edge_count].copy())
    return new_index, new_ptr


@kernel
def _unite(index: Integers, edge_ptr: Integers, out: Integers, new_ptr: Integers) -> None:
    """Write the undirected edges to `out` `[2 or 3, 2 * E]`, and their offsets to `new_ptr`.

    Per event, it is a counting sort of both directions by centre, then one pass that drops the repeats.
    If `out` has a third row, it gets the origins.
    """
    trace_origins = len(out) == 3
    # Unsigned indices spare Numba's test for negative ones.
    written = np.uint64(0)
    for event in range(len(edge_ptr) - 1):
        start = edge_ptr[event]
        stop = edge_ptr[event + 1]
        if stop > start:
            neighbors = index[0, start:stop]
            centres = index[1, start:stop]

            # The tables below count nodes from the lowest that the event's edges name.
            lowest = highest = centres[0]
            for edge in range(len(centres)):
                lowest = min(lowest, neighbors[edge], centres[edge])
                highest = max(highest, neighbors[edge], centres[edge])
            node_count = highest - lowest + 1
            next_slot = np.empty(node_count + 1, np.int64)
            last_centre_of = np.empty(node_count + 1, np.int64)
            for node in range(node_count + 1):
                next_slot[node] = 0
                last_centre_of[node] = -1

            # Count each node's edges in both directions, and sum the counts to where its slots start.
            for edge in range(len(centres)):
                next_slot[np.uint64(neighbors[edge] - lowest + 1)] += 1
                next_slot[np.uint64(centres[edge] - lowest + 1)] += 1
            for node in range(node_count):
                next_slot[node + 1] += next_slot[node]

            # Fill the slots with the edges, and then with their reverses.
            sorted_neighbors = np.empty(2 * len(centres), np.int64)
            origins = np.empty(len(sorted_neighbors) if trace_origins else 0, np.int64)
            for heads, tails in ((centres, neighbors), (neighbors, centres)):
                for edge in range(len(heads)):
                    head = np.uint64(heads[edge] - lowest)
                    slot = next_slot[head]
                    sorted_neighbors[np.uint64(slot)] = tails[edge]
                    next_slot[head] = slot + 1
                    if trace_origins:
                        origins[slot] = start + edge

            # Now a node's `next_slot` is the end of its slots. Every edge is written, with no branch, but
            # `written` does not move past a repeat, so the next edge overwrites it.
            for centre in range(node_count):
                first_slot = next_slot[centre - 1] if centre else 0
                for slot in range(first_slot, next_slot[centre]):
                    neighbor = sorted_neighbors[np.uint64(slot)]
                    out[0, written] = neighbor
                    out[1, written] = lowest + centre
                    if trace_origins:
                        out[2, written] = origins[slot]
                    written += np.uint64(last_centre_of[np.uint64(neighbor - lowest)] != centre)
                    last_centre_of[np.uint64(neighbor - lowest)] = centre
        new_ptr[event + 1] = written
