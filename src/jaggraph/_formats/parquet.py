"""The reader of a Parquet file. Its footer gives the schema and the row groups, and pyarrow decodes those.

Whatever relies on undocumented parts of pyarrow is in the last section of this module.
"""

import base64
import hashlib
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaggraph._dataset.reader import Batches, FileReader, decoded_bytes, naming
from jaggraph._dataset.row_groups import Rows, VaryingRows, stretches
from jaggraph._dataset.schema import Leaf, Schema, shared_schema
from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._files.remote import may_hold_open
from jaggraph._offsets import ceil_div

# A file is laid out as: the magic, the row groups, the metadata, the metadata's length, and the magic again.
# We call the last three its footer.
_MAGIC = b"PAR1"
_ENCRYPTED_MAGIC = b"PARE"
_LENGTH_BYTES = 4
_TAIL_BYTES = _LENGTH_BYTES + len(_MAGIC)
_SIGNATURE_BYTES = 28  # They follow the metadata if it is readable but some columns are encrypted.
_SCHEMA_KEY = b"ARROW:schema"  # The writer's Arrow schema is kept in the metadata under this key.

_SMALL_BUFFER_BYTES = 1 << 16
_LARGE_BUFFER_BYTES = 1 << 20
_STEP_BYTES = 8 << 20  # that all the open row groups together decode in one step
_MOST_STEP_BYTES = 2 << 20
_PAGE_BYTES = 1 << 20
_MOST_WHOLE_BYTES = 6 << 20  # of a row group that is decoded in one step, whatever is asked for
_FEWEST_STEP_BYTES_PER_COLUMN = 32 << 10


