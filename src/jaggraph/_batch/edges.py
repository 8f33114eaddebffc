"""Adds edges to a batch of either kind, on whatever device it is."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaggraph._batch.cached_edges import search, unpacked
from jaggraph._batch.graphs import edge_offsets, is_padded, real_offsets, set_edges
from jaggraph._batch.view import store_of
from jaggraph._errors import DataError
from jaggraph._neighbors import Connections, edge_attributes, periodic, symmetrize
from jaggraph._neighbors.cuts import Keep
from jaggraph._neighbors.lattice import BadEvent
from jaggraph._neighbors.transfer import upload
from jaggraph._offsets import Array, offsets_of
from jaggraph._prepare.edges import EdgeValues
from jaggraph._prepare.flat import Flat
from jaggraph._settings.public import periods
from jaggraph._settings.recipe import Recipe, Relation


class Layout(NamedTuple):
    """A collection's offsets, and in a dense batch its real nodes' places in `[B * L]`. Both on the host."""

    offsets: Array
    slots: Array | None


def layouts(batch: Any, recipe: Recipe, relations: Iterable[Relation]) -> dict[str, Layout]:
    """What building edges must know on the host, from a batch that is still there."""
    found = {}
    for name in {end for relation in relations for end in (relation.source, relation.target)}:
        store = store_of(batch, recipe, name)
        if recipe.pads:
            mask = store["mask"].numpy(force=True)
            found[name] = Layout(offsets_of(mask.sum(axis=1)), np.flatnonzero(mask))
        else:
            found[name] = Layout(real_offsets(batch, store["ptr"]), None)
    return found


def has_edges(batch: Any, recipe: Recipe, relation: Relation) -> bool:
    if recipe.pads:
        return dense_name("neighbors", relation) in store_of(batch, recipe, relation.target)
    if recipe.named:
        return relation.key in batch.edge_types and "edge_index" in batch[relation.key]
    return "edge_index" in batch


def add_stored_edges(batch: Any, recipe: Recipe, relation: Relation, flat: Flat, values: EdgeValues) -> None:
    """The edges that are stored in the file, with every tensor of theirs that does not depend on `pos`."""
    stored, ends = flat.edges[*relation.key, "edge"], [flat.nodes[end].offsets for end in relation.key[::2]]
    shifts = np.stack([end[:-1] for end in ends]).repeat(np.diff(stored.offsets), axis=1)
    index, offsets = shifts + stored.arrays["index"].T, stored.offsets
    origins = np.arange(offsets[-1])  # which stored edge each edge is, or is the reverse of
    if relation.settings.undirected:
        own = (array for name, array in stored.arrays.items() if name != "index")
        index, offsets, origins = with_reverses(index, offsets, own)
    if relation.cut:
        kept = np.flatnonzero(values.passing(index, origins))
        index, origins, offsets = index[:, kept], origins[kept], kept.searchsorted(offsets)
    tensors = _from_numpy({"edge_index": np.ascontiguousarray(index), **values.tensors(index, origins)})
    set_edges(batch, relation.key if recipe.named else None, tensors, offsets, ends)


def add_edges(
    batch: Any,
    recipe: Recipe,
    relation: Relation,
    layout: dict[str, Layout],
    values: EdgeValues | None = None,
) -> None:
    """What depends on `pos`: the edges, unless they are stored, and their distances and deltas.

    A relation that has expressions needs `values`.
    """
    key = relation.key if recipe.named else None
    if relation.index and not relation.geometry:
        return
    ends = [layout[relation.source].offsets, layout[relation.target].offsets]
    known = values and unpacked(values.flat, relation)
    values = values if relation.cut or relation.outputs else None
    if relation.index:
        known = store_of(batch, recipe, key)["edge_index"], edge_offsets(batch, key)
    elif values:
        _check_nodes(values.flat, relation, ends)
    positions = {name: _positions(batch, recipe, name, layout) for name in {relation.source, relation.target}}
    pos = [positions[relation.source], positions[relation.target]]
    keep, tensors = values.passing if values and relation.cut else None, {}
    if known:
        found = Connections(*known, _geometry(relation, known[0], pos))
    elif relation.settings.cell is None:
        found = search(relation, pos, ends, keep, relation.geometry)
    else:
        found, tensors["edge_shift"] = _images(batch, relation, pos, ends, keep)
    if values and not relation.index:
        tensors |= _from_numpy(values.tensors(found.index.numpy()))
    elif "edge_attr" in relation.outputs:
        tensors = {"edge_attr": store_of(batch, recipe, key)["edge_attr"]}
    if found.attr is not None:
        computed = tensors.get("edge_attr")
        tensors["edge_attr"] = (
            _joined(values, computed, found.attr) if values and computed is not None else found.attr
        )
    if recipe.pads:
        _set_neighbors(batch, recipe, relation, layout, found.index, tensors)
    else:
        set_edges(batch, key, {"edge_index": found.index, **tensors}, found.ptr, ends)


def _images(
    batch: Any, relation: Relation, pos: list[Tensor], ends: list[Array], keep: Keep | None
) -> tuple[Connections, Tensor]:
    """The edges in the batch's own `cell`, which `augment` may have changed, and their shifts."""
    settings, source = relation.settings, None if relation.source == relation.target else (pos[0], ends[0])
    assert settings.radius is not None
    try:
        crystals = periodic.Crystals.of(pos[1], ends[1], batch["cell"], batch["pbc"], source)
        edges = periodic.find(
            crystals, settings.radius, pos[1].dtype, settings.k, settings.loop, settings.undirected
        )
    except BadEvent as error:
        raise DataError(
            f"{relation.argument}: entry {int(batch['entry'][error.event])}: {error.reason}."
        ) from None
    except ValueError as error:
        raise ValueError(f"{relation.argument}: {error}") from None
    if keep and len(edges.shifts):
        edges = edges.where(keep(edges.index))
    attr = crystals.attributes(edges, relation.geometry) if relation.geometry else None
    return Connections(torch.from_numpy(edges.index), edges.ptr, attr), torch.from_numpy(edges.shifts)


