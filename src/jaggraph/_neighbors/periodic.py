"""Edges to every image within a radius, in any cell. They are measured in float64."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaggraph._jit import kernel
from jaggraph._neighbors import images, lattice, limit
from jaggraph._neighbors.metric import Floats, Integers, squared_limit
from jaggraph._neighbors.search import checked_offsets
from jaggraph._offsets import Array


class Images(NamedTuple):
    """Edges grouped by centre. With a `k`: nearest first, then by neighbour, then by shift."""

    index: Integers  # type: ignore[assignment]  # [2, E] neighbours, centres
    shifts: Array  # [E, 3] in the type of the positions
    ptr: Integers  # [B + 1] edge offsets

    def where(self, stays: Array) -> "Images":
        kept = np.flatnonzero(stays)
        return Images(
            self.index.take(kept, axis=1), self.shifts.take(kept, axis=0), kept.searchsorted(self.ptr)
        )


class Crystals(NamedTuple):
    """The centres, the atoms whose images are their neighbours, and each event's cell, in float64."""

    pos: Floats  # [N, 3]
    ptr: Integers
    source: Floats  # [M, 3], which is `pos` itself within one collection
    source_ptr: Integers
    cell: Floats  # [B, 3, 3]
    pbc: Array  # [B, 3]

    @classmethod
    def of(
        cls,
        pos: Tensor,
        ptr: Integers,
        cell: Tensor,
        pbc: Tensor,
        source: tuple[Tensor, Integers] | None = None,
    ) -> "Crystals":
        ends = []
        for own, offsets in [(pos, ptr), *filter(None, [source])]:
            if own.shape[1:] != (3,) or not own.is_floating_point():
                raise ValueError(
                    f"with a cell, positions are floats [N, 3], not {own.dtype} {list(own.shape)}"
                )
            ends.append((_float64(own), checked_offsets(offsets, own)))
        events = len(ptr) - 1
        if cell.shape != (events, 3, 3) or pbc.shape != (events, 3) or len(ends[-1][1]) != len(ptr):
            raise ValueError(
                f"cell and pbc must be [{events}, 3, 3] and [{events}, 3], with a row for each event, not "
                f"{list(cell.shape)} and {list(pbc.shape)}"
            )
        return cls(*ends[0], *ends[-1], _float64(cell), pbc.numpy(force=True) != 0)

    def vectors(self, edges: Images) -> Floats:
        """From each edge's centre to its neighbour's image, and then the squared length: `[E, 4]`."""
        _vectors(self.pos, self.source, self.cell, *edges, out := np.empty((len(edges.shifts), 4)))
        return out

    def attributes(self, edges: Images, names: Sequence[str]) -> Tensor:
        """Float32 `[E, A]`: the columns of "distance" and "delta"."""
        vectors = self.vectors(edges)
        np.sqrt(vectors[:, 3], out=vectors[:, 3])
        columns = [column for name in names for column in ([0, 1, 2] if name == "delta" else [3])]
        return torch.from_numpy(vectors.astype(np.float32).take(columns, axis=1))


def _float64(tensor: Tensor) -> Floats:
    values = (tensor.float() if tensor.itemsize < 4 else tensor).numpy(force=True)
    return np.require(values, np.float64, ["C", "W"])


def find(
    crystals: Crystals,
    radius: float,
    dtype: torch.dtype,
    k: int | None = None,
    loop: bool = False,
    undirected: bool = False,
) -> Images:
    """The nearest `k` images within `radius`. `loop` adds each atom itself, with no shift, as its first."""
    pos, ptr, source, source_ptr, cell, pbc = crystals
    lattices = lattice.lattices(cell, pbc)
    reach, expected = lattice.expected(lattices, radius, np.diff(ptr), np.diff(source_ptr))
    centres = lattice.wrapped(pos, ptr, lattices)
    sources = centres if source is pos else lattice.wrapped(source, source_ptr, lattices)
    square = squared_limit(radius, torch.empty(0, dtype=torch.float64, device="cpu"))
    given = centres, sources, cell, lattices.short, lattices.steps, reach, float(radius), float(square)
    rules = int(loop) if source is pos else -1, k is not None, limit.MOST_EDGES
    # Room that is never written takes no memory. If it is too little, the first search only counts.
    room = min(int(1.25 * expected) + 32 * len(pos), limit.MOST_EDGES)
    starts = np.zeros(len(pos) + 1, np.int64)
    while True:
        counted = max(int((starts > limit.MOST_EDGES).argmax()), 1)  # centres, if the count was broken off
        try:
            limit.check_count(room, share=counted / max(len(pos), 1))
            rows = limit.empty_index(room).reshape(-1)
        except limit.TooManyEdges as error:
            raise lattice.BadEvent(int(np.diff(starts[ptr]).argmax()), str(error).rstrip(".")) from None
        shifts = np.empty((room, 3), np.float64 if dtype == torch.float64 else np.float32)
        starts[1:] = limit.MOST_EDGES
        if (count := images.search(*given, *rules, rows, shifts, starts[1:])) <= room:
            break
        room = count
    _number(starts, rows[count:])
    edges = Images(rows[: 2 * count].reshape(2, count), shifts[:count], starts[ptr])
    return edges if k is None else _nearest(crystals, edges, k, undirected)


@kernel
def _number(starts: Integers, centres: Integers) -> None:
    for centre in range(len(starts) - 1):
        for edge in range(np.uint64(starts[centre]), np.uint64(starts[centre + 1])):
            centres[edge] = centre


def _nearest(crystals: Crystals, edges: Images, k: int, undirected: bool) -> Images:
    neighbors, centres = edges.index
    starts = centres.searchsorted(np.arange(len(crystals.pos) + 1))
    stays = np.arange(len(centres)) - starts[centres] < k
    if undirected:
        # An edge's reverse stays if it comes no later than the last one that its neighbour keeps.
        lasts, squares = np.minimum(starts[:-1] + k, starts[1:])[neighbors] - 1, crystals.vectors(edges)[:, 3]
        reverse = [squares, centres, *-edges.shifts.T]
        last = [squares[lasts], neighbors[lasts], *edges.shifts[lasts].T]
        in_time = np.ones(len(centres), bool)
        for own, other in zip(reverse[::-1], last[::-1], strict=True):
            in_time = (own < other) | ((own == other) & in_time)
        is_loop = (neighbors[lasts] == centres[lasts]) & ~edges.shifts[lasts].any(axis=1)
        stays |= in_time & ~is_loop
    return edges.where(stays)


@kernel
def _vectors(
    pos: Floats, source: Floats, cell: Floats, index: Integers, shifts: Array, ptr: Integers, out: Floats
) -> None:
    for event in range(len(cell)):
        for edge in range(ptr[event], ptr[event + 1]):
            a, b, c = int(shifts[edge, 0]), int(shifts[edge, 1]), int(shifts[edge, 2])
            i, j = index[1, edge], index[0, edge]
            x = out[edge, 0] = images.along(pos, source, cell, event, i, j, a, b, c, 0)
            y = out[edge, 1] = images.along(pos, source, cell, event, i, j, a, b, c, 1)
            z = out[edge, 2] = images.along(pos, source, cell, event, i, j, a, b, c, 2)
            out[edge, 3] = x * x + y * y + z * z
