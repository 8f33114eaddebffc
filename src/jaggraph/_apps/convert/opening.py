"""Opens a source as the data module does, but with the columns and the names that `convert` gives."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaggraph import DataError, Join
from jaggraph._apps.arguments import separated
from jaggraph._apps.source import table_name
from jaggraph.core import (
    FILE,
    Dataset,
    File,
    FileReader,
    SourceFiles,
    WholeColumnOpener,
    did_you_mean,
    matching,
    without_secrets,
)

MAIN = "SOURCE"


class ConvertOpener(WholeColumnOpener):
    """Opens the source that the flags `args` gave. `--tree` and `--columns` do not apply to joined tables."""

    def __init__(self, files: SourceFiles, args: argparse.Namespace, folder: Path) -> None:
        super().__init__(files, folder)
        self._args = args
        self._told: set[str] = set()
        # The joins of `--options` come after those of `--join`.
        self._flagged_joins = list(files.source.join)[: len(args.join)]

    def _patterns(self, argument: str) -> list[str] | None:
        return self._args.columns if argument == MAIN else None

    def choose_trees(self, argument: str, files: Sequence[File]) -> Sequence[File]:
        tree = self._args.tree
        if argument != MAIN or tree is None:
            return files
        root_files = {file for file in files if (row := file.format_by_magic()) and row.has_trees}
        if not root_files:
            raise ValueError("--tree is for ROOT files, and no source is one. Leave it out.")
        return [replace(file, tree=file.tree or tree) if file in root_files else file for file in files]

    def choose_columns(self, argument: str, reader: FileReader, names: list[str]) -> list[str] | None:
        """The columns that match a pattern, and the keys, in the file's order."""
        patterns = self._patterns(argument)
        if patterns is None:
            _refuse_namesakes(reader, names)
            return None
        wanted = self.key_columns(self.files.keys)
        known = [*names, *reader.partitions]
        for pattern in separated(patterns, names):
            matches = matching(pattern, known)
            if not matches:
                raise DataError(
                    f'--columns: no column "{pattern}" in {reader.name}. {did_you_mean(pattern, known)}'
                )
            wanted.update(matches)
        chosen = [name for name in names if name in wanted]
        _refuse_namesakes(reader, chosen)
        return chosen

    def check_columns(self, argument: str, readers: Sequence[FileReader], columns: list[list[str]]) -> None:
        patterns = self._patterns(argument) or []
        for reader, chosen in zip(readers, columns, strict=True):
            self._check_file(reader, chosen, named={*self.files.keys, *separated(patterns, chosen)})
        if argument == MAIN and self._args.event_per_file:
            _check_alike(readers, columns)

    def _check_file(self, reader: FileReader, chosen: list[str], named: set[str]) -> None:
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

    def column_names(self, dataset: Dataset, name: str, join: Join, table: Dataset) -> dict[str, str]:
        """Under `--join`, a column keeps its own name unless that is taken."""
        usual_names = super().column_names(dataset, name, join, table)
        if name not in self._flagged_joins:
            return usual_names
        shown = without_secrets(join.files[0])
        unused_rows = table.first[-1] - dataset.first[-1]
        has_row_per_event = join.key == self.files.source.group_by and join.key != [FILE]
        if has_row_per_event and unused_rows > 0:
            self.tell(
                f"{unused_rows:,} of the {table.first[-1]:,} rows of {shown} have no hits and are left out."
            )

        kept = [column for column in usual_names if not self.adds_nothing(join, column)]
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


def _refuse_namesakes(reader: FileReader, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f'{reader.name} has {count} columns named "{name}". Give each its own name.')
