"""Makes a tensor's floats: casts to float32 unless that loses values, and lays columns side by side."""

from collections.abc import Sequence

import numba
import numpy as np

from jaggraph import _jit
from jaggraph._errors import Unusable
from jaggraph._offsets import Array

# Values are compared within pieces of this size. Among millions, even well-spread ones fall together.
_PIECE = 1 << 15
_RUNS, _RUN = 32, 32  # The values that are looked at first are so many runs of so many.


class TooCoarse(Unusable):
    """Float32 loses over a quarter of the distinct values."""


def as_float32(data: Array, null: Array | None) -> Array:
    if data.dtype not in (np.float32, bool):
        known = data.reshape(-1) if null is None else data[~null]
        for piece in np.array_split(known, -(-len(known) // _PIECE) or 1):
            _check(piece)
    return data.astype(np.float32, copy=False)


def _check(known: Array) -> None:
    # Sorting all values would take longer than computing them. If a quarter of them fall together, so do
    # about ten in a sample of this size, provided that its values are not mostly repeats.
    if len(known) > 2 * _RUNS * _RUN:
        sample = known[: len(known) // _RUNS * _RUNS].reshape(_RUNS, -1)[:, :_RUN].reshape(-1)
        distinct, lost = _distinct_and_lost(sample)
        if not len(lost) and 2 * len(distinct) > len(sample):
            return
    if known.dtype.kind == "i" and np.abs(known).max(initial=0) <= 2**24:
        return
    distinct, lost = _distinct_and_lost(known[np.append(True, known[1:] != known[:-1])[: len(known)]])
    if 4 * len(lost) > len(distinct):
        first, second = distinct[lost[0] : lost[0] + 2]
        own = "float64(a)" if known.dtype.kind == "f" else "a"
        raise TooCoarse(
            f"float32 cannot tell {first} from {second}, and would lose {len(lost)} of {len(distinct)} "
            f"distinct values. With a for the expression: subtract an origin, as in (a) - {int(first)}; give "
            f"it a tensor of its own, {own}, and not a place in a list; or accept the rounding with "
            "float32(a)"
        )


def _distinct_and_lost(values: Array) -> tuple[Array, Array]:
    """The distinct finite values in order, and the places of those that float32 makes equal to the next."""
    rising = np.sort(values[np.abs(values) <= float(np.finfo(np.float32).max)])
    # Floats that differ by a few roundings were meant to be equal.
    rounding = 1e-14 * np.abs(rising[1:]) if values.dtype.kind == "f" else 0
    distinct = rising[np.append(True, rising[1:] > rising[:-1] + rounding)[: len(rising)]]
    narrow = distinct.astype(np.float32)
    return distinct, np.flatnonzero(narrow[1:] == narrow[:-1])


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
    """Each of `columns` is an array and a column's number in it. The kernel checks nothing, so this does."""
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
