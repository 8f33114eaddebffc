"""One Parquet file: its footer, and its row groups as a stream of Arrow batches.

All that relies on undocumented parts of pyarrow. `tests/formats/test_pyarrow_private.py` checks each.
"""

import base64
import hashlib
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaggraph._dataset.reader import Batches, FileReader, decoded_bytes, naming
from jaggraph._dataset.row_groups import Rows
from jaggraph._dataset.schema import Leaf, Schema, shared_schema
from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._files.remote import may_hold_open

# Chunks whose size varies are joined from small steps. They are for row groups that stay open side by side,
# and for each of those pyarrow keeps buffers of several times the bytes that it decodes in one step.
_STEP_BYTES = 32 << 10  # for each column
_SIGNATURE = 28  # the bytes that follow a readable footer if some columns are encrypted


class ParquetReader(FileReader):
    """Keeps what planning needs of the footer. The footer itself, which can be large, is not kept."""

    def _content_id_of(self, file: File) -> str:
        # Without a version, the cached footer may be out of date.
        return _footer(file).digest if file.version_id else _checksum(_footer_bytes(file))

    def _describe(self, wanted: frozenset[str] | None) -> None:
        metadata, stored, _, signed = _footer(self.file)
        actual = leaf_reader(pa.BufferReader(b""), metadata).schema_arrow.remove_metadata()
        if stored:
            meant = base64.b64decode(stored)
        else:  # Only Parquet's own types tell a UUID from any other 16 bytes.
            typed = leaf_reader(pa.BufferReader(b""), metadata, extensions=True).schema_arrow
            meant = typed.remove_metadata().serialize().to_pybytes()
        self.schema: Schema = shared_schema(actual, meant)
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        self.rows = np.array([group.num_rows for group in groups], np.int64)
        self._encrypted = self._find_encrypted() if signed and groups else set()
        leaves = self.schema.under(wanted)
        # Asked about an encrypted column, pyarrow's metadata would abort the process.
        self._refuse_encrypted(leaves)
        self.values = {
            leaf.index: np.array([_count(group.column(leaf.index), leaf) for group in groups], np.int64)
            for leaf in leaves
        }

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        self._refuse_encrypted(leaves)
        is_held_open = self.file.local and may_hold_open()
        columns = sorted({leaf.index for leaf in leaves})
        fitting = (
            _STEP_BYTES * len(columns) * int(self.rows[group]) // int(decoded_bytes(self, leaves)[group])
        )
        step = max(fitting, 1) if callable(rows) else rows
        with self.file.open() as stream:
            reader = leaf_reader(stream, _footer(self.file).metadata, 1 << 16 if is_held_open else 1 << 20)
            yield from reader.iter_batches(step, [group], columns, use_threads=False)

    def is_constant(self, group: int, leaf: Leaf) -> bool:
        if leaf.shape:
            return False
        with naming(self.file):
            found = _footer(self.file).metadata.row_group(group).column(leaf.index).statistics
        return bool(found and found.has_min_max and found.min_raw == found.max_raw and not found.null_count)

    def stored_schema(self) -> Any:
        with naming(self.file):
            parquet = leaf_reader(pa.BufferReader(b""), _stored_metadata(self.file), extensions=True)
            schema = parquet.schema_arrow
            metadata = (parquet.metadata.metadata or {}) | (schema.metadata or {})
        return schema.with_metadata({k: v for k, v in metadata.items() if k != b"ARROW:schema"})

    def _find_encrypted(self) -> set[Leaf]:
        encrypted = set()
        with self.file.open() as stream:
            reader = leaf_reader(stream, _footer(self.file).metadata, 1 << 16)
            for leaf in self.schema.leaves:
                try:
                    next(reader.iter_batches(1, [0], [leaf.index], use_threads=False), None)
                except (OSError, pa.ArrowException):
                    encrypted.add(leaf)
        return encrypted

    def _refuse_encrypted(self, leaves: Iterable[Leaf]) -> None:
        if names := [leaf.name for leaf in leaves if leaf in self._encrypted]:
            raise DataError(
                f'{self.name} is encrypted in its column "{names[0]}". Write it again without encryption.'
            )


class _Footer(NamedTuple):
    metadata: Any
    stored: bytes | None  # the writer's Arrow schema, in base64
    digest: str
    signed: bool


@lru_cache(maxsize=40)
def _footer(file: File) -> _Footer:
    footer = _footer_bytes(file)
    metadata, stored = plain_metadata(footer)
    signed = len(footer) - 8 == metadata.serialized_size + _SIGNATURE
    return _Footer(metadata, stored, _checksum(footer), signed)


def _checksum(footer: bytes) -> str:
    return hashlib.blake2b(footer, digest_size=8).hexdigest()


@lru_cache(maxsize=2)
def _stored_metadata(file: File) -> Any:
    return pq.read_metadata(pa.BufferReader(b"PAR1" + _footer_bytes(file)))


def _footer_bytes(file: File) -> bytes:
    stream = file.ranges()
    tail = stream.between(max(0, file.size - 8), file.size)
    length = int.from_bytes(tail[:4], "little") + 8
    if tail[4:] == b"PAR1" and length + 4 <= file.size:
        return stream.between(file.size - length, file.size)
    if file.head(4) == b"PARE":
        raise DataError(f"{file.name} is encrypted. Write it again without encryption.")
    raise DataError(f"{file.name} is cut short: it has no Parquet footer. Copy or write it again.")


def _count(chunk: Any, leaf: Leaf) -> int:
    """The values in a column chunk. Long text counts as several, so that it is read in smaller chunks."""
    if leaf.kind == "text":
        return int(max(chunk.num_values, chunk.total_uncompressed_size // leaf.width))
    return int(chunk.num_values)


# The key follows its length, as Thrift writes it; its replacement is as long.
_STORED, _HIDDEN = b"\x0cARROW:schema", b"\x0cARROW:hidden"


def plain_metadata(footer: bytes) -> tuple[Any, bytes | None]:
    """Parses a Parquet footer with the writer's Arrow schema hidden from pyarrow, and gives that apart.

    pyarrow then reads plain lists and structs, whoever wrote the file and whatever extension types are
    registered. Several of those types cannot be read a leaf at a time.
    """
    metadata = pq.read_metadata(pa.BufferReader(b"PAR1" + _HIDDEN.join(footer.rsplit(_STORED, 1))))
    return metadata, (metadata.metadata or {}).get(_HIDDEN[1:])


def leaf_reader(stream: Any, metadata: Any, buffer_size: int = 0, extensions: bool = False) -> Any:
    """pyarrow's inner Parquet reader, whose `iter_batches` takes leaves by number instead of by name."""
    reader = pq.ParquetReader()
    # Only with a buffer and no pre-buffering is a row group decoded a chunk at a time. INT96 times are
    # read in microseconds, because in nanoseconds a date such as 9999-12-31 would silently wrap.
    reader.open(
        stream,
        metadata=metadata,
        buffer_size=buffer_size,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
        arrow_extensions_enabled=extensions,
    )
    return reader
