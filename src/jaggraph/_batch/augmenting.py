"""Runs `augment`, and makes what counts nodes and events fit the batch that comes back.

A graph's `batch` and a dense batch's `mask` say where the nodes are. `ptr`, PyG's tables for `batch[i]`, and
`lengths` follow from them.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaggraph._batch import graphs
from jaggraph._batch.graphs import drop_node_tensor, set_nodes
from jaggraph._batch.view import batches_in, store_of
from jaggraph._offsets import Array, offsets_of
from jaggraph._prepare.flat import Flat, Key
from jaggraph._settings.recipe import Recipe


def augmented(batch: Any, augment: Callable[[Any], Any], recipe: Recipe, flat: Flat) -> Any:
    """What `augment` returns for `batch`, which was made from `flat`. It may hold several batches."""
    is_graph = bool(recipe.nodes) and not recipe.pads
    before = {name: nodes.offsets.copy() for name, nodes in flat.nodes.items()}
    order = NodeOrder(batch, recipe)
    if is_graph:
        graphs.tell_kinds(batch, flat.event, (name for each in recipe.relations for name in each.outputs))
    with _tensors_on_cpu():
        result = augment(batch)
    if result is None:
        raise ValueError("augment must return the batch")
    views = {id(view): view for view in batches_in(result, recipe)}
    for view in views.values():
        events = _count_events(view, recipe)
        _check_shapes(view, flat.event, (events,), "events")
        if is_graph:
            _fit_graph(view, recipe, flat, before, events)
        for name in recipe.pads:
            _fit_dense(
                store_of(view, recipe, name),
                recipe,
                name,
                flat.nodes[name].arrays,
                np.diff(before[name]),
                events,
            )
    order.check(list(views.values()))
    return result


def _tensors_on_cpu() -> AbstractContextManager[Any]:
    """Overrides `torch.set_default_device`, which holds in the caller's thread but not in a worker's."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def _count_events(batch: Any, recipe: Recipe) -> int:
    if "entry" in batch:
        return len(batch["entry"])
    first = store_of(batch, recipe, next(iter(recipe.nodes)))
    return len(first["mask"]) if recipe.pads else len(first["ptr"]) - 1


def _check_shapes(store: Any, names: Iterable[str], shape: tuple[int, ...], what: str) -> None:
    for name in names:
        if name in store and isinstance(store[name], Tensor) and store[name].shape[: len(shape)] != shape:
            counter = {"events": "entry", "nodes": "batch", "places": "mask", "edges": "edge_index"}[what]
            raise ValueError(
                f'augment returned "{name}" with the shape {list(store[name].shape)}, but "{counter}" has '
                f"{' x '.join(map(str, shape))} {what}. Add or drop {what} in all of their tensors alike. "
                "Give a tensor of another shape a new name."
            )


def _fit_dense(
    store: Any, recipe: Recipe, name: str, tensors: Iterable[str], before: Array, events: int
) -> None:
    if store["mask"].ndim != 2:
        raise ValueError(f'augment must keep "mask" as [events, length], not {list(store["mask"].shape)}')
    _check_shapes(store, ["mask"], (events,), "events")
    length = store["mask"].shape[1]
    for key in tensors:
        output = recipe.nodes[name].outputs.get(key)
        turned = recipe.pads[name].channels_first and output and output.matrix and key in store
        shape = (events, *store[key].shape[1:2], length) if turned else (events, length)
        _check_shapes(store, [key], shape, "places")
    lengths = np.count_nonzero(store["mask"].numpy(force=True), axis=1)
    if (
        "lengths" in store
        and np.array_equal(lengths, before)
        and not np.array_equal(store["lengths"], before)
    ):
        raise ValueError(
            'augment changed "lengths" but not "mask". Change "mask", and "lengths" will follow.'
        )
    store["lengths"] = torch.from_numpy(lengths)


def _fit_graph(batch: Any, recipe: Recipe, flat: Flat, before: dict[str, Array], events: int) -> None:
    offsets = {name: _offsets(store_of(batch, recipe, name), before[name], events) for name in recipe.nodes}
    graphs.copy_tables(batch)
    for name, nodes in flat.nodes.items():
        _check_shapes(store_of(batch, recipe, name), nodes.arrays, (int(offsets[name][-1]),), "nodes")
        graphs.set_nodes(batch, name if recipe.named else None, nodes.arrays, offsets[name])
    graphs.set_events(batch, events, flat.event)
    for key in batch.edge_types if recipe.named else [(name, "to", name) for name in offsets]:
        if key[0] in offsets and key[2] in offsets and "edge_index" in store_of(batch, recipe, key):
            _fit_edges(batch, recipe, flat, key, [offsets[key[0]], offsets[key[2]]])


def _offsets(store: Any, before: Array, events: int) -> Array:
    """The `ptr` that fits a collection's `batch`."""
    if "batch" not in store:
        raise ValueError('augment must keep "batch", which gives the event of each node.')
    owners = store["batch"].numpy(force=True)
    if (owners[1:] < owners[:-1]).any():
        raise ValueError(
            'augment returned a "batch" that is not sorted, but each event\'s nodes must stay together. End '
            "it with batch.subgraph(batch.batch.argsort(stable=True)), or do the like for each collection."
        )
    if len(owners) and not 0 <= owners[0] <= owners[-1] < events:
        raise ValueError(
            f'augment returned a "batch" that runs from {owners[0]} to {owners[-1]}, but "entry" has '
            f"{events} events. To choose or add events, use Batch.from_data_list with batch.to_data_list()."
        )
    offsets: Array = owners.searchsorted(np.arange(events + 1))
    if np.array_equal(offsets, before) and not np.array_equal(store["ptr"], before):
        raise ValueError('augment changed "ptr" but not "batch". Change "batch", and "ptr" will follow.')
    return offsets


