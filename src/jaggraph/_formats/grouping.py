"""Makes events of a table that has a row for each hit. All rows with one key are an event.

Grouped by `event`, five hits become two events. The key keeps one value, and every other column gets a list:

    event  charge           event  charge
      7     0.1               7    [0.1, 0.2, 0.3]
      7     0.2       ->      9    [0.4, 0.5]
      7     0.3
      9     0.4
      9     0.5

With `file()` as the only key, all the rows of a file are one event.

An event may go on in the next file. If the last hit above began a second file, event 9 would still belong to
the first file, whose reader would fetch that hit from the second.

`Grouping` first reads the key columns, and keeps a small `_Survey` of each file. From those it plans row
groups of whole events. `_Grouped` then reads the hits of one such row group, and finds the events again.

That needs the rows of a key to be consecutive. If the surveys show that they are not, `gathering` first makes
a table in which they are.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from pathlib import Path as Folder
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jaggraph._dataset.arrow_arrays import (
    empty_batch,
    field_in,
    lists_of,
    pruned,
    schema_of_fields,
    unified_schema,
    with_types,
)
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import Wanted
from jaggraph._dataset.row_groups import Rows, merged, stretches
from jaggraph._dataset.schema import Leaf, Schema
from jaggraph._expressions.terms import FILE, Path
from jaggraph._files import store
from jaggraph._files.mapped import MappedFiles
from jaggraph._formats.derived import Derived, Origins, arrow_batches, step_rows
from jaggraph._formats.gathering import Gathered, Gathering
from jaggraph._formats.key_index import key_in_two_runs, sorted_entries
from jaggraph._formats.keys import KeyRuns, Keys, run_starts
from jaggraph._offsets import Array, offsets_of
from jaggraph._settings.fingerprint import fingerprint
from jaggraph._workers import default_workers, with_progress

# Stored row groups are joined until they have so many events or hits. Saved loader states depend on both.
GROUP_EVENTS = 5_000
GROUP_HITS = 1 << 21


class _Survey(NamedTuple):
    """What the keys of one file show, if its first row begins an event. Rows count from that one.

    It is kept on disk as a JSON list, in the order of these fields.

    Attributes:
        event_counts: For each stored row group, how many events begin in it.
        first_event_rows: For each stored row group, the row at which the first of those begins, or -1.
        first_event_end: The row at which the file's second event begins, or else at which the file ends.
        first_key, last_key, lowest_key, highest_key: Sortable keys, as values that JSON can hold.
    """

    event_counts: list[int]
    first_event_rows: list[int]
    first_event_end: int
    first_key: Any
    last_key: Any
    lowest_key: Any
    highest_key: Any


class _EventGroups(NamedTuple):
    """The `G` row groups of the events that begin in one file.

    Attributes:
        event_counts: `[G]`, the events in each.
        hit_edges: `[G + 1]`, the row of the hits' dataset at which each begins, and then where the last ends.
        later_files: The files in which the last event goes on.
    """

    event_counts: Array
    hit_edges: Array
    later_files: list[int]


class Grouping:
    """The events that the key columns `names` make of a dataset of hits. Making one reads those columns.

    With `apart`, no event goes on in another file. `kept` is where the rows are gathered, if they must be.

    Attributes:
        carried: For each file whose first rows belong to an event of an earlier file, that earlier file.
        restarts: A warning, if the files look as if each numbers its own events.
    """

    def __init__(self, dataset: Dataset, names: Sequence[str], apart: bool, kept: MappedFiles) -> None:
        self._dataset = dataset
        self._kept = kept
        self._keys = Keys(dataset, [name for name in names if name != FILE])
        for leaf in self._keys.leaves:
            if len(leaf.shape) > 1 or None in leaf.shape:
                raise self._keys.type_error(leaf.name, leaf.describe())

        # A file without rows gets no survey. Nor does any file if each is one event.
        files = np.unique(dataset.file).tolist() if self._keys.names else []
        surveys = with_progress(self._remembered_survey, files, default_workers(1), "Finding the events")
        self._surveys = {file: survey for file, survey in zip(files, surveys, strict=True) if survey}
        scattered = [file for file in files if file not in self._surveys]

        self.carried: dict[int, int] = {}
        self.restarts: str | None = None
        if apart:
            self._to_gather = [range(file, file + 1) for file in scattered]
            return
        if not scattered:
            self.carried = self._find_carried()
            self.restarts = self._describe_restart()
        self._to_gather = []
        if scattered or self._has_key_in_two_files():
            self._to_gather = [range(len(dataset.readers))]
            self.carried = {}

    def _find_carried(self) -> dict[int, int]:
        readers = self._dataset.readers
        carried: dict[int, int] = {}
        for previous, file in pairwise(self._surveys):
            # An event has one value of each `key=value` folder.
            has_same_folders = readers[previous].partitions == readers[file].partitions
            has_same_key = self._surveys[previous].last_key == self._surveys[file].first_key
            if not (has_same_folders and has_same_key):
                continue
            previous_has_one_key = sum(self._surveys[previous].event_counts) == 1
            if previous_has_one_key and previous in carried:
                carried[file] = carried[previous]  # The event runs right through the previous file.
            else:
                carried[file] = previous
        return carried

    def _remembered_survey(self, file: int) -> _Survey | None:
        cache_key = self._cache_key("events", self._dataset.readers[file].version_id)
        fields = store.remembered(cache_key, partial(_survey, self._keys, file, self._kept.folder))
        return None if fields is None else _Survey(*fields)

    def _cache_key(self, subject: str, version_id: str | None) -> str | None:
        """The key under which a result is kept on disk. Of files without a version, nothing is kept."""
        if version_id is None:
            return None
        type_names = [str(key_type) for key_type in self._keys.types]
        return fingerprint([subject, version_id, self._keys.names, type_names])

    def _runs(self, file: int) -> Iterator[KeyRuns]:
        return self._keys.runs(self._dataset.row_groups(file))

    # Checks across files

    def _describe_restart(self) -> str | None:
        """Files that are each in the order of their events, and begin with the same key, are suspect."""
        # A key that comes from `key=value` folders alone is meant to be the same in several files.
        if all(leaf.index < 0 for leaf in self._keys.leaves):
            return None
        readers = self._dataset.readers
        file_by_first_key: dict[Any, int] = {}
        for file, survey in self._surveys.items():
            earlier = file_by_first_key.get(survey.first_key)
            if earlier is not None:
                key = self._keys.shown(next(self._runs(file)).keys[0])
                return (
                    f"{readers[earlier].name} and {readers[file].name} both begin with {key}, and all rows "
                    "with one key are one event. If each file numbers its own events, add "
                    '"file()" to group_by.'
                )
            if file not in self.carried:
                file_by_first_key[survey.first_key] = file
        return None

    def _has_key_in_two_files(self) -> bool:
        """Whether the rows of some key lie in several files, and do not just run on into the next."""
        if self._key_ranges_are_disjoint():
            return False
        cache_key = self._cache_key("scattered", Origins(self._dataset.readers).version_id)
        return store.remembered(cache_key, self._does_a_key_begin_two_events)

    def _key_ranges_are_disjoint(self) -> bool:
        """Whether the surveys alone show that files share no keys but those of the carried events."""
        key_ranges = sorted((survey.lowest_key, survey.highest_key) for survey in self._surveys.values())
        shared_keys = 0
        for (_, highest), (next_lowest, _) in pairwise(key_ranges):
            if highest > next_lowest:
                return False
            if highest == next_lowest:
                shared_keys += 1
        return shared_keys == len(self.carried)

    def _does_a_key_begin_two_events(self) -> bool:
        parts = sorted_entries(self._runs_that_begin_events(), self._kept.folder)
        return any(key_in_two_runs(entries) is not None for entries in parts)

    def _runs_that_begin_events(self) -> Iterator[KeyRuns]:
        """The runs of all files, less the first run of each file that goes on with an earlier event."""
        for file in self._surveys:
            for index, runs in enumerate(self._runs(file)):
                if index == 0 and file in self.carried:
                    runs = KeyRuns(runs.keys[1:], runs.edges[1:])
                if len(runs.keys):
                    yield runs

    # The events

    def events(self, wanted: Wanted) -> Dataset:
        """The dataset of the events. Each is in the file where it begins."""
        gathered: dict[int, Gathered] = {}
        for files in self._to_gather:
            gathering = Gathering(self._keys, files, wanted, self._kept, _groups_filled)
            gathered.update(zip(files, gathering.readers, strict=True))
        keys = self._keys
        if gathered:
            of_hits = [gathered.get(file, reader) for file, reader in enumerate(self._dataset.readers)]
            keys = Keys(self._dataset.of(of_hits), keys.names)

        readers = []
        for file, start in enumerate(keys.dataset.file_start[:-1]):
            if file in gathered:
                groups = _EventGroups(gathered[file].key_counts, start + offsets_of(gathered[file].rows), [])
            else:
                groups = self._event_groups(file)
            readers.append(_Grouped(keys, file, groups, wanted))
        return self._dataset.of(readers)

    def _event_groups(self, file: int) -> _EventGroups:
        """Plans a file's row groups. Each begins with the first event that begins in some stored one."""
        file_start = self._dataset.file_start
        start = int(file_start[file])
        end = int(file_start[file + 1])
        if not self._keys.names:  # The whole file is one event.
            return _EventGroups(np.ones(1, np.int64), np.array([start, end]), [])
        if file not in self._surveys:  # It has no rows.
            return _EventGroups(np.empty(0, np.int64), np.array([start]), [])

        survey = self._surveys[file]
        event_counts = np.array(survey.event_counts)
        first_event_rows = np.array(survey.first_event_rows)
        if file in self.carried:
            # What the survey took for the first event belongs to an earlier file.
            event_counts[0] -= 1
            first_event_rows[0] = survey.first_event_end

        later_files = [later for later, earlier in self.carried.items() if earlier == file]
        if later_files:
            last_file = later_files[-1]
            end = int(file_start[last_file]) + self._surveys[last_file].first_event_end

        # The places at which a row group could begin or end, counted in events and in hits.
        has_events = event_counts > 0
        event_edges = offsets_of(event_counts[has_events])
        hit_edges = np.append(start + first_event_rows[has_events], end)

        fill = _fill(event_edges, hit_edges - start)
        kept = fill.searchsorted(merged(fill, GROUP_EVENTS * GROUP_HITS))
        return _EventGroups(np.diff(event_edges[kept]), hit_edges[kept], later_files)


