"""What is fitted on the training split and applied to every split: the scaling, and the events' weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from jaggraph._errors import Unusable, blaming
from jaggraph._expressions.arithmetic import either, numbers, reals
from jaggraph._expressions.terms import Expression
from jaggraph._offsets import Array
from jaggraph._prepare.tensors import EventItems, Scale, whole_numbers


@dataclass(frozen=True)
class WeightTable:
    """A factor for each of the rising `classes` and each bin, `[C, bins]`, and one for any `other` class."""

    classes: Array
    weights: Array
    other: float = 1.0


@dataclass(frozen=True)
class Fitted:
    """The `scales` of the collections that are standardised, and the table of `reweight`.

    With "unfitted" for the table, events get what it is fitted from: their `class`, `bin` and `base`.
    """

    scales: dict[str, Scale] = field(default_factory=dict)
    weights: WeightTable | Literal["unfitted"] | None = None


def weight_tensors(events: EventItems, fitted: Fitted) -> dict[str, Array]:
    """The tensor `weight`, if there is to be one. Bins are numbered through the flattened expressions."""
    weighting, table = events.program.recipe.weighting, fitted.weights
    if weighting is None or table is None:
        return {}
    (by, *flattened), settings = weighting.expressions, weighting.settings
    with blaming(by):
        classes = numbers(whole_numbers(events.values(by)))[0].astype(np.int64)
    bins, base = np.zeros(len(classes), np.int64), np.ones(len(classes))
    for expression, edges in zip(flattened, settings.flatten.values(), strict=True):
        values = _known(events, expression, np.isnan, "it is null or NaN, so it has no bin")
        bins = bins * (len(edges) - 1) + np.searchsorted(edges[1:-1], values, "right")
    if weighting.base:
        base = _known(events, weighting.base, lambda a: ~np.isfinite(a), "it is null or not finite")
    if not isinstance(table, WeightTable):
        return {"class": classes, "bin": bins, "base": base}
    rows = np.minimum(np.searchsorted(table.classes, classes), len(table.classes) - 1)
    weights = np.where(table.classes[rows] == classes, table.weights[rows, bins], table.other) * base
    if weighting.base and settings.cap:
        weights = weights.clip(-settings.cap, settings.cap)  # Without `base`, the table is capped already.
    return {"weight": weights.astype(np.float32)}


def _known(
    events: EventItems, expression: Expression, is_wrong: Callable[[Array], Array], reason: str
) -> Array:
    data, null = events.values(expression)
    with blaming(expression):
        (data,) = reals(data)
        if np.any(either(is_wrong(data), null)):
            raise Unusable(f"{reason}. Use fill, where or a cut")
    return data
