"""The iterable that a training loop gets."""

import copy
import warnings
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any, Protocol
from weakref import WeakSet

import torch

from jaggraph._batch.assembly import assemble
from jaggraph._errors import DataError
from jaggraph._loader.epoch import Augment, Progress, run_epoch
from jaggraph._loader.pieces import Preparer
from jaggraph._loader.schedule import Schedule, make_schedule
from jaggraph._order.plans import StreamPlan
from jaggraph._scan.catalog import Catalog
from jaggraph._workers import default_workers

STATE_VERSION = 1
__all__ = ["STATE_VERSION", "Augment", "Loader", "check_version"]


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


def check_version(state: Mapping[str, Any]) -> None:
    if state.get("version") != STATE_VERSION:
        raise DataError(
            f"the saved state has format version {state.get('version')}, but this jaggraph reads version "
            f"{STATE_VERSION}. Upgrade jaggraph."
        )


class Loader:
    """Batches of one split. Nothing is read, and no thread starts, before the first batch is asked for."""

    batch_sampler = None  # Lightning looks for it on whatever has a sampler

    def __init__(
        self, catalog: Catalog, split: str, group: str | None, host: Host, augment: Augment | None
    ) -> None:
        catalog.origin(split)
        self._catalog, self._split, self._group, self._host = catalog, split, group, host
        self._augment = augment if split == "train" else None
        self._now = self._next = (0, 0)  # the batch after the last one given, and where `iter` starts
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
        return {"version": STATE_VERSION, "epoch": epoch, "batch": batch, "order": self._terms()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration carry on from a saved position."""
        check_version(state)
        if self._host.position() is None:
            ended = bool(self._changes(state["order"])) and state["batch"] >= len(self)
            self._now = self._next = (state["epoch"] + 1, 0) if ended else (state["epoch"], state["batch"])

    def _terms(self) -> dict[str, Any]:
        """The settings that fix the order, as last used: a Trainer that has stopped reports one rank."""
        return copy.deepcopy((self._made[1] if self._made else self._schedule()).terms)

    def _changes(self, saved: Mapping[str, Any]) -> list[str]:
        """Lists the settings that differ from `saved`, and warns of them."""
        now = self._schedule().terms
        changes = [
            f"{key} ({saved[key]} -> {now[key]})" for key in now if saved.get(key, now[key]) != now[key]
        ]
        if changes:
            warnings.warn(
                f"Changed since the checkpoint: {'; '.join(changes)}. Training carries on from the same "
                "batch number in the new order, so the interrupted epoch may repeat or miss events.",
                stacklevel=1,
            )
        return changes

    def _workers(self) -> int:
        chosen = self._catalog.options.num_workers
        return default_workers(self._host.ranks()[2]) if chosen is None else chosen

    def _schedule(self) -> Schedule:
        split, options, (rank, world, _) = (
            self._catalog.split(self._split),
            self._catalog.options,
            self._host.ranks(),
        )
        if self._made is None or self._made[0] != (split, options, rank, world):
            assemble(split.extractor.blank, split.recipe)  # shows bad padding or edge settings early
            index = self._catalog.index(self._split, self._workers())
            self._made = (
                (split, options, rank, world),
                make_schedule(split, index, options, self._group, rank, world),
            )
        return self._made[1]

    def _epoch(self) -> Generator[Any, None, None]:
        epoch, start = (self._host.position() or self._next) if self._split == "train" else (0, 0)
        steps, self._next = len(self), (epoch + 1, 0)
        # Of this loader's iterators, the one that is executing is this one.
        defer = any(self._host.transfers(each) for each in list(self._running) if each.gi_running)  # type: ignore[attr-defined]
        with closing(self._batches(epoch, start, self._host.device(), defer)) as batches:
            for step, batch in enumerate(batches, start + 1):
                self._now = (epoch, step) if step < steps else (epoch + 1, 0)
                yield batch

    def _batches(
        self, epoch: int, start: int, device: torch.device | None, defer: bool = False
    ) -> Generator[Any, None, None]:
        schedule, fitted = self._schedule(), self._catalog.fitted(self._workers())
        if (
            self._preparer is None
            or self._preparer.schedule is not schedule
            or self._preparer.fitted is not fitted
        ):
            self._preparer, self._idle = Preparer(schedule, fitted), None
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
