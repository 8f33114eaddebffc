"""An input file as a stream of tables, whatever its format."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Never

import pyarrow as pa
from tqdm import tqdm

from jaggraph._errors import DataError, did_you_mean
from jaggraph._read.files import File
from jaggraph._spec.secrets import without_secrets

CHUNK_BYTES = 32 << 20

# Writers describe their columns under these keys, and their readers trust that over the columns.
_DESCRIPTIONS = (b"pandas", b"huggingface", b"ak:parameters", b"awkward_array_metadata")


class Source(ABC):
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
            for text in patterns:
                for pattern in [text] if text in self.columns else filter(None, text.split(",")):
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
        """All rows in order, about `CHUNK_BYTES` at a time. A file with no rows gives one empty table."""
        columns = self.columns if columns is None else columns
        constants = {name: self.partitions[name] for name in columns if name in self.partitions}
        # A table with no columns forgets its length, so one is read even if none is wanted.
        stored = [name for name in columns if name not in constants]
        with blaming(self.file):
            for table in self._read(stored or self.stored[:1]):
                for name, value in constants.items():
                    table = undescribed(table).append_column(name, pa.repeat(value, len(table)))
                yield table if stored else table.select(columns)
                if progress:
                    progress(len(table))

    def empty(self) -> pa.Table:
        """The chosen columns with no rows."""
        return next(self.tables())[:0]

    @abstractmethod
    def _read(self, columns: list[str]) -> Iterator[pa.Table]: ...

    def _matches(self, pattern: str) -> list[str]:
        if pattern in self.columns:
            return [pattern]
        if matches := [name for name in self.columns if fnmatchcase(name, pattern)]:
            return matches
        raise DataError(f"--columns: {self._absent(pattern)}")

    def _absent(self, name: str) -> str:
        return f'no column "{name}" in {self.file.name}. {did_you_mean(name, self.columns)}'


def partition_values(files: Sequence[File]) -> list[dict[str, pa.Scalar]]:
    """Each file's `key=value` folders, typed alike in all files: integers, else floats, else text."""
    texts = [file.partitions() for file in files]
    types = {}
    for name in {name for row in texts for name in row}:
        values = [value for row in texts if (value := row.get(name)) is not None]
        if all(re.fullmatch(r"-?\d+", value) for value in values):
            types[name] = pa.int64() if all(abs(int(value)) < 2**63 for value in values) else pa.string()
        elif all(re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", value) for value in values):
            types[name] = pa.float64()
        else:
            types[name] = pa.string()
    return [{name: pa.scalar(v, pa.string()).cast(types[name]) for name, v in row.items()} for row in texts]


def row_bar(title: str, sources: Sequence[Source]) -> "tqdm[Never]":
    """A progress bar over the rows of the sources."""
    counts = [source.rows for source in sources if source.rows is not None]
    return tqdm(
        desc=title, total=sum(counts) if len(counts) == len(sources) else None, unit="row", unit_scale=True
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
def blaming(file: File, verb: str = "read", errors: type[Exception] = Exception) -> Iterator[None]:
    """Names `file` in the error. Decoders raise nearly any type on a damaged file."""
    try:
        yield
    except DataError:
        raise
    except errors as error:
        text = " ".join([str(error) or repr(error), *getattr(error, "__notes__", [])])
        cause = " ".join(without_secrets(text).split()).rstrip(".")
        raise DataError(f"cannot {verb} {file.name}: {cause}. Repair the file, or leave it out.") from None
