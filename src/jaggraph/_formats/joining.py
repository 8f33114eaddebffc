"""Adds the columns of a side table to the rows of a dataset. No row is dropped, repeated or moved.

Two events with five hits, joined by `sensor` to a table under the name `geo`:

    events              table               added
    sensor              sensor   z          geo.sensor   geo.z
    [2, 1, 2]             1     0.5         [2, 1, 2]    [0.7, 0.5, 0.7]
    [3, 1]                2     0.7         [3, 1]       [0.9, 0.5]
                          3     0.9

The added columns have the shape of the key: one value for a key of the event, and a list for a key of its
hits. With `Join.many`, each key gets a list of all its rows in place of one value. Rows match in three ways:

- **By key**, in the whole table, as above.
- **Within paired files**, if `file()` is among the keys. Each file then has its own file of the table.
- **By position**, without a key. Row `i` of the table belongs to row `i` of the dataset.

The rows that get the columns are called events here, though they may be hits that are yet to be grouped.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaggraph._dataset.arrow_arrays import (
    list_lengths,
    lists_of,
    schema_of_fields,
    unified_schema,
    with_items,
)
from jaggraph._dataset.dataset import Dataset, advice_on_types
from jaggraph._dataset.reader import Reader, Wanted, file_readers, files_behind
from jaggraph._dataset.schema import Schema, is_list, is_named, unreadable_error
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Path
from jaggraph._files.mapped import MappedFiles
from jaggraph._formats.derived import Extended, Origins
from jaggraph._formats.keys import (
    KeyPart,
    Keys,
    cast_exactly,
    combined,
    distinct_keys,
    null_key_error,
    null_mask,
    nulled_unless_held,
)
from jaggraph._formats.pairing import partners
from jaggraph._formats.side_table import RowFetcher, SideTable
from jaggraph._hashing import digest
from jaggraph._offsets import Array
from jaggraph._settings.source import Join

# The side tables that joins share, by a digest of what each is made from, and by its row groups.
SharedTables = dict[tuple[str, range], SideTable]


class Joining:
    """One join of `table` to `dataset`: its checks, and all that the readers of the joined files share.

    Attributes:
        events: The result, which is `dataset` with the added columns.
        added: The schema of the added columns.
        table_columns: For each added top-level column, its name in the table.
        event_keys, table_keys: The key columns on each side.
        key_depths: For each key column, how many more levels of lists it has in the events than in the table.
        values_per_row: For each wanted added column, about how many values one row of the table holds.
    """

    def __init__(
        self,
        dataset: Dataset,
        table: Dataset,
        join: Join,
        names: Mapping[str, str],
        wanted: Wanted,
        files: MappedFiles,
        shared: SharedTables,
    ) -> None:
        """
        Args:
            names: For each top-level column of the table that is to be added, its new name.
            wanted: The columns that will be read, by the table's own names.
            files: Where the index or copy of a large table is kept.
            shared: The side tables of other joins with the same storage options. This join adds its own.
        """
        self.join = join
        self.table = table
        self.table_columns = {new: old for old, new in names.items()}
        self._new_names = names
        self._all_row_groups = range(len(table))

        keys = join._column_keys()
        self.event_keys = Keys(dataset, list(keys))
        self.table_keys = Keys(table, list(keys.values()))

        # For each file of the events, its file of the table. It is `None` unless `file()` is a key.
        self._partners: dict[int, int] | None = None
        pairs_files = keys != join._keys()
        if pairs_files:
            self._partners = partners(dataset.readers, table.readers, join.required)
        elif not keys:
            _check_row_counts(dataset, table)

        self.event_keys.agree_on_spelling(self.table_keys)
        self.key_depths = self._find_key_depths()

        # The types of a file with no rows are ignored.
        typed_readers = [reader for reader in table.readers if reader.rows.any()] or table.readers[:1]
        table_schema = unified_schema(typed_readers, wanted)
        fetched_schema = _fetched_schema(table, table_schema)
        self.added = schema_of_fields(
            self._added_fields(fetched_schema),
            self._added_fields(table_schema.stored or []),
            self._unreadable_columns(table_schema, wanted),
        )

        wanted_paths = self._wanted_paths(fetched_schema, wanted)
        self.values_per_row = {
            (names[path[0]], *path[1:]): table.values_per_row(path) for path in wanted_paths
        }
        self._new_side_table = partial(
            SideTable,
            self.table_keys,
            schema=fetched_schema,
            wanted_paths=wanted_paths,
            many=join.many,
            files=files,
        )
        self._kept_tables = self._tables_to_keep(dataset, shared, self._digest(fetched_schema, wanted_paths))
        if wanted_paths and self._all_row_groups in self._kept_tables:
            # Workers that are forked later inherit this, and would otherwise each make it in every epoch.
            with suppress(DataError):  # Reading the columns reports that.
                self._kept_tables[self._all_row_groups].load()

        self._whole_table = Origins(table.readers, join.key, join.many, join.required, names)
        self.events = dataset.of([self._joined_reader(dataset, file) for file in range(len(dataset.readers))])

    def side_table(self, file: int) -> SideTable:
        """The rows of the table that a file of the events may match."""
        numbers = self._row_groups_for(file)
        return self._kept_tables.get(numbers) or self._new_side_table(numbers, may_use_memory=True)

    def _row_groups_for(self, file: int) -> range:
        if self._partners is None:
            return self._all_row_groups
        if file in self._partners:
            return self.table.row_groups(self._partners[file])
        return range(0)

    def _tables_to_keep(self, dataset: Dataset, shared: SharedTables, name: str) -> dict[range, SideTable]:
        """The side tables that outlast a read, by their row groups. Any other is made for each read.

        A shuffle comes back to a file for each of its row groups, and there may be any number of pairs. So a
        pair's table is kept on disk, unless making it again each time takes no more rows than the events.
        """
        kept = {}
        for file, reader in enumerate(dataset.readers):
            numbers = self._row_groups_for(file)
            is_whole_table = numbers == self._all_row_groups
            table_rows = self.table.first[numbers.stop] - self.table.first[numbers.start]
            later_reads = len(dataset.row_groups(file)[1:])
            if is_whole_table or later_reads * table_rows > reader.rows.sum():
                if (name, numbers) not in shared:
                    shared[name, numbers] = self._new_side_table(numbers, may_use_memory=is_whole_table)
                kept[numbers] = shared[name, numbers]
        return kept

    def _digest(self, schema: Any, wanted_paths: list[Path]) -> str:
        """Equal for two joins only if their side tables are, and are reached with the same credentials."""
        readers = self.table.readers
        # Without a version, only the very same reader is known to have the same rows.
        versions = [reader.version_id or id(reader) for reader in readers]
        urls = [reader.file.source.url for reader in files_behind(readers)]
        keys = [self.table_keys.names, self.table_keys.conversions(), self.join.many]
        return digest([versions, urls, keys, schema.serialize().to_pybytes(), wanted_paths])

    def table_name(self, file: int) -> str:
        """Names the `side_table` of a file of the events in messages."""
        readers = self.table.readers
        if self._partners is not None:
            return readers[self._partners.get(file, 0)].name
        if len(readers) == 1:
            return readers[0].name
        return f"the table of {readers[0].name} and {len(readers) - 1} more file(s)"

    def _find_key_depths(self) -> list[int]:
        """A key that is a list on both sides, such as `[run, event]`, is compared whole, at depth 0."""
        if not self.event_keys.names:
            return [0]  # for the column of zeros that stands in for a key
        pairs = zip(self.event_keys.leaves, self.table_keys.leaves, strict=True)
        depths = [len(event_leaf.shape) - len(table_leaf.shape) for event_leaf, table_leaf in pairs]
        for leaf in self.table_keys.leaves:
            if len(leaf.shape) > 1 or min(depths) < 0:
                raise self.table_keys.type_error(leaf.name, leaf.describe())
        return depths

    def _added_fields(self, table_fields: Iterable[Any]) -> list[Any]:
        """The table's Arrow fields under their new names, inside the lists that the join puts around them."""
        list_levels = max(self.key_depths)
        if self.join.many:
            list_levels += 1
        fields = []
        for field in table_fields:
            if field.name in self._new_names:
                added_type = field.type
                for _ in range(list_levels):
                    added_type = pa.list_(added_type)
                fields.append(pa.field(self._new_names[field.name], added_type))
        return fields

    def _unreadable_columns(self, table_schema: Schema, wanted: Wanted) -> dict[str, str]:
        """Why some added columns cannot be read, by their new names. Raises if `wanted` names one."""
        reasons_in_files: dict[str, str] = {}
        for reader in self.table.readers:
            for name, reason in reader.schema.unreadable.items():
                if wanted is not None and is_named(name, wanted):
                    raise unreadable_error(name, reader.name, reason)
                reasons_in_files.setdefault(name, f"in {reader.name}, {reason}")
        return {
            self._new_names[name]: reasons_in_files.get(name, reason)
            for name, reason in table_schema.unreadable.items()
            if name in self._new_names
        }

    def _wanted_paths(self, fetched_schema: Any, wanted: Wanted) -> list[Path]:
        """The table's leaves that are added, readable and wanted."""
        readable_names = set(fetched_schema.names)
        paths = []
        for leaf in self.table.leaves():
            is_added = leaf.path[0] in self._new_names and leaf.path[0] in readable_names
            is_wanted = wanted is None or any(leaf.within(name) for name in wanted)
            if is_added and is_wanted:
                paths.append(leaf.path)
        return paths

    def _joined_reader(self, dataset: Dataset, file: int) -> Reader:
        reader = dataset.readers[file]
        for leaf in self.added.leaves:
            if reader.schema.find(leaf.path):
                raise DataError(
                    f'{reader.name} has a column "{leaf.name}" already. Give the join another name.'
                )
        return _Joined(self, dataset, file, self._origins_of_added(dataset, file))

    def _origins_of_added(self, dataset: Dataset, file: int) -> Origins:
        """All that a file's added columns depend on, besides that file. Checkpoints store its digest."""
        join = self.join
        if self._partners is not None:
            paired = [self.table.readers[self._partners[file]]] if file in self._partners else []
            return Origins(paired, join.key, join.many, join.required, self.table_columns)
        if join.key is None:
            return Origins([self._whole_table], int(dataset.file_start[file]))
        return self._whole_table


