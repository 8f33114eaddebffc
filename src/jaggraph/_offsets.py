"""Offsets: list `i` of some flat values is `values[offsets[i]:offsets[i + 1]]`."""

from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Number = TypeVar("Number", int, Array)


def offsets_of(counts: Array) -> Array:
    """`[0, counts[0], counts[0] + counts[1], ...]` as int64."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=offsets[1:])
    return offsets


def lengths_of(offsets: Array) -> Array:
    """The reverse of `offsets_of`. On a batch's offsets, `np.diff` takes several times as long."""
    lengths: Array = offsets[1:] - offsets[:-1]
    return lengths


def ranges(starts: Array, counts: Array) -> Array:
    """For each start, that many consecutive numbers from it on, laid end to end."""
    numbers: Array = (starts - offsets_of(counts)[:-1]).repeat(counts)
    numbers += np.arange(len(numbers))
    return numbers


def ceil_div(dividend: Number, divisor: Number | int) -> Number:
    """Division that rounds up, of integers or arrays of them. It is exact, as it uses no floats."""
    return -(-dividend // divisor)


def round_up(size: int, step: int) -> int:
    """The least multiple of `step` that is at least `size`."""
    return ceil_div(size, step) * step


def even_parts(total: int, count: int) -> list[tuple[int, int]]:
    """The start and stop of `count` parts of `total` items, whose sizes differ by one at most."""
    return [(total * part // count, total * (part + 1) // count) for part in range(count)]


def parts_of_about(offsets: Array, size: int) -> list[tuple[int, int]]:
    """The start and stop of one or more runs of whole lists, which each have about `size` values."""
    cuts = np.flatnonzero(np.diff(offsets[:-1] // size)) + 1
    return list(pairwise([0, *cuts.tolist(), len(offsets) - 1]))
