"""Measures a centre against the candidates in the cells around it, sixteen at a time.

A neighbour is written as a key for `sorting`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaggraph._jit import inline, kernel
from jaggraph._neighbors import vectors
from jaggraph._neighbors.grid import LANES, Centres, Grid
from jaggraph._neighbors.metric import Floats, Integers
from jaggraph._neighbors.sorting import BIAS
from jaggraph._neighbors.vectors import INT, LONG

# Nine rows of three cells surround a centre, and a row that wraps around is in two parts.
MOST_RANGES = 18
# How many centres ahead the place of their keys is fetched. In cell order those places are scattered.
AHEAD = 3
_INTS, _LONGS = ir.VectorType(INT, LANES), ir.VectorType(LONG, LANES)


def _distances(
    builder: Any, points: Any, pos: Any, period: Any, centre: Any, columns: int
) -> Callable[[Any], Any]:
    """A function of a row of `points`: the squared distances from `pos[centre]` to `LANES` candidates.

    A loop over the columns takes most of the time, so it is written out if `columns` gives their number
    and says that none is periodic. Otherwise `columns` is 0.
    """
    width, length = cgutils.unpack_tuple(builder, points.shape)

    def own(column: Any) -> Any:
        return vectors.splat(
            builder, vectors.item(builder, pos, builder.add(builder.mul(centre, width), column)), LANES
        )

    def square(column: Any, row: Any, value: Any, turn: Any = None) -> Any:
        others = vectors.load(builder, points, builder.add(builder.mul(column, length), row), value.type)
        return vectors.squared_gap(builder, others, value, turn)

    values = [own(LONG(column)) for column in range(max(columns, 1))]

    def written_out(row: Any) -> Any:
        return reduce(builder.fadd, [square(LONG(column), row, value) for column, value in enumerate(values)])

    def looped(row: Any) -> Any:
        total = cgutils.alloca_once_value(builder, values[0].type(None))
        with cgutils.for_range(builder, width) as column:
            turn = vectors.item(builder, period, column.index)
            with builder.if_else(builder.fcmp_ordered("<", turn, turn.type(np.inf))) as branches:
                for branch, wrap in zip(branches, (turn, None), strict=True):
                    with branch:
                        term = square(column.index, row, own(column.index), wrap)
                        builder.store(builder.fadd(builder.load(total), term), total)
        return vectors.least(builder, builder.load(total), values[0].type(np.inf))

    return written_out if columns else looped


@contextmanager
def _each_step(builder: Any, ranges: Any, parts: Any) -> Iterator[tuple[Any, Any]]:
    """Loop over the first `parts` of `ranges`, giving a row and a bit for each lane within the range."""
    with cgutils.for_range(builder, parts) as part:
        place = builder.shl(part.index, LONG(1))
        start, stop = (vectors.item(builder, ranges, builder.add(place, LONG(end))) for end in range(2))
        with cgutils.for_range_slice(builder, start, stop, LONG(LANES)) as (row, _):
            left = builder.sub(stop, row)
            left = builder.select(builder.icmp_signed("<", left, LONG(LANES)), left, LONG(LANES))
            yield row, builder.sub(builder.shl(LONG(1), left), LONG(1))


def _bits(builder: Any, lanes: Any) -> Any:
    return builder.zext(builder.bitcast(lanes, ir.IntType(LANES)), LONG)


def _generate_search(storing: bool, context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Count the candidates in `ranges` within `limit` of `pos[centre]`.

    With `storing`, leave out `itself`, and write the leading bits of their distances to `found[0]` and
    their numbers to `found[1]`.
    """
    points, nodes, pos, period, ranges, found = vectors.arrays(context, builder, signature, args, 6)
    limit, columns, parts, centre, itself = args[6:]
    count, room = cgutils.alloca_once_value(builder, LONG(0)), builder.extract_value(found.shape, 1)
    for variant in (0, 2, 3):
        with builder.if_then(builder.icmp_signed("==", columns, LONG(variant))):
            distances = _distances(builder, points, pos, period, centre, variant)
            with _each_step(builder, ranges, parts) as (row, present):
                squares = distances(row)
                wanted = builder.fcmp_ordered("<=", squares, vectors.splat(builder, limit, LANES))
                if storing:
                    numbers = vectors.load(builder, nodes, row, _INTS)
                    other = vectors.splat(builder, builder.trunc(itself, INT), LANES)
                    wanted = builder.and_(wanted, builder.icmp_unsigned("!=", numbers, other))
                bits = builder.and_(_bits(builder, wanted), present)
                if storing:
                    places = builder.load(count), builder.add(builder.load(count), room)
                    for place, values in zip(places, (_leading(builder, squares), numbers), strict=True):
                        vectors.store_chosen(context, builder, found, place, bits, values)
                builder.store(builder.add(builder.load(count), builder.ctpop(bits)), count)
    return builder.load(count)


