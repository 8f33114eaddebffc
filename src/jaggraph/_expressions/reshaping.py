"""The functions that rearrange lists: square brackets, `concat`, `flatten`, `reshape` and the like.

Each takes and gives awkward arrays with an item for each event.
"""

import math
from collections.abc import Sequence
from functools import partial
from types import EllipsisType
from typing import TypeAlias

import awkward as ak
import numpy as np

from jaggraph._errors import Unusable
from jaggraph._expressions.arithmetic import alike, passing
from jaggraph._expressions.buffers import (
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
    unnested,
    unpacked,
    wrapped,
)
from jaggraph._offsets import Array

Operand: TypeAlias = ak.Array | Values  # the second is a constant
Part = int | slice | EllipsisType | None  # what stands between two commas in square brackets
_EVERYTHING = slice(None)


def needs_lists(operand: Operand, name: str) -> ak.Array:
    if isinstance(operand, Values) or operand.ndim == 1:
        raise Unusable(f"{name} needs a list for each event, but this is a single value")
    return operand


def subscript(lists: Operand, index: Operand) -> ak.Array:
    """`a[i]` or `a[mask]`."""
    lists = needs_lists(lists, "[...]")
    dtype = dtype_of(array_of(index) if isinstance(index, Values) else index)
    if dtype == "int64":
        return _picked(lists, index)
    if dtype != "bool":
        raise Unusable("an index must be an integer, or a boolean for each node. For a float, use int(a)")
    if isinstance(index, Values) or not 1 < index.ndim <= lists.ndim:
        raise Unusable("a mask needs a boolean for each node, or for each item of the nodes' lists")
    return _masked(lists, index)


def _picked(lists: ak.Array, index: Operand) -> ak.Array:
    """Null where the index is null or out of range.

    Only a constant counts from the end: in files, a negative index means that there is no such item.
    """
    starts, counts, items = unpacked(lists)
    if isinstance(index, Values):
        places, nest = _int64(index), None
        places = np.where(places < 0, places + counts, places) if index.null is None else places
    else:
        numbers, nest, (starts, counts) = unnested(index, starts, counts)
        places = _int64(values_of(numbers))
    found = take(ak.Array(items), np.where((places >= 0) & (places < counts), starts + places, -1))
    return nest(found) if nest else found


def _int64(numbers: Values) -> Array:
    """Places in a list, with -1 for a null. One that int64 cannot hold stays out of range."""
    data = numbers.data if numbers.null is None else np.where(numbers.null, -1, numbers.data)
    return np.asarray(np.clip(data, -(2**62), 2**62)).astype(np.int64) if data.dtype == object else data


def _masked(lists: ak.Array, mask: ak.Array) -> ak.Array:
    """Shortens the lists of the mask's innermost level. A null is false."""

    def shortened(own: ak.Array, flags: ak.Array) -> ak.Array:
        items, keep = itemwise(lambda a, _: a, [own, flags], 1), itemwise(lambda _, b: b, [own, flags], 1)
        present, null = without_nulls(items)
        return with_nulls(filtered(present, passing(values_of(ak.flatten(keep)))), null)

    return itemwise(shortened, [lists, mask], mask.ndim - 2)


def spelt_out(parts: Sequence[Part], axes: int) -> list[Part]:
    """The parts of a literal index for a value with that many axes, with slices in place of `...`."""
    named = sum(part is not None and part is not Ellipsis for part in parts)
    if named > axes or parts.count(Ellipsis) > 1:
        raise Unusable(f"the index does not fit: it names {named} axes of a value that has {axes}")
    rest = [_EVERYTHING] * (axes - named)
    return [each for part in parts for each in (rest if part is Ellipsis else [part])]


def index(array: ak.Array, parts: Sequence[Part]) -> ak.Array:
    """`a[1:, None, 0]`. The last part comes first, so that the earlier axes keep their places."""
    parts = spelt_out(parts, array.ndim - 1)
    depth = sum(part is not None for part in parts)
    for part in reversed(parts):
        depth -= part is not None
        if part is None:
            array = itemwise(wrapped, [array], depth)
        elif isinstance(part, int):
            if depth and (size := sizes_of(array)[depth]) is not None and not -size <= part < size:
                raise Unusable(f"the index does not fit: {part} is outside an inner axis of size {size}")
            array = itemwise(partial(_picked, index=Values(np.array(part))), [array], depth)
        elif part != _EVERYTHING:
            array = array[(*[_EVERYTHING] * (depth + 1), part)]
    return array


