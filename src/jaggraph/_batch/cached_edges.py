"""Edges that are searched for before the shuffle, so that the cache can keep them with their events.

They take a few bytes each. An event's bytes are the number of edges of each centre, and then each edge's
neighbour. Each number takes one, two or four bytes, as the event's nodes need.
"""

from dataclasses import replace

import numpy as np
import torch

from jaggraph._batch.edges import KnownEdges, points_in, search
from jaggraph._jit import kernel
from jaggraph._neighbors import Connections
from jaggraph._offsets import Array, lengths_of, offsets_of, parts_of_about
from jaggraph._prepare.edges import EdgeValues
from jaggraph._prepare.flat import EdgePart, Flat, Ragged
from jaggraph._prepare.program import Program
from jaggraph._settings.recipe import Recipe, Relation

_SEARCHED_NODES = 1 << 13  # at a time, so that a chunk's edges never exist at full size


def cacheable_relations(recipe: Recipe) -> list[Relation]:
    """The relations whose edges are cached."""
    relations = []
    for relation in recipe.relations:
        # Those of a cell would take 13 bytes each. And all pairs go into a dense batch without a search.
        is_not_worth_it = relation.settings.cell or (
            recipe.pads and relation.joins_all_pairs and not relation.cut
        )
        if not (relation.index or relation.settings.on_device or is_not_worth_it):
            relations.append(relation)
    return relations


def with_edges(flat: Flat, program: Program) -> Flat:
    """`flat` with the edges of its `cacheable_relations`."""
    positioned = program.with_positions(flat)
    edges = dict(flat.edges)
    for relation in cacheable_relations(program.recipe):
        edges[EdgePart(relation.key, "found")] = _search_and_pack(positioned, program, relation)
    return replace(flat, edges=edges)


def _search_and_pack(flat: Flat, program: Program, relation: Relation) -> Ragged:
    """The bytes of each event's edges."""
    values = EdgeValues(program, relation, flat)
    all_sources = flat.nodes[relation.source]
    all_targets = flat.nodes[relation.target]

    sizes = []
    parts = []
    for start, stop in parts_of_about(all_targets.offsets, _SEARCHED_NODES):
        sources, targets = points_in(flat.between(start, stop), relation)
        # The search numbers nodes from this part's first event, and the cut from the flat's.
        first_nodes = np.array([[all_sources.offsets[start]], [all_targets.offsets[start]]])

        def keep(index: Array, _: object, distances: Array | None, first_nodes: Array = first_nodes) -> Array:
            return values.passing(index + first_nodes, None, distances)

        edges = search(relation, sources, targets, keep if relation.cut else None, attr=[])
        size, packed = _packed_bytes(edges.index.numpy(), edges.ptr, sources.offsets, targets.offsets)
        sizes.append(size)
        parts.append(packed)
    return Ragged(offsets_of(np.concatenate(sizes)), {"bytes": np.concatenate(parts)})


def cached_edges(flat: Flat, relation: Relation) -> KnownEdges | None:
    """A batch's edges, if they came with its events."""
    packed = flat.edges.get(EdgePart(relation.key, "found"))
    if packed is None:
        return None
    sources = flat.nodes[relation.source].offsets
    targets = flat.nodes[relation.target].offsets
    widths = _widths(sources)
    offsets = offsets_of(lengths_of(packed.offsets) // widths - lengths_of(targets))
    index = np.empty((2, offsets[-1]), np.int64)
    _unpack(packed.arrays["bytes"], packed.offsets, widths, offsets, sources, targets, index)
    return KnownEdges(Connections(torch.from_numpy(index), offsets, None), tensors={})


def _widths(sources: Array) -> Array:
    """The bytes that a number takes in each event, given the offsets of the nodes that it may name."""
    nodes = lengths_of(sources)
    return np.where(nodes < 1 << 8, 1, np.where(nodes < 1 << 16, 2, 4))


def _packed_bytes(index: Array, offsets: Array, sources: Array, targets: Array) -> tuple[Array, Array]:
    """Each event's number of bytes, and the bytes. The edges are grouped by centre."""
    widths = _widths(sources)
    sizes = (lengths_of(targets) + lengths_of(offsets)) * widths
    packed = np.empty(sizes.sum(), np.uint8)
    _pack(index, offsets, widths, sources, targets, packed)
    return sizes, packed


@kernel
def _pack(index: Array, offsets: Array, widths: Array, sources: Array, targets: Array, out: Array) -> None:
    at = 0
    for event, width in enumerate(widths):
        centres = targets[event + 1] - targets[event]
        numbers = np.zeros(centres + offsets[event + 1] - offsets[event], np.uint32)
        for edge in range(offsets[event], offsets[event + 1]):
            numbers[index[1, edge] - targets[event]] += 1
            numbers[centres + edge - offsets[event]] = index[0, edge] - sources[event]
        # All the lowest bytes come first, then all the next, so that unpacking is plain loops.
        for byte in range(width):
            for place in range(len(numbers)):
                out[at + place] = (numbers[place] >> (8 * byte)) & 255
            at += len(numbers)


@kernel
def _unpack(
    packed: Array, starts: Array, widths: Array, offsets: Array, sources: Array, targets: Array, index: Array
) -> None:
    for event, width in enumerate(widths):
        event_bytes = packed[starts[event] : starts[event + 1]]
        neighbors = index[0][offsets[event] : offsets[event + 1]]
        edge_centres = index[1][offsets[event] : offsets[event + 1]]
        first = sources[event]
        centres = targets[event + 1] - targets[event]
        count = centres + len(neighbors)
        lowest = event_bytes[centres:count]
        for edge in range(len(neighbors)):
            neighbors[edge] = first + lowest[edge]
        for byte in range(1, width):
            higher = event_bytes[byte * count + centres : (byte + 1) * count]
            for edge in range(len(neighbors)):
                neighbors[edge] += np.int64(higher[edge]) << (8 * byte)
        at = np.uint64(0)
        for centre in range(centres):
            degree = np.uint64(0)
            number = targets[event] + centre
            for byte in range(width):
                degree += np.uint64(event_bytes[byte * count + centre]) << np.uint64(8 * byte)
            for slot in range(degree):
                edge_centres[at + np.uint64(slot)] = number
            at += degree
