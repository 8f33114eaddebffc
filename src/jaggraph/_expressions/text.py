"""What expressions do with text, besides testing it for equality: order it, and read it as numbers."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaggraph._errors import OPERAND, Unusable, with_csv_options
from jaggraph._expressions.buffers import TEXT, Values, narrowed
from jaggraph._expressions.times import iso_times
from jaggraph._offsets import Array

_INTEGER = r"\s*[-+]?\d{1,70}\s*"


def _each_distinct(texts: Values, convert: Callable[[Array], Array]) -> Values:
    """Converts each distinct text once. A null is not converted."""
    is_known = np.ones(texts.data.shape, bool)
    if texts.null is not None:
        is_known = ~np.broadcast_to(texts.null, texts.data.shape)
    distinct, places = np.unique(texts.data[is_known], return_inverse=True)
    converted = convert(distinct)
    data = np.zeros(texts.data.shape, converted.dtype)
    data[is_known] = converted[places]
    return Values(data, texts.null)


def nanoseconds(texts: Array) -> Array:
    """ISO dates and times as nanoseconds since 1970. Raises `pyarrow.ArrowInvalid` for other text."""
    strings = pa.array(texts.reshape(-1).astype(object), pa.string())
    # A month stands for its first day, as in `day >= "2024-06"`.
    strings = pc.replace_substring_regex(strings, r"^(\d{4}-\d\d)$", r"\1-01")
    return np.asarray(iso_times(strings).cast(pa.int64()).to_numpy()).reshape(texts.shape)


def in_order(values: Values) -> Values:
    """Values whose order can be trusted: numbers as they are, and text as the times that it spells."""
    if values.data.dtype != TEXT:
        return values
    try:
        return _each_distinct(values, nanoseconds)
    except pa.ArrowInvalid as error:
        raise Unusable(
            f"text has an order only if it holds ISO dates, such as 2024-06-01 09:45 ({error}). To order it "
            f"by its characters, write alphabetical({OPERAND}). If it spells numbers, write "
            f"float({OPERAND}). For other dates in a CSV file, give their format, as in "
            f"{with_csv_options(timestamp_parsers=['%m/%d/%Y %H:%M'])}",
            values,
        ) from None


def alphabetical(texts: Array) -> Array:
    """It changes no value. Whatever orders values looks for this function in its operands."""
    if texts.dtype != TEXT:
        raise Unusable("alphabetical takes text")
    return texts


def as_numbers(values: Values, kind: type[int] | type[float]) -> Values:
    """Text such as `01` as the number that it spells. Other values stay as they are."""
    if values.data.dtype != TEXT:
        return values

    def number(text: str) -> Any:
        try:
            if kind is int and not re.fullmatch(_INTEGER, text):
                return int(float(text))
            return kind(text)
        except (ValueError, OverflowError):
            raise Unusable(f"the text {text!r} is not a number") from None

    def convert(distinct: Array) -> Array:
        numbers = [number(text) for text in distinct.tolist()]
        return narrowed(np.array(numbers, object)) if kind is int else np.array(numbers, np.float64)

    return _each_distinct(values, convert)
