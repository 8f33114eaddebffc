"""Starts the workers of each epoch, and ends them."""

from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch

from jaggraph._batch.assembly import Assembly
from jaggraph._batch.outline import Outlining
from jaggraph._loader.building import Builder
from jaggraph._loader.epoch import Builders, run_epoch
from jaggraph._loader.forking import can_read_after_fork, may_fork
from jaggraph._loader.parcels import LocalPost, Post, SharedPost
from jaggraph._loader.preparing import Preparation
from jaggraph._loader.windows import Readers
from jaggraph._loader.workers import Worker, start_worker
from jaggraph._offsets import ceil_div
from jaggraph._order.stream import StreamPlan
from jaggraph._prepare.flat import Pool
from jaggraph._settings.user_functions import BatchFunctions


class Crew:
    """The workers of one loader: `count` readers and up to as many builders, processes if `prefers_fork`.

    They are started anew in each epoch, so that they see what has changed in the user's functions. Only the
    readers of a stream stay, since the next epoch goes on where they are.
    """

    def __init__(
        self, preparation: Preparation, functions: BatchFunctions, count: int, prefers_fork: bool
    ) -> None:
        self.preparation = preparation
        self._functions = functions
        self._count = count
        self._prefers_fork = prefers_fork and count > 0
        self._of_stream: Readers | None = None
        schedule = preparation.schedule
        self._stays_in_memory = all(schedule.retained[lane.row_groups].all() for lane in schedule.lanes)
        self._only_copies = not functions and not schedule.split.recipe.relations

    def batches(
        self,
        epoch: int,
        start: int,
        defer: bool = False,
        outlining: Outlining | None = None,
        pin_for: torch.device | None = None,
    ) -> Generator[Any, None, None]:
        """An epoch from batch number `start` on. No builder outlives the last batch, or `close()`.

        `defer` and `outlining` are as for an `Assembly`, and `pin_for` as for `run_epoch`.
        """
        schedule = self.preparation.schedule
        assembly = Assembly(self._functions, schedule.shapes, defer, outlining)
        remaining = schedule.plan.steps - start
        forks = self._forks()
        readers = self._of_stream or self._start_readers(forks)
        self._of_stream = None
        workers: list[Worker] = []
        last = []
        try:
            readers.start_epoch()
            # Processes can read while the builders are forked. Threads would rule that fork out.
            if readers.are_forked:
                readers.begin(next(schedule.plan.portions(epoch, start)).window)
            builders = self._start_builders(readers, workers, epoch, remaining, assembly, forks)
            with closing(run_epoch(readers, builders, epoch, start, pin_for)) as batches:
                for batch in batches:
                    remaining -= 1
                    if not remaining:
                        # Lightning stops at the length and never asks for more, so tidy up before the last.
                        last.append(batch)
                        break
                    yield batch
        finally:
            self._end_epoch(readers, workers, goes_on=not remaining and isinstance(schedule.plan, StreamPlan))
        yield from last

    def _forks(self) -> bool:
        # The epochs of a split that stays in memory are short. Only the user's code is worth a fork there.
        if not self._prefers_fork or (self._stays_in_memory and not self._functions):
            return False
        has_transform = self.preparation.schedule.split.reader.has_transform
        return may_fork(runs_user_code=has_transform or bool(self._functions))

    def _start_readers(self, forks: bool) -> Readers:
        split = self.preparation.schedule.split
        post: Post = LocalPost()
        if forks:
            with suppress(OSError):
                post = SharedPost()
        # Events that stay in memory must be read in this process, to be there in the next epoch.
        forks = isinstance(post, SharedPost) and not self._stays_in_memory and can_read_after_fork(split)
        return Readers(self.preparation, post, self._count, forks)

    def _start_builders(
        self,
        readers: Readers,
        workers: list[Worker],
        epoch: int,
        batches: int,
        assembly: Assembly,
        forks: bool,
    ) -> Builders:
        """Each is added to `workers` at once, so that it is ended even if the next cannot start."""
        schedule = self.preparation.schedule
        # The user's functions get the global random generators. On a thread they would share those with the
        # training step, and neither would be reproducible.
        suits_threads = not self._functions

        def start(count: int, post: Post, forks: bool) -> Builders:
            started = len(workers)
            for _ in range(max(count, 1)):
                builder = Builder(schedule, readers.post, epoch, assembly)
                workers.append(
                    start_worker(builder, post, "build", forks, may_be_thread=count > 0 and suits_threads)
                )
            return Builders(workers[started:], post, ahead=count + 1 if count else 0)

        count = min(self._count, ceil_div(batches, schedule.task_batches))
        if not forks or not isinstance(readers.post, SharedPost):
            # A thread that only copies would cost the training step more, for the GIL, than it saves.
            return start(count if suits_threads and not self._only_copies else 0, LocalPost(), forks=False)

        # This loads the kernels that every builder needs.
        Pool([schedule.split.empty]).take(np.arange(0))
        if not self._only_copies:
            return start(count, readers.post, forks=True)
        # One builder keeps up with many readers. But it is one more copy, which an idle caller can spare.
        builders = start(1, readers.post, forks=True)
        return builders._replace(if_idle=start(0, LocalPost(), forks=False))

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
