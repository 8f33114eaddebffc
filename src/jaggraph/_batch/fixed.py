"""Graph batches for accelerators: padded to shapes that never change, or as offsets for attention.

Padding follows what is real. Its nodes make one more graph, and the graphs after that one are empty.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaggraph._batch import graphs
from jaggraph._batch.view import store_of
from jaggraph._neighbors.limit import MOST_EDGES
from jaggraph._offsets import Array, lengths_of
from jaggraph._settings.public import LONGEST_AXIS
from jaggraph._settings.recipe import Recipe, Relation

MASKS = ("node_mask", "edge_mask", "event_mask")
# A padding edge joins two of them. If it had no length, its gradients would be NaN even under a mask.
_SPARE_NODES = 2


class Shapes(NamedTuple):
    """The most events and nodes that a batch has before it is padded."""

    events: int
    nodes: int


def check_recipe(recipe: Recipe, node_budget: int) -> None:
    """Raises if the recipe's batches cannot have fixed shapes."""
    if node_budget > LONGEST_AXIS:
        raise ValueError(
            f"node_budget: fixed_shapes pads every batch to that many nodes, and the limit is "
            f"{LONGEST_AXIS:,}. Use a smaller budget."
        )
    if recipe.pads:
        raise ValueError("fixed_shapes is for graphs. For dense batches of one shape, give pad a length.")
    outputs = [each.outputs for each in recipe.nodes.values()] + [each.outputs for each in recipe.relations]
    names = set(recipe.event).union(*outputs)
    for name in sorted(names.intersection(MASKS)):
        raise ValueError(f'fixed_shapes adds the tensor "{name}". Give yours another name.')
    for relation in recipe.relations:
        if relation.index or not relation.settings.k:
            raise ValueError(
                f"{relation.argument}: fixed_shapes needs edges that are searched for with k, since that "
                "bounds their number."
            )
        edges = relation.settings.k * node_budget * (2 if relation.settings.undirected else 1)
        if edges > MOST_EDGES:
            raise ValueError(
                f"{relation.argument}: fixed_shapes would pad every batch to {edges:,} edges, and the limit "
                f"is {MOST_EDGES:,}. Use a smaller k or node_budget."
            )


def pad_graph(
    batch: Any, recipe: Recipe, shapes: Shapes, relations: list[Relation], weighed: str | None
) -> None:
    """Pads a batch on the CPU, which has the edges of those `relations`."""
    events, size = batch.num_graphs, shapes.events + 1
    counts = {name: len(store_of(batch, recipe, name).batch) for name in recipe.nodes}
    lengths = {
        name: min(shapes.nodes, (limit or shapes.nodes) * shapes.events) + _SPARE_NODES
        for name, limit in recipe.limits.items()
    }
    if events >= size or any(counts[name] + _SPARE_NODES > lengths[name] for name in counts):
        raise ValueError("augment added more events or nodes than fixed_shapes has room for.")
    kinds = _kinds(batch, recipe, relations, weighed)

    graphs.copy_tables(batch)
    for name in kinds[None]:
        batch[name] = _extended(batch[name], size, -1 if name in ("entry", "subentry") else 0)
    batch.event_mask = torch.from_numpy(np.arange(size) < events)
    graphs.set_events(batch, size, [*kinds[None], "event_mask"])
    graphs.set_real_events(batch, events)

    for name, length in lengths.items():
        store = store_of(batch, recipe, name)
        for key in kinds[name]:
            store[key] = _extended(store[key], length, 0)
        if "pos" in store:
            _writable(store.pos)[counts[name] + 1 :: 2] = _spacing(recipe)
        store.batch = _extended(store.batch, length, events)
        store.node_mask = torch.from_numpy(np.arange(length) < counts[name])
        offsets = _with_padding(store.ptr.numpy(), size, length)
        graphs.set_nodes(batch, name if recipe.named else None, [*kinds[name], "node_mask"], offsets)

    for relation in relations:
        pad_edges(batch, recipe, relation, kinds[relation.key])


