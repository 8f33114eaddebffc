"""The plan under `mix` or `epoch_size`: an endless stream, in which a pass over a group can span epochs.

When the ranks or the batch size change, the stream is handed over. The new ranks first finish the epoch, then
the windows that it leaves open, then the passes that those began, and then go on with whole passes.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, count, pairwise
from typing import NamedTuple

from jaggraph._offsets import ceil_div
from jaggraph._order.plans import Plan, Portion, Range, Window, apportion, shifted, spans_of
from jaggraph._order.settings import OrderSettings

# An open window is handed over in a piece for each pass that it holds, and each piece may be read apart.
# So groups that it passes over more often than this are not followed.
_MOST_PASSES = 8


class Piece(NamedTuple):
    """Units `start:stop` of a window in its shuffled order.

    Attributes:
        age: The passes that ended before it.
        is_late: Whether it comes after the end of the epoch that was interrupted.
    """

    window: Window
    start: int
    stop: int
    age: int = 0
    is_late: bool = False


class OpenPass(NamedTuple):
    """The units of one pass over a group that are in no window yet."""

    pass_number: int
    ranges: list[Range]

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.ranges)


@dataclass(frozen=True)
class Handover:
    """What earlier ranks left of the stream.

    Attributes:
        pieces: For each of them, what it had not trained on in the windows of its last epoch.
        open_passes: For each group, the passes that they had begun.
        next_passes: For each group, the number of the first pass that they had not begun.
        epoch: The epoch that they stopped in.
        step: The number of the first batch after the handover, counted through all epochs.
        count: How many handovers there have been.
    """

    pieces: Sequence[Sequence[Piece]]
    open_passes: Sequence[Sequence[OpenPass]]
    next_passes: Sequence[int]
    epoch: int = -1
    step: int = 0
    count: int = 0


class StreamPlan(Plan):
    """Full batches from several groups. A group that runs out starts a new pass.

    A rank's stream is the pieces that it inherits in a handover, and then its own windows. A *position*
    counts the units of that stream.

    Args:
        groups: The sizes of each group's lanes.
        shares: Each group's part of the units, as integers.
    """

    def __init__(
        self,
        groups: Sequence[Sequence[int]],
        shares: Sequence[int],
        order: OrderSettings,
        rank: int,
        steps: int,
        handover: Handover | None = None,
    ) -> None:
        self.order = order
        self.rank = rank
        self.steps = steps
        self.handover = handover or Handover([], [[] for _ in groups], [0] * len(groups))
        self._groups = groups
        self._shares = shares
        units_per_rank = sum(map(sum, groups)) // order.world
        batches_per_window = max(min(order.window_units, units_per_rank) // order.batch_units, 1)
        self._window_units = batches_per_window * order.batch_units

    def portions(self, epoch: int, start: int = 0) -> Iterator[Portion]:
        batch = self.order.batch_units
        position = self._position(epoch, start)
        end = self._position(epoch + 1, 0)
        pieces = self._pieces_from(position)
        while position < end:
            piece = next(pieces)
            stop = min(piece.stop, piece.start + end - position)
            first_edge = piece.start + batch - position % batch  # where the batch that is under way ends
            bounds = [piece.start, *range(first_edge, stop, batch), stop]
            position += stop - piece.start
            yield Portion(piece.window, bounds, unfinished=position % batch > 0)

    # From a position to the windows

    def _position(self, epoch: int, step: int) -> int:
        """How many of this rank's units come before that batch."""
        return (epoch * self.steps + step - self.handover.step) * self.order.batch_units

    def _pieces_from(self, position: int) -> Iterator[Piece]:
        yield from _pieces_between(self._inherited, position, self._inherited_units)
        first, place = self._window_at(position)
        for number in count(first):
            window = self._window(number)
            yield Piece(window, place if number == first else 0, sum(window.batches))

    def _window_at(self, position: int) -> tuple[int, int]:
        """The number of the window that holds that position, and the position's place in it."""
        unit = max(position - self._inherited_units, 0)
        number = max(unit - self._top_up, 0) // self._window_units
        return number, unit - self._units_before(number)

    def _units_before(self, window_number: int) -> int:
        """How many units this rank's own earlier windows have."""
        if window_number == 0:
            return 0
        return window_number * self._window_units + self._top_up

    @property
    def _top_up(self) -> int:
        """The first window is longer by this, to fill the last batch of the inherited units."""
        return -self._inherited_units % self.order.batch_units

    def _window(self, number: int) -> Window:
        start = self._units_before(number)
        stop = self._units_before(number + 1)
        group_starts = apportion(start, self._shares)
        group_stops = apportion(stop, self._shares)

        spans = []
        first_lane = 0
        for group, lane_sizes in enumerate(self._groups):
            for pass_number, ranges in self._ranges_by_pass(group, group_starts[group], group_stops[group]):
                spans += spans_of(group, lane_sizes, first_lane, pass_number, ranges)
            first_lane += len(lane_sizes)

        num_batches, top_up = divmod(stop - start, self.order.batch_units)
        batches = [self.order.batch_units] * num_batches
        if top_up:
            batches.insert(0, top_up)
        key = (self.handover.count, self.rank, number)
        return Window(tuple(spans), tuple(batches), key, self.order.order_version)

    # From a group's units to its passes

    def _ranges_by_pass(self, group: int, start: int, stop: int) -> Iterator[tuple[int, list[Range]]]:
        """This rank's units `start:stop` of a group, counted through all its passes: each pass's ranges.

        Ranks get as many units of each pass as dealing them out like cards would give, so that they end their
        passes together. But a rank's units are consecutive, so that it decodes only those.
        """
        rank = self.rank
        world = self.order.world
        while start < stop:
            open_pass, pass_start, pass_stop = self._pass_at(group, start * world + rank)
            pass_number = open_pass.pass_number
            # The same two ends, counted in this rank's units alone
            begin = ceil_div(pass_start - rank, world)
            end = ceil_div(pass_stop - rank, world)

            # Where the rank's part lies within the pass
            offset = _dealt_below(rank, pass_start, pass_stop, world)
            if self.order.rotates:
                offset -= _dealt_below(pass_number % world, pass_start, pass_stop, world)
                offset %= pass_stop - pass_start

            is_shifted = self.order.shifts and end - begin > self._units_in_window(group)
            wanted = (start - begin, min(stop, end) - begin)
            ranges = []
            for low, high in shifted(wanted, end - begin, pass_number if is_shifted else 0):
                ranges += [part for _, part in _overlaps(open_pass.ranges, offset + low, offset + high)]
            yield pass_number, ranges
            start = end

    def _pass_at(self, group: int, unit: int) -> tuple[OpenPass, int, int]:
        """The pass that holds a group's unit, counted over all ranks, and where it starts and stops."""
        open_passes = self.handover.open_passes[group]
        edges = [0, *accumulate(open_pass.size for open_pass in open_passes)]
        if unit < edges[-1]:
            number = bisect_right(edges, unit) - 1
            return open_passes[number], edges[number], edges[number + 1]

        size = sum(self._groups[group])
        whole_passes = (unit - edges[-1]) // size
        start = edges[-1] + whole_passes * size
        return OpenPass(self.handover.next_passes[group] + whole_passes, [(0, size)]), start, start + size

    def _units_in_window(self, group: int) -> float:
        """About how many of a window's units are that group's."""
        return self._window_units * self._shares[group] / sum(self._shares)

    # Taking over

    @cached_property
    def _inherited(self) -> list[Piece]:
        """This rank's part of the earlier ranks' pieces. Those of each age are dealt out in turn."""
        world = self.order.world
        if len(self.handover.pieces) == world:
            return list(self.handover.pieces[self.rank])
        by_age: dict[tuple[bool, int], list[Piece]] = {}
        for piece in chain.from_iterable(self.handover.pieces):
            by_age.setdefault((piece.is_late, piece.age), []).append(piece)

        inherited = []
        start = 0
        for _, pieces in sorted(by_age.items()):
            stop = start + _units(pieces)
            low = _dealt_below(self.rank, start, stop, world)
            high = _dealt_below(self.rank + 1, start, stop, world)
            inherited += _pieces_between(pieces, low, high)
            start = stop
        return inherited

    @cached_property
    def _inherited_units(self) -> int:
        return _units(self._inherited)

    # Handing over

    def handed_to(self, later: "StreamPlan", epoch: int, stop: int) -> "StreamPlan":
        """`later` as it carries on from this plan, whose ranks stopped before batch `stop` of `epoch`."""
        plans = [
            StreamPlan(self._groups, self._shares, self.order, rank, self.steps, self.handover)
            for rank in range(self.order.world)
        ]
        pieces = []
        reached = []  # for each rank, how many units of each group it has put into windows
        for plan in plans:
            unused, next_window = plan._unused_pieces(epoch, stop)
            pieces.append(unused)
            reached.append(apportion(plan._units_before(next_window), self._shares))

        open_passes = []
        next_passes = []
        for group in range(len(self._groups)):
            begun, next_pass = self._open_passes(group, plans, [units[group] for units in reached])
            open_passes.append(begun)
            next_passes.append(next_pass)

        # The epoch keeps its number of events, so its rest gets the last batch numbers.
        steps_left = later.steps
        if stop > 0:
            owed = _units([piece for piece in chain.from_iterable(pieces) if not piece.is_late])
            steps_left = min(owed // (later.order.batch_units * later.order.world), later.steps)
        first_step = (epoch + 1) * later.steps - steps_left
        handover = Handover(pieces, open_passes, next_passes, epoch, first_step, self.handover.count + 1)
        return StreamPlan(self._groups, self._shares, later.order, later.rank, later.steps, handover)

    def _unused_pieces(self, epoch: int, stop: int) -> tuple[list[Piece], int]:
        """What this rank has left of an epoch's windows before batch `stop`, and the next window's number."""
        position = self._position(epoch, stop)
        # An epoch that has not begun is not owed.
        end = self._position(epoch + 1, 0) if stop > 0 else position
        first_window, place = self._window_at(position)
        last_window, place_of_end = self._window_at(end)
        next_window = last_window + 1 if place_of_end > 0 else last_window

        opened = []
        for number in range(first_window, next_window):
            opened += self._by_age(self._window(number))
        pieces = _pieces_between(self._inherited, position, self._inherited_units)
        pieces += _pieces_between(opened, place, _units(opened))

        owed = end - position
        if stop > 0 and epoch == self.handover.epoch:
            # It is also owed what did not fill a batch on all ranks.
            owed_at_handover = _units([piece for piece in self._inherited if not piece.is_late])
            owed = max(owed, owed_at_handover - position)
        in_epoch = [piece._replace(is_late=False) for piece in _pieces_between(pieces, 0, owed)]
        after_it = [piece._replace(is_late=True) for piece in _pieces_between(pieces, owed, _units(pieces))]
        return in_epoch + after_it, next_window

    def _by_age(self, window: Window) -> list[Piece]:
        """The window, cut where a pass ends. The shuffle spreads each group evenly, pass after pass."""
        size = sum(window.batches)
        first_age = 0
        pass_ends = []
        for group, lane_sizes in enumerate(self._groups):
            units_by_pass: Counter[int] = Counter()
            for span in window.spans:
                if span.group == group:
                    units_by_pass[span.pass_number] += span.size
            is_followed = self._units_in_window(group) * self.order.world <= _MOST_PASSES * sum(lane_sizes)
            if units_by_pass and is_followed:
                *ends, total = accumulate(units_by_pass.values())
                first_age += min(units_by_pass)
                pass_ends += [size * end // total for end in ends]
        cuts = pairwise([0, *sorted(pass_ends), size])
        return [Piece(window, start, stop, age) for age, (start, stop) in enumerate(cuts, first_age)]

    def _open_passes(
        self, group: int, plans: list["StreamPlan"], reached: list[int]
    ) -> tuple[list[OpenPass], int]:
        """What is left of the passes that some rank has begun, and the number of the next pass.

        `reached` has the number of the group's units that each rank has put into windows.
        """
        world = self.order.world
        next_pass = self.handover.next_passes[group]
        # How far the furthest rank has come, counted over all ranks. Inherited passes count as begun.
        dealt = max((units - 1) * world + rank + 1 for rank, units in enumerate(reached))
        dealt = max(dealt, sum(open_pass.size for open_pass in self.handover.open_passes[group]))
        if dealt <= 0:
            return [], next_pass

        last_pass, _, end = self._pass_at(group, dealt - 1)
        unused: dict[int, list[Range]] = {}
        for rank, plan in enumerate(plans):
            for pass_number, ranges in plan._ranges_by_pass(
                group, reached[rank], ceil_div(end - rank, world)
            ):
                unused.setdefault(pass_number, []).extend(ranges)
        open_passes = [OpenPass(number, sorted(unused[number])) for number in sorted(unused)]
        return open_passes, max(last_pass.pass_number + 1, next_pass)


def _dealt_below(rank: int, start: int, stop: int, world: int) -> int:
    """How many of the units `start:stop` go to the ranks below `rank`, if all are dealt out like cards."""

    def among_first(units: int) -> int:
        rounds, rest = divmod(units, world)
        return rounds * rank + min(rest, rank)

    return among_first(stop) - among_first(start)


def _overlaps(ranges: Sequence[Range], start: int, stop: int) -> Iterator[tuple[int, Range]]:
    """Units `start:stop` of ranges that are laid end to end: each range's number, and its part."""
    before = 0  # the units of the earlier ranges
    for number, (low, high) in enumerate(ranges):
        begin = low + max(start - before, 0)
        end = min(low + stop - before, high)
        if begin < end:
            yield number, (begin, end)
        before += high - low


def _units(pieces: Sequence[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


def _pieces_between(pieces: Sequence[Piece], start: int, stop: int) -> list[Piece]:
    parts = _overlaps([(piece.start, piece.stop) for piece in pieces], start, stop)
    return [pieces[number]._replace(start=low, stop=high) for number, (low, high) in parts]
