"""The functions that rearrange lists: square brackets, `concat`, `flatten`, `reshape` and the like.

Each takes and gives awkward arrays with an item for each event.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import awkward as ak
import numpy as np

from jaggraph._errors import OPERAND, Unusable
from jaggraph._expressions.arithmetic import alike, passing
from jaggraph._expressions.buffers import (
    TEXT,
    Values,
    array_of,
    dtype_of,
    sizes_of,
    take,
    values_of,
    with_nulls,
    without_nulls,
)
from jaggraph._expressions.lists import (
    counts_of,
    filtered,
    flattened,
    grouped,
    itemwise,
    joined,
    lined_up,
    lists_between,
    unnested,
    unpacked,
    wrapped,
)
from jaggraph._expressions.shapes import EVERYTHING, IndexPart, axis_number, spelt_out
from jaggraph._offsets import Array, ranges

Operand: TypeAlias = ak.Array | Values  # the second is a constant


def needs_lists(operand: Operand, name: str) -> ak.Array:
    if isinstance(operand, Values) or operand.ndim == 1:
        raise Unusable(
            f"{name} needs a list for each event, but {OPERAND} is a single value. An expression sees one "
            "event at a time, and never a whole column",
            operand,
        )
    return operand


def subscript(lists: Operand, index: Operand) -> ak.Array:
    """`a[i]` or `a[mask]`."""
    lists = needs_lists(lists, "[...]")
    dtype = dtype_of(array_of(index) if isinstance(index, Values) else index)
    if dtype == "int64":
        return _picked(lists, index)
    if dtype != "bool":
        raise Unusable(
            f"an index must be an integer, or a boolean for each node. Write int({OPERAND}) for it", index
        )
    if isinstance(index, Values) or not 1 < index.ndim <= lists.ndim:
        raise Unusable("a mask needs a boolean for each node, or for each item of the nodes' lists")
    return _masked(lists, index)


def _picked(lists: ak.Array, index: Operand) -> ak.Array:
    """`a[i]`. It is null where the index is null or out of range.

    Only a constant counts from the end: in files, a negative index means that there is no such item.
    """
    starts, counts, items = unpacked(lists)
    if isinstance(index, Values):
        nest = None
        places = _int64(index)
        if index.null is None:
            places = np.where(places < 0, places + counts, places)
    else:
        numbers, nest, (starts, counts) = unnested(index, starts, counts)
        places = _int64(values_of(numbers))
    is_in_range = (places >= 0) & (places < counts)
    picked = take(ak.Array(items), np.where(is_in_range, starts + places, -1))
    return picked if nest is None else nest(picked)


def _int64(numbers: Values) -> Array:
    """Places in a list, with -1 for a null. One that int64 cannot hold stays out of range."""
    data = numbers.data if numbers.null is None else np.where(numbers.null, -1, numbers.data)
    return np.asarray(np.clip(data, -(2**62), 2**62)).astype(np.int64) if data.dtype == object else data


def _masked(lists: ak.Array, mask: ak.Array) -> ak.Array:
    """Shortens the lists of the mask's innermost level. A null is false."""

    def shortened(lists: ak.Array, mask: ak.Array) -> ak.Array:
        lists, mask = lined_up(lists, mask)
        present, null = without_nulls(lists)
        keep = passing(values_of(ak.flatten(mask)))
        return with_nulls(filtered(present, keep), null)

    return itemwise(shortened, [lists, mask], mask.ndim - 2)


def index(array: ak.Array, parts: Sequence[IndexPart]) -> ak.Array:
    """`a[1:, None, 0]`. The last part is applied first, so that the earlier axes keep their places."""
    parts = spelt_out(parts, array.ndim - 1)
    axis = sum(part is not None for part in parts)  # the axis that the next part applies to, within an event
    for part in reversed(parts):
        if part is None:
            array = itemwise(wrapped, [array], axis)
            continue
        axis -= 1
        if isinstance(part, int):
            _check_places(array, axis, [part])
            array = itemwise(partial(_picked, index=Values(np.array(part))), [array], axis)
        elif isinstance(part, tuple):
            _check_places(array, axis, part)
            array = itemwise(partial(_several_picked, places=part), [array], axis)
        elif isinstance(part, slice) and part != EVERYTHING:
            array = _sliced(array, axis, part)
    return array


