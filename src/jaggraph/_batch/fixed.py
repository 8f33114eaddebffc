"""Graph batches for accelerators: padded to shapes that never change, or as offsets for attention.

Padding follows what is real. Its nodes make one more graph, and the graphs after that one are empty.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaggraph._batch import graphs
from jaggraph._batch.view import BatchView, GraphView
from jaggraph._neighbors import MOST_EDGES
from jaggraph._offsets import Array, ceil_div, lengths_of
from jaggraph._settings.public import LONGEST_AXIS
from jaggraph._settings.recipe import Recipe, Relation, RelationKey

MASKS = ("node_mask", "edge_mask", "event_mask")
# The fewest padding nodes. A padding edge joins two of them.
# If it had no length, its gradients would be NaN even under a mask.
_SPARE_NODES = 2
# A batch that is full of nodes may have no real edges, as when a radius is small. So that the padding edges
# can still be spread, there is one more padding node for this many nodes.
_NODES_PER_SPARE = 32

_FUNCTIONS = "augment or graph_transform"
_Owner = str | RelationKey | None  # a collection, a relation, or the events


class FixedShapes(NamedTuple):
    """The most events and nodes that a batch has before it is padded, and the most nodes in one event."""

    events: int
    nodes: int
    longest_event: int


def check_fixed_shapes(recipe: Recipe, node_budget: int) -> None:
    """Raises if the recipe's batches cannot have fixed shapes."""
    if node_budget > LONGEST_AXIS:
        raise ValueError(
            f"node_budget: fixed_shapes pads every batch to that many nodes, and the limit is "
            f"{LONGEST_AXIS:,}. Use a smaller budget."
        )
    if recipe.pads:
        raise ValueError("fixed_shapes is for graphs. For padded batches of one shape, give pad a length.")
    taken = set(recipe.event)
    for owner in [*recipe.nodes.values(), *recipe.relations]:
        taken.update(owner.outputs)  # type: ignore[attr-defined]
    if clashes := taken.intersection(MASKS):
        raise ValueError(f'fixed_shapes adds the tensor "{min(clashes)}". Give yours another name.')
    for relation in recipe.relations:
        if relation.index or not relation.settings.k:
            raise ValueError(
                f"{relation.argument}: fixed_shapes needs edges that are searched for with k, since that "
                "bounds their number."
            )
        edges = _most_edges(relation, node_budget + _spare_nodes(node_budget))
        if edges > MOST_EDGES:
            raise ValueError(
                f"{relation.argument}: fixed_shapes would pad every batch to {edges:,} edges, and the limit "
                f"is {MOST_EDGES:,}. Use a smaller k or node_budget."
            )


def pad_graph(
    view: BatchView,
    recipe: Recipe,
    shapes: FixedShapes,
    relations: list[Relation],
    weighted_collection: str | None,
) -> None:
    """Pads a batch on the CPU, which has the edges of those `relations`."""
    batch = view.batch
    num_events = batch.num_graphs
    padded_events = shapes.events + 1
    most_nodes = {}
    for name, limit in recipe.limits.items():
        most_nodes[name] = shapes.nodes if limit is None else min(shapes.nodes, limit * shapes.events)
        if num_events > shapes.events or len(view.nodes(name).batch) > most_nodes[name]:
            raise ValueError(f"{_FUNCTIONS} added more events or nodes than fixed_shapes has room for.")

    tensors_of = _tensors_by_owner(view, recipe, relations, weighted_collection)
    graphs.copy_tables(batch)

    for name in tensors_of[None]:
        filler = -1 if name in ("entry", "subentry") else 0
        batch[name] = _extended(batch[name], padded_events, filler)
    batch.event_mask = torch.from_numpy(np.arange(padded_events) < num_events)
    graphs.set_events(batch, padded_events, [*tensors_of[None], "event_mask"])
    graphs.set_real_events(batch, num_events)

    for name, length in _padded_nodes(recipe, most_nodes).items():
        store = view.nodes(name)
        num_nodes = len(store.batch)
        for tensor in tensors_of[name]:
            store[tensor] = _extended(store[tensor], length, 0)
        if "pos" in store:
            _writable(store.pos)[num_nodes + 1 :: 2] = _spacing(recipe)
        store.batch = _extended(store.batch, length, num_events)
        store.node_mask = torch.from_numpy(np.arange(length) < num_nodes)
        offsets = _with_padding(store.ptr.numpy(), padded_events, length)
        graphs.set_nodes(batch, name, [*tensors_of[name], "node_mask"], offsets)
        if graphs.is_augmented(batch):
            # In this batch or a later one, a function may give one event all the room that there is.
            graphs.set_max_seqlen(store, length)
        else:
            limit = recipe.limits[name] or length
            graphs.set_max_seqlen(store, min(shapes.longest_event, limit))

    for relation in relations:
        pad_edges(view, relation, tensors_of[relation.key])


