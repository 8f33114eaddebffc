"""Sorts the candidates of eight centres at a time, one centre in each SIMD lane, with no branch.

A candidate's key is its squared distance's 32 bits above its 32-bit number, so the order of keys is
"nearest first, ties to the lower index" with nothing dropped. Keys are compared as float64, because
processors without AVX-512 have no vector minimum of int64. They lie in a table `[rows, LANES]`, and sorting
networks work on blocks of eight rows.

A short key is an int32: the distance's leading 24 bits above the candidate's place in its event. Short keys
sort twice as fast, but their order is only right where those leading bits differ.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaggraph._jit import inline, kernel
from jaggraph._neighbors import vectors
from jaggraph._neighbors.metric import Integers

LANES = 8
BLOCK = 8
# Added to every key so that none is a denormal number, which a processor may be set to treat as zero.
BIAS = 1 << 52
# The bits of float64 infinity: above any candidate's key.
NOBODY = 0x7FF << 52
NUMBER = 0xFFFFFFFF
SHORT_NOBODY, SHORT_NUMBER = 0x7FFFFFFF, 0xFF

KEYS, SHORT_KEYS = ir.VectorType(vectors.LONG, LANES), ir.VectorType(vectors.INT, LANES)


def has_short_keys(signature: Any) -> bool:
    """Whether the table that an intrinsic takes first is one of short keys."""
    return bool(signature.args[0].dtype == types.int32)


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


def block_offsets(builder: Any, first: Any, lane: int = 0) -> list[Any]:
    """Where in a table `lane` lies, in each row of the block that starts at row `first`."""
    start = builder.mul(first, first.type(LANES))
    return [builder.add(start, first.type(step * LANES + lane)) for step in range(BLOCK)]


def _network(comparisons: Callable[[list[int]], Iterator[tuple[int, int]]], kept: int) -> Any:
    """An intrinsic `(keys, rows)` that runs a network on the blocks that start at a tuple of rows.

    Only the least `kept` keys are written back, and LLVM drops the comparisons that they do not need.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (keys,) = vectors.arrays(context, builder, signature, args, 1)
        firsts = cgutils.unpack_tuple(builder, args[1])
        if has_short_keys(signature):
            kind, compare = SHORT_KEYS, builder.icmp_signed
        else:
            # Without AVX-512, half the lanes at a time: the sixteen rows of a merge then fit the registers.
            lanes = LANES if vectors.has(context, "avx512f") else LANES // 2
            kind, compare = ir.VectorType(ir.DoubleType(), lanes), builder.fcmp_ordered
        for lane in range(0, LANES, kind.count):
            places = [place for first in firsts for place in block_offsets(builder, first, lane)]
            values = [vectors.load(builder, keys, place, kind) for place in places]
            for low, high in comparisons(list(range(len(places)))):
                a, b = values[low], values[high]
                values[low] = builder.select(compare("<", a, b), a, b)
                values[high] = builder.select(compare(">", b, a), b, a)
            for value, place in zip(values[:kept], places, strict=False):
                vectors.store(builder, keys, place, value)

    return intrinsic(lambda _, keys, rows: (types.void(keys, rows), generate))


sort_block = _network(_sorting, BLOCK)
merge_blocks = _network(_merging, 2 * BLOCK)
merge_front = _network(_merging, BLOCK)


def _lane_ranges(builder: Any, ranges: Any, row: Any) -> Iterator[tuple[Any, Any]]:
    """Each lane's start and length from `row` on. `ranges` `[2, LANES]` has those from row 0 on."""
    for lane in range(LANES):
        start, length = vectors.item(builder, ranges, lane), vectors.item(builder, ranges, LANES + lane)
        yield builder.add(start, row), builder.sub(length, row)


