"""Sorts the candidates of eight centres at a time, one centre in each SIMD lane, with no branch.

A candidate's key is its squared distance's 32 bits above its 32-bit number, so the order of keys is
"nearest first, ties to the lower index" with nothing dropped. Keys are compared as float64, because
processors without AVX-512 have no vector minimum of int64. They lie in a table `[rows, LANES]`, with a column
for each centre, and sorting networks work on blocks of eight rows.

A short key is an int32: the distance's leading 24 bits above the candidate's place in its event. Short keys
sort twice as fast, but their order is only right where those leading bits differ.

Outside the table, a centre's edges are consecutive in a flat array. `ranges` `[2, LANES]` holds the start of
each lane's edges in that array, and their number.
"""

from collections.abc import Callable, Iterator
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

LANES = 8  # centres that are sorted side by side
BLOCK = 8  # rows in a block of the table

# Added to every key so that none is a denormal number, which a processor may be set to treat as zero.
BIAS = 1 << 52
# The key of padding. It has the bits of float64 infinity, so it is above any candidate's key.
NO_CANDIDATE = 0x7FF << 52
# The bits of a key that hold the candidate's number.
NUMBER_MASK = 0xFFFFFFFF
# The same two for short keys.
SHORT_NO_CANDIDATE = 0x7FFFFFFF
SHORT_NUMBER_MASK = 0xFF

# LLVM's types for one row of a table.
KEY_ROW = ir.VectorType(vectors.LONG, LANES)
SHORT_KEY_ROW = ir.VectorType(vectors.INT, LANES)

_CACHE_LINE_BYTES = 64
_KEY_BYTES = 8


@inline
def new_table(rows: int) -> Integers:
    """An unfilled table with room for `rows` rounded up to whole blocks, and each row on one cache line."""
    size = (rows + BLOCK) * LANES
    memory = np.empty(size + LANES, np.int64)
    bytes_to_next_line = -np.int64(memory.ctypes.data) % _CACHE_LINE_BYTES
    start = bytes_to_next_line // _KEY_BYTES
    return memory[start : start + size].reshape(-1, LANES)


def has_short_keys(signature: Any) -> bool:
    """Whether the table that an intrinsic takes first is one of short keys."""
    return bool(signature.args[0].dtype == types.int32)


def block_offsets(builder: Any, first_row: Any, lane: int = 0) -> list[Any]:
    """Where in a table `lane` lies, in each row of the block that starts at `first_row`."""
    start = builder.mul(first_row, first_row.type(LANES))
    return [builder.add(start, first_row.type(step * LANES + lane)) for step in range(BLOCK)]


# Sorting networks. A network is a fixed list of pairs of slots, each of which is put in order in turn.


def _merge_network(slots: list[int]) -> Iterator[tuple[int, int]]:
    """The comparisons of Batcher's odd-even merge of the two sorted halves of `slots`."""
    if len(slots) == 2:
        yield slots[0], slots[1]
        return
    yield from _merge_network(slots[::2])
    yield from _merge_network(slots[1::2])
    yield from zip(slots[1:-1:2], slots[2::2], strict=True)


def _sort_network(slots: list[int]) -> Iterator[tuple[int, int]]:
    """The comparisons of Batcher's odd-even merge sort of `slots`."""
    if len(slots) > 1:
        middle = len(slots) // 2
        yield from _sort_network(slots[:middle])
        yield from _sort_network(slots[middle:])
        yield from _merge_network(slots)


def _network_intrinsic(network: Callable[[list[int]], Iterator[tuple[int, int]]], kept_rows: int) -> Any:
    """An intrinsic `(keys, first_rows)` that runs a network on the blocks that start at a tuple of rows.

    Only the least `kept_rows` keys are written back, and LLVM drops the comparisons that they do not need.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (keys,) = vectors.arrays(context, builder, signature, args, 1)
        first_rows = cgutils.unpack_tuple(builder, args[1])
        if has_short_keys(signature):
            vector_type = SHORT_KEY_ROW
            compare = builder.icmp_signed
        else:
            # Without AVX-512, half the lanes at a time: the sixteen rows of a merge then fit the registers.
            lanes = LANES if vectors.has(context, "avx512f") else LANES // 2
            vector_type = ir.VectorType(ir.DoubleType(), lanes)
            compare = builder.fcmp_ordered

        for lane in range(0, LANES, vector_type.count):
            offsets = []
            for first_row in first_rows:
                offsets += block_offsets(builder, first_row, lane)
            rows = [vectors.load(builder, keys, offset, vector_type) for offset in offsets]
            for low, high in network(list(range(len(rows)))):
                a = rows[low]
                b = rows[high]
                rows[low] = builder.select(compare("<", a, b), a, b)
                rows[high] = builder.select(compare(">", b, a), b, a)
            for row in range(kept_rows):
                vectors.store(builder, keys, offsets[row], rows[row])

    @intrinsic  # type: ignore[untyped-decorator]
    def run_network(typing_context: Any, keys: Any, first_rows: Any) -> Any:
        return types.void(keys, first_rows), generate

    return run_network


# Sorts one block.
sort_block = _network_intrinsic(_sort_network, BLOCK)
# Merges two sorted blocks: the first gets the least eight keys, and the second the others.
merge_blocks = _network_intrinsic(_merge_network, 2 * BLOCK)
# The same for the first block, but it leaves the second as it was, which is quicker.
merge_front = _network_intrinsic(_merge_network, BLOCK)


# Moving a block between the table and a flat array


def _lane_ranges(builder: Any, ranges: Any, row: Any) -> Iterator[tuple[Any, Any]]:
    """Each lane's start and length in the flat array, leaving out its edges before `row`."""
    for lane in range(LANES):
        start = vectors.item(builder, ranges, lane)
        length = vectors.item(builder, ranges, LANES + lane)
        yield builder.add(start, row), builder.sub(length, row)


