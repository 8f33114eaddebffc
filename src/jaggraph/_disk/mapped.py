"""Large files that are written once for all ranks and runs, and are then read at random places."""

import mmap
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from jaggraph._disk import owners
from jaggraph._errors import DataError

VERSION = 1
_UNUSED_SECONDS = 30 * 24 * 3600
_NAME = re.compile(r"join-\d+-[0-9a-f]{32}(\.lock)?")


def mapped(folder: Path, key: str, write: Callable[[IO[bytes]], None] | None) -> mmap.mmap | None:
    """The file that is kept under `key`. If there is none, `write` makes it; or without that, `None`."""
    path = folder / f"join-{VERSION}-{key}"
    if write is None and not path.exists():
        return None
    with _needing(folder):
        if write is not None and not path.exists():
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    _write(path, write)
        with suppress(OSError):
            os.utime(path)
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def release(mapping: mmap.mmap | None) -> None:
    """Leaves the pages that were read to the system's own cache, so that this process does not grow."""
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


@contextmanager
def scratch_file(folder: Path) -> Iterator[IO[bytes]]:
    """A file that is gone when the process is."""
    with _needing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file


def _write(path: Path, write: Callable[[IO[bytes]], None]) -> None:
    for other in path.parent.iterdir():
        with suppress(OSError):  # Another job is deleting too.
            unused = _NAME.fullmatch(other.name) and time.time() - other.stat().st_mtime > _UNUSED_SECONDS
            if unused or (owners.DRAFT.fullmatch(other.name) and owners.abandoned(other)):
                other.unlink()
    draft = path.with_name(f".{owners.new_name()}")
    try:
        with draft.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _needing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"the keys of a large table are sorted on disk, but {folder} cannot be used: {error}. Make room "
            "there, or set JAGGRAPH_CACHE to another folder."
        ) from None
