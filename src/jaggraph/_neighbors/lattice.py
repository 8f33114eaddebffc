"""Each event's lattice, and where its atoms lie in it.

A cell's rows are its lattice vectors. They are first made short and nearly perpendicular, which describes the
same lattice, so that a skewed cell needs no more images than any other. Each atom is then moved into that
cell. An open axis is never wrapped, and its vector is never used.
"""

import math
from typing import NamedTuple

import numpy as np

from jaggraph._jit import kernel
from jaggraph._neighbors import limit
from jaggraph._neighbors.images import Atoms
from jaggraph._neighbors.metric import Floats, Integers
from jaggraph._offsets import Array

MOST_IMAGES = 1 << 26
FARTHEST = 1 << 22  # cells from the origin, so that float32 holds every shift exactly
_FLAT = 1e-10  # A lattice with a vector this much shorter than the cell's longest has no volume.


class BadEvent(ValueError):
    """The event with that number in the batch cannot be searched."""

    def __init__(self, event: int, reason: str) -> None:
        super().__init__(f"event {event}: {reason}")
        self.event, self.reason = int(event), reason


class Lattices(NamedTuple):
    """For each event. The rows of `short` and `dual` that are beyond its periodic axes are zero."""

    short: Floats  # [B, 3, 3] short lattice vectors
    steps: Integers  # [B, 3, 3] each of them as a whole number of each of the cell's own
    dual: Floats  # [B, 3, 3] a position times one of these says how many of that short vector it holds
    volume: Floats  # [B] or with fewer periodic axes, the area or length


def lattices(cell: Floats, pbc: Array) -> Lattices:
    for event in np.flatnonzero(~np.isfinite(cell).all(axis=(1, 2)))[:1]:
        raise BadEvent(event, "its cell has NaN or infinity. For an open axis, use zeros")
    steps = np.eye(3, dtype=np.int64) * pbc[:, :, None]
    _shorten(cell, steps)
    short = steps @ cell
    gram = short @ short.swapaxes(1, 2) + np.eye(3) * ~pbc[:, :, None]
    squares = np.einsum("bij,bij->bi", short, short)
    longest = (np.einsum("bij,bij->bi", cell, cell) * pbc).max(axis=1, keepdims=True)
    flat = (pbc & (squares <= _FLAT**2 * longest)).any(axis=1) | (np.abs(steps).max(axis=(1, 2)) > FARTHEST)
    squared_volume = np.linalg.det(gram)
    for event in np.flatnonzero(flat | (squared_volume <= 0))[:1]:
        raise BadEvent(
            event, f"its cell {cell[event].tolist()} is singular. For an open axis, set pbc to false"
        )
    return Lattices(short, steps, np.linalg.solve(gram, short), np.sqrt(squared_volume))


@kernel
def _shorten(cell: Floats, steps: Integers) -> None:
    """Takes from each vector the sum of the other two that leaves it shortest, until none gets shorter."""
    short = np.empty((3, 3))
    for event in range(len(cell)):
        for _ in range(300):
            for row in range(3):
                for axis in range(3):
                    short[row, axis] = 0
                    for own in range(3):
                        short[row, axis] += steps[event, row, own] * cell[event, own, axis]
            best, gain = (0, 0, 0), 1e-9
            for row in range(3):
                a, b, c = short[row], short[(row + 1) % 3], short[(row + 2) % 3]
                for u, v in ((_times(a, b), 0), (0, _times(a, c)), (1, 1), (1, -1), (-1, 1), (-1, -1)):
                    before = after = 0.0
                    for axis in range(3):
                        before += a[axis] ** 2
                        after += (a[axis] - u * b[axis] - v * c[axis]) ** 2
                    if before > 0 and 1 - after / before > gain:
                        best, gain = (row, u, v), 1 - after / before
            row, u, v = best
            for own in range(3):
                steps[event, row, own] -= (
                    u * steps[event, (row + 1) % 3, own] + v * steps[event, (row + 2) % 3, own]
                )
            if u == v == 0 or np.abs(steps[event, row]).max() > FARTHEST:
                break


@kernel
def _times(a: Floats, b: Floats) -> int:
    """How often `b` goes into `a`, to the nearest whole number."""
    square = b[0] ** 2 + b[1] ** 2 + b[2] ** 2
    times = (a[0] * b[0] + a[1] * b[1] + a[2] * b[2]) / square if square > 0 else 0.0
    return int(np.rint(min(max(times, -2.0 * FARTHEST), 2.0 * FARTHEST)))


def expected(each: Lattices, radius: float, centres: Integers, sources: Integers) -> tuple[Floats, float]:
    """How many short cells the radius spans, `[B, 3]`, and the edges that the volumes alone let one expect.

    It raises if those edges, or the images, are too many.
    """
    with np.errstate(all="ignore"):
        widths = np.sqrt((each.dual**2).sum(axis=2))
        axes = (periodic := widths > 0).sum(axis=1)
        reach = radius * widths + 1e-6 * periodic
        ball = np.array([0, 2, math.pi, 4 / 3 * math.pi])[axes] * radius**axes / each.volume
        # Along an open axis, other atoms may be any distance away.
        edges = centres * ball * np.where(axes == 3, sources, np.minimum(sources, 1))
        images = sources * (1 + 2 * reach).prod(axis=1)
    if edges.sum() > limit.MOST_EDGES or not images.sum() <= MOST_IMAGES:
        event = int(
            np.nan_to_num(np.maximum(edges / limit.MOST_EDGES, images / MOST_IMAGES), nan=np.inf).argmax()
        )
        raise BadEvent(
            event,
            f"a radius of {radius:g} would give it about {edges[event]:,.0f} edges to {images[event]:,.0f} "
            f"images of atoms. A batch may have {limit.MOST_EDGES:,} edges and {MOST_IMAGES:,} images. Check "
            "the units of the cell, or use a smaller radius or batch",
        )
    return reach, float(edges.sum())


def wrapped(pos: Floats, ptr: Integers, each: Lattices) -> Atoms:
    atoms = Atoms(pos, ptr, np.zeros(pos.shape, np.int64), np.empty(pos.shape))
    if (event := _wrap(*atoms, each.dual, each.steps)) >= 0:
        raise BadEvent(event, f"an atom lies over {FARTHEST:,} cells from the origin. Check its position")
    return atoms


@kernel
def _wrap(pos: Floats, ptr: Integers, moves: Integers, places: Floats, dual: Floats, steps: Integers) -> int:
    """Returns the first event with an atom that is too far away, or -1."""
    for event in range(len(dual)):
        for atom in range(ptr[event], ptr[event + 1]):
            x, y, z = pos[atom, 0], pos[atom, 1], pos[atom, 2]
            if not (np.isfinite(x) and np.isfinite(y) and np.isfinite(z)):
                places[atom] = np.nan
                continue
            for row in range(3):
                place = dual[event, row, 0] * x + dual[event, row, 1] * y + dual[event, row, 2] * z
                if not abs(place) <= FARTHEST:
                    return event
                moves[atom, row], places[atom, row] = -np.floor(place), place - np.floor(place)
            for own in range(3):
                shift = 0
                for row in range(3):
                    shift += moves[atom, row] * steps[event, row, own]
                if abs(shift) > FARTHEST:
                    return event
    return -1
