"""Adds edges to a batch of either kind, on whatever device it is."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaggraph._batch.graphs import set_edges
from jaggraph._extract.flat import Flat
from jaggraph._neighbors import Connections, connect, edge_attributes, symmetrize
from jaggraph._neighbors.transfer import upload
from jaggraph._read.column import Array, offsets_of
from jaggraph._spec.recipe import Recipe, Relation
from jaggraph._spec.settings import periods


class Layout(NamedTuple):
    """A collection's offsets, and in a dense batch its real nodes' places in `[B * L]`. Both on the host."""

    offsets: Array
    slots: Array | None


def _store(batch: Any, recipe: Recipe, name: Any) -> Any:
    return batch[name] if recipe.named else batch


def layouts(batch: Any, recipe: Recipe, relations: Iterable[Relation]) -> dict[str, Layout]:
    """What building edges must know on the host, from a batch that is still there."""
    found = {}
    for name in {end for relation in relations for end in (relation.source, relation.target)}:
        store = _store(batch, recipe, name)
        if recipe.pads:
            mask = store["mask"].numpy(force=True)
            found[name] = Layout(offsets_of(mask.sum(axis=1)), np.flatnonzero(mask))
        else:
            found[name] = Layout(store["ptr"].numpy(force=True), None)
    return found


def has_edges(batch: Any, recipe: Recipe, relation: Relation) -> bool:
    if recipe.pads:
        return _dense_name("neighbors", relation) in _store(batch, recipe, relation.target)
    return relation.key in batch.edge_types if recipe.named else "edge_index" in batch


def add_stored_edges(batch: Any, recipe: Recipe, flat: Flat) -> None:
    """The `edge_index` of each relation that is read from the file."""
    for relation in (relation for relation in recipe.relations if relation.index):
        links, ends = flat.links[relation.key], [flat.nodes[end].offsets for end in relation.key[::2]]
        shifts = np.stack([end[:-1] for end in ends]).repeat(np.diff(links.offsets), axis=1)
        index, offsets = torch.from_numpy(shifts + links.arrays["index"].T).contiguous(), links.offsets
        if relation.settings.undirected:
            index, offsets = symmetrize(index, offsets)
        set_edges(batch, relation.key if recipe.named else None, {"edge_index": index}, offsets, ends)


def add_edges(batch: Any, recipe: Recipe, relation: Relation, layout: dict[str, Layout]) -> None:
    """What depends on the positions: the edges, unless they are stored, and their attributes."""
    settings, key = relation.settings, relation.key if recipe.named else None
    if relation.index and not settings.attr:
        return
    ends = [layout[relation.source].offsets, layout[relation.target].offsets]
    pos = _positions(batch, recipe, relation.target, layout)
    source = (
        None if relation.source == relation.target else _positions(batch, recipe, relation.source, layout)
    )
    try:
        if relation.index:
            index = _store(batch, recipe, key)["edge_index"]
            offsets = _store(batch._slice_dict, recipe, key)["edge_index"].numpy()
            found = Connections(
                index, offsets, edge_attributes(index, pos, source, settings.attr, periods(settings))
            )
        else:
            found = connect(
                pos,
                ends[1],
                k=settings.k,
                radius=settings.radius,
                loop=settings.loop,
                undirected=settings.undirected,
                period=periods(settings),
                attr=settings.attr,
                source=None if source is None else (source, ends[0]),
            )
    except ValueError as error:
        raise ValueError(f"{relation.argument}: {error}") from None
    if recipe.pads:
        _set_neighbors(batch, recipe, relation, layout, found)
    else:
        attr = {} if found.attr is None else {"edge_attr": found.attr}
        set_edges(batch, key, {"edge_index": found.index, **attr}, found.ptr, ends)


def _positions(batch: Any, recipe: Recipe, name: str, layout: dict[str, Layout]) -> Tensor:
    pos: Tensor = _store(batch, recipe, name)["pos"]
    if (slots := layout[name].slots) is None:
        return pos
    if recipe.pads[name].channels_first and recipe.nodes[name].outputs["pos"].matrix:
        pos = pos.transpose(1, 2)
    return pos.flatten(0, 1).index_select(0, upload(slots, pos.device))


def _dense_name(name: str, relation: Relation) -> str:
    return name if relation.source == relation.target else f"{name}_{relation.source}"


def _set_neighbors(
    batch: Any, recipe: Recipe, relation: Relation, layout: dict[str, Layout], found: Connections
) -> None:
    """`[B, L, k]` places in the source's padded axis, -1 where there is no neighbour."""
    store, device, k = _store(batch, recipe, relation.target), found.index.device, relation.settings.k
    sources, targets = layout[relation.source].slots, layout[relation.target].slots
    assert k is not None and sources is not None and targets is not None
    shape, (neighbors, centres) = (*store["mask"].shape, k), found.index
    first = torch.searchsorted(centres, torch.arange(len(targets), device=device))
    # Edges come grouped by centre, so an edge's place is its centre's, plus how far it is into the group.
    places = (upload(targets * k, device) - first).index_select(0, centres)
    places += torch.arange(len(centres), device=device)
    length = max(_store(batch, recipe, relation.source)["mask"].shape[1], 1)
    table = torch.full(shape, -1, device=device)
    table.view(-1).index_copy_(0, places, upload(sources % length, device).index_select(0, neighbors))
    store[_dense_name("neighbors", relation)] = table
    if found.attr is not None:
        attr = found.attr.new_zeros(*shape, found.attr.shape[1])
        attr.flatten(0, 2).index_copy_(0, places, found.attr)
        store[_dense_name("edge_attr", relation)] = attr
