"""The reader of an Arrow IPC file (Feather) or stream."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from threading import Event
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._errors import DataError
from jaggraph._expressions.terms import Path
from jaggraph._offsets import offsets_of
from jaggraph._sources.reader import Batches, FileReader
from jaggraph._sources.row_groups import group_rows, merged, rechunked
from jaggraph._sources.schema import UNFIT, Leaf, is_list, shared_schema

MAGIC = b"ARROW1"
_MARKER = b"\xff\xff\xff\xff"  # begins every message, but not in the format of Arrow 0.14
_END = _MARKER + bytes(4)


class IpcReader(FileReader):
    """Row groups are whole record batches. Of a file, only the columns that are asked for are fetched."""

    def _describe(self, wanted: frozenset[str] | None) -> None:
        head = self.file.head(12)
        self._is_stream = not head.startswith(MAGIC)
        # pyarrow 24 can read a file in the old format only with all of its columns.
        self._is_old = head[8:] not in (_MARKER, bytes(4)) and not self._is_stream
        ending = _END if self._is_stream else MAGIC
        if self.file.ranges().between(max(self.file.size - len(ending), 0), self.file.size) != ending:
            raise DataError(f"{self.name} is cut short. Copy or write it again.")
        # pyarrow tells a batch's rows only by reading it. From a map, that touches only the first column.
        with (
            pa.memory_map(self.file.path)
            if self.file.local
            else pa.PythonFile(self.file.ranges(), "r") as source
        ):
            self._stored = (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(source).schema
            self._messages = _messages(source) if self._is_stream else []
            source.seek(0)
            counts = [batch.num_rows for batch in self._batches(source, [0], None)]
        unreadable = {
            field.name: UNFIT.format(field.type)
            for field in self._stored
            if not all(map(_is_supported, _nested(field.type)))
        }
        readable = pa.schema([f for f in self._stored if f.name not in unreadable], self._stored.metadata)
        actual = pa.schema([field.with_type(_plain(field.type)).remove_metadata() for field in readable])
        self.schema = shared_schema(actual, readable.serialize().to_pybytes(), unreadable)

        self._numbers = np.flatnonzero(counts)  # of the batches that have rows
        starts = offsets_of(np.array(counts, np.int64)[self._numbers])
        edges = merged(starts, group_rows(self.file.size / max(starts[-1], 1)))
        self._first, self.rows = starts.searchsorted(edges), np.diff(edges)
        leaves, self.values = self.schema.under(wanted), {}
        if lists := [leaf for leaf in leaves if leaf.shape and leaf.kind != "map" and len(self.rows)]:
            with closing(self._read(0, lists, int(starts[1]), None, False)) as batches:
                first = next(batches)
            self.values = {leaf.index: self.rows * _count(first, leaf) // first.num_rows for leaf in lists}

    def _read(
        self, group: int, leaves: Collection[Leaf], rows: int, stop: Event | None, hold: bool
    ) -> Batches:
        paths = {leaf.path[:depth] for leaf in leaves for depth in range(1, len(leaf.path) + 1)}
        fields = [field for field in self.schema.actual if (field.name,) in paths]
        types = {field.name: _pruned(field.type, (field.name,), paths) for field in fields}
        for batch in rechunked(self._row_group(group, types, stop), rows):
            yield pa.RecordBatch.from_pydict({name: _as(batch[name], kind) for name, kind in types.items()})

    def _read_stored(self, group: int, names: Sequence[str], rows: int) -> Batches:
        yield from rechunked(self._row_group(group, names, None), rows)

    def _row_group(self, group: int, names: Collection[str], stop: Event | None) -> Iterator[Any]:
        columns = [number for number, name in enumerate(self._stored.names) if name in names]
        numbers, file = (
            self._numbers[self._first[group] : self._first[group + 1]].tolist(),
            self.file.ranges(stop),
        )
        if self._is_stream:
            # A stream cannot be entered in the middle. So these batches are made a stream of their own, after
            # the schema and the dictionaries.
            batches = [place for place, (is_batch, *_) in enumerate(self._messages) if is_batch]
            first, last = batches[numbers[0]], batches[numbers[-1]]
            ranges = [(start, end) for is_batch, start, end in self._messages[:first] if not is_batch]
            ranges.append((self._messages[first][1], self._messages[last][2]))
            file = b"".join(file.between(*each) for each in ranges)  # type: ignore[assignment]
        return map(_validated, self._batches(file, columns, numbers))

    def _batches(self, source: Any, columns: list[int], numbers: Sequence[int] | None) -> Iterator[Any]:
        """Those columns of a stream's batches; or of a file's, by default all."""
        columns = columns[: len(self._stored)]
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=None if self._is_old else columns)
        if self._is_stream:
            yield from pa.ipc.open_stream(source, options=options)
            return
        reader = pa.ipc.open_file(source, options=options)
        for number in range(reader.num_record_batches) if numbers is None else numbers:
            yield reader.get_batch(number).select(columns) if self._is_old else reader.get_batch(number)


def _messages(source: Any) -> list[tuple[bool, int, int]]:
    """For each message of a stream: whether it is a record batch, and where it starts and ends."""
    source.seek(start := 0)
    found = []
    for message in pa.ipc.MessageReader.open_stream(source):
        found.append((message.type == "record batch", start, start := source.tell()))
    if source.read(1):
        raise ValueError(f"it goes on after the end of its stream, at byte {start + len(_END):,}")
    return found


def _count(batch: Any, leaf: Leaf) -> int:
    """The values that a batch has of a column."""
    array, names = batch[leaf.path[0]], list(leaf.path[:0:-1])
    while is_list(array.type) or pa.types.is_struct(array.type):
        array = array.flatten() if is_list(array.type) else array.field(names.pop())
    return max(len(array), int(batch.num_rows))


def _validated(batch: Any) -> Any:
    # Nothing has checked the offsets so far, and a damaged one would point outside its buffer.
    batch.validate(full=True)
    return batch


def _storage(kind: Any) -> Any:
    while isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    return kind


def _nested(kind: Any) -> Iterator[Any]:
    """A type and all those inside it, depth first."""
    yield (kind := _storage(kind))
    for number in range(kind.num_fields):
        yield from _nested(kind.field(number).type)


def _is_leaf(kind: Any) -> bool:
    return not kind.num_fields and not pa.types.is_struct(kind)


def _is_supported(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        return _is_leaf(values := _storage(kind.value_type)) and _is_supported(values)
    # pyarrow has a test for only one of the three interval types.
    return not (
        pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind) or str(kind).endswith("_interval")
    )


def _plain(kind: Any) -> Any:
    """`kind` without extension types, dictionaries and views."""
    kind = _storage(kind)
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain(field.type)).remove_metadata() for field in kind])
    if pa.types.is_map(kind):
        return kind
    if kind.num_fields:
        return _list_like(kind, _plain(kind.value_type))
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)


def _pruned(kind: Any, path: Path, paths: Collection[Path]) -> Any:
    """The plain type `kind`, with only the struct fields that are among `paths`."""
    if pa.types.is_struct(kind):
        kept = (field for field in kind if (*path, field.name) in paths)
        return pa.struct([(field.name, _pruned(field.type, (*path, field.name), paths)) for field in kept])
    return _list_like(kind, _pruned(kind.value_type, path, paths)) if is_list(kind) else kind


def _list_like(kind: Any, values: Any) -> Any:
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(values, kind.list_size)
    return pa.list_(values) if pa.types.is_list(kind) else pa.large_list(values)


def _as(array: Any, kind: Any) -> Any:
    """`array` in the type that `_plain` and `_pruned` gave for it. Arrow's casts cannot do list views."""
    while isinstance(array, pa.ExtensionArray):
        array = array.storage
    if array.type == kind:
        return array
    if pa.types.is_dictionary(array.type):
        return _as(array.dictionary, kind).take(array.indices)
    nulls = array.is_null() if array.null_count else None
    if pa.types.is_struct(kind):
        fields = [_as(array.field(field.name), field.type) for field in kind]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=nulls)
    if pa.types.is_fixed_size_list(kind):
        values = array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size)
        return pa.FixedSizeListArray.from_arrays(_as(values, kind.value_type), type=kind, mask=nulls)
    if is_list(kind):
        offsets = offsets_of(array.value_lengths().fill_null(0).to_numpy())
        lists = pa.ListArray if pa.types.is_list(kind) else pa.LargeListArray
        return lists.from_arrays(offsets, _as(array.flatten(), kind.value_type), type=kind, mask=nulls)
    return array.cast(kind)
