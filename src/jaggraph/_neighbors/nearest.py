"""The nearest `k` on the CPU.

Small events with float32 positions, which are the common case, are searched here by brute force: for eight
centres at a time, one in each SIMD lane, it makes a key for every candidate and selects the least. `sorting`
explains the keys. The other events go to `tree`.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from jaggraph._hashing import Integers
from jaggraph._jit import inline, kernel
from jaggraph._neighbors import sorting, tree, vectors
from jaggraph._neighbors.metric import Floats, folded_array
from jaggraph._neighbors.problems import SearchProblem, empty_index
from jaggraph._neighbors.sorting import (
    BIAS,
    BLOCK,
    KEY_ROW,
    LANES,
    NO_CANDIDATE,
    NUMBER_MASK,
    SHORT_KEY_ROW,
    SHORT_NO_CANDIDATE,
    SHORT_NUMBER_MASK,
)

# No more centres than this do not pay for building a tree.
_FEW_CENTRES = 64
# Selecting by blocks costs candidates times degree, where the tree's heap costs a logarithm.
_MOST_BRUTE_FORCE_DEGREE = 2048

# A short key can number so many candidates.
_MOST_SHORT_KEYS = SHORT_NUMBER_MASK + 1
# With more columns, distances lie too close together for short keys.
_MOST_SHORT_KEY_COLUMNS = 4
# Short keys are given up if they often leave the order in doubt, as for hits on a grid of sensors.
# They start with this credit, which each success raises by one and each failure lowers by two.
_SHORT_KEY_CREDIT = 64

_FLOAT_ROW = ir.VectorType(ir.FloatType(), LANES)


def takes(problem: SearchProblem) -> bool:
    """This search needs positions on the CPU, and a `k`."""
    return problem.pos.is_cpu and problem.has_k


def find(problem: SearchProblem) -> tuple[Tensor, Integers]:
    """The edges `[2, E]` and their offsets per event, `[B + 1]`."""
    pos = folded_array(problem.pos, problem.period)
    source = pos if problem.same_nodes else folded_array(problem.source, problem.period)
    squared_radius = np.inf if problem.squared_radius is None else problem.squared_radius
    has_edges = problem.degree > 0
    suits_tree = _suits_tree(problem)
    small_events = np.flatnonzero(has_edges & ~suits_tree)
    large_events = np.flatnonzero(has_edges & suits_tree)
    degree = problem.degree.repeat(np.diff(problem.ptr))  # [N]

    def search_all_events(starts: Integers, neighbors: Integers) -> None:
        points = (pos, problem.ptr, source, problem.source_ptr, problem.period, problem.same_nodes)
        if len(small_events) > 0:
            _brute_force(*points, small_events, _largest_key(squared_radius), degree, starts, neighbors)
        if len(large_events) > 0:
            tree.search(*points, large_events, squared_radius, degree, starts, neighbors)

    if problem.squared_radius is not None:
        # With nowhere to write, the searches count: they lower `degree` to what lies within the radius.
        nowhere = np.empty(0, np.int64)
        search_all_events(nowhere, nowhere)

    loop_count = len(degree) if problem.loop else 0
    index = empty_index(int(degree.sum()) + loop_count)
    starts = _write_centres_and_loops(degree, problem.loop, index)
    search_all_events(starts, index[0])
    # A centre's loop lies just before its start.
    edge_ptr = starts[problem.ptr] - int(problem.loop)
    return torch.from_numpy(index), edge_ptr


def _suits_tree(problem: SearchProblem) -> NDArray[np.bool_]:
    """Per event, whether the tree is the faster way, or the only one."""
    if problem.pos.dtype == torch.float64:
        return np.ones(len(problem.degree), bool)
    # A tree prunes less with every further column. With up to three it pays beyond 2,048 candidates, and each
    # further one doubles that.
    columns = min(max(problem.pos.shape[1], 3), 22)
    many_candidates = 256 << columns
    is_large = (np.diff(problem.ptr) > _FEW_CENTRES) & (np.diff(problem.source_ptr) > many_candidates)
    if problem.squared_radius is not None:
        # The radius may leave far fewer neighbours than the degree allows.
        return is_large
    return is_large | (problem.degree > _MOST_BRUTE_FORCE_DEGREE)


def _largest_key(squared_radius: float) -> int:
    """The largest key of a candidate within the radius."""
    distance_bits = int(np.float32(squared_radius).view(np.int32))
    return (distance_bits << 32) + BIAS + NUMBER_MASK


@kernel
def _write_centres_and_loops(degree: Integers, loop: bool, index: Integers) -> Integers:
    """Fill in `index` but for the neighbours, and return where each centre's neighbours go, `[N + 1]`."""
    starts = np.empty(len(degree) + 1, np.int64)
    start = 0
    for centre in range(len(degree)):
        stop = start + loop + degree[centre]
        starts[centre] = start + loop
        for edge in range(start, stop):
            index[1, np.uint64(edge)] = centre
        if loop:
            index[0, start] = centre
        start = stop
    starts[-1] = start + loop
    return starts


