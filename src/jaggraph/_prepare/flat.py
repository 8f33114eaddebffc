"""Prepared events: plain arrays with offsets, which a batch only has to wrap or pad.

A `Flat` holds the events of one chunk or of one batch. A `Pool` numbers the events of several flats as one,
and copies any selection of them out in one pass. That copy is the shuffle.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils, types
from numba.extending import intrinsic

from jaggraph import _jit
from jaggraph._jit import address, kernel, row_bytes
from jaggraph._offsets import Array, lengths_of, offsets_of
from jaggraph._settings.recipe import RelationKey

PLACE = "place()"  # the array that has each node's place in the file's list. No tensor has such a name.


class EdgePart(NamedTuple):
    """One kind of thing that events take along for a relation's edges.

    Attributes:
        place: What its arrays have a row for. "source" and "target" are the nodes at those ends, and "edge"
            the edges that are stored in the file (see `edges.py`). "found" is for edges that were searched
            before the shuffle, and has a row for each of their bytes (see `_batch/cached_edges.py`).
    """

    relation: RelationKey
    place: str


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
        edges: What the edges will be made from. Edges that are stored in the file have an array `index`,
            `[E, 2]`, of node numbers within the event.
        stored_counts: For each collection, how many nodes each event has in the file, `[B]`.
            Only a program `with_places` fills it, and then each collection also has the array `PLACE`.
    """

    event: dict[str, Array]
    nodes: dict[str, Ragged]
    edges: dict[EdgePart, Ragged]
    stored_counts: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.event["entry"])

    def map(self, of_events: Callable[[Array], Array], of_ragged: Callable[[Ragged], Ragged]) -> "Flat":
        """A flat with the same names, in which each of `parts` has been changed, in that order."""
        return Flat(
            {name: of_events(array) for name, array in self.event.items()},
            {name: of_ragged(ragged) for name, ragged in self.nodes.items()},
            {part: of_ragged(ragged) for part, ragged in self.edges.items()},
            {name: of_events(array) for name, array in self.stored_counts.items()},
        )

    def parts(self) -> Iterator[Array | Ragged]:
        """The arrays that have a row for each event, and the raggeds, in the order of `map`."""
        for group in (self.event, self.nodes, self.edges, self.stored_counts):
            yield from group.values()

    def part_names(self) -> list[str]:
        """The name of each of `parts`, for messages."""
        return [str(name) for name in (*self.event, *self.nodes, *self.edges, *self.stored_counts)]

    def arrays(self) -> Iterator[Array]:
        """Every array, offsets included, in a fixed order."""
        for part in self.parts():
            if isinstance(part, Ragged):
                yield part.offsets
                yield from part.arrays.values()
            else:
                yield part

    def with_arrays(self, arrays: Iterable[Array]) -> "Flat":
        """A flat with the same names, of other arrays, which come in the order of `arrays`."""
        given = iter(arrays)

        def next_ragged(like: Ragged) -> Ragged:
            offsets = next(given)
            return Ragged(offsets, {name: next(given) for name in like.arrays})

        return self.map(lambda _: next(given), next_ragged)

    def node_counts(self, limits: Mapping[str, int | None]) -> Array:
        """For each event, its nodes in those collections, with at most so many in each."""
        total = np.zeros(len(self), np.int64)
        for name, limit in limits.items():
            total += lengths_of(self.nodes[name].offsets).clip(0, limit)
        return total

    def between(self, start: int, stop: int) -> "Flat":
        """The events from `start` to `stop`. Each array is sliced once."""
        return self.map(lambda array: array[start:stop], lambda ragged: ragged.between(start, stop))


