"""The CPU search with no `k`: every candidate within a radius, or all pairs.

It counts each centre's edges, writes their keys, lets a cut drop some, and sorts what is left. `grid` finds
the candidates that are worth measuring, `scan` measures them, and `sorting` explains the keys.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jaggraph._hashing import Integers
from jaggraph._jit import kernel
from jaggraph._neighbors import grid, problems
from jaggraph._neighbors.metric import Floats, folded_array
from jaggraph._neighbors.problems import Keep, SearchProblem
from jaggraph._neighbors.scan import scan
from jaggraph._neighbors.sorting import NUMBER_MASK, sort_keys
from jaggraph._offsets import offsets_of

_EMPTY = np.empty(0, np.int64)
_NO_EDGE_LIMIT = 1 << 62


def takes(problem: SearchProblem) -> bool:
    """This search needs positions on the CPU, and no `k`."""
    return problem.pos.is_cpu and not problem.has_k


def find(problem: SearchProblem, keep: Keep | None = None) -> tuple[Tensor, Integers]:
    """The edges `[2, E]`, or those that `keep` lets stay, and their offsets per event, `[B + 1]`."""
    pos = folded_array(problem.pos, problem.period)
    source = pos if problem.same_nodes else folded_array(problem.source, problem.period)
    squared_radius = math.inf if problem.squared_radius is None else problem.squared_radius
    candidate_grid, cells = grid.build(problem, pos, source)
    scan_grid = partial(
        scan, candidate_grid, problem.period, squared_radius, problem.same_nodes, problem.loop
    )

    # The edges of each centre if all its candidates are neighbours. A radius lowers this below.
    degree = (problem.degree + problem.loop).repeat(np.diff(problem.ptr))
    centres = grid.Centres(np.arange(len(pos)), pos, cells, degree)
    # Going cell by cell keeps the candidates in the processor's cache.
    has_several_cells = candidate_grid.first_cells[-1] > len(problem.degree)
    in_cell_order = problem.same_nodes and has_several_cells
    visits = centres.take(candidate_grid.nodes[: len(pos)]) if in_cell_order else centres

    if squared_radius < math.inf:
        # With no keys to write, the scan counts. Under a cut, the limit is for the edges that stay.
        most_edges = problems.MOST_EDGES if keep is None else _NO_EDGE_LIMIT
        counted = scan_grid(visits, _EMPTY, _EMPTY, most_edges)
        if counted < len(pos):
            raise problems.too_many_edges(int(visits.degree[:counted].sum()), share=counted / len(pos))
        if in_cell_order:
            degree[visits.nodes] = visits.degree

    starts = offsets_of(degree)
    if keep is None:
        index = problems.empty_index(int(starts[-1]))
        visit_starts = starts[visits.nodes] if in_cell_order else starts
        scan_grid(visits, visit_starts, index[0], _NO_EDGE_LIMIT)
    else:
        index, starts = _scan_with_cut(scan_grid, centres, starts, keep)

    sort_keys(starts, index)
    if pos.dtype == np.float64:
        _sort_exactly(pos, source, problem.period, problem.loop, starts, index[0])
    return torch.from_numpy(index), starts[problem.ptr]


def _scan_with_cut(
    scan_grid: Callable[..., int], centres: grid.Centres, starts: Integers, keep: Keep
) -> tuple[Integers, Integers]:
    """Write and cut the keys a block at a time. `starts` `[N + 1]` has the centres' offsets before the cut.

    Returns an index `[2, E]` with the kept keys in its first row, and their offsets per centre, `[N + 1]`.
    """
    centre_count = len(starts) - 1
    uncut_count = starts[-1]
    kept_degree = np.zeros(centre_count, np.int64)
    kept_blocks = [_EMPTY]
    kept_count = 0
    first = 0
    while starts[first] < uncut_count:
        # A block has all the edges of its centres, which are those from `first` to `stop`.
        stop = min(int(starts.searchsorted(starts[first] + problems.CUT_BLOCK)), centre_count)
        block_starts = starts[first : stop + 1] - starts[first]
        try:
            keys = np.empty(block_starts[-1], np.int64)
            cell_order = centres.cells[first:stop].argsort()
            scan_grid(centres.take(first + cell_order), block_starts[cell_order], keys, _NO_EDGE_LIMIT)
            stays = problems.ask_cut(keep, _keys_as_edges(keys, block_starts, first))
            kept_blocks.append(_kept_keys(keys, stays, block_starts, kept_degree[first:stop]))
        except MemoryError:
            kept_blocks.clear()
            raise problems.too_many_edges(kept_count, share=max(starts[first], 1) / uncut_count) from None
        kept_count += len(kept_blocks[-1])
        problems.check_edge_count(kept_count, share=starts[stop] / uncut_count)
        first = stop

    index = problems.empty_index(kept_count)
    np.concatenate(kept_blocks, out=index[0])
    return index, offsets_of(kept_degree)


@kernel
def _keys_as_edges(keys: Integers, starts: Integers, first_centre: int) -> Integers:
    """A block's keys as edges `[2, e]`. `starts` has the offsets of the centres from `first_centre` on."""
    block = np.empty((2, len(keys)), np.int64)
    for edge in range(len(keys)):
        block[0, edge] = keys[edge] & NUMBER_MASK
    for centre in range(len(starts) - 1):
        for edge in range(starts[centre], starts[centre + 1]):
            block[1, np.uint64(edge)] = first_centre + centre
    return block


@kernel
def _kept_keys(keys: Integers, stays: NDArray[np.bool_], starts: Integers, degree: Integers) -> Integers:
    """`keys[stays]`. It overwrites `keys`, and writes how many each centre keeps to `degree`."""
    count = 0
    for centre in range(len(degree)):
        count_before = count
        for edge in range(starts[centre], starts[centre + 1]):
            # Every key is copied, with no branch. One that does not stay is overwritten by the next.
            keys[np.uint64(count)] = keys[np.uint64(edge)]
            count += stays[np.uint64(edge)]
        degree[centre] = count - count_before
    return keys[:count].copy()


@kernel
def _sort_exactly(
    pos: Floats, source: Floats, period: Floats, loop: bool, starts: Integers, all_neighbors: Integers
) -> None:
    """Put float64 neighbours in their exact order, after a sort that saw only their leading bits."""
    squares = np.empty(len(source))
    for centre in range(len(pos)):
        neighbors = all_neighbors[starts[centre] : starts[centre + 1]]
        # The loop stays first, unless a cut has dropped it.
        if loop and len(neighbors) > 0 and neighbors[0] == centre:
            neighbors = neighbors[1:]

        is_sorted = True
        for slot, neighbor in enumerate(neighbors):
            total = 0.0
            for column in range(len(period)):
                gap = abs(source[neighbor, column] - pos[centre, column])
                other_way = period[column] - gap
                gap = other_way if other_way < gap else gap
                total += gap * gap
            squares[slot] = total if total < np.inf else np.inf
            is_sorted &= slot == 0 or squares[slot - 1] <= squares[slot]

        if not is_sorted:
            # The sort is stable, so ties stay in the order of their indices.
            unsorted = neighbors.copy()
            for slot, old_slot in enumerate(np.argsort(squares[: len(neighbors)], kind="mergesort")):
                neighbors[slot] = unsorted[old_slot]
