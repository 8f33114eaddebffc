"""The reader of an HDF5 file, whose datasets have a row for each event.

It rests on three modules, each of which uses only those before it:

- `hdf5_file.py` opens a file with h5py and finds its datasets.
- `hdf5_values.py` reads the rows of one dataset, which may be virtual or packed.
- `hdf5_columns.py` decides which datasets are columns, and converts their rows to Arrow.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import h5py
import numpy as np
import pyarrow as pa

from jaggraph._dataset import row_groups
from jaggraph._dataset.reader import Batches, FileReader, ReadOptions, Wanted, naming
from jaggraph._dataset.record_columns import record_column
from jaggraph._dataset.row_groups import (
    Rows,
    common_length,
    group_rows,
    next_rows,
    other_lengths,
    side_by_side,
)
from jaggraph._dataset.schema import Leaf, is_named, shared_schema, unreadable_error
from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._formats.hdf5_columns import Hdf5Column, Hdf5Contents, MeasuredDataset
from jaggraph._formats.hdf5_file import H5pyStream
from jaggraph._formats.hdf5_values import OpenHdf5
from jaggraph._hashing import digest
from jaggraph._offsets import Array

_MOST_RECORD_BYTES_PER_FIELD = 8


class Hdf5Reader(FileReader):
    """A column is a dataset's path with dots, or a field of a compound dataset.

    The file has as many rows as most of the wanted columns; a dataset of another length is unreadable.
    """

    def __init__(self, file: File, wanted: Wanted, options: ReadOptions) -> None:
        super().__init__(file, wanted, options)
        # Virtual datasets take their values from other files, so both ids must cover those too.
        if self.sources:
            source_ids = digest([self._source_ids[source] for source in self.sources])
            self.content_id = f"{self.content_id}:{source_ids}"
        if self.version_id and all(source.version_id for source in self._source_ids):
            source_versions = digest(
                (source.name, source.version_id, content_id)
                for source, content_id in self._source_ids.items()
            )
            self.version_id = f"{self.version_id}:{source_versions}"
        else:
            self.version_id = None

    def _describe(self, wanted: frozenset[str] | None) -> None:
        contents = Hdf5Contents(self.file, wanted)
        lengths = {name: column.dataset.rows for name, column in contents.accepted().items()}
        total_rows = common_length(lengths, wanted)
        unreadable = dict(contents.refused)
        unreadable |= other_lengths(lengths, total_rows)
        if total_rows == 0:
            self._check_really_empty(contents, unreadable, wanted)

        self._columns = {name: column for name, column in contents.columns.items() if name not in unreadable}
        fields = [
            pa.field(name, column.arrow_type, nullable=bool(column.packing.missing))
            for name, column in self._columns.items()
        ]
        self.schema = shared_schema(pa.schema(fields), None, unreadable)

        datasets = {column.dataset for column in contents.columns.values()}
        full_length_datasets = {dataset for dataset in datasets if dataset.rows == total_rows}
        self._group_edges = _row_group_edges(full_length_datasets, total_rows)
        self.rows = np.diff(self._group_edges)

        leaves = self.schema.under(wanted)
        self.values = {leaf.index: self.rows * self._column_of(leaf).values_per_row for leaf in leaves}
        self.sources = self._sources_of(leaves)
        # Columns that are not wanted can be read too, so the sources of all of them are recorded.
        self._source_ids = {source: source.content_id() for source in self._sources_of(self.schema.leaves)}

    def _check_really_empty(
        self, contents: Hdf5Contents, unreadable: dict[str, str], wanted: frozenset[str] | None
    ) -> None:
        """Raises if the file seems to have no rows only because the columns that have some are unreadable.

        A file with no rows is passed over in silence, so nothing that was asked for may have any.
        """
        if wanted is not None and not wanted:
            return
        accepted = contents.accepted()
        # The columns that may have rows come first, since their reasons explain the most.
        names = sorted([*accepted, *contents.refused], key=lambda name: name in contents.rowless)
        suspects = [name for name in names if is_named(name, wanted)]
        if not suspects:
            suspects = names
        # If no column was asked for by name, having another length is no fault.
        faults = contents.refused if wanted is None else unreadable
        for name in suspects:
            is_harmless = bool(accepted) and name in contents.rowless
            if name in faults and not is_harmless:
                raise unreadable_error(name, self.name, faults[name])

    def _column_of(self, leaf: Leaf) -> Hdf5Column:
        return self._columns[leaf.path[0]]

    # Reading

    def _read_records(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        return self._read(group, leaves, rows, as_records=True)

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows, as_records: bool = False) -> Batches:
        # The fields of a compound dataset are stored together, so each dataset is read once for all of them.
        columns_by_dataset: dict[MeasuredDataset, dict[str, Hdf5Column]] = {}
        for leaf in sorted(leaves, key=lambda leaf: leaf.index):
            column = self._column_of(leaf)
            columns_by_dataset.setdefault(column.dataset, {})[leaf.path[0]] = column

        open_file = partial(self._open, H5pyStream(self.file))
        start, stop = self._group_edges[group : group + 2].tolist()
        streams = []
        for dataset, columns in columns_by_dataset.items():
            reads = _reads(dataset, start, stop, rows)
            streams.append(_read_dataset(dataset, columns, reads, open_file, as_records))
        yield from side_by_side(streams, rows)

    @contextmanager
    def _open(self, main_stream: H5pyStream, file: File) -> Iterator[Any]:
        """Opens this reader's file on `main_stream`; or one of its sources, which is checked afterwards."""
        is_source = file != self.file
        try:
            stream = H5pyStream(file) if is_source else main_stream
            with h5py.File(stream, "r", rdcc_nbytes=0) as root:
                yield root
        finally:
            if is_source:
                self._check_source(file)

    # The sources of virtual datasets

    def check_unchanged(self) -> None:
        super().check_unchanged()
        for source in self.sources:
            self._check_source(source)

    def _sources_of(self, leaves: Collection[Leaf]) -> list[File]:
        """The other files from which those leaves take values, each once."""
        files: list[File] = []
        for leaf in leaves:
            files.extend(self._column_of(leaf).dataset.values.files())
        return [file for file in dict.fromkeys(files) if file != self.file]

    def _check_source(self, source: File) -> None:
        def has_other_bytes(now: File) -> bool:
            return now.content_id() != self._source_ids[source]

        with naming(source):
            if source.is_rewritten(source.refreshed(), has_other_bytes):
                raise DataError(
                    f"{source.name}, a source of {self.name}, has changed since it was opened. "
                    "Create the data module again."
                )


