"""The tensor `weight` that `reweight` adds, from a table that was fitted on the training split."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from jaggraph._errors import Unusable, blaming
from jaggraph._expressions.arithmetic import either, numbers, reals
from jaggraph._expressions.terms import Expression
from jaggraph._offsets import Array
from jaggraph._prepare.program import WeightTable
from jaggraph._prepare.tensors import Items, whole_numbers


def weight_tensors(items: Items, table: WeightTable | Literal["unfitted"]) -> dict[str, Array]:
    """The `weight` of events or nodes, if the program has one. Bins are numbered through `flatten`."""
    weighting = items.program.recipe.weighting
    if weighting is None:
        return {}
    settings = weighting.settings
    with blaming(weighting.by):
        classes = numbers(whole_numbers(items.values(weighting.by)))[0].astype(np.int64)
    bins = np.zeros(len(classes), np.int64)
    for expression, edges in zip(weighting.flattened, settings.flatten.values(), strict=True):
        values = _known(items, expression, np.isnan, "it is null or NaN, so it has no bin")
        bins = bins * (len(edges) - 1) + np.searchsorted(edges[1:-1], values, "right")
    base = np.ones(len(classes))
    if weighting.base:
        base = _known(items, weighting.base, lambda a: ~np.isfinite(a), "it is null or not finite")
    if not isinstance(table, WeightTable):
        return {"class": classes, "bin": bins, "base": base}

    rows = np.minimum(np.searchsorted(table.classes, classes), len(table.classes) - 1)
    is_fitted = table.classes[rows] == classes
    weights = np.where(is_fitted, table.weights[rows, bins], table.other) * base
    if weighting.base and settings.cap:
        weights = weights.clip(-settings.cap, settings.cap)  # Without `base`, the table is capped already.
    return {"weight": weights.astype(np.float32)}


def _known(items: Items, expression: Expression, is_wrong: Callable[[Array], Array], reason: str) -> Array:
    """An expression's values as floats. It is an error if one is null or `is_wrong`."""
    data, null = items.values(expression)
    with blaming(expression):
        (data,) = reals(data)
        if np.any(either(is_wrong(data), null)):
            text = expression.text
            raise Unusable(
                f"{reason}. To drop those, cut on isfinite({text}). For a null, use fill({text}, 0)"
            )
    return data
