"""A pandas index as a column, where the file has only its start, stop and step, or has no name for it."""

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


def range_indexes(schema: Any, rows: int) -> dict[str | None, range]:
    """The indexes that pandas stored as start, stop and step alone, by name."""
    indexes = [i for i in (schema.pandas_metadata or {}).get("index_columns", []) if isinstance(i, dict)]
    ranges = {index["name"]: range(index["start"], index["stop"], index["step"]) for index in indexes}
    # A range of another length is left over from a table that was filtered or split since.
    return {name: values for name, values in ranges.items() if len(values) == rows}


def with_indexes(dataset: Dataset, names: Collection[str]) -> Dataset:
    """Adds the indexes that have those names. An unnamed one is "index"."""

    def extended(file: int, reader: Reader) -> Reader:
        absent = [name for name in names if not dataset.locate(reader, (name,))]
        if not absent or not isinstance(reader.base, FileReader):
            return reader
        found: dict[str | None, range | str] = {
            **range_indexes(reader.base.stored_schema(), reader.rows.sum())
        }
        if unnamed := UNNAMED if reader.schema.find((UNNAMED,)) else found.get(None):
            found = {"index": unnamed, UNNAMED: unnamed} | found
        indexes = {name: found[name] for name in absent if name in found}
        return _Indexed(dataset, file, indexes) if indexes else reader

    return dataset.of([extended(*each) for each in enumerate(dataset.readers)])


class _Indexed(Extended):
    def __init__(self, dataset: Dataset, file: int, indexes: dict[str, range | str]) -> None:
        self._indexes, self._start = indexes, int(dataset.file_start[file])
        stored = dataset.readers[file].schema.actual
        types = {k: stored.field(v).type if isinstance(v, str) else pa.int64() for k, v in indexes.items()}
        super().__init__(dataset, file, Origins([]), Schema(pa.schema(types)))

    def _inputs(self, paths: Sequence[Path]) -> Collection[Path]:
        return [(UNNAMED,) for (name,) in paths if self._indexes[name] == UNNAMED]

    def _extended(
        self, number: int, paths: Sequence[Path], batches: Iterator[Any]
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        start = int(self._dataset.first[number]) - self._start
        for batch in batches:
            rows, start = np.arange(start, start + len(batch)), start + len(batch)
            indexes = {name: self._indexes[name] for (name,) in paths}
            yield (
                batch,
                {k: batch[v] if isinstance(v, str) else v.start + v.step * rows for k, v in indexes.items()},
            )
