"""Writes edges into a dense batch: as `neighbors` if they have a `k`, and otherwise as `adjacency`.

A *slot* is a place on a collection's padded axis. Edges name the real nodes, numbered through the batch.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaggraph._batch.view import DenseView
from jaggraph._errors import DataError
from jaggraph._neighbors import upload
from jaggraph._offsets import Array, lengths_of, offsets_of, parts_of_about, ranges
from jaggraph._settings.recipe import Relation

MOST_PAIR_BYTES = 4 << 30  # of a relation's `adjacency` and its other tensors, in one batch
BLOCK_PAIRS = 1 << 16  # that are worked on at a time, so that they stay in the processor's cache


class RealNodes(NamedTuple):
    """Where a collection's real nodes are. It is on the host, so that building edges waits for no device.

    Attributes:
        offsets: Of the events, `[B + 1]`.
        slots: In a dense batch, each real node's position in the flattened `[B * L]`.
    """

    offsets: Array
    slots: Array | None


class EdgeBlock(NamedTuple):
    """Some edges: their sources and targets, `[2, E]`, and their tensors, each `[E, ...]`."""

    ends: Tensor
    tensors: dict[str, Tensor]


def set_neighbors(view: DenseView, relation: Relation, nodes: dict[str, RealNodes], edges: EdgeBlock) -> None:
    """Writes all the edges as `neighbors`, `[B, L, k]`: slots of the source, or -1 for no edge.

    The edges' tensors become `[B, L, k, ...]`, with 0 for no edge.
    """
    k = relation.settings.k
    assert k is not None
    target_slots, source_slots = _slots(view, relation, nodes)
    device = edges.ends.device
    neighbors, centres = edges.ends
    shape = (*view.node_mask(relation.target).shape, k)

    # Edges come grouped by centre. So an edge goes to its centre's row, as far in as it is into its group.
    first_edges = torch.searchsorted(centres, torch.arange(len(target_slots), device=device))
    positions = (upload(target_slots * k, device) - first_edges).index_select(0, centres)
    positions += torch.arange(len(centres), device=device)

    table = torch.full(shape, -1, device=device)
    table.view(-1).index_copy_(0, positions, upload(source_slots, device).index_select(0, neighbors))

    store = view.edges(relation.key)
    store["neighbors"] = table
    for name, tensor in edges.tensors.items():
        padded = tensor.new_zeros(*shape, *tensor.shape[1:])
        padded.flatten(0, 2).index_copy_(0, positions, tensor)
        store[name] = padded


def _slots(view: DenseView, relation: Relation, nodes: dict[str, RealNodes]) -> tuple[Array, Array]:
    """Each real target's position in the flattened `[B * L]`, and each real source's slot in its event."""
    source_slots = nodes[relation.source].slots
    target_slots = nodes[relation.target].slots
    assert source_slots is not None and target_slots is not None
    source_length = max(view.node_mask(relation.source).shape[1], 1)
    return target_slots, source_slots % source_length


def set_adjacency(
    view: DenseView, relation: Relation, nodes: dict[str, RealNodes], blocks: Iterable[EdgeBlock]
) -> None:
    """Writes the edges as `adjacency`, bool `[B, L_target, L_source]`. There is at least one block.

    The edges' tensors become `[B, L_target, L_source, ...]`, with 0 for no edge.
    """
    target_mask = view.node_mask(relation.target)
    device = target_mask.device
    shape = (*target_mask.shape, view.node_mask(relation.source).shape[1])
    _check_size(view, relation, shape, pair_bytes=1)  # before any search begins

    target_slots, source_slots = _slots(view, relation, nodes)
    row_starts = upload(target_slots * shape[2], device)
    columns = upload(source_slots, device)

    padded: dict[str, Tensor] = {}
    for (sources, targets), tensors in blocks:
        values = {"adjacency": sources.new_ones(len(sources), dtype=torch.bool), **tensors}
        if not padded:
            pair_bytes = sum(math.prod(each.shape[1:]) * each.element_size() for each in values.values())
            _check_size(view, relation, shape, pair_bytes)
            padded = {name: _zeros(shape, like=tensor) for name, tensor in values.items()}
        positions = row_starts.index_select(0, targets) + columns.index_select(0, sources)
        for name, tensor in values.items():
            _put_rows(padded[name].flatten(0, 2), positions, tensor)
            if relation.index and name in tensors:
                _check_none_overwritten(view, relation, name, padded[name], positions, tensor)
    view.edges(relation.key).update(padded)


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Zeros of that `shape`, followed by the inner axes of `like`."""
    shape = (*shape, *like.shape[1:])
    if not like.is_cpu:
        return like.new_zeros(shape)
    # NumPy gets pages from the system that are zero already, where torch would write to them all.
    return torch.from_numpy(np.zeros(shape, like.numpy(force=True).dtype))


