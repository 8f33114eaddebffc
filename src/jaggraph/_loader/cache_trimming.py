"""Keeps the cache folder within its size.

The folder may hold the user's own files. So this deletes only files that have one of our names at its right
depth, removes a folder only when it is empty, and follows no link.
"""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

from jaggraph._files import drafts
from jaggraph._files.store import VERSION

ENTRY = re.compile(r"(\d+)-(\d+)-(-?\d+)")
_TOP = re.compile(r"v\d+|temporary-[0-9a-f]{32}")
_KEY = re.compile(r"[0-9a-f]{32}")
_CLAIM = re.compile(rf"\.in-use-{drafts.NAME}")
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
    for claim in filter(drafts.abandoned, _folders(settings, _CLAIM)):
        remove_if_empty(claim)
    return settings / f".in-use-{drafts.new_name()}"


def trim(root: Path, limit: float) -> int:
    """Deletes what nobody can read again, then the least recently used settings. Gives the bytes left."""
    sizes = {}
    for top in _folders(root, _TOP):
        readable = top.name.startswith("v") and int(top.name[1:]) >= VERSION
        for settings in _folders(top, _KEY):
            if readable or _in_use(settings):
                _unlink(list(filter(drafts.abandoned, _files(settings, drafts.DRAFT))))
                sizes[settings] = _size(settings)
            else:
                _delete(settings)
    total = sum(sizes.values())
    for settings in sorted(sizes, key=_last_use):
        if total > limit and not _in_use(settings):
            _delete(settings)
            total -= sizes[settings]
    return total


def _in_use(settings: Path) -> bool:
    return not all(map(drafts.abandoned, _folders(settings, _CLAIM)))


def _last_use(settings: Path) -> float:
    """Making or removing a claim moves the folder's own time. A killed job's claim is still there."""
    try:
        return max(path.stat().st_mtime_ns for path in [settings, *_folders(settings, _CLAIM)])
    except OSError:
        return math.inf


def _size(settings: Path) -> int:
    size = 0
    for path in _files(settings, ENTRY):
        with suppress(OSError):
            size += path.stat().st_size
    return size


def _delete(settings: Path) -> None:
    _unlink([*_files(settings, ENTRY), *_files(settings, drafts.DRAFT)])
    for folder in [*_folders(settings, _KEY), *_folders(settings, _CLAIM), settings, settings.parent]:
        remove_if_empty(folder)


def _unlink(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _files(settings: Path, name: re.Pattern[str]) -> list[Path]:
    """The files with such a name in all the row groups of those settings."""
    found = (each for row_group in _folders(settings, _KEY) for each in _listed(row_group, name))
    return [Path(each) for each in found if each.is_file(follow_symlinks=False)]


def _folders(parent: Path, name: re.Pattern[str]) -> list[Path]:
    return [Path(each) for each in _listed(parent, name) if each.is_dir(follow_symlinks=False)]


def _listed(parent: Path, name: re.Pattern[str]) -> list[os.DirEntry[str]]:
    """Another job may delete `parent` at any moment."""
    with suppress(OSError), os.scandir(parent) as children:
        return [child for child in children if name.fullmatch(child.name)]
    return []
