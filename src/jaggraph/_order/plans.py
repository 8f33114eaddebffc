"""Decides which units each batch draws from, before anything is read.

An epoch is a list of windows. Take two lanes of 8 and 4 units, batches of 3, and windows of 6. The first
window has units 0:4 of lane 0 and 0:2 of lane 1, and the second has the rest. Each is shuffled and makes two
batches. With several ranks, each rank first gets its own consecutive part of every lane.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from jaggraph._hashing import REMAINDER, generator
from jaggraph._offsets import ceil_div
from jaggraph._order.settings import OrderSettings

Range = tuple[int, int]  # a start and a stop
FEWEST_FOR_BATCH_NORM = 2  # It cannot train on one event.
GOLDEN = (5**0.5 - 1) / 2  # Its multiples fill the interval from 0 to 1 more evenly than any other's.


class Span(NamedTuple):
    """Units `start:stop` of a lane, in the order that the lane has in one pass over its named group."""

    group: int
    lane: int
    pass_number: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Window:
    """Units that are shuffled together. If the batches hold fewer than the spans, the rest is left out.

    Attributes:
        batches: The number of units in each batch.
        key: Seeds the shuffle.
        order_version: Of the run that planned it. A resumed run must shuffle it as that one did.
        shared: There are fewer units than ranks, so every rank reads this window and takes one batch of it.
    """

    spans: tuple[Span, ...]
    batches: tuple[int, ...]
    key: tuple[int, int, int]
    order_version: int
    shared: bool = False

    @property
    def spare(self) -> int:
        """The number of units that are left out. In the shuffled order they come after the batches."""
        return max(sum(span.size for span in self.spans) - sum(self.batches), 0)


class Portion(NamedTuple):
    """The batches to take from a shuffled window: batch `i` is its units `bounds[i]:bounds[i + 1]`.

    If it is `unfinished`, its last batch and the first of the next portion are one batch.
    """

    window: Window
    bounds: list[int]
    unfinished: bool = False


class Plan(ABC):
    """The batches of one `rank`. Every epoch has `steps` of them."""

    order: OrderSettings
    rank: int
    steps: int

    @abstractmethod
    def portions(self, epoch: int, start: int = 0) -> Iterator[Portion]:
        """The epoch from batch number `start` on, a window at a time."""

    def units_left(self, start: int, with_spare: bool) -> int:
        """The number of units in `rest`."""
        return (self.steps - start) * self.order.batch_units

    def rest(self, epoch: int, start: int, with_spare: bool) -> Iterator[Portion]:
        """Each window's units from batch `start` on, undivided. `with_spare` adds those that are left out."""
        to_skip = start
        for window, bounds, _ in self.portions(epoch):
            skipped = min(to_skip, len(bounds) - 1)
            to_skip -= skipped
            stop = bounds[-1] + window.spare if with_spare else bounds[-1]
            yield Portion(window, [bounds[skipped], stop])


def apportion(position: int, sizes: Sequence[int]) -> list[int]:
    """Shares of `position` in proportion to `sizes`. They add up to it, and none falls as it rises."""
    edges = [0, *accumulate(sizes)]

    def divide(amount: int, low: int, high: int) -> list[int]:
        """Among `sizes[low:high]`, by halves."""
        if high - low == 1:
            return [amount]
        middle = (low + high) // 2
        first_half = amount * (edges[middle] - edges[low]) // (edges[high] - edges[low])
        return divide(first_half, low, middle) + divide(amount - first_half, middle, high)

    return divide(position, 0, len(sizes))


def spans_of(
    group: int, lane_sizes: Sequence[int], first_lane: int, pass_number: int, ranges: Sequence[Range]
) -> list[Span]:
    """Ranges of a group's units, taken from its lanes in proportion. Those are numbered from `first_lane`."""
    spans = []
    for start, stop in ranges:
        in_lanes = zip(apportion(start, lane_sizes), apportion(stop, lane_sizes), strict=True)
        for lane, (low, high) in enumerate(in_lanes, first_lane):
            if high > low:
                spans.append(Span(group, lane, pass_number, low, high))
    return spans


def shifted(part: Range, size: int, pass_number: int) -> list[Range]:
    """That part of `size` units, if the pass begins somewhere among them and wraps round.

    Pass 0 begins at the first unit, so that the first batch waits for no rows to be passed over.
    """
    shift = int(pass_number * GOLDEN % 1 * size)
    start = part[0] + shift
    stop = part[1] + shift
    before_the_end = (start, min(stop, size))
    wrapped = (max(start, size) - size, stop - size)
    return [(low, high) for low, high in (before_the_end, wrapped) if high > low]


