"""Edges to every image within a radius, in any cell. They are measured in float64.

`lattice` prepares the cells and the atoms, and `images` searches. This module checks the input, makes room
for the edges, and keeps the nearest `k`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaggraph._hashing import Integers
from jaggraph._jit import kernel
from jaggraph._neighbors import images, lattice, problems
from jaggraph._neighbors.attributes import attribute_columns
from jaggraph._neighbors.metric import Floats, squared_limit
from jaggraph._offsets import Array

# The first search has room for this many times the expected edges, and for so many more for each centre.
_ROOM_FACTOR = 1.25
_SPARE_EDGES_PER_CENTRE = 32


class PeriodicEdges(NamedTuple):
    """Edges grouped by centre. With a `k`: nearest first, then by neighbour, then by shift."""

    index: Integers  # type: ignore[assignment]  # [2, E] neighbours, centres
    shifts: Array  # [E, 3] in the type of the positions
    ptr: Integers  # [B + 1] edge offsets

    def where(self, stays: Array) -> "PeriodicEdges":
        """The edges for which `stays` `[E]` is true."""
        kept = np.flatnonzero(stays)
        return PeriodicEdges(
            self.index.take(kept, axis=1), self.shifts.take(kept, axis=0), kept.searchsorted(self.ptr)
        )


class Crystals(NamedTuple):
    """The centres, the atoms whose images are their neighbours, and each event's cell, in float64."""

    pos: Floats  # [N, 3]
    ptr: Integers  # [B + 1]
    source: Floats  # [M, 3], which is `pos` itself within one collection
    source_ptr: Integers  # [B + 1]
    cell: Floats  # [B, 3, 3]
    pbc: Array  # bool [B, 3]

    @classmethod
    def of(
        cls,
        pos: Tensor,
        ptr: Integers,
        cell: Tensor,
        pbc: Tensor,
        source: tuple[Tensor, Integers] | None = None,
    ) -> "Crystals":
        """The tensors as checked arrays. `source` has the positions and offsets of another collection."""
        centres, centre_ptr = _checked_atoms(pos, ptr)
        if source is None:
            sources = centres
            source_ptr = centre_ptr
        else:
            sources, source_ptr = _checked_atoms(*source)
        events = len(ptr) - 1
        if cell.shape != (events, 3, 3) or pbc.shape != (events, 3) or len(source_ptr) != len(ptr):
            raise ValueError(
                f"cell and pbc must be [{events}, 3, 3] and [{events}, 3], with a row for each event, not "
                f"{list(cell.shape)} and {list(pbc.shape)}"
            )
        return cls(centres, centre_ptr, sources, source_ptr, _float64(cell), pbc.numpy(force=True) != 0)

    def measure(self, edges: PeriodicEdges) -> Floats:
        """`[E, 4]`: the vector from each edge's centre to its neighbour's image, and its squared length."""
        out = np.empty((len(edges.shifts), 4))
        _measure(self.pos, self.source, self.cell, edges.index, edges.shifts, edges.ptr, out)
        return out

    def attributes(self, edges: PeriodicEdges, attr: Sequence[str]) -> Tensor:
        """Float32 `[E, A]`: the columns of "distance" and "delta", in the order of `attr`."""
        values = self.measure(edges)
        np.sqrt(values[:, 3], out=values[:, 3])
        columns = attribute_columns(attr, width=3)
        return torch.from_numpy(values.astype(np.float32).take(columns, axis=1))


def _checked_atoms(pos: Tensor, ptr: Integers) -> tuple[Floats, Integers]:
    if pos.shape[1:] != (3,) or not pos.is_floating_point():
        raise ValueError(f"with a cell, positions are floats [N, 3], not {pos.dtype} {list(pos.shape)}")
    return _float64(pos), problems.checked_offsets(ptr, pos)


def _float64(tensor: Tensor) -> Floats:
    """The values as a contiguous and writable array on the host."""
    if tensor.itemsize < 4:
        # NumPy has no bfloat16.
        tensor = tensor.float()
    return np.require(tensor.numpy(force=True), np.float64, ["C", "W"])


def find(
    crystals: Crystals,
    radius: float,
    dtype: torch.dtype,
    k: int | None = None,
    loop: bool = False,
    undirected: bool = False,
) -> PeriodicEdges:
    """The nearest `k` images within `radius`. `loop` adds each atom itself, with no shift, as its first.

    The shifts are float64 if `dtype`, the type of the given positions, is, and otherwise float32.
    """
    shift_type = np.float64 if dtype == torch.float64 else np.float32
    edges = _within_radius(crystals, radius, shift_type, loop, nearest_first=k is not None)
    if k is None:
        return edges
    return _nearest(crystals, edges, k, undirected)


