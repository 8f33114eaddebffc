"""The nearest `k` by brute force on float32 positions, for eight centres at a time, one in each SIMD lane."""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaggraph._jit import kernel
from jaggraph._neighbors import sorting, vectors
from jaggraph._neighbors.metric import Floats, Integers
from jaggraph._neighbors.sorting import BIAS, BLOCK, KEYS, LANES, NOBODY, NUMBER

_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(vectors.INT, LANES)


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

    for place, node, total in zip(sorting.block_offsets(builder, row), nodes, sums, strict=True):
        bits = builder.bitcast(vectors.least(builder, builder.load(total), _FLOATS(np.inf)), _INTS)
        high = builder.shl(builder.zext(bits, KEYS), KEYS(32))
        low = builder.add(node, node.type(BIAS))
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
    centres = np.empty((len(period), LANES), np.float32)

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

            for row in range(0, size, BLOCK):
                _measure(keys, centres, source, period, row, first, first + size - 1)
            for row in range(size, size + -size % BLOCK):
                for lane in range(LANES):
                    keys[row, lane] = NOBODY
            if same:
                for lane in range(lanes):
                    keys[tile - first + lane, lane] = NOBODY

            if len(starts) == 0:
                for lane in range(lanes):
                    within = 0
                    for row in range(size):
                        within += keys[row, lane] <= limit
                    degree[tile + lane] = min(degree[tile + lane], within)
                continue

            # A selection sort of blocks: each pass brings the least eight remaining keys to the front.
            for row in range(0, size, BLOCK):
                sorting.sort_block(keys, (row,))
            for front in range(0, most, BLOCK):
                for row in range(front + BLOCK, size, BLOCK):
                    if front + BLOCK < most:
                        sorting.merge_blocks(keys, (front, row))
                    else:
                        sorting.merge_front(keys, (front, row))
            ranges[:] = 0
            for lane in range(lanes):
                start, length = starts[tile + lane], degree[tile + lane]
                if length > size or start < 0 or start + length > len(neighbors):
                    raise ValueError("a centre's neighbours do not fit their place")
                ranges[0, lane], ranges[1, lane] = start, length
            for row in range(0, most, BLOCK):
                sorting.write_block(keys, neighbors, ranges, row)
