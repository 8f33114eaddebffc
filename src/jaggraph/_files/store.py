"""Our own files on the local disk. Each can be made again, so one that is lost or damaged costs only time.

A file has plain arrays, and nothing that could run:

    checksum (16 bytes) | length of the header (8) | header | arrays, each from a multiple of 64 bytes

The header is a JSON list with the type and shape of each array. The checksum covers the file's `label` and
everything after itself, so a file that is damaged, or stands under another's name, is never used.

The cache of prepared events is made of such files. So is the index, which keeps the results of scans.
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
from typing import Any, TypeVar

import numpy as np
import platformdirs
import psutil
import pyarrow as pa
import xxhash

from jaggraph._files import drafts
from jaggraph._offsets import Array, round_up

T = TypeVar("T")
INDEX_VERSION = 5
_MOST_BYTES = 10**9
_INDEX = re.compile(r"index-\d+-[0-9a-f]{32}(\.npz)?")  # Older versions are never read, and so go first.


def folder() -> Path:
    return Path(os.environ.get("JAGGRAPH_CACHE") or platformdirs.user_cache_dir("jaggraph")).absolute()


def _path(key: str) -> Path:
    return folder() / f"index-{INDEX_VERSION}-{key}"


def remembered(key: str | None, compute: Callable[[], T]) -> T:
    """A small result that JSON can hold, computed once for each `key`, or every time if there is none."""
    if key is None:
        return compute()
    stored = load(key)
    if stored is not None:
        result: T = json.loads(stored.tobytes())
        return result
    result = compute()
    # There may be one for each of many files, and trimming looks at them all.
    save(key, np.frombuffer(json.dumps(result).encode(), np.uint8), trim=False)
    return result


def load(key: str) -> Array | None:
    """The table saved under `key`, if it is there and undamaged."""
    if (arrays := read(_path(key), key)) is None:
        return None
    with suppress(OSError):
        os.utime(_path(key))  # so that a sweep sees when it was last used
    return arrays[0].copy()


def save(key: str, table: Array, trim: bool = True) -> None:
    try:
        size = write(_path(key), key, [table])
    except OSError as error:
        # The text is the same for every table, so that Python shows it once.
        reason = f"{folder()} cannot be written to ({error.strerror})"
        warnings.warn(
            f"The index is not cached: {reason}. Set JAGGRAPH_CACHE to a writable folder.", stacklevel=1
        )
        return
    if trim:
        # The table that was just saved does not count, so that it stays however large it is.
        drafts.sweep(drafts.kept_files(folder(), _INDEX), most_bytes=_MOST_BYTES + size)


FILE_VERSION = 2
_ALIGNMENT = 64
_CHECKSUM_END = 16
_HEADER_START = 24
_SMALL = 1 << 16  # A process can map only so many files, so small ones are read.
# On these file systems, a mapped file can be replaced or deleted and stays readable. On NFS and its like the
# reader would die of SIGBUS, and Windows would not let the file go.
_MAPPABLE = {"apfs", "btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


def write(path: Path, label: str, arrays: Sequence[Array]) -> int:
    """Writes a file, and returns its size."""
    header = json.dumps([(array.dtype.str, array.shape) for array in arrays]).encode()
    parts: list[Any] = [len(header).to_bytes(8, "little"), header]
    size = _HEADER_START + len(header)
    for array in arrays:
        padding = round_up(size, _ALIGNMENT) - size
        parts += [bytes(padding), array.reshape(-1).view(np.uint8).data]
        size += padding + array.nbytes

    checksum = xxhash.xxh3_128(label.encode())
    for part in parts:
        checksum.update(part)
    try:
        with drafts.atomic(path) as draft, draft.open("wb") as file:
            file.writelines([checksum.digest(), *parts])
    except PermissionError:
        if not path.exists():  # Windows does not replace a file that another job is reading.
            raise
    return size


def read(path: Path, label: str) -> list[Array] | None:
    """The arrays, as views of the file's content; `None` if it is gone or damaged."""
    try:
        is_mapped = path.stat().st_size >= _SMALL and _mappable(path.parents[1])
        # Unlike Python's own, Arrow's map needs no open file once it is made.
        with pa.memory_map(str(path)) if is_mapped else pa.OSFile(str(path)) as file:
            content = memoryview(file.read_buffer()).cast("B")
    except OSError:
        return None
    checksum = xxhash.xxh3_128(label.encode())
    checksum.update(content[_CHECKSUM_END:])
    if checksum.digest() != content[:_CHECKSUM_END]:
        return None

    position = _HEADER_START + int.from_bytes(content[_CHECKSUM_END:_HEADER_START], "little")
    header = json.loads(bytes(content[_HEADER_START:position]))
    arrays = []
    for dtype, shape in header:
        position = round_up(position, _ALIGNMENT)
        array = np.frombuffer(content, dtype, math.prod(shape), position).reshape(shape)
        arrays.append(array)
        position += array.nbytes
    return arrays


@cache
def _mappable(folder: Path) -> bool:
    real = Path(os.path.realpath(folder))
    try:
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    except OSError:  # as in a sandbox with no /proc
        return False
    mount_point = next((path for path in (real, *real.parents) if path in kinds), None)
    return mount_point is not None and kinds[mount_point] in _MAPPABLE
