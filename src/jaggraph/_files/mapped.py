"""Large files that are written once for all ranks and runs, and are then read at random places.

Each ends in a checksum of what comes before, so one that is damaged or cut short is written again. Where
their folder cannot be written to, each process makes its own in the system's temporary folder.
"""

import mmap
import os
import re
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import IO, NamedTuple

import xxhash

from jaggraph._errors import DataError
from jaggraph._files import drafts
from jaggraph._offsets import ceil_div

VERSION = 2
_UNUSED_SECONDS = 30 * drafts.DAY
# Of the files that have been unused for a day. A log that grows leaves a new copy for each of its versions.
_MOST_IDLE_BYTES = 20 * 10**9
_RENEW_SECONDS = 3600
_NAME = re.compile(r"join-\d+-[0-9a-f]{32}(\.lock)?")
_CHECKSUM_BYTES = 8
_BLOCK_BYTES = 1 << 20

Write = Callable[[IO[bytes]], None]


class _Stretch(NamedTuple):
    """Some bytes of an open file."""

    file: IO[bytes]
    start: int
    size: int


class MappedFiles:
    """The files that are kept in `folder`.

    A mapping holds its file open, and there may be thousands of files. So a caller maps one anew for each
    use. That takes the same time at any size, because a file's checksum is compared only the first time.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._is_swept = False
        self._checked: dict[Path, tuple[int, int]] = {}  # the inode and size of each file that is whole

        # What the folder cannot take goes into one temporary file for each process, by its id.
        self._spare_files: dict[int, IO[bytes]] = {}
        self._in_spare_file: dict[str, _Stretch] = {}
        self._spare_lock = Lock()

    def mapped(self, key: str, write: Write | None, is_lasting: bool = True) -> mmap.mmap | None:
        """The file that is kept under `key`. If there is none, `write` makes it; or without that, `None`.

        One that is not lasting stays out of the folder, and is gone with this object.
        """
        if key not in self._in_spare_file and is_lasting:
            path = self.folder / f"join-{VERSION}-{key}"
            content = self._opened(path)
            if content is not None or write is None:
                return content
            with suppress(OSError), _locked(path):
                return self._opened(path) or self._kept(path, write)
        if key not in self._in_spare_file:
            assert write is not None
            self._in_spare_file[key] = self._add_to_spare_file(write)
        file, start, size = self._in_spare_file[key]
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start)

    def _opened(self, path: Path) -> mmap.mmap | None:
        """The content of a kept file; `None` if it is gone or damaged."""
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                size = status.st_size - _CHECKSUM_BYTES
                identity = (status.st_ino, status.st_size)
                if self._checked.get(path) != identity:
                    if size <= 0 or _checksum(file, size) != file.read():
                        return None
                    self._checked[path] = identity
                if time.time() - status.st_mtime > _RENEW_SECONDS:
                    with suppress(OSError):
                        os.utime(path)  # which tells when it was last used
                return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        except OSError:
            return None

    def _kept(self, path: Path, write: Write) -> mmap.mmap:
        """Writes the file under its name. Before the first, it deletes those that have long been unused."""
        if not self._is_swept:
            self._is_swept = True
            files = drafts.kept_files(self.folder, _NAME)
            idle = [file for file in files if time.time() - file.last_use > drafts.DAY]
            drafts.sweep(idle, most_bytes=_MOST_IDLE_BYTES, most_seconds=_UNUSED_SECONDS)
        with drafts.atomic(path) as draft, draft.open("w+b") as file:
            return _written(file, write)

    def _add_to_spare_file(self, write: Write) -> _Stretch:
        # `write` needs a file of its own, since Arrow stores positions from the file's start.
        with _temporary_file(None) as draft:
            write(draft)
            size = draft.tell()
            draft.seek(0)
            with self._spare_lock:
                file = self._spare_file()
                pages = ceil_div(file.tell(), mmap.ALLOCATIONGRANULARITY)
                start = file.seek(pages * mmap.ALLOCATIONGRANULARITY)  # A mapping must begin at a page.
                shutil.copyfileobj(draft, file)
                file.flush()
        return _Stretch(file, start, size)

    def _spare_file(self) -> IO[bytes]:
        """A forked process reads its parent's file, but must not write to it."""
        process = os.getpid()
        if process not in self._spare_files:
            self._spare_files[process] = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._spare_files[process].close)
        return self._spare_files[process]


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
