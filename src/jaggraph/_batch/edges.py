"""Adds edges to a batch of either kind, on whatever device it is."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaggraph._batch.graphs import edge_offsets, set_edges
from jaggraph._batch.view import BatchView, DenseView
from jaggraph._errors import DataError
from jaggraph._neighbors import (
    BadEvent,
    Connections,
    connect,
    connect_periodic,
    edge_attributes,
    symmetrize,
    upload,
)
from jaggraph._offsets import Array
from jaggraph._prepare.edges import EdgeValues
from jaggraph._prepare.flat import EdgePart, Flat
from jaggraph._settings.recipe import Relation

Passing = Callable[[Array, Array | None, Array | None], Array]  # as `EdgeValues.passing`


class RealNodes(NamedTuple):
    """Where a collection's real nodes are. It is on the host, so that building edges waits for no device.

    Attributes:
        offsets: Of the events, `[B + 1]`.
        slots: In a dense batch, each real node's position in the flattened `[B * L]`.
    """

    offsets: Array
    slots: Array | None


class Points(NamedTuple):
    """The positions of a collection's real nodes, `[N, D]`, and the offsets of its events."""

    pos: Tensor
    offsets: Array


def real_nodes(view: BatchView, relations: Iterable[Relation]) -> dict[str, RealNodes]:
    """For each collection that the relations join, from a batch that is still on the host."""
    nodes = {}
    for name in {end for relation in relations for end in relation.ends}:
        slots = np.flatnonzero(view.host_mask(name)) if isinstance(view, DenseView) else None
        nodes[name] = RealNodes(view.offsets(name), slots)
    return nodes


def add_stored_edges(batch: Any, relation: Relation, flat: Flat, values: EdgeValues) -> None:
    """Adds the edges that are stored in the file, with those of their tensors that do not need `pos`."""
    stored = flat.edges[EdgePart(relation.key, "edge")]
    node_offsets = [flat.nodes[end].offsets for end in relation.ends]
    first_nodes = np.stack([offsets[:-1] for offsets in node_offsets])
    index = first_nodes.repeat(np.diff(stored.offsets), axis=1) + stored.arrays["index"].T
    offsets = stored.offsets
    origins = np.arange(offsets[-1])  # which stored edge each edge is, or is the reverse of

    if relation.settings.undirected:
        carried = [array for name, array in stored.arrays.items() if name != "index"]
        index, offsets, origins = with_reverses(index, offsets, carried)

    def distances(index: Array) -> Array | None:
        if not relation.reads_distance:
            return None
        sources, targets = (
            Points(torch.from_numpy(flat.nodes[end].arrays["pos"]), flat.nodes[end].offsets)
            for end in relation.ends
        )
        return _distances(index, relation, sources, targets)

    if relation.cut:
        kept = np.flatnonzero(values.passing(index, origins, distances(index)))
        index = index[:, kept]
        origins = origins[kept]
        offsets = kept.searchsorted(offsets)

    arrays = {"edge_index": np.ascontiguousarray(index), **values.tensors(index, origins, distances(index))}
    set_edges(batch, relation.key, _from_numpy(arrays), offsets, node_offsets)


def add_edges(
    view: BatchView,
    relation: Relation,
    nodes: dict[str, RealNodes],
    values: EdgeValues | None = None,
    cached: Connections | None = None,
) -> None:
    """Adds what depends on `pos`: the edges, unless they are stored, and their distances and deltas.

    Args:
        values: Computes the relation's expressions, if it has any.
        cached: The edges, if they were searched for before the shuffle.
    """
    if relation.index and not relation.geometry:
        return
    targets = _points(view, relation.target, nodes)
    sources = targets if relation.is_within_one_collection else _points(view, relation.source, nodes)

    # 1. The edges, with their geometry. If expressions need the distances, those are one more column of it.
    has_expressions = values is not None and not relation.index
    measures = has_expressions and relation.reads_distance
    geometry = [*relation.geometry, "distance"] if measures else relation.geometry
    keep = values.passing if values is not None and relation.cut else None
    if relation.index:
        stored = Connections(
            view.edges(relation.key)["edge_index"], edge_offsets(view.batch, relation.key), None
        )
        edges = _with_geometry(stored, relation, sources, targets, geometry)
    elif cached is not None:
        edges = _with_geometry(cached, relation, sources, targets, geometry)
    elif relation.settings.cell is None:
        edges = search(relation, sources, targets, keep, geometry)
    else:
        edges = _search_images(view, relation, sources, targets, keep, geometry)
    attr = edges.attr
    distances = None
    if measures and attr is not None:
        distances = attr[:, -1].numpy()
        attr = attr[:, :-1].contiguous() if relation.geometry else None

    # 2. Their tensors. Stored edges have those of their expressions already.
    tensors = {} if edges.shifts is None else {"edge_shift": edges.shifts}
    if values is not None and has_expressions:
        tensors |= _from_numpy(values.tensors(edges.index.numpy(), None, distances))
    elif "edge_attr" in relation.outputs:
        tensors["edge_attr"] = view.edges(relation.key)["edge_attr"]
    if attr is not None:
        if values is not None and "edge_attr" in tensors:
            tensors["edge_attr"] = _joined_attr(values, tensors["edge_attr"], attr)
        else:
            tensors["edge_attr"] = attr[:, 0] if relation.settings.attr == "distance" else attr

    # 3. Into the batch.
    if isinstance(view, DenseView):
        _set_neighbors(view, relation, nodes, edges.index, tensors)
    else:
        tensors = {"edge_index": edges.index, **tensors}
        set_edges(view.batch, relation.key, tensors, edges.ptr, [sources.offsets, targets.offsets])


