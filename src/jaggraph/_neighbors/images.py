"""The kernel that finds the images near each atom, one event at a time.

An image is an atom moved by a *shift* `(a, b, c)`: so many of each lattice vector. An event's images are
sorted into bins, whose numbers wrap around so that stray atoms need no more of them. Their positions give a
rough distance. Near the radius, and wherever the order matters, `edge_coordinate` decides an edge's length.
"""

from typing import Any

import numpy as np

from jaggraph._hashing import Integers
from jaggraph._jit import inline, kernel
from jaggraph._neighbors import lattice
from jaggraph._neighbors.metric import Floats
from jaggraph._offsets import Array

# So many images are binned along z alone, since one long run is faster than nine short ones.
_FEW_IMAGES = 2048
# Along x and y, a bin is one radius wide. Along z there are so many bins in a radius.
_Z_BINS_PER_RADIUS = 4
_FEWEST_BINS = 64
_MOST_BINS_PER_IMAGE = 8
# Bins are numbered no further out than this, so that the numbers fit an integer.
_FARTHEST_BIN = 1e15
# A radius of zero counts as this for the width of the bins.
_LEAST_BIN_WIDTH = 1e-290
# A rough distance may be off by these shares of the radius and of the largest coordinate.
_RADIUS_MARGIN = 1e-6
_COORDINATE_MARGIN = 1e-13

# What `search` does about an edge from an atom to itself, with no shift.
WITHOUT_LOOP = 0
WITH_LOOP = 1  # It is the centre's first edge.
TWO_COLLECTIONS = -1  # There is no such edge: a neighbour with the centre's number is another atom.


