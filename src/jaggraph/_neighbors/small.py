"""Brute force on float32 positions, for eight centres at a time, one in each SIMD lane.

A candidate's key is its squared distance's 32 bits above its 32-bit number, so the order of keys is
"nearest first, ties to the lower index" with nothing dropped. Keys are compared as float64, because
processors without AVX-512 have no vector minimum of int64. Sorting networks on blocks of eight keys then
select with no branch. The vector steps are LLVM IR, as Numba's vectoriser cannot be relied on to find them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaggraph._jit import kernel
from jaggraph._neighbors.metric import Floats, Integers

LANES = 8
BLOCK = 8
# Added to every key so that none is a denormal number, which a processor may be set to treat as zero.
BIAS = 1 << 52
# The bits of float64 infinity: above any candidate's key.
NOBODY = 0x7FF << 52
NUMBER = 0xFFFFFFFF

_FLOATS, _DOUBLES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.DoubleType(), LANES // 2)
_INTS, _LONGS = ir.VectorType(ir.IntType(32), LANES), ir.VectorType(ir.IntType(64), LANES)


def _merging(slots: list[int]) -> Iterator[tuple[int, int]]:
    """The comparisons of Batcher's odd-even merge of the two sorted halves of `slots`."""
    if len(slots) == 2:
        yield slots[0], slots[1]
        return
    yield from _merging(slots[::2])
    yield from _merging(slots[1::2])
    yield from zip(slots[1:-1:2], slots[2::2], strict=True)


