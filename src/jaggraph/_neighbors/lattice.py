"""Each event's lattice, and where its atoms lie in it.

A cell's rows are its lattice vectors. They are first made short and nearly perpendicular, which describes the
same lattice, so that a skewed cell needs no more images than any other. Each atom is then moved into that
*short cell*. An open axis is never wrapped, and its vector is never used.
"""

import math
from typing import NamedTuple

import numpy as np

from jaggraph._hashing import Integers
from jaggraph._jit import kernel
from jaggraph._neighbors import problems
from jaggraph._neighbors.metric import Floats
from jaggraph._offsets import Array

MOST_IMAGES = 1 << 26
FARTHEST = 1 << 22  # cells from the origin, so that float32 holds every shift exactly
_FLAT = 1e-10  # A lattice with a vector this much shorter than the cell's longest has no volume.
_MOST_SHORTENINGS = 300
_LEAST_GAIN = 1e-9  # A vector counts as shorter if it loses more than this share of its squared length.
_REACH_MARGIN = 1e-6  # cells, so that rounding loses no image
# The size of a ball of radius 1, by the number of periodic axes.
_UNIT_BALL = np.array([0, 2, math.pi, 4 / 3 * math.pi])


class BadEvent(ValueError):
    """The event with that number in the batch cannot be searched."""

    def __init__(self, event: int, reason: str) -> None:
        super().__init__(f"event {event}: {reason}")
        self.event = int(event)
        self.reason = reason


class Lattices(NamedTuple):
    """The short cell of each event. In `short` and `dual`, the rows of open axes are zero."""

    short: Floats  # [B, 3, 3] the short lattice vectors
    steps: Integers  # [B, 3, 3] each of them in whole vectors of the given cell: `short = steps @ cell`
    dual: Floats  # [B, 3, 3] a position times one of these says how many of that short vector it holds
    volume: Floats  # [B] or with fewer periodic axes, the area or length


class Atoms(NamedTuple):
    """A collection's atoms, and where they lie in their events' short cells."""

    pos: Floats  # [N, 3] as given
    ptr: Integers  # [B + 1]
    moves: Integers  # [N, 3] how many of each short vector bring an atom into the short cell
    fractional: Floats  # [N, 3] where it then is, from 0 to 1; NaN if its position is not finite


def short_lattices(cell: Floats, pbc: Array) -> Lattices:
    """The short form of the cells `[B, 3, 3]`, whose periodic axes are true in `pbc` `[B, 3]`."""
    not_finite = ~np.isfinite(cell).all(axis=(1, 2))
    if not_finite.any():
        raise BadEvent(int(not_finite.argmax()), "its cell has NaN or infinity. For an open axis, use zeros")

    steps = np.eye(3, dtype=np.int64) * pbc[:, :, None]
    _shorten(cell, steps)
    short = steps @ cell
    # Each open axis gets a one on the diagonal, so that the matrix can be inverted.
    gram = short @ short.swapaxes(1, 2) + np.eye(3) * ~pbc[:, :, None]

    # Shortening a singular cell ends in a vector of almost no length, or in ever larger steps.
    short_squares = np.einsum("bij,bij->bi", short, short)
    longest_square = (np.einsum("bij,bij->bi", cell, cell) * pbc).max(axis=1, keepdims=True)
    has_vanished = (pbc & (short_squares <= _FLAT**2 * longest_square)).any(axis=1)
    has_run_away = np.abs(steps).max(axis=(1, 2)) > FARTHEST
    squared_volume = np.linalg.det(gram)
    is_singular = has_vanished | has_run_away | (squared_volume <= 0)
    if is_singular.any():
        event = int(is_singular.argmax())
        raise BadEvent(
            event, f"its cell {cell[event].tolist()} is singular. For an open axis, set pbc to false"
        )
    return Lattices(short, steps, dual=np.linalg.solve(gram, short), volume=np.sqrt(squared_volume))


@kernel
def _shorten(cell: Floats, steps: Integers) -> None:
    """Change `steps` until no row of `steps @ cell` gets shorter by subtracting multiples of the others."""
    short = np.empty((3, 3))
    for event in range(len(cell)):
        for _ in range(_MOST_SHORTENINGS):
            for row in range(3):
                for axis in range(3):
                    short[row, axis] = 0
                    for vector in range(3):
                        short[row, axis] += steps[event, row, vector] * cell[event, vector, axis]

            # Among the ways to replace a vector `a` by `a - u * b - v * c`, find the one that gains most.
            best = (0, 0, 0)
            best_gain = _LEAST_GAIN
            for row in range(3):
                a = short[row]
                b = short[(row + 1) % 3]
                c = short[(row + 2) % 3]
                times_b = _nearest_multiple(a, b)
                times_c = _nearest_multiple(a, c)
                for u, v in ((times_b, 0), (0, times_c), (1, 1), (1, -1), (-1, 1), (-1, -1)):
                    before = 0.0
                    after = 0.0
                    for axis in range(3):
                        before += a[axis] ** 2
                        after += (a[axis] - u * b[axis] - v * c[axis]) ** 2
                    if before > 0 and 1 - after / before > best_gain:
                        best = (row, u, v)
                        best_gain = 1 - after / before

            row, u, v = best
            for vector in range(3):
                steps[event, row, vector] -= (
                    u * steps[event, (row + 1) % 3, vector] + v * steps[event, (row + 2) % 3, vector]
                )
            if u == v == 0 or np.abs(steps[event, row]).max() > FARTHEST:
                break


