"""Adds the columns of a side table to a dataset's rows, by a key or by place."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache, partial, reduce
from pathlib import Path as Folder
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaggraph._dataset.dataset import Dataset, advice_on_types
from jaggraph._dataset.reader import Reader, file_readers
from jaggraph._dataset.schema import is_list, is_named, unreadable_error
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Path
from jaggraph._formats.arrow_arrays import like, list_lengths, lists_of, schema_of_fields, unified
from jaggraph._formats.derived import Extended, Origins
from jaggraph._formats.keys import Keys, combined, conformed, distinct_keys, null_key, nulled_beyond, unknown
from jaggraph._formats.pairing import partners
from jaggraph._formats.side_table import Cursor, SideTable
from jaggraph._offsets import Array
from jaggraph._settings.source import Join


def _check_rows(events: Dataset, table: Dataset) -> None:
    """Raises unless a table without a key has a row for each event. Paired files are counted one by one."""
    is_paired = len(file_readers(events.readers)) == len(file_readers(table.readers)) == len(events.readers)
    if is_paired:
        sides = [[(each.name, each.rows.sum()) for each in side.readers] for side in (events, table)]
    else:
        sides = [[(f"the files of {side.readers[0].name}", side.first[-1])] for side in (events, table)]
    for (ours, events_count), (theirs, rows_count) in zip(*sides, strict=True):
        if events_count != rows_count:
            raise DataError(
                f"{table.argument}: there are {rows_count:,} rows in {theirs}, but {events_count:,} events "
                f"in {ours}. Without a key, rows are matched by place. Name the files that belong together, "
                "or give a key."
            )


class Joining:
    """One join. `names` has the new name of each of the table's columns, and `wanted` those to be read."""

    def __init__(
        self,
        dataset: Dataset,
        table: Dataset,
        join: Join,
        names: Mapping[str, str],
        wanted: Collection[str] | None,
        folder: Folder,
    ) -> None:
        self.join, self.table, self.columns = join, table, {new: old for old, new in names.items()}
        keys = join._column_keys()
        self.ours, self.theirs = Keys(dataset, list(keys)), Keys(table, list(keys.values()))
        self._partners = None
        if keys != join._keys():
            self._partners = partners(dataset.readers, table.readers, join.required)
        elif not keys:
            _check_rows(dataset, table)
        self.ours.meet(self.theirs)
        # The levels of lists above each key. A key that is a list in both tables is compared as a whole.
        pairs = zip(self.ours.leaves, self.theirs.leaves, strict=True)
        self.depths = [len(ours.shape) - len(theirs.shape) for ours, theirs in pairs] or [0]
        for leaf in self.theirs.leaves:
            if len(leaf.shape) > 1 or min(self.depths) < 0:
                raise self.theirs.refuse_type(leaf.name, leaf.describe())
        schema = unified([each for each in table.readers if each.rows.any()] or table.readers[:1], wanted)
        folders = [pa.field(leaf.name, leaf.type) for leaf in table.leaves() if leaf.index < 0]
        actual = pa.schema([each.with_nullable(True) for each in (*schema.actual, *folders)])
        levels = max(self.depths) + join.many

        def nested(fields: Any) -> list[Any]:
            wrapped = (reduce(lambda kind, _: pa.list_(kind), range(levels), each.type) for each in fields)
            return [
                pa.field(names[f.name], kind)
                for f, kind in zip(fields, wrapped, strict=True)
                if f.name in names
            ]

        unreadable = {}
        for reader in reversed(table.readers):  # so that the first file with a fault is named
            for name, why in reader.schema.unreadable.items():
                if wanted is not None and is_named(name, wanted):
                    raise unreadable_error(name, reader.name, why)
                unreadable[name] = f"in {reader.name}, {why}"
        unreadable = {
            names[name]: unreadable.get(name, why) for name, why in schema.unreadable.items() if name in names
        }
        self.added = schema_of_fields(nested(actual), nested(schema.stored or []), unreadable)
        usual = [
            leaf.path
            for leaf in table.leaves()
            if leaf.path[0] in names and leaf.path[0] in actual.names
            if wanted is None or any(map(leaf.within, wanted))
        ]
        self.values_per_row = {(names[path[0]], *path[1:]): table.values_per_row(path) for path in usual}
        make = partial(SideTable, self.theirs, schema=actual, usual=usual, many=join.many, folder=folder)
        self._tables, self._lock = lru_cache(2)(make), Lock()
        whole = Origins(table.readers, join.key, join.many, join.required, names)
        self.events = dataset.of([self._reader(dataset, file, whole) for file in range(len(dataset.readers))])

    def side_table(self, file: int) -> SideTable:
        """The rows that one of our files is joined to."""
        numbers = range(len(self.table))
        if self._partners is not None:
            numbers = self.table.row_groups(self._partners[file]) if file in self._partners else range(0)
        with self._lock:
            return self._tables(numbers)

    def table_name(self, file: int) -> str:
        readers = self.table.readers
        if self._partners is None and len(readers) > 1:
            return f"the table of {readers[0].name} and {len(readers) - 1} more file(s)"
        return readers[(self._partners or {}).get(file, 0)].name

    def _reader(self, dataset: Dataset, file: int, contents: Origins) -> Reader:
        own = dataset.readers[file]
        for leaf in (leaf for leaf in self.added.leaves if own.schema.find(leaf.path)):
            raise DataError(f'{own.name} has a column "{leaf.name}" already. Give the join another name.')
        if self._partners is not None:
            paired = [self.table.readers[self._partners[file]]] if file in self._partners else []
            contents = Origins(paired, self.join.key, self.join.many, self.join.required, self.columns)
        elif self.join.key is None:
            contents = Origins([contents], int(dataset.file_start[file]))
        return _Joined(self, dataset, file, contents)


