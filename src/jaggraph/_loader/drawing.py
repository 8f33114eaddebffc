"""Draws the events of a row group in proportion to the size of their weights, for `Reweight.sample`."""

from collections.abc import Iterator

import numpy as np

from jaggraph._errors import DataError
from jaggraph._hashing import DRAW, generator
from jaggraph._loader.queues import Prepared, Queue
from jaggraph._loader.schedule import Schedule
from jaggraph._offsets import Array, ceil_div
from jaggraph._order.draws import draws_in_rounds
from jaggraph._order.segments import Segment
from jaggraph._prepare.flat import Pool

# Copies are spread over the draws of a block of this many events. It is fixed, so that the order does not
# depend on how a file happens to be cut into chunks.
_BLOCK_EVENTS = 1024


class Drawn:
    """A `Queue` whose units are the draws of one pass. It takes the events from the queue `events`."""

    def __init__(self, events: Queue, schedule: Schedule, segment: Segment) -> None:
        assert schedule.weights is not None
        self._events = events
        self._file = schedule.split.dataset.reader(segment.row_group).name
        self._total_events = int(schedule.index.events[segment.row_group])
        self._total_weight = schedule.weights[segment.row_group]
        self._total_draws = segment.units
        self._rng = generator(schedule.order.seed, DRAW, segment.pass_number, segment.row_group)
        self._phase = self._rng.random()

        # What the blocks so far add up to
        self._events_so_far = 0
        self._weight_so_far = 0.0
        self._draws_so_far = 0
        self._want_next_block()

        # The latest block: its events that are drawn at all, and the draws that have not been taken
        self._flat = schedule.split.empty
        self._picks = np.empty(0, np.int64)
        self._later_picks: Iterator[Array] = iter(())
        self._next_draw = 0
        self._start = 0
        self._stop = 0

    def want(self, start: int, stop: int) -> None:
        self._start = start
        self._stop = stop

    def lacking(self) -> int:
        draws = self._stop - self._draws_so_far
        if draws <= 0:
            return 0
        blocks = ceil_div(draws * self._total_events, self._total_draws * _BLOCK_EVENTS)
        return self._events.lacking() + (blocks - 1) * _BLOCK_EVENTS

    def add(self, events: Prepared) -> None:
        self._events.add(events)

    def take(self) -> Iterator[Prepared]:
        while self._next_draw < self._stop and self._has_picks():
            first = self._next_draw
            picks, self._picks = np.split(self._picks, [self._stop - first])
            self._next_draw += len(picks)
            if self._next_draw > self._start:
                skipped = max(self._start - first, 0)
                yield Prepared(self._flat, np.arange(first + skipped, self._next_draw), picks[skipped:])

    def _has_picks(self) -> bool:
        """Makes sure that there are picks, unless that needs events which have not been added."""
        while not len(self._picks):
            picks = next(self._later_picks, None)
            if picks is not None:
                self._picks = picks
            elif self._events.lacking():
                return False
            else:
                self._draw_block()
        return True

    def _want_next_block(self) -> None:
        start = self._events_so_far
        self._events.want(start, min(start + _BLOCK_EVENTS, self._total_events))

    def _draw_block(self) -> None:
        pool = Pool(events.flat for events in self._events.take())
        self._events_so_far += len(pool)
        self._want_next_block()

        # 1. How often each event is drawn: see `_order/draws.py`.
        draws = self._total_draws
        sums = self._weight_so_far + np.cumsum(np.abs(pool.values("weight")), dtype=np.float64)
        draws_up_to = np.minimum(sums / self._total_weight * draws + self._phase, draws).astype(np.int64)
        self._weight_so_far = sums[-1]
        if self._events_so_far == self._total_events:
            if not np.isclose(self._weight_so_far, self._total_weight, atol=0):
                raise DataError(
                    f"{self._file} gave other weights than when it was indexed. It has changed, or transform "
                    "does not give the same result each time."
                )
            draws_up_to[sums == self._weight_so_far] = draws  # whatever the rounding
        copies = np.diff(draws_up_to, prepend=self._draws_so_far)
        self._draws_so_far = int(draws_up_to[-1])

        # 2. An event is held once, however often it is drawn. Of its weight, only the sign is left.
        self._flat = pool.take(np.flatnonzero(copies))
        np.sign(self._flat.event["weight"], out=self._flat.event["weight"])
        place_in_flat = np.cumsum(copies > 0) - 1
        self._later_picks = (place_in_flat[events] for events in draws_in_rounds(copies, self._rng))
