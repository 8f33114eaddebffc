"""Writes a float32 matrix from its columns, doing the arithmetic of the columns on the way.

It works on a few hundred rows at a time, so that no intermediate value leaves the processor's cache, and
holds the GIL for none of it. The arithmetic is NumPy's own loops, so the results are NumPy's.
"""

import math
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
from jaggraph._read.column import Array

_BLOCK_VALUES = 1 << 15  # in all the slots together
_LANES = 8
_INPUT, _CONSTANT, _HYPOT, _LOOP = range(4)


class Matrix:
    """The instructions for one matrix. Each fills a slot, and is known by that slot's number.

    Columns have `length` values, of which the matrix takes `rows`; all of them if that is `None`.
    """

    def __init__(self, length: int, rows: Array | None) -> None:
        if rows is not None and not _all_below(rows, length):
            raise RuntimeError("a row is outside its matrix. Please report this.")
        self._length, self._rows = length, rows
        self._arrays: list[Array] = []  # owns the memory that the instructions point to
        self._code: list[tuple[int, ...]] = []

    def _add(self, *instruction: int) -> int:
        self._code.append((*instruction, *[-1] * (6 - len(instruction))))
        return len(self._code) - 1

    def columns(self, values: Array) -> list[int]:
        """A slot for each column of contiguous float32 `[length, ...]`."""
        if values.dtype != np.float32 or not values.flags.c_contiguous or len(values) != self._length:
            raise RuntimeError("the columns of a matrix do not line up. Please report this.")
        self._arrays.append(values)
        start, width = copying.address(values), math.prod(values.shape[1:])
        return [self._add(_INPUT, start + 4 * column, width) for column in range(width)]

    def constant(self, value: Any) -> int:
        self._arrays.append(np.array([value], np.float32))
        return self._add(_CONSTANT, copying.address(self._arrays[-1]))

    def apply(self, ufunc: str, *slots: int) -> int:
        """A ufunc of one or two slots. Any but "hypot" needs a `float32_loop`."""
        if ufunc == "hypot":
            return self._add(_HYPOT, 0, 0, 0, *slots)
        loop = float32_loop(ufunc)
        assert loop is not None
        return self._add(_LOOP, *loop, *slots)

    def write(self, slots: Sequence[int]) -> tuple[Array, bool]:
        """The matrix with those slots as its columns; and whether all is finite."""
        rows = np.empty(0, np.int64) if self._rows is None else self._rows
        out = copying.empty((self._length if self._rows is None else len(rows), len(slots)), np.float32)
        return out, not out.size or _write(np.array(self._code), self._length, rows, np.array(slots), out)


@kernel
def _all_below(rows: Array, length: int) -> bool:
    inside = True
    for row in rows:
        inside &= np.uint64(row) < np.uint64(length)
    return inside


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


@kernel
def _write(code: Array, length: int, rows: Array, slots: Array, out: Array) -> bool:
    block = min(max(_BLOCK_VALUES // len(code) // _LANES * _LANES, _LANES), 1024)
    scratch = np.empty((len(code), block + 2 * _LANES), np.float32)
    places, finite = np.empty(len(code), np.int64), True  # where each slot's values are
    call, columns = np.empty(7, np.int64), np.empty(len(slots) + _LANES, np.int64)
    for first in range(0, len(out), block):
        size = min(block, len(out) - first)
        for slot in range(len(code)):
            kind, own = code[slot, 0], scratch[slot]
            places[slot] = own.ctypes.data
            if kind == _CONSTANT:
                if not first:
                    own[:size] = _floats(code[slot, 1], 1)[0]
            elif kind == _INPUT and code[slot, 2] == 1 and not len(rows):
                places[slot] = code[slot, 1] + 4 * first
            elif kind == _INPUT:
                step, values = np.uint64(code[slot, 2]), _floats(code[slot, 1], length * code[slot, 2])
                for row in range(size):
                    own[row] = values[
                        np.uint64(rows[np.uint64(first + row)] if len(rows) else first + row) * step
                    ]
            elif kind == _HYPOT:
                a, b = _floats(places[code[slot, 4]], size), _floats(places[code[slot, 5]], size)
                for row in range(size):
                    own[row] = np.sqrt(np.float64(a[row]) * a[row] + np.float64(b[row]) * b[row])
            else:
                _run_loop(code, slot, places, size, call)
        for column in range(len(columns)):
            columns[column] = places[slots[min(column, len(slots) - 1)]]
        finite &= _all_finite(columns[: len(slots)], size)
        _write_rows(columns, out[first:], size)
    return finite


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
