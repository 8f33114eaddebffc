"""Recognises a file's events by a few of their values, and finds the files in which they have moved.

A row's split comes from its number in its file. So if the rows that a model was trained on have come to other
numbers, a fraction would hold out other rows than it did in training.
"""

from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import awkward as ak
import numpy as np

from jaggraph._dataset.columns import column_of
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import FileReader, Reader, check_unchanged
from jaggraph._dataset.schema import Leaf
from jaggraph._errors import DataError, Unusable
from jaggraph._expressions.arithmetic import hashed
from jaggraph._expressions.buffers import values_of
from jaggraph._expressions.terms import Path
from jaggraph._files import store
from jaggraph._hashing import Integers, digest, scrambled
from jaggraph._workers import with_progress

_SAMPLES = 8
_OPENING_ROWS = 16
_OPENING_COLUMNS = 4  # of floats, and as many of other kinds
_KINDS = ("float", "int", "text", "time", "bool")  # from those that tell events apart best


class Marks(NamedTuple):
    """What a checkpoint keeps of a file, to see later whether its rows have moved.

    Attributes:
        columns: The names of the columns that the rows' hashes are of.
        in_any_order: The sum of the hashes.
        in_order: A checksum of the hashes that changes with their order.
        samples: The number and the hash of a few rows, record of which no other row is like.
    """

    columns: list[str]
    in_any_order: int
    in_order: int
    samples: list[list[int]]

    @classmethod
    def of(cls, columns: Sequence[str], hashes: Integers) -> "Marks":
        _, first_rows, counts = np.unique(hashes, return_index=True, return_counts=True)
        unique_rows = np.sort(first_rows[counts == 1])
        chosen = np.linspace(0, len(unique_rows) - 1, min(len(unique_rows), _SAMPLES)).astype(int)
        samples = [[int(row), int(hashes[row])] for row in unique_rows[chosen]]
        in_order = scrambled(hashes + np.arange(len(hashes))).sum()
        return cls(list(columns), int(hashes.sum()), int(in_order), samples)


def columns_to_mark(dataset: Dataset, paths: Collection[Path]) -> list[str]:
    """Of the columns in use, a few that are quick to read and that tell events apart."""
    leaves = [dataset.common(path) for path in paths if dataset.has(path) and not dataset.is_partial(path)]
    leaves = [leaf for leaf in leaves if leaf.kind in _KINDS and leaf.index >= 0]
    leaves.sort(key=lambda leaf: (_KINDS.index(leaf.kind), leaf.name))
    chosen = [leaf for leaf in leaves if not leaf.shape][:2]
    if not any(leaf.kind == "float" for leaf in chosen):
        chosen += [leaf for leaf in leaves if leaf.shape][:1]
    return [leaf.name for leaf in chosen]


def marks_of(dataset: Dataset, file: int, columns: Sequence[str]) -> Marks | None:
    """The file is read once for record of its versions. `None` if it lacks those columns."""

    def compute() -> Marks | None:
        hashes = row_hashes(dataset, file, columns)
        return None if hashes is None else Marks.of(columns, hashes)

    version_id = dataset.readers[file].version_id
    key = digest(["marks", version_id, list(columns)]) if version_id else None
    marks = store.remembered(key, compute)
    return None if marks is None else Marks(*marks)


def row_hashes(dataset: Dataset, file: int, columns: Sequence[str]) -> Integers | None:
    """A hash of those columns in record row of a file; `None` if it lacks one, or they cannot be read."""
    hashes = None
    with _unless_unreadable(dataset.readers[file]):
        if leaves := leaves_named(dataset, file, columns):
            hashes = np.concatenate([np.empty(0, np.int64), *_chunks_of_hashes(dataset, file, leaves)])
    return hashes


def leaves_named(dataset: Dataset, file: int, names: Sequence[str]) -> list[Leaf]:
    """Those columns of a file; or none, if it lacks one of them."""
    leaves = [dataset.locate(dataset.readers[file], (name,)) for name in names]
    return [leaf for leaf in leaves if leaf is not None] if all(leaves) else []


