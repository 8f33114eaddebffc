"""The iterable that a training loop gets."""

import atexit
import copy
import os
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, Protocol
from weakref import WeakSet

import torch

from jaggraph._batch.assembly import assemble
from jaggraph._cache.folder import Cache
from jaggraph._loader.epoch import Augment, Progress, run_epoch
from jaggraph._loader.preparing import Preparer
from jaggraph._loader.reading import even_out
from jaggraph._loader.schedule import Schedule, make_schedule
from jaggraph._loader.state import (
    STATE_VERSION,
    History,
    Layout,
    changes,
    check_version,
    only_layout,
    warn_of,
)
from jaggraph._order.plans import StreamPlan
from jaggraph._order.rest import RestPlan
from jaggraph._scan.catalog import Catalog
from jaggraph._workers import default_workers

_ITERATORS: WeakSet[Generator[Any, None, None]] = WeakSet()


@atexit.register
def _close_iterators() -> None:
    """An iterator that lived on would be closed after the modules that it needs are gone."""
    for iterator in list(_ITERATORS):
        with suppress(ValueError):  # a daemon thread is running it
            iterator.close()


class Host(Protocol):
    """The run that a loader is part of."""

    def ranks(self) -> tuple[int, int, int]:
        """This rank, the world size, and the ranks on this machine."""

    def position(self) -> tuple[int, int] | None:
        """The epoch and batch at which a Trainer is fitting, if one is."""

    def device(self) -> torch.device | None:
        """Where a running Trainer will move the batches, if there is one."""

    def transfers(self, iterator: object) -> bool:
        """Whether a Trainer gives that iterator's batches to the data module's hook, which adds edges."""


