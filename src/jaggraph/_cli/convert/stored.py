"""Reads a Parquet, ROOT, Arrow or HDF5 file through its reader, with a pandas index as a column."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from jaggraph._cli.arguments import separated
from jaggraph._cli.convert.inputs import Input, undescribed
from jaggraph._errors import DataError
from jaggraph._sources.file import File
from jaggraph._sources.formats import open_file
from jaggraph._sources.reader import decoded_bytes
from jaggraph._sources.schema import unreadable_error

UNNAMED_INDEX = "__index_level_0__"
CHUNK_BYTES = 32 << 20
MOST_ROWS = 1 << 19
# Spark trusts its own copy of the schema, and does without it.
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"


class StoredInput(Input):
    """An unnamed pandas index is the column `UNNAMED_INDEX`, or `index` when a key asks for that."""

    def __init__(self, file: File, partitions: dict[str, pa.Scalar]) -> None:
        self.reader = reader = open_file(file, ())
        schema, rows = reader.stored_schema(), int(reader.rows.sum())
        ranges = _range_indexes(schema, rows)
        self._unnamed: range | str | None = ranges.pop(None, None)
        if UNNAMED_INDEX in schema.names:
            self._unnamed = UNNAMED_INDEX
        # The columns that are not stored under their own name.
        self._derived: dict[str, range | str] = {
            k: v for k, v in ranges.items() if k and k not in schema.names
        }
        super().__init__(file, partitions, [*schema.names, *reader.schema.unreadable, *self._derived], rows)
        if file.tree is None and (others := ", ".join(name for name in reader.trees if name != reader.tree)):
            self.notes.append(f'reading the tree "{reader.tree}", not {others}. --tree chooses another.')

    def choose(self, patterns: Sequence[str] | None, keys: Sequence[str]) -> None:
        for alias in ("index", UNNAMED_INDEX):
            if alias in keys and alias not in self.columns and self._unnamed is not None:
                self._derived[alias] = self._unnamed
                self.columns = [name for name in self.columns if name != UNNAMED_INDEX] + [alias]
        super().choose(patterns, keys)
        # Now that the reader knows the columns, it measures them and tries those that may be unreadable.
        self.reader = open_file(self.file, None if patterns is None else self.columns)
        self.rows, unreadable = int(self.reader.rows.sum()), self.reader.schema.unreadable
        left_out = [name for name in self.columns if name in unreadable]
        self.columns = [name for name in self.columns if name not in unreadable]
        self.stored = [name for name in self.stored if name not in unreadable]
        named = {*keys, *separated(patterns or [], left_out)}
        for name in left_out:
            if name in named or not self.columns:
                raise unreadable_error(name, self.file.name, unreadable[name])
            self.notes.append(f'left out the column "{name}": {unreadable[name]}.')
        if not self.columns and self.reader.tree:
            raise DataError(
                f'the tree "{self.reader.tree}" of {self.file.name} has no branches. Leave it out.'
            )

    def _absent(self, name: str) -> str:
        if self._unnamed is None:
            return super()._absent(name)
        return f'{super()._absent(name)} Its unnamed pandas index can be a key, by the name "index".'

    def _read(self, columns: list[str]) -> Iterator[pa.Table]:
        reader, schema = self.reader, self.reader.stored_schema()
        origins = [self._derived.get(name, name) for name in columns]
        names = {origin for origin in origins if isinstance(origin, str)} or set(schema.names[:1])
        sizes = decoded_bytes(reader, [leaf for leaf in reader.schema.leaves if leaf.path[0] in names])
        metadata, start = schema.metadata, 0
        for number in np.flatnonzero(reader.rows).tolist():
            rows = int(np.clip(CHUNK_BYTES * reader.rows[number] // sizes[number], 1, MOST_ROWS))
            for batch in reader.read_stored(number, list(names), rows):
                yield self._table(batch.replace_schema_metadata(metadata), columns, start)
                start += len(batch)

    def _empty(self, columns: list[str]) -> pa.Table:
        return self._table(self.reader.stored_schema().empty_table(), columns, 0)

    def _table(self, batch: pa.RecordBatch | pa.Table, columns: list[str], start: int) -> pa.Table:
        """Those columns of the `batch` that begins at row `start`."""
        fields, arrays = [], []
        for name in columns:
            origin = self._derived.get(name, name)
            if isinstance(origin, range):
                part = origin[start : start + len(batch)]
                fields.append(pa.field(name, pa.int64()))
                arrays.append(pa.array(np.arange(part.start, part.stop, part.step)))
            else:
                fields.append(batch.field(origin).with_name(name))
                arrays.append(batch.column(origin))
        metadata = {
            key: value for key, value in (batch.schema.metadata or {}).items() if key != _SPARK_SCHEMA
        }
        table = pa.table(arrays, schema=pa.schema(fields, metadata))
        return table if self._derived.keys().isdisjoint(columns) else undescribed(table)


def _range_indexes(schema: pa.Schema, rows: int) -> dict[str | None, range]:
    """The indexes that pandas stored as start, stop and step alone, by name."""
    indexes = [i for i in (schema.pandas_metadata or {}).get("index_columns", []) if isinstance(i, dict)]
    ranges = {index["name"]: range(index["start"], index["stop"], index["step"]) for index in indexes}
    # A range of another length is left over from a table that was filtered or split since.
    return {name: values for name, values in ranges.items() if len(values) == rows}
