"""Finds, loads and stores the prepared chunks of row groups.

    FOLDER/v1/SETTINGS/ROW_GROUP/START-STOP-UNIT

A file holds the events `START:STOP` of its row group, of which the first is in unit `UNIT`. Files may
overlap or leave gaps, because each rank stores just the chunks that it reads.
"""

import os
import re
import shutil
import uuid
import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

from jaggraph._cache import entry
from jaggraph._cache.keys import VERSION
from jaggraph._prepare.flat import Flat, Ragged
from jaggraph._read.column import Array

_NAME = re.compile(r"(\d+)-(\d+)-(-?\d+)")
_LOCK = Lock()


class Cache:
    """The cache folder of one data module. Making one touches no file."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._temporary: Path | None = None
        self.writable = True

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_temporary": None}

    def folder(self, lasting: bool) -> Path:
        """Where entries go. Those that are not `lasting` are deleted with this object."""
        with _LOCK:
            if not lasting and self._temporary is None:
                self._temporary = self._folder / f"temporary-{uuid.uuid4().hex}"
                weakref.finalize(self, _remove, self._temporary, os.getpid())
        return self._folder / f"v{VERSION}" if lasting or not self._temporary else self._temporary

    def give_up(self, error: OSError) -> None:
        """Stops writing, with one warning."""
        with _LOCK:
            first, self.writable = self.writable, False
        if first:
            warnings.warn(
                f"cache: nothing more is written to {self._folder}: {error.strerror}. What it holds is still "
                "used, and the rest is read from the source. Free some space, or choose another folder.",
                stacklevel=1,
            )


def _remove(folder: Path, process: int) -> None:
    if process == os.getpid():  # and not a forked child, whose parent still needs it
        shutil.rmtree(folder, ignore_errors=True)


class Entries:
    """The entries of one row group. `blank` has the names of a flat's arrays."""

    def __init__(self, cache: Cache, folder: Path, blank: Flat) -> None:
        self._cache, self._folder, self._blank = cache, folder, blank
        self._known: list[tuple[int, ...]] = []
        with suppress(OSError):
            names = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
            self._known = [tuple(map(int, name.groups())) for name in names]

    def before(self, unit: int) -> int:
        """An event that is known to come before `unit`, as late as possible; or else event 0."""
        return max((start for start, _, first in self._known if first < unit), default=0)

    def load(self, event: int) -> tuple[Flat, Array] | None:
        """Some events from number `event` on, and their units; `None` if no sound file has it."""
        for name in sorted((each for each in self._known if each[0] <= event < each[1]), key=lambda n: -n[1]):
            if arrays := entry.read(*self._place(name)):
                units, *rest = arrays
                return _like(self._blank, iter(rest)).starting_at(event - name[0]), units[event - name[0] :]
        return None

    def store(self, start: int, flat: Flat, units: Array) -> None:
        if self._cache.writable:
            try:
                entry.write(*self._place((start, start + len(flat), int(units[0]))), [units, *flat.arrays()])
            except OSError as error:
                self._cache.give_up(error)

    def _place(self, name: tuple[int, ...]) -> tuple[Path, str]:
        """A file's path, and the label that its checksum covers."""
        path = self._folder / "-".join(map(str, name))
        return path, "/".join(path.parts[-3:])


def _like(blank: Flat, arrays: Iterator[Array]) -> Flat:
    """The reverse of `Flat.arrays`."""

    def ragged(like: dict[Any, Ragged]) -> dict[Any, Ragged]:
        return {
            key: Ragged(next(arrays), {name: next(arrays) for name in own.arrays})
            for key, own in like.items()
        }

    return Flat({name: next(arrays) for name in blank.event}, ragged(blank.nodes), ragged(blank.links))
