"""Opens awkward lists to their items and closes them again, and lines up the lists of several arrays."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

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
from jaggraph._offsets import Array, offsets_of, ranges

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


class UnequalLists(Unusable):
    """Lists that are to be matched item by item have those two `lengths` in some event."""

    def __init__(self, first: int, second: int, remedy: str = "") -> None:
        remedy = remedy or (
            "Reduce one of them to a single value, as with sum or max. Or for all pairs of their items, "
            "index one by [:, None] and the other by [None, :]"
        )
        super().__init__(f"it combines lists of different lengths, {first} and {second}. {remedy}")
        self.lengths = first, second


class Unpacked(NamedTuple):
    """Where each list starts among the `items`, which are a layout, and its length."""

    starts: Array
    counts: Array
    items: Any


def counts_of(lists: ak.Array) -> Array:
    """The length of each list. A null list has no items."""
    return values_of(ak.num(lists, axis=1)).data


def unpacked(lists: ak.Array) -> Unpacked:
    """Opens lists without copying any item. A null list has none."""
    present, null = without_nulls(lists)
    layout = present.layout.project() if present.layout.is_indexed else present.layout
    layout = layout.to_RegularArray() if layout.is_numpy else layout
    starts = np.asarray(layout.starts.data[: layout.length], np.int64)
    counts = np.asarray(layout.stops.data[: layout.length], np.int64) - starts
    return Unpacked(filled(starts, null), filled(counts, null), layout.content)


def positions_of(starts: Array, counts: Array) -> slice | Array:
    """Where the items of some lists lie. It is a slice if each list starts where the one before it stops."""
    if not len(starts):
        return slice(0, 0)
    stops = starts + counts
    breaks = np.flatnonzero(starts[1:] != stops[:-1])
    if not len(breaks):
        return slice(int(starts[0]), int(stops[-1]))
    # Lists that follow each other make one run, since each range has a cost of its own.
    run_starts = np.append(starts[0], starts[breaks + 1])
    run_stops = np.append(stops[breaks], stops[-1])
    return ranges(run_starts.astype(np.int64, copy=False), run_stops - run_starts)


def flattened(lists: ak.Array) -> ak.Array:
    """`ak.flatten`, unless it would take too much memory.

    Lists that are repeated, for a pair or for an exploded row, share their items until they are flattened.
    """
    _, counts, items = unpacked(lists)
    _check_growth(counts, items)
    return ak.flatten(lists)


def _check_growth(counts: Array, items: Any) -> None:
    total = int(counts.sum())
    if total > max(most_values.get(), items.length):
        raise TooLarge(total)


def grouped(items: ak.Array, counts: Array, size: int | None = None) -> ak.Array:
    """`ak.unflatten` without its checks, which take longer than most arithmetic. `size` fixes the type's."""
    if size is None:
        return ak.Array(ak.contents.ListOffsetArray(ak.index.Index64(offsets_of(counts)), items.layout))
    return ak.Array(ak.contents.RegularArray(items.layout, size, len(counts)))


def lists_between(starts: Array, stops: Array, items: Any) -> ak.Array:
    """Lists of the layout `items`, which may overlap or leave gaps."""
    return ak.Array(ak.contents.ListArray(ak.index.Index64(starts), ak.index.Index64(stops), items))


def regrouped(items: ak.Array, like: ak.Array) -> ak.Array:
    """The reverse of `ak.flatten(like)`, for other items."""
    present, null = without_nulls(like)
    return with_nulls(grouped(items, unpacked(present).counts, sizes_of(like)[0]), null)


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
    per_item = [values.repeat(counts) for values in per_event]
    items, nest_inner, per_value = unnested(ak.flatten(array), *per_item)

    _, null = without_nulls(array)
    size = sizes_of(array)[0]
    lengths = counts if null is None else counts[~null]

    def nest(others: ak.Array) -> ak.Array:
        return with_nulls(grouped(nest_inner(others), lengths, size), null)

    return items, nest, per_value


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
    nulls = [without_nulls(array)[1] for array in arrays]
    is_known = np.logical_and.reduce([~null for null in nulls if null is not None])
    opened = [unpacked(array) for array in arrays]
    for other in opened[1:]:
        check_lengths(np.where(is_known, opened[0].counts, 0), np.where(is_known, other.counts, 0))
    for lists in opened:
        _check_growth(lists.counts, lists.items)


