"""Measures a centre against the candidates in the cells around it, sixteen at a time.

A neighbour is written as a key for `sorting`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaggraph._hashing import Integers
from jaggraph._jit import inline, kernel
from jaggraph._neighbors import vectors
from jaggraph._neighbors.grid import LANES, Centres, Grid
from jaggraph._neighbors.metric import Floats
from jaggraph._neighbors.sorting import BIAS
from jaggraph._neighbors.vectors import INT, LONG

# Nine rows of three cells surround a centre, and a row that wraps around is in two parts.
MOST_RANGES = 18
# How many centres ahead the place of their keys is fetched. In cell order those places are scattered.
PREFETCH_AHEAD = 3
_KEYS_PER_CACHE_LINE = 8

# A loop over the columns takes most of the time, so it is unrolled for two and three columns that are not
# periodic. `unrolled_columns` gives their number, or else is this.
_NOT_UNROLLED = 0

_INTS = ir.VectorType(INT, LANES)
_LONGS = ir.VectorType(LONG, LANES)


@kernel
def scan(
    grid: Grid,
    period: Floats,
    squared_radius: float,
    same_nodes: bool,
    loop: bool,
    centres: Centres,
    starts: Integers,
    keys: Integers,
    most_edges: int,
) -> int:
    """Write the `degree[i]` keys of each centre `i`, in no order, to `keys[starts[i]:]`.

    With `keys` empty, it fills in `degree` instead, and stops once there are more than `most_edges` in all.
    Returns how many centres it did.
    """
    points, nodes, cell_ptr, shapes, first_cells = grid
    centre_nodes, pos, cells, degree = centres
    largest_event = 0
    for event in range(len(shapes)):
        largest_event = max(largest_event, cell_ptr[first_cells[event + 1]] - cell_ptr[first_cells[event]])
    # One centre's matches: the leading bits of their distances, and their numbers. The vector steps check no
    # bounds, and go less than two steps past the last candidate.
    matches = np.empty((2, largest_event + 2 * LANES), np.uint32)
    ranges = np.empty((MOST_RANGES, 2), np.int64)

    # The unrolled form does not turn NaN into infinity, which matters only to an infinite radius.
    unrolled_columns = _NOT_UNROLLED
    if 2 <= len(period) <= 3 and squared_radius < np.inf:
        unrolled_columns = len(period)
    for column_period in period:
        if column_period < np.inf:
            unrolled_columns = _NOT_UNROLLED

    event = 0
    cell = -1
    range_count = 0
    edge_count = 0
    for centre in range(len(centre_nodes)):
        if cells[centre] != cell:
            cell = cells[centre]
            while first_cells[event + 1] <= cell:
                event += 1
            range_count = _ranges_around(cell_ptr, shapes, event, first_cells[event], cell, ranges)

        if len(keys) == 0:
            count = _count_matches(
                points,
                nodes,
                pos,
                period,
                ranges,
                matches,
                squared_radius,
                unrolled_columns,
                range_count,
                centre,
                -1,
            )
            # A centre that is not within the radius of itself is not finite, and has no neighbours.
            degree[centre] = max(count - same_nodes, 0) + loop
            edge_count += degree[centre]
            if edge_count > most_edges:
                return centre + 1
            continue

        if range_count > 1 and centre + PREFETCH_AHEAD < len(centre_nodes):
            later = centre + PREFETCH_AHEAD
            for edge in range(0, degree[later] + (_KEYS_PER_CACHE_LINE - 1), _KEYS_PER_CACHE_LINE):
                vectors.prefetch(keys, starts[later] + edge)
        itself = centre_nodes[centre] if same_nodes else -1
        start = starts[centre]
        count = _store_matches(
            points,
            nodes,
            pos,
            period,
            ranges,
            matches,
            squared_radius,
            unrolled_columns,
            range_count,
            centre,
            itself,
        )
        if count + loop != degree[centre] or start < 0 or start + loop + count > len(keys):
            raise RuntimeError("the positions changed while their neighbours were searched for")
        if loop:
            keys[start] = BIAS + itself
        _write_keys(matches, keys, start + loop, count)
    return len(centre_nodes)


@inline
def _ranges_around(
    cell_ptr: Integers, shapes: Integers, event: int, first_cell: int, cell: int, ranges: Integers
) -> int:
    """Write the start and stop in the grid of each row of cells around `cell`, and return their number."""
    nx = shapes[event, 0]
    ny = shapes[event, 1]
    nz = shapes[event, 2]
    row_number, x = divmod(cell - first_cell, nx)
    z, y = divmod(row_number, ny)
    # Along an axis of one cell, there is no other to visit.
    y_reach = int(ny > 1)
    z_reach = int(nz > 1)

    count = 0
    for near_z in range(z - z_reach, z + 1 + z_reach):
        for near_y in range(y - y_reach, y + 1 + y_reach):
            row_start = first_cell + nx * (_wrapped_cell(near_y, ny) + ny * _wrapped_cell(near_z, nz))
            start = cell_ptr[row_start + max(x - 1, 0)]
            stop = cell_ptr[row_start + min(x + 2, nx)]
            ranges[count, 0] = start
            ranges[count, 1] = stop
            count += 1
            if nx > 1 and (x == 0 or x == nx - 1):
                # The row wraps around, so the cell at its other end is adjacent too.
                other_end = row_start + nx - 1 - x
                start = cell_ptr[other_end]
                stop = cell_ptr[other_end + 1]
                ranges[count, 0] = start
                ranges[count, 1] = stop
                count += 1
    return count


@inline
def _wrapped_cell(cell: int, count: int) -> int:
    """`cell % count` for a cell from -1 to `count`, without the cost of a division or a branch."""
    periods_to_add = (cell < 0) - (cell >= count)
    return cell + count * periods_to_add


# The vector steps. `vectors` explains their form.


def _matching_intrinsic(storing: bool) -> Any:
    """An intrinsic that counts the candidates within the radius of `pos[centre]`.

    It looks at the grid's `points` in the first `range_count` of `ranges`. With `storing`, it leaves out the
    node `itself`, and writes the distances' leading bits to `matches[0]` and the numbers to `matches[1]`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        points, nodes, pos, period, ranges, matches = vectors.arrays(context, builder, signature, args, 6)
        squared_radius, unrolled_columns, range_count, centre, itself = args[6:]
        count = cgutils.alloca_once_value(builder, LONG(0))
        row_length = builder.extract_value(matches.shape, 1)

        def write_step(squares: Any, slot: Any, lanes_in_range: Any) -> None:
            is_match = builder.fcmp_ordered("<=", squares, vectors.splat(builder, squared_radius, LANES))
            if storing:
                numbers = vectors.load(builder, nodes, slot, _INTS)
                own_number = vectors.splat(builder, builder.trunc(itself, INT), LANES)
                is_match = builder.and_(is_match, builder.icmp_unsigned("!=", numbers, own_number))
            match_bits = builder.and_(_bit_per_lane(builder, is_match), lanes_in_range)
            if storing:
                distance_offset = builder.load(count)
                number_offset = builder.add(distance_offset, row_length)
                distance_bits = _leading_bits(builder, squares)
                vectors.store_chosen(context, builder, matches, distance_offset, match_bits, distance_bits)
                vectors.store_chosen(context, builder, matches, number_offset, match_bits, numbers)
            builder.store(builder.add(builder.load(count), builder.ctpop(match_bits)), count)

        # The whole loop is written three times, and `unrolled_columns` picks one when the kernel runs.
        for columns in (_NOT_UNROLLED, 2, 3):
            with builder.if_then(builder.icmp_signed("==", unrolled_columns, LONG(columns))):
                if columns == _NOT_UNROLLED:
                    measure = _looped_distances(builder, points, pos, period, centre)
                else:
                    measure = _unrolled_distances(builder, points, pos, centre, columns)
                with _each_step(builder, ranges, range_count) as (slot, lanes_in_range):
                    write_step(measure(slot), slot, lanes_in_range)
        return builder.load(count)

    @intrinsic  # type: ignore[untyped-decorator]
    def match(
        typing_context: Any,
        points: Any,
        nodes: Any,
        pos: Any,
        period: Any,
        ranges: Any,
        matches: Any,
        squared_radius: Any,
        unrolled_columns: Any,
        range_count: Any,
        centre: Any,
        itself: Any,
    ) -> Any:
        array_types = (points, nodes, pos, period, ranges, matches)
        number_types = (points.dtype, types.int64, types.int64, types.int64, types.int64)
        return types.int64(*array_types, *number_types), generate

    return match


