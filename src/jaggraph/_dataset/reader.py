"""What the rest of the package needs from a file, whatever its format, and what all readers share.

What decides how CSV and XYZ files are read, besides the files themselves.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any, Protocol, Self

import pyarrow as pa

from jaggraph._dataset.row_groups import Rows
from jaggraph._dataset.schema import Leaf, Schema
from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._files.remote import NoRanges
from jaggraph._files.secrets import raise_alone
from jaggraph._offsets import Array
from jaggraph._settings.fingerprint import digest


class Reader(Protocol):
    """One file, or one array in memory: a schema, row groups, and a row group as Arrow batches.

    A reader keeps no file open between reads, so several threads and forked processes can share it.

    Attributes:
        name: Names the file in messages. It holds no credentials.
        base: The reader of the file or array itself, before any grouping or joining.
        partitions: The values of the `key=value` folders that the file lies in.
        rows: The number of rows in each row group.
        values: For each wanted leaf, by its index, about how many values each row group holds.
        digest: Identifies the contents wherever the file is copied to; `None` for an array.
        identity: Changes when the file is moved or rewritten; `None` for an array.
        inputs: The readers that it is made from, if any. Those that many share may be held together.
    """

    name: str
    schema: Schema
    partitions: Mapping[str, str | None]
    rows: Array
    values: dict[int, Array]
    digest: str | None
    identity: str | None
    inputs: Sequence[Any]

    @property
    def base(self) -> "Reader": ...

    def read(
        self, group: int, leaves: Collection[Leaf], rows: Rows, stop: Event | None = None, hold: bool = True
    ) -> Iterator[Any]:
        """Those leaves of row group `group`, as Arrow batches of `rows` rows; the last may be shorter.

        The columns are plain lists and structs, without extension types. An array gives slices of itself.
        Setting `stop` ends any wait for
        a remote file. Without `hold`, no file stays open between batches.
        """


def decoded_bytes(reader: Reader, leaves: Iterable[Leaf]) -> Array:
    """About how many bytes those leaves take in each row group, once they are decoded."""
    # A field that was not measured, since no expression names it, is taken to be like another of its struct.
    of_structs = {reader.schema.leaves[index].path[0]: values for index, values in reader.values.items()}
    each = (
        reader.values.get(leaf.index, of_structs.get(leaf.path[0], reader.rows)) * leaf.width
        for leaf in leaves
    )
    total: Array = sum(each, 8 * reader.rows)
    return total


def describe_files(readers: Sequence[Reader], groups: Sequence[int]) -> str:
    """Tells some files from others, wherever they lie. Checkpoints store it, so it must never change.

    `groups` has the number of each file's named group.
    """
    rows = [each.rows[each.rows > 0].tolist() for each in readers]
    sizes = [size for own in rows for size in own]
    numbers = [group for group, own in zip(groups, rows, strict=True) for _ in own]
    checksum = digest([[each.digest for each in readers], sizes, numbers])[:8]
    return f"{sum(sizes)} rows in {len(readers)} file(s), checksum {checksum}"


Batches = Generator[Any, None, None]


class FileReader(ABC):
    """A `Reader` of a file. It can also give whole columns in the types that the writer stored.

    `wanted` names the columns, or the structs above them, that the caller means to read; `None` means all.
    Other columns can be read too, but the reader has not measured or tried them.

    Attributes:
        tree: The tree that is read from a ROOT file.
        trees: All the trees of a ROOT file.
        partial: The columns that some of its rows lack, as the frames of an XYZ file can.
        checksum: A checksum of all its bytes, if the format is read whole anyway. `digest` has only some.
        opening: For such a format, a checksum of the text of its first rows.
        parsing: For such a format, a checksum of the options that it is read with.
        advice_on_names, advice_on_types: What to add to the error for a missing column or another type.
        sources: The other files from which the wanted columns take values, as virtual HDF5 datasets do.
    """

    schema: Schema
    rows: Array
    values: dict[int, Array]
    tree: str | None = None
    trees: Sequence[str] = ()
    partial: Collection[str] = ()
    checksum: str | None = None
    opening: str | None = None
    parsing: str | None = None
    advice_on_names = advice_on_types = ""
    sources: Sequence[File] = ()
    inputs: Sequence[Any] = ()

    def __init__(self, file: File, wanted: Collection[str] | None) -> None:
        self.file, self.name = file, file.name
        self.partitions: Mapping[str, str | None] = file.partitions()
        with naming(self.file):
            # A server may describe a file differently in a listing and when it is asked about that file.
            now = file if file.local else file.refreshed()
            self._stamp = now.stamp
            self._fingerprint = self._digest(file)
            self._describe(None if wanted is None else frozenset(wanted))
        self.digest: str | None = self._fingerprint + (f":{self.tree}" if self.tree else "")
        self.identity: str | None = None
        if now.version:
            # The name counts too, because its `key=value` folders are columns.
            self.identity = f"{file.name}:{file.place}:{file.size}:{now.version}:{self.digest}"

    def read(
        self, group: int, leaves: Collection[Leaf], rows: Rows, stop: Event | None = None, hold: bool = True
    ) -> Iterator[Any]:
        return self._checked(group, self._read(group, leaves, rows, stop, hold), stop)

    @property
    def base(self) -> Reader:
        return self

    @classmethod  # noqa: B027
    def agree_on_types(cls, readers: Sequence[Self]) -> None:
        """For a format that stores no types: gives each column the type that all the files show together."""

    def read_stored(self, group: int, names: Sequence[str], rows: int) -> Iterator[Any]:
        """Like `read`, but gives whole top-level columns, in the types of `stored_schema`."""
        return self._checked(group, self._read_stored(group, names, rows), None)

    def is_constant(self, group: int, leaf: Leaf) -> bool:
        """Whether the file's own statistics show that `leaf` has one value throughout a row group."""
        return False

    def check_unchanged(self, stop: Event | None = None) -> None:
        """Raises if the file is no longer the one that was opened."""
        with naming(self.file):
            self._compare(stop)

    def stored_schema(self) -> Any:
        """The Arrow schema of the readable columns as the writer meant them, with the file's metadata."""
        return self.schema.actual if self.schema.stored is None else self.schema.stored

    @abstractmethod
    def _describe(self, wanted: frozenset[str] | None) -> None:
        """Sets `schema`, `rows` and `values`."""

    @abstractmethod
    def _read(
        self, group: int, leaves: Collection[Leaf], rows: Rows, stop: Event | None, hold: bool
    ) -> Batches: ...

    def _read_stored(self, group: int, names: Sequence[str], rows: int) -> Batches:
        leaves = [leaf for leaf in self.schema.leaves if leaf.path[0] in names]
        for batch in self._read(group, leaves, rows, None, True):
            schema = pa.schema([self.schema.actual.field(name) for name in batch.schema.names])
            yield pa.RecordBatch.from_arrays(batch.columns, schema=schema)

    def _digest(self, file: File) -> str:
        """Identifies the contents of `file` without reading all of it."""
        return file.digest()

    def _checked(self, group: int, batches: Batches, stop: Event | None) -> Iterator[Any]:
        seen, total = 0, int(self.rows[group])
        with naming(self.file), closing(batches):
            if self.file.local:
                self._compare(stop)
            try:
                for batch in batches:
                    seen += batch.num_rows
                    # Asking a server takes a request, so a remote file is checked at each end of a row group.
                    if self.file.local or seen in (batch.num_rows, total):
                        self._compare(stop)
                    yield batch
            except Exception as error:
                # A rewritten file looks like a damaged one to the decoder.
                if self.file.local or not isinstance(error, ConnectionError):
                    self._compare(stop)
                raise
            if seen != total:
                raise OSError(f"row group {group} gave {seen} rows where the file promises {total}")

    def _compare(self, stop: Event | None) -> None:
        now = self.file.refreshed(stop)
        # Where there is no version, only the bytes can show a change.
        if now.stamp == self._stamp and now.version:
            return
        # A new link, owner or mode moves only the change time. So does a copy that keeps the old time.
        if now.stamp[:2] != self._stamp[:2] or self._has_other_bytes(now):
            raise DataError(f"{self.name} has changed since it was opened. Create the data module again.")
        self._stamp = now.stamp

    def _has_other_bytes(self, now: File) -> bool:
        if self.checksum and now.version:
            return now.checksum() != self.checksum
        return self._digest(now) != self._fingerprint


