"""One epoch, from the plan to the batches:

    read -> join -> prepare -> window -> batches
    └────── readers ──────┘    └── builders ──┘

This module runs in the training loop's own thread. It hands out tasks, and takes the finished batches.
`reading.py` has what a reader does, `building.py` what a builder does, and `crew.py` where they run.
"""

import time
from collections import deque
from collections.abc import Generator, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch

from jaggraph._loader.building import BuildTask
from jaggraph._loader.parcels import Parcel, Post
from jaggraph._loader.windows import LoadedWindow, Readers
from jaggraph._loader.workers import Worker
from jaggraph._offsets import ceil_div
from jaggraph._order.plans import Portion
from jaggraph._order.stream import StreamPlan

_IDLE_SHARE = 1 / 3  # A loop that works on its batches for less of its time is held up by the loader.


class Builders(NamedTuple):
    """The builders of an epoch, and the `post` that their batches come by.

    Attributes:
        ahead: How many tasks they have while the caller works on a batch.
        if_idle: Who builds instead while the caller mostly waits for the loader.
    """

    workers: list[Worker]
    post: Post
    ahead: int
    if_idle: "Builders | None" = None


class _Submitted(NamedTuple):
    """A task that a builder has. It keeps its `window` in memory, and its batches take `size` tasks' room."""

    builder: Worker
    post: Post
    parcel: Parcel
    window: LoadedWindow
    size: int


class _Stopwatch:
    """Tells how much of the time since its first batch the training loop has worked on its batches."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._working = 0.0

    def timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            given = time.monotonic()
            self._first = self._first or given
            yield batch
            self._working += time.monotonic() - given

    def is_idle(self) -> bool:
        return self._first is not None and self._working < _IDLE_SHARE * (time.monotonic() - self._first)


def run_epoch(
    readers: Readers, builders: Builders, epoch: int, start: int, pin_for: torch.device | None
) -> Generator[Any, None, None]:
    """The batches of an epoch from number `start` on. `pin_for` is the GPU that they go to, if any."""
    schedule = readers.preparation.schedule
    submitted: deque[_Submitted] = deque()
    stopwatch = _Stopwatch()

    def batches_of_oldest() -> Iterator[Any]:
        builder, post, parcel, *_ = submitted[0]
        builder.wait()
        submitted.popleft()
        yield from stopwatch.timed(post.copies(parcel, pin_for))
        post.release(parcel)

    # The plan says which spans of which lanes make each window. It is arithmetic, and reads nothing.
    portions = chain(schedule.plan.portions(epoch, start), [None])
    step = start
    turn = 0
    chosen = builders
    is_batch_open = False  # If it is, the same builder gets the rest of it, from the next window.
    for number, (portion, following) in enumerate(pairwise(portions)):
        assert portion is not None
        # The next window is read once the last one is free, so that two are in memory at most.
        next_window = None if following is None else following.window
        window = readers.finish(portion.window, None if submitted else next_window)
        if next_window is None and not isinstance(schedule.plan, StreamPlan):
            readers.stop()  # They end while the last batches are built.

        # Larger batches go fewer to a task. If one alone is as large as several tasks, it counts as so many.
        batches_per_task = max(schedule.task_batches // window.growth, 1)
        size = ceil_div(window.growth, schedule.task_batches)
        for task in _tasks(number, window.parcels, portion, step, batches_per_task):
            if not is_batch_open:
                chosen = builders.if_idle if builders.if_idle and stopwatch.is_idle() else builders
            builder = chosen.workers[turn % len(chosen.workers)]
            submitted.append(_Submitted(builder, chosen.post, chosen.post.new("builder"), window, size))
            builder.submit(task, submitted[-1].parcel)
            is_batch_open = task.unfinished
            if not is_batch_open:
                turn += 1
                step += len(task.bounds) - 1

            if next_window is not None and submitted[0].window is window:
                readers.begin(next_window)
            while sum(each.size for each in submitted) > chosen.ahead:
                yield from batches_of_oldest()
        del window
    while submitted:
        yield from batches_of_oldest()


def _tasks(
    window_number: int, parcels: list[Parcel], portion: Portion, step: int, batches_per_task: int
) -> Iterator[BuildTask]:
    """The batches of a portion, the first of which has the number `step`, a few to a task."""
    bounds = portion.bounds[:-1] if portion.unfinished else portion.bounds
    for first in range(0, len(bounds) - 1, batches_per_task):
        of_task = bounds[first : first + batches_per_task + 1]
        is_last = first + len(of_task) == len(portion.bounds)
        yield BuildTask(window_number, parcels, of_task, step + first, ends_window=is_last)
    if portion.unfinished:
        yield BuildTask(window_number, parcels, portion.bounds[-2:], step, unfinished=True, ends_window=True)
