"""Fits `standardize` and `reweight` on the training split, as plain values that a checkpoint can hold."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaggraph._errors import DataError
from jaggraph._extract.fitted import Fitted, WeightTable, classes_and_bins
from jaggraph._read.column import Array, Chunk
from jaggraph._scan.sample import sampled
from jaggraph._scan.split import Split, digest
from jaggraph._spec.expression import Formula
from jaggraph._spec.recipe import Recipe

Statistics = dict[str, dict[str, Any]]  # by "reweight" or "standardize.COLLECTION"
_STANDARDIZE = "standardize."


def wanted(recipe: Recipe) -> dict[str, str]:
    """The statistics that a recipe needs, each with a digest of the expressions that it is of."""

    def of(formulas: Iterable[Formula], *more: Any) -> str:
        return digest([*(formula.term.digest for formula in formulas), *more])

    keys = {
        _STANDARDIZE + name: of(nodes.outputs["x"].formulas, nodes.outputs["x"].matrix)
        for name, nodes in recipe.nodes.items()
        if nodes.standardize
    }
    if weighting := recipe.weighting:
        keys["reweight"] = of(
            weighting.formulas, [*weighting.settings.flatten.values()], weighting.settings.cap
        )
    return keys


def fit(key: str, train: Split, mix: Mapping[str, float] | None, seed: int, workers: int) -> dict[str, Any]:
    if key == "reweight":
        values = _weights(train, mix, seed, workers)
    else:
        values = _scale(train, key.removeprefix(_STANDARDIZE), seed, workers)
    return {"of": wanted(train.recipe)[key], **values}


def as_fitted(statistics: Statistics) -> Fitted:
    scales = {
        key.removeprefix(_STANDARDIZE): (
            np.array(each["mean"], np.float32),
            np.array(each["std"], np.float32),
        )
        for key, each in statistics.items()
        if key.startswith(_STANDARDIZE)
    }
    table = statistics.get("reweight")
    return Fitted(
        scales, WeightTable(np.array(table["classes"]), np.array(table["weights"])) if table else None
    )


def _scale(train: Split, name: str, seed: int, workers: int) -> dict[str, Any]:
    """Missing values are passed over. A constant column gets the deviation 1, and so becomes 0."""
    extractor, nodes = train.extractor, train.recipe.nodes[name]

    def moments(chunk: Chunk) -> tuple[Array, Array, Array]:
        evaluator = extractor.evaluator(chunk)
        x = extractor.node_array(evaluator, name, "x", extractor.kept(evaluator, name), "keep", None)
        # NumPy sums along the last axis several times faster.
        x = np.moveaxis(x, 0, -1).astype(np.float64, order="C")
        known = np.isfinite(x)
        count = known.sum(axis=-1)
        mean = np.where(known, x, 0).sum(axis=-1) / np.maximum(count, 1)
        return count, mean, np.square(np.where(known, x - mean[..., None], 0)).sum(axis=-1)

    paths = extractor.paths_of([*nodes.outputs["x"].formulas, nodes.cut, nodes.sort_by], [name])
    total = mean = squares = np.zeros(extractor.blank.nodes[name].arrays["x"].shape[1:])
    for (count, centre, spread), scale, _ in sampled(train, paths, moments, seed, workers, "Standardizing"):
        share = scale * count / np.maximum(total + scale * count, 1)
        squares = squares + scale * spread + np.square(centre - mean) * total * share
        total, mean = total + scale * count, mean + (centre - mean) * share
    std = np.sqrt(squares / np.maximum(total, 1))
    return {"mean": mean.tolist(), "std": np.where(std > 1e-9 * np.abs(mean) + 1e-30, std, 1.0).tolist()}


def _weights(train: Split, mix: Mapping[str, float] | None, seed: int, workers: int) -> dict[str, Any]:
    weighting, extractor = train.recipe.weighting, train.extractor
    assert weighting is not None

    width = math.prod(len(edges) - 1 for edges in weighting.settings.flatten.values())

    def histogram(chunk: Chunk) -> tuple[Array, Array, Array]:
        classes, bins = classes_and_bins(extractor.evaluator(chunk), weighting)
        labels, rows = np.unique(classes, return_inverse=True)
        cells, counts = np.unique(rows * width + bins, return_counts=True)
        return labels[cells // width], cells % width, counts

    paths = extractor.paths_of(weighting.formulas)
    groups: dict[int, dict[int, Array]] = {}
    for (labels, bins, counts), scale, group in sampled(
        train, paths, histogram, seed, workers, "Reweighting"
    ):
        if not mix or mix[str(train.dataset.names[group])]:
            for label in np.unique(labels).tolist():
                row = groups.setdefault(group, {}).setdefault(label, np.zeros(width))
                row[bins[labels == label]] += scale * counts[labels == label]
    classes = sorted({label for rows in groups.values() for label in rows})
    if not classes:
        raise DataError("reweight: no sampled training event passes the cut.")
    table = np.zeros((len(classes), width))
    for group, rows in groups.items():
        own = np.array([rows.get(label, np.zeros(width)) for label in classes])
        table += own * mix[str(train.dataset.names[group])] / own.sum() if mix else own
    filled, per_class = table > 0, table.sum() / len(classes)
    # A bin that the sample left empty gets its class's mean weight.
    weights = per_class / np.where(filled, table * filled.sum(1, keepdims=True), table.sum(1, keepdims=True))
    return {"classes": classes, "weights": np.minimum(weights, weighting.settings.cap or np.inf).tolist()}
