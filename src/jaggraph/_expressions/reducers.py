"""The reducers, which are awkward's own but for three things.

Sums of integers never wrap, and sums of floats are added up in float64. NaN is both the least and the
greatest value, as in NumPy. And a null list has no items.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._errors import OPERAND, Unusable
from jaggraph._expressions.arithmetic import bits, exactly, is_float, isnull, numbers, reals, truth
from jaggraph._expressions.buffers import Values, array_of, dtype_of, sizes_of, values_of
from jaggraph._expressions.lists import counts_of, flattened, grouped, itemwise, padded, unnested, with_sizes
from jaggraph._expressions.reshaping import Operand, needs_lists
from jaggraph._expressions.shapes import axis_number
from jaggraph._offsets import Array, offsets_of, ranges

_LIMB = 24  # bits, so that no list is long enough for a sum of them to overflow


class ListsToReduce:
    """Lists to reduce along their first axis. `data` has all their values, and `null` marks some.

    Lists of numbers give one result each. Lists of points, `[N, 3]`, give three each.
    """

    def __init__(self, lists: ak.Array) -> None:
        self.is_nested = lists.ndim > 2
        self._counts: list[Array] = []  # of each level, from the outside in
        while lists.ndim > 1:
            self._counts.append(counts_of(lists))
            lists = flattened(lists)
        self.data, self.null = values_of(lists)

    def reduced(self, reducer: Callable[..., Any], data: Array) -> ak.Array:
        """One of awkward's reducers, of the same lists with other `data`. It passes over nulls."""
        lists = array_of(Values(data, self.null))
        for counts in reversed(self._counts):
            lists = grouped(lists, counts)
        return reducer(lists, axis=1)

    def fold(self, reducer: Callable[..., Any], data: Array) -> Values:
        """The values of `reduced`."""
        results, _, _ = unnested(self.reduced(reducer, data))
        return values_of(results)

    def results(self) -> tuple[Array, int]:
        """For each value that is not null, the result that it goes into; and the number of results."""
        first, *inner = self._counts
        num_results = len(first)
        result_of_item = np.arange(num_results).repeat(first)
        for counts in inner:
            # Each result so far becomes as many as the longest of its items has values.
            longest = np.zeros(num_results, np.int64)
            np.maximum.at(longest, result_of_item, counts)
            result_of_item = ranges(offsets_of(longest)[result_of_item], counts)
            num_results = int(longest.sum())
        if self.null is not None:
            result_of_item = result_of_item[~self.null]
        return result_of_item, num_results

    def known(self) -> Array:
        """The values that are not null."""
        return self.data if self.null is None else self.data[~self.null]

    def places(self) -> Array:
        """For each value, the place along the first axis of the item that it lies in."""
        first, *inner = self._counts
        places = ranges(np.zeros_like(first), first)
        for counts in inner:
            places = places.repeat(counts)
        return places


Reducer = Callable[[ListsToReduce], Values]


def reduce(
    name: str, reducer: Reducer, of_nothing: int | bool | None, array: ak.Array, axis: int | None = None
) -> ak.Array:
    """Reduces one axis of each event's value: by default its nodes."""
    depth = axis_number(axis or 0, needs_lists(array, name).ndim - 1)
    return itemwise(partial(_reduce_first_axis, reducer, of_nothing), [array], depth)


def _reduce_first_axis(reducer: Reducer, of_nothing: int | bool | None, array: ak.Array) -> ak.Array:
    if array.ndim == 2:
        return array_of(reducer(ListsToReduce(array)))

    # The items have inner axes, and so has the result. Counting the values shows its lists.
    lists = ListsToReduce(array)
    _, nest, _ = unnested(lists.reduced(ak.count, np.empty(len(lists.data), bool)))
    result = nest(array_of(reducer(lists)))
    sizes = sizes_of(array)[1:]
    if sizes[0] is None:
        return with_sizes(result, sizes)
    # An event with no nodes still has a result of the fixed size.
    items, nest, _ = unnested(with_sizes(padded(result, sizes[0]), sizes))
    return nest(array_of(with_default(values_of(items), of_nothing)))


def with_default(values: Values, default: int | bool | None) -> Values:
    """The values with `default` in place of their nulls, if there is a default."""
    if values.null is None or default is None:
        return values
    return Values(np.where(values.null, default, values.data))


def count(array: ak.Array, axis: int | None = None) -> ak.Array:
    """Counts items, null or not."""
    if dtype_of(needs_lists(array, "count")) == "bool":
        raise Unusable(
            f"count of booleans would count the false ones too. To count the true ones, write sum({OPERAND})"
        )
    return itemwise(lambda lists: ak.Array(counts_of(lists)), [array], axis_number(axis or 0, array.ndim - 1))


def total(lists: ListsToReduce) -> Values:
    (data,) = numbers(lists.data)
    if is_float(data):
        return Values(lists.fold(ak.sum, data.astype(np.float64)).data.astype(data.dtype))
    return Values(exactly(partial(_integer_total, lists), [data], bits(data) + len(data).bit_length()))


def _integer_total(lists: ListsToReduce, data: Array) -> Array:
    """Python's own integers are added up a few bits at a time."""
    if data.dtype != object:
        return lists.fold(ak.sum, data).data
    shifts = range(0, bits(data) + 1, _LIMB)
    total: Any = 0
    for shift in shifts:
        # The top limb keeps the sign.
        limb = data >> shift if shift == shifts[-1] else (data >> shift) % 2**_LIMB
        total += lists.fold(ak.sum, limb.astype(np.int64)).data.astype(object) << shift
    return np.asarray(total)


