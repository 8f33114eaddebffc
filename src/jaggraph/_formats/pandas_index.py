"""Makes a pandas index usable as a column, so that rows can be grouped or joined by it.

pandas writes two kinds of index in a way that hides them. Of a `RangeIndex`, the file has only the start,
stop and step, in its metadata. Any other index without a name becomes the column `__index_level_0__`.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import FileReader, Reader
from jaggraph._dataset.schema import Schema
from jaggraph._expressions.terms import Path
from jaggraph._formats.derived import Extended, Origins

UNNAMED = "__index_level_0__"

_PandasIndex = range | str  # its values, or the name of the column that holds them


def range_indexes(schema: Any, rows: int) -> dict[str | None, range]:
    """The indexes that pandas stored as start, stop and step alone, by name, for a file of `rows` rows."""
    metadata = schema.pandas_metadata or {}
    # An index that is stored as a column is listed by its name, and a range as a dict.
    ranges = {
        index["name"]: range(index["start"], index["stop"], index["step"])
        for index in metadata.get("index_columns", [])
        if isinstance(index, dict)
    }
    # A range of another length is left over from a table that was filtered or split since.
    return {name: values for name, values in ranges.items() if len(values) == rows}


def with_indexes(dataset: Dataset, names: Collection[str]) -> Dataset:
    """`dataset` with a column for each of `names` that is a pandas index. An unnamed one is "index"."""
    return dataset.of([_reader_with_indexes(dataset, file, names) for file in range(len(dataset.readers))])


def _reader_with_indexes(dataset: Dataset, file: int, names: Collection[str]) -> Reader:
    reader = dataset.readers[file]
    absent = [name for name in names if not dataset.locate(reader, (name,))]
    if not absent or not isinstance(reader.base, FileReader):
        return reader

    available: dict[str | None, _PandasIndex] = {}
    ranges = range_indexes(reader.base.stored_schema(), reader.rows.sum())
    unnamed = UNNAMED if reader.schema.find((UNNAMED,)) else ranges.get(None)
    if unnamed:
        available["index"] = unnamed
        available[UNNAMED] = unnamed
    available.update(ranges)

    indexes = {name: available[name] for name in absent if name in available}
    return _Indexed(dataset, file, indexes) if indexes else reader


class _Indexed(Extended):
    """A file with some of its pandas indexes as columns."""

    def __init__(self, dataset: Dataset, file: int, indexes: dict[str, _PandasIndex]) -> None:
        self._indexes = indexes
        self._file_start = int(dataset.file_start[file])
        columns = dataset.readers[file].schema.actual
        types = {
            name: pa.int64() if isinstance(index, range) else columns.field(index).type
            for name, index in indexes.items()
        }
        super().__init__(dataset, file, Origins([]), Schema(pa.schema(types)))

    def _inputs(self, paths: Sequence[Path]) -> Collection[Path]:
        return [(UNNAMED,) for (name,) in paths if self._indexes[name] == UNNAMED]

    def _extended(
        self, number: int, paths: Sequence[Path], batches: Iterator[Any]
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        row_in_file = int(self._dataset.first[number]) - self._file_start
        for batch in batches:
            rows = np.arange(row_in_file, row_in_file + len(batch))
            row_in_file += len(batch)
            columns = {}
            for (name,) in paths:
                index = self._indexes[name]
                if isinstance(index, range):
                    columns[name] = index.start + index.step * rows
                else:
                    columns[name] = batch[index]
            yield batch, columns
