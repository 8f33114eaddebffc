"""`BatchView`: one way to read a batch, whether it is a PyG graph batch or a dict of padded tensors.

The two layouts keep the same things in different places:

                      graph batch                   dense batch
    a node tensor     [N, ...]                      [B, L, ...], or [B, F, L] if its channels are first
    the real nodes    `ptr`                         `mask`
    the edges         `edge_index`, [2, E]          `neighbors`, [B, L, k], with -1 for no edge
                                                    or with no k, `adjacency`, bool [B, L_target, L_source]
    an edge tensor    [E, ...]                      [B, L, k, ...], or [B, L_target, L_source, ...]

With named collections, each collection has a store of its own. An unnamed collection shares the batch's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData

from jaggraph._batch import graphs
from jaggraph._offsets import Array, offsets_of
from jaggraph._settings.recipe import DEFAULT_RELATION, SOLE, Recipe, Relation, RelationKey


class EdgeList(NamedTuple):
    """The real edges of a relation, in the batch's order.

    Attributes:
        events: The event of each edge, `[E]`.
        ends: The source and the target of each edge, `[2, E]`, numbered among its event's real nodes.
    """

    events: Array
    ends: Array


class BatchView(ABC):
    """A batch of either layout. The view holds nothing of its own, so it follows any change to the batch.

    A collection is given by its name, and a relation by its key `(source, name, target)`. If the batch has
    one unnamed collection, the name is `SOLE`. "Real" means not padding.
    """

    is_dense: bool
    is_named: bool

    def __init__(self, batch: Any, channels_first: Collection[tuple[str, str]] = ()) -> None:
        self.batch = batch
        self._channels_first = channels_first

    @staticmethod
    def of(batch: Any, channels_first: Collection[tuple[str, str]] = ()) -> "BatchView":
        """The view of a batch. `channels_first` has the collection and name of each `[B, F, L]` tensor."""
        if isinstance(batch, Mapping):
            return DenseView(batch, channels_first)
        return GraphView(batch, channels_first)

    # Events

    @property
    @abstractmethod
    def num_events(self) -> int:
        """The number of real events."""

    @property
    @abstractmethod
    def event_mask(self) -> Tensor | None:
        """With `fixed_shapes`, which events are real. Otherwise all are, and this is `None`."""

    @abstractmethod
    def event_tensor(self, name: str) -> Tensor | None:
        """A tensor that has a row for each event, or `None` if the batch lacks it."""

    # Nodes

    @property
    @abstractmethod
    def collections(self) -> list[str]:
        """The names of the collections. A flat table has none."""

    def nodes(self, name: str) -> Any:
        """The store of a collection's tensors. It can be read and written like a dict."""
        return self.batch[name] if self.is_named else self.batch

    def node_tensor(self, name: str, tensor: str) -> Tensor:
        """One of a collection's tensors, with its nodes before its channels."""
        values: Tensor = self.nodes(name)[tensor]
        if (name, tensor) in self._channels_first and values.ndim == 3:
            return values.transpose(1, 2)
        return values

    @abstractmethod
    def node_mask(self, name: str) -> Tensor | None:
        """Which nodes are real: `[B, L]` or `[N]`. It is `None` for a graph batch without padding."""

    @abstractmethod
    def offsets(self, name: str) -> Array:
        """Where each real event's nodes begin among those that `real` gives, and then their number."""

    @abstractmethod
    def real(self, name: str, values: Array) -> Array:
        """The rows of the real nodes, `[N, ...]`, of values that are laid out like `node_tensor`."""

    # Edges

    @property
    @abstractmethod
    def relations(self) -> list[RelationKey]:
        """The relations that have edges. A dense batch does not keep their names, so those are all "to"."""

    @abstractmethod
    def has_edges(self, key: RelationKey) -> bool:
        """Whether there are edges under that key."""

    def has_built(self, relation: Relation) -> bool:
        """Whether there are edges of the kind that the relation gives."""
        return self.has_edges(relation.key)

    @abstractmethod
    def edges(self, key: RelationKey) -> Any:
        """The store of a relation's tensors. It can be read and written like a dict."""

    @abstractmethod
    def edge_mask(self, key: RelationKey) -> Tensor | None:
        """Which edges are real, laid out like an edge tensor. It is `None` for a graph without padding."""

    @abstractmethod
    def edge_list(self, key: RelationKey) -> EdgeList:
        """The real edges of a relation."""

    def real_edges(self, key: RelationKey, values: Array) -> Array:
        """The rows of the real edges, `[E, ...]`, of values that are laid out like an edge tensor."""
        mask = self.edge_mask(key)
        return values if mask is None else values[mask.numpy(force=True)]


