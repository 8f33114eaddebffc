"""Makes a tensor's floats: casts to float32 unless that loses values, and lays columns side by side."""

from collections.abc import Sequence

import numpy as np

from jaggraph._errors import Unusable
from jaggraph._jit import kernel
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
    distinct, lost = _distinct_and_lost(_without_runs(known))
    if 4 * len(lost) > len(distinct):
        first, second = distinct[lost[0] : lost[0] + 2]
        own = "float64(a)" if known.dtype.kind == "f" else "a"
        raise TooCoarse(
            f"float32 cannot tell {first} from {second}, and would lose {len(lost)} of {len(distinct)} "
            f"distinct values. With a for the expression: subtract an origin, as in (a) - {int(first)}; give "
            f"it a tensor of its own, {own}, and not a place in a list; or accept the rounding with "
            "float32(a)"
        )


def _without_runs(values: Array) -> Array:
    """The values that differ from the one before."""
    return values.compress(np.append(True, values[1:] != values[:-1])[: len(values)])


def _distinct_and_lost(values: Array) -> tuple[Array, Array]:
    """The distinct finite values in order, and the places of those that float32 makes equal to the next."""
    rising = _without_runs(np.sort(values))
    rising = rising[np.abs(rising) <= float(np.finfo(np.float32).max)]
    # Floats that differ by a few roundings were meant to be equal.
    rounding = 1e-14 * np.abs(rising[1:]) if values.dtype.kind == "f" else 0
    distinct = rising[np.append(True, rising[1:] > rising[:-1] + rounding)[: len(rising)]]
    narrow = distinct.astype(np.float32)
    return distinct, np.flatnonzero(narrow[1:] == narrow[:-1])


_WIDE = 4  # NumPy is as fast with arrays that are wider than this
_AT_ONCE = 8  # columns, whose addresses then fit in the processor's registers
_EXPONENT = np.uint32(0x7F800000)  # These bits of a float32 are all set in NaN and infinity.


def write_columns(arrays: Sequence[Array], out: Array) -> bool:
    """Lays arrays `[n, width]` side by side in `out`, and tells whether all their values are finite."""
    if out.dtype != np.float32 or len(arrays) == 1 or max(each.shape[1] for each in arrays) > _WIDE:
        return bool(np.isfinite(np.concatenate(arrays, axis=1, out=out)).all())
    columns = [
        np.require(column, np.float32, ["C", "A"]).view(np.uint32) for each in arrays for column in each.T
    ]
    if any(len(column) != len(out) for column in columns) or len(columns) != out.shape[1]:
        raise RuntimeError("the columns do not fit their matrix. Please report this.")
    for column in columns:
        column.flags.writeable = False  # Numba needs them all to be of one type.
    firsts, bits = range(0, len(columns), _AT_ONCE), out.view(np.uint32)
    return sum(_write(tuple(columns[first : first + _AT_ONCE]), bits, first) for first in firsts) == 0


@kernel
def _write(columns: tuple[Array, ...], out: Array, first: int) -> bool:
    """Writes the columns of `out` from `first` on, and tells whether any value is NaN or infinite."""
    highest = np.uint32(0)
    for row in range(len(out)):
        for column in range(len(columns)):
            out[row, np.uint64(first + column)] = value = columns[column][row]
            highest = max(highest, np.uint32(value & _EXPONENT))
    return bool(highest == _EXPONENT)
