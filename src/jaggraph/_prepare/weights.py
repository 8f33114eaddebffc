"""What is fitted on the training split and applied to every split: the scaling, and the events' weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from jaggraph._errors import Unusable, blaming
from jaggraph._expressions.arithmetic import either, numbers, reals
from jaggraph._expressions.terms import Expression
from jaggraph._offsets import Array
from jaggraph._prepare.tensors import Items, Scale, whole_numbers
from jaggraph._settings.recipe import Tensor


@dataclass(frozen=True)
class WeightTable:
    """A factor for each of the rising `classes` and each bin, `[C, bins]`, and one for any `other` class."""

    classes: Array
    weights: Array
    other: float = 1.0


@dataclass(frozen=True)
class Fitted:
    """The `scales` of the tensors that are standardised, and the table of `reweight`.

    With "unfitted" for the table, the items get what it is fitted from: their `class`, `bin` and `base`.
    """

    scales: dict[Tensor, Scale] = field(default_factory=dict)
    weights: WeightTable | Literal["unfitted"] | None = None

    def scales_of(self, collection: str | None) -> dict[str, Scale]:
        """The scales of a collection's tensors, or with `None` of the event's."""
        return {name: scale for (owner, name), scale in self.scales.items() if owner == collection}


def weight_tensors(items: Items, fitted: Fitted) -> dict[str, Array]:
    """The `weight` of events or nodes, if they get one. Bins are numbered through `flatten`."""
    weighting, table = items.program.recipe.weighting, fitted.weights
    if weighting is None or table is None:
        return {}
    (by, *flattened), settings = weighting.expressions, weighting.settings
    with blaming(by):
        classes = numbers(whole_numbers(items.values(by)))[0].astype(np.int64)
    bins, base = np.zeros(len(classes), np.int64), np.ones(len(classes))
    for expression, edges in zip(flattened, settings.flatten.values(), strict=True):
        values = _known(items, expression, np.isnan, "it is null or NaN, so it has no bin")
        bins = bins * (len(edges) - 1) + np.searchsorted(edges[1:-1], values, "right")
    if weighting.base:
        base = _known(items, weighting.base, lambda a: ~np.isfinite(a), "it is null or not finite")
    if not isinstance(table, WeightTable):
        return {"class": classes, "bin": bins, "base": base}
    rows = np.minimum(np.searchsorted(table.classes, classes), len(table.classes) - 1)
    weights = np.where(table.classes[rows] == classes, table.weights[rows, bins], table.other) * base
    if weighting.base and settings.cap:
        weights = weights.clip(-settings.cap, settings.cap)  # Without `base`, the table is capped already.
    return {"weight": weights.astype(np.float32)}


def _known(items: Items, expression: Expression, is_wrong: Callable[[Array], Array], reason: str) -> Array:
    data, null = items.values(expression)
    with blaming(expression):
        (data,) = reals(data)
        if np.any(either(is_wrong(data), null)):
            raise Unusable(f"{reason}. Use fill, where or a cut")
    return data
