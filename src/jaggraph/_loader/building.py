"""The second stage of an epoch: a builder shuffles a window that has been read, and builds some batches."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jaggraph._batch.assembly import Assembly, assemble
from jaggraph._hashing import AUGMENT, derived
from jaggraph._loader.parcels import Parcel, Post
from jaggraph._loader.reading import Part
from jaggraph._loader.schedule import Schedule
from jaggraph._offsets import Array, offsets_of
from jaggraph._order.mixing import Packing, shuffle_window
from jaggraph._order.plans import Window
from jaggraph._prepare.flat import Flat, Pool, concatenated


class BuildTask(NamedTuple):
    """A few batches of one window. Batch `i` is the units `bounds[i]:bounds[i + 1]` of the shuffled window.

    Attributes:
        window_number: Tells the window from the others of this epoch.
        parcels: The first holds the `Window`, and the others its `Part`s.
        step: The first batch's number in the epoch.
        unfinished: Whether its one batch goes on in the builder's next task, as after some resumes.
        ends_window: Whether the window is not needed afterwards.
    """

    window_number: int
    parcels: Sequence[Parcel]
    bounds: list[int]
    step: int
    unfinished: bool = False
    ends_window: bool = False


class _Shuffled(NamedTuple):
    """In a window's shuffled order, unit `i` is the pool's events `order[offsets[i]:offsets[i + 1]]`."""

    window_number: int
    pool: Pool
    order: Array
    offsets: Array


class Builder:
    """One builder of an epoch. Each finds a window's order for itself, since it follows from the seed."""

    def __init__(self, schedule: Schedule, post: Post, epoch: int, assembly: Assembly) -> None:
        self._schedule = schedule
        self._post = post
        self._epoch = epoch
        self._assembly = assembly
        self._latest: _Shuffled | None = None
        self._begun: list[Flat] = []  # the events of an unfinished batch

    def __call__(self, task: BuildTask, put: Callable[[Any], None]) -> None:
        # 1. Window: put its events in order. Nothing is copied yet.
        if self._latest is None or self._latest.window_number != task.window_number:
            self._latest = None
            (window,), *of_readers = (self._post.views(parcel) for parcel in task.parcels)
            parts = [part for of_reader in of_readers for part in of_reader]
            self._latest = _Shuffled(task.window_number, *_shuffled(self._schedule, window, parts))
        _, pool, order, offsets = self._latest
        if task.ends_window:
            self._latest = None

        for step, (start, stop) in enumerate(pairwise(offsets[task.bounds].tolist()), task.step):
            # 2. Copy a batch's events out of the window.
            flat = pool.take(order[start:stop])
            if task.unfinished:
                self._begun.append(flat)
                continue
            if self._begun:
                flat = concatenated([*self._begun, flat])
                self._begun = []

            # 3. Batch: a PyG batch or padded tensors, with its edges, through the user's functions.
            seed = self._seed(step) if self._assembly.functions else 0
            put(assemble(flat, self._schedule.split.program, self._assembly, seed))

    def _seed(self, step: int) -> int:
        """For the random numbers of the user's functions. In evaluation, every epoch has the number 0."""
        return derived(self._schedule.order.seed, AUGMENT, self._epoch, self._schedule.plan.rank, step)


def _shuffled(schedule: Schedule, window: Window, parts: list[Part]) -> tuple[Pool, Array, Array]:
    """The `pool`, `order` and `offsets` of a `_Shuffled`."""
    order = schedule.order
    parts.sort(key=lambda part: part.place)
    pool = Pool(part.flat for part in parts)
    counts = [0] * len(window.spans)
    for (span, _), flat, _, picks in parts:
        counts[span] += len(flat if picks is None else picks)

    # What is shuffled is the pool's events, or if they are drawn by weight, the draws.
    draws = None
    copies = None
    if schedule.weights is not None:
        draws, copies = _draws(pool, parts)

    lengths = None
    if order.bucketed:
        lengths = pool.sizes(order.bucketed)
        lengths = lengths if draws is None else lengths[draws]
    packing = None
    if order.node_budget:
        nodes = np.maximum(pool.sizes(list(schedule.split.recipe.nodes)), 1)
        units = np.concatenate([part.units for part in parts])
        packing = Packing(nodes, units, schedule.shapes.events if schedule.shapes else None)

    batches = shuffle_window(window, order, counts, lengths, packing, copies)
    shuffled = np.concatenate(batches)
    # A unit is one event, or under a budget one of the batches that were packed.
    offsets = (
        np.arange(len(shuffled) + 1) if packing is None else offsets_of(np.array(list(map(len, batches))))
    )
    return pool, shuffled if draws is None else draws[shuffled], offsets


def _draws(pool: Pool, parts: list[Part]) -> tuple[Array, Array]:
    """Each draw's number in the pool, and a number that the draws of one event share."""
    first_events = offsets_of(np.array([len(part.flat) for part in parts]))
    events = np.concatenate([first + part.picks for first, part in zip(first_events, parts, strict=False)])
    ids = pool.values("entry")
    if "subentry" in parts[0].flat.event:
        subentry = pool.values("subentry")
        ids = ids * (subentry.max() + 1) + subentry
    return events, ids[events]