def inner_index(array: ak.Array, parts: Sequence[Part]) -> ak.Array:
    """`a[:, 0]`."""
    return index(array, [_EVERYTHING, *parts])


def concat(*operands: Operand) -> ak.Array:
    """An operand with one axis fewer than the others adds one item. A null list adds none."""
    arrays = [each for each in operands if not isinstance(each, Values)]
    ndim = max(2, *(each.ndim for each in arrays))
    if any((1 if isinstance(each, Values) else each.ndim) < ndim - 1 for each in operands):
        raise Unusable(
            "concat joins lists whose items have as many axes. Use flatten or axis=-1 on the deeper"
        )
    samples = [each.data if isinstance(each, Values) else _sample(each) for each in operands]
    lists = []
    for each, sample in zip(operands, alike(*samples), strict=True):
        if isinstance(each, Values):
            each = array_of(Values(sample.repeat(len(arrays[0])), each.null))
        elif sample.dtype.kind in "if" and dtype_of(each) != sample.dtype.name:
            each = itemwise(partial(_cast, dtype=sample.dtype.name), [each], each.ndim - 1)
        is_list = each.ndim == ndim
        lists.append(
            grouped(flattened(each), counts_of(each), sizes_of(each)[0]) if is_list else wrapped(each)
        )
    return joined(lists, axis=1)


def _sample(array: ak.Array) -> Array:
    """No values, of the array's type."""
    return np.empty(0, {"text": "T"}.get(dtype := dtype_of(array), dtype))


def _cast(items: ak.Array, dtype: str) -> ak.Array:
    data, null = values_of(items)
    return array_of(Values(data.astype(dtype), null))


def flatten(array: ak.Array) -> ak.Array:
    """All of an event's values as one list, as in NumPy. A null list adds nothing."""
    counts, items = counts_of(needs_lists(array, "flatten")), flattened(array)
    while items.ndim > 1:
        counts = ak.to_numpy(ak.sum(grouped(ak.Array(counts_of(items)), counts), axis=1))
        items = flattened(items)
    return grouped(items, counts)


def reshape(array: ak.Array, shape: Sequence[int]) -> ak.Array:
    """Each event's values with that shape, in which -1 is whatever size fits. A null list stays null."""
    present, null = without_nulls(needs_lists(array, "reshape"))
    lists = flatten(present)
    counts, known = counts_of(lists), abs(math.prod(shape))
    if len(wrong := counts[(counts % known if -1 in shape else counts != known) != 0]):
        raise Unusable(
            f"a list of {wrong[0]} values does not fit the shape {list(shape)}. Check the shape, or leave "
            "such events out with a cut"
        )
    items = ak.flatten(lists)
    for axis in reversed(range(len(shape))):
        if shape[axis] == -1:
            items = grouped(items, (counts // known).repeat(math.prod(shape[:axis])))
        else:
            items = ak.Array(ak.contents.RegularArray(items.layout, shape[axis]))
    return with_nulls(items, null)


def local_index(array: ak.Array) -> ak.Array:
    """Each item's place in its innermost list."""
    items, nest, _ = unnested(needs_lists(array, "local_index"))
    return ak.local_index(nest(ak.Array(np.empty(len(items), bool))), axis=-1)


def reindex(wanted: ak.Array, kept: ak.Array) -> ak.Array:
    """Where each integer of `wanted` stands in its event's list `kept` of distinct integers, or else -1."""
    if dtype_of(wanted) != "int64":
        raise Unusable("reindex takes integers, the places of nodes in their event")
    # One sorted key for each event and integer lets one search serve all events.
    numbers, counts = ak.to_numpy(ak.flatten(kept)), counts_of(kept)
    span = int(numbers.max(initial=0)) + 1
    keys = numbers + (np.arange(len(kept)) * span).repeat(counts)
    order = keys.argsort(stable=True)
    keys, places = (
        np.append(keys[order], -1),
        np.append(ak.to_numpy(ak.flatten(ak.local_index(kept)))[order], -1),
    )
    own, nest, (events,) = unnested(wanted, np.arange(len(kept)))
    numbers = _int64(values_of(own))
    sought = np.where((numbers >= 0) & (numbers < span), numbers + events * span, -2)
    found = keys[:-1].searchsorted(sought)
    return nest(array_of(Values(np.where(keys[found] == sought, places[found], -1))))