def pad_edges(view: BatchView, relation: Relation, names: list[str]) -> None:
    """Pads `edge_index` and the tensors `names`, on any device. The nodes have been padded already."""
    batch = view.batch
    store = view.edges(relation.key)
    sources = graphs.host_ptr(batch, relation.source).numpy()
    targets = graphs.host_ptr(batch, relation.target).numpy()
    device = store.edge_index.device
    num_real = store.edge_index.shape[1]
    length = _most_edges(relation, int(targets[-1]))
    num_padding = length - num_real
    if num_padding < 0:
        raise ValueError(
            f"graph_transform added more edges than fixed_shapes has room for, which is {length:,}. In place "
            f"of ToUndirected or AddSelfLoops, set undirected or loop in {relation.argument}."
        )

    index = store.edge_index.new_empty(2, length)
    rows = _writable(index)
    rows[:, :num_real] = _writable(store.edge_index)
    numbers = np.arange(length) if index.is_cpu else torch.arange(length, device=device)

    # A padding edge goes from one padding node to the one before it. The edges are spread over those nodes,
    # since sums into one node would wait for each other, and could overflow in float16.
    first_source = int(sources[view.num_events])
    first_target = int(targets[view.num_events])
    spare_nodes = min(int(sources[-1]) - first_source, int(targets[-1]) - first_target)
    steps = numbers[:num_padding] * (spare_nodes - 1) // max(num_padding, 1)
    rows[0, num_real:] = first_source + steps + 1
    rows[1, num_real:] = first_target + steps

    tensors = {name: _extended(store[name], length, 1 if name == "edge_attr" else 0) for name in names}
    tensors["edge_index"] = index
    tensors["edge_mask"] = torch.as_tensor(numbers < num_real, device=device)
    offsets = _with_padding(graphs.edge_offsets(batch, relation.key), len(sources) - 1, length)
    graphs.set_edges(batch, relation.key, tensors, offsets, [sources, targets])


def _padded_nodes(recipe: Recipe, most_nodes: dict[str, int]) -> dict[str, int]:
    """Each collection's number of nodes with padding, from the most real nodes that it can have."""
    # The targets set the number of edges. The sources need as many spare nodes, for the sums of gradients.
    most_targets = max((most_nodes[relation.target] for relation in recipe.relations), default=0)
    with_edges = {name for relation in recipe.relations for name in relation.ends}
    padded = {}
    for name, count in most_nodes.items():
        spare = _spare_nodes(most_targets) if name in with_edges else _SPARE_NODES
        padded[name] = count + spare
    return padded


def _spare_nodes(most_targets: int) -> int:
    """So many padding nodes that at most `33 * k` padding edges end at one, and at most as many start there.

    With `undirected` it is twice that. For example, 64 targets get 4 spare nodes and so `68 * k` edges. Those
    are spread over 3 pairs of nodes, which is under `23 * k` for each.
    """
    return _SPARE_NODES + most_targets // _NODES_PER_SPARE


def _most_edges(relation: Relation, num_nodes: int) -> int:
    assert relation.settings.k is not None
    directions = 2 if relation.settings.undirected else 1
    return relation.settings.k * num_nodes * directions


def _tensors_by_owner(
    view: BatchView, recipe: Recipe, relations: list[Relation], weighted_collection: str | None
) -> dict[_Owner, list[str]]:
    """The names of the tensors that have a row for each node, edge or event of each owner.

    A tensor that a user's function added goes to the first owner in its store that has as many rows.
    """
    batch = view.batch
    if sum("edge_index" in store for store in batch.stores) > len(relations):
        raise ValueError(
            f"{_FUNCTIONS} added edges, whose number fixed_shapes cannot know. Use edges with k."
        )

    ours: dict[_Owner, set[str]] = {}  # the tensors that the recipe gives
    rows: dict[_Owner, int] = {}
    for name, nodes in recipe.nodes.items():
        ours[name] = set(nodes.outputs)
        rows[name] = len(view.nodes(name).batch)
    for relation in relations:
        ours[relation.key] = {"edge_attr", "edge_shift", *relation.outputs}
        rows[relation.key] = view.edges(relation.key).edge_index.shape[1]
    ours[None] = {*recipe.event, "entry", "subentry"}
    rows[None] = batch.num_graphs
    ours[weighted_collection].add("weight")

    def store_of(owner: _Owner) -> Any:
        if owner is None or not view.is_named:
            return batch.stores[0]
        return view.nodes(owner) if isinstance(owner, str) else view.edges(owner)

    tensors_of: dict[_Owner, list[str]] = {owner: [] for owner in ours}
    for store in batch.stores:
        owners = [owner for owner in ours if store_of(owner) is store]
        for name, tensor in store.items():
            if not isinstance(tensor, Tensor) or name in ("batch", "ptr", "edge_index"):
                continue
            fitting = [owner for owner in owners if tensor.shape[:1] == (rows[owner],)]
            if fitting:
                owner = next((owner for owner in fitting if name in ours[owner]), fitting[0])
                tensors_of[owner].append(name)
    return tensors_of