@kernel
def search(
    centres: lattice.Atoms,
    sources: lattice.Atoms,
    cell: Floats,
    short: Floats,
    steps: Integers,
    reach: Floats,
    radius: float,
    squared_radius: float,
    loop_rule: int,
    nearest_first: bool,
    most_edges: int,
    neighbors: Integers,
    shifts: Array,
    ends: Integers,
) -> int:
    """Write the edges within the radius to `neighbors` `[E]` and `shifts` `[E, 3]`, and return their number.

    `ends` `[N]` gets the end of each centre's edges. `short` and `steps` are those of `Lattices`, and `reach`
    `[B, 3]` says how many short cells the radius spans.

    When `shifts` is full, it goes on counting. So a result above `len(shifts)` is an upper bound on the room
    that is needed. Counting stops once it passes `most_edges`.
    """
    pos, ptr, moves, fractional = centres
    source = sources.pos
    # Unsigned indices spare Numba's test for negative ones.
    one = np.uint64(1)
    written = np.uint64(0)
    scale = 1 / max(radius, _LEAST_BIN_WIDTH)

    for event in range(len(cell)):
        points, labels = _images(sources, short, steps, reach, event)
        points, image_of_slot, bin_ptr, (nx, ny, nz) = _sort_into_bins(points, scale)
        xs = points[0]
        ys = points[1]
        zs = points[2]
        scratch_size = len(image_of_slot) + 1
        rough_squares = np.empty(scratch_size)  # by slot of `points`
        near_slots = np.empty(scratch_size, np.uint32)
        exact_squares = np.empty(scratch_size)  # by edge of the centre
        largest = np.abs(cell[event]).max()
        for atom in range(sources.ptr[event], sources.ptr[event + 1]):
            if not np.isnan(sources.fractional[atom, 0]):
                largest = max(largest, abs(source[atom, 0]), abs(source[atom, 1]), abs(source[atom, 2]))

        for centre in range(ptr[event], ptr[event + 1]):
            if np.isnan(fractional[centre, 0]):
                # An atom that is not finite has no neighbours.
                ends[centre] = written
                continue

            # 1. Move the centre into the short cell.
            x, y, z = _combined_rows(short, event, moves[centre, 0], moves[centre, 1], moves[centre, 2])
            x = x + pos[centre, 0]
            y = y + pos[centre, 1]
            z = z + pos[centre, 2]

            # 2. An image whose rough square is above `possible_square` is no neighbour. One up to
            # `sure_square` is, and needs no exact distance unless the edges are to be sorted.
            magnitude = max(largest, abs(pos[centre, 0]), abs(pos[centre, 1]), abs(pos[centre, 2]))
            margin = _RADIUS_MARGIN * radius + _COORDINATE_MARGIN * magnitude
            outer_radius = radius + margin
            possible_square = outer_radius * outer_radius
            sure_square = -1.0 if nearest_first or margin >= radius else (radius - margin) ** 2

            # 3. Collect the possible neighbours from the bins around the centre.
            near_count = np.uint64(0)
            x_start, x_stop = _bins_around(x, outer_radius, scale, nx)
            y_start, y_stop = _bins_around(y, outer_radius, scale, ny)
            z_start, z_stop = _bins_around(z, outer_radius, scale * _Z_BINS_PER_RADIUS, nz)
            for x_bin in range(x_start, x_stop):
                for y_bin in range(y_start, y_stop):
                    # The numbers of bins are powers of two, so `& (n - 1)` wraps around.
                    column_start = ((x_bin & (nx - 1)) * ny + (y_bin & (ny - 1))) * nz
                    z_bin = z_start
                    while z_bin < z_stop:
                        # Bins along z are consecutive in memory, up to where they wrap around.
                        first_bin = column_start + (z_bin & (nz - 1))
                        run = min(z_stop - z_bin, nz - (z_bin & (nz - 1)))
                        first_slot = np.uint64(bin_ptr[first_bin])
                        stop_slot = np.uint64(bin_ptr[first_bin + run])
                        z_bin = z_bin + run
                        for slot in range(first_slot, stop_slot):
                            rough_squares[slot] = (
                                (xs[slot] - x) ** 2 + (ys[slot] - y) ** 2 + (zs[slot] - z) ** 2
                            )
                        for slot in range(first_slot, stop_slot):
                            near_slots[near_count] = slot
                            near_count += np.uint64(rough_squares[slot] <= possible_square)

            if written + near_count > len(shifts):
                written = written + near_count
                ends[centre] = written
                if written > most_edges:
                    return int(written)
                continue

            # 4. Write the edges. Shifts count from where the centre was given, so its move is taken off.
            move_a, move_b, move_c = _combined_rows(
                steps, event, moves[centre, 0], moves[centre, 1], moves[centre, 2]
            )
            first_edge = written
            itself = -1 if loop_rule == TWO_COLLECTIONS else centre
            if loop_rule == WITH_LOOP:
                neighbors[written] = centre
                shifts[written] = 0
                exact_squares[0] = -1.0  # It sorts first.
                written += one
            for candidate in range(near_count):
                image = image_of_slot[near_slots[candidate]]
                neighbor = labels[image, 0]
                a = labels[image, 1] - move_a
                b = labels[image, 2] - move_b
                c = labels[image, 3] - move_c
                # One test for `neighbor == itself and a == b == c == 0`.
                if ((neighbor ^ itself) | a | b | c) == 0:
                    continue
                if rough_squares[near_slots[candidate]] > sure_square:
                    dx = edge_coordinate(pos, source, cell, event, centre, neighbor, a, b, c, 0)
                    dy = edge_coordinate(pos, source, cell, event, centre, neighbor, a, b, c, 1)
                    dz = edge_coordinate(pos, source, cell, event, centre, neighbor, a, b, c, 2)
                    square = dx * dx + dy * dy + dz * dz
                    exact_squares[written - first_edge] = square
                    if not square <= squared_radius:
                        continue
                neighbors[written] = neighbor
                shifts[written, 0] = a
                shifts[written, 1] = b
                shifts[written, 2] = c
                written += one

            if nearest_first:
                _sort_edges(
                    exact_squares[: written - first_edge],
                    neighbors[first_edge:written],
                    shifts[first_edge:written],
                )
            ends[centre] = written
    return int(written)


