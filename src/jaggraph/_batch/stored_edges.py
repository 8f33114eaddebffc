"""The edges that are stored in the file, with those of their tensors that do not need the batch's `pos`.

A graph batch has them from the start, so `augment` sees them. A dense batch gets them after `augment`, since
a function that moved nodes would have to move both axes of `adjacency`.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from jaggraph._batch.edges import KnownEdges, edge_lengths, from_numpy, points_in
from jaggraph._batch.node_origins import NEW
from jaggraph._neighbors import Connections, symmetrize
from jaggraph._offsets import Array
from jaggraph._prepare.edges import EdgeValues
from jaggraph._prepare.flat import EdgePart, Flat
from jaggraph._prepare.program import Program
from jaggraph._settings.recipe import Relation


def stored_edges(flat: Flat, program: Program, relation: Relation) -> KnownEdges:
    """A relation's edges after its cut, with the nodes numbered through the flat."""
    stored = flat.edges[EdgePart(relation.key, "edge")]
    first_nodes = np.stack([flat.nodes[end].offsets[:-1] for end in relation.ends])
    index = first_nodes.repeat(np.diff(stored.offsets), axis=1) + stored.arrays["index"].T
    offsets = stored.offsets
    origins = np.arange(offsets[-1])  # which stored edge each edge is, or is the reverse of

    if relation.settings.undirected:
        carried = [array for name, array in stored.arrays.items() if name != "index"]
        index, offsets, origins = with_reverses(index, offsets, carried)

    def distances(index: Array) -> Array | None:
        return edge_lengths(index, relation, *points_in(flat, relation)) if relation.reads_distance else None

    values = EdgeValues(program, relation, flat)
    if relation.cut:
        kept = np.flatnonzero(values.passing(index, origins, distances(index)))
        index = index[:, kept]
        origins = origins[kept]
        offsets = kept.searchsorted(offsets)

    edges = Connections(torch.from_numpy(np.ascontiguousarray(index)), offsets, None)
    return KnownEdges(edges, from_numpy(values.tensors(index, origins, distances(index))))


def following_nodes(
    stored: KnownEdges, origins: Sequence[Array], offsets: Sequence[Array], relation: Relation
) -> KnownEdges:
    """The edges after `augment`. One that has lost a node is dropped, and a node that was added has none.

    Args:
        origins: For the sources and for the targets, the number that each node had before, or `NEW`.
        offsets: For the same two, where each event's nodes begin now.
    """
    ends = []
    for old_ends, old_numbers in zip(stored.edges.index.numpy(), origins, strict=True):
        old_nodes = np.flatnonzero(old_numbers != NEW)
        new_numbers = np.full(max(old_ends.max(initial=0), old_numbers.max(initial=0)) + 1, -1)
        new_numbers[old_numbers[old_nodes]] = old_nodes
        if np.count_nonzero(new_numbers >= 0) < len(old_nodes):
            raise _cannot_follow(relation, "repeated nodes")
        ends.append(new_numbers[old_ends])

    kept = np.flatnonzero((ends[0] >= 0) & (ends[1] >= 0))
    source_events, target_events = (
        starts.searchsorted(end[kept], "right") - 1 for starts, end in zip(offsets, ends, strict=True)
    )
    if (source_events != target_events).any():
        raise _cannot_follow(relation, "put the two ends of an edge into different events")

    by_event = target_events.argsort(stable=True)
    kept = kept[by_event]
    edge_offsets = target_events[by_event].searchsorted(np.arange(len(offsets[1])))
    edges = Connections(torch.from_numpy(np.stack(ends).take(kept, axis=1)), edge_offsets, None)
    return KnownEdges(edges, {name: tensor[kept] for name, tensor in stored.tensors.items()})


def _cannot_follow(relation: Relation, what: str) -> ValueError:
    return ValueError(
        f"{relation.argument}: augment has {what}, so the edges of index cannot follow them. Do that in "
        'batch_transform, which gets "adjacency" too.'
    )


def with_reverses(index: Array, offsets: Array, values: Iterable[Array]) -> tuple[Array, Array, Array]:
    """Every edge of `index` `[2, E]`, and the reverse of each that has none of its own, grouped by centre.

    Returns the edges, their offsets, and the stored edge that each one is or is the reverse of. `values` has
    arrays `[E, ...]`. Opposite edges pair up one to one, those with equal values first. A loop is its own
    reverse.
    """
    both, new_offsets, origins = symmetrize(torch.from_numpy(index), offsets, origins=True)
    if np.bincount(origins.numpy(), minlength=index.shape[1]).all():  # It merged no edges.
        return both.numpy(), new_offsets, origins.numpy()

    pairs = np.sort(index, axis=0).T  # which are the same for an edge and its reverse
    is_forward = index[0] < index[1]
    unpaired = np.flatnonzero(index[0] != index[1])
    for keys in (_row_numbers([pairs, *values]), _row_numbers([pairs])):
        unpaired = unpaired[_unpaired(keys[unpaired], is_forward[unpaired])]

    edges = np.hstack([index, index[::-1, unpaired]])
    edge_origins = np.concatenate([np.arange(index.shape[1]), unpaired])
    by_centre = edges[1].argsort(stable=True)
    return edges[:, by_centre], offsets + unpaired.searchsorted(offsets), edge_origins[by_centre]


def _row_numbers(arrays: list[Array]) -> Array:
    """A number for each row, which is the same for rows that are the same in every array."""
    rows = np.hstack([np.ascontiguousarray(each.reshape(len(each), -1)).view(np.uint8) for each in arrays])
    return np.unique(rows.view(f"V{rows.shape[1]}").ravel(), return_inverse=True)[1]


def _unpaired(keys: Array, is_forward: Array) -> Array:
    """Which edges are left when those of one key pair up, in order, with those that go the other way."""
    groups = 2 * keys + is_forward
    opposite_groups = 2 * keys + ~is_forward
    order = groups.argsort(stable=True)
    sorted_groups = groups[order]
    place_in_group = order.argsort() - sorted_groups.searchsorted(groups)
    num_opposite = sorted_groups.searchsorted(opposite_groups, "right") - sorted_groups.searchsorted(
        opposite_groups
    )
    is_left: Array = place_in_group >= num_opposite
    return is_left
