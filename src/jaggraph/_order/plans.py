"""Numbers every batch before it is read: an epoch is a list of windows, each a slice of every lane."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaggraph._order.hashing import REMAINDER, generator
from jaggraph._order.lanes import apportion


class Slice(NamedTuple):
    """Units `start:stop` of a lane, as it is shuffled for one pass over its source."""

    source: int
    lane: int
    turn: int
    start: int
    stop: int


@dataclass(frozen=True)
class Window:
    """Units that are mixed together and cut into batches. Those beyond the batches' sum are left out.

    Attributes:
        batches: The units in each batch.
        key: Seeds the mixing.
        dealt: If there are fewer units than ranks, all ranks read them all, and each takes one batch.
    """

    slices: tuple[Slice, ...]
    batches: tuple[int, ...]
    key: tuple[int, int, int]
    dealt: bool = False


@dataclass(frozen=True)
class Pace:
    """Units in a batch and at most in a window, and whose plan it is."""

    batch: int
    window: int
    rank: int
    world: int


class Plan(ABC):
    """`steps` batches in every epoch."""

    steps: int

    @abstractmethod
    def windows(self, epoch: int, start: int = 0) -> Iterator[tuple[Window, range]]:
        """The windows from batch `start` on, each with the numbers of its batches that are wanted."""


def _slices(source: int, lanes: Sequence[int], first: int, turn: int, start: int, stop: int) -> list[Slice]:
    spans = zip(apportion(start, lanes), apportion(stop, lanes), strict=True)
    return [Slice(source, first + lane, turn, a, b) for lane, (a, b) in enumerate(spans) if b > a]


class PassPlan(Plan):
    """An epoch is one pass, of which each rank has a contiguous run.

    In training on several ranks, all batches are full and a remainder is left out. Otherwise nothing is.
    """

    def __init__(self, lanes: Sequence[int], pace: Pace, seed: int, training: bool) -> None:
        self._lanes, self._pace, self._seed = lanes, pace, seed
        total, batch = sum(lanes), pace.batch
        self._start = total * pace.rank // pace.world
        self._own = self._used = total * (pace.rank + 1) // pace.world - self._start
        self._least = 1
        if not training:
            # As many steps as the rank with the most, where that is possible.
            self.steps = min(-(-total // (pace.world * batch)), self._own)
        elif pace.world > 1:
            self.steps = max(total // pace.world // batch, 1)
            self._used = min(self._own, self.steps * batch)
        else:
            self._least = min(batch, total, 2)  # BatchNorm cannot train on one event
            self.steps = min(-(-total // batch), total // self._least)
        self.steps = max(self.steps, 1)
        self._count = -(-self.steps // max(pace.window // batch, 1))

    def _before(self, step: int) -> int:
        if step == self.steps:
            return self._used
        return min(step * self._pace.batch, self._used - self._least * (self.steps - step))

    def windows(self, epoch: int, start: int = 0) -> Iterator[tuple[Window, range]]:
        rank, world, total = self._pace.rank, self._pace.world, sum(self._lanes)
        if start >= self.steps:
            return
        if total < world:
            slices = tuple(_slices(0, self._lanes, 0, epoch, 0, total))
            yield Window(slices, (1,) * world, (epoch, 0, 0), dealt=True), range(rank, rank + 1)
            return
        # Leaving out the tail would lose the same events in every epoch if files have one row group.
        lossy, spare = (
            generator(self._seed, REMAINDER, epoch, rank).integers(self._count),
            self._own - self._used,
        )
        for number in range(((start + 1) * self._count - 1) // self.steps, self._count):
            first, last = (self.steps * n // self._count for n in (number, number + 1))
            bounds = [self._start + self._before(step) for step in range(first, last + 1)]
            low, high = bounds[0] + spare * bool(number > lossy), bounds[-1] + spare * bool(number >= lossy)
            batches = tuple(map(int.__sub__, bounds[1:], bounds))
            window = Window(
                tuple(_slices(0, self._lanes, 0, epoch, low, high)), batches, (epoch, rank, number)
            )
            yield window, range(max(start - first, 0), last - first)


class StreamPlan(Plan):
    """An endless stream of full batches from several sources, each starting a new pass when it runs out.

    `sources` has each one's lanes, and `shares` its part of the units as an integer.
    """

    def __init__(
        self, sources: Sequence[Sequence[int]], shares: Sequence[int], pace: Pace, steps: int
    ) -> None:
        self._sources, self._shares, self._pace, self.steps = sources, shares, pace, steps
        own = sum(map(sum, sources)) // pace.world
        self._per_window = max(min(pace.window, own) // pace.batch, 1)

    def windows(self, epoch: int, start: int = 0) -> Iterator[tuple[Window, range]]:
        first, last, size = epoch * self.steps + start, (epoch + 1) * self.steps, self._per_window
        for number in range(first // size, -(-last // size)) if first < last else ():
            low, high = (apportion(n * size * self._pace.batch, self._shares) for n in (number, number + 1))
            slices = [
                each
                for source, span in enumerate(zip(low, high, strict=True))
                for each in self._run(source, *span)
            ]
            window = Window(tuple(slices), (self._pace.batch,) * size, (0, self._pace.rank, number))
            yield window, range(max(first - number * size, 0), min(last - number * size, size))

    def _run(self, source: int, start: int, stop: int) -> Iterator[Slice]:
        """This rank's units `start:stop` of one source.

        Ranks get as many units of each pass as dealing them in turn would give, so that they end their
        passes together. But each one's units are contiguous, so that it decodes only those.
        """
        lanes, rank, world = self._sources[source], self._pace.rank, self._pace.world
        total, first = sum(lanes), sum(map(len, self._sources[:source]))
        while start < stop:
            turn = (start * world + rank) // total
            begin, end = (-(-(n * total - rank) // world) for n in (turn, turn + 1))
            below = [n * total // world * rank + min(n * total % world, rank) for n in (turn, turn + 1)]
            offset = below[1] - below[0] - begin
            yield from _slices(source, lanes, first, turn, offset + start, offset + min(stop, end))
            start = end
