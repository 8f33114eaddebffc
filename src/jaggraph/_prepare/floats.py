"""Makes a tensor's floats: checks that float32 can hold them, and lays columns side by side."""

from collections.abc import Sequence

import numpy as np

from jaggraph._errors import Unusable
from jaggraph._jit import kernel
from jaggraph._offsets import Array

_LARGE = 1e4  # Float32 holds smaller values to a thousandth or better.
_COARSEST = 0.001  # the largest step between float32 values that is accepted, in standard deviations
_PIECE = 1 << 15  # Values are judged so many at a time, since those that lie together are compared.


class TooCoarse(Unusable):
    """Float32 would blur large values that lie close together, as it does times since 1970."""


def check_rounding(data: Array, null: Array | None, text: str) -> None:
    """Raises if float32 is too coarse for the values of the expression `text`."""
    if data.dtype in (np.float32, bool):
        return
    known = data.reshape(-1) if null is None else data[~null]
    if known.min(initial=0) >= -_LARGE and known.max(initial=0) <= _LARGE:
        return
    for start in range(0, len(known), _PIECE):
        piece = known[start : start + _PIECE]
        sizes = np.abs(piece.astype(np.float64, copy=False))
        large = piece[(sizes > _LARGE) & (sizes <= np.finfo(np.float32).max)]
        if len(large) and _is_blurred(large):
            lowest = large.min()
            highest = large.max()
            exact = f"float64({text})" if large.dtype.kind == "f" else text
            origin = f"- {int(lowest)}" if lowest > 0 else f"+ {-int(lowest)}"
            raise TooCoarse(
                f"float32 cannot tell large values apart that lie as close together as these, from {lowest} "
                f"to {highest}. Either subtract an origin, as in ({text}) {origin}; or give {exact} a tensor "
                f"of its own, and not a place in a list; or accept the rounding with float32({text})"
            )


def _is_blurred(large: Array) -> bool:
    values = large.astype(np.float64)
    largest = np.abs(values).max()
    step = float(np.spacing(np.float32(largest)))
    deviation = values.std()
    if step <= _COARSEST * deviation:
        return False
    # Floats that differ by a few roundings of float64 were meant to be equal.
    if large.dtype.kind == "f" and deviation <= 1e-14 * largest:
        return False
    distinct = np.unique(large)
    is_exact = all(float(np.float32(value)) == value for value in distinct.tolist())
    # A few values say little of their column's spread, so the step may be as large as the gaps between them.
    return len(distinct) > 1 and not is_exact and step > deviation / len(distinct)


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
