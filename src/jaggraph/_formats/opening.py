"""Opens what a split names. A `Source` is its files, grouped, then joined, then with its `define`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import Reader, TextOptions, Wanted, agree_on_types, file_readers, open_file
from jaggraph._errors import DataError
from jaggraph._files.finding import NO_FILTER, FileFilter, find_files
from jaggraph._files.location import File
from jaggraph._files.store import folder as index_folder
from jaggraph._formats.grouping import Grouping
from jaggraph._formats.joining import Joining
from jaggraph._formats.keys import Keys
from jaggraph._formats.pairing import in_order_of
from jaggraph._formats.pandas_index import with_indexes
from jaggraph._settings.source import Join, Source, is_array, listed, paths_of
from jaggraph._workers import default_workers, with_progress


def open_dataset(
    argument: str,
    groups: Mapping[str | None, Sequence[Any]],
    wanted: Wanted = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    overlap: bool = False,
    array_name: str | None = None,
    texts: Collection[str] = (),
) -> Dataset:
    """The dataset of some named groups. `argument` names it in errors, and `array_name` an array in it.

    `texts` is as for `TextOptions`.
    """
    opener = Opener(storage_options, index_folder(), array_name)
    options = TextOptions(texts=frozenset(texts))
    readers = {}
    for name, items in groups.items():
        readers[name] = opener.readers(
            argument if name is None else f"{argument}.{name}", items, wanted, options
        )
    if len(groups) > 1:
        plain = (name for name, items in groups.items() if all(isinstance(item, str) for item in items))
        agree_on_types(reader for name in plain for reader in readers[name])
    return Dataset(argument, readers, overlap=overlap)


def filter_of(
    source: Source, storage_options: Mapping[str, Any] | None = None, outer: FileFilter = NO_FILTER
) -> FileFilter:
    """How to list the files of a source, which may lie within `outer` ones."""
    may_be_csv, tables = outer.may_be_csv or source.csv is not None, set(outer.tables)
    for join in source.join.values():
        with suppress(DataError):  # Opening the table reports that.
            found = find_files(paths_of(join.files), "", storage_options, FileFilter((), may_be_csv))
            # A named tree leaves the rest of its file free to hold the events.
            tables.update(file.place for file in found if file.tree is None)
    return FileFilter(tables, may_be_csv)


def event_files(
    argument: str,
    items: Sequence[Any],
    storage_options: Mapping[str, Any] | None = None,
    search: FileFilter = NO_FILTER,
) -> Iterator[File]:
    """The files that have the events of some paths and `Source`s."""
    for item in items:
        if isinstance(item, str):
            yield from find_files([item], argument, storage_options, search)
        elif isinstance(item, Source):
            inner = filter_of(item, storage_options, search)
            yield from event_files(argument, item.files, storage_options, inner)


class Opener:
    """Makes the readers of paths, arrays and `Source`s. Large tables are sorted in `folder`."""

    def __init__(
        self, storage_options: Mapping[str, Any] | None, folder: Path, array_name: str | None = None
    ) -> None:
        self._storage_options, self._folder, self._array_name = storage_options, folder, array_name

    def readers(
        self,
        argument: str,
        items: Sequence[Any],
        wanted: Wanted,
        options: TextOptions,
        tables: Collection[Any] = (),
    ) -> list[Reader]:
        """`tables` is as for `FileFilter`."""
        if not items:
            raise DataError(
                f"{argument} names no files. An ak.Array is not saved in a checkpoint: pass it again."
            )
        if is_array(items[0]):
            # Imported here, so that `jaggraph convert` does not wait for awkward.
            from jaggraph._dataset.memory import MemoryReader

            return [
                MemoryReader(each, self._array_name or f"the array given as {argument}", wanted)
                for each in items
            ]
        readers: list[Reader] = []
        search = FileFilter(tables, options.csv is not None)
        for is_path, run in groupby(items, lambda item: isinstance(item, str)):
            try:
                if is_path:
                    files = find_files(run, argument, self._storage_options, search)
                    readers += self.of_files(argument, files, wanted, options)
                else:
                    for source in run:
                        readers += self.events(argument, source, wanted, options, tables).readers
            except DataError as error:
                named = str(error).startswith((f"{argument}:", f"{argument}."))
                raise (error if named else DataError(f"{argument}: {error}")) from None
        return readers

    def of_files(
        self, argument: str, files: Sequence[File], wanted: Wanted, options: TextOptions
    ) -> list[Reader]:
        first_format = files[0].format_by_suffix()
        is_slow = (first_format is not None and first_format.is_text) or options.csv is not None
        threads = default_workers(1) * is_slow if all(file.local for file in files) else 16
        label = f"Reading the types of {argument}" if is_slow else None
        opening = partial(open_file, wanted=wanted, options=options)
        readers: list[Reader] = list(with_progress(opening, files, threads, label, "footers"))
        agree_on_types(readers)
        return readers

    def events(
        self,
        argument: str,
        source: Source,
        wanted: Wanted,
        options: TextOptions,
        tables: Collection[Any] = (),
    ) -> Dataset:
        group_by, defining = listed(source.group_by), None
        keys = [*group_by, *(key for join in source.join.values() for key in join._column_keys())]
        options = options.within_source(source.csv, keys)
        if source.define:
            # Imported here, so that `jaggraph convert` does not wait for awkward.
            from jaggraph._formats.defining import Defining

            defining = Defining(source.define)
        if wanted is not None:
            wanted = {*wanted, *keys, *map(".".join, defining.inputs if defining else ())}

        def own(names: Collection[str]) -> list[str]:
            return [name for name in names if "." not in name or name.partition(".")[0] not in source.join]

        tables = filter_of(source, self._storage_options, FileFilter(tables, options.csv is not None)).tables
        readers = self.readers(argument, source.files, wanted and own(wanted), options, tables)
        dataset = with_indexes(Dataset(argument, {None: readers}), own(keys))
        joins = dict(source.join)
        opened = dict[str, Dataset]()
        for name, join in source.join.items() if group_by else ():
            if join.key is None:
                opened[name] = self._table(argument, name, join, dataset, opened, wanted, options)
                if opened[name].first[-1] == dataset.first[-1]:  # it has a row for each hit
                    dataset = self.joined(dataset, name, joins.pop(name), opened[name], wanted)
        if group_by:
            grouping = Grouping(dataset, group_by, source._keeps_files_apart(), self._folder)
            self.check(grouping, dataset)
            dataset = grouping.events(wanted)
        for name, join in joins.items():
            if name not in opened:
                opened[name] = self._table(argument, name, join, dataset, opened, wanted, options)
            dataset = self.joined(dataset, name, join, opened[name], wanted)
        return defining.events(dataset) if defining else dataset

    def check(self, grouping: Grouping, hits: Dataset) -> None:
        grouping.refuse_restarts()
        grouping.refuse_scattered()

    def joined(self, dataset: Dataset, name: str, join: Join, table: Dataset, wanted: Wanted) -> Dataset:
        names = self.column_names(dataset, name, join, table)
        return Joining(dataset, table, join, names, _below(name, wanted), self._folder).events

    def column_names(self, dataset: Dataset, name: str, join: Join, table: Dataset) -> dict[str, str]:
        """What each column of a joined table is called."""
        return {
            old: f"{name}.{old}" for old in (*(leaf.path[0] for leaf in table.leaves()), *table.unreadable())
        }

    def _table(
        self,
        argument: str,
        name: str,
        join: Join,
        dataset: Dataset,
        earlier: Mapping[str, Dataset],
        wanted: Wanted,
        options: TextOptions,
    ) -> Dataset:
        """Opens the table that is joined to `dataset` under that name, after the `earlier` ones."""
        argument, wanted, keys = f"{argument}.join.{name}", _below(name, wanted), join._column_keys()
        options = options.within_join(name, list(keys.values()), _stored_key_types(dataset, earlier, keys))
        wanted = wanted if wanted is None else {*wanted, *keys.values()}
        readers = self.readers(argument, join.files, wanted, options)
        if join.key is None:
            readers = in_order_of(dataset.readers, readers)
        return with_indexes(Dataset(argument, {None: readers}), keys.values())


def _stored_key_types(
    events: Dataset, tables: Mapping[str, Dataset], keys: Mapping[str, str]
) -> dict[str, str]:
    """By the table's names, the types of the events' keys. They tell whether "007" in a CSV table is 7.

    A type that was itself found from the cells of a CSV file tells nothing, and is left out.
    """
    ours, types = Keys(events, list(keys)), {}
    for (name, theirs), kind, leaf in zip(keys.items(), ours.types, ours.leaves, strict=True):
        origin = tables.get(name.partition(".")[0], events)
        is_from_cells = leaf.index >= 0 and any(
            reader.guesses_types for reader in file_readers(origin.readers[:1])
        )
        if leaf.kind != "null" and not is_from_cells:
            types[theirs] = str(kind).replace("large_binary", "string")
    return types


def _below(join: str, wanted: Wanted) -> Wanted:
    """The wanted columns of a joined table, by its own names."""
    if wanted is None or join in wanted:
        return None
    return {name.removeprefix(f"{join}.") for name in wanted if name.startswith(f"{join}.")}
