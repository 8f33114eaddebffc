"""What is asked of a backend."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from jaggraph._neighbors.metric import Floats, Integers, Period, periods, squared_limit

# The CPU's keys hold a node's number in 32 bits.
MOST_NODES = 1 << 31


class Search(NamedTuple):
    """Each centre wants the nearest `degree` candidates of its event that lie within `limit`.

    A backend answers with `index` `[2, E]` and the edge offsets of the events, `[B + 1]` on the host.
    """

    pos: Tensor  # [N, D] centres, float32 or float64
    ptr: Integers  # [B + 1]
    source: Tensor  # [M, D] candidates
    source_ptr: Integers  # [B + 1]
    same: bool  # The candidates are the centres, and none is its own candidate.
    loop: bool  # Each centre gets an edge from itself first, on top of `degree`.
    capped: bool  # There is a `k`.
    degree: Integers  # [B], never more than the number of candidates
    limit: float | None  # a squared distance
    period: Floats  # [D]

    @property
    def periodic(self) -> bool:
        return bool(min(self.period.tolist()) < np.inf)


def plan(
    pos: Tensor,
    ptr: Integers,
    *,
    k: int | None,
    radius: float | None,
    loop: bool,
    period: Period,
    source: tuple[Tensor, Integers] | None = None,
) -> Search:
    """The search for at most `k` neighbours, the loop included, within `radius`."""
    ptr = checked_offsets(ptr, pos)
    same, loop = source is None, bool(loop) and source is None
    others, others_ptr = (pos, ptr) if source is None else (source[0], checked_offsets(source[1], source[0]))
    if others.shape[1] != pos.shape[1] or len(others_ptr) != len(ptr):
        raise ValueError(
            f"the source has {others.shape[1]} coordinates and {len(others_ptr) - 1} events, "
            f"but the target has {pos.shape[1]} and {len(ptr) - 1}"
        )
    most = len(others) if k is None else int(min(k - loop, len(others)))
    degree = np.minimum(np.maximum(np.diff(others_ptr) - same, 0), most)
    limit = None if radius is None else squared_limit(radius, pos)
    return Search(
        pos, ptr, others, others_ptr, same, loop, k is not None, degree, limit, periods(period, pos)
    )


def checked_offsets(ptr: Integers, pos: Tensor) -> Integers:
    """The kernels check no bounds, so the offsets must be right."""
    if len(pos) > MOST_NODES:
        raise ValueError(
            f"a search takes at most {MOST_NODES:,} nodes, got {len(pos):,}. Use a smaller batch."
        )
    if np.ndim(ptr) != 1 or len(ptr) == 0:
        raise ValueError(f"ptr must have the shape [events + 1], got {list(np.shape(ptr))}")
    ptr = np.array(ptr, np.int64)
    if ptr[0] != 0 or ptr[-1] != len(pos):
        raise ValueError(f"ptr must run from 0 to the {len(pos)} nodes, but runs from {ptr[0]} to {ptr[-1]}")
    if (ptr[1:] < ptr[:-1]).any():
        raise ValueError("ptr must not decrease")
    return ptr
