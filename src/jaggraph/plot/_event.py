"""Draws one event of a batch."""

from collections.abc import Mapping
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

from jaggraph import EventDataModule
from jaggraph.core import SOLE, did_you_mean
from jaggraph.plot._figures import figure_of, new_axes
from jaggraph.plot._slicing import Links, Tables, links_of_event, nodes_of_event, view_of

ColorBy = str | tuple[str, int]  # a tensor, or a tensor and one of its columns
PointsByCollection = dict[str, NDArray[Any]]  # where each collection's nodes are drawn, `[n, 2]`

_MARKERS = "o^sDv"  # one for each collection
# The markers shrink as an event has more nodes, so that together they cover this area, in square points.
_TOTAL_MARKER_AREA = 4000
_LEAST_MARKER_AREA = 3
_MOST_MARKER_AREA = 36
_OUTLINE_PER_AREA = 1 / 72  # the width of a marker's white outline, as a share of its area
_COLOR_LEVELS = 256  # the colours of a matplotlib colour map
_MOST_ID_TICKS = 10


def event(
    batch: Any,
    index: int = 0,
    *,
    axes: tuple[int, int] = (0, 1),
    color: ColorBy | None = None,
    edge_color: ColorBy | None = None,
    data: EventDataModule | None = None,
    channels_first: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draws one event of a batch, with its nodes as points and its edges as lines. Returns the figure.

    Args:
        batch: A graph batch, a padded batch, or a single event such as `loader.dataset[0]`.
        index: Which event of the batch to draw.
        axes: The numbers of the two columns of `pos` to draw. If there is no `pos`, they are columns of `x`.
        color: What to colour the nodes by: the name of a tensor, such as `"y"`, or one of its columns, such
            as `("x", 0)`.
        edge_color: The same for the edges, such as `"edge_label"`, or scores that you have added to the
            batch.
        data: The data module that made the batch. The axes are then labelled with its expressions.
        channels_first: Whether a padded batch is `[B, F, L]`. You need this only if the shapes do not show
            it.
        ax: The matplotlib axes to draw in. By default, a new figure is made.
    """
    view = view_of(batch, channels_first)
    if not -view.num_events <= index < view.num_events:
        raise ValueError(f"index={index}, but the batch has {view.num_events} events")
    index %= view.num_events

    nodes: dict[str, Tables] = {}
    for collection in view.collections:
        tables = nodes_of_event(view, collection, index)
        if "pos" in tables or "x" in tables:
            nodes[collection] = tables
    if not nodes:
        raise ValueError("the batch has no nodes with pos or x to draw")
    points = {collection: _points(tables, axes) for collection, tables in nodes.items()}
    relations = [key for key in view.relations if key.source in nodes and key.target in nodes]
    edges = [links_of_event(view, relation, index) for relation in relations]
    node_colors = _Colors("color", "node", color, list(nodes.values()), "viridis")
    edge_colors = _Colors("edge_color", "edge", edge_color, [links.tables for links in edges], "coolwarm")

    if ax is None:
        ax = new_axes()
    _draw_edges(ax, edges, points, edge_colors)
    _draw_nodes(ax, points, node_colors)
    _label_axes(ax, nodes, axes, data)
    node_colors.add_bar(ax)
    edge_colors.add_bar(ax)
    if len(nodes) > 1:
        plt.setp(ax.legend().get_texts(), parse_math=False)
    num_edges = sum(links.ends.shape[1] for links in edges)
    ax.set_title(f"entry {int(view.batch['entry'][index])}: {_count_nodes(points)} nodes, {num_edges} edges")
    return figure_of(ax)


def _drawn_tensor(tables: Tables) -> str:
    """The name of the tensor that says where a collection's nodes are drawn."""
    return "pos" if "pos" in tables else "x"


def _points(tables: Tables, axes: tuple[int, int]) -> NDArray[Any]:
    """Where a collection's nodes are drawn, `[n, 2]`. A single column is drawn against the node's number."""
    name = _drawn_tensor(tables)
    table = tables[name]
    num_nodes, width = table.shape
    if width == 1:
        return np.column_stack([table, np.arange(num_nodes)])
    if not all(column in range(width) for column in axes):
        raise ValueError(f"axes={axes}, but {name} has {width} columns, which are numbered from 0")
    return table[:, list(axes)]


def _count_nodes(points: PointsByCollection) -> int:
    return sum(map(len, points.values()))


def _draw_edges(ax: Axes, edges: list[Links], points: PointsByCollection, colors: "_Colors") -> None:
    for links, shades in zip(edges, colors.shades, strict=True):
        sources, targets = links.ends
        segments = np.stack([points[links.source][sources], points[links.target][targets]], axis=1)
        style: dict[str, Any]
        if shades is None:
            style = {"colors": "0.5", "linewidths": 0.6, "alpha": 0.5}  # grey
        else:
            style = {"array": shades, "linewidths": 1.0, **colors.scale}
        ax.add_collection(LineCollection(list(segments), zorder=1, **style))


def _draw_nodes(ax: Axes, points: PointsByCollection, colors: "_Colors") -> None:
    area_per_node = _TOTAL_MARKER_AREA / max(_count_nodes(points), 1)
    area = float(np.clip(area_per_node, _LEAST_MARKER_AREA, _MOST_MARKER_AREA))
    for collection, shades, marker in zip(points, colors.shades, cycle(_MARKERS)):
        horizontal, vertical = points[collection].T
        style = {} if shades is None else {"c": shades, **colors.scale}
        ax.scatter(
            horizontal,
            vertical,
            area,
            marker=marker,
            edgecolors="white",
            linewidths=area * _OUTLINE_PER_AREA,
            label=collection,
            **style,
        )


def _label_axes(
    ax: Axes, nodes: dict[str, Tables], axes: tuple[int, int], data: EventDataModule | None
) -> None:
    """Names each axis by what it shows. If that differs between collections, it is as in "eta / mu_eta"."""
    horizontal_names = []
    vertical_names = []
    for collection, tables in nodes.items():
        names = _column_names(tables, _settings_of(data, collection))
        if len(names) == 1:
            horizontal, vertical = names[0], "node"
        else:
            horizontal, vertical = [names[column] for column in axes]
        horizontal_names.append(horizontal)
        vertical_names.append(vertical)
    ax.xaxis.set_label_text(" / ".join(dict.fromkeys(horizontal_names)), parse_math=False)
    ax.yaxis.set_label_text(" / ".join(dict.fromkeys(vertical_names)), parse_math=False)


def _settings_of(data: EventDataModule | None, collection: str) -> Mapping[str, Any]:
    """A collection's part of the data module's argument `nodes`, or nothing if that is not known."""
    if data is None:
        return {}
    nodes: dict[str, Any] = data.hparams.get("nodes") or {}
    if collection in nodes:
        return dict(nodes[collection])
    return nodes if collection == SOLE else {}


def _column_names(tables: Tables, settings: Mapping[str, Any]) -> list[str]:
    """A name for each column of the tensor that is drawn: its expression, or else as in `pos[0]`."""
    tensor = _drawn_tensor(tables)
    width = tables[tensor].shape[1]
    expressions = settings.get(tensor) or tensor
    if isinstance(expressions, str):
        names = _numbered(expressions, width)
    elif len(expressions) == width:
        names = list(expressions)
    else:  # Some of the expressions give several columns.
        names = _numbered(tensor, width)
    if tensor == "x" and settings.get("standardize"):
        return [f"{name}, standardised" for name in names]
    return names


def _numbered(name: str, width: int) -> list[str]:
    if width == 1:
        return [name]
    return [f"{name}[{column}]" for column in range(width)]


class _Colors:
    """One colour scale for the nodes of all collections, or the edges of all relations.

    Args:
        argument: The argument of `event` that gave `by`, for errors.
        kind: "node" or "edge", for errors.
        by: What to colour by, if anything.
        groups: The tensors of each collection, or of each relation.
        cmap: The name of a colour map.

    Attributes:
        shades: For each of `groups`, the numbers to colour by, or `None` if it lacks the tensor.
        scale: The `cmap` and `norm` that turn those numbers into colours.
    """

    def __init__(self, argument: str, kind: str, by: ColorBy | None, groups: list[Tables], cmap: str) -> None:
        self.shades: list[NDArray[Any] | None] = [None] * len(groups)
        self.scale: dict[str, Any] = {"cmap": cmap, "norm": Normalize()}
        self._title: str | None = None
        self._are_integers = False
        self._ids: NDArray[Any] | None = None  # the distinct values, if the shades are ranks among them
        if by is None:
            return

        if isinstance(by, str):
            tensor, column = by, 0
            self._title = tensor
        else:
            tensor, column = by
            self._title = f"{tensor}[{column}]"
        _check_column(argument, kind, groups, tensor, column)
        self.shades = [tables[tensor][:, column] if tensor in tables else None for tables in groups]

        values = self._all_shades()
        self._are_integers = values.dtype.kind == "i"
        limit = _COLOR_LEVELS // 2
        if self._are_integers and ((values >= limit) | (values < -limit)).any():
            # Large integers that are close would share a colour.
            self._color_by_rank(np.unique(values))
        # Given an empty array, `autoscale` would leave the limits unset. The masked NaN prevents that.
        self.scale["norm"].autoscale(np.ma.masked_invalid(np.append(self._all_shades(), np.nan)))

    def _all_shades(self) -> NDArray[Any]:
        return np.concatenate([shades for shades in self.shades if shades is not None])

    def _color_by_rank(self, ids: NDArray[Any]) -> None:
        """Gives each of the sorted `ids` a colour of its own."""
        self._ids = ids
        self.shades = [None if shades is None else ids.searchsorted(shades) for shades in self.shades]
        rainbow = plt.get_cmap("turbo")(np.linspace(0.05, 0.95, 32))  # without its dark ends
        self.scale["cmap"] = LinearSegmentedColormap.from_list("ids", rainbow, max(len(ids), 2))

    def add_bar(self, ax: Axes) -> None:
        """Draws the scale beside `ax`, if anything is coloured by it."""
        if self._title is None:
            return
        ticks = MaxNLocator(integer=True, min_n_ticks=1) if self._are_integers else None
        bar = ax.figure.colorbar(ScalarMappable(**self.scale), ax=ax, ticks=ticks)
        bar.set_label(self._title, parse_math=False)
        if self._ids is not None:
            evenly_spaced = np.linspace(0, len(self._ids) - 1, _MOST_ID_TICKS)
            ranks = np.unique(evenly_spaced.round().astype(int))
            bar.set_ticks(ranks.tolist(), labels=[str(value) for value in self._ids[ranks]])


def _check_column(argument: str, kind: str, groups: list[Tables], tensor: str, column: int) -> None:
    """Raises unless some of `groups` have the tensor, and all of those have the column."""
    widths = [tables[tensor].shape[1] for tables in groups if tensor in tables]
    if not widths:
        known = dict.fromkeys(name for tables in groups for name in tables)
        raise ValueError(f'{argument}: there is no {kind} tensor "{tensor}". {did_you_mean(tensor, known)}')
    if not 0 <= column < min(widths):
        raise ValueError(f"{argument}: {tensor} has no column {column}")
