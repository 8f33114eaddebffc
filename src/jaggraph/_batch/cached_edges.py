"""Edges that are searched for before the shuffle, and travel with their events in a few bytes each.

An event's bytes are the number of edges of each centre, and then each edge's neighbour. Each number takes
one, two or four bytes, as the event's nodes need.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from jaggraph._errors import DataError
from jaggraph._jit import kernel
from jaggraph._neighbors import Connections, connect
from jaggraph._neighbors.cuts import Keep
from jaggraph._offsets import Array, lengths_of, offsets_of
from jaggraph._prepare.edges import EdgeValues
from jaggraph._prepare.flat import Flat, Ragged
from jaggraph._prepare.pipeline import with_positions
from jaggraph._prepare.program import Program
from jaggraph._settings.public import periods
from jaggraph._settings.recipe import Recipe, Relation

_SEARCHED_NODES = 1 << 13  # at a time, so that a chunk's edges never exist at full size


def searched(recipe: Recipe) -> list[Relation]:
    """The relations whose edges can travel. Those of a cell would take 13 bytes each, so they do not."""
    return [
        each for each in recipe.relations if not (each.index or each.settings.on_device or each.settings.cell)
    ]


def search(
    relation: Relation, pos: list[Tensor], ends: list[Array], keep: Keep | None, attr: list[str]
) -> Connections:
    """`pos` and `ends` have the positions and offsets of the source, and those of the target."""
    settings = relation.settings
    try:
        return connect(
            pos[1],
            ends[1],
            k=settings.k,
            radius=settings.radius,
            loop=settings.loop,
            undirected=settings.undirected,
            period=periods(settings),
            attr=attr,
            source=None if relation.source == relation.target else (pos[0], ends[0]),
            keep=keep,
        )
    except DataError:
        raise
    except ValueError as error:
        raise ValueError(f"{relation.argument}: {error}") from None


def with_edges(flat: Flat, program: Program) -> Flat:
    """`flat` with the edges of its `searched` relations."""
    whole = with_positions(flat, program)
    found = {
        (*relation.key, "found"): _packed(whole, program, relation) for relation in searched(program.recipe)
    }
    return replace(flat, edges=flat.edges | found)


def _packed(flat: Flat, program: Program, relation: Relation) -> Ragged:
    nodes, values = [flat.nodes[name] for name in relation.key[::2]], EdgeValues(program, relation, flat)
    cuts = np.flatnonzero(np.diff(nodes[1].offsets[:-1] // _SEARCHED_NODES)) + 1
    sizes, parts = [], []
    for start, stop in pairwise([0, *cuts.tolist(), len(flat)]):
        firsts = np.array([[own.offsets[start]] for own in nodes])
        ends = [own.offsets[start : stop + 1] - own.offsets[start] for own in nodes]
        pos = [
            torch.from_numpy(own.arrays["pos"][own.offsets[start] : own.offsets[stop]].copy())
            for own in nodes
        ]

        def keep(index: Array, firsts: Array = firsts) -> Array:
            return values.passing(index + firsts)

        index, offsets, _ = search(relation, pos, ends, keep if relation.cut else None, [])
        size, packed = _packed_bytes(index.numpy(), offsets, ends[0], ends[1])
        sizes.append(size)
        parts.append(packed)
    return Ragged(offsets_of(np.concatenate(sizes)), {"bytes": np.concatenate(parts)})


def unpacked(flat: Flat, relation: Relation) -> tuple[Tensor, Array] | None:
    """A batch's `edge_index` and the offsets of its edges, if they came with its events."""
    if (found := flat.edges.get((*relation.key, "found"))) is None:
        return None
    sources, targets = (flat.nodes[name].offsets for name in relation.key[::2])
    widths = _widths(sources)
    offsets = offsets_of(lengths_of(found.offsets) // widths - lengths_of(targets))
    index = np.empty((2, offsets[-1]), np.int64)
    _unpack(found.arrays["bytes"], found.offsets, widths, offsets, sources, targets, index)
    return torch.from_numpy(index), offsets


def _widths(sources: Array) -> Array:
    """The bytes that a number takes in each event, given the offsets of the nodes that it may name."""
    nodes = lengths_of(sources)
    return np.where(nodes < 1 << 8, 1, np.where(nodes < 1 << 16, 2, 4))


def _packed_bytes(index: Array, offsets: Array, sources: Array, targets: Array) -> tuple[Array, Array]:
    """Each event's number of bytes, and the bytes. The edges are grouped by centre."""
    widths = _widths(sources)
    sizes = (lengths_of(targets) + lengths_of(offsets)) * widths
    _pack(index, offsets, widths, sources, targets, out := np.empty(sizes.sum(), np.uint8))
    return sizes, out


@kernel
def _pack(index: Array, offsets: Array, widths: Array, sources: Array, targets: Array, out: Array) -> None:
    at = 0
    for event, width in enumerate(widths):
        centres = targets[event + 1] - targets[event]
        own = np.zeros(centres + offsets[event + 1] - offsets[event], np.uint32)
        for edge in range(offsets[event], offsets[event + 1]):
            own[index[1, edge] - targets[event]] += 1
            own[centres + edge - offsets[event]] = index[0, edge] - sources[event]
        # All the lowest bytes come first, then all the next, so that unpacking is plain loops.
        for byte in range(width):
            for place in range(len(own)):
                out[at + place] = (own[place] >> (8 * byte)) & 255
            at += len(own)


@kernel
def _unpack(
    packed: Array, starts: Array, widths: Array, offsets: Array, sources: Array, targets: Array, index: Array
) -> None:
    for event, width in enumerate(widths):
        own = packed[starts[event] : starts[event + 1]]
        neighbors = index[0][offsets[event] : offsets[event + 1]]
        owners = index[1][offsets[event] : offsets[event + 1]]
        first, centres = sources[event], targets[event + 1] - targets[event]
        count = centres + len(neighbors)
        lowest = own[centres:count]
        for edge in range(len(neighbors)):
            neighbors[edge] = first + lowest[edge]
        for byte in range(1, width):
            higher = own[byte * count + centres : (byte + 1) * count]
            for edge in range(len(neighbors)):
                neighbors[edge] += np.int64(higher[edge]) << (8 * byte)
        at = np.uint64(0)
        for centre in range(centres):
            degree, number = np.uint64(0), targets[event] + centre
            for byte in range(width):
                degree += np.uint64(own[byte * count + centre]) << np.uint64(8 * byte)
            for slot in range(degree):
                owners[at + np.uint64(slot)] = number
            at += degree
