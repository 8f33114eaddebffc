"""Decides which units each batch draws from, before anything is read.

An epoch is a list of windows. A window takes one span from every lane, and is shuffled and cut into batches.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar, NamedTuple

from jaggraph._hashing import REMAINDER, generator
from jaggraph._order.lanes import apportion

Range = tuple[int, int]  # a start and a stop
GOLDEN = (5**0.5 - 1) / 2  # Its multiples fill the interval from 0 to 1 more evenly than any other's.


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

    # Whether buckets keep a stream's passes apart, and whether units that are left out are packed too
    separates_passes: ClassVar[bool] = True
    packs_spare: ClassVar[bool] = True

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

    Attributes:
        rotate: The ranks swap their parts of the lanes in every pass. Otherwise a rank would get the same
            events each time from a lane of one row group.
        shift: A rank starts each pass at another place in its part. Otherwise an epoch that is cut short,
            as by `limit_train_batches`, would only ever reach the first rows of row groups.
        window_type: What the plan's windows are made as.
    """

    batch: int
    window: int
    rank: int
    world: int
    rotate: bool = False
    shift: bool = False
    window_type: type[Window] = Window


@dataclass(frozen=True)
class Rules:
    """What the order depends on, besides the settings. `_migrations.py` has those of earlier releases.

    Attributes:
        cut_short: Epochs are left unfinished.
        rotate: As for `Pace`.
        lane_per_file: As for `cut_lanes`.
    """

    seed: int
    cut_short: bool
    rotate: bool = True
    lane_per_file: bool = True
    window_type: type[Window] = Window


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


def spans_of(group: int, lanes: Sequence[int], first: int, turn: int, ranges: Sequence[Range]) -> list[Span]:
    """Ranges of a group's units, taken from its `lanes` in proportion. `first` numbers the first lane."""
    return [
        Span(group, first + lane, turn, low, high)
        for start, stop in ranges
        for lane, (low, high) in enumerate(zip(apportion(start, lanes), apportion(stop, lanes), strict=True))
        if high > low
    ]


def shifted(part: Range, size: int, turn: int) -> list[Range]:
    """That part of `size` units, if pass `turn` begins somewhere among them and wraps round.

    Pass 0 begins at the first unit, so that the first batch waits for no rows to be passed over.
    """
    start, stop = (each + int(turn * GOLDEN % 1 * size) for each in part)
    halves = (start, min(stop, size)), (max(start, size) - size, stop - size)
    return [(low, high) for low, high in halves if high > low]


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
            spans = tuple(spans_of(0, self._lanes, 0, epoch, [(0, total)]))
            window = self.pace.window_type(spans, (1,) * self._busy, (epoch, 0, 0), shared=True)
            yield Portion(window, [rank, rank + 1])
            return
        origin = (steps.start - total * (epoch % world) // world) % total if self.pace.rotate else steps.start
        # A random window drops the remainder. If the last did, files of one row group would lose the same
        # events in every epoch.
        dropping = generator(self._seed, REMAINDER, epoch, rank).integers(self._windows)
        for number in range(((start + 1) * self._windows - 1) // steps.count, self._windows):
            first, last = (steps.count * n // self._windows for n in (number, number + 1))
            bounds = [steps.before(step) for step in range(first, last + 1)]
            low, high = bounds[0], bounds[-1]
            if number > dropping:
                low += steps.own - steps.used
            if number >= dropping:
                high += steps.own - steps.used
            own = shifted((low, high), steps.own, epoch if self.pace.shift and self._windows > 1 else 0)
            spans = tuple(spans_of(0, self._lanes, 0, epoch, [(origin + a, origin + b) for a, b in own]))
            batches = tuple(b - a for a, b in pairwise(bounds))
            if self._divided is not None and low <= self._divided - origin < high:
                batches += (1,)
            window = self.pace.window_type(spans, batches, (epoch, rank, number))
            yield Portion(window, [0, *accumulate(batches)][max(start - first, 0) :])
