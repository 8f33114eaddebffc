"""The one form that every column takes in memory, whatever wrote it: flat values under levels of lists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaggraph._recipe.expression import Path

Array = NDArray[Any]


class Level(NamedTuple):
    """One level of lists: list `i` holds the items `offsets[i]:offsets[i + 1]` of the level below.

    A list marked in `stretch` has no length of its own. It holds one item, which is repeated to the length
    of any list that it meets. Null lists are stored so, with a null item, and so are axes of size 1.
    """

    offsets: Array
    stretch: Array | None = None

    @property
    def counts(self) -> Array:
        counts: Array = self.offsets[1:] - self.offsets[:-1]
        return counts


@dataclass(frozen=True)
class Column:
    """A value, a list or a list of lists for each of some rows or events. `levels` is outermost first.

    `values` is flat, or has no dimensions for a constant. It is bool, int64, float32, float64 or text;
    integers beyond int64 are Python objects. `null` marks the values that are null, if any is.
    """

    values: Array
    null: Array | None = None
    levels: tuple[Level, ...] = ()

    def __len__(self) -> int:
        return len(self.levels[0].offsets) - 1 if self.levels else len(self.values)

    def below(self, depth: int = 1) -> "Column":
        """The items of the lists `depth` levels down, laid end to end."""
        return Column(self.values, self.null, self.levels[depth:])

    def under(self, *levels: Level) -> "Column":
        """The reverse of `below`: these items gathered into lists."""
        return Column(self.values, self.null, (*levels, *self.levels))


@dataclass(frozen=True)
class Chunk:
    """Some rows of one file, and the events that they hold. Without `explode`, each row is one event.

    Attributes:
        entry: For each event, the number of its row in the split.
        columns: The columns with a value for each row.
        file_start: The `entry` of the file's first row.
        group: What `group()` gives, if anything.
        row: With `explode`, the position of each event's row in `columns`. Every row has an event.
        subentry: With `explode`, each event's place in its row.
        event_columns: The columns with a value for each event.
    """

    entry: Array
    columns: Mapping[Path, Column]
    file: str
    file_start: int
    group: int | None
    row: Array | None = None
    subentry: Array | None = None
    event_columns: dict[Path, Column] = field(default_factory=dict)

    @property
    def row_entry(self) -> Array:
        """The number of each row in the split."""
        return self.entry if self.row is None else self.entry[np.diff(self.row, prepend=-1) > 0]

    def place(self, error: "Unusable") -> str:
        """Where an error lies, in the user's terms."""
        entry = error.entry if error.entry is not None or error.event is None else self.entry[error.event]
        return self.file if entry is None else f"row {entry - self.file_start} of {self.file}"


class Unusable(Exception):
    """Values cannot be used. Whoever knows the expression and file turns this into a `DataError`.

    `event` is the position of the first event at fault, and `entry` the number of its row, where known.
    """

    def __init__(self, reason: str, event: int | None = None) -> None:
        super().__init__(reason)
        self.event = event
        self.entry: int | None = None


def offsets_of(counts: Array) -> Array:
    """`[0, counts[0], counts[0] + counts[1], ...]` as int64."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def even_level(lists: int, size: int) -> Level:
    """`lists` lists of `size` items each."""
    return Level(np.arange(lists + 1) * size)


def event_of(levels: Sequence[Level], position: int) -> int:
    """The outermost list that holds the item at `position` below `levels`."""
    for level in reversed(levels):
        position = int(np.searchsorted(level.offsets, position, "right")) - 1
    return int(position)


def with_null_lists(
    items: Column, levels: Sequence[tuple[Array, Array | None]], filler: bool | None = None
) -> Column:
    """Flat `items` under `levels`, each of which is offsets and a mask of the empty lists that are null.

    Each null list gets the one item that it stretches: a null, or `filler`.
    """
    done, added = [], np.zeros(0, np.int64)
    for offsets, null in levels:
        if len(added) or null is not None:
            counts = np.insert(np.diff(offsets), added, 0)
            null = np.insert(np.zeros(len(offsets) - 1, bool) if null is None else null, added, True)
            offsets, added = offsets_of(counts + null), offsets_of(counts)[:-1][null]
        done.append(Level(offsets, null))
    if len(added):
        dtype = items.values.dtype
        values = np.insert(items.values, added, np.ones((), dtype) if filler else np.zeros((), dtype))
        null = np.zeros(len(items), bool) if items.null is None else items.null
        items = Column(values, np.insert(null, added, filler is None))
    return items.under(*done)
