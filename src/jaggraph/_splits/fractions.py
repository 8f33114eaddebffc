"""The rows that a fraction for `val` or `test` takes out of `train`.

Each row has a split hash: a number from 0 to 1 that comes from its row number and from its file's name,
without any folder. `val` takes the lowest hashes and `test` the highest. So no row moves when a file is
added, when the source is spelled in another way, or when the other fraction changes.
"""

import re
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import FileReader, Reader, describe_files
from jaggraph._hashing import digest, scrambled
from jaggraph._offsets import Array, ceil_div
from jaggraph._splits.row_hashes import opening_of

_HASHES = 1 << 53  # Split hashes are whole numbers below this, so that no rounding can move one.
_FEW_ROWS = 64
_MANY_ROWS = 10_000
_COUNTED_AT_ONCE = 1 << 15
_ORDER_OF_SPLITS = ("val", "train", "test")  # from the lowest hashes to the highest

# What a file's hashes come from. Checkpoints store it. It is a name, and how many rows have evenly spaced
# hashes. For a run of release 0.1 or 0.2, it is the number of the file's first row and the two fractions.
HashKey = list[Any]


@dataclass(frozen=True)
class SplitRows:
    """One split's rows. `starts` has the `entry` of each file's first row, and `keys` each file's key."""

    split: str
    val: float
    test: float
    starts: tuple[int, ...]
    keys: tuple[HashKey, ...]

    def chosen(self, entries: Array) -> Array:
        """Which of the rows with those rising numbers are the split's."""
        hashes = np.empty(len(entries), np.int64)
        done = 0
        while done < len(entries):
            file = bisect_right(self.starts, entries[done]) - 1
            is_last_file = file + 1 == len(self.starts)
            stop = len(entries) if is_last_file else int(entries.searchsorted(self.starts[file + 1]))
            hashes[done:stop] = _split_hashes(self.keys[file], entries[done:stop] - self.starts[file])
            done = stop
        edges = _edges(self.val, self.test)
        number = _ORDER_OF_SPLITS.index(self.split)
        chosen: Array = (edges[number] <= hashes) & (hashes < edges[number + 1])
        return chosen

    def count(self, start: int, stop: int) -> int:
        """How many of the rows from `start` to `stop` are the split's."""
        parts = pairwise([*range(start, stop, _COUNTED_AT_ONCE), stop])
        return sum(int(self.chosen(np.arange(low, high)).sum()) for low, high in parts)


def _edges(val: float, test: float) -> Array:
    """Where the hashes of val, train and test begin, and where those of test end."""
    return np.array([0, int(val * _HASHES), _HASHES - int(test * _HASHES), _HASHES])


def _split_hashes(key: HashKey, rows: Array) -> Array:
    """The hashes of some rows of a file. Users' held-out rows depend on this, so it must never change."""
    if not isinstance(key[0], str):
        return _numbered_hashes(rows, *key)
    name, num_spaced = key
    salt = int(digest([name])[:15], 16)
    hashes = scrambled(rows + salt) & (_HASHES - 1)
    if num_spaced:
        step = _HASHES // num_spaced
        ranks = scrambled(np.arange(num_spaced) + salt).argsort()
        is_spaced = rows < num_spaced
        hashes[is_spaced] = ranks[rows[is_spaced]] * step + salt % step
    return hashes


def new_key(reader: Reader, path: str, content_id: str) -> HashKey:
    """The key of a file that no checkpoint knows. An array has the empty `path`.

    Many small files may share a name. With the same hashes, a small fraction could miss every one of them, so
    what they hold counts too.
    """
    name = path.rpartition("/")[2]
    rows = int(reader.rows.sum())
    if rows < _FEW_ROWS:
        # By chance, a fraction of a few rows would often be none, so their hashes are evenly spaced.
        return [f"{name} {content_id}" if name else "", rows]
    if rows < _MANY_ROWS and isinstance(reader.base, FileReader):
        # The first rows stay as they are when the file grows or is compressed in another way.
        return [f"{name} {opening_of(reader.base)}", 0]
    return [name, 0]


# Releases 0.1 and 0.2 chose rows by their number among all files. A run that began then keeps its rows.


def numbered_files(numbered: Mapping[str, Any], dataset: Dataset) -> dict[int, int]:
    """The files of `dataset` that an old run had, each with the number that its first row had then.

    The state has only a checksum of them all. So this finds them if they still follow one another, whatever
    was added before and after, and whatever the order of the named groups. Otherwise it finds none.
    """
    if numbered["train"] == [] and [reader.reads_array for reader in dataset.readers] == [True]:
        return {0: 0}  # Nothing tells whether an array is the old one with more rows.

    # The files go in the old order of their groups, and those of other groups last.
    old_groups = numbered["groups"]
    group_of_file = []
    for number in dataset.file_group:
        name = dataset.names[number]
        group_of_file.append(old_groups.index(name) if name in old_groups else len(old_groups) + number)
    files = sorted(range(len(group_of_file)), key=lambda file: group_of_file[file])

    description = numbered["files"]
    count = int(re.findall(r"in (\d+) file", description)[0]) if description else len(files)
    for first in range(len(files) - count + 1):
        run = files[first : first + count]
        readers = [dataset.readers[file] for file in run]
        groups = [group_of_file[file] for file in run]
        # Groups whose names the state does not know are counted from the first of them.
        groups = [group if group < len(old_groups) else group - groups[0] for group in groups]
        if description in (None, describe_files(readers, groups)):
            first_rows = accumulate((int(reader.rows.sum()) for reader in readers), initial=0)
            return dict(zip(run, first_rows, strict=False))
    return {}


def _numbered_hashes(rows: Array, first_row: int, val: float, test: float) -> Array:
    """Hashes that leave each row in the split in which an old run had it."""
    entries = rows + first_row
    # `val` took one row out of every run of `1 / val` rows, and `test` did the same among the rest.
    val_before = _taken_below(entries, val, 0)
    val_after = _taken_below(entries + 1, val, 0)
    test_of_rest = test / (1 - val)
    test_before = _taken_below(entries - val_before, test_of_rest, 1 << 62)
    test_after = _taken_below(entries + 1 - val_after, test_of_rest, 1 << 62)
    split = np.select([val_after > val_before, test_after > test_before], [0, 2], default=1)

    edges = _edges(val, test)
    hashes: Array = edges[split] + scrambled(entries) % np.diff(edges)[split]
    return hashes


def _taken_below(rows: Array, fraction: float, salt: int) -> Array:
    """How many rows the fraction took below each of `rows`: one of each earlier run, and maybe of its own."""
    if not fraction:
        return np.zeros_like(rows)
    taken, among = Fraction(fraction).limit_denominator(1_000_000).as_integer_ratio()
    run = rows * taken // among
    start = ceil_div(run * among, taken)
    stop = ceil_div((run + 1) * among, taken)
    chosen = start + scrambled(run + salt) % (stop - start)
    counts: Array = run + (chosen < rows)
    return counts