def _put_rows(table: Tensor, positions: Tensor, rows: Tensor) -> None:
    """`table[positions] = rows`."""
    if not table.is_cpu or not rows.numel():
        table[positions] = rows
        return
    # Both libraries copy short rows slowly, so each row goes as one item of raw bytes.
    row_type = f"V{rows[0].numel() * rows.element_size()}"
    items = np.ascontiguousarray(rows.numpy(force=True)).reshape(-1).view(row_type)
    table.numpy().reshape(-1).view(row_type)[positions.numpy()] = items


def _check_size(view: DenseView, relation: Relation, shape: tuple[int, ...], pair_bytes: int) -> None:
    size = math.prod(shape) * pair_bytes
    if size <= MOST_PAIR_BYTES:
        return
    num_events, num_targets, num_sources = shape
    pairs = lengths_of(view.offsets(relation.target)) * lengths_of(view.offsets(relation.source))
    raise DataError(
        f"{relation.argument}: {num_events:,} event(s) of {num_targets:,} by {num_sources:,} padded pairs "
        f"take {size / 2**30:,.1f} GiB or more, and the limit is {MOST_PAIR_BYTES >> 30} GiB. The most pairs "
        f"are in {_event_name(view, int(pairs.argmax()))}. Use smaller batches; keep fewer nodes with Nodes' "
        "cut or limit; or unset pad, for a graph that holds only the edges."
    )


def _check_none_overwritten(
    view: DenseView, relation: Relation, name: str, padded: Tensor, positions: Tensor, values: Tensor
) -> None:
    """Raises if a pair is stored twice with different values, of which one would be lost."""
    written = padded.flatten(0, 2)[positions]
    differs = (written != values) & ~(written.isnan() & values.isnan())
    if differs.any():
        position = int(positions[differs.nonzero()[0, 0]])
        event = position // (padded.shape[1] * padded.shape[2])
        raise DataError(
            f'{relation.argument}: {_event_name(view, event)} has two edges between the same nodes whose "'
            f"{name}\" differs, and a padded batch has room for one. Keep one with the edges' cut, or unset "
            "pad, for a graph."
        )


def _event_name(view: DenseView, event: int) -> str:
    entries = view.event_tensor("entry")
    return f"event {event} of a batch" if entries is None else f"entry {int(entries[event])}"


def all_pairs(source_offsets: Array, target_offsets: Array, without_loops: bool) -> Iterator[Array]:
    """Every source with every target of its event, as one or more blocks `[2, e]`."""
    targets_per_event = lengths_of(target_offsets)
    first_sources = source_offsets[:-1].repeat(targets_per_event)
    degrees = lengths_of(source_offsets).repeat(targets_per_event)

    # A block has all the pairs of its targets.
    for start, stop in parts_of_about(offsets_of(degrees), BLOCK_PAIRS):
        counts = degrees[start:stop] - without_loops
        sources = ranges(first_sources[start:stop], counts)
        targets = np.arange(start, stop).repeat(counts)
        if without_loops:
            sources += sources >= targets
        yield np.stack([sources, targets])
