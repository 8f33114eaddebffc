"""Events that lie in several flats, from which any selection is copied out in one pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaggraph._extract.copying import address, as_bytes, gather, row_bytes
from jaggraph._extract.flat import Flat, Ragged
from jaggraph._read.column import Array, offsets_of

Run = tuple[Flat, int, int]  # a flat, and the start and stop of some of its events


class _Table:
    """Where each event's rows are, for arrays that share their offsets."""

    def __init__(self, runs: Sequence[tuple[dict[str, Array], Array]]) -> None:
        self._kinds = {name: (a.shape[1:], a.dtype, row_bytes(a)) for name, a in runs[0][0].items()}
        # The kernel trusts these, so a mistake would be a silent misread.
        assert all(
            (a.shape[1:], a.dtype) == self._kinds[name][:2] and a.flags.c_contiguous and offsets[-1] <= len(a)
            for arrays, offsets in runs
            for name, a in arrays.items()
        )
        self.counts = np.concatenate([offsets[1:] - offsets[:-1] for _, offsets in runs])
        self._addresses = {
            name: np.concatenate([address(arrays[name]) + offsets[:-1] * row for arrays, offsets in runs])
            for name, (_, _, row) in self._kinds.items()
        }

    def take(self, events: Array) -> Ragged:
        offsets, arrays = offsets_of(self.counts[events]), {}
        for name, (shape, dtype, row) in self._kinds.items():
            arrays[name] = out = np.empty((offsets[-1], *shape), dtype)
            gather(self._addresses[name][events], offsets, row, as_bytes(out))
        return Ragged(offsets, arrays)


class Pool:
    """The events of some runs, numbered through them. Nothing is copied until `take`."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs  # owns the memory that the tables point to
        self._event = _Table([(flat.event, np.arange(start, stop + 1)) for flat, start, stop in runs])
        self._nodes, self._links = self._tables("nodes"), self._tables("links")

    def _tables(self, field: str) -> dict[Any, _Table]:
        parts = [(getattr(flat, field), slice(start, stop + 1)) for flat, start, stop in self._runs]
        return {
            name: _Table([(each[name].arrays, each[name].offsets[span]) for each, span in parts])
            for name in parts[0][0]
        }

    def sizes(self, collections: Sequence[str]) -> Array:
        """Each event's nodes in those collections."""
        total: Array = sum((self._nodes[name].counts for name in collections), 0 * self._event.counts)
        return total

    def take(self, events: Array) -> Flat:
        """A fresh, writable copy of those events."""
        return Flat(
            self._event.take(events).arrays,
            {name: table.take(events) for name, table in self._nodes.items()},
            {key: table.take(events) for key, table in self._links.items()},
        )
