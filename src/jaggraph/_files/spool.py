"""Keeps what has been read from files that can only be read whole, so that it is neither held nor read again.

It is one file with no name, which is gone when the process is, however that ends.
"""

import mmap
import weakref
from contextlib import ExitStack
from threading import Lock
from typing import IO, Any, NamedTuple

from jaggraph._errors import DataError
from jaggraph._files import store
from jaggraph._files.mapped import scratch_file


class Block(NamedTuple):
    """Where some bytes lie in a spool."""

    start: int
    size: int


class Spool:
    """Any thread may add to it. Threads and forked processes may read it. The first block makes the file."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = Lock()

    def add(self, content: Any) -> Block:
        with self._lock:
            if self._file is None:
                stack = ExitStack()
                self._file = stack.enter_context(scratch_file(store.folder()))
                weakref.finalize(self, stack.close)
            start = self._file.tell()
            try:
                size = self._file.write(content)
                self._file.flush()
            except OSError as error:
                raise DataError(
                    f"the events that were read must be kept in {store.folder()}, which cannot hold them: "
                    f"{error}. Make room there, or set JAGGRAPH_CACHE to another folder."
                ) from None
        return Block(start, size)

    def read(self, block: Block) -> bytes:
        """A map has no position in the file, which other threads and processes would share."""
        assert self._file is not None
        skipped = block.start % mmap.ALLOCATIONGRANULARITY  # A map must begin at a page.
        size = skipped + block.size
        with mmap.mmap(
            self._file.fileno(), size, access=mmap.ACCESS_READ, offset=block.start - skipped
        ) as pages:
            return pages[skipped:]
