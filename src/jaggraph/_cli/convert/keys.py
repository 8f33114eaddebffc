"""Keys in a form that compares exactly, whatever type a file gave them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from jaggraph._cli.convert.inputs import plain
from jaggraph._errors import DataError


def as_keys(column: pa.ChunkedArray, name: str, file: str) -> pa.Array:
    """The column in the widest type of its kind. A null or NaN key is an error."""
    column = plain(column)
    kind = column.type
    if pa.types.is_floating(kind):
        wide = pa.float64() if kind == pa.float64() else pa.float32()
    elif pa.types.is_integer(kind) or pa.types.is_decimal(kind) or kind in (pa.bool_(), pa.null()):
        wide = pa.uint64() if kind == pa.uint64() else pa.int64()
    elif kind in (pa.string(), pa.large_string()):
        wide = pa.large_string()
    elif kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind):
        wide = pa.large_binary()
    elif pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        wide = pa.timestamp("us" if pa.types.is_date(kind) else kind.unit)
    else:
        raise DataError(
            f'the key "{name}" in {file} has the type {kind}. A key is one number, string or time per row: '
            "choose another column."
        )
    keys = column.cast(wide).combine_chunks()
    if pc.any(pc.is_null(keys, nan_is_null=True)).as_py():
        raise DataError(
            f'the key "{name}" is null or NaN in some rows of {file}. Fill it in, or remove them.'
        )
    return keys


def conform(keys: pa.Array, to: pa.DataType, name: str, file: str, other: str) -> pa.Array:
    """The `keys` of `file` in the type that they have in `other`, if that changes no key's meaning."""
    if keys.type == to:
        return keys
    if len(keys) == 0:
        return pa.array([], to)
    clash = f'the key "{name}" is {_label(keys.type)} in {file} and {_label(to)} in {other}'
    remedy = "Store it with one type in both."
    if _kind(keys.type) != _kind(to):
        raise DataError(f"{clash}. {remedy}")
    floats = [kind for kind in (keys.type, to) if pa.types.is_floating(kind)]
    # From here on, neighbouring ids share one float.
    if len(floats) == 1 and np.abs(keys.to_numpy()).max() >= 2 ** (53 if floats[0] == pa.float64() else 24):
        raise DataError(f"{clash}, and a float cannot hold ids this large exactly. {remedy}")
    try:
        cast = keys.cast(to)
    except pa.ArrowInvalid as error:
        raise DataError(f"{clash}, and a value does not fit both ({error}). {remedy}") from None
    if not cast.cast(keys.type).equals(keys):
        raise DataError(f"{clash}, and rounding would change it. {remedy}")
    return cast


def combined(keys: Sequence[pa.Array]) -> pa.Array:
    """One key that is equal in two rows only if all of `keys` are. Several become text such as `7, 12`."""
    if len(keys) == 1:
        return keys[0]
    texts = [
        (key if is_text(key.type) else key.cast(pa.large_string())).cast(pa.large_binary()) for key in keys
    ]
    escaped = (pc.replace_substring(pc.replace_substring(text, "%", "%25"), ",", "%2C") for text in texts)
    return pc.binary_join_element_wise(*escaped, pa.scalar(b", ", pa.large_binary()))


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.large_string(), pa.large_binary())


def longest(keys: pa.Array) -> int:
    """The bytes of the longest text key."""
    return int(pc.max(pc.binary_length(keys)).as_py() or 0) if is_text(keys.type) else 0


def sortable(keys: pa.Array, width: int) -> NDArray[Any]:
    """The keys as NumPy values that are equal only if the keys are.

    Text takes `width + 1` bytes. A key longer than `width` equals none that is not.
    """
    if not is_text(keys.type):
        return np.asarray(keys.cast(pa.int64()) if pa.types.is_timestamp(keys.type) else keys)
    # Padding on the right would confuse "a" with "a\0", so the last byte tells the length.
    cut = pc.binary_slice(keys.view(pa.large_binary()), 0, width).view(pa.large_string())
    padded = pc.ascii_rpad(cut, width, "\0")
    text = np.frombuffer(padded.buffers()[2] or b"", np.uint8, len(keys) * width).reshape(len(keys), width)
    lengths = np.asarray(pc.binary_length(keys))
    last = np.where(lengths > width, 255, lengths % 255).astype(np.uint8)
    return np.column_stack([text, last]).view(f"S{width + 1}").ravel()


def _kind(kind: pa.DataType) -> str:
    return "text" if is_text(kind) else "time" if pa.types.is_timestamp(kind) else "number"


def _label(kind: pa.DataType) -> str:
    return "text" if is_text(kind) else str(kind)
