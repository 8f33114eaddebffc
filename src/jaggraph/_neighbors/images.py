"""The kernel that finds the images near each atom, one event at a time.

An event's images are sorted into bins, whose numbers wrap around so that stray atoms need no more of them.
Near the radius, and wherever the order matters, `along` decides an edge's length.
"""

from typing import Any, NamedTuple

import numpy as np

from jaggraph._jit import inline, kernel
from jaggraph._neighbors.metric import Floats, Integers
from jaggraph._offsets import Array

_FEW = 2048  # So many images are binned along z alone, since one long run is faster than nine short ones.
_FINE = 4  # bins in a radius, along z


class Atoms(NamedTuple):
    pos: Floats  # [N, 3]
    ptr: Integers
    moves: Integers  # [N, 3] how many of each short vector bring an atom into the short cell
    places: Floats  # [N, 3] where it then is, from 0 to 1; NaN if its position is not finite


@inline
def along(
    pos: Floats, source: Floats, cell: Floats, event: int, i: Any, j: Any, a: int, b: int, c: int, axis: int
) -> float:
    """One coordinate of an edge's vector. That of the reverse edge is exactly its negative."""
    shift = a * cell[event, 0, axis] + b * cell[event, 1, axis] + c * cell[event, 2, axis]
    return (source[j, axis] - pos[i, axis]) + shift  # type: ignore[no-any-return]


@inline
def _combined(vectors: Array, event: int, a: int, b: int, c: int) -> Any:
    return (
        a * vectors[event, 0, 0] + b * vectors[event, 1, 0] + c * vectors[event, 2, 0],
        a * vectors[event, 0, 1] + b * vectors[event, 1, 1] + c * vectors[event, 2, 1],
        a * vectors[event, 0, 2] + b * vectors[event, 1, 2] + c * vectors[event, 2, 2],
    )


@inline
def _bin(scaled: float) -> int:
    return int(np.floor(min(max(scaled, -1e15), 1e15)))


@kernel
def _images(sources: Atoms, short: Floats, steps: Integers, reach: Floats, event: int) -> Any:
    """The images within `reach` of the short cell: positions `[3, M]`, and atoms with shifts `[M, 4]`."""
    pos, ptr, moves, places = sources
    first, ends, count = ptr[event], np.zeros((ptr[event + 1] - ptr[event], 3, 2), np.int64), 0
    for atom in range(len(ends)):
        size = int(not np.isnan(places[first + atom, 0]))
        for axis in range(3 * size):
            place, move, far = places[first + atom, axis], moves[first + atom, axis], reach[event, axis]
            ends[atom, axis, 0] = move + int(np.ceil(-far - place))
            ends[atom, axis, 1] = move + 1 + (int(np.floor(1 + far - place)) if far > 0 else 0)
            size *= ends[atom, axis, 1] - ends[atom, axis, 0]
        count += size
    points, names, at = np.empty((3, count)), np.empty((count, 4), np.int32), np.uint64(0)
    for atom in range(len(ends)):
        x, y, z = pos[first + atom, 0], pos[first + atom, 1], pos[first + atom, 2]
        for a in range(ends[atom, 0, 0], ends[atom, 0, 1]):
            for b in range(ends[atom, 1, 0], ends[atom, 1, 1]):
                for c in range(ends[atom, 2, 0], ends[atom, 2, 1]):
                    dx, dy, dz = _combined(short, event, a, b, c)
                    points[0, at], points[1, at], points[2, at] = x + dx, y + dy, z + dz
                    names[at, 0] = first + atom
                    names[at, 1], names[at, 2], names[at, 3] = _combined(steps, event, a, b, c)
                    at += np.uint64(1)
    return points, names


@kernel
def _binned(points: Floats, scale: float) -> Any:
    """The points in the order of their bins, where each came from, the bins' offsets, and their shape."""
    count, shape = points.shape[1], np.ones(3, np.int64)
    shape[2] = 64
    for axis in range(3 * (count > _FEW)):
        low = high = points[axis, 0]
        for value in points[axis]:
            low, high = min(low, value), max(high, value)
        while shape[axis] < min((high - low) * scale * (_FINE if axis == 2 else 1) + 1, count):
            shape[axis] *= 2
    while shape[0] * shape[1] > max(64, 8 * count) // shape[2]:
        shape[0 if shape[0] >= max(shape[1], shape[2]) else 1 if shape[1] >= shape[2] else 2] //= 2
    nx, ny, nz = shape[0], shape[1], shape[2]
    bins, starts = np.empty(count, np.uint32), np.zeros(nx * ny * nz + 2, np.uint32)
    for at in range(count):
        own = _bin(points[2, at] * scale * _FINE) & (nz - 1)
        if nx * ny > 1:
            own += nz * (
                (_bin(points[0, at] * scale) & (nx - 1)) * ny + (_bin(points[1, at] * scale) & (ny - 1))
            )
        bins[at] = own
        starts[np.uint64(own + 2)] += 1
    for own in range(1, len(starts)):
        starts[own] += starts[own - 1]
    binned, origins = np.empty((3, count)), np.empty(count, np.uint32)
    for at in range(count):
        to = starts[bins[at] + np.uint64(1)]
        starts[bins[at] + np.uint64(1)], origins[to] = to + 1, at
        binned[0, to], binned[1, to], binned[2, to] = points[0, at], points[1, at], points[2, at]
    return binned, origins, starts, (nx, ny, nz)