def _within_radius(
    crystals: Crystals, radius: float, shift_type: type, loop: bool, nearest_first: bool
) -> PeriodicEdges:
    """The edges to all images within `radius`."""
    pos, ptr, source, source_ptr, cell, pbc = crystals
    lattices = lattice.short_lattices(cell, pbc)
    reach, expected_edges = lattice.reach_and_expected_edges(
        lattices, radius, np.diff(ptr), np.diff(source_ptr)
    )
    centres = lattice.wrapped_atoms(pos, ptr, lattices)
    if source is pos:
        sources = centres
        loop_rule = images.WITH_LOOP if loop else images.WITHOUT_LOOP
    else:
        sources = lattice.wrapped_atoms(source, source_ptr, lattices)
        loop_rule = images.TWO_COLLECTIONS
    squared_radius = squared_limit(radius, torch.empty(0, dtype=torch.float64, device="cpu"))

    # Room that is never written takes no memory. If it is too little, the first search only counts.
    room = min(int(_ROOM_FACTOR * expected_edges) + _SPARE_EDGES_PER_CENTRE * len(pos), problems.MOST_EDGES)
    starts = np.zeros(len(pos) + 1, np.int64)  # the offsets of each centre's edges
    while True:
        flat_index = _flat_index(room, starts, ptr)
        shifts: Array = np.empty((room, 3), shift_type)
        # If the count is broken off, the centres after that point then seem to have no edges.
        starts[1:] = problems.MOST_EDGES
        edge_count = images.search(
            centres,
            sources,
            cell,
            lattices.short,
            lattices.steps,
            reach,
            float(radius),
            squared_radius,
            loop_rule,
            nearest_first,
            problems.MOST_EDGES,
            flat_index,
            shifts,
            starts[1:],
        )
        if edge_count <= room:
            break
        room = edge_count

    # The centres go right after the neighbours, so that the index is contiguous without a copy.
    _write_centres(starts, flat_index[edge_count:])
    index = flat_index[: 2 * edge_count].reshape(2, edge_count)
    return PeriodicEdges(index, shifts[:edge_count], starts[ptr])


def _flat_index(room: int, starts: Integers, ptr: Integers) -> Integers:
    """An unfilled `[2 * room]`. If that is too much, `BadEvent` names the largest event in `starts`."""
    # A count that passed the limit was broken off at that centre, so the error estimates the total.
    counted_centres = max(int((starts > problems.MOST_EDGES).argmax()), 1)
    centre_count = max(len(starts) - 1, 1)
    try:
        problems.check_edge_count(room, share=counted_centres / centre_count)
        return problems.empty_index(room).reshape(-1)
    except problems.TooManyEdges as error:
        largest_event = int(np.diff(starts[ptr]).argmax())
        raise lattice.BadEvent(largest_event, str(error).rstrip(".")) from None


@kernel
def _write_centres(starts: Integers, centres: Integers) -> None:
    """Write each edge's centre, given the offsets `[N + 1]` of the centres' edges."""
    for centre in range(len(starts) - 1):
        for edge in range(np.uint64(starts[centre]), np.uint64(starts[centre + 1])):
            centres[edge] = centre


def _nearest(crystals: Crystals, edges: PeriodicEdges, k: int, undirected: bool) -> PeriodicEdges:
    """Each centre's first `k` of the sorted `edges`, and with `undirected` the reverses of those too."""
    centres = edges.index[1]
    starts = centres.searchsorted(np.arange(len(crystals.pos) + 1))
    rank = np.arange(len(centres)) - starts[centres]
    stays = rank < k
    if undirected:
        last_kept = np.minimum(starts[:-1] + k, starts[1:]) - 1
        stays |= _reverse_is_kept(crystals, edges, last_kept)
    return edges.where(stays)


def _reverse_is_kept(crystals: Crystals, edges: PeriodicEdges, last_kept: Integers) -> Array:
    """For each edge, whether its reverse stays. `last_kept` `[N]` is the last edge that each atom keeps.

    The reverse is an edge of the neighbour, with the same length and the opposite shift. So it need not be
    looked up: it stays if it sorts no later than the last edge that the neighbour keeps.
    """
    neighbors, centres = edges.index
    squares = crystals.measure(edges)[:, 3]
    last = last_kept[neighbors]
    reverse_key = [squares, centres, *(-edges.shifts).T]
    last_key = [squares[last], neighbors[last], *edges.shifts[last].T]

    # Compare the keys as tuples, from their least significant part up.
    sorts_no_later = np.ones(len(centres), bool)
    for reverse_part, last_part in zip(reversed(reverse_key), reversed(last_key), strict=True):
        sorts_no_later = (reverse_part < last_part) | ((reverse_part == last_part) & sorts_no_later)
    # A loop is first whatever its key, so an atom whose last edge is its loop keeps no other.
    keeps_only_loop = (neighbors[last] == centres[last]) & ~edges.shifts[last].any(axis=1)
    is_kept: Array = sorts_no_later & ~keeps_only_loop
    return is_kept


@kernel
def _measure(
    pos: Floats, source: Floats, cell: Floats, index: Integers, shifts: Array, ptr: Integers, out: Floats
) -> None:
    """Fill `out` `[E, 4]` for `Crystals.measure`."""
    for event in range(len(cell)):
        for edge in range(ptr[event], ptr[event + 1]):
            a = int(shifts[edge, 0])
            b = int(shifts[edge, 1])
            c = int(shifts[edge, 2])
            centre = index[1, edge]
            neighbor = index[0, edge]
            x = images.edge_coordinate(pos, source, cell, event, centre, neighbor, a, b, c, 0)
            out[edge, 0] = x
            y = images.edge_coordinate(pos, source, cell, event, centre, neighbor, a, b, c, 1)
            out[edge, 1] = y
            z = images.edge_coordinate(pos, source, cell, event, centre, neighbor, a, b, c, 2)
            out[edge, 2] = z
            out[edge, 3] = x * x + y * y + z * z
