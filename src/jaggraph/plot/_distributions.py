"""Histograms of a sample that is spread over all of a split's files."""

import math
from collections.abc import Callable, Collection
from typing import TypeVar

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaggraph._datamodule import EventDataModule
from jaggraph._errors import DataError, did_you_mean
from jaggraph._offsets import Array
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.program import Fitted, Program
from jaggraph._splits.split import Split

R = TypeVar("R")
_SAMPLE_BYTES = 32 << 20
_MOST_PANELS = 36
_MOST_CLASSES = 10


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
    """A histogram of each column of a node or event `tensor`, as the model gets it, for each class.

    `by` names an integer or boolean tensor, of the events or of the same nodes. The first 36 columns and the
    ten largest classes are drawn, each with an area of 1. `collection` is by default the first. With
    `weighted`, each event counts by its tensor `weight`, as it does in the loss.
    """
    part = data._catalog.split(split)
    name, fitted = _collection(part, collection), data.statistics.fitted(0)
    blank = _tensors(part.program.with_positions(part.empty), name, True)
    for key in filter(None, (tensor, None if by == "y" else by)):
        if key not in blank:
            raise ValueError(f'there is no tensor "{key}". {did_you_mean(key, blank)}')
    if weighted and part.recipe.weighting is None and "weight" not in part.recipe.event:
        raise ValueError('weighted=True needs the event tensor "weight". Set reweight, or add it to event.')
    per_node = tensor not in part.empty.event
    if weighted and part.program.weighted_collection not in (None, name if per_node else None):
        raise ValueError(
            f"weighted=True needs a weight for each row of {tensor}, but reweight gives one to other nodes."
        )
    labels = _tensors(part.empty, name, per_node).get(by or "")
    if labels is None or labels.dtype.kind == "f" or labels.ndim > 1:
        if by not in (None, "y"):
            raise ValueError(f'by="{by}" must have one integer or boolean for each row of {tensor}')
        by = None

    def columns(flat: Flat) -> tuple[Array, Array, Array]:
        found = _tensors(part.program.with_positions(flat), name, per_node, (tensor, by, "weight"))
        table = found[tensor].reshape(len(found[tensor]), math.prod(found[tensor].shape[1:]))
        classes = found[by] if by else np.zeros(len(table), np.int64)
        return (
            table[:, :_MOST_PANELS].copy(),
            classes,
            found["weight"].ravel() if weighted else np.ones(len(table)),
        )

    parts = _sample(part, part.program, fitted, columns)
    table, classes = (np.concatenate([each[i] for each, _ in parts]) for i in range(2))
    weights = np.concatenate([each[2].astype(np.float64) * scale for each, scale in parts])
    present, counts = np.unique(classes, return_counts=True)
    shown = np.sort(present[np.argsort(-counts, kind="stable")[:_MOST_CLASSES]])
    titles = _titles(part, name if per_node else None, tensor)
    figure, panels = _grid(table.shape[1])
    for ax, title, values in zip(panels, titles, table.T, strict=False):
        known = np.isfinite(values)
        edges = _edges(values[known].astype(np.float64), bins)
        for label in shown:
            own = known & (classes == label)
            heights = np.histogram(values[own], edges, weights=weights[own])[0]
            ax.stairs(heights / np.diff(edges) / (heights.sum() or 1), edges, label=f"{by} = {label}")
        ax.set_xlabel(title, parse_math=False)
    if by and len(shown):
        legend = figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
        plt.setp(legend.get_texts(), parse_math=False)
    notes = [f"{tensor} in {split}"] + ["standardised"] * (
        (name if per_node else None, tensor) in fitted.scales
    )
    notes += ["weighted"] * weighted
    notes += [f"{len(panels)} of {len(titles)} columns"] * (len(panels) < len(titles))
    notes += [f"{len(shown)} of {len(present)} classes"] * (len(shown) < len(present))
    figure.suptitle(", ".join(notes), parse_math=False)
    return figure


def sizes(
    data: EventDataModule, split: str = "train", *, collection: str | None = None, ax: Axes | None = None
) -> Figure:
    """The nodes per event after the cuts, with the limit and what it loses. Events are on a log scale."""
    part = data._catalog.split(split)
    name = _collection(part, collection)
    if name is None:
        raise ValueError("the data module has no nodes")
    nodes = part.recipe.nodes[name]
    parts = _sample(
        part, part.program.counting([name]), Fitted(), lambda flat: np.diff(flat.nodes[name].offsets)
    )
    counts = np.concatenate([each for each, _ in parts])
    weights = np.repeat([scale for _, scale in parts], [len(each) for each, _ in parts])
    step = int(counts.max()) // 80 + 1
    edges = np.arange(0, counts.max() + step + 1, step) - 0.5
    ax = ax or plt.subplots(layout="constrained")[1]
    ax.stairs(np.histogram(counts, edges, weights=weights)[0], edges, fill=True)
    ax.set(ylabel="events", yscale="log", title=split)
    ax.set_xlabel(f"{name} per event", parse_math=False)
    if nodes.limit is not None:
        over = np.average(counts > nodes.limit, weights=weights)
        lost = np.maximum(counts - nodes.limit, 0) @ weights / max(counts @ weights, 1)
        label = f"limit {nodes.limit}: cuts {over:.1%} of events short, loses {lost:.1%} of nodes"
        ax.axvline(nodes.limit + 0.5, color="C3", label=label)
        ax.legend(loc="lower left", framealpha=0.95)
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def _collection(part: Split, name: str | None) -> str | None:
    if name is not None and name not in part.recipe.nodes:
        raise ValueError(f'there is no collection "{name}". {did_you_mean(name, part.recipe.nodes)}')
    return name or next(iter(part.recipe.nodes), None)


def _sample(
    part: Split, program: Program, fitted: Fitted, function: Callable[[Flat], R]
) -> list[tuple[R, float]]:
    parts = [each[:2] for each in part.sample("Sampling", program, function, fitted, budget=_SAMPLE_BYTES)]
    if not parts:
        raise DataError(f"{part.name}: no sampled event passes the cut.")
    return parts


def _tensors(
    flat: Flat, name: str | None, per_node: bool, wanted: Collection[str | None] | None = None
) -> dict[str, Array]:
    """The event tensors; or the collection's, beside the events' repeated for each node."""
    if name is None or not per_node:
        return flat.event
    counts = np.diff(flat.nodes[name].offsets)
    repeated = {key: a.repeat(counts, axis=0) for key, a in flat.event.items() if not wanted or key in wanted}
    return repeated | flat.nodes[name].arrays


def _titles(part: Split, name: str | None, tensor: str) -> list[str]:
    """The expression of each column."""
    outputs = part.recipe.nodes[name].outputs if name else part.recipe.event
    if tensor not in outputs:
        return [tensor]
    titles = []
    for expression in outputs[tensor].expressions:
        text, width = expression.text[:48], part.program.width(expression)
        titles += [text] if width == 1 else [f"{text} [{number}]" for number in range(width)]
    return titles


def _grid(count: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, 4 if count <= 20 else 6)
    rows = -(-count // columns)
    figure = plt.figure(figsize=(2.9 * columns + 1.2, 2.2 * rows + 0.4), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def _edges(values: Array, bins: int) -> Array:
    """A bin for each of a few whole numbers, or else `bins` over the whole range."""
    if len(values) and np.ptp(values) < bins and np.array_equal(values, values.round()):
        return np.arange(values.min() - 0.5, values.max() + 1)
    return np.histogram_bin_edges(values, bins)
