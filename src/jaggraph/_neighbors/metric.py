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
# The periods as a user gives them: for each column None, a number or "2*pi".
Period = Sequence[float | str | None] | None


def as_matrix(pos: Tensor) -> Tensor:
    """Positions `[N]` or `[N, D]` as `[N, D]`."""
    if pos.ndim not in (1, 2) or 0 in pos.shape[1:]:
        raise ValueError(f"positions must have the shape [N] or [N, D] with D > 0, got {list(pos.shape)}")
    return pos if pos.ndim == 2 else pos[:, None]


def needs_float64(pos: Tensor) -> bool:
    """Whether distances between these positions are computed in float64, and not in float32."""
    if pos.is_floating_point():
        return pos.dtype == torch.float64
    # Squares of integers outgrow float32's 24 bits early. Apple's GPUs have nothing wider.
    return not pos.is_mps


def in_one_precision(pos: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Both sets of positions as matrices: float64 if either needs it, and otherwise float32."""
    dtype = torch.float64 if needs_float64(pos) or needs_float64(source) else torch.float32
    # Even a torch call that does nothing hands over the GIL, so `to` is called only if needed.
    if pos.dtype != dtype:
        pos = pos.to(dtype)
    if source.dtype != dtype:
        source = source.to(dtype)
    return as_matrix(pos), as_matrix(source)


def precision(pos: Tensor) -> type[np.floating[Any]]:
    """The NumPy type in which distances between float32 or float64 positions are computed."""
    return np.float64 if pos.dtype == torch.float64 else np.float32


def periods(period: Period, pos: Tensor) -> Floats:
    """The period of each column of `pos` `[N, D]`, as `[D]`."""
    return np.array(period_list(period, pos.shape[1]), precision(pos))


def period_list(period: Period, width: int) -> list[float]:
    """The period of each of `width` columns as Python numbers, which a compiled graph can hold."""
    if period is None:
        return [math.inf] * width
    entries: Any = period
    if isinstance(entries, Tensor | np.ndarray):
        entries = entries.tolist()
    if isinstance(entries, str | Real):
        entries = [entries]
    if not isinstance(entries, Sequence) or len(entries) != width:
        raise ValueError(f"period needs one entry for each of the {width} columns, got {period!r}")
    return [_parse_period(entry) for entry in entries]


def _parse_period(entry: Any) -> float:
    if entry is None:
        return math.inf
    if isinstance(entry, str) and entry.replace(" ", "") == "2*pi":
        return math.tau
    if isinstance(entry, bool) or not isinstance(entry, Real) or not float(entry) > 0:
        raise ValueError(f'a period is None, a positive number or "2*pi", got {entry!r}')
    return float(entry)


def squared_limit(radius: float, pos: Tensor) -> float:
    """The largest squared distance whose rounded root is at most `radius`, in the precision of `pos`.

    `radius * radius` can be a step off, and would then drop a pair whose distance equals the radius.
    """
    float_type = precision(pos)
    with np.errstate(over="ignore", under="ignore"):
        rounded_radius = float_type(radius)
        limit = rounded_radius * rounded_radius
        while np.sqrt(limit) > rounded_radius:
            limit = np.nextafter(limit, float_type(0))
        while limit < np.inf:
            next_limit = np.nextafter(limit, float_type(np.inf))
            if np.sqrt(next_limit) > rounded_radius:
                break
            limit = next_limit
    return float(limit)


def folded_array(pos: Tensor, period: Floats) -> Floats:
    """CPU positions `[N, D]` after step 1, contiguous. They are copied only if they have to be."""
    values: Floats = np.ascontiguousarray(pos.numpy(force=pos.requires_grad or pos.is_neg()))
    periodic_columns = np.flatnonzero(period < np.inf)
    if len(periodic_columns) > 0:
        values = values.copy()
    for column in periodic_columns:
        coordinates = values[:, column]
        column_period = period[column]
        outside = np.flatnonzero(np.abs(coordinates) > column_period / 2)
        with np.errstate(invalid="ignore"):
            remainders = np.fmod(coordinates[outside], column_period)
        still_outside = np.abs(remainders) > column_period / 2
        moved = remainders - np.copysign(column_period, remainders)
        coordinates[outside] = np.where(still_outside, moved, remainders)
    return values


def folded(pos: Tensor, period: Tensor) -> Tensor:
    """Positions `[N, D]` after step 1, on any device."""
    # Not every device defines the remainder by infinity.
    is_periodic = period < math.inf
    divisor = period.where(is_periodic, 1)
    remainders = torch.fmod(pos, divisor).where(is_periodic, pos)
    return wrapped(remainders, period)


def wrapped(delta: Tensor, period: Tensor) -> Tensor:
    """Values `[N, D]` within one period of zero, moved to within half a period."""
    return torch.where(delta.abs() > period / 2, delta - period.copysign(delta.detach()), delta)
