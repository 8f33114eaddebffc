"""Gives the events of a sorted row group in an order in which every stretch comes from all over it.

A row group can only be decoded from its start. So it is prepared once in each pass, into a scratch file, from
which any of its events can be read.

Of `n` units, position `p` gets unit `(start + p * step) % n`. The step is about 0.618 `n`, whose multiples
fall more evenly than any other's. With 10 units, a step of 7 and a start of 0, that is 0, 7, 4, 1, 8, 5,
2, 9, 6, 3. The start is drawn for each pass.
"""

import math
import mmap
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaggraph._collate.pool import Pool
from jaggraph._disk import tables
from jaggraph._disk.mapped import release, scratch_file
from jaggraph._offsets import Array
from jaggraph._order.plans import GOLDEN
from jaggraph._prepare.flat import Flat

_ALIGNMENT = 8

Chunk = tuple[Flat, Array]  # some events, and the unit or the position of each


class Spread(NamedTuple):
    """The order of the first `size` units. Any other keeps its place, as it is shared with a neighbour."""

    size: int
    start: int

    def positions(self, units: Array) -> Array:
        if self.size < 2:
            return units
        step = round(self.size * GOLDEN)
        while math.gcd(step, self.size) > 1:
            step += 1
        moved = (units - self.start) % self.size * pow(step, -1, self.size) % self.size
        return np.where((units >= 0) & (units < self.size), moved, units)


class Piles:
    """The events that have the `wanted` positions. Each chunk is a pile, in the order of its positions."""

    def __init__(self, chunks: Iterable[Chunk], spread: Spread, wanted: range, on_disk: bool) -> None:
        piles = _piles(chunks, spread, wanted)
        self._mapping: mmap.mmap | None = None
        self._piles = self._written(piles) if on_disk else list(piles)

    def take(self, start: int, stop: int) -> Chunk | None:
        """A copy of the events with the positions from `start` to `stop`, in that order, if there are any."""
        events, found = [], []
        for flat, positions in self._piles:
            low, high = positions.searchsorted((start, stop)).tolist()
            if high > low:
                events.append((flat, low, high))
                found.append(positions[low:high])
        if not events:
            return None
        positions = np.concatenate(found)
        order = np.argsort(positions, kind="stable")
        (flat,) = Pool(events).take([order])
        release(self._mapping)
        return flat, positions[order]

    def _written(self, piles: Iterator[Chunk]) -> list[Chunk]:
        """The same piles, as views of a scratch file. It is gone once they are."""
        places: list[list[Any]] = []  # for each array of each pile, its type, shape and first byte
        like = None
        with scratch_file(tables.folder()) as file:
            for like, positions in piles:
                places.append([])
                for array in (positions, *like.arrays()):
                    places[-1].append((array.dtype, array.shape, file.tell()))
                    file.write(array.reshape(-1).view(np.uint8).data)
                    file.write(bytes(-array.nbytes % _ALIGNMENT))
            if like is None:
                return []
            file.flush()
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped = []
        for own in places:
            positions, *arrays = (
                np.ndarray(shape, dtype, self._mapping, start) for dtype, shape, start in own
            )
            mapped.append((like.with_arrays(arrays), positions))
        return mapped


def _piles(chunks: Iterable[Chunk], spread: Spread, wanted: range) -> Iterator[Chunk]:
    for flat, units in chunks:
        positions = spread.positions(units)
        events = np.flatnonzero((positions >= wanted.start) & (positions < wanted.stop))
        events = events[np.argsort(positions[events], kind="stable")]
        if len(events):
            yield Pool.of([flat]).take([events])[0], positions[events]
