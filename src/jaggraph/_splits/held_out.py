"""Which rows of `train` are held out, given what a checkpoint says of the files that were trained on.

A checkpoint records its files. So renaming or rewriting one moves no row to another split, and rows that
have moved within their files are noticed.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import awkward as ak

from jaggraph._dataset.columns import column_of
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import FileReader, Reader
from jaggraph._errors import DataError, Unusable
from jaggraph._hashing import digest
from jaggraph._splits.fractions import HashKey, SplitRows, new_key, numbered_files
from jaggraph._splits.row_hashes import Marks, TrainedFile, leaves_named, marks_of, moved_files
from jaggraph._workers import Team, with_progress

_THREADS = 8
_FIRST_ROWS = 16  # the rows by whose values a file is recognised


class _FirstRows(NamedTuple):
    """A checksum of some columns in the first `num_rows` rows of a file."""

    columns: list[str]
    num_rows: int
    checksum: str


class FileRecord(NamedTuple):
    """A file, with the key of its split hashes, and the fractions of it that were never trained on.

    A checkpoint stores it as a list, in this order.

    Attributes:
        name: Its path below the folder or glob that named it. An array has none.
        key: `None` until the file has been looked for in a checkpoint.
        first: Its `_FirstRows`, which show the same events in a file that has grown or been rewritten.
        marks: Its `Marks`, if there were fractions.
    """

    content_id: str
    name: str
    rows: int
    key: HashKey | None = None
    val: float = 1
    test: float = 1
    first: Sequence[Any] | None = None
    marks: Sequence[Any] | None = None

    @classmethod
    def of(cls, reader: Reader) -> "FileRecord":
        rows = int(reader.rows.sum())
        # A join or a definition does not change which events a file has.
        base = reader.base
        name = base.file.relative if isinstance(base, FileReader) else ""
        return cls(base.content_id, name, rows)


def _version(reader: Reader) -> tuple[Any, ...]:
    """Tells a file, as it is now, from the others that a data module has seen."""
    record = FileRecord.of(reader)
    return reader.version_id, record.content_id, record.name, record.rows


class _Match(NamedTuple):
    """A file's record, with the key and the fractions that it takes from the `saved` one, if there is any."""

    record: FileRecord
    saved: FileRecord | None


class _Sign(NamedTuple):
    """One way to recognise a file in a checkpoint.

    Attributes:
        of: What must be equal in the two records. If it is empty or `None`, the sign does not apply.
        is_sure: Whether the file certainly has the same events. If not, it may still have them, as after a
            new calibration. So it keeps its key, but no fraction is refused for its sake.
        needs_first_rows: Whether the file must have been read for it.
    """

    of: Callable[[FileRecord], Any]
    is_sure: bool = True
    needs_first_rows: bool = False


def _first_checksum(record: FileRecord) -> str | None:
    return _FirstRows(*record.first).checksum if record.first else None


# From the surest to the weakest
_SIGNS = [
    _Sign(lambda record: (record.content_id, record.name)),  # as it was
    _Sign(lambda record: record.content_id),  # renamed
    _Sign(lambda record: (record.name, record.rows) if record.name else None),  # rewritten
    _Sign(
        lambda record: (record.name, _first_checksum(record)) if record.first else None, needs_first_rows=True
    ),
    _Sign(_first_checksum, needs_first_rows=True),
    _Sign(lambda record: record.name, is_sure=False, needs_first_rows=True),
    _Sign(lambda record: record.rows, is_sure=False, needs_first_rows=True),
]


def _read_first_rows(dataset: Dataset, file: int, names: Sequence[str], count: int) -> list[Any] | None:
    """A file's `_FirstRows`, as a list; `None` if it lacks those columns or rows, or cannot be read now."""
    rows: list[Any] = []
    with suppress(DataError, Unusable):
        leaves = leaves_named(dataset, file, names)
        if not leaves:
            return None
        for number in dataset.row_groups(file):
            stored = next(dataset.read(number, [leaf.path for leaf in leaves], count))
            columns = [ak.to_list(column_of(stored, leaf, leaf)) for leaf in leaves]
            rows += zip(*columns, strict=True)
            if len(rows) >= count:
                return [list(names), count, digest(rows[:count])]
    return None


def without_marks(saved: Mapping[str, Any]) -> dict[str, Any]:
    """`HeldOut.saved`, such that a file's events are not looked for in other files."""
    files = [list(FileRecord(*record)._replace(marks=None)) for record in saved["files"]]
    return {**saved, "files": files}


