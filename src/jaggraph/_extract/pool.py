"""Events that lie in several flats, from which any selections are copied out in one pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaggraph._extract.copying import address, gather, offsets_at, row_bytes
from jaggraph._extract.flat import Flat, Ragged
from jaggraph._read.column import Array

Run = tuple[Flat, int, int]  # a flat, and the start and stop of some of its events


class _Table(NamedTuple):
    """Arrays that share their offsets: the type of each, and where each run's are."""

    kinds: dict[str, tuple[tuple[int, ...], Any]]
    places: Array  # [runs], the address of the offsets; 0 where an event has one row
    sources: list[list[int]]  # [arrays][runs]
    rows: list[int]  # [arrays], in bytes


def _table(runs: Sequence[Run], parts: Sequence[tuple[dict[str, Array], Array | None]]) -> _Table:
    kinds = {name: (array.shape[1:], array.dtype) for name, array in parts[0][0].items()}
    # The kernels trust these, so a mistake would be a silent misread.
    for (_, _, stop), (arrays, offsets) in zip(runs, parts, strict=True):
        assert offsets is None or (offsets.dtype == np.int64 and offsets.flags.c_contiguous)
        end = stop if offsets is None else offsets[stop]
        for name, array in arrays.items():
            assert (
                (array.shape[1:], array.dtype) == kinds[name]
                and array.flags.c_contiguous
                and end <= len(array)
            )
    places = np.array([0 if offsets is None else address(offsets) for _, offsets in parts])
    sources = [[address(arrays[name]) for arrays, _ in parts] for name in kinds]
    return _Table(kinds, places, sources, [row_bytes(array) for array in parts[0][0].values()])


class Pool:
    """The events of some runs, numbered through them. Nothing is copied until `take`."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs  # owns the memory that the tables point to
        starts, stops = np.array([run[1:] for run in runs]).T
        self._owners = np.repeat(np.arange(len(runs)), stops - starts)
        self._shifts = stops - np.cumsum(stops - starts)  # from an event's number here to that in its flat
        self._event = _table(runs, [(flat.event, None) for flat, _, _ in runs])
        self._nodes, self._links = self._tables("nodes"), self._tables("links")
        tables = [self._event, *self._nodes.values(), *self._links.values()]
        self._places = np.array([table.places for table in tables for _ in table.rows])
        self._sources = np.array([each for table in tables for each in table.sources])
        self._rows = np.array([row for table in tables for row in table.rows])

    def _tables(self, field: str) -> dict[Any, _Table]:
        parts = [getattr(flat, field) for flat, _, _ in self._runs]
        return {
            name: _table(self._runs, [(each[name].arrays, each[name].offsets) for each in parts])
            for name in parts[0]
        }

    def sizes(self, collections: Sequence[str]) -> Array:
        """Each event's nodes in those collections."""
        events = np.arange(len(self._owners))
        total: Array = sum((np.diff(self._offsets(self._nodes[n], events)) for n in collections), 0 * events)
        return total

    def _offsets(self, table: _Table, events: Array) -> Array:
        return offsets_at(events, self._owners, self._shifts, table.places)

    def take(self, selections: Sequence[Array]) -> list[Flat]:
        """A fresh, writable copy of each selection of events."""
        targets: list[int] = []

        def room(table: _Table, length: int) -> dict[str, Array]:
            arrays = {name: np.empty((length, *shape), dtype) for name, (shape, dtype) in table.kinds.items()}
            targets.extend(map(address, arrays.values()))
            return arrays

        def ragged(tables: dict[Any, _Table], events: Array) -> dict[Any, Ragged]:
            each = {name: self._offsets(table, events) for name, table in tables.items()}
            return {name: Ragged(offsets, room(tables[name], offsets[-1])) for name, offsets in each.items()}

        selections = [np.ascontiguousarray(events, np.int64) for events in selections]
        flats = [
            Flat(room(self._event, len(events)), ragged(self._nodes, events), ragged(self._links, events))
            for events in selections
        ]
        wanted = np.array([(address(events), len(events)) for events in selections])
        gather(wanted, self._owners, self._shifts, self._places, self._sources, self._rows, np.array(targets))
        return flats
