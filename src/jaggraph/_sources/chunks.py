"""Reads chosen columns of a dataset as chunks, through the user's `transform`.

A chunk is an `ak.Array` with a record for each row. It has a field for each column, and `ENTRY` and `GROUP`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._errors import DataError, Unusable, blaming, did_you_mean, located
from jaggraph._expressions.buffers import records
from jaggraph._expressions.evaluator import ENTRY, GROUP, field_of
from jaggraph._expressions.terms import Path
from jaggraph._sources.columns import column_of, empty_column
from jaggraph._sources.dataset import Dataset, NoColumn
from jaggraph._sources.memory import schema_of, to_awkward
from jaggraph._sources.row_groups import Rows
from jaggraph._sources.schema import Leaf, Schema


@dataclass(frozen=True)
class Transform:
    function: Callable[[Any], Any]
    columns: Sequence[str]

    def __call__(self, events: ak.Array, file: str) -> ak.Array:
        made = self.function(events)
        if not isinstance(made, ak.Array) or not made.fields or len(made) != len(events):
            raise DataError(
                f"transform must return an ak.Array of the {len(events)} events it was given from {file}, "
                "with more fields. To drop events, use cut."
            )
        return made


def place_in(chunk: ak.Array) -> Callable[[int | None], str]:
    """Words where one of a chunk's rows is, or with `None` the chunk."""
    file, start = chunk.attrs["file"], chunk.attrs["file_start"]
    return lambda row: file if row is None else f"row {chunk[ENTRY][row] - start} of {file}"


class ChunkReader:
    """A dataset whose columns are its own and those that `transform` gives, which come first.

    `made` is some of what `transform` gives. Without it, that is tried on the first rows.

    Attributes:
        types: The type of each column that has been declared.
    """

    def __init__(
        self,
        dataset: Dataset,
        transform: Transform | None,
        wanted: Collection[str],
        made: ak.Array | None = None,
    ) -> None:
        self.dataset, self._transform = dataset, transform
        self.types: dict[Path, Leaf] = {}
        self._inputs: list[Path] = []
        if transform is not None and made is None and len(dataset):
            self._inputs = inputs_of(transform, dataset)
            rows = min(1024, int(dataset.chunk_rows(self._inputs)[0]))
            made = self._transformed(next(dataset.read(0, self._inputs, rows)), 0)
        self._made = None if made is None else schema_of(made, wanted)

    def declare(self, path: Path) -> Leaf:
        """Finds a column's type in the schema. `read` then holds the column to it."""
        if made := self._made and self._made.find(path):
            leaf = made[0]
        else:
            try:
                leaf = self.dataset.common(path)
            except NoColumn as error:
                if self._made is None:
                    raise
                names = did_you_mean(".".join(path), self._made.actual.names)
                raise NoColumn(f"{error} transform does not give it either. {names}") from None
        if leaf.kind == "map":
            raise DataError(f'"{leaf.name}" is part of a map. Store it as a list of structs.')
        self.types[path] = leaf
        return leaf

    def leaves(self) -> list[Leaf]:
        """Every column that can be declared."""
        return [*(self._made.leaves if self._made else ()), *self.dataset.leaves()]

    def is_made(self, path: Path) -> bool:
        """Whether the column comes from `transform`."""
        return bool(self._made and self._made.find(path))

    def stored(self, paths: Collection[Path]) -> list[Path]:
        """The columns that must be decoded to give `paths`."""
        direct = [path for path in paths if not self.is_made(path)]
        return direct if len(direct) == len(paths) else list(dict.fromkeys(direct + self._inputs))

    def empty(self, group: int | None) -> ak.Array:
        """No rows, with the types of all declared columns."""
        columns = {field_of(path): empty_column(leaf).layout for path, leaf in self.types.items()}
        return _chunk(columns, range(0), group, self.dataset.readers[0].name, 0)

    def read(
        self,
        number: int,
        paths: Collection[Path],
        rows: Rows,
        group: int | None,
        stop: Event | None = None,
        hold: bool = True,
    ) -> Iterator[tuple[ak.Array, Any, ak.Array | None]]:
        """Row group `number`, `rows` at a time: each chunk, what was stored, and what `transform` made."""
        start, transformed = int(self.dataset.first[number]), any(map(self.is_made, paths))
        for stored in self.dataset.read(number, self.stored(paths), rows, stop, hold):
            made = self._transformed(stored, number) if transformed else None
            yield self.chunk(stored, made, paths, int(self.dataset.file[number]), start, group), stored, made
            start += len(stored)

    def chunk(
        self,
        stored: Any,
        made: ak.Array | None,
        paths: Collection[Path],
        file: int,
        start: int,
        group: int | None,
    ) -> ak.Array:
        """The chunk of rows from `entry` number `start` on, which are an Arrow batch or awkward events."""
        reader, file_start = self.dataset.readers[file], int(self.dataset.file_start[file])
        schema, columns = None if made is None else schema_of(made), {}
        for path in paths:
            if schema and self.is_made(path):
                source, leaf = made, self._as_at_first(schema, path, reader.name)
            else:
                source, leaf = stored, self.dataset.locate(reader, path)  # type: ignore[assignment]
            convert = partial(_column, source, leaf, self.types[path])
            try:
                columns[field_of(path)] = convert(None)
            except Unusable as error:
                rows = _chunk({}, range(start, start + len(stored)), None, reader.name, file_start)
                raise located(error, convert, len(stored), place_in(rows)) from None
        return _chunk(columns, range(start, start + len(stored)), group, reader.name, file_start)

    def _transformed(self, stored: Any, number: int) -> ak.Array:
        assert self._transform is not None
        return self._transform(to_awkward(stored, self._inputs), self.dataset.reader(number).name)

    def _as_at_first(self, made: Schema, path: Path, file: str) -> Leaf:
        leaf, first = next(iter(made.find(path)), None), self.types[path]
        if leaf is None or (
            leaf.kind != "null" and (leaf.kind, len(leaf.shape)) != (first.kind, len(first.shape))
        ):
            raise DataError(
                f'transform gave "{first.name}" as {first.describe()} at first, but as '
                f"{leaf.describe() if leaf else 'nothing'} for {file}. Give it one type."
            )
        return leaf


def inputs_of(transform: Transform, dataset: Dataset) -> list[Path]:
    """The columns that `transform` reads."""
    try:
        return [path for name in transform.columns for path in dataset.under(name)]
    except DataError as error:
        raise DataError(f"columns: {error}") from None


def _column(stored: Any, leaf: Leaf, common: Leaf, rows: slice | None) -> Any:
    with blaming(f'the column "{leaf.name}"'):
        return column_of(stored if rows is None else stored[rows], leaf, common)


def _chunk(
    layouts: Mapping[str, Any], entries: range, group: int | None, file: str, file_start: int
) -> ak.Array:
    numbers = {ENTRY: np.arange(entries.start, entries.stop)}
    if group is not None:
        numbers[GROUP] = np.full(len(entries), group)
    fields = {**layouts, **{name: ak.contents.NumpyArray(each) for name, each in numbers.items()}}
    return records(fields, len(entries), {"file": file, "file_start": file_start})
