"""Finds the row groups in which a window's spans lie, and shares them out among the readers.

Take a lane whose row groups have 5, 3 and 4 units. Its span 4:10 has three segments: the units 4:5 of the
first row group, 0:3 of the second and 0:2 of the third.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaggraph._hashing import LANE, Integers, generator
from jaggraph._offsets import offsets_of
from jaggraph._order.draws import Reals, draws_before
from jaggraph._order.lanes import NO_OPEN_UNIT, EventIndex, Lane
from jaggraph._order.plans import Span
from jaggraph._order.settings import OrderSettings


class Segment(NamedTuple):
    """The units `start:stop` of one row group, which has `units` in this pass.

    Under a node budget, `start` may be -1: that is the unit that began in an earlier row group.

    Attributes:
        place: The number of its span in the window, and its own number in that span.
        visit: How many of the window's earlier spans are of the same lane.
        shift: What to add to a unit's number to get its number in the window.
    """

    lane: int
    pass_number: int
    row_group: int
    start: int
    stop: int
    units: int
    place: tuple[int, int]
    visit: int
    shift: int

    def continues(self, earlier: "Segment") -> bool:
        is_same_pass = (self.row_group, self.pass_number) == (earlier.row_group, earlier.pass_number)
        return is_same_pass and self.start == earlier.stop


class _LaneInPass(NamedTuple):
    """A lane's row groups in the order of one pass, and the first unit of each."""

    pass_number: int
    row_groups: Integers
    firsts: Integers


class Locator:
    """Turns spans into segments. `weights` has each row group's total, if events are drawn by weight."""

    def __init__(
        self, lanes: Sequence[Lane], index: EventIndex, weights: Reals | None, order: OrderSettings
    ) -> None:
        self._lanes = lanes
        self._index = index
        self._weights = weights
        self._order = order
        self._latest: dict[int, _LaneInPass] = {}

    def segments(self, spans: Sequence[Span]) -> Iterator[Segment]:
        """The segments of a window's spans, in order."""
        visits: Counter[int] = Counter()
        units_before = 0
        for span_number, span in enumerate(spans):
            for number, (row_group, first, units) in enumerate(self._touched(span)):
                yield Segment(
                    lane=span.lane,
                    pass_number=span.pass_number,
                    row_group=row_group,
                    start=max(span.start - first, self._lowest_unit(row_group)),
                    stop=min(span.stop - first, units),
                    units=units,
                    place=(span_number, number),
                    visit=visits[span.lane],
                    shift=units_before + first - span.start,
                )
            visits[span.lane] += 1
            units_before += span.size

    def _touched(self, span: Span) -> Iterator[tuple[int, int, int]]:
        """Each row group that has events of a span, with its first unit in the lane and its units."""
        _, row_groups, firsts = self._in_pass(span.lane, span.pass_number)
        for place in range(int(firsts.searchsorted(span.start, "right")) - 1, len(row_groups)):
            row_group = int(row_groups[place])
            first, end = firsts[place : place + 2].tolist()
            lowest = first + self._lowest_unit(row_group)
            if lowest >= span.stop:
                return
            if end > lowest:
                yield row_group, first, end - first

    def _lowest_unit(self, row_group: int) -> int:
        return 0 if self._index.carry[row_group] == NO_OPEN_UNIT else -1

    def _in_pass(self, lane_number: int, pass_number: int) -> _LaneInPass:
        latest = self._latest.get(lane_number)
        if latest is not None and latest.pass_number == pass_number:
            return latest
        lane = self._lanes[lane_number]
        rng = generator(self._order.seed, LANE, pass_number, lane_number)
        row_groups = lane.shuffled(rng) if self._order.shuffles else lane.row_groups
        if self._weights is None:
            firsts = offsets_of(self._index.units[row_groups])
        else:
            firsts = draws_before(self._weights[row_groups], lane.units, rng.random())
        self._latest[lane_number] = _LaneInPass(pass_number, row_groups, firsts)
        return self._latest[lane_number]


class Sharing:
    """Chooses which of `count` readers reads each segment.

    A row group can only be decoded from its start, so a segment goes to the reader that read the one before
    it. One that is `retained` in memory always goes to the same reader. The rest even out the readers' work.
    """

    def __init__(self, count: int, retained: Integers) -> None:
        self._count = count
        self._retained = retained
        self._latest: dict[int, tuple[Segment, int]] = {}  # each lane's latest segment, and its reader

    def readers(self, segments: Sequence[Segment]) -> list[int]:
        """The reader of each of a window's segments."""
        # The segments that go on from the last window are counted first, as their readers are settled.
        loads = [0] * self._count
        for segment in segments:
            if (reader := self._settled(segment)) is not None:
                loads[reader] += segment.stop - segment.start

        readers = []
        for segment in segments:
            reader = self._settled(segment)
            if reader is None:
                reader = loads.index(min(loads))
                loads[reader] += segment.stop - segment.start
            self._latest[segment.lane] = segment, reader
            readers.append(reader)
        return readers

    def _settled(self, segment: Segment) -> int | None:
        if self._retained[segment.row_group]:
            return segment.row_group % self._count
        if segment.lane not in self._latest:
            return None
        latest, reader = self._latest[segment.lane]
        return reader if segment.continues(latest) else None
