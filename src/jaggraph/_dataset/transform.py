"""The user's `transform`: which columns it gets, and which of them it has changed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from glob import has_magic
from typing import Any

import awkward as ak

from jaggraph._dataset.dataset import Dataset
from jaggraph._errors import DataError
from jaggraph._expressions.buffers import records
from jaggraph._expressions.terms import Path
from jaggraph._offsets import Array


@dataclass(frozen=True)
class Transform:
    """The function, and the `columns` that it reads besides those that the settings name; `None` for all."""

    function: Callable[[Any], Any]
    columns: Sequence[str] | None

    @property
    def names_its_columns(self) -> bool:
        """Whether they are known before the files are opened."""
        return self.columns is not None and not any(map(has_magic, self.columns))

    def own_inputs(self, dataset: Dataset) -> list[Path]:
        """The leaves that `columns` names."""
        if self.columns is None:
            return readable_columns(dataset)
        try:
            return [path for pattern in self.columns for path in dataset.matching(pattern)]
        except DataError as error:
            raise DataError(f"columns: {error}") from None

    def inputs(self, dataset: Dataset, named: Collection[str]) -> list[Path]:
        """The leaves that it gets: its own columns and the `named` ones, each with all of its struct.

        If it got only some fields of a list of structs, and sorted or masked that list, the other fields
        would be joined to the wrong items.
        """
        listed = self.own_inputs(dataset)
        if self.columns is None:
            return listed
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
        changed = {}
        for name, column in _columns_of(returned, len(events), file).items():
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
            advice = "" if self.columns is None else " Name any other column in columns."
            raise DataError(f"{context} {type(error).__name__}: {error}.{advice}") from error
        except Exception as error:
            error.add_note(context)
            raise


def readable_columns(dataset: Dataset) -> list[Path]:
    """The leaves that all files have, with types that agree, and that are not part of a map."""
    paths = []
    for leaf in dataset.leaves():
        with suppress(DataError):
            if dataset.common(leaf.path).kind != "map":
                paths.append(leaf.path)
    return paths


def _columns_of(returned: Any, count: int, file: str) -> dict[str, Any]:
    """The layout of each field of what the function has returned for `count` events."""
    if isinstance(returned, ak.Array) and returned.fields:
        returned = {name: returned[name] for name in returned.fields}
    expected = (
        f"transform must return an ak.Array of the {count} events it was given from {file}, with more or "
        "other fields, or a dict with an array for each new field."
    )
    if not isinstance(returned, Mapping):
        raise DataError(f"{expected} It returned {type(returned).__name__}.")
    columns = {}
    for name, values in returned.items():
        try:
            column = ak.to_layout(values, allow_record=False, primitive_policy="error", string_policy="error")
        except TypeError:
            raise DataError(f'{expected} Its "{name}" is {type(values).__name__}.') from None
        if column.length != count:
            raise DataError(f'{expected} Its "{name}" has {column.length} values. To drop events, use cut.')
        columns[str(name)] = column
    return columns


def _is_unchanged(returned: Any, given: Any) -> bool:
    return returned is given or bool(returned.is_equal_to(given))


def _fields(layout: Any) -> str:
    """Such as `p (px, py), entry`."""
    return ", ".join(
        f"{name} ({_fields(layout[name])})" if layout[name].fields else name for name in layout.fields
    )