@inline
def edge_coordinate(
    pos: Floats,
    source: Floats,
    cell: Floats,
    event: int,
    centre: Any,
    neighbor: Any,
    a: int,
    b: int,
    c: int,
    axis: int,
) -> float:
    """One coordinate of an edge's vector. That of the reverse edge is exactly its negative."""
    shift = a * cell[event, 0, axis] + b * cell[event, 1, axis] + c * cell[event, 2, axis]
    return (source[neighbor, axis] - pos[centre, axis]) + shift  # type: ignore[no-any-return]


@inline
def _combined_rows(matrices: Array, event: int, a: int, b: int, c: int) -> Any:
    """`[a, b, c] @ matrices[event]`, as a tuple."""
    return (
        a * matrices[event, 0, 0] + b * matrices[event, 1, 0] + c * matrices[event, 2, 0],
        a * matrices[event, 0, 1] + b * matrices[event, 1, 1] + c * matrices[event, 2, 1],
        a * matrices[event, 0, 2] + b * matrices[event, 1, 2] + c * matrices[event, 2, 2],
    )


@kernel
def _images(
    sources: lattice.Atoms, short: Floats, steps: Integers, reach: Floats, event: int
) -> tuple[Floats, Array]:
    """An event's images within `reach` of its short cell.

    Returns their positions `[3, M]`, and their labels `[M, 4]`: the atom, and its shift in the given cell.
    """
    pos, ptr, moves, fractional = sources
    first_atom = ptr[event]
    # For each atom and short vector, the range of its multiples. An atom that is not finite has none.
    multiples = np.zeros((ptr[event + 1] - ptr[event], 3, 2), np.int64)
    image_count = 0
    for atom in range(len(multiples)):
        if np.isnan(fractional[first_atom + atom, 0]):
            continue
        images_of_atom = 1
        for axis in range(3):
            coordinate = fractional[first_atom + atom, axis]
            move = moves[first_atom + atom, axis]
            axis_reach = reach[event, axis]
            lowest = int(np.ceil(-axis_reach - coordinate))
            # An open axis has no reach, and only the atom itself.
            highest = int(np.floor(1 + axis_reach - coordinate)) if axis_reach > 0 else 0
            multiples[atom, axis, 0] = move + lowest
            multiples[atom, axis, 1] = move + 1 + highest
            images_of_atom *= multiples[atom, axis, 1] - multiples[atom, axis, 0]
        image_count += images_of_atom

    points = np.empty((3, image_count))
    labels = np.empty((image_count, 4), np.int32)
    image = np.uint64(0)
    for atom in range(len(multiples)):
        x = pos[first_atom + atom, 0]
        y = pos[first_atom + atom, 1]
        z = pos[first_atom + atom, 2]
        for a in range(multiples[atom, 0, 0], multiples[atom, 0, 1]):
            for b in range(multiples[atom, 1, 0], multiples[atom, 1, 1]):
                for c in range(multiples[atom, 2, 0], multiples[atom, 2, 1]):
                    dx, dy, dz = _combined_rows(short, event, a, b, c)
                    points[0, image] = x + dx
                    points[1, image] = y + dy
                    points[2, image] = z + dz
                    labels[image, 0] = first_atom + atom
                    labels[image, 1], labels[image, 2], labels[image, 3] = _combined_rows(
                        steps, event, a, b, c
                    )
                    image += np.uint64(1)
    return points, labels


@inline
def _bin_of(scaled: float) -> int:
    """The bin of a coordinate that is measured in bins, before it wraps around."""
    return int(np.floor(min(max(scaled, -_FARTHEST_BIN), _FARTHEST_BIN)))


@inline
def _bins_around(middle: float, radius: float, scale: float, bin_count: int) -> tuple[int, int]:
    """The start and stop of the bins within `radius` along one axis. No bin is in the range twice."""
    start = _bin_of((middle - radius) * scale)
    stop = _bin_of((middle + radius) * scale) + 1
    return (start, stop) if stop - start < bin_count else (0, bin_count)