class HeldOut:
    """Shares out the rows of `train`, given what a checkpoint says of the files that were trained on.

    `saved["files"]` has a `FileRecord` of each of those. An old state has `saved["numbered"]` in their place.
    `source` is that of `train`, as the hyperparameters have it; and `saved["train"]` is the checkpoint's.
    """

    def __init__(self, val: float, test: float, source: Any) -> None:
        self.val = val
        self.test = test
        self._source = source
        self.saved: dict[str, Any] = {"files": []}
        # What has been read from the files, by their `_version`.
        self._first_rows: dict[Any, list[Any] | None] = {}
        self._new_keys: dict[Any, HashKey] = {}
        self._marks: dict[Any, Marks | None] = {}
        self._moved: dict[Any, set[int]] = {}

    @property
    def _has_fractions(self) -> bool:
        return bool(self.val or self.test)

    def with_saved(self, saved: Mapping[str, Any]) -> "HeldOut":
        restored = copy.copy(self)
        restored.saved = copy.deepcopy(dict(saved))
        restored._moved = {}
        return restored

    def share(self, split: str, dataset: Dataset) -> SplitRows | None:
        """`None` if there are no fractions."""
        if not self._has_fractions:
            return None
        matches, _ = self._matched(dataset)
        keys = tuple(match.record.key or [] for match in matches)
        return SplitRows(split, self.val, self.test, tuple(dataset.file_start[:-1].tolist()), keys)

    def check(self, split: str, dataset: Dataset, has_files_of: Callable[[Any], bool]) -> None:
        """Raises if the fraction of `split` has rows that the checkpoint's model was trained on.

        `has_files_of` tells whether `dataset` has any of the files that a saved source names.
        """
        fraction = getattr(self, split)
        remedy = f"give {split} files of its own"
        lost = self._lost(dataset)
        if lost and has_files_of(lost["train"]):
            raise DataError(
                f"{split} is a fraction of train, whose files are not those of the checkpoint's run. That "
                f"began with a release that chose rows by their number in all files ({lost['files']}), so "
                f"the rows that it held out cannot be found. Use those very files, or {remedy}."
            )
        matches, _ = self._matched(dataset)
        for reader, match in zip(dataset.readers, matches, strict=True):
            kept = getattr(match.record, split)
            if kept < fraction:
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

    def mark_rows(self, dataset: Dataset, columns: list[str], team: Team) -> list[Marks | None]:
        """Each file's `Marks`. Without a fraction, no row is held out that could move."""
        if not self._has_fractions:
            return [None] * len(dataset.readers)
        keys = [(_version(reader), *columns) for reader in dataset.readers]
        if not all(team.gather(self._marks.keys() >= set(keys))):
            mark = partial(marks_of, dataset, columns=columns)
            marks = team.map(mark, range(len(keys)), "Noting the held-out rows")
            self._marks.update(zip(keys, marks, strict=True))
        return [self._marks[key] for key in keys]

    def after_training(self, dataset: Dataset, marked_columns: list[str]) -> dict[str, Any]:
        """What to save once `dataset` has been trained on too."""
        matches, absent = self._matched(dataset)
        # Floats tell events apart best. Ids and labels may begin alike in every file.
        floats_first = sorted(dataset.in_use(), key=lambda leaf: leaf.kind != "float")
        names = [leaf.name for leaf in floats_first[:2]]
        unread = {
            file: (names, min(record.rows, _FIRST_ROWS))
            for file, (record, _) in enumerate(matches)
            if not record.first
        }
        first_rows = self._first_rows_of(dataset, unread)
        moved = self._moved_files(dataset)
        marks = self.mark_rows(dataset, marked_columns, Team(workers=_THREADS))

        records = []
        for file, (record, _) in enumerate(matches):
            if file in moved:  # Any of its rows may have been trained on.
                record = record._replace(val=0, test=0)
            else:
                record = record._replace(val=min(record.val, self.val), test=min(record.test, self.test))
            its_marks = marks[file]
            records.append(
                record._replace(
                    first=record.first or first_rows[file], marks=list(its_marks) if its_marks else None
                )
            )
        files = [list(record) for record in records + absent]
        return copy.deepcopy({"files": files, "lost": self._lost(dataset), "train": self._source})

    def _moved_files(self, dataset: Dataset) -> set[int]:
        """The files that have rows which were trained on, under other row numbers than they had then."""
        if not self._has_fractions:
            return set()
        key = tuple(map(_version, dataset.readers))
        if key not in self._moved:
            matches, absent = self._matched(dataset)
            # A saved record that was matched by a weak sign is among both.
            saved = {
                id(match.saved): (match.saved, file) for file, match in enumerate(matches) if match.saved
            }
            unmatched = [(record, None) for record in absent if id(record) not in saved]
            trained = [
                TrainedFile(Marks(*record.marks), record.rows, file)
                for record, file in [*saved.values(), *unmatched]
                if record.marks
            ]
            moved = moved_files(dataset, trained) if trained else set()
            self._moved[key] = moved | {
                file for file, match in enumerate(matches) if self._seems_moved(match)
            }
        return self._moved[key]

    def _seems_moved(self, match: _Match) -> bool:
        """What the records alone tell. That is all there is for a file of which no marks were saved."""
        record, saved = match
        if saved is None:
            return False
        if saved.content_id == record.content_id:
            # With `group_by`, the other files can change which events begin in this one.
            return record.rows != saved.rows
        if not saved.first:
            return False
        if record.first == saved.first:
            return record.rows < saved.rows
        is_in_its_place = (
            bool(record.name) and record.name == saved.name and self._source == self.saved.get("train")
        )
        return is_in_its_place and not saved.marks

    def _matched(self, dataset: Dataset) -> tuple[list[_Match], list[FileRecord]]:
        """A match for each file; and the saved records of files that are absent, or may hold other events."""
        matches = [_Match(FileRecord.of(reader), None) for reader in dataset.readers]
        saved = [FileRecord(*record) for record in self.saved["files"]] + self._numbered(dataset)
        unmatched = dict(enumerate(saved))
        doubtful: list[FileRecord] = []  # saved records whose key went to a file that may hold other events

        has_first_rows = False
        for sign in _SIGNS:
            if sign.needs_first_rows and not has_first_rows:
                self._add_first_rows(dataset, matches, unmatched.values())
                has_first_rows = True
            # Of several saved records with one sign, the first goes to the first file.
            by_sign: dict[Any, list[int]] = {}
            for number, record in reversed(unmatched.items()):
                by_sign.setdefault(sign.of(record), []).append(number)

            for file, (record, taken) in enumerate(matches):
                value = sign.of(record)
                if taken is None and value and by_sign.get(value):
                    old = unmatched.pop(by_sign[value].pop())
                    matches[file] = _Match(self._inheriting(dataset, file, record, old, sign), old)
                    if not sign.is_sure:
                        doubtful.append(old)
        return self._with_keys(dataset, matches), [*unmatched.values(), *doubtful]

    def _add_first_rows(self, dataset: Dataset, matches: list[_Match], saved: Iterable[FileRecord]) -> None:
        """Reads the first rows of the files with no match yet, as those of the `saved` files were read."""
        by_name = {record.name: _FirstRows(*record.first) for record in saved if record.first}
        if not by_name:
            return
        usual = max(by_name.values(), key=lambda first: first.num_rows)
        wanted = {}
        for file, match in enumerate(matches):
            if match.saved is None:
                like = by_name.get(match.record.name, usual)
                wanted[file] = (like.columns, like.num_rows)
        for file, first in self._first_rows_of(dataset, wanted).items():
            matches[file] = _Match(matches[file].record._replace(first=first), None)

    def _inheriting(
        self, dataset: Dataset, file: int, record: FileRecord, old: FileRecord, sign: _Sign
    ) -> FileRecord:
        """A file's record, with what it takes from the `old` one in which that `sign` has recognised it."""
        record = record._replace(key=old.key)
        if sign.is_sure:
            record = record._replace(val=old.val, test=old.test)
        if old.content_id == record.content_id:
            return record._replace(first=old.first)
        if old.first and not sign.needs_first_rows:
            columns, num_rows, _ = old.first
            return record._replace(first=self._first_rows_of(dataset, {file: (columns, num_rows)})[file])
        return record

    def _with_keys(self, dataset: Dataset, matches: list[_Match]) -> list[_Match]:
        """Gives a key to each file that has taken none from a checkpoint, if there are fractions."""
        if not self._has_fractions:
            return matches
        versions = list(map(_version, dataset.readers))
        keyless = [file for file, (record, _) in enumerate(matches) if record.key is None]
        new = [file for file in keyless if versions[file] not in self._new_keys]
        threads = _THREADS if len(new) > 1 else 0

        def key_of(file: int) -> HashKey:
            record = matches[file].record
            return new_key(dataset.readers[file], record.name, record.content_id)

        keys = with_progress(key_of, new, threads, None)
        self._new_keys.update(zip([versions[file] for file in new], keys, strict=True))
        for file in keyless:
            record, saved = matches[file]
            matches[file] = _Match(record._replace(key=self._new_keys[versions[file]]), saved)
        return matches

    def _first_rows_of(
        self, dataset: Dataset, wanted: Mapping[int, tuple[list[str], int]]
    ) -> dict[int, list[Any] | None]:
        """The first rows of some files, each for those columns and that number of rows. Each is read once."""
        keys = {file: (_version(dataset.readers[file]), repr(request)) for file, request in wanted.items()}
        unread = [file for file in wanted if keys[file] not in self._first_rows]
        threads = _THREADS if len(unread) > 1 else 0
        results = with_progress(
            lambda file: _read_first_rows(dataset, file, *wanted[file]), unread, threads, None
        )
        self._first_rows |= {keys[file]: first for file, first in zip(unread, results, strict=True)}
        return {file: self._first_rows[keys[file]] for file in wanted}

    def _numbered(self, dataset: Dataset) -> list[FileRecord]:
        """The records of an old state's files, if `dataset` has them."""
        numbered = self.saved.get("numbered")
        if not numbered:
            return []
        val, test = numbered["fractions"] or (self.val, self.test)
        records = []
        for file, first_row in numbered_files(numbered, dataset).items():
            key = [first_row, val, test] if val or test else None
            records.append(FileRecord.of(dataset.readers[file])._replace(key=key, val=val, test=test))
        return records

    def _lost(self, dataset: Dataset) -> dict[str, Any] | None:
        """What an old state says of files that were not found. Later checkpoints pass it on."""
        lost: dict[str, Any] | None = self.saved.get("lost")
        if lost:
            return lost
        return None if self._numbered(dataset) else self.saved.get("numbered")
