"""The reader of a `Table` in memory, and such a table as an `ak.Array`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._dataset.arrow_arrays import empty_batch
from jaggraph._dataset.plain_types import column_types, count_values, plain_schema, with_column_types
from jaggraph._dataset.reader import Origin, Reader, Wanted
from jaggraph._dataset.row_groups import Rows, in_memory_edges, stretches
from jaggraph._dataset.schema import Leaf
from jaggraph._hashing import digest
from jaggraph._offsets import Array
from jaggraph._settings.tables import Table

_SAMPLED_PLACES = 8  # at which some rows show the length of a column's lists
_SAMPLED_ROWS = 32
_TELLING_COLUMNS = 16


class TableReader:
    """The `Reader` of a `Table` in memory, cut into row groups so that lanes can mix it."""

    reads_array = True
    version_id: str | None = None
    inputs: Sequence[Origin] = ()

    def __init__(self, events: Table, name: str, wanted: Wanted) -> None:
        self.events = events
        self.name = name
        self.schema = plain_schema(events.schema, events.unreadable)
        self.partitions: Mapping[str, str | None] = {}
        self._edges = in_memory_edges(len(events))
        self.rows = np.diff(self._edges)
        self._wanted = None if wanted is None else frozenset(wanted)

    @property
    def base(self) -> Reader:
        return self

    @cached_property
    def values(self) -> dict[int, Array]:
        lists = [leaf for leaf in self.schema.under(self._wanted) if leaf.shape]
        total = len(self.events)
        if not lists or not total:
            return {}
        starts = np.unique(np.linspace(0, total, _SAMPLED_PLACES, endpoint=False, dtype=int)).tolist()
        samples = [self.between(start, min(start + _SAMPLED_ROWS, total), lists) for start in starts]
        sampled_rows = sum(map(len, samples))
        counts = {leaf.index: sum(count_values(sample, leaf) for sample in samples) for leaf in lists}
        return {
            index: self.rows * max(count, sampled_rows) // sampled_rows for index, count in counts.items()
        }

    @cached_property
    def content_id(self) -> str:
        """A checksum of the length and of the first and last row, which tells most tables apart."""
        total = len(self.events)
        leaves = [leaf for leaf in self.schema.leaves if leaf.kind in ("int", "float", "text")]
        leaves = leaves[:_TELLING_COLUMNS]
        rows = [0, total - 1] if total and leaves else []
        return digest([total, *(self.between(row, row + 1, leaves).to_pylist() for row in rows)])

    def read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Iterator[Any]:
        first = int(self._edges[group])
        for start, stop in stretches(int(self.rows[group]), rows):
            yield self.between(first + start, first + stop, leaves)

    def between(self, start: int, stop: int, leaves: Collection[Leaf]) -> Any:
        """Those leaves of the rows from `start` to `stop`, as one batch of plain lists and structs."""
        types = column_types(self.schema, leaves)
        batches = [with_column_types(batch, types) for batch in self.events.batches(start, stop, list(types))]
        if len(batches) == 1:
            return batches[0]
        return pa.concat_batches(batches) if batches else empty_batch(pa.schema(types))