@kernel
def _brute_force(
    pos: Floats,
    ptr: Integers,
    source: Floats,
    source_ptr: Integers,
    period: Floats,
    same_nodes: bool,
    events: Integers,
    largest_key: int,
    degree: Integers,
    starts: Integers,
    neighbors: Integers,
) -> None:
    """Write the nearest `degree[i]` candidates of each centre `i` of `events` at `neighbors[starts[i]:]`.

    With `starts` empty, lower `degree` `[N]` to the number of keys up to `largest_key` instead.
    """
    largest_event = 0
    for event in events:
        largest_event = max(largest_event, source_ptr[event + 1] - source_ptr[event])
    keys = sorting.new_table(largest_event)
    ranges = np.empty((2, LANES), np.int64)
    short_keys = sorting.new_table(_MOST_SHORT_KEYS).view(np.int32).reshape(-1, LANES)
    # The coordinates of the centres in hand, one centre in each lane.
    tile = np.empty((len(period), LANES), np.float32)
    short_key_credit = _SHORT_KEY_CREDIT if len(period) <= _MOST_SHORT_KEY_COLUMNS else 0

    for event in events:
        first_candidate = source_ptr[event]
        size = source_ptr[event + 1] - first_candidate
        for first_centre in range(ptr[event], ptr[event + 1], LANES):
            # Lanes beyond the event's end repeat its last centre.
            used_lanes = min(LANES, ptr[event + 1] - first_centre)
            max_degree = 0
            for lane in range(LANES):
                centre = first_centre + min(lane, used_lanes - 1)
                max_degree = max(max_degree, degree[centre])
                for column in range(len(period)):
                    tile[column, lane] = pos[centre, column]
            if max_degree == 0:
                continue
            self_row = first_centre - first_candidate if same_nodes else -1

            if len(starts) == 0:
                _fill_keys(keys, NO_CANDIDATE, tile, source, period, first_candidate, size, self_row)
                for lane in range(used_lanes):
                    within_radius = 0
                    for row in range(size):
                        within_radius += keys[row, lane] <= largest_key
                    degree[first_centre + lane] = min(degree[first_centre + lane], within_radius)
                continue

            ranges[:] = 0
            for lane in range(used_lanes):
                start = starts[first_centre + lane]
                length = degree[first_centre + lane]
                if length > size or start < 0 or start + length > len(neighbors):
                    raise ValueError("a centre's neighbours do not fit their place")
                ranges[0, lane] = start
                ranges[1, lane] = length

            if short_key_credit > 0 and size <= _MOST_SHORT_KEYS:
                _fill_keys(
                    short_keys, SHORT_NO_CANDIDATE, tile, source, period, first_candidate, size, self_row
                )
                _select_least(short_keys, size, max_degree)
                if not _order_in_doubt(short_keys, size, max_degree):
                    for row in range(0, max_degree, BLOCK):
                        sorting.write_neighbors(short_keys, neighbors, ranges, row, first_candidate)
                    short_key_credit += 1
                    continue
                short_key_credit -= 2

            _fill_keys(keys, NO_CANDIDATE, tile, source, period, first_candidate, size, self_row)
            _select_least(keys, size, max_degree)
            for row in range(0, max_degree, BLOCK):
                sorting.write_neighbors(keys, neighbors, ranges, row, first_candidate)


@inline
def _fill_keys(
    keys: Any,
    no_candidate: int,
    tile: Floats,
    source: Floats,
    period: Floats,
    first_candidate: int,
    size: int,
    self_row: int,
) -> None:
    """Give `keys` a row for each of an event's `size` candidates, padded to whole blocks with `no_candidate`.

    The tile's first centre is itself the candidate in `self_row`, or that is -1 between two collections.
    """
    for row in range(0, size, BLOCK):
        _measure_block(keys, tile, source, period, row, first_candidate, first_candidate + size - 1)
    padding_rows = -size % BLOCK
    for row in range(size, size + padding_rows):
        for lane in range(LANES):
            keys[np.uint64(row), lane] = no_candidate
    if self_row >= 0:
        # No centre is its own candidate.
        for lane in range(min(LANES, size - self_row)):
            keys[np.uint64(self_row + lane), np.uint64(lane)] = no_candidate


