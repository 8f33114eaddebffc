"""The protocol between the core and the file formats.

A `Reader` gives a schema, the sizes of its row groups, and any columns of a row group as Arrow batches. To
write one for a new format, subclass `FileReader` and give it `_describe` and `_read`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from jaggraph._dataset.row_groups import Rows, VaryingRows, rechunked, sliced
from jaggraph._dataset.schema import Leaf, Schema
from jaggraph._errors import DataError
from jaggraph._files.formats import BY_FUNCTION, FORMATS, Format, format_names
from jaggraph._files.location import File
from jaggraph._files.remote import NoRanges
from jaggraph._files.secrets import raise_alone
from jaggraph._files.spool import Spool
from jaggraph._hashing import digest
from jaggraph._offsets import Array

Wanted = Collection[str] | None  # the columns that will be read, or the structs above them; `None` for all
Batches = Generator[Any, None, None]

_ENTRY_BYTES = 8  # of a row's number


@dataclass(frozen=True)
class ReadOptions:
    """What is known of how to read some files. Text formats store no types, so all that tells of one counts.

    Attributes:
        csv: `Source.csv`. If it is set, even to `{}`, a file of no other format is CSV.
        keys: The columns by which rows are grouped or joined.
        key_types: For a joined table, the types that the events' files store for its keys.
        texts: The columns that were text when a checkpoint's model was trained.
        function: `Source.reader`. If it is set, it reads the files, whatever their format.
        spool: Where the events of files that can only be read whole are kept.
    """

    csv: Mapping[str, Any] | None = None
    keys: frozenset[str] = frozenset()
    key_types: Mapping[str, str] = field(default_factory=dict)
    texts: frozenset[str] = frozenset()
    function: Any = field(default=None, compare=False)
    spool: Spool = field(default_factory=Spool, compare=False)

    def within_source(self, csv: Mapping[str, Any] | None, function: Any, keys: list[str]) -> Self:
        """The options for the files of a `Source` that has those."""
        merged = self.csv if csv is None else {**(self.csv or {}), **csv}
        function = self.function if function is None else function
        return replace(self, csv=merged, function=function, keys=self.keys.union(keys))

    def within_join(self, name: str, keys: list[str], key_types: Mapping[str, str]) -> Self:
        """The options for the table that is joined under that name."""
        prefix = f"{name}."
        texts = (text.removeprefix(prefix) for text in self.texts if text.startswith(prefix))
        return replace(self, keys=frozenset(keys), key_types=key_types, texts=frozenset(texts), function=None)


class Origin(Protocol):
    """Something that rows come from: a reader, or several that are held together.

    Attributes:
        content_id: Identifies the contents, wherever the files are copied to. Checkpoints store it.
        version_id: Changes when a file is moved or rewritten. It is `None` if nothing would show that.
        reads_array: Whether any of it is an `ak.Array` or another table in memory, and not a file.
        inputs: What it is made from, if anything.
    """

    version_id: str | None
    reads_array: bool
    inputs: Sequence["Origin"]

    @property
    def content_id(self) -> str: ...


class Reader(Origin, Protocol):
    """One file, or one array in memory: a schema, row groups, and a row group as Arrow batches.

    A reader keeps no file open between reads, so several threads and forked processes can share it.

    Attributes:
        name: Names the file in messages. It holds no credentials.
        base: The reader of the file or array itself, before any grouping or joining.
        partitions: The values of the `key=value` folders that the file lies in.
        rows: The number of rows in each row group.
        values: For a wanted leaf, by its index, about how many values each row group holds. That sizes the
            chunks. A leaf that is left out is taken to have one value in each row.
    """

    name: str
    schema: Schema
    partitions: Mapping[str, str | None]
    rows: Array

    @property
    def values(self) -> dict[int, Array]: ...

    @property
    def base(self) -> "Reader": ...

    def read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Iterator[Any]:
        """Those leaves of row group `group`, as Arrow batches of `rows` rows; the last may be shorter.

        With `VaryingRows`, any may be shorter.

        The columns are plain lists and structs, without extension types. Only an array in memory gives
        slices of itself in place of Arrow, since a copy would lose its behaviours and take time.
        """


def decoded_bytes(reader: Reader, leaves: Iterable[Leaf]) -> Array:
    """About how many bytes those leaves take in each row group, once they are decoded."""
    # A field that was not measured, since no expression names it, is taken to be like another of its struct.
    of_structs = {reader.schema.leaves[index].path[0]: values for index, values in reader.values.items()}
    total: Array = _ENTRY_BYTES * reader.rows
    for leaf in leaves:
        values = reader.values.get(leaf.index, of_structs.get(leaf.path[0], reader.rows))
        total = total + values * leaf.width
    return total


def describe_files(readers: Sequence[Reader], groups: Sequence[int]) -> str:
    """Tells some files from others, wherever they lie. Checkpoints store it, so it must never change.

    `groups` has the number of each file's named group.
    """
    ids = [None if reader.reads_array else reader.content_id for reader in readers]
    sizes: list[int] = []  # of each row group that has rows
    numbers: list[int] = []  # of its named group
    for reader, group in zip(readers, groups, strict=True):
        rows = reader.rows[reader.rows > 0].tolist()
        sizes += rows
        numbers += [group] * len(rows)
    checksum = digest([ids, sizes, numbers])[:8]
    return f"{sum(sizes)} rows in {len(readers)} file(s), checksum {checksum}"


class FileReader(ABC):
    """What the readers of all formats share. It names the file in errors, and notices if the file changes.

    Columns that are not `wanted` can be read too, but the reader has not measured or tried them.

    Attributes:
        tree: The tree that is read from a ROOT file.
        trees: All the trees of a ROOT file.
        partial: The columns that some of its rows lack, as the frames of an XYZ file can.
        sources: The other files from which the wanted columns take values, as virtual HDF5 datasets do.
        checksum: A checksum of all its bytes, if the format is read whole anyway.
        opening: For such a format, a checksum of the text of its first rows.
        parsing: For such a format, a checksum of the options that it is read with.
        guesses_types: Whether a column's type comes from how its cells look, as in CSV.
        advice_on_names: What to add to the error for a missing column.
    """

    schema: Schema
    rows: Array
    tree: str | None = None
    trees: Sequence[str] = ()
    partial: Collection[str] = ()
    sources: Sequence[File] = ()
    checksum: str | None = None
    opening: str | None = None
    parsing: str | None = None
    guesses_types = False
    advice_on_names = ""
    reads_array = False
    inputs: Sequence[Origin] = ()

    def __init__(self, file: File, wanted: Wanted, options: ReadOptions) -> None:
        self.file = file
        self.name = file.name
        self.partitions: Mapping[str, str | None] = file.partitions()
        self.values: dict[int, Array] = {}
        with naming(file):
            # A server may describe a file differently in a listing and when it is asked about that file.
            self._last_seen = file if file.local else file.refreshed()
            self._file_content_id = self._content_id_of(file)
            self._describe(None if wanted is None else frozenset(wanted))

        self.content_id = f"{self._file_content_id}:{self.tree}" if self.tree else self._file_content_id
        self.version_id: str | None = None
        if self._last_seen.version_id:
            # The name counts too, because its `key=value` folders are columns.
            self.version_id = digest([file.name, self._last_seen.version_id, self.content_id])

    # What a format must give

    @abstractmethod
    def _describe(self, wanted: frozenset[str] | None) -> None:
        """Sets `schema` and `rows`, and `values` for the wanted leaves that are lists or text."""

    @abstractmethod
    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        """Those leaves of a row group, in Arrow batches of any size. They are cut to `rows` afterwards."""

    # What a format may give

    @classmethod  # noqa: B027
    def agree_on_types(cls, readers: Sequence[Self]) -> None:
        """For a format that stores no types: gives each column the type that all the files show together."""

    def _read_records(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        """As `_read`, for a caller that also takes the columns of `record_columns.py`."""
        return self._read(group, leaves, rows)

    def advice_on_types(self, column: str) -> str:
        """What to add to the error for a column that has another type elsewhere."""
        return ""

    def is_constant(self, group: int, leaf: Leaf) -> bool:
        """Whether the file's own statistics show that `leaf` has one value throughout a row group."""
        return False

    def stored_schema(self) -> Any:
        """The Arrow schema of the readable columns as the writer meant them, with the file's metadata."""
        return self.schema.actual if self.schema.stored is None else self.schema.stored

    def _content_id_of(self, file: File) -> str:
        """Identifies the contents of `file` without reading all of it."""
        return file.content_id()

    # What all formats get

    @property
    def base(self) -> Reader:
        return self

    def read(
        self, group: int, leaves: Collection[Leaf], rows: Rows, as_records: bool = False
    ) -> Iterator[Any]:
        total = int(self.rows[group])
        seen = 0
        read = self._read_records if as_records else self._read
        # Whoever varies the rows joins the batches afterwards, so joining them here would be one more copy.
        cut = sliced if isinstance(rows, VaryingRows) else rechunked
        with naming(self.file), closing(read(group, leaves, rows)) as blocks:
            if self.file.local:
                self._raise_if_rewritten()
            try:
                for batch in cut(blocks, rows):
                    # Asking a server takes a request, so a remote file is checked at each end of a row group.
                    is_at_an_end = seen == 0 or seen + len(batch) == total
                    if self.file.local or is_at_an_end:
                        self._raise_if_rewritten()
                    seen += len(batch)
                    yield batch
            except Exception as error:
                # A rewritten file looks like a damaged one to the decoder.
                if self.file.local or not isinstance(error, ConnectionError):
                    self._raise_if_rewritten()
                raise
            if seen != total:
                raise OSError(f"row group {group} gave {seen} rows where the file promises {total}")

    def check_unchanged(self) -> None:
        """Raises if the file is no longer the one that was opened."""
        with naming(self.file):
            self._raise_if_rewritten()

    def _raise_if_rewritten(self) -> None:
        now = self.file.refreshed()
        if self._last_seen.is_rewritten(now, self._has_other_bytes):
            raise DataError(f"{self.name} has changed since it was opened. Create the data module again.")
        self._last_seen = now

    def _has_other_bytes(self, now: File) -> bool:
        # Without a version this is asked at every check, which is too often to read a whole file.
        if self.checksum and now.version_id:
            return now.checksum() != self.checksum
        return self._content_id_of(now) != self._file_content_id


