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

from jaggraph._errors import Unusable
from jaggraph._expressions.arithmetic import bits, exactly, is_float, isnull, numbers, reals, truth
from jaggraph._expressions.buffers import Values, array_of, dtype_of, sizes_of, values_of
from jaggraph._expressions.lists import counts_of, flattened, grouped, itemwise, padded, unnested, with_sizes
from jaggraph._expressions.reshaping import Operand, needs_lists
from jaggraph._offsets import Array, offsets_of, ranges

OF_NOTHING = {"sum": 0, "any": False, "all": True}  # the other reducers give null
_LIMB = 24  # bits, so that no list is long enough for a sum of them to overflow


class Lists:
    """Lists to reduce along their first axis. `data` has all their values, at whatever depth."""

    def __init__(self, lists: ak.Array) -> None:
        self._counts, self.is_nested = list[Array](), lists.ndim > 2
        while lists.ndim > 1:
            self._counts.append(counts_of(lists))
            lists = flattened(lists)
        self.data, self._null = values_of(lists)

    def reduced(self, reducer: Callable[..., Any], data: Array) -> ak.Array:
        """One of awkward's reducers, of the same lists with other `data`. It passes over nulls."""
        lists = array_of(Values(data, self._null))
        for counts in reversed(self._counts):
            lists = grouped(lists, counts)
        return reducer(lists, axis=1)

    def fold(self, reducer: Callable[..., Any], data: Array) -> Values:
        """The values of `reduced`."""
        return values_of(unnested(self.reduced(reducer, data))[0])

    def results(self) -> tuple[Array, int]:
        """For each value that is not null, the result that it goes into; and the number of results."""
        first, *inner = self._counts
        owners, total = np.arange(len(first)).repeat(first), len(first)
        for counts in inner:
            np.maximum.at(longest := np.zeros(total, np.int64), owners, counts)
            owners, total = ranges(offsets_of(longest)[owners], counts), int(longest.sum())
        return owners if self._null is None else owners[~self._null], total

    def known(self) -> Array:
        """The values that are not null."""
        return self.data if self._null is None else self.data[~self._null]

    def places(self) -> Array:
        """For each value, the place along the first axis of the item that it lies in."""
        first, *inner = self._counts
        places = ak.to_numpy(
            ak.flatten(ak.local_index(grouped(ak.Array(np.empty(first.sum(), bool)), first)))
        )
        for counts in inner:
            places = places.repeat(counts)
        return np.asarray(places)


Reducer = Callable[[Lists], Values]


def reduce(name: str, reducer: Reducer, array: ak.Array, axis: int | None = None) -> ak.Array:
    """Reduces each event's nodes, or with `axis=-1` the innermost lists."""
    depth = needs_lists(array, name).ndim - 2
    if axis == -1 or not depth:
        return itemwise(lambda lists: array_of(reducer(Lists(lists))), [array], depth)
    lists, sizes = Lists(array), sizes_of(array)[1:]
    result = unnested(lists.reduced(ak.count, np.empty(len(lists.data), bool)))[1](array_of(reducer(lists)))
    if sizes[0] is None:
        return with_sizes(result, sizes)
    # An event with no nodes still has a result of the fixed size.
    items, nest, _ = unnested(with_sizes(padded(result, sizes[0]), sizes))
    return nest(array_of(of_nothing(name, values_of(items))))


def of_nothing(name: str, values: Values) -> Values:
    """A reducer's results, with what it gives for no values in place of the nulls that padding left."""
    if values.null is None or name not in OF_NOTHING:
        return values
    return Values(np.where(values.null, OF_NOTHING[name], values.data))


def count(array: ak.Array, axis: int | None = None) -> ak.Array:
    """Counts items, null or not."""
    if dtype_of(needs_lists(array, "count")) == "bool":
        raise Unusable("count of booleans would count the false ones too. Use sum, or count(a[mask])")
    return itemwise(lambda lists: ak.Array(counts_of(lists)), [array], array.ndim - 2 if axis == -1 else 0)


def total(lists: Lists) -> Values:
    (data,) = numbers(lists.data)
    if is_float(data):
        return Values(lists.fold(ak.sum, data.astype(np.float64)).data.astype(data.dtype))
    return Values(exactly(partial(_integer_total, lists), [data], bits(data) + len(data).bit_length()))


