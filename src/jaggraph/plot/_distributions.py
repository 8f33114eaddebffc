"""Histograms of a sample that is spread over all of a split's files."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaggraph import EventDataModule
from jaggraph.core import Array, ClassCounts, did_you_mean
from jaggraph.plot._figures import figure_of, new_axes, new_grid
from jaggraph.plot._sampling import SplitSampler

_MOST_PANELS = 36
_MOST_CLASSES = 10
_MOST_SIZE_BINS = 80


class _FeatureRows(NamedTuple):
    """Sampled events or nodes.

    Attributes:
        table: The columns that are drawn, `[M, columns]`.
        classes: The class of each row, `[M]`.
        weights: What each row counts for, `[M]`.
    """

    table: Array
    classes: Array
    weights: Array


def features(
    data: EventDataModule,
    split: str = "train",
    *,
    tensor: str = "x",
    by: str | None = "y",
    collection: str | None = None,
    bins: int = 40,
    weighted: bool = False,
) -> Figure:
    """Draws a histogram of each feature, after cuts and scaling, for each class. Returns the figure.

    It shows the first 36 columns and the ten largest classes. Each histogram has an area of 1.

    Args:
        data: An `EventDataModule`.
        split: The split to take a sample of.
        tensor: The tensor whose columns to draw, of the nodes or of the events.
        by: The tensor that has the class. It must be integer or boolean, and belong to the events or to the
            same nodes.
        collection: With several collections, the one to draw. The default is the first.
        bins: The number of bins.
        weighted: Count each event by its tensor `weight`, as the loss does.
    """
    sampler = SplitSampler(data, split)
    collection = _chosen_collection(sampler, collection)
    # `by` is "y" by default, so data that lack a `y` are no error.
    for name in (tensor, None if by == "y" else by):
        if name:
            _check_tensor(sampler, collection, name)
    # From here on, `collection` says what the rows are: its nodes, or with `None` the events.
    if tensor in sampler.empty_tensors(None):
        collection = None
    if weighted:
        _check_weights(sampler, collection, tensor)
    by = _class_tensor(sampler, collection, tensor, by)

    rows = _sample_rows(sampler, collection, tensor, by, weighted)
    class_sizes = ClassCounts.of(rows.classes).totals()
    largest_first = sorted(class_sizes, key=lambda label: -class_sizes[label])
    shown_classes = sorted(largest_first[:_MOST_CLASSES])
    titles = sampler.column_titles(collection, tensor)

    figure, panels = new_grid(rows.table.shape[1])
    for ax, title, values in zip(panels, titles, rows.table.T, strict=False):
        is_finite = np.isfinite(values)
        bin_edges = _bin_edges(values[is_finite].astype(np.float64), bins)
        for label in shown_classes:
            in_class = is_finite & (rows.classes == label)
            density = _density(values[in_class], rows.weights[in_class], bin_edges)
            ax.stairs(density, bin_edges, label=f"{by} = {label}")
        ax.set_xlabel(title, parse_math=False)
    if by is not None and len(shown_classes) > 0:
        handles, labels = panels[0].get_legend_handles_labels()
        legend = figure.legend(handles, labels, loc="outside right upper")
        plt.setp(legend.get_texts(), parse_math=False)

    notes = [f"{tensor} in {split}"]
    if sampler.is_standardized(collection, tensor):
        notes.append("standardised")
    if weighted:
        notes.append("weighted")
    if len(panels) < len(titles):
        notes.append(f"{len(panels)} of {len(titles)} columns")
    if len(shown_classes) < len(class_sizes):
        notes.append(f"{len(shown_classes)} of {len(class_sizes)} classes")
    figure.suptitle(", ".join(notes), parse_math=False)
    return figure


def _chosen_collection(sampler: SplitSampler, collection: str | None) -> str | None:
    """The collection that was asked for, or else the first. It is `None` if there are no nodes."""
    known = sampler.recipe.nodes
    if collection is None:
        return next(iter(known), None)
    if collection not in known:
        raise ValueError(f'there is no collection "{collection}". {did_you_mean(collection, known)}')
    return collection


def _check_tensor(sampler: SplitSampler, collection: str | None, name: str) -> None:
    known = sampler.empty_tensors(collection)
    if name not in known:
        raise ValueError(f'there is no tensor "{name}". {did_you_mean(name, known)}')


def _check_weights(sampler: SplitSampler, collection: str | None, tensor: str) -> None:
    """Raises unless each row of `tensor` has a weight, of its own or from its event."""
    if sampler.recipe.weighting is None and "weight" not in sampler.recipe.event:
        raise ValueError('weighted=True needs the event tensor "weight". Set reweight, or add it to event.')
    if sampler.reweighted_collection not in (None, collection):
        raise ValueError(
            f"weighted=True needs a weight for each row of {tensor}, but reweight gives one to other nodes."
        )


def _class_tensor(sampler: SplitSampler, collection: str | None, tensor: str, by: str | None) -> str | None:
    """`by`, if it gives each row of `tensor` a class. If the default `"y"` does not, there are no classes."""
    if by is None:
        return None
    labels = sampler.empty_tensors(collection).get(by)
    if labels is not None and labels.dtype.kind != "f" and labels.ndim == 1:
        return by
    if by == "y":
        return None
    raise ValueError(f'by="{by}" must have one integer or boolean for each row of {tensor}')


def _sample_rows(
    sampler: SplitSampler, collection: str | None, tensor: str, by: str | None, weighted: bool
) -> _FeatureRows:
    """A sample of the rows of `tensor`. Their weights also make up for the events that were not sampled."""

    def rows_of(tensors: Mapping[str, Array]) -> _FeatureRows:
        values = tensors[tensor]
        num_rows = len(values)
        table = values.reshape(num_rows, math.prod(values.shape[1:]))
        return _FeatureRows(
            table=table[:, :_MOST_PANELS].copy(),  # A view would keep all the columns in memory.
            classes=np.zeros(num_rows, np.int64) if by is None else tensors[by],
            weights=tensors["weight"].ravel() if weighted else np.ones(num_rows),
        )

    needed = [tensor, "weight"] if by is None else [tensor, "weight", by]
    chunks = sampler.sample_tensors(collection, needed, rows_of)
    return _FeatureRows(
        table=np.concatenate([rows.table for rows, _ in chunks]),
        classes=np.concatenate([rows.classes for rows, _ in chunks]),
        weights=np.concatenate([rows.weights.astype(np.float64) * scale for rows, scale in chunks]),
    )


def _bin_edges(values: Array, bins: int) -> Array:
    """A bin for each of a few whole numbers, or else `bins` over the whole range."""
    if len(values) > 0 and np.ptp(values) < bins and np.array_equal(values, values.round()):
        return np.arange(values.min() - 0.5, values.max() + 1)
    return np.histogram_bin_edges(values, bins)


def _density(values: Array, weights: Array, bin_edges: Array) -> Array:
    """The heights of a histogram with an area of 1, unless its weights add up to 0."""
    heights, _ = np.histogram(values, bin_edges, weights=weights)
    density: Array = heights / np.diff(bin_edges)
    total = heights.sum()
    return density if total == 0 else density / total


def sizes(
    data: EventDataModule, split: str = "train", *, collection: str | None = None, ax: Axes | None = None
) -> Figure:
    """Draws a histogram of the number of nodes in an event, after the cuts. Returns the figure.

    The number of events is on a logarithmic scale. If the nodes have a limit, it marks that, and says how
    much the limit drops.

    Args:
        data: An `EventDataModule`.
        split: The split to take a sample of.
        collection: With several collections, the one to draw. The default is the first.
        ax: The matplotlib axes to draw in. By default, a new figure is made.
    """
    sampler = SplitSampler(data, split)
    collection = _chosen_collection(sampler, collection)
    if collection is None:
        raise ValueError("the data module has no nodes")
    counts, weights = sampler.sample_node_counts(collection)
    bin_width = int(counts.max()) // _MOST_SIZE_BINS + 1
    bin_edges = np.arange(0, counts.max() + bin_width + 1, bin_width) - 0.5
    heights, _ = np.histogram(counts, bin_edges, weights=weights)

    if ax is None:
        ax = new_axes()
    ax.stairs(heights, bin_edges, fill=True)
    ax.set(ylabel="events", yscale="log", title=split)
    ax.set_xlabel(f"{collection} per event", parse_math=False)
    limit = sampler.recipe.nodes[collection].limit
    if limit is not None:
        _mark_limit(ax, limit, counts, weights)
    return figure_of(ax)


def _mark_limit(ax: Axes, limit: int, counts: Array, weights: Array) -> None:
    """Draws a line at `limit`, and says what it loses of events with those node counts and weights."""
    share_of_events = np.average(counts > limit, weights=weights)
    lost_nodes = np.maximum(counts - limit, 0) @ weights
    all_nodes = counts @ weights
    share_of_nodes = lost_nodes / max(all_nodes, 1)
    label = f"limit {limit}: cuts {share_of_events:.1%} of events short, loses {share_of_nodes:.1%} of nodes"
    ax.axvline(limit + 0.5, color="C3", label=label)
    ax.legend(loc="lower left", framealpha=0.95)
