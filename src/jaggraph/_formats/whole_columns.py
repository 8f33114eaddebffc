"""Whole top-level columns, in the types that their writer gave them. This is what `jaggraph convert` writes.

They are read as the loader reads them, as plain lists and structs, and are then cast to the stored types.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path as Folder
from typing import Any

import pyarrow as pa
from tqdm.auto import tqdm

from jaggraph._dataset.arrow_arrays import cast, schema_of_fields
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import (
    FileReader,
    Reader,
    ReadOptions,
    Wanted,
    agree_on_types,
    file_readers,
    open_file,
)
from jaggraph._dataset.row_groups import Rows
from jaggraph._dataset.schema import Leaf
from jaggraph._expressions.terms import FILE
from jaggraph._files.location import File
from jaggraph._formats.derived import Derived, Origins, arrow_batches
from jaggraph._formats.grouping import Grouping
from jaggraph._formats.opening import Opener, SourceFiles
from jaggraph._formats.pandas_index import UNNAMED, range_indexes, with_indexes
from jaggraph._settings.source import Join, Source

# Writers describe their columns under these keys, and their readers trust that over the columns.
_DESCRIPTIONS = (b"pandas", b"huggingface", b"ak:parameters", b"awkward_array_metadata")
# Spark trusts its own copy of the schema, and does without it.
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"


class WholeColumnOpener(Opener, ABC):
    """Opens a `Source` as the data module does, but with the top-level columns that a subclass chooses.

    In the subclass's methods, `argument` is that of `files` for the source's own files, and another for those
    of a joined table. Large tables are sorted in `folder`.
    """

    def __init__(self, files: SourceFiles, folder: Folder) -> None:
        super().__init__(None, folder)
        self.files = files

    def open(self) -> Dataset:
        return self.events(self.files.argument, self.files.source, None, ReadOptions())

    def tables(self, dataset: Dataset, file: int) -> Iterator[Any]:
        """The events of one file of what `open` gave, as Arrow tables. The first has no rows."""
        return _stored_tables(dataset, file, self.files.source)

    # What a subclass decides

    @abstractmethod
    def choose_trees(self, argument: str, files: Sequence[File]) -> Sequence[File]:
        """The same files, with the tree that is to be read of any that has several."""

    @abstractmethod
    def choose_columns(self, argument: str, reader: FileReader, names: list[str]) -> list[str] | None:
        """Those of a file's top-level columns, `names`, that are to be read; or `None` for all."""

    @abstractmethod
    def check_columns(self, argument: str, readers: Sequence[FileReader], columns: list[list[str]]) -> None:
        """Sees the open files, and the columns that were chosen of each."""

    @abstractmethod
    def tell(self, note: str) -> None:
        """Hears something that the user should know."""

    # The steps of `Opener`

    def of_files(
        self, argument: str, files: Sequence[File], wanted: Wanted, options: ReadOptions
    ) -> list[Reader]:
        readers = []
        columns = []
        for file in tqdm(self.choose_trees(argument, files), "Opening", leave=False, delay=0.5):
            first_look = open_file(file, (), options)
            names = _top_level_columns(first_look)
            chosen = self.choose_columns(argument, first_look, names)
            columns.append(names if chosen is None else chosen)
            # Now that the reader knows the columns, it measures them and tries those that may be unreadable.
            readers.append(open_file(file, chosen, options))
        agree_on_types(readers)
        self.check_columns(argument, readers, columns)
        return _with_only(argument, readers, columns)

    def report(self, grouping: Grouping, hits: Dataset) -> None:
        if grouping.restarts:
            self.tell(grouping.restarts)
        for later, first in grouping.carried.items():
            self.tell(f"the last event of {hits.readers[first].name} goes on in {hits.readers[later].name}.")

    @staticmethod
    def key_columns(keys: Collection[str]) -> set[str]:
        """The top-level columns that may hold those keys. One may be in a struct, or be pandas' index."""
        columns = {*keys, *(key.partition(".")[0] for key in keys)}
        if "index" in keys:
            columns.add(UNNAMED)
        return columns

    @staticmethod
    def adds_nothing(join: Join, column: str) -> bool:
        """Whether a table's column is a key, which the events have, or pandas' row numbers."""
        return column in join._column_keys().values() or column == UNNAMED