def _sliced(array: ak.Array, axis: int, part: slice) -> ak.Array:
    """One axis of each event's value, cut by a slice."""
    if part.step in (None, 1) and sizes_of(array)[axis] is None:
        return itemwise(partial(_between, part=part), [array], axis)
    axes_before = [EVERYTHING] * (axis + 1)  # with that of the events
    return array[*axes_before, part]


def _between(lists: ak.Array, part: slice) -> ak.Array:
    """`a[1:-1]`. This moves the ends of the lists, where awkward would copy their items."""
    present, null = without_nulls(lists)
    starts, counts, items = unpacked(present)

    def place(bound: int) -> Array:
        return np.maximum(counts + bound, 0) if bound < 0 else np.minimum(counts, bound)

    first = place(part.start or 0)
    last = counts if part.stop is None else np.maximum(place(part.stop), first)
    return with_nulls(lists_between(starts + first, starts + last, items), null)


def _check_places(array: ak.Array, axis: int, places: Sequence[int]) -> None:
    size = sizes_of(array)[axis]
    for place in places:
        if axis > 0 and size is not None and not -size <= place < size:
            raise Unusable(f"the index does not fit: {place} is outside an inner axis of size {size}")


def _several_picked(lists: ak.Array, places: Sequence[int]) -> ak.Array:
    """`a[[0, 2]]`: lists of a fixed size, with a null where a place is out of range."""
    starts, counts, items = unpacked(lists)
    wanted = np.array(places)
    wanted = np.where(wanted < 0, wanted + counts[:, None], wanted)
    is_in_range = (wanted >= 0) & (wanted < counts[:, None])
    positions = np.where(is_in_range, starts[:, None] + wanted, -1)
    return grouped(take(ak.Array(items), positions.reshape(-1)), counts, len(places))


def inner_index(array: ak.Array, parts: Sequence[IndexPart]) -> ak.Array:
    """`a[:, 0]`."""
    return index(array, [EVERYTHING, *parts])


def concat(*operands: Operand) -> ak.Array:
    """An operand with one axis fewer than the others adds one item. A null list adds none."""
    arrays = _in_one_type(operands)
    ndim = max(2, *(array.ndim for array in arrays))
    if min(array.ndim for array in arrays) < ndim - 1:
        raise Unusable(
            "concat joins lists whose items have as many axes. Use flatten or axis=-1 on the deeper"
        )
    lists = []
    for array in arrays:
        if array.ndim == ndim:
            lists.append(grouped(flattened(array), counts_of(array), sizes_of(array)[0]))
        else:
            lists.append(wrapped(array))
    return joined(lists, axis=1)


def stack(*arguments: Operand | int) -> ak.Array:
    """`np.stack` of the operands, after which may come the axis. A single value is repeated to fit."""
    *operands, axis = arguments if isinstance(arguments[-1], int) else (*arguments, 0)
    assert isinstance(axis, int)
    arrays = _in_one_type(operands)
    deepest = max(arrays, key=lambda array: array.ndim)
    num_axes = deepest.ndim - 1
    if any(array.ndim not in (1, deepest.ndim) for array in arrays):
        raise Unusable(
            "stack takes values that have as many axes. To join columns to a matrix, list them in x"
        )
    for number, array in enumerate(arrays):
        if array.ndim < deepest.ndim:
            arrays[number] = itemwise(lambda value, _: value, [array, deepest], num_axes)
    return itemwise(_side_by_side, arrays, axis_number(axis, num_axes + 1))


def _side_by_side(*columns: ak.Array) -> ak.Array:
    """For each row, a list of a fixed size with its item from each of the columns."""
    num_rows = len(columns[0])
    positions = np.arange(num_rows)[:, None] + num_rows * np.arange(len(columns))
    items = ak.to_packed(take(joined(columns, axis=0), positions.reshape(-1)))
    return ak.Array(ak.contents.RegularArray(items.layout, len(columns), num_rows))


def _in_one_type(operands: Sequence[Operand]) -> list[ak.Array]:
    """The operands as arrays whose values are `alike`. A constant is repeated for each event."""
    num_events = next(len(operand) for operand in operands if not isinstance(operand, Values))
    # `alike` gives each constant in the common type, and for each array an empty sample of that type.
    samples = alike(
        *(operand.data if isinstance(operand, Values) else _sample(operand) for operand in operands)
    )
    arrays = []
    for operand, sample in zip(operands, samples, strict=True):
        if isinstance(operand, Values):
            arrays.append(array_of(Values(sample.repeat(num_events), operand.null)))
        elif sample.dtype.kind in "if" and dtype_of(operand) != sample.dtype.name:
            arrays.append(itemwise(partial(_cast, dtype=sample.dtype.name), [operand], operand.ndim - 1))
        else:
            arrays.append(operand)
    return arrays


