"""Writes events as Parquet that is quick to decode a chunk at a time."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

ROW_GROUP_BYTES = 64 << 20
VERSION_METADATA = {b"jaggraph.convert": b"1"}


def write_events(tables: Iterator[pa.Table], path: Path, row_group_size: int) -> None:
    """Writes `tables`, of which there is at least one, to disk."""
    first = next(tables)
    schema = first.schema.with_metadata({**(first.schema.metadata or {}), **VERSION_METADATA})
    with open(path, "wb") as file:
        with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=_not_floats(schema)) as writer:
            for group in _row_groups(chain([first], tables), row_group_size):
                writer.write_table(group, row_group_size=len(group))
        # Otherwise a power cut could leave the final name on a file with no content.
        file.flush()
        os.fsync(file.fileno())


def _row_groups(tables: Iterable[pa.Table], most: int) -> Iterator[pa.Table]:
    """The rows in groups of `most`, or as many as fit `ROW_GROUP_BYTES`, and never none."""
    pending: list[pa.Table] = []
    rows = 0
    size = 0
    for table in tables:
        pending.append(table)
        rows += len(table)
        size += table.nbytes
        while rows >= most or (rows and size > ROW_GROUP_BYTES):
            whole = pa.concat_tables(pending)
            count = _fitting(whole[:most])
            yield whole[:count]
            pending = [whole[count:]]
            rows = len(pending[0])
            size = pending[0].nbytes
    if rows:
        yield pa.concat_tables(pending)


def _fitting(table: pa.Table) -> int:
    """How many of the first rows fit in a row group. It is one at least."""
    if table.nbytes <= ROW_GROUP_BYTES:
        return len(table)
    count = bisect_right(range(1, len(table)), ROW_GROUP_BYTES, key=lambda rows: table[:rows].nbytes)
    return max(count, 1)


def _not_floats(schema: pa.Schema) -> list[str]:
    """The leaves worth a dictionary. Floats rarely repeat, and decode faster without one."""
    sink = pa.BufferOutputStream()
    pq.write_metadata(schema, sink)
    leaves = pq.read_metadata(pa.BufferReader(sink.getvalue())).schema
    return [
        leaf.path
        for leaf in map(leaves.column, range(len(leaves)))
        if leaf.physical_type not in ("FLOAT", "DOUBLE") and leaf.logical_type.type != "FLOAT16"
    ]
