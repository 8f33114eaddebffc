"""One epoch, from the plan to the batches. `_prepare/pipeline.py` has what happens to each chunk."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from jaggraph._batch.assembly import assemble
from jaggraph._batch.device import pinned
from jaggraph._hashing import AUGMENT, derived
from jaggraph._loader.preparing import Preparer
from jaggraph._loader.reading import OpenLanes, Part, Taken
from jaggraph._loader.schedule import Schedule
from jaggraph._offsets import Array, ceil_div, offsets_of
from jaggraph._order.mixing import Packing, shuffle_window
from jaggraph._order.plans import Portion, Window
from jaggraph._order.stream import StreamPlan
from jaggraph._prepare.flat import EventRange, Pool
from jaggraph._workers import Workers

Augment = Callable[[Any, torch.Generator], Any]


class Shuffled(NamedTuple):
    """A window that has been read. In its shuffled order, unit `i` is `order[offsets[i]:offsets[i + 1]]`."""

    window: Window
    pool: Pool
    order: Array
    offsets: Array
    batch_growth: int  # how many times their usual size the batches have, if large events are drawn often


class Job(NamedTuple):
    """A few batches for one worker to build: the events of each, and the first one's number in the epoch."""

    pool: Pool
    batches: list[Array]
    step: int
    size: int = 1  # how many plain jobs' memory it takes


class Progress:
    """The open lanes and the latest window. Under `mix` or `epoch_size`, the next epoch starts from them."""

    def __init__(self, preparer: Preparer) -> None:
        self.lanes = OpenLanes(preparer)
        self.schedule = preparer.schedule
        self.latest: Shuffled | None = None


def run_epoch(
    progress: Progress,
    epoch: int,
    start: int,
    workers: int,
    augment: Augment | None,
    defer: bool,
    device: torch.device | None,
) -> Generator[Any, None, None]:
    """The batches of an epoch from number `start` on. No thread outlives the last batch, or `close()`.

    Args:
        defer: Leave the edges that are `on_device` to be built once the batch has moved.
        device: Where the batches will go.
    """
    schedule = progress.schedule
    readers = Workers(workers, "read")
    mixer = Workers(min(workers, 1), "mix")
    builders = Workers(workers, "build")

    # 1. Plan: which spans of which lanes make each window. This is arithmetic, and reads nothing.
    portions = schedule.plan.portions(epoch, start)

    def load(portion: Portion) -> tuple[Shuffled, Portion]:
        if progress.latest is None or progress.latest.window != portion.window:
            progress.latest = None
            # 2. Read and prepare: decode the spans, cut their events, and compute the tensors.
            taken = progress.lanes.read(portion.window, readers)
            # 3. Shuffle: put the window's events in order. Nothing is copied yet.
            progress.latest = _shuffled(schedule, portion.window, taken)
        return progress.latest, portion

    def build(job: Job) -> list[Any]:
        batches = []
        for step, flat in enumerate(job.pool.take(job.batches), job.step):
            # 4. Edges and batch: a PyG batch or padded tensors, augmented before its edges are found.
            change = None if augment is None else partial(_augmented, augment, schedule, epoch, step)
            batch = assemble(flat, schedule.split.program, change, defer, schedule.shapes)
            # 5. Device: page-locked memory, so that the copy to a GPU does not block.
            batches.append(pinned(batch, device) if device is not None and device.type == "cuda" else batch)
        return batches

    # The next window is loaded, and a few jobs are built, while the caller works on a batch.
    jobs = _jobs(mixer.map(load, portions, 1), start, schedule.job_batches)
    remaining = schedule.plan.steps - start
    last = []
    try:
        for batch in chain.from_iterable(builders.map(build, jobs, workers + 1, lambda job: job.size)):
            remaining -= 1
            if not remaining:
                # Lightning stops at the length and never asks for more, so tidy up before the last batch.
                last.append(batch)
                break
            yield batch
    finally:
        if remaining:
            progress.lanes.stop.set()
        for pool in (builders, readers, mixer):
            pool.close()
        if remaining or not isinstance(schedule.plan, StreamPlan):
            progress.lanes.close()
            progress.latest = None
    yield from last


