"""The results of scans, such as an index. One that cannot be read or written costs only time."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

import platformdirs

from jaggraph._cache import entry, owners
from jaggraph._offsets import Array

VERSION = 3
_MOST_BYTES = 10**9
_INDEX = re.compile(r"index-\d+-[0-9a-f]{32}(\.npz)?")  # Older versions are never read, and so go first.


def _path(key: str) -> Path:
    folder = os.environ.get("JAGGRAPH_CACHE") or platformdirs.user_cache_dir("jaggraph")
    return Path(folder, f"index-{VERSION}-{key}").absolute()


def load(key: str) -> Array | None:
    """The table saved under `key`, if it is there and undamaged."""
    if (arrays := entry.read(_path(key), key)) is None:
        return None
    with suppress(OSError):
        os.utime(_path(key))  # so that `_trim` sees when it was last used
    return arrays[0].copy()


def save(key: str, table: Array) -> None:
    try:
        entry.write(_path(key), key, [table])
    except OSError as error:
        warnings.warn(
            f"The index is not cached: {error}. Set JAGGRAPH_CACHE to a writable folder.", stacklevel=1
        )
    else:
        with suppress(OSError):  # Another job is trimming too.
            _trim(_path(key).parent)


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
