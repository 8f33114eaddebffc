"""Fetches the rows of a side table by their keys or numbers, in memory that does not grow with the table.

A small table is held in memory. A large one has its keys sorted on disk, and its values are read where they
are. Only if that decodes many rows in vain, because the table has huge row groups or is in another order
than the events, are the columns copied to a file that can be read at any place.
"""

from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path as Folder
from threading import Lock
from typing import IO, Any
from uuid import uuid4

import numpy as np
import pyarrow as pa

from jaggraph._dataset.row_groups import rechunked
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Path
from jaggraph._files.mapped import mapped, release
from jaggraph._formats import key_index
from jaggraph._formats.arrow_arrays import no_rows, pruned, with_types
from jaggraph._formats.derived import Origins, arrow_batches, step_rows
from jaggraph._formats.keys import Keys
from jaggraph._offsets import Array
from jaggraph._settings.fingerprint import fingerprint

MEMORY_ROWS = 1 << 20  # the most keys that are sorted in memory
MEMORY_BYTES = 32 << 20  # the most values that are held in memory
_MOST_DECODED = 8  # for each row that is used


class SideTable:
    """The row groups `numbers` of the dataset of `keys`, whose columns get the types of `schema`.

    `usual` are the columns that a copy should have, so that one serves for all that is asked.
    """

    def __init__(
        self, keys: Keys, numbers: range, schema: Any, usual: Collection[Path], many: bool, folder: Folder
    ) -> None:
        self._keys, self._schema, self._usual, self._many, self._folder = keys, schema, usual, many, folder
        self.dataset, self._numbers = keys.dataset, numbers
        self.start, self.stop = (int(self.dataset.first[end]) for end in (numbers.start, numbers.stop))
        readers = [self.dataset.readers[file] for file in np.unique(self.dataset.file[numbers])]
        self._identity = Origins(readers).version_id or uuid4().hex
        self._lock = Lock()
        self._index: tuple[Array, Any] | None = None
        self._copies: dict[frozenset[Path], _Copy | None] = {}
        self.decoded = self.used = 0  # rows, of those that were read in place

    def entries(self) -> Array:
        """The sorted keys. Making them finds any key that is there twice."""
        with self._lock:
            if self._index is None and self.stop - self.start <= MEMORY_ROWS:
                self._index = np.concatenate(list(self._sorted()) or [np.empty(0)]), None
            elif self._index is None:
                name = self._name("keys", self._keys.names, self._keys.forms(), self._many)
                content = mapped(
                    self._folder, name, lambda file: key_index.write_entries(self._sorted(), file)
                )
                self._index = key_index.read_entries(content), content
            return self._index[0]

    def find(self, keys: Array) -> tuple[Array, Array]:
        """How many rows each of `keys` has, and those rows."""
        found = key_index.find(self.entries(), keys)
        release(self._index and self._index[1])
        return found

    def schema(self, paths: Collection[Path]) -> Any:
        return pa.schema(pruned(self._schema, paths))

    def batches(self, number: int, paths: Collection[Path]) -> Iterator[Any]:
        schema, file = self.schema(paths), self.dataset.reader(number).name
        for batch in arrow_batches(self.dataset, number, paths, None):
            yield with_types(batch, schema, file)

    def copy(self, paths: Collection[Path]) -> "_Copy | None":
        """A copy with those columns, if there is one or it is time to make one."""
        paths = frozenset([*paths, *self._usual])
        with self._lock:
            wasteful = self.decoded > max(self.stop - self.start, _MOST_DECODED * self.used)
            if paths not in self._copies or (wasteful and self._copies[paths] is None):
                self._copies[paths] = self._copied(paths, wasteful)
            return self._copies[paths]

    def _copied(self, paths: frozenset[Path], wasteful: bool) -> "_Copy | None":
        batches = chain.from_iterable(self.batches(number, paths) for number in self._numbers)
        if self.dataset.sizes(paths)[self._numbers].sum() <= MEMORY_BYTES:
            return _Copy([pa.concat_batches(batches)], None)

        def write(file: IO[bytes]) -> None:
            with pa.ipc.new_file(file, self.schema(paths)) as writer:
                for batch in rechunked(batches, step_rows(self.dataset, self._numbers[0], paths)):
                    writer.write_batch(batch)

        name = self._name("values", sorted(paths), str(self.schema(paths)))
        if (content := mapped(self._folder, name, write if wasteful else None)) is None:
            return None
        reader = pa.ipc.open_file(pa.py_buffer(content))
        return _Copy([reader.get_batch(number) for number in range(reader.num_record_batches)], content)

    def _name(self, *parts: Any) -> str:
        return fingerprint([self._identity, self.start, *parts])

    def _sorted(self) -> Iterator[Array]:
        for entries in key_index.sorted_entries(self._keys.runs(self._numbers), self._folder):
            if not self._many and (repeat := key_index.repeat_in(entries, in_one_run=True)):
                first, second = (self.dataset.reader_of_row(row).name for row in repeat[1:])
                where = f"twice in {first}" if first == second else f"in both {first} and {second}"
                raise DataError(
                    f"{self._keys.shown(repeat.key)} is {where}. A joined table needs one row for each key. "
                    'Keep one; or add a column to the key, such as "file()" if ids restart in each file; or '
                    "set many, for lists."
                )
            yield entries


class _Copy:
    """Batches that all have the same length, except the last."""

    def __init__(self, batches: list[Any], mapping: Any) -> None:
        self.batches, self.mapping = batches, mapping
        release(mapping)


class Cursor:
    """Takes rows of some columns. It keeps its place in the table, so rows that rise are decoded once."""

    def __init__(self, table: SideTable, paths: Collection[Path]) -> None:
        self._table, self._paths = table, paths
        self._schema = table.schema(paths)
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = ()
        self._start = self._end = 0  # the rows at which the batch begins and its row group ends

    def take(self, rows: Array) -> Any:
        """Those rows as an Arrow batch."""
        order, parts = np.argsort(rows), []
        left = rows[order]
        while len(left):
            start, batch, mapping = self._batch_with(int(left[0]))
            count = int(left.searchsorted(start + len(batch)))
            parts.append(
                with_types(batch.select(self._schema.names).take(left[:count] - start), self._schema, "")
            )
            left = left[count:]
            self._table.used += count
            release(mapping)
        if not parts:
            return no_rows(self._schema)
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return pa.concat_batches(parts).take(back)

    def _batch_with(self, row: int) -> tuple[int, Any, Any]:
        """The batch that has a row, after the row at which it begins, and then its mapped file if any."""
        table = self._table
        if copy := table.copy(self._paths):
            self._batches, self._batch = iter(()), ()
            number, place = divmod(row - table.start, len(copy.batches[0]))
            return row - place, copy.batches[number], copy.mapping
        if not self._start <= row < self._end:
            number = int(table.dataset.first.searchsorted(row, "right")) - 1
            self._start, self._end = table.dataset.first[number : number + 2].tolist()
            self._batches, self._batch = table.batches(number, self._paths), ()
        while row >= self._start + len(self._batch):
            self._start, self._batch = self._start + len(self._batch), next(self._batches)
            table.decoded += len(self._batch)
        return self._start, self._batch, None
