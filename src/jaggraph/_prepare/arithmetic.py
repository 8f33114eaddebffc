"""Does float32 arithmetic on columns, and writes the results as a matrix or cuts by them.

It works on a few hundred rows at a time, so that no intermediate value leaves the processor's cache, and
holds the GIL for none of it. The arithmetic is NumPy's own loops, so the results are NumPy's.
The epoch is 1.07 times as fast as with whole-array calls (`benchmarks/kernels.py`).
"""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils, types
from numba.extending import intrinsic

from jaggraph._jit import inline, kernel
from jaggraph._prepare import copying
from jaggraph._prepare.ufunc_loops import float32_loop
from jaggraph._sources.column import Array

_BLOCK_VALUES = 1 << 15  # in all the slots together
_LANES, _GAP = 8, 16
_INPUT, _CONSTANT, _HYPOT, _LOOP = range(4)


class Arithmetic:
    """A list of instructions. Each fills a slot, and is known by that slot's number.

    They run for `rows`, integers `[ways, n]`, and each column looks up its `n` values by one way.
    """

    def __init__(self) -> None:
        self._arrays: list[Array] = []  # owns the memory that the instructions point to
        self._code = array("q")

    def _add(self, kind: int, a: int, b: int = -1, c: int = -1, d: int = -1, e: int = -1) -> int:
        self._code.extend((kind, a, b, c, d, e))
        return len(self._code) // 6 - 1

    def _table(self) -> Array:
        return np.frombuffer(self._code, np.int64).reshape(-1, 6)

    def columns(self, values: Array, way: int = 0) -> list[int]:
        """A slot for each column of contiguous float32 `[length, ...]`."""
        if values.dtype != np.float32 or not values.flags.c_contiguous:
            raise RuntimeError("a column is not contiguous float32. Please report this.")
        self._arrays.append(values)
        start, width = copying.address(values), math.prod(values.shape[1:])
        return [self._add(_INPUT, start + 4 * column, width, len(values), way) for column in range(width)]

    def constant(self, value: Any) -> int:
        return self._add(_CONSTANT, int(np.float32(value).view(np.uint32)))

    def apply(self, ufunc: str, *slots: int) -> int:
        """A ufunc of one or two slots. Any but "hypot" needs a `float32_loop`."""
        if ufunc == "hypot":
            return self._add(_HYPOT, 0, 0, 0, *slots)
        loop = float32_loop(ufunc)
        assert loop is not None
        return self._add(_LOOP, *loop, *slots)

    def matrix(self, slots: Sequence[int], length: int, rows: Array | None) -> tuple[Array, bool]:
        """Those slots side by side, at `rows` or else the first `length`; and whether all is finite."""
        out = np.empty((length if rows is None else rows.shape[-1], len(slots)), np.float32)
        ways = np.empty((0, 0), np.int64) if rows is None else np.atleast_2d(rows)
        return out, not out.size or _write(self._table(), ways, np.array(slots), out)

    def keep_less(self, low: int, high: int, or_equal: bool, rows: Array, count: int) -> int:
        """Of the first `count` of `rows`, moves to the front those where one slot is below another.

        Gives their number.
        """
        return _keep_less(self._table(), rows, count, low, high, or_equal)


@intrinsic  # type: ignore[untyped-decorator]
def _call(_: Any, loop: Any, context: Any, operands: Any, count: Any, strides: Any, data: Any) -> Any:
    """Calls one of NumPy's strided loops. Every argument is an address."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        kind = ir.FunctionType(cgutils.int32_t, [cgutils.voidptr_t] * 5)
        function = builder.inttoptr(args[0], kind.as_pointer())
        builder.call(function, [builder.inttoptr(arg, cgutils.voidptr_t) for arg in args[1:]])

    return types.void(*[types.int64] * 6), generate


@intrinsic  # type: ignore[untyped-decorator]
def _transpose(_: Any, columns: Any, offset: Any, target: Any, row_bytes: Any) -> Any:
    """Writes 8 rows from the floats at `offset` in 8 columns, whose addresses are at `columns`."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        vector = ir.VectorType(cgutils.int32_t, _LANES)

        def at(address: Any, shift: Any, kind: Any) -> Any:
            return builder.inttoptr(builder.add(address, shift), kind.as_pointer())

        starts = (builder.load(at(args[0], args[0].type(8 * i), args[0].type)) for i in range(_LANES))
        lines = [builder.load(at(start, args[1], vector), align=4) for start in starts]
        # Each round swaps one bit of a value's line with that bit of its place in the line.
        for bit in (1, 2, 4):
            for low in (line for line in range(_LANES) if not line & bit):
                pair = lines[low], lines[low + bit]
                for side in (0, bit):
                    places = [(place & ~bit | side) + _LANES * bool(place & bit) for place in range(_LANES)]
                    lines[low + side] = builder.shuffle_vector(*pair, vector(places))
        for row, line in enumerate(lines):
            builder.store(line, at(args[2], builder.mul(args[3], args[3].type(row)), vector), align=4)

    return types.void(*[types.int64] * 4), generate


@inline
def _floats(address: int, count: int) -> Any:
    return numba.carray(copying.pointer(address), count, np.float32)


