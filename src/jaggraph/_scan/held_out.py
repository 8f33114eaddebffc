"""The rows that a fraction for `val` or `test` takes out of `train`.

Each row has a lot: a number from 0 to 1 that comes from its place in its file and from the file's name.
`val` takes the lowest lots and `test` the highest. So no row moves when a file is added, or when the other
fraction changes. A checkpoint also records its files, so that renaming or rewriting one moves no row either.
"""

import copy
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from jaggraph._errors import DataError, Unusable
from jaggraph._hashing import scrambled
from jaggraph._migrations import numbered_files, numbered_split
from jaggraph._offsets import Array
from jaggraph._recipe.fingerprint import digest
from jaggraph._sources.columns import column_of
from jaggraph._sources.dataset import Dataset
from jaggraph._sources.reader import FileReader, Reader
from jaggraph._workers import Workers

_LOTS = 1 << 53  # Lots are whole numbers below this, so that no rounding can move one.
_FEW_ROWS = 64
_FIRST = 16  # the rows by whose values a file is recognised

# What a file's lots come from: its name, and how many of its rows have evenly spaced lots. For a run that
# began before there were lots: the number of its first row among all files, and the two fractions.
Key = list[Any]


@dataclass(frozen=True)
class Share:
    """One split's rows. `starts` has the `entry` of each file's first row, and `keys` each file's key."""

    split: str
    val: float
    test: float
    starts: tuple[int, ...]
    keys: tuple[Key, ...]

    def chosen(self, start: int, stop: int) -> Array:
        """Which of the rows from `start` to `stop`, all of one file, are the split's."""
        file = bisect_right(self.starts, start) - 1
        lots = _lots(self.keys[file], np.arange(start, stop) - self.starts[file])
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


def _lots(key: Key, rows: Array) -> Array:
    """The lots of some rows of a file. Users' held-out rows depend on this, so it must never change."""
    if not isinstance(key[0], str):
        first, val, test = key
        split, edges = numbered_split(rows + first, val, test), _edges(val, test)
        lots: Array = edges[split] + scrambled(rows + first) % np.diff(edges)[split]
        return lots
    salt, spaced = int(digest(key[:1])[:15], 16), key[1]
    lots = scrambled(rows + salt) & (_LOTS - 1)
    if spaced:
        places, step = scrambled(np.arange(spaced) + salt).argsort(), _LOTS // spaced
        lots[rows < spaced] = places[rows[rows < spaced]] * step + salt % step
    return lots


class Record(NamedTuple):
    """A file, with the key of its lots, and the fractions of it that were never trained on.

    `first` shows the same events in a file that has grown or been rewritten: the names of some columns, a
    number of rows, and a checksum of those columns in the first so many rows.
    """

    contents: str
    name: str
    rows: int
    key: Key
    val: float = 1
    test: float = 1
    first: list[Any] | None = None

    @classmethod
    def of(cls, reader: Reader) -> "Record":
        rows = int(reader.rows.sum())
        # A join or a definition does not change which events a file has.
        if isinstance(base := reader.base, FileReader):
            contents, name = str(base.digest), base.file.relative
        else:
            contents, name = base.glimpse(), ""  # type: ignore[attr-defined]
        if rows >= _FEW_ROWS:
            return cls(contents, name, rows, [name, 0])
        # By chance, a fraction of a few rows would often be none, so their lots are evenly spaced. And many
        # such files may share a name, and would all fall alike, so their contents count too.
        return cls(contents, name, rows, [name and f"{name} {contents}", rows])


# How a file is recognised in a checkpoint, from the surest sign to the weakest: as it was, renamed,
# rewritten, and by its first rows. Each says whether it is sure enough to refuse a fraction. By the last two,
# a file with other values may still have the same events, as after a new calibration, so it keeps its lots.
_SIGNS: list[tuple[Callable[[Record], Any], bool]] = [
    (lambda each: (each.contents, each.name), True),
    (lambda each: each.contents, True),
    (lambda each: each.name and (each.name, each.rows), True),
    (lambda each: each.first and (each.name, each.first[2]), True),
    (lambda each: each.first and each.first[2], True),
    (lambda each: each.name, False),
    (lambda each: each.rows, False),
]
_BY_VALUES = 3  # the first of the signs that need a file's first rows


def _first_rows(dataset: Dataset, file: int, names: Sequence[str], count: int) -> list[Any] | None:
    """A file's `Record.first`; `None` if it lacks those columns or rows, or cannot be read now."""
    reader, rows = dataset.readers[file], list[Any]()
    with suppress(DataError, Unusable):
        leaves = [leaf for name in names if (leaf := dataset.locate(reader, (name,)))]
        for number in np.flatnonzero(dataset.file == file).tolist() if len(leaves) == len(names) > 0 else ():
            stored = next(dataset.read(number, [leaf.path for leaf in leaves], count))
            rows += zip(*(ak.to_list(column_of(stored, leaf, leaf)) for leaf in leaves), strict=True)
            if len(rows) >= count:
                return [list(names), count, digest(rows[:count])]
    return None


