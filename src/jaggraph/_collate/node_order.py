"""Notices an `augment` that moves the nodes from under the edge expressions.

`source(a)` and `target(a)` look `a` up by a node's place, in arrays that `augment` never sees.
"""

from typing import Any

import numpy as np
import torch

from jaggraph._collate.containers import store_of
from jaggraph._collate.graphs import drop_node_tensor, set_nodes
from jaggraph._offsets import Array
from jaggraph._recipe.recipe import Recipe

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
            store[_NUMBER] = torch.arange(places.numel()).view(places.shape)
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
