"""Decides which units each batch draws from, before anything is read.

An epoch is a list of windows. A window takes one span from every lane, and is shuffled and cut into batches.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from jaggraph._order.hashing import REMAINDER, generator
from jaggraph._order.lanes import apportion


class Span(NamedTuple):
    """Units `start:stop` of a lane, as it is shuffled for pass number `turn` over its group."""

    group: int
    lane: int
    turn: int
    start: int
    stop: int


@dataclass(frozen=True)
class Window:
    """Units that are shuffled together. If the batches hold fewer than the spans, the rest is left out.

    Attributes:
        batches: The number of units in each batch.
        key: Seeds the shuffle.
        shared: There are fewer units than ranks, so every rank reads this window and takes one batch of it.
    """

    spans: tuple[Span, ...]
    batches: tuple[int, ...]
    key: tuple[int, int, int]
    shared: bool = False

    @property
    def spare(self) -> int:
        """The units that are left out. In the shuffled order they come after the batches."""
        return max(sum(span.stop - span.start for span in self.spans) - sum(self.batches), 0)


class Portion(NamedTuple):
    """The batches to take from a shuffled window: batch `i` is its units `bounds[i]:bounds[i + 1]`.

    If it is `unfinished`, its last batch and the first of the next portion are one batch.
    """

    window: Window
    bounds: list[int]
    unfinished: bool = False


@dataclass(frozen=True)
class Pace:
    """The units in a batch, the most units in a window, and the rank that the plan is for.

    If they `rotate`, the ranks swap their parts of the lanes in every pass. Otherwise a rank would get the
    same events each time from a lane of one row group.
    """

    batch: int
    window: int
    rank: int
    world: int
    rotate: bool = False


class Plan(ABC):
    """One rank's batches. Every epoch has `steps` of them."""

    pace: Pace
    steps: int

    @abstractmethod
    def portions(self, epoch: int, start: int = 0) -> Iterator[Portion]:
        """The epoch from batch number `start` on, a window at a time."""

    def left(self, start: int, spare: bool) -> int:
        """The number of units in `rest`."""
        return (self.steps - start) * self.pace.batch

    def rest(self, epoch: int, start: int, spare: bool) -> Iterator[Portion]:
        """Each window's units from batch `start` on, undivided. With `spare`, also those left out."""
        for window, bounds, _ in self.portions(epoch):
            low = bounds[min(max(start, 0), len(bounds) - 1)]
            yield Portion(window, [low, bounds[-1] + window.spare if spare else bounds[-1]])
            start -= len(bounds) - 1


def _portion(window: Window, start: int, stop: int) -> Portion:
    return Portion(window, [0, *accumulate(window.batches)][max(start, 0) : stop + 1])


def _spans(group: int, lanes: Sequence[int], first: int, turn: int, start: int, stop: int) -> list[Span]:
    """Units `start:stop` of a group, taken from its `lanes` in proportion. `first` numbers the first lane."""
    ends = zip(apportion(start, lanes), apportion(stop, lanes), strict=True)
    return [Span(group, first + lane, turn, a, b) for lane, (a, b) in enumerate(ends) if b > a]


