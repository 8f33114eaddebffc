"""Where the prepared events of a row group wait until a window wants them.

They are added in file order. `InOrder` gives them out in that order, `spreading.py` in another, and
`drawing.py` as often as their weights say.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from jaggraph._offsets import Array
from jaggraph._prepare.flat import Flat


class Prepared(NamedTuple):
    """Some events of a row group, and the unit of each.

    Attributes:
        picks: If events are drawn by weight, each draw's event in `flat`. `units` then numbers the draws.
        is_view: Whether `flat` is a slice of a chunk, and so keeps all of that in memory.
    """

    flat: Flat
    units: Array
    picks: Array | None = None
    is_view: bool = False

    def between(self, start: int, stop: int) -> "Prepared":
        if stop - start == len(self.units):
            return self
        return self._replace(flat=self.flat.between(start, stop), units=self.units[start:stop])

    def detached(self) -> "Prepared":
        """The same events, without keeping any others in memory."""
        if not self.is_view:
            return self
        return Prepared(self.flat.with_arrays(array.copy() for array in self.flat.arrays()), self.units)


class Queue(Protocol):
    def want(self, start: int, stop: int) -> None:
        """From here on, `take` gives the units `start:stop`. Each range begins where the last one ended."""

    def lacking(self) -> int:
        """About how many more of the row group's units must be added, for all that is wanted."""

    def add(self, events: Prepared) -> None: ...

    def take(self) -> Iterator[Prepared]:
        """The wanted events that are here, and have not been taken yet."""


class InOrder:
    """Keeps the file's order. `is_packed` says that a unit may have several events."""

    def __init__(self, is_packed: bool) -> None:
        self._is_packed = is_packed
        self._waiting: list[Prepared] = []
        self._start = 0
        self._stop = 0
        self._complete = -1  # The units before this one need no more events.

    def want(self, start: int, stop: int) -> None:
        self._start = start
        self._stop = stop
        self._complete = max(self._complete, start)

    def lacking(self) -> int:
        return max(self._stop - self._complete, 0)

    def add(self, events: Prepared) -> None:
        self._waiting.append(events)
        last = int(events.units[-1])
        # The next event may still belong to a unit that is being packed.
        self._complete = max(self._complete, last if self._is_packed else last + 1)

    def take(self) -> Iterator[Prepared]:
        waiting = self._waiting
        self._waiting = []
        for events in waiting:
            low, high = events.units.searchsorted((self._start, self._stop)).tolist()
            if high < len(events.units):
                self._waiting.append(events.between(high, len(events.units)).detached())
            if high > low:
                yield events.between(low, high)
