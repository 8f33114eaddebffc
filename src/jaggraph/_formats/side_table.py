"""Fetches the rows of a side table by their keys or numbers, in memory that does not grow with the table.

A small table is held in memory. A large one has its keys sorted on disk, and its values are read where they
are. Only if that decodes many rows in vain, because the table has huge row groups or is in another order
than the events, are the columns copied to a file that can be read at any place.

`SideTable` holds what all threads share: the index of the keys, and any copy. What lies on disk is mapped for
each use, so it takes neither memory nor an open file in between. Each read has a `RowFetcher` of its own.
Rows are numbered through all the files of the table's dataset.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import chain
from mmap import mmap
from threading import Lock
from typing import IO, Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa

from jaggraph._dataset.arrow_arrays import empty_batch, pruned, with_types
from jaggraph._dataset.row_groups import rechunked
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Path
from jaggraph._files.mapped import MappedFiles, release
from jaggraph._files.remote import holding_nothing_open
from jaggraph._formats import key_index
from jaggraph._formats.derived import Origins, arrow_batches, step_rows
from jaggraph._formats.keys import Keys
from jaggraph._offsets import Array
from jaggraph._settings.fingerprint import fingerprint

MEMORY_ROWS = 1 << 20  # the most keys whose index is held in memory
MEMORY_BYTES = 32 << 20  # the most values that are held in memory
_MOST_DECODED = 8  # rows for each row that is used, before a copy is made


class _ColumnCopy(NamedTuple):
    """Some columns of a whole side table, of which any row can be taken without decoding.

    Attributes:
        batch: Gives an Arrow batch by its number.
        batch_rows: The length of every batch but the last.
        mapping: The mapped file that they lie in, or `None` if they are in memory.
    """

    batch: Callable[[int], Any]
    batch_rows: int
    mapping: mmap | None


class _PlacedBatch(NamedTuple):
    """An Arrow batch of a side table, the row at which it begins, and any mapped file that it lies in."""

    batch: Any
    start: int
    mapping: mmap | None


class SideTable:
    """The rows of a joined table that one file of events may match: all, or those of one paired file.

    Attributes:
        dataset: The whole joined table.
        start: The first of these rows in `dataset`.
        row_count: How many rows there are.
        rows_decoded: How many rows the `RowFetcher`s have decoded from the table's own files.
        rows_used: How many rows they were asked for.
    """

    def __init__(
        self,
        keys: Keys,
        numbers: range,
        schema: Any,
        wanted_paths: Collection[Path],
        many: bool,
        files: MappedFiles,
        may_use_memory: bool,
    ) -> None:
        """
        Args:
            keys: The key columns of the table.
            numbers: The row groups of the table that have these rows.
            schema: The Arrow schema that the columns are cast to.
            wanted_paths: The columns that every copy gets, so that one copy serves for all that is asked.
            many: Whether a key may have several rows.
            files: Where an index or copy is kept on disk.
            may_use_memory: Whether a small index or copy is held in memory instead.
        """
        self._keys = keys
        self._numbers = numbers
        self._schema = schema
        self._wanted_paths = wanted_paths
        self._many = many
        self._files = files
        self._may_use_memory = may_use_memory

        self.dataset = keys.dataset
        self.start = int(self.dataset.first[numbers.start])
        self.row_count = int(self.dataset.first[numbers.stop]) - self.start
        self.rows_decoded = 0
        self.rows_used = 0

        readers = [self.dataset.readers[file] for file in np.unique(self.dataset.file[numbers])]
        # Without a version, nothing shows that a kept file is still right, so no other table may find it.
        self._version_id = Origins(readers).version_id or uuid4().hex

        self._lock = Lock()
        self._entries: Array | None = None
        self._copies_in_memory: dict[frozenset[Path], _ColumnCopy | None] = {}

    def load(self) -> None:
        """Makes the index, and any copy in memory, ahead of their first use."""
        if self.row_count == 0:
            return
        if self._keys.names:
            self.entries()
        self.copy(self._wanted_paths)

    def _file_key(self, *settings: Any) -> str:
        """The key under which an index or a copy with those settings is kept in the folder."""
        return fingerprint([self._version_id, self.start, *settings])

    # Keys

    def find(self, keys: Array) -> tuple[Array, Array]:
        """How many rows each of the sortable `keys` has; and all those rows, one key after another."""
        return key_index.find(self.entries(), keys)

    def entries(self) -> Array:
        """The index of the keys, which is made on first use. Without `many`, a repeated key is an error."""
        with self._lock:
            if not self._may_use_memory or self.row_count > MEMORY_ROWS:
                return self._index_on_disk()
            if self._entries is None:
                self._entries = self._index_in_memory()
            return self._entries

    def _index_in_memory(self) -> Array:
        parts = list(self._index_parts())
        return np.concatenate(parts) if parts else np.empty(0)

    def _index_on_disk(self) -> Array:
        def write(file: IO[bytes]) -> None:
            key_index.write_entries(self._index_parts(), file)

        file_key = self._file_key("keys", self._keys.names, self._keys.conversions(), self._many)
        return key_index.read_entries(self._files.mapped(file_key, write))

    def _index_parts(self) -> Iterator[Array]:
        for entries in key_index.sorted_entries(self._keys.runs(self._numbers), self._files.folder):
            if not self._many:
                self._refuse_repeated_key(entries)
            yield entries

    def _refuse_repeated_key(self, entries: Array) -> None:
        repeat = key_index.key_in_two_rows(entries)
        if repeat is None:
            return
        first = self.dataset.reader_of_row(repeat.first_row).name
        second = self.dataset.reader_of_row(repeat.second_row).name
        where = f"twice in {first}" if first == second else f"in both {first} and {second}"
        raise DataError(
            f"{self._keys.shown(repeat.key)} is {where}. A joined table needs one row for each key. "
            'Keep one; or add a column to the key, such as "file()" if ids restart in each file; or '
            "set many, for lists."
        )

    # Values

    def schema(self, paths: Collection[Path]) -> Any:
        """The Arrow schema of the columns at `paths`."""
        return pa.schema(pruned(self._schema, paths))

    def batches(self, number: int, paths: Collection[Path]) -> Iterator[Any]:
        """Decodes those columns of row group `number` from the table's own file."""
        schema = self.schema(paths)
        file = self.dataset.reader(number).name
        for batch in arrow_batches(self.dataset, number, paths):
            yield with_types(batch, schema, file)

    def copy(self, paths: Collection[Path]) -> _ColumnCopy | None:
        """A copy with those columns, if there is one or it is time to make one."""
        paths = frozenset([*paths, *self._wanted_paths])
        with self._lock:
            if paths not in self._copies_in_memory:
                self._copies_in_memory[paths] = self._copy_in_memory(paths)
            # A copy costs one decoding of the whole table, so it waits until more than that has been spent.
            is_wasteful = self.rows_decoded > max(self.row_count, _MOST_DECODED * self.rows_used)
            return self._copies_in_memory[paths] or self._copy_on_disk(paths, may_write=is_wasteful)

    def _copy_in_memory(self, paths: frozenset[Path]) -> _ColumnCopy | None:
        if not self._may_use_memory or self.dataset.sizes(paths)[self._numbers].sum() > MEMORY_BYTES:
            return None
        batch = pa.concat_batches(self._all_batches(paths))
        return _ColumnCopy(lambda _: batch, len(batch), None)

    def _copy_on_disk(self, paths: frozenset[Path], may_write: bool) -> _ColumnCopy | None:
        """The copy that any worker, rank or run has left; failing that, a new one if `may_write`."""
        schema = self.schema(paths)

        def write(file: IO[bytes]) -> None:
            batch_rows = step_rows(self.dataset, self._numbers[0], paths)
            with pa.ipc.new_file(file, schema) as writer:
                for batch in rechunked(self._all_batches(paths), batch_rows):
                    writer.write_batch(batch)

        file_key = self._file_key("values", sorted(paths), str(schema))
        mapping = self._files.mapped(file_key, write if may_write else None)
        if mapping is None:
            return None
        reader = pa.ipc.open_file(pa.py_buffer(mapping))
        return _ColumnCopy(reader.get_batch, len(reader.get_batch(0)), mapping)

    def _all_batches(self, paths: Collection[Path]) -> Iterator[Any]:
        return chain.from_iterable(self.batches(number, paths) for number in self._numbers)


