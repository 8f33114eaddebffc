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
from jaggraph._offsets import Array, offsets_of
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
    swelling: int  # how many times as large as plain ones the batches are, if large events are drawn often


class Job(NamedTuple):
    """A few batches for one worker to build: the events of each, and the first one's number in the epoch."""

    pool: Pool
    batches: list[Array]
    step: int
    size: int = 1  # how many plain jobs' memory it takes


class Progress:
    """The open lanes and the latest window. Under `mix` or `epoch_size`, the next epoch starts from them."""

    def __init__(self, preparer: Preparer) -> None:
        self.lanes, self.schedule = OpenLanes(preparer), preparer.schedule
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
    readers, mixer = Workers(workers, "read"), Workers(min(workers, 1), "mix")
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
            change = augment and partial(_augmented, augment, schedule, epoch, step)
            batch = assemble(flat, schedule.split.program, change, defer, schedule.shapes)
            # 5. Device: page-locked memory, so that the copy to a GPU does not block.
            batches.append(pinned(batch, device) if device is not None and device.type == "cuda" else batch)
        return batches

    # The next window is loaded, and a few jobs are built, while the caller works on a batch.
    jobs = _jobs(mixer.map(load, portions, 1), start, schedule.job_batches)
    left, last = schedule.plan.steps - start, []
    try:
        for batch in chain.from_iterable(builders.map(build, jobs, workers + 1, lambda job: job.size)):
            left -= 1
            if not left:
                # Lightning stops at the length and never asks for more, so tidy up before the last batch.
                last.append(batch)
                break
            yield batch
    finally:
        if left:
            progress.lanes.stop.set()
        for each in (builders, readers, mixer):
            each.close()
        if left or not isinstance(schedule.plan, StreamPlan):
            progress.lanes.close()
            progress.latest = None
    yield from last


def _shuffled(schedule: Schedule, window: Window, taken: list[Taken]) -> Shuffled:
    parts, collections = [part for span in taken for part in span], list(schedule.split.recipe.nodes)
    pool = Pool([part.events for part in parts])
    counts = [sum(len(part.units) for part in span) for span in taken]
    events, copies, swelling = np.arange(len(pool)), None, 1
    if schedule.weights is not None:
        (events, copies), nodes = _draws(pool, parts), pool.sizes(collections) + 1
        swelling = max(round(nodes[events].mean() / nodes.mean()), 1)
    lengths, packing = pool.sizes(schedule.bucketed)[events] if schedule.bucketed else None, None
    if schedule.mixer.budget:
        firsts = np.cumsum([0, *(span.stop - span.start for span in window.spans[:-1])])
        units = np.concatenate([part.units for part in parts]) + firsts.repeat(counts)
        packing = np.maximum(pool.sizes(collections), 1), units
    batches = schedule.mixer.batches(window, counts, lengths, packing, copies)
    offsets = offsets_of(np.array(list(map(len, batches)))) if packing else np.arange(len(events) + 1)
    return Shuffled(window, pool, events[np.concatenate(batches)], offsets, swelling)


def _draws(pool: Pool, parts: list[Part]) -> tuple[Array, Array]:
    """Each draw's number in the pool, and a number that the draws of one event share."""
    firsts = offsets_of(np.array([len(part.events[0]) for part in parts]))
    events = np.concatenate([first + part.picks for first, part in zip(firsts, parts, strict=False)])
    copies = pool.values("entry")
    if "subentry" in parts[0].events[0].event:
        subentry = pool.values("subentry")
        copies = copies * (subentry.max() + 1) + subentry
    return events, copies[events]


def _jobs(loaded: Iterator[tuple[Shuffled, Portion]], step: int, most: int) -> Iterator[Job]:
    begun: list[EventRange] = []  # a batch that spans windows, which only the rest of a resumed epoch has
    for shuffled, portion in loaded:
        batches = [shuffled.order[a:b] for a, b in pairwise(shuffled.offsets[portion.bounds].tolist())]
        unfinished = [batches.pop()] if portion.unfinished else []
        if begun and batches:
            pool = Pool(begun + _copied(shuffled.pool, batches.pop(0)))
            yield Job(pool, [np.arange(len(pool))], step)
            begun, step = [], step + 1
        for events in unfinished:
            begun += _copied(shuffled.pool, events)
        size = max(most // shuffled.swelling, 1)
        for first in range(0, len(batches), size):
            yield Job(
                shuffled.pool, batches[first : first + size], step + first, -(-shuffled.swelling // most)
            )
        step += len(batches)
        del shuffled  # or the window would stay in memory while the next one is awaited


def _copied(pool: Pool, events: Array) -> list[EventRange]:
    return [(pool.take([events])[0], 0, len(events))]


def _augmented(augment: Augment, schedule: Schedule, epoch: int, step: int, batch: Any) -> Any:
    seed = derived(schedule.mixer.seed, AUGMENT, epoch, schedule.rank, step)
    return augment(batch, torch.Generator().manual_seed(seed))
