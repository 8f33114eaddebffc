"""One awkward array to one batch, through the same code as the data module."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from os import PathLike
from typing import Any
from uuid import uuid4

import awkward as ak
import numpy as np

from jaggraph._batch.assembly import one_batch
from jaggraph._dataset.memory import check_has_fields
from jaggraph._dataset.user_arrays import as_awkward
from jaggraph._expressions.terms import columns_of
from jaggraph._prepare.program import Fitted
from jaggraph._settings.options import Options
from jaggraph._settings.parsing import make_recipe
from jaggraph._settings.public import Edges, Nodes, Pad, plain
from jaggraph._settings.recipe import Recipe
from jaggraph._settings.tables import TABLES
from jaggraph._splits.catalog import Catalog
from jaggraph._splits.split import Split

_NAME = "events"  # what errors call the array


def to_graphs(
    events: Any,
    nodes: Nodes | Mapping[str, Any] | Sequence[str] | None = None,
    *,
    event: Mapping[str, str | Sequence[str] | None] | None = None,
    define: Mapping[str, str | float | None] | None = None,
    explode: str | Sequence[str] | None = None,
    cut: str | None = None,
    edges: Edges | Mapping[str, Any] | None = None,
    missing: str | float | Mapping[str, Any] | None = "raise",
) -> Any:
    """Turns events that are in memory into one PyG `Batch`, in their order.

    `events` is an `ak.Array`, a data frame, a list of dicts or another table. The other arguments are those
    of `EventDataModule`.

    ```python
    from jaggraph import to_graphs

    batch = to_graphs([{"e": [1, 2]}, {"e": [3]}], nodes={"x": "e"})
    print(batch.x, batch.ptr)
    ```

    ```text
    tensor([1, 2, 3]) tensor([0, 2, 3])
    ```
    """
    arguments = _Arguments(
        nodes=nodes, event=event, define=define, explode=explode, cut=cut, edges=edges, missing=missing
    )
    return _one_batch(events, arguments)


def to_padded(
    events: Any,
    nodes: Nodes | Mapping[str, Any] | Sequence[str] | None = None,
    *,
    event: Mapping[str, str | Sequence[str] | None] | None = None,
    define: Mapping[str, str | float | None] | None = None,
    explode: str | Sequence[str] | None = None,
    cut: str | None = None,
    edges: Edges | Mapping[str, Any] | None = None,
    pad: Pad | Mapping[str, Any] | int | None = None,
    missing: str | float | Mapping[str, Any] | None = "raise",
) -> Any:
    """Turns events that are in memory into one dict of padded tensors, in their order.

    The arguments are as for `to_graphs`. Without `pad`, the tensors are as long as the longest event.

    ```python
    from jaggraph import to_padded

    batch = to_padded([{"e": [1, 2]}, {"e": [3]}], nodes={"x": "e"})
    print(batch["x"].tolist(), batch["mask"].tolist())
    ```

    ```text
    [[1, 2], [3, 0]] [[True, True], [True, False]]
    ```
    """
    arguments = _Arguments(
        nodes=nodes,
        event=event,
        define=define,
        explode=explode,
        cut=cut,
        edges=edges,
        pad=pad or True,
        missing=missing,
    )
    return _one_batch(events, arguments)


class _Arguments:
    """Those of `make_recipe`, in a form that can be the key of a cache."""

    def __init__(self, **given: Any) -> None:
        self.given = given
        # An object of another type, such as a tensor, has no exact text. With one, no two keys are equal.
        self._text = json.dumps(plain(given), default=lambda _: uuid4().hex)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Arguments) and self._text == other._text


@lru_cache(maxsize=32)
def _recipe(arguments: _Arguments) -> Recipe:
    return make_recipe(**arguments.given)


def _one_batch(events: Any, arguments: _Arguments) -> Any:
    recipe = _recipe(arguments)
    if isinstance(events, str | PathLike):
        raise ValueError(
            f"events must be {TABLES}, not a {type(events).__name__}. For files, use EventDataModule."
        )
    if not isinstance(events, ak.Array):
        events = as_awkward(events, _NAME, [".".join(path) for path in columns_of(recipe.expressions())])
    check_has_fields(events, _NAME)
    if recipe.split_cuts:
        raise ValueError("an array has no splits, so give cut as one expression.")
    if any(output.standardize is True for output in recipe.standardized.values()):
        raise ValueError("standardize is fitted on a training split, so it needs EventDataModule.")

    split, fitted = _opened_without_values(events.layout.form.to_json(), arguments)
    if split.needs_values:
        split, fitted = _opened(events, recipe)
    chunk = split.program.no_rows()
    if len(events):
        chunk = split.reader.chunk(events, None, split.program.paths, np.arange(len(events)))
    return one_batch([chunk], split.program, fitted)


def _opened(events: ak.Array, recipe: Recipe) -> tuple[Split, Fitted]:
    catalog = Catalog({"test": {None: [events]}}, recipe, Options(), array_name=_NAME)
    return catalog.split("test"), catalog.statistics.fitted()


@lru_cache(maxsize=32)
def _opened_without_values(form: str, arguments: _Arguments) -> tuple[Split, Fitted]:
    """Checking a recipe takes longer than running it on thousands of events, so it is done once for a form.

    The form comes as JSON. The result keeps none of the caller's memory alive.
    """
    return _opened(ak.Array(ak.forms.from_json(form).length_zero_array()), _recipe(arguments))
