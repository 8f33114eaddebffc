"""Sorts each event's candidates into cells, so that all within a radius of a centre are in adjacent cells.

A grid has three axes, and each wraps around: after its last cell comes its first. That is what a periodic
coordinate needs. For any other it bounds the number of cells, however far out a point lies, at the price
of some candidates that are not near. The grid only narrows the search and never decides a distance.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaggraph._hashing import Integers
from jaggraph._jit import kernel
from jaggraph._neighbors.metric import Floats
from jaggraph._neighbors.problems import SearchProblem
from jaggraph._offsets import offsets_of

# An event with no more candidates than this is one cell, as measuring them all is quicker.
ONE_CELL = 512
# Candidates are read this many at a time, so the arrays end in as much padding.
LANES = 16
# Cells are this much wider than the radius.
_MARGIN = 1.01
# Up to this many cells from the origin, float64 places a point to well within that margin.
_FARTHEST_CELL = 2.0**40
# With fewer cells along an axis, every cell would be adjacent to every other.
_FEWEST_CELLS = 4
# The layout is chosen from at most so many of an event's candidates.
_SAMPLE_SIZE = 256


class Grid(NamedTuple):
    """The cells of all events, numbered through the batch. Within an event the first axis runs fastest."""

    points: Floats  # [D, M + LANES] the candidates' positions, cell by cell
    nodes: NDArray[np.uint32]  # [M + LANES] their numbers
    cell_ptr: Integers  # [cells + 1] where each cell starts in those two
    shapes: Integers  # [B, 3] the number of cells along each axis
    first_cells: Integers  # [B + 1] each event's first cell


class Centres(NamedTuple):
    """Some centres of a search, in the order in which they are visited: event by event."""

    nodes: Integers  # [n] their numbers
    pos: Floats  # [n, D]
    cells: Integers  # [n]
    degree: Integers  # [n] their edges, the loop included

    def take(self, rows: NDArray[Any]) -> "Centres":
        """A copy with those rows."""
        return Centres._make(field.take(rows, axis=0) for field in self)


class _GridAxis(NamedTuple):
    """One axis of an event's grid. A point's cell is `floor((pos[column] - origin) * scale) % cell_count`."""

    cell_count: int
    column: int
    origin: float
    scale: float  # cells per unit of length


def build(problem: SearchProblem, pos: Floats, source: Floats) -> tuple[Grid, Integers]:
    """The grid of the candidates `source`, and the cell of each centre of `pos`. Both are folded."""
    event_count = len(problem.degree)
    source_ptr = problem.source_ptr
    # The fields of `_GridAxis` for each event and axis. An axis that is not used has one cell.
    shapes = np.ones((event_count, 3), np.int64)
    columns = np.zeros((event_count, 3), np.int64)
    origins = np.zeros((event_count, 3))
    scales = np.zeros((event_count, 3))
    if problem.squared_radius is not None and problem.squared_radius < math.inf:
        for event in np.flatnonzero(np.diff(source_ptr) > ONE_CELL):
            points = source[source_ptr[event] : source_ptr[event + 1]]
            for number, axis in enumerate(_choose_axes(points, problem.squared_radius, problem.period)):
                shapes[event, number] = axis.cell_count
                columns[event, number] = axis.column
                origins[event, number] = axis.origin
                scales[event, number] = axis.scale
    first_cells = offsets_of(shapes.prod(axis=1))

    centre_cells = _locate(pos, problem.ptr, first_cells, shapes, columns, origins, scales)
    if problem.same_nodes:
        source_cells = centre_cells
    else:
        source_cells = _locate(source, source_ptr, first_cells, shapes, columns, origins, scales)
    nodes, cell_ptr = _sort_by_cell(source_cells, source_ptr, first_cells)
    return Grid(_gather_columns(source, nodes), nodes, cell_ptr, shapes, first_cells), centre_cells


def _choose_axes(points: Floats, squared_radius: float, period: Floats) -> list[_GridAxis]:
    """Up to three axes for one event's `points` `[m, D]`, along the columns that have room for most cells."""
    sample = points[:: len(points) // _SAMPLE_SIZE + 1]
    sample = np.sort(np.nan_to_num(sample, posinf=0, neginf=0), axis=0)
    # The quantiles at 2%, 50% and 98%, since one stray point must not decide the layout.
    tail = len(sample) // 50
    lows, medians, highs = sample[[tail, len(sample) // 2, -1 - tail]].tolist()
    column_periods = period.tolist()

    float_info = np.finfo(points.dtype)
    cell_widths = []
    cell_counts = []
    for low, high, column_period in zip(lows, highs, column_periods, strict=True):
        # A computed distance may be short of the true one by rounding, and by squares that underflow.
        if column_period < math.inf:
            extent = column_period
            rounding = 4 * float(float_info.eps) * column_period
        else:
            # Twice the range of the quantiles, in steps that cannot overflow.
            extent = 4 * min(high / 2 - low / 2, 1e300)
            rounding = extent / 2**30
        underflow = 2 * math.sqrt(float_info.tiny)
        cell_width = _MARGIN * math.sqrt(squared_radius) + (underflow + rounding)
        cell_widths.append(cell_width)
        cell_counts.append(int(min(extent / cell_width, len(points))))

    usable = [column for column, count in enumerate(cell_counts) if count >= _FEWEST_CELLS]
    chosen = sorted(usable, key=lambda column: cell_counts[column])[-3:]
    most_cells = max(4 * len(points), 8**3)
    while math.prod(cell_counts[column] for column in chosen) > most_cells:
        longest = max(chosen, key=lambda column: cell_counts[column])
        cell_counts[longest] //= 2

    axes = []
    for column in reversed(chosen):
        count = cell_counts[column]
        if column_periods[column] < math.inf:
            # The cells must fill the period exactly.
            axes.append(_GridAxis(count, column, origin=0.0, scale=count / column_periods[column]))
        else:
            axes.append(_GridAxis(count, column, origin=medians[column], scale=1 / cell_widths[column]))
    return axes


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
            count = shapes[event, axis]
            column = columns[event, axis]
            if count > 1:
                for node in range(ptr[event], ptr[event + 1]):
                    cell = (pos[np.uint64(node), column] - origins[event, axis]) * scales[event, axis]
                    # This clips the cell to both sides, and sends NaN to the lower.
                    cell = min(cell, _FARTHEST_CELL) if cell > -_FARTHEST_CELL else -_FARTHEST_CELL
                    # The remainder is exact in float64, and several times quicker than that of integers.
                    cell = np.floor(cell)
                    cells[np.uint64(node)] += stride * int(cell - count * np.floor(cell / count))
            stride *= count
    return cells


@kernel
def _sort_by_cell(
    cells: Integers, ptr: Integers, first_cells: Integers
) -> tuple[NDArray[np.uint32], Integers]:
    """The grid's `nodes` and `cell_ptr`, by a counting sort of each event that has several cells."""
    nodes = np.zeros(len(cells) + LANES, np.uint32)
    cell_ptr = np.zeros(first_cells[-1] + 1, np.int64)
    for event in range(len(ptr) - 1):
        start = ptr[event]
        stop = ptr[event + 1]
        first_cell = first_cells[event]
        stop_cell = first_cells[event + 1]
        if stop_cell - first_cell == 1:
            cell_ptr[stop_cell] = stop
            for node in range(start, stop):
                nodes[np.uint64(node)] = node
            continue

        for node in range(start, stop):
            cell_ptr[cells[node] + 1] += 1
        # Each cell's upper bound starts as its lower one, and rises as the cell is filled.
        slot = start
        for cell in range(first_cell, stop_cell):
            cell_size = cell_ptr[cell + 1]
            cell_ptr[cell + 1] = slot
            slot += cell_size
        for node in range(start, stop):
            nodes[cell_ptr[cells[node] + 1]] = node
            cell_ptr[cells[node] + 1] += 1
    return nodes, cell_ptr


@kernel
def _gather_columns(source: Floats, nodes: NDArray[np.uint32]) -> Floats:
    """The grid's `points`: `source[nodes]`, transposed, with zeros for the padding."""
    points = np.zeros((source.shape[1], len(nodes)), source.dtype)
    for column in range(source.shape[1]):
        for slot in range(len(source)):
            points[column, slot] = source[nodes[slot], column]
    return points
