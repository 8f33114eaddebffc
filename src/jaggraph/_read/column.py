"""The normal form of a column, whatever wrote it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaggraph._spec.expression import Path

Array = NDArray[Any]


@dataclass(frozen=True)
class Column:
    """Values per event, `[n, ...]`, or with `offsets` per node, `[offsets[-1], ...]`.

    Values are bool, int64, float32, float64 or strings; integers beyond int64 are Python objects.

    Attributes:
        null: True where a value is null, shaped like `values`; `None` where none is.
        offsets: int64 `[n + 1]`, from 0.
        absent: True for the events whose list is null; `None` where none is.
    """

    values: Array
    null: Array | None = None
    offsets: Array | None = None
    absent: Array | None = None


@dataclass(frozen=True)
class Chunk:
    """Some events of one file: their `entry` numbers, their columns, and the entry of the file's row 0."""

    entry: Array
    columns: dict[Path, Column]
    file: str
    file_start: int
    group: int | None

    def place(self, event: int) -> str:
        return f"row {self.entry[event] - self.file_start} of {self.file}"


class Unusable(Exception):
    """Values cannot be used. Whoever knows the expression and file turns this into a `DataError`."""

    def __init__(self, reason: str, event: int | None = None) -> None:
        super().__init__(reason)
        self.event = event


def offsets_of(counts: Array) -> Array:
    """`[0, counts[0], counts[0] + counts[1], ...]` as int64."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def event_of(offsets: Array | None, position: int) -> int:
    """The event that holds the value at `position`."""
    return int(position if offsets is None else np.searchsorted(offsets, position, "right") - 1)


def local_numbers(offsets: Array) -> Array:
    """Each node's number within its event."""
    numbers: Array = np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))
    return numbers


def kept_offsets(offsets: Array, keep: Array) -> Array:
    """The offsets that remain once only the nodes at the rising positions `keep` do."""
    return np.searchsorted(keep, offsets)


def as_lists(values: Array, null: Array | None) -> Column:
    """`[n, size, ...]` as `n` lists of `size` nodes."""
    shape = (len(values) * values.shape[1], *values.shape[2:])
    offsets = np.arange(len(values) + 1) * values.shape[1]
    return Column(values.reshape(shape), None if null is None else null.reshape(shape), offsets)


def as_fixed(column: Column, size: int) -> Column:
    """Lists of `size` values as `[n, size, ...]`, in which a null list is `size` nulls."""
    assert column.offsets is not None
    counts = np.diff(column.offsets)
    present = np.ones(len(counts), bool) if column.absent is None else ~column.absent
    for event in np.flatnonzero(present & (counts != size))[:1]:
        raise Unusable(f"a list has {counts[event]} values where others have {size}", int(event))
    shape = (int(present.sum()), size, *column.values.shape[1:])
    values, null = column.values.reshape(shape), None if column.null is None else column.null.reshape(shape)
    if column.absent is None:
        return Column(values, null)
    full = np.zeros((len(counts), *shape[1:]), values.dtype)
    full_null = np.ones(full.shape, bool)
    full[present], full_null[present] = values, False if null is None else null
    return Column(full, full_null)


class EventFilter:
    """Keeps the same events of many columns, working out each set of offsets once."""

    def __init__(self, keep: Array) -> None:
        self.keep = keep
        self._nodes: dict[int, tuple[Array, Array, Array]] = {}

    def __call__(self, column: Column) -> Column:
        rows, offsets = self.keep, column.offsets
        if offsets is not None:
            if id(offsets) not in self._nodes:
                counts = np.diff(offsets)
                self._nodes[id(offsets)] = np.repeat(rows, counts), offsets_of(counts[rows]), offsets
            rows, offsets, _ = self._nodes[id(offsets)]
        null = None if column.null is None else column.null[rows]
        absent = None if column.absent is None else column.absent[self.keep]
        return Column(column.values[rows], null, offsets, absent)
