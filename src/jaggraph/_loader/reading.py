"""The first stage of an epoch: a reader reads its segments of a window, joins them, and prepares them."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, groupby
from threading import Event
from typing import NamedTuple

import numpy as np

from jaggraph._dataset.reader import check_unchanged
from jaggraph._files.remote import reading
from jaggraph._loader.cache import CacheWriter, Written
from jaggraph._loader.open_row_group import OpenRowGroup
from jaggraph._loader.preparing import Preparation
from jaggraph._loader.schedule import Schedule
from jaggraph._offsets import Array
from jaggraph._order.lanes import MOST_LANES
from jaggraph._order.plans import PassPlan, Span
from jaggraph._order.segments import Locator, Segment
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.program import Fitted


class ReadTask(NamedTuple):
    """A reader's part of one window. `lanes` are all that the window reads, by any reader."""

    segments: list[Segment]
    lanes: frozenset[int]
    epoch: int


class Part(NamedTuple):
    """Some events of a window.

    Attributes:
        place: That of their segment.
        units: Under a node budget, each event's unit, numbered through the window.
        picks: If events are drawn by weight, each draw's event in `flat`.
    """

    place: tuple[int, int]
    flat: Flat
    units: Array | None
    picks: Array | None


class ReadReport(NamedTuple):
    """`growth` says how many times the size of the events their draws have, if large ones are drawn often."""

    growth: float
    written: Written


class WindowReader:
    """One reader. It keeps its row groups open between windows, so that each row is decoded once.

    Setting `cancel` ends a read that is under way on another thread.
    It prepares `chunk_share` of a chunk at a time.
    """

    def __init__(self, preparation: Preparation, cancel: Event, chunk_share: float = 1) -> None:
        self._preparation = preparation
        self._cancel = cancel
        self._chunk_share = chunk_share
        self._writer = CacheWriter(preparation.cache)
        self._open: dict[int, OpenRowGroup] = {}  # by lane
        self._epoch: int | None = None
        self._unchanged: set[int] = set()  # the files that were found unchanged in this epoch

    def __call__(self, task: ReadTask, put: Callable[[Part], None]) -> ReadReport:
        schedule = self._preparation.schedule
        if task.epoch != self._epoch:
            self._epoch = task.epoch
            self._unchanged = set()
        self._close_what_is_left(task)

        growth = _Growth(schedule)
        with reading(self._cancel, hold_open=len(schedule.lanes) <= MOST_LANES):
            # Segments are prepared together if they are of one pass, and no lane has to go back for them.
            for (_, pass_number), segments in groupby(sorted(task.segments, key=_turn), _turn):
                row_groups = {segment.row_group: self._opened(segment) for segment in segments}
                for part in self._read(row_groups, self._preparation.salt(pass_number)):
                    growth.add(part)
                    put(part)
        return ReadReport(growth.factor(), self._writer.report())

    def _read(self, unfinished: dict[int, OpenRowGroup], salt: int | None) -> Iterator[Part]:
        """The wanted events of some row groups, which are given by number."""
        preparation = self._preparation
        while unfinished:
            # 1. The events that need no decoding.
            for row_group in unfinished.values():
                yield from self._parts(row_group)
                while row_group.load():
                    self._check_unchanged(row_group.segment)
                    yield from self._parts(row_group)

            # 2. Read the rows of all row groups, join them, and prepare them.
            pieces = chain.from_iterable(row_group.read() for row_group in unfinished.values())
            split = preparation.schedule.split
            backlogs = {number: row_group.backlog for number, row_group in unfinished.items()}
            flats = split.prepare(
                pieces, preparation.program, preparation.fitted, salt, self._chunk_share, backlogs
            )
            for number, flat in flats:
                unfinished[number].receive(flat)
                yield from self._parts(unfinished[number])

            # 3. A cut may have left too few events, or they are in a backlog. Such row groups go round again.
            for number, row_group in list(unfinished.items()):
                if row_group.is_done():
                    row_group.finish_segment()
                    del unfinished[number]

    def _parts(self, row_group: OpenRowGroup) -> Iterator[Part]:
        segment = row_group.segment
        is_packed = self._preparation.schedule.order.node_budget
        for events in row_group.take():
            units = events.units + segment.shift if is_packed else None
            yield Part(segment.place, events.flat, units, events.picks)

    def _opened(self, segment: Segment) -> OpenRowGroup:
        """The row group of a segment, which from here on is its lane's open one."""
        preparation = self._preparation
        is_in_memory = segment.row_group in preparation.in_memory
        has_side_table = bool(preparation.schedule.split.dataset.reader(segment.row_group).inputs)
        if is_in_memory or has_side_table:
            self._check_unchanged(segment)

        earlier = self._open.pop(segment.lane, None)
        if earlier is not None and earlier.can_give(segment):
            row_group = earlier
            row_group.want(segment)
        else:
            if earlier is not None:
                earlier.close()
            entries = None if is_in_memory else preparation.entries(segment.row_group, self._writer)
            row_group = OpenRowGroup(preparation, segment, entries, self._chunk_share)
        if segment.stop < segment.units:
            self._open[segment.lane] = row_group
        return row_group

    def _check_unchanged(self, segment: Segment) -> None:
        """Decoding notices a change by itself. This is for what comes from memory or from the cache."""
        dataset = self._preparation.schedule.split.dataset
        check_unchanged(dataset.reader(segment.row_group), self._unchanged)

    def _close_what_is_left(self, task: ReadTask) -> None:
        """Closes the row groups of the lanes that have gone on with other readers."""
        for lane in task.lanes - {segment.lane for segment in task.segments}:
            if lane in self._open:
                self._open.pop(lane).close()

    def close(self) -> None:
        while self._open:
            _, row_group = self._open.popitem()
            row_group.close()


