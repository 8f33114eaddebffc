"""The flat type: events as plain arrays, which is already a batch."""

from dataclasses import dataclass

from jaggraph._read.column import Array

Key = tuple[str, str, str]  # source, relation name, target


@dataclass(frozen=True)
class Ragged:
    """Contiguous arrays `[N, ...]` in which event `i` has the rows `offsets[i]:offsets[i + 1]`."""

    offsets: Array
    arrays: dict[str, Array]


@dataclass(frozen=True)
class Flat:
    """Some events, as float32, int64 and bool arrays.

    Attributes:
        event: Arrays `[B, ...]`, with `entry` among them.
        nodes: Each collection.
        links: Edges stored in the file: one array `index`, `[E, 2]`, of node numbers within the event.
    """

    event: dict[str, Array]
    nodes: dict[str, Ragged]
    links: dict[Key, Ragged]

    def __len__(self) -> int:
        return len(self.event["entry"])