@kernel
def _nearest_multiple(a: Floats, b: Floats) -> int:
    """How often the vector `b` goes into `a`, to the nearest whole number."""
    square = b[0] ** 2 + b[1] ** 2 + b[2] ** 2
    times = (a[0] * b[0] + a[1] * b[1] + a[2] * b[2]) / square if square > 0 else 0.0
    return int(np.rint(min(max(times, -2.0 * FARTHEST), 2.0 * FARTHEST)))


def reach_and_expected_edges(
    lattices: Lattices, radius: float, centre_counts: Integers, source_counts: Integers
) -> tuple[Floats, float]:
    """How many short cells the radius spans, `[B, 3]`, and the edges that the volumes alone let one expect.

    The counts are those of each event's atoms. It raises `BadEvent` if the edges or the images are too many.
    """
    with np.errstate(all="ignore"):
        cells_per_length = np.sqrt((lattices.dual**2).sum(axis=2))
        is_periodic = cells_per_length > 0
        periodic_axes = is_periodic.sum(axis=1)
        reach = radius * cells_per_length + np.where(is_periodic, _REACH_MARGIN, 0.0)
        cells_in_ball = _UNIT_BALL[periodic_axes] * radius**periodic_axes / lattices.volume
        # Along an open axis, other atoms may be any distance away, so only one is counted.
        atoms_per_cell = np.where(periodic_axes == 3, source_counts, np.minimum(source_counts, 1))
        edges = centre_counts * cells_in_ball * atoms_per_cell
        images = source_counts * (1 + 2 * reach).prod(axis=1)

    # A number of images that is NaN is too many as well.
    if edges.sum() > problems.MOST_EDGES or not images.sum() <= MOST_IMAGES:
        share_of_limit = np.maximum(edges / problems.MOST_EDGES, images / MOST_IMAGES)
        event = int(np.nan_to_num(share_of_limit, nan=np.inf).argmax())
        raise BadEvent(
            event,
            f"a radius of {radius:g} would give it about {edges[event]:,.0f} edges to {images[event]:,.0f} "
            f"images of atoms. A batch may have {problems.MOST_EDGES:,} edges and {MOST_IMAGES:,} images. "
            "Check the units of the cell, or use a smaller radius or batch",
        )
    return reach, float(edges.sum())


def wrapped_atoms(pos: Floats, ptr: Integers, lattices: Lattices) -> Atoms:
    """The atoms at `pos` `[N, 3]`, each with the move that brings it into its event's short cell."""
    moves = np.zeros(pos.shape, np.int64)
    fractional = np.empty(pos.shape)
    bad_event = _wrap(pos, ptr, lattices.dual, lattices.steps, moves, fractional)
    if bad_event >= 0:
        raise BadEvent(bad_event, f"an atom lies over {FARTHEST:,} cells from the origin. Check its position")
    return Atoms(pos, ptr, moves, fractional)


@kernel
def _wrap(
    pos: Floats, ptr: Integers, dual: Floats, steps: Integers, moves: Integers, fractional: Floats
) -> int:
    """Fill `moves` and `fractional`. Returns the first event with an atom that is too far away, or -1."""
    for event in range(len(dual)):
        for atom in range(ptr[event], ptr[event + 1]):
            x = pos[atom, 0]
            y = pos[atom, 1]
            z = pos[atom, 2]
            if not (np.isfinite(x) and np.isfinite(y) and np.isfinite(z)):
                fractional[atom] = np.nan
                continue
            for row in range(3):
                coordinate = dual[event, row, 0] * x + dual[event, row, 1] * y + dual[event, row, 2] * z
                if not abs(coordinate) <= FARTHEST:
                    return event
                whole_cells = np.floor(coordinate)
                moves[atom, row] = -whole_cells
                fractional[atom, row] = coordinate - whole_cells
            # The move must also be small enough in the vectors of the given cell.
            for vector in range(3):
                shift = 0
                for row in range(3):
                    shift += moves[atom, row] * steps[event, row, vector]
                if abs(shift) > FARTHEST:
                    return event
    return -1
