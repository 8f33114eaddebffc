"""Fits `standardize` and `reweight` on the training split, as plain values that a checkpoint can hold."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaggraph._errors import DataError
from jaggraph._expressions.terms import Expression
from jaggraph._offsets import Array
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.weights import Fitted, WeightTable
from jaggraph._recipe.fingerprint import digest
from jaggraph._recipe.recipe import Recipe, Weighting
from jaggraph._scan.sample import sampled
from jaggraph._scan.split import Split

Statistics = dict[str, dict[str, Any]]  # by "reweight" or "standardize.COLLECTION"
_STANDARDIZE = "standardize."


def wanted(recipe: Recipe) -> dict[str, str]:
    """The statistics that a recipe needs, each with a digest of the expressions that it is of."""

    def of(expressions: Iterable[Expression], *more: Any) -> str:
        return digest([*(expression.term.digest for expression in expressions), *more])

    keys = {
        _STANDARDIZE + name: of(nodes.outputs["x"].expressions, nodes.outputs["x"].matrix)
        for name, nodes in recipe.nodes.items()
        if nodes.standardize
    }
    if weighting := recipe.weighting:
        keys["reweight"] = of(
            weighting.all_expressions(), [*weighting.settings.flatten.values()], weighting.settings.cap
        )
    return keys


def fit(
    key: str,
    train: Split,
    mix: Mapping[str, float] | None,
    drawn_by: WeightTable | None,
    seed: int,
    workers: int,
) -> dict[str, Any]:
    """`drawn_by` has the weights, if training draws its events by them."""
    if key == "reweight":
        assert train.recipe.weighting is not None
        settings = train.recipe.weighting.settings.model_dump(exclude={"sample"})
        values = _weights(train, mix, seed, workers) | {"settings": settings}
    else:
        values = _scale(train, key.removeprefix(_STANDARDIZE), mix, drawn_by, seed, workers)
    return {"of": wanted(train.recipe)[key], **values}


def still_usable(saved: Statistics, recipe: Recipe) -> Statistics:
    """Those of a checkpoint's statistics that the recipe takes over.

    The scaling belongs to the model, so it stays whatever the expressions of `x` have become. The weights
    stay if `reweight` is written as it was, even if `define` gives its names other meanings.
    """
    needed = wanted(recipe)
    usable = {key: each for key, each in saved.items() if key in needed}
    if (weights := usable.get("reweight")) and recipe.weighting:
        settings = recipe.weighting.settings.model_dump(exclude={"sample"})
        if weights["of"] != needed["reweight"] and weights.get("settings") != settings:
            del usable["reweight"]
    return usable


def check_width(statistics: Statistics, split: Split) -> None:
    """Raises if a checkpoint's scaling is for another number of features than the split has."""
    for name, nodes in split.blank.nodes.items():
        scale = statistics.get(_STANDARDIZE + name)
        if scale and (saved := np.shape(scale["mean"])) != (now := nodes.arrays["x"].shape[1:]) and all(now):
            raise DataError(
                f"standardize: the checkpoint's model was trained on x of shape {list(saved)} for each node, "
                f"but {split.name} now gives {list(now)}. For a model with other inputs, make a new "
                "EventDataModule, with no checkpoint."
            )


def as_fitted(statistics: Statistics) -> Fitted:
    scales = {
        key.removeprefix(_STANDARDIZE): (np.array(each["mean"]), np.array(each["std"]))
        for key, each in statistics.items()
        if key.startswith(_STANDARDIZE)
    }
    return Fitted(scales, weight_table(statistics))


def weight_table(statistics: Statistics) -> WeightTable | None:
    if not (table := statistics.get("reweight")):
        return None
    return WeightTable(np.array(table["classes"]), np.array(table["weights"]), table.get("other", 1.0))


class _Moments(NamedTuple):
    """For each column: its number of values, their mean, and the sum of their squared distances from it."""

    number: Array
    mean: Array
    squares: Array

    def plus(self, other: "_Moments", factor: float) -> "_Moments":
        """With the values of `other` too, each of which counts `factor` times."""
        count = self.number + factor * other.number
        share, step = factor * other.number / np.where(count > 0, count, 1), other.mean - self.mean
        squares = self.squares + factor * other.squares + np.square(step) * self.number * share
        return _Moments(count, self.mean + step * share, squares)


def _moments(x: Array, weights: Array | None) -> _Moments:
    """`x` has a line for each column, as NumPy sums along the last axis several times faster."""
    known = np.abs(x) <= np.finfo(np.float32).max
    counted = known if weights is None else known * weights
    count = counted.sum(axis=-1)
    divisor = np.where(count > 0, count, 1)
    rough = (np.where(known, x, 0) * counted).sum(axis=-1) / divisor
    # A second pass takes out the rounding of the first, so that a constant column becomes exactly 0.
    offsets = np.where(known, x - rough[:, None], 0)
    shift = (offsets * counted).sum(axis=-1) / divisor
    squares = (np.square(offsets) * counted).sum(axis=-1) - count * shift**2
    return _Moments(count, rough + shift, np.maximum(squares, 0))


def _scale(
    train: Split,
    name: str,
    mix: Mapping[str, float] | None,
    drawn_by: WeightTable | None,
    seed: int,
    workers: int,
) -> dict[str, Any]:
    """Nodes count as often as training gives them. Missing values are passed over.

    A constant column gets the deviation 1, and so becomes 0.
    """
    nodes, shape = train.recipe.nodes[name], train.blank.nodes[name].arrays["x"].shape[1:]
    unrounded = replace(nodes, outputs={"x": nodes.outputs["x"].unrounded()})
    program = train.program.only({name: unrounded}, weighted=drawn_by is not None)

    def moments(flat: Flat) -> tuple[_Moments, int]:
        own, weights = flat.nodes[name], None
        if drawn_by:
            weights = np.abs(flat.event["weight"]).astype(float).repeat(np.diff(own.offsets))
        return _moments(np.ascontiguousarray(own.arrays["x"].T), weights), len(flat)

    whole = nothing = _Moments(*np.zeros((3, math.prod(shape))))
    groups: dict[int, _Moments] = {}
    events: dict[int, float] = {}
    sample = sampled(train, program, Fitted(weights=drawn_by), moments, seed, workers, "Standardizing")
    for (own, count), scale, group in sample:
        groups[group] = groups.get(group, nothing).plus(own, scale)
        events[group] = events.get(group, 0) + scale * count
    for group, own in groups.items():
        # Under `mix`, a group counts for its share of the events, however many it has.
        whole = whole.plus(own, mix[str(train.dataset.names[group])] / events[group] if mix else 1)
    std = np.sqrt(whole.squares / np.where(whole.number > 0, whole.number, 1))
    std = np.where(std > 1e-14 * np.abs(whole.mean) + 1e-30, std, 1.0)
    return {"mean": whole.mean.reshape(shape).tolist(), "std": std.reshape(shape).tolist()}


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

    def histogram(flat: Flat) -> tuple[Array, Array, Array, int]:
        classes, bins, base = (flat.event[name] for name in ("class", "bin", "base"))
        labels, rows = np.unique(classes, return_inverse=True)
        cells, owners = np.unique(rows * width + bins, return_inverse=True)
        return labels[cells // width], cells % width, np.bincount(owners, base), len(classes)

    program, names = train.program.only(weighted=True), train.dataset.names
    groups: dict[int, dict[int, Array]] = {}
    events: dict[int, float] = {}
    for (labels, bins, sums, count), scale, group in sampled(
        train, program, Fitted(weights="unfitted"), histogram, seed, workers, "Reweighting"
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
