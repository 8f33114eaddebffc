"""Measures a centre against the candidates in the cells around it, sixteen at a time.

A neighbour is written as a key, as in `small`: its squared distance's leading bits above its number. The
vector step is LLVM IR. It picks out the lanes within the radius through a table, which is quick on every
processor, where LLVM's own compression is quick only with AVX-512.
"""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaggraph._jit import inline, kernel
from jaggraph._neighbors.grid import LANES, Grid
from jaggraph._neighbors.metric import Floats, Integers
from jaggraph._neighbors.small import BIAS

# Nine rows of three cells surround a centre, and a row that wraps around is in two parts.
MOST_RANGES = 18
# For each byte, the places of its set bits, followed by those of the others.
SET_BITS = np.array([sorted(range(8), key=lambda bit: ~byte >> bit & 1) for byte in range(256)], np.uint32)
_INT = ir.IntType(32)


def _splat(builder: Any, value: Any, lanes: int = LANES) -> Any:
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, value, _INT(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT, lanes)(None))


def _vector_at(builder: Any, data: Any, offset: Any, item: Any, lanes: int = LANES) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), ir.VectorType(item, lanes).as_pointer())


def _squared_distances(builder: Any, points: Any, centre: Any, period: Any, row: Any, real: Any) -> Any:
    """From `centre` `[D]` to the `LANES` candidates from `row` on, as `metric` defines them."""
    reals = ir.VectorType(real, LANES)
    width, length = cgutils.unpack_tuple(builder, points.shape)
    total = cgutils.alloca_once(builder, reals)
    builder.store(reals(None), total)

    def least(a: Any, b: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), a, b)

    def add_square(gap: Any) -> None:
        builder.store(builder.fadd(builder.load(total), builder.fmul(gap, gap)), total)

    with cgutils.for_range(builder, width) as column:
        place = _vector_at(builder, points.data, builder.add(builder.mul(column.index, length), row), real)
        own, turn = (builder.load(builder.gep(array.data, [column.index])) for array in (centre, period))
        gap = builder.fsub(builder.load(place, align=4), _splat(builder, own))
        with builder.if_else(builder.fcmp_ordered("<", turn, real(np.inf)), likely=False) as (
            periodic,
            plain,
        ):
            with periodic:
                size = builder.select(builder.fcmp_ordered("<", gap, reals(None)), builder.fneg(gap), gap)
                add_square(least(builder.fsub(_splat(builder, turn), size), size))
            with plain:
                add_square(gap)
    return least(builder.load(total), reals(np.inf))


