"""Runs `augment`, and makes what counts nodes and events fit the batch that comes back.

A graph's `batch` and a dense batch's `mask` say where the nodes are. `ptr`, PyG's tables for `batch[i]`, and
`lengths` follow from them.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaggraph._batch import graphs
from jaggraph._batch.each_graph import on_each_graph
from jaggraph._batch.view import BatchView, distinct_views, is_batch
from jaggraph._offsets import Array, offsets_of
from jaggraph._prepare.flat import Flat
from jaggraph._settings.recipe import Recipe, RelationKey
from jaggraph._settings.signatures import is_pyg_transform
from jaggraph._settings.user_functions import Function

# What a tensor's first axes count, and the tensor that says how many there are
_COUNTED_BY = {"events": "entry", "nodes": "batch", "places": "mask", "edges": "edge_index"}


def augmented(
    batch: Any, augment: Function, generator: torch.Generator | None, recipe: Recipe, flat: Flat
) -> Any:
    """What `augment` returns for `batch`, which was made from `flat`. It gets any `generator` too."""
    if not is_batch(batch, recipe):
        raise ValueError("of several functions in augment, only the last may return anything but the batch.")
    # They are copied, since `augment` may write to the batch.
    old_offsets = {name: BatchView.of(batch).offsets(name).copy() for name in recipe.nodes}
    if recipe.gives_graphs:
        edge_tensors = [name for relation in recipe.relations for name in relation.outputs]
        graphs.tell_kinds(batch, flat.event, edge_tensors)

    if is_pyg_transform(augment):
        result = on_each_graph(batch, [augment], "augment")
    elif generator is not None:
        result = augment(batch, generator)
    else:
        result = augment(batch)
    if result is None:
        raise ValueError("augment must return the batch")

    for view in distinct_views(result, recipe):
        num_events = _count_events(view)
        _check_shapes(view.batch, flat.event, (num_events,), "events")
        if recipe.gives_graphs:
            _fit_graph(view, recipe, flat, old_offsets, num_events)
        else:
            for name, nodes in flat.nodes.items():
                _fit_dense(view, recipe, name, nodes.arrays, np.diff(old_offsets[name]), num_events)
    return result


def _count_events(view: BatchView) -> int:
    """PyG's own count may be stale here, so this goes by the tensors."""
    if view.is_dense:
        return view.num_events
    if "entry" in view.batch:
        return len(view.batch["entry"])
    return len(view.nodes(view.collections[0])["ptr"]) - 1


def _check_shapes(store: Any, names: Iterable[str], shape: tuple[int, ...], what: str) -> None:
    """Raises unless those tensors begin with `shape`, which counts `what`."""
    for name in names:
        if name in store and isinstance(store[name], Tensor) and store[name].shape[: len(shape)] != shape:
            raise ValueError(
                f'augment returned "{name}" with the shape {list(store[name].shape)}, but '
                f'"{_COUNTED_BY[what]}" has {" x ".join(map(str, shape))} {what}. Add or drop {what} in all '
                "of their tensors alike. Give a tensor of another shape a new name."
            )


def _fit_dense(
    view: BatchView, recipe: Recipe, name: str, tensors: Iterable[str], old_lengths: Array, num_events: int
) -> None:
    """Checks a collection's tensors against its `mask`, and sets `lengths`."""
    store = view.nodes(name)
    mask = store["mask"]
    if mask.ndim != 2:
        raise ValueError(f'augment must keep "mask" as [events, length], not {list(mask.shape)}')
    _check_shapes(store, ["mask"], (num_events,), "events")
    for tensor in tensors:
        is_channels_first = (name, tensor) in recipe.channels_first and tensor in store
        channels = store[tensor].shape[1:2] if is_channels_first else ()
        _check_shapes(store, [tensor], (num_events, *channels, mask.shape[1]), "places")

    lengths = np.count_nonzero(mask.numpy(force=True), axis=1)
    changed_lengths = "lengths" in store and not np.array_equal(store["lengths"], old_lengths)
    if changed_lengths and np.array_equal(lengths, old_lengths):
        raise ValueError(
            'augment changed "lengths" but not "mask". Change "mask", and "lengths" will follow.'
        )
    store["lengths"] = torch.from_numpy(lengths)