def _fill(events: Array, hits: Array) -> Array:
    """A row group is full once `events / GROUP_EVENTS + hits / GROUP_HITS` reaches 1.

    This is that sum, multiplied by the two limits to stay with integers.
    """
    fill: Array = events * GROUP_HITS + hits * GROUP_EVENTS
    return fill


def _groups_filled(events: Array, hits: Array) -> Array:
    return _fill(events, hits) // (GROUP_EVENTS * GROUP_HITS)


def _survey(keys: Keys, file: int, folder: Folder) -> _Survey | None:
    """Reads the keys of a file that has rows, in one pass. It is `None` if a key comes back after others."""
    dataset = keys.dataset
    counter = _EventCounter(dataset, file)
    runs = counter.counting(keys.runs(dataset.row_groups(file)))
    first_runs = next(runs)
    if len(np.unique(first_runs.keys)) < len(first_runs.keys):
        return None  # A log shows that at once.

    lowest_key = None
    highest_key = None
    for entries in sorted_entries(chain([first_runs], runs), folder):
        if key_in_two_runs(entries) is not None:
            return None
        if lowest_key is None:
            lowest_key = entries["key"][0]
        highest_key = entries["key"][-1]

    return _Survey(
        event_counts=counter.event_counts.tolist(),
        first_event_rows=counter.first_event_rows.tolist(),
        first_event_end=counter.first_event_end,
        first_key=_for_json(counter.first_key),
        last_key=_for_json(counter.last_key),
        lowest_key=_for_json(lowest_key),
        highest_key=_for_json(highest_key),
    )


