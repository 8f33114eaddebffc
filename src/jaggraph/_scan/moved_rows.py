"""Finds the files in which the rows that a model was trained on have come to other row numbers.

A row's split comes from its number in its file. So in such a file, a fraction would hold out other rows than
it did in training.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaggraph._hashing import Integers
from jaggraph._scan.row_hashes import Marks, marks_of, row_hashes
from jaggraph._sources.dataset import Dataset
from jaggraph._workers import with_progress

_THREADS = 4


class Trained(NamedTuple):
    """A file that was trained on. `file` is the number of the file that now has its lots, if one has."""

    marks: Marks
    rows: int
    file: int | None


def moved_files(dataset: Dataset, trained: Sequence[Trained]) -> set[int]:
    """Files that are as they were cost nothing, once their marks are in the index."""
    own = {each.file: each for each in trained if each.file is not None}
    by_columns: dict[tuple[str, ...], list[Trained]] = {}
    for each in trained:
        by_columns.setdefault(tuple(each.marks.columns), []).append(each)

    def is_unchanged(file: int) -> bool:
        return file in own and marks_of(dataset, file, own[file].marks.columns) == own[file].marks

    files = range(len(dataset.readers))
    unchanged = list(with_progress(is_unchanged, files, _THREADS, "Checking the held-out rows"))
    changed = [file for file in files if not unchanged[file]]
    moved: set[int] = set()
    for columns, alike in by_columns.items():
        moved |= _moved_among(dataset, changed, columns, alike)
    return moved


def _moved_among(
    dataset: Dataset, files: list[int], columns: Sequence[str], trained: list[Trained]
) -> set[int]:
    own = {each.file: each for each in trained}
    samples = np.array([value for each in trained for _, value in each.marks.samples], np.int64)
    moved: set[int] = set()
    places: dict[int, list[tuple[int, int]]] = {}  # for the hash of a sample, each file and row that has it
    for file in files:
        if (hashes := row_hashes(dataset, file, columns)) is None:
            continue
        if file in own and _is_reordered(own[file], hashes):
            moved.add(file)
        for row in np.flatnonzero(np.isin(hashes, samples)).tolist():
            places.setdefault(int(hashes[row]), []).append((file, row))
    for each in trained:
        moved |= _with_moved_samples(each, places)
    return moved


def _is_reordered(trained: Trained, hashes: Integers) -> bool:
    """Whether the file begins with the same rows as it did, in another order."""
    now = Marks.of(trained.marks.columns, hashes[: trained.rows])
    return now.in_any_order == trained.marks.in_any_order and now.in_order != trained.marks.in_order


def _with_moved_samples(trained: Trained, places: Mapping[int, list[tuple[int, int]]]) -> set[int]:
    found = [(row, places[value]) for row, value in trained.marks.samples if value in places]
    # Other events may be like one or two of the samples by chance, but not like half of them.
    if 2 * len(found) < len(trained.marks.samples):
        return set()
    return {file for row, now in found if (trained.file, row) not in now for file, _ in now}
