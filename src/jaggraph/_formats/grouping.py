"""Makes events of a table with a row for each hit: consecutive rows with one key, or the rows of a file."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path as Folder
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.row_groups import Rows, merged, stretches
from jaggraph._dataset.schema import Leaf
from jaggraph._errors import DataError
from jaggraph._expressions.terms import FILE, Path
from jaggraph._files import store
from jaggraph._formats.arrow_arrays import (
    field_in,
    lists_of,
    no_rows,
    pruned,
    schema_of_fields,
    unified,
    with_types,
)
from jaggraph._formats.derived import Derived, Origins, arrow_batches, step_rows
from jaggraph._formats.key_index import repeat_in, sorted_entries
from jaggraph._formats.keys import Keys, Runs, starts_of
from jaggraph._offsets import Array, offsets_of
from jaggraph._settings.fingerprint import fingerprint
from jaggraph._workers import default_workers, with_progress

# Stored row groups are joined until they have so many events or hits. Saved loader states depend on both.
GROUP_EVENTS = 5_000
GROUP_HITS = 1 << 21


class _Survey(NamedTuple):
    """What the keys of one file show, if its first row begins an event. Rows count from that one.

    Attributes:
        events: How many events begin in each row group.
        begins: The row of the first of them, or -1.
        second: The row at which the second event begins, or the file ends.
        first, last, lowest, highest: Keys, as values that JSON can hold.
    """

    events: list[int]
    begins: list[int]
    second: int
    first: Any
    last: Any
    lowest: Any
    highest: Any


class Grouping:
    """Reads the key columns once, to count the events. With `apart`, none goes on in the next file.

    Attributes:
        carried: The files whose first rows end an event of an earlier file, each with that file.
    """

    def __init__(self, dataset: Dataset, names: Sequence[str], apart: bool, folder: Folder) -> None:
        self._dataset, self._apart, self._folder = dataset, apart, folder
        self._keys = keys = Keys(dataset, [name for name in names if name != FILE])
        for leaf in keys.leaves:
            if len(leaf.shape) > 1 or None in leaf.shape:
                raise keys.refuse_type(leaf.name, leaf.describe())
        files = np.unique(dataset.file).tolist() if keys.names else []
        surveys = with_progress(self._remembered, files, default_workers(1), "Finding the events")
        self._surveys = dict(zip(files, surveys, strict=True))
        self.carried: dict[int, int] = {}
        for before, file in () if apart else pairwise(files):
            # An event has one value of each `key=value` folder.
            alike = dataset.readers[before].partitions == dataset.readers[file].partitions
            if alike and self._surveys[before].last == self._surveys[file].first:
                is_tail = sum(self._surveys[before].events) == 1
                self.carried[file] = self.carried.get(before, before) if is_tail else before

    def events(self, wanted: Collection[str] | None) -> Dataset:
        """The dataset of the events. Each is in the file where it begins."""
        dataset, files = self._dataset, range(len(self._dataset.readers))
        return dataset.of([_Grouped(self._keys, file, *self._row_groups(file), wanted) for file in files])

    def refuse_restarts(self) -> None:
        """Raises if a file that goes on with an event may as well begin another with the same id."""
        stored = any(leaf.index >= 0 for leaf in self._keys.leaves)
        for file, owner in self.carried.items() if stored else ():
            if self._surveys[owner].first == self._surveys[file].first:
                first, second = (self._dataset.readers[each].name for each in (owner, file))
                key = self._keys.shown(next(self._runs(file))[0][0])
                raise DataError(
                    f"{first} and {second} both begin with {key}, so it may be one event or two. If each "
                    'file numbers its own events, add "file()" to group_by. If it is one event, jaggraph '
                    "convert puts it together."
                )

    def refuse_scattered(self) -> None:
        """Raises if the rows of one key lie in several files, and do not just run on into the next."""
        spans = sorted((each.lowest, each.highest) for each in self._surveys.values())
        pairs = [(before[1], after[0]) for before, after in pairwise(spans)]
        ordered = all(a <= b for a, b in pairs) and sum(a == b for a, b in pairs) == len(self.carried)
        if self._apart or ordered:
            return

        def runs() -> Iterator[Runs]:
            for file in self._surveys:
                for number, (keys, edges) in enumerate(self._runs(file)):
                    skipped = int(file in self.carried and not number)
                    yield from [(keys[skipped:], edges[skipped:])] * (len(keys) > skipped)

        def message() -> str | None:
            for key, *rows in filter(None, map(repeat_in, sorted_entries(runs(), self._folder))):
                first, second = (self._dataset.reader_of_row(row).name for row in rows)
                return (
                    f"{self._keys.shown(key)} is in both {first} and {second}. If those rows are one event, "
                    "sort the rows of all files by that key, or list the files in the order of their rows: a "
                    "folder has part10 before part2. If each file numbers its own events, add "
                    '"file()" to the keys.'
                )
            return None

        key = self._cache_key(Origins(self._dataset.readers).version_id, "all")
        if found := store.remembered(key, message):
            raise DataError(found)

    def _row_groups(self, file: int) -> tuple[Array, Array, list[int]]:
        """The events in each new row group, the rows between which those lie, and the later files in it."""
        dataset = self._dataset
        start, end = dataset.file_start[file : file + 2].tolist()
        if not self._keys.names:
            return np.ones(1, np.int64), np.array([start, end]), []
        if (survey := self._surveys.get(file)) is None:
            return np.empty(0, np.int64), np.array([start]), []
        events, begins = np.array(survey.events), np.array(survey.begins)
        if file in self.carried:
            events[0], begins[0] = events[0] - 1, survey.second
        if tails := [tail for tail, owner in self.carried.items() if owner == file]:
            end = dataset.file_start[tails[-1]] + self._surveys[tails[-1]].second
        before, edges = offsets_of(events[events > 0]), np.append(start + begins[events > 0], end)
        size = before * GROUP_HITS + (edges - start) * GROUP_EVENTS
        kept = size.searchsorted(merged(size, GROUP_EVENTS * GROUP_HITS))
        return np.diff(before[kept]), edges[kept], tails

    def _runs(self, file: int) -> Iterator[Runs]:
        return self._keys.runs(self._dataset.row_groups(file))

    def _cache_key(self, identity: str | None, kind: str) -> str | None:
        return identity and fingerprint([kind, identity, self._keys.names, list(map(str, self._keys.types))])

    def _remembered(self, file: int) -> _Survey:
        key = self._cache_key(self._dataset.readers[file].version_id, "events")
        return _Survey(*store.remembered(key, partial(self._survey, file)))

    def _survey(self, file: int) -> _Survey:
        dataset, numbers = self._dataset, self._dataset.row_groups(file)
        firsts = dataset.first[numbers.start : numbers.stop]
        events, begins, ends, bounds = np.zeros(len(firsts), np.int64), np.full(len(firsts), -1), [], []

        def counted() -> Iterator[Runs]:
            for keys, edges in self._runs(file):
                # These runs all begin in one batch.
                if not events[number := firsts.searchsorted(edges[0], "right") - 1]:
                    begins[number] = edges[0] - firsts[0]
                events[number] += len(keys)
                ends.append((int(edges[1] - firsts[0]), keys[0], keys[-1]))
                yield keys, edges

        for entries in sorted_entries(counted(), self._folder):
            if repeat := repeat_in(entries):
                key = ", ".join(self._keys.names)
                raise DataError(
                    f"{self._keys.shown(repeat.key)} comes back after other events in "
                    f"{dataset.readers[file].name}, in row {repeat.second - firsts[0]}. If those rows are "
                    f"one event, sort the file by \"{key}\", as with DuckDB's COPY (FROM 'FILE' ORDER BY "
                    f"{key}) TO 'sorted.parquet'. If they are two, add a key that tells them apart."
                )
            bounds += [entries["key"][0], entries["key"][-1]]
        keys = [each.item() for each in (ends[0][1], ends[-1][2], bounds[0], bounds[-1])]
        plain = (key.decode("latin-1") if isinstance(key, bytes) else key for key in keys)
        return _Survey(events.tolist(), begins.tolist(), ends[0][0], *plain)


class _Grouped(Derived):
    """The events that begin in one file. `edges` has the rows between which each row group's hits lie."""

    def __init__(
        self,
        keys: Keys,
        file: int,
        rows: Array,
        edges: Array,
        tails: list[int],
        wanted: Collection[str] | None,
    ) -> None:
        dataset, self._keys, self._edges, self.rows = keys.dataset, keys, edges, rows
        later = [dataset.readers[tail] for tail in tails]
        within = (edges - dataset.file_start[file]).tolist()
        super().__init__(dataset, file, Origins(later, keys.names, within))
        self._hits = hits = unified([self._inner, *later], wanted)
        found = (leaf for path in keys.paths for leaf in hits.find(path))
        self._of_event = {leaf.name: leaf.path for leaf in found}
        listed = [leaf.path for leaf in hits.leaves if leaf.name not in self._of_event]
        empty = no_rows(hits.actual)
        fields = [pa.field(k, field_in(empty[v[0]], v[1:]).type) for k, v in self._of_event.items()]
        fields += [pa.field(each.name, pa.list_(each.type)) for each in pruned(hits.actual, listed)]
        stored = [
            each if each.name in self._of_event else pa.field(each.name, pa.list_(each.type))
            for each in hits.stored or ()
        ]
        self.schema = schema_of_fields(fields, stored, hits.unreadable)
        shares = np.diff(edges) / max(int(self._inner.rows.sum()), 1)
        measured = self._inner_values()
        self._set_values({path: shares * measured[path].sum() for path in listed if path in measured})

    def read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Iterator[Any]:
        names = list(dict.fromkeys(leaf.path[0] for leaf in leaves))
        paths = {*(leaf.path for leaf in leaves if leaf.name not in self._of_event), *self._of_event.values()}
        schema = pa.schema(pruned(self._hits.actual, paths))
        batches = self._hit_batches(group, paths, schema)
        held, starts = pa.table(no_rows(schema)), np.empty(0, np.int64)
        for first, last in stretches(int(self.rows[group]), rows):
            count = last - first
            # An event is whole once the next has begun.
            while len(starts) <= count and (more := next(batches, None)):
                starts = np.append(starts, len(held) + more[1])
                held = pa.concat_tables([held, pa.table(more[0])])
            edges = np.append(
                starts[:count] if self._keys.names else 0, [*starts[count : count + 1], len(held)][0]
            )
            events = self._nested(held[: edges[-1]], edges, names)
            held, starts = held[edges[-1] :], starts[count:] - edges[-1]
            yield events

    def _nested(self, hits: Any, edges: Array, names: Sequence[str]) -> Any:
        return pa.record_batch(
            {
                name: field_in(hits[path[0]].take(edges[:-1]).combine_chunks(), path[1:])
                if (path := self._of_event.get(name))
                else lists_of(hits[name].combine_chunks(), np.diff(edges))
                for name in names
            }
        )

    def _hit_batches(self, group: int, paths: Collection[Path], schema: Any) -> Iterator[tuple[Any, Array]]:
        """The hits of a row group, a batch at a time, with the rows of the batch at which events begin."""
        dataset, (start, end) = self._dataset, self._edges[group : group + 2].tolist()
        paths, last = {*paths, *self._keys.paths}, list[Any]()
        for number in range(dataset.first.searchsorted(start, "right") - 1, dataset.first.searchsorted(end)):
            row = int(dataset.first[number])
            step = min(step_rows(dataset, number, paths), end - row)
            for whole in arrow_batches(dataset, number, paths, step):
                batch, row = whole[max(start - row, 0) : end - row], row + len(whole)
                if len(batch):
                    keys = self._keys.checked(batch, number)
                    yield with_types(batch, schema, dataset.reader(number).name), starts_of(keys, last)
                    last = [each[-1:] for each in keys]
                if row >= end:
                    break