def _spacing(recipe: Recipe) -> float:
    """The coordinates of every other padding node. They make a padding edge longer than any radius."""
    return max([1.0, *(2 * (relation.settings.radius or 0) for relation in recipe.relations)])


def _with_padding(offsets: Array, size: int, length: int) -> Array:
    """The offsets of `size` graphs with `length` rows, where the first graph of padding has all the rest."""
    return np.append(offsets, np.full(size + 1 - len(offsets), length))


def _extended(tensor: Tensor, length: int, filler: int) -> Tensor:
    longer = tensor.new_empty(length, *tensor.shape[1:])
    rows = _writable(longer)
    rows[: len(tensor)] = _writable(tensor.detach())
    rows[len(tensor) :] = filler
    return longer


def _writable(tensor: Tensor) -> Any:
    """The same memory in NumPy if that can hold it, since torch would start threads in every worker."""
    return tensor.numpy() if tensor.is_cpu and tensor.dtype != torch.bfloat16 else tensor


def packed(batch: Any, name: str | None = None) -> tuple[Tensor, int]:
    """The offsets and the longest length of a graph batch's events, as FlashAttention takes them.

    With `fixed_shapes`, both results have the same shape or value in all batches of a split. The real events
    are then the first sequences. The padding nodes follow, in sequences of at most `max_seqlen`, and the
    remaining sequences are empty. `max_seqlen` is the most nodes that any event of the split has, in all its
    collections together, or the collection's `limit` if that is less. But if the split has an `augment` or a
    `graph_transform`, which may lengthen events, it is the batch's whole number of nodes.

    Args:
        batch: A batch of graphs.
        name: The collection, if there are several.

    Returns:
        `cu_seqlens` and `max_seqlen`. The first is an int32 tensor on the batch's device, and without
        `fixed_shapes` equals `ptr`. The second is a Python int, which is found without waiting for the
        device.
    """
    if isinstance(batch, Mapping):
        raise ValueError('packed takes a batch of graphs. A dense batch has "mask" for attention.')
    view = GraphView(batch)
    if not view.is_named and name is not None:
        raise ValueError(f'packed: the batch has one unnamed collection, so leave out "{name}".')
    if name is None and len(view.collections) == 1:
        name = view.collections[0]
    if name is None or name not in view.collections:
        raise ValueError(f"packed: name one of the collections {', '.join(view.collections)}.")

    store = view.nodes(name)
    if graphs.is_padded(batch):
        max_seqlen = graphs.max_seqlen(store)
        return _cut_padding(store, batch.event_mask, max_seqlen), max_seqlen
    lengths = lengths_of(view.host_ptr(name).numpy())
    return store.ptr.int(), int(lengths.max(initial=0))


def _cut_padding(store: Any, event_mask: Tensor, max_seqlen: int) -> Tensor:
    """The offsets of the real events, and then of the padding nodes in pieces of `max_seqlen`.

    With two real events and a `max_seqlen` of 3, `[0, 2, 5, 9, 9]` becomes `[0, 2, 5, 8, 9, 9, 9]`.
    """
    num_nodes = store.batch.shape[0]
    most_events = event_mask.shape[0] - 1
    most_pieces = ceil_div(num_nodes, max_seqlen)  # if every real event is empty
    sequences = torch.arange(most_events + most_pieces + 1, device=store.ptr.device)

    # The events are counted on the device, so that a CUDA graph is right for each batch that is copied in.
    events_before = torch.minimum(sequences, event_mask.sum())
    pieces_before = sequences - events_before
    offsets: Tensor = store.ptr[events_before] + pieces_before * max_seqlen
    return offsets.clamp(max=num_nodes).int()
