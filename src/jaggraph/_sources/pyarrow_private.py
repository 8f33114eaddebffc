"""All that relies on undocumented parts of pyarrow. `tests/sources/test_pyarrow_private.py` checks each."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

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