class ParquetReader(FileReader):
    """Keeps what planning needs of the footer. The footer itself, which can be large, is not kept."""

    def _content_id_of(self, file: File) -> str:
        if file.version_id:
            return _footer(file).checksum
        # Without a version, the cached footer may be out of date.
        return _checksum(_footer_bytes(file))

    def _describe(self, wanted: frozenset[str] | None) -> None:
        footer = _footer(self.file)
        self.schema = _schema_of(footer)
        groups = [footer.metadata.row_group(number) for number in range(footer.metadata.num_row_groups)]
        self.rows = np.array([group.num_rows for group in groups], np.int64)

        self._encrypted: set[Leaf] = set()
        if footer.has_encrypted_columns and groups:
            self._encrypted = self._find_encrypted()
        leaves = self.schema.under(wanted)
        # Asked about an encrypted column, pyarrow's metadata would abort the process.
        self._refuse_encrypted(leaves)

        self.values = {}
        for leaf in leaves:
            counts = [_count_values(group.column(leaf.index), leaf) for group in groups]
            self.values[leaf.index] = np.array(counts, np.int64)

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        self._refuse_encrypted(leaves)
        leaf_indices = sorted({leaf.index for leaf in leaves})
        is_held_open = self.file.local and may_hold_open()
        buffer_bytes = _SMALL_BUFFER_BYTES if is_held_open else _LARGE_BUFFER_BYTES

        def decoded(steps: Iterable[int]) -> Batches:
            with self.file.open() as stream:
                reader = leaf_reader(stream, _footer(self.file).metadata, buffer_bytes)
                yield from _leaf_batches(reader, group, leaf_indices, steps)

        total = int(self.rows[group])
        if not isinstance(rows, VaryingRows):
            yield from decoded(stop - start for start, stop in stretches(total, rows))
            return
        # pyarrow keeps buffers of several times the bytes that it decodes in one step, so steps are bounded.
        step_bytes = min(_STEP_BYTES // rows.open_at_once, _MOST_STEP_BYTES)
        step_bytes = max(step_bytes, _FEWEST_STEP_BYTES_PER_COLUMN * len(leaves))
        group_bytes = int(decoded_bytes(self, leaves)[group])
        if group_bytes <= min(_PAGE_BYTES * len(leaves), _MOST_WHOLE_BYTES):
            # Decoded, it takes less memory than its open pages would, which are held twice.
            yield from list(decoded([total]))
        else:
            yield from decoded(_steps(total, rows, max(step_bytes * total // group_bytes, 1)))

    def is_constant(self, group: int, leaf: Leaf) -> bool:
        if leaf.shape:
            return False
        with naming(self.file):
            statistics = _footer(self.file).metadata.row_group(group).column(leaf.index).statistics
        if not statistics or not statistics.has_min_max:
            return False
        return bool(statistics.min_raw == statistics.max_raw) and not statistics.null_count

    def stored_schema(self) -> Any:
        with naming(self.file):
            metadata = _metadata_as_written(self.file)
            schema = _arrow_schema(metadata, extensions=True)
            key_values = (metadata.metadata or {}) | (schema.metadata or {})
        key_values.pop(_SCHEMA_KEY, None)
        return schema.with_metadata(key_values)

    def _find_encrypted(self) -> set[Leaf]:
        """The leaves whose first row cannot be decoded."""
        encrypted = set()
        with self.file.open() as stream:
            reader = leaf_reader(stream, _footer(self.file).metadata, _SMALL_BUFFER_BYTES)
            for leaf in self.schema.leaves:
                try:
                    next(_leaf_batches(reader, group=0, leaf_indices=[leaf.index], steps=[1]), None)
                except (OSError, pa.ArrowException):
                    encrypted.add(leaf)
        return encrypted

    def _refuse_encrypted(self, leaves: Iterable[Leaf]) -> None:
        names = [leaf.name for leaf in leaves if leaf in self._encrypted]
        if names:
            raise DataError(
                f'{self.name} is encrypted in its column "{names[0]}". Write it again without encryption.'
            )


def _steps(total: int, rows: VaryingRows, most_rows: int) -> Iterator[int]:
    """The rows to decode at a time, so that a step ends where the caller stops."""
    while total:
        wanted = min(rows.next, total)
        step = ceil_div(wanted, ceil_div(wanted, most_rows))
        total -= step
        yield step


def _count_values(column_chunk: Any, leaf: Leaf) -> int:
    """The values in a column chunk. Long text counts as several, so that fewer rows are read at a time."""
    if leaf.kind == "text":
        return int(max(column_chunk.num_values, column_chunk.total_uncompressed_size // leaf.width))
    return int(column_chunk.num_values)


# The footer


class _Footer(NamedTuple):
    """A parsed footer.

    Attributes:
        metadata: pyarrow's `FileMetaData`, as `plain_metadata` gives it.
        writer_schema: The writer's serialized Arrow schema in base64, if it stored one.
        checksum: Of the footer's bytes. It is the file's `content_id`.
    """

    metadata: Any
    writer_schema: bytes | None
    checksum: str
    has_encrypted_columns: bool


@lru_cache(maxsize=40)
def _footer(file: File) -> _Footer:
    footer = _footer_bytes(file)
    metadata, writer_schema = plain_metadata(footer)
    has_signature = len(footer) == metadata.serialized_size + _SIGNATURE_BYTES + _TAIL_BYTES
    return _Footer(metadata, writer_schema, _checksum(footer), has_encrypted_columns=has_signature)


def _footer_bytes(file: File) -> bytes:
    ranges = file.ranges()
    tail = ranges.between(max(0, file.size - _TAIL_BYTES), file.size)
    footer_length = int.from_bytes(tail[:_LENGTH_BYTES], "little") + _TAIL_BYTES
    if tail[_LENGTH_BYTES:] == _MAGIC and len(_MAGIC) + footer_length <= file.size:
        return ranges.between(file.size - footer_length, file.size)
    if file.head(len(_ENCRYPTED_MAGIC)) == _ENCRYPTED_MAGIC:
        raise DataError(f"{file.name} is encrypted. Write it again without encryption.")
    raise DataError(f"{file.name} is cut short: it has no Parquet footer. Copy or write it again.")


def _checksum(footer: bytes) -> str:
    return hashlib.blake2b(footer, digest_size=8).hexdigest()


def _parse_footer(footer: bytes) -> Any:
    """pyarrow's `FileMetaData`. With the magic before it, a footer passes for a whole file."""
    return pq.read_metadata(pa.BufferReader(_MAGIC + footer))


@lru_cache(maxsize=2)
def _metadata_as_written(file: File) -> Any:
    """The file's metadata with the writer's Arrow schema left in it."""
    return _parse_footer(_footer_bytes(file))


def _schema_of(footer: _Footer) -> Schema:
    """The plain types that pyarrow will decode, together with the types that the writer meant."""
    plain = _arrow_schema(footer.metadata).remove_metadata()
    if footer.writer_schema:
        meant = base64.b64decode(footer.writer_schema)
    else:
        # Only Parquet's own types tell a UUID from any other 16 bytes.
        typed = _arrow_schema(footer.metadata, extensions=True).remove_metadata()
        meant = typed.serialize().to_pybytes()
    return shared_schema(plain, meant)


# Undocumented parts of pyarrow. `tests/formats/test_pyarrow_private.py` checks what we assume of them.

_HIDDEN_SCHEMA_KEY = b"ARROW:hidden"  # as long as the key that it replaces, so that the footer stays valid


def plain_metadata(footer: bytes) -> tuple[Any, bytes | None]:
    """Parses a footer with the writer's Arrow schema hidden from pyarrow. Returns the metadata and schema.

    pyarrow then reads plain lists and structs, whoever wrote the file and whatever extension types are
    registered. Several of those types cannot be read a leaf at a time.
    """
    key_length = bytes([len(_SCHEMA_KEY)])  # Thrift writes a string's length before it.
    around_last_key = footer.rsplit(key_length + _SCHEMA_KEY, 1)
    metadata = _parse_footer((key_length + _HIDDEN_SCHEMA_KEY).join(around_last_key))
    key_values = metadata.metadata or {}
    return metadata, key_values.get(_HIDDEN_SCHEMA_KEY)


def leaf_reader(stream: Any, metadata: Any, buffer_size: int = 0, extensions: bool = False) -> Any:
    """pyarrow's inner Parquet reader, whose `iter_batches` takes leaves by number instead of by name."""
    reader = pq.ParquetReader()
    reader.open(
        stream,
        metadata=metadata,
        # Only with a buffer and no pre-buffering is a row group decoded a batch at a time.
        buffer_size=buffer_size,
        pre_buffer=False,
        # In nanoseconds, a date such as 9999-12-31 would silently wrap.
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
        arrow_extensions_enabled=extensions,
    )
    return reader


def _leaf_batches(reader: Any, group: int, leaf_indices: list[int], steps: Iterable[int]) -> Iterator[Any]:
    """Some leaves of one row group from a `leaf_reader`, as an Arrow batch of so many rows for each step."""
    batches = None
    for rows in steps:
        if batches is None:
            batches = reader.iter_batches(rows, [group], leaf_indices, use_threads=False)
        reader.set_batch_size(rows)  # It is looked up anew for each batch.
        yield from islice(batches, 1)
    yield from batches or ()


def _arrow_schema(metadata: Any, extensions: bool = False) -> Any:
    """The Arrow schema that a `leaf_reader` decodes to. It needs no bytes of the file but the metadata."""
    return leaf_reader(pa.BufferReader(b""), metadata, extensions=extensions).schema_arrow
