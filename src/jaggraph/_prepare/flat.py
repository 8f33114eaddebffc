"""Prepared events: plain arrays with offsets, which a batch only has to wrap or pad."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaggraph._offsets import Array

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