class _Joined(Extended):
    def __init__(self, joining: Joining, dataset: Dataset, file: int, contents: Origins) -> None:
        super().__init__(dataset, file, contents, joining.added)
        self._joining, self._file = joining, file
        self._set_values(self._inner_values() | self._added_values())

    def _added_values(self) -> dict[Path, Array]:
        """About how many values each wanted column of the table gives to each row group."""
        joining, own = self._joining, self._inner_values()
        leaves = (leaf for path in joining.ours.paths for leaf in self._inner.schema.find(path))
        keys = reduce(np.maximum, (own.get(leaf.path, self.rows) for leaf in leaves), self.rows)
        if joining.join.many and joining.values_per_row and len(self.rows):
            table = joining.side_table(self._file)
            # The keys of one file of a pair are not counted, as that would read them all at the start.
            is_whole = table.stop - table.start == joining.table.first[-1]
            keys = keys * (
                (table.stop - table.start) / max(len(table.entries()) if is_whole else keys.sum(), 1)
            )
        return {path: keys * count for path, count in joining.values_per_row.items()}

    def _inputs(self, paths: Sequence[Path]) -> Collection[Path]:
        return self._joining.ours.paths if paths else ()

    def _extended(
        self, number: int, paths: Sequence[Path], batches: Iterator[Any]
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        joining, row = self._joining, int(self._dataset.first[number])
        theirs = [(joining.columns[path[0]], *path[1:]) for path in paths]
        for path in theirs:
            joining.table.common(path)  # raises if the table's files differ in it
        table = joining.side_table(self._file)
        cursor = Cursor(table, theirs)
        for batch in batches:
            if joining.join.key is None:
                found = cursor.take(np.arange(row, row + len(batch)))
                columns, row = dict(zip(found.schema.names, found.columns, strict=True)), row + len(batch)
            else:
                look_up = partial(self._looked_up, number, table, cursor)
                columns = self._in_lists(look_up, joining.ours.stored(batch, number), joining.depths)
            yield batch, {path[0]: columns[joining.columns[path[0]]] for path in paths}

    def _in_lists(
        self, look_up: Callable[[list[Any]], dict[str, Any]], keys: list[Any], depths: Sequence[int]
    ) -> dict[str, Any]:
        """The table's columns in the shape of the keys. A key of the event holds for each of its hits."""
        if not any(depths):
            return look_up(keys)
        # A column of nothing but nulls may have no lists.
        keys = [
            k.cast(pa.list_(k.type)) if d and not is_list(k.type) else k
            for k, d in zip(keys, depths, strict=True)
        ]
        lists, *others = (key for key, depth in zip(keys, depths, strict=True) if depth)
        counts = list_lengths(lists)
        if any((list_lengths(other) != counts).any() for other in others):
            names = " and ".join(self._joining.ours.names)
            raise DataError(f"the keys {names} of {self.name} are lists of different lengths. Choose others.")
        items = [
            key.flatten() if depth else key.take(np.arange(len(key)).repeat(counts))
            for key, depth in zip(keys, depths, strict=True)
        ]
        columns = self._in_lists(look_up, items, [max(depth - 1, 0) for depth in depths])
        return {name: like(lists, column) for name, column in columns.items()}

    def _looked_up(self, number: int, table: SideTable, cursor: Cursor, stored: list[Any]) -> dict[str, Any]:
        joining, join = self._joining, self._joining.join
        keys, null = self._comparable(stored, number, table)
        # Many hits share a sensor, so each distinct key is looked up once.
        distinct, places = distinct_keys(keys)
        counts, rows = table.find(distinct)
        if join.required and not join.many and not counts.all():
            missing = distinct[counts == 0]
            raise DataError(
                f"{joining.table_name(self._file)} has no row for {joining.theirs.shown(missing[0])} of "
                f"{self.name}{f', nor for {len(missing) - 1} or more other keys' * (len(missing) > 1)}. Join "
                "the table that belongs to this file; or set required to false, for nulls."
            )
        found = cursor.take(rows)
        if null is not None:
            places = pc.replace_with_mask(
                pa.array(np.full(len(null), len(counts)), places.type), pc.invert(null), places
            )
            counts = np.append(counts, 0)
        if not join.many and not counts.all():
            places = pa.array(counts.cumsum() - 1, mask=counts == 0).take(places)
        columns = (lists_of(column, counts) if join.many else column for column in found.columns)
        return {name: column.take(places) for name, column in zip(found.schema.names, columns, strict=True)}

    def _comparable(self, stored: list[Any], number: int, table: SideTable) -> tuple[Any, Any]:
        """The keys that are not null, as one column of the table's type; and which are null, if any is."""
        joining = self._joining
        parts = joining.ours.widened(stored, number) if len(stored[0]) else [("", pa.array([], pa.int64()))]
        other, must_match = joining.table_name(self._file), joining.join.required and not joining.join.many
        types = {}
        if table.stop > table.start:
            types = dict(zip(joining.ours.names, joining.theirs.types, strict=True))
        if not must_match:
            parts = [(name, nulled_beyond(part, types.get(name, part.type))) for name, part in parts]
        nulls = {name: null for name, part in parts if (null := unknown(part)) is not None}
        if nulls and must_match:
            raise null_key(min(nulls), self.name)
        null = reduce(pc.or_, nulls.values()) if nulls else None
        known = ((name, part if null is None else part.filter(pc.invert(null))) for name, part in parts)
        try:
            columns = [
                conformed(part, types.get(name, part.type), name, self.name, other) for name, part in known
            ]
        except DataError as error:
            raise DataError(f"{error}{advice_on_types([self])}") from None
        return combined(columns), null
