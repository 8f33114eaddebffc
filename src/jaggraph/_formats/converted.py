"""Files that can only be read whole: by the user's `reader`, or as NumPy's arrays or JSON lines.

Such a file is read once, when it is opened. Its events go into the spool as small compressed blocks of Arrow,
and from then on they are read from there, like those of any other format.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sized
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from jaggraph._dataset.plain_types import column_types, count_values, with_column_types
from jaggraph._dataset.reader import Batches, FileReader, ReadOptions, Wanted, naming
from jaggraph._dataset.row_groups import Rows, group_rows
from jaggraph._dataset.schema import Leaf
from jaggraph._dataset.table_reader import TableReader
from jaggraph._errors import DataError
from jaggraph._files.formats import codec_of
from jaggraph._files.location import File
from jaggraph._files.spool import Block
from jaggraph._hashing import digest
from jaggraph._seeding import seeded
from jaggraph._settings.source import NOT_SAVED
from jaggraph._settings.tables import Table, as_events, is_array

_BLOCK_BYTES = 1 << 19  # about. An open row group holds one block in memory, and hundreds may be open.
_COPIED_BYTES = 1 << 22
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class ConvertedReader(FileReader):
    """A subclass gives `_events`."""

    def __init__(self, file: File, wanted: Wanted, options: ReadOptions) -> None:
        self._spool = options.spool
        self._blocks: list[list[Block]] = []  # of each row group
        self._checksum_of_events = xxhash.xxh3_64()
        self._source: TableReader | None = TableReader(self._events(file, wanted, options), file.name, wanted)
        super().__init__(file, wanted, options)
        if self.version_id:
            # The same file gives other events once the user's function has been edited.
            self.version_id = digest([self.version_id, self._checksum_of_events.hexdigest()])

    @abstractmethod
    def _events(self, file: File, wanted: Wanted, options: ReadOptions) -> Table:
        """All the events of the file."""

    def _describe(self, wanted: frozenset[str] | None) -> None:
        source = self._source
        assert source is not None
        self._source = None
        self.schema = source.schema
        total = len(source.events)

        # Row groups go by the file's size, so that they stay when a function is edited to give more columns.
        edges = [*range(0, total, group_rows(self.file.size / max(total, 1))), total]
        self.rows = np.diff(edges).astype(np.int64)
        lists = [leaf for leaf in self.schema.under(wanted) if leaf.shape]
        self.values = {leaf.index: np.zeros(len(self.rows), np.int64) for leaf in lists}
        for group, (start, stop) in enumerate(pairwise(edges)):
            batch = source.between(start, stop, self.schema.leaves)
            for leaf in lists:
                self.values[leaf.index][group] = count_values(batch, leaf)
            block_rows = max(_BLOCK_BYTES * len(batch) // max(batch.nbytes, 1), 1)
            firsts = range(0, len(batch), block_rows)
            self._blocks.append([self._keep(batch.slice(first, block_rows)) for first in firsts])

    def _keep(self, batch: Any) -> Block:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema, options=_COMPRESSED) as writer:
            writer.write_batch(batch)
        content = sink.getvalue()
        self._checksum_of_events.update(content)
        return self._spool.add(content)

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        types = column_types(self.schema, leaves)
        kept = list(column_types(self.schema, self.schema.leaves))
        numbers = [kept.index(name) for name in types]
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=numbers)
        for block in self._blocks[group]:
            batch = pa.ipc.open_stream(self._spool.read(block), options=options).read_next_batch()
            yield with_column_types(batch, types)


class FunctionReader(ConvertedReader):
    """A file whose events are what the user's `reader` returns for its path."""

    def _events(self, file: File, wanted: Wanted, options: ReadOptions) -> Table:
        if options.function is None or options.function == NOT_SAVED:
            raise DataError(
                f"{file.name} was read by a reader, which is never saved. Pass its split again, as "
                "Source(files, reader=...)."
            )
        with naming(file):
            seed = int(file.content_id(), 16)
        # If a function shuffled the rows in another way on each rank, held-out rows would be trained on.
        with local_path(file) as path, seeded(seed):
            try:
                returned = options.function(path)
            except Exception as error:
                error.add_note(f"reader failed on {file.name}.")
                raise
            if isinstance(returned, Sized) and not isinstance(returned, str) and not len(returned):
                return Table(pa.table({}))  # The types of a file with no events do not matter.
            try:
                events = as_events(f"what reader returns for {file.name}", returned)
            except ValueError as error:
                raise DataError(str(error)) from None
        return _table_of_array(events, file) if is_array(events) else events


def _table_of_array(events: Any, file: File) -> Table:
    # Imported here, so that `jaggraph convert` does not wait for awkward.
    from jaggraph._dataset.memory import check_has_fields, to_table

    check_has_fields(events, f"what reader returns for {file.name}")
    return to_table(events)


@contextmanager
def local_path(file: File, unpacked: bool = False) -> Iterator[str]:
    """The path of a file, or of a passing copy with its name: if it is remote, or is to be `unpacked`."""
    if file.local and not unpacked:
        yield file.path
        return
    with TemporaryDirectory(prefix="jaggraph-") as folder:
        path = Path(folder, file.base_name.partition("?")[0])
        with naming(file), unpacking(file) if unpacked else file.ranges() as source, path.open("wb") as copy:
            copyfileobj(source, copy, _COPIED_BYTES)
        yield str(path)


def unpacking(file: File) -> Any:
    """A stream of the file's bytes, decompressed if its suffix is that of a codec."""
    return pa.input_stream(file.open(), compression=codec_of(file.base_name))
