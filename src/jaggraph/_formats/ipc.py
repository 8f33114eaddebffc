"""The reader of an Arrow IPC file (Feather) or stream."""

from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._dataset.reader import Batches, FileReader
from jaggraph._dataset.row_groups import Rows, group_rows, merged
from jaggraph._dataset.schema import UNFIT, Leaf, is_list, shared_schema
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Path
from jaggraph._files.location import File
from jaggraph._files.remote import RangeFile
from jaggraph._formats.ipc_layout import MAGIC, CutShort, ending, file_layout, is_legacy, stream_layout
from jaggraph._offsets import offsets_of


class IpcReader(FileReader):
    """Row groups are whole record batches. Only the top-level columns that are asked for are fetched."""

    def _describe(self, wanted: frozenset[str] | None) -> None:
        layout = file_layout if self.file.head(len(MAGIC)) == MAGIC else stream_layout
        try:
            self._footer, batches = layout(self.file.ranges())
        except CutShort:
            raise DataError(f"{self.name} is cut short. Copy or write it again.") from None
        self._stored = pa.ipc.open_file(bytes(8) + ending(self._footer, [], [])).schema
        unreadable = {
            field.name: UNFIT.format(field.type)
            for field in self._stored
            if not all(map(_is_supported, _nested(field.type)))
        }
        readable = pa.schema([f for f in self._stored if f.name not in unreadable], self._stored.metadata)
        actual = pa.schema([field.with_type(_plain(field.type)).remove_metadata() for field in readable])
        self.schema = shared_schema(actual, readable.serialize().to_pybytes(), unreadable)

        batches = [batch for batch in batches if batch.rows]
        self._batches = [(batch.dictionaries, batch.block) for batch in batches]
        self._legacy = bool(batches) and is_legacy(self.file.ranges(), batches[0])
        starts = offsets_of(np.array([batch.rows for batch in batches], np.int64))
        edges = merged(starts, group_rows(self.file.size / max(starts[-1], 1)))
        self._first, self.rows = starts.searchsorted(edges), np.diff(edges)
        # The metadata counts the values of every nested field. Those without children are the leaves.
        nested = [(field.name, kind) for field in self._stored for kind in _nested(field.type)]
        places = [n for n, (name, kind) in enumerate(nested) if name not in unreadable and _is_leaf(kind)]
        self.values = {}
        for leaf in self.schema.under(wanted):
            counts = np.array([batch.lengths[places[leaf.index]] for batch in batches], np.int64)
            self.values[leaf.index] = np.diff(offsets_of(counts)[self._first])

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        paths = {leaf.path[:depth] for leaf in leaves for depth in range(1, len(leaf.path) + 1)}
        fields = [field for field in self.schema.actual if (field.name,) in paths]
        types = {field.name: _pruned(field.type, (field.name,), paths) for field in fields}
        for batch in self._record_batches(group, types):
            yield pa.RecordBatch.from_pydict({name: _as(batch[name], kind) for name, kind in types.items()})

    def _record_batches(self, group: int, names: Collection[str]) -> Iterator[Any]:
        columns = [number for number, name in enumerate(self._stored.names) if name in names]
        # pyarrow 24 can read a file in the legacy format only with all of its columns.
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=None if self._legacy else columns)
        batches = self._batches[self._first[group] : self._first[group + 1]]
        for dictionaries, alike in groupby(batches, lambda batch: batch[0]):
            stream = _Ended(self.file, ending(self._footer, dictionaries, [b for _, b in alike]))
            reader = pa.ipc.open_file(stream, options=options)
            for number in range(reader.num_record_batches):
                batch = reader.get_batch(number)
                yield _validated(batch.select(columns) if self._legacy else batch)


def _validated(batch: Any) -> Any:
    # Nothing has checked the offsets so far, and a damaged one would point outside its buffer.
    batch.validate(full=True)
    return batch


class _Ended(RangeFile):
    """A file with more bytes after its end."""

    def __init__(self, file: File, end: bytes) -> None:
        super().__init__(file.fs, file.path, file.size + len(end))
        self._end, self._own, self._file = end, file.size, file.ranges()

    def between(self, start: int, stop: int) -> bytes:
        own = self._file.between(start, stop)
        return own if stop <= self._own else own + self._end[max(start - self._own, 0) : stop - self._own]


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
