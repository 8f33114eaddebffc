"""The iterable that a training loop gets."""

import atexit
import copy
import os
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch

from jaggraph._batch.assembly import assemble
from jaggraph._errors import DataError
from jaggraph._loader.cache import Cache
from jaggraph._loader.epoch import Augment, Progress, run_epoch
from jaggraph._loader.preparing import Preparer
from jaggraph._loader.reading import even_out
from jaggraph._loader.schedule import Schedule, make_schedule
from jaggraph._loader.sorted_rows import sorted_row_groups
from jaggraph._order.plans import Rules
from jaggraph._order.rest import RestPlan
from jaggraph._order.stream import StreamPlan
from jaggraph._splits.catalog import Catalog
from jaggraph._state import (
    ORDER_VERSION,
    SPREAD_TERM,
    STATE_VERSION,
    is_handed_over,
    loader_state,
    rules_of,
    tells_spare,
)
from jaggraph._workers import default_workers

# The terms of the order that can change with no event repeated, by the fields of a `Layout`.
_LAYOUT = {
    "world": "the world size",
    "batch_size": "batch_size",
    "shuffle_buffer": "shuffle_buffer",
    "order_version": "the order version",
    "cut_short": "cut short",
    "spread": SPREAD_TERM,
}


class Layout(NamedTuple):
    """How earlier ranks divided the events among them, until they stopped before batch `stop` of `epoch`."""

    world: int
    batch_size: int | None
    shuffle_buffer: int | None
    order_version: int
    cut_short: bool
    spread: list[int]
    epoch: int
    stop: int

    @classmethod
    def of(cls, terms: Mapping[str, Any], epoch: int, stop: int) -> "Layout":
        return cls(**{field: terms[term] for field, term in _LAYOUT.items()}, epoch=epoch, stop=stop)


def breaking_changes(saved: Mapping[str, Any], terms: Mapping[str, Any]) -> list[str]:
    """The terms that have changed so that the events which remain of an epoch cannot be found."""
    changed = [key for key in terms if saved[key] != terms[key] and key not in _LAYOUT.values()]
    return changed + ["shuffle_buffer"] * (bool(saved["shuffle_buffer"]) != bool(terms["shuffle_buffer"]))