class GraphView(BatchView):
    """A PyG batch. With `fixed_shapes`, its padding follows its real events, nodes and edges."""

    is_dense = False

    def __init__(self, batch: Any, channels_first: Collection[tuple[str, str]] = ()) -> None:
        super().__init__(batch)
        self.is_named = isinstance(batch, HeteroData)

    @property
    def num_events(self) -> int:
        return graphs.real_events(self.batch)

    @property
    def event_mask(self) -> Tensor | None:
        return self.batch.event_mask if graphs.is_padded(self.batch) else None

    def event_tensor(self, name: str) -> Tensor | None:
        # Indexing a `HeteroData` with a name that it lacks would add a node type.
        tensor = getattr(self.batch, name, None)
        return tensor if isinstance(tensor, Tensor) else None

    @property
    def collections(self) -> list[str]:
        return list(self.batch.node_types) if self.is_named else [SOLE]

    def node_mask(self, name: str) -> Tensor | None:
        return self.nodes(name).node_mask if graphs.is_padded(self.batch) else None

    def offsets(self, name: str) -> Array:
        ptr: Array = self.nodes(name)["ptr"].numpy(force=True)
        if graphs.is_padded(self.batch):
            return ptr[: self.num_events + 1]
        return ptr

    def host_ptr(self, name: str) -> Tensor:
        """A collection's `ptr` on the CPU, without waiting for the device that the batch is on."""
        return graphs.host_ptr(self.batch, name)

    def real(self, name: str, values: Array) -> Array:
        return values[: self.offsets(name)[-1]]

    @property
    def relations(self) -> list[RelationKey]:
        edge_types = self.batch.edge_types if self.is_named else [(SOLE, DEFAULT_RELATION, SOLE)]
        keys = [RelationKey(*edge_type) for edge_type in edge_types]
        return [key for key in keys if self.has_edges(key)]

    def has_edges(self, key: RelationKey) -> bool:
        if self.is_named and key not in self.batch.edge_types:
            return False
        return "edge_index" in self.edges(key)

    def edges(self, key: RelationKey) -> Any:
        return self.batch[tuple(key)] if self.is_named else self.batch

    def edge_mask(self, key: RelationKey) -> Tensor | None:
        return self.edges(key).edge_mask if graphs.is_padded(self.batch) else None

    def edge_list(self, key: RelationKey) -> EdgeList:
        index = self.edges(key)["edge_index"].numpy(force=True)
        sources, targets = self.real_edges(key, index.T).T
        source_offsets = self.offsets(key.source)
        target_offsets = self.offsets(key.target)
        events = target_offsets.searchsorted(targets, "right") - 1
        return EdgeList(
            events, np.stack([sources - source_offsets[events], targets - target_offsets[events]])
        )