def open_file(file: File, wanted: Wanted = None, options: ReadOptions | None = None) -> FileReader:
    """Reads the schema and the row groups of a file, with the reader of its format."""
    options = options or ReadOptions()
    row = BY_FUNCTION if options.function is not None else _format_of(file, options.csv is not None)
    if file.tree is not None and not row.has_trees:
        raise DataError(f"{file} is not a ROOT file, so it has no trees. Name the file alone.")
    if message := row.missing_extra(f"Reading {file}"):
        raise DataError(message)
    reader: FileReader = row.open(file, wanted, options)
    return reader


def _format_of(file: File, may_be_csv: bool) -> Format:
    if not file.size:
        raise DataError(f"{file} is cut short: it has no bytes. Copy or write it again.")
    with naming(file):
        by_magic = file.format_by_magic()
    if by_magic is not None:
        return by_magic

    by_suffix = file.format_by_suffix()
    if may_be_csv and (by_suffix is None or by_suffix.rank > 0):
        return FORMATS["CSV"]
    if by_suffix is None:
        raise DataError(
            f'{file} is not a {format_names()} file. If it is CSV, write Source("{file}", csv={{}}). For '
            f'any other format, give a function that loads it, as in Source("{file}", reader=load). If it '
            "is not data, leave it out of the source."
        )
    if by_suffix.magic and not by_suffix.may_lack_magic:
        reason = by_suffix.if_not_it or f"is not a {by_suffix.name} file. Leave it out of the source."
        raise DataError(f"{file} {reason}")
    return by_suffix


