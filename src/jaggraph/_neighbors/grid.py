"""Sorts each event's candidates into cells, so that all within a radius of a centre are in adjacent cells.

A grid has three axes, and each wraps around: after its last cell comes its first. That is what a periodic
coordinate needs. For any other it bounds the number of cells, however far out a point lies, at the price
of some candidates that are not near. The grid only narrows the search and never decides a distance.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaggraph._jit import kernel
from jaggraph._neighbors.metric import Floats, Integers
from jaggraph._neighbors.search import Search
from jaggraph._offsets import offsets_of

# An event with no more candidates than this is one cell, as measuring them all is quicker.
ONE_CELL = 512
# Candidates are read this many at a time, so the arrays end in as much padding.
LANES = 16
# Up to this many cells from the origin, float64 places a point to well within the cells' margin of 1%.
FARTHEST = 2.0**40


class Grid(NamedTuple):
    """The cells of all events, numbered through the batch. Within an event the first axis runs fastest."""

    points: Floats  # [D, M + LANES] the candidates' positions, cell by cell
    nodes: NDArray[np.uint32]  # [M + LANES] their numbers
    bounds: Integers  # [cells + 1] where each cell starts in those two
    shapes: Integers  # [B, 3] the number of cells along each axis
    first_cells: Integers  # [B + 1]


class Centres(NamedTuple):
    """Some centres of a search, in the order in which they are visited: event by event."""

    numbers: Integers  # [n]
    pos: Floats  # [n, D]
    cells: Integers  # [n]
    degree: Integers  # [n] their edges, the loop included

    def take(self, rows: NDArray[Any]) -> "Centres":
        return Centres._make(each.take(rows, axis=0) for each in self)


def build(search: Search, pos: Floats, source: Floats) -> tuple[Grid, Integers]:
    """The grid of the candidates `source`, and the cell of each centre of `pos`. Both are folded."""
    events, source_ptr = len(search.degree), search.source_ptr
    shapes, columns = np.ones((events, 3), np.int64), np.zeros((events, 3), np.int64)
    origins, scales = np.zeros((2, events, 3))
    if search.limit is not None and search.limit < math.inf:
        for event in np.flatnonzero(np.diff(source_ptr) > ONE_CELL):
            points = source[source_ptr[event] : source_ptr[event + 1]]
            for axis, values in enumerate(_axes(points, search.limit, search.period)):
                shapes[event, axis], columns[event, axis], origins[event, axis], scales[event, axis] = values
    first_cells = offsets_of(shapes.prod(axis=1))
    axes = shapes, columns, origins, scales
    cells = _locate(pos, search.ptr, first_cells, *axes)
    source_cells = cells if search.same else _locate(source, source_ptr, first_cells, *axes)
    nodes, bounds = _sort_by_cell(source_cells, source_ptr, first_cells)
    return Grid(_columns(source, nodes), nodes, bounds, shapes, first_cells), cells


def _axes(points: Floats, limit: float, period: Floats) -> list[tuple[int, int, float, float]]:
    """For up to three columns of `points` `[m, D]`: cells, column, origin, and cells per unit length."""
    real = np.finfo(points.dtype)
    sample = np.sort(np.nan_to_num(points[:: len(points) // 256 + 1], posinf=0, neginf=0), axis=0)
    # Quantiles, since one stray point must not decide the layout.
    lows, middles, highs = sample[[len(sample) // 50, len(sample) // 2, -1 - len(sample) // 50]].tolist()
    widths, counts = [], []
    for low, high, turn in zip(lows, highs, period.tolist(), strict=True):
        spread = turn if turn < math.inf else 4 * min(high / 2 - low / 2, 1e300)
        # A computed distance may be short of the true one by rounding, and by squares that underflow.
        slack = 2 * math.sqrt(real.tiny) + (4 * float(real.eps) * turn if turn < math.inf else spread / 2**30)
        widths.append(1.01 * math.sqrt(limit) + slack)
        counts.append(int(min(spread / widths[-1], len(points))))
    # With fewer than four cells along an axis, every cell would be adjacent to every other.
    best = sorted((column for column, count in enumerate(counts) if count > 3), key=counts.__getitem__)[-3:]
    while math.prod(counts[column] for column in best) > max(4 * len(points), 8**3):
        counts[max(best, key=counts.__getitem__)] //= 2
    return [
        (counts[column], column, 0.0, counts[column] / float(period[column]))
        if period[column] < math.inf
        else (counts[column], column, middles[column], 1 / widths[column])
        for column in reversed(best)
    ]


@kernel
def _locate(
    pos: Floats,
    ptr: Integers,
    first_cells: Integers,
    shapes: Integers,
    columns: Integers,
    origins: Floats,
    scales: Floats,
) -> Integers:
    """The cell of each point, `[N]`."""
    cells = np.empty(len(pos), np.int64)
    for event in range(len(shapes)):
        for node in range(ptr[event], ptr[event + 1]):
            cells[np.uint64(node)] = first_cells[event]
        stride = 1
        for axis in range(3):
            count, column = shapes[event, axis], columns[event, axis]
            for node in range(ptr[event], ptr[event + 1] if count > 1 else 0):
                place = (pos[np.uint64(node), column] - origins[event, axis]) * scales[event, axis]
                place = min(place, FARTHEST) if place > -FARTHEST else -FARTHEST  # NaN too
                # The remainder is exact in float64, and several times quicker than that of integers.
                place = np.floor(place)
                cells[np.uint64(node)] += stride * int(place - count * np.floor(place / count))
            stride *= count
    return cells


@kernel
def _sort_by_cell(
    cells: Integers, ptr: Integers, first_cells: Integers
) -> tuple[NDArray[np.uint32], Integers]:
    """The grid's `nodes` and `bounds`, by a counting sort of each event that has several cells."""
    nodes, bounds = np.zeros(len(cells) + LANES, np.uint32), np.zeros(first_cells[-1] + 1, np.int64)
    for event in range(len(ptr) - 1):
        start, stop, first, end = ptr[event], ptr[event + 1], first_cells[event], first_cells[event + 1]
        if end - first == 1:
            bounds[end] = stop
            for node in range(start, stop):
                nodes[np.uint64(node)] = node
            continue
        for node in range(start, stop):
            bounds[cells[node] + 1] += 1
        # Each cell's upper bound starts as its lower one, and rises as the cell is filled.
        slot = start
        for cell in range(first, end):
            bounds[cell + 1], slot = slot, slot + bounds[cell + 1]
        for node in range(start, stop):
            nodes[bounds[cells[node] + 1]] = node
            bounds[cells[node] + 1] += 1
    return nodes, bounds


@kernel
def _columns(source: Floats, nodes: NDArray[np.uint32]) -> Floats:
    """The grid's `points`."""
    points = np.zeros((source.shape[1], len(nodes)), source.dtype)
    for column in range(source.shape[1]):
        for slot in range(len(source)):
            points[column, slot] = source[nodes[slot], column]
    return points
