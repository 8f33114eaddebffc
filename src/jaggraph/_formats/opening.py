"""Opens what a split names: paths, arrays in memory, and `Source`s.

A path gives a reader for each of its files. A `Source` is opened in steps, each of which makes new readers
from those of the step before:

    its files -> pandas indexes and definitions that are keys -> tables with a row for each hit and no key
              -> group_by -> the other joined tables -> define

The files of a `Source`, and those of a joined table, may be `Source`s in turn.

Throughout, `argument` names what is being opened in errors, as in `train.signal` or `train.join.truth`.
"""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import Reader, ReadOptions, Wanted, agree_on_types, file_readers, open_file
from jaggraph._dataset.table_reader import TableReader
from jaggraph._errors import DataError
from jaggraph._files.finding import NO_FILTER, FileFilter, find_files
from jaggraph._files.location import File
from jaggraph._files.mapped import MappedFiles
from jaggraph._files.store import folder as index_folder
from jaggraph._formats.grouping import Grouping
from jaggraph._formats.joining import Joining, SharedTables
from jaggraph._formats.keys import Keys
from jaggraph._formats.pairing import in_order_of
from jaggraph._formats.pandas_index import with_indexes
from jaggraph._settings.fingerprint import plain_digest
from jaggraph._settings.source import Join, Source, paths_of, saved_items
from jaggraph._settings.tables import Table, is_in_memory
from jaggraph._workers import default_workers, with_progress

if TYPE_CHECKING:
    from jaggraph._formats.defining import Defining

_REMOTE_THREADS = 16  # that open remote files. They mostly wait for the server.


def open_dataset(
    argument: str,
    groups: Mapping[str | None, Sequence[Any]],
    wanted: Wanted = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    overlap: bool = False,
    array_name: str | None = None,
    texts: Collection[str] = (),
    define: Mapping[str, str] | None = None,
    shared_tables: SharedTables | None = None,
) -> Dataset:
    """Opens the dataset of a split.

    Args:
        argument: Names the dataset in errors.
        groups: The paths, arrays or `Source`s of each named group. A split without names has the key `None`.
        wanted: The columns that will be read.
        storage_options: For fsspec.
        overlap: Whether named groups may share files.
        array_name: Names an `ak.Array` in errors.
        texts: The columns that were text when a checkpoint's model was trained.
        define: The data module's, whose names `Source.group_by` may use.
        shared_tables: The side tables of other datasets with the same `storage_options`. New ones join it.
    """
    opener = Opener(storage_options, index_folder(), array_name, shared_tables, define)
    options = ReadOptions(texts=frozenset(texts))
    readers = {}
    readers_of_paths = []  # of the groups that have nothing but paths
    for name, items in groups.items():
        group_argument = argument if name is None else f"{argument}.{name}"
        readers[name] = opener.readers(group_argument, items, wanted, options)
        if all(isinstance(item, str) for item in items):
            readers_of_paths += readers[name]
    if len(groups) > 1:
        agree_on_types(readers_of_paths)
    return Dataset(argument, readers, overlap=overlap)


def filter_of(
    source: Source, storage_options: Mapping[str, Any] | None = None, outer: FileFilter = NO_FILTER
) -> FileFilter:
    """How to list the files of a source: those of its joined tables are left out, even in the same folder.

    `outer` is the filter of any source that this one lies within.
    """
    may_be_csv = outer.may_be_csv or source.csv is not None
    tables = set(outer.tables)
    for join in source.join.values():
        with suppress(DataError):  # Opening the table reports that.
            files = list(event_files("", join.files, storage_options, FileFilter((), may_be_csv)))
            # A named tree leaves the rest of its file free to hold the events.
            tables.update(file.place for file in files if file.tree is None)
    return FileFilter(tables, may_be_csv, has_reader=outer.has_reader or source.reader is not None)


def event_files(
    argument: str,
    items: Sequence[Any],
    storage_options: Mapping[str, Any] | None = None,
    search: FileFilter = NO_FILTER,
) -> Iterator[File]:
    """Lists the files that have the events of some paths and `Source`s, without opening them."""
    for item in items:
        if isinstance(item, str):
            yield from find_files([item], argument, storage_options, search)
        elif isinstance(item, Source):
            inner_search = filter_of(item, storage_options, search)
            yield from event_files(argument, item.files, storage_options, inner_search)


