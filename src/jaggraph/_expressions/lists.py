"""Opens awkward lists to their items and closes them again, and lines up the lists of several arrays."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._errors import Unusable
from jaggraph._expressions.buffers import (
    Values,
    array_of,
    as_digits,
    filled,
    innermost,
    sizes_of,
    take,
    values_of,
    with_nulls,
    without_nulls,
)
from jaggraph._offsets import Array, offsets_of

MOST_VALUES = 1 << 27
PART_VALUES = 1 << 20  # Lists that grow past this are computed for a few events at a time.
# How far lists may grow. The evaluator lowers it while it can still divide the events.
most_values = ContextVar("most_values", default=MOST_VALUES)

Nest = Callable[[ak.Array], ak.Array]


class TooLarge(Unusable):
    """A result would hold `size` values."""

    def __init__(self, size: int) -> None:
        super().__init__(
            f"it would make {size:,} values or more at once, and the limit is {MOST_VALUES:,}. Shorten the "
            "lists with a mask or a slice before you pair them, or find near pairs with Edges"
        )
        self.size = size


class WrongSize(Unusable):
    """A list does not have the size of its axis."""


def counts_of(lists: ak.Array) -> Array:
    """The length of each list. A null list has no items."""
    return values_of(ak.num(lists, axis=1)).data


def unpacked(lists: ak.Array) -> tuple[Array, Array, Any]:
    """Where each list starts among the items, its length, and the items' layout. It copies no item."""
    present, null = without_nulls(lists)
    layout = present.layout.project() if present.layout.is_indexed else present.layout
    layout = layout.to_RegularArray() if layout.is_numpy else layout
    starts = np.asarray(layout.starts.data[: layout.length], np.int64)
    counts = np.asarray(layout.stops.data[: layout.length], np.int64) - starts
    return filled(starts, null), filled(counts, null), layout.content


def flattened(lists: ak.Array) -> ak.Array:
    """`ak.flatten`, unless it would take too much memory.

    Lists that are repeated, for a pair or for an exploded row, share their items until they are flattened.
    """
    _check_growth(*unpacked(lists)[1:])
    return ak.flatten(lists)


def _check_growth(counts: Array, items: Any) -> None:
    if (total := int(counts.sum())) > max(most_values.get(), items.length):
        raise TooLarge(total)


def grouped(items: ak.Array, counts: Array, size: int | None = None) -> ak.Array:
    """`ak.unflatten` without its checks, which take longer than most arithmetic. `size` fixes the type's."""
    if size is None:
        return ak.Array(ak.contents.ListOffsetArray(ak.index.Index64(offsets_of(counts)), items.layout))
    return ak.Array(ak.contents.RegularArray(items.layout, size, len(counts)))


def regrouped(items: ak.Array, like: ak.Array) -> ak.Array:
    """The reverse of `ak.flatten(like)`, for other items."""
    present, null = without_nulls(like)
    return with_nulls(grouped(items, unpacked(present)[1], sizes_of(like)[0]), null)


def wrapped(items: ak.Array) -> ak.Array:
    """Each item in a list of the fixed size 1, which is repeated to fit any list that it meets."""
    return ak.Array(ak.contents.RegularArray(items.layout, 1))


def unnested(array: ak.Array, *per_event: Array) -> tuple[ak.Array, Nest, list[Array]]:
    """All the values of an array, and a function that puts as many others into the same lists.

    Also gives each of `per_event` repeated for the values of its event.
    """
    if array.ndim == 1:
        return array, lambda items: items, list(per_event)
    _, counts, content = unpacked(array)
    _check_growth(counts, content)
    items, nest, repeated = unnested(ak.flatten(array), *(each.repeat(counts) for each in per_event))
    null, size = without_nulls(array)[1], sizes_of(array)[0]
    lengths = counts if null is None else counts[~null]
    return items, lambda others: with_nulls(grouped(nest(others), lengths, size), null), repeated


def itemwise(function: Callable[..., ak.Array], arrays: Sequence[ak.Array], depth: int) -> ak.Array:
    """Broadcasts the first `depth` levels of lists, and applies `function` to the items below them.

    As in awkward, outer axes are matched first, and a null list makes a null list. An array with fewer levels
    has its values repeated.
    """
    if not depth:
        return function(*arrays)
    arrays = [array if array.ndim > 1 else wrapped(array) for array in arrays]
    _check_fit([array for array in arrays if sizes_of(array)[0] != 1])
    if len(arrays) > 1:
        arrays = ak.broadcast_arrays(*arrays, depth_limit=2, right_broadcast=False)
    return regrouped(itemwise(function, [ak.flatten(array) for array in arrays], depth - 1), arrays[0])


