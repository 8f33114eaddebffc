"""Opens a source as the data module does, but with the columns and the names that `convert` gives."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from tqdm.auto import tqdm

from jaggraph._apps.arguments import separated
from jaggraph._apps.source import table_name
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import FileReader, Reader, TextOptions, Wanted, agree_on_types, open_file
from jaggraph._dataset.schema import matching
from jaggraph._errors import DataError, did_you_mean
from jaggraph._expressions.terms import FILE
from jaggraph._files.location import File, Location
from jaggraph._formats.grouping import Grouping
from jaggraph._formats.opening import Opener
from jaggraph._formats.pandas_index import UNNAMED
from jaggraph._formats.whole_columns import top_level_columns, with_only
from jaggraph._settings.source import Join, Source

MAIN = "SOURCE"


class ConvertOpener(Opener):
    """Opens `source`, which the flags `args` gave."""

    def __init__(self, source: Source, args: argparse.Namespace, folder: Path) -> None:
        super().__init__(None, folder)
        self._source = source
        self._args = args
        self._told: set[str] = set()
        self._flagged_joins = list(source.join)[: len(args.join)]  # Those of `--options` come after them.

    def of_files(
        self, argument: str, files: Sequence[File], wanted: Wanted, options: TextOptions
    ) -> list[Reader]:
        """`--tree` and `--columns` apply to the sources, and not to the joined tables."""
        is_main = argument == MAIN
        patterns = self._args.columns if is_main else None
        keys = self._source._all_keys()
        if is_main and self._args.tree is not None:
            files = _with_tree(files, self._args.tree)

        readers = []
        columns = []
        for file in tqdm(files, "Opening", leave=False, delay=0.5):
            columns.append(_chosen_columns(open_file(file, (), options), patterns, keys))
            # Now that the reader knows the columns, it measures them and tries those that may be unreadable.
            readers.append(open_file(file, None if patterns is None else columns[-1], options))
        agree_on_types(readers)

        for reader, chosen in zip(readers, columns, strict=True):
            self._check_columns(reader, chosen, named={*keys, *separated(patterns or [], chosen)})
        if is_main and self._args.event_per_file:
            _check_alike(readers, columns)
        return with_only(argument, readers, columns)

    def _check_columns(self, reader: FileReader, chosen: list[str], named: set[str]) -> None:
        """Tells what is left out of a file. An unreadable column is an error if the user has `named` it."""
        unreadable = {name: reason for name, reason in reader.schema.unreadable.items() if name in chosen}
        for name in unreadable:
            # What is wrong with a column of a CSV file can always be put right.
            if name in named or len(unreadable) == len(chosen) or reader.guesses_types:
                reader.schema.refuse_unreadable(name, reader.name)
        if not chosen and reader.tree:
            raise DataError(f'the tree "{reader.tree}" of {reader.name} has no branches. Leave it out.')

        other_trees = ", ".join(name for name in reader.trees if name != reader.tree)
        if reader.file.tree is None and other_trees:
            self.tell(f'reading the tree "{reader.tree}", not {other_trees}. --tree chooses another.')
        for name, reason in unreadable.items():
            self.tell(f'left out the column "{name}": {reason}.')

    def check(self, grouping: Grouping, hits: Dataset) -> None:
        """Unlike the data module, this takes files that begin with the same key for one event."""
        grouping.refuse_scattered()
        for file, owner in grouping.carried.items():
            self.tell(f"the last event of {hits.readers[owner].name} goes on in {hits.readers[file].name}.")

    def column_names(self, dataset: Dataset, name: str, join: Join, table: Dataset) -> dict[str, str]:
        """Under `--join`, a column keeps its own name unless that is taken."""
        usual_names = super().column_names(dataset, name, join, table)
        if name not in self._flagged_joins:
            return usual_names
        shown = str(Location(join.files[0]))
        unused_rows = table.first[-1] - dataset.first[-1]
        has_row_per_event = join.key == self._source.group_by and join.key != [FILE]
        if has_row_per_event and unused_rows > 0:
            self.tell(
                f"{unused_rows:,} of the {table.first[-1]:,} rows of {shown} have no hits and are left out."
            )

        # The events have the keys already, and row numbers left over from pandas say nothing about an event.
        kept = [column for column in usual_names if column not in (*join._column_keys().values(), UNNAMED)]
        taken = {leaf.path[0] for leaf in dataset.leaves()}
        if self._args.event_per_file:
            taken.add("file")
        names = {}
        for column in kept:
            new_name = column
            while new_name in taken or (new_name != column and new_name in kept):
                new_name = f"{_prefix(shown)}_{new_name}"
            if new_name != column:
                self.tell(f'"{column}" of {shown} is written as "{new_name}", because its name is taken.')
            names[column] = new_name
            taken.add(new_name)
        return names

    def tell(self, note: str) -> None:
        if note not in self._told:
            self._told.add(note)
            print(f"Note: {note}", file=sys.stderr)


def _prefix(table: str) -> str:
    """The last name in a table's path before any wildcard."""
    return table_name(re.split(r"[*?\[]", table)[0])


def _check_alike(readers: Sequence[FileReader], columns: list[list[str]]) -> None:
    """Refuses a mixture of tables, such as a folder of hits and truth, whose files are not all events."""
    names = [
        set(reader.schema.actual.names) & set(chosen) for reader, chosen in zip(readers, columns, strict=True)
    ]
    for reader, its_names in zip(readers, names, strict=True):
        if unshared := its_names ^ names[0]:
            raise DataError(
                f'--event-per-file: the column "{min(unshared)}" is in only one of {readers[0].name} and '
                f"{reader.name}. Name the files of one table, as in '*-hits.csv', and add the other "
                "with --join '*-truth.csv:KEY'; or choose the common columns with --columns."
            )


def _with_tree(files: Sequence[File], tree: str) -> list[File]:
    """The files, with that tree for those of ROOT that name none."""
    root_files = {file for file in files if (row := file.format_by_magic()) and row.has_trees}
    if not root_files:
        raise ValueError("--tree is for ROOT files, and no source is one. Leave it out.")
    return [replace(file, tree=file.tree or tree) if file in root_files else file for file in files]


def _chosen_columns(reader: FileReader, patterns: Sequence[str] | None, keys: Collection[str]) -> list[str]:
    """The top-level columns that match a pattern, and the `keys`, in the file's order."""
    names = top_level_columns(reader)
    if patterns is not None:
        # A key may be a field of a struct, or the unnamed index of pandas.
        wanted = {*keys, *(key.partition(".")[0] for key in keys)}
        if "index" in keys:
            wanted.add(UNNAMED)
        known = [*names, *reader.partitions]
        for pattern in separated(patterns, names):
            matches = matching(pattern, known)
            if not matches:
                raise DataError(
                    f'--columns: no column "{pattern}" in {reader.name}. {did_you_mean(pattern, known)}'
                )
            wanted.update(matches)
        names = [name for name in names if name in wanted]
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f'{reader.name} has {count} columns named "{name}". Give each its own name.')
    return names
