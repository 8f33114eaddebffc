"""Opens what a split names. A `Source` is its files, grouped, then joined, then with its `define`."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from jaggraph._disk import tables
from jaggraph._errors import DataError
from jaggraph._recipe.source import Join, Source, is_array, listed
from jaggraph._sources.dataset import Dataset
from jaggraph._sources.file import File
from jaggraph._sources.files import find_files
from jaggraph._sources.formats import format_by_name, open_file
from jaggraph._sources.reader import Reader
from jaggraph._tables.grouping import Grouping
from jaggraph._tables.joining import Joining, column_keys
from jaggraph._tables.keys import Keys
from jaggraph._tables.pandas_index import with_indexes
from jaggraph._workers import default_workers, with_progress

Wanted = Collection[str] | None  # the columns that will be read, or the structs above them; `None` for all


def open_dataset(
    argument: str,
    groups: Mapping[str | None, Sequence[Any]],
    wanted: Wanted = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    overlap: bool = False,
    array_name: str | None = None,
) -> Dataset:
    """The dataset of some named groups. `argument` names it in errors, and `array_name` an array in it."""
    opener, readers = Opener(storage_options, tables.folder(), array_name), {}
    for name, items in groups.items():
        readers[name] = opener.readers(argument if name is None else f"{argument}.{name}", items, wanted, {})
    return Dataset(argument, readers, overlap=overlap)


class Opener:
    """Makes the readers of paths, arrays and `Source`s. Large tables are sorted in `folder`."""

    def __init__(
        self, storage_options: Mapping[str, Any] | None, folder: Path, array_name: str | None = None
    ) -> None:
        self._storage_options, self._folder, self._array_name = storage_options, folder, array_name

    def readers(
        self, argument: str, items: Sequence[Any], wanted: Wanted, csv: Mapping[str, Any]
    ) -> list[Reader]:
        if not items:
            raise DataError(
                f"{argument} names no files. An ak.Array is not saved in a checkpoint: pass it again."
            )
        if is_array(items[0]):
            # Imported here, so that `jaggraph convert` does not wait for awkward.
            from jaggraph._sources.memory import MemoryReader

            return [
                MemoryReader(each, self._array_name or f"the array given as {argument}", wanted)
                for each in items
            ]
        readers: list[Reader] = []
        for is_path, run in groupby(items, lambda item: isinstance(item, str)):
            try:
                if is_path:
                    readers += self.of_files(
                        argument, find_files(run, argument, self._storage_options), wanted, csv
                    )
                for source in () if is_path else run:
                    readers += self.events(argument, source, wanted, csv).readers
            except DataError as error:
                named = str(error).startswith((f"{argument}:", f"{argument}."))
                raise (error if named else DataError(f"{argument}: {error}")) from None
        return readers

    def of_files(
        self, argument: str, files: Sequence[File], wanted: Wanted, csv: Mapping[str, Any]
    ) -> list[Reader]:
        is_slow = format_by_name(files[0]) in ("CSV", "XYZ")
        threads = default_workers(1) * is_slow if all(file.local for file in files) else 16
        label = f"Reading the types of {argument}" if is_slow else None
        return list(
            with_progress(partial(open_file, wanted=wanted, csv=csv), files, threads, label, "footers")
        )

    def events(self, argument: str, source: Source, wanted: Wanted, csv: Mapping[str, Any]) -> Dataset:
        csv, group_by, defining = {**csv, **source.csv}, listed(source.group_by), None
        keys = [*group_by, *(key for join in source.join.values() for key in column_keys(join))]
        if source.define:
            # Imported here, so that `jaggraph convert` does not wait for awkward.
            from jaggraph._tables.defining import Defining

            defining = Defining(source.define)
        if wanted is not None:
            wanted = {*wanted, *keys, *map(".".join, defining.inputs if defining else ())}

        def own(names: Collection[str]) -> list[str]:
            return [name for name in names if "." not in name or name.partition(".")[0] not in source.join]

        readers = self.readers(argument, source.files, wanted and own(wanted), csv)
        dataset = with_indexes(Dataset(argument, {None: readers}), own(keys))
        joins, opened = dict(source.join), {}
        for name, join in source.join.items() if group_by else ():
            if join.key is None:
                opened[name] = self._table(argument, name, join, dataset, wanted, csv)
                if opened[name].first[-1] == dataset.first[-1]:  # it has a row for each hit
                    dataset = self.joined(dataset, name, joins.pop(name), opened[name], wanted)
        if group_by:
            grouping = Grouping(dataset, group_by, source._keeps_files_apart(), self._folder)
            self.check(grouping, dataset, source)
            dataset = grouping.events(wanted)
        for name, join in joins.items():
            if name not in opened:
                opened[name] = self._table(argument, name, join, dataset, wanted, csv)
            dataset = self.joined(dataset, name, join, opened[name], wanted)
        return defining.events(dataset) if defining else dataset

    def check(self, grouping: Grouping, hits: Dataset, source: Source) -> None:
        """Two files may each have an event with one id, unless a join would give both the same row."""
        grouping.refuse_restarts()
        if message := grouping.scattered():
            if any(join._keys().keys() == {*listed(source.group_by)} for join in source.join.values()):
                raise DataError(message)
            warnings.warn(f"{hits.argument}: {message} For now, they are two events.", stacklevel=1)

    def joined(self, dataset: Dataset, name: str, join: Join, table: Dataset, wanted: Wanted) -> Dataset:
        names = self.column_names(dataset, name, join, table)
        return Joining(dataset, table, join, names, _below(name, wanted), self._folder).events

    def column_names(self, dataset: Dataset, name: str, join: Join, table: Dataset) -> dict[str, str]:
        """What each column of a joined table is called."""
        return {
            old: f"{name}.{old}" for old in (*(leaf.path[0] for leaf in table.leaves()), *table.unreadable())
        }

    def _table(
        self, argument: str, name: str, join: Join, dataset: Dataset, wanted: Wanted, csv: Mapping[str, Any]
    ) -> Dataset:
        argument, wanted, keys = f"{argument}.join.{name}", _below(name, wanted), column_keys(join)
        ours = Keys(dataset, list(keys))
        # Only the events' key tells whether "007" in a CSV file is 7.
        types = {
            k: str(t)
            for k, t, leaf in zip(keys.values(), ours.types, ours.leaves, strict=True)
            if leaf.kind != "null"
        }
        types = {key: kind.replace("large_binary", "string") for key, kind in types.items()}
        csv = {**csv, "column_types": types | csv.get("column_types", {})}
        wanted = wanted if wanted is None else {*wanted, *keys.values()}
        table = Dataset(argument, {None: self.readers(argument, join.files, wanted, csv)})
        return with_indexes(table, keys.values())


def _below(join: str, wanted: Wanted) -> Wanted:
    """The wanted columns of a joined table, by its own names."""
    if wanted is None or join in wanted:
        return None
    return {name.removeprefix(f"{join}.") for name in wanted if name.startswith(f"{join}.")}
