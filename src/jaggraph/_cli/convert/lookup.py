"""A table that is searched by key and lives on disk, so that it may be larger than memory."""

import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from jaggraph._cli.convert.keys import longest, sortable

_STEP = 1 << 20


class Lookup:
    """Holds `(file name, table)` chunks of one schema, at least one, whose first column is from `as_keys`."""

    def __init__(self, chunks: Iterable[tuple[str, pa.Table]], scratch: Path) -> None:
        self._scratch = scratch
        self._files: list[str] = []
        self._width, sizes, writer = 0, [0], None
        # The files have no name, so their space is freed with the last mapping of them.
        with tempfile.TemporaryFile(dir=scratch) as sink:
            for file, table in chunks:
                if writer is None:
                    self.schema, writer = table.schema, pa.ipc.new_file(sink, table.schema)
                for batch in table.combine_chunks().to_batches():
                    writer.write_batch(batch)
                    self._files.append(file)
                    sizes.append(len(batch))
                    self._width = max(self._width, longest(batch.column(0)))
            assert writer is not None
            writer.close()
            sink.flush()
            reader = pa.ipc.open_file(pa.py_buffer(np.memmap(sink, mode="r")))
        self._starts = np.cumsum(sizes)
        self.rows = int(self._starts[-1])
        self.key_type = self.schema.field(0).type
        self._batches = [reader.get_batch(number) for number in range(reader.num_record_batches)]
        self._sorted = self._mapped(sortable(pa.array([], self.key_type), self._width).dtype)
        for start, keys in self._keys():
            self._sorted[start : start + len(keys)] = keys
        self._sorted.sort()

    def repeat(self) -> tuple[Any, str, str] | None:
        """A key that is in two rows, and the file of each."""
        for start in range(0, self.rows, _STEP):
            keys = self._sorted[start : start + _STEP + 1]
            if len(twice := keys[1:][keys[1:] == keys[:-1]]):
                rows = [at + row for at, part in self._keys() for row in np.flatnonzero(part == twice[0])[:2]]
                first, second = np.searchsorted(self._starts, rows[:2], side="right") - 1
                return self.take(np.array(rows[:1]))[0][0].as_py(), self._files[first], self._files[second]
        return None

    def find(self, keys: pa.Array) -> NDArray[np.int64]:
        """The row of each key, or -1. No key may be in two rows."""
        if self.rows == 0:
            return np.full(len(keys), -1)
        wanted = sortable(keys, self._width)
        places = np.minimum(np.searchsorted(self._sorted, wanted), self.rows - 1)
        return np.where(self._sorted[places] == wanted, self._row_of[places], -1)

    def take(self, rows: NDArray[np.int64]) -> pa.Table:
        """The given rows. Arrow's own `take` would first copy the whole table into one piece."""
        if len(rows) == 0:
            return self.schema.empty_table()
        order = np.argsort(rows)
        ascending = rows[order]
        cuts = np.searchsorted(ascending, self._starts)
        parts = [
            self._batches[number].take(ascending[cuts[number] : cuts[number + 1]] - self._starts[number])
            for number in np.flatnonzero(np.diff(cuts))
        ]
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return pa.Table.from_batches(parts).take(back)

    @cached_property
    def _row_of(self) -> NDArray[np.int64]:
        """The row of each sorted key. `argsort` would need all of them in memory."""
        rows = self._mapped(np.dtype(np.int64))
        for start, keys in self._keys():
            # Searching in ascending order visits each page of the file once.
            order = np.argsort(keys)
            rows[np.searchsorted(self._sorted, keys[order])] = start + order
        return rows

    def _keys(self) -> Iterator[tuple[int, NDArray[Any]]]:
        for start, batch in zip(self._starts, self._batches, strict=False):
            yield start, sortable(batch.column(0), self._width)

    def _mapped(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        # A full disk is an error when a file is written, but a crash when a sparse mapping is.
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            for start in range(0, self.rows + 1, _STEP):
                file.write(bytes(min(_STEP, self.rows + 1 - start) * dtype.itemsize))
            file.flush()
            return np.asarray(np.memmap(file, dtype, "r+"))[: self.rows]
