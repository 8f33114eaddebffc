"""What is fitted on the training split and applied to every split."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from jaggraph._expressions.evaluator import Evaluator
from jaggraph._expressions.numbers import reals
from jaggraph._prepare.tensors import Scale, event_values, whole_numbers
from jaggraph._recipe.expression import Expression
from jaggraph._recipe.recipe import Weighting
from jaggraph._sources.column import Array, Unusable


@dataclass(frozen=True)
class WeightTable:
    """A factor for each of the rising `classes` and each bin, `[C, bins]`, and one for any `other` class."""

    classes: Array
    weights: Array
    other: float = 1.0

    def of_events(self, evaluator: Evaluator, weighting: Weighting) -> Array:
        classes, bins, base = classes_and_bins(evaluator, weighting)
        rows = np.minimum(np.searchsorted(self.classes, classes), len(self.classes) - 1)
        weights: Array = np.where(self.classes[rows] == classes, self.weights[rows, bins], self.other) * base
        if weighting.base and (cap := weighting.settings.cap):
            weights = weights.clip(-cap, cap)  # Without `base`, the table is capped already.
        return weights.astype(np.float32)


@dataclass(frozen=True)
class Fitted:
    scales: dict[str, Scale] = field(default_factory=dict)
    weights: WeightTable | None = None


def classes_and_bins(evaluator: Evaluator, weighting: Weighting) -> tuple[Array, Array, Array]:
    """Each event's class, its bin, numbered through the flattened expressions, and its own weight."""
    by, *flattened = weighting.expressions
    classes = whole_numbers(evaluator, event_values(evaluator, [by])[0]).astype(np.int64)
    bins = np.zeros(len(classes), np.int64)
    for expression, edges in zip(flattened, weighting.settings.flatten.values(), strict=True):
        values = _known(evaluator, expression, np.isnan, "it is null or NaN, so it has no bin")
        bins = bins * (len(edges) - 1) + np.searchsorted(edges[1:-1], values, "right")
    if weighting.base is None:
        return classes, bins, np.ones(len(classes))
    return (
        classes,
        bins,
        _known(evaluator, weighting.base, lambda a: ~np.isfinite(a), "it is null or not finite"),
    )


def _known(
    evaluator: Evaluator, expression: Expression, is_wrong: Callable[[Array], Array], reason: str
) -> Array:
    column = evaluator.per_event(expression)
    (values,) = reals(column.values)
    with evaluator.blaming(expression):
        if len(wrong := np.flatnonzero(is_wrong(values) | (column.null is not None and column.null))):
            raise Unusable(f"{reason}. Use fill, where or a cut", int(wrong[0]))
    return values
