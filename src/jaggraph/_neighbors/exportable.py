"""The search in operators that every ONNX runtime has, with no size taken from the example."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from jaggraph._neighbors.limit import MOST_EDGES
from jaggraph._neighbors.metric import squared_limit

# Columns that are summed in one step. A step for each would make a wide model slow to export.
GROUP = 16


def standard_graph(
    pos: Tensor,
    k: int | None,
    r: float | None,
    batch: Tensor | None,
    loop: bool,
    ptr: Tensor | None,
    period: list[float] | None,
) -> Tensor:
    """The edges `[2, E]`, from the `[N, L]` distances to each node's event, padded to the largest event.

    It relies on ONNX's TopK, which gives ties to the lower index. Torch's own does not.
    """
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise ValueError("a model that searches for neighbours exports to ONNX only with dynamo=True")
    nodes = torch.arange(pos.shape[0], device=pos.device)
    first, size = _events_of(nodes, batch, ptr)
    # There is room for the centre and one neighbour even when there are no nodes.
    length: Any = torch.cat([size, size.new_full((1,), 2)]).max().item()
    torch._check(length >= 2)
    slots = torch.arange(length, device=pos.device)
    candidates = first[:, None] + torch.minimum(slots, size[:, None] - 1)

    squares = reduce(torch.add, _terms(pos, candidates, period))
    # Padding ties with infinite distances and loses, as it comes last. The centre sorts first.
    squares = squares.where((slots < size[:, None]) & ~squares.isnan(), math.inf)
    squares = squares.where(slots != (nodes - first)[:, None], -1.0)
    squares, nearest = squares.topk(
        length if k is None else torch.sym_min(k + (not loop), length), largest=False
    )

    wanted = nearest < size[:, None]
    if not loop:
        wanted = wanted & (squares >= 0)
    if r is not None:
        wanted = wanted & (squares <= pos.new_tensor(squared_limit(r, pos)))
    centres, ranks = wanted.nonzero().unbind(1)
    # Torch's own bound on this size can overflow int64, which fails the export.
    torch._check(centres.shape[0] <= MOST_EDGES)
    return torch.stack([first[centres] + nearest[centres, ranks], centres])


def _events_of(nodes: Tensor, batch: Tensor | None, ptr: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each node, the first node of its event and that event's size."""
    if ptr is not None:
        ptr = ptr.to(nodes)
        event = (nodes[:, None] >= ptr).long().sum(1) - 1
        return ptr[event], ptr[event + 1] - ptr[event]
    batch = torch.zeros_like(nodes) if batch is None else batch
    event = (batch != batch[(nodes - 1).clamp(min=0)]).long().cumsum(0)
    sizes = torch.zeros_like(nodes).scatter_add(0, event, torch.ones_like(nodes))
    return (sizes.cumsum(0) - sizes)[event], sizes[event]


def _terms(pos: Tensor, candidates: Tensor, period: list[float] | None) -> Iterator[Tensor]:
    """Parts `[N, L]` of the squared distances. Only those summed by groups round otherwise than `metric`."""
    if period is None and pos.shape[1] > 3:
        for columns in pos.split(GROUP, dim=1):
            gaps = columns[candidates] - columns[:, None]
            yield (gaps * gaps).sum(2)
        return
    for column, turn in zip(pos.unbind(1), period or [math.inf] * pos.shape[1], strict=True):
        gaps = _gaps(column, candidates, turn)
        yield gaps * gaps


def _gaps(column: Tensor, candidates: Tensor, period: float) -> Tensor:
    """Steps 1 and 2 of `metric` for one coordinate `[N]`, as `[N, L]`, but for the sign."""
    if period == math.inf:
        return column[candidates] - column[:, None]
    turn = column.new_tensor(period)
    column = column.fmod(turn)
    column = (column - turn * column.sign()).where(column.abs() > turn / 2, column)
    gap = (column[candidates] - column[:, None]).abs()
    return (turn - gap).where(turn - gap < gap, gap)
