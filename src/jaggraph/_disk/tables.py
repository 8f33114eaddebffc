"""The results of scans, such as an index. One that cannot be read or written costs only time."""

import json
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import platformdirs

from jaggraph._disk import entry, owners
from jaggraph._offsets import Array

T = TypeVar("T")
VERSION = 4
_MOST_BYTES = 10**9
_INDEX = re.compile(r"index-\d+-[0-9a-f]{32}(\.npz)?")  # Older versions are never read, and so go first.


def folder() -> Path:
    return Path(os.environ.get("JAGGRAPH_CACHE") or platformdirs.user_cache_dir("jaggraph")).absolute()


def _path(key: str) -> Path:
    return folder() / f"index-{VERSION}-{key}"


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
    if (arrays := entry.read(_path(key), key)) is None:
        return None
    with suppress(OSError):
        os.utime(_path(key))  # so that `_trim` sees when it was last used
    return arrays[0].copy()


def save(key: str, table: Array, trim: bool = True) -> None:
    try:
        entry.write(_path(key), key, [table])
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
        if owners.DRAFT.fullmatch(path.name) and owners.abandoned(path):
            path.unlink()
    tables = {path: path.stat() for path in paths if _INDEX.fullmatch(path.name)}
    for path in sorted(tables, key=lambda path: -tables[path].st_mtime):
        if newer > _MOST_BYTES:
            path.unlink()
        newer += tables[path].st_size
