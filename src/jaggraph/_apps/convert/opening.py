"""Opens a source as the data module does, but with the stored types, and the names that `convert` gives."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaggraph._apps.arguments import separated
from jaggraph._apps.convert.stored import Stored, chosen_columns
from jaggraph._apps.source import table_name
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import FileReader, Reader, TextOptions, Wanted, agree_on_types, open_file
from jaggraph._errors import DataError
from jaggraph._expressions.terms import FILE
from jaggraph._files.formats import FORMATS
from jaggraph._files.location import File
from jaggraph._files.secrets import without_secrets
from jaggraph._formats.grouping import Grouping
from jaggraph._formats.joining import column_keys
from jaggraph._formats.opening import Opener
from jaggraph._formats.pandas_index import UNNAMED, with_indexes
from jaggraph._settings.source import Join, Source, listed
from jaggraph._workers import with_progress

MAIN = "SOURCE"


class StoredOpener(Opener):
    """Opens `source`, which the flags `args` gave."""

    def __init__(self, source: Source, args: argparse.Namespace, folder: Path) -> None:
        super().__init__(None, folder)
        self._source, self._args, self._told = source, args, set[str]()
        self._flagged = list(source.join)[: len(args.join)]

    def of_files(
        self, argument: str, files: Sequence[File], wanted: Wanted, options: TextOptions
    ) -> list[Reader]:
        source, tree = self._source, self._args.tree if argument == MAIN else None
        patterns = self._args.columns if argument == MAIN else None
        keys = [*listed(source.group_by), *(key for join in source.join.values() for key in join._keys())]
        if tree is not None:
            if not (roots := {file for file in files if file.format_by_magic() is FORMATS["ROOT"]}):
                raise ValueError("--tree is for ROOT files, and no source is one. Leave it out.")
            files = [replace(file, tree=file.tree or tree) if file in roots else file for file in files]
        chosen: set[str] = set()

        def opened(file: File) -> tuple[FileReader, list[str]]:
            columns = chosen_columns(open_file(file, (), options), patterns, keys)
            # Now that the reader knows the columns, it measures them and tries those that may be unreadable.
            return open_file(file, None if patterns is None else columns, options), columns

        bases = list(with_progress(opened, files, 0, "Opening"))
        agree_on_types(base for base, _ in bases)
        readers: list[Reader] = []
        for base, columns in bases:
            chosen.update(columns)
            named = {*keys, *separated(patterns or [], columns)}
            stored = Stored(base, columns, named, plain=bool(source.group_by or source.join or source.define))
            others = ", ".join(name for name in base.trees if name != base.tree)
            if base.file.tree is None and others:
                self.tell(f'reading the tree "{base.tree}", not {others}. --tree chooses another.')
            for name, reason in stored.left_out.items():
                self.tell(f'left out the column "{name}": {reason}.')
            readers.append(stored)
        if argument == MAIN and self._args.event_per_file:
            _check_alike(readers)
        return with_indexes(Dataset(argument, {None: readers}), sorted(chosen - {UNNAMED})).readers

    def check(self, grouping: Grouping, hits: Dataset) -> None:
        grouping.refuse_scattered()
        for file, owner in grouping.carried.items():
            self.tell(f"the last event of {hits.readers[owner].name} goes on in {hits.readers[file].name}.")

    def column_names(self, dataset: Dataset, name: str, join: Join, table: Dataset) -> dict[str, str]:
        """Under `--join`, a column keeps its own name unless that is taken."""
        names = super().column_names(dataset, name, join, table)
        if name not in self._flagged:
            return names
        shown = without_secrets(join.files[0])
        if (left := table.first[-1] - dataset.first[-1]) > 0 and join.key == self._source.group_by != [FILE]:
            self.tell(f"{left:,} of the {table.first[-1]:,} rows of {shown} have no hits and are left out.")
        # Row numbers left over from pandas say nothing about an event.
        own = [old for old in names if old not in (*column_keys(join).values(), UNNAMED)]
        taken = {leaf.path[0] for leaf in dataset.leaves()} | (
            {"file"} if self._args.event_per_file else set()
        )
        names, prefix = {}, _prefix(shown)
        for old in own:
            names[old] = old
            while names[old] in taken or (names[old] != old and names[old] in own):
                names[old] = f"{prefix}_{names[old]}"
            taken.add(names[old])
            if names[old] != old:
                self.tell(f'"{old}" of {shown} is written as "{names[old]}", because its name is taken.')
        return names

    def tell(self, note: str) -> None:
        if note not in self._told:
            self._told.add(note)
            print(f"Note: {note}", file=sys.stderr)


def _prefix(table: str) -> str:
    """The last name in a table's path before any wildcard."""
    return table_name(re.split(r"[*?\[]", table)[0])


def _check_alike(readers: Sequence[Reader]) -> None:
    """Refuses a mixture of tables, such as a folder of hits and truth, whose files are not all events."""
    for reader in readers:
        if odd := set(reader.schema.actual.names) ^ set(readers[0].schema.actual.names):
            raise DataError(
                f'--event-per-file: the column "{min(odd)}" is in only one of {readers[0].name} and '
                f"{reader.name}. Name the files of one table, as in '*-hits.csv', and add the other "
                "with --join '*-truth.csv:KEY'; or choose the common columns with --columns."
            )