_count_matches = _matching_intrinsic(storing=False)
_store_matches = _matching_intrinsic(storing=True)


@contextmanager
def _each_step(builder: Any, ranges: Any, range_count: Any) -> Iterator[tuple[Any, Any]]:
    """Loop over the ranges, `LANES` slots at a time, giving the first slot and a bit for each in range."""
    with cgutils.for_range(builder, range_count) as loop:
        offset = builder.shl(loop.index, LONG(1))
        start = vectors.item(builder, ranges, offset)
        stop = vectors.item(builder, ranges, builder.add(offset, LONG(1)))
        with cgutils.for_range_slice(builder, start, stop, LONG(LANES)) as (slot, _):
            remaining = builder.sub(stop, slot)
            is_last_step = builder.icmp_signed("<", remaining, LONG(LANES))
            used_lanes = builder.select(is_last_step, remaining, LONG(LANES))
            yield slot, builder.sub(builder.shl(LONG(1), used_lanes), LONG(1))


def _unrolled_distances(
    builder: Any, points: Any, pos: Any, centre: Any, columns: int
) -> Callable[[Any], Any]:
    """A function of a slot of `points`: the squared distances from `pos[centre]` to `LANES` candidates.

    It is for so many `columns`, none of them periodic.
    """
    coordinates = [_centre_coordinate(builder, pos, centre, LONG(column)) for column in range(columns)]

    def measure(slot: Any) -> Any:
        squares = []
        for column, coordinate in enumerate(coordinates):
            candidates = _candidate_coordinates(builder, points, slot, LONG(column), coordinate.type)
            squares.append(vectors.squared_gap(builder, candidates, coordinate))
        return reduce(builder.fadd, squares)

    return measure


