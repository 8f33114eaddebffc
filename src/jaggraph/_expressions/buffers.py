"""Between awkward arrays and the NumPy buffers that arithmetic works on.

Every value is a boolean, an integer, a float32, a float64 or text. Integers that int64 cannot hold are
Python's own in NumPy. In awkward they are uint64 if that fits, and otherwise strings of digits.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
import pyarrow as pa

from jaggraph._offsets import Array

TEXT = np.dtypes.StringDType()
DTYPES = {"?": "bool", "f": "float32", "d": "float64"} | dict.fromkeys("bhilqBHILQO", "int64")  # by code
# The narrow types that a chunk's columns may have, and what expressions get them as
WIDER = {np.dtype(code): np.dtype(np.int64) for code in "bhiBHI"} | {np.dtype("e"): np.dtype(np.float32)}
_DIGITS = "digits"  # the parameter that marks strings as integers


class Values(NamedTuple):
    """Values, and a mask of those that are null if any is. A constant has no dimensions."""

    data: Array
    null: Array | None = None


def values_of(items: ak.Array) -> Values:
    """The values of an array that has no lists."""
    items, null = without_nulls(items)
    layout = items.layout.project() if items.layout.is_indexed else items.layout
    if not layout.is_numpy:
        return _values_of_strings(layout, null)
    data = np.asarray(layout.data)
    if data.dtype == np.uint64:
        data = data.astype(object if data.max(initial=0) >= 2**63 else np.int64)
    return Values(filled(data, null), null)


def widened(data: Array) -> Array:
    """Numbers in a type that expressions know."""
    return data.astype(WIDER[data.dtype]) if data.dtype in WIDER else data


def with_widened_values(layout: Any) -> Any:
    """A column whose numbers are `widened` and contiguous."""
    if not layout.is_numpy:
        content = with_widened_values(layout.content)
        return layout if content is layout.content else layout.copy(content=content)
    if layout.parameters:  # as the bytes of text have
        return layout
    data = np.ascontiguousarray(widened(layout.data))
    return layout if data is layout.data else ak.contents.NumpyArray(data)


def _values_of_strings(layout: Any, null: Array | None) -> Values:
    """Converts each distinct string once. The strings are text, or the digits of long integers."""
    encoded = ak.to_arrow(layout, extensionarray=False).dictionary_encode()
    # Number 0 stands in for the nulls. NumPy 2.0 crashes if long text is assigned through a mask, so it is
    # the numbers that are filled, and not the text.
    numbers = filled(encoded.indices.to_numpy() + 1, null)
    texts = np.append("0", encoded.dictionary.to_numpy(zero_copy_only=False))
    distinct = narrowed(np.frompyfunc(int, 1, 1)(texts)) if layout.parameter(_DIGITS) else texts.astype(TEXT)
    return Values(distinct.take(numbers), null)


def filled(present: Array, null: Array | None) -> Array:
    """The values that are not null, with zeros put in for those that are."""
    if null is None:
        return present
    data = np.zeros(len(null), present.dtype)
    data[~null] = present
    return data


def array_of(values: Values) -> ak.Array:
    """The reverse of `values_of`. Further dimensions become lists of fixed size."""
    shape = values.data.shape
    data = values.data.reshape(-1)
    null = None if values.null is None else np.broadcast_to(values.null, shape).reshape(-1)
    if data.dtype == object:
        data = narrowed(data if null is None else np.where(null, 0, data))
    if data.dtype == TEXT:
        layout = strings(pa.array(data.astype(object), pa.large_string()))
    elif data.dtype == object and (data.min() < 0 or data.max() >= 2**64):
        layout = as_digits(data)
    else:
        layout = ak.contents.NumpyArray(data.astype(np.uint64) if data.dtype == object else data)
    if null is not None and null.any():
        layout = ak.contents.ByteMaskedArray(ak.index.Index8(null.astype(np.int8)), layout, valid_when=False)
    for axis in reversed(range(1, len(shape))):
        layout = ak.contents.RegularArray(layout, shape[axis], math.prod(shape[:axis]))
    return ak.Array(layout)


def strings(texts: Any) -> Any:
    """The layout of Arrow strings that have no nulls."""
    layout = ak.from_arrow(texts, highlevel=False)
    return layout.project() if layout.is_option else layout


def as_digits(integers: Array) -> Any:
    """The layout that holds integers of any size."""
    digits = pa.array(integers.astype(TEXT).astype(object), pa.large_string())
    return strings(digits).with_parameter(_DIGITS, True)


def narrowed(integers: Array) -> Array:
    """Python's integers as int64 if they all fit."""
    with suppress(OverflowError):
        return integers.astype(np.int64)
    return integers


def without_nulls(items: ak.Array) -> tuple[ak.Array, Array | None]:
    """The items that are not null, and a mask of the others if there are any."""
    if not items.layout.is_option:
        return items, None
    null = np.asarray(items.layout.mask_as_bool(valid_when=False))[: len(items)]
    return ak.Array(items.layout.project()), null if null.any() else None


def with_nulls(items: ak.Array, null: Array | None) -> ak.Array:
    """The reverse of `without_nulls`."""
    return items if null is None else take(items, np.where(null, -1, np.cumsum(~null) - 1))


def take(items: ak.Array, positions: Array) -> ak.Array:
    """The items at those positions, with a null for -1. Nothing is copied until it is needed."""
    kind = ak.contents.IndexedArray if positions.min(initial=0) >= 0 else ak.contents.IndexedOptionArray
    return ak.Array(kind.simplified(ak.index.Index64(positions), items.layout))


def records(layouts: Mapping[str, Any], length: int, attrs: Mapping[str, Any] | None = None) -> ak.Array:
    """`ak.zip` with `depth_limit=1`, for fields that are known to have that length."""
    return ak.Array(ak.contents.RecordArray(list(layouts.values()), list(layouts), length), attrs=attrs)


def sizes_of(array: ak.Array) -> tuple[int | None, ...]:
    """For each level of lists within an item, its size if the type fixes one."""
    sizes: list[int | None] = []
    layout = array.layout
    while layout.purelist_depth > 1:
        if layout.is_numpy:
            return (*sizes, *layout.inner_shape)
        if layout.is_list:
            sizes.append(layout.size if layout.is_regular else None)
        layout = layout.content
    return tuple(sizes)


def innermost(array: ak.Array) -> Any:
    """The layout of the values, below all lists and nulls."""
    layout = array.layout
    while layout.purelist_depth > 1 or layout.is_option or layout.is_indexed:
        layout = layout.content
    return layout


def dtype_of(array: ak.Array) -> str:
    """`bool`, `int64`, `float32`, `float64` or `text`. Integers of every size count as `int64`."""
    layout = innermost(array)
    if not layout.is_numpy:
        return "int64" if layout.parameter(_DIGITS) else "text"
    return DTYPES[layout.dtype.char]