def opening_of(reader: FileReader) -> str:
    """A checksum of a file's first rows, whatever the settings.

    Users' held-out rows depend on this, so it must never change.
    """
    if reader.opening is not None:
        return reader.opening

    def compute() -> str:
        leaves = sorted(reader.schema.leaves, key=lambda leaf: leaf.name)
        floats = [leaf for leaf in leaves if leaf.kind == "float"][:_OPENING_COLUMNS]
        others = [leaf for leaf in leaves if leaf.kind in _KINDS[1:]][:_OPENING_COLUMNS]
        hashes: list[int] = []
        chunks = _chunks_of_hashes(Dataset(reader.name, {None: [reader]}), 0, floats + others, _OPENING_ROWS)
        with _unless_unreadable(reader), closing(chunks):
            for chunk in chunks:
                hashes += chunk.tolist()
                if len(hashes) >= _OPENING_ROWS:
                    break
        return digest(hashes[:_OPENING_ROWS])

    key = digest(["opening", reader.version_id]) if reader.version_id else None
    return store.remembered(key, compute)


@contextmanager
def _unless_unreadable(reader: Reader) -> Iterator[None]:
    """Passes over a column that can never be read. A file that is out of reach just now is an error."""
    try:
        yield
    except (DataError, Unusable):
        check_unchanged(reader, set())


def _chunks_of_hashes(
    dataset: Dataset, file: int, leaves: Sequence[Leaf], rows: int | None = None
) -> Generator[Integers, None, None]:
    paths = [leaf.path for leaf in leaves]
    for number in dataset.row_groups(file):
        for stored in dataset.read(number, paths, rows or int(dataset.chunk_rows(paths, number))):
            hashes = np.zeros(len(stored), np.int64)
            for leaf in leaves:
                for numbers in _telling_numbers(ak.Array(column_of(stored, leaf, leaf))):
                    hashes = scrambled(hashes + numbers)
            yield hashes


def _telling_numbers(column: ak.Array) -> Iterator[Integers]:
    """Of a list, its length and its first value. Floats are rounded, so that their type does not count."""
    while column.ndim > 1:
        yield ak.to_numpy(ak.fill_none(ak.num(column), 0))
        column = ak.firsts(column)
    data = values_of(column).data
    if data.dtype.kind == "f":
        with np.errstate(over="ignore"):
            data = np.nan_to_num(data.astype(np.float32)).view(np.int32)
    yield hashed(data)


_THREADS = 4


class TrainedFile(NamedTuple):
    """A file that was trained on. `file` is the number of the file that now has its key, if one has."""

    marks: Marks
    rows: int
    file: int | None


def moved_files(dataset: Dataset, trained: Sequence[TrainedFile]) -> set[int]:
    """Files that are as they were cost nothing, once their marks are in the index."""
    trained_as = {record.file: record for record in trained if record.file is not None}
    by_columns: dict[tuple[str, ...], list[TrainedFile]] = {}
    for record in trained:
        by_columns.setdefault(tuple(record.marks.columns), []).append(record)

    def is_unchanged(file: int) -> bool:
        return (
            file in trained_as
            and marks_of(dataset, file, trained_as[file].marks.columns) == trained_as[file].marks
        )

    files = range(len(dataset.readers))
    unchanged = list(with_progress(is_unchanged, files, _THREADS, "Checking the held-out rows"))
    changed = [file for file in files if not unchanged[file]]
    moved: set[int] = set()
    for columns, alike in by_columns.items():
        moved |= _moved_among(dataset, changed, columns, alike)
    return moved


def _moved_among(
    dataset: Dataset, files: list[int], columns: Sequence[str], trained: list[TrainedFile]
) -> set[int]:
    trained_as = {record.file: record for record in trained}
    samples = np.array([value for record in trained for _, value in record.marks.samples], np.int64)
    moved: set[int] = set()
    places: dict[int, list[tuple[int, int]]] = {}  # for the hash of a sample, record file and row that has it
    for file in files:
        if (hashes := row_hashes(dataset, file, columns)) is None:
            continue
        if file in trained_as and _is_reordered(trained_as[file], hashes):
            moved.add(file)
        for row in np.flatnonzero(np.isin(hashes, samples)).tolist():
            places.setdefault(int(hashes[row]), []).append((file, row))
    for record in trained:
        moved |= _with_moved_samples(record, places)
    return moved


def _is_reordered(trained: TrainedFile, hashes: Integers) -> bool:
    """Whether the file begins with the same rows as it did, in another order."""
    now = Marks.of(trained.marks.columns, hashes[: trained.rows])
    return now.in_any_order == trained.marks.in_any_order and now.in_order != trained.marks.in_order


def _with_moved_samples(trained: TrainedFile, places: Mapping[int, list[tuple[int, int]]]) -> set[int]:
    recognised = [(row, places[value]) for row, value in trained.marks.samples if value in places]
    # Other events may be like one or two of the samples by chance, but not like half of them.
    if 2 * len(recognised) < len(trained.marks.samples):
        return set()
    return {file for row, now in recognised if (trained.file, row) not in now for file, _ in now}