def _looped_distances(builder: Any, points: Any, pos: Any, period: Any, centre: Any) -> Callable[[Any], Any]:
    """The same as `_unrolled_distances`, for any columns. NaN becomes infinity."""
    width = builder.extract_value(points.shape, 0)
    vector_type = _centre_coordinate(builder, pos, centre, LONG(0)).type

    def measure(slot: Any) -> Any:
        total = cgutils.alloca_once_value(builder, vector_type(None))
        with cgutils.for_range(builder, width) as loop:
            column = loop.index

            def add_column(column_period: Any) -> None:
                coordinate = _centre_coordinate(builder, pos, centre, column)
                candidates = _candidate_coordinates(builder, points, slot, column, vector_type)
                square = vectors.squared_gap(builder, candidates, coordinate, column_period)
                builder.store(builder.fadd(builder.load(total), square), total)

            vectors.branch_on_period(builder, vectors.item(builder, period, column), add_column)
        return vectors.least(builder, builder.load(total), vector_type(np.inf))

    return measure


def _centre_coordinate(builder: Any, pos: Any, centre: Any, column: Any) -> Any:
    """`pos[centre, column]` in every lane."""
    width = builder.extract_value(pos.shape, 1)
    offset = builder.add(builder.mul(centre, width), column)
    return vectors.splat(builder, vectors.item(builder, pos, offset), LANES)


def _candidate_coordinates(builder: Any, points: Any, slot: Any, column: Any, vector_type: Any) -> Any:
    """`points[column, slot : slot + LANES]`."""
    row_length = builder.extract_value(points.shape, 1)
    offset = builder.add(builder.mul(column, row_length), slot)
    return vectors.load(builder, points, offset, vector_type)


def _bit_per_lane(builder: Any, mask: Any) -> Any:
    """A vector of booleans as the low bits of one integer."""
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), LONG)


def _leading_bits(builder: Any, squares: Any) -> Any:
    """All the bits of float32 distances, or the first 31 of float64 ones."""
    if squares.type.element == ir.FloatType():
        return builder.bitcast(squares, _INTS)
    return builder.trunc(builder.lshr(builder.bitcast(squares, _LONGS), _LONGS(64 - 31)), _INTS)


@intrinsic  # type: ignore[untyped-decorator]
def _write_keys(typing_context: Any, matches: Any, keys: Any, start: Any, count: Any) -> Any:
    """Write the first `count` of `matches` to `keys[start:]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matches, keys = vectors.arrays(context, builder, signature, args, 2)
        start, count = args[2:]
        row_length = builder.extract_value(matches.shape, 1)
        # One step even for no matches, which spares a branch that cannot be predicted.
        stop = builder.or_(count, LONG(1))
        with cgutils.for_range_slice(builder, LONG(0), stop, LONG(LANES)) as (slot, _):
            distance_bits = vectors.load(builder, matches, slot, _INTS)
            numbers = vectors.load(builder, matches, builder.add(row_length, slot), _INTS)
            distance_part = builder.shl(builder.zext(distance_bits, _LONGS), _LONGS(32))
            new_keys = builder.or_(distance_part, builder.zext(numbers, _LONGS))
            # The distance is raised by one step, so that a loop sorts before a twin of its centre.
            new_keys = builder.add(new_keys, _LONGS(BIAS + (1 << 32)))
            vectors.store_first(builder, keys, builder.add(start, slot), builder.sub(count, slot), new_keys)

    return types.void(matches, keys, types.int64, types.int64), generate