def search(
    relation: Relation, sources: Points, targets: Points, keep: Passing | None, attr: list[str]
) -> Connections:
    """The edges of a relation that has no cell."""
    settings = relation.settings

    def passing(index: Array) -> Array:
        assert keep is not None
        distances = _distances(index, relation, sources, targets) if relation.reads_distance else None
        return keep(index, None, distances)

    with _naming(relation):
        return connect(
            targets.pos,
            targets.offsets,
            k=settings.k,
            radius=settings.radius,
            loop=settings.loop,
            undirected=settings.undirected,
            period=relation.periods,
            attr=attr,
            source=None if relation.is_within_one_collection else sources,
            keep=None if keep is None else passing,
        )


def _search_images(
    view: BatchView,
    relation: Relation,
    sources: Points,
    targets: Points,
    keep: Passing | None,
    attr: list[str],
) -> Connections:
    """The edges in the batch's own `cell`, which `augment` may have changed."""
    settings = relation.settings
    assert settings.radius is not None
    with _naming(relation):
        try:
            return connect_periodic(
                targets.pos,
                targets.offsets,
                cell=view.batch["cell"],
                pbc=view.batch["pbc"],
                radius=settings.radius,
                k=settings.k,
                loop=settings.loop,
                undirected=settings.undirected,
                attr=attr,
                source=None if relation.is_within_one_collection else sources,
                keep=None if keep is None else lambda index, distances: keep(index, None, distances),
                keep_needs_distances=relation.reads_distance,
            )
        except BadEvent as error:
            entry = int(view.batch["entry"][error.event])
            raise DataError(f"{relation.argument}: entry {entry}: {error.reason}.") from None


def _with_geometry(
    edges: Connections, relation: Relation, sources: Points, targets: Points, attr: list[str]
) -> Connections:
    """Edges that are known already, with the distances and deltas that `attr` asks for."""
    return edges._replace(attr=_geometry(edges.index, relation, sources, targets, attr)) if attr else edges


def _distances(index: Array, relation: Relation, sources: Points, targets: Points) -> Array:
    edges = torch.from_numpy(np.array(index, order="C"))  # A search lends its block, which may be read-only.
    distances: Array = _geometry(edges, relation, sources, targets, ["distance"]).numpy()[:, 0]
    return distances


def _geometry(index: Tensor, relation: Relation, sources: Points, targets: Points, attr: list[str]) -> Tensor:
    source_pos = None if relation.is_within_one_collection else sources.pos
    with _naming(relation):
        return edge_attributes(index, targets.pos, source_pos, attr, relation.periods)


@contextmanager
def _naming(relation: Relation) -> Iterator[None]:
    """Puts the relation's argument before the message of a search."""
    try:
        yield
    except DataError:
        raise
    except ValueError as error:
        raise ValueError(f"{relation.argument}: {error}") from None


def _points(view: BatchView, name: str, nodes: dict[str, RealNodes]) -> Points:
    offsets, slots = nodes[name]
    pos = view.node_tensor(name, "pos")
    if slots is not None:
        pos = pos.flatten(0, 1).index_select(0, upload(slots, pos.device))
    elif view.node_mask(name) is not None:
        pos = pos[: offsets[-1]]
    return Points(pos, offsets)