def _leading(builder: Any, squares: Any) -> Any:
    """All the bits of float32 distances, or the first 31 of float64 ones."""
    if squares.type.element == ir.FloatType():
        return builder.bitcast(squares, _INTS)
    return builder.trunc(builder.lshr(builder.bitcast(squares, _LONGS), _LONGS(33)), _INTS)


def _generate_keys(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """Write the first `count` candidates of `found` to `keys[start:]`."""
    found, keys = vectors.arrays(context, builder, signature, args, 2)
    start, count = args[2:]
    room = builder.extract_value(found.shape, 1)
    # One step even for no candidates, which spares a branch that cannot be predicted.
    with cgutils.for_range_slice(builder, LONG(0), builder.or_(count, LONG(1)), LONG(LANES)) as (slot, _):
        high, low = (vectors.load(builder, found, place, _INTS) for place in (slot, builder.add(room, slot)))
        key = builder.or_(builder.shl(builder.zext(high, _LONGS), _LONGS(32)), builder.zext(low, _LONGS))
        # The distance is raised by one step, so that a loop sorts before a twin of its centre.
        key = builder.add(key, _LONGS(BIAS + (1 << 32)))
        vectors.store_first(builder, keys, builder.add(start, slot), builder.sub(count, slot), key)


def _search(storing: bool) -> Any:
    return intrinsic(
        lambda _, points, nodes, pos, period, ranges, found, limit, columns, parts, centre, itself: (
            types.int64(points, nodes, pos, period, ranges, found, points.dtype, *[types.int64] * 4),
            partial(_generate_search, storing),
        )
    )


_count, _find = _search(False), _search(True)
_write_keys = intrinsic(
    lambda _, found, keys, start, count: (types.void(found, keys, types.int64, types.int64), _generate_keys)
)


@inline
def _ranges_around(
    bounds: Integers, shapes: Integers, event: int, first: int, cell: int, ranges: Integers
) -> int:
    """Write the start and stop in the grid of each row of cells around `cell`, and return their number."""
    nx, ny, nz = shapes[event, 0], shapes[event, 1], shapes[event, 2]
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
    period: Floats,
    limit: float,
    same: bool,
    loop: bool,
    centres: Centres,
    starts: Integers,
    keys: Integers,
    most: int,
) -> int:
    """Write the `degree[i]` keys of each centre `i`, in no order, to `keys[starts[i]:]`.

    With `keys` empty, it fills in `degree` instead, and stops once there are more than `most` edges in all.
    Returns how many centres it did.
    """
    points, nodes, bounds, shapes, first_cells = grid
    numbers, pos, cells, degree = centres
    largest = 0
    for event in range(len(shapes)):
        largest = max(largest, bounds[first_cells[event + 1]] - bounds[first_cells[event]])
    # The vector steps check no bounds, and go less than two steps past the last candidate.
    found, ranges = np.empty((2, largest + 2 * LANES), np.uint32), np.empty((MOST_RANGES, 2), np.int64)
    columns = len(period) if 2 <= len(period) <= 3 and limit < np.inf else 0
    for turn in period:
        columns = 0 if turn < np.inf else columns
    event, cell, parts, total = 0, -1, 0, 0

    for centre in range(len(numbers)):
        if cells[centre] != cell:
            cell = cells[centre]
            while first_cells[event + 1] <= cell:
                event += 1
            parts = _ranges_around(bounds, shapes, event, first_cells[event], cell, ranges)
        if len(keys) == 0:
            count = _count(points, nodes, pos, period, ranges, found, limit, columns, parts, centre, -1)
            # A centre that is not within the radius of itself is not finite, and has no neighbours.
            degree[centre] = max(count - same, 0) + loop
            total += degree[centre]
            if total > most:
                return centre + 1
            continue
        if parts > 1 and centre + AHEAD < len(numbers):
            for edge in range(0, degree[centre + AHEAD] + 7, 8):
                vectors.prefetch(keys, starts[centre + AHEAD] + edge)
        itself, start = numbers[centre] if same else -1, starts[centre]
        count = _find(points, nodes, pos, period, ranges, found, limit, columns, parts, centre, itself)
        if count + loop != degree[centre] or start < 0 or start + loop + count > len(keys):
            raise RuntimeError("the positions changed while their neighbours were searched for")
        if loop:
            keys[start] = BIAS + itself
        _write_keys(found, keys, start + loop, count)
    return len(numbers)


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
            before = own.copy()
            for slot, rank in enumerate(np.argsort(squares[: len(own)], kind="mergesort")):
                own[slot] = before[rank]