def _sorting(slots: list[int]) -> Iterator[tuple[int, int]]:
    if len(slots) > 1:
        yield from _sorting(slots[: len(slots) // 2])
        yield from _sorting(slots[len(slots) // 2 :])
        yield from _merging(slots)


def _row(builder: Any, data: Any, row: Any, vector: Any) -> Any:
    """The address of one row of a contiguous `[rows, LANES]` array."""
    return builder.bitcast(builder.gep(data, [builder.mul(row, row.type(LANES))]), vector.as_pointer())


def _splat(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, ir.IntType(32)(0)), empty, _INTS(None))


def _least(builder: Any, a: Any, b: Any) -> Any:
    """The minimum, or `b` if either is NaN: the form that is one instruction."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _network(comparisons: Callable[[list[int]], Iterator[tuple[int, int]]], kept: int) -> Any:
    """An intrinsic `(keys, rows)` that runs a network on the blocks that start at a tuple of rows.

    Only the least `kept` keys are written back, and LLVM drops the comparisons that they do not need.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        keys = context.make_array(signature.args[0])(context, builder, args[0]).data
        # Half the lanes at a time, as the sixteen rows of a merge then just about fit AVX2's registers.
        for half in (keys, builder.gep(keys, [ir.IntType(64)(_DOUBLES.count)])):
            places = [
                _row(builder, half, builder.add(first, first.type(step)), _DOUBLES)
                for first in cgutils.unpack_tuple(builder, args[1])
                for step in range(BLOCK)
            ]
            values = [builder.load(place, align=8) for place in places]
            for low, high in comparisons(list(range(len(places)))):
                a, b = values[low], values[high]
                values[low] = _least(builder, a, b)
                values[high] = builder.select(builder.fcmp_ordered(">", b, a), b, a)
            for value, place in zip(values[:kept], places, strict=False):
                builder.store(value, place, align=8)

    return intrinsic(lambda _, keys, rows: (types.void(keys, rows), generate))


_sort, _merge, _merge_front = (
    _network(_sorting, BLOCK),
    _network(_merging, 2 * BLOCK),
    _network(_merging, BLOCK),
)


def _generate_keys(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """Fill the block of `keys` at `row` from the candidates `first + row` onwards, stopping at `last`."""
    keys, centres, source, period = (
        context.make_array(kind)(context, builder, value)
        for kind, value in zip(signature.args[:4], args[:4], strict=True)
    )
    row, first, last = args[4:]
    width = builder.extract_value(source.shape, 1)
    numbers = [builder.add(row, row.type(step)) for step in range(BLOCK)]
    nodes = [builder.add(first, number) for number in numbers]
    nodes = [builder.select(builder.icmp_signed("<", node, last), node, last) for node in nodes]
    points = [builder.gep(source.data, [builder.mul(node, width)]) for node in nodes]
    sums = [cgutils.alloca_once(builder, _FLOATS) for _ in points]
    for total in sums:
        builder.store(_FLOATS(None), total)

    with cgutils.for_range(builder, width) as column:
        centre = builder.load(_row(builder, centres.data, column.index, _FLOATS), align=4)
        turn = builder.load(builder.gep(period.data, [column.index]))
        with builder.if_else(builder.fcmp_ordered("<", turn, turn.type(np.inf))) as branches:
            for branch, periodic in zip(branches, (True, False), strict=True):
                with branch:
                    for point, total in zip(points, sums, strict=True):
                        value = builder.load(builder.gep(point, [column.index]))
                        gap = builder.fsub(_splat(builder, value), centre)
                        if periodic:
                            unsigned = builder.and_(builder.bitcast(gap, _INTS), _INTS(0x7FFFFFFF))
                            gap = builder.bitcast(unsigned, _FLOATS)
                            gap = _least(builder, builder.fsub(_splat(builder, turn), gap), gap)
                        builder.store(builder.fadd(builder.load(total), builder.fmul(gap, gap)), total)

    for number, total in zip(numbers, sums, strict=True):
        bits = builder.bitcast(_least(builder, builder.load(total), _FLOATS(np.inf)), _INTS)
        high = builder.shl(builder.zext(bits, _LONGS), _LONGS(32))
        key = builder.add(high, _splat(builder, builder.add(number, number.type(BIAS))))
        builder.store(key, _row(builder, keys.data, number, _LONGS), align=8)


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
    keys = np.empty((largest + BLOCK, LANES), np.int64)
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
                _sort(keys, (row,))
            for front in range(0, most, BLOCK):
                for row in range(front + BLOCK, size, BLOCK):
                    if front + BLOCK < most:
                        _merge(keys, (front, row))
                    else:
                        _merge_front(keys, (front, row))
            for lane in range(lanes):
                start = starts[tile + lane]
                for row in range(degree[tile + lane]):
                    # An unsigned index spares Numba's test for negative ones.
                    neighbors[np.uint64(start + row)] = first + (keys[row, lane] & NUMBER)


@kernel
def sort_keys(starts: Integers, index: Integers) -> None:
    """Turn the keys in `index[0]` into neighbours, nearest first, and write their centres to `index[1]`.

    Centre `i` has the edges from `starts[i]` to `starts[i + 1]`.
    """
    centres, largest = len(starts) - 1, 0
    for centre in range(centres):
        largest = max(largest, starts[centre + 1] - starts[centre])
    keys = np.empty((largest + BLOCK, LANES), np.int64)
    for tile in range(0, centres, LANES):
        lanes, rows = min(LANES, centres - tile), 0
        for centre in range(tile, tile + lanes):
            rows = max(rows, starts[centre + 1] - starts[centre])
        rows += -rows % BLOCK
        for row in range(rows):
            for lane in range(LANES):
                keys[row, lane] = NOBODY
        for lane in range(lanes):
            start = starts[tile + lane]
            for row in range(starts[tile + lane + 1] - start):
                keys[row, lane] = index[0, np.uint64(start + row)]

        for row in range(0, rows, BLOCK):
            _sort(keys, (row,))
        # Batcher's odd-even merge sort, with sorted blocks for values and their merge for a comparison.
        span = BLOCK
        while span < rows:
            gap = span
            while gap >= BLOCK:
                for group in range(gap & (span - 1), rows - gap, 2 * gap):
                    for row in range(group, min(group + gap, rows - gap), BLOCK):
                        if row ^ (row + gap) < 2 * span:
                            _merge(keys, (row, row + gap))
                gap >>= 1
            span *= 2

        for lane in range(lanes):
            start = starts[tile + lane]
            for row in range(starts[tile + lane + 1] - start):
                index[0, np.uint64(start + row)] = keys[row, lane] & NUMBER
                index[1, np.uint64(start + row)] = tile + lane
