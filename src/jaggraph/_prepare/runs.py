"""Copies runs of consecutive items, such as windows. For long runs, that beats an index for every value."""

import math
from typing import Any

import awkward as ak
import numpy as np

from jaggraph import _jit
from jaggraph._jit import address, kernel
from jaggraph._offsets import Array

SHORTEST_RUN = 12  # values, on average. Shorter runs are taken as quickly by an index.


def values_per_item(items: Any) -> int:
    """How many numbers each item of a layout has, if they lie side by side with no nulls. Otherwise 0."""
    if isinstance(items, ak.contents.RegularArray) and not items.parameters:
        size: int = items.size * values_per_item(items.content)
        return size
    if items.is_numpy and not items.parameters and items.data.flags.c_contiguous:
        return math.prod(items.inner_shape)
    return 0


def copied_runs(items: Any, starts: Array, counts: Array) -> Any:
    """For each start, that many items from it on, end to end. `items` must have `values_per_item`."""
    if not items.is_numpy:
        content = copied_runs(items.content, starts * items.size, counts * items.size)
        return ak.contents.RegularArray(content, items.size)

    data = np.asarray(items.data)
    is_run = counts > 0
    if (is_run & ((starts < 0) | (starts + counts > len(data)))).any():
        raise RuntimeError("a list lies outside its values. Please report this.")
    copy = np.empty((counts.sum(), *data.shape[1:]), data.dtype)
    _copy(address(data), starts, counts, _jit.row_bytes(data), address(copy))
    return ak.contents.NumpyArray(copy)


@kernel
def _copy(source: int, starts: Array, counts: Array, item_bytes: int, target: int) -> None:
    for run, start in enumerate(starts):
        size = counts[run] * item_bytes
        _jit.move(target, source + start * item_bytes, size)
        target += size