def _top_level_columns(reader: FileReader) -> list[str]:
    """A file's columns, readable or not, and then the named pandas indexes that it stores as a range."""
    stored = reader.stored_schema()
    indexes = range_indexes(stored, reader.rows.sum())
    return [
        *stored.names,
        *reader.schema.unreadable,
        *(name for name in indexes if name and name not in stored.names),
    ]


def _with_only(
    argument: str, readers: Sequence[FileReader], columns: Sequence[Collection[str]]
) -> list[Reader]:
    """Readers of the same files, each with just its `columns`, which are some of `_top_level_columns`."""
    dataset = Dataset(argument, {None: readers})
    narrowed = [_Narrowed(dataset, file, readers[file], names) for file, names in enumerate(columns)]
    indexes = {name for names in columns for name in names} - {UNNAMED}
    return with_indexes(dataset.of(narrowed), sorted(indexes)).readers


class _Narrowed(Derived):
    """A file with only some of its top-level columns."""

    def __init__(self, dataset: Dataset, file: int, reader: FileReader, names: Collection[str]) -> None:
        super().__init__(dataset, file, Origins([]))
        actual = [field for field in reader.schema.actual if field.name in names]
        stored = [field for field in reader.stored_schema() if field.name in names]
        self.schema = schema_of_fields(actual, stored, {})
        self.rows = dataset.rows[self._numbers]
        self._set_values(self._inner_values())

    def read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Iterator[Any]:
        return arrow_batches(self._dataset, self._numbers[group], [leaf.path for leaf in leaves], rows)


def _stored_tables(dataset: Dataset, file: int, source: Source) -> Iterator[Any]:
    """The events of one file of `source` as Arrow tables. The first has no rows, and gives the schema."""
    reader = dataset.readers[file]
    (base,) = file_readers([reader])
    keys = source._group_keys()
    is_reshaped = bool(keys or source.join or source.define)

    fields = {}
    for name in reader.schema.actual.names:
        field = reader.schema.stored_field(name)
        if is_reshaped:
            fields[name] = pa.field(name, _simplified(field.type))
        else:
            fields[name] = field.with_type(_writable(field.type))
    if "index" in keys and "index" not in base.schema.actual.names:
        fields.pop(UNNAMED, None)  # It is written as "index".
    paths = [leaf.path for leaf in reader.schema.leaves if leaf.path[0] in fields]

    # The `key=value` folders, and `file()` if it is a key, become columns too.
    constants = {name: name for name in reader.partitions}
    if FILE in keys:
        constants[FILE] = "file"
    for name, written_as in constants.items():
        leaf = dataset.locate(reader, (name,))
        if leaf is not None and written_as not in fields:
            fields[name] = pa.field(written_as, leaf.type)
            paths.append(leaf.path)

    names = list(fields)
    if keys:
        names.sort(key=lambda name: (name not in keys, name not in constants))
    stored = base.stored_schema()
    stale_keys = [_SPARK_SCHEMA]
    if is_reshaped or not set(names) <= set(stored.names):
        stale_keys += _DESCRIPTIONS
    metadata = {key: value for key, value in (stored.metadata or {}).items() if key not in stale_keys}
    schema = pa.schema([fields[name] for name in names], metadata)

    yield pa.Table.from_batches([], schema)
    for number in dataset.row_groups(file):
        for batch in arrow_batches(dataset, number, paths):
            yield pa.table([cast(batch[name], fields[name].type) for name in names], schema=schema)


def _writable(kind: Any) -> Any:
    """A stored type, but with the values of an ordered dictionary in its place.

    A dictionary is made anew from the values, in the order in which they come. That would be a false order.
    """
    if pa.types.is_dictionary(kind):
        return kind.value_type if kind.ordered else kind
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_writable(field.type)) for field in kind])
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_writable_items(kind), kind.list_size)
    if pa.types.is_list(kind):
        return pa.list_(_writable_items(kind))
    # Arrow cannot cast to a list view.
    if pa.types.is_large_list(kind) or pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        return pa.large_list(_writable_items(kind))
    return kind


def _writable_items(lists: Any) -> Any:
    return lists.value_field.with_type(_writable(lists.value_type))


def _simplified(kind: Any) -> Any:
    """The type of a column that was grouped or joined: without dictionaries, views or awkward's extension."""
    if getattr(kind, "extension_name", None) == "awkward":
        return _simplified(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _simplified(kind.value_type)
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(_simplified(kind.value_type)))
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else _writable(kind)