def _from_numpy(arrays: dict[str, Array]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _check_nodes(flat: Flat, relation: Relation, ends: list[Array]) -> None:
    """Raises unless the batch, whose ends have those offsets, still has the nodes of the flat."""
    for name, offsets in zip(relation.key[::2], ends, strict=True):
        if not np.array_equal(offsets, flat.nodes[name].offsets):
            raise ValueError(
                f"{relation.argument}: augment added or dropped nodes, so source and target no longer know "
                "their values. Drop nodes with Nodes.cut or limit."
            )


def _joined(values: EdgeValues, computed: Tensor, geometry: Tensor) -> Tensor:
    """`edge_attr`: the columns of the expressions and those of the geometry, in the order of `attr`."""
    relation, deltas = values.relation, values.relation.geometry.count("delta")
    widths = {"distance": 1, "delta": (geometry.shape[1] - len(relation.geometry) + deltas) // (deltas or 1)}
    own = iter(computed.split(list(map(values.program.width, relation.outputs["edge_attr"].expressions)), 1))
    other = iter(geometry.split([widths[name] for name in relation.geometry], 1))
    return torch.cat([next(other if isinstance(each, str) else own) for each in relation.attr], 1)


def _geometry(relation: Relation, index: Tensor, pos: list[Tensor]) -> Tensor | None:
    if not relation.geometry:
        return None
    source = None if relation.source == relation.target else pos[0]
    try:
        return edge_attributes(index, pos[1], source, relation.geometry, periods(relation.settings))
    except ValueError as error:
        raise ValueError(f"{relation.argument}: {error}") from None


def _positions(batch: Any, recipe: Recipe, name: str, layout: dict[str, Layout]) -> Tensor:
    pos: Tensor = store_of(batch, recipe, name)["pos"]
    if (slots := layout[name].slots) is None:
        return pos[: layout[name].offsets[-1]] if is_padded(batch) else pos
    if recipe.pads[name].channels_first and recipe.nodes[name].outputs["pos"].matrix:
        pos = pos.transpose(1, 2)
    return pos.flatten(0, 1).index_select(0, upload(slots, pos.device))


def dense_name(name: str, relation: Relation) -> str:
    return name if relation.source == relation.target else f"{name}_{relation.source}"


def _set_neighbors(
    batch: Any,
    recipe: Recipe,
    relation: Relation,
    layout: dict[str, Layout],
    index: Tensor,
    tensors: dict[str, Tensor],
) -> None:
    """`[B, L, k]` places in the source's padded axis. Where there is none, -1, and 0 in `tensors`."""
    store, device, k = store_of(batch, recipe, relation.target), index.device, relation.settings.k
    sources, targets = layout[relation.source].slots, layout[relation.target].slots
    assert k is not None and sources is not None and targets is not None
    shape, (neighbors, centres) = (*store["mask"].shape, k), index
    first = torch.searchsorted(centres, torch.arange(len(targets), device=device))
    # Edges come grouped by centre, so an edge's place is its centre's, plus how far it is into the group.
    places = (upload(targets * k, device) - first).index_select(0, centres)
    places += torch.arange(len(centres), device=device)
    length = max(store_of(batch, recipe, relation.source)["mask"].shape[1], 1)
    table = torch.full(shape, -1, device=device)
    table.view(-1).index_copy_(0, places, upload(sources % length, device).index_select(0, neighbors))
    store[dense_name("neighbors", relation)] = table
    for name, tensor in tensors.items():
        padded = tensor.new_zeros(*shape, *tensor.shape[1:])
        padded.flatten(0, 2).index_copy_(0, places, tensor)
        store[dense_name(name, relation)] = padded


def with_reverses(index: Array, offsets: Array, values: Iterable[Array]) -> tuple[Array, Array, Array]:
    """Every edge of `index` `[2, E]`, and the reverse of each that has none of its own, grouped by centre.

    Returns the edges, their offsets, and the stored edge that each one is or is the reverse of. `values` has
    arrays `[E, ...]`. Opposite edges pair up one to one, those with equal values first. A loop is its own
    reverse.
    """
    both, new_offsets, origins = symmetrize(torch.from_numpy(index), offsets, origins=True)
    if np.bincount(origins.numpy(), minlength=index.shape[1]).all():  # It merged no edges.
        return both.numpy(), new_offsets, origins.numpy()

    ends, forward = np.sort(index, axis=0).T, index[0] < index[1]
    lone = np.flatnonzero(index[0] != index[1])
    for keys in (_numbers([ends, *values]), _numbers([ends])):
        lone = lone[_unpaired(keys[lone], forward[lone])]
    edges = np.hstack([index, index[::-1, lone]])
    order = edges[1].argsort(stable=True)
    return edges[:, order], offsets + lone.searchsorted(offsets), np.r_[: index.shape[1], lone][order]


def _numbers(arrays: list[Array]) -> Array:
    """A number for each row, which is the same for rows that are the same in every array."""
    rows = np.hstack([np.ascontiguousarray(each.reshape(len(each), -1)).view(np.uint8) for each in arrays])
    return np.unique(rows.view(f"V{rows.shape[1]}").ravel(), return_inverse=True)[1]


def _unpaired(keys: Array, forward: Array) -> Array:
    """Which edges are left when those of one key pair up, in order, with those that go the other way."""
    groups, opposite = 2 * keys + forward, 2 * keys + ~forward
    order = groups.argsort(stable=True)
    ranked = groups[order]
    place_in_group = order.argsort() - ranked.searchsorted(groups)
    left: Array = place_in_group >= ranked.searchsorted(opposite, "right") - ranked.searchsorted(opposite)
    return left