def _for_json(key: Any) -> Any:
    """A sortable key as a Python number or string. Latin-1 holds any bytes, and keeps their order."""
    value = key.item()
    return value.decode("latin-1") if isinstance(value, bytes) else value


class _EventCounter:
    """Counts the runs of one file on their way to being sorted. Its attributes are those of `_Survey`."""

    def __init__(self, dataset: Dataset, file: int) -> None:
        numbers = dataset.row_groups(file)
        self._file_start = dataset.file_start[file]
        self._group_starts = dataset.first[numbers.start : numbers.stop]
        self.event_counts = np.zeros(len(numbers), np.int64)
        self.first_event_rows = np.full(len(numbers), -1)
        self.first_event_end = 0
        self.first_key: Any = None
        self.last_key: Any = None

    def counting(self, all_runs: Iterable[KeyRuns]) -> Iterator[KeyRuns]:
        """Yields the runs unchanged."""
        for runs in all_runs:
            # These runs all begin in one batch, and so in one row group.
            group = self._group_starts.searchsorted(runs.edges[0], "right") - 1
            if self.event_counts[group] == 0:
                self.first_event_rows[group] = runs.edges[0] - self._file_start
            self.event_counts[group] += len(runs.keys)

            if self.first_key is None:
                self.first_key = runs.keys[0]
                self.first_event_end = int(runs.edges[1] - self._file_start)
            self.last_key = runs.keys[-1]
            yield runs


class _HitBatch(NamedTuple):
    """An Arrow batch of hits, and the rows of it at which events begin."""

    hits: Any
    event_starts: Array


