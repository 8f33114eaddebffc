"""A row group that a lane has reached. Its events come from memory, from the cache, or from the file."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

from jaggraph._dataset.pieces import Piece
from jaggraph._files.remote import raise_if_cancelled
from jaggraph._loader.cache import Entries
from jaggraph._loader.decoding import Decoder
from jaggraph._loader.drawing import Drawn
from jaggraph._loader.preparing import Preparation
from jaggraph._loader.queues import InOrder, Prepared, Queue
from jaggraph._loader.spreading import Spread, positions_in_reach
from jaggraph._order.segments import Segment
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.pipeline import prepare_events


class OpenRowGroup:
    """Gives the events of one segment, and then those of the segments that continue it.

    For each segment, the reader repeats three steps until `is_done`. It calls `load` for events that are
    prepared already. It prepares the pieces that `read` gives, together with those of other row groups. And
    it hands the results to `receive`. Whenever events have come in, `take` gives those that are wanted.

    A row may explode into far more events than a segment wants. Those wait in `backlog`, and `load` prepares
    them as they are needed.
    """

    def __init__(
        self, preparation: Preparation, segment: Segment, entries: Entries | None, chunk_share: float
    ) -> None:
        schedule = preparation.schedule
        number = segment.row_group
        self._preparation = preparation
        self._entries = entries
        self._total_events = int(schedule.index.events[number])
        self._is_retained = bool(schedule.retained[number])
        self._added: list[Prepared] = []  # only if it is retained
        self._open = ExitStack()
        self._decoder = Decoder(schedule, preparation.program, number, chunk_share)
        self._open.callback(self._decoder.close)
        self.backlog = self._decoder.backlog

        # 1. The order in which the events are given.
        is_packed = bool(schedule.order.node_budget)
        self._queue: Queue = InOrder(is_packed)
        self._last_stop = segment.units  # of the segments that this can give
        if number in schedule.order.spread:
            positions = positions_in_reach(schedule, segment)
            self._queue = self._open.enter_context(closing(Spread(schedule, segment, positions)))
            if schedule.weights is None:
                self._last_stop = positions.stop
        if schedule.weights is not None:
            self._queue = Drawn(self._queue, schedule, segment)

        # 2. The first event that is needed. In file order, those before the segment can be left out.
        self._first_unit = -1
        self._next_event = 0
        if isinstance(self._queue, InOrder) and not self._is_retained:
            self._first_unit = segment.start
            if not is_packed:
                self._next_event = segment.start
            elif entries:
                self._next_event = entries.before(segment.start)

        self.want(segment)
        # A span that starts within a row group may be the first after a resume. It reads only what it needs.
        _, number_in_span = segment.place
        self._reads_ahead = segment.start == 0 and number_in_span == 0
        if number in preparation.in_memory:
            self._next_event = self._total_events
            for events in preparation.in_memory[number]:
                self._queue.add(events)

    def can_give(self, segment: Segment) -> bool:
        return segment.continues(self.segment) and segment.stop <= self._last_stop

    def want(self, segment: Segment) -> None:
        self.segment = segment
        self._reads = 0  # for this segment
        self._reads_ahead = True
        self._queue.want(segment.start, segment.stop)

    def _lacking_events(self) -> int:
        """About how many more events must come in."""
        events_left = self._total_events - self._next_event
        if self._is_retained:
            return events_left
        return min(self._decoder.events_in(self._queue.lacking()), events_left)

    def _has_unseen_rows(self) -> bool:
        """Whether rows follow the last event. They are read too, to see that they give no more."""
        return self._decoder.events == self._total_events and self._decoder.has_more

    def is_done(self) -> bool:
        """Whether the segment needs nothing more. All pieces from `read` must have been prepared."""
        self._decoder.check_if_finished()
        return not self._lacking_events() and not self._has_unseen_rows()

    def load(self) -> bool:
        """Brings in the next events from the cache or the backlog, if they are needed and one has them."""
        if self._entries is not None and self._lacking_events():
            stored = self._entries.load(self._next_event)
            if stored is not None:
                self._add(Prepared(*stored))
                return True
        if self.backlog and (self._lacking_events() or self._has_unseen_rows()):
            self._prepare_from_backlog()
            return True
        return False

    def _prepare_from_backlog(self) -> None:
        raise_if_cancelled()
        decoder = self._decoder
        decoder.pass_over_backlog(self._next_event, self._first_unit)
        self._next_event = max(self._next_event, decoder.events)
        if not self.backlog:
            return
        part = self.backlog.next_part(self._next_event - decoder.events + self._lacking_events())
        self.backlog.drop(part)
        preparation = self._preparation
        salt = preparation.salt(self.segment.pass_number)
        for flat in filter(len, prepare_events(part, preparation.program, preparation.fitted, salt)):
            self.receive(flat)

    def read(self) -> Iterator[Piece]:
        """The rows that should give the lacking events."""
        decoder = self._decoder
        if self._has_unseen_rows():
            yield from decoder.read(decoder.rows_left)
            return
        if not self._lacking_events():
            return

        piece = decoder.pass_over(self._next_event, self._first_unit)
        self._next_event = max(self._next_event, decoder.events)
        if piece is not None:
            yield piece
            return

        unwanted = self._next_event - decoder.events
        rows = decoder.rows_for(unwanted + self._lacking_events())
        if self._reads_ahead:
            rows = max(rows, decoder.fewest_rows)
        rows <<= self._reads  # Where a cut leaves few events, each further try reads twice as far.
        self._reads += 1
        for piece in decoder.read(rows):
            yield piece
            if not self._lacking_events():
                return  # The events lay closer together than elsewhere.

    def receive(self, flat: Flat) -> None:
        """Brings in the next events that the pieces from `read` have given."""
        first = self._decoder.events
        units = self._decoder.number(flat)
        unwanted = max(self._next_event - first, 0)
        if unwanted >= len(flat):
            return
        flat = self._preparation.as_cached(flat)
        if self._entries is not None:
            self._entries.store(first, flat, units)
        events = Prepared(flat, units, is_view=not self._is_retained)
        self._add(events.between(unwanted, len(flat)))

    def _add(self, events: Prepared) -> None:
        events = events._replace(flat=self._preparation.as_in_pass(events.flat, self.segment.pass_number))
        self._next_event += len(events.units)
        self._queue.add(events)
        if self._is_retained:
            self._added.append(events)

    def take(self) -> Iterator[Prepared]:
        return self._queue.take()

    def finish_segment(self) -> None:
        """Once it `is_done`: keeps the events if they are retained, and closes the files after the last."""
        if self._added:
            self._preparation.in_memory[self.segment.row_group] = self._added
        if self.segment.stop == self.segment.units:
            self.close()

    def close(self) -> None:
        self._open.close()
