"""The functions that run along one axis of an event's lists: `cumsum` and `diff`."""

from functools import partial

import awkward as ak
import numpy as np

from jaggraph._expressions import arithmetic
from jaggraph._expressions.arithmetic import bits, exactly, is_float, numbers
from jaggraph._expressions.buffers import Values, array_of, filled, values_of
from jaggraph._expressions.lists import itemwise, unnested
from jaggraph._expressions.reducers import ListsToReduce
from jaggraph._expressions.reshaping import Operand, index, needs_lists
from jaggraph._expressions.shapes import EVERYTHING, axis_number
from jaggraph._jit import kernel
from jaggraph._offsets import Array


def cumsum(array: Operand, axis: int = 0) -> ak.Array:
    """Each value plus those before it. A null stays null and adds nothing."""
    array = needs_lists(array, "cumsum")

    def along_first_axis(lists: ak.Array) -> ak.Array:
        opened = ListsToReduce(lists)
        (data,) = numbers(opened.known())
        sum_of_value, num_sums = opened.results()
        if is_float(data):
            totals = _running_floats(data.astype(np.float64), sum_of_value, num_sums).astype(data.dtype)
        else:
            running = partial(_running_integers, sum_of_value=sum_of_value)
            totals = exactly(running, [data], bits(data) + len(data).bit_length())
        _, nest, _ = unnested(lists)
        return nest(array_of(Values(filled(totals, opened.null), opened.null)))

    return itemwise(along_first_axis, [array], axis_number(axis, array.ndim - 1))


@kernel
def _running_floats(data: Array, sum_of_value: Array, num_sums: int) -> Array:
    """One `np.cumsum` over all events would carry the rounding and the NaN of each into the next."""
    sums = np.zeros(num_sums)
    totals = np.empty(len(data))
    for place, number in enumerate(sum_of_value):
        sums[number] += data[place]
        totals[place] = sums[number]
    return totals


def _running_integers(data: Array, sum_of_value: Array) -> Array:
    """With the values of each sum side by side, it is one `np.cumsum`, less what the earlier sums hold."""
    order = sum_of_value.argsort(stable=True)
    sorted_sums = sum_of_value[order]
    through = data[order].cumsum()
    before = through - data[order]
    totals = np.empty_like(data)
    totals[order] = through - before[sorted_sums.searchsorted(sorted_sums)]
    return totals


def diff(array: Operand, axis: int = -1) -> ak.Array:
    """Each item less the one before it, so that the lists are one shorter."""
    array = needs_lists(array, "diff")
    axes_before = [EVERYTHING] * axis_number(axis, array.ndim - 1)
    later = index(array, [*axes_before, slice(1, None)])
    earlier = index(array, [*axes_before, slice(None, -1)])

    def difference(first: ak.Array, second: ak.Array) -> ak.Array:
        return array_of(arithmetic.subtract(values_of(first), values_of(second)))

    return itemwise(difference, [later, earlier], array.ndim - 1)
