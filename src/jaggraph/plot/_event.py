"""Draws one event of a batch."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from jaggraph._datamodule import EventDataModule
from jaggraph._errors import did_you_mean
from jaggraph.plot._slicing import SOLE, Tables, event_of

Column = str | tuple[str, int]
_LEVELS = 256  # the colours of a matplotlib colour map


def event(
    batch: Any,
    index: int = 0,
    *,
    axes: tuple[int, int] = (0, 1),
    color: Column | None = None,
    edge_color: Column | None = None,
    data: EventDataModule | None = None,
    channels_first: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Event `index` of a graph or dense batch, with its edges as straight lines.

    Args:
        axes: The two columns of `pos` to draw, or of `x` if there is no `pos`.
        color: A node tensor to colour by, such as `"y"`, or one of its columns, such as `("x", 0)`.
        edge_color: The same for the edges, such as `"edge_label"` or scores that were added to the batch.
        data: The batch's data module. Its expressions then name the axes.
        channels_first: The layout of a dense batch. It is needed only if the shapes do not tell.
        ax: Where to draw. By default, a new figure.
    """
    size = len(batch["entry"])
    if not -size <= index < size:
        raise ValueError(f"index={index}, but the batch has {size} events")
    index %= size
    nodes, links = event_of(batch, index, channels_first)
    places = {name: found for name, each in nodes.items() if (found := _place(each, axes)) is not None}
    if not places:
        raise ValueError("the batch has no nodes with pos or x to draw")
    links = [each for each in links if each.source in places and each.target in places]
    node_colors = _Colors("color", "node", color, [nodes[name] for name in places], "viridis")
    edge_colors = _Colors("edge_color", "edge", edge_color, [each.tensors for each in links], "coolwarm")
    ax = ax or plt.subplots(layout="constrained")[1]
    for each, shade in zip(links, edge_colors.shades, strict=True):
        ends = np.stack([places[each.source][each.pairs[0]], places[each.target][each.pairs[1]]], axis=1)
        grey: dict[str, Any] = {"colors": "0.5", "linewidths": 0.6, "alpha": 0.5}
        style = grey if shade is None else {"array": shade, "linewidths": 1.0, **edge_colors.scale}
        ax.add_collection(LineCollection(list(ends), zorder=1, **style))
    counts = sum(map(len, places.values())), sum(each.pairs.shape[1] for each in links)
    area = float(np.clip(4000 / max(counts[0], 1), 3, 36))
    for (name, points), shade, marker in zip(places.items(), node_colors.shades, cycle("o^sDv")):
        style = {} if shade is None else {"c": shade, **node_colors.scale}
        ax.scatter(
            points[:, 0],
            points[:, 1],
            area,
            marker=marker,
            edgecolors="white",
            linewidths=area / 72,
            label=name,
            **style,
        )
    for axis, names in zip((ax.xaxis, ax.yaxis), _axis_names(nodes, places, axes, data), strict=True):
        axis.set_label_text(" / ".join(dict.fromkeys(names)), parse_math=False)
    node_colors.add_bar(ax)
    edge_colors.add_bar(ax)
    if len(places) > 1:
        plt.setp(ax.legend().get_texts(), parse_math=False)
    ax.set_title(f"entry {int(batch['entry'][index])}: {counts[0]} nodes, {counts[1]} edges")
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def _place(tensors: Tables, axes: tuple[int, int]) -> NDArray[Any] | None:
    """`[n, 2]` points. A single coordinate is drawn against the node's number."""
    name = next((name for name in ("pos", "x") if name in tensors), None)
    if name is None:
        return None
    table = tensors[name]
    if table.shape[1] == 1:
        return np.column_stack([table, np.arange(len(table))])
    if not all(0 <= axis < table.shape[1] for axis in axes):
        raise ValueError(f"axes={axes}, but {name} has {table.shape[1]} columns")
    return table[:, list(axes)]


def _axis_names(
    nodes: dict[str, Tables], drawn: Iterable[str], axes: tuple[int, int], data: EventDataModule | None
) -> Iterable[Sequence[str]]:
    """For each of the two axes, what it shows of each collection."""
    pairs, given = [], (data.hparams.get("nodes") if data else None) or {}
    for collection in drawn:
        settings = given.get(collection, given if collection == SOLE else {})
        name = "pos" if "pos" in nodes[collection] else "x"
        width, texts = nodes[collection][name].shape[1], settings.get(name) or name
        if isinstance(texts, str) or len(texts) != width:
            whole = texts if isinstance(texts, str) else name
            texts = [whole] if width == 1 else [f"{whole}[{column}]" for column in range(width)]
        if name == "x" and settings.get("standardize"):
            texts = [f"{text}, standardised" for text in texts]
        pairs.append([texts[0], "node"] if width == 1 else [texts[axis] for axis in axes])
    return zip(*pairs, strict=True)


class _Colors:
    """One colour scale for the nodes of all collections, or the edges of all relations.

    Attributes:
        shades: For each of `tables`, the numbers to colour by, or `None` if it lacks the tensor.
        scale: The `cmap` and `norm` that turn those numbers into colours.
    """

    def __init__(self, argument: str, kind: str, by: Column | None, tables: list[Tables], cmap: str) -> None:
        self._title = by if by is None or isinstance(by, str) else f"{by[0]}[{by[1]}]"
        self.shades: list[NDArray[Any] | None] = [None] * len(tables)
        self.scale: dict[str, Any] = {"cmap": cmap, "norm": Normalize()}
        self._ids: NDArray[Any] | None = None
        if by is None:
            return
        key, column = (by, 0) if isinstance(by, str) else by
        if not (having := [each[key] for each in tables if key in each]):
            known = dict.fromkeys(name for each in tables for name in each)
            raise ValueError(f'{argument}: there is no {kind} tensor "{key}". {did_you_mean(key, known)}')
        if not all(0 <= column < table.shape[1] for table in having):
            raise ValueError(f"{argument}: {key} has no column {column}")
        self.shades = [each[key][:, column] if key in each else None for each in tables]
        values = np.concatenate([table[:, column] for table in having])
        self._integers = values.dtype.kind == "i"
        if self._integers and ((values >= _LEVELS // 2) | (values < -_LEVELS // 2)).any():
            # Large integers that are close would share a colour, so each is coloured by its rank.
            self._ids, values = np.unique(values, return_inverse=True)
            self.shades = [None if each is None else self._ids.searchsorted(each) for each in self.shades]
            rainbow = plt.get_cmap("turbo")(np.linspace(0.05, 0.95, 32))
            self.scale["cmap"] = LinearSegmentedColormap.from_list("ids", rainbow, max(len(self._ids), 2))
        self.scale["norm"].autoscale(np.ma.masked_invalid(np.append(values, np.nan)))

    def add_bar(self, ax: Axes) -> None:
        if self._title is None:
            return
        ticks = MaxNLocator(integer=True, min_n_ticks=1) if self._integers else None
        bar = ax.figure.colorbar(ScalarMappable(**self.scale), ax=ax, ticks=ticks)
        bar.set_label(self._title, parse_math=False)
        if self._ids is not None:
            ranks = np.unique(np.linspace(0, len(self._ids) - 1, 10).round().astype(int))
            bar.set_ticks(ranks.tolist(), labels=[str(each) for each in self._ids[ranks]])