class SourceFiles:
    """The files of one `Source`, for a tool that works without a data module. Making one touches no file.

    Attributes:
        keys: The columns by which rows are grouped or joined.
    """

    def __init__(self, argument: str, source: Source) -> None:
        self.argument = argument
        self.source = source
        self.keys = source._all_keys()

    @property
    def is_keyed_by_file(self) -> bool:
        """Whether `file()` is a key of the grouping or of a join."""
        return self.source._keeps_files_apart()

    @property
    def shown_paths(self) -> list[str]:
        """The files, folders, globs and URLs, without their credentials."""
        return [saved_items([path]) for path in self.source.files]

    @property
    def shown_settings(self) -> dict[str, Any]:
        """The arguments of the `Source` that are set, in plain types and without credentials."""
        return dict(saved_items([self.source]))

    def event_files(self, paths: Sequence[str] | None = None) -> list[File]:
        """The files with the events; or those that there would be, with `paths` in place of the source's."""
        items = self.source.files if paths is None else paths
        return list(event_files(self.argument, items, search=filter_of(self.source)))

    def table_files(self, argument: str) -> list[File]:
        """The files of all joined tables. `argument` names them in errors."""
        search = FileFilter(may_be_csv=self.source.csv is not None)
        files = []
        for join in self.source.join.values():
            for path in paths_of(join.files, with_tables=True):
                files += find_files([path], argument, None, search)
        return files

    def open(self) -> Dataset:
        """The events, as a data module gets them."""
        return open_dataset(self.argument, {None: [self.source]})

    def error_of(self, file: File) -> DataError | None:
        """Why one of the `event_files` cannot be opened, if it cannot."""
        try:
            open_file(file, None, ReadOptions(self.source.csv, function=self.source.reader))
        except DataError as error:
            return error
        return None


