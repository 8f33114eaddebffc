"""Which rows of `train` are held out, given what a checkpoint says of the files that were trained on.

A checkpoint records its files. So renaming or rewriting one moves no row to another split, and rows that
have moved within their files are noticed.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from jaggraph._dataset.columns import column_of
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import FileReader, Reader
from jaggraph._errors import DataError, Unusable
from jaggraph._hashing import digest
from jaggraph._splits.fractions import Key, Share, new_key
from jaggraph._splits.row_hashes import Marks, Trained, marks_of, moved_files
from jaggraph._state import numbered_files
from jaggraph._workers import Team, with_progress

_THREADS = 8
_FIRST = 16  # the rows by whose values a file is recognised


class Record(NamedTuple):
    """A file, with the key of its lots, and the fractions of it that were never trained on.

    `first` shows the same events in a file that has grown or been rewritten: the names of some columns, a
    number of rows, and a checksum of those columns in the first so many rows. `marks` are its
    `Marks`, if there were fractions. `key` is `None` until the file has been looked for in a checkpoint.
    """

    contents: str
    name: str
    rows: int
    key: Key | None = None
    val: float = 1
    test: float = 1
    first: list[Any] | None = None
    marks: Sequence[Any] | None = None

    @classmethod
    def of(cls, reader: Reader) -> "Record":
        rows = int(reader.rows.sum())
        # A join or a definition does not change which events a file has.
        base = reader.base
        name = base.file.relative if isinstance(base, FileReader) else ""
        return cls(base.content_id, name, rows)


def _version(reader: Reader) -> tuple[Any, ...]:
    """Tells a file, as it is now, from the others that a data module has seen."""
    return reader.version_id, *Record.of(reader)[:3]


class _Match(NamedTuple):
    """A file's record, with the key and the fractions that it takes from the `saved` one, if there is any."""

    record: Record
    saved: Record | None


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


def without_marks(saved: Mapping[str, Any]) -> dict[str, Any]:
    """`HeldOut.saved`, such that a file's events are not looked for in other files."""
    return {**saved, "files": [list(Record(*each)._replace(marks=None)) for each in saved["files"]]}


