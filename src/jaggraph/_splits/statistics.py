"""Fits `standardize` and `reweight` on the training split, as plain values that a checkpoint can hold."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaggraph._errors import DataError
from jaggraph._expressions.terms import GROUP, Expression
from jaggraph._hashing import digest
from jaggraph._offsets import Array
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.program import Fitted, WeightTable
from jaggraph._settings.public import Scaling
from jaggraph._settings.recipe import Recipe, TensorKey, Weighting
from jaggraph._splits.split import Split, sampled

Statistics = dict[str, dict[str, Any]]  # by "reweight", or by the `key_of` a tensor
_OF_NODES, _OF_EVENT = "standardize.", "standardize/"


def key_of(tensor: TensorKey) -> str:
    """Of the nodes' tensors, only `x` can be standardised."""
    collection, name = tensor
    return _OF_EVENT + name if collection is None else _OF_NODES + collection


def _tensor_of(key: str) -> TensorKey:
    return (
        (None, key.removeprefix(_OF_EVENT))
        if key.startswith(_OF_EVENT)
        else (key.removeprefix(_OF_NODES), "x")
    )


def wanted(recipe: Recipe) -> dict[str, str]:
    """The statistics that a recipe needs, each with a digest of the expressions that it is of."""

    def of(expressions: Iterable[Expression], *more: Any) -> str:
        return digest([*(expression.term.digest for expression in expressions), *more])

    keys = {key_of(tensor): of(each.expressions, each.matrix) for tensor, each in recipe.standardized.items()}
    if weighting := recipe.weighting:
        settings = weighting.settings
        shares = filter(None, [settings.shares])
        keys["reweight"] = of(weighting.expressions(), [*settings.flatten.values()], settings.cap, *shares)
    return keys


def given(recipe: Recipe) -> Statistics:
    """The statistics that need no fit."""
    return {
        key_of(tensor): {"of": wanted(recipe)[key_of(tensor)], "given": True, **each.standardize.model_dump()}
        for tensor, each in recipe.standardized.items()
        if isinstance(each.standardize, Scaling)
    }


def _settings(weighting: Weighting) -> dict[str, Any]:
    """What the weights were fitted by. Checkpoints store it, and earlier ones have no `shares`."""
    return weighting.settings.model_dump(
        exclude={"sample"} | (set() if weighting.settings.shares else {"shares"})
    )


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
        values = _weights(train, mix, seed, workers) | {"settings": _settings(train.recipe.weighting)}
        values |= (
            {"collection": train.program.weighted_collection} if train.program.weighted_collection else {}
        )
    else:
        values = _scale(train, _tensor_of(key), mix, drawn_by, seed, workers)
    return {"of": wanted(train.recipe)[key], **values}


def still_usable(saved: Statistics, recipe: Recipe) -> Statistics:
    """Those of a checkpoint's statistics that the recipe takes over.

    The scaling belongs to the model, so it stays whatever the expressions of `x` have become. The weights
    stay if `reweight` is written as it was, even if `define` gives its names other meanings. Statistics
    that are given count before all.
    """
    needed = wanted(recipe)
    usable = {key: each for key, each in saved.items() if key in needed}
    if (weights := usable.get("reweight")) and recipe.weighting:
        is_written_alike = weights.get("settings") == _settings(recipe.weighting)
        if weights["of"] != needed["reweight"] and not is_written_alike:
            del usable["reweight"]
    return usable | given(recipe)


def check_width(statistics: Statistics, split: Split) -> None:
    """Raises if a scaling that was given, or is a checkpoint's, is for another number of values."""
    for tensor, output in split.recipe.standardized.items():
        scale, now = statistics.get(key_of(tensor)), _values(split.blank, tensor).shape[1:]
        if scale is None or not all(now):
            continue
        saved, (owner, name) = np.shape(scale["mean"]), tensor
        if isinstance(output.standardize, Scaling) and saved != (math.prod(now),):
            raise DataError(
                f"standardize: mean and std have {saved[0]} values, but {name} has {math.prod(now)} for each "
                f"{f'node of {owner}' if owner else 'event'} in {split.name}. Give a number for each."
            )
        if saved not in (now, (math.prod(now),) if scale.get("given") else now):
            raise DataError(
                f"standardize: the checkpoint's model was trained on {name} of shape {list(saved)} for each "
                f"{'node' if owner else 'event'}, but {split.name} now gives {list(now)}. For a model with "
                "other inputs, make a new EventDataModule, with no checkpoint."
            )


def _values(flat: Flat, tensor: TensorKey) -> Array:
    collection, name = tensor
    return (flat.event if collection is None else flat.nodes[collection].arrays)[name]