def _integer_total(lists: Lists, data: Array) -> Array:
    """Python's own integers are added up a few bits at a time."""
    if data.dtype != object:
        return lists.fold(ak.sum, data).data
    *lower, top = range(0, bits(data) + 1, _LIMB)
    limbs = {shift: (data >> shift) % 2**_LIMB for shift in lower} | {top: data >> top}
    sums = {shift: lists.fold(ak.sum, limb.astype(np.int64)).data for shift, limb in limbs.items()}
    return np.asarray(sum(each.astype(object) << shift for shift, each in sums.items()))


def mean(lists: Lists) -> Values:
    (data,) = reals(lists.data)
    known = lists.fold(ak.count, data).data
    return Values((lists.fold(ak.sum, data.astype(np.float64)).data / known).astype(data.dtype), known == 0)


def quantile(array: ak.Array, share: Operand, axis: int | None = None) -> ak.Array:
    """NumPy's own method: the straight line between the two nearest values."""
    if not isinstance(share, Values) or share.null or not 0 <= (q := float(*reals(share.data))) <= 1:
        raise Unusable("quantile(a, q) needs a constant q from 0 to 1")

    def reducer(lists: Lists) -> Values:
        (data,), (owners, total) = reals(lists.known()), lists.results()
        counts = np.bincount(owners, minlength=total)
        rising, starts = np.append(data[np.lexsort((data, owners))], np.nan), offsets_of(counts)[:-1]
        place = np.maximum(counts - 1, 0) * q
        low, high = (rising[starts + each(place).astype(np.int64)] for each in (np.floor, np.ceil))
        between = np.where(low == high, low, low + (high - low) * (place % 1))
        has_nan = np.isnan(rising[starts + counts - 1])  # which is sorted last
        return Values(np.where(has_nan, np.nan, between).astype(data.dtype), counts == 0)

    return reduce("quantile", reducer, array, axis)


def logical(reducer: Callable[..., Any], lists: Lists) -> Values:
    return lists.fold(reducer, truth(lists.data))


def extreme(reducer: Callable[..., Any], lists: Lists) -> Values:
    """`min` or `max`."""
    (data,) = numbers(lists.data)
    if data.dtype == object:  # Awkward cannot compare these integers, but their ranks are in the same order.
        distinct, ranks = np.unique(data, return_inverse=True)
        best = lists.fold(reducer, ranks)
        return Values(distinct[best.data], best.null)
    best = lists.fold(reducer, data)
    if is_float(data) and (nan := np.isnan(data)).any():
        return Values(np.where(lists.fold(ak.any, nan).data, np.nan, best.data), best.null)
    return best


def place_of_extreme(reducer: Callable[..., Any], lists: Lists) -> Values:
    """`argmin` or `argmax`: the first of equals."""
    (data,) = numbers(lists.data)
    if not lists.is_nested and data.dtype != object and not (data != data).any():
        return lists.fold(reducer, data)
    # Awkward passes over NaN, and its older releases miscount where inner lists differ in length. So this
    # finds the least of keys that hold both a value's rank and its place.
    ranks, places = np.unique(data, return_inverse=True)[1] + 1, lists.places()
    ranks = np.where(data != data, 0, len(data) + 1 - ranks if reducer is ak.argmax else ranks)
    span = int(places.max(initial=0)) + 1
    best = lists.fold(ak.min, ranks * span + places)
    return Values(best.data % span, best.null)


def one_hot(operands: Sequence[Values]) -> Values:
    """The column that is largest among values `[n, ...]` laid side by side. Null if all are 0, or two tie."""
    columns = [
        np.where(np.isnan(data) | isnull(each).data, 0, data).reshape(len(data), prod(data.shape[1:]))
        for data, each in zip(reals(*(each.data for each in operands)), operands, strict=True)
    ]
    table = np.concatenate(columns, axis=1)
    best = table == table.max(axis=1, keepdims=True, initial=-np.inf)
    places = best.argmax(axis=1) if table.size else np.zeros(len(table), np.int64)
    return Values(places, (best.sum(axis=1) != 1) | ~table.any(axis=1))
