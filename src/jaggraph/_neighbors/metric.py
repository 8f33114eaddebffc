"""The one definition of distance, which every search follows bit for bit.

1. Periodic coordinates are folded into `[-period / 2, period / 2]`, with no rounding.
2. The gap in a column is `g = |a - b|`, or `period - g` if that is less.
3. The squared distance is the sum of `g * g` in column order, in the positions' precision, each
   operation rounded on its own (no fused multiply-add). NaN counts as infinity.

A column that is not periodic has the period infinity, for which steps 1 and 2 change nothing.
"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.int64]
Period = Sequence[float | str | None] | None


def precision(pos: Tensor) -> type[np.floating[Any]]:
    """The NumPy type in which distances between float32 or float64 positions are computed."""
    return np.float64 if pos.dtype == torch.float64 else np.float32


def periods(period: Period, pos: Tensor) -> Floats:
    """The period of each column of `pos` `[N, D]`, as `[D]`."""
    return np.array(period_list(period, pos.shape[1]), precision(pos))


def period_list(period: Period, width: int) -> list[float]:
    """The same as Python numbers, which a compiled graph can hold."""
    if period is None:
        return [math.inf] * width
    given: Any = period.tolist() if isinstance(period, Tensor | np.ndarray) else period
    given = [given] if isinstance(given, str | Real) else given
    if not isinstance(given, Sequence) or len(given) != width:
        raise ValueError(f"period needs one entry for each of the {width} columns, got {period!r}")
    return [_period(entry) for entry in given]


def _period(entry: Any) -> float:
    if entry is None:
        return math.inf
    if isinstance(entry, str) and entry.replace(" ", "") == "2*pi":
        return math.tau
    if isinstance(entry, bool) or not isinstance(entry, Real) or not float(entry) > 0:
        raise ValueError(f'a period is None, a positive number or "2*pi", got {entry!r}')
    return float(entry)


def squared_limit(radius: float, pos: Tensor) -> float:
    """The largest squared distance whose rounded root is at most `radius`.

    `radius * radius` can be a step off, and would then drop a pair whose distance equals the radius.
    """
    real = precision(pos)
    with np.errstate(over="ignore", under="ignore"):
        bound = real(radius)
        limit = bound * bound
        while np.sqrt(limit) > bound:
            limit = np.nextafter(limit, real(0))
        while limit < np.inf and np.sqrt(above := np.nextafter(limit, real(np.inf))) <= bound:
            limit = above
    return float(limit)


def folded_array(pos: Tensor, period: Floats) -> Floats:
    """CPU positions `[N, D]` after step 1, contiguous. They are copied only if they have to be."""
    values: Floats = np.ascontiguousarray(pos.numpy(force=pos.requires_grad or pos.is_neg()))
    periodic = np.flatnonzero(period < np.inf)
    if len(periodic):
        values = values.copy()
    for column in periodic:
        x, turn = values[:, column], period[column]
        outside = np.flatnonzero(np.abs(x) > turn / 2)
        with np.errstate(invalid="ignore"):
            rest = np.fmod(x[outside], turn)
        x[outside] = np.where(np.abs(rest) > turn / 2, rest - np.copysign(turn, rest), rest)
    return values


def folded(pos: Tensor, period: Tensor) -> Tensor:
    """Positions `[N, D]` after step 1, on any device."""
    # Not every device defines the remainder by infinity.
    periodic = period < math.inf
    return wrapped(torch.fmod(pos, period.where(periodic, 1)).where(periodic, pos), period)


def wrapped(delta: Tensor, period: Tensor) -> Tensor:
    """Values `[N, D]` within one period of zero, moved to within half a period."""
    return torch.where(delta.abs() > period / 2, delta - period.copysign(delta.detach()), delta)
