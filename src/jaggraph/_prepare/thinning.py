"""Applies `keep="random"` to events that were prepared with all their nodes, as the cache holds them."""

from dataclasses import replace

import numpy as np

from jaggraph._prepare.flat import Flat, Ragged
from jaggraph._prepare.nodes import Kept, limited
from jaggraph._recipe.recipe import Recipe
from jaggraph._sources.column import Array


def random_collections(recipe: Recipe) -> list[str]:
    """The collections whose nodes differ from one pass of training to the next."""
    return [name for name, nodes in recipe.nodes.items() if nodes.keep == "random" and nodes.limit]


def can_thin(recipe: Recipe) -> bool:
    """False if some tensor holds the numbers of such nodes, which thinning would leave stale."""
    numbered = {recipe.collection(name) for name in recipe.reindexed}
    numbered |= {end for relation in recipe.relations if relation.index for end in relation.key[::2]}
    return numbered.isdisjoint(random_collections(recipe))


def thinned(flat: Flat, recipe: Recipe, salt: int) -> Flat:
    """The flat that `tensors` gives with `salt`, from the one that it gives with none."""
    nodes, links = dict(flat.nodes), dict(flat.links)
    for name in random_collections(recipe):
        first = nodes[name].offsets[0]
        stored = nodes[name].offsets - first
        kept = limited(
            Kept(stored, stored),
            recipe.nodes[name],
            flat.event["entry"],
            flat.event.get("subentry") if recipe.explode else None,
            salt,
        )
        if kept.rows is None:
            continue
        nodes[name] = _taken(nodes[name], kept.rows + first, kept.offsets)
        for relation in recipe.relations:
            for end in ("source", "target"):
                if getattr(relation, end) == name and (key := (*relation.key, end)) in links:
                    links[key] = _taken(links[key], kept.rows + first, kept.offsets)
    return replace(flat, nodes=nodes, links=links)


def _taken(nodes: Ragged, rows: Array, offsets: Array) -> Ragged:
    return Ragged(offsets, {name: np.take(array, rows, axis=0) for name, array in nodes.arrays.items()})
