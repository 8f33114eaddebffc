"""Brings together the rows of each key, where they lie all over a table, as in a log in the order of time.

    row  user  item           user  item
     0     9    a               9    a
     1     7    b       ->      9    c
     2     9    c               7    b

The keys come in the order of their first rows, and the rows of a key keep their order. Each key goes to the
file that has its first row. `grouping` then makes events of the result, as of any other table.

It takes three steps, in memory that does not grow with the table. The result of each is kept on disk.

1. **The index** has an entry for each key, with its first row and its number of rows. It is sorted by key.
2. **The plan** cuts the keys, in the order of their first rows, into row groups.
3. **The copy** has the wanted columns of all rows, sorted by their key's first row. Epochs read only that.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from jaggraph._dataset.arrow_arrays import pruned, schema_of_fields, unified_schema, with_types
from jaggraph._dataset.reader import Reader, Wanted
from jaggraph._dataset.row_groups import Rows, rechunked, sliced
from jaggraph._dataset.schema import Leaf, Schema
from jaggraph._expressions.terms import Path
from jaggraph._files import store
from jaggraph._files.mapped import MappedFiles, Write, release
from jaggraph._formats import key_index
from jaggraph._formats.derived import Derived, Origins, arrow_batches
from jaggraph._formats.keys import KeyRuns, Keys, sortable
from jaggraph._formats.row_sorting import sorted_rows
from jaggraph._offsets import Array, offsets_of
from jaggraph._settings.fingerprint import fingerprint

KEPT_ROWS = 1 << 20  # A source with no more rows is gathered anew in each run, and leaves nothing on disk.
BLOCK_BYTES = 1 << 18  # about, of a batch in the copy. Each open row group holds one in memory.
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)

# How many row groups so many events and hits fill, for arrays of both
GroupsFilled = Callable[[Array, Array], Array]


class _Plan(NamedTuple):
    """The row groups of the gathered rows. It is kept on disk as a JSON list, in the order of these fields.

    Attributes:
        files, keys, rows: For each row group, its file, and how many keys and rows it has.
        varying_folders: The names of the `key=value` folders that differ among the rows of some key.
    """

    files: list[int]
    keys: list[int]
    rows: list[int]
    varying_folders: list[str]


class Gathering:
    """The rows of some consecutive `files` of the keys' dataset. Making one takes all three steps.

    Attributes:
        schema: Holds the rows of all those files. A folder that varies within a key is a column in it.
        values_per_row: For each wanted column, about how many values a row has.
        group_starts: The gathered row at which each row group of the `plan` begins, and then their number.
        readers: For each of the files, the reader of the keys that begin in it.
    """

    def __init__(
        self, keys: Keys, files: range, wanted: Wanted, kept: MappedFiles, groups_filled: GroupsFilled
    ) -> None:
        self.dataset = dataset = keys.dataset
        self._keys = keys
        self._files = files
        self._kept = kept
        self._numbers = range(dataset.row_groups(files[0]).start, dataset.row_groups(files[-1]).stop)
        self._row_count = int(dataset.rows[self._numbers].sum())

        self.origins = Origins(dataset.readers[files.start : files.stop], "gathered", keys.names)
        # Without a version, nothing would show that a kept file is still right.
        self._is_lasting = self.origins.version_id is not None and dataset.first[-1] > KEPT_ROWS
        self._version_id = self.origins.version_id or uuid4().hex

        plan_key = self._name("plan") if self._is_lasting else None
        self.plan = _Plan(*store.remembered(plan_key, lambda: self._planned(groups_filled)))
        self.schema = self._schema(wanted)
        names = None if wanted is None else frozenset(wanted)
        self._wanted_paths = {leaf.path for leaf in self.schema.under(names)}
        self._key_paths = {leaf.path for path in keys.paths for leaf in self.schema.find(path)}
        self._wanted_paths |= self._key_paths
        if self._wanted_paths:
            self._copy(self._wanted_paths)  # Workers that are forked later would otherwise each make it.
        pa.default_memory_pool().release_unused()  # or each of those would copy the pages that sorting left

        self.values_per_row = {path: dataset.values_per_row(path, files) for path in self._wanted_paths}
        self.group_starts = offsets_of(np.array(self.plan.rows))
        group_edges = np.searchsorted(self.plan.files, [*files, files.stop]).tolist()
        self.readers = [
            Gathered(self, file, range(*group_edges[place : place + 2])) for place, file in enumerate(files)
        ]

    def _name(self, *subject: Any) -> str:
        """The name under which something is kept on disk."""
        return fingerprint([*subject, self._version_id, self._keys.conversions()])

    def _file(self, write: Write, *subject: Any) -> Any:
        return self._kept.mapped(self._name(*subject), write, is_lasting=self._is_lasting)

    def _schema(self, wanted: Wanted) -> Schema:
        readers = [self.dataset.readers[file] for file in np.unique(self.dataset.file[self._numbers])]
        schema = unified_schema(readers, wanted)
        folders = [pa.field(name, self.dataset.common((name,)).type) for name in self.plan.varying_folders]
        if not folders:
            return schema
        return schema_of_fields([*schema.actual, *folders], list(schema.stored or ()), schema.unreadable)

    @contextmanager
    def _progress(self, label: str) -> Iterator[Any]:
        """A bar for a sort, in which each row counts once on its way in and once on its way out."""
        bar_format = "{l_bar}{bar}| {elapsed}<{remaining}"
        with tqdm(
            desc=label, total=2 * self._row_count, leave=False, delay=0.5, bar_format=bar_format
        ) as bar:
            yield bar

    # 1. The index

    def _index(self) -> tuple[Array, Any]:
        """The entries, and the mapped file that they lie in. Their `start` is counted within these files."""
        mapping = self._file(self._write_index, "keys")
        return key_index.read_entries(mapping), mapping

    def _write_index(self, file: IO[bytes]) -> None:
        first_row = self.dataset.file_start[self._files.start]
        with self._progress("Finding the events") as bar:

            def runs() -> Iterator[KeyRuns]:
                for some in self._keys.runs(self._numbers):
                    bar.update(int(some.edges[-1] - some.edges[0]))
                    yield some._replace(edges=some.edges - first_row)

            def parts() -> Iterator[Array]:
                for entries in key_index.sorted_entries(runs(), self._kept.folder):
                    bar.update(int((entries["stop"] - entries["start"]).sum()))
                    yield key_index.one_for_each_key(entries)

            key_index.write_entries(parts(), file)

    def _with_first_rows(self, paths: Collection[Path]) -> Iterator[tuple[int, Any, Array]]:
        """Those columns of all rows, in batches. Each has its row group, and the first row of each key."""
        entries, mapping = self._index()
        for number in self._numbers:
            for batch in arrow_batches(self.dataset, number, {*paths, *self._keys.paths}):
                keys = sortable(self._keys.non_null_parts(batch, number))
                first_rows = key_index.first_rows(entries, keys)
                release(mapping)
                yield number, batch, first_rows

    def _file_of(self, rows: Array) -> Array:
        """The file that has each of some rows, which are counted within these files."""
        file_start = self.dataset.file_start
        files: Array = file_start.searchsorted(rows + file_start[self._files.start], "right") - 1
        return files

    # 2. The plan

    def _planned(self, groups_filled: GroupsFilled) -> _Plan:
        """A row group ends where a file's keys do, and where the keys so far fill one more."""
        sizes: dict[tuple[int, int], Array] = {}  # the keys and rows of each, by its file and its number
        keys_before = 0
        rows_before = 0
        for part in sorted_rows(self._first_rows_and_counts(), self._kept.folder):
            first_rows, counts = (column.to_numpy() for column in part.columns)
            row_edges = rows_before + offsets_of(counts)
            numbers = groups_filled(keys_before + np.arange(len(part)), row_edges[:-1])
            files = self._file_of(first_rows)
            cuts = np.flatnonzero((np.diff(numbers) != 0) | (np.diff(files) != 0)) + 1
            for start, stop in zip([0, *cuts], [*cuts, len(part)], strict=True):
                size = sizes.setdefault((int(files[start]), int(numbers[start])), np.zeros(2, np.int64))
                size += (stop - start, row_edges[stop] - row_edges[start])
            keys_before += len(part)
            rows_before = int(row_edges[-1])

        key_counts, row_counts = np.array(list(sizes.values())).T.tolist()
        return _Plan([file for file, _ in sizes], key_counts, row_counts, self._varying_folders())

    def _first_rows_and_counts(self) -> Iterator[Any]:
        entries, mapping = self._index()
        block_entries = max(BLOCK_BYTES // entries.itemsize, 1)
        for start in range(0, len(entries), block_entries):
            block = entries[start : start + block_entries]
            yield pa.record_batch({"first": block["start"].copy(), "rows": block["stop"] - block["start"]})
            release(mapping)

    def _varying_folders(self) -> list[str]:
        """In a log that lies in `day=...` folders, the day belongs to each row and not to the event."""
        readers = self.dataset.readers
        with_rows = np.unique(self.dataset.file[self._numbers])
        undecided = {}  # for each folder's name, a number for its value in each file
        for leaf in self.dataset.leaves():
            if leaf.index < 0 and all(leaf.name in readers[file].partitions for file in with_rows):
                values = [repr(reader.partitions.get(leaf.name)) for reader in readers]
                _, numbers = np.unique(values, return_inverse=True)
                if len(set(numbers[with_rows])) > 1 and leaf.name not in self._keys.names:
                    undecided[leaf.name] = numbers

        varying: list[str] = []
        batches = self._with_first_rows(())
        while len(varying) < len(undecided) and (found := next(batches, None)):
            number, _, first_rows = found
            first_files = self._file_of(first_rows)
            for name, numbers in undecided.items():
                if name not in varying and (numbers[first_files] != numbers[self.dataset.file[number]]).any():
                    varying.append(name)
        return [name for name in undecided if name in varying]

    # 3. The copy

    def blocks(self, paths: Collection[Path], start: int, stop: int) -> Iterator[Any]:
        """Those columns of the gathered rows from `start` to `stop`, in batches of any size."""
        is_wanted = self._wanted_paths.issuperset(paths)
        mapping, copy_schema = self._copy(self._wanted_paths if is_wanted else {*paths, *self._key_paths})
        schema = pa.schema(pruned(self.schema.actual, paths))
        fields = [copy_schema.get_field_index(name) for name in schema.names]
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        reader = pa.ipc.open_file(pa.py_buffer(mapping), options=options)

        block_rows = int(reader.schema.metadata[b"block_rows"])
        for number in range(start // block_rows, (stop - 1) // block_rows + 1):
            block = reader.get_batch(number)
            release(mapping)
            first = number * block_rows
            # The copy may have more fields in a struct than were asked for. The cast drops those.
            yield with_types(block[max(start - first, 0) : stop - first], schema, "")

    def _copy(self, paths: Collection[Path]) -> tuple[Any, Any]:
        """The mapped file that has those columns, and their schema."""
        schema = pa.schema(pruned(self.schema.actual, paths))

        def write(file: IO[bytes]) -> None:
            total_bytes = int(self.dataset.sizes(paths)[self._numbers].sum())
            block_rows = max(BLOCK_BYTES * self._row_count // total_bytes, 1)
            described = schema.with_metadata({"block_rows": str(block_rows)})
            with pa.ipc.new_file(file, described, options=_COMPRESSED) as writer:
                for block in rechunked(self._gathered_rows(paths, schema), block_rows):
                    writer.write_batch(block)

        return self._file(write, "rows", sorted(paths), str(schema)), schema

    def _gathered_rows(self, paths: Collection[Path], schema: Any) -> Iterator[Any]:
        self._index()  # Its progress bar comes first.
        with self._progress("Gathering each event's rows") as bar:

            def numbered() -> Iterator[Any]:
                for number, batch, first_rows in self._with_first_rows(paths):
                    rows = _typed(batch, schema, self.dataset.reader(number))
                    bar.update(len(rows))
                    yield rows.add_column(0, "", pa.array(first_rows))

            for part in sorted_rows(numbered(), self._kept.folder):
                bar.update(len(part))
                yield part.remove_column(0)


def _typed(batch: Any, schema: Any, reader: Reader) -> Any:
    """A batch in the types of all files. A struct that has none of the wanted fields here is null."""
    for name in set(schema.names).difference(batch.schema.names):
        batch = batch.append_column(name, pa.nulls(len(batch)))
    return with_types(batch, schema, reader.name)


class Gathered(Derived):
    """The reader of the rows whose keys begin in one file. They are the row groups `groups` of the plan.

    Attributes:
        key_counts: For each row group, its number of keys.
    """

    def __init__(self, gathering: Gathering, file: int, groups: range) -> None:
        super().__init__(gathering.dataset, file, gathering.origins)
        plan = gathering.plan
        self._gathering = gathering
        self._edges = gathering.group_starts[groups.start : groups.stop + 1]
        self.partitions = {
            name: value for name, value in self.partitions.items() if name not in plan.varying_folders
        }
        self.schema = gathering.schema
        self.rows = np.diff(self._edges)
        self.key_counts = np.array(plan.keys[groups.start : groups.stop], np.int64)
        self._set_values({path: self.rows * count for path, count in gathering.values_per_row.items()})

    def read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Iterator[Any]:
        start, stop = self._edges[group : group + 2].tolist()
        """Any batch may be shorter than `rows`, which suits `grouping`, the only caller.

        Joined blocks would take more memory: a shuffle has many row groups open, and each holds a batch.
        """
        return sliced(self._gathering.blocks([leaf.path for leaf in leaves], start, stop), rows)