class HeldOut:
    """Shares out the rows of `train`, given what a checkpoint says of the files that were trained on.

    `saved["files"]` has a `Record` of each of those. An old state has `saved["numbered"]` in their place.
    `source` is that of `train`, as the hyperparameters have it; and `saved["train"]` is the checkpoint's.
    """

    def __init__(self, val: float, test: float, source: Any) -> None:
        self.val, self.test, self._source = val, test, source
        self.saved: dict[str, Any] = {"files": []}
        # What has been read from the files, by their `_version`.
        self._read: dict[Any, list[Any] | None] = {}
        self._new_keys: dict[Any, Key] = {}
        self._marks: dict[Any, Marks | None] = {}
        self._moved: dict[Any, set[int]] = {}

    @property
    def _has_fractions(self) -> bool:
        return bool(self.val or self.test)

    def with_saved(self, saved: Mapping[str, Any]) -> "HeldOut":
        restored = copy.copy(self)
        restored.saved, restored._moved = copy.deepcopy(dict(saved)), {}
        return restored

    def share(self, split: str, dataset: Dataset) -> Share | None:
        """`None` if there are no fractions."""
        if not self._has_fractions:
            return None
        keys = tuple(record.key or [] for record, _ in self._matched(dataset)[0])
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
        for reader, (record, _) in zip(dataset.readers, self._matched(dataset)[0], strict=True):
            if (kept := getattr(record, split)) < fraction:
                smaller = f"Use {split}={kept:g} or less, or" if kept else "To measure on unseen events,"
                raise DataError(
                    f"{split}={fraction:g} has rows of {reader.name} that the checkpoint's model was trained "
                    f"on, as it held out {kept:g} for {split}. {smaller} {remedy}."
                )
        if moved := self._moved_files(dataset):
            raise DataError(
                f"the rows of {dataset.readers[min(moved)].name} are not where they were when the "
                "checkpoint's model was trained, as when a file is sorted, loses rows or gets rows in "
                f"front. So {split}={fraction:g} would have rows that it was trained on. Use the files as "
                f"they were, or {remedy}."
            )

    def mark_rows(self, dataset: Dataset, columns: list[str], team: Team, workers: int) -> list[Marks | None]:
        """Each file's `Marks`. Without a fraction, no row is held out that could move."""
        if not self._has_fractions:
            return [None] * len(dataset.readers)
        keys = [(_version(reader), *columns) for reader in dataset.readers]
        if not all(team.gather(self._marks.keys() >= set(keys))):
            mark = partial(marks_of, dataset, columns=columns)
            found = team.map(mark, range(len(keys)), workers, "Noting the held-out rows")
            self._marks.update(zip(keys, found, strict=True))
        return [self._marks[key] for key in keys]

    def after_training(self, dataset: Dataset, marked_columns: list[str]) -> dict[str, Any]:
        """What to save once `dataset` has been trained on too."""
        matches, absent = self._matched(dataset)
        # Floats tell events apart best. Ids and labels may begin alike in every file.
        names = [leaf.name for leaf in sorted(dataset.in_use(), key=lambda leaf: leaf.kind != "float")[:2]]
        unread = {
            file: [names, min(record.rows, _FIRST)]
            for file, (record, _) in enumerate(matches)
            if not record.first
        }
        firsts = self._firsts(dataset, unread)
        moved = self._moved_files(dataset)
        marks = self.mark_rows(dataset, marked_columns, Team(), _THREADS)
        records = []
        for file, (record, _) in enumerate(matches):
            val, test = (0, 0) if file in moved else (min(record.val, self.val), min(record.test, self.test))
            first, own_marks = record.first or firsts[file], marks[file]
            records.append(record._replace(val=val, test=test, first=first, marks=own_marks and [*own_marks]))
        files = [list(each) for each in records + absent]
        return copy.deepcopy({"files": files, "lost": self._lost(dataset), "train": self._source})

    def _moved_files(self, dataset: Dataset) -> set[int]:
        """The files that have rows which were trained on, under other row numbers than they had then."""
        if not self._has_fractions:
            return set()
        key = tuple(map(_version, dataset.readers))
        if key not in self._moved:
            matches, absent = self._matched(dataset)
            files = {id(saved): file for file, (_, saved) in enumerate(matches) if saved}
            records = {id(each): each for each in [*(saved for _, saved in matches if saved), *absent]}
            trained = [
                Trained(Marks(*each.marks), each.rows, files.get(id(each)))
                for each in records.values()
                if each.marks
            ]
            self._moved[key] = moved_files(dataset, trained) if trained else set()
            self._moved[key] |= {file for file, match in enumerate(matches) if self._seems_moved(match)}
        return self._moved[key]

    def _seems_moved(self, match: _Match) -> bool:
        """What the records alone tell. That is all there is for a file of which no marks were saved."""
        record, saved = match
        if saved is None or saved.contents == record.contents or not saved.first:
            return False
        if record.first == saved.first:
            return record.rows < saved.rows
        is_in_its_place = (
            bool(record.name) and record.name == saved.name and self._source == self.saved.get("train")
        )
        return is_in_its_place and not saved.marks

    def _matched(self, dataset: Dataset) -> tuple[list[_Match], list[Record]]:
        """A match for each file; and the saved records of files that are absent, or may hold other events."""
        matches = [_Match(Record.of(reader), None) for reader in dataset.readers]
        saved = [Record(*each) for each in self.saved["files"]] + self._numbered(dataset)
        unknown = list(range(len(matches)))
        absent = dict(enumerate(saved))
        left: dict[int, Record] = {}  # saved records whose lots went to a file that may hold other events
        for place, (sign, sure) in enumerate(_SIGNS):
            asked = {each.name: each.first for each in absent.values() if each.first}
            if place == _BY_VALUES and asked:
                usual = max(asked.values(), key=lambda first: first[1])
                wanted = {file: asked.get(matches[file].record.name, usual)[:2] for file in unknown}
                for file, first in self._firsts(dataset, wanted).items():
                    matches[file] = _Match(matches[file].record._replace(first=first), None)
            alike: dict[Any, list[int]] = {}
            for number, record in reversed(absent.items()):
                alike.setdefault(sign(record), []).append(number)
            waiting, unknown = unknown, []
            for file in waiting:
                record = matches[file].record
                if not (value := sign(record)) or not alike.get(value):
                    unknown.append(file)
                    continue
                number = alike[value].pop()
                found = absent.pop(number)
                record = record._replace(key=found.key)
                if sure:
                    record = record._replace(val=found.val, test=found.test)
                else:
                    left[number] = found
                if found.contents == record.contents:
                    record = record._replace(first=found.first)
                elif found.first and place < _BY_VALUES:
                    record = record._replace(first=self._firsts(dataset, {file: found.first[:2]})[file])
                matches[file] = _Match(record, found)
        return self._with_keys(dataset, matches), list((absent | left).values())

    def _with_keys(self, dataset: Dataset, matches: list[_Match]) -> list[_Match]:
        """Gives a key to each file that has taken none from a checkpoint, if there are fractions."""
        if not self._has_fractions:
            return matches
        versions = list(map(_version, dataset.readers))
        keyless = [file for file, (record, _) in enumerate(matches) if record.key is None]
        new = [file for file in keyless if versions[file] not in self._new_keys]
        threads = _THREADS if len(new) > 1 else 0

        def key_of(file: int) -> Key:
            record = matches[file].record
            return new_key(dataset.readers[file], record.name, record.contents)

        keys = with_progress(key_of, new, threads, None)
        self._new_keys.update(zip([versions[file] for file in new], keys, strict=True))
        for file in keyless:
            record, saved = matches[file]
            matches[file] = _Match(record._replace(key=self._new_keys[versions[file]]), saved)
        return matches

    def _firsts(self, dataset: Dataset, wanted: Mapping[int, list[Any]]) -> dict[int, list[Any] | None]:
        """`Record.first` of some files, each for those columns and that number of rows. Each is read once."""
        keys = {file: (_version(dataset.readers[file]), repr(own)) for file, own in wanted.items()}
        new = [file for file in wanted if keys[file] not in self._read]
        threads = _THREADS if len(new) > 1 else 0
        found = with_progress(lambda file: _first_rows(dataset, file, *wanted[file]), new, threads, None)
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