def _shuffled(schedule: Schedule, window: Window, taken: list[Taken]) -> Shuffled:
    """`taken` has the events of each of the window's spans."""
    order = schedule.order
    collections = list(schedule.split.recipe.nodes)
    parts = [part for span in taken for part in span]
    counts = [sum(len(part.units) for part in span) for span in taken]
    pool = Pool([part.events for part in parts])

    # What is shuffled is the pool's events, or if they are drawn by weight, the draws.
    events = np.arange(len(pool))
    copies = None
    batch_growth = 1
    if schedule.weights is not None:
        events, copies = _draws(pool, parts)
        sizes = pool.sizes(collections) + 1
        batch_growth = max(round(sizes[events].mean() / sizes.mean()), 1)

    lengths = pool.sizes(order.bucketed)[events] if order.bucketed else None
    packing = None
    if order.node_budget:
        first_units = offsets_of(np.array([span.size for span in window.spans]))[:-1]
        units = np.concatenate([part.units for part in parts]) + first_units.repeat(counts)
        most_events = schedule.shapes.events if schedule.shapes else None
        packing = Packing(np.maximum(pool.sizes(collections), 1), units, most_events)

    batches = shuffle_window(window, order, counts, lengths, packing, copies)
    # A unit is one event, or under a budget one of the batches that were packed.
    offsets = np.arange(len(events) + 1) if packing is None else offsets_of(np.array(list(map(len, batches))))
    return Shuffled(window, pool, events[np.concatenate(batches)], offsets, batch_growth)


def _draws(pool: Pool, parts: list[Part]) -> tuple[Array, Array]:
    """Each draw's number in the pool, and a number that the draws of one event share."""
    flats = [flat for flat, _, _ in (part.events for part in parts)]
    first_events = offsets_of(np.array(list(map(len, flats))))
    events = np.concatenate([first + part.picks for first, part in zip(first_events, parts, strict=False)])
    ids = pool.values("entry")
    if "subentry" in flats[0].event:
        subentry = pool.values("subentry")
        ids = ids * (subentry.max() + 1) + subentry
    return events, ids[events]


def _jobs(loaded: Iterator[tuple[Shuffled, Portion]], step: int, job_batches: int) -> Iterator[Job]:
    """The batches of the windows, from number `step` on, a few to a job."""
    begun: list[EventRange] = []  # a batch that spans windows, which only the rest of a resumed epoch has
    for shuffled, portion in loaded:
        bounds = shuffled.offsets[portion.bounds].tolist()
        batches = [shuffled.order[start:stop] for start, stop in pairwise(bounds)]
        unfinished = batches.pop() if portion.unfinished else None
        if begun and batches:
            pool = Pool([*begun, _copied(shuffled.pool, batches.pop(0))])
            yield Job(pool, [np.arange(len(pool))], step)
            begun = []
            step += 1
        if unfinished is not None:
            begun.append(_copied(shuffled.pool, unfinished))

        # Larger batches go fewer to a job. If one alone is as large as several jobs, it counts as so many.
        count = max(job_batches // shuffled.batch_growth, 1)
        size = ceil_div(shuffled.batch_growth, job_batches)
        for first in range(0, len(batches), count):
            yield Job(shuffled.pool, batches[first : first + count], step + first, size)
        step += len(batches)
        del shuffled  # or the window would stay in memory while the next one is awaited


def _copied(pool: Pool, events: Array) -> EventRange:
    (flat,) = pool.take([events])
    return flat, 0, len(flat)


def _augmented(augment: Augment, schedule: Schedule, epoch: int, step: int, batch: Any) -> Any:
    seed = derived(schedule.order.seed, AUGMENT, epoch, schedule.plan.rank, step)
    return augment(batch, torch.Generator().manual_seed(seed))
