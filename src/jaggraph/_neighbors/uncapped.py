"""The CPU search with no `k`: every candidate within a radius, or all pairs.

It counts each centre's edges, writes their keys, lets a cut drop some, and sorts what is left.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jaggraph._jit import kernel
from jaggraph._neighbors import cuts, grid, limit
from jaggraph._neighbors.metric import Integers, folded_array
from jaggraph._neighbors.scan import scan, settle
from jaggraph._neighbors.search import Search
from jaggraph._neighbors.sorting import NUMBER, sort_keys
from jaggraph._offsets import offsets_of

NOTHING = np.empty(0, np.int64)


def find(search: Search, keep: cuts.Keep | None = None) -> tuple[Tensor, Integers]:
    """The edges `[2, E]`, or those that `keep` lets stay, and their offsets per event, `[B + 1]`."""
    pos = folded_array(search.pos, search.period)
    source = pos if search.same else folded_array(search.source, search.period)
    layout, cells = grid.build(search, pos, source)
    degree = (search.degree + search.loop).repeat(np.diff(search.ptr))
    centres = visits = grid.Centres(np.arange(len(pos)), pos, cells, degree)
    # Going cell by cell keeps the candidates in the processor's cache.
    if reordered := search.same and layout.first_cells[-1] > len(search.degree):
        visits = centres.take(layout.nodes[: len(pos)])
    bound = math.inf if search.limit is None else search.limit
    run = partial(scan, layout, search.period, bound, search.same, search.loop)

    if bound < math.inf:
        done = run(visits, NOTHING, NOTHING, limit.MOST_EDGES if keep is None else 1 << 62)
        if done < len(pos):
            raise limit.too_many(int(visits.degree[:done].sum()), done / len(pos))
        if reordered:
            degree[visits.numbers] = visits.degree
    starts = offsets_of(degree)
    if keep is None:
        index = limit.empty_index(int(starts[-1]))
        run(visits, starts[visits.numbers] if reordered else starts, index[0], 0)
    else:
        index, starts = _kept_keys(run, centres, starts, keep)
    sort_keys(starts, index)
    if pos.dtype == np.float64:
        settle(pos, source, search.period, search.loop, starts, index[0])
    return torch.from_numpy(index), starts[search.ptr]


def _kept_keys(
    run: Callable[..., int], centres: grid.Centres, starts: Integers, keep: cuts.Keep
) -> tuple[Integers, Integers]:
    """An index `[2, E]` with the kept keys in its first row, and their offsets per centre, `[N + 1]`."""
    degree, parts, total = np.zeros(len(starts) - 1, np.int64), [NOTHING], 0
    first = 0
    while starts[first] < starts[-1]:
        # A block has all the edges of its centres.
        stop = min(int(starts.searchsorted(starts[first] + cuts.BLOCK)), len(degree))
        own = starts[first : stop + 1] - starts[first]
        try:
            keys = np.empty(own[-1], np.int64)
            order = centres.cells[first:stop].argsort()
            run(centres.take(first + order), own[order], keys, 0)
            stays = cuts.ask(keep, _edges(keys, own, first))
            parts.append(_compress(keys, stays, own, degree[first:stop]))
        except MemoryError:
            parts.clear()
            raise limit.too_many(total, max(starts[first], 1) / starts[-1]) from None
        total, first = total + len(parts[-1]), stop
        limit.check_count(total, starts[first] / starts[-1])
    index = limit.empty_index(total)
    np.concatenate(parts, out=index[0])
    return index, offsets_of(degree)


@kernel
def _edges(keys: Integers, starts: Integers, first: int) -> Integers:
    """The keys of the centres from `first` on as edges, `[2, e]`."""
    block = np.empty((2, len(keys)), np.int64)
    for edge in range(len(keys)):
        block[0, edge] = keys[edge] & NUMBER
    for centre in range(len(starts) - 1):
        for edge in range(starts[centre], starts[centre + 1]):
            block[1, np.uint64(edge)] = first + centre
    return block


@kernel
def _compress(keys: Integers, stays: NDArray[np.bool_], starts: Integers, degree: Integers) -> Integers:
    """The keys that stay. Their number for each centre goes to `degree`."""
    count = 0
    for centre in range(len(degree)):
        before = count
        for edge in range(starts[centre], starts[centre + 1]):
            keys[np.uint64(count)] = keys[np.uint64(edge)]
            count += stays[np.uint64(edge)]
        degree[centre] = count - before
    return keys[:count].copy()
