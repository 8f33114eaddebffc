"""Gives the events of a sorted row group in an order in which every stretch comes from all over it.

A row group can only be decoded from its start. So it is prepared once in each pass, into a scratch file, from
which any of its events can be read.

Of `n` units, position `p` gets unit `(start + p * step) % n`. The step is about 0.618 `n`, whose multiples
fall more evenly than any other's. With 10 units, a step of 7 and a start of 0, that is 0, 7, 4, 1, 8, 5,
2, 9, 6, 3. The start is drawn for each pass.
"""

import math
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import numpy as np

from jaggraph._offsets import Array
from jaggraph._order.plans import GOLDEN
from jaggraph._prepare.flat import Flat, Pool

NumberedEvents = tuple[Flat, Array]  # some events, and the unit or the position of each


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
        inverse = pow(step, -1, self.size)  # Multiplying by it undoes a multiplication by `step`.
        moved = (units - self.start) % self.size * inverse % self.size
        return np.where((units >= 0) & (units < self.size), moved, units)


class Piles:
    """The events that have the `wanted` positions. Each chunk makes a pile, in the order of its positions.

    They are kept in the scratch `file`, or without one in memory.
    """

    def __init__(
        self, chunks: Iterable[NumberedEvents], spread: Spread, wanted: range, file: IO[bytes] | None
    ) -> None:
        self._piles: list[NumberedEvents] = []
        for flat, units in chunks:
            positions = spread.positions(units)
            events = np.flatnonzero((positions >= wanted.start) & (positions < wanted.stop))
            events = events[np.argsort(positions[events], kind="stable")]
            (pile,) = Pool.of([flat]).take([events])
            if file is not None:
                stored: list[Any] = [_StoredArray(array, file) for array in pile.arrays()]
                pile = pile.with_arrays(stored)
            self._piles.append((pile, positions[events]))

    def take(self, start: int, stop: int) -> NumberedEvents | None:
        """The events with the positions from `start` to `stop`, in that order, if there are any."""
        slices = []
        positions_of_slices = []
        for pile, positions in self._piles:
            low, high = positions.searchsorted((start, stop)).tolist()
            if high > low:
                slices.append(pile.between(low, high))
                positions_of_slices.append(positions[low:high])
        if not slices:
            return None
        positions = np.concatenate(positions_of_slices)
        order = np.argsort(positions, kind="stable")
        return Pool.of(slices).take([order])[0], positions[order]


class _StoredArray:
    """An array at the end of a file. A slice reads its rows: mapped, the file would swell the process."""

    def __init__(self, array: Array, file: IO[bytes]) -> None:
        self._file = file
        self._first_byte = file.tell()
        self._dtype = array.dtype
        self._row_shape = array.shape[1:]
        self._row_bytes = array.itemsize * math.prod(self._row_shape)
        file.write(array.reshape(-1).view(np.uint8).data)

    def __getitem__(self, rows: slice) -> Array:
        count = rows.stop - rows.start
        self._file.seek(self._first_byte + rows.start * self._row_bytes)
        content = self._file.read(count * self._row_bytes)
        return np.frombuffer(content, self._dtype).reshape(count, *self._row_shape)
