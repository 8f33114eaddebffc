"""What is fitted on the training split and applied to every split."""

from dataclasses import dataclass, field

import numpy as np

from jaggraph._extract.evaluator import Evaluator
from jaggraph._extract.numbers import is_float, reals
from jaggraph._extract.tensors import Scale, to_array
from jaggraph._read.column import Array, Unusable
from jaggraph._spec.recipe import Output, Weighting


@dataclass(frozen=True)
class WeightTable:
    """A weight for each of the rising `classes` and each bin, `[C, bins]`. Other classes weigh 1."""

    classes: Array
    weights: Array

    def lookup(self, classes: Array, bins: Array) -> Array:
        rows = np.minimum(np.searchsorted(self.classes, classes), len(self.classes) - 1)
        return np.where(self.classes[rows] == classes, self.weights[rows, bins], 1).astype(np.float32)


@dataclass(frozen=True)
class Fitted:
    scales: dict[str, Scale] = field(default_factory=dict)
    weights: WeightTable | None = None


def classes_and_bins(evaluator: Evaluator, weighting: Weighting) -> tuple[Array, Array]:
    """Each event's class, and its bin, numbered through the flattened expressions."""
    by, *flattened = weighting.formulas
    column = evaluator.per_event(by)
    with evaluator.blaming(by):
        if is_float(column.values):
            raise Unusable("a class must be an integer or a boolean. Use int(a) or code(a, [...])")
    classes = to_array(evaluator, Output((by,), False), [column], None, "raise").astype(np.int64)
    bins = np.zeros(len(classes), np.int64)
    for formula, edges in zip(flattened, weighting.settings.flatten.values(), strict=True):
        column = evaluator.per_event(formula)
        with evaluator.blaming(formula):
            (values,) = reals(column.values)
            for event in np.flatnonzero(np.isnan(values) | (column.null is not None and column.null))[:1]:
                raise Unusable("it is null or NaN, so it has no bin. Use fill, where or a cut", int(event))
        bins = bins * (len(edges) - 1) + np.searchsorted(edges[1:-1], values, "right")
    return classes, bins