def _turn(segment: Segment) -> tuple[int, int]:
    return segment.visit, segment.pass_number


class _Growth:
    """Compares the mean size of the draws with that of the events that they are drawn from."""

    def __init__(self, schedule: Schedule) -> None:
        self._collections = dict.fromkeys(schedule.split.recipe.nodes)
        self._of_events: list[Array] = []
        self._of_draws: list[Array] = []

    def add(self, part: Part) -> None:
        if part.picks is not None:
            sizes = part.flat.node_counts(self._collections) + 1
            self._of_events.append(sizes)
            self._of_draws.append(sizes[part.picks])

    def factor(self) -> float:
        if not self._of_draws:
            return 1
        return float(np.concatenate(self._of_draws).mean() / np.concatenate(self._of_events).mean())


def even_out(schedule: Schedule) -> None:
    """Under a budget, gives an evaluating rank that is one batch short another, if its events allow it.

    A sharded model hangs unless all ranks take equally many steps. The index does not tell whether this
    rank has a unit of several events, so this reads until it finds one, which is nearly always at once.
    """
    plan = schedule.plan
    index = schedule.index
    if not isinstance(plan, PassPlan) or (index.events == index.units).all():
        return
    own_units = plan.units_if_short()
    if not own_units:
        return

    counting = schedule.split.program.counting(schedule.split.recipe.nodes)
    nothing_retained = replace(schedule, retained=np.zeros_like(schedule.retained))
    locator = Locator(schedule.lanes, index, None, schedule.order)
    with closing(WindowReader(Preparation(nothing_retained, Fitted(), program=counting), Event())) as reader:
        start = own_units.start
        while start < own_units.stop:
            stop = min(2 * start - own_units.start + 1, own_units.stop)  # twice as many each time
            segments = list(locator.segments([Span(0, 0, 0, start, stop)]))
            parts: list[Part] = []
            reader(ReadTask(segments, frozenset(), epoch=0), parts.append)
            events_in_unit = np.bincount(np.concatenate([part.units for part in parts]))
            if events_in_unit.max() > 1:
                plan.divide(start + int(np.argmax(events_in_unit > 1)))
                return
            start = stop