def pad_edges(batch: Any, recipe: Recipe, relation: Relation, names: list[str]) -> None:
    """Pads `edge_index` and the tensors `names`, on any device. The nodes have been padded already."""
    ends = [graphs.host_ptr(batch, name if recipe.named else None).numpy() for name in relation.key[::2]]
    store, key = store_of(batch, recipe, relation.key), relation.key if recipe.named else None
    count, device, events = store.edge_index.shape[1], store.edge_index.device, graphs.real_events(batch)
    length = (relation.settings.k or 0) * int(ends[1][-1]) * (1 + relation.settings.undirected)
    index = store.edge_index.new_empty(2, length)
    rows, places = (
        _writable(index),
        np.arange(length) if index.is_cpu else torch.arange(length, device=device),
    )
    rows[:, :count] = _writable(store.edge_index)
    # The edges are spread over the padding nodes, since sums into one node would wait for each other.
    steps = (
        places[: length - count] * (min(int(end[-1] - end[events]) for end in ends) - 1) // (length - count)
    )
    rows[0, count:], rows[1, count:] = steps + int(ends[0][events]) + 1, steps + int(ends[1][events])
    tensors = {name: _extended(store[name], length, int(name == "edge_attr")) for name in names}
    tensors |= {"edge_index": index, "edge_mask": torch.as_tensor(places < count, device=device)}
    offsets = _with_padding(graphs.edge_offsets(batch, key), len(ends[0]) - 1, length)
    graphs.set_edges(batch, key, tensors, offsets, ends)


def _kinds(
    batch: Any, recipe: Recipe, relations: list[Relation], weighed: str | None
) -> dict[Any, list[str]]:
    """The names of the tensors of each collection and relation, and under `None` those of the events.

    A tensor that `augment` added goes by its length.
    """
    known: dict[Any, set[str]] = {name: set(nodes.outputs) for name, nodes in recipe.nodes.items()}
    lengths: dict[Any, int] = {name: len(store_of(batch, recipe, name).batch) for name in known}
    for relation in relations:
        known[relation.key] = {"edge_attr", "edge_shift", *relation.outputs}
        lengths[relation.key] = store_of(batch, recipe, relation.key).edge_index.shape[1]
    if sum("edge_index" in store for store in batch.stores) > len(relations):
        raise ValueError("augment added edges, whose number fixed_shapes cannot know. Use edges with k.")
    known[None], lengths[None] = {*recipe.event, "entry", "subentry"}, batch.num_graphs
    known[weighed].add("weight")
    kinds: dict[Any, list[str]] = {owner: [] for owner in known}
    stores = {each: batch.stores[0] if each is None or not recipe.named else batch[each] for each in known}
    for store in batch.stores:
        owners = [owner for owner, own in stores.items() if own is store]
        for name, tensor in store.items():
            if isinstance(tensor, Tensor) and name not in ("batch", "ptr", "edge_index"):
                fitting = [owner for owner in owners if tensor.shape[:1] == (lengths[owner],)]
                for owner in ([owner for owner in fitting if name in known[owner]] or fitting)[:1]:
                    kinds[owner].append(name)
    return kinds


def _spacing(recipe: Recipe) -> float:
    """The coordinates of every other padding node. They make a padding edge longer than any radius."""
    return max([1.0, *(2 * (relation.settings.radius or 0) for relation in recipe.relations)])


def _with_padding(offsets: Array, size: int, length: int) -> Array:
    """The offsets of `size` graphs with `length` rows, where the first graph of padding has all the rest."""
    return np.append(offsets, np.full(size + 1 - len(offsets), length))


def _extended(tensor: Tensor, length: int, value: int) -> Tensor:
    longer = tensor.new_empty(length, *tensor.shape[1:])
    rows = _writable(longer)
    rows[: len(tensor)], rows[len(tensor) :] = _writable(tensor.detach()), value
    return longer


def _writable(tensor: Tensor) -> Any:
    """The same memory in NumPy if that can hold it, since torch would start threads in every worker."""
    return tensor.numpy() if tensor.is_cpu and tensor.dtype != torch.bfloat16 else tensor


def packed(batch: Any, name: str | None = None) -> tuple[Tensor, int]:
    """`(cu_seqlens, max_seqlen)` of a graph batch, for variable-length attention over each event's nodes.

    `cu_seqlens` is `ptr` as int32, `[B + 1]`, on the batch's device. `max_seqlen` is a Python int, and is
    found without waiting for the device. With `fixed_shapes`, the padding nodes are a sequence too, so
    `max_seqlen` is the number of nodes, in every batch.

    Args:
        batch: A batch of graphs.
        name: The collection, if there are several.
    """
    if isinstance(batch, Mapping):
        raise ValueError('packed takes a batch of graphs. A dense batch has "mask" for attention.')
    names = getattr(batch, "node_types", [None])
    if name is None and len(names) == 1:
        name = names[0]
    if name not in names:
        raise ValueError(
            f"packed: name one of the collections {', '.join(names)}."
            if names != [None]
            else f'packed: the batch has one unnamed collection, so leave out "{name}".'
        )
    store = batch if name is None else batch[name]
    if graphs.is_padded(batch):
        return store.ptr.int(), store.batch.shape[0]
    return store.ptr.int(), int(lengths_of(graphs.host_ptr(batch, name).numpy()).max(initial=0))