class Steps:
    """Gives a rank its `own` consecutive units out of `total`, from `start` on, and cuts them into batches.

    In training on several ranks all batches are full, so only `used` of them are taken.
    The `count` of batches is at most `most`.
    """

    def __init__(self, total: int, pace: Pace, training: bool, most: int | None = None) -> None:
        self._batch, self._smallest = pace.batch, 1
        self.start = total * pace.rank // pace.world
        self.own = self.used = total * (pace.rank + 1) // pace.world - self.start
        if not training:
            # As many as the rank with the most, where that is possible.
            self.count = min(-(-total // (pace.world * pace.batch)), self.own)
        elif pace.world > 1:
            self.count = max(total // pace.world // pace.batch, 1)
            self.used = min(self.own, self.count * pace.batch)
        else:
            self._smallest = min(pace.batch, total or 1, 2)  # BatchNorm cannot train on one event
            self.count = min(-(-total // pace.batch), total // self._smallest)
        if most is not None and self.count > most:
            self.count, self.used = most, most * pace.batch

    def before(self, step: int) -> int:
        """How many of the rank's units come before that batch."""
        if step == self.count:
            return self.used
        return min(step * self._batch, self.used - self._smallest * (self.count - step))


class PassPlan(Plan):
    """An epoch is one pass over the lanes, whose sizes are `lanes`.

    Args:
        events: The number of events, if it is not that of the units.
    """

    def __init__(
        self, lanes: Sequence[int], pace: Pace, seed: int, training: bool, events: int | None = None
    ) -> None:
        self._lanes, self.pace, self._seed = lanes, pace, seed
        self._steps = Steps(sum(lanes), pace, training)
        self._busy = min(pace.world, sum(lanes) if events is None else events)  # ranks that get an event
        self._divided: int | None = None
        self.steps = max(self._steps.count, 1) if pace.rank < self._busy else 0
        self._windows = -(-self.steps // max(pace.window // pace.batch, 1))

    def short(self) -> range | None:
        """This rank's units, if in evaluation it has one batch fewer than other ranks."""
        total, steps = sum(self._lanes), self._steps
        if total > self.pace.world and self.steps * self.pace.batch * self.pace.world < total:
            return range(steps.start, steps.start + steps.own)
        return None

    def divide(self, unit: int) -> None:
        """Gets one more batch out of the window that has `unit`, which must hold two events or more."""
        self._divided, self.steps = unit, self.steps + 1

    def left(self, start: int, spare: bool) -> int:
        return (self._steps.own if spare else self._steps.used) - self._steps.before(start)

    def portions(self, epoch: int, start: int = 0) -> Iterator[Portion]:
        rank, world, total, steps = self.pace.rank, self.pace.world, sum(self._lanes), self._steps
        if start >= self.steps:
            return
        if total < world:
            spans = tuple(_spans(0, self._lanes, 0, epoch, 0, total))
            yield Portion(Window(spans, (1,) * self._busy, (epoch, 0, 0), shared=True), [rank, rank + 1])
            return
        origin = (steps.start - total * (epoch % world) // world) % total if self.pace.rotate else steps.start
        # A random window drops the remainder. If the last did, files of one row group would lose the same
        # events in every epoch.
        dropping = generator(self._seed, REMAINDER, epoch, rank).integers(self._windows)
        for number in range(((start + 1) * self._windows - 1) // steps.count, self._windows):
            first, last = (steps.count * n // self._windows for n in (number, number + 1))
            bounds = [origin + steps.before(step) for step in range(first, last + 1)]
            low, high = bounds[0], bounds[-1]
            if number > dropping:
                low += steps.own - steps.used
            if number >= dropping:
                high += steps.own - steps.used
            spans = tuple(_spans(0, self._lanes, 0, epoch, low, high))
            batches = tuple(b - a for a, b in pairwise(bounds))
            if self._divided is not None and low <= self._divided < high:
                batches += (1,)
            yield _portion(Window(spans, batches, (epoch, rank, number)), start - first, len(batches))


class StreamPlan(Plan):
    """An endless stream of full batches from several groups. A group that runs out starts a new pass.

    `groups` has the sizes of each group's lanes, and `shares` each group's part of the units, as integers.
    """

    def __init__(
        self, groups: Sequence[Sequence[int]], shares: Sequence[int], pace: Pace, steps: int
    ) -> None:
        self._groups, self._shares, self.pace, self.steps = groups, shares, pace, steps
        own = sum(map(sum, groups)) // pace.world
        self._per_window = max(min(pace.window, own) // pace.batch, 1)

    def portions(self, epoch: int, start: int = 0) -> Iterator[Portion]:
        if start >= self.steps:
            return
        first, last, size = epoch * self.steps + start, (epoch + 1) * self.steps, self._per_window
        for number in range(first // size, -(-last // size)):
            low, high = (apportion(n * size * self.pace.batch, self._shares) for n in (number, number + 1))
            spans = [span for group in range(len(low)) for span in self._own(group, low[group], high[group])]
            window = Window(tuple(spans), (self.pace.batch,) * size, (0, self.pace.rank, number))
            yield _portion(window, first - number * size, last - number * size)

    def _own(self, group: int, start: int, stop: int) -> Iterator[Span]:
        """This rank's units `start:stop` of one group, counted through all its passes.

        Ranks get as many units of each pass as dealing them out like cards would give, so that they end their
        passes together. But a rank's units are consecutive, so that it decodes only those.
        """
        lanes, rank, world = self._groups[group], self.pace.rank, self.pace.world
        total, first = sum(lanes), sum(map(len, self._groups[:group]))
        while start < stop:
            turn = (start * world + rank) // total
            begin, end = (-(-(n * total - rank) // world) for n in (turn, turn + 1))
            offset = _dealt_below(rank, turn, total, world)
            if self.pace.rotate:
                offset = (offset - _dealt_below(turn % world, turn, total, world)) % total
            offset -= begin
            yield from _spans(group, lanes, first, turn, offset + start, offset + min(stop, end))
            start = end


def _dealt_below(rank: int, turn: int, total: int, world: int) -> int:
    """How many of the `total` units of pass `turn` are dealt to the ranks below `rank`."""
    before, after = (n * total // world * rank + min(n * total % world, rank) for n in (turn, turn + 1))
    return after - before
