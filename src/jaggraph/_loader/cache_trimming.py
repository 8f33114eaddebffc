"""Keeps the cache folder within its size.

The folder may hold the user's own files. So this deletes only files that have one of our names at its right
depth, removes a folder only when it is empty, and follows no link.
"""

import math
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from jaggraph._files import drafts
from jaggraph._files.store import FILE_VERSION

ENTRY_NAME = re.compile(r"(\d+)-(\d+)-(-?\d+)")
_TOP = re.compile(r"v\d+|temporary-[0-9a-f]{32}")
_KEY = re.compile(r"[0-9a-f]{32}")
_CLAIM = re.compile(rf"\.in-use-{drafts.OWNER}")
_DEFAULT_GB = "50"


def size_limit() -> float:
    """The cache's size in bytes."""
    given = os.environ.get("JAGGRAPH_CACHE_GB") or _DEFAULT_GB
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise ValueError(f'JAGGRAPH_CACHE_GB is "{given}". Give the size of the cache in GB, such as 200 or inf.')


def new_claim(settings: Path) -> Path:
    """The name for an empty folder which, while it exists, keeps the entries of those settings."""
    for claim in _claims(settings):
        if drafts.is_abandoned(claim):
            remove_if_empty(claim)
    return settings / f".in-use-{drafts.new_owner()}"


def trim(root: Path, limit: float) -> int:
    """Deletes what nobody can read again, then the least recently used settings. Gives the bytes left."""
    kept = []
    for top in drafts.children(root, _TOP, are_folders=True):
        is_readable = top.name.startswith("v") and int(top.name[1:]) >= FILE_VERSION
        for settings in drafts.children(top, _KEY, are_folders=True):
            if is_readable or _is_in_use(settings):
                kept.append(_as_kept(settings))
            else:
                _delete(settings)
    return drafts.sweep(kept, most_bytes=limit)


def _as_kept(settings: Path) -> drafts.Kept:
    """The entries of one set of settings, which are deleted together."""
    entries = [file for folder in _row_groups(settings) for file in drafts.kept_files(folder, ENTRY_NAME)]
    size = sum(entry.size for entry in entries)
    return drafts.Kept(_last_use(settings), size, partial(_delete, settings), partial(_is_in_use, settings))


def _is_in_use(settings: Path) -> bool:
    return not all(map(drafts.is_abandoned, _claims(settings)))


def _last_use(settings: Path) -> float:
    """Making or removing a claim moves the folder's own time. A killed job's claim is still there."""
    try:
        return max(path.stat().st_mtime for path in [settings, *_claims(settings)])
    except OSError:
        return math.inf


def _delete(settings: Path) -> None:
    for folder in _row_groups(settings):
        for path in drafts.children(folder, ENTRY_NAME) + drafts.children(folder, drafts.DRAFT):
            drafts.delete(path)
    for folder in [*_row_groups(settings), *_claims(settings), settings, settings.parent]:
        remove_if_empty(folder)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _row_groups(settings: Path) -> list[Path]:
    return drafts.children(settings, _KEY, are_folders=True)


def _claims(settings: Path) -> list[Path]:
    return drafts.children(settings, _CLAIM, are_folders=True)
