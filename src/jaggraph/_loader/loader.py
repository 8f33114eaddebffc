"""The iterable that a training loop gets."""

import atexit
import copy
import os
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from inspect import GEN_RUNNING, getgeneratorstate
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch
from torch.utils.data import SequentialSampler

from jaggraph._batch.assembly import assemble
from jaggraph._batch.outline import Outline, Outlined, Outlining
from jaggraph._batch.single_events import EventList
from jaggraph._dataset.reader import files_behind
from jaggraph._loader.cache import Cache
from jaggraph._loader.crew import Crew
from jaggraph._loader.preparing import Preparation
from jaggraph._loader.reading import even_out
from jaggraph._loader.resuming import EarlierRun, Resumed, cannot_resume, hands_over, resumed
from jaggraph._loader.schedule import Schedule, make_schedule
from jaggraph._loader.sorted_rows import sorted_row_groups
from jaggraph._order.settings import OrderSettings
from jaggraph._order.stream import StreamPlan
from jaggraph._settings.options import Options
from jaggraph._settings.user_functions import BatchFunctions
from jaggraph._splits.catalog import Catalog
from jaggraph._state import STATE_VERSION, LoaderState, OrderState, loader_state
from jaggraph._workers import Team, default_workers, usable_cores

# What `Loader._forget` sets
_FORGOTTEN = (
    "_last_schedule",
    "_schedule_key",
    "_last_resumed",
    "_resumed_key",
    "_crew",
    "_iterators",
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


class Position(NamedTuple):
    epoch: int
    batch: int


class _Sampler(SequentialSampler):
    """Has `set_epoch`, where loops that were written for a `DistributedSampler` look for it.

    It chooses nothing. But under `overfit_batches`, Lightning tries to rebuild a loader with any other kind.
    """

    def __init__(self, loader: "Loader") -> None:
        super().__init__(loader.dataset)
        self.set_epoch = loader.set_epoch


class Loader:
    """Batches of one split. Nothing is read, and no worker starts, before the first batch is asked for.

    Attributes:
        dataset: The split's events in file order, unaugmented.
    """

    batch_sampler = None  # Lightning looks for it on whatever has a sampler

    def __init__(
        self,
        catalog: Catalog,
        split: str,
        group: str | None,
        host: Host,
        functions: BatchFunctions,
        cache: Cache | None = None,
    ) -> None:
        catalog.origin(split)  # raises if there is no such split
        self._catalog = catalog
        self._name = split
        self._group = group
        self._host = host
        self._is_training = split == "train"
        self._functions = functions
        self._cache = cache
        # A method here would make a cycle, and a loader that is dropped would keep its workers for a while.
        self._alone = partial(_alone, catalog, host)
        self.dataset = EventList(catalog, split, group, functions.graph_transform, self._alone)

        # While a writer of predictions listens: what it asks for, and the outline of the latest batch
        self._outlining: Outlining | None = None
        self._outline: Outline | None = None

        self._reached = Position(0, 0)  # the batch after the last one that was given
        self._next = Position(0, 0)  # where the next iteration starts
        self._earlier_runs: list[EarlierRun] = []  # that began the epoch or stream that this one carries on
        self._cut_short = False  # whether an epoch was left unfinished, as by `limit_train_batches`
        self._forget()

    def _forget(self) -> None:
        """Drops all that is made when it is needed, and that cannot go to another process."""
        self._last_schedule: Schedule | None = None
        self._schedule_key: Any = None  # what that was made from
        self._last_resumed: Resumed | None = None
        self._resumed_key: Any = None
        self._crew: Crew | None = None
        self._iterators: WeakSet[Generator[Any, None, None]] = WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in _FORGOTTEN}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget()

    def __repr__(self) -> str:
        name = f"{self._name}.{self._group}" if self._group else self._name
        return f"<jaggraph loader of {name}>"

    def __len__(self) -> int:
        return self._schedule().plan.steps

    def __iter__(self) -> Generator[Any, None, None]:
        iterator = self._epoch()
        self._iterators.add(iterator)
        _ITERATORS.add(iterator)
        return iterator

    @property
    def batch_size(self) -> int | None:
        """Events per batch on each rank, or `None` under a node budget."""
        return self._catalog.options.batch_size_of(self._name)

    @property
    def sampler(self) -> _Sampler:
        return _Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration that epoch. A restored position inside it stays."""
        if epoch != self._next.epoch:
            self._reached = self._next = Position(int(epoch), 0)

    # Saving and resuming

    def state_dict(self) -> dict[str, Any]:
        """The position, as plain values that are the same on every rank."""
        state = LoaderState(version=STATE_VERSION, epoch=self._reached.epoch, batch=self._reached.batch)
        if self._catalog.split(self._name).share is not None:
            state["held_out"] = self._catalog.held_out_state(trained=self._is_training)
        return {**state, **self._order_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration carry on from a saved position."""
        saved = loader_state(state)
        if self._host.position() is not None:
            return  # A Trainer is fitting, and its counters are the position.
        if "held_out" in saved and self._catalog.origin(self._name) == "train":
            self._catalog.restore_held_out(saved["held_out"])
        epoch = saved["epoch"]
        start = self._carry_on(saved, epoch, saved["batch"])
        self._reached = self._next = Position(epoch + 1, 0) if start is None else Position(epoch, start)

    def _order_state(self) -> OrderState:
        """The settings that fix the order, as last used: a Trainer that has stopped reports one rank."""
        order = (self._last_schedule or self._schedule()).order
        return copy.deepcopy(
            OrderState(order=order.saved(), layouts=[run.saved() for run in self._earlier_runs])
        )

    def _carry_on(self, state: OrderState, epoch: int, done: int, cut_short: bool = False) -> int | None:
        """The batch to start from, if the saved run stopped before batch `done`. `None` ends the epoch."""
        if not self._is_training:
            return 0
        if "seed" in state["order"]:
            self._host.use_seed(state["order"]["seed"])
        self._cut_short = cut_short or state["order"].get("cut_short", False)
        self._earlier_runs = []
        now = self._schedule()
        saved = now.order.with_saved(state["order"])

        if changes := saved.breaking_changes(now.order):
            if done == 0:
                return 0
            if self._catalog.options.if_changed == "raise":
                raise cannot_resume(changes)
            return None

        # A stream remembers all the runs that it went through, and an epoch only those that worked on it.
        runs = [EarlierRun.from_saved(layout, now.order) for layout in state["layouts"]]
        if not hands_over(now, [*(run.order for run in runs), saved]):
            runs = [run for run in runs if run.epoch == epoch]
        self._earlier_runs = runs

        is_under_way = done > 0 or bool(runs) or (epoch > 0 and isinstance(now.plan, StreamPlan))
        if saved != now.order and is_under_way:
            self._earlier_runs = [*runs, EarlierRun(saved, epoch, done)]
            done = self._resumed().steps.start - epoch * len(self)
        return done if done < len(self) else None

    def _notice_cut(self, epoch: int) -> None:
        """Once an epoch has been cut short, the later ones start at other places in the row groups.

        That decodes some rows twice, so a run whose epochs are whole does without.
        """
        left_unfinished = self._reached.epoch == epoch - 1 and self._reached.batch > 0
        if epoch == 0:
            self._cut_short = False
        elif not self._cut_short and (left_unfinished or self._host.cuts_short(len(self))):
            self._carry_on(self._order_state(), epoch, 0, cut_short=True)

    # The schedule

    def _seed(self) -> int:
        given = self._catalog.options.seed
        if given is not None:
            return given
        return self._host.seed() if self._is_training else 0

    def _schedule(self) -> Schedule:
        """The schedule of a whole epoch. It is made again if anything that it depends on has changed."""
        split = self._catalog.split(self._name)
        rank, world, _ = self._host.ranks()
        drawn_by = self._catalog.statistics.drawn_by(self._name, self._alone().workers)
        key = (split, self._catalog.options, self._seed(), rank, world, drawn_by, self._cut_short)
        if self._last_schedule is not None and self._schedule_key == key:
            return self._last_schedule

        assemble(split.empty, split.program)  # shows bad padding or edge settings early
        run = OrderSettings(world=world, seed=self._seed(), cut_short=self._cut_short)
        schedule = self._make_schedule(self._catalog.options, rank, run)
        if self._is_training:
            spread = sorted_row_groups(schedule, self._alone().workers)
            schedule = replace(schedule, order=replace(schedule.order, spread=spread))
        else:
            even_out(schedule)
        self._last_schedule = schedule
        self._schedule_key = key
        return schedule

    def _make_schedule(self, options: Options, rank: int, run: OrderSettings) -> Schedule:
        split = self._catalog.split(self._name)
        index = self._catalog.index(self._name, self._alone())
        weights = self._catalog.statistics.total_weights(self._name, self._alone())
        on_each_graph = self._functions.run_on_each_graph
        return make_schedule(split, index, weights, options, self._group, rank, run, on_each_graph)

    def _resumed(self) -> Resumed:
        """The schedule that carries on from the earlier runs."""

        def schedule_of(order: OrderSettings) -> Schedule:
            changes = {name: getattr(order, name) for name in ("batch_size", "drop_last", "shuffle_buffer")}
            options = self._catalog.options.model_copy(update=changes)
            return self._make_schedule(options, 0, replace(order, seed=self._seed()))

        now = self._schedule()
        key = (self._schedule_key, list(self._earlier_runs))
        if self._last_resumed is None or self._resumed_key != key:
            self._last_resumed = resumed(now, self._earlier_runs, schedule_of)
            self._resumed_key = key
        return self._last_resumed

    def _schedule_from(self, epoch: int, start: int) -> Schedule:
        if self._earlier_runs:
            schedule, steps = self._resumed()
            if epoch * len(self) + start in steps:
                return schedule
        self._earlier_runs = []
        return self._schedule()

    # Iterating

    def _epoch(self) -> Generator[Any, None, None]:
        epoch, start = 0, 0
        if self._is_training:
            if self._catalog.options.seed is None:
                self._host.fix_seed(self._catalog.split("train").description)
            epoch, start = self._host.position() or self._next
        steps = len(self)
        self._next = Position(epoch + 1, 0)
        if start >= steps:
            return
        if self._is_training and start == 0:
            self._notice_cut(epoch)

        defer = self._is_moved_by_our_hook()
        process = os.getpid()
        crew = self._crew_for(epoch, start)
        with closing(crew.batches(epoch, start, defer, self._outlining, self._cuda_device())) as batches:
            for done, batch in enumerate(batches, start + 1):
                if isinstance(batch, Outlined):
                    self._outline = batch.outline
                    batch = batch.batch
                self._reached = Position(epoch, done) if done < steps else Position(epoch + 1, 0)
                yield self._host.skipping_cast(batch) if defer else batch
                if os.getpid() != process:
                    raise RuntimeError(
                        "this iterator was started before the process forked, and its workers and files "
                        "belong to the parent. Call iter(loader) again in the child."
                    )

    def _is_moved_by_our_hook(self) -> bool:
        """Whether a Trainer passes the running iterator's batches through `transfer_batch_to_device`.

        That hook then builds the `on_device` edges, and casts the batch. This is not asked within `_epoch`,
        because a generator that held on to itself would keep its workers after a `break`.
        """
        running = [iterator for iterator in self._iterators if getgeneratorstate(iterator) == GEN_RUNNING]
        return any(map(self._host.transfers, running))

    def _cuda_device(self) -> torch.device | None:
        """The GPU that the batches will go to, if any."""
        device = self._host.device()
        if device is None and torch.cuda.is_initialized():
            return torch.device("cuda", torch.cuda.current_device())
        return device if device is not None and device.type == "cuda" else None

    def _crew_for(self, epoch: int, start: int, is_one_batch: bool = False) -> Crew:
        """The last epoch's, with the events that it keeps in memory, unless something has changed."""
        schedule = self._schedule_from(epoch, start)
        workers = self._alone().workers
        fitted = self._catalog.statistics.fitted(workers, predicting=self._name == "predict")
        if self._crew is not None:
            if self._crew.preparation.schedule is schedule and self._crew.preparation.fitted is fitted:
                return self._crew
            self._crew.close()

        prefers_fork = not is_one_batch
        if self._catalog.options.num_workers is None and usable_cores() == 1:
            # Nothing can run beside the training step. A thread can still do the waiting for a server.
            prefers_fork = False
            files = files_behind(schedule.split.dataset.readers)
            workers = 0 if all(reader.file.local for reader in files) else 1
        preparation = Preparation(schedule, fitted, self._cache, augmented=bool(self._functions.augment))
        self._crew = Crew(preparation, self._functions, workers, prefers_fork)
        return self._crew

    def _first_batch(self) -> Any:
        with closing(self._crew_for(0, 0, is_one_batch=True).batches(0, 0)) as batches:
            return next(batches)

    def _close(self) -> None:
        """Ends every iteration that is under way, and closes the files."""
        for iterator in list(self._iterators):
            iterator.close()
        if self._crew is not None:
            self._crew.close()


def _alone(catalog: Catalog, host: Host) -> Team:
    """For scans outside a Trainer's hooks, which the other ranks may not be running."""
    return Team(workers=workers_of(catalog.options, host))


def workers_of(options: Options, host: Host) -> int:
    """`num_workers`, or by default this rank's share of the cores."""
    if options.num_workers is not None:
        return options.num_workers
    _, _, local_ranks = host.ranks()
    return default_workers(local_ranks)
