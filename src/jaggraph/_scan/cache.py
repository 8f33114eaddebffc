"""Indexes kept on disk. Each can be rebuilt, so one that cannot be read or written costs only time."""

import os
import uuid
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from jaggraph._read.column import Array

VERSION = 1


def _path(key: str) -> Path:
    folder = os.environ.get("JAGGRAPH_CACHE") or platformdirs.user_cache_dir("jaggraph")
    return Path(folder, f"index-{VERSION}-{key}.npz")


def load(key: str) -> Array | None:
    """The table saved under `key`, if it is there and its checksum is right."""
    with suppress(Exception), _path(key).open("rb") as file, np.load(file) as stored:
        table: Array = stored[key]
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
