"""Awkward arrays in and out of Arrow, and the reader of an `ak.Array`."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa

from jaggraph._dataset.reader import Origin, Reader, Wanted
from jaggraph._dataset.row_groups import Rows, in_memory_edges, stretches
from jaggraph._dataset.schema import UNFIT, Leaf, Schema, is_named
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Path
from jaggraph._hashing import digest
from jaggraph._offsets import Array
from jaggraph._settings.tables import Table

_SAMPLED_ROWS = 256  # to estimate the length of a column's lists


def to_arrow(events: Any, paths: Iterable[Path]) -> Any:
    """Those leaves of `events` as an Arrow batch."""
    return _batch(chosen_columns(events, paths))


def to_table(events: Any) -> Table:
    """All that Arrow can hold of `events`. Awkward's extension types keep the names of the structs."""
    paths = [leaf.path for leaf in schema_of(events).leaves]
    columns = chosen_columns(events, paths)
    arrays = {name: ak.to_arrow(_convertible(column.layout)) for name, column in columns.items()}
    unreadable = {
        name: UNFIT.format(events[name].type.content) for name in events.fields if name not in columns
    }
    return Table(pa.table(arrays), unreadable)


def schema_of(events: Any, wanted: Collection[str] | None = None) -> Schema:
    """The leaves of `events`. Those that Arrow cannot hold are left out, or an error if `wanted`."""

    def if_convertible(path: Path, layout: Any) -> Any:
        if not layout.is_union and not (layout.is_numpy and layout.dtype.kind == "c"):
            return layout
        name = ".".join(path)
        if is_named(name, wanted or ()):
            raise DataError(f'the field "{name}" is of type {layout.form.type}. Give it one real type.')
        return None

    no_events = ak.Array(events.layout.form.length_zero_array())
    return Schema(_batch(_kept(no_events, events.fields, if_convertible)).schema)


def chosen_columns(events: Any, paths: Iterable[Path]) -> dict[str, Any]:
    """The fields of `events`, with only the leaves at `paths`."""
    # Where every list is empty, a struct above a leaf may have no fields at all.
    wanted = {path[:depth] for path in paths for depth in range(1, len(path) + 1)}
    names = [name for name in events.fields if (name,) in wanted]
    return _kept(events, names, lambda path, layout: layout if path in wanted else None)


def _kept(events: Any, names: Iterable[str], keep: Callable[[Path, Any], Any]) -> dict[str, Any]:
    """Those fields of `events`, less the leaves for which `keep` gives `None`."""
    layouts = {name: _pruned(events[name].layout, (name,), keep) for name in names}
    return {name: ak.to_packed(layout) for name, layout in layouts.items() if layout is not None}


def _batch(columns: Mapping[str, Any]) -> Any:
    return pa.RecordBatch.from_pydict(
        {
            name: ak.to_arrow(_convertible(column.layout), extensionarray=False)
            for name, column in columns.items()
        }
    )


def _convertible(layout: Any) -> Any:
    """Awkward cannot convert lists or structs that are all null, unless a mask marks the nulls."""
    if layout.is_record:
        return layout.copy(contents=[_convertible(content) for content in layout.contents])
    if not (layout.is_list or layout.is_option or layout.is_indexed):
        return layout
    if layout.is_option and layout.length and not layout.content.length and not layout.content.is_unknown:
        layout = layout.to_ByteMaskedArray(True)
    return layout.copy(content=_convertible(layout.content))


def _pruned(layout: Any, path: Path, keep: Callable[[Path, Any], Any]) -> Any:
    """`layout` less the leaves for which `keep` gives `None`; `None` if none is left."""
    if layout.is_record:
        fields = {name: _pruned(layout.content(name), (*path, name), keep) for name in layout.fields}
        kept = {name: content for name, content in fields.items() if content is not None}
        if not kept:
            return None
        return ak.contents.RecordArray([*kept.values()], [*kept], layout.length, parameters=layout.parameters)
    if layout.is_union or not (layout.is_list or layout.is_option or layout.is_indexed):
        return keep(path, layout)
    content = _pruned(layout.content, path, keep)
    if content is not None and layout.is_indexed:
        # This drops the mark of a categorical, with which awkward cannot convert an empty array.
        return layout.copy(content=content, parameters=None)
    return None if content is None else layout.copy(content=content)


def check_has_fields(events: Any, name: str) -> None:
    if not events.fields and len(events):
        raise DataError(f"{name} has no fields. Use ak.Array({{'name': values}}).")


class MemoryReader:
    """The `Reader` of an `ak.Array`, cut into row groups so that lanes can mix it."""

    reads_array = True
    version_id: str | None = None
    inputs: Sequence[Origin] = ()

    def __init__(self, events: Any, name: str, wanted: Wanted) -> None:
        check_has_fields(events, name)
        self.events = events
        self.name = name
        self.schema = schema_of(events, wanted)
        self.partitions: Mapping[str, str | None] = {}
        self._edges = in_memory_edges(len(events))
        self.rows: Array = np.diff(self._edges)
        self._wanted = None if wanted is None else frozenset(wanted)

    @cached_property
    def values(self) -> dict[int, Array]:
        leaves = self.schema.under(self._wanted) if len(self.events) else []
        return {leaf.index: self._estimate_values(leaf) for leaf in leaves}

    def _estimate_values(self, leaf: Leaf) -> Array:
        if not leaf.shape or leaf.kind == "text":
            return self.rows
        sample = self.events[leaf.path][:: max(1, len(self.events) // _SAMPLED_ROWS)]
        count = max(int(ak.count(sample, axis=None)), len(sample))
        values: Array = self.rows * count // len(sample)
        return values

    @property
    def base(self) -> Reader:
        return self

    @cached_property
    def content_id(self) -> str:
        """A checksum of the length and of the first and last few values, which tells most arrays apart."""
        return digest([len(self.events), *(str(self.events[name]) for name in self.events.fields[:16])])

    def read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Iterator[Any]:
        events = self.events[self._edges[group] : self._edges[group + 1]]
        for start, stop in stretches(len(events), rows):
            yield events[start:stop]

    def rows_at(self, rows: Array) -> Any:
        """The rows with those rising numbers."""
        are_consecutive = rows[-1] - rows[0] + 1 == len(rows)
        return self.events[rows[0] : rows[-1] + 1] if are_consecutive else self.events[rows]
