"""The rows that a fraction for `val` or `test` takes out of `train`.

Each row has a lot: a number from 0 to 1 that comes from its row number and from its file's name, without any
folder. `val` takes the lowest lots and `test` the highest. So no row moves when a file is added, when the
source is spelled in another way, or when the other fraction changes.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from jaggraph._dataset.reader import FileReader, Reader
from jaggraph._hashing import digest, scrambled
from jaggraph._offsets import Array
from jaggraph._splits.row_hashes import opening_of
from jaggraph._state import numbered_split

_LOTS = 1 << 53  # Lots are whole numbers below this, so that no rounding can move one.
_FEW_ROWS = 64
_MANY_ROWS = 10_000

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


def new_key(reader: Reader, path: str, contents: str) -> Key:
    """The key of a file that no checkpoint knows. `contents` is a checksum of it.

    Many small files may share a name. With the same lots, a small fraction could miss every one of them, so
    what they hold counts too.
    """
    name = path.rpartition("/")[2]
    rows = int(reader.rows.sum())
    if rows < _FEW_ROWS:
        # By chance, a fraction of a few rows would often be none, so their lots are evenly spaced.
        return [name and f"{name} {contents}", rows]
    if rows < _MANY_ROWS and isinstance(reader.base, FileReader):
        # The first rows stay as they are when the file grows or is compressed in another way.
        return [f"{name} {opening_of(reader.base)}", 0]
    return [name, 0]