def _generate_step(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Measure the candidates from `row` to before `stop`, `LANES` at most. Gives a bit for each neighbour.

    The leading bits of their distances go to `measured[0, slot:]`, and their numbers to `measured[1, slot:]`.
    """
    points, nodes, centre, period, measured = (
        context.make_array(kind)(context, builder, value)
        for kind, value in zip(signature.args[:5], args[:5], strict=True)
    )
    limit, itself, row, stop, slot = args[5:]
    ints = ir.VectorType(_INT, LANES)
    squares = _squared_distances(builder, points, centre, period, row, limit.type)
    numbers = builder.load(_vector_at(builder, nodes.data, row, _INT), align=4)
    if limit.type == ir.FloatType():
        leading = builder.bitcast(squares, ints)
    else:
        longs = ir.VectorType(ir.IntType(64), LANES)
        leading = builder.trunc(builder.lshr(builder.bitcast(squares, longs), longs(33)), ints)
    second = builder.add(slot, builder.extract_value(measured.shape, 1))
    builder.store(leading, _vector_at(builder, measured.data, slot, _INT), align=4)
    builder.store(numbers, _vector_at(builder, measured.data, second, _INT), align=4)

    left = _splat(builder, builder.trunc(builder.sub(stop, row), _INT))
    wanted = builder.and_(
        builder.icmp_unsigned("<", ints(list(range(LANES))), left),
        builder.icmp_unsigned("!=", numbers, _splat(builder, builder.trunc(itself, _INT))),
    )
    wanted = builder.and_(wanted, builder.fcmp_ordered("<=", squares, _splat(builder, limit)))
    return builder.zext(builder.bitcast(wanted, ir.IntType(LANES)), ir.IntType(64))


def _generate_append(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """Write `slot + table[byte]`, eight values, to `hits[count:]`."""
    table, hits = (context.make_array(signature.args[n])(context, builder, args[n]).data for n in range(2))
    byte, slot, count = args[2:]
    places = builder.load(_vector_at(builder, table, builder.mul(byte, byte.type(8)), _INT, 8), align=4)
    slots = builder.add(places, _splat(builder, builder.trunc(slot, _INT), 8))
    builder.store(slots, _vector_at(builder, hits, count, _INT, 8), align=4)


_step = intrinsic(
    lambda _, points, nodes, centre, period, measured, limit, itself, row, stop, slot: (
        types.int64(points, nodes, centre, period, measured, points.dtype, *[types.int64] * 4),
        _generate_step,
    )
)
_append = intrinsic(
    lambda _, table, hits, byte, slot, count: (types.void(table, hits, *[types.int64] * 3), _generate_append)
)
_count_bits = intrinsic(
    lambda _, bits: (types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(*args))
)


@inline
def _ranges_around(bounds: Integers, shape: Integers, first: int, cell: int, ranges: Integers) -> int:
    """Write the start and stop in the grid of each row of cells around `cell`, and return their number."""
    nx, ny, nz = shape[0], shape[1], shape[2]
    rest, x = divmod(cell - first, nx)
    z, y = divmod(rest, ny)
    count = 0
    for k in range(z - (nz > 1), z + 1 + (nz > 1)):
        for j in range(y - (ny > 1), y + 1 + (ny > 1)):
            row = first + nx * (j + ny * ((j < 0) - (j >= ny)) + ny * (k + nz * ((k < 0) - (k >= nz))))
            ranges[count, 0], ranges[count, 1] = bounds[row + max(x - 1, 0)], bounds[row + min(x + 2, nx)]
            count += 1
            if nx > 1 and (x == 0 or x == nx - 1):
                other = row + nx - 1 - x
                ranges[count, 0], ranges[count, 1] = bounds[other], bounds[other + 1]
                count += 1
    return count


@kernel
def scan(
    grid: Grid,
    pos: Floats,
    period: Floats,
    limit: float,
    same: bool,
    loop: bool,
    degree: Integers,
    centres: Integers,
    starts: Integers,
    keys: Integers,
    most: int,
) -> int:
    """Write the keys of each centre `i` of `centres`, in no order, to `keys`. Centres come event by event.

    `starts[n]` is where the `degree[i]` keys of `i = centres[n]` go. With `keys` empty, it fills in `degree`
    instead, and stops once there are more than `most` in all. Returns how many centres it did.
    """
    points, nodes, bounds, shapes, first_cells, cells = grid
    counting, largest = len(keys) == 0, 0
    for event in range(len(shapes)):
        largest = max(largest, bounds[first_cells[event + 1]] - bounds[first_cells[event]])
    # The vector steps check no bounds. Each range adds less than `LANES` of padding, and so does `_append`.
    room = largest + (MOST_RANGES + 1) * LANES
    measured, hits = np.empty((2, room), np.uint32), np.empty(room, np.uint32)
    ranges, own = np.empty((MOST_RANGES, 2), np.int64), np.empty(len(period), pos.dtype)
    event, cell, parts, total = 0, -1, 0, 0

    for done, centre in enumerate(centres):
        if cells[centre] != cell:
            cell = cells[centre]
            while first_cells[event + 1] <= cell:
                event += 1
            parts = _ranges_around(bounds, shapes[event], first_cells[event], cell, ranges)
        for column in range(len(period)):
            own[column] = pos[centre, column]
        itself, count, slot = centre if same else -1, 0, 0
        for part in range(parts):
            stop = ranges[part, 1]
            for row in range(ranges[part, 0], stop, LANES):
                bits = _step(points, nodes, own, period, measured, limit, itself, row, stop, slot)
                if not counting:
                    _append(SET_BITS, hits, bits & 255, slot, count)
                    _append(SET_BITS, hits, bits >> 8, slot + 8, count + _count_bits(bits & 255))
                    slot += LANES
                count += _count_bits(bits)

        if counting:
            degree[centre] = count + loop
            total += count + loop
            if total > most:
                return done + 1
            continue
        if count + loop != degree[centre]:
            raise RuntimeError("the positions changed while their neighbours were searched for")
        start = starts[done]
        if loop:
            keys[start] = BIAS + centre
        for hit in range(count):
            # The distance is raised by one step, so that a loop sorts before a twin of its centre.
            high = np.int64(measured[0, hits[hit]]) + 1
            keys[np.uint64(start + loop + hit)] = BIAS + (high << 32) + np.int64(measured[1, hits[hit]])
    return len(centres)


@kernel
def settle(
    pos: Floats, source: Floats, period: Floats, loop: bool, starts: Integers, neighbors: Integers
) -> None:
    """Put float64 neighbours in their exact order, after a sort that saw only their leading bits."""
    squares = np.empty(len(source))
    for centre in range(len(pos)):
        own, ordered = neighbors[starts[centre] : starts[centre + 1]], True
        if loop and len(own) and own[0] == centre:
            own = own[1:]
        for slot, neighbor in enumerate(own):
            total = 0.0
            for column in range(len(period)):
                gap = abs(source[neighbor, column] - pos[centre, column])
                around = period[column] - gap
                gap = around if around < gap else gap
                total += gap * gap
            squares[slot] = total if total < np.inf else np.inf
            ordered &= slot == 0 or squares[slot - 1] <= squares[slot]
        if not ordered:
            own[:] = own[np.argsort(squares[: len(own)], kind="mergesort")]
