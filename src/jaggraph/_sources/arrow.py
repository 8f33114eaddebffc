"""Turns one leaf of an Arrow array into a `Column`."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaggraph._sources.column import Array, Column, Level, Unusable, event_of, offsets_of, with_null_lists
from jaggraph._sources.schema import Leaf, is_list

ArrowLevel = tuple[Array, Array | None]  # a list level's offsets, and which of its lists are null
_TEXT = np.dtypes.StringDType()
_PLAIN = {
    pa.from_numpy_dtype(np.dtype(code)): np.dtype(code)
    for code in ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]
}
DTYPES: dict[str, Any] = {"bool": bool, "int": np.int64, "time": np.int64, "text": _TEXT}


def descend(array: Any, leaf: Leaf) -> tuple[list[ArrowLevel], Any]:
    """The list levels above `leaf` in its top-level column, outermost first, and its flat values."""
    levels: list[ArrowLevel] = []
    names = list(leaf.path[:0:-1])
    while True:
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        elif pa.types.is_struct(array.type):
            # Unlike `field`, this makes the children of a null struct null.
            array = pc.struct_field(array, [array.type.get_field_index(names.pop())])
        elif is_list(array.type):
            if array.null_count or pa.types.is_fixed_size_list(array.type) or not len(array):
                levels.append(
                    (offsets_of(pc.list_value_length(array).fill_null(0).to_numpy()), _nulls(array))
                )
                array = array.flatten()
            else:
                offsets = _numpy(array.offsets).astype(np.int64)
                levels.append((offsets - offsets[0] if offsets[0] else offsets, None))
                array = array.values[offsets[0] : offsets[-1]]
        else:
            return levels, array


def to_column(array: Any, leaf: Leaf, common: Leaf) -> Column:
    """`leaf` of the top-level column `array`, with the kind and depth that it has in all files, `common`."""
    levels, flat = descend(array, leaf)
    if (leaf.kind, common.kind) == ("int", "float"):
        _refuse_rounding(_values(flat, leaf), levels)
    items = flat_column(flat, leaf, common.kind)
    if leaf.tensor is not None:
        items, levels[-1:] = _tensors(items, levels, leaf.tensor)
    # A column of nothing but nulls may have fewer levels than it has in other files.
    while len(levels) < len(common.shape):
        levels.append((np.zeros(len(items) + 1, np.int64), np.ones(len(items), bool)))
        items = Column(items.values[:0])
    return with_null_lists(items, levels)


def flat_column(flat: Any, leaf: Leaf, kind: str) -> Column:
    """The values that `descend` gave, as `kind`."""
    if leaf.kind == "null":
        return Column(np.zeros(len(flat), DTYPES.get(kind, np.float32)), np.ones(len(flat), bool))
    values = _values(flat, leaf)
    return Column(values if leaf.kind == kind else values.astype(DTYPES.get(kind, np.float64)), _nulls(flat))


def _refuse_rounding(integers: Array, levels: list[ArrowLevel]) -> None:
    large = np.flatnonzero((integers > 2**53) | (integers < -(2**53)))
    for position, value in zip(large.tolist(), integers[large].tolist(), strict=True):
        if float(value) != value:
            raise Unusable(
                f"another file stores this column as floats, and float64 cannot hold the integer {value}. "
                "Write it as integers in every file",
                event_of([Level(offsets) for offsets, _ in levels], position),
            )


def _nulls(array: Any) -> Array | None:
    return _numpy(array.is_null()) if array.null_count else None


def _numpy(array: Any) -> Array:
    if array.type not in _PLAIN or array.null_count or not len(array):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    # The same view as `to_numpy` gives, without handing the GIL over five times.
    buffer, dtype = memoryview(array.buffers()[1]).toreadonly(), _PLAIN[array.type]
    return np.frombuffer(buffer, dtype, len(array), array.offset * dtype.itemsize)


def _values(array: Any, leaf: Leaf) -> Array:
    try:
        if leaf.kind == "text":
            coded = array.cast(pa.large_string()).fill_null("").dictionary_encode()
            return _numpy(coded.dictionary).astype(_TEXT).take(_numpy(coded.indices))
        if leaf.kind == "time":
            array = _nanoseconds(array.cast(leaf.type))
    except pa.ArrowInvalid as error:
        if leaf.kind == "text":
            raise Unusable("it holds bytes that are not UTF-8 text") from None
        raise Unusable(f"times are int64 nanoseconds, which span the years 1678 to 2261 ({error})") from None
    if pa.types.is_decimal(array.type) and leaf.kind == "int":
        with suppress(pa.ArrowInvalid):
            array = array.cast(pa.int64())
    if pa.types.is_decimal(array.type):
        # Through text, because Arrow's direct cast to float is not always the nearest float.
        array = array.cast(pa.string())
        if leaf.kind == "int":
            return np.asarray(np.frompyfunc(int, 1, 1)(_numpy(array.fill_null("0"))))
        array = array.cast(pa.float64())
    elif pa.types.is_float16(array.type):
        array = array.cast(pa.float32())
    if array.null_count:
        array = array.fill_null(False if leaf.kind == "bool" else 0)
    values = _numpy(array)
    if values.dtype == np.uint64 and values.max(initial=0) >= 2**63:
        return values.astype(object)
    return values.astype(np.int64, copy=False) if leaf.kind == "int" else values


def narrowed(integers: Array) -> Array:
    """Python integers as int64 if they all fit."""
    try:
        return integers.astype(np.int64)
    except OverflowError:
        return integers


def _nanoseconds(array: Any) -> Any:
    if pa.types.is_duration(array.type):
        return array.cast(pa.duration("ns")).cast(pa.int64())
    if pa.types.is_time(array.type):
        return array.cast(pa.time64("ns")).cast(pa.int64())
    return array.cast(pa.timestamp("ns", getattr(array.type, "tz", None))).cast(pa.int64())


def _tensors(items: Column, levels: list[ArrowLevel], tensor: Any) -> tuple[Column, list[ArrowLevel]]:
    """Turns the innermost lists, each a flat `arrow.fixed_shape_tensor`, into a level for each axis."""
    offsets, absent = levels[-1]
    present, size = np.ones(len(offsets) - 1, bool) if absent is None else ~absent, math.prod(tensor.shape)
    if len(wrong := np.flatnonzero(np.diff(offsets) != present * size)):
        event = event_of([Level(outer) for outer, _ in levels[:-1]], wrong[0])
        raise Unusable(f"a tensor does not have the {size} values of its shape", event)
    axes = list(tensor.permutation or range(len(tensor.shape)))

    def permuted(array: Array) -> Array:
        return array.reshape(present.sum(), *tensor.shape).transpose(0, *np.add(axes, 1)).ravel()

    first, *rest = (tensor.shape[axis] for axis in axes)
    inner: list[ArrowLevel] = [(offsets_of(present * first), absent)]
    for length in rest:
        inner.append((np.arange(inner[-1][0][-1] + 1) * length, None))
    return Column(permuted(items.values), None if items.null is None else permuted(items.null)), inner
