"""Short names for settings, by which stored results are found again."""

from dataclasses import fields, is_dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
from pydantic import BaseModel

from jaggraph._expressions.terms import Expression
from jaggraph._hashing import digest


def fingerprint(items: list[Any]) -> str:
    """A `plain_digest` that holds only within one release."""
    return plain_digest([_release(), *items])


def plain_digest(items: list[Any]) -> str:
    """`digest` of recipes, settings and arrays too."""
    return digest(_plain(items))


@cache
def _release() -> str | None:
    """A later release may correct a wrong result, which must not live on in the cache."""
    try:
        return version("jaggraph")
    except PackageNotFoundError:
        return None


def _plain(value: Any) -> Any:
    """`value` in types whose `repr` is whole, and the same in every process."""
    match value:
        case Expression():
            return value.term.digest
        case BaseModel():
            return _plain(value.model_dump())
        case np.ndarray():
            return value.tolist()
        case dict():
            return [(key, _plain(item)) for key, item in value.items()]
        case frozenset():
            return sorted(value)
        case list() | tuple():
            return [_plain(item) for item in value]
    if is_dataclass(value):
        return [_plain(getattr(value, field.name)) for field in fields(value) if field.compare]
    return value