def concatenated(flats: Sequence[Flat]) -> Flat:
    """A fresh, writable copy of all the events of one or more flats."""
    in_each_flat = zip(*(flat.parts() for flat in flats), strict=True)

    def joined_array(_: Array) -> Array:
        return np.concatenate(next(in_each_flat))

    def joined_ragged(like: Ragged) -> Ragged:
        raggeds = next(in_each_flat)
        counts = np.concatenate([lengths_of(ragged.offsets) for ragged in raggeds])
        arrays = {name: np.concatenate([ragged.arrays[name] for ragged in raggeds]) for name in like.arrays}
        return Ragged(offsets_of(counts), arrays)

    return flats[0].map(joined_array, joined_ragged)


class Pool:
    """The events of some flats, numbered from 0 in the order given. Nothing is copied until `take`.

    The kernel `gather` takes raw addresses and checks nothing. So the pool checks the arrays first, and keeps
    them alive.
    """

    def __init__(self, flats: Iterable[Flat]) -> None:
        self._flats = list(flats)
        lengths = [len(flat) for flat in self._flats]

        # These three have a line for each array of a flat, and the first a column for each flat.
        addresses: list[list[int]] = []
        row_sizes: list[int] = []
        owners: list[int] = []  # the number of its ragged, or -1 if it has one row for each event
        offsets: list[list[Array]] = []  # of each ragged in each flat

        part_names = self._flats[0].part_names()
        for part_name, *parts in zip(part_names, *(flat.parts() for flat in self._flats), strict=True):
            if isinstance(parts[0], Ragged):
                owner = len(offsets)
                offsets.append([ragged.offsets for ragged in parts])
                _check_offsets(part_name, offsets[-1], lengths)
                rows_needed = [ragged.offsets[-1] for ragged in parts]
                tensors = {name: [ragged.arrays[name] for ragged in parts] for name in parts[0].arrays}
            else:
                owner = -1
                rows_needed = lengths
                tensors = {part_name: parts}
            for name, arrays in tensors.items():
                _check_arrays(name, arrays, rows_needed)
                addresses.append([address(array) for array in arrays])
                row_sizes.append(row_bytes(arrays[0]))
                owners.append(owner)

        self._layout = np.array(addresses), np.array(row_sizes), np.array(owners)
        self._places = np.empty((sum(lengths), _FIRST_RAGGED + 2 * len(offsets)), np.int64)
        offset_addresses = np.array([address(each) for of_flats in offsets for each in of_flats], np.int64)
        _find_places(np.array(lengths), offset_addresses.reshape(-1, len(lengths)), self._places)

    def __len__(self) -> int:
        return len(self._places)

    def values(self, name: str) -> Array:
        """The event tensor of that name, for all events."""
        return np.concatenate([flat.event[name] for flat in self._flats])

    def sizes(self, collections: Sequence[str]) -> Array:
        """The number of nodes that each event has in those collections."""
        limits = dict.fromkeys(collections)
        return np.concatenate([flat.node_counts(limits) for flat in self._flats])

    def take(self, events: Array) -> Flat:
        """A fresh, writable copy of the events with those numbers."""
        if len(events) and events.min() < 0:  # `take` would count it from the end.
            raise IndexError("the pool has no such event")
        places = self._places.take(events, axis=0)
        offsets_of_raggeds = iter(_offsets_of(places))
        targets: list[int] = []  # the address of each array

        def allocate(like: Array, length: int = len(events)) -> Array:
            array = np.empty((length, *like.shape[1:]), like.dtype)
            targets.append(address(array))
            return array

        def allocate_ragged(like: Ragged) -> Ragged:
            offsets = next(offsets_of_raggeds)
            length = int(offsets[-1])
            return Ragged(offsets, {name: allocate(array, length) for name, array in like.arrays.items()})

        flat = self._flats[0].map(allocate, allocate_ragged)
        gather(places, *self._layout, np.array(targets))
        return flat


def _check_offsets(name: str, offsets_of_flats: Sequence[Array], lengths: Sequence[int]) -> None:
    for offsets, length in zip(offsets_of_flats, lengths, strict=True):
        if offsets.dtype != np.int64 or not offsets.flags.c_contiguous or len(offsets) != length + 1:
            raise RuntimeError(f'the offsets of "{name}" do not fit its events. Please report this.')


