"""Kernels that copy between arrays known by address, so that one compilation serves every type and width.

Callers keep the arrays alive, and see that the ranges lie inside them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from jaggraph._jit import kernel
from jaggraph._read.column import Array

_BLOCK = 4096  # values interleaved at a time, which stay in the first-level cache


def address(array: Array) -> int:
    return int(array.ctypes.data)


def row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * int(array.itemsize)


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def interleave(columns: Sequence[Array], rows: Array | None) -> tuple[Array, bool]:
    """Contiguous float32 `[N]` or `[N, w]` columns side by side, at `rows`; and whether all are finite."""
    widths = [row_bytes(column) // 4 for column in columns]
    starts = [address(column) + 4 * i for column, w in zip(columns, widths, strict=True) for i in range(w)]
    out = np.empty((len(columns[0] if rows is None else rows), len(starts)), np.float32)
    picks = np.empty(0, np.int64) if rows is None else rows
    steps = np.repeat(widths, widths)
    return out, not out.size or _interleave(np.array(starts), steps, picks, out.view(np.uint32))


@intrinsic  # type: ignore[untyped-decorator]
def _move(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        to, origin = (builder.inttoptr(arg, cgutils.voidptr_t) for arg in args[:2])
        cgutils.raw_memcpy(builder, to, origin, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(_: Any, location: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@kernel
def pad_rows(source: int, offsets: Array, row: int, filler: Array, wrap: bool, out: Array) -> None:
    """Gives each event a stretch of `out` as long as `filler`: its rows, then repeats or the filler's."""
    size = len(filler)
    for event in range(len(offsets) - 1):
        target, origin = np.int64(out.ctypes.data) + event * size, source + offsets[event] * row
        own = min((offsets[event + 1] - offsets[event]) * row, size)
        if wrap and own:
            for done in range(0, size, own):
                _move(target + done, origin, min(own, size - done))
        else:
            _move(target, origin, own)
            _move(target + own, np.int64(filler.ctypes.data), size - own)


@kernel
def _interleave(starts: Array, steps: Array, picks: Array, out: Array) -> bool:
    width, unusual = np.uint64(len(starts)), False
    block, flat = max(8, _BLOCK // len(starts)), out.reshape(-1)
    for first in range(0, len(out), block):
        size = min(block, len(out) - first)
        target = flat[first * len(starts) : (first + size) * len(starts)]
        for column in range(width):
            # The length is nominal: nothing checks it.
            source, step = numba.carray(_pointer(starts[column]), 1, np.uint32), np.uint64(steps[column])
            if len(picks):
                for row in range(np.uint64(size)):
                    target[row * width + column] = source[np.uint64(picks[np.uint64(first) + row]) * step]
            else:
                for row in range(np.uint64(size)):
                    target[row * width + column] = source[(np.uint64(first) + row) * step]
        top = np.uint32(0)
        for slot in range(len(target)):
            top = max(top, np.uint32(target[slot] & np.uint32(0x7F800000)))
        unusual |= bool(top == 0x7F800000)
    return not unusual
