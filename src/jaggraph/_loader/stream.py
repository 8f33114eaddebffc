"""Runs the stages ahead of the consumer: lanes are read, windows mixed, and batches built."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import chain
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from jaggraph._extract.flat import Flat
from jaggraph._loader.cursor import Cursor
from jaggraph._loader.pieces import Preparer
from jaggraph._loader.pool import Events as Run
from jaggraph._loader.pool import Pool
from jaggraph._order.plans import Slice, Window
from jaggraph._read.column import Array
from jaggraph._workers import Workers

Finish = Callable[[Flat, int], Any]  # a flat and its number in the epoch, to a batch


class _Loaded(NamedTuple):
    window: Window
    pool: Pool
    batches: list[Array]


class Stream:
    """Open lanes and the latest window, which an epoch that carries on from the last one can use."""

    def __init__(self, preparer: Preparer) -> None:
        self.preparer, self._schedule, self._stop = preparer, preparer.schedule, Event()
        self._cursors = [Cursor(preparer, lane, self._stop) for lane in range(len(self._schedule.lanes))]
        self._latest: _Loaded | None = None

    def batches(self, epoch: int, start: int, finish: Finish, workers: int) -> Generator[Any, None, None]:
        """An epoch from batch `start` on. No thread outlives the last batch, or `close()`."""
        readers, mixer = Workers(workers, "read"), Workers(min(workers, 1), "mix")
        builders, left = Workers(workers, "build"), self._schedule.plan.steps - start
        windows = mixer.map(partial(self._load, readers), self._schedule.plan.windows(epoch, start), 1)
        built = builders.map(partial(_build, finish), self._jobs(windows, start), workers + 1)
        last = []
        try:
            for batch in chain.from_iterable(built):
                left -= 1
                # Lightning stops at the length, and never asks for the end.
                if not left:
                    last.append(batch)
                    break
                yield batch
        finally:
            if left:
                self._stop.set()
            for each in (builders, readers, mixer):
                each.close()
            if left:
                self.release()
        yield from last

    def release(self) -> None:
        """Closes the files and frees the memory. The stream cannot be used again."""
        self._cursors, self._latest = [], None

    def _jobs(
        self, windows: Iterator[tuple[_Loaded, range]], step: int
    ) -> Iterator[tuple[Pool, list[Array], int]]:
        size = self._schedule.job_batches
        for loaded, wanted in windows:
            for first in wanted[::size]:
                batches = loaded.batches[first : min(first + size, wanted.stop)]
                yield loaded.pool, batches, step
                step += len(batches)
            del loaded

    def _load(self, readers: Workers, item: tuple[Window, range]) -> tuple[_Loaded, range]:
        window, wanted = item
        if self._latest is None or self._latest.window != window:
            self._latest = None
            lanes: dict[int, list[Slice]] = {}
            for each in window.slices:
                lanes.setdefault(each.lane, []).append(each)
            taken = dict(chain.from_iterable(readers.map(self._take, lanes.values(), len(lanes))))
            self._latest = self._mixed(window, [taken[each] for each in window.slices])
        return self._latest, wanted

    def _take(self, slices: list[Slice]) -> list[tuple[Slice, list[tuple[Run, Array]]]]:
        return [(each, self._cursors[each.lane].take(each)) for each in slices]

    def _mixed(self, window: Window, taken: list[list[tuple[Run, Array]]]) -> _Loaded:
        schedule = self._schedule
        pool = Pool([run for runs in taken for run, _ in runs])
        counts = [sum(len(units) for _, units in runs) for runs in taken]
        lengths, parcels = pool.sizes(schedule.bucketed) if schedule.bucketed else None, None
        if schedule.mixer.budget:
            firsts = np.cumsum([0, *(each.stop - each.start for each in window.slices[:-1])])
            labels = np.concatenate([units for runs in taken for _, units in runs]) + firsts.repeat(counts)
            parcels = np.maximum(pool.sizes(list(schedule.split.recipe.nodes)), 1), labels
        return _Loaded(window, pool, schedule.mixer.batches(window, counts, lengths, parcels))


def _build(finish: Finish, job: tuple[Pool, list[Array], int]) -> list[Any]:
    pool, batches, first = job
    return [finish(flat, step) for step, flat in enumerate(pool.take(batches), first)]