def _generate_read(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """Fill the block of `keys` at `row` from each lane's range of `flat`, and with `NOBODY` past its end."""
    keys, flat, ranges = vectors.arrays(context, builder, signature, args, 3)
    lanes = [
        vectors.load_first(builder, flat, *each, KEYS(NOBODY))
        for each in _lane_ranges(builder, ranges, args[3])
    ]
    for place, value in zip(block_offsets(builder, args[3]), vectors.transpose(builder, lanes), strict=True):
        vectors.store(builder, keys, place, value)


def _generate_write(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """Write `first` plus the numbers in the block of `keys` at `row` to each lane's range of `flat`."""
    keys, flat, ranges = vectors.arrays(context, builder, signature, args, 3)
    row, first = args[3:]
    kind, number = (SHORT_KEYS, SHORT_NUMBER) if has_short_keys(signature) else (KEYS, NUMBER)
    rows = [vectors.load(builder, keys, place, kind) for place in block_offsets(builder, row)]
    values = [
        builder.add(
            builder.zext(builder.and_(lane, kind(number)), KEYS), vectors.splat(builder, first, LANES)
        )
        for lane in vectors.transpose(builder, rows)
    ]
    lanes = list(_lane_ranges(builder, ranges, row))
    full = reduce(
        builder.and_, [builder.icmp_signed(">=", length, length.type(BLOCK)) for _, length in lanes]
    )
    # AMD's masked store is several times as slow as a plain one.
    with builder.if_else(full) as (whole, part):
        with whole:
            for (start, _), value in zip(lanes, values, strict=True):
                vectors.store(builder, flat, start, value)
        with part:
            for each, value in zip(lanes, values, strict=True):
                vectors.store_first(builder, flat, *each, value)


def _generate_centres(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """Write `first + lane` to a block's worth of each lane's range of `flat`, from `row` on."""
    flat, ranges = vectors.arrays(context, builder, signature, args, 2)
    for lane, each in enumerate(_lane_ranges(builder, ranges, args[2])):
        centre = builder.add(args[3], vectors.LONG(lane))
        vectors.store_first(builder, flat, *each, vectors.splat(builder, centre, BLOCK))


_read_block = intrinsic(
    lambda _, keys, flat, ranges, row: (types.void(keys, flat, ranges, types.int64), _generate_read)
)
write_block = intrinsic(
    lambda _, keys, flat, ranges, row, first: (
        types.void(keys, flat, ranges, types.int64, types.int64),
        _generate_write,
    )
)
_write_centres = intrinsic(
    lambda _, flat, ranges, row, first: (
        types.void(flat, ranges, types.int64, types.int64),
        _generate_centres,
    )
)


@inline
def new_table(rows: int) -> Integers:
    """Room for `rows` rounded up to whole blocks, with each row on one cache line."""
    size = (rows + BLOCK) * LANES
    room = np.empty(size + LANES, np.int64)
    skip = -np.int64(room.ctypes.data) % 64 // 8
    return room[skip : skip + size].reshape(-1, LANES)


@kernel
def sort_keys(starts: Integers, index: Integers) -> None:
    """Turn the keys in `index[0]` into neighbours, nearest first, and write their centres to `index[1]`.

    Centre `i` has the edges from `starts[i]` to `starts[i + 1]`.
    """
    count, shortest, longest = len(starts) - 1, 0, 0
    for centre in range(count):
        length = starts[centre + 1] - starts[centre]
        shortest, longest = min(shortest, length), max(longest, length)
    if starts[0] != 0 or shortest < 0 or starts[-1] != index.shape[1]:
        raise ValueError("the offsets must rise from 0 to the number of edges")
    keys, ranges = new_table(longest), np.empty((2, LANES), np.int64)
    neighbors, centres = index[0], index[1]

    for tile in range(0, count, LANES):
        rows = 0
        for lane in range(LANES):
            start, stop = (
                starts[np.uint64(min(tile + lane, count))],
                starts[np.uint64(min(tile + lane + 1, count))],
            )
            ranges[0, lane], ranges[1, lane], rows = start, stop - start, max(rows, stop - start)
        for row in range(0, rows, BLOCK):
            _read_block(keys, neighbors, ranges, row)
            sort_block(keys, (row,))
            _write_centres(centres, ranges, row, tile)
        # Batcher's odd-even merge sort, with sorted blocks for values and their merge for a comparison.
        span = BLOCK
        while span < rows:
            gap = span
            while gap >= BLOCK:
                for row in range(0, rows - gap, BLOCK):
                    if bool(row & gap) == (gap < span) and row ^ (row + gap) < 2 * span:
                        merge_blocks(keys, (row, row + gap))
                gap >>= 1
            span *= 2
        for row in range(0, rows, BLOCK):
            write_block(keys, neighbors, ranges, row, 0)
