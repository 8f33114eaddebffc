"""Draws one event of a batch."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from jaggraph._errors import did_you_mean
from jaggraph._read.column import Array

_Nodes = dict[str, dict[str, Array]]  # each collection's tensors, as `[n, width]`
_Edges = list[tuple[str, str, Array]]  # source, target and `[2, E]`
_SOLE = "nodes"


def event(
    batch: Any,
    index: int = 0,
    *,
    axes: tuple[int, int] = (0, 1),
    color: str | tuple[str, int] | None = None,
    channels_first: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Event `index` of a graph or dense batch, with its edges as straight lines.

    Args:
        axes: The two columns of `pos` to draw, or of `x` if there is no `pos`.
        color: A node tensor to colour by, such as `"y"`, or one of its columns, such as `("x", 0)`.
        channels_first: The layout of a dense batch. It is needed only if the shapes do not tell.
        ax: Where to draw. By default, a new figure.
    """
    size = len(batch["entry"])
    if not -size <= index < size:
        raise ValueError(f"index={index}, but the batch has {size} events")
    index %= size
    nodes, edges = (
        _dense(batch, index, channels_first) if isinstance(batch, Mapping) else _graph(batch[index])
    )
    places = {name: found for name, each in nodes.items() if (found := _place(each, axes)) is not None}
    if not places:
        raise ValueError("the batch has no nodes with pos or x to draw")
    shades = _shades({name: nodes[name] for name in places}, color)
    ax = ax or plt.subplots(layout="constrained")[1]
    for source, target, (first, second) in edges:
        if source in places and target in places:
            ends = np.stack([places[source][0][first], places[target][0][second]], axis=1)
            ax.add_collection(LineCollection(list(ends), colors="0.5", linewidths=0.6, alpha=0.5, zorder=1))
    norm, coloured = Normalize(), None
    norm.autoscale(np.ma.masked_invalid(np.concatenate([[np.nan], *shades.values()])))
    for (name, (points, labels)), marker in zip(places.items(), cycle("o^sDv")):
        shade: dict[str, Any] = {"c": shades[name], "norm": norm} if name in shades else {}
        dots = ax.scatter(*points.T, marker=marker, edgecolors="white", linewidths=0.5, label=name, **shade)
        coloured = dots if shade else coloured
        ax.set(xlabel=labels[0], ylabel=labels[1])
    if coloured is not None and color is not None:
        title = color if isinstance(color, str) else f"{color[0]}[{color[1]}]"
        ax.figure.colorbar(coloured, ax=ax).set_label(title, parse_math=False)
    if len(places) > 1:
        plt.setp(ax.legend().get_texts(), parse_math=False)
    counts = sum(len(points) for points, _ in places.values()), sum(each.shape[1] for *_, each in edges)
    ax.set_title(f"entry {int(batch['entry'][index])}: {counts[0]} nodes, {counts[1]} edges")
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def _table(tensor: torch.Tensor) -> Array:
    return tensor.detach().cpu().double().unsqueeze(-1).flatten(1).numpy()


def _graph(graph: Any) -> tuple[_Nodes, _Edges]:
    nodes = {
        store._key or _SOLE: {
            name: _table(value)
            for name, value in store.items()
            if isinstance(value, torch.Tensor) and len(value) == store.num_nodes
        }
        for store in graph.node_stores
    }
    stores = [store for store in graph.edge_stores if "edge_index" in store]
    return nodes, [(*(store._key or [_SOLE] * 3)[::2], store.edge_index.cpu().numpy()) for store in stores]


def _dense(batch: Mapping[str, Any], index: int, channels_first: bool | None) -> tuple[_Nodes, _Edges]:
    stores = {_SOLE: batch} if "mask" in batch else {k: v for k, v in batch.items() if isinstance(v, Mapping)}
    nodes: _Nodes = {name: {} for name in stores}
    edges: _Edges = []
    for name, store in stores.items():
        length, count = store["mask"].shape[1], int(store["lengths"][index])
        for key, tensor in store.items():
            own = tensor[index]
            if key.startswith("neighbors") and key.removeprefix("neighbors")[1:] in ("", *stores):
                centres, slots = (own >= 0).nonzero().T
                pairs = torch.stack([own[centres, slots], centres]).cpu().numpy()
                edges.append((key.removeprefix("neighbors")[1:] or name, name, pairs))
            elif own.ndim == 2 and own.shape[1] == length and (channels_first or len(own) != length):
                nodes[name][key] = _table(own.T[:count])
            elif (
                own.shape == (length, length)
                and channels_first is None
                and length > 1
                and key in ("pos", "x")
            ):
                raise ValueError(f"{key} is {length} by {length}. Pass channels_first=True or False.")
            elif own.shape[:1] == (length,):
                nodes[name][key] = _table(own[:count])
    return nodes, edges


def _place(tensors: dict[str, Array], axes: tuple[int, int]) -> tuple[Array, list[str]] | None:
    """`[n, 2]` points, and the names of the axes. A single coordinate is drawn against the node's number."""
    name = next((name for name in ("pos", "x") if name in tensors), None)
    if name is None:
        return None
    table = tensors[name]
    if table.shape[1] == 1:
        return np.column_stack([table, np.arange(len(table))]), [name, "node"]
    if not all(0 <= axis < table.shape[1] for axis in axes):
        raise ValueError(f"axes={axes}, but {name} has {table.shape[1]} columns")
    return table[:, list(axes)], [f"{name}[{axis}]" for axis in axes]


def _shades(nodes: _Nodes, color: str | tuple[str, int] | None) -> dict[str, Array]:
    if color is None:
        return {}
    key, column = (color, 0) if isinstance(color, str) else color
    tables = {name: tensors[key] for name, tensors in nodes.items() if key in tensors}
    if not tables:
        known = dict.fromkeys(name for tensors in nodes.values() for name in tensors)
        raise ValueError(f'color: there is no node tensor "{key}". {did_you_mean(key, known)}')
    if not all(0 <= column < table.shape[1] for table in tables.values()):
        raise ValueError(f"color: {key} has no column {column}")
    return {name: table[:, column] for name, table in tables.items()}
