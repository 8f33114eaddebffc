"""Makes chunks of the rows that were read from a dataset, through the user's `transform`.

A chunk is an `ak.Array` with a record for each row. It has a field for each column, and `ENTRY` and `GROUP`.
Its rows may come from many files. Their entries rise, and tell where each row is.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import awkward as ak
import numpy as np

from jaggraph._dataset.columns import column_of, empty_column, null_column
from jaggraph._dataset.dataset import Dataset, NoColumn
from jaggraph._dataset.memory import schema_of
from jaggraph._dataset.pieces import Piece, join, read_pieces
from jaggraph._dataset.plain_lists import PlainLists
from jaggraph._dataset.reader import Reader
from jaggraph._dataset.record_columns import with_plain_columns
from jaggraph._dataset.row_groups import Rows
from jaggraph._dataset.schema import Leaf, Schema, can_hold
from jaggraph._dataset.transform import Transform
from jaggraph._dataset.user_arrays import user_array
from jaggraph._errors import DataError, Unusable, blaming, did_you_mean, located
from jaggraph._expressions.buffers import records
from jaggraph._expressions.evaluator import field_of
from jaggraph._expressions.terms import ENTRY, GROUP, Path
from jaggraph._offsets import Array

TRIAL_ROWS = 1024  # on which `transform` is tried, to learn the types that it gives

P = ParamSpec("P")
R = TypeVar("R")
ChunkSteps = Callable[Concatenate[ak.Array, P], Iterator[R]]


def place_in(chunk: ak.Array) -> Callable[[int | None], str]:
    """Words where one of a chunk's rows is, or with `None` the chunk."""
    dataset = chunk.attrs["dataset"]
    entries = ak.to_numpy(chunk[ENTRY])
    return lambda row: dataset.describe_files(entries) if row is None else dataset.describe_row(entries[row])


