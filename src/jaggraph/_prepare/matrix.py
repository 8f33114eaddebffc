"""Lays columns side by side. NumPy takes twice as long to write a row a few values at a time."""

from collections.abc import Sequence

import numba
import numpy as np

from jaggraph import _jit
from jaggraph._offsets import Array

_WIDE = 4  # NumPy is as fast with columns that are wider than this
_ROWS = 256  # so many rows of a matrix stay in the processor's first cache


def write_columns(columns: Sequence[Array], out: Array) -> bool:
    """Lays arrays `[n, width]` side by side in `out`, and tells whether all their values are finite."""
    if out.dtype != np.float32 or len(columns) == 1 or max(each.shape[1] for each in columns) > _WIDE:
        return bool(np.isfinite(np.concatenate(columns, axis=1, out=out)).all())
    columns = [np.ascontiguousarray(each, np.float32) for each in columns]
    return _write([(each, line) for each in columns for line in range(each.shape[1])], out)


def take_columns(matrix: Array, numbers: Sequence[int]) -> Array:
    """`matrix[:, numbers]` of contiguous float32, itself contiguous."""
    _write([(matrix, number) for number in numbers], out := np.empty((len(matrix), len(numbers)), np.float32))
    return out


def _write(columns: list[tuple[Array, int]], out: Array) -> bool:
    """Each of `columns` is an array and the number of a column in it. The kernel checks nothing, so this does."""
    sound = all(
        a.dtype == np.float32 and a.flags.c_contiguous and len(a) == len(out) and n < a.shape[1]
        for a, n in columns
    )
    if not sound or len(columns) != out.shape[1]:
        raise RuntimeError("the columns do not fit their matrix. Please report this.")
    lines = [(_jit.address(array) + 4 * number, array.shape[1]) for array, number in columns]
    return not out.size or _interleave(np.array(lines), out.view(np.uint32))


@_jit.kernel
def _interleave(lines: Array, out: Array) -> bool:
    """`lines` has the address and the step of each column's float32 values."""
    width, exponents = np.uint64(len(lines)), np.uint32(0)
    for first in range(0, len(out), _ROWS):
        rows = out[first : first + _ROWS].ravel()
        count = np.uint64(len(rows)) // width
        for column in range(width):
            step = np.uint64(lines[column, 1])
            values = numba.carray(
                _jit.pointer(lines[column, 0] + 4 * first * lines[column, 1]),
                np.int64(count * step),
                np.uint32,
            )
            for row in range(count):
                rows[row * width + column] = values[row * step]
        for place in range(len(rows)):
            exponents = max(exponents, np.uint32(rows[place] & np.uint32(0x7F800000)))
    return bool(exponents != 0x7F800000)
