"""One awkward array to one batch, through the same code as the data module."""

from collections.abc import Mapping, Sequence
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._batch.assembly import one_batch
from jaggraph._settings.options import Options
from jaggraph._settings.parsing import make_recipe
from jaggraph._settings.public import Edges, Nodes, Pad
from jaggraph._settings.recipe import Recipe
from jaggraph._splits.catalog import Catalog


def to_graphs(
    events: Any,
    nodes: Nodes | Mapping[str, Any] | None = None,
    *,
    event: Mapping[str, str | Sequence[str] | None] | None = None,
    define: Mapping[str, str | float | None] | None = None,
    explode: str | Sequence[str] | None = None,
    cut: str | None = None,
    edges: Edges | Mapping[str, Any] | None = None,
    missing: str | float | Mapping[str, Any] | None = "raise",
) -> Any:
    """The events of an `ak.Array` as one PyG `Batch`. The arguments are `EventDataModule`'s."""
    recipe = make_recipe(
        nodes=nodes, event=event, define=define, explode=explode, cut=cut, edges=edges, missing=missing
    )
    return _one_batch(events, recipe)


def to_padded(
    events: Any,
    nodes: Nodes | Mapping[str, Any] | None = None,
    *,
    event: Mapping[str, str | Sequence[str] | None] | None = None,
    define: Mapping[str, str | float | None] | None = None,
    explode: str | Sequence[str] | None = None,
    cut: str | None = None,
    edges: Edges | Mapping[str, Any] | None = None,
    pad: Pad | Mapping[str, Any] | None = None,
    missing: str | float | Mapping[str, Any] | None = "raise",
) -> Any:
    """The events of an `ak.Array` as one dict of padded tensors, by default as long as the longest."""
    recipe = make_recipe(
        nodes=nodes,
        event=event,
        define=define,
        explode=explode,
        cut=cut,
        edges=edges,
        pad=pad or {},
        missing=missing,
    )
    return _one_batch(events, recipe)


def _one_batch(events: Any, recipe: Recipe) -> Any:
    if not isinstance(events, ak.Array):
        raise ValueError(
            f"events must be an ak.Array, not a {type(events).__name__}. For files, use EventDataModule."
        )
    if recipe.split_cuts:
        raise ValueError("an array has no splits, so give cut as one expression.")
    if any(output.standardize is True for output in recipe.standardized.values()):
        raise ValueError("standardize is fitted on a training split, so it needs EventDataModule.")
    catalog = Catalog({"test": {None: [events]}}, recipe, Options(), array_name="events")
    split = catalog.split("test")
    chunk = split.program.no_rows()
    if len(events):
        chunk = split.reader.chunk(events, None, split.program.paths, np.arange(len(events)))
    return one_batch([chunk], split.program, catalog.statistics.fitted())