def files_behind(readers: Iterable[Any]) -> list[FileReader]:
    """The readers of all the files that those take values from, side tables too, each once."""
    found: dict[int, Any] = {}
    waiting = list(readers)[::-1]
    while waiting:
        reader = waiting.pop()
        if id(reader) not in found:
            found[id(reader)] = reader
            waiting += reversed(reader.inputs)
    return [reader for reader in found.values() if isinstance(reader, FileReader)]


def agree_on_types(readers: Iterable[Reader]) -> None:
    """Has the files of each format agree on the types of their columns."""
    by_format: dict[type[FileReader], list[FileReader]] = {}
    for reader in readers:
        if isinstance(reader, FileReader):
            by_format.setdefault(type(reader), []).append(reader)
    for kind, own in by_format.items():
        kind.agree_on_types(own)


def check_unchanged(reader: Any, checked: set[int], stop: Event | None = None) -> None:
    """Raises if a file that `reader` reads has changed. `checked` has the ids of those found unchanged."""
    if id(reader) not in checked:
        if isinstance(reader, FileReader):
            reader.check_unchanged(stop)
        for each in reader.inputs:
            check_unchanged(each, checked, stop)
        checked.add(id(reader))


def file_readers(readers: Iterable[Reader]) -> list[FileReader]:
    """The readers of the files that those come from. An array has none."""
    return [reader.base for reader in readers if isinstance(reader.base, FileReader)]


