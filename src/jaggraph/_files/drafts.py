"""How our own files come and go: each appears whole or not at all, and old ones are swept away.

A file is written as a draft, whose name says which process made it. So others can tell when a killed job has
left one behind.
"""

import math
import os
import re
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import xxhash

# Earlier releases left out the machine and the process. What their killed jobs left must still be deleted.
OWNER = r"(?:(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,9})-)?[0-9a-f]{32}"
DRAFT = re.compile(rf"\.{OWNER}")  # a file that is still being written
DAY = 24 * 3600


def _machine() -> str:
    return xxhash.xxh32_hexdigest(socket.gethostname().encode())


def new_owner() -> str:
    """A name that matches `OWNER`, and that no other file has."""
    return f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex}"


def is_abandoned(path: Path) -> bool:
    """Whether the process in the name has ended. Of another machine's, only a day's silence shows that."""
    owner = re.search(f"{OWNER}$", path.name)
    is_from_this_machine = owner is not None and owner["machine"] == _machine()
    if owner and is_from_this_machine and not psutil.pid_exists(int(owner["process"])):
        return True
    try:
        return time.time() - path.stat().st_mtime > DAY
    except OSError:
        return True


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Gives a draft to write to, which becomes `path` if the block ends well, and else is deleted.

    So ranks and jobs can write one file at once, and nobody reads half of it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{new_owner()}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Kept(NamedTuple):
    """A file or a folder of ours that can be made again. `last_use` is in seconds since 1970."""

    last_use: float
    size: int
    delete: Callable[[], None]
    is_in_use: Callable[[], bool] = lambda: False


def sweep(items: Iterable[Kept], most_bytes: float = math.inf, most_seconds: float = math.inf) -> int:
    """Deletes what has been unused for `most_seconds`, and the least recently used beyond `most_bytes`.

    Returns the bytes that are left. That is more than `most_bytes` if so much is in use.
    """
    oldest_first = sorted(items, key=lambda item: item.last_use)
    total = sum(item.size for item in oldest_first)
    for item in oldest_first:
        is_stale = time.time() - item.last_use > most_seconds
        if (is_stale or total > most_bytes) and not item.is_in_use():
            item.delete()
            total -= item.size
    return total


def kept_files(folder: Path, name: re.Pattern[str]) -> list[Kept]:
    """The files in `folder` that have such a name. On the way, it deletes the drafts of killed jobs."""
    files = []
    for path in children(folder, DRAFT):
        if is_abandoned(path):
            delete(path)
    for path in children(folder, name):
        with suppress(OSError):
            stat = path.stat()
            files.append(Kept(stat.st_mtime, stat.st_size, partial(delete, path)))
    return files


def children(folder: Path, name: re.Pattern[str], are_folders: bool = False) -> list[Path]:
    """The files, or the folders, that have such a name. The user's own files and links never count."""
    # Another job may delete the folder at any moment.
    with suppress(OSError), os.scandir(folder) as entries:
        is_wanted = os.DirEntry.is_dir if are_folders else os.DirEntry.is_file
        return [
            Path(entry)
            for entry in entries
            if name.fullmatch(entry.name) and is_wanted(entry, follow_symlinks=False)
        ]
    return []


def delete(path: Path) -> None:
    """Deletes a file, unless another job was quicker or it is another user's."""
    with suppress(OSError):
        path.unlink()
