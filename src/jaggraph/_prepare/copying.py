"""Kernels that copy between arrays known by address, so that one compilation serves every type and width.

Callers keep the arrays alive, and see that the ranges lie inside them.
"""

import math
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from jaggraph._jit import kernel
from jaggraph._sources.column import Array


def address(array: Array) -> int:
    return int(array.ctypes.data)


def row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * int(array.itemsize)


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


@intrinsic  # type: ignore[untyped-decorator]
def move(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        to, origin = (builder.inttoptr(arg, cgutils.voidptr_t) for arg in args[:2])
        cgutils.raw_memcpy(builder, to, origin, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def pointer(_: Any, location: Any) -> Any:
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
            move(target, origin + own - lead, lead)
            for done in range(lead, size, own):
                move(target + done, origin, min(own, size - done))
        else:
            move(target + (size - own if left else 0), origin, own)
            move(target + (0 if left else own), np.int64(filler.ctypes.data), size - own)
