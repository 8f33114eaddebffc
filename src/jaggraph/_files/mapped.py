"""Large files that are written once for all ranks and runs, and are then read at random places.

Each ends in a checksum of what comes before, so one that is damaged or cut short is written again. Where
their folder cannot be written to, each process makes its own in the system's temporary folder.
"""

import mmap
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

from jaggraph._errors import DataError
from jaggraph._files import drafts

VERSION = 2
_UNUSED_SECONDS = 30 * drafts.DAY
_NAME = re.compile(r"join-\d+-[0-9a-f]{32}(\.lock)?")
_CHECKSUM_BYTES = 8
_BLOCK_BYTES = 1 << 20

Write = Callable[[IO[bytes]], None]


def mapped(folder: Path, key: str, write: Write | None) -> mmap.mmap | None:
    """The file that is kept under `key`. If there is none, `write` makes it; or without that, `None`."""
    path = folder / f"join-{VERSION}-{key}"
    content = _opened(path)
    if content is not None or write is None:
        return content
    with suppress(OSError), _locked(path):
        content = _opened(path) or _kept(path, write)
    if content is not None:
        return content
    with _temporary_file(None) as file:
        return _written(file, write)


def release(mapping: mmap.mmap | None) -> None:
    """Leaves the pages that were read to the system's own cache, so that this process does not grow."""
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


@contextmanager
def scratch_file(folder: Path) -> Iterator[IO[bytes]]:
    """A file that is gone when the process is: in `folder`, or else in the system's temporary folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        usable = None
    else:
        usable = folder
    with _temporary_file(usable) as file:
        yield file


@contextmanager
def _temporary_file(folder: Path | None) -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
    except OSError as error:
        raise DataError(
            f"a scratch file is needed, but {folder or 'the temporary folder'} cannot hold it: {error}. Make "
            "room there, or set JAGGRAPH_CACHE to another folder."
        ) from None


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Waits for another process that writes `path`. That only saves work, so it is fine to have no locks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                fcntl.flock(stack.enter_context(open(f"{path}.lock", "wb")), fcntl.LOCK_EX)
        yield


def _opened(path: Path) -> mmap.mmap | None:
    """The content of a kept file; `None` if it is gone or damaged."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
            if size <= 0 or _checksum(file, size) != file.read():
                return None
            content = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # which tells when it was last used
    return content


def _kept(path: Path, write: Write) -> mmap.mmap:
    """Writes the file under its name, and first deletes those that have long been unused."""
    drafts.sweep(drafts.kept_files(path.parent, _NAME), most_seconds=_UNUSED_SECONDS)
    with drafts.atomic(path) as draft, draft.open("w+b") as file:
        return _written(file, write)


def _written(file: IO[bytes], write: Write) -> mmap.mmap:
    write(file)
    size = file.tell()
    file.write(_checksum(file, size))
    file.flush()
    return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)


def _checksum(file: IO[bytes], size: int) -> bytes:
    """The checksum of the first `size` bytes. It leaves the file just after them."""
    checksum = xxhash.xxh3_64()
    file.seek(0)
    for start in range(0, size, _BLOCK_BYTES):
        checksum.update(file.read(min(_BLOCK_BYTES, size - start)))
    return checksum.digest()