def _sample(array: ak.Array) -> Array:
    """No values, of the array's type."""
    dtype = dtype_of(array)
    return np.empty(0, TEXT if dtype == "text" else dtype)


def _cast(items: ak.Array, dtype: str) -> ak.Array:
    data, null = values_of(items)
    return array_of(Values(data.astype(dtype), null))


def with_axis_kept(reduced: ak.Array, operand: ak.Array, axis: int) -> ak.Array:
    """`keepdims`: what a reducer gave for `operand`, with an axis of the size 1 where the reduced one was."""
    return itemwise(wrapped, [reduced], axis_number(axis, operand.ndim - 1))


def length(array: Operand) -> ak.Array:
    """`len(a)`. A null list has no items."""
    return ak.Array(counts_of(needs_lists(array, "len")))


def flatten(array: ak.Array) -> ak.Array:
    """All of an event's values as one list, as in NumPy. A null list adds nothing."""
    counts = counts_of(needs_lists(array, "flatten"))
    items = flattened(array)
    while items.ndim > 1:
        inner_counts = grouped(ak.Array(counts_of(items)), counts)
        counts = ak.to_numpy(ak.sum(inner_counts, axis=1))
        items = flattened(items)
    return grouped(items, counts)


def reshape(array: ak.Array, shape: Sequence[int]) -> ak.Array:
    """Each event's values with that shape, in which -1 is whatever size fits. A null list stays null."""
    present, null = without_nulls(needs_lists(array, "reshape"))
    lists = flatten(present)
    counts = counts_of(lists)
    fixed_size = abs(math.prod(shape))
    fits = counts % fixed_size == 0 if -1 in shape else counts == fixed_size
    if not fits.all():
        raise Unusable(
            f"a list of {counts[~fits][0]} values does not fit the shape {list(shape)}. Check the shape, or "
            "leave such events out with a cut"
        )
    items = ak.flatten(lists)
    for axis in reversed(range(len(shape))):
        if shape[axis] == -1:
            items = grouped(items, (counts // fixed_size).repeat(math.prod(shape[:axis])))
        else:
            items = ak.Array(ak.contents.RegularArray(items.layout, shape[axis]))
    return with_nulls(items, null)


def windows(array: Operand, sizes: tuple[int, int]) -> ak.Array:
    """`windows([1, 2, 3, 4, 5, 6], 3, 2)` is `[[1, 2, 3], [3, 4, 5]]`. A null list has none.

    The windows share their items, so nothing is copied until they are flattened.
    """
    length, stride = sizes
    starts, counts, items = unpacked(needs_lists(array, "windows"))
    num_windows = np.maximum((counts - length) // stride + 1, 0)
    numbers = ranges(np.zeros_like(num_windows), num_windows)
    window_starts = starts.repeat(num_windows) + stride * numbers
    return grouped(lists_between(window_starts, window_starts + length, items), num_windows)


def local_index(array: ak.Array) -> ak.Array:
    """Each item's place in its innermost list."""
    items, nest, _ = unnested(needs_lists(array, "local_index"))
    return ak.local_index(nest(ak.Array(np.empty(len(items), bool))), axis=-1)


def reindex(wanted: ak.Array, kept: ak.Array) -> ak.Array:
    """Where each integer of `wanted` stands in its event's list `kept` of distinct integers, or else -1."""
    if dtype_of(wanted) != "int64":
        raise Unusable("reindex takes integers: the indices of nodes within their event")
    events = np.arange(len(kept))

    # One sorted key for each event and integer lets one search serve all events.
    numbers = ak.to_numpy(ak.flatten(kept))
    span = int(numbers.max(initial=0)) + 1
    keys = numbers + (events * span).repeat(counts_of(kept))
    order = keys.argsort(stable=True)
    places = ak.to_numpy(ak.flatten(ak.local_index(kept)))[order]
    keys = keys[order]

    wanted_items, nest, (event_of_item,) = unnested(wanted, events)
    numbers = _int64(values_of(wanted_items))
    sought = np.where((numbers >= 0) & (numbers < span), numbers + event_of_item * span, -1)
    positions = keys.searchsorted(sought)
    # A search may end past the last key. The extra item there gives -1 either way.
    is_found = np.append(keys, -1)[positions] == sought
    return nest(array_of(Values(np.where(is_found, np.append(places, -1)[positions], -1))))
