"""The rows that a fraction for `val` or `test` takes out of `train`.

Each row has a lot: a number from 0 to 1 that comes from its place in its file and from the file's name.
`val` takes the lowest lots and `test` the highest. So no row moves when a file is added, or when the other
fraction changes. A checkpoint also records its files' names, so that renaming one moves no row either.
"""

import copy
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from jaggraph._errors import DataError
from jaggraph._migrations import numbered_files, numbered_split
from jaggraph._order.hashing import scrambled
from jaggraph._read.column import Array
from jaggraph._read.dataset import Dataset
from jaggraph._read.file_reader import FileReader
from jaggraph._read.reader import Reader
from jaggraph._spec.fingerprint import digest

_LOTS = 1 << 53  # Lots are whole numbers below this, so that no rounding can move one.
_FEW_ROWS = 64

# What a file's lots come from: its name; or for a run that began before there were lots, the number of its
# first row among all files, and the two fractions.
Key = str | list[Any]


@dataclass(frozen=True)
class Share:
    """One split's rows. `starts` has the `entry` of each file's first row, and at the end the total."""

    split: str
    val: float
    test: float
    starts: tuple[int, ...]
    keys: tuple[Key, ...]

    def chosen(self, start: int, stop: int) -> Array:
        """Which of the rows from `start` to `stop`, all of one file, are the split's."""
        file = bisect_right(self.starts, start) - 1
        first, end = self.starts[file : file + 2]
        lots = _lots(self.keys[file], np.arange(start, stop) - first, end - first)
        number = ("val", "train", "test").index(self.split)
        low, high = _edges(self.val, self.test)[number : number + 2]
        chosen: Array = (low <= lots) & (lots < high)
        return chosen

    def count(self, start: int, stop: int) -> int:
        """How many of those rows are the split's."""
        return sum(int(self.chosen(a, b).sum()) for a, b in pairwise([*range(start, stop, 1 << 15), stop]))


def _edges(val: float, test: float) -> Array:
    """Where the lots of val, train and test begin, and where those of test end."""
    return np.array([0, int(val * _LOTS), _LOTS - int(test * _LOTS), _LOTS])


def _lots(key: Key, rows: Array, total: int) -> Array:
    """The lots of some of a file's `total` rows. Held-out rows depend on this, so it must never change."""
    if not isinstance(key, str):
        first, val, test = key
        split, edges = numbered_split(rows + first, val, test), _edges(val, test)
        lots: Array = edges[split] + scrambled(rows + first) % np.diff(edges)[split]
        return lots
    salt = int(digest([key])[:15], 16)
    if total >= _FEW_ROWS:
        return scrambled(rows + salt) & (_LOTS - 1)
    # By chance, a fraction of a few rows would often be none. So their lots are evenly spaced.
    places, step = scrambled(np.arange(total) + salt).argsort(), _LOTS // total
    return places[rows] * step + salt % step


class HeldOut:
    """Shares out the rows of `train`, given what a checkpoint says of the files that were trained on.

    `saved["files"]` has a line for each of those: its contents' digest, its key, and the two fractions that
    were never trained on. An old state has `saved["numbered"]` in their place. `train` is the source as the
    hyperparameters have it.
    """

    def __init__(self, val: float, test: float, train: Any, saved: Mapping[str, Any] | None = None) -> None:
        self.val, self.test, self._train = val, test, train
        self.saved: dict[str, Any] = copy.deepcopy(dict(saved or {"files": []}))

    def share(self, split: str, dataset: Dataset) -> Share | None:
        """`None` if there are no fractions."""
        if not self.val and not self.test:
            return None
        keys = tuple(key for key, _ in self._matched(dataset))
        return Share(split, self.val, self.test, tuple(dataset.file_start.tolist()), keys)

    def check(self, split: str, dataset: Dataset) -> None:
        """Raises if the fraction of `split` has rows that the checkpoint's model was trained on."""
        fraction, remedy = getattr(self, split), f"give {split} files of its own"
        numbered = self.saved.get("numbered")
        if numbered and numbered["train"] == self._train and not self._lines(dataset):
            raise DataError(
                f"{split} is a fraction of train, whose files have changed since the checkpoint. It is of a "
                f"release that chose rows by their number in all files ({numbered['files']}), so the rows "
                f"that it held out cannot be found. Put those files back, or {remedy}."
            )
        for reader, (_, line) in zip(dataset.readers, self._matched(dataset), strict=True):
            if line and (kept := line[2 + (split == "test")]) < fraction:
                smaller = f"Use {split}={kept:g} or less, or" if kept else "To measure on unseen events,"
                raise DataError(
                    f"{split}={fraction:g} has rows of {reader.name} that the checkpoint's model was trained "
                    f"on, as it held out {kept:g} for {split}. {smaller} {remedy}."
                )

    def after_training(self, dataset: Dataset) -> dict[str, Any]:
        """What to save once `dataset` has been trained on too."""
        matched, lines = list(self._matched(dataset)), []
        for reader, (key, line) in zip(dataset.readers, matched, strict=True):
            val, test = line[2:] if line else (1, 1)
            lines.append([_contents(reader), key, min(val, self.val), min(test, self.test)])
        used = {id(line) for _, line in matched}
        return {
            "files": copy.deepcopy(lines + [line for line in self.saved["files"] if id(line) not in used])
        }

    def _matched(self, dataset: Dataset) -> Iterator[tuple[Key, list[Any] | None]]:
        """Each file's key, and its saved line if it has one. Of equal files, names decide which is which."""
        names, free = [_name(reader) for reader in dataset.readers], dict[str, list[list[Any]]]()
        for line in self._lines(dataset):
            free.setdefault(line[0], []).append(line)
        found: dict[int, list[Any]] = {}
        for by_name in (True, False):
            for number, reader in enumerate(dataset.readers):
                lines = [] if number in found else free.get(_contents(reader), [])
                place = next(
                    (n for n, line in enumerate(lines) if not by_name or line[1] == names[number]), None
                )
                if place is not None:
                    found[number] = lines.pop(place)
        return ((found[n][1], found[n]) if n in found else (name, None) for n, name in enumerate(names))

    def _lines(self, dataset: Dataset) -> list[list[Any]]:
        """The saved lines; or for an old state, those of its files that `dataset` has."""
        if not (numbered := self.saved.get("numbered")):
            return list(self.saved["files"])
        fractions, lines = numbered["fractions"] or [self.val, self.test], []
        for file, first in numbered_files(numbered, dataset).items():
            reader = dataset.readers[file]
            lines.append(
                [_contents(reader), [first, *fractions] if any(fractions) else _name(reader), *fractions]
            )
        return lines


def _contents(reader: Reader) -> str:
    return reader.digest or f"an array of {reader.rows.sum()} rows"


def _name(reader: Reader) -> str:
    """Many files of a few rows may share a name, and would all fall alike. So their contents count too."""
    if not isinstance(reader, FileReader):
        return ""
    return reader.file.relative + (f" {reader.digest}" if reader.rows.sum() < _FEW_ROWS else "")
