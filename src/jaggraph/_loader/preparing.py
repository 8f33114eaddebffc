"""Gives the prepared events of a row group: from memory, from the cache, or from the file."""

import math
import warnings
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from threading import Event
from typing import NamedTuple

import numpy as np

from jaggraph._cache.folder import Cache, Entries
from jaggraph._cache.keys import row_group_key, settings_key
from jaggraph._collate.found_edges import searched, with_edges
from jaggraph._errors import DataError
from jaggraph._hashing import NODES, derived
from jaggraph._loader.schedule import Schedule
from jaggraph._order.lanes import MOST_LANES
from jaggraph._order.packing import capacity, next_fit
from jaggraph._prepare.fitted import Fitted
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.steps import node_counts, tensors
from jaggraph._prepare.thinning import can_thin, random_collections, thinned
from jaggraph._sources.column import Array, Chunk
from jaggraph._sources.file_reader import FileReader


class Prepared(NamedTuple):
    """Events, and the unit of each within its row group; -1 is a unit that began in an earlier one.

    If events are drawn by weight, `units` numbers the draws, and `picks` has each draw's event in `flat`.
    """

    flat: Flat
    units: Array
    picks: Array | None = None


class Preparer:
    """Decodes row groups into tensors, and checks them against the index.

    Small datasets are kept in memory and others in the `cache`, so later epochs skip this. `augmented` says
    that positions change before edges are built, so that edges cannot be kept.
    """

    def __init__(
        self, schedule: Schedule, fitted: Fitted, cache: Cache | None = None, augmented: bool = False
    ) -> None:
        self.schedule, self.fitted = schedule, fitted
        self._kept: dict[int, list[Prepared]] = {}
        self._checked: set[int] = set()  # the files that were found unchanged in this epoch
        split = schedule.split
        varies = split.name == "train" and bool(random_collections(split.recipe))
        if cache and varies and not can_thin(split.recipe):
            warnings.warn(
                'cache: train is not cached, because keep="random" changes the nodes that stored edges or '
                'reindex name. Use keep="first".',
                stacklevel=1,
            )
            cache = None
        self._cache = cache
        self._thinned_later = bool(cache) and varies
        self._with_edges = bool(cache and searched(split.recipe)) and not augmented and not varies
        if cache:
            self._blank = self._tensors(split.empty, 0)
            lasting = split.identities(split.program.paths) is not None
            how = schedule.mixer.budget, self._with_edges, self._thinned_later
            self._folder = cache.folder(lasting) / settings_key(split, fitted, *how)

    def start_epoch(self) -> None:
        """Raises if a file whose events are held in memory has changed."""
        self._checked = set()
        for number in list(self._kept):
            self._check_unchanged(number)

    def _check_unchanged(self, number: int, stop: Event | None = None) -> None:
        """Decoding notices a change by itself. This is for events that come from memory or the cache."""
        dataset = self.schedule.split.dataset
        if (file := int(dataset.file[number])) not in self._checked:
            if isinstance(reader := dataset.readers[file], FileReader):
                reader.check_unchanged(stop)
            self._checked.add(file)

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
        salt = derived(schedule.mixer.seed, NODES, turn) if schedule.split.name == "train" else 0
        entries, done = self._entries(number), 0  # `done` counts the events given or passed over
        if entries:
            done = entries.before(skip) if schedule.mixer.budget else max(skip, 0)
        # The file is opened only if the cache lacks something.
        with closing(self._decoded(number, rows, stop)) as decoded:
            while done < schedule.index.events[number]:
                if entries and (stored := entries.load(done)):
                    self._check_unchanged(number, stop)
                    flat, units = stored
                else:
                    start, chunk, units = next(each for each in decoded if each[0] + len(each[2]) > done)
                    if units[-1] < skip:
                        done = start + len(units)
                        continue
                    flat = self._tensors(chunk, salt)
                    if entries:
                        entries.store(start, flat, units)
                        flat, units = flat.starting_at(done - start), units[done - start :]
                done += len(units)
                yield Prepared(
                    thinned(flat, schedule.split.recipe, salt) if self._thinned_later else flat, units
                )

    def _entries(self, number: int) -> Entries | None:
        if self._cache is None:
            return None
        key = row_group_key(self.schedule.split, number, int(self.schedule.index.carry[number]))
        return Entries(self._cache, self._folder / key, self._blank)

    def _tensors(self, chunk: Chunk, salt: int) -> Flat:
        program = self.schedule.split.program
        flat = tensors(program, chunk, self.fitted, None if self._thinned_later else salt)
        return with_edges(flat, program) if self._with_edges else flat

    def _decoded(
        self, number: int, rows: int, stop: Event
    ) -> Generator[tuple[int, Chunk, Array], None, None]:
        """Read, explode, cut: each chunk, with the number of its first event and the unit of each event."""
        schedule = self.schedule
        split, index, budget = schedule.split, schedule.index, schedule.mixer.budget
        hold = len(schedule.lanes) <= MOST_LANES
        fill, events, units = int(index.carry[number]), 0, 0
        with closing(split.chunks(number, split.program.paths, rows, stop, hold)) as chunks:
            for chunk in chunks:
                if stop.is_set():
                    raise CancelledError
                if not len(chunk.entry):
                    continue
                labels = np.arange(len(chunk.entry))
                if budget:
                    room = capacity(budget, split.name == "train")
                    labels, fill = next_fit(node_counts(split.program, chunk), room, fill)
                labels += units
                events, units = events + len(labels), int(labels[-1]) + 1
                if events >= index.events[number] or units > index.units[number]:
                    # Nobody will ask for more, so this is the time to see that there is no more.
                    self._check(number, events + sum(len(rest.entry) for rest in chunks), units)
                yield events - len(labels), chunk, labels
        self._check(number, events, units)

    def _check(self, number: int, events: int, units: int) -> None:
        index, dataset = self.schedule.index, self.schedule.split.dataset
        if (events, units) != (index.events[number], index.units[number]):
            raise DataError(
                f"{dataset.reader(number).name} gave other events than when it was indexed "
                f"({events} against {index.events[number]} in one row group, or other sizes). It has "
                "changed, or transform does not give the same result each time."
            )
