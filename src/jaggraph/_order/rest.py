"""The rest of an interrupted epoch, for another number of ranks or another batch size.

The units that the first ranks did not reach are laid end to end, rank after rank. The new ranks divide that
line among them as they would divide a dataset. If they are interrupted too, the same is done with what they
leave. The windows stay those of the first plan, so it is known exactly which events were trained on.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from jaggraph._order.plans import FEWEST_FOR_BATCH_NORM, Plan, Portion, RankShare, Window


class _Leftover(NamedTuple):
    """Units `start:stop` among those that one of the first ranks did not reach."""

    rank: int
    start: int
    stop: int


class _Line:
    """Leftovers laid end to end."""

    def __init__(self, leftovers: list[_Leftover]) -> None:
        self._leftovers = leftovers
        self._edges = [0, *accumulate(leftover.stop - leftover.start for leftover in leftovers)]
        self.size = self._edges[-1]

    def between(self, start: int, stop: int) -> list[_Leftover]:
        """Units `start:stop` of the line."""
        parts = []
        for number in range(bisect_right(self._edges, start) - 1, bisect_left(self._edges, stop)):
            rank, low, high = self._leftovers[number]
            shift = low - self._edges[number]
            parts.append(_Leftover(rank, max(low, start + shift), min(high, stop + shift)))
        return parts


class RestPlan(Plan):
    """The batches that finish one epoch. They are numbered from `first_step` to the epoch's usual length.

    Args:
        first_plans: Gives the plan of each rank that began the epoch.
        stopped: For every run that has worked on the epoch, a plan of it and the batch it stopped before.
        plan: This rank's plan for a whole epoch.
        with_spare: Whether to take up the units that the first ranks would have left out.
    """

    def __init__(
        self,
        first_plans: Callable[[int], Plan],
        stopped: Sequence[tuple[Plan, int]],
        plan: Plan,
        with_spare: bool,
    ) -> None:
        self.order = plan.order
        self.rank = plan.rank
        self.steps = plan.steps
        self._first_plans = first_plans
        self._with_spare = with_spare
        (first_run, self._first_stop), *later_runs = stopped

        line = _Line(
            [
                _Leftover(rank, 0, first_plans(rank).units_left(self._first_stop, with_spare))
                for rank in range(first_run.order.world)
            ]
        )
        for run, stop in later_runs:
            line = _left_by(run, stop, line)

        self._share = RankShare(line.size, self.order, self.rank, self.steps)
        self._line = _Line(line.between(self._share.start, self._share.start + self._share.used))
        # Too few events for BatchNorm on every rank are less than one global batch, and are left out.
        full = self.order.batch_units
        smallest_batch = full if self.order.drop_last else min(full, FEWEST_FOR_BATCH_NORM)
        is_enough = line.size >= self.order.world * smallest_batch
        self.first_step = self.steps - self._share.steps if is_enough else self.steps

    def portions(self, epoch: int, start: int = 0) -> Iterator[Portion]:
        if start >= self.steps:
            return
        # Where our batches begin and end, on this rank's line. They take no notice of the windows.
        steps = range(start - self.first_step, self._share.steps + 1)
        batch_edges = [self._share.units_before(step) for step in steps]

        position = batch_edges[0]
        for leftover in self._line.between(batch_edges[0], batch_edges[-1]):
            for window, begin, end in self._in_windows(leftover, epoch):
                reached = position + end - begin
                next_edge = bisect_left(batch_edges, reached)
                inner_edges = batch_edges[bisect_right(batch_edges, position) : next_edge]
                bounds = [begin, *(begin + edge - position for edge in inner_edges), end]
                yield Portion(window, bounds, unfinished=batch_edges[next_edge] != reached)
                position = reached

    def _in_windows(self, leftover: _Leftover, epoch: int) -> Iterator[tuple[Window, int, int]]:
        """The windows that hold a leftover, each with a start and a stop in its shuffled order."""
        before = 0  # the units that the rank left in earlier windows
        rest = self._first_plans(leftover.rank).rest(epoch, self._first_stop, self._with_spare)
        for window, (low, high), _ in rest:
            begin = low + max(leftover.start - before, 0)
            end = min(low + leftover.stop - before, high)
            if end > begin:
                yield window, begin, end
            before += high - low
            if before >= leftover.stop:
                return


def _left_by(run: Plan, stop: int, line: _Line) -> _Line:
    """What remains of a line after the ranks of a `run` have worked on it up to batch `stop`."""
    leftovers = []
    for rank in range(run.order.world):
        share = RankShare(line.size, run.order, rank, run.steps)
        first_step = run.steps - share.steps
        done = share.units_before(max(stop - first_step, 0))
        leftovers += line.between(share.start + done, share.start + share.size)
    return _Line(leftovers)
