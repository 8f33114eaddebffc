"""Fits `standardize` and `reweight` on a sample of the training split, as plain values."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaggraph._errors import DataError
from jaggraph._expressions.terms import GROUP
from jaggraph._offsets import Array
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.program import Fitted, WeightTable
from jaggraph._settings.recipe import TensorKey, Weighting
from jaggraph._splits.classes import ClassCounts
from jaggraph._splits.split import Split


def tensor_in(flat: Flat, tensor: TensorKey) -> Array:
    collection, name = tensor
    return flat.event[name] if collection is None else flat.nodes[collection].arrays[name]


# Standardize


class _Moments(NamedTuple):
    """For each column: its number of values, their mean, and the sum of their squared distances from it."""

    number: Array
    mean: Array
    squares: Array

    def plus(self, other: "_Moments", factor: float) -> "_Moments":
        """With the values of `other` too, each of which counts `factor` times."""
        count = self.number + factor * other.number
        share = factor * other.number / np.where(count > 0, count, 1)
        step = other.mean - self.mean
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


def fit_scale(
    train: Split,
    tensor: TensorKey,
    mix: Mapping[str, float] | None,
    drawn_by: WeightTable | None,
    seed: int,
    workers: int,
) -> dict[str, Any]:
    """The `mean` and `std` of a tensor's columns. `drawn_by` has the weights, if training draws by them.

    Events and nodes count as often as training gives them. Missing values are passed over. A constant column
    gets the deviation 1, and so becomes 0.
    """
    collection, name = tensor
    shape = tensor_in(train.empty, tensor).shape[1:]
    outputs = {name: train.recipe.standardized[tensor].unrounded()}
    if collection is None:
        program = train.program.only(event=outputs, weighted=drawn_by is not None)
    else:
        nodes = {collection: replace(train.recipe.nodes[collection], outputs=outputs)}
        program = train.program.only(nodes, weighted=drawn_by is not None)

    def moments_of(flat: Flat) -> tuple[_Moments, int]:
        weights = np.abs(flat.event["weight"]).astype(float) if drawn_by else None
        if weights is not None and collection is not None:
            weights = weights.repeat(np.diff(flat.nodes[collection].offsets))
        return _moments(np.ascontiguousarray(tensor_in(flat, tensor).T), weights), len(flat)

    nothing = _Moments(*np.zeros((3, math.prod(shape))))
    moments: dict[int, _Moments] = defaultdict(lambda: nothing)  # of each named group
    events: dict[int, float] = defaultdict(float)
    sample = train.sample(
        "Standardizing", program, moments_of, Fitted(weights=drawn_by), seed=seed, workers=workers
    )
    for (of_chunk, num_events), scale, group in sample:
        moments[group] = moments[group].plus(of_chunk, scale)
        events[group] += scale * num_events

    total = nothing
    for group, of_group in moments.items():
        # Under `mix`, a group counts for its share of the events, however many it has.
        total = total.plus(of_group, mix[str(train.dataset.names[group])] / events[group] if mix else 1)
    std = np.sqrt(total.squares / np.where(total.number > 0, total.number, 1))
    varies = std > 1e-14 * np.abs(total.mean) + 1e-30  # by more than rounding
    return {
        "mean": total.mean.reshape(shape).tolist(),
        "std": np.where(varies, std, 1.0).reshape(shape).tolist(),
    }


# Reweight


def fit_weights(train: Split, mix: Mapping[str, float] | None, seed: int, workers: int) -> dict[str, Any]:
    """A factor for each class and bin that gives every class its share, and the weights a mean of 1."""
    weighting = train.recipe.weighting
    assert weighting is not None
    classes, table, num_items = _class_totals(train, weighting, mix, seed, workers)
    shares = _shares(train, weighting, classes)
    totals = table.sum(axis=1, keepdims=True)
    totals[shares == 0] = 1  # Whatever such a class adds up to, it gets the weight 0.
    if (totals <= 0).any():
        row = int(np.argmax(totals <= 0))
        raise DataError(
            f"{weighting.base}: it adds up to {totals[row, 0]:g} for the class {classes[row]}, and "
            "no factor can make that positive. Add events, or use abs(a)."
        )

    # A bin whose total is not positive cannot be made flat. It gets the factor of its class as a whole, and
    # the other bins divide the rest of the class's weight equally.
    is_filled = table > 0
    rest = 1 - np.where(is_filled, 0, table).sum(axis=1, keepdims=True) / totals
    wanted_totals = num_items * shares[:, None] / shares.sum()
    weights = wanted_totals / np.where(is_filled, table * is_filled.sum(axis=1, keepdims=True) / rest, totals)
    if weighting.base:
        return {"classes": classes, "weights": weights.tolist(), "other": float(num_items / table.sum())}
    return {"classes": classes, "weights": np.minimum(weights, weighting.settings.cap or np.inf).tolist()}


def _shares(train: Split, weighting: Weighting, classes: list[int]) -> Array:
    """The share of each of the `classes` that training has."""
    if weighting.settings.shares is None:
        return np.ones(len(classes))
    numbers_by_name: dict[Any, Any] = {"false": 0, "true": 1, "False": 0, "True": 1}
    if weighting.by.term.function.field == GROUP:
        numbers_by_name = dict(zip(train.dataset.names, train.group_numbers, strict=True))

    shares = {}
    for name, share in weighting.settings.shares.items():
        number = numbers_by_name.get(name, int(name) if re.fullmatch(r"-?\d+", name) else None)
        if number not in classes or number in shares:
            fault = (
                "is named twice" if number in shares else "has no sampled training event that passes the cut"
            )
            raise DataError(
                f"reweight.shares: the class {name} {fault}. The classes are {str(classes)[:200]}."
            )
        shares[number] = share
    if unnamed := set(classes) - shares.keys():
        raise DataError(
            f"reweight.shares: give the class {min(unnamed)} a share too; 0 gives it the weight 0."
        )
    return np.array([shares[number] for number in classes])


def _class_totals(
    train: Split, weighting: Weighting, mix: Mapping[str, float] | None, seed: int, workers: int
) -> tuple[list[int], Array, float]:
    """The classes, the sum of `base` in each class and bin, and the number of events or nodes."""
    num_bins = math.prod(len(edges) - 1 for edges in weighting.settings.flatten.values())
    collection = train.program.weighted_collection

    def count(flat: Flat) -> tuple[ClassCounts, int, int]:
        classes = tensor_in(flat, (collection, "class"))
        bins = tensor_in(flat, (collection, "bin"))
        base = tensor_in(flat, (collection, "base"))
        return ClassCounts.of(classes, base, bins, num_bins), len(flat), len(classes)

    # Each of these is by named group. Items are what is weighted: events, or nodes.
    counts: dict[int, ClassCounts] = defaultdict(ClassCounts)
    events: dict[int, float] = defaultdict(float)
    items: dict[int, float] = defaultdict(float)
    names = train.dataset.names
    program = train.program.only(weighted=True)
    sample = train.sample(
        "Reweighting", program, count, Fitted(weights="unfitted"), seed=seed, workers=workers
    )
    for (of_chunk, num_events, num_items), scale, group in sample:
        if not mix or mix[str(names[group])]:
            counts[group].add(of_chunk, scale)
            events[group] += scale * num_events
            items[group] += scale * num_items

    total = ClassCounts()
    total_items = 0.0
    for group in counts:
        # Under `mix`, a group counts for its share of the events, however many it has.
        share = mix[str(names[group])] if mix else events[group]
        total.add(counts[group], share / events[group])
        total_items += share * (items[group] / events[group])
    if not total.classes:
        raise DataError("reweight: no sampled training event passes the cut.")
    return total.classes, total.table, total_items
