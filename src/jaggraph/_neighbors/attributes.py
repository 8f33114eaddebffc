"""The distance and the displacement along each edge."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jaggraph._jit import kernel
from jaggraph._neighbors.metric import Floats, Integers, Period, folded, folded_array, periods, wrapped
from jaggraph._neighbors.transfer import upload

CHUNK = 256


def edge_attributes(
    index: Tensor, pos: Tensor, source_pos: Tensor | None, attr: Sequence[str], period: Period
) -> Tensor:
    """Float32 `[E, A]`: one column for "distance" and D for "delta", joined in the order of `attr`.

    `index[0]` numbers the rows of `source_pos` `[M, D]` (`None` means `pos`), and `index[1]` those of
    `pos` `[N, D]`. Delta is neighbour minus centre, wrapped to within half a period. If either
    collection is float64 or integer, the values are computed in float64 and rounded last.
    """
    if not attr or not set(attr) <= {"distance", "delta"}:
        raise ValueError(f'attr is a list of "distance" and "delta", got {attr!r}')
    pos, source = in_one_precision(pos, pos if source_pos is None else source_pos)
    if source.shape[1] != pos.shape[1]:
        raise ValueError(f"the source has {source.shape[1]} coordinates, but the target has {pos.shape[1]}")
    turns = periods(period, pos)
    if not pos.is_cpu or pos.requires_grad or source.requires_grad:
        return with_torch(index, pos, source, attr, turns)

    # Each output column is the delta of one coordinate, or the distance, which is numbered after them.
    width = pos.shape[1]
    columns = np.array([column for name in attr for column in (range(width) if name == "delta" else [width])])
    edges = np.ascontiguousarray(index.numpy(), np.int64)
    out = np.empty((edges.shape[1], len(columns)), np.float32)
    if not _fill(edges, folded_array(pos, turns), folded_array(source, turns), turns, columns, out):
        raise ValueError(f"an edge lies outside the {len(source)} source and {len(pos)} target nodes")
    return torch.from_numpy(out)


def as_matrix(pos: Tensor) -> Tensor:
    """Positions `[N]` or `[N, D]` as `[N, D]`."""
    if pos.ndim not in (1, 2) or 0 in pos.shape[1:]:
        raise ValueError(f"positions must have the shape [N] or [N, D] with D > 0, got {list(pos.shape)}")
    return pos if pos.ndim == 2 else pos[:, None]


def needs_float64(pos: Tensor) -> bool:
    # Squares of integers outgrow float32's 24 bits early. Apple's GPUs have nothing wider.
    return pos.dtype == torch.float64 or not (pos.is_floating_point() or pos.is_mps)


def in_one_precision(pos: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Both as `[N, D]`: float64 if either needs it, and otherwise float32."""
    dtype = torch.float64 if needs_float64(pos) or needs_float64(source) else torch.float32
    # Even a torch call that does nothing hands over the GIL.
    pos, source = (as_matrix(x if x.dtype == dtype else x.to(dtype)) for x in (pos, source))
    return pos, source


def with_torch(index: Tensor, pos: Tensor, source: Tensor, attr: Sequence[str], period: Floats) -> Tensor:
    """The same values on any device."""
    if period.min() < np.inf:
        turns = upload(period, pos.device)
        delta = wrapped(folded(source, turns)[index[0]] - folded(pos, turns)[index[1]], turns)
    else:
        delta = source[index[0]] - pos[index[1]]
    parts = {"delta": delta}
    if "distance" in attr:
        first, *rest = (delta * delta).split(1, dim=1)
        parts["distance"] = sum(rest, first).sqrt()
    return torch.cat([parts[name] for name in attr], dim=1).float()


@kernel
def _fill(
    index: Integers, pos: Floats, source: Floats, period: Floats, columns: Integers, out: Floats
) -> bool:
    """Fill `out`, or return false at an edge that is out of range."""
    width = len(period)
    # Working on a column of a few hundred edges at a time makes the inner loops long and keeps them in cache.
    values = np.empty((width + 1, CHUNK), pos.dtype)
    for start in range(0, index.shape[1], CHUNK):
        neighbors, centres = index[0, start : start + CHUNK], index[1, start : start + CHUNK]
        size, outside, total = len(centres), False, values[width]
        for edge in range(size):
            outside |= bool(np.uint64(neighbors[edge]) >= np.uint64(len(source)))
            outside |= bool(np.uint64(centres[edge]) >= np.uint64(len(pos)))
            total[edge] = 0
        if outside:
            return False
        for column in range(width):
            delta, turn = values[column], period[column]
            for edge in range(size):
                delta[edge] = (
                    source[np.uint64(neighbors[edge]), column] - pos[np.uint64(centres[edge]), column]
                )
            for edge in range(size):
                gap = delta[edge]
                gap = gap - np.copysign(turn, gap) if turn - abs(gap) < abs(gap) else gap
                delta[edge] = gap
                total[edge] += gap * gap
        for edge in range(size):
            total[edge] = np.sqrt(total[edge])
        rows = out[start : start + size]
        for column in range(len(columns)):
            value = values[columns[column]]
            for edge in range(size):
                rows[edge, column] = value[edge]
    return True
