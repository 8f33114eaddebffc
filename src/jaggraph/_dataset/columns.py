"""Gives a column the one form that expressions know, whatever wrote it and whichever file it is in.

That is lists, with no structs between them, of booleans, int64, float32, float64 or text. Times are
nanoseconds. A level is optional only if it has a null.
"""

import math
from contextlib import suppress
from functools import lru_cache, reduce
from operator import getitem
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaggraph._dataset.schema import Leaf, is_list, uuid_texts
from jaggraph._errors import Unusable
from jaggraph._expressions.buffers import (
    TEXT,
    Values,
    array_of,
    strings,
    values_of,
    with_nulls,
    without_nulls,
)
from jaggraph._expressions.lists import WrongSize, grouped, unpacked, with_sizes
from jaggraph._offsets import Array


def column_of(stored: Any, leaf: Leaf, common: Leaf) -> Any:
    """The layout of `leaf` in an Arrow batch or in awkward events, with its type in all files, `common`."""
    if isinstance(stored, ak.Array):
        column = ak.Array(reduce(getitem, leaf.path, stored.layout))
        layout = _from_awkward(column, leaf, common).layout
    else:
        layout = _from_arrow(stored.column(leaf.path[0]), leaf.path[1:], leaf, common)
    if leaf.tensor is None and all(size is None for size in common.shape):
        return layout
    try:
        return with_sizes(ak.Array(layout), common.shape).layout
    except WrongSize as error:
        raise Unusable(f"its size varies where a file's type fixes it: {error}") from None


def empty_column(leaf: Leaf, depth: int = 0) -> ak.Array:
    """No items of a column, or of its lists that many levels down."""
    return ak.Array(_empty_layout(leaf.dtype, leaf.shape[depth:]))


@lru_cache(maxsize=64)
def _empty_layout(dtype: str, shape: tuple[int | None, ...]) -> Any:
    column = array_of(Values(np.empty(0, TEXT if dtype == "text" else dtype)))
    for size in reversed(shape):
        column = grouped(column, np.empty(0, np.int64), size)
    return column.layout


def null_column(count: int, leaf: Leaf, depth: int = 0) -> ak.Array:
    """So many nulls in place of a column, or of its lists that many levels down."""
    return with_nulls(empty_column(leaf, depth), np.ones(count, bool) if count else None)


def _from_awkward(array: ak.Array, leaf: Leaf, common: Leaf) -> ak.Array:
    if leaf.kind == "null" and array.ndim == 1:
        return _nulls(len(array), leaf, common)
    present, null = without_nulls(array)
    if array.ndim > 1:
        return with_nulls(
            grouped(_from_awkward(ak.flatten(present), leaf, common), unpacked(present).counts), null
        )
    if leaf.kind in ("text", "time"):
        layout = _from_arrow(ak.to_arrow(ak.to_packed(present), extensionarray=False), (), leaf, common)
    else:
        layout = _numbers(np.ascontiguousarray(ak.to_numpy(present)), common)
    return with_nulls(ak.Array(layout), null)


