"""The reader of an Arrow IPC file (Feather) or stream.

Either is a run of record batches. A file ends in a footer that says where each lies. A stream has none, so it
is read once from end to end, and the places of its batches are kept in the index.
"""

import math
import os
from bisect import bisect_left
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._dataset.plain_types import (
    column_types,
    count_values,
    nested_types,
    plain_schema,
    with_column_types,
)
from jaggraph._dataset.reader import Batches, FileReader
from jaggraph._dataset.row_groups import Rows, group_rows, merged
from jaggraph._dataset.schema import Leaf
from jaggraph._errors import DataError
from jaggraph._files import store
from jaggraph._files.location import File
from jaggraph._offsets import offsets_of
from jaggraph._settings.fingerprint import fingerprint

_FILE_MAGIC = b"ARROW1"  # at both ends of a file
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class IpcReader(FileReader):
    """Row groups are whole record batches. Only the top-level columns that are asked for are decoded."""

    def _describe(self, wanted: frozenset[str] | None) -> None:
        self._batches: _FileBatches | _StreamBatches
        if self.file.head(len(_FILE_MAGIC)) == _FILE_MAGIC:
            self._batches = _FileBatches(self.file)
        else:
            self._batches = _StreamBatches(self.file, self._file_content_id)

        self.schema = plain_schema(self._batches.schema)

        # Batches with no rows are passed over.
        batch_rows = np.array(self._batches.rows, np.int64)
        self._batch_numbers = np.flatnonzero(batch_rows)
        starts = offsets_of(batch_rows[self._batch_numbers])
        edges = merged(starts, group_rows(self.file.size / max(starts[-1], 1)))
        self._first_batches = starts.searchsorted(edges)  # of each row group, in `_batch_numbers`
        self.rows = np.diff(edges)
        self._estimate_values([leaf for leaf in self.schema.under(wanted) if leaf.shape])

    def _estimate_values(self, lists: list[Leaf]) -> None:
        """pyarrow tells the length of lists only by reading them, so the middle batch stands for all."""
        if not lists or not len(self.rows):
            return
        middle = int(self._batch_numbers[len(self._batch_numbers) // 2])
        (batch,) = self._decode([middle], lists)
        for leaf in lists:
            self.values[leaf.index] = self.rows * count_values(batch, leaf) // len(batch)

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        first, last = self._first_batches[group : group + 2]
        yield from self._decode(self._batch_numbers[first:last].tolist(), leaves)

    def _decode(self, numbers: list[int], leaves: Collection[Leaf]) -> Iterator[Any]:
        """The record batches with those rising numbers, with just those leaves, in plain types."""
        types = column_types(self.schema, leaves)
        columns = [number for number, name in enumerate(self._batches.schema.names) if name in types]
        for batch in self._batches.read(numbers, columns):
            # Nothing has checked the offsets so far, and a damaged one would point outside its buffer.
            batch.validate(full=True)
            yield with_column_types(batch, types)


class _FileBatches:
    """The record batches of an IPC file. `rows` has the length of each."""

    def __init__(self, file: File) -> None:
        _check_ending(file, _FILE_MAGIC)
        self._file = file
        self._is_legacy = False
        with file.open() as stream:
            whole = pa.ipc.open_file(stream)
            self.schema = whole.schema
            numbers = list(range(whole.num_record_batches))
        try:
            self.rows = [len(batch) for batch in self.read(numbers, _cheapest_column(self.schema))]
        except (OSError, pa.ArrowException):
            # pyarrow 24 can read a file in the format of Arrow 0.14 only with all of its columns.
            self._is_legacy = True
            self.rows = [len(batch) for batch in self.read(numbers, _cheapest_column(self.schema))]

    def read(self, numbers: list[int], columns: list[int]) -> Iterator[Any]:
        with self._file.open() as stream:
            reader = pa.ipc.open_file(stream, options=_options([] if self._is_legacy else columns))
            for number in numbers:
                batch = reader.get_batch(number)
                yield batch.select(columns) if self._is_legacy else batch


class _StreamBatches:
    """The record batches of an IPC stream. `rows` has the length of each.

    pyarrow reads the next message from wherever the file stands, so a stream can be entered with `seek`. But
    the dictionaries that a batch uses lie before earlier batches, and must have been read first.
    """

    def __init__(self, file: File, content_id: str) -> None:
        # Only its end marker tells a whole stream from one that was cut between two batches.
        _check_ending(file, _END_OF_STREAM)
        self._file = file
        self.schema = pa.ipc.open_stream(file.ranges()).schema
        key = file.version_id and fingerprint(["stream", file.version_id, content_id])
        survey = store.remembered(key, self._survey)
        self.rows: list[int] = survey["rows"]
        self._starts: list[int] = survey["starts"]
        self._with_dictionaries: list[int] = survey["with_dictionaries"]
        self._with_all_dictionaries: list[int] = survey["with_all_dictionaries"]

    def _survey(self) -> dict[str, list[int]]:
        """Each batch's rows and first byte, and the numbers of the batches that come with dictionaries."""
        survey: dict[str, list[int]] = {
            "rows": [],
            "starts": [],
            "with_dictionaries": [],
            "with_all_dictionaries": [],
        }
        num_dictionaries = sum(
            pa.types.is_dictionary(kind) for field in self.schema for kind in nested_types(field.type)
        )
        with self._open() as stream:
            reader = pa.ipc.open_stream(stream, options=_options(_cheapest_column(self.schema)))
            start = stream.tell()
            before = reader.stats
            for number, batch in enumerate(reader):
                survey["rows"].append(len(batch))
                survey["starts"].append(start)
                after = reader.stats
                if after.num_dictionary_batches > before.num_dictionary_batches:
                    survey["with_dictionaries"].append(number)
                    if after.num_replaced_dictionaries - before.num_replaced_dictionaries == num_dictionaries:
                        survey["with_all_dictionaries"].append(number)
                start = stream.tell()
                before = after
            if stream.tell() < self._file.size:
                raise ValueError(f"it goes on after the end of its stream, at byte {stream.tell():,}")
        return survey

    def read(self, numbers: list[int], columns: list[int]) -> Iterator[Any]:
        wanted = set(numbers)
        with self._open() as stream:
            reader = pa.ipc.open_stream(stream, options=_options(columns))
            for number in [*self._needed_before(numbers[0], columns), *range(numbers[0], numbers[-1] + 1)]:
                # Reading a mapped file that has been cut short would kill the process.
                if self._file.local and os.path.getsize(self._file.path) < self._file.size:
                    raise OSError("it has become shorter")
                stream.seek(self._starts[number])
                batch = reader.read_next_batch()
                if number in wanted:
                    yield batch.copy_to(pa.default_cpu_memory_manager())  # out of the mapped file

    def _needed_before(self, number: int, columns: list[int]) -> list[int]:
        """The earlier batches that must be read for their dictionaries, to read those columns of a batch."""
        earlier = self._with_dictionaries[: bisect_left(self._with_dictionaries, number)]
        kinds = (kind for column in columns for kind in nested_types(self.schema.field(column).type))
        if not any(map(pa.types.is_dictionary, kinds)):
            return earlier[:1]  # pyarrow insists on the first ones.
        # A dictionary either adds to the last one, or replaces it. Once all are replaced, the older ones are
        # gone.
        replaced_at = max((batch for batch in self._with_all_dictionaries if batch <= number), default=0)
        return earlier[:1] + [batch for batch in earlier[1:] if batch >= replaced_at]

    def _open(self) -> Any:
        """A local stream is mapped, so only the chosen columns are touched. A remote one comes with all."""
        if not self._file.local:
            return self._file.ranges()
        # The buffer keeps the map alive, and needs no open file.
        with pa.memory_map(self._file.path) as mapped:
            return pa.BufferReader(mapped.read_buffer())


def _check_ending(file: File, ending: bytes) -> None:
    if file.ranges().between(max(file.size - len(ending), 0), file.size) != ending:
        raise DataError(f"{file} is cut short. Copy or write it again.")


def _options(columns: list[int]) -> Any:
    """With no `columns`, all are read."""
    return pa.ipc.IpcReadOptions(use_threads=False, included_fields=columns)


def _cheapest_column(schema: Any) -> list[int]:
    """The column to read just for counting rows: the narrowest of plain values, or else the first."""
    widths = [
        field.type.bit_width if pa.types.is_primitive(field.type) and field.type != pa.null() else math.inf
        for field in schema
    ]
    return [int(np.argmin(widths))] if widths else []
