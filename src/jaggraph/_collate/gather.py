"""The kernels that copy shuffled events out of a `Pool`.

They take raw addresses, so that one compilation serves every type and width. `Pool` checks the arrays
first, and keeps them alive. The epoch is 2.0 times as fast as with awkward (`benchmarks/kernels.py`).
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils, types
from numba.extending import intrinsic

from jaggraph import _jit
from jaggraph._jit import kernel
from jaggraph._offsets import Array

_AHEAD, _PREFETCHED = 2, 2048  # how many events ahead to prefetch, and how many bytes of each


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_: Any, location: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, into all caches, as data.
        builder.call(
            function, [builder.inttoptr(args[0], cgutils.voidptr_t), *map(cgutils.int32_t, (0, 3, 1))]
        )

    return types.void(types.int64), generate


@kernel
def offsets_at(events: Array, owners: Array, shifts: Array, places: Array) -> Array:
    """The offsets of some events of a pool, whose chunk `c` has its own at the address `places[c]`."""
    out = np.empty(len(events) + 1, np.int64)
    out[0] = 0
    for slot, event in enumerate(events):
        if not 0 <= event < len(owners):
            raise IndexError("the pool has no such event")
        own = numba.carray(
            _jit.pointer(places[owners[event]] + 8 * (event + shifts[owners[event]])), 2, np.int64
        )
        out[slot + 1] = out[slot] + own[1] - own[0]
    return out


@kernel
def gather(
    wanted: Array, owners: Array, shifts: Array, places: Array, values: Array, rows: Array, targets: Array
) -> None:
    """Copies every array of a pool, for each selection of events, to the next address of `targets`.

    `wanted` has each selection's address and length. `places` and `values` are `[arrays, chunks]`: the
    addresses of the offsets, or 0 if an event has one row, and of the values, in rows of `rows` bytes.
    """
    for number in range(len(wanted)):
        events = numba.carray(_jit.pointer(wanted[number, 0]), wanted[number, 1], np.int64)
        origins, sizes = np.empty(len(events), np.int64), np.empty(len(events), np.int64)
        for array, row in enumerate(rows):
            for slot, event in enumerate(events):
                if not 0 <= event < len(owners):
                    raise IndexError("the pool has no such event")
                chunk = owners[event]
                start, count = event + shifts[chunk], 1
                if places[array, chunk]:
                    own = numba.carray(_jit.pointer(places[array, chunk] + 8 * start), 2, np.int64)
                    start, count = own[0], own[1] - own[0]
                origins[slot], sizes[slot] = values[array, chunk] + start * row, count * row
            target = targets[number * len(rows) + array]
            for slot in range(len(events)):
                # Events are too short for the processor to see the next one coming.
                ahead = min(slot + _AHEAD, len(events) - 1)
                for line in range(0, min(sizes[ahead], _PREFETCHED), 64):
                    _prefetch(origins[ahead] + line)
                _jit.move(target, origins[slot], sizes[slot])
                target += sizes[slot]