def _fetched_schema(table: Dataset, table_schema: Schema) -> Any:
    """The Arrow schema of the table's rows, with its `key=value` folders. A key without a row gets nulls."""
    folders = [pa.field(leaf.name, leaf.type) for leaf in table.leaves() if leaf.index < 0]
    return pa.schema([field.with_nullable(True) for field in (*table_schema.actual, *folders)])


def _check_row_counts(events: Dataset, table: Dataset) -> None:
    """Raises unless a table without a key has a row for each event. Paired files are counted one by one."""

    def compare(events_name: str, event_count: int, table_name: str, row_count: int) -> None:
        if event_count != row_count:
            raise DataError(
                f"{table.argument}: there are {row_count:,} rows in {table_name}, but {event_count:,} events "
                f"in {events_name}. Without a key, rows are matched by place. Name the files that belong "
                "together, or give a key."
            )

    is_paired = len(file_readers(events.readers)) == len(file_readers(table.readers)) == len(events.readers)
    if is_paired:
        for event_file, table_file in zip(events.readers, table.readers, strict=True):
            compare(event_file.name, event_file.rows.sum(), table_file.name, table_file.rows.sum())
    else:
        events_name = f"the files of {events.readers[0].name}"
        table_name = f"the files of {table.readers[0].name}"
        compare(events_name, events.first[-1], table_name, table.first[-1])


