"""Fits `standardize` and `reweight` on the training split, as plain values that a checkpoint can hold."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaggraph._errors import DataError
from jaggraph._prepare.fitted import Fitted, WeightTable, classes_and_bins
from jaggraph._prepare.nodes import kept_nodes
from jaggraph._prepare.tensors import Values, node_values
from jaggraph._read.column import Array, Chunk
from jaggraph._scan.sample import sampled
from jaggraph._scan.split import Split
from jaggraph._spec.expression import Formula
from jaggraph._spec.fingerprint import digest
from jaggraph._spec.recipe import Recipe, Weighting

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
            weighting.all_formulas(), [*weighting.settings.flatten.values()], weighting.settings.cap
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
        key.removeprefix(_STANDARDIZE): (np.array(each["mean"]), np.array(each["std"]))
        for key, each in statistics.items()
        if key.startswith(_STANDARDIZE)
    }
    table = statistics.get("reweight")
    return Fitted(
        scales,
        WeightTable(np.array(table["classes"]), np.array(table["weights"]), table.get("other", 1.0))
        if table
        else None,
    )


def _scale(train: Split, name: str, seed: int, workers: int) -> dict[str, Any]:
    """Missing values are passed over. A constant column gets the deviation 1, and so becomes 0."""
    program, nodes = train.program, train.recipe.nodes[name]
    formulas, shape = nodes.outputs["x"].formulas, train.blank.nodes[name].arrays["x"].shape[1:]

    def moments(chunk: Chunk) -> tuple[Array, Array, Array]:
        evaluator = program.evaluator(chunk)
        columns, rows = node_values(evaluator, formulas, kept_nodes(program, evaluator, name))
        # A line for each column, as NumPy sums along the last axis several times faster.
        x = np.concatenate([_lines(column, rows) for column in columns])
        known = np.abs(x) <= np.finfo(np.float32).max
        count = known.sum(axis=-1)
        rough = np.where(known, x, 0).sum(axis=-1) / np.maximum(count, 1)
        # A second pass takes out the rounding of the first, so that a constant column becomes exactly 0.
        offsets = np.where(known, x - rough[:, None], 0)
        shift = offsets.sum(axis=-1) / np.maximum(count, 1)
        return count, rough + shift, np.maximum(np.square(offsets).sum(axis=-1) - count * shift**2, 0)

    paths = program.paths_of([*formulas, nodes.cut, nodes.sort_by], [name])
    total = mean = squares = np.zeros(math.prod(shape))
    for (count, centre, spread), scale, _ in sampled(train, paths, moments, seed, workers, "Standardizing"):
        share = scale * count / np.maximum(total + scale * count, 1)
        squares = squares + scale * spread + np.square(centre - mean) * total * share
        total, mean = total + scale * count, mean + (centre - mean) * share
    std = np.sqrt(squares / np.maximum(total, 1))
    std = np.where(std > 1e-14 * np.abs(mean) + 1e-30, std, 1.0)
    return {"mean": mean.reshape(shape).tolist(), "std": std.reshape(shape).tolist()}


def _lines(column: Values, rows: Array | None) -> Array:
    """Those rows of a tensor's formula as float64 `[width, n]`, with NaN for null."""
    values = column.values.astype(np.float64)
    values = values if column.null is None else np.where(column.null, np.nan, values)
    values = values if rows is None else values[rows]
    return np.ascontiguousarray(values.reshape(len(values), math.prod(values.shape[1:])).T)


def _weights(train: Split, mix: Mapping[str, float] | None, seed: int, workers: int) -> dict[str, Any]:
    """A factor for each class and bin that gives every class the same total, and the events a mean of 1."""
    weighting = train.recipe.weighting
    assert weighting is not None
    classes, table, events = _totals(train, weighting, mix, seed, workers)
    totals = table.sum(1, keepdims=True)
    if len(wrong := np.flatnonzero(totals <= 0)):
        raise DataError(
            f"{weighting.base}: it adds up to {totals[wrong[0], 0]:g} for the class {classes[wrong[0]]}, and "
            "no factor can make that positive. Add events, or use abs(a)."
        )
    filled, per_class = table > 0, events / len(classes)
    # A bin whose total is not positive cannot be made flat. It gets the factor of its class as a whole.
    rest = 1 - (table * ~filled).sum(1, keepdims=True) / totals
    weights = per_class / np.where(filled, table * filled.sum(1, keepdims=True) / rest, totals)
    if weighting.base:
        return {"classes": classes, "weights": weights.tolist(), "other": float(events / table.sum())}
    return {"classes": classes, "weights": np.minimum(weights, weighting.settings.cap or np.inf).tolist()}


def _totals(
    train: Split, weighting: Weighting, mix: Mapping[str, float] | None, seed: int, workers: int
) -> tuple[list[int], Array, float]:
    """The classes, the sum of the events' own weights in each class and bin, and the number of events."""
    width = math.prod(len(edges) - 1 for edges in weighting.settings.flatten.values())

    def histogram(chunk: Chunk) -> tuple[Array, Array, Array, int]:
        classes, bins, base = classes_and_bins(train.program.evaluator(chunk), weighting)
        labels, rows = np.unique(classes, return_inverse=True)
        cells, owners = np.unique(rows * width + bins, return_inverse=True)
        return labels[cells // width], cells % width, np.bincount(owners, base), len(classes)

    paths, names = train.program.paths_of(weighting.all_formulas()), train.dataset.names
    groups: dict[int, dict[int, Array]] = {}
    events: dict[int, float] = {}
    for (labels, bins, sums, count), scale, group in sampled(
        train, paths, histogram, seed, workers, "Reweighting"
    ):
        if not mix or mix[str(names[group])]:
            events[group] = events.get(group, 0) + scale * count
            for label in np.unique(labels).tolist():
                row = groups.setdefault(group, {}).setdefault(label, np.zeros(width))
                row[bins[labels == label]] += scale * sums[labels == label]
    classes = sorted({label for rows in groups.values() for label in rows})
    if not classes:
        raise DataError("reweight: no sampled training event passes the cut.")
    # Under `mix`, a group counts for its share of the events, however many it has.
    shares = {group: mix[str(names[group])] if mix else count for group, count in events.items()}
    table = np.zeros((len(classes), width))
    for group, rows in groups.items():
        table += np.array([rows.get(label, np.zeros(width)) for label in classes]) * (
            shares[group] / events[group]
        )
    return classes, table, sum(shares.values())