def files_behind(readers: Iterable[Origin]) -> list[FileReader]:
    """The readers of all the files that those take values from, side tables too, each once."""
    seen: dict[int, Origin] = {}

    def visit(origin: Origin) -> None:
        if id(origin) not in seen:
            seen[id(origin)] = origin
            for inner in origin.inputs:
                visit(inner)

    for reader in readers:
        visit(reader)
    return [origin for origin in seen.values() if isinstance(origin, FileReader)]


def agree_on_types(readers: Iterable[Reader]) -> None:
    """Has the files of each format agree on the types of their columns."""
    by_format: dict[type[FileReader], list[FileReader]] = {}
    for reader in readers:
        if isinstance(reader, FileReader):
            by_format.setdefault(type(reader), []).append(reader)
    for reader_class, alike in by_format.items():
        reader_class.agree_on_types(alike)


def check_unchanged(origin: Origin, checked: set[int]) -> None:
    """Raises if a file that `origin` reads has changed. `checked` has the ids of those found unchanged."""
    if id(origin) in checked:
        return
    if isinstance(origin, FileReader):
        origin.check_unchanged()
    for inner in origin.inputs:
        check_unchanged(inner, checked)
    checked.add(id(origin))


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
        reason = " ".join(file.source.scrub(text).split()).rstrip(".")
        # These two are about the way to the file, and say what to do themselves.
        advice = (
            "" if isinstance(error, PermissionError | NoRanges) else " Check that it is whole and reachable."
        )
        raise_alone(DataError(f"{file.name} cannot be read: {reason}.{advice}"))