def naming_the_row(steps: ChunkSteps[P, R]) -> ChunkSteps[P, R]:
    """Makes an error in a chunk's values a `DataError` with the expression, the file and the row."""

    @wraps(steps)
    def named(rows: ak.Array, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        try:
            yield from steps(rows, *args, **kwargs)
        except Unusable as error:

            def retry(some: slice) -> list[R]:
                return list(steps(rows[some], *args, **kwargs))

            raise located(error, retry, len(rows), place_in(rows)) from None

    return named


class ChunkReader:
    """A dataset whose columns are its own, except where `transform` adds or changes one.

    Args:
        wanted: The columns that the settings name.
        changes: Some of what `transform` changes. Without it, the function is tried on the first rows.
        stand_ins: The types of columns that no file of the dataset has, and that are to be read as nulls.

    Attributes:
        types: The type of each column that has been declared.
        transform_columns: The leaves that the argument `columns` names.
    """

    def __init__(
        self,
        dataset: Dataset,
        transform: Transform | None,
        wanted: Collection[str],
        changes: ak.Array | None = None,
        stand_ins: Mapping[Path, Leaf] | None = None,
    ) -> None:
        self.dataset = dataset
        self._transform = transform
        self.has_transform = transform is not None
        self._stand_ins = stand_ins or {}
        self.types: dict[Path, Leaf] = {}
        self.transform_columns = [] if transform is None else transform.own_inputs(dataset)
        self._inputs = [] if transform is None else transform.inputs(dataset, wanted)
        self._input_names = {".".join(path).removeprefix(".") for path in self._inputs}
        if transform is not None and changes is None and len(dataset):
            rows = min(TRIAL_ROWS, int(dataset.chunk_rows(self._inputs)[0]))
            changes = self.changes(next(dataset.read(0, self._inputs, rows)), np.arange(rows))
        self._changed_schema = None if changes is None else schema_of(changes, wanted)

    def declare(self, path: Path) -> Leaf:
        """Finds a column's type in the schema. `read` then holds the column to it."""
        made = self._changed_schema.find(path) if self._changed_schema else []
        leaf = self._in_all_files(made[0], path) if made else self._stored_type(path)
        if leaf.kind == "map":
            raise DataError(f'"{leaf.name}" is part of a map. Store it as a list of structs.')
        self.types[path] = leaf
        return leaf

    def _stored_type(self, path: Path) -> Leaf:
        try:
            leaf = self._stand_ins.get(path) or self.dataset.common(path)
        except NoColumn as error:
            if self._changed_schema is None:
                raise
            names = did_you_mean(".".join(path), (leaf.name for leaf in self._changed_schema.leaves))
            raise NoColumn(f"{error} transform does not give it either. {names}") from None
        _refuse_dropped(leaf, self._changed_schema)
        return leaf

    def _in_all_files(self, made: Leaf, path: Path) -> Leaf:
        """The type of a column that `transform` gave for the first file.

        If that is the type that it got, it will give those of the other files too, which may be wider.
        """
        first = self.dataset.locate(self.dataset.reader(0), path) if len(self.dataset) else None
        if first is None or (first.kind, first.dtype, first.shape) != (made.kind, made.dtype, made.shape):
            return made
        return replace(self.dataset.common(path), path=made.path)

    def leaves(self) -> list[Leaf]:
        """Every column that can be declared."""
        return [*(self._changed_schema.leaves if self._changed_schema else ()), *self.dataset.leaves()]

    def is_made(self, path: Path) -> bool:
        """Whether `transform` was seen to add or change the column."""
        return bool(self._changed_schema and self._changed_schema.find(path))

    def is_transformed(self, path: Path) -> bool:
        """Whether the column passes through `transform`, which may change it in any chunk."""
        return self.is_made(path) or ".".join(path).removeprefix(".") in self._input_names

    def may_be_absent(self, path: Path) -> bool:
        """Whether some rows are known to lack the column."""
        return path in self._stand_ins or self.dataset.is_partial(path)

    def stored(self, paths: Collection[Path]) -> list[Path]:
        """The columns that must be decoded to give `paths`."""
        direct = [path for path in paths if not self.is_transformed(path)]
        return direct if len(direct) == len(paths) else direct + self._inputs

    def empty(self, group: int | None) -> ak.Array:
        """No rows, with the types of all declared columns."""
        columns = {field_of(path): empty_column(leaf).layout for path, leaf in self.types.items()}
        return self._chunk(columns, np.arange(0), group)

    def read(
        self,
        number: int,
        paths: Collection[Path],
        rows: Rows,
        group: int | None,
    ) -> Iterator[tuple[ak.Array, Any, ak.Array | None]]:
        """Row group `number`, `rows` at a time: each chunk, what was stored, and what `transform` changed."""
        for piece in read_pieces(self.dataset, number, self.stored(paths), rows):
            chunk, changes = self.joined([piece], paths, group)
            yield chunk, piece.stored, changes

    def joined(
        self, pieces: Sequence[Piece], paths: Collection[Path], groups: Array | int | None
    ) -> tuple[ak.Array, ak.Array | None]:
        """The chunk of a list from `joinable`, and what `transform` changed. `groups` is as for `chunk`."""
        stored, entries = join(self.dataset, pieces)
        try:
            changes = self.changes(stored, entries) if any(map(self.is_transformed, paths)) else None
            return self.chunk(stored, changes, paths, entries, groups), changes
        except Exception as error:
            failure = error
        # If one piece fails by itself, its error is better, since it names one file.
        if len(pieces) > 1:
            for piece in pieces:
                self.joined([piece], paths, None)
        raise failure

    def as_user_array(self, stored: Any, paths: Collection[Path], reader: Reader) -> ak.Array:
        """Those columns of rows that were read from a file like `reader`'s. Those that it lacks are null."""
        leaves = self.dataset.leaves_of(reader, paths)
        present = [leaf for leaf in leaves.values() if leaf]
        stored = with_plain_columns(stored, [leaf.path[0] for leaf in present])
        events = user_array(stored, present, reader.base.schema)
        for path, leaf in leaves.items():
            if leaf is None and len(path) == 1:
                absent = self._stand_ins.get(path) or self.dataset.common(path)
                events = ak.with_field(events, null_column(len(events), absent), path[0])
        return events

    def changes(self, stored: Any, entries: Array) -> ak.Array:
        """The fields that `transform` adds to or changes in the rows that have those `entries`."""
        assert self._transform is not None
        events = self.as_user_array(stored, self._inputs, self.dataset.reader_of_row(entries[0]))
        return self._transform.changes(events, entries, self.dataset.describe_files(entries))

    def chunk(
        self,
        stored: Any,
        changes: ak.Array | None,
        paths: Collection[Path],
        entries: Array,
        groups: Array | int | None = None,
    ) -> ak.Array:
        """The chunk of the rows that have those `entries`, which are an Arrow batch or awkward events.

        `groups` is what `group()` gives, for each row or for all.
        """
        reader = self.dataset.reader_of_row(entries[0] if len(entries) else 0)
        changed_schema = None if changes is None else schema_of(changes)

        plain_lists = PlainLists(stored)
        columns = {}
        for path in paths:
            declared = self.types[path]
            changed = changed_schema.find(path) if changed_schema else []
            leaf = changed[0] if changed else self.dataset.locate(reader, path)
            if not changed:
                _refuse_dropped(leaf, changed_schema)
            if changed or self.is_made(path):
                _check_as_at_first(leaf, declared, self.dataset.describe_files(entries))
            if leaf is None:
                columns[field_of(path)] = null_column(len(stored), declared).layout
                continue

            if not changed and (layout := plain_lists.column(leaf, declared)) is not None:
                columns[field_of(path)] = layout
                continue

            source = changes if changed else with_plain_columns(stored, leaf.path[:1])
            convert = partial(_column, source, leaf, declared)
            try:
                columns[field_of(path)] = convert(None)
            except Unusable as error:
                raise located(error, convert, len(stored), place_in(self._chunk({}, entries))) from None
        return self._chunk(columns, entries, groups)

    def _chunk(
        self, layouts: Mapping[str, Any], entries: Array, groups: Array | int | None = None
    ) -> ak.Array:
        fields = {**layouts, ENTRY: ak.contents.NumpyArray(entries)}
        if groups is not None:
            fields[GROUP] = ak.contents.NumpyArray(np.full(len(entries), groups))
        return records(fields, len(entries), {"dataset": self.dataset})


def _refuse_dropped(stored: Leaf | None, changed: Schema | None) -> None:
    """Raises if `transform` replaced a struct by one without that field, which may no longer fit it."""
    if stored and changed and stored.column in changed.actual.names:
        raise DataError(
            f'transform returns "{stored.column}" without "{stored.name}". What it returns replaces what it '
            "got, so keep that field, as ak.with_field does, or give the result another name."
        )


def _check_as_at_first(leaf: Leaf | None, first: Leaf, file: str) -> None:
    if leaf is None or not can_hold(first, leaf):
        raise DataError(
            f'transform gave "{first.name}" as {first.describe()} at first, but as '
            f"{leaf.describe() if leaf else 'nothing'} for {file}. Give it one type."
        )


def _column(stored: Any, leaf: Leaf, common: Leaf, rows: slice | None) -> Any:
    with blaming(f'the column "{leaf.name}"'):
        return column_of(stored if rows is None else stored[rows], leaf, common)
