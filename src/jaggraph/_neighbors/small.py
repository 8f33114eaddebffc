"""The nearest `k` by brute force on float32 positions, for eight centres at a time, one in each SIMD lane."""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaggraph._jit import inline, kernel
from jaggraph._neighbors import sorting, vectors
from jaggraph._neighbors.metric import Floats, Integers
from jaggraph._neighbors.sorting import (
    BIAS,
    BLOCK,
    KEYS,
    LANES,
    NOBODY,
    NUMBER,
    SHORT_KEYS,
    SHORT_NOBODY,
    SHORT_NUMBER,
)

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_FEW_COLUMNS = 4  # With more, distances lie too close together for short keys.


def _generate_keys(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """Fill the block of `keys` at `row` from the candidates `first + row` onwards, stopping at `last`."""
    keys, centres, source, period = vectors.arrays(context, builder, signature, args, 4)
    row, first, last = args[4:]
    width = builder.extract_value(source.shape, 1)
    nodes = [builder.add(builder.add(first, row), row.type(step)) for step in range(BLOCK)]
    points = [builder.select(builder.icmp_signed("<", node, last), node, last) for node in nodes]
    points = [builder.mul(point, width) for point in points]
    sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in points]

    with cgutils.for_range(builder, width) as column:
        centre = vectors.load(builder, centres, builder.mul(column.index, row.type(LANES)), _FLOATS)
        turn = vectors.item(builder, period, column.index)
        with builder.if_else(builder.fcmp_ordered("<", turn, turn.type(np.inf))) as branches:
            for branch, wrap in zip(branches, (turn, None), strict=True):
                with branch:
                    for point, total in zip(points, sums, strict=True):
                        value = vectors.item(builder, source, builder.add(point, column.index))
                        square = vectors.squared_gap(
                            builder, vectors.splat(builder, value, LANES), centre, wrap
                        )
                        builder.store(builder.fadd(builder.load(total), square), total)

    for step, (place, total) in enumerate(zip(sorting.block_offsets(builder, row), sums, strict=True)):
        bits = builder.bitcast(vectors.least(builder, builder.load(total), _FLOATS(np.inf)), SHORT_KEYS)
        if sorting.has_short_keys(signature):
            high = builder.and_(bits, SHORT_KEYS(~SHORT_NUMBER))
            low = builder.trunc(builder.add(row, row.type(step)), vectors.INT)
        else:
            high = builder.shl(builder.zext(bits, KEYS), KEYS(32))
            low = builder.add(row, row.type(step + BIAS))
        vectors.store(builder, keys, place, builder.add(high, vectors.splat(builder, low, LANES)))


_measure = intrinsic(
    lambda _, keys, centres, source, period, row, first, last: (
        types.void(keys, centres, source, period, types.int64, types.int64, types.int64),
        _generate_keys,
    )
)


def limit_key(limit: float) -> int:
    """The largest key of a candidate whose squared distance is at most `limit`."""
    return (int(np.float32(limit).view(np.int32)) << 32) + BIAS + NUMBER


@inline
def _fill(
    keys: Any, nobody: int, centres: Floats, source: Floats, period: Floats, first: int, size: int, own: int
) -> None:
    """The keys of an event's `size` candidates. Unless `own` is -1, the centres are those from `own` on."""
    for row in range(0, size, BLOCK):
        _measure(keys, centres, source, period, row, first, first + size - 1)
    for row in range(size, size + -size % BLOCK):
        for lane in range(LANES):
            keys[np.uint64(row), lane] = nobody
    for lane in range(min(LANES, size - own) if own >= 0 else 0):
        keys[np.uint64(own + lane), np.uint64(lane)] = nobody


@inline
def _select(keys: Any, size: int, most: int) -> None:
    """A selection sort of blocks: each pass brings the least eight remaining keys to the front.

    The blocks of short keys that are not selected are left sorted.
    """
    for row in range(0, size, BLOCK):
        sorting.sort_block(keys, (row,))
    for front in range(0, most, BLOCK):
        for row in range(front + BLOCK, size, BLOCK):
            if front + BLOCK < most or keys.itemsize == 4:
                sorting.merge_blocks(keys, (front, row))
            else:
                sorting.merge_front(keys, (front, row))


