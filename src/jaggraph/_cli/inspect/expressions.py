"""Writes the expressions that give a column to a model, as features or as coordinates."""

import math
from collections.abc import Sequence

import numpy as np

from jaggraph._cli.inspect.names import last_word, literal, reference, words
from jaggraph._cli.inspect.profile import Profile
from jaggraph._offsets import Array

_COORDINATES = (
    ("deta", "dphi"),
    ("etarel", "phirel"),
    ("eta", "phi"),
    ("rapidity", "phi"),
    ("x", "y", "z"),
    ("x", "y"),
    ("px", "py", "pz"),
    ("lat", "lon"),
    ("latitude", "longitude"),
    *((name,) for name in ("pos", "position", "positions", "xyz", "coords", "coordinates", "points")),
    *((name,) for name in ("t", "time", "mjd", "jd", "tai")),
)


def feature_expressions(column: Profile) -> list[str]:
    """One expression for most columns, two for an angle, and one for each value of a text column."""
    if column.kind == "text":
        return [f"{reference(column.name)} == {literal(value)}" for value in column.distinct.tolist()]
    name, values = _number(column)
    if column.kind != "float":
        return [name]
    if _is_angle(column):
        return [f"sin({name})", f"cos({name})"]
    # Like a logarithm for a long tail, and safe for the zeros and negatives that the sample may have missed.
    middle, tail = np.percentile(np.abs(values), [50, 99.9])
    return [f"arcsinh({name})" if tail > max(10, 7 * middle) else name]


def coordinates(columns: Sequence[Profile]) -> tuple[list[str], list[str | None] | None] | None:
    """Expressions for `pos` and their periods, if some columns are named like coordinates."""
    by_stem: dict[tuple[str, ...], dict[str, Profile]] = {}
    for column in sorted(columns, key=lambda column: len(column.name)):
        if column.kind in ("int", "float") and column.shape[1:] in ((), (2,), (3,)):
            *stem, last = words(column.name) or [""]
            by_stem.setdefault(tuple(stem), {}).setdefault(last, column)
    for wanted in _COORDINATES:
        for found in by_stem.values():
            if found.keys() >= set(wanted):
                chosen = [found[name] for name in wanted]
                periods = ["2*pi" if _is_angle(column) else None for column in chosen]
                return [_number(column)[0] for column in chosen], periods if any(periods) else None
    return None


def first_number(columns: Sequence[Profile]) -> str:
    """An expression with one number for each node."""
    column = next(column for column in columns if not column.problem and len(column.valid))
    if column.ragged:
        return _number(column)[0]
    name = reference(column.name) + (f"[:{', 0' * len(column.inner)}]" if column.inner else "")
    return name if column.kind in ("int", "float") else f"where(isnull({name}), 0, 1)"


def _number(column: Profile) -> tuple[str, Array]:
    """The column in a form that a float32 tensor can hold, and about the values that this gives.

    Inner lists that vary are summed. Values that float32 would flatten, such as Julian dates, are counted
    from an origin: a constant if that is enough, and otherwise the least value of their event.
    """
    name, values = reference(column.name), column.valid
    if column.ragged:
        return "sum(" * len(column.inner) + name + ", axis=-1)" * len(column.inner), values
    if column.kind == "bool" or values.dtype == object or not _flattened(values):
        return name, values
    low, middle, high = np.percentile(values, [1, 50, 99], method="nearest").tolist()
    origin = round(middle, -math.floor(math.log10(high - low))) if high > low else middle
    if column.sizes is not None and not column.inner and _flattened(values - origin):
        event = np.repeat(np.arange(len(column.sizes)), column.sizes)[column.good]
        least = np.full(len(column.sizes), values.max())
        np.minimum.at(least, event, values)
        if not _flattened(relative := values - least[event]):
            return f"{name} - min({name})", relative
    return (f"{name} - {origin!r}", values - origin) if abs(origin) > 10 * (high - low) else (name, values)


def _flattened(values: Array) -> bool:
    """Whether rounding to float32 is coarse beside the usual step from one value to the next."""
    steps = np.abs(np.diff(values))
    error = np.abs(values.astype(np.float32).astype(np.float64) - values)
    return bool(steps.any() and np.percentile(error, 90) > np.median(steps[steps > 0]) / 1000)


def _is_angle(column: Profile) -> bool:
    """Whether the column is an azimuth in radians that goes all the way round."""
    low, high = column.bounds or (0, 0)
    last = last_word(column.name)
    spans = high - low > 6 or last == "phi"
    return last in ("phi", "dphi", "phirel") and spans and low > -math.pi - 0.01 and high < math.tau + 0.01
