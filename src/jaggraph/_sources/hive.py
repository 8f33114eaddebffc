"""The columns that `key=value` folders stand for."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from jaggraph._sources.schema import Leaf

# An exponent needs a point or a sign, because a name such as `1e5` is more often a hash than a number.
_FORMS = (
    (r"-?\d{1,18}", "int", pa.int64()),
    # float64 would round a longer integer.
    (r"-?\d{1,15}|-?\d{1,18}(\.\d+([eE][-+]?\d+)?|[eE][-+]\d+)", "float", pa.float64()),
    ("true|false", "bool", pa.bool_()),
    ("(?s).*", "text", pa.string()),
)


def folder_leaves(partitions: Iterable[Mapping[str, str | None]]) -> dict[str, Leaf]:
    """A leaf for each key of some files. It is a number or boolean if every value is written as one."""
    values: dict[str, set[str | None]] = {}
    for folders in partitions:
        for key, value in folders.items():
            values.setdefault(key, set()).add(value)
    return {
        key: next(
            Leaf((key,), -1, kind, (), arrow)
            for form, kind, arrow in _FORMS
            if all(text is None or re.fullmatch(form, text, re.ASCII) for text in texts)
        )
        for key, texts in values.items()
    }


def folder_value(leaf: Leaf, partitions: Mapping[str, str | None]) -> Any:
    """One file's value of `leaf`, as an Arrow scalar."""
    return pa.scalar(partitions[leaf.name], pa.string()).cast(leaf.type)