def _fit_graph(
    view: BatchView, recipe: Recipe, flat: Flat, old_offsets: dict[str, Array], num_events: int
) -> None:
    """Checks the tensors against `batch`, and sets `ptr` and PyG's tables."""
    offsets = {name: _offsets(view.nodes(name), old_offsets[name], num_events) for name in recipe.nodes}
    graphs.copy_tables(view.batch)
    for name, nodes in flat.nodes.items():
        _check_shapes(view.nodes(name), nodes.arrays, (int(offsets[name][-1]),), "nodes")
        graphs.set_nodes(view.batch, name, nodes.arrays, offsets[name])
    graphs.set_events(view.batch, num_events, flat.event)
    graphs.set_augmented(view.batch)
    for key in view.relations:
        if key.source in offsets and key.target in offsets:
            _fit_edges(view, recipe, flat, key, [offsets[key.source], offsets[key.target]])


def _offsets(store: Any, old_offsets: Array, num_events: int) -> Array:
    """The `ptr` that fits a collection's `batch`."""
    if "batch" not in store:
        raise ValueError('augment must keep "batch", which gives the event of each node.')
    event_of_node = store["batch"].numpy(force=True)
    if (event_of_node[1:] < event_of_node[:-1]).any():
        raise ValueError(
            'augment returned a "batch" that is not sorted, but each event\'s nodes must stay together. End '
            "it with batch.subgraph(batch.batch.argsort(stable=True)), or do the like for each collection."
        )
    if len(event_of_node) and not 0 <= event_of_node[0] <= event_of_node[-1] < num_events:
        raise ValueError(
            f'augment returned a "batch" that runs from {event_of_node[0]} to {event_of_node[-1]}, but '
            f'"entry" has '
            f"{num_events} events. To choose or add events, use Batch.from_data_list with "
            f"batch.to_data_list()."
        )
    offsets: Array = event_of_node.searchsorted(np.arange(num_events + 1))
    if np.array_equal(offsets, old_offsets) and not np.array_equal(store["ptr"], old_offsets):
        raise ValueError('augment changed "ptr" but not "batch". Change "batch", and "ptr" will follow.')
    return offsets


def _fit_edges(
    view: BatchView, recipe: Recipe, flat: Flat, key: RelationKey, node_offsets: list[Array]
) -> None:
    """Groups the edges by event. They were stored in the file, or `augment` made them."""
    store = view.edges(key)
    index = store["edge_index"].numpy(force=True)
    num_events = len(node_offsets[0]) - 1
    source_events = node_offsets[0].searchsorted(index[0], "right") - 1
    events = node_offsets[1].searchsorted(index[1], "right") - 1
    if ((source_events != events) | (events < 0) | (events >= num_events)).any():
        raise ValueError(
            'augment returned an "edge_index" that joins two events, or names a node that is not there. '
            "Drop or reorder nodes with batch.subgraph, which renumbers the edges."
        )

    # The edges' tensors are those of the file, and any new ones that PyG takes for an edge's.
    names: set[str] = set()
    for relation in recipe.relations:
        if relation.index and (relation.key == key or not view.is_named):
            names.update(name for name in relation.outputs if name in store)
    _check_shapes(store, names, (index.shape[1],), "edges")
    others = set(store.keys()) - {"edge_index", "batch", "ptr", *flat.event, *flat.nodes[key.source].arrays}
    names.update(name for name in others if isinstance(store[name], Tensor) and store.is_edge_attr(name))

    tensors = {name: store[name] for name in ("edge_index", *sorted(names))}
    if (events[1:] < events[:-1]).any():
        order = torch.from_numpy(events.argsort(stable=True))
        for name, tensor in tensors.items():
            tensors[name] = tensor.index_select(view.batch.__cat_dim__(name, tensor), order)
    offsets = offsets_of(np.bincount(events, minlength=num_events))
    graphs.set_edges(view.batch, key, tensors, offsets, node_offsets)
