"""What a search is asked: the problem itself, the limit on its edges, and any cut that they must pass."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jaggraph._hashing import Integers
from jaggraph._neighbors.metric import Floats, Period, periods, squared_limit

# The CPU's sort keys hold a node's number in 32 bits.
MOST_NODES = 1 << 31

# 16 GiB of `edge_index`. More edges are refused before time and memory are spent on them.
MOST_EDGES = 1 << 30
_EDGES_PER_GIB = 1 << 26

# The edges that a cut sees at a time. Fewer make a cut's fixed cost show, and more take memory for no gain.
CUT_BLOCK = 1 << 17

# An edge cut. It takes edges `[2, e]` and returns bool `[e]`: whether each of them stays.
Keep = Callable[[Integers], NDArray[np.bool_]]


class SearchProblem(NamedTuple):
    """Each centre wants the nearest `degree` candidates of its event that lie within the radius.

    A search answers with the edges `[2, E]` and the edge offsets of the events, `[B + 1]` on the host. The
    edges are sorted by centre. A centre's loop comes first, and then its neighbours, nearest first, with ties
    going to the lower index.
    """

    pos: Tensor  # [N, D] the centres, float32 or float64
    ptr: Integers  # [B + 1]
    source: Tensor  # [M, D] the candidates
    source_ptr: Integers  # [B + 1]
    same_nodes: bool  # The candidates are the centres, and no centre is its own candidate.
    loop: bool  # Each centre gets an edge from itself, on top of `degree`.
    has_k: bool  # Without a k, `degree` is the number of candidates.
    degree: Integers  # [B] neighbours per centre, never more than the number of candidates
    squared_radius: float | None  # the largest squared distance of a neighbour, if there is a radius
    period: Floats  # [D] infinity for a column that is not periodic

    @property
    def periodic(self) -> bool:
        """Whether any column is periodic."""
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
) -> SearchProblem:
    """The problem of finding at most `k` neighbours, the loop included, within `radius`.

    `source` has the positions and offsets of the candidates, if they are not the centres `pos` themselves.
    """
    ptr = checked_offsets(ptr, pos)
    same_nodes = source is None
    if source is None:
        source_pos = pos
        source_ptr = ptr
    else:
        source_pos, source_ptr = source
        source_ptr = checked_offsets(source_ptr, source_pos)
    if source_pos.shape[1] != pos.shape[1] or len(source_ptr) != len(ptr):
        raise ValueError(
            f"the source has {source_pos.shape[1]} coordinates and {len(source_ptr) - 1} events, "
            f"but the target has {pos.shape[1]} and {len(ptr) - 1}"
        )

    loop = bool(loop) and same_nodes
    max_degree = len(source_pos)
    if k is not None:
        max_degree = int(min(k - int(loop), max_degree))
    candidate_counts = np.maximum(np.diff(source_ptr) - int(same_nodes), 0)
    return SearchProblem(
        pos=pos,
        ptr=ptr,
        source=source_pos,
        source_ptr=source_ptr,
        same_nodes=same_nodes,
        loop=loop,
        has_k=k is not None,
        degree=np.minimum(candidate_counts, max_degree),
        squared_radius=None if radius is None else squared_limit(radius, pos),
        period=periods(period, pos),
    )


def checked_offsets(ptr: Integers, pos: Tensor) -> Integers:
    """An int64 copy of `ptr`, which must divide the rows of `pos` into events: kernels check no bounds."""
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


# The limit on edges


class TooManyEdges(ValueError):
    """The problem itself is too large, so no other search would do better."""


def too_many_edges(count: int, share: float = 1.0) -> TooManyEdges:
    """The error for `count` edges. If only a `share` of the centres was counted, it estimates the total."""
    total = round(count / share)
    about = "about " if share < 1 else ""
    room = f"the limit of {MOST_EDGES:,}" if count > MOST_EDGES else "there is memory for"
    return TooManyEdges(
        f"the graph would have {about}{total:,} edges ({total / _EDGES_PER_GIB:,.1f} GiB), "
        f"more than {room}. Use a smaller radius, fewer neighbours per node (k or max_num_neighbors), "
        "an edge cut that keeps fewer, or a smaller batch."
    )


def check_edge_count(count: int, share: float = 1.0) -> None:
    """Raise if `count` edges, which were found for that `share` of the centres, are over the limit."""
    if count > MOST_EDGES:
        raise too_many_edges(count, share)


def empty_index(count: int) -> Integers:
    """An unfilled `[2, count]` array for edges, or `TooManyEdges`."""
    check_edge_count(count)
    try:
        return np.empty((2, count), np.int64)
    except MemoryError:
        raise too_many_edges(count) from None


# Edge cuts


def ask_cut(keep: Keep, block: Integers) -> NDArray[np.bool_]:
    """Whether each edge of `block` `[2, e]` stays. The answer is checked, since kernels read it."""
    stays = np.asarray(keep(block))
    if stays.dtype != bool or stays.shape != block.shape[1:]:
        raise ValueError(
            f"an edge cut must give true or false for each of {block.shape[1]} edges, "
            f"got {stays.dtype} {list(stays.shape)}"
        )
    return np.require(stays, requirements=["C", "W"])


def cut_edges(index: Integers, ptr: Integers, keep: Keep) -> tuple[Tensor, Integers]:
    """The edges of `index` `[2, E]` that pass the cut, and their offsets per event.

    `index` is sorted by centre, and `ptr` `[B + 1]` holds the offsets of the centres.
    """
    stays = np.empty(index.shape[1], bool)
    for start in range(0, len(stays), CUT_BLOCK):
        stop = start + CUT_BLOCK
        stays[start:stop] = ask_cut(keep, index[:, start:stop])
    kept = index.compress(stays, axis=1)
    return torch.from_numpy(kept), kept[1].searchsorted(ptr)
