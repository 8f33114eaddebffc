"""The edges of a batch, as the loader asks for them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jaggraph._neighbors import periodic, uncapped
from jaggraph._neighbors.attributes import edge_attributes, in_one_precision
from jaggraph._neighbors.backends import find
from jaggraph._neighbors.cuts import Keep, cut
from jaggraph._neighbors.metric import Integers, Period
from jaggraph._neighbors.search import plan
from jaggraph._neighbors.undirected import symmetrize


class Connections(NamedTuple):
    """Edges grouped by event and centre."""

    index: Tensor  # type: ignore[assignment]  # int64 [2, E]: neighbours, centres
    ptr: Integers  # [B + 1] edge offsets, on the host
    attr: Tensor | None  # float32 [E, A]
    shifts: Tensor | None = None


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
    keep: Keep | None = None,
) -> Connections:
    """Join each node of `pos` `[N, D]` to its event's nearest `k` within `radius`; `None` sets no bound.

    `ptr` `[B + 1]` holds the events' offsets. With `source`, the positions and offsets of another
    collection, the neighbours are its nodes and `loop` means nothing. Neighbours come nearest first,
    followed by those that `undirected` adds. Float64 and integer positions are compared in float64.

    `keep` cuts edges, on the CPU only. It is called with successive blocks of the edges, in the order of
    their centres (NumPy int64 `[2, e]`, never empty, not to be changed), and returns bool `[e]`.
    The result is that of filtering all the edges, but without `k` they never exist at once.
    """
    if undirected and source is not None:
        raise ValueError("edges between two collections cannot be undirected")
    if keep is not None and not pos.is_cpu:
        raise ValueError(f"edges can be cut only on the CPU, but the positions are on {pos.device}")
    pos, others = in_one_precision(_detached(pos), _detached(source[0] if source else pos))
    source = source and (others, source[1])
    search = plan(pos, ptr, k=k, radius=radius, loop=loop, period=period, source=source)
    if k is None:
        # Distance is symmetric, so only a limit on the degree can leave an edge without its reverse.
        index, edge_ptr = find(search) if keep is None else uncapped.find(search, keep)
    else:
        index, edge_ptr = symmetrize(*find(search)) if undirected else find(search)
        if keep is not None:
            index, edge_ptr = cut(index.numpy(), search.ptr, keep)
    values = edge_attributes(index, pos, source[0] if source else None, attr, period) if attr else None
    return Connections(index, edge_ptr, values)


def _detached(pos: Tensor) -> Tensor:
    """Even a torch call that does nothing hands over the GIL, so this makes none that it can avoid."""
    return pos.detach() if pos.requires_grad else pos


def connect_periodic(
    pos: Tensor,
    ptr: Integers,
    *,
    cell: Tensor,
    pbc: Tensor,
    radius: float,
    k: int | None,
    loop: bool,
    undirected: bool,
    attr: Sequence[str],
    source: tuple[Tensor, Integers] | None = None,
    keep: Keep | None = None,
) -> Connections:
    """Like `connect`, with every image in each event's `cell`."""
    crystals = periodic.Crystals.of(pos, ptr, cell, pbc, source)
    edges = periodic.find(crystals, radius, pos.dtype, k, loop, undirected)
    if keep and len(edges.shifts):
        edges = edges.where(keep(edges.index))
    values = crystals.attributes(edges, attr) if attr else None
    return Connections(torch.from_numpy(edges.index), edges.ptr, values, torch.from_numpy(edges.shifts))