def cannot_resume(saved: Mapping[str, Any], terms: Mapping[str, Any]) -> DataError:
    named = "; ".join(f"{key} ({saved[key]} -> {terms[key]})" for key in breaking_changes(saved, terms))
    return DataError(
        f"the checkpoint is from the middle of an epoch, and these have changed since: {named}. The rest of "
        'that epoch would repeat or miss events. Undo the change, or pass if_changed="new_epoch" to '
        "EventDataModule (in jaggraph-train, data.if_changed=new_epoch) to skip to the next epoch."
    )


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

    def seed(self) -> int:
        """The seed of a data module that was given none."""

    def fix_seed(self, files: str) -> None:
        """Training begins on those `files`: from here on, `seed` stays, and is the same on all ranks."""

    def use_seed(self, seed: int) -> None:
        """Makes that the seed of a data module that was given none."""

    def position(self) -> tuple[int, int] | None:
        """The epoch and batch at which a Trainer is fitting, if one is."""

    def cuts_short(self, steps: int) -> bool:
        """Whether a fitting Trainer takes fewer than that many batches in an epoch."""

    def device(self) -> torch.device | None:
        """Where a running Trainer will move the batches, if there is one."""

    def transfers(self, iterator: object) -> bool:
        """Whether a Trainer gives that iterator's batches to the data module's hook, which adds edges."""

    def skipping_cast(self, batch: Any) -> Any:
        """The batch, such that the Trainer leaves it to that hook to cast it."""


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
        self._earlier: list[Layout] = []  # those that began the epoch or stream that this loader carries on
        self._cut_short = False  # whether an epoch was left unfinished, as by `limit_train_batches`
        self._forget()

    def _forget(self) -> None:
        self._made: tuple[Any, Schedule] | None = None
        self._resumed: tuple[Any, tuple[Schedule, range]] | None = None
        self._preparer: Preparer | None = None
        self._idle: Progress | None = None
        self._running: WeakSet[Generator[Any, None, None]] = WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        made = ("_made", "_resumed", "_preparer", "_idle", "_running")
        return {key: value for key, value in self.__dict__.items() if key not in made}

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
        state = {"version": STATE_VERSION, "epoch": epoch, "batch": batch} | self._order_state()
        shared = self._catalog.split(self._split).share is not None
        return state | ({"held_out": self._catalog.held_out_state(self._split == "train")} if shared else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration carry on from a saved position."""
        state = loader_state(state)
        if self._host.position() is None:
            if "held_out" in state and self._catalog.origin(self._split) == "train":
                self._catalog.restore_held_out(state["held_out"])
            epoch, start = state["epoch"], self._carry_on(state, state["epoch"], state["batch"])
            self._now = self._next = (epoch + 1, 0) if start is None else (epoch, start)

    def _order_state(self) -> dict[str, Any]:
        """The settings that fix the order, as last used: a Trainer that has stopped reports one rank."""
        terms = (self._made[1] if self._made else self._schedule()).terms
        return {"order": copy.deepcopy(terms), "layouts": [layout._asdict() for layout in self._earlier]}

    def _carry_on(
        self, state: Mapping[str, Any], epoch: int, done: int, cut_short: bool = False
    ) -> int | None:
        """The batch to start from, if the saved run stopped before batch `done`. None ends the epoch."""
        if self._split != "train":
            return 0
        if "seed" in state["order"]:
            self._host.use_seed(state["order"]["seed"])
        self._cut_short = cut_short or state["order"].get("cut short", False)
        schedule = self._schedule()
        terms, earlier = schedule.terms, [Layout(**each) for each in state["layouts"]]
        saved, self._earlier = terms | state["order"], []
        endless = isinstance(schedule.plan, StreamPlan) and is_handed_over(
            [*(each.order_version for each in earlier), saved["the order version"]]
        )
        earlier = [layout for layout in earlier if endless or layout.epoch == epoch]
        if breaking_changes(saved, terms):
            if done and self._catalog.options.if_changed == "raise":
                raise cannot_resume(saved, terms)
            return None if done else 0
        self._earlier = earlier
        if saved != terms and (done or earlier or (epoch and isinstance(schedule.plan, StreamPlan))):
            self._earlier = [*earlier, Layout.of(saved, epoch, done)]
            done = self._rest()[1].start - epoch * len(self)
        return done if done < len(self) else None

    def _rest(self) -> tuple[Schedule, range]:
        """The schedule that carries on from the earlier layouts, and its batches, counted over all epochs."""
        now, earlier = self._schedule(), self._earlier
        if self._resumed is not None and self._resumed[0][0] is now and self._resumed[0][1] == earlier:
            return self._resumed[1]
        schedules = [self._make_schedule(0, layout.world, layout) for layout in earlier]
        plans: list[Any] = [each.plan for each in (*schedules, now)]
        versions = [*(layout.order_version for layout in earlier), ORDER_VERSION]
        if isinstance(now.plan, StreamPlan) and is_handed_over(versions):
            plan = plans[0]
            for layout, later in zip(earlier, plans[1:], strict=True):
                plan = plan.handed_to(later, layout.epoch, layout.stop)
            batches = range(plan.handover.step, 2**62)
        else:
            # The same ranks keep their batches.
            same = len({(plan.pace.world, plan.pace.batch) for plan in plans[:2]}) == 1
            spare = not same and tells_spare(versions[0], now.mixer.budget)
            stopped = [(plan, layout.stop) for plan, layout in zip(plans, earlier, strict=False)]
            plan = RestPlan(schedules[0].plan_of, stopped, now.plan, spare)
            batches = range(earlier[0].epoch * plan.steps + plan.first, (earlier[0].epoch + 1) * plan.steps)
        # The windows are of the lanes that the first ranks read, in the order in which they read them.
        schedule = replace(now, plan=plan, lanes=schedules[0].lanes, spread=frozenset(earlier[0].spread))
        self._resumed = (now, list(earlier)), (schedule, batches)
        return schedule, batches

    def _workers(self) -> int:
        chosen = self._catalog.options.num_workers
        return default_workers(self._host.ranks()[2]) if chosen is None else chosen

    def _seed(self) -> int:
        given = self._catalog.options.seed
        return self._host.seed() if given is None and self._split == "train" else given or 0

    def _schedule(self) -> Schedule:
        split, (rank, world, _) = self._catalog.split(self._split), self._host.ranks()
        drawn_by = self._catalog.drawn_by(self._split, self._workers())
        key = split, self._catalog.options, self._seed(), rank, world, drawn_by, self._cut_short
        if self._made is None or self._made[0] != key:
            assemble(split.blank, split.program)  # shows bad padding or edge settings early
            schedule = self._make_schedule(rank, world)
            if self._split == "train":
                spread = sorted_row_groups(schedule, self._workers())
                terms = schedule.terms | {SPREAD_TERM: spread}
                schedule = replace(schedule, spread=frozenset(spread), terms=terms)
            else:
                even_out(schedule)
            self._made = key, schedule
        return self._made[1]

    def _make_schedule(self, rank: int, world: int, earlier: Layout | None = None) -> Schedule:
        split, index = self._catalog.split(self._split), self._catalog.index(self._split, self._workers())
        options, rules = self._catalog.options, Rules(self._seed(), self._cut_short)
        if earlier:
            changes = {"batch_size": earlier.batch_size, "shuffle_buffer": earlier.shuffle_buffer}
            options = options.model_copy(update=changes)
            rules = rules_of(earlier.order_version, rules.seed, earlier.cut_short)
        weights = self._catalog.total_weights(self._split, self._workers())
        return make_schedule(split, index, options, self._group, rank, world, rules, weights)

    def _notice_cut(self, epoch: int) -> None:
        """Once an epoch has been cut short, the later ones start at other places in the row groups.

        That decodes some rows twice, so a run whose epochs are whole does without.
        """
        left_unfinished = self._now[0] == epoch - 1 and self._now[1] > 0
        if not epoch:
            self._cut_short = False
        elif not self._cut_short and (left_unfinished or self._host.cuts_short(len(self))):
            self._carry_on(self._order_state(), epoch, 0, cut_short=True)

    def _schedule_from(self, epoch: int, start: int) -> Schedule:
        if self._earlier:
            schedule, batches = self._rest()
            if epoch * len(self) + start in batches:
                return schedule
        self._earlier = []
        return self._schedule()

    def _epoch(self) -> Generator[Any, None, None]:
        if self._split == "train" and self._catalog.options.seed is None:
            self._host.fix_seed(self._catalog.split("train").describe())
        epoch, start = (self._host.position() or self._next) if self._split == "train" else (0, 0)
        steps, process, self._next = len(self), os.getpid(), (epoch + 1, 0)
        if start >= steps:
            return
        if self._split == "train" and not start:
            self._notice_cut(epoch)
        # Of this loader's iterators, the one that is executing is this one.
        defer = any(self._host.transfers(each) for each in list(self._running) if each.gi_running)  # type: ignore[attr-defined]
        with closing(self._batches(epoch, start, self._host.device(), defer)) as batches:
            for step, batch in enumerate(batches, start + 1):
                self._now = (epoch, step) if step < steps else (epoch + 1, 0)
                yield self._host.skipping_cast(batch) if defer else batch
                if os.getpid() != process:
                    raise RuntimeError(
                        "this iterator was started before the process forked, and its threads and files "
                        "belong to the parent. Call iter(loader) again in the child."
                    )

    def _batches(
        self, epoch: int, start: int, device: torch.device | None, defer: bool = False
    ) -> Generator[Any, None, None]:
        schedule = self._schedule_from(epoch, start)
        fitted = self._catalog.fitted(self._workers(), predicting=self._split == "predict")
        if (
            self._preparer is None
            or self._preparer.schedule is not schedule
            or self._preparer.fitted is not fitted
        ):
            self._preparer, self._idle = Preparer(schedule, fitted, self._cache, bool(self._augment)), None
        self._preparer.start_epoch()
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