def _check_fit(arrays: Sequence[ak.Array]) -> None:
    """Raises unless the lists are equally long where none is null, and can be copied out in one go."""
    check_sizes([sizes_of(array)[0] for array in arrays])
    known = np.logical_and.reduce([~null for each in arrays if (null := without_nulls(each)[1]) is not None])
    opened = [unpacked(array)[1:] for array in arrays]
    for counts, _ in opened[1:]:
        check_lengths(opened[0][0] * known, counts * known)
    for counts, items in opened:
        _check_growth(counts, items)


def check_sizes(sizes: Sequence[int | None]) -> int | None:
    """The size of an axis in which axes of those sizes meet. Only a fixed size of 1 fits others."""
    fixed = [size for size in dict.fromkeys(sizes) if size not in (None, 1)]
    if len(fixed) > 1:
        raise Unusable(
            f"its operands have different shapes: {fixed[0]} items and {fixed[1]}. Slice one to fit the other"
        )
    return fixed[0] if fixed else None if None in sizes else 1


def check_lengths(counts: Array, others: Array) -> None:
    if len(wrong := np.flatnonzero(counts != others)):
        shorter, longer = sorted((counts[wrong[0]], others[wrong[0]]))
        raise Unusable(
            f"it joins lists of different lengths, {shorter} and {longer}. Lists that "
            "differ are separate collections: give each its own Nodes, reduce one with sum, max or [0], or "
            "pair them as in a[:, None] - b[None, :]"
        )


def with_sizes(array: ak.Array, sizes: Sequence[int | None]) -> ak.Array:
    """The same lists, in a type that fixes those sizes and no others."""
    if sizes_of(array) == tuple(sizes):
        return array
    present, null = without_nulls(array)
    counts = counts_of(present)
    if sizes[0] is not None and len(wrong := counts[counts != sizes[0]]):
        raise WrongSize(f"a list has {wrong[0]} values where others have {sizes[0]}")
    return with_nulls(grouped(with_sizes(ak.flatten(present), sizes[1:]), counts, sizes[0]), null)


def padded(lists: ak.Array, size: int) -> ak.Array:
    """Lists of that fixed size, from lists that are as long, empty or null. Nulls fill the last two."""
    starts, counts, items = unpacked(lists)
    places = np.arange(size)
    positions = np.where(places < counts[:, None], starts[:, None] + places, -1)
    return grouped(take(ak.Array(items), positions.reshape(-1)), counts, size)


def with_null_items(array: ak.Array) -> ak.Array:
    """`array` with each null list of fixed size made a list of nulls, so that its size never varies."""
    if not any(sizes := sizes_of(array)) or not _has_null_lists(array.layout):
        return array
    lists = padded(array, sizes[0]) if sizes[0] and array.layout.is_option else array
    return regrouped(with_null_items(ak.flatten(lists)), lists)


def _has_null_lists(layout: Any) -> bool:
    return bool(
        layout.purelist_depth > 1
        and not layout.is_numpy
        and (layout.is_option or _has_null_lists(layout.content))
    )


def rectangular(items: ak.Array, sizes: list[int | None], may_be_empty: bool = False) -> Values:
    """Lists of one size as NumPy values `[n, ...]`, in which a null list is a row of nulls.

    Each of `sizes` that is `None` is set from the first list that is not empty. An axis of the fixed size 1
    stays so, for NumPy to broadcast.
    """
    shape = [len(items)]
    for axis, fixed in enumerate(sizes_of(items)):
        counts = counts_of(without_nulls(items)[0])
        if sizes[axis] is None and fixed != 1 and counts.any():
            sizes[axis] = int(counts[counts > 0][0])
        size = 1 if fixed == 1 else sizes[axis] or 0
        if len(wrong := counts[(counts != size) & ((counts > 0) | (not may_be_empty))]):
            raise WrongSize(f"a list has {wrong[0]} values where others have {size}")
        items = ak.flatten(items if counts.sum() == len(items) * size else padded(items, size))
        shape.append(size)
    data, null = values_of(items)
    return Values(data.reshape(shape), None if null is None else null.reshape(shape))


def filtered(lists: ak.Array, keep: Array) -> ak.Array:
    """`lists[mask]`, where `keep` is the flattened mask. On flat arrays, awkward is five times as fast."""
    counts = ak.sum(grouped(array_of(Values(keep)), counts_of(lists)), axis=1)
    return grouped(ak.flatten(lists)[np.flatnonzero(keep)], ak.to_numpy(counts))


def joined(arrays: Sequence[ak.Array], axis: int) -> ak.Array:
    """`ak.concatenate` of arrays with one `dtype_of`. By itself, it would round integers of mixed width."""
    if len({getattr(innermost(array), "dtype", "string") for array in arrays}) > 1:
        arrays = [_in_digits(array) for array in arrays]
    return ak.concatenate(arrays, axis=axis)


def _in_digits(integers: ak.Array) -> ak.Array:
    items, nest, _ = unnested(integers)
    present, null = without_nulls(items)
    return nest(with_nulls(ak.Array(as_digits(values_of(present).data)), null))