class Loader:
    """Batches of one split. Nothing is read, and no thread starts, before the first batch is asked for."""

    batch_sampler = None  # Lightning looks for it on whatever has a sampler

    def __init__(
        self,
        catalog: Catalog,
        split: str,
        group: str | None,
        host: Host,
        augment: Augment | None,
        cache: Cache | None = None,
    ) -> None:
        catalog.origin(split)
        self._catalog, self._split, self._group, self._host = catalog, split, group, host
        self._augment, self._cache = augment if split == "train" else None, cache
        self._now = self._next = (0, 0)  # the batch after the last one given, and where `iter` starts
        self._history = History()
        self._forget()

    def _forget(self) -> None:
        self._made: tuple[Any, Schedule] | None = None
        self._preparer: Preparer | None = None
        self._idle: Progress | None = None
        self._running: WeakSet[Generator[Any, None, None]] = WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {
            k: v for k, v in self.__dict__.items() if k not in ("_made", "_preparer", "_idle", "_running")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget()

    def __repr__(self) -> str:
        return f"<jaggraph loader of {self._split}{f'.{self._group}' if self._group else ''}>"

    def __len__(self) -> int:
        return self._schedule().plan.steps

    def __iter__(self) -> Generator[Any, None, None]:
        iterator = self._epoch()
        self._running.add(iterator)
        _ITERATORS.add(iterator)
        return iterator

    @property
    def sampler(self) -> "Loader":
        """Has `set_epoch`, where loops written for a `DistributedSampler` look for it."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration that epoch. A restored position inside it stays."""
        if epoch != self._next[0]:
            self._now = self._next = (int(epoch), 0)

    def state_dict(self) -> dict[str, Any]:
        """The position, as plain values that are the same on every rank."""
        epoch, batch = self._now
        return {"version": STATE_VERSION, "epoch": epoch, "batch": batch} | self._order_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration carry on from a saved position."""
        check_version(state)
        if self._host.position() is None:
            epoch, start = state["epoch"], state["batch"]
            if self._adopt(state):
                start = self._carry_on(state, epoch, start)
            self._now = self._next = (epoch + 1, 0) if start is None else (epoch, start)

    def _order_state(self) -> dict[str, Any]:
        """The settings that fix the order, as last used: a Trainer that has stopped reports one rank."""
        terms = (self._made[1] if self._made else self._schedule()).terms
        return {"order": copy.deepcopy(terms)} | self._history.saved()

    def _adopt(self, state: Mapping[str, Any]) -> bool:
        """Takes over a saved order. If the settings have changed, says so, and `_carry_on` must follow."""
        self._history = History.of(state)
        terms = self._schedule().terms
        changed = changes(state, terms)
        if changed:
            self._history = History(self._history.order_version)
            if not only_layout(state, changed):
                warn_of(state, terms)
        return bool(changed)

    def _carry_on(self, state: Mapping[str, Any], epoch: int, done: int) -> int | None:
        """The batch to start from, if the saved settings stopped before batch `done`. None ends the epoch."""
        earlier, saved = History.of(state).layouts(epoch), state["order"]
        exact = self._split == "train" and only_layout(state, changes(state, self._schedule().terms))
        if exact and (done or earlier):
            layout = Layout(saved["the world size"], saved["batch_size"], done)
            self._history = replace(self._history, epoch=epoch, earlier=(*earlier, layout))
            done = self._rest()[1]
        return done if done < len(self) else None

    def _rest(self) -> tuple[Schedule, int]:
        """The schedule that finishes an epoch which other layouts began, and its first batch's number."""
        now, earlier = self._schedule(), self._history.earlier
        schedules = [self._make_schedule(0, world, batch_size=size) for world, size, _ in earlier]
        stopped = [(each.plan, layout.stop) for each, layout in zip(schedules, earlier, strict=True)]
        # Under a budget, order version 1 does not tell how many units it leaves out.
        spare = not (now.mixer.legacy and now.mixer.budget)
        plan = RestPlan(schedules[0].plan_of, stopped, now.plan, spare)
        return replace(schedules[0], plan=plan, rank=now.rank, job_batches=now.job_batches), plan.first

    def _workers(self) -> int:
        chosen = self._catalog.options.num_workers
        return default_workers(self._host.ranks()[2]) if chosen is None else chosen

    def _schedule(self) -> Schedule:
        split, (rank, world, _) = self._catalog.split(self._split), self._host.ranks()
        key = (
            split,
            self._catalog.options,
            rank,
            world,
            self._history.order_version,
            self._catalog.drawn_by(self._split, self._workers()),
        )
        if self._made is None or self._made[0] != key:
            assemble(split.blank, split.program)  # shows bad padding or edge settings early
            schedule = self._make_schedule(rank, world)
            if self._split != "train":
                even_out(schedule)
            self._made = key, schedule
        return self._made[1]

    def _make_schedule(self, rank: int, world: int, **other_options: Any) -> Schedule:
        split, index = self._catalog.split(self._split), self._catalog.index(self._split, self._workers())
        options = self._catalog.options.model_copy(update=other_options)
        weights = self._catalog.total_weights(self._split, self._workers())
        return make_schedule(
            split, index, options, self._group, rank, world, self._history.order_version, weights
        )

    def _schedule_from(self, epoch: int, start: int) -> Schedule:
        if self._history.layouts(epoch):
            schedule, first = self._rest()
            if start >= first:
                return schedule
        self._history = History(self._history.order_version)
        return self._schedule()

    def _epoch(self) -> Generator[Any, None, None]:
        epoch, start = (self._host.position() or self._next) if self._split == "train" else (0, 0)
        steps, process, self._next = len(self), os.getpid(), (epoch + 1, 0)
        # Of this loader's iterators, the one that is executing is this one.
        defer = any(self._host.transfers(each) for each in list(self._running) if each.gi_running)  # type: ignore[attr-defined]
        with closing(self._batches(epoch, start, self._host.device(), defer)) as batches:
            for step, batch in enumerate(batches, start + 1):
                self._now = (epoch, step) if step < steps else (epoch + 1, 0)
                yield batch
                if os.getpid() != process:
                    raise RuntimeError(
                        "this iterator was started before the process forked, and its threads and files "
                        "belong to the parent. Call iter(loader) again in the child."
                    )

    def _batches(
        self, epoch: int, start: int, device: torch.device | None, defer: bool = False
    ) -> Generator[Any, None, None]:
        schedule, fitted = self._schedule_from(epoch, start), self._catalog.fitted(self._workers())
        if (
            self._preparer is None
            or self._preparer.schedule is not schedule
            or self._preparer.fitted is not fitted
        ):
            self._preparer, self._idle = Preparer(schedule, fitted, self._cache, bool(self._augment)), None
        progress, self._idle = self._idle or Progress(self._preparer), None
        gpu = device or (
            torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
        )
        batches = run_epoch(progress, epoch, start, self._workers(), self._augment, defer, gpu)
        with closing(batches):
            for step, batch in enumerate(batches, start + 1):
                if step == schedule.plan.steps and isinstance(schedule.plan, StreamPlan):
                    self._idle = progress
                yield batch

    def _close(self) -> None:
        """Ends every iteration that is under way, and closes the files."""
        for iterator in list(self._running):
            iterator.close()
        self._idle = None
