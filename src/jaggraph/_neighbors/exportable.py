"""The search in operators that every ONNX runtime has, with no size taken from the example."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from jaggraph._neighbors.metric import squared_limit
from jaggraph._neighbors.problems import MOST_EDGES

# Up to this many columns are added one by one, as `metric` does.
MOST_SINGLE_COLUMNS = 3
# More are summed so many in one step. A step for each would make a wide model slow to export.
COLUMNS_PER_STEP = 16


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
    event_start, event_size = _events_of(nodes, batch, ptr)
    # There is room for the centre and one neighbour even when there are no nodes.
    length: Any = torch.cat([event_size, event_size.new_full((1,), 2)]).max().item()
    torch._check(length >= 2)
    slots = torch.arange(length, device=pos.device)
    candidates = event_start[:, None] + torch.minimum(slots, event_size[:, None] - 1)

    squares = reduce(torch.add, _squared_terms(pos, candidates, period))
    # Padding ties with infinite distances and loses, as it comes last.
    squares = squares.where((slots < event_size[:, None]) & ~squares.isnan(), math.inf)
    # The centre sorts first. Without `loop` it is dropped below, so one more is selected.
    squares = squares.where(slots != (nodes - event_start)[:, None], -1.0)
    selected = length
    if k is not None:
        selected = torch.sym_min(k if loop else k + 1, length)
    squares, nearest_slots = squares.topk(selected, largest=False)

    wanted = nearest_slots < event_size[:, None]
    if not loop:
        wanted = wanted & (squares >= 0)
    if r is not None:
        wanted = wanted & (squares <= pos.new_tensor(squared_limit(r, pos)))
    centres, ranks = wanted.nonzero().unbind(1)
    # Torch's own bound on this size can overflow int64, which fails the export.
    torch._check(centres.shape[0] <= MOST_EDGES)
    neighbors = event_start[centres] + nearest_slots[centres, ranks]
    return torch.stack([neighbors, centres])


def _events_of(nodes: Tensor, batch: Tensor | None, ptr: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each node, the first node of its event and that event's size, both `[N]`."""
    if ptr is not None:
        ptr = ptr.to(nodes)
        event = (nodes[:, None] >= ptr).long().sum(1) - 1
        return ptr[event], ptr[event + 1] - ptr[event]

    if batch is None:
        batch = torch.zeros_like(nodes)
    # The events are numbered anew without gaps, so that there are no more of them than nodes.
    previous_node = (nodes - 1).clamp(min=0)
    starts_event = batch != batch[previous_node]
    event = starts_event.long().cumsum(0)
    sizes = torch.zeros_like(nodes).scatter_add(0, event, torch.ones_like(nodes))
    starts = sizes.cumsum(0) - sizes
    return starts[event], sizes[event]


def _squared_terms(pos: Tensor, candidates: Tensor, period: list[float] | None) -> Iterator[Tensor]:
    """Terms `[N, L]` whose sum is the squared distances.

    Only those that sum several columns in one step round otherwise than `metric`.
    """
    if period is None and pos.shape[1] > MOST_SINGLE_COLUMNS:
        for columns in pos.split(COLUMNS_PER_STEP, dim=1):
            gaps = columns[candidates] - columns[:, None]
            yield (gaps * gaps).sum(2)
        return

    if period is None:
        period = [math.inf] * pos.shape[1]
    for column, column_period in zip(pos.unbind(1), period, strict=True):
        gaps = _gaps(column, candidates, column_period)
        yield gaps * gaps


def _gaps(column: Tensor, candidates: Tensor, column_period: float) -> Tensor:
    """Steps 1 and 2 of `metric` for one coordinate `[N]`, as `[N, L]`, but for the sign."""
    if column_period == math.inf:
        return column[candidates] - column[:, None]
    period = column.new_tensor(column_period)
    remainders = column.fmod(period)
    moved = remainders - period * remainders.sign()
    folded = moved.where(remainders.abs() > period / 2, remainders)
    gap = (folded[candidates] - folded[:, None]).abs()
    other_way = period - gap
    return other_way.where(other_way < gap, gap)
