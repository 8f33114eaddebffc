"""The rest of an interrupted epoch, for another number of ranks or another batch size.

The units that the first ranks did not reach are laid end to end, rank after rank. The new ranks divide that
line among them as they would divide a dataset. If they are interrupted too, the same is done with what they
leave. The windows stay those of the first plan, so it is known exactly which events were trained on.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from jaggraph._order.plans import Plan, Portion, Steps

Left = list[tuple[int, int, int]]  # one of the first ranks, and a start and stop among the units that it left


class RestPlan(Plan):
    """The batches that finish one epoch. They are numbered from `first` to the epoch's usual length.

    Args:
        began: The plan of each rank that began the epoch.
        stopped: For every layout that has worked on the epoch, a plan of it and the batch it stopped before.
        plan: This rank's plan for a whole epoch.
        spare: Whether to take up the units that the first ranks would have left out.
    """

    def __init__(
        self, began: Callable[[int], Plan], stopped: Sequence[tuple[Plan, int]], plan: Plan, spare: bool
    ) -> None:
        self._began, self._done, self._spare = began, stopped[0][1], spare
        self.pace, self.steps = plan.pace, plan.steps
        left = [(rank, 0, began(rank).left(self._done, spare)) for rank in range(stopped[0][0].pace.world)]
        for earlier, stop in stopped[1:]:
            edges, kept = _edges(left), []
            for rank in range(earlier.pace.world):
                steps = Steps(edges[-1], replace(earlier.pace, rank=rank), True, earlier.steps)
                done = steps.before(max(stop - (earlier.steps - steps.count), 0))
                kept += _between(left, edges, steps.start + done, steps.start + steps.own)
            left = kept
        edges = _edges(left)
        self._steps = Steps(edges[-1], self.pace, True, self.steps)
        self._own = _between(left, edges, self._steps.start, self._steps.start + self._steps.used)
        # Each rank needs two events, for BatchNorm. Fewer than that are less than one global batch.
        enough = edges[-1] >= self.pace.world * min(self.pace.batch, 2)
        self.first = self.steps - self._steps.count if enough else self.steps

    def portions(self, epoch: int, start: int = 0) -> Iterator[Portion]:
        if start >= self.steps:
            return
        ends = [self._steps.before(step) for step in range(start - self.first, self._steps.count + 1)]
        position = ends[0]
        for rank, low, high in _between(self._own, _edges(self._own), position, ends[-1]):
            for window, (a, b), _ in self._began(rank).rest(epoch, self._done, self._spare):
                begin, end = a + max(low, 0), min(b, a + high)
                low, high = low - (b - a), high - (b - a)
                if end > begin:
                    shift, reached = begin - position, position + end - begin
                    inside = ends[bisect_right(ends, position) : bisect_left(ends, reached)]
                    unfinished = ends[bisect_left(ends, reached)] != reached
                    yield Portion(window, [begin, *(each + shift for each in inside), end], unfinished)
                    position = reached
                if high <= 0:
                    break


def _edges(left: Left) -> list[int]:
    return [0, *accumulate(stop - start for _, start, stop in left)]


def _between(left: Left, edges: list[int], start: int, stop: int) -> Left:
    """Units `start:stop` of the line. `edges` has the position in the line of each item of `left`."""
    found = []
    for number in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
        rank, low, high = left[number]
        shift = low - edges[number]
        found.append((rank, max(low, start + shift), min(high, stop + shift)))
    return found
