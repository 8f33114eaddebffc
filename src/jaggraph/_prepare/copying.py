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
    length = len(columns[0])
    if not all(c.dtype == np.float32 and c.flags.c_contiguous and len(c) == length for c in columns) or (
        rows is not None and len(rows) and not 0 <= rows.min() <= rows.max() < length
    ):
        raise RuntimeError("the columns of a matrix do not line up. Please report this.")
    widths = [row_bytes(column) // 4 for column in columns]
    starts = [address(column) + 4 * i for column, w in zip(columns, widths, strict=True) for i in range(w)]
    out = np.empty((len(columns[0] if rows is None else rows), len(starts)), np.float32)
    picks = np.empty(0, np.int64) if rows is None else rows
    steps = np.repeat(widths, widths)
    return out, not out.size or _interleave(np.array(starts), steps, length, picks, out.view(np.uint32))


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
def pad_rows(
    source: int, offsets: Array, row: int, filler: Array, wrap: bool, left: bool, out: Array
) -> None:
    """Gives each event a stretch of `out` as long as `filler`: its rows, and repeats or the filler's.

    With `left`, the event's own rows come last.
    """
    size = len(filler)
    for event in range(len(offsets) - 1):
        target, origin = np.int64(out.ctypes.data) + event * size, source + offsets[event] * row
        own = min((offsets[event + 1] - offsets[event]) * row, size)
        if wrap and own:
            lead = size % own if left else 0
            _move(target, origin + own - lead, lead)
            for done in range(lead, size, own):
                _move(target + done, origin, min(own, size - done))
        else:
            _move(target + (size - own if left else 0), origin, own)
            _move(target + (0 if left else own), np.int64(filler.ctypes.data), size - own)


@kernel
def _interleave(starts: Array, steps: Array, length: int, picks: Array, out: Array) -> bool:
    width, unusual = np.uint64(len(starts)), False
    block, flat = max(8, _BLOCK // len(starts)), out.reshape(-1)
    for first in range(0, len(out), block):
        size = min(block, len(out) - first)
        target = flat[first * len(starts) : (first + size) * len(starts)]
        for column in range(width):
            step = np.uint64(steps[column])
            source = numba.carray(_pointer(starts[column]), length * steps[column], np.uint32)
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