@inline
def _bin_counts(points: Floats, scale: float) -> tuple[int, int, int]:
    """The number of bins along x, y and z for `points` `[3, M]`. Each is a power of two."""
    image_count = points.shape[1]
    shape = np.ones(3, np.int64)
    shape[2] = _FEWEST_BINS
    if image_count > _FEW_IMAGES:
        for axis in range(3):
            low = high = points[axis, 0]
            for value in points[axis]:
                low = min(low, value)
                high = max(high, value)
            bins_per_radius = _Z_BINS_PER_RADIUS if axis == 2 else 1
            wanted = min((high - low) * scale * bins_per_radius + 1, image_count)
            while shape[axis] < wanted:
                shape[axis] *= 2

    most_bins = max(_FEWEST_BINS, _MOST_BINS_PER_IMAGE * image_count)
    # The product of all three could overflow.
    while shape[0] * shape[1] > most_bins // shape[2]:
        if shape[0] >= max(shape[1], shape[2]):
            shape[0] //= 2
        elif shape[1] >= shape[2]:
            shape[1] //= 2
        else:
            shape[2] //= 2
    return shape[0], shape[1], shape[2]


@kernel
def _sort_into_bins(points: Floats, scale: float) -> tuple[Floats, Array, Array, tuple[int, int, int]]:
    """A counting sort of `points` `[3, M]` by bin, with z running fastest. `scale` is one over the radius.

    Returns the sorted points, the image that each was, the bins' offsets, and the bins along each axis.
    """
    image_count = points.shape[1]
    nx, ny, nz = _bin_counts(points, scale)
    bins = np.empty(image_count, np.uint32)
    # A bin's size is counted two entries on. The sum then leaves its start one entry on, and filling the bin
    # raises that to its end, which is the start of the next.
    bin_ptr = np.zeros(nx * ny * nz + 2, np.uint32)
    for image in range(image_count):
        bin_number = _bin_of(points[2, image] * scale * _Z_BINS_PER_RADIUS) & (nz - 1)
        if nx * ny > 1:
            x_bin = _bin_of(points[0, image] * scale) & (nx - 1)
            y_bin = _bin_of(points[1, image] * scale) & (ny - 1)
            bin_number += nz * (x_bin * ny + y_bin)
        bins[image] = bin_number
        bin_ptr[np.uint64(bin_number + 2)] += 1
    for entry in range(1, len(bin_ptr)):
        bin_ptr[entry] += bin_ptr[entry - 1]

    sorted_points = np.empty((3, image_count))
    image_of_slot = np.empty(image_count, np.uint32)
    for image in range(image_count):
        bin_end = bins[image] + np.uint64(1)
        slot = bin_ptr[bin_end]
        bin_ptr[bin_end] = slot + 1
        image_of_slot[slot] = image
        x = points[0, image]
        y = points[1, image]
        z = points[2, image]
        sorted_points[0, slot] = x
        sorted_points[1, slot] = y
        sorted_points[2, slot] = z
    return sorted_points, image_of_slot, bin_ptr, (nx, ny, nz)


@kernel
def _sort_edges(squares: Floats, neighbors: Integers, shifts: Array) -> None:
    """Put one centre's edges nearest first, then by neighbour, then by shift."""
    order = np.argsort(squares)
    # An insertion sort orders each run of equal distances.
    for unsorted_rank in range(1, len(order)):
        edge = order[unsorted_rank]
        rank = unsorted_rank
        key = (neighbors[edge], shifts[edge, 0], shifts[edge, 1], shifts[edge, 2])
        while rank > 0 and squares[order[rank - 1]] == squares[edge]:
            previous = order[rank - 1]
            previous_key = (
                neighbors[previous],
                shifts[previous, 0],
                shifts[previous, 1],
                shifts[previous, 2],
            )
            if previous_key < key:
                break
            order[rank] = previous
            rank = rank - 1
        order[rank] = edge

    old_neighbors = neighbors.copy()
    old_shifts = shifts.copy()
    for rank, edge in enumerate(order):
        neighbors[rank] = old_neighbors[edge]
        for axis in range(3):
            shifts[rank, axis] = old_shifts[edge, axis]