def refuse_sources(argument: str, readers: Sequence[FileReader]) -> None:
    """Raises if a file is read both for itself and as a source of another."""
    files = {reader.file.place: reader for reader in readers}
    for reader in readers:
        for source in reader.sources:
            if files.get(source.place, reader) is not reader:
                raise DataError(
                    f"{argument}: {reader.name} takes its values from {source.name}, so reading both would "
                    "repeat their events. Name only the first, or only its sources."
                )


@contextmanager
def naming(file: File) -> Iterator[None]:
    """Turns any failure to read `file` into a `DataError` that names it and holds no credentials."""
    try:
        yield
    except (DataError, MemoryError) as error:
        raise_alone(error)
    except Exception as error:  # Decoders raise nearly any type on a damaged file.
        text = " ".join([str(error) or repr(error), *getattr(error, "__notes__", [])])
        reason = " ".join(file.scrub(text).split()).rstrip(".")
        # These two are about the way to the file, and say what to do themselves.
        advice = (
            "" if isinstance(error, PermissionError | NoRanges) else " Check that it is whole and reachable."
        )
        raise_alone(DataError(f"{file.name} cannot be read: {reason}.{advice}"))


@dataclass(frozen=True)
class TextOptions:
    """These formats store no types, so whatever else is known of a column counts.

    Attributes:
        csv: `Source.csv`. If it is set, even to `{}`, a file of no other format is CSV.
        keys: The columns by which rows are grouped or joined.
        key_types: For a joined table, the types that the events' files store for its keys.
        texts: The columns that were text when a checkpoint's model was trained.
    """

    csv: Mapping[str, Any] | None = None
    keys: frozenset[str] = frozenset()
    key_types: Mapping[str, str] = field(default_factory=dict)
    texts: frozenset[str] = frozenset()

    def within_source(self, csv: Mapping[str, Any] | None, keys: list[str]) -> Self:
        """The options for the files of a `Source` that has those."""
        merged = self.csv if csv is None else {**(self.csv or {}), **csv}
        return replace(self, csv=merged, keys=self.keys.union(keys))

    def within_join(self, name: str, keys: list[str], key_types: Mapping[str, str]) -> Self:
        """The options for the table that is joined under that name."""
        texts = (text.removeprefix(f"{name}.") for text in self.texts if text.startswith(f"{name}."))
        return replace(self, keys=frozenset(keys), key_types=key_types, texts=frozenset(texts))
