"""The results of scans, such as an index. One that cannot be read or written costs only time.

A file of the cache, such as a prepared chunk or an index. It has plain arrays and nothing that could run.

    checksum (16 bytes) | length of the header (8) | header | arrays, each from a multiple of 64 bytes

The header is a JSON list with the type and shape of each array. The checksum covers the file's `label` and
everything after itself, so a file that is damaged, or stands under another's name, is never used.
"""

import json
import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np
import platformdirs
import psutil
import pyarrow as pa
import xxhash

from jaggraph._files import drafts
from jaggraph._offsets import Array

T = TypeVar("T")
INDEX_VERSION = 4
_MOST_BYTES = 10**9
_INDEX = re.compile(r"index-\d+-[0-9a-f]{32}(\.npz)?")  # Older versions are never read, and so go first.


def folder() -> Path:
    return Path(os.environ.get("JAGGRAPH_CACHE") or platformdirs.user_cache_dir("jaggraph")).absolute()


def _path(key: str) -> Path:
    return folder() / f"index-{INDEX_VERSION}-{key}"


def remembered(key: str | None, compute: Callable[[], T]) -> T:
    """A small result that JSON can hold, computed once for each `key`, or every time if there is none."""
    if key and (stored := load(key)) is not None:
        result: T = json.loads(stored.tobytes())
        return result
    result = compute()
    if key:
        # There may be one for each of many files, and trimming looks at them all.
        save(key, np.frombuffer(json.dumps(result).encode(), np.uint8), trim=False)
    return result


def load(key: str) -> Array | None:
    """The table saved under `key`, if it is there and undamaged."""
    if (arrays := read(_path(key), key)) is None:
        return None
    with suppress(OSError):
        os.utime(_path(key))  # so that `_trim` sees when it was last used
    return arrays[0].copy()


def save(key: str, table: Array, trim: bool = True) -> None:
    try:
        write(_path(key), key, [table])
    except OSError as error:
        # The text is the same for every table, so that Python shows it once.
        reason = f"{folder()} cannot be written to ({error.strerror})"
        warnings.warn(
            f"The index is not cached: {reason}. Set JAGGRAPH_CACHE to a writable folder.", stacklevel=1
        )
        return
    if trim:
        with suppress(OSError):  # Another job is trimming too.
            _trim(folder())


def _trim(folder: Path) -> None:
    """Deletes the drafts of killed jobs, and the least recently used tables beyond `_MOST_BYTES`."""
    paths, newer = list(folder.iterdir()), 0
    for path in paths:
        if drafts.DRAFT.fullmatch(path.name) and drafts.abandoned(path):
            path.unlink()
    tables = {path: path.stat() for path in paths if _INDEX.fullmatch(path.name)}
    for path in sorted(tables, key=lambda path: -tables[path].st_mtime):
        if newer > _MOST_BYTES:
            path.unlink()
        newer += tables[path].st_size


VERSION = 2
_ALIGNMENT = 64
_CHECKSUM, _HEADER = 16, 24  # where each ends and starts
_SMALL = 1 << 16  # A process can map only so many files, so small ones are read.
# On these file systems, a mapped file can be replaced or deleted and stays readable. On NFS and its like the
# reader would die of SIGBUS, and Windows would not let the file go.
_MAPPABLE = {"apfs", "btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


def write(path: Path, label: str, arrays: Sequence[Array]) -> int:
    """Gives the file's size. It appears whole or not at all, so ranks and jobs can write it at once."""
    header = json.dumps([(array.dtype.str, array.shape) for array in arrays]).encode()
    parts, size = [len(header).to_bytes(8, "little"), header], _HEADER + len(header)
    for array in arrays:
        parts += [bytes(-size % _ALIGNMENT), array.reshape(-1).view(np.uint8).data]  # type: ignore[list-item]
        size += -size % _ALIGNMENT + array.nbytes
    checksum = xxhash.xxh3_128(label.encode())
    for part in parts:
        checksum.update(part)
    draft = path.with_name(f".{drafts.new_name()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.writelines([checksum.digest(), *parts])
        draft.replace(path)
    except PermissionError:
        if not path.exists():  # Windows does not replace a file that another job is reading.
            raise
    finally:
        draft.unlink(missing_ok=True)
    return size


def read(path: Path, label: str) -> list[Array] | None:
    """The arrays, as views of the file's content; `None` if it is gone or damaged."""
    try:
        mapped = path.stat().st_size >= _SMALL and _mappable(path.parents[1])
        # Unlike Python's own, Arrow's map needs no open file once it is made.
        with pa.memory_map(str(path)) if mapped else pa.OSFile(str(path)) as file:
            content = memoryview(file.read_buffer()).cast("B")
    except OSError:
        return None
    checksum = xxhash.xxh3_128(label.encode())
    checksum.update(content[_CHECKSUM:])
    if checksum.digest() != content[:_CHECKSUM]:
        return None
    arrays, start = [], _HEADER + int.from_bytes(content[_CHECKSUM:_HEADER], "little")
    for dtype, shape in json.loads(bytes(content[_HEADER:start])):
        start += -start % _ALIGNMENT
        arrays.append(np.frombuffer(content, dtype, math.prod(shape), start).reshape(shape))
        start += arrays[-1].nbytes
    return arrays


@cache
def _mappable(folder: Path) -> bool:
    real = Path(os.path.realpath(folder))
    try:
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    except OSError:  # as in a sandbox with no /proc
        return False
    return next((kinds[each] in _MAPPABLE for each in (real, *real.parents) if each in kinds), False)