def _check_arrays(name: str, arrays: Sequence[Array], rows_needed: Sequence[int]) -> None:
    """Raises unless the kernel can copy from these arrays, which are one tensor in each of the flats."""
    first = arrays[0]
    for array, rows in zip(arrays, rows_needed, strict=True):
        if array.shape[1:] != first.shape[1:] or array.dtype != first.dtype or len(array) < rows:
            raise RuntimeError(f'"{name}" differs in shape or type between chunks. Please report this.')
        if not array.flags.c_contiguous:
            raise RuntimeError(f'"{name}" is not contiguous in memory. Please report this.')


# An event's line in a pool's table of places has the number of its flat, its number in that flat, and then
# for each ragged the start and the count of its rows. They lie together, so a shuffle fetches them at once.
_FLAT = 0
_ROW = 1
_FIRST_RAGGED = 2


@kernel
def _find_places(lengths: Array, offset_addresses: Array, places: Array) -> None:
    """Fills the table for flats of those `lengths`. `offset_addresses` is `[raggeds, flats]`."""
    event = 0
    for flat, length in enumerate(lengths):
        for row in range(length):
            places[event, _FLAT] = flat
            places[event, _ROW] = row
            for ragged in range(len(offset_addresses)):
                bounds = numba.carray(_jit.pointer(offset_addresses[ragged, flat] + 8 * row), 2, np.int64)
                places[event, _FIRST_RAGGED + 2 * ragged] = bounds[0]
                places[event, _FIRST_RAGGED + 2 * ragged + 1] = bounds[1] - bounds[0]
            event += 1


@kernel
def _offsets_of(places: Array) -> Array:
    """The offsets of those events in each ragged, `[raggeds, events + 1]`."""
    offsets = np.zeros(((places.shape[1] - _FIRST_RAGGED) // 2, len(places) + 1), np.int64)
    for ragged in range(len(offsets)):
        for event in range(len(places)):
            offsets[ragged, event + 1] = (
                offsets[ragged, event] + places[event, _FIRST_RAGGED + 2 * ragged + 1]
            )
    return offsets


_PREFETCH_BYTES = 4096  # the distance that is fetched ahead, and the most that is fetched of one event
_PREFETCH_EVENTS = 24  # the most events that are fetched ahead
_CACHE_LINE = 64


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
def gather(places: Array, addresses: Array, row_sizes: Array, owners: Array, targets: Array) -> None:
    """Copies the events at those `places` from each array of a pool to its address among `targets`.

    Args:
        addresses: `[arrays, flats]`.
        row_sizes: `[arrays]`, in bytes.
        owners: `[arrays]`: the number of each one's ragged, or -1 if it has one row for each event.
    """
    num_events = len(places)
    origins = np.empty(num_events, np.int64)
    sizes = np.empty(num_events, np.int64)
    for array, row_size in enumerate(row_sizes):
        # 1. Find where each event's bytes lie.
        is_ragged = owners[array] >= 0
        column = _FIRST_RAGGED + 2 * owners[array] if is_ragged else _ROW
        total = 0
        for event in range(num_events):
            origins[event] = addresses[array, places[event, _FLAT]] + places[event, column] * row_size
            sizes[event] = places[event, column + 1] * row_size if is_ragged else row_size
            total += sizes[event]

        # 2. Copy them. Events are too short for the processor to see the next one coming, so it is told.
        events_ahead = min(max(_PREFETCH_BYTES * num_events // max(total, 1), 1), _PREFETCH_EVENTS)
        target = targets[array]
        for event in range(num_events):
            ahead = min(event + events_ahead, num_events - 1)
            for line in range(0, min(sizes[ahead], _PREFETCH_BYTES), _CACHE_LINE):
                _prefetch(origins[ahead] + line)
            _jit.move(target, origins[event], sizes[event])
            target += sizes[event]