def _from_numpy(arrays: dict[str, Array]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _joined_attr(values: EdgeValues, computed: Tensor, geometry: Tensor) -> Tensor:
    """`edge_attr`: the columns of the expressions and those of the geometry, in the order of `attr`."""
    relation = values.relation
    computed_widths = [
        values.program.width(expression) for expression in relation.outputs["edge_attr"].expressions
    ]
    # A distance is one column, and the deltas share the rest.
    delta_columns = geometry.shape[1] - relation.geometry.count("distance")
    delta_width = delta_columns // max(relation.geometry.count("delta"), 1)
    geometry_widths = [1 if name == "distance" else delta_width for name in relation.geometry]

    computed_parts = iter(computed.split(computed_widths, dim=1))
    geometry_parts = iter(geometry.split(geometry_widths, dim=1))
    parts = [next(geometry_parts if isinstance(column, str) else computed_parts) for column in relation.attr]
    return torch.cat(parts, dim=1)


def _set_neighbors(
    view: DenseView,
    relation: Relation,
    nodes: dict[str, RealNodes],
    index: Tensor,
    tensors: dict[str, Tensor],
) -> None:
    """Writes edges as `neighbors`, `[B, L, k]`: slots on the source's padded axis, or -1 for no edge.

    The edges' `tensors` become `[B, L, k, ...]`, with 0 for no edge.
    """
    k = relation.settings.k
    source_slots = nodes[relation.source].slots
    target_slots = nodes[relation.target].slots
    assert k is not None and source_slots is not None and target_slots is not None
    device = index.device
    neighbors, centres = index
    shape = (*view.node_mask(relation.target).shape, k)

    # Edges come grouped by centre. So an edge goes to its centre's row, as far in as it is into its group.
    first_edges = torch.searchsorted(centres, torch.arange(len(target_slots), device=device))
    positions = (upload(target_slots * k, device) - first_edges).index_select(0, centres)
    positions += torch.arange(len(centres), device=device)

    source_length = max(view.node_mask(relation.source).shape[1], 1)
    slots_in_event = upload(source_slots % source_length, device)
    table = torch.full(shape, -1, device=device)
    table.view(-1).index_copy_(0, positions, slots_in_event.index_select(0, neighbors))

    store = view.edges(relation.key)
    store["neighbors"] = table
    for name, tensor in tensors.items():
        padded = tensor.new_zeros(*shape, *tensor.shape[1:])
        padded.flatten(0, 2).index_copy_(0, positions, tensor)
        store[name] = padded


def with_reverses(index: Array, offsets: Array, values: Iterable[Array]) -> tuple[Array, Array, Array]:
    """Every edge of `index` `[2, E]`, and the reverse of each that has none of its own, grouped by centre.

    Returns the edges, their offsets, and the stored edge that each one is or is the reverse of. `values` has
    arrays `[E, ...]`. Opposite edges pair up one to one, those with equal values first. A loop is its own
    reverse.
    """
    both, new_offsets, origins = symmetrize(torch.from_numpy(index), offsets, origins=True)
    if np.bincount(origins.numpy(), minlength=index.shape[1]).all():  # It merged no edges.
        return both.numpy(), new_offsets, origins.numpy()

    pairs = np.sort(index, axis=0).T  # which are the same for an edge and its reverse
    is_forward = index[0] < index[1]
    unpaired = np.flatnonzero(index[0] != index[1])
    for keys in (_row_numbers([pairs, *values]), _row_numbers([pairs])):
        unpaired = unpaired[_unpaired(keys[unpaired], is_forward[unpaired])]

    edges = np.hstack([index, index[::-1, unpaired]])
    edge_origins = np.concatenate([np.arange(index.shape[1]), unpaired])
    by_centre = edges[1].argsort(stable=True)
    return edges[:, by_centre], offsets + unpaired.searchsorted(offsets), edge_origins[by_centre]


def _row_numbers(arrays: list[Array]) -> Array:
    """A number for each row, which is the same for rows that are the same in every array."""
    rows = np.hstack([np.ascontiguousarray(each.reshape(len(each), -1)).view(np.uint8) for each in arrays])
    return np.unique(rows.view(f"V{rows.shape[1]}").ravel(), return_inverse=True)[1]


def _unpaired(keys: Array, is_forward: Array) -> Array:
    """Which edges are left when those of one key pair up, in order, with those that go the other way."""
    groups = 2 * keys + is_forward
    opposite_groups = 2 * keys + ~is_forward
    order = groups.argsort(stable=True)
    sorted_groups = groups[order]
    place_in_group = order.argsort() - sorted_groups.searchsorted(groups)
    num_opposite = sorted_groups.searchsorted(opposite_groups, "right") - sorted_groups.searchsorted(
        opposite_groups
    )
    is_left: Array = place_in_group >= num_opposite
    return is_left
