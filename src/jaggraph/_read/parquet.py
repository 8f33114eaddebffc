"""One Parquet file: its footer, and its row groups as a stream of Arrow batches."""

import base64
import hashlib
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from threading import Event
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaggraph._errors import DataError
from jaggraph._read.column import Array
from jaggraph._read.files import File, local_version
from jaggraph._read.remote import RangeFile
from jaggraph._read.schema import Leaf, Schema

# With the writer's Arrow schema out of its sight, pyarrow gives plain lists and structs whoever wrote the
# file and whatever extension types are registered. Several of those cannot be read a leaf at a time.
# The key follows its length, as Thrift writes it; its replacement is as long.
_STORED, _HIDDEN = b"\x0cARROW:schema", b"\x0cARROW:hidden"


class ParquetReader:
    """What planning needs of a file. The footer itself, which can be large, is not kept.

    Attributes:
        rows: The rows of each row group.
        values: For each leaf under `wanted`, by index, the values in each row group.
        digest: Identifies the footer.
    """

    def __init__(self, file: File, wanted: Collection[str] | None, scrub: Callable[[str], str]) -> None:
        self.file, self.name, self._scrub = file, file.name, scrub
        self.partitions = file.partitions()
        with self._errors():
            metadata, self.digest = _footer(file)
            actual = _reader(pa.BufferReader(b""), metadata).schema_arrow.remove_metadata()
            stored = (metadata.metadata or {}).get(_HIDDEN[1:])
            self.schema = _schema(actual.serialize().to_pybytes(), stored)
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        self.rows = np.array([group.num_rows for group in groups], np.int64)
        self.values: dict[int, Array] = {
            leaf.index: np.array([_count(group.column(leaf.index), leaf) for group in groups], np.int64)
            for leaf in _wanted(self.schema, None if wanted is None else frozenset(wanted))
        }
        self.identity = f"{file.name}:{file.size}:{file.version}:{self.digest}"

    def read(
        self, group: int, leaves: Collection[Leaf], rows: int, stop: Event | None = None, hold: bool = True
    ) -> Iterator[Any]:
        """Row group `group` as Arrow batches of `rows` rows. Without `hold`, no file stays open."""
        with self._errors():
            if self.file.local and local_version(self.file.path) != self.file.version:
                metadata, digest = _read_footer(self.file, os.path.getsize(self.file.path))
            else:
                metadata, digest = _footer(self.file)
            if digest != self.digest:
                raise DataError(f"{self.name} has changed since it was opened. Create the data module again.")
            held = hold and self.file.local
            with (
                self.file.open()
                if held
                else RangeFile(self.file.fs, self.file.path, self.file.size, stop) as f
            ):
                reader = _reader(f, metadata, 1 << 16 if held else 1 << 20)
                indices = sorted({leaf.index for leaf in leaves})
                seen = 0
                for batch in reader.iter_batches(rows, [group], indices, use_threads=False):
                    seen += batch.num_rows
                    yield batch
            if seen != self.rows[group]:
                raise OSError(f"row group {group} gave {seen} rows where the footer says {self.rows[group]}")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            reason = self._scrub(str(error))
            raise DataError(
                f"{self.name} cannot be read: {reason}. Check that it is whole and reachable."
            ) from None


def _count(chunk: Any, leaf: Leaf) -> int:
    """The values in a column chunk. Long text counts as several, so that it is read in smaller pieces."""
    if leaf.kind == "text":
        return int(max(chunk.num_values, chunk.total_uncompressed_size // leaf.width))
    return int(chunk.num_values)


def _reader(source: Any, metadata: Any, buffer_size: int = 0) -> Any:
    reader = pq.ParquetReader()
    # Only with a buffer and no pre-buffering is a row group decoded a piece at a time. INT96 times are
    # read in microseconds, because in nanoseconds a date such as 9999-12-31 would silently wrap.
    reader.open(
        source,
        metadata=metadata,
        buffer_size=buffer_size,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
        arrow_extensions_enabled=False,
    )
    return reader


@lru_cache(maxsize=40)
def _footer(file: File) -> tuple[Any, str]:
    return _read_footer(file, file.size)


def _read_footer(file: File, size: int) -> tuple[Any, str]:
    with file.open() as stream:
        stream.seek(max(0, size - 8))
        tail = stream.read(8)
        length = int.from_bytes(tail[:4], "little") + 8
        if tail[4:] != b"PAR1" or length + 4 > size:
            raise DataError(_diagnosis(file))
        stream.seek(size - length)
        footer = stream.read(length)
    disguised = b"PAR1" + _HIDDEN.join(footer.rsplit(_STORED, 1))
    return pq.read_metadata(pa.BufferReader(disguised)), hashlib.blake2b(footer, digest_size=8).hexdigest()


def _diagnosis(file: File) -> str:
    head = file.head()
    if head == b"root":
        return f"{file.name} is a ROOT file. Convert it first: jaggraph convert {file.name} -o FOLDER"
    if head == b"PARE":
        return f"{file.name} is encrypted. Write it again without encryption."
    if head in (b"PAR1", b""):
        return f"{file.name} is cut short: it has no Parquet footer. Copy or write it again."
    return f"{file.name} is not a Parquet file. Leave it out of the source."


@lru_cache(maxsize=16)
def _schema(actual: bytes, stored: bytes | None) -> Schema:
    """One object for all the files that have the same schema."""
    meant = stored and pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))
    return Schema(pa.ipc.read_schema(pa.py_buffer(actual)), meant)


@lru_cache(maxsize=16)
def _wanted(schema: Schema, names: frozenset[str] | None) -> list[Leaf]:
    return [leaf for leaf in schema.leaves if names is None or any(map(leaf.within, names))]