def as_fitted(statistics: Statistics) -> Fitted:
    scales = {
        _tensor_of(key): (np.array(each["mean"]), np.array(each["std"]))
        for key, each in statistics.items()
        if key != "reweight"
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
    tensor: TensorKey,
    mix: Mapping[str, float] | None,
    drawn_by: WeightTable | None,
    seed: int,
    workers: int,
) -> dict[str, Any]:
    """Events and nodes count as often as training gives them. Missing values are passed over.

    A constant column gets the deviation 1, and so becomes 0.
    """
    (collection, name), shape = tensor, _values(train.blank, tensor).shape[1:]
    outputs = {name: train.recipe.standardized[tensor].unrounded()}
    nodes = {collection: replace(train.recipe.nodes[collection], outputs=outputs)} if collection else {}
    program = train.program.only(nodes, {} if collection else outputs, weighted=drawn_by is not None)

    def moments(flat: Flat) -> tuple[_Moments, int]:
        weights = np.abs(flat.event["weight"]).astype(float) if drawn_by else None
        if weights is not None and collection:
            weights = weights.repeat(np.diff(flat.nodes[collection].offsets))
        return _moments(np.ascontiguousarray(_values(flat, tensor).T), weights), len(flat)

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
    """A factor for each class and bin that gives every class its share, and the weights a mean of 1."""
    weighting = train.recipe.weighting
    assert weighting is not None
    classes, table, events = _totals(train, weighting, mix, seed, workers)
    totals = table.sum(1, keepdims=True)
    shares = _shares(train, weighting, classes)
    totals[shares == 0] = 1  # Whatever such a class adds up to, it gets the weight 0.
    if len(wrong := np.flatnonzero(totals <= 0)):
        raise DataError(
            f"{weighting.base}: it adds up to {totals[wrong[0], 0]:g} for the class {classes[wrong[0]]}, and "
            "no factor can make that positive. Add events, or use abs(a)."
        )
    filled, per_class = table > 0, events * shares[:, None] / shares.sum()
    # A bin whose total is not positive cannot be made flat. It gets the factor of its class as a whole.
    rest = 1 - (table * ~filled).sum(1, keepdims=True) / totals
    weights = per_class / np.where(filled, table * filled.sum(1, keepdims=True) / rest, totals)
    if weighting.base:
        return {"classes": classes, "weights": weights.tolist(), "other": float(events / table.sum())}
    return {"classes": classes, "weights": np.minimum(weights, weighting.settings.cap or np.inf).tolist()}


def _shares(train: Split, weighting: Weighting, classes: list[int]) -> Array:
    """The share of each of the `classes` that training has."""
    if weighting.settings.shares is None:
        return np.ones(len(classes))
    names: dict[Any, Any] = {"false": 0, "true": 1, "False": 0, "True": 1}
    if weighting.by.term.function.field == GROUP:
        names = dict(zip(train.dataset.names, train.numbers, strict=True))
    shares = {}
    for name, share in weighting.settings.shares.items():
        number = names.get(name, int(name) if re.fullmatch(r"-?\d+", name) else None)
        if number not in classes or number in shares:
            fault = (
                "is named twice" if number in shares else "has no sampled training event that passes the cut"
            )
            raise DataError(
                f"reweight.shares: the class {name} {fault}. The classes are {str(classes)[:200]}."
            )
        shares[number] = share
    for number in (each for each in classes if each not in shares):
        raise DataError(f"reweight.shares: give the class {number} a share too; 0 gives it the weight 0.")
    return np.array([shares[number] for number in classes])


def _totals(
    train: Split, weighting: Weighting, mix: Mapping[str, float] | None, seed: int, workers: int
) -> tuple[list[int], Array, float]:
    """The classes, the sum of `base` in each class and bin, and the number of events or nodes."""
    width = math.prod(len(edges) - 1 for edges in weighting.settings.flatten.values())

    def histogram(flat: Flat) -> tuple[Array, Array, Array, int, int]:
        classes, bins, base = (
            _values(flat, (train.program.weighted_collection, name)) for name in ("class", "bin", "base")
        )
        labels, rows = np.unique(classes, return_inverse=True)
        cells, owners = np.unique(rows * width + bins, return_inverse=True)
        return labels[cells // width], cells % width, np.bincount(owners, base), len(flat), len(classes)

    program, names = train.program.only(weighted=True), train.dataset.names
    groups: dict[int, dict[int, Array]] = {}
    events: dict[int, float] = {}
    items: dict[int, float] = {}
    for (labels, bins, sums, count, weighed), scale, group in sampled(
        train, program, Fitted(weights="unfitted"), histogram, seed, workers, "Reweighting"
    ):
        if not mix or mix[str(names[group])]:
            events[group] = events.get(group, 0) + scale * count
            items[group] = items.get(group, 0) + scale * weighed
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
    return classes, table, sum(shares[group] * (items[group] / events[group]) for group in events)
