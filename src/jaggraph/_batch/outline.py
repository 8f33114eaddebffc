"""Which events, nodes and edges a batch has, kept apart from the batch itself.

A writer of predictions needs to know that. But by the time it sees a batch, `batch_transform` or one of
Lightning's hooks may have made it a tuple.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jaggraph._batch.view import BatchView, is_batch
from jaggraph._offsets import Array
from jaggraph._settings.recipe import Recipe

KEYS = ("entry", "subentry")  # the tensors that tell an event
_OF_NODES = ("ptr", "batch", "mask", "node_mask", "event_mask")
# A dense batch may add the name of a collection to these.
_OF_EDGES = ("edge_index", "edge_mask", "edge_shift", "neighbors", "adjacency")


class Outlining(NamedTuple):
    """What a writer wants in each outline: the origins of the nodes of `collections`, and perhaps edges."""

    collections: frozenset[str]
    with_edges: bool


class NodeOrigins(NamedTuple):
    """The nodes of a collection that the user's functions have changed.

    Attributes:
        offsets: Where each event's nodes began before that, `[B + 1]`.
        numbers: For each node that the batch has now, its number among those, or -1 if it is new.
    """

    offsets: Array
    numbers: Array


class Outline:
    """A batch with only the tensors that say where things are, and the origins of any nodes that moved.

    It is no dataclass, so that what pins or moves the tensors of a container leaves it alone.
    """

    def __init__(self, batch: Any, origins: dict[str, NodeOrigins]) -> None:
        self.batch = batch
        self.origins = origins

    def view(self, given: Any, recipe: Recipe) -> BatchView:
        """The view in which to read the outputs for `given`, the batch as the model got it.

        If that is still laid out as the loader's batches are, it counts, since a hook may have cut its
        padding short or changed its edges.
        """
        own = BatchView.of(self.batch)
        if not is_batch(given, recipe):
            return own
        view = BatchView.of(given)
        entry = view.event_tensor("entry")
        if entry is None or (not view.is_dense and len(entry) != given.num_graphs):
            return own
        has_same_events = torch.equal(entry.cpu(), self.batch["entry"])
        if view.is_dense and has_same_events:
            for name in recipe.nodes:
                if _means_something_else(view.nodes(name)["mask"], own.nodes(name)["mask"]):
                    return own
        return view


def _means_something_else(mask: Any, ours: Tensor) -> bool:
    """Many models want a mask that is true for the padding, or one of floats, or one with more axes."""
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return True
    if mask.shape != ours.shape:
        return not torch.equal(mask.cpu().bool().sum(1), ours.sum(1))
    return torch.equal(mask.cpu().bool(), ~ours)


class Outlined(NamedTuple):
    """A batch on its way from a builder to the loader, which keeps the outline for the writer."""

    batch: Any
    outline: Outline


def skeleton(batch: Any, keys: Mapping[str, Tensor], with_edges: bool) -> Any:
    """The `batch` of an outline, with tensors of its own. `keys` has the events' `entry` and `subentry`."""

    def is_kept(name: Any, value: Any) -> bool:
        is_wanted = name in _OF_NODES or (with_edges and str(name).startswith(_OF_EDGES))
        return is_wanted and isinstance(value, Tensor)

    def of_dict(store: Mapping[str, Any]) -> dict[str, Any]:
        tensors = {name: value.clone() for name, value in store.items() if is_kept(name, value)}
        return tensors | {name: of_dict(value) for name, value in store.items() if isinstance(value, Mapping)}

    if isinstance(batch, Mapping):
        return of_dict(batch) | dict(keys)

    bare = copy.copy(batch)
    for store in bare.stores:
        for name in list(store.keys()):
            if is_kept(name, store[name]):
                store[name] = store[name].clone()
            else:
                del store[name]
    for name, tensor in keys.items():
        bare[name] = tensor
    return bare