def mean(lists: ListsToReduce) -> Values:
    (data,) = reals(lists.data)
    counts = lists.fold(ak.count, data).data
    sums = lists.fold(ak.sum, data.astype(np.float64)).data
    return Values((sums / counts).astype(data.dtype), counts == 0)


def variance(lists: ListsToReduce) -> Values:
    (data,) = reals(lists.known())
    squares, null = _mean_squared_deviations(lists, data)
    return Values(squares.astype(data.dtype), null)


def deviation(lists: ListsToReduce) -> Values:
    (data,) = reals(lists.known())
    squares, null = _mean_squared_deviations(lists, data)
    return Values(np.sqrt(squares).astype(data.dtype), null)


def _mean_squared_deviations(lists: ListsToReduce, data: Array) -> Values:
    """The mean is taken off first, or values that lie close together would lose their digits."""
    result_of_item, num_results = lists.results()
    counts = np.bincount(result_of_item, minlength=num_results)
    means = np.bincount(result_of_item, data, num_results) / counts
    squares = np.square(data - means[result_of_item])
    return Values(np.bincount(result_of_item, squares, num_results) / counts, counts == 0)


def norm(lists: ListsToReduce) -> Values:
    (data,) = reals(lists.data)
    return Values(np.sqrt(lists.fold(ak.sum, np.square(data, dtype=np.float64)).data).astype(data.dtype))


def median(array: ak.Array, axis: int | None = None) -> ak.Array:
    return quantile(needs_lists(array, "median"), Values(np.array(0.5)), axis)


def quantile(array: ak.Array, share: Operand, axis: int | None = None) -> ak.Array:
    """NumPy's own method: the straight line between the two nearest values."""
    is_constant = isinstance(share, Values) and not share.null
    q = float(*reals(share.data)) if is_constant else np.nan
    if not 0 <= q <= 1:
        raise Unusable("quantile(a, q) needs a constant q from 0 to 1")

    def reducer(lists: ListsToReduce) -> Values:
        (data,) = reals(lists.known())
        result_of_item, num_results = lists.results()
        counts = np.bincount(result_of_item, minlength=num_results)
        starts = offsets_of(counts)[:-1]
        # Each result's values in rising order. The NaN is there for an empty last list to point at.
        rising = np.append(data[np.lexsort((data, result_of_item))], np.nan)

        place = np.maximum(counts - 1, 0) * q
        low = rising[starts + np.floor(place).astype(np.int64)]
        high = rising[starts + np.ceil(place).astype(np.int64)]
        between = np.where(low == high, low, low + (high - low) * (place % 1))
        has_nan = np.isnan(rising[starts + counts - 1])  # which is sorted last
        return Values(np.where(has_nan, np.nan, between).astype(data.dtype), counts == 0)

    return reduce("quantile", reducer, None, array, axis)


def logical(reducer: Callable[..., Any], lists: ListsToReduce) -> Values:
    return lists.fold(reducer, truth(lists.data))


def extreme(reducer: Callable[..., Any], lists: ListsToReduce) -> Values:
    """`min` or `max`."""
    (data,) = numbers(lists.data)
    if data.dtype == object:  # Awkward cannot compare these integers, but their ranks are in the same order.
        distinct, ranks = np.unique(data, return_inverse=True)
        best = lists.fold(reducer, ranks)
        return Values(distinct[best.data], best.null)
    best = lists.fold(reducer, data)
    if is_float(data) and np.isnan(data).any():
        has_nan = lists.fold(ak.any, np.isnan(data)).data
        return Values(np.where(has_nan, np.nan, best.data), best.null)
    return best


def place_of_extreme(reducer: Callable[..., Any], lists: ListsToReduce) -> Values:
    """`argmin` or `argmax`: the first of equals."""
    (data,) = numbers(lists.data)
    is_nan = data != data
    if not lists.is_nested and data.dtype != object and not is_nan.any():
        return lists.fold(reducer, data)

    # Awkward passes over NaN, and its older releases miscount where inner lists differ in length. So this
    # finds the least of keys that hold both a value's rank and its place. NaN has the rank 0, the best.
    _, ranks = np.unique(data, return_inverse=True)
    ranks = len(data) - ranks if reducer is ak.argmax else ranks + 1
    ranks = np.where(is_nan, 0, ranks)
    places = lists.places()
    span = int(places.max(initial=0)) + 1
    best = lists.fold(ak.min, ranks * span + places)
    return Values(best.data % span, best.null)


def one_hot(operands: Sequence[Values]) -> Values:
    """The column that is largest among values `[n, ...]` laid side by side. Null if all are 0, or two tie."""
    columns = []
    for data, operand in zip(reals(*(operand.data for operand in operands)), operands, strict=True):
        known = np.where(np.isnan(data) | isnull(operand).data, 0, data)
        columns.append(known.reshape(len(data), prod(data.shape[1:])))
    table = np.concatenate(columns, axis=1)
    is_best = table == table.max(axis=1, keepdims=True, initial=-np.inf)
    places = is_best.argmax(axis=1) if table.size else np.zeros(len(table), np.int64)
    return Values(places, (is_best.sum(axis=1) != 1) | ~table.any(axis=1))
