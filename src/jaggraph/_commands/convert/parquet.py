"""Reads a Parquet file a piece at a time, with its pandas index as a column."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaggraph._commands.convert.sources import CHUNK_BYTES, Source, blaming, undescribed
from jaggraph._read.files import File

UNNAMED_INDEX = "__index_level_0__"
_MOST_ROWS = 1 << 19
# Spark trusts its own copy of the schema, and does without it.
_STALE = (b"ARROW:schema", b"org.apache.spark.sql.parquet.row.metadata")


class ParquetSource(Source):
    """An unnamed pandas index is the column `UNNAMED_INDEX`, or `index` when a key asks for that."""

    def __init__(self, file: File, partitions: dict[str, pa.Scalar]) -> None:
        with blaming(file), _opened(file) as parquet:
            schema, footer = parquet.schema_arrow, parquet.metadata
            # Some writers leave the footer's own total at zero.
            rows = sum(footer.row_group(group).num_rows for group in range(footer.num_row_groups))
            ranges = _range_indexes(schema, rows)
        self._unnamed: range | str | None = ranges.pop(None, None)
        if UNNAMED_INDEX in schema.names:
            self._unnamed = UNNAMED_INDEX
        # The columns that are not stored under their own name.
        self._derived: dict[str, range | str] = {
            k: v for k, v in ranges.items() if k and k not in schema.names
        }
        super().__init__(file, partitions, [*schema.names, *self._derived], rows)

    def choose(self, patterns: Sequence[str] | None, keys: Sequence[str]) -> None:
        for alias in ("index", UNNAMED_INDEX):
            if alias in keys and alias not in self.columns and self._unnamed is not None:
                self._derived[alias] = self._unnamed
                self.columns = [name for name in self.columns if name != UNNAMED_INDEX] + [alias]
        super().choose(patterns, keys)

    def empty(self) -> pa.Table:
        """The chosen columns with no rows, from the footer alone."""
        hollow = copy(self)
        hollow.rows = 0
        return next(hollow.tables())

    def _absent(self, name: str) -> str:
        if self._unnamed is None:
            return super()._absent(name)
        return f'{super()._absent(name)} Its unnamed pandas index can be a key, by the name "index".'

    def _read(self, columns: list[str]) -> Iterator[pa.Table]:
        origins = [self._derived.get(name, name) for name in columns]
        stored = [origin for origin in origins if isinstance(origin, str)]
        start = 0
        with _opened(self.file) as parquet:
            metadata = {**(parquet.metadata.metadata or {}), **(parquet.schema_arrow.metadata or {})}
            metadata = {key: value for key, value in metadata.items() if key not in _STALE}
            for batch in _batches(parquet, stored) if self.rows else [parquet.schema_arrow.empty_table()]:
                fields, arrays = [], []
                for name, origin in zip(columns, origins, strict=True):
                    if isinstance(origin, range):
                        part = origin[start : start + len(batch)]
                        fields.append(pa.field(name, pa.int64()))
                        arrays.append(pa.array(np.arange(part.start, part.stop, part.step)))
                    else:
                        fields.append(batch.field(origin).with_name(name))
                        arrays.append(batch.column(origin))
                table = pa.table(arrays, schema=pa.schema(fields, metadata))
                start += len(batch)
                yield table if origins == columns else undescribed(table)
        if start != self.rows:
            raise OSError(f"its footer promises {self.rows:,} rows, and it holds {start:,}")


@contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    # Without both options, Arrow holds a whole row group's bytes at once.
    with file.open() as stream:
        yield pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 18)


def _batches(parquet: pq.ParquetFile, columns: list[str]) -> Iterator[pa.RecordBatch]:
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        # The footer's byte count is after encoding, which can shrink repeated values to nothing.
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        rows = CHUNK_BYTES * group.num_rows // max(group.total_byte_size, 8 * values, 1)
        yield from parquet.iter_batches(min(max(rows, 1), _MOST_ROWS), row_groups=[number], columns=columns)


def _range_indexes(schema: pa.Schema, rows: int) -> dict[str | None, range]:
    """The indexes that pandas stored as start, stop and step alone, by name."""
    indexes = [i for i in (schema.pandas_metadata or {}).get("index_columns", []) if isinstance(i, dict)]
    ranges = {index["name"]: range(index["start"], index["stop"], index["step"]) for index in indexes}
    # A range of another length is left over from a table that was filtered or split since.
    return {name: values for name, values in ranges.items() if len(values) == rows}