def lined_up(first: ak.Array, second: ak.Array) -> tuple[ak.Array, ak.Array]:
    """Two arrays of lists, broadcast to each other's lengths and nulls."""
    pair = [first, second]
    return itemwise(lambda a, _: a, pair, 1), itemwise(lambda _, b: b, pair, 1)


def check_sizes(sizes: Sequence[int | None]) -> int | None:
    """The size of an axis in which axes of those sizes meet. Only a fixed size of 1 fits others."""
    fixed = [size for size in dict.fromkeys(sizes) if size not in (None, 1)]
    if len(fixed) > 1:
        raise Unusable(
            f"its operands have different shapes: {fixed[0]} items and {fixed[1]}. Slice one to fit the other"
        )
    if fixed:
        return fixed[0]
    return None if None in sizes else 1


def check_lengths(counts: Array, others: Array) -> None:
    differ = counts != others
    if differ.any():
        first = differ.argmax()
        raise UnequalLists(counts[first], others[first])


def _check_size(counts: Array, size: int) -> None:
    wrong = counts[counts != size]
    if len(wrong):
        raise WrongSize(f"a list has {wrong[0]} values where others have {size}")


def with_sizes(array: ak.Array, sizes: Sequence[int | None]) -> ak.Array:
    """The same lists, in a type that fixes those sizes and no others."""
    if sizes_of(array) == tuple(sizes):
        return array
    size, *inner_sizes = sizes
    present, null = without_nulls(array)
    counts = counts_of(present)
    if size is not None:
        _check_size(counts, size)
    items = with_sizes(ak.flatten(present), inner_sizes)
    return with_nulls(grouped(items, counts, size), null)


def padded(lists: ak.Array, size: int) -> ak.Array:
    """Lists of that fixed size, from lists that are as long, empty or null. Nulls fill the last two."""
    starts, counts, items = unpacked(lists)
    places = np.arange(size)
    positions = np.where(places < counts[:, None], starts[:, None] + places, -1)
    return grouped(take(ak.Array(items), positions.reshape(-1)), counts, size)


def with_null_items(array: ak.Array) -> ak.Array:
    """`array` with each null list of fixed size made a list of nulls, so that its size never varies."""
    sizes = sizes_of(array)
    if not any(sizes) or not _has_null_lists(array.layout):
        return array
    lists = padded(array, sizes[0]) if sizes[0] and array.layout.is_option else array
    return regrouped(with_null_items(ak.flatten(lists)), lists)


def _has_null_lists(layout: Any) -> bool:
    if layout.purelist_depth == 1 or layout.is_numpy:
        return False
    return layout.is_option or _has_null_lists(layout.content)


def rectangular(items: ak.Array, sizes: list[int | None], may_be_empty: bool = False) -> Values:
    """Lists of one size as NumPy values `[n, ...]`, in which a null list is a row of nulls.

    Each of `sizes` that is `None` is set from the first list that is not empty. An axis of the fixed size 1
    stays so, for NumPy to broadcast. With `may_be_empty`, an empty list counts as a null one.
    """
    shape = [len(items)]
    for axis, fixed_size in enumerate(sizes_of(items)):
        present, _ = without_nulls(items)
        counts = counts_of(present)
        if fixed_size == 1:
            size = 1
        else:
            if sizes[axis] is None and counts.any():
                sizes[axis] = int(counts[counts > 0][0])
            size = sizes[axis] or 0
        _check_size(counts[counts > 0] if may_be_empty else counts, size)
        is_full = counts.sum() == len(items) * size
        items = ak.flatten(items if is_full else padded(items, size))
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