class RankShare:
    """One rank's consecutive part of `total` units, and the batches that it is cut into.

    Attributes:
        start, size: Which units are the rank's.
        used: How many of them are in batches. In training on several ranks, or with `drop_last`, all
            batches are full, so the rest is left out.
        steps: The number of batches, which is at most `most_steps`.
    """

    def __init__(self, total: int, order: OrderSettings, rank: int, most_steps: int | None = None) -> None:
        batch = order.batch_units
        self._batch = batch
        self._smallest_batch = 1
        self.start = total * rank // order.world
        self.size = total * (rank + 1) // order.world - self.start
        self.used = self.size

        if not order.training:
            # As many as the rank with the most has, where that is possible.
            self.steps = min(ceil_div(total, order.world * batch), self.size)
        elif order.world > 1 or order.drop_last:
            self.steps = max(total // order.world // batch, 1)
            self.used = min(self.size, self.steps * batch)
        else:
            self._smallest_batch = min(batch, max(total, 1), FEWEST_FOR_BATCH_NORM)
            self.steps = min(ceil_div(total, batch), total // self._smallest_batch)

        if most_steps is not None and self.steps > most_steps:
            self.steps = most_steps
            self.used = most_steps * batch

    def units_before(self, step: int) -> int:
        """How many of the rank's units come before that batch.

        Batches are full for as long as that leaves enough for the later ones. So 9 units in batches of 4
        make 4, 3 and 2 in training.
        """
        if step == self.steps:
            return self.used
        reserved = self._smallest_batch * (self.steps - step)
        return min(step * self._batch, self.used - reserved)


class PassPlan(Plan):
    """An epoch is one pass over the lanes.

    Args:
        num_events: If it is not the number of the units, as under a node budget.
    """

    def __init__(
        self, lane_sizes: Sequence[int], order: OrderSettings, rank: int, num_events: int | None = None
    ) -> None:
        self.order = order
        self.rank = rank
        self._lane_sizes = lane_sizes
        self._total = sum(lane_sizes)
        self._share = RankShare(self._total, order, rank)
        self._busy_ranks = min(order.world, self._total if num_events is None else num_events)
        self._divided_unit: int | None = None
        self.steps = max(self._share.steps, 1) if rank < self._busy_ranks else 0
        self._num_windows = ceil_div(self.steps, order.batches_per_window)

    def units_if_short(self) -> range | None:
        """This rank's units, if in evaluation it has one batch fewer than other ranks."""
        world = self.order.world
        if self._total > world and self.steps * self.order.batch_units * world < self._total:
            return range(self._share.start, self._share.start + self._share.size)
        return None

    def divide(self, unit: int) -> None:
        """Gets one more batch out of the window that has `unit`, which must hold two events or more."""
        self._divided_unit = unit
        self.steps += 1

    def units_left(self, start: int, with_spare: bool) -> int:
        share = self._share
        return (share.size if with_spare else share.used) - share.units_before(start)

    def portions(self, epoch: int, start: int = 0) -> Iterator[Portion]:
        if start >= self.steps:
            return
        if self._total < self.order.world:
            yield self._shared_portion(epoch)
            return

        # A random window leaves out the remainder. If the last did, files of one row group would lose the
        # same events in every epoch.
        dropping = int(generator(self.order.seed, REMAINDER, epoch, self.rank).integers(self._num_windows))
        window_of_start = ((start + 1) * self._num_windows - 1) // self._share.steps
        for number in range(window_of_start, self._num_windows):
            window = self._window(epoch, number, dropping)
            bounds = [0, *accumulate(window.batches)]
            done = max(start - self._first_step(number), 0)
            yield Portion(window, bounds[done:])

    def _first_step(self, window_number: int) -> int:
        return self._share.steps * window_number // self._num_windows

    def _window(self, epoch: int, number: int, dropping: int) -> Window:
        """The window of that number. The window `dropping` also reads the units that are left out."""
        share = self._share
        steps = range(self._first_step(number), self._first_step(number + 1) + 1)
        bounds = [share.units_before(step) for step in steps]
        batches = [stop - start for start, stop in pairwise(bounds)]

        # The window's units within the rank's part
        remainder = share.size - share.used
        low = bounds[0] + (remainder if number > dropping else 0)
        high = bounds[-1] + (remainder if number >= dropping else 0)
        is_shifted = self.order.shifts and self._num_windows > 1
        parts = shifted((low, high), share.size, epoch if is_shifted else 0)

        origin = self._origin(epoch)
        ranges = [(origin + start, origin + stop) for start, stop in parts]
        if self._divided_unit is not None and low <= self._divided_unit - origin < high:
            batches.append(1)
        spans = spans_of(0, self._lane_sizes, 0, epoch, ranges)
        return Window(tuple(spans), tuple(batches), (epoch, self.rank, number), self.order.order_version)

    def _origin(self, epoch: int) -> int:
        """Where the rank's part begins in this epoch. With rotation, rank `epoch % world` begins at 0."""
        if not self.order.rotates:
            return self._share.start
        world = self.order.world
        return (self._share.start - self._total * (epoch % world) // world) % self._total

    def _shared_portion(self, epoch: int) -> Portion:
        spans = spans_of(0, self._lane_sizes, 0, epoch, [(0, self._total)])
        batches = (1,) * self._busy_ranks
        window = Window(tuple(spans), batches, (epoch, 0, 0), self.order.order_version, shared=True)
        return Portion(window, [self.rank, self.rank + 1])