class DenseView(BatchView):
    """A dict of padded tensors, or of a flat table's event tensors."""

    is_dense = True

    def __init__(self, batch: Any, channels_first: Collection[tuple[str, str]] = ()) -> None:
        super().__init__(batch, channels_first)
        self.is_named = not isinstance(batch.get("mask"), Tensor)

    @property
    def num_events(self) -> int:
        if "entry" in self.batch:
            return len(self.batch["entry"])
        return len(self.node_mask(self.collections[0]))

    @property
    def event_mask(self) -> None:
        return None

    def event_tensor(self, name: str) -> Tensor | None:
        tensor = self.batch.get(name)
        return tensor if isinstance(tensor, Tensor) else None

    @property
    def collections(self) -> list[str]:
        if not self.is_named:
            return [SOLE]
        return [name for name, store in self.batch.items() if isinstance(store, Mapping) and "mask" in store]

    def node_mask(self, name: str) -> Tensor:
        mask: Tensor = self.nodes(name)["mask"]
        return mask

    def host_mask(self, name: str) -> Array:
        """`node_mask` as NumPy booleans."""
        return self.node_mask(name).numpy(force=True).astype(bool, copy=False)

    def offsets(self, name: str) -> Array:
        return offsets_of(self.host_mask(name).sum(axis=1))

    def real(self, name: str, values: Array) -> Array:
        rows: Array = values[self.host_mask(name)]
        return rows

    @property
    def relations(self) -> list[RelationKey]:
        names = self.collections
        keys = [RelationKey(source, DEFAULT_RELATION, target) for target in names for source in names]
        return [key for key in keys if self.has_edges(key)]

    def has_edges(self, key: RelationKey) -> bool:
        edges = self.edges(key)
        if "neighbors" in edges:
            return True
        # The name is free for other uses where no relation needs it.
        adjacency = edges.get("adjacency")
        return isinstance(adjacency, Tensor) and adjacency.dtype == torch.bool and adjacency.ndim == 3

    def has_built(self, relation: Relation) -> bool:
        return relation.dense_name in self.edges(relation.key)

    def edges(self, key: RelationKey) -> "_DenseEdges":
        return _DenseEdges(self.nodes(key.target), key.dense_suffix)

    def edge_mask(self, key: RelationKey) -> Tensor:
        edges = self.edges(key)
        return edges["neighbors"] >= 0 if "neighbors" in edges else edges["adjacency"]

    def neighbors(self, key: RelationKey) -> Tensor:
        """The source's slot for each place of an edge tensor, or -1 for no edge."""
        edges = self.edges(key)
        if "neighbors" in edges:
            return edges["neighbors"]
        adjacency = edges["adjacency"]
        return torch.where(adjacency, torch.arange(adjacency.shape[2], device=adjacency.device), -1)

    def edge_list(self, key: RelationKey) -> EdgeList:
        edges = self.edges(key)
        events, target_slots, source_slots = self.edge_mask(key).numpy(force=True).nonzero()
        if "neighbors" in edges:
            source_slots = edges["neighbors"].numpy(force=True)[events, target_slots, source_slots]
        # A node's number is its slot on the padded axis, less the padding before it.
        source_numbers = self.host_mask(key.source).cumsum(axis=1) - 1
        target_numbers = self.host_mask(key.target).cumsum(axis=1) - 1
        ends = [source_numbers[events, source_slots], target_numbers[events, target_slots]]
        return EdgeList(events, np.stack(ends))


class _DenseEdges(MutableMapping[str, Tensor]):
    """A relation's tensors in a dense batch, which keeps them in the store of the target.

    Those from another collection end in its name: `neighbors` from "hit" is stored as `neighbors_hit`.
    """

    def __init__(self, store: Any, suffix: str) -> None:
        self._store = store
        self._suffix = suffix

    def __contains__(self, name: object) -> bool:
        return f"{name}{self._suffix}" in self._store

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self._store[name + self._suffix]
        return tensor

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self._store[name + self._suffix] = tensor

    def __delitem__(self, name: str) -> None:
        del self._store[name + self._suffix]

    def __iter__(self) -> Iterator[str]:
        """The names of the tensors that begin with the axes of `neighbors` or `adjacency`."""
        shape = self["neighbors" if "neighbors" in self else "adjacency"].shape
        for name, value in self._store.items():
            if name.endswith(self._suffix) and isinstance(value, Tensor) and value.shape[:3] == shape:
                yield name.removesuffix(self._suffix)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def views_in(value: Any, recipe: Recipe) -> Iterator[BatchView]:
    """The batches in `value` that have the recipe's layout and collections. `value` may be one itself.

    A `CombinedLoader` or `augment` may put batches into lists and dicts.
    """
    if is_batch(value, recipe):
        yield BatchView.of(value, recipe.channels_first)
    elif isinstance(value, Mapping):
        yield from views_in(list(value.values()), recipe)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from views_in(item, recipe)


def distinct_views(value: Any, recipe: Recipe) -> list[BatchView]:
    """`views_in`, where a function may have returned the same batch twice."""
    return list({id(view.batch): view for view in views_in(value, recipe)}.values())


def is_batch(value: Any, recipe: Recipe) -> bool:
    """Whether `value` has the recipe's layout and collections."""
    if not recipe.nodes:
        return isinstance(value, Mapping) and "entry" in value
    if not isinstance(value, BaseData if recipe.gives_graphs else Mapping):
        return False
    view = BatchView.of(value)
    if view.is_named != recipe.named or not set(view.collections) >= recipe.nodes.keys():
        return False
    return view.is_dense or all("ptr" in view.nodes(name) for name in recipe.nodes)


def each_tensor(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Applies `function` to every tensor. A graph batch changes in place, and keeps its slice tables."""

    def changed(item: Any) -> Any:
        if isinstance(item, BaseData):
            return item.apply(changed)
        return function(item) if isinstance(item, Tensor) else item

    return apply_to_collection(value, (Tensor, BaseData), changed, allow_frozen=True)
