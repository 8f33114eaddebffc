"""The user's `transform`: which columns it gets, and which of them it has changed."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import awkward as ak

from jaggraph._dataset.dataset import Dataset
from jaggraph._errors import DataError
from jaggraph._expressions.buffers import records
from jaggraph._expressions.terms import Path
from jaggraph._offsets import Array


@dataclass(frozen=True)
class Transform:
    """The function, and the `columns` that it reads besides those that the settings name."""

    function: Callable[[Any], Any]
    columns: Sequence[str]

    def own_inputs(self, dataset: Dataset) -> list[Path]:
        """The leaves that `columns` names."""
        try:
            return [path for name in self.columns for path in dataset.under(name)]
        except DataError as error:
            raise DataError(f"columns: {error}") from None

    def inputs(self, dataset: Dataset, named: Collection[str]) -> list[Path]:
        """The leaves that it gets: its own columns and the `named` ones, each with all of its struct.

        If it got only some fields of a list of structs, and sorted or masked that list, the other fields
        would be joined to the wrong items.
        """
        listed = self.own_inputs(dataset)
        leaves = [leaf for leaf in dataset.leaves() if leaf.kind != "map"]
        structs = {leaf.column for leaf in leaves if leaf.name in named or leaf.path in listed}
        return list(dict.fromkeys([*(leaf.path for leaf in leaves if leaf.column in structs), *listed]))

    def changes(self, events: ak.Array, entries: Array, file: str) -> ak.Array:
        """The fields that the function adds to `events`, or gives other values."""
        given = {name: events.layout[name] for name in events.fields}
        given.setdefault("entry", ak.contents.NumpyArray(entries.copy()))
        layout = ak.contents.RecordArray(
            list(given.values()), list(given), len(events), parameters=events.layout.parameters
        )
        returned = self._call(ak.Array(layout, behavior=events.behavior), file)
        if not isinstance(returned, ak.Array) or not returned.fields or len(returned) != len(events):
            raise DataError(
                f"transform must return an ak.Array of the {len(events)} events it was given from {file}, "
                "with more or other fields. To drop events, use cut."
            )
        changed = {}
        for name in returned.fields:
            column = returned[name].layout
            if name not in given or not _is_unchanged(column, given[name]):
                changed[name] = column
        entries = changed.pop("entry", None)
        if entries is not None and not ak.array_equal(entries, given["entry"], same_content_types=False):
            raise DataError(
                f'transform moved the events of {file}, or changed their "entry". Every event must stay in '
                "its place, since its row decides its split and where its prediction is written. Sort only "
                "the lists within an event."
            )
        return records(changed, len(events))

    def _call(self, events: ak.Array, file: str) -> Any:
        context = f"transform failed on events of {file}, which have the fields {_fields(events.layout)}."
        try:
            return self.function(events)
        except (AttributeError, ak.errors.FieldNotFoundError) as error:
            raise DataError(
                f"{context} {type(error).__name__}: {error}. Name any other column in columns."
            ) from error
        except Exception as error:
            error.add_note(context)
            raise


def _is_unchanged(returned: Any, given: Any) -> bool:
    return returned is given or bool(returned.is_equal_to(given))


def _fields(layout: Any) -> str:
    """Such as `p (px, py), entry`."""
    return ", ".join(
        f"{name} ({_fields(layout[name])})" if layout[name].fields else name for name in layout.fields
    )
