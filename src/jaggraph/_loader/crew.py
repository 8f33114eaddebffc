"""Starts the workers of each epoch, and ends them."""

from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch

from jaggraph._loader.building import Augment, Builder
from jaggraph._loader.epoch import run_epoch
from jaggraph._loader.forking import can_read_after_fork, may_fork
from jaggraph._loader.parcels import LocalPost, Post, SharedPost
from jaggraph._loader.preparing import Preparation
from jaggraph._loader.windows import Readers
from jaggraph._loader.workers import Worker, start_worker
from jaggraph._offsets import ceil_div
from jaggraph._order.stream import StreamPlan
from jaggraph._prepare.flat import Pool


class Crew:
    """The workers of one loader: `count` readers and as many builders, which are processes if `prefers_fork`.

    They are started anew in each epoch, so that they see what has changed in the user's functions. Only the
    readers of a stream stay, since the next epoch goes on where they are.
    """

    def __init__(
        self, preparation: Preparation, augment: Augment | None, count: int, prefers_fork: bool
    ) -> None:
        self.preparation = preparation
        self._augment = augment
        self._count = count
        self._prefers_fork = prefers_fork and count > 0
        self._of_stream: Readers | None = None
        schedule = preparation.schedule
        self._stays_in_memory = all(schedule.retained[lane.row_groups].all() for lane in schedule.lanes)

    def batches(
        self, epoch: int, start: int, defer: bool, pin_for: torch.device | None
    ) -> Generator[Any, None, None]:
        """An epoch from batch number `start` on. No builder outlives the last batch, or `close()`.

        `defer` is as for a `Builder`, and `pin_for` as for `run_epoch`.
        """
        schedule = self.preparation.schedule
        remaining = schedule.plan.steps - start
        forks = self._forks()
        readers = self._of_stream or self._start_readers(forks)
        self._of_stream = None
        builders: list[Worker] = []
        last = []
        try:
            # The readers begin before the builders are forked, unless they are threads, which rule out a
            # fork.
            readers.start_epoch()
            if readers.are_forked:
                readers.begin(next(schedule.plan.portions(epoch, start)).window)
            forks = forks and isinstance(readers.post, SharedPost)
            for _ in range(max(min(self._count, ceil_div(remaining, schedule.task_batches)), 1)):
                builder = Builder(schedule, readers.post, epoch, self._augment, defer)
                builders.append(start_worker(builder, readers.post, "build", self._count > 0, forks))

            ahead = self._count + 1 if self._count else 0
            with closing(run_epoch(readers, builders, ahead, epoch, start, pin_for)) as batches:
                for batch in batches:
                    remaining -= 1
                    if not remaining:
                        # Lightning stops at the length and never asks for more, so tidy up before the last.
                        last.append(batch)
                        break
                    yield batch
        finally:
            self._end_epoch(
                readers, builders, goes_on=not remaining and isinstance(schedule.plan, StreamPlan)
            )
        yield from last

    def _forks(self) -> bool:
        # Once all events are in memory, a batch is quicker to build than to fetch from another process.
        is_mere_copying = self._stays_in_memory and self.preparation.in_memory and self._augment is None
        if not self._prefers_fork or is_mere_copying:
            return False
        has_transform = self.preparation.schedule.split.reader.has_transform
        return may_fork(runs_user_code=has_transform or self._augment is not None)

    def _start_readers(self, forks: bool) -> Readers:
        split = self.preparation.schedule.split
        post: Post = LocalPost()
        if forks:
            with suppress(OSError):
                post = SharedPost()
            # This loads the shuffle's kernel, which every builder would otherwise load for itself.
            Pool([split.empty]).take(np.arange(0))
        # Events that stay in memory must be read in this process, to be there in the next epoch.
        forks = isinstance(post, SharedPost) and not self._stays_in_memory and can_read_after_fork(split)
        return Readers(self.preparation, post, self._count, forks)

    def _end_epoch(self, readers: Readers, builders: list[Worker], goes_on: bool) -> None:
        # All are stopped before any is waited for, so that they end side by side.
        if not goes_on:
            readers.stop()
        for builder in builders:
            builder.stop()
        for builder in builders:
            builder.rest()
        if goes_on:
            readers.rest()
            self.close()  # Another iterator may have left readers too.
            self._of_stream = readers
        else:
            readers.close()

    def close(self) -> None:
        """Ends the readers that wait for the next epoch of a stream."""
        if self._of_stream is not None:
            self._of_stream.close()
            self._of_stream = None
