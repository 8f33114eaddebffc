"""Awkward arrays in and out of Arrow, and an `ak.Array` in the part of a file."""

from collections.abc import Collection, Iterable, Iterator
from threading import Event
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa

from jaggraph._errors import DataError
from jaggraph._read.column import Array
from jaggraph._read.schema import Leaf, Schema


def to_arrow(events: Any, fields: Iterable[str]) -> Any:
    """Those fields of `events` as an Arrow batch."""
    arrays = {name: ak.to_arrow(ak.to_packed(events[name]), extensionarray=False) for name in fields}
    return pa.RecordBatch.from_pydict(arrays)


def schema_of(events: Any, wanted: Collection[str] | None = None) -> Schema:
    """The leaves of `events`. Fields outside `wanted` are named but not looked into."""
    fields = []
    for name in events.fields:
        used = wanted is None or any(f"{other}.".startswith(f"{name}.") for other in wanted)
        kind = to_arrow(events[:0], [name]).schema.field(0).type if used else pa.float32()
        if "union<" in str(kind):
            raise DataError(f'the field "{name}" mixes types ({events[name].type}). Give it a single type.')
        fields.append(pa.field(name, kind))
    return Schema(pa.schema(fields))


class MemoryPart:
    """An `ak.Array` with the interface of `ParquetPart`, cut into row groups so that lanes can mix it."""

    def __init__(self, events: Any, name: str, wanted: Collection[str] | None) -> None:
        if not events.fields and len(events):
            raise DataError(f"{name} has no fields. Use ak.Array({{'name': values}}).")
        self.events, self.name, self.schema = events, name, schema_of(events, wanted)
        self.partitions: dict[str, str | None] = {}
        self.identity = self.digest = None
        self._step = max(1024, len(events) // 64)
        self.rows = np.diff([*range(0, len(events), self._step), len(events)]).astype(np.int64)
        self.values: dict[int, Array] = {}
        for leaf in self.schema.leaves:
            if len(events) and (wanted is None or any(map(leaf.within, wanted))):
                sample = events[leaf.path][:: max(1, len(events) // 256)]
                count = ak.count(sample, axis=None) if leaf.shape and leaf.kind != "text" else len(sample)
                self.values[leaf.index] = self.rows * max(int(count), len(sample)) // len(sample)

    def read(
        self, group: int, leaves: Collection[Leaf], rows: int, stop: Event | None = None, hold: bool = True
    ) -> Iterator[Any]:
        events = self.events[group * self._step : (group + 1) * self._step]
        for start in range(0, len(events), rows):
            yield to_arrow(events[start : start + rows], {leaf.path[0] for leaf in leaves})