def _from_arrow(array: Any, names: tuple[str, ...], leaf: Leaf, common: Leaf) -> Any:
    """A layout. Unlike `ak.from_arrow`, this reads decimals, times of day and tensors."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        return _from_arrow(array.dictionary_decode(), names, leaf, common)
    if pa.types.is_struct(kind):
        # Unlike `field`, this makes the children of a null struct null.
        return _from_arrow(pc.struct_field(array, [kind.get_field_index(names[0])]), names[1:], leaf, common)
    if pa.types.is_null(kind):
        return _nulls(len(array), leaf, common).layout
    if array.null_count:
        present = ak.Array(_from_arrow(array.drop_null(), names, leaf, common))
        return with_nulls(present, array.is_null().to_numpy(zero_copy_only=False)).layout
    if not is_list(kind):
        return _values(array, leaf, common)
    if pa.types.is_fixed_size_list(kind) or not len(array):
        offsets = np.arange(len(array) + 1) * getattr(kind, "list_size", 0)
        values = array.flatten()
    else:
        ends = array.offsets.to_numpy()
        offsets = np.subtract(ends, ends[0], dtype=np.int64)
        values = array.values[ends[0] : ends[-1]]
    items = _from_arrow(values, names, leaf, common)
    if leaf.tensor is not None and items.purelist_depth == 1:
        return tensors(ak.Array(items), np.diff(offsets), leaf.tensor).layout
    return ak.contents.ListOffsetArray(ak.index.Index64(offsets), items)


def _nulls(count: int, leaf: Leaf, common: Leaf) -> ak.Array:
    """A column of nothing but nulls may have fewer levels than it has in other files."""
    return null_column(count, common, len(leaf.shape))


def _values(array: Any, leaf: Leaf, common: Leaf) -> Any:
    """The layout of Arrow values that have no nulls."""
    if leaf.is_uuid:
        array = uuid_texts(array)
    if leaf.kind == "text":
        try:
            return strings(array.cast(pa.large_string()))
        except pa.ArrowInvalid:
            raise Unusable("it holds bytes that are not UTF-8 text") from None
    if leaf.kind == "time":
        array = _nanoseconds(array, leaf.type)
    elif pa.types.is_decimal(array.type):
        return _numbers(decimals(array), common)
    return _numbers(array.to_numpy(zero_copy_only=False), common)


def _numbers(data: Array, common: Leaf) -> Any:
    """The layout of numbers, in the type that their column has in all files."""
    if common.kind == "float" and data.dtype.kind in "iuO":
        large = data[(data > 2**53) | (data < -(2**53))] if data.itemsize == 8 else data[:0]
        if inexact := [value for value in large.tolist() if float(value) != value]:
            raise Unusable(
                f"another file stores this column as floats, and float64 cannot hold the integer "
                f"{inexact[0]}. Write it as integers in every file"
            )
    elif data.dtype == object or (data.dtype == np.uint64 and data.max(initial=0) >= 2**63):
        return array_of(Values(data)).layout
    return ak.contents.NumpyArray(data.astype(common.dtype, copy=False))


def decimals(array: Any) -> Array:
    """Arrow decimals as floats; or as integers if they have no fraction."""
    if array.type.scale == 0:
        with suppress(pa.ArrowInvalid):
            return np.asarray(array.cast(pa.int64()).to_numpy())
        return np.asarray(np.frompyfunc(int, 1, 1)(array.cast(pa.string()).to_numpy(zero_copy_only=False)))
    # Through text, because Arrow's direct cast to float is not always the nearest float.
    return np.asarray(array.cast(pa.string()).cast(pa.float64()).to_numpy())


def _nanoseconds(array: Any, meant: Any) -> Any:
    if pa.types.is_duration(meant):
        unit = pa.duration("ns")
    elif pa.types.is_time(meant):
        unit = pa.time64("ns")
    else:
        unit = pa.timestamp("ns", getattr(meant, "tz", None))
    try:
        return array.cast(meant).cast(unit).cast(pa.int64())
    except pa.ArrowInvalid as error:
        raise Unusable(f"times are int64 nanoseconds, which span the years 1678 to 2261 ({error})") from None


def tensors(items: ak.Array, counts: Array, tensor: Any) -> ak.Array:
    """Turns flat lists, each an `arrow.fixed_shape_tensor`, into a level for each axis."""
    if (counts != math.prod(tensor.shape)).any():
        raise Unusable(f"a tensor does not have the {math.prod(tensor.shape)} values of its shape")
    axes = [0, *(axis + 1 for axis in tensor.permutation or range(len(tensor.shape)))]

    def shaped(values: Array) -> Array:
        return values.reshape(len(counts), *tensor.shape).transpose(axes)

    data, null = values_of(items)
    return array_of(Values(shaped(data), None if null is None else shaped(null)))