def _fit_edges(batch: Any, recipe: Recipe, flat: Flat, key: Key, ends: list[Array]) -> None:
    """Groups the edges by event. They were stored in the file, or `augment` made them."""
    store = store_of(batch, recipe, key)
    index, events = store["edge_index"].numpy(force=True), len(ends[0]) - 1
    sources, targets = (end.searchsorted(row, "right") - 1 for end, row in zip(ends, index, strict=True))
    if ((sources != targets) | (targets < 0) | (targets >= events)).any():
        raise ValueError(
            'augment returned an "edge_index" that joins two events, or names a node that is not there. '
            "Drop or reorder nodes with batch.subgraph, which renumbers the edges."
        )
    stored = [each for each in recipe.relations if each.index and (each.key == key or not recipe.named)]
    names = {name for relation in stored for name in relation.outputs if name in store}
    _check_shapes(store, names, (index.shape[1],), "edges")
    added = set(store.keys()) - {"edge_index", "batch", "ptr", *flat.event, *flat.nodes[key[0]].arrays}
    names |= {name for name in added if isinstance(store[name], Tensor) and store.is_edge_attr(name)}
    tensors = {name: store[name] for name in ("edge_index", *sorted(names))}
    if (targets[1:] < targets[:-1]).any():
        order = torch.from_numpy(targets.argsort(stable=True))
        tensors = {
            name: each.index_select(batch.__cat_dim__(name, each), order) for name, each in tensors.items()
        }
    offsets = offsets_of(np.bincount(targets, minlength=events))
    graphs.set_edges(batch, key if recipe.named else None, tensors, offsets, ends)


_NUMBER = "jaggraph_node"


class NodeOrder:
    """Numbers the nodes of a batch, in a tensor that `check` takes out again.

    The numbers show what `subgraph` did, or code that treats all tensors alike. Nodes that were moved tensor
    by tensor show in their values.
    """

    def __init__(self, batch: Any, recipe: Recipe) -> None:
        self._recipe = recipe
        self._watched = {
            name: relation.argument
            for relation in recipe.relations
            if not relation.index and (relation.cut or relation.outputs)
            for name in (relation.source, relation.target)
        }
        self._before = {}
        for name in self._watched:
            store = store_of(batch, recipe, name)
            places = store["mask" if recipe.pads else "batch"]
            store[_NUMBER] = torch.arange(places.numel(), device="cpu").view(places.shape)
            if not recipe.pads:
                set_nodes(batch, name if recipe.named else None, [_NUMBER], store["ptr"].numpy().copy())
            self._before[name] = self._real(store, name, _NUMBER).copy(), self._hashes(store, name)

    def check(self, batches: list[Any]) -> None:
        """Raises unless each of the batches has the same nodes in the same order."""
        recipe, pairs = self._recipe, [(batch, name) for batch in batches for name in self._watched]
        for batch, name in pairs:
            if self._moved(store_of(batch, recipe, name), name):
                raise ValueError(
                    f"{self._watched[name]}: augment added or dropped nodes, or changed their order or that "
                    "of the events, so source and target no longer know their values. Choose nodes with "
                    "Nodes.cut, sort_by or limit, or change the batch in on_after_batch_transfer."
                )
        for batch, name in pairs:
            if recipe.pads:
                store_of(batch, recipe, name).pop(_NUMBER, None)
            else:
                drop_node_tensor(batch, name if recipe.named else None, _NUMBER)

    def _moved(self, store: Any, name: str) -> bool:
        numbers, hashes = self._before[name]
        places = store["mask" if self._recipe.pads else "batch"]
        # Code that cuts the padding short may leave the numbers as they are.
        numbered = _NUMBER in store and store[_NUMBER].shape == places.shape
        if numbered and not np.array_equal(self._real(store, name, _NUMBER), numbers):
            return True
        now = self._hashes(store, name)
        if len(now) != len(hashes):
            return True
        return not np.array_equal(now, hashes) and np.array_equal(np.sort(now), np.sort(hashes))

    def _real(self, store: Any, name: str, key: str) -> Array:
        """A tensor as `[N, ...]`, without padding."""
        values: Array = store[key].detach().double().numpy()
        if not self._recipe.pads:
            return values
        turned = key != _NUMBER and self._recipe.nodes[name].outputs[key].matrix
        values = values.swapaxes(1, 2) if turned and self._recipe.pads[name].channels_first else values
        real: Array = values[store["mask"].numpy().astype(bool)]
        return real

    def _hashes(self, store: Any, name: str) -> Array:
        """A number for each node that depends on all of its values."""
        count = int(store["mask"].count_nonzero()) if self._recipe.pads else len(store["batch"])
        hashes = np.zeros(count, np.uint64)
        for key in self._recipe.nodes[name].outputs:
            if count and isinstance(store.get(key), torch.Tensor):
                for column in self._real(store, name, key).reshape(count, -1).T.view(np.uint64):
                    hashes = (hashes ^ column ^ (column >> 32)) * np.uint64(0x9E3779B97F4A7C15)
        return hashes
