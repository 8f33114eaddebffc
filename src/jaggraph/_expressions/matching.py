"""The functions that sort or match an event's items. Each sorts all events of a chunk at once."""

from collections.abc import Callable

import awkward as ak
import numpy as np

from jaggraph._errors import Unusable
from jaggraph._expressions.arithmetic import alike, either
from jaggraph._expressions.buffers import Values, array_of, take, values_of
from jaggraph._expressions.lists import counts_of, flattened, grouped, itemwise, regrouped, unnested
from jaggraph._expressions.reshaping import Operand, needs_lists, subscript
from jaggraph._expressions.text import in_order
from jaggraph._offsets import Array, offsets_of

_LAST = np.iinfo(np.int64).max


def sort_keys(values: Values, by_characters: bool) -> Array:
    """int64 keys in the order of the values, with null and NaN last.

    Text must hold ISO dates, unless it is to be ordered `by_characters`.
    """
    data, null = values if by_characters else in_order(values)
    if data.dtype.kind == "f":
        bits = (data.astype(np.float64) + 0.0).view(np.int64)  # adding zero turns -0.0 into 0.0
        keys = np.where(np.isnan(data), _LAST, bits ^ ((bits >> 63) & _LAST))
    elif data.dtype.kind in "TO" or (null is not None and data.max(initial=0) == _LAST):
        keys = np.unique(data, return_inverse=True)[1]
    else:
        keys = data.astype(np.int64)
    return keys if null is None else np.where(null, _LAST, keys)


def argsort(array: Operand, by_characters: bool = False) -> ak.Array:
    """The order of each innermost list, rising and stable."""
    items, nest, _ = unnested(array := needs_lists(array, "argsort"))

    def order(keys: ak.Array) -> ak.Array:
        return regrouped(ak.flatten(ak.argsort(grouped(flattened(keys), counts_of(keys)), stable=True)), keys)

    keys = nest(ak.Array(sort_keys(values_of(items), by_characters)))
    return itemwise(order, [keys], array.ndim - 2)


def _keys(data: Array, null: Array | None, owners: Array) -> Array:
    """Numbers that are equal only for equal values of one owner, and -1 for null and NaN."""
    distinct, ranks = np.unique(data, return_inverse=True)
    return np.where(either(data != data, null), -1, owners * len(distinct) + ranks)  # type: ignore[arg-type]


def index_of(wanted: Operand, within: Operand) -> ak.Array:
    """The first place in its event's list `within` of each value of `wanted`, or null."""
    if (within := needs_lists(within, "index_of")).ndim > 2:
        raise Unusable("index_of searches a list of plain values. For lists of lists, use flatten")
    counts, known, events = counts_of(within), values_of(flattened(within)), np.arange(len(within))
    if isinstance(wanted, Values):
        constant = alike(wanted.data, known.data)[0]
        wanted = array_of(Values(constant.repeat(len(within)), wanted.null))
    items, nest, (owners,) = unnested(wanted, events)
    sought = values_of(items)
    both = (known, sought)
    null = np.concatenate(
        [np.zeros(len(each.data), bool) if each.null is None else each.null for each in both]
    )
    keys = _keys(
        np.concatenate(alike(known.data, sought.data)), null, np.append(events.repeat(counts), owners)
    )
    # The known values come first, so where the first of equal keys is one of them, it is the first place.
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    found, own = firsts[inverse[len(known.data) :]], keys[len(known.data) :]
    return nest(array_of(Values(found - offsets_of(counts)[owners], (own < 0) | (found >= len(known.data)))))


def by_key(
    reducer: Callable[[ak.Array], ak.Array], array: Operand, key: Operand, gives_places: bool
) -> ak.Array:
    """For each item, `reducer` of the items of its list with an equal key. A null or NaN key gives null."""
    array, key = needs_lists(array, "a reducer"), needs_lists(key, "by")
    if key.ndim > array.ndim:
        raise Unusable("by needs a key for each item, but it has lists of them")

    def reduced(*pair: ak.Array) -> ak.Array:
        lists, keys = itemwise(lambda a, _: a, pair, 1), itemwise(lambda _, b: b, pair, 1)
        counts = counts_of(lists)
        owners = np.arange(len(counts)).repeat(counts)
        numbers = _keys(*values_of(flattened(keys)), owners)
        _, sets, sizes = np.unique(numbers, return_inverse=True, return_counts=True)
        order = sets.argsort(stable=True)
        results = reducer(grouped(take(flattened(lists), order), sizes))
        if gives_places:
            results = subscript(grouped(ak.Array(order - offsets_of(counts)[owners[order]]), sizes), results)
        return regrouped(take(results, np.where(numbers < 0, -1, sets)), lists)

    return itemwise(reduced, [array, key], key.ndim - 2)
