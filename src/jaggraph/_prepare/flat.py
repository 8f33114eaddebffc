"""Prepared events: plain arrays with offsets, which a batch only has to wrap or pad.

Numbers the events of several flats as one, and copies any selection of them out in one pass.

The kernels take raw addresses. `Pool` checks the arrays first, and keeps them alive.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils, types
from numba.extending import intrinsic

from jaggraph import _jit
from jaggraph._jit import address, kernel, row_bytes
from jaggraph._offsets import Array, lengths_of, offsets_of

Key = tuple[str, str, str]  # source, relation name, target


@dataclass(frozen=True)
class Ragged:
    """Contiguous arrays `[N, ...]` in which event `i` has the rows `offsets[i]:offsets[i + 1]`."""

    offsets: Array
    arrays: dict[str, Array]

    def between(self, start: int, stop: int) -> "Ragged":
        offsets = self.offsets[start : stop + 1]
        first = int(offsets[0])
        last = int(offsets[-1])
        return Ragged(offsets - first, {name: array[first:last] for name, array in self.arrays.items()})


@dataclass(frozen=True)
class Flat:
    """Some events, as arrays of floats, integers and booleans.

    Attributes:
        event: Arrays `[B, ...]`, with `entry` among them.
        nodes: Each collection.
        edges: What the edges will be made from, by a relation's key and a place (see `edges.py`). Edges
            that are stored in the file have an array `index`, `[E, 2]`, of node numbers within the event.
    """

    event: dict[str, Array]
    nodes: dict[str, Ragged]
    edges: dict[tuple[str, ...], Ragged]

    def __len__(self) -> int:
        return len(self.event["entry"])

    def arrays(self) -> Iterator[Array]:
        """Every array, offsets included, in a fixed order."""
        yield from self.event.values()
        for ragged in (*self.nodes.values(), *self.edges.values()):
            yield from (ragged.offsets, *ragged.arrays.values())

    def with_arrays(self, arrays: Iterable[Array]) -> "Flat":
        """A flat with the same names, of other arrays, which come in the order of `arrays`."""
        given = iter(arrays)

        def ragged(like: dict[Any, Ragged]) -> dict[Any, Ragged]:
            return {
                key: Ragged(next(given), {name: next(given) for name in own.arrays})
                for key, own in like.items()
            }

        return Flat({name: next(given) for name in self.event}, ragged(self.nodes), ragged(self.edges))

    def node_counts(self, limits: Mapping[str, int | None]) -> Array:
        """For each event, its nodes in those collections, with at most so many in each."""
        counts = (np.diff(self.nodes[name].offsets).clip(0, limit) for name, limit in limits.items())
        return sum(counts, np.zeros(len(self), np.int64))

    def between(self, start: int, stop: int) -> "Flat":
        """The events from `start` to `stop`. Each array is sliced once."""
        return Flat(
            {name: array[start:stop] for name, array in self.event.items()},
            {name: nodes.between(start, stop) for name, nodes in self.nodes.items()},
            {key: edges.between(start, stop) for key, edges in self.edges.items()},
        )

    def starting_at(self, event: int) -> "Flat":
        """A view without the first events, for a `Pool`. Its offsets need not start at 0."""
        return Flat(
            {name: array[event:] for name, array in self.event.items()},
            {name: Ragged(own.offsets[event:], own.arrays) for name, own in self.nodes.items()},
            {key: Ragged(own.offsets[event:], own.arrays) for key, own in self.edges.items()},
        )


Events = tuple[Flat, int, int]  # a prepared chunk, and the start and stop of the events to use


class _Table(NamedTuple):
    """Arrays that share their offsets: the row shape and type of each, and its address in each chunk."""

    kinds: dict[str, tuple[tuple[int, ...], Any]]
    places: Array  # [chunks], the address of the offsets; 0 where an event has one row
    counts: Array  # [events], the rows of each; empty where an event has one row
    values: list[list[int]]  # [arrays][chunks]
    rows: list[int]  # [arrays], in bytes


def _table(chunks: Sequence[Events], held: Sequence[tuple[dict[str, Array], Array | None]]) -> _Table:
    """`held` has each chunk's arrays and their offsets. The kernels check nothing, so this does."""
    kinds = {name: (array.shape[1:], array.dtype) for name, array in held[0][0].items()}
    for (_, start, stop), (arrays, offsets) in zip(chunks, held, strict=True):
        sound = 0 <= start <= stop and (
            offsets is None
            or (offsets.dtype == np.int64 and offsets.flags.c_contiguous and stop < len(offsets))
        )
        end = offsets[stop] if sound and offsets is not None else stop
        for name, kind in kinds.items():
            array = arrays[name]
            if not sound or (array.shape[1:], array.dtype) != kind or end > len(array):
                raise RuntimeError(f'"{name}" differs in shape or type between chunks. Please report this.')
            if not array.flags.c_contiguous:
                raise RuntimeError(f'"{name}" is not contiguous in memory. Please report this.')
    places = np.array([0 if offsets is None else address(offsets) for _, offsets in held])
    values = [[address(arrays[name]) for arrays, _ in held] for name in kinds]
    each = (
        lengths_of(own[a : b + 1])
        for (_, a, b), (_, own) in zip(chunks, held, strict=True)
        if own is not None
    )
    counts = np.concatenate([np.empty(0, np.int64), *each])
    return _Table(kinds, places, counts, values, [row_bytes(array) for array in held[0][0].values()])


