"""Decodes one row group from front to back, and numbers the events that its rows give."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaggraph._dataset.pieces import Piece
from jaggraph._dataset.row_groups import VaryingRows
from jaggraph._errors import DataError
from jaggraph._files.remote import raise_if_cancelled
from jaggraph._loader.schedule import Schedule
from jaggraph._offsets import Array, ceil_div
from jaggraph._order.mixing import capacity, next_fit
from jaggraph._prepare.exploding import Backlog
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.pipeline import prepare_events
from jaggraph._prepare.program import Fitted, Program

_FEWEST_PASSED = 256  # Fewer unwanted events than this are quicker to prepare than to count.
# Under a small `shuffle_buffer`, a read covers several windows: up to so many rows, within so many bytes.
_FEWEST_ROWS = 1024
_FEWEST_BYTES = 256 << 10
_DEVIATIONS = 3  # by which an estimate of the rows that give some events errs on the safe side


class _Count(NamedTuple):
    """What the rows so far have given. `fill` is the nodes in the last unit, under a node budget."""

    events: int
    units: int
    fill: int


class Decoder:
    """Reads the columns of `program` from row group `number`. The file is opened by the first read.

    The caller prepares the pieces that it gets, and must pass all their events to `number`, in order.

    Attributes:
        rows_left: The rows that have not been decoded.
        backlog: The events of decoded rows that have not been prepared. They come before those of the rest.
        fewest_rows: The rows that are worth the fixed costs of a read, and of an entry in the cache.
    """

    def __init__(self, schedule: Schedule, program: Program, number: int, chunk_share: float) -> None:
        self._schedule = schedule
        self._number = number
        self._total_events = int(schedule.index.events[number])
        self._total_units = int(schedule.index.units[number])
        self.rows_left = int(schedule.split.dataset.rows[number])
        self.backlog = Backlog()
        size = int(schedule.split.sizes(program.paths)[number])
        self.fewest_rows = min(_FEWEST_BYTES * self.rows_left // size, _FEWEST_ROWS)
        self._most_rows = math.ceil(schedule.chunk_rows[number] * chunk_share)  # of a piece
        self._piece_rows = VaryingRows(open_at_once=len(schedule.lanes))
        self._pieces = schedule.split.read([number], program.paths, self._piece_rows)
        self._count = _Count(0, 0, int(schedule.index.carry[number]))

    @property
    def events(self) -> int:
        """The events that have been numbered or passed over."""
        return self._count.events

    @property
    def has_more(self) -> bool:
        """Whether there are rows to decode, or events in the backlog."""
        return self.rows_left > 0 or bool(self.backlog)

    def events_in(self, units: int) -> int:
        """About how many events make so many units."""
        return ceil_div(units * self._total_events, max(self._total_units, 1))

    def rows_for(self, events: int, deviations: int = _DEVIATIONS) -> int:
        """How many rows will give at least so many more events, nearly always.

        With negative `deviations`, it is how many will give at most so many.
        """
        events_left = self._total_events - self._count.events
        if events >= events_left:
            return self.rows_left
        is_one_to_one = events_left == self.rows_left and not self._schedule.split.recipe.explode
        if is_one_to_one and not self._schedule.order.node_budget:
            return events
        with_margin = events + deviations * math.sqrt(events)
        return min(math.ceil(with_margin * self.rows_left / events_left), self.rows_left)

    def read(self, rows: int) -> Iterator[Piece]:
        """The next `rows` rows, in pieces of at most `chunk_share` of a chunk."""
        rows = min(rows, self.rows_left)
        while rows > 0:
            raise_if_cancelled()
            self._piece_rows.next = ceil_div(rows, ceil_div(rows, self._most_rows))
            piece = next(self._pieces)
            rows -= len(piece.stored)
            self.rows_left -= len(piece.stored)
            if not self.rows_left:
                next(self._pieces, None)  # The reader checks that there is no more, and closes the file.
            yield piece

    def pass_over(self, event: int, unit: int) -> Piece | None:
        """Drops most of the rows whose events come before `event` or before `unit`. They are only counted.

        If it decodes a piece that turns out to have a later event, it returns that.
        """
        while self.rows_left and (unwanted := self._worth_passing(event, unit)):
            counting = self._counting()
            for piece in self.read(max(self.rows_for(unwanted, -_DEVIATIONS), 1)):
                flats = (flat for _, flat in self._schedule.split.prepare([piece], counting))
                if not self._pass_if_before(flats, event, unit):
                    return piece
        return None

    def pass_over_backlog(self, event: int, unit: int) -> None:
        """As `pass_over`, for the events of the backlog."""
        while self.backlog and (unwanted := self._worth_passing(event, unit)):
            raise_if_cancelled()
            part = self.backlog.next_part(unwanted)
            if not self._pass_if_before(prepare_events(part, self._counting(), Fitted()), event, unit):
                return
            self.backlog.drop(part)

    def _worth_passing(self, event: int, unit: int) -> int:
        """About how many events come before `event` or before `unit`, or 0 if they are few."""
        unwanted = max(event - self._count.events, self.events_in(unit - self._count.units))
        return unwanted if unwanted >= _FEWEST_PASSED else 0

    def _counting(self) -> Program:
        split = self._schedule.split
        return split.program.counting(split.recipe.nodes if self._schedule.order.node_budget else ())

    def _pass_if_before(self, flats: Iterable[Flat], event: int, unit: int) -> bool:
        """Counts the next events as passed, unless one of them is wanted."""
        count = self._count
        for flat in filter(len, flats):
            _, count = self._numbered(flat, count)
            if count.events > event and count.units > unit:
                return False
        self._count = count
        return True

    def number(self, flat: Flat) -> Array:
        """The unit of each of the next events."""
        units, self._count = self._numbered(flat, self._count)
        if self._count.events > self._total_events or self._count.units > self._total_units:
            raise self._changed()
        return units

    def _numbered(self, flat: Flat, before: _Count) -> tuple[Array, _Count]:
        """The unit of each event, and the count after them."""
        order = self._schedule.order
        fill = before.fill
        if order.node_budget:
            nodes = np.maximum(flat.node_counts(self._schedule.split.recipe.limits), 1)
            bins, fill = next_fit(nodes, capacity(order.node_budget, order.training), fill)
            units = before.units + bins
        else:
            units = np.arange(before.units, before.units + len(flat))
        return units, _Count(before.events + len(flat), int(units[-1]) + 1, fill)

    def check_if_finished(self) -> None:
        """Raises if all rows have been decoded, and have not given what the index says."""
        is_as_indexed = (self._count.events, self._count.units) == (self._total_events, self._total_units)
        if not self.has_more and not is_as_indexed:
            raise self._changed()

    def _changed(self) -> DataError:
        file = self._schedule.split.dataset.reader(self._number).name
        return DataError(
            f"{file} gave other events than when it was indexed ({self._count.events} against "
            f"{self._total_events} in one row group, or other sizes). It has changed, or transform does not "
            "give the same result each time."
        )

    def close(self) -> None:
        self._pieces.close()
