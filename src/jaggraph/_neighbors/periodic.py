"""Edges to every image within a radius, in any cell.

The ordinary radius search finds the images near each atom, with a little to spare. Each of those is then
measured in float64 as `pos[neighbour] - pos[centre] + shift @ cell`, which decides and orders the edges.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaggraph._jit import inline, kernel
from jaggraph._neighbors import lattice, uncapped
from jaggraph._neighbors.limit import TooManyEdges
from jaggraph._neighbors.metric import Floats, Integers, squared_limit
from jaggraph._neighbors.search import checked_offsets, plan
from jaggraph._offsets import Array


class Images(NamedTuple):
    """Edges grouped by centre: nearest first, then by neighbour, then by each number of the shift."""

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
    lattice.refuse_dense(lattices, radius, np.diff(ptr), np.diff(source_ptr))
    centres, images = (
        lattice.moved(pos, ptr, lattices, None),
        lattice.moved(source, source_ptr, lattices, radius),
    )
    index = _candidates(centres, images, radius, max(map(_largest, (pos, source, cell))))
    shifts = np.empty((index.shape[1], 3), np.float64 if dtype == torch.float64 else np.float32)
    limit, offsets = squared_limit(radius, torch.empty(0, dtype=torch.float64)), np.zeros_like(ptr)
    own = (int(loop) if source is pos else -1), limit
    _measure(
        pos, ptr, source, cell, centres.shifts, images.shifts, images.atoms, *own, index, shifts, offsets
    )
    # The second row moves up to the first, so that the index is contiguous without a copy.
    rows, count = index.reshape(-1), offsets[-1]
    rows[count : 2 * count] = index[1, :count]
    edges = Images(rows[: 2 * count].reshape(2, count), shifts[:count], offsets)
    return edges if k is None else _nearest(crystals, edges, k, undirected)


def _largest(values: Floats) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _candidates(centres: lattice.Moved, images: lattice.Moved, radius: float, largest: float) -> Integers:
    """Images and centres `[2, E]`, among which are all edges. Float32 serves if its margin is small."""
    extent = max(_largest(centres.pos), 0) + 2 * radius
    dtype = np.float32 if 1e-15 < extent < min(1000 * radius, 1e15) else np.float64
    margin = 16 * (extent * float(np.finfo(dtype).eps) + largest * lattice.ROUNDING)
    pos, source = (torch.from_numpy(each.pos.astype(dtype, copy=False)) for each in (centres, images))
    search = plan(
        pos, centres.ptr, k=None, radius=radius + margin, loop=False, period=None, source=(source, images.ptr)
    )
    try:
        return uncapped.find(search)[0].numpy()
    except TooManyEdges as error:
        raise lattice.BadEvent(
            int((np.diff(centres.ptr) * np.diff(images.ptr)).argmax()), str(error).rstrip(".")
        ) from None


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


@inline
def _along(
    pos: Floats, source: Floats, cell: Floats, event: int, i: Any, j: Any, a: int, b: int, c: int, axis: int
) -> float:
    """One coordinate of an edge's vector. That of the reverse edge is exactly its negative."""
    shift = a * cell[event, 0, axis] + b * cell[event, 1, axis] + c * cell[event, 2, axis]
    return (source[j, axis] - pos[i, axis]) + shift  # type: ignore[no-any-return]


@kernel
def _measure(
    pos: Floats,
    ptr: Integers,
    source: Floats,
    cell: Floats,
    centre_shifts: Array,
    image_shifts: Array,
    atoms: Integers,
    loop: int,
    limit: float,
    index: Integers,
    shifts: Array,
    offsets: Integers,
) -> None:
    """Makes the candidates in `index` edges, in place. `loop` is -1 between two collections.

    The candidates are nearly in order, so each is sorted in among those before it.
    """
    read = written = np.uint64(0)
    squares, found = np.empty(64), np.empty((64, 4), np.int32)
    for event in range(len(cell)):
        for centre in range(ptr[event], ptr[event + 1]):
            i, end, count = np.uint64(centre), read, 0
            while end < index.shape[1] and index[1, end] == centre:
                end += np.uint64(1)
            if end - read > len(squares):
                squares, found = np.empty(2 * int(end - read)), np.empty((2 * int(end - read), 4), np.int32)
            for candidate in range(read, end):
                image = np.uint64(index[0, candidate])
                j = np.uint64(atoms[image])
                a = image_shifts[image, 0] - centre_shifts[i, 0]
                b = image_shifts[image, 1] - centre_shifts[i, 1]
                c = image_shifts[image, 2] - centre_shifts[i, 2]
                x = _along(pos, source, cell, event, i, j, a, b, c, 0)
                y = _along(pos, source, cell, event, i, j, a, b, c, 1)
                z = _along(pos, source, cell, event, i, j, a, b, c, 2)
                square = x * x + y * y + z * z
                is_itself = loop >= 0 and i == j and a == 0 and b == 0 and c == 0
                if not square <= limit or (is_itself and not loop):
                    continue
                square, place = -1.0 if is_itself else square, np.uint64(count)
                while place > 0:
                    before = place - np.uint64(1)
                    if squares[before] < square or (
                        squares[before] == square
                        and (found[before, 0], found[before, 1], found[before, 2], found[before, 3])
                        < (np.int32(j), np.int32(a), np.int32(b), np.int32(c))
                    ):
                        break
                    squares[place] = squares[before]
                    for column in range(4):
                        found[place, column] = found[before, column]
                    place = before
                squares[place], count = square, count + 1
                found[place, 0], found[place, 1], found[place, 2], found[place, 3] = j, a, b, c
            for edge in range(np.uint64(count)):
                index[0, written], index[1, written] = found[edge, 0], centre
                for axis in range(3):
                    shifts[written, axis] = found[edge, axis + 1]
                written += np.uint64(1)
            read = end
        offsets[event + 1] = written


@kernel
def _vectors(
    pos: Floats, source: Floats, cell: Floats, index: Integers, shifts: Array, ptr: Integers, out: Floats
) -> None:
    for event in range(len(cell)):
        for edge in range(ptr[event], ptr[event + 1]):
            a, b, c = int(shifts[edge, 0]), int(shifts[edge, 1]), int(shifts[edge, 2])
            x = out[edge, 0] = _along(pos, source, cell, event, index[1, edge], index[0, edge], a, b, c, 0)
            y = out[edge, 1] = _along(pos, source, cell, event, index[1, edge], index[0, edge], a, b, c, 1)
            z = out[edge, 2] = _along(pos, source, cell, event, index[1, edge], index[0, edge], a, b, c, 2)
            out[edge, 3] = x * x + y * y + z * z