def _generate_tie(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Whether in any lane two rows of short keys have the same distance."""
    (keys,) = vectors.arrays(context, builder, signature, args, 1)
    a, b = (vectors.load(builder, keys, builder.mul(row, row.type(LANES)), SHORT_KEYS) for row in args[1:])
    ties = builder.icmp_signed("<=", builder.xor(a, b), SHORT_KEYS(SHORT_NUMBER))
    return builder.icmp_unsigned("!=", builder.bitcast(ties, ir.IntType(LANES)), ir.IntType(LANES)(0))


_tie = intrinsic(lambda _, keys, a, b: (types.boolean(keys, types.int64, types.int64), _generate_tie))


@inline
def _in_doubt(keys: Any, size: int, most: int) -> bool:
    """Whether a selected short key ties with the next in order, which may start any later block."""
    doubt = False
    for row in range(1, min(most + 1, size)):
        doubt |= _tie(keys, row - 1, row)
    for row in range(most + -most % BLOCK, size, BLOCK):
        doubt |= _tie(keys, most - 1, row)
    return doubt


@kernel
def search(
    pos: Floats,
    ptr: Integers,
    source: Floats,
    source_ptr: Integers,
    events: Integers,
    period: Floats,
    same: bool,
    limit: int,
    degree: Integers,
    starts: Integers,
    neighbors: Integers,
) -> None:
    """Write the nearest `degree[i]` candidates of each centre `i` of `events` at `neighbors[starts[i]:]`.

    With `starts` empty, lower `degree` `[N]` to the number of candidates with keys up to `limit` instead.
    """
    largest = 0
    for event in events:
        largest = max(largest, source_ptr[event + 1] - source_ptr[event])
    keys, ranges = sorting.new_table(largest), np.empty((2, LANES), np.int64)
    short_keys = sorting.new_table(SHORT_NUMBER + 1).view(np.int32).reshape(-1, LANES)
    centres = np.empty((len(period), LANES), np.float32)
    # Short keys are given up if they often leave the order in doubt, as for hits on a grid of sensors.
    trust = 64 if len(period) <= _FEW_COLUMNS else 0

    for event in events:
        first = source_ptr[event]
        size = source_ptr[event + 1] - first
        for tile in range(ptr[event], ptr[event + 1], LANES):
            lanes = min(LANES, ptr[event + 1] - tile)
            most = 0
            for lane in range(LANES):
                centre = tile + min(lane, lanes - 1)
                most = max(most, degree[centre])
                for column in range(len(period)):
                    centres[column, lane] = pos[centre, column]
            if most == 0:
                continue

            own = tile - first if same else -1
            if len(starts) == 0:
                _fill(keys, NOBODY, centres, source, period, first, size, own)
                for lane in range(lanes):
                    within = 0
                    for row in range(size):
                        within += keys[row, lane] <= limit
                    degree[tile + lane] = min(degree[tile + lane], within)
                continue

            ranges[:] = 0
            for lane in range(lanes):
                start, length = starts[tile + lane], degree[tile + lane]
                if length > size or start < 0 or start + length > len(neighbors):
                    raise ValueError("a centre's neighbours do not fit their place")
                ranges[0, lane], ranges[1, lane] = start, length

            if trust > 0 and size <= SHORT_NUMBER + 1:
                _fill(short_keys, SHORT_NOBODY, centres, source, period, first, size, own)
                _select(short_keys, size, most)
                if not _in_doubt(short_keys, size, most):
                    for row in range(0, most, BLOCK):
                        sorting.write_block(short_keys, neighbors, ranges, row, first)
                    trust += 1
                    continue
                trust -= 2
            _fill(keys, NOBODY, centres, source, period, first, size, own)
            _select(keys, size, most)
            for row in range(0, most, BLOCK):
                sorting.write_block(keys, neighbors, ranges, row, first)