class _Joined(Extended):
    """The reader of one file of the events, with the table's columns."""

    def __init__(self, joining: Joining, dataset: Dataset, file: int, origins: Origins) -> None:
        super().__init__(dataset, file, origins, joining.added)
        self._joining = joining
        self._file = file
        self._set_values(self._inner_values() | self._added_values())

    def _added_values(self) -> dict[Path, Array]:
        """About how many values each wanted column of the table gives to each row group."""
        joining = self._joining
        matched_rows = self._keys_per_row_group()
        if joining.join.many and joining.values_per_row and len(self.rows):
            table = joining.side_table(self._file)
            # The keys of one file of a pair are not counted, as that would read them all at the start.
            is_whole_table = table.row_count == joining.table.first[-1]
            key_count = len(table.entries()) if is_whole_table else matched_rows.sum()
            rows_per_key = table.row_count / max(key_count, 1)
            matched_rows = matched_rows * rows_per_key
        return {path: matched_rows * per_row for path, per_row in joining.values_per_row.items()}

    def _keys_per_row_group(self) -> Array:
        """About how many keys each row group looks up: one for each event, or more if a key is a list."""
        inner_values = self._inner_values()
        counts = self.rows
        for path in self._joining.event_keys.paths:
            for leaf in self._inner.schema.find(path):
                counts = np.maximum(counts, inner_values.get(leaf.path, self.rows))
        return counts

    def _inputs(self, paths: Sequence[Path]) -> Collection[Path]:
        return self._joining.event_keys.paths if paths else ()

    def _extended(
        self, number: int, paths: Sequence[Path], batches: Iterator[Any]
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        joining = self._joining
        table_paths = [(joining.table_columns[path[0]], *path[1:]) for path in paths]
        for path in table_paths:
            joining.table.common(path)  # raises if the table's files differ in it
        table = joining.side_table(self._file)
        fetcher = RowFetcher(table, table_paths)
        lookup = _KeyLookup(joining, self, number, table, joining.table_name(self._file), fetcher)

        row = int(self._dataset.first[number])
        for batch in batches:
            if joining.join.key is None:
                table_rows = fetcher.take(np.arange(row, row + len(batch)))
                columns = dict(zip(table_rows.schema.names, table_rows.columns, strict=True))
            else:
                columns = lookup.columns_for(batch)
            row += len(batch)
            yield batch, {path[0]: columns[joining.table_columns[path[0]]] for path in paths}


class _KeyLookup:
    """Finds the table's rows for the keys in row group `number` of the events, which is of `reader`."""

    def __init__(
        self,
        joining: Joining,
        reader: Reader,
        number: int,
        table: SideTable,
        table_name: str,
        fetcher: RowFetcher,
    ) -> None:
        self._joining = joining
        self._reader = reader
        self._number = number
        self._table = table
        self._table_name = table_name
        self._fetcher = fetcher
        self._many = joining.join.many
        # With `many`, a key that has no rows just gets an empty list.
        self._must_match = joining.join.required and not self._many

    def columns_for(self, batch: Any) -> dict[str, Any]:
        """The table's columns for a batch of events, by the table's names and in the shape of the keys."""
        key_columns = self._joining.event_keys.stored(batch, self._number)
        return self._look_up_in_lists(key_columns, self._joining.key_depths)

    def _look_up_in_lists(self, key_columns: list[Any], depths: Sequence[int]) -> dict[str, Any]:
        """Flattens one level of lists, looks up their items, and puts the results into the same lists.

        A key of the event holds for each of its hits. So `run = [1, 2]` with `sensor = [[5, 6], [5]]` is
        looked up as `run = [1, 1, 2]` with `sensor = [5, 6, 5]`.
        """
        if not any(depths):
            return self._look_up(key_columns)

        list_columns = {}  # by their index among the key columns
        for index, column in enumerate(key_columns):
            if depths[index] > 0:
                # A column of nothing but nulls may have no lists.
                list_columns[index] = column if is_list(column.type) else column.cast(pa.list_(column.type))

        lists, *other_lists = list_columns.values()
        lengths = list_lengths(lists)
        if any((list_lengths(other) != lengths).any() for other in other_lists):
            names = " and ".join(self._joining.event_keys.names)
            raise DataError(
                f"the keys {names} of {self._reader.name} are lists of different lengths. Choose others."
            )

        items = []
        for index, column in enumerate(key_columns):
            if index in list_columns:
                items.append(list_columns[index].flatten())
            else:
                items.append(column.take(np.arange(len(column)).repeat(lengths)))
        item_depths = [max(depth - 1, 0) for depth in depths]
        columns = self._look_up_in_lists(items, item_depths)
        return {name: with_items(lists, column) for name, column in columns.items()}

    def _look_up(self, key_columns: list[Any]) -> dict[str, Any]:
        """The table's columns for flat keys: for each key a value or null, or with `many` a list."""
        keys, is_null = self._comparable(key_columns)
        # Many hits share a sensor, so each distinct key is looked up once.
        distinct, distinct_index = distinct_keys(keys)
        row_counts, rows = self._table.find(distinct)
        if self._must_match and not row_counts.all():
            raise self._missing_keys_error(distinct[row_counts == 0])
        fetched = self._fetcher.take(rows)

        if is_null is not None:
            # The null keys come back in, as one more distinct key that has no rows.
            index_of_null = pa.array(np.full(len(is_null), len(row_counts)), distinct_index.type)
            distinct_index = pc.replace_with_mask(index_of_null, pc.invert(is_null), distinct_index)
            row_counts = np.append(row_counts, 0)

        columns = dict(zip(fetched.schema.names, fetched.columns, strict=True))
        if self._many:
            return {
                name: lists_of(values, row_counts).take(distinct_index) for name, values in columns.items()
            }

        fetched_index = distinct_index
        if not row_counts.all():
            # `fetched` skips the keys that have no row. Those get a null index, and so null values.
            fetched_row_of_distinct = pa.array(row_counts.cumsum() - 1, mask=row_counts == 0)
            fetched_index = fetched_row_of_distinct.take(distinct_index)
        return {name: values.take(fetched_index) for name, values in columns.items()}

    def _comparable(self, key_columns: list[Any]) -> tuple[Any, Any]:
        """The keys that are not null, combined in the table's types; and a mask of the null ones, if any."""
        if len(key_columns[0]) == 0:
            return pa.array([], pa.int64()), None
        parts = self._joining.event_keys.widened(key_columns, self._number)
        if not self._must_match:
            parts = [
                KeyPart(part.name, nulled_unless_held(part.values, self._type_in_table(part)))
                for part in parts
            ]

        is_null = self._null_keys(parts)
        if is_null is not None:
            is_valid = pc.invert(is_null)
            parts = [KeyPart(part.name, part.values.filter(is_valid)) for part in parts]

        file = self._reader.name
        cast = []
        for part in parts:
            try:
                cast.append(cast_exactly(part, self._type_in_table(part), file, self._table_name))
            except DataError as error:
                raise DataError(f"{error}{advice_on_types([self._reader], part.name)}") from None
        return combined(cast), is_null

    def _type_in_table(self, part: KeyPart) -> Any:
        """The widened type of a key in the table. If that has no rows or no key columns, any will do."""
        names = self._joining.event_keys.names
        if self._table.row_count == 0 or not names:
            return part.values.type
        return self._joining.table_keys.types[names.index(part.name)]

    def _null_keys(self, parts: list[KeyPart]) -> Any:
        """A mask of the keys that have a null part, or `None`. Raises if every key must match."""
        masks = []
        for part in parts:
            mask = null_mask(part.values)
            if mask is None:
                continue
            if self._must_match:
                raise null_key_error(part.name, self._reader.name)
            masks.append(mask)
        return reduce(pc.or_, masks) if masks else None

    def _missing_keys_error(self, missing: Array) -> DataError:
        key = self._joining.table_keys.shown(missing[0])
        others = f", nor for {len(missing) - 1} or more other keys" if len(missing) > 1 else ""
        return DataError(
            f"{self._table_name} has no row for {key} of {self._reader.name}{others}. Join the table that "
            "belongs to this file; or set required to false, for nulls."
        )
