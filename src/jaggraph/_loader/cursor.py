"""Reads one lane from front to back."""

from collections.abc import Generator
from threading import Event

import numpy as np

from jaggraph._loader.pieces import Piece, Preparer
from jaggraph._loader.pool import Events as Run
from jaggraph._order.hashing import LANE, generator
from jaggraph._order.plans import Slice
from jaggraph._read.column import Array, offsets_of


class Cursor:
    """Consecutive slices decode each row once; any other slice reopens the lane."""

    def __init__(self, preparer: Preparer, lane: int, stop: Event) -> None:
        self._preparer, self._lane, self._stop = preparer, lane, stop
        self._place: tuple[int, int] | None = None
        self._pieces: Generator[tuple[Piece, int], None, None] | None = None
        self._held: tuple[Piece, int] | None = None

    def take(self, wanted: Slice) -> list[tuple[Run, Array]]:
        """The slice's events, in runs, each with its events' units counted from the slice's start."""
        if self._pieces is None or self._place != (wanted.turn, wanted.start):
            self._pieces, self._held = _pieces(self._preparer, self._lane, wanted, self._stop), None
        self._place, runs = (wanted.turn, wanted.stop), []
        while held := self._held or next(self._pieces, None):
            (flat, units), first = self._held = held
            low, high = units.searchsorted((wanted.start - first, wanted.stop - first)).tolist()
            if high > low:
                runs.append(((flat, low, high), units[low:high] + (first - wanted.start)))
            if high < len(units):
                break
            self._held = None
            # A parcel may go on in the next piece, but an event does not.
            if first + units[-1] + 1 == wanted.stop and not self._preparer.schedule.mixer.budget:
                break
        return runs


def _pieces(
    preparer: Preparer, number: int, wanted: Slice, stop: Event
) -> Generator[tuple[Piece, int], None, None]:
    """The lane's pieces from the slice's start on, each with the first unit of its row group."""
    schedule = preparer.schedule
    lane, mixer = schedule.lanes[number], schedule.mixer
    groups = lane.shuffled(generator(mixer.seed, LANE, wanted.turn, number)) if mixer.shuffle else lane.groups
    firsts = offsets_of(schedule.index.units[groups])
    for place in range(int(np.searchsorted(firsts, wanted.start, "right")) - 1, len(groups)):
        first = int(firsts[place])
        until = wanted.stop - first if wanted.start else 0
        for piece in preparer.pieces(int(groups[place]), wanted.start - first, until, wanted.turn, stop):
            yield piece, first