class RowFetcher:
    """Takes rows of the columns at `paths` from a side table, by their numbers.

    While the table has no copy, this decodes its files. It keeps its place in them from one call to the next,
    so rows that are asked for in rising order are decoded only once.
    """

    def __init__(self, table: SideTable, paths: Collection[Path]) -> None:
        self._table = table
        self._paths = paths
        self._schema = table.schema(paths)

        # The place in the table's files:
        self._batch: Any = ()  # the batch that was decoded last
        self._batch_start = 0  # the row at which it begins
        self._later_batches: Iterator[Any] = iter(())  # the rest of its row group
        self._group_end = 0  # the row at which that ends

    def take(self, rows: Array) -> Any:
        """An Arrow batch of those rows, which may come in any order and more than once."""
        if len(rows) == 0:
            return empty_batch(self._schema)

        order = np.argsort(rows)
        remaining = rows[order]
        pieces = []
        copy = None
        while len(remaining):
            copy = copy or self._table.copy(self._paths)
            batch, start, mapping = self._batch_with(int(remaining[0]), copy)
            count = int(remaining.searchsorted(start + len(batch)))
            piece = batch.select(self._schema.names).take(remaining[:count] - start)
            # A copy may have more fields in a struct than were asked for. The cast drops those.
            pieces.append(with_types(piece, self._schema, ""))
            remaining = remaining[count:]
            self._table.rows_used += count
            release(mapping)

        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(order))
        return pa.concat_batches(pieces).take(inverse_order)

    def _batch_with(self, row: int, copy: _ColumnCopy | None) -> _PlacedBatch:
        """The batch that holds `row`: from the table's copy if it has one, or else from its files."""
        if copy is None:
            # Each lane of the loader may hold one file open, and that is the file of its events.
            with holding_nothing_open():
                self._decode_up_to(row)
            return _PlacedBatch(self._batch, self._batch_start, None)

        # The files are no longer needed.
        self._later_batches = iter(())
        self._batch = ()
        index, row_in_batch = divmod(row - self._table.start, copy.batch_rows)
        return _PlacedBatch(copy.batch(index), row - row_in_batch, copy.mapping)

    def _decode_up_to(self, row: int) -> None:
        """Makes `_batch` the batch that holds `row`. A row group can only be decoded from its start."""
        table = self._table
        lies_ahead_in_group = self._batch_start <= row < self._group_end
        if not lies_ahead_in_group:
            number = int(table.dataset.first.searchsorted(row, "right")) - 1
            self._batch = ()
            self._batch_start = int(table.dataset.first[number])
            self._later_batches = table.batches(number, self._paths)
            self._group_end = int(table.dataset.first[number + 1])
        while row >= self._batch_start + len(self._batch):
            self._batch_start += len(self._batch)
            self._batch = next(self._later_batches)
            table.rows_decoded += len(self._batch)
