"""Adds edges to a batch of either kind, on whatever device it is."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaggraph._batch.dense_edges import EdgeBlock, RealNodes, all_pairs, set_adjacency, set_neighbors
from jaggraph._batch.graphs import edge_offsets, set_edges
from jaggraph._batch.view import BatchView, DenseView
from jaggraph._errors import DataError
from jaggraph._neighbors import BadEvent, Connections, connect, connect_periodic, edge_attributes, upload
from jaggraph._offsets import Array
from jaggraph._prepare.edges import EdgeValues
from jaggraph._prepare.flat import Flat
from jaggraph._settings.recipe import Relation

Passing = Callable[[Array, Array | None, Array | None], Array]  # as `EdgeValues.passing`


class Points(NamedTuple):
    """The positions of a collection's real nodes, `[N, D]`, and the offsets of its events."""

    pos: Tensor
    offsets: Array


class KnownEdges(NamedTuple):
    """Edges that need no search, being stored in the file or cached; and the `tensors` that they have."""

    edges: Connections
    tensors: dict[str, Tensor]


def real_nodes(view: BatchView, relations: Iterable[Relation]) -> dict[str, RealNodes]:
    """For each collection that the relations join, from a batch that is still on the host."""
    nodes = {}
    for name in {end for relation in relations for end in relation.ends}:
        slots = np.flatnonzero(view.host_mask(name)) if isinstance(view, DenseView) else None
        nodes[name] = RealNodes(view.offsets(name), slots)
    return nodes


def add_edges(
    view: BatchView,
    relation: Relation,
    nodes: dict[str, RealNodes],
    values: EdgeValues | None = None,
    known: KnownEdges | None = None,
) -> None:
    """Adds a relation's edges and their tensors. Stored edges that a graph has already get their geometry.

    Args:
        values: Computes the relation's expressions, if it has any.
    """
    if relation.index and not view.is_dense:
        if not relation.geometry:
            return
        known = _stored_in_graph(view, relation)

    maker = _EdgeMaker(view, relation, nodes, values, known)
    if not isinstance(view, DenseView):
        edges = maker.edges()
        tensors = {"edge_index": edges.index, **maker.tensors(edges)}
        set_edges(view.batch, relation.key, tensors, edges.ptr, [nodes[end].offsets for end in relation.ends])
    elif relation.dense_name == "neighbors":
        edges = maker.edges()
        set_neighbors(view, relation, nodes, EdgeBlock(edges.index, maker.tensors(edges)))
    else:
        blocks = (EdgeBlock(edges.index, maker.tensors(edges)) for edges in maker.blocks())
        set_adjacency(view, relation, nodes, blocks)


def _stored_in_graph(view: BatchView, relation: Relation) -> KnownEdges:
    store = view.edges(relation.key)
    edges = Connections(store["edge_index"], edge_offsets(view.batch, relation.key), None)
    return KnownEdges(edges, {"edge_attr": store["edge_attr"]} if "edge_attr" in relation.outputs else {})


