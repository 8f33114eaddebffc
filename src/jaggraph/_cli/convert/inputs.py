"""An input file as a stream of tables, whatever its format."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Never

import pyarrow as pa
from tqdm import tqdm

from jaggraph._cli.arguments import separated
from jaggraph._errors import DataError, did_you_mean
from jaggraph._sources.file import File
from jaggraph._sources.hive import folder_leaves, folder_value

# Writers describe their columns under these keys, and their readers trust that over the columns.
_DESCRIPTIONS = (b"pandas", b"huggingface", b"ak:parameters", b"awkward_array_metadata")


class Input(ABC):
    """One file: its `stored` columns, the values of its `key=value` folders, and the `columns` to read.

    `rows` is `None` where only reading the whole file would tell.
    """

    def __init__(
        self, file: File, partitions: dict[str, pa.Scalar], stored: list[str], rows: int | None
    ) -> None:
        self.file, self.stored, self.rows = file, stored, rows
        self.partitions = {name: value for name, value in partitions.items() if name not in stored}
        self.columns = [*stored, *self.partitions]
        self.notes: list[str] = []

    def add_constant(self, name: str, value: pa.Scalar) -> None:
        """Adds a column with one value for the whole file, unless the name is taken."""
        if name not in self.columns:
            self.partitions[name] = value
            self.columns.append(name)

    def choose(self, patterns: Sequence[str] | None, keys: Sequence[str]) -> None:
        """Keeps the columns that match a pattern, the `keys` and the partitions, in the file's order."""
        for key in keys:
            if key not in self.columns:
                raise DataError(self._absent(key))
        if patterns is not None:
            wanted = {*keys, *self.partitions}
            for pattern in separated(patterns, self.columns):
                wanted.update(self._matches(pattern))
            self.columns = [name for name in self.columns if name in wanted]
        for name, count in Counter(self.columns).items():
            if count > 1:
                raise DataError(
                    f'{self.file.name} has {count} columns named "{name}". Give each its own name.'
                )

    def tables(
        self, columns: Sequence[str] | None = None, progress: Callable[[int], object] | None = None
    ) -> Iterator[pa.Table]:
        """All rows in order, in tables of bounded size. A file with no rows gives one empty table."""
        columns, rows = self.columns if columns is None else columns, 0
        for table in self._read(self._to_read(columns)):
            yield self._with_constants(table, columns)
            rows += len(table)
            if progress:
                progress(len(table))
        if not rows:
            yield self.empty(columns)

    def empty(self, columns: Sequence[str]) -> pa.Table:
        """Those columns with no rows."""
        return self._with_constants(self._empty(self._to_read(columns)), columns)

    @abstractmethod
    def _read(self, columns: list[str]) -> Iterator[pa.Table]: ...

    @abstractmethod
    def _empty(self, columns: list[str]) -> pa.Table: ...

    def _to_read(self, columns: Sequence[str]) -> list[str]:
        # A table with no columns forgets its length, so one is read even if none is wanted.
        return [name for name in columns if name not in self.partitions] or self.stored[:1]

    def _with_constants(self, table: pa.Table, columns: Sequence[str]) -> pa.Table:
        constants = [name for name in columns if name in self.partitions]
        for name in constants:
            table = undescribed(table).append_column(name, pa.repeat(self.partitions[name], len(table)))
        return table.select(columns) if constants else table

    def _matches(self, pattern: str) -> list[str]:
        if pattern in self.columns:
            return [pattern]
        if matches := [name for name in self.columns if fnmatchcase(name, pattern)]:
            return matches
        raise DataError(f"--columns: {self._absent(pattern)}")

    def _absent(self, name: str) -> str:
        return f'no column "{name}" in {self.file.name}. {did_you_mean(name, self.columns)}'


def partition_values(files: Sequence[File]) -> list[dict[str, pa.Scalar]]:
    """The values of each file's `key=value` folders, in the types that the loader gives them."""
    folders = [file.partitions() for file in files]
    leaves = folder_leaves(folders)
    return [{name: folder_value(leaves[name], own) for name in own} for own in folders]


def row_bar(title: str, inputs: Sequence[Input]) -> "tqdm[Never]":
    """A progress bar over the rows of the inputs."""
    counts = [input_.rows for input_ in inputs if input_.rows is not None]
    return tqdm(
        desc=title, total=sum(counts) if len(counts) == len(inputs) else None, unit="row", unit_scale=True
    )


def undescribed(table: pa.Table) -> pa.Table:
    """`table` less the metadata that becomes wrong when columns are added or reshaped."""
    metadata = table.schema.metadata or {}
    return table.replace_schema_metadata({k: v for k, v in metadata.items() if k not in _DESCRIPTIONS})


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The values in a type that Arrow can compare, take and nest."""
    if getattr(column.type, "extension_name", None) == "awkward":
        column = pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return next((column.cast(to) for view, to in views.items() if column.type == view), column)


@contextmanager
def blaming(file: File, verb: str) -> Iterator[None]:
    """Names `file` when Arrow cannot do something with columns that it has read."""
    try:
        yield
    except pa.ArrowException as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise DataError(
            f"cannot {verb} {file.name}: {cause}. Store that column in another type, or leave it out."
        ) from None