@inline
def _select_least(keys: Any, size: int, count: int) -> None:
    """Bring each lane's least `count` of `size` keys to the front, in order.

    It is a selection sort of blocks: each pass brings the least eight remaining keys forward. The blocks of
    short keys that are not selected are left sorted, for `_order_in_doubt`.
    """
    for row in range(0, size, BLOCK):
        sorting.sort_block(keys, (row,))
    for front in range(0, count, BLOCK):
        for row in range(front + BLOCK, size, BLOCK):
            more_passes = front + BLOCK < count
            has_short_keys = keys.itemsize == 4
            if more_passes or has_short_keys:
                sorting.merge_blocks(keys, (front, row))
            else:
                sorting.merge_front(keys, (front, row))


@inline
def _order_in_doubt(short_keys: Any, size: int, count: int) -> bool:
    """Whether any of the first `count` keys ties with the next in order, which may start any later block."""
    in_doubt = False
    for row in range(1, min(count + 1, size)):
        in_doubt |= _rows_tie(short_keys, row - 1, row)
    rest_of_block = -count % BLOCK
    for row in range(count + rest_of_block, size, BLOCK):
        in_doubt |= _rows_tie(short_keys, count - 1, row)
    return in_doubt


# The vector steps. `vectors` explains their form.


@intrinsic  # type: ignore[untyped-decorator]
def _measure_block(
    typing_context: Any, keys: Any, tile: Any, source: Any, period: Any, row: Any, first: Any, last: Any
) -> Any:
    """Fill the block of `keys` at `row` from the candidates `first + row` onwards, stopping at `last`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        keys, tile, source, period = vectors.arrays(context, builder, signature, args, 4)
        row, first, last = args[4:]
        candidates = []
        for step in range(BLOCK):
            candidate = builder.add(builder.add(first, row), row.type(step))
            candidates.append(builder.select(builder.icmp_signed("<", candidate, last), candidate, last))
        totals = _sum_squares(builder, tile, source, period, candidates)

        for step, offset in enumerate(sorting.block_offsets(builder, row)):
            # NaN counts as infinity.
            squares = vectors.least(builder, builder.load(totals[step]), _FLOAT_ROW(np.inf))
            bits = builder.bitcast(squares, SHORT_KEY_ROW)
            if sorting.has_short_keys(signature):
                distance_part = builder.and_(bits, SHORT_KEY_ROW(~SHORT_NUMBER_MASK))
                number_part = builder.trunc(builder.add(row, row.type(step)), vectors.INT)
            else:
                distance_part = builder.shl(builder.zext(bits, KEY_ROW), KEY_ROW(32))
                number_part = builder.add(row, row.type(step + BIAS))
            key_row = builder.add(distance_part, vectors.splat(builder, number_part, LANES))
            vectors.store(builder, keys, offset, key_row)

    return types.void(keys, tile, source, period, types.int64, types.int64, types.int64), generate


def _sum_squares(builder: Any, tile: Any, source: Any, period: Any, candidates: list[Any]) -> list[Any]:
    """For each of the `candidates`, a variable that holds its squared distances to the centres of `tile`."""
    width = builder.extract_value(source.shape, 1)
    row_offsets = [builder.mul(candidate, width) for candidate in candidates]
    totals = [cgutils.alloca_once_value(builder, _FLOAT_ROW(None)) for _ in candidates]

    with cgutils.for_range(builder, width) as loop:
        column = loop.index
        centres = vectors.load(builder, tile, builder.mul(column, vectors.LONG(LANES)), _FLOAT_ROW)

        def add_column(column_period: Any) -> None:
            for row_offset, total in zip(row_offsets, totals, strict=True):
                coordinate = vectors.item(builder, source, builder.add(row_offset, column))
                candidate = vectors.splat(builder, coordinate, LANES)
                square = vectors.squared_gap(builder, candidate, centres, column_period)
                builder.store(builder.fadd(builder.load(total), square), total)

        vectors.branch_on_period(builder, vectors.item(builder, period, column), add_column)
    return totals


@intrinsic  # type: ignore[untyped-decorator]
def _rows_tie(typing_context: Any, short_keys: Any, row: Any, other_row: Any) -> Any:
    """Whether in any lane two rows of short keys have the same distance."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (short_keys,) = vectors.arrays(context, builder, signature, args, 1)
        row, other_row = args[1:]
        keys = vectors.load(builder, short_keys, builder.mul(row, row.type(LANES)), SHORT_KEY_ROW)
        other_keys = vectors.load(builder, short_keys, builder.mul(other_row, row.type(LANES)), SHORT_KEY_ROW)
        # Keys with the same distance differ only in the bits of their numbers.
        ties = builder.icmp_signed("<=", builder.xor(keys, other_keys), SHORT_KEY_ROW(SHORT_NUMBER_MASK))
        bit_per_lane = ir.IntType(LANES)
        return builder.icmp_unsigned("!=", builder.bitcast(ties, bit_per_lane), bit_per_lane(0))

    return types.boolean(short_keys, types.int64, types.int64), generate
