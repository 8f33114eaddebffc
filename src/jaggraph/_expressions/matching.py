"""The functions that sort or match an event's items. Each works on all events of a chunk at once."""

from collections.abc import Callable

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaggraph._errors import Unusable
from jaggraph._expressions.arithmetic import alike, isnull
from jaggraph._expressions.buffers import Values, array_of, take, values_of
from jaggraph._expressions.lists import counts_of, flattened, grouped, itemwise, lined_up, regrouped, unnested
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
        bits = (data.astype(np.float64) + 0.0).view(np.int64)  # Adding zero turns -0.0 into 0.0.
        # As integers, positive floats are in order and negative ones reversed, so those are flipped.
        keys = np.where(np.isnan(data), _LAST, bits ^ ((bits >> 63) & _LAST))
    elif data.dtype.kind in "TO" or (null is not None and data.max(initial=0) == _LAST):
        _, keys = np.unique(data, return_inverse=True)
    else:
        keys = data.astype(np.int64)
    return keys if null is None else np.where(null, _LAST, keys)


def argsort(array: Operand, by_characters: bool = False) -> ak.Array:
    """The order of each innermost list, rising and stable."""
    array = needs_lists(array, "argsort")
    items, nest, _ = unnested(array)
    keys = nest(ak.Array(sort_keys(values_of(items), by_characters)))

    def order(lists: ak.Array) -> ak.Array:
        plain_lists = grouped(flattened(lists), counts_of(lists))
        return regrouped(ak.flatten(ak.argsort(plain_lists, stable=True)), lists)

    return itemwise(order, [keys], array.ndim - 2)


def _keys(data: Array, null: Array | None, list_of_item: Array) -> Array:
    """Numbers that are equal only for equal values of one list, and -1 for null and NaN."""
    if data.dtype == np.int64:  # For ids, Arrow's hash table is several times as fast as a sort.
        encoded = pa.array(data).dictionary_encode()
        distinct = encoded.dictionary
        ranks = encoded.indices.to_numpy()
    else:
        distinct, ranks = np.unique(data, return_inverse=True)
    is_unknown = data != data if null is None else (data != data) | null
    return np.where(is_unknown, -1, list_of_item * len(distinct) + ranks)


def index_of(wanted: Operand, within: Operand) -> ak.Array:
    """The first place in its event's list `within` of each value of `wanted`, or null."""
    within = needs_lists(within, "index_of")
    if within.ndim > 2:
        raise Unusable("index_of searches a list of plain values. For lists of lists, use flatten")
    events = np.arange(len(within))
    counts = counts_of(within)
    known = values_of(flattened(within))
    num_known = len(known.data)
    if isinstance(wanted, Values):
        constant, _ = alike(wanted.data, known.data)
        wanted = array_of(Values(constant.repeat(len(within)), wanted.null))
    items, nest, (event_of_sought,) = unnested(wanted, events)
    sought = values_of(items)

    keys = _keys(
        np.concatenate(alike(known.data, sought.data)),
        np.concatenate([isnull(known).data, isnull(sought).data]),
        np.concatenate([events.repeat(counts), event_of_sought]),
    )
    # Of equal keys, `index_in` gives the first.
    found = pc.index_in(pa.array(keys[num_known:]), value_set=pa.array(keys[:num_known]))
    positions = found.fill_null(-1).to_numpy()
    is_absent = (keys[num_known:] < 0) | (positions < 0)
    return nest(array_of(Values(positions - offsets_of(counts)[event_of_sought], is_absent)))


def by_key(
    reducer: Callable[[ak.Array], ak.Array], array: Operand, key: Operand, gives_places: bool
) -> ak.Array:
    """For each item, `reducer` of the items of its list with an equal key. A null or NaN key gives null."""
    array = needs_lists(array, "a reducer")
    key = needs_lists(key, "by")
    if key.ndim > array.ndim:
        raise Unusable("by needs a key for each item, but it has lists of them")

    def reduced(lists: ak.Array, keys: ak.Array) -> ak.Array:
        lists, keys = lined_up(lists, keys)
        counts = counts_of(lists)
        list_of_item = np.arange(len(counts)).repeat(counts)
        numbers = _keys(*values_of(flattened(keys)), list_of_item)

        # The items of one list that have one key are a set, and each set is reduced as a list.
        _, set_of_item, set_sizes = np.unique(numbers, return_inverse=True, return_counts=True)
        order = set_of_item.argsort(stable=True)
        results = reducer(grouped(take(flattened(lists), order), set_sizes))
        if gives_places:  # A place in the set becomes one in the list.
            places_in_list = order - offsets_of(counts)[list_of_item[order]]
            results = subscript(grouped(ak.Array(places_in_list), set_sizes), results)
        return regrouped(take(results, np.where(numbers < 0, -1, set_of_item)), lists)

    return itemwise(reduced, [array, key], key.ndim - 2)
