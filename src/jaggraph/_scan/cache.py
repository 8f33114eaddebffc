"""Indexes kept on disk. Each can be rebuilt, so one that cannot be read or written costs only time."""

import os
import re
import time
import uuid
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from jaggraph._offsets import Array

VERSION = 2
_MOST_BYTES = 10**9
_DAY = 24 * 3600
_INDEX = re.compile(r"index-\d+-[0-9a-f]{32}\.npz")
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.npz")


def _path(key: str) -> Path:
    folder = os.environ.get("JAGGRAPH_CACHE") or platformdirs.user_cache_dir("jaggraph")
    return Path(folder, f"index-{VERSION}-{key}.npz")


def load(key: str) -> Array | None:
    """The table saved under `key`, if it is there and its checksum is right."""
    with suppress(Exception), _path(key).open("rb") as file, np.load(file) as stored:
        table: Array = stored[key]
        with suppress(OSError):
            os.utime(_path(key))  # so that `_trim` sees when it was last used
        return table
    return None


def save(key: str, table: Array) -> None:
    """The file appears whole or not at all, so jobs can share the folder."""
    path = _path(key)
    temporary = path.with_name(f".{uuid.uuid4().hex}.npz")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(temporary, **{key: table})  # type: ignore[arg-type]
        temporary.replace(path)
    except OSError as error:
        warnings.warn(
            f"The index is not cached: {error}. Set JAGGRAPH_CACHE to a writable folder.", stacklevel=1
        )
        with suppress(OSError):
            temporary.unlink()
    else:
        with suppress(OSError):  # Another job is trimming too.
            _trim(path.parent)


def _trim(folder: Path) -> None:
    """Deletes the drafts of killed jobs, and the least recently used indexes beyond `_MOST_BYTES`."""
    ours = (path for path in folder.iterdir() if _INDEX.fullmatch(path.name) or _DRAFT.fullmatch(path.name))
    files, newer = {path: path.stat() for path in ours}, 0
    for path, status in sorted(files.items(), key=lambda each: -each[1].st_mtime):
        if _DRAFT.fullmatch(path.name):
            if time.time() - status.st_mtime > _DAY:
                path.unlink()
        elif newer > _MOST_BYTES:
            path.unlink()
        else:
            newer += status.st_size
