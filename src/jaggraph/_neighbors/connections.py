"""The edges of a batch, as the loader asks for them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jaggraph._neighbors.attributes import as_matrix, edge_attributes
from jaggraph._neighbors.backends import find
from jaggraph._neighbors.metric import Integers, Period
from jaggraph._neighbors.search import plan
from jaggraph._neighbors.undirected import symmetrize


class Connections(NamedTuple):
    """Edges grouped by event and centre."""

    index: Tensor  # type: ignore[assignment]  # int64 [2, E]: neighbours, centres
    ptr: Integers  # [B + 1] edge offsets, on the host
    attr: Tensor | None  # float32 [E, A]


def connect(
    pos: Tensor,
    ptr: Integers,
    *,
    k: int | None,
    radius: float | None,
    loop: bool,
    undirected: bool,
    period: Period,
    attr: Sequence[str],
    source: tuple[Tensor, Integers] | None = None,
) -> Connections:
    """Join each node of `pos` `[N, D]` to its event's nearest `k` within `radius`; `None` sets no bound.

    `ptr` `[B + 1]` holds the events' offsets. With `source`, the positions and offsets of another
    collection, the neighbours are its nodes and `loop` means nothing. Neighbours come nearest first,
    followed by those that `undirected` adds.
    """
    if undirected and source is not None:
        raise ValueError("edges between two collections cannot be undirected")
    pos = _plain(pos)
    if source is not None:
        source = _plain(source[0]), source[1]
    index, edge_ptr = find(plan(pos, ptr, k=k, radius=radius, loop=loop, period=period, source=source))
    # Distance is symmetric, so only a limit on the degree can leave an edge without its reverse.
    if undirected and k is not None:
        index, edge_ptr = symmetrize(index, edge_ptr)
    values = edge_attributes(index, pos, source[0] if source else None, attr, period) if attr else None
    return Connections(index, edge_ptr, values)


def _plain(pos: Tensor) -> Tensor:
    """Float32 `[N, D]` with no gradient. Even a torch call that does nothing hands over the GIL."""
    pos = as_matrix(pos)
    return pos.detach().float() if pos.requires_grad or pos.dtype != torch.float32 else pos
