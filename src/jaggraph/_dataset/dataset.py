"""The files of one split laid end to end, as numbered row groups with one type for each column.

Besides its stored columns, a file has `file()`, and one for each `key=value` folder that it lies in.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from glob import has_magic
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._dataset.reader import (
    FileReader,
    Reader,
    decoded_bytes,
    file_readers,
    files_behind,
    refuse_sources,
)
from jaggraph._dataset.row_groups import Rows, stretches
from jaggraph._dataset.schema import Leaf, Schema, agree, matching
from jaggraph._errors import DataError, did_you_mean
from jaggraph._expressions.terms import FILE, Path
from jaggraph._files.finding import refuse_repeats
from jaggraph._offsets import Array, offsets_of

CHUNK_BYTES = 8 << 20
_USUAL_COLUMNS = 7  # for which `CHUNK_BYTES` is enough
_MOST_GROWTH = 2.5
_FILE = Leaf((FILE,), -1, "text", (), pa.string())
# What the package `vector` computes from a momentum's fields, and users so take for columns
_OF_MOMENTA = {
    "pt": "hypot({0}px, {0}py)",
    "phi": "arctan2({0}py, {0}px)",
    "eta": "arcsinh({0}pz / hypot({0}px, {0}py))",
}


def chunk_bytes(columns: int) -> int:
    """The decoded bytes of a chunk. Each column costs a fixed time, so wide chunks are larger."""
    growth = min(max(columns / _USUAL_COLUMNS, 1), _MOST_GROWTH)
    return int(CHUNK_BYTES * growth)


class NoColumn(DataError):
    """No file has the column."""


class Dataset:
    """The files of one split. Their row groups, less the empty ones, are numbered from the first file on.

    Each attribute below is an array with a value for each row group.

    Attributes:
        file: The file, as an index into `readers`.
        group: The named group, as an index into `names`; 0 where there are none.
        rows: The number of rows.
        first: The `entry` of the first row, and at the end the total. `file_start` has the same for each
            file.
    """

    def __init__(
        self, argument: str, groups: Mapping[str | None, Sequence[Reader]], *, overlap: bool = False
    ) -> None:
        """`argument` names the dataset in errors.

        With `overlap`, named groups may share files, as those that are evaluated apart can.
        """
        self.argument = argument
        self.names = list(groups)
        self.readers: list[Reader] = []
        self.file_group: list[int] = []  # the named group of each file
        for number, (name, readers) in enumerate(groups.items()):
            _refuse_repeats(argument if name is None else f"{argument}.{name}", readers)
            self.readers += readers
            self.file_group += [number] * len(readers)
        if not overlap:
            _refuse_repeats(argument, self.readers)
        rows = np.concatenate([reader.rows for reader in self.readers])
        self._has_rows = rows > 0
        self.rows = rows[self._has_rows]
        counts = [len(reader.rows) for reader in self.readers]
        self.file = np.repeat(np.arange(len(counts)), counts)[self._has_rows]
        self._number_in_file = np.concatenate([np.arange(count) for count in counts])[self._has_rows]
        self.group = np.array(self.file_group)[self.file]
        self.first = offsets_of(self.rows)
        self.file_start = offsets_of(np.array([reader.rows.sum() for reader in self.readers]))
        # The types of a file with no rows are ignored.
        self._typed = [reader for reader in self.readers if reader.rows.any()] or self.readers[:1]
        self._folders = folder_leaves(reader.partitions for reader in self._typed)
        self._optional: set[str] = set()
        self._common: dict[Path, Leaf] = {}
        self._located: dict[tuple[Any, ...], dict[Path, Leaf | None]] = {}
        self._sizes: dict[frozenset[Path], Array] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def reader(self, number: int) -> Reader:
        """The reader of the file that holds row group `number`."""
        return self.readers[int(self.file[number])]

    def reader_of_row(self, entry: int) -> Reader:
        return self.readers[self._file_of_row(entry)]

    def _file_of_row(self, entry: int) -> int:
        return int(self.file_start[:-1].searchsorted(entry, "right")) - 1

    def describe_row(self, entry: int) -> str:
        """Such as `row 7 of a.parquet`."""
        file = self._file_of_row(entry)
        return f"row {entry - self.file_start[file]} of {self.readers[file].name}"

    def describe_files(self, entries: Array) -> str:
        """Names the files of the rows with those rising numbers."""
        first = self.reader_of_row(entries[0] if len(entries) else 0)
        last = self.reader_of_row(entries[-1] if len(entries) else 0)
        return first.name if first is last else f"the files from {first.name} to {last.name}"

    def row_groups(self, file: int) -> range:
        """The numbers of a file's row groups."""
        return range(*self.file.searchsorted([file, file + 1]).tolist())

    def of(self, readers: Sequence[Reader]) -> "Dataset":
        """A dataset of other readers, under the same name."""
        return Dataset(self.argument, {None: readers})

    def leaves(self) -> list[Leaf]:
        """The first file's leaves, then those that later files add, then the `key=value` folders."""
        return self._leaves

    @cached_property
    def _leaves(self) -> list[Leaf]:
        by_name: dict[str, Leaf] = {}
        for schema in dict.fromkeys(reader.schema for reader in self._typed):
            by_name |= {leaf.name: leaf for leaf in schema.leaves if leaf.name not in by_name}
        leaves = [*by_name.values(), *(leaf for name, leaf in self._folders.items() if name not in by_name)]
        # One file's null-typed column may be a struct in another.
        structs = {leaf.path[:depth] for leaf in leaves for depth in range(1, len(leaf.path))}
        return [leaf for leaf in leaves if leaf.kind != "null" or leaf.path not in structs]

    def unreadable(self) -> dict[str, str]:
        """The columns that some file has but that cannot be read, each with the reason."""
        schemas = dict.fromkeys(reader.schema for reader in self._typed)
        return {name: reason for schema in schemas for name, reason in schema.unreadable.items()}

    def under(self, name: str) -> list[Path]:
        """The leaf `name`, or all the leaves of the struct `name`."""
        paths = [leaf.path for leaf in self.leaves() if leaf.within(name)] or [(name,)]
        for path in paths:
            self.common(path)
        for reader in self._typed:
            reader.schema.refuse_unreadable(name, reader.name)
        return paths

    def matching(self, pattern: str) -> list[Path]:
        """The leaves of a column, of a struct, or of those that match a glob pattern."""
        names = [leaf.name for leaf in self.leaves()]
        matches = matching(pattern, names)
        is_glob = has_magic(pattern) and not any(leaf.within(pattern) for leaf in self.leaves())
        if not is_glob:
            return self.under(pattern)
        if not matches:
            raise DataError(f'no column matches "{pattern}". {did_you_mean(pattern, names)}')
        return [path for name in matches for path in self.under(name)]

    def locate(self, reader: Reader, path: Path) -> Leaf | None:
        """The leaf of `reader` that `path` names."""
        matches = reader.schema.find(path)
        if len(matches) > 1:
            raise DataError(f'{reader.name} has several columns named "{matches[0].name}". Rename them.')
        if matches:
            return matches[0]
        name = ".".join(path)
        if name == FILE and isinstance(reader.base, FileReader):
            return _FILE
        return self._folders[name] if name in reader.partitions else None

    def leaves_of(self, reader: Reader, paths: Collection[Path]) -> dict[Path, Leaf | None]:
        """`locate` for each of `paths`. Files that share a schema get the same dict."""
        key = (reader.schema, tuple(reader.partitions), reader.base.reads_array, tuple(paths))
        if key not in self._located:
            self._located[key] = {path: self.locate(reader, path) for path in paths}
        return self._located[key]

    def common(self, path: Path) -> Leaf:
        """The type that a column has in all files."""
        if path not in self._common:
            self._common[path] = self._unify(path)
        return self._common[path]

    def allow_absence(self, paths: Collection[Path]) -> None:
        """Lets some of the files lack those columns. A `ChunkReader` gives nulls there."""
        self._optional.update(".".join(path) for path in paths)

    def has(self, path: Path) -> bool:
        """Whether any file has the column, readable or not."""
        name = ".".join(path)
        return name in self.unreadable() or any(self.locate(reader, path) for reader in self._typed)

    def is_partial(self, path: Path) -> bool:
        """Whether some files, or some rows of a file, are known to lack the column."""
        name = ".".join(path)
        if name in self._optional and not all(self.locate(reader, path) for reader in self._typed):
            return True
        return any(name in reader.partial for reader in file_readers(self._typed))

    def in_use(self) -> list[Leaf]:
        """The columns whose type has been asked for."""
        return list(self._common.values())

    def _unify(self, path: Path) -> Leaf:
        name = ".".join(path).removeprefix(".")
        # One file stands for all that have the same schema.
        samples: dict[tuple[Schema, bool], Reader] = {}
        for reader in self._typed:
            samples.setdefault((reader.schema, name in reader.partitions), reader)
        having = []
        lacking = []
        for reader in samples.values():
            leaf = self.locate(reader, path)
            if leaf is None:
                reader.schema.refuse_unreadable(name, reader.name)
                lacking.append(reader)
            else:
                having.append((reader, leaf))

        if not having:
            suggestion = self._suggest(name)
            if not suggestion.endswith("?"):  # No name is near, so the header may not be what was meant.
                suggestion += "".join(reader.advice_on_names for reader in file_readers(self._typed[:1]))
            raise NoColumn(f'no column "{name}" in {self._typed[0].name}. {suggestion}')
        example, common = having[0]  # a file that has the type found so far
        if lacking and name not in self._optional:
            raise DataError(
                f'the column "{name}" is missing from {lacking[0].name}, though {example.name} has it. Add '
                f"it, or leave that file out. Or give it a value there, as in fill({name}, 0). It is also "
                "read as null if the setting missing has a rule for its tensor, by name."
            )
        for reader, leaf in having[1:]:
            wider = agree(common, leaf)
            if wider is None:
                raise DataError(
                    f'the column "{name}" is {common.describe()} in {example.name} but {leaf.describe()} in '
                    f"{reader.name}. Write both with one type.{advice_on_types([example, reader], name)}"
                )
            if wider.type != common.type:
                example = reader
            common = wider
        return common

    def _suggest(self, name: str) -> str:
        names = [leaf.name for leaf in self.leaves()]
        if inside := [leaf.name for leaf in self.leaves() if leaf.within(name)]:
            return f"It is a struct; name one of its fields: {', '.join(inside[:8])}."
        if odd := [other for other in names if re.match(rf"{re.escape(name)}[^\w.]", other)]:
            return f'Did you mean col("{odd[0]}")?'
        if name in ("true", "false"):
            return f"Did you mean {name.title()}?"
        prefix, dot, quantity = name.rpartition(".")
        if quantity in _OF_MOMENTA and {f"{prefix}{dot}px", f"{prefix}{dot}py"} <= set(names):
            formula = _OF_MOMENTA[quantity].format(prefix + dot)
            return f'A column is only what is stored. Compute it, as in define={{"{name}": "{formula}"}}.'
        return did_you_mean(name, [*names, *self.unreadable()])

    def sizes(self, paths: Collection[Path]) -> Array:
        """The decoded bytes of those columns in each row group, from the files' own counts of values."""
        key = frozenset(paths)
        if key not in self._sizes:
            self._sizes[key] = self._add_up(key)
        return self._sizes[key]

    def _add_up(self, paths: Collection[Path]) -> Array:
        sizes = []
        for reader in self.readers:
            leaves = set(filter(None, self.leaves_of(reader, paths).values())) if reader.rows.any() else set()
            sizes.append(decoded_bytes(reader, leaves))
        total: Array = np.concatenate(sizes)[self._has_rows]
        return total

    def values_per_row(self, path: Path, files: range | None = None) -> float:
        """About how many values a column has in a row, of those `files` or of all. It is 1 at least."""
        total = 0.0
        num_rows = 0
        readers = self._typed if files is None else self.readers[files.start : files.stop]
        for reader in readers:
            num_rows += int(reader.rows.sum())
            if leaves := reader.schema.find(path):
                total += float(reader.values.get(leaves[0].index, reader.rows).sum())
        return max(total / max(num_rows, 1), 1)

    def chunk_rows(self, paths: Collection[Path], number: int | slice = slice(None)) -> Array:
        """How many rows of each row group, or of one, to decode at a time."""
        fitting = chunk_bytes(len(paths)) * self.rows[number] // self.sizes(paths)[number]
        rows: Array = np.clip(fitting, 1, self.rows[number])
        return rows

    def read(
        self, number: int, paths: Collection[Path], rows: Rows, as_records: bool = False
    ) -> Iterator[Any]:
        """Row group `number` as Arrow batches that hold just those leaves, or as slices of an array.

        With `as_records`, some of the leaves may come as in `record_columns.py`.
        """
        reader = self.reader(number)
        total = int(self.rows[number])
        leaves = dict.fromkeys(filter(None, self.leaves_of(reader, paths).values()))
        stored = [leaf for leaf in leaves if leaf.index >= 0]
        constant = [leaf for leaf in leaves if leaf.index < 0]
        group = int(self._number_in_file[number])
        if stored and isinstance(reader, FileReader):
            batches = reader.read(group, stored, rows, as_records)
        elif stored:
            batches = reader.read(group, stored, rows)
        else:
            batches = (_without_columns(stop - start) for start, stop in stretches(total, rows))
        for batch in batches:
            for leaf in constant:
                value = _file_name(reader) if leaf is _FILE else folder_value(leaf, reader.partitions)
                batch = batch.append_column(leaf.name, pa.repeat(value, batch.num_rows))
            yield batch

    def is_constant(self, number: int, path: Path) -> bool:
        """Whether a column is known to have one value throughout row group `number`. This decodes nothing."""
        reader = self.reader(number)
        leaf = self.locate(reader, path)
        if leaf is None or leaf.index < 0:
            return leaf is not None
        return isinstance(reader, FileReader) and reader.is_constant(int(self._number_in_file[number]), leaf)

    def strata(self) -> list[Array]:
        """Ways to number runs of row groups that probably share a class, finest first.

        By file; by name less its last number (`HToBB_007`); by folder; by named group.
        """
        names = [reader.name for reader in self.readers]
        # The 5 of an HDF5 file's suffix is not its last number.
        families = [re.sub(r"\d+(?=[^\d/]*$)", "", re.sub(r"\.(h|hdf)5$", "", name)) for name in names]
        folders = [name.rpartition("/")[0] for name in names]
        return [self.file, self._runs(families), self._runs(folders), self.group]

    def _runs(self, label_of_file: list[str]) -> Array:
        """Numbers the runs of row groups that have one label and one named group."""
        labels = np.array(label_of_file)[self.file]
        begins_run = (labels[1:] != labels[:-1]) | (np.diff(self.group) != 0)
        return offsets_of(begins_run)