class _EdgeMaker:
    """Finds one relation's edges in one batch, and computes their tensors. It takes what `add_edges` does."""

    def __init__(
        self,
        view: BatchView,
        relation: Relation,
        nodes: dict[str, RealNodes],
        values: EdgeValues | None,
        known: KnownEdges | None,
    ) -> None:
        self._view = view
        self._relation = relation
        self._values = values
        self._known = known
        self._sources, self._targets = _points_in_batch(view, relation, nodes)
        self._keep = values.passing if values is not None and relation.cut else None

        # Stored edges have the tensors of their expressions already. If those of others need the distances,
        # that is one more column of the geometry.
        self._measures = values is not None and not relation.index and relation.reads_distance
        self._geometry = [*relation.geometry, "distance"] if self._measures else relation.geometry

    def edges(self) -> Connections:
        """All the edges, with their geometry."""
        relation = self._relation
        if self._known is not None:
            return self._with_geometry(self._known.edges)
        if relation.settings.cell is None:
            return search(relation, self._sources, self._targets, self._keep, self._geometry)
        return _search_images(self._view, relation, self._sources, self._targets, self._keep, self._geometry)

    def blocks(self) -> Iterator[Connections]:
        """The same edges in any order. All pairs come a few at a time, so that no list of them all exists."""
        relation = self._relation
        if self._known is not None or not relation.joins_all_pairs or not self._targets.pos.is_cpu:
            yield self.edges()
            return
        without_loops = relation.is_within_one_collection and not relation.settings.loop
        for index in all_pairs(self._sources.offsets, self._targets.offsets, without_loops):
            if self._keep is not None:
                index = index.compress(_passing(index, relation, self._sources, self._targets, self._keep), 1)
            offsets = index[1].searchsorted(self._targets.offsets)
            yield self._with_geometry(Connections(torch.from_numpy(index), offsets, None))

    def _with_geometry(self, edges: Connections) -> Connections:
        if not self._geometry:
            return edges
        return edges._replace(
            attr=_geometry(edges.index, self._relation, self._sources, self._targets, self._geometry)
        )

    def tensors(self, edges: Connections) -> dict[str, Tensor]:
        """The tensors of some edges from `edges` or `blocks`."""
        relation = self._relation
        values = self._values
        attr = edges.attr
        distances = None
        if self._measures and attr is not None:
            distances = attr[:, -1].numpy()
            attr = attr[:, :-1].contiguous() if relation.geometry else None

        tensors = {} if edges.shifts is None else {"edge_shift": edges.shifts}
        if self._known is not None:
            tensors |= self._known.tensors
        if values is not None and relation.outputs and not relation.index:
            tensors |= from_numpy(values.tensors(edges.index.numpy(), None, distances))
        if attr is not None:
            if values is not None and "edge_attr" in tensors:
                tensors["edge_attr"] = _joined_attr(values, tensors["edge_attr"], attr)
            else:
                tensors["edge_attr"] = attr[:, 0] if relation.settings.attr == "distance" else attr
        return tensors


def search(
    relation: Relation, sources: Points, targets: Points, keep: Passing | None, attr: list[str]
) -> Connections:
    """The edges of a relation that has no cell."""
    settings = relation.settings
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
            keep=None if keep is None else lambda index: _passing(index, relation, sources, targets, keep),
        )


def _passing(index: Array, relation: Relation, sources: Points, targets: Points, keep: Passing) -> Array:
    distances = edge_lengths(index, relation, sources, targets) if relation.reads_distance else None
    return keep(index, None, distances)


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


def edge_lengths(index: Array, relation: Relation, sources: Points, targets: Points) -> Array:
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


def points_in(flat: Flat, relation: Relation) -> tuple[Points, Points]:
    """The sources and the targets in a flat."""

    def positions(name: str) -> Tensor | None:
        pos = flat.nodes[name].arrays.get("pos")
        # It is copied, since torch takes no array that is read-only.
        return None if pos is None else torch.from_numpy(pos.copy())

    offsets = {end: flat.nodes[end].offsets for end in relation.ends}
    return _points(relation, {end: positions(end) for end in offsets}, offsets, torch.device("cpu"))


def _points_in_batch(
    view: BatchView, relation: Relation, nodes: dict[str, RealNodes]
) -> tuple[Points, Points]:
    def positions(name: str) -> Tensor | None:
        if not relation.needs_pos and (view.is_dense or "pos" not in view.nodes(name)):
            return None
        offsets, slots = nodes[name]
        pos = view.node_tensor(name, "pos")
        if slots is not None:
            return pos.flatten(0, 1).index_select(0, upload(slots, pos.device))
        return pos if view.node_mask(name) is None else pos[: offsets[-1]]

    offsets = {end: nodes[end].offsets for end in relation.ends}
    device = view.nodes(relation.target)["mask" if view.is_dense else "batch"].device
    return _points(relation, {end: positions(end) for end in offsets}, offsets, device)


def _points(
    relation: Relation, positions: dict[str, Tensor | None], offsets: dict[str, Array], device: torch.device
) -> tuple[Points, Points]:
    """The sources and the targets, from the positions and the offsets of their collections.

    Edges that measure no distance may lack positions that can be compared. All nodes then lie at one point,
    where ties put a centre's neighbours in the order of the nodes.
    """
    given = {name: pos for name, pos in positions.items() if pos is not None}
    widths = {math.prod(pos.shape[1:]) for pos in given.values()}
    if not relation.needs_pos and (len(given) < len(positions) or len(widths) > 1):
        given = {name: torch.zeros(int(offsets[name][-1]), 1, device=device) for name in positions}
    sources, targets = (Points(given[end], offsets[end]) for end in relation.ends)
    return sources, targets


def from_numpy(arrays: dict[str, Array]) -> dict[str, Tensor]:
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
