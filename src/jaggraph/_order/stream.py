"""The plan under `mix` or `epoch_size`: an endless stream, in which a pass over a group can span epochs.

When the ranks or the batch size change, the stream is handed over. The new ranks first finish the epoch, then
the windows that it leaves open, then the passes that those began, and then go on with whole passes.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, count, pairwise
from typing import NamedTuple

from jaggraph._order.lanes import apportion
from jaggraph._order.plans import Pace, Plan, Portion, Range, Window, shifted, spans_of

# An open window is handed over in a piece for each pass that it holds, and each piece may be read apart.
# So groups that it passes over more often than this are not followed.
_MOST_PASSES = 8


class Piece(NamedTuple):
    """Units `start:stop` of a window in its shuffled order.

    Attributes:
        age: The passes that ended before it.
        late: It comes after the end of the epoch that was interrupted.
    """

    window: Window
    start: int
    stop: int
    age: int = 0
    late: bool = False


class Begun(NamedTuple):
    """The units of pass number `turn` over a group that are in no window yet."""

    turn: int
    ranges: list[Range]


@dataclass(frozen=True)
class Handover:
    """What earlier ranks left of the stream.

    Attributes:
        pieces: For each of them, what it had not trained on in the windows of its last epoch.
        begun: For each group, the passes that they had begun.
        turns: For each group, the first pass that they had not begun.
        epoch: The epoch that they stopped in.
        step: The number of the first batch after the handover, counted through all epochs.
        count: How many handovers there have been.
    """

    pieces: Sequence[Sequence[Piece]]
    begun: Sequence[Sequence[Begun]]
    turns: Sequence[int]
    epoch: int = -1
    step: int = 0
    count: int = 0


class StreamPlan(Plan):
    """Full batches from several groups. A group that runs out starts a new pass.

    `groups` has the sizes of each group's lanes, and `shares` each group's part of the units, as integers.
    """

    def __init__(
        self,
        groups: Sequence[Sequence[int]],
        shares: Sequence[int],
        pace: Pace,
        steps: int,
        handover: Handover | None = None,
    ) -> None:
        self._groups, self._shares, self.pace, self.steps = groups, shares, pace, steps
        self.handover = handover or Handover([], [[] for _ in groups], [0] * len(groups))
        own = sum(map(sum, groups)) // pace.world
        self._size = max(min(pace.window, own) // pace.batch, 1) * pace.batch  # the units in a window

    def portions(self, epoch: int, start: int = 0) -> Iterator[Portion]:
        batch = self.pace.batch
        position, end = self._position(epoch, start), self._position(epoch + 1, 0)
        pieces = self._pieces_from(position)
        while position < end:
            window, low, high, *_ = next(pieces)
            high = min(high, low + end - position)
            inside = range(low + batch - position % batch, high, batch)
            position += high - low
            yield Portion(window, [low, *inside, high], unfinished=position % batch > 0)

    def handed_to(self, later: "StreamPlan", epoch: int, stop: int) -> "StreamPlan":
        """`later` as it carries on from this plan, whose ranks stopped before batch `stop` of `epoch`."""
        ranks = [self._of_rank(rank) for rank in range(self.pace.world)]
        pieces, numbers = zip(*(plan._left_of(epoch, stop) for plan in ranks), strict=True)
        reached = [apportion(plan._before(n), self._shares) for plan, n in zip(ranks, numbers, strict=True)]
        begun, turns = [], []
        for group in range(len(self._groups)):
            rest, turn = self._begun(group, ranks, [each[group] for each in reached])
            begun.append(rest)
            turns.append(turn)
        # The epoch keeps its number of events, so its rest gets the last batch numbers.
        units = _units([piece for own in pieces for piece in own if not piece.late])
        steps = min(units // (later.pace.batch * later.pace.world), later.steps) if stop else later.steps
        step = (epoch + 1) * later.steps - steps
        handover = Handover(pieces, begun, turns, epoch, step, self.handover.count + 1)
        return StreamPlan(self._groups, self._shares, later.pace, later.steps, handover)

    def _of_rank(self, rank: int) -> "StreamPlan":
        return StreamPlan(
            self._groups, self._shares, replace(self.pace, rank=rank), self.steps, self.handover
        )

    def _position(self, epoch: int, step: int) -> int:
        """How many of this rank's units come before that batch."""
        return (epoch * self.steps + step - self.handover.step) * self.pace.batch

    @cached_property
    def _inherited(self) -> list[Piece]:
        """This rank's part of the earlier ranks' pieces. Those of each age are dealt out in turn."""
        if len(self.handover.pieces) == self.pace.world:
            return list(self.handover.pieces[self.pace.rank])
        by_age: dict[tuple[bool, int], list[Piece]] = {}
        for piece in chain.from_iterable(self.handover.pieces):
            by_age.setdefault((piece.late, piece.age), []).append(piece)
        own, before = [], 0
        for _, pieces in sorted(by_age.items()):
            after = before + _units(pieces)
            low, high = (_dealt_below(self.pace.rank + n, before, after, self.pace.world) for n in (0, 1))
            own += _between(pieces, low, high)
            before = after
        return own

    @cached_property
    def _inherited_units(self) -> int:
        return _units(self._inherited)

    def _before(self, number: int) -> int:
        """This rank's units before that window. The first window also fills the last inherited batch."""
        return number and number * self._size + -self._inherited_units % self.pace.batch

    def _window_at(self, position: int) -> tuple[int, int]:
        """The number of the window that holds that unit of this rank, and the unit's place in it."""
        position = max(position - self._inherited_units, 0)
        number = max(position - self._before(1) + self._size, 0) // self._size
        return number, position - self._before(number)

    def _pieces_from(self, position: int) -> Iterator[Piece]:
        yield from _between(self._inherited, position, self._inherited_units)
        first, place = self._window_at(position)
        for number in count(first):
            window = self._window(number)
            yield Piece(window, place if number == first else 0, sum(window.batches))

    def _window(self, number: int) -> Window:
        start, stop = self._before(number), self._before(number + 1)
        spans = []
        for group, (low, high) in enumerate(
            zip(*(apportion(n, self._shares) for n in (start, stop)), strict=True)
        ):
            first = sum(map(len, self._groups[:group]))
            for turn, own in self._own(group, low, high):
                spans += spans_of(group, self._groups[group], first, turn, own)
        whole, rest = divmod(stop - start, self.pace.batch)
        batches = (rest,) * bool(rest) + (self.pace.batch,) * whole
        return self.pace.window_type(tuple(spans), batches, (self.handover.count, self.pace.rank, number))

    def _pass_at(self, group: int, unit: int) -> tuple[Begun, int, int]:
        """The pass that holds a group's unit, counted over all ranks, and where it starts and stops."""
        begun, total = self.handover.begun[group], sum(self._groups[group])
        edges = [0, *accumulate(sum(stop - start for start, stop in each.ranges) for each in begun)]
        if unit < edges[-1]:
            number = bisect_right(edges, unit) - 1
            return begun[number], edges[number], edges[number + 1]
        number = (unit - edges[-1]) // total
        before = edges[-1] + number * total
        return Begun(self.handover.turns[group] + number, [(0, total)]), before, before + total

    def _own(self, group: int, start: int, stop: int) -> Iterator[tuple[int, list[Range]]]:
        """This rank's units `start:stop` of a group, counted through all its passes: each pass's ranges.

        Ranks get as many units of each pass as dealing them out like cards would give, so that they end their
        passes together. But a rank's units are consecutive, so that it decodes only those.
        """
        rank, world = self.pace.rank, self.pace.world
        while start < stop:
            (turn, ranges), before, after = self._pass_at(group, start * world + rank)
            begin, end = (-(-(edge - rank) // world) for edge in (before, after))
            offset = _dealt_below(rank, before, after, world)
            if self.pace.rotate:
                offset = (offset - _dealt_below(turn % world, before, after, world)) % (after - before)
            shift = self.pace.shift and end - begin > self._in_window(group)
            own = shifted((start - begin, min(stop, end) - begin), end - begin, turn if shift else 0)
            yield turn, [each for low, high in own for each in _within(ranges, offset + low, offset + high)]
            start = end

    def _in_window(self, group: int) -> float:
        """About how many of a window's units are that group's."""
        return self._size * self._shares[group] / sum(self._shares)

    def _left_of(self, epoch: int, stop: int) -> tuple[list[Piece], int]:
        """What this rank has left of an epoch's windows before batch `stop`, and the next window's number."""
        position = self._position(epoch, stop)
        end = self._position(epoch + 1, 0) if stop else position  # an epoch that has not begun is not owed
        (first, place), (last, beyond) = self._window_at(position), self._window_at(end)
        opened = [piece for n in range(first, last + bool(beyond)) for piece in self._by_age(self._window(n))]
        pieces = _between(self._inherited, position, self._inherited_units)
        pieces += _between(opened, place, _units(opened))
        due = end - position
        if stop and epoch == self.handover.epoch:  # It is also owed what did not fill a batch on all ranks.
            owed = _units([piece for piece in self._inherited if not piece.late])
            due = max(due, owed - position)
        early, late = _between(pieces, 0, due), _between(pieces, due, _units(pieces))
        pieces = [each._replace(late=False) for each in early] + [each._replace(late=True) for each in late]
        return pieces, last + bool(beyond)

    def _by_age(self, window: Window) -> list[Piece]:
        """The window, cut where a pass ends. The shuffle spreads each group evenly, pass after pass."""
        size, age, ends = sum(window.batches), 0, list[int]()
        for group, lanes in enumerate(self._groups):
            units: dict[int, int] = {}
            for span in window.spans:
                if span.group == group:
                    units[span.turn] = units.get(span.turn, 0) + span.stop - span.start
            if units and self._in_window(group) * self.pace.world <= _MOST_PASSES * sum(lanes):
                *earlier, total = accumulate(units.values())
                age, ends = age + min(units), ends + [size * each // total for each in earlier]
        cuts = pairwise([0, *sorted(ends), size])
        return [Piece(window, start, stop, age + number) for number, (start, stop) in enumerate(cuts)]

    def _begun(self, group: int, ranks: list["StreamPlan"], reached: list[int]) -> tuple[list[Begun], int]:
        """What is left of the passes that some rank has begun, and the number of the next pass.

        `reached` has the number of the group's units that each rank has put in windows.
        """
        world, begun = self.pace.world, self.handover.begun[group]
        dealt = max((units - 1) * world + rank + 1 for rank, units in enumerate(reached))
        dealt = max(dealt, sum(stop - start for each in begun for start, stop in each.ranges))
        if dealt <= 0:
            return [], self.handover.turns[group]
        (last, _), _, end = self._pass_at(group, dealt - 1)
        left: dict[int, list[Range]] = {}
        for rank, plan in enumerate(ranks):
            for turn, ranges in plan._own(group, reached[rank], -(-(end - rank) // world)):
                left.setdefault(turn, []).extend(ranges)
        rest = [Begun(turn, sorted(left[turn])) for turn in sorted(left)]
        return rest, max(last + 1, self.handover.turns[group])


def _dealt_below(rank: int, before: int, after: int, world: int) -> int:
    """How many of the units `before:after` go to the ranks below `rank`, if all are dealt out like cards."""
    low, high = (n // world * rank + min(n % world, rank) for n in (before, after))
    return high - low


def _overlaps(ranges: Sequence[Range], start: int, stop: int) -> Iterator[tuple[int, Range]]:
    """Units `start:stop` of ranges that are laid end to end: each range's number, and its part."""
    for number, (low, high) in enumerate(ranges):
        part = low + max(start, 0), min(high, low + stop)
        if part[0] < part[1]:
            yield number, part
        start, stop = start - (high - low), stop - (high - low)


def _units(pieces: Sequence[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


def _within(ranges: Sequence[Range], start: int, stop: int) -> list[Range]:
    return [part for _, part in _overlaps(ranges, start, stop)]


def _between(pieces: Sequence[Piece], start: int, stop: int) -> list[Piece]:
    parts = _overlaps([(piece.start, piece.stop) for piece in pieces], start, stop)
    return [pieces[number]._replace(start=low, stop=high) for number, (low, high) in parts]
