"""Finds, loads and stores the prepared chunks of row groups.

    FOLDER/v2/SETTINGS/ROW_GROUP/START-STOP-UNIT
    FOLDER/v2/SETTINGS/.in-use-OWNER

A file holds the events `START:STOP` of its row group, of which the first is in unit `UNIT`. Files may
overlap or leave gaps, because each rank stores just the chunks that it reads. `.in-use-OWNER` is a
claim: an empty folder by which a running job keeps those settings from being deleted. It is hidden, so that a
source whose folder holds the cache does not look into it just as it goes.

`SETTINGS` and `ROW_GROUP` are digests of all that the events depend on: see `settings_key`.
"""

import gc
import os
import shutil
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jaggraph._files import store
from jaggraph._files.store import FILE_VERSION
from jaggraph._hashing import digest
from jaggraph._loader import cache_trimming
from jaggraph._offsets import Array
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.program import Fitted
from jaggraph._settings.fingerprint import fingerprint
from jaggraph._splits.split import Split

_RENEW_SECONDS = 60
_GROWTH = 0.05  # by which the folder may grow before it is trimmed again


class Written(NamedTuple):
    """The bytes that a reader has added to the cache, and why it has stopped writing, if it has."""

    size: int
    failure: str | None


class Cache:
    """The cache folder of one data module. Making one touches no file. Readers report to it."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._temporary: Path | None = None
        self.writable = True
        self._limit = cache_trimming.size_limit()
        self._claims: dict[Path, Path] = {}  # by the folder of their settings
        self._renewed = 0.0
        self._until_trim = 0.0  # the bytes that may be written before the folder is trimmed
        self._collected = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_temporary": None, "_claims": {}}

    def folder(self, lasting: bool) -> Path:
        """Where entries go. Those that are not `lasting` are deleted with this object."""
        if lasting:
            return self._folder / f"v{FILE_VERSION}"
        if self._temporary is None:
            self._temporary = self._folder / f"temporary-{uuid.uuid4().hex}"
            self._at_end(partial(shutil.rmtree, self._temporary, ignore_errors=True))
        return self._temporary

    def claim(self, settings: Path) -> None:
        """Keeps those settings' entries while this object lives, and renews its other claims."""
        if settings not in self._claims:
            claim = self._claims.setdefault(settings, cache_trimming.new_claim(settings))
            self._at_end(partial(cache_trimming.remove_if_empty, claim))
        if os.path.exists(self._claims[settings]) and time.monotonic() - self._renewed < _RENEW_SECONDS:
            return
        self._renewed = time.monotonic()
        for claim in list(self._claims.values()):
            with suppress(OSError):  # The folder may be another user's, which can still be read.
                claim.mkdir(parents=True, exist_ok=True)
                os.utime(claim)

    def _at_end(self, action: Callable[[], None]) -> None:
        weakref.finalize(self, _in_process, os.getpid(), action)

    def note(self, written: Written) -> None:
        """Trims the folder after the first entries, and now and then later. A failure ends all writing."""
        self._until_trim -= written.size
        if written.size and self._until_trim <= 0:
            self._trim()
        if written.failure and self.writable:
            self.writable = False
            warnings.warn(
                f"cache: nothing more is written to {self._folder}: {written.failure}. What it holds is "
                "still used, and the rest is read from the source. Free some space, or choose another "
                "folder.",
                stacklevel=1,
            )

    def _trim(self) -> None:
        used = cache_trimming.trim(self._folder, self._limit)
        if used > self._limit and not self._collected:
            # A data module that was dropped, as in a notebook, keeps its claims until it is collected.
            self._collected = True
            gc.collect()
            used = cache_trimming.trim(self._folder, self._limit)
        self._until_trim = _GROWTH * max(used, self._limit)


class CacheWriter:
    """Writes one reader's entries. That may be in another process, so it only reports to the `Cache`."""

    def __init__(self, cache: Cache | None) -> None:
        self._is_on = cache is not None and cache.writable
        self._size = 0
        self._failure: str | None = None

    def write(self, path: Path, label: str, arrays: Sequence[Array]) -> None:
        if not self._is_on:
            return
        try:
            self._size += store.write(path, label, arrays)
        except FileNotFoundError:
            pass  # Someone deleted the folder just now. The next entry makes it again.
        except OSError as error:
            self._is_on = False
            self._failure = error.strerror or str(error)

    def report(self) -> Written:
        """What has happened since the last report."""
        written = Written(self._size, self._failure)
        self._size = 0
        return written


def _in_process(process: int, action: Callable[[], None]) -> None:
    if process == os.getpid():  # and not a forked child, whose parent still needs the files
        action()


class _EntryName(NamedTuple):
    """A file has the events `start:stop` of its row group, and the first of them is in `unit`."""

    start: int
    stop: int
    unit: int


class Entries:
    """The entries of one row group. `empty` is a flat that has the names of the arrays."""

    def __init__(self, folder: Path, empty: Flat, writer: CacheWriter) -> None:
        self._writer = writer
        self._folder = folder
        self._empty = empty
        self._names: list[_EntryName] = []
        with suppress(OSError):
            matches = filter(None, map(cache_trimming.ENTRY_NAME.fullmatch, os.listdir(folder)))
            self._names = [_EntryName(*map(int, match.groups())) for match in matches]

    def before(self, unit: int) -> int:
        """An event that is known to come before `unit`, as late as possible; or else event 0."""
        return max((name.start for name in self._names if name.unit < unit), default=0)

    def load(self, event: int) -> tuple[Flat, Array] | None:
        """Some events from number `event` on, and their units; `None` if no sound file has it."""
        having = [name for name in self._names if name.start <= event < name.stop]
        for name in sorted(having, key=lambda name: -name.stop):
            if arrays := store.read(*self._path_and_label(name)):
                units, *of_flat = arrays
                skipped = event - name.start
                return self._empty.with_arrays(of_flat).between(skipped, len(units)), units[skipped:]
        return None

    def store(self, start: int, flat: Flat, units: Array) -> None:
        name = _EntryName(start, start + len(flat), int(units[0]))
        self._writer.write(*self._path_and_label(name), [units, *flat.arrays()])

    def _path_and_label(self, name: _EntryName) -> tuple[Path, str]:
        """The label, which the file's checksum covers, is its path within the cache."""
        path = self._folder / "-".join(map(str, name))
        return path, "/".join(path.parts[-3:])


def settings_key(split: Split, fitted: Fitted, budget: int | None, with_edges: bool, all_nodes: bool) -> str:
    """The part that all row groups of a split share. With `all_nodes`, a random limit is still to come."""
    # Padding comes after the cache, except that its length limits the nodes, which `nodes` has.
    recipe = replace(split.recipe, defined={}, pads={})
    types = [split.reader.types[path].describe() for path in split.program.paths]
    widths = [array.shape for array in split.empty.arrays()]
    packing = (budget, split.name == "train") if budget else None
    # Other files get a folder of their own, so that the old one can be deleted when the cache is full.
    files = split.version_ids(split.program.paths)
    return fingerprint([files, recipe, types, widths, split.share, fitted, packing, with_edges, all_nodes])


def row_group_key(split: Split, number: int, carry: int) -> str:
    """The part that is a row group's own. `carry` is its entry in the index."""
    dataset = split.dataset
    place = dataset.first[number], dataset.file_start[dataset.file[number]], dataset.rows[number]
    group = split.group_numbers[dataset.group[number]]
    return digest([dataset.reader(number).version_id or (split.name, number), *map(int, place), group, carry])