@intrinsic  # type: ignore[untyped-decorator]
def _read_block(typing_context: Any, keys: Any, flat: Any, ranges: Any, row: Any) -> Any:
    """Fill the block of `keys` at `row` from each lane's range of `flat`, padded with `NO_CANDIDATE`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        keys, flat, ranges = vectors.arrays(context, builder, signature, args, 3)
        row = args[3]
        lanes = [
            vectors.load_first(builder, flat, start, length, KEY_ROW(NO_CANDIDATE))
            for start, length in _lane_ranges(builder, ranges, row)
        ]
        offsets = block_offsets(builder, row)
        for offset, key_row in zip(offsets, vectors.transpose(builder, lanes), strict=True):
            vectors.store(builder, keys, offset, key_row)

    return types.void(keys, flat, ranges, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def write_neighbors(typing_context: Any, keys: Any, flat: Any, ranges: Any, row: Any, first_node: Any) -> Any:
    """Write `first_node` plus the numbers in the block of `keys` at `row` to each lane's range of `flat`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        keys, flat, ranges = vectors.arrays(context, builder, signature, args, 3)
        row, first_node = args[3:]
        if has_short_keys(signature):
            row_type = SHORT_KEY_ROW
            number_mask = SHORT_NUMBER_MASK
        else:
            row_type = KEY_ROW
            number_mask = NUMBER_MASK

        key_rows = [vectors.load(builder, keys, offset, row_type) for offset in block_offsets(builder, row)]
        neighbors_by_lane = []
        for lane_keys in vectors.transpose(builder, key_rows):
            numbers = builder.zext(builder.and_(lane_keys, row_type(number_mask)), KEY_ROW)
            neighbors_by_lane.append(builder.add(numbers, vectors.splat(builder, first_node, LANES)))

        # AMD's masked store is several times as slow as a plain one, so it is used only if a range ends here.
        lane_ranges = list(_lane_ranges(builder, ranges, row))
        takes_block = [builder.icmp_signed(">=", length, length.type(BLOCK)) for _, length in lane_ranges]
        with builder.if_else(reduce(builder.and_, takes_block)) as (all_take_block, some_range_ends):
            with all_take_block:
                for (start, _), neighbors in zip(lane_ranges, neighbors_by_lane, strict=True):
                    vectors.store(builder, flat, start, neighbors)
            with some_range_ends:
                for (start, length), neighbors in zip(lane_ranges, neighbors_by_lane, strict=True):
                    vectors.store_first(builder, flat, start, length, neighbors)

    return types.void(keys, flat, ranges, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _write_centres(typing_context: Any, flat: Any, ranges: Any, row: Any, first_centre: Any) -> Any:
    """Write `first_centre + lane` to a block's worth of each lane's range of `flat`, from `row` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        flat, ranges = vectors.arrays(context, builder, signature, args, 2)
        row, first_centre = args[2:]
        for lane, (start, length) in enumerate(_lane_ranges(builder, ranges, row)):
            centre = builder.add(first_centre, vectors.LONG(lane))
            vectors.store_first(builder, flat, start, length, vectors.splat(builder, centre, BLOCK))

    return types.void(flat, ranges, types.int64, types.int64), generate


@kernel
def sort_keys(starts: Integers, index: Integers) -> None:
    """Turn the keys in `index[0]` into neighbours, nearest first, and write their centres to `index[1]`.

    Centre `i` has the edges from `starts[i]` to `starts[i + 1]`.
    """
    centre_count = len(starts) - 1
    shortest = 0
    longest = 0
    for centre in range(centre_count):
        length = starts[centre + 1] - starts[centre]
        shortest = min(shortest, length)
        longest = max(longest, length)
    if starts[0] != 0 or shortest < 0 or starts[-1] != index.shape[1]:
        raise ValueError("the offsets must rise from 0 to the number of edges")
    keys = new_table(longest)
    ranges = np.empty((2, LANES), np.int64)
    neighbors = index[0]
    centres = index[1]

    for first_centre in range(0, centre_count, LANES):
        row_count = 0
        for lane in range(LANES):
            # A lane beyond the last centre gets an empty range.
            start = starts[np.uint64(min(first_centre + lane, centre_count))]
            stop = starts[np.uint64(min(first_centre + lane + 1, centre_count))]
            ranges[0, lane] = start
            ranges[1, lane] = stop - start
            row_count = max(row_count, stop - start)

        for row in range(0, row_count, BLOCK):
            _read_block(keys, neighbors, ranges, row)
            sort_block(keys, (row,))
            _write_centres(centres, ranges, row, first_centre)

        # Batcher's odd-even merge sort, with sorted blocks for values and their merge for a comparison.
        # Each round merges pairs of sorted runs, comparing blocks at ever smaller gaps.
        run_length = BLOCK
        while run_length < row_count:
            gap = run_length
            while gap >= BLOCK:
                for row in range(0, row_count - gap, BLOCK):
                    # At the first gap the even stretches of `gap` rows lead, and later the odd ones.
                    leads = bool(row & gap) == (gap < run_length)
                    # The two blocks must also lie in the same pair of runs.
                    if leads and (row ^ (row + gap)) < 2 * run_length:
                        merge_blocks(keys, (row, row + gap))
                gap >>= 1
            run_length *= 2

        for row in range(0, row_count, BLOCK):
            write_neighbors(keys, neighbors, ranges, row, 0)