class Pool:
    """The events of some chunks, numbered from 0 in the order given. Nothing is copied until `take`."""

    def __init__(self, chunks: Sequence[Events]) -> None:
        self._chunks = chunks  # owns the memory that the tables point to
        starts, stops = np.array([chunk[1:] for chunk in chunks]).T
        self._owners = np.repeat(np.arange(len(chunks)), stops - starts)
        self._shifts = stops - np.cumsum(stops - starts)  # from an event's number here to that in its chunk
        self._event = _table(chunks, [(flat.event, None) for flat, _, _ in chunks])
        self._nodes, self._edges = self._tables("nodes"), self._tables("edges")
        tables = [self._event, *self._nodes.values(), *self._edges.values()]
        self._places = np.array([table.places for table in tables for _ in table.rows])
        self._values = np.array([each for table in tables for each in table.values])
        self._rows = np.array([row for table in tables for row in table.rows])

    @classmethod
    def of(cls, flats: Iterable[Flat]) -> "Pool":
        """All the events of those flats."""
        return cls([(flat, 0, len(flat)) for flat in flats])

    def __len__(self) -> int:
        return len(self._owners)

    def _tables(self, field: str) -> dict[Any, _Table]:
        held = [getattr(flat, field) for flat, _, _ in self._chunks]
        return {
            name: _table(self._chunks, [(each[name].arrays, each[name].offsets) for each in held])
            for name in held[0]
        }

    def values(self, name: str) -> Array:
        """The event tensor of that name, for all events."""
        return np.concatenate([flat.event[name][start:stop] for flat, start, stop in self._chunks])

    def sizes(self, collections: Sequence[str]) -> Array:
        """The number of nodes that each event has in those collections."""
        return sum((self._nodes[name].counts for name in collections), np.zeros(len(self), np.int64))

    def take(self, selections: Sequence[Array]) -> list[Flat]:
        """A fresh, writable copy of each selection of events."""
        targets: list[int] = []

        def room(table: _Table, length: int) -> dict[str, Array]:
            arrays = {name: np.empty((length, *shape), dtype) for name, (shape, dtype) in table.kinds.items()}
            targets.extend(map(address, arrays.values()))
            return arrays

        def ragged(tables: dict[Any, _Table], events: Array) -> dict[Any, Ragged]:
            each = {name: offsets_of(table.counts[events]) for name, table in tables.items()}
            return {name: Ragged(offsets, room(tables[name], offsets[-1])) for name, offsets in each.items()}

        selections = [np.ascontiguousarray(events, np.int64) for events in selections]
        flats = [
            Flat(room(self._event, len(events)), ragged(self._nodes, events), ragged(self._edges, events))
            for events in selections
        ]
        wanted = np.array([(address(events), len(events)) for events in selections])
        gather(wanted, self._owners, self._shifts, self._places, self._values, self._rows, np.array(targets))
        return flats


_AHEAD, _PREFETCHED = 2, 2048  # how many events ahead to prefetch, and how many bytes of each


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_: Any, location: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, into all caches, as data.
        builder.call(
            function, [builder.inttoptr(args[0], cgutils.voidptr_t), *map(cgutils.int32_t, (0, 3, 1))]
        )

    return types.void(types.int64), generate


@kernel
def gather(
    wanted: Array, owners: Array, shifts: Array, places: Array, values: Array, rows: Array, targets: Array
) -> None:
    """Copies every array of a pool, for each selection of events, to the next address of `targets`.

    `wanted` has each selection's address and length. `places` and `values` are `[arrays, chunks]`: the
    addresses of the offsets, or 0 if an event has one row, and of the values, in rows of `rows` bytes.
    """
    for number in range(len(wanted)):
        events = numba.carray(_jit.pointer(wanted[number, 0]), wanted[number, 1], np.int64)
        origins, sizes = np.empty(len(events), np.int64), np.empty(len(events), np.int64)
        for array, row in enumerate(rows):
            for slot, event in enumerate(events):
                if not 0 <= event < len(owners):
                    raise IndexError("the pool has no such event")
                chunk = owners[event]
                start, count = event + shifts[chunk], 1
                if places[array, chunk]:
                    own = numba.carray(_jit.pointer(places[array, chunk] + 8 * start), 2, np.int64)
                    start, count = own[0], own[1] - own[0]
                origins[slot], sizes[slot] = values[array, chunk] + start * row, count * row
            target = targets[number * len(rows) + array]
            for slot in range(len(events)):
                # Events are too short for the processor to see the next one coming.
                ahead = min(slot + _AHEAD, len(events) - 1)
                for line in range(0, min(sizes[ahead], _PREFETCHED), 64):
                    _prefetch(origins[ahead] + line)
                _jit.move(target, origins[slot], sizes[slot])
                target += sizes[slot]