class HeldOut:
    """Shares out the rows of `train`, given what a checkpoint says of the files that were trained on.

    `saved["files"]` has a `Record` of each of those. An old state has `saved["numbered"]` in their place.
    """

    def __init__(self, val: float, test: float, saved: Mapping[str, Any] | None = None) -> None:
        self.val, self.test = val, test
        self.saved: dict[str, Any] = copy.deepcopy(dict(saved or {"files": []}))
        self._read: dict[Any, list[Any] | None] = {}

    def share(self, split: str, dataset: Dataset) -> Share | None:
        """`None` if there are no fractions."""
        if not self.val and not self.test:
            return None
        keys = tuple(record.key for record in self._matched(dataset)[0])
        return Share(split, self.val, self.test, tuple(dataset.file_start[:-1].tolist()), keys)

    def check(self, split: str, dataset: Dataset, has_files_of: Callable[[Any], bool]) -> None:
        """Raises if the fraction of `split` has rows that the checkpoint's model was trained on.

        `has_files_of` tells whether `dataset` has any of the files that a saved source names.
        """
        fraction, remedy = getattr(self, split), f"give {split} files of its own"
        if (lost := self._lost(dataset)) and has_files_of(lost["train"]):
            raise DataError(
                f"{split} is a fraction of train, whose files are not those of the checkpoint's run. That "
                f"began with a release that chose rows by their number in all files ({lost['files']}), so "
                f"the rows that it held out cannot be found. Use those very files, or {remedy}."
            )
        for reader, record in zip(dataset.readers, self._matched(dataset)[0], strict=True):
            if (kept := getattr(record, split)) < fraction:
                smaller = f"Use {split}={kept:g} or less, or" if kept else "To measure on unseen events,"
                raise DataError(
                    f"{split}={fraction:g} has rows of {reader.name} that the checkpoint's model was trained "
                    f"on, as it held out {kept:g} for {split}. {smaller} {remedy}."
                )

    def after_training(self, dataset: Dataset) -> dict[str, Any]:
        """What to save once `dataset` has been trained on too."""
        records, absent = self._matched(dataset)
        # Floats tell events apart best. Ids and labels may begin alike in every file.
        names = [leaf.name for leaf in sorted(dataset.in_use(), key=lambda leaf: leaf.kind != "float")[:2]]
        unread = {
            file: [names, min(each.rows, _FIRST)] for file, each in enumerate(records) if not each.first
        }
        firsts = self._firsts(dataset, unread)
        records = [
            each._replace(
                val=min(each.val, self.val), test=min(each.test, self.test), first=each.first or firsts[file]
            )
            for file, each in enumerate(records)
        ]
        state = {"files": [list(each) for each in records + absent], "lost": self._lost(dataset)}
        return copy.deepcopy(state)

    def _matched(self, dataset: Dataset) -> tuple[list[Record], list[Record]]:
        """Each file's record, with the key and fractions that were saved for it; and the other saved ones."""
        records = [Record.of(reader) for reader in dataset.readers]
        saved = [Record(*each) for each in self.saved["files"]] + self._numbered(dataset)
        unknown, absent = list(range(len(records))), dict(enumerate(saved))
        left: dict[int, Record] = {}  # saved records whose lots went to a file that may hold other events
        for place, (sign, sure) in enumerate(_SIGNS):
            if place == _BY_VALUES and (
                asked := {each.name: each.first for each in absent.values() if each.first}
            ):
                usual = max(asked.values(), key=lambda first: first[1])
                wanted = {file: asked.get(records[file].name, usual)[:2] for file in unknown}
                for file, first in self._firsts(dataset, wanted).items():
                    records[file] = records[file]._replace(first=first)
            alike: dict[Any, list[int]] = {}
            for number, record in reversed(absent.items()):
                alike.setdefault(sign(record), []).append(number)
            waiting, unknown = unknown, []
            for file in waiting:
                if not (value := sign(records[file])) or not alike.get(value):
                    unknown.append(file)
                    continue
                found = absent.pop(number := alike[value].pop())
                kept: dict[str, Any] = {"val": found.val, "test": found.test} if sure else {}
                kept |= {"first": found.first} if found.contents == records[file].contents else {}
                records[file] = records[file]._replace(key=found.key, **kept)
                left |= {} if sure else {number: found}
        return records, list((absent | left).values())

    def _firsts(self, dataset: Dataset, wanted: Mapping[int, list[Any]]) -> dict[int, list[Any] | None]:
        """`Record.first` of some files, each for those columns and that number of rows. Each is read once."""
        keys = {file: (Record.of(dataset.readers[file])[:3], repr(own)) for file, own in wanted.items()}
        new = [file for file in wanted if keys[file] not in self._read]
        with closing(Workers(min(len(new), 8) * (len(new) > 1), "first rows", give_way=False)) as pool:
            found = pool.map(lambda file: _first_rows(dataset, file, *wanted[file]), new, len(new))
            self._read |= {keys[file]: first for file, first in zip(new, found, strict=True)}
        return {file: self._read[keys[file]] for file in wanted}

    def _numbered(self, dataset: Dataset) -> list[Record]:
        """The records of an old state's files, if `dataset` has them."""
        if not (numbered := self.saved.get("numbered")):
            return []
        (val, test), records = numbered["fractions"] or (self.val, self.test), []
        for file, first in numbered_files(numbered, dataset).items():
            record = Record.of(dataset.readers[file])._replace(val=val, test=test)
            records.append(record._replace(key=[first, val, test]) if val or test else record)
        return records

    def _lost(self, dataset: Dataset) -> dict[str, Any] | None:
        """What an old state says of files that were not found. Later checkpoints pass it on."""
        lost: dict[str, Any] | None = self.saved.get("lost")
        return lost or (None if self._numbered(dataset) else self.saved.get("numbered"))
