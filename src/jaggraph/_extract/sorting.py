"""A stable sort within each event."""

import numpy as np

from jaggraph._jit import kernel
from jaggraph._read.column import Array

_RUN = 128  # up to this many nodes, counting the smaller keys in SIMD beats any branching sort
_LAST = np.iinfo(np.int64).max


def sort_keys(values: Array, null: Array | None) -> Array:
    """int64 keys in the order of `values`, with null and NaN last."""
    if values.dtype.kind == "f":
        bits = (values.astype(np.float64) + 0.0).view(np.int64)  # adding zero turns -0.0 into 0.0
        keys = np.where(np.isnan(values), _LAST, bits ^ ((bits >> 63) & _LAST))
    elif values.dtype.kind in "TO" or (null is not None and values.max(initial=0) == _LAST):
        keys = np.unique(values, return_inverse=True)[1]
    else:
        keys = values.astype(np.int64)
    return keys if null is None else np.where(null, _LAST, keys)


@kernel
def sorted_positions(offsets: Array, keys: Array) -> Array:
    """The positions that put each event's keys in rising order, equal ones as they were."""
    order, spare = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
    for event in range(len(offsets) - 1):
        start, stop = offsets[event], offsets[event + 1]
        rising = True
        for node in range(start, stop):
            order[node] = node
            rising &= node == start or keys[node - 1] <= keys[node]
        if rising:
            continue
        for low in range(start, stop, _RUN):
            run = keys[low : min(low + _RUN, stop)]
            for node in range(len(run)):
                spare[low + node] = 0
            for node in range(len(run)):
                rank, key = 0, run[node]
                for other in range(len(run)):
                    rank += run[other] < key
                # Equal keys have one rank, and take the places after it in turn.
                order[low + rank + spare[low + rank]] = low + node
                spare[low + rank] += 1
        width = _RUN
        while width < stop - start:
            for node in range(start, stop):
                spare[node] = order[node]
            for low in range(start, stop, 2 * width):
                middle, high = min(low + width, stop), min(low + 2 * width, stop)
                left, right = low, middle
                for node in range(low, high):
                    if right == high or (left < middle and keys[spare[left]] <= keys[spare[right]]):
                        order[node], left = spare[left], left + 1
                    else:
                        order[node], right = spare[right], right + 1
            width *= 2
    return order
