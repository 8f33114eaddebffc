"""Finds batches and tensors in the lists and dicts that a `CombinedLoader` or `augment` puts them in."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch_geometric.data.data import BaseData

from jaggraph._settings.recipe import Recipe


def each_tensor(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Applies `function` to every tensor. A graph batch changes in place, and keeps its slice tables."""

    def changed(item: Any) -> Any:
        if isinstance(item, BaseData):
            return item.apply(changed)
        return function(item) if isinstance(item, Tensor) else item

    return apply_to_collection(value, (Tensor, BaseData), changed)


def store_of(batch: Any, recipe: Recipe, name: Any) -> Any:
    """What holds the tensors of a collection or of a relation."""
    return batch[name] if recipe.named else batch


def batches_in(value: Any, recipe: Recipe) -> Iterator[Any]:
    """The batches in `value` that have the recipe's layout and collections. `value` may be one itself."""
    if _is_batch(value, recipe):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from batches_in(item, recipe)


def _is_batch(value: Any, recipe: Recipe) -> bool:
    if not recipe.nodes:
        return isinstance(value, Mapping) and "entry" in value
    if not isinstance(value, Mapping if recipe.pads else BaseData):
        return False
    # Indexing a `HeteroData` with a name that it lacks would add a node type.
    collections = value if isinstance(value, Mapping) else getattr(value, "node_types", ())
    if recipe.named and not all(name in collections for name in recipe.nodes):
        return False
    stores = [value[name] for name in recipe.nodes] if recipe.named else [value]
    marker = "mask" if recipe.pads else "ptr"
    return all(isinstance(store, Mapping | BaseData) and marker in store for store in stores)