def _row_group_edges(datasets: set[MeasuredDataset], total_rows: int) -> Array:
    """Where row groups begin and end: at the HDF5 chunks of the dataset with the largest rows."""
    # Saved loader states depend on the row groups, and in theirs no virtual dataset counted.
    not_virtual = {dataset for dataset in datasets if not dataset.values.is_virtual}
    if not_virtual:
        datasets = not_virtual

    block_rows = 1
    if datasets:
        largest = max(datasets, key=lambda dataset: (dataset.row_bytes, dataset.values.path))
        block_rows = largest.block_rows
    fewest_rows = group_rows(sum(dataset.row_bytes for dataset in datasets))
    step = block_rows * math.ceil(fewest_rows / block_rows)
    return np.append(np.arange(0, total_rows, step), total_rows)


def _reads(dataset: MeasuredDataset, start: int, stop: int, rows: Rows) -> Iterator[tuple[int, int]]:
    """Cuts the rows `start:stop` into reads of a few whole HDF5 chunks, and gives each one's start and stop.

    With chunks of 100 rows and two in a read, the rows `250:700` are cut at 400 and 600.
    """
    blocks_per_read = math.ceil(row_groups.READ_BYTES / dataset.row_bytes / dataset.block_rows)
    usual_rows = blocks_per_read * dataset.block_rows
    while start < stop:
        if dataset.block_rows > 1:
            end = start - start % dataset.block_rows + usual_rows
        else:
            # Without chunks, reading whole batches of the caller's saves joining them.
            batches = 1 if dataset.is_ragged else max(usual_rows // next_rows(rows), 1)
            end = start + batches * next_rows(rows)
        yield start, min(end, stop)
        start = end


def _read_dataset(
    dataset: MeasuredDataset,
    columns: dict[str, Hdf5Column],
    reads: Iterable[tuple[int, int]],
    open_file: OpenHdf5,
    as_records: bool,
) -> Iterator[Any]:
    """Some columns of one dataset, as an Arrow batch for each of the `reads`."""
    fields = {name: column.field_path[0] for name, column in columns.items() if column.can_stay_in_records}
    # Chunks are sized by their columns, at four bytes a value or more. Much wider records would swell them.
    if not as_records or dataset.values.dtype.itemsize > _MOST_RECORD_BYTES_PER_FIELD * len(fields):
        fields = {}

    def as_batch(rows: Array) -> Any:
        arrays = {name: column.to_arrow(rows) for name, column in columns.items() if name not in fields}
        if fields:
            name, records = record_column(rows, fields)
            arrays[name] = records
        return pa.RecordBatch.from_pydict(arrays)

    for start, stop in reads:
        yield as_batch(dataset.values.read(start, stop, open_file))
