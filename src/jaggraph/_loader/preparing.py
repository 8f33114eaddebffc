"""Decodes row groups into tensors, and checks them against the index."""

import math
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from threading import Event
from typing import NamedTuple

import numpy as np

from jaggraph._errors import DataError
from jaggraph._loader.schedule import Schedule
from jaggraph._order.hashing import NODES, derived
from jaggraph._order.lanes import MOST_LANES
from jaggraph._order.packing import capacity, next_fit
from jaggraph._prepare.fitted import Fitted
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.steps import node_counts, tensors
from jaggraph._read.column import Array


class Prepared(NamedTuple):
    """Events, and the unit of each within its row group; -1 is a unit that began in an earlier one."""

    flat: Flat
    units: Array


class Preparer:
    """Decodes row groups into tensors. Small datasets are kept in memory, so later epochs skip this."""

    def __init__(self, schedule: Schedule, fitted: Fitted) -> None:
        self.schedule, self.fitted = schedule, fitted
        self._kept: dict[int, list[Prepared]] = {}

    def chunks(self, number: int, skip: int, until: int, turn: int, stop: Event) -> Iterator[Prepared]:
        """Row group `number` in pass `turn`. Chunks that end before unit `skip` may be left out.

        If unit `until` is inside it, a chunk ends about there, so that a resume decodes no more than it must.
        """
        schedule = self.schedule
        rows, total = int(schedule.chunk_rows[number]), int(schedule.split.dataset.rows[number])
        if schedule.retained[number]:
            if number not in self._kept:
                self._kept[number] = list(self._read(number, rows, -1, turn, stop))
            return iter(self._kept[number])
        if 0 < until < schedule.index.units[number]:
            needed = max(until * total // int(schedule.index.units[number]), total // 64, 1)
            rows = math.ceil(needed / math.ceil(needed / rows))
        return self._read(number, rows, skip, turn, stop)

    def _read(self, number: int, rows: int, skip: int, turn: int, stop: Event) -> Iterator[Prepared]:
        schedule = self.schedule
        split, index, budget = schedule.split, schedule.index, schedule.mixer.budget
        training, program = split.name == "train", split.program
        salt = derived(schedule.mixer.seed, NODES, turn) if training else 0
        hold = len(schedule.lanes) <= MOST_LANES
        fill, events, units = int(index.carry[number]), 0, 0
        with closing(split.chunks(number, program.paths, rows, stop, hold)) as chunks:
            for chunk in chunks:
                if stop.is_set():
                    raise CancelledError
                if not len(chunk.entry):
                    continue
                labels = np.arange(len(chunk.entry))
                if budget:
                    labels, fill = next_fit(node_counts(program, chunk), capacity(budget, training), fill)
                labels += units
                events, units = events + len(labels), int(labels[-1]) + 1
                if events >= index.events[number] or units > index.units[number]:
                    # Nobody will ask for more, so this is the time to see that there is no more.
                    self._check(number, events + sum(len(rest.entry) for rest in chunks), units)
                if units > skip:
                    yield Prepared(tensors(program, chunk, self.fitted, salt), labels)
        self._check(number, events, units)

    def _check(self, number: int, events: int, units: int) -> None:
        index, dataset = self.schedule.index, self.schedule.split.dataset
        if (events, units) != (index.events[number], index.units[number]):
            raise DataError(
                f"{dataset.reader(number).name} gave other events than when it was indexed "
                f"({events} against {index.events[number]} in one row group, or other sizes). It has "
                "changed, or transform does not give the same result each time."
            )
