"""Gives the events of a sorted row group in an order in which every stretch comes from all over it.

A row group can only be decoded from its start. So it is prepared once in each pass, into a scratch file, from
which any of its events can be read.

Of `n` units, position `p` gets unit `(start + p * step) % n`. The step is about 0.618 `n`, whose multiples
fall more evenly than any other's. With 10 units, a step of 7 and a start of 0, that is 0, 7, 4, 1, 8, 5,
2, 9, 6, 3. The start is drawn for each pass.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

import numpy as np

from jaggraph._files import store
from jaggraph._files.mapped import scratch_file
from jaggraph._hashing import SPREAD, derived
from jaggraph._loader.queues import Prepared
from jaggraph._loader.schedule import Schedule
from jaggraph._offsets import Array
from jaggraph._order.plans import GOLDEN
from jaggraph._order.segments import Segment
from jaggraph._prepare.flat import Flat, Pool

_CHUNKS_AT_A_TIME = 4  # the most that is read back from the scratch file


class _Order(NamedTuple):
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


def positions_in_reach(schedule: Schedule, segment: Segment) -> range:
    """The positions that this rank may want of a row group, if it begins to read it with `segment`."""
    units = int(schedule.index.units[segment.row_group])
    if schedule.weights is not None:  # Draws are counted from the row group's start.
        return range(units)
    # A rank takes no more than its part of a lane in a row. A little is added for rounding.
    reach = schedule.lanes[segment.lane].units // schedule.order.world + len(schedule.lanes) + 2
    return range(segment.start, min(max(segment.start + reach, segment.stop), units))


class Spread:
    """A `Queue` whose units are the positions. It gives nothing until the whole row group has been added.

    Of each flat that is added, the events that have those `positions` make a pile, in the order of their
    positions. The piles are kept in a scratch file, unless the row group stays in memory anyway.
    """

    def __init__(self, schedule: Schedule, segment: Segment, positions: range) -> None:
        number = segment.row_group
        self._positions = positions
        self._units = int(schedule.index.units[number])
        self._events_left = int(schedule.index.events[number])
        # Under a budget, the last unit may go on in the next row group, so it stays last.
        moving = self._units - 1 if schedule.order.node_budget else self._units
        start = derived(schedule.order.seed, SPREAD, segment.pass_number, number) % max(moving, 1)
        self._order = _Order(moving, start)
        chunk_units = (
            int(schedule.chunk_rows[number]) * self._units // int(schedule.split.dataset.rows[number])
        )
        self._units_at_a_time = _CHUNKS_AT_A_TIME * max(chunk_units, 1)

        self._piles: list[tuple[Flat, Array]] = []  # with the position of each event
        self._wanted = range(0)
        self._scratch = ExitStack()
        self._file = None
        if not schedule.retained[number]:
            self._file = self._scratch.enter_context(scratch_file(store.folder()))

    def want(self, start: int, stop: int) -> None:
        self._wanted = range(start, stop)

    def lacking(self) -> int:
        return max(self._units, 1) if self._events_left else 0

    def add(self, events: Prepared) -> None:
        self._events_left -= len(events.units)
        positions = self._order.positions(events.units)
        in_reach = np.flatnonzero((positions >= self._positions.start) & (positions < self._positions.stop))
        in_reach = in_reach[np.argsort(positions[in_reach], kind="stable")]
        pile = Pool([events.flat]).take(in_reach)
        if self._file is not None:
            try:
                stored: list[Any] = [_StoredArray(array, self._file) for array in pile.arrays()]
                self._file.flush()
            except OSError:
                with self._scratch:  # It words the error of a full disk.
                    raise
            pile = pile.with_arrays(stored)
        self._piles.append((pile, positions[in_reach]))

    def take(self) -> Iterator[Prepared]:
        while self._wanted and not self._events_left:
            now = self._wanted[: self._units_at_a_time]
            self._wanted = self._wanted[self._units_at_a_time :]
            slices = []
            positions_of_slices = []
            for pile, positions in self._piles:
                low, high = positions.searchsorted((now.start, now.stop)).tolist()
                if high > low:
                    slices.append(pile.between(low, high))
                    positions_of_slices.append(positions[low:high])
            if slices:
                positions = np.concatenate(positions_of_slices)
                order = np.argsort(positions, kind="stable")
                yield Prepared(Pool(slices).take(order), positions[order])

    def close(self) -> None:
        self._scratch.close()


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