@inline
def _scratch(code: Array) -> Array:
    """A line for each slot: a block, and a gap. Older NumPy rounds differently if two operands touch."""
    block = min(max(_BLOCK_VALUES // len(code) // _LANES, 1), 126) * _LANES
    return np.empty((len(code), block + _GAP), np.float32)


@kernel
def _write(code: Array, rows: Array, slots: Array, out: Array) -> bool:
    scratch, places, finite = _scratch(code), np.empty(len(code) + 7, np.int64), True
    columns, block = np.empty(len(slots) + _LANES, np.int64), scratch.shape[1] - _GAP
    for first in range(0, len(out), block):
        size = min(block, len(out) - first)
        _fill_slots(code, rows, first, size, scratch, places)
        for column in range(len(columns)):
            columns[column] = places[slots[min(column, len(slots) - 1)]]
        finite &= _all_finite(columns[: len(slots)], size)
        _write_rows(columns, out[first:], size)
    return finite


@kernel
def _keep_less(code: Array, rows: Array, count: int, low: int, high: int, or_equal: bool) -> int:
    if count > rows.shape[1]:
        raise IndexError("there are not so many rows")
    scratch, places, done = _scratch(code), np.empty(len(code) + 7, np.int64), 0
    block = scratch.shape[1] - _GAP
    chosen = np.empty(block, np.uint32)
    for first in range(0, count, block):
        size, kept = min(block, count - first), np.uint64(0)
        _fill_slots(code, rows, first, size, scratch, places)
        a, b = _floats(places[low], size), _floats(places[high], size)
        for row in range(size):
            chosen[kept] = row
            kept += np.uint64(a[row] <= b[row] if or_equal else a[row] < b[row])
        for way in range(len(rows)):
            old, new = rows[way, first:], rows[way, done:]
            for row in range(kept):
                new[row] = old[chosen[row]]
        done += int(np.int64(kept))
    return done


@kernel
def _fill_slots(code: Array, rows: Array, first: int, size: int, scratch: Array, places: Array) -> None:
    """Runs the instructions for one block. `places` gets the address of each slot's values."""
    for slot in range(len(code)):
        kind, own = code[slot, 0], scratch[slot]
        places[slot] = own.ctypes.data
        if kind == _CONSTANT and not first:
            own.view(np.uint32)[:size] = code[slot, 1]
        elif kind == _INPUT:
            places[slot] = _load(code[slot], rows, first, size, own)
        elif kind == _HYPOT:
            a, b = _floats(places[code[slot, 4]], size), _floats(places[code[slot, 5]], size)
            for row in range(size):
                own[row] = np.sqrt(np.float64(a[row]) * a[row] + np.float64(b[row]) * b[row])
        elif kind == _LOOP:
            _run_loop(code, slot, places, size, places[len(code) :])


@inline
def _load(instruction: Array, rows: Array, first: int, size: int, own: Array) -> int:
    """The address of a block of one column, which is copied to `own` unless it is contiguous."""
    start, step, length, way = instruction[1], instruction[2], instruction[3], instruction[4]
    values, outside = _floats(start, length * step), first + size > length
    at = rows[way, first : first + size] if way < len(rows) else np.empty(0, rows.dtype)
    if len(rows):
        outside = len(at) < size
        for row in range(len(at)):
            outside |= np.uint64(at[row]) >= np.uint64(length)
    if outside:
        raise IndexError("a row is outside its column")
    if len(rows):
        if step == 1:
            for row in range(size):
                own[row] = values[np.uint64(at[row])]
        else:
            for row in range(size):
                own[row] = values[np.uint64(at[row] * step)]
    elif step > 1:
        for row in range(size):
            own[row] = values[np.uint64((first + row) * step)]
    return int(np.int64(own.ctypes.data) if len(rows) or step > 1 else start + 4 * first)


@inline
def _run_loop(code: Array, slot: int, places: Array, size: int, call: Array) -> None:
    """`call` has room for the operands' addresses, their strides and the count."""
    operands = 1 if code[slot, 5] < 0 else 2
    for number in range(operands + 1):
        operand = code[slot, 4 + number] if number < operands else slot
        call[number], call[3 + number] = places[operand], 4
    call[6], start = size, np.int64(call.ctypes.data)
    _call(code[slot, 1], code[slot, 2], start, start + 48, start + 24, code[slot, 3])


@inline
def _all_finite(columns: Array, size: int) -> bool:
    top = np.uint32(0)
    for address in columns:
        bits = numba.carray(copying.pointer(address), size, np.uint32)
        for row in range(size):
            top = max(top, np.uint32(bits[row] & np.uint32(0x7F800000)))
    return bool(top != 0x7F800000)


@inline
def _write_rows(columns: Array, out: Array, size: int) -> None:
    """The first `size` rows of `out`.

    Writing 8 columns at a time spills into later rows, which are written afterwards. So the last columns
    go first, and the last rows of the matrix go one value at a time.
    """
    width, table, target = out.shape[1], np.int64(columns.ctypes.data), np.int64(out.ctypes.data)
    quick = max(min(size, len(out) - _LANES), 0) // _LANES * _LANES
    for row in range(0, quick, _LANES):
        for column in range((width - 1) // _LANES * _LANES, -1, -_LANES):
            _transpose(table + 8 * column, 4 * row, target + 4 * (row * width + column), 4 * width)
    for column in range(width):
        values = _floats(columns[column], size)
        for row in range(quick, size):
            out[row, column] = values[row]