class _Grouped(Derived):
    """The reader of the events that begin in one file."""

    def __init__(self, keys: Keys, file: int, groups: _EventGroups, wanted: Wanted) -> None:
        dataset = keys.dataset
        later_readers = [dataset.readers[later] for later in groups.later_files]
        edges_in_file = (groups.hit_edges - dataset.file_start[file]).tolist()
        super().__init__(dataset, file, Origins(later_readers, keys.names, edges_in_file))

        self._keys = keys
        self._hit_edges = groups.hit_edges
        self._hit_schema = unified_schema([self._inner, *later_readers], wanted)
        # The keys that the file stores, by name. Each becomes a top-level column, even out of a struct.
        self._key_paths = {
            leaf.name: leaf.path for path in keys.paths for leaf in self._hit_schema.find(path)
        }
        list_paths = [leaf.path for leaf in self._hit_schema.leaves if leaf.name not in self._key_paths]

        self.rows = groups.event_counts
        self.schema = self._event_schema(list_paths)

        # Each row group is taken to hold the same share of a column's values as of the file's hits.
        shares = np.diff(groups.hit_edges) / max(int(self._inner.rows.sum()), 1)
        measured = self._inner_values()
        self._set_values({path: shares * measured[path].sum() for path in list_paths if path in measured})

    def _event_schema(self, list_paths: Collection[Path]) -> Schema:
        """The keys, and then the hits' other columns, at `list_paths`, as lists."""
        hit_schema = self._hit_schema
        no_hits = empty_batch(hit_schema.actual)
        fields = []
        for name, path in self._key_paths.items():
            key_column = field_in(no_hits[path[0]], path[1:])
            fields.append(pa.field(name, key_column.type))
        fields += [_as_list(field) for field in pruned(hit_schema.actual, list_paths)]

        stored_fields = hit_schema.stored or ()
        stored = [field if field.name in self._key_paths else _as_list(field) for field in stored_fields]
        return schema_of_fields(fields, stored, hit_schema.unreadable)

    def read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Iterator[Any]:
        names = list(dict.fromkeys(leaf.path[0] for leaf in leaves))
        paths = {leaf.path for leaf in leaves if leaf.name not in self._key_paths}
        paths.update(self._key_paths.values())
        schema = pa.schema(pruned(self._hit_schema.actual, paths))
        batches = self._hit_batches(group, paths, schema)

        hits = pa.table(empty_batch(schema))  # those that have been read, and not yet given out
        event_starts: Array = np.empty(0, np.int64)  # the rows of `hits` at which events begin
        for first_event, end_event in stretches(int(self.rows[group]), rows):
            count = end_event - first_event
            # An event is whole once the next has begun, or the row group has ended.
            while len(event_starts) <= count:
                batch = next(batches, None)
                if batch is None:
                    break
                event_starts = np.append(event_starts, len(hits) + batch.event_starts)
                hits = pa.concat_tables([hits, pa.table(batch.hits)])

            end_hit = event_starts[count] if len(event_starts) > count else len(hits)
            # A file that is one event may have no hits, and then no row begins that event.
            starts = event_starts[:count] if self._keys.names else [0]
            events = self._events_of(hits[:end_hit], np.append(starts, end_hit), names)

            hits = hits[end_hit:]
            event_starts = event_starts[count:] - end_hit
            yield events

    def _events_of(self, hits: Any, offsets: Array, names: Sequence[str]) -> Any:
        """A batch with the columns `names`, whose event `i` has the hits from `offsets[i]` to the next."""
        columns = {}
        for name in names:
            if name in self._key_paths:
                path = self._key_paths[name]
                of_first_hits = hits[path[0]].take(offsets[:-1]).combine_chunks()
                columns[name] = field_in(of_first_hits, path[1:])
            else:
                columns[name] = lists_of(hits[name].combine_chunks(), np.diff(offsets))
        return pa.record_batch(columns)

    def _hit_batches(self, group: int, paths: Collection[Path], schema: Any) -> Iterator[_HitBatch]:
        """Yields the hits of one row group of events. They may lie in several stored row groups and files."""
        dataset = self._dataset
        start = int(self._hit_edges[group])
        end = int(self._hit_edges[group + 1])
        first_number = dataset.first.searchsorted(start, "right") - 1
        end_number = dataset.first.searchsorted(end)
        paths = {*paths, *self._keys.paths}

        last_key: list[Any] = []
        for number in range(first_number, end_number):
            row = int(dataset.first[number])
            # The last stored row group may be needed for a few hits only.
            batch_rows = min(step_rows(dataset, number, paths), end - row)
            for decoded in arrow_batches(dataset, number, paths, batch_rows):
                hits = decoded[max(start - row, 0) : end - row]
                row += len(decoded)
                if len(hits):
                    key_parts = self._keys.non_null_parts(hits, number)
                    hits = with_types(hits, schema, dataset.reader(number).name)
                    yield _HitBatch(hits, run_starts(key_parts, last_key))
                    last_key = [part[-1:] for part in key_parts]
                if row >= end:
                    break


def _as_list(field: Any) -> Any:
    return pa.field(field.name, pa.list_(field.type))