@inline
def _span(middle: float, radius: float, scale: float, size: int) -> tuple[int, int]:
    low, high = _bin((middle - radius) * scale), _bin((middle + radius) * scale) + 1
    return (low, high) if high - low < size else (0, size)


@kernel
def _sort(squares: Floats, neighbors: Integers, shifts: Array) -> None:
    """Puts one centre's edges nearest first, then by neighbour, then by shift."""
    order = np.argsort(squares)
    for end in range(1, len(order)):
        edge, place = order[end], end
        key = neighbors[edge], shifts[edge, 0], shifts[edge, 1], shifts[edge, 2]
        while place > 0 and squares[order[place - 1]] == squares[edge]:
            other = order[place - 1]
            if (neighbors[other], shifts[other, 0], shifts[other, 1], shifts[other, 2]) < key:
                break
            order[place], place = other, place - 1
        order[place] = edge
    old_neighbors, old_shifts = neighbors.copy(), shifts.copy()
    for place, edge in enumerate(order):
        neighbors[place] = old_neighbors[edge]
        for axis in range(3):
            shifts[place, axis] = old_shifts[edge, axis]


@kernel
def search(
    centres: Atoms,
    sources: Atoms,
    cell: Floats,
    short: Floats,
    steps: Integers,
    reach: Floats,
    radius: float,
    limit: float,
    loop: int,
    in_order: bool,
    most: int,
    neighbors: Integers,
    shifts: Array,
    ends: Integers,
) -> int:
    """Writes the edges whose squares are within `limit`, and where each centre's end. Returns their number.

    A number above the room in `shifts` is an upper bound, and counting stops once it passes `most`.
    `loop` is -1 between two collections.
    """
    pos, ptr, moves, places = centres
    source, one, written, scale = sources.pos, np.uint64(1), np.uint64(0), 1 / max(radius, 1e-290)
    for event in range(len(cell)):
        points, names = _images(sources, short, steps, reach, event)
        points, origins, starts, (nx, ny, nz) = _binned(points, scale)
        xs, ys, zs, size = points[0], points[1], points[2], len(origins) + 1
        squares, near, exact = np.empty(size), np.empty(size, np.uint32), np.empty(size)
        largest = np.abs(cell[event]).max()
        for atom in range(sources.ptr[event], sources.ptr[event + 1]):
            if not np.isnan(sources.places[atom, 0]):
                largest = max(largest, abs(source[atom, 0]), abs(source[atom, 1]), abs(source[atom, 2]))
        for i in range(ptr[event], ptr[event + 1]):
            if np.isnan(places[i, 0]):  # It has no neighbours.
                ends[i] = written
                continue
            x, y, z = _combined(short, event, moves[i, 0], moves[i, 1], moves[i, 2])
            x, y, z = x + pos[i, 0], y + pos[i, 1], z + pos[i, 2]
            margin = 1e-6 * radius + 1e-13 * max(largest, abs(pos[i, 0]), abs(pos[i, 1]), abs(pos[i, 2]))
            outer, count = radius + margin, np.uint64(0)
            possible, sure = outer * outer, -1.0 if in_order or margin >= radius else (radius - margin) ** 2
            (x0, x1), (y0, y1) = _span(x, outer, scale, nx), _span(y, outer, scale, ny)
            z0, z1 = _span(z, outer, scale * _FINE, nz)
            for u in range(x0, x1):
                for v in range(y0, y1):
                    column, w = ((u & (nx - 1)) * ny + (v & (ny - 1))) * nz, z0
                    while w < z1:
                        first, run = column + (w & (nz - 1)), min(z1 - w, nz - (w & (nz - 1)))
                        low, high, w = np.uint64(starts[first]), np.uint64(starts[first + run]), w + run
                        for at in range(low, high):
                            squares[at] = (xs[at] - x) ** 2 + (ys[at] - y) ** 2 + (zs[at] - z) ** 2
                        for at in range(low, high):
                            near[count] = at
                            count += np.uint64(squares[at] <= possible)
            if written + count > len(shifts):
                ends[i] = written = written + count
                if written > most:
                    return int(written)
                continue
            da, db, dc = _combined(steps, event, moves[i, 0], moves[i, 1], moves[i, 2])
            start, itself = written, i if loop >= 0 else -1
            if loop > 0:
                neighbors[written], shifts[written], exact[0], written = i, 0, -1.0, written + one
            for candidate in range(count):
                image = origins[near[candidate]]
                j, a, b, c = names[image, 0], names[image, 1] - da, names[image, 2] - db, names[image, 3] - dc
                if ((j ^ itself) | a | b | c) == 0:
                    continue
                if squares[near[candidate]] > sure:
                    dx = along(pos, source, cell, event, i, j, a, b, c, 0)
                    dy = along(pos, source, cell, event, i, j, a, b, c, 1)
                    dz = along(pos, source, cell, event, i, j, a, b, c, 2)
                    exact[written - start] = square = dx * dx + dy * dy + dz * dz
                    if not square <= limit:
                        continue
                neighbors[written], shifts[written, 0], shifts[written, 1], shifts[written, 2] = j, a, b, c
                written += one
            if in_order:
                _sort(exact[: written - start], neighbors[start:written], shifts[start:written])
            ends[i] = written
    return int(written)
