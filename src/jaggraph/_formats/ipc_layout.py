"""Where the messages of an Arrow IPC file or stream lie, which pyarrow does not tell without reading them.

The metadata is FlatBuffers. The field numbers here are those of Arrow's `Message.fbs` and `File.fbs`.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from jaggraph._files.remote import RangeFile

MAGIC = b"ARROW1"
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_BLOCK = struct.Struct("<qi4xq")
_MARKER = b"\xff\xff\xff\xff"

Block = tuple[int, int, int]  # a message's offset, and the lengths of its metadata and its body


class Batch(NamedTuple):
    """One record batch. `lengths` has the number of values of each field, nested ones too, depth first."""

    block: Block
    rows: int
    lengths: list[int]
    dictionaries: tuple[Block, ...]


class CutShort(Exception):
    """The file ends too early."""


def file_layout(stream: RangeFile) -> tuple[bytes, list[Batch]]:
    """The footer and the record batches of an IPC file."""
    tail = stream.between(max(stream.size - 10, 0), stream.size)
    length = int.from_bytes(tail[:4], "little")
    if tail[4:] != MAGIC or length + 10 > stream.size:
        raise CutShort
    footer = stream.between(stream.size - 10 - length, stream.size - 10)
    dictionaries, blocks = (tuple(_Table(footer).structs(field, _BLOCK)) for field in (2, 3))
    headers = (_batch_header(stream.between(start, start + size)) for start, size, _ in blocks)
    return footer, [_batch(*each, dictionaries) for each in zip(blocks, headers, strict=True)]


def is_legacy(stream: RangeFile, batch: Batch) -> bool:
    """Whether the batch is in the format of Arrow 0.14, whose messages begin with no marker."""
    return stream.between(batch.block[0], batch.block[0] + len(_MARKER)) != _MARKER


def stream_layout(stream: RangeFile) -> tuple[bytes, list[Batch]]:
    """A footer with the schema of an IPC stream, and the stream's record batches."""
    footer, batches = b"", []
    current: dict[int, list[Block]] = {}
    for block, message in _messages(stream):
        kind, header = message.number(1, "B"), message.table(2)
        if kind == _SCHEMA and not footer:
            footer = _footer_of(pa.ipc.read_schema(pa.py_buffer(stream.between(0, block[1]))))
        elif kind == _DICTIONARY:
            # A dictionary either adds to the last one with its number, or replaces it.
            number, adds = header.number(0, "q"), header.number(2, "?")
            current[number] = [*(current[number] if adds else ()), block]
        elif kind == _BATCH:
            batches.append(_batch(block, header, tuple(b for each in current.values() for b in each)))
        else:
            raise ValueError(f"it has an unexpected message at byte {block[0]:,}")
    return footer, batches


def ending(footer: bytes, dictionaries: Sequence[Block], blocks: Sequence[Block]) -> bytes:
    """The last bytes of an IPC file that has the schema of `footer` and just those messages.

    With this after it, pyarrow takes a stream for a file too, and so reads only the columns asked for.
    """
    data, table = bytearray(footer), _Table(footer)
    for field, items in ((2, dictionaries), (3, blocks)):
        if slot := table.slot(field):
            data += bytes(-(len(data) + 4) % 8)  # The items after the count must be aligned.
            struct.pack_into("<I", data, slot, len(data) - slot)
            data += struct.pack("<I", len(items)) + b"".join(_BLOCK.pack(*item) for item in items)
    return bytes(data) + struct.pack("<I", len(data)) + MAGIC


def _footer_of(schema: Any) -> bytes:
    sink = pa.BufferOutputStream()
    pa.ipc.new_file(sink, schema).close()
    data: bytes = sink.getvalue().to_pybytes()
    return data[-10 - int.from_bytes(data[-10:-6], "little") : -10]


def _messages(stream: RangeFile) -> Iterator[tuple[Block, "_Table"]]:
    start, guess = 0, 8
    # Only its end marker tells a whole stream from one that was cut between two batches.
    while True:
        # Metadata is mostly as long as the last message's, which saves a request.
        data = stream.between(start, start + guess)
        if len(data) < 8:
            raise CutShort
        if data[:4] != _MARKER:
            raise ValueError(f"no message begins at byte {start:,}")
        size = 8 + int.from_bytes(data[4:8], "little")
        if size == 8:
            if start + 8 < stream.size:
                raise ValueError(f"it goes on after the end of its stream, at byte {start + 8:,}")
            return
        if start + size > stream.size:
            raise CutShort
        message = _Table((data + stream.between(start + len(data), start + size))[8:size])
        body = message.number(3, "q")
        if not 0 <= body <= stream.size - start - size:
            raise CutShort
        yield (start, size, body), message
        start, guess = start + size + body, size


def _batch_header(data: bytes) -> "_Table":
    # In the legacy format no marker comes before a message's length.
    message = _Table(data[8:] if data.startswith(_MARKER) else data[4:])
    if message.number(1, "B") != _BATCH:
        raise ValueError("its footer points to something that is not a record batch")
    return message.table(2)


def _batch(block: Block, header: "_Table", dictionaries: tuple[Block, ...]) -> Batch:
    lengths = [length for length, _ in header.structs(1, struct.Struct("<qq"))]
    return Batch(block, header.number(0, "q"), lengths, dictionaries)


class _Table:
    """A FlatBuffers table: the root of `data`, or the one that the offset at `slot` points to."""

    def __init__(self, data: bytes, slot: int = 0) -> None:
        self._data = data
        self._start = slot + self._at(slot, "I")

    def slot(self, field: int) -> int:
        """Where a field lies in the data; 0 if it has its default value."""
        index = self._start - self._at(self._start, "i")
        offset = self._at(index + 4 + 2 * field, "H") if 4 + 2 * field < self._at(index, "H") else 0
        return offset and self._start + offset

    def number(self, field: int, code: str) -> int:
        return self._at(slot, code) if (slot := self.slot(field)) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self.slot(field))

    def structs(self, field: int, layout: struct.Struct) -> Iterator[Any]:
        if slot := self.slot(field):
            start = slot + self._at(slot, "I") + 4
            yield from layout.iter_unpack(self._data[start : start + layout.size * self._at(start - 4, "I")])

    def _at(self, place: int, code: str) -> int:
        return int(struct.unpack_from(f"<{code}", self._data, place)[0])