def advice_on_types(readers: Sequence[Reader], column: str) -> str:
    """What to add to the error for a column that has other types in those files."""
    return max((reader.advice_on_types(column) for reader in files_behind(readers)), default="")


def _without_columns(rows: int) -> Any:
    """A batch that has only a length."""
    return pa.record_batch({"": pa.nulls(rows)}).select([])


def _file_name(reader: Reader) -> str:
    return file_readers([reader])[0].file.stem


def _refuse_repeats(argument: str, readers: Sequence[Reader]) -> None:
    of_files = file_readers(readers)
    refuse_repeats(argument, ((reader.file, reader.tree) for reader in of_files))
    refuse_sources(argument, of_files)


# An exponent needs a point or a sign, because a name such as `1e5` is more often a hash than a number.
_FORMS = (
    (r"-?\d{1,18}", "int", pa.int64()),
    # float64 would round a longer integer.
    (r"-?\d{1,15}|-?\d{1,18}(\.\d+([eE][-+]?\d+)?|[eE][-+]\d+)", "float", pa.float64()),
    ("true|false", "bool", pa.bool_()),
    ("(?s).*", "text", pa.string()),
)


def folder_leaves(partitions: Iterable[Mapping[str, str | None]]) -> dict[str, Leaf]:
    """A leaf for each key of some files. It is a number or boolean if every value is written as one."""
    values: dict[str, set[str | None]] = {}
    for folders in partitions:
        for key, value in folders.items():
            values.setdefault(key, set()).add(value)
    leaves = {}
    for key, texts in values.items():
        for form, kind, arrow_type in _FORMS:
            if all(text is None or re.fullmatch(form, text, re.ASCII) for text in texts):
                leaves[key] = Leaf((key,), -1, kind, (), arrow_type)
                break
    return leaves


def folder_value(leaf: Leaf, partitions: Mapping[str, str | None]) -> Any:
    """One file's value of `leaf`, as an Arrow scalar."""
    return pa.scalar(partitions[leaf.name], pa.string()).cast(leaf.type)
