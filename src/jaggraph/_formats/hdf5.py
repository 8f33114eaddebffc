"""The reader of an HDF5 file, whose datasets have a row for each event."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import h5py
import numpy as np
import pyarrow as pa

from jaggraph._dataset import row_groups
from jaggraph._dataset.reader import Batches, FileReader, TextOptions, Wanted, naming
from jaggraph._dataset.row_groups import Rows, group_rows, next_rows, side_by_side
from jaggraph._dataset.schema import Leaf, is_named, shared_schema, unreadable_error
from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._formats.hdf5_columns import Hdf5Column, Stored, Survey
from jaggraph._formats.hdf5_file import Stream
from jaggraph._formats.hdf5_values import Opener
from jaggraph._hashing import digest
from jaggraph._offsets import Array


class Hdf5Reader(FileReader):
    """A column is a dataset's path with dots, or a field of a compound dataset.

    The file has as many rows as most of the wanted columns; a dataset of another length is unreadable.
    """

    def __init__(self, file: File, wanted: Wanted, options: TextOptions) -> None:
        super().__init__(file, wanted, options)
        if self.sources:
            self.content_id = (
                f"{self.content_id}:{digest([self._source_ids[source] for source in self.sources])}"
            )
        versions = [(each.name, each.version_id, ends) for each, ends in self._source_ids.items()]
        known = self.version_id and all(source.version_id for source in self._source_ids)
        self.version_id = f"{self.version_id}:{digest(versions)}" if known else None

    def check_unchanged(self) -> None:
        super().check_unchanged()
        for source in self.sources:
            self._check_source(source)

    def _describe(self, wanted: frozenset[str] | None) -> None:
        survey = Survey(self.file, wanted)
        refused = survey.refused
        lengths = {name: each.stored.rows for name, each in survey.columns.items() if name not in refused}
        # A name that is a dataset's own does not also mean the datasets that begin with it, as `id.seq` does.
        groups = wanted and wanted - lengths.keys()
        asked = [n for name, n in lengths.items() if name in (wanted or ()) or is_named(name, groups)]
        votes = Counter(asked or lengths.values())
        total = max(votes, key=lambda length: (votes[length], length), default=0)
        unreadable = refused | {
            name: f"it has {length:,} rows where the other columns have {total:,}"
            for name, length in lengths.items()
            if length != total
        }
        # A file with no rows is passed over, so nothing that was asked for may have any.
        if not total and wanted != frozenset():
            names = sorted([*lengths, *refused], key=survey.rowless.__contains__)
            for name in [name for name in names if is_named(name, wanted)] or names:
                if name in (unreadable if wanted else refused) and not (lengths and name in survey.rowless):
                    raise unreadable_error(name, self.name, unreadable[name])
        self._columns = {name: each for name, each in survey.columns.items() if name not in unreadable}
        fields = [
            pa.field(name, c.type, nullable=bool(c.packing.missing)) for name, c in self._columns.items()
        ]
        self.schema = shared_schema(pa.schema(fields), None, unreadable)
        self._edges = _edges({c.stored for c in survey.columns.values() if c.stored.rows == total}, total)
        self.rows = np.diff(self._edges)
        leaves = self.schema.under(wanted)
        self.values = {leaf.index: self.rows * self._columns[leaf.path[0]].values for leaf in leaves}
        self.sources = self._sources_of(leaves)
        self._source_ids = {source: source.content_id() for source in self._sources_of(self.schema.leaves)}

    def _sources_of(self, leaves: Collection[Leaf]) -> list[File]:
        files = (file for leaf in leaves for file in self._columns[leaf.path[0]].stored.values.files())
        return [file for file in dict.fromkeys(files) if file != self.file]

    def _check_source(self, source: File) -> None:
        with naming(source):
            is_rewritten = source.is_rewritten(
                source.refreshed(), lambda now: now.content_id() != self._source_ids[source]
            )
            if is_rewritten:
                raise DataError(
                    f"{source.name}, a source of {self.name}, has changed since it was opened. "
                    "Create the data module again."
                )

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        stored: dict[Stored, dict[str, Hdf5Column]] = {}
        for name in (leaf.path[0] for leaf in sorted(leaves, key=lambda leaf: leaf.index)):
            stored.setdefault(self._columns[name].stored, {})[name] = self._columns[name]
        opener = partial(self._opened, Stream(self.file))
        first, last = self._edges[group : group + 2].tolist()
        streams = [_blocks(opener, *each, first, last, next_rows(rows, 0)) for each in stored.items()]
        yield from side_by_side(streams, rows)

    @contextmanager
    def _opened(self, own: Stream, file: File) -> Iterator[Any]:
        is_source = file != self.file
        try:
            with h5py.File(Stream(file) if is_source else own, "r", rdcc_nbytes=0) as root:
                yield root
        finally:
            if is_source:
                self._check_source(file)


def _blocks(
    opener: Opener, stored: Stored, columns: dict[str, Hdf5Column], first: int, last: int, rows: int
) -> Iterator[Any]:
    """Rows `first:last` of some columns of one dataset, a few whole HDF5 chunks at a time."""
    step = stored.block * math.ceil(row_groups.READ_BYTES / stored.row_bytes / stored.block)
    if stored.block == 1:
        # Without chunks, the caller's own step saves joining the batches.
        step = rows if stored.ragged else rows * max(step // rows, 1)
    for start, end in pairwise([first, *range(first - first % stored.block + step, last, step), last]):
        values = stored.values.read(start, end, opener)
        yield pa.RecordBatch.from_pydict({name: column.array(values) for name, column in columns.items()})


def _edges(stored: set[Stored], total: int) -> Array:
    """Where row groups begin and end: at the HDF5 chunks of the largest dataset."""
    # Saved loader states depend on the row groups, and in theirs no virtual dataset counted.
    stored = {each for each in stored if each.values.parts is None} or stored
    block = max(stored, key=lambda each: (each.row_bytes, each.values.path)).block if stored else 1
    step = block * math.ceil(group_rows(sum(each.row_bytes for each in stored)) / block)
    return np.append(np.arange(0, total, step), total)