class Opener:
    """Makes the readers of paths, arrays and `Source`s. Large tables are sorted in `folder`.

    `WholeColumnOpener` overrides `of_files`, `report` and `column_names`.
    """

    def __init__(
        self,
        storage_options: Mapping[str, Any] | None,
        folder: Path,
        array_name: str | None = None,
        shared_tables: SharedTables | None = None,
        define: Mapping[str, str] | None = None,
    ) -> None:
        self._define = define or {}
        self._storage_options = storage_options
        self._array_name = array_name
        self._mapped_files = MappedFiles(folder)
        self._shared_tables = {} if shared_tables is None else shared_tables
        self._table_readers: dict[str, list[Reader]] = {}  # by a digest of how they were opened

    def readers(
        self,
        argument: str,
        items: Sequence[Any],
        wanted: Wanted,
        options: ReadOptions,
        tables: Collection[Any] = (),
    ) -> list[Reader]:
        """A reader for each file or array of `items`, which are all arrays, or else paths and `Source`s.

        `tables` has the `File.place` of joined files, which are left out of folders and globs.
        """
        if not items:
            raise DataError(
                f"{argument} names no files. If that list came from a glob, nothing matched it. If it came "
                "from a checkpoint, it was an ak.Array or another table in memory, which is not saved: pass "
                "it again."
            )
        if is_in_memory(items[0]):
            return [self._of_memory(argument, events, wanted) for events in items]

        readers: list[Reader] = []
        search = _filter_for(options, tables)
        try:
            # Consecutive paths are opened together, so that their files agree on types.
            for are_paths, consecutive in groupby(items, lambda item: isinstance(item, str)):
                if are_paths:
                    files = find_files(consecutive, argument, self._storage_options, search)
                    readers += self.of_files(argument, files, wanted, options)
                else:
                    for source in consecutive:
                        readers += self.events(argument, source, wanted, options, tables).readers
        except DataError as error:
            if str(error).startswith((f"{argument}:", f"{argument}.")):
                raise error from None
            raise DataError(f"{argument}: {error}") from None
        return readers

    def _of_memory(self, argument: str, events: Any, wanted: Wanted) -> Reader:
        if isinstance(events, Table):
            return TableReader(events, f"the table given as {argument}", wanted)
        # Imported here, so that `jaggraph convert` does not wait for awkward.
        from jaggraph._dataset.memory import MemoryReader

        return MemoryReader(events, self._array_name or f"the array given as {argument}", wanted)

    def of_files(
        self, argument: str, files: Sequence[File], wanted: Wanted, options: ReadOptions
    ) -> list[Reader]:
        """Opens some files, and has them agree on the types of their columns."""
        # A text file is read whole to find its types, while most other formats have them in a footer.
        first_format = files[0].format_by_suffix()
        is_read_whole = (first_format is not None and first_format.is_read_whole) or options.csv is not None
        label = f"Reading the types of {argument}" if is_read_whole else None
        if options.function is not None:
            threads = 0  # The user's function may not be safe on threads, and it gets the random generators.
            label = f"Reading {argument}"
        elif not all(file.local for file in files):
            threads = _REMOTE_THREADS
        elif is_read_whole:
            threads = default_workers(1)
        else:
            threads = 0

        open_one = partial(open_file, wanted=wanted, options=options)
        readers: list[Reader] = list(with_progress(open_one, files, threads, label, "footers"))
        agree_on_types(readers)
        return readers

    def events(
        self,
        argument: str,
        source: Source,
        wanted: Wanted,
        options: ReadOptions,
        tables: Collection[Any] = (),
    ) -> Dataset:
        """The dataset of one `Source`, after all its steps. `tables` is as for `readers`."""
        keys = list(source._group_keys())
        for join in source.join.values():
            keys.extend(join._column_keys())
        options = options.within_source(source.csv, source.reader, keys)

        needed = set(keys)  # the columns that the source itself reads
        if source.define:
            needed.update(_defining(source.define).input_names)
        for key in source._group_keys():
            if definitions := self._definitions_with(key, source):
                needed.update(_defining(definitions, [key]).input_names)
        if wanted is not None:
            wanted = needed.union(wanted)

        search = filter_of(source, self._storage_options, _filter_for(options, tables))
        wanted_of_files = None if wanted is None else _not_joined(wanted, source)
        readers = self.readers(argument, source.files, wanted_of_files, options, search.tables)

        dataset = Dataset(argument, {None: readers})
        dataset = with_indexes(dataset, _not_joined(keys, source))
        define = dict(source.define)
        for key in source._group_keys():
            definitions = self._definitions_with(key, source)
            if definitions and not dataset.has((key,)):
                dataset = _defining(definitions, [key]).events(dataset)
                define.pop(key, None)
        dataset = self._grouped_and_joined(argument, source, dataset, wanted, options)
        return _defining(define).events(dataset) if define else dataset

    def _definitions_with(self, name: str, source: Source) -> Mapping[str, Any] | None:
        """The `define` that has that name: the source's own, or else the data module's."""
        return next((define for define in (source.define, self._define) if name in define), None)

    def _grouped_and_joined(
        self, argument: str, source: Source, dataset: Dataset, wanted: Wanted, options: ReadOptions
    ) -> Dataset:
        """Applies a source's `group_by` and `join` to the dataset of its files."""
        tables: dict[str, Dataset] = {}  # those that have been opened, by the name of their join
        pending_joins = dict(source.join)

        group_keys = source._group_keys()
        if group_keys:
            # Without a key, only its length shows whether a table has a row for each hit or for each event.
            joins_without_key = {name: join for name, join in source.join.items() if join.key is None}
            for name, join in joins_without_key.items():
                tables[name] = self._open_table(argument, name, join, dataset, tables, wanted, options)
                has_row_per_hit = tables[name].first[-1] == dataset.first[-1]
                if has_row_per_hit:
                    dataset = self.joined(dataset, name, join, tables[name], wanted)
                    del pending_joins[name]

            grouping = Grouping(dataset, group_keys, source._keeps_files_apart(), self._mapped_files)
            self.report(grouping, dataset)
            dataset = grouping.events(wanted)

        for name, join in pending_joins.items():
            if name not in tables:
                tables[name] = self._open_table(argument, name, join, dataset, tables, wanted, options)
            dataset = self.joined(dataset, name, join, tables[name], wanted)
        return dataset

    def report(self, grouping: Grouping, hits: Dataset) -> None:
        """Tells the user what is worth knowing of the events that the files of `hits` share."""
        if grouping.restarts:
            warnings.warn(f"{hits.argument}: {grouping.restarts}", stacklevel=1)

    def joined(self, dataset: Dataset, name: str, join: Join, table: Dataset, wanted: Wanted) -> Dataset:
        """`dataset` with the columns of `table`, which is joined under `name`."""
        names = self.column_names(dataset, name, join, table)
        wanted = _wanted_of_table(name, wanted)
        return Joining(dataset, table, join, names, wanted, self._mapped_files, self._shared_tables).events

    def column_names(self, dataset: Dataset, name: str, join: Join, table: Dataset) -> dict[str, str]:
        """For each top-level column of a joined table, what it is called among the events' columns."""
        columns = [leaf.path[0] for leaf in table.leaves()]
        columns.extend(table.unreadable())
        return {column: f"{name}.{column}" for column in columns}

    def _open_table(
        self,
        argument: str,
        name: str,
        join: Join,
        dataset: Dataset,
        earlier_tables: Mapping[str, Dataset],
        wanted: Wanted,
        options: ReadOptions,
    ) -> Dataset:
        """Opens the table that is to be joined to `dataset` under `name`."""
        argument = f"{argument}.join.{name}"
        keys = join._column_keys()
        table_keys = list(keys.values())
        options = options.within_join(name, table_keys, _stored_key_types(dataset, earlier_tables, keys))
        wanted = _wanted_of_table(name, wanted)
        if wanted is not None:
            wanted = frozenset([*wanted, *table_keys])

        # Many sources may join one table. An array or a `Source` is known by its identity.
        items = [item if isinstance(item, str) else id(item) for item in join.files]
        request = plain_digest([name, items, wanted, options])
        if request not in self._table_readers:
            self._table_readers[request] = self.readers(argument, join.files, wanted, options)
        readers = self._table_readers[request]
        if join.key is None:
            readers = in_order_of(dataset.readers, readers)
        return with_indexes(Dataset(argument, {None: readers}), table_keys)


