"""From a batch's positions to its edges: state the problem, choose a search, and finish what it finds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jaggraph._hashing import Integers
from jaggraph._neighbors import cuda, nearest, periodic, portable, uncapped
from jaggraph._neighbors.attributes import edge_attributes
from jaggraph._neighbors.metric import Period, in_one_precision
from jaggraph._neighbors.problems import Keep, SearchProblem, cut_edges, plan
from jaggraph._neighbors.undirected import symmetrize
from jaggraph._offsets import Array


class NeighborSearch(NamedTuple):
    """One way to find neighbours. All give the same edges, in the order that `SearchProblem` states."""

    name: str
    # Whether this search should solve the problem.
    takes: Callable[[SearchProblem], bool]
    # The edges, int64 [2, E] on the device of the positions, and their offsets, [B + 1] on the host.
    find: Callable[[SearchProblem], tuple[Tensor, Integers]]
    # The same for only those edges that pass a cut, if the search can drop the others as it goes.
    # Without it, the result of `find` is cut afterwards.
    find_with_cut: Callable[[SearchProblem, Keep], tuple[Tensor, Integers]] | None = None


# The first row that takes a problem solves it. To add a search, write its `find` and give it a row.
SEARCHES = [
    NeighborSearch("nearest", nearest.takes, nearest.find),
    NeighborSearch("uncapped", uncapped.takes, uncapped.find, find_with_cut=uncapped.find),
    NeighborSearch("triton", cuda.takes, cuda.find),
    NeighborSearch("portable", portable.takes, portable.find),
]


def search_for(problem: SearchProblem) -> NeighborSearch:
    """The first row of `SEARCHES` that takes the problem. The last row takes any."""
    return next(search for search in SEARCHES if search.takes(problem))


def find(problem: SearchProblem) -> tuple[Tensor, Integers]:
    """The edges `[2, E]` on the positions' device, and their offsets per event, `[B + 1]` on the host."""
    return search_for(problem).find(problem)


class Connections(NamedTuple):
    """A batch's edges, grouped by event and then by centre."""

    index: Tensor  # type: ignore[assignment]  # int64 [2, E]: neighbours, centres
    ptr: Integers  # [B + 1] edge offsets, on the host
    attr: Tensor | None  # float32 [E, A]
    shifts: Tensor | None = None  # [E, 3] only from `connect_periodic`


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
    `attr` names the edges' attributes, as for `edge_attributes`.

    `keep` cuts edges, on the CPU only. It is called with successive blocks of the edges, in the order of
    their centres (NumPy int64 `[2, e]`, never empty, not to be changed), and returns bool `[e]`.
    The result is that of filtering all the edges, but without `k` they never exist at once.
    """
    if undirected and source is not None:
        raise ValueError("edges between two collections cannot be undirected")
    if keep is not None and not pos.is_cpu:
        raise ValueError(f"edges can be cut only on the CPU, but the positions are on {pos.device}")

    pos = _detached(pos)
    if source is None:
        pos, source_pos = in_one_precision(pos, pos)
    else:
        source_pos, source_ptr = source
        pos, source_pos = in_one_precision(pos, _detached(source_pos))
        source = (source_pos, source_ptr)
    problem = plan(pos, ptr, k=k, radius=radius, loop=loop, period=period, source=source)

    # Distance is symmetric, so only a limit on the degree can leave an edge without its reverse.
    add_reverses = undirected and k is not None
    index, edge_ptr = _edges(problem, add_reverses, keep)
    attributes = edge_attributes(index, pos, source_pos, attr, period) if attr else None
    return Connections(index, edge_ptr, attributes)


def _detached(pos: Tensor) -> Tensor:
    # Even a torch call that does nothing hands over the GIL, so it is made only if needed.
    return pos.detach() if pos.requires_grad else pos


def _edges(problem: SearchProblem, add_reverses: bool, keep: Keep | None) -> tuple[Tensor, Integers]:
    """Search, then add the missing reverse edges, then cut. Returns the edges and their offsets."""
    search = search_for(problem)
    if keep is not None and search.find_with_cut is not None and not add_reverses:
        return search.find_with_cut(problem, keep)

    index, edge_ptr = search.find(problem)
    if add_reverses:
        index, edge_ptr = symmetrize(index, edge_ptr)
    if keep is not None:
        index, edge_ptr = cut_edges(index.numpy(), problem.ptr, keep)
    return index, edge_ptr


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
    keep: Callable[[Array, Array | None], Array] | None = None,
    keep_needs_distances: bool = False,
) -> Connections:
    """Join each atom of `pos` `[N, 3]` to the nearest `k` periodic images of atoms within `radius`.

    `cell` `[B, 3, 3]` has each event's lattice vectors as rows, and `pbc` `[B, 3]` says which of them are
    periodic. The other arguments are as for `connect`, but `keep` is called at most once, with all the edges
    and, if it needs them, their lengths.

    The result is on the CPU and has `shifts`: an edge's vector is
    `source[index[0]] - pos[index[1]] + shifts @ cell`. An event that cannot be searched raises `BadEvent`.
    """
    crystals = periodic.Crystals.of(pos, ptr, cell, pbc, source)
    edges = periodic.find(crystals, radius, pos.dtype, k, loop, undirected)
    if keep is not None and len(edges.shifts) > 0:
        distances = crystals.attributes(edges, ["distance"]).numpy()[:, 0] if keep_needs_distances else None
        edges = edges.where(keep(edges.index, distances))
    attributes = crystals.attributes(edges, attr) if attr else None
    return Connections(torch.from_numpy(edges.index), edges.ptr, attributes, torch.from_numpy(edges.shifts))
