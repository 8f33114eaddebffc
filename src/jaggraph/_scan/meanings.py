"""Completes the state of an old release with what its settings meant, which needs the columns' types."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jaggraph._errors import DataError
from jaggraph._recipe.feature_order import features_of
from jaggraph._recipe.making import make_recipe
from jaggraph._recipe.options import SPLITS
from jaggraph._respelling import respellings
from jaggraph._scan.catalog import Catalog
from jaggraph._sources.schema import Leaf, saved_leaf


def with_meanings(state: dict[str, Any], own: Mapping[str, Any], catalog: Catalog) -> dict[str, Any]:
    """`state` with its "features" and "respellings".

    `own` has the arguments of today's recipe. They stand in if the checkpoint's are not known.
    """
    if "old settings" not in state:
        return state
    state = dict(state)
    settings = {name: value for name, value in state.pop("old settings").items() if name in own}
    recipe = make_recipe(**settings or own)
    changes = respellings(recipe, _columns(state.get("types"), catalog))
    state["features"] = features_of(recipe)
    state["respellings"] = [[argument, old, new] for (argument, old), new in changes.items()]
    if changes:
        # These hold the old spelling. What a state does not tell is taken to be as it is now.
        fitted_on = state["statistics"].get("reweight", {}).get("on", {})
        for terms in (state.get("order", {}), fitted_on):
            for name in ("cut", "events", "the nodes kept"):
                terms.pop(name, None)
    return state


def _columns(types: Mapping[str, Any] | None, catalog: Catalog) -> dict[str, Leaf]:
    """The type of each column in one event. Release 0.1 saved none, so then the files tell."""
    columns = {}
    if types is not None:
        for name, saved in types["inputs"].items():
            leaf = saved_leaf(name, saved)
            columns[name] = replace(leaf, shape=leaf.shape[1:]) if saved["exploded"] else leaf
        return columns
    for split in reversed(SPLITS):
        with suppress(DataError):  # Its files are on another machine.
            if split in catalog.sources:
                return {leaf.name: leaf for leaf in catalog.dataset(split).leaves()}
    return columns