def _defining(define: Mapping[str, Any], names: Collection[str] | None = None) -> "Defining":
    # Imported here, so that `jaggraph convert` does not wait for awkward.
    from jaggraph._formats.defining import Defining

    return Defining(define, names)


def _filter_for(options: ReadOptions, tables: Collection[Any]) -> FileFilter:
    return FileFilter(tables, may_be_csv=options.csv is not None, has_reader=options.function is not None)


def _not_joined(names: Collection[str], source: Source) -> list[str]:
    """The names that mean columns of a source's own files. With a join `truth`, `truth.pt` does not."""
    return [name for name in names if "." not in name or name.partition(".")[0] not in source.join]


def _wanted_of_table(join_name: str, wanted: Wanted) -> Wanted:
    """The wanted columns of a joined table, by its own names: `pt` for `truth.pt`, and all for `truth`."""
    if wanted is None or join_name in wanted:
        return None
    prefix = f"{join_name}."
    return {name.removeprefix(prefix) for name in wanted if name.startswith(prefix)}


def _stored_key_types(
    events: Dataset, earlier_tables: Mapping[str, Dataset], keys: Mapping[str, str]
) -> dict[str, str]:
    """The types of the events' keys, by the table's names. They tell whether "007" in a CSV table is 7.

    `keys` has the table's name for each key column of the events. A type that was itself guessed from the
    cells of a CSV file tells nothing, and is left out.
    """
    event_keys = Keys(events, list(keys))
    types = {}
    for name, leaf, wide_type in zip(event_keys.names, event_keys.leaves, event_keys.types, strict=True):
        # A key such as `truth.id` comes from the table of an earlier join.
        origin = earlier_tables.get(name.partition(".")[0], events)
        origin_guesses_types = any(reader.guesses_types for reader in file_readers(origin.readers[:1]))
        is_from_folders = leaf.index < 0
        is_guessed = origin_guesses_types and not is_from_folders
        if leaf.kind != "null" and not is_guessed:
            types[keys[name]] = str(wide_type).replace("large_binary", "string")
    return types
