"""Gives the prepared events of a row group: from memory, from the cache, or from the file."""

import math
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from itertools import chain
from typing import NamedTuple

import awkward as ak
import numpy as np

from jaggraph._batch.cached_edges import cacheable_relations, with_edges
from jaggraph._dataset.reader import check_unchanged
from jaggraph._dataset.row_groups import Rows
from jaggraph._errors import DataError
from jaggraph._files import store
from jaggraph._files.mapped import scratch_file
from jaggraph._files.remote import raise_if_cancelled
from jaggraph._hashing import NODES, SPREAD, derived
from jaggraph._loader.cache import Cache, Entries, row_group_key, settings_key
from jaggraph._loader.schedule import Schedule
from jaggraph._loader.spreading import Piles, Spread
from jaggraph._offsets import Array
from jaggraph._order.mixing import capacity, next_fit
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.nodes import can_thin, random_collections, thinned
from jaggraph._prepare.pipeline import prepare
from jaggraph._prepare.program import Fitted, Program

_FEWEST_ROWS = 1024  # below this, the fixed cost of a chunk shows
_CHUNKS_AT_A_TIME = 4  # the most that is read back from a scratch file, in chunks

Until = Callable[[], float]  # gives the share of a row group that the windows so far have asked for


class Prepared(NamedTuple):
    """EventRange, and the unit of each within its row group; -1 is a unit that began in an earlier one.

    If events are drawn by weight, `units` numbers the draws, and `picks` has each draw's event in `flat`.
    """

    flat: Flat
    units: Array
    picks: Array | None = None


