"""Reads the spans of a window from their lanes."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from threading import Event
from typing import NamedTuple

import numpy as np

from jaggraph._files.remote import reading
from jaggraph._hashing import LANE, generator
from jaggraph._loader.drawing import drawn
from jaggraph._loader.preparing import Prepared, Preparer
from jaggraph._loader.schedule import Schedule
from jaggraph._offsets import Array, offsets_of
from jaggraph._order.draws import draws_before
from jaggraph._order.lanes import MOST_LANES
from jaggraph._order.plans import PassPlan, Span, Window
from jaggraph._prepare.flat import EventRange
from jaggraph._prepare.program import Fitted
from jaggraph._workers import Workers


class Part(NamedTuple):
    """The events that one chunk gives to a span.

    Attributes:
        units: Each one's unit, counted from the span's start.
        picks: If they are drawn by weight, each draw's number among `events`.
    """

    events: EventRange
    units: Array
    picks: Array | None


Taken = list[Part]  # the events of a span


class OpenLanes:
    """Keeps its place in every lane, so that consecutive windows decode each row once."""

    def __init__(self, preparer: Preparer) -> None:
        self.preparer, self.stop = preparer, Event()
        self._cursors = [_Cursor(preparer) for _ in preparer.schedule.lanes]

    def read(self, window: Window, readers: Workers) -> list[Taken]:
        """The events of each span. Different lanes are read side by side."""
        by_lane: dict[int, list[Span]] = {}
        for span in window.spans:
            by_lane.setdefault(span.lane, []).append(span)
        taken = dict(chain.from_iterable(readers.map(self._take, by_lane.values(), len(by_lane))))
        return [taken[span] for span in window.spans]

    def _take(self, spans: list[Span]) -> list[tuple[Span, Taken]]:
        with reading(self.stop, hold_open=len(self._cursors) <= MOST_LANES):
            return [(span, self._cursors[span.lane].take(span)) for span in spans]

    def close(self) -> None:
        """Closes the files and frees the memory. The lanes cannot be read again."""
        self._cursors = []


class _Cursor:
    """A place in one lane. A span that does not start at that place opens the lane again."""

    def __init__(self, preparer: Preparer) -> None:
        self._preparer = preparer
        self._place = [-1, -1]  # the pass, and the unit at which the latest span stops
        self._chunks: Generator[tuple[Prepared, int], None, None] | None = None
        self._held: tuple[Prepared, int] | None = None

    def take(self, span: Span) -> Taken:
        place, taken = self._place, []
        if self._chunks is None or place != [span.pass_number, span.start]:
            # A function that held the cursor would make a cycle, and so leave its file open.
            self._chunks, self._held = _chunks(self._preparer, span, lambda: place[1]), None
        place[:] = span.pass_number, span.stop
        while held := self._held or next(self._chunks, None):
            (flat, units, picks), first = self._held = held
            low, high = units.searchsorted((span.start - first, span.stop - first)).tolist()
            if high > low:
                events, own = (
                    ((flat, low, high), None) if picks is None else ((flat, 0, len(flat)), picks[low:high])
                )
                taken.append(Part(events, units[low:high] + (first - span.start), own))
            if high < len(units):
                break
            self._held = None
            # Under a budget, the last unit may have more events in the next chunk.
            if first + units[-1] + 1 == span.stop and not self._preparer.schedule.order.node_budget:
                break
        return taken


def even_out(schedule: Schedule) -> None:
    """Under a budget, gives an evaluating rank that is one batch short another, if its events allow it.

    A sharded model hangs unless all ranks take equally many steps. The index does not tell whether this
    rank has a unit of several events, so this reads until it finds one, which is nearly always at once.
    """
    plan, index = schedule.plan, schedule.index
    if (
        not isinstance(plan, PassPlan)
        or not (own := plan.units_if_short())
        or (index.events == index.units).all()
    ):
        return
    counting = schedule.split.program.counting(schedule.split.recipe.nodes)
    preparer = Preparer(
        replace(schedule, retained=np.zeros_like(schedule.retained)), Fitted(), program=counting
    )
    units = np.empty(0, np.int64)
    with closing(_chunks(preparer, Span(0, 0, 0, own.start, own.start + 1), lambda: own.start)) as chunks:
        for chunk, first in chunks:
            units = np.append(units[-1:], chunk.units + first)
            several = units[1:][(np.diff(units) == 0) & (own.start <= units[1:]) & (units[1:] < own.stop)]
            if len(several):
                plan.divide(int(several[0]))
            if len(several) or units[-1] >= own.stop:
                return


def _chunks(
    preparer: Preparer, span: Span, until: Callable[[], int]
) -> Generator[tuple[Prepared, int], None, None]:
    """The lane's chunks from the span's start on, each with the first unit of its row group.

    `until` gives the lane's unit up to which events are wanted for now.
    """
    schedule = preparer.schedule
    lane, order = schedule.lanes[span.lane], schedule.order
    rng = generator(order.seed, LANE, span.pass_number, span.lane)
    row_groups = lane.shuffled(rng) if order.shuffles else lane.row_groups
    if schedule.weights is None:
        firsts = offsets_of(schedule.index.units[row_groups])
    else:
        firsts = draws_before(schedule.weights[row_groups], lane.units, rng.random())
    for place in range(int(np.searchsorted(firsts, span.start, "right")) - 1, len(row_groups)):
        number, first, end = int(row_groups[place]), int(firsts[place]), int(firsts[place + 1])

        def share(first: int = first, end: int = end) -> float:
            return (until() - first) / max(end - first, 1)

        if schedule.weights is None:
            chunks = preparer.chunks(number, span.start - first, share, span.pass_number)
        elif end > first:
            chunks = drawn(preparer, number, end - first, span.start - first, share, span.pass_number)
        else:
            continue
        for chunk in chunks:
            yield chunk, first