class Preparer:
    """Decodes row groups into tensors, and checks them against the index.

    Small datasets are kept in memory and others in the `cache`, so later epochs skip this. `augmented` says
    that positions change before edges are built, so that edges cannot be kept. `program` is by default the
    split's own.
    """

    def __init__(
        self,
        schedule: Schedule,
        fitted: Fitted,
        cache: Cache | None = None,
        augmented: bool = False,
        program: Program | None = None,
    ) -> None:
        self.schedule, self.fitted, self._program = schedule, fitted, program or schedule.split.program
        self._kept: dict[int, list[Prepared]] = {}
        self._checked: set[int] = set()  # the readers that were found unchanged in this epoch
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
        self._with_edges = bool(cache and cacheable_relations(split.recipe)) and not augmented and not varies
        if cache:
            (self._blank,) = map(self._finished, prepare(split.program.no_rows(), split.program, fitted))
            lasting = split.version_ids(split.program.paths) is not None
            how = schedule.order.node_budget, self._with_edges, self._thinned_later
            self._folder = cache.folder(lasting) / settings_key(split, fitted, *how)

    def start_epoch(self) -> None:
        """Raises if a file whose events are held in memory has changed."""
        self._checked = set()
        for number in list(self._kept):
            self._check_unchanged(number)

    def _check_unchanged(self, number: int) -> None:
        """Decoding notices a change by itself. This is for events that come from memory or the cache."""
        check_unchanged(self.schedule.split.dataset.reader(number), self._checked)

    def chunks(self, number: int, skip: int, until: Until, turn: int) -> Iterator[Prepared]:
        """Row group `number` in pass `turn`. Chunks that end before unit `skip` may be left out.

        Where events are mixed, a chunk ends about where `until` says, so that few wait for a later window.
        """
        schedule = self.schedule
        total, most = int(schedule.split.dataset.rows[number]), int(schedule.chunk_rows[number])
        if number in schedule.order.spread:
            return self._spread(number, skip, until, turn)
        if schedule.retained[number]:
            return self._whole(number, turn)

        def rows(before: int) -> int:
            end = min(math.ceil(until() * total), total)
            # Past a lane's start, the first chunk may be smaller, so that a resume decodes little in vain.
            fewest = min(total // 64 + 1, _FEWEST_ROWS) if skip and not before else _FEWEST_ROWS
            return _evenly(max(end - before, fewest), most)

        mixed = schedule.order.shuffles or len(schedule.lanes) > 1
        return self._read(number, rows if mixed else _evenly(total, most), skip, turn)

    def _whole(self, number: int, turn: int) -> Iterator[Prepared]:
        """All of a row group, in file order."""
        schedule = self.schedule
        if number in self._kept:
            return iter(self._kept[number])
        rows = _evenly(int(schedule.split.dataset.rows[number]), int(schedule.chunk_rows[number]))
        chunks = self._read(number, rows, -1, turn)
        if schedule.retained[number]:
            self._kept[number] = list(chunks)
            return iter(self._kept[number])
        return chunks

    def _spread(self, number: int, skip: int, until: Until, turn: int) -> Iterator[Prepared]:
        """A sorted row group in the order of `spreading.py`. The positions there are given as the units."""
        schedule = self.schedule
        count = int(schedule.index.units[number])
        rows = int(schedule.split.dataset.rows[number])
        # Under a budget, the last unit may go on in the next row group, so it stays last.
        moving = count - 1 if schedule.order.node_budget else count
        spread = Spread(moving, derived(schedule.order.seed, SPREAD, turn, number) % max(moving, 1))
        chunk_units = max(int(schedule.chunk_rows[number]) * count // rows, 1)
        start = max(skip, -1)
        reach = self._reach(number)
        while start < count:
            wanted = range(start, min(start + reach, count))
            chunks = (chunk[:2] for chunk in self._whole(number, turn))
            with nullcontext() if schedule.retained[number] else scratch_file(store.folder()) as file:
                piles = Piles(chunks, spread, wanted, file)
                while start < wanted.stop:
                    asked = max(math.ceil(until() * count) - start, chunk_units // 8, 1)
                    end = min(start + _evenly(asked, _CHUNKS_AT_A_TIME * chunk_units), wanted.stop)
                    if taken := piles.take(start, end):
                        yield Prepared(*taken)
                    start = end

    def _reach(self, number: int) -> int:
        """The most units that this rank takes in a row from the lane of a row group, with some to spare."""
        schedule = self.schedule
        if schedule.weights is not None:  # Draws are counted from the row group's start.
            return int(schedule.index.units[number]) + 1
        lane = next(lane for lane in schedule.lanes if number in lane.row_groups)
        return lane.units // schedule.order.world + len(schedule.lanes) + 2

    def _read(self, number: int, rows: Rows, skip: int, turn: int) -> Iterator[Prepared]:
        schedule = self.schedule
        salt = derived(schedule.order.seed, NODES, turn) if schedule.split.name == "train" else 0
        if schedule.split.dataset.reader(number).inputs:  # A small side table is held in memory.
            self._check_unchanged(number)
        entries, done = self._entries(number), 0  # `done` counts the events given or passed over
        if entries:
            done = entries.before(skip) if schedule.order.node_budget else max(skip, 0)
        # The file is opened only if the cache lacks something.
        with closing(self._decoded(number, rows, salt, lambda: (done, skip))) as decoded:
            while done < schedule.index.events[number]:
                if entries and (stored := entries.load(done)):
                    self._check_unchanged(number)
                    flat, units = stored
                elif found := next(decoded, None):
                    start, flat, units = found
                    if entries:
                        entries.store(start, flat, units)
                    flat, units = flat.starting_at(passed := max(done - start, 0)), units[passed:]
                    done = start + passed
                else:
                    return
                done += len(units)
                yield Prepared(
                    thinned(flat, schedule.split.program, salt) if self._thinned_later else flat, units
                )

    def _entries(self, number: int) -> Entries | None:
        if self._cache is None:
            return None
        key = row_group_key(self.schedule.split, number, int(self.schedule.index.carry[number]))
        return Entries(self._cache, self._folder / key, self._blank)

    def _finished(self, flat: Flat) -> Flat:
        return with_edges(flat, self.schedule.split.program) if self._with_edges else flat

    def _decoded(
        self, number: int, rows: Rows, salt: int, needed: Callable[[], tuple[int, int]]
    ) -> Generator[tuple[int, Flat, Array], None, None]:
        """Each flat, with the number of its first event and the unit of each event.

        `needed` gives the first event and the first unit still wanted. Earlier chunks are only counted.
        """
        schedule = self.schedule
        split, index, budget = schedule.split, schedule.index, schedule.order.node_budget
        counting = split.program.counting(split.recipe.nodes if budget else ())
        fill, events, units = int(index.carry[number]), 0, 0

        def numbered(flat: Flat, first: int, fill: int) -> tuple[Array, int]:
            if not budget:
                return np.arange(first, first + len(flat)), fill
            weights = np.maximum(flat.node_counts(split.recipe.limits), 1)
            labels, fill = next_fit(weights, capacity(budget, split.name == "train"), fill)
            return labels + first, fill

        def counted(chunk: ak.Array) -> tuple[int, int, int]:
            """What `events`, `units` and `fill` would be after a chunk."""
            after = events, units, fill
            for flat in filter(len, prepare(chunk, counting, Fitted())):
                labels, left = numbered(flat, *after[1:])
                after = after[0] + len(flat), int(labels[-1]) + 1, left
            return after

        with closing(split.chunks(number, self._program.paths, rows)) as chunks:
            for chunk in chunks:
                raise_if_cancelled()
                event, unit = needed()
                early = events < event or units <= unit > 0
                if early and ((after := counted(chunk))[0] <= event or after[1] <= unit):
                    events, units, fill = after
                    continue
                flats = filter(
                    len, prepare(chunk, self._program, self.fitted, None if self._thinned_later else salt)
                )
                for flat in flats:
                    labels, fill = numbered(flat, units, fill)
                    events, units = events + len(flat), int(labels[-1]) + 1
                    if events >= index.events[number] or units > index.units[number]:
                        # Nobody will ask for more, so this is the time to see that there is no more.
                        rest = chain(flats, *(prepare(each, counting, Fitted()) for each in chunks))
                        self._check(number, events + sum(map(len, rest)), units)
                    if events > needed()[0]:
                        yield events - len(flat), self._finished(flat), labels
        self._check(number, events, units)

    def _check(self, number: int, events: int, units: int) -> None:
        index, dataset = self.schedule.index, self.schedule.split.dataset
        if (events, units) != (index.events[number], index.units[number]):
            raise DataError(
                f"{dataset.reader(number).name} gave other events than when it was indexed "
                f"({events} against {index.events[number]} in one row group, or other sizes). It has "
                "changed, or transform does not give the same result each time."
            )


def _evenly(rows: int, most: int) -> int:
    """The size of the fewest equal chunks that hold `rows`, if one has at `most` so many."""
    return math.ceil(rows / math.ceil(rows / most))
