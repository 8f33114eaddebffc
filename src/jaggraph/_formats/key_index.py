"""Sorts the keys of a table, which may be larger than memory, and finds the rows of a key.

An entry is a key, and the `start` and `stop` of a run of rows that have it.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaggraph._files.mapped import scratch_file
from jaggraph._formats.keys import Runs
from jaggraph._offsets import Array, ranges

PIECE_BYTES = 8 << 20
_SAMPLES = 256  # from each piece, to cut the keys into even parts


class Repeat(NamedTuple):
    """A key, and two rows that have it."""

    key: Any
    first: int
    second: int


def sorted_entries(runs: Iterable[Runs], folder: Path) -> Iterator[Array]:
    """All entries by key and then by row, in parts of one type. A key's entries are in one part.

    Many are sorted in pieces, which wait in `folder` to be merged.
    """
    pieces = _pieces(runs)
    first, second = next(pieces, None), next(pieces, None)
    if first is None or second is None:
        yield from () if first is None else [first]
        return
    with scratch_file(folder) as file:
        stored, samples = [], []
        for piece in chain([first, second], pieces):
            stored.append((piece.dtype, file.tell(), len(piece)))
            samples.append(piece["key"][:: max(len(piece) // _SAMPLES, 1)].copy())
            file.write(piece.data)
        file.flush()

        def part(number: int, start: int = 0, stop: int | None = None) -> Array:
            dtype, offset, count = stored[number]
            return np.memmap(file, dtype, "r", offset, count)[start:stop]

        keys = np.sort(np.concatenate(samples))
        bounds = keys[len(keys) // len(stored) :: len(keys) // len(stored)]
        cuts = np.array([[0, *part(n)["key"].searchsorted(bounds), stored[n][2]] for n in range(len(stored))])
        for starts, stops in zip(cuts.T[:-1], cuts.T[1:], strict=True):
            if len(held := np.flatnonzero(stops > starts)):
                yield _sorted([part(n, starts[n], stops[n]) for n in held.tolist()], keys.dtype)


def _pieces(runs: Iterable[Runs]) -> Iterator[Array]:
    held: list[Array] = []
    for keys, edges in runs:
        held.append(entries := np.empty(len(keys), _entry(keys.dtype)))
        entries["key"], entries["start"], entries["stop"] = keys, edges[:-1], edges[1:]
        if sum(each.nbytes for each in held) >= PIECE_BYTES:
            yield _sorted(held)
            held = []
    if held:
        yield _sorted(held)


def _entry(key: Any) -> Any:
    return np.dtype([("key", key), ("start", np.int64), ("stop", np.int64)], align=True)


def _sorted(parts: list[Array], key: Any = None) -> Array:
    dtype = _entry(key or np.result_type(*(each["key"].dtype for each in parts)))
    entries = np.concatenate(parts, dtype=dtype)
    return entries.take(np.argsort(entries["key"], kind="stable"))


def repeat_in(entries: Array, in_one_run: bool = False) -> Repeat | None:
    """A key that has two runs. With `in_one_run`, a run of two rows counts too."""
    for place in np.flatnonzero(entries["stop"] - entries["start"] > 1)[:1] if in_one_run else ():
        return Repeat(entries["key"][place], entries["start"][place], entries["start"][place] + 1)
    for place in np.flatnonzero(entries["key"][1:] == entries["key"][:-1])[:1]:
        return Repeat(entries["key"][place], *entries["start"][place : place + 2])
    return None


def write_entries(parts: Iterable[Array], file: IO[bytes]) -> None:
    """Writes the type of the key in 8 bytes, and then the entries, of which there are some."""
    for number, part in enumerate(parts):
        file.write(b"" if number else part["key"].dtype.str.encode().ljust(8))
        file.write(part.data)


def read_entries(content: Any) -> Array:
    return np.frombuffer(content, _entry(content[:8].decode().strip()), offset=8)


def find(entries: Array, keys: Array) -> tuple[Array, Array]:
    """How many rows each of `keys` has, and those rows, one key after another."""
    if not len(entries):
        return np.zeros(len(keys), np.int64), np.empty(0, np.int64)
    # With a longer text than its own, NumPy would copy all the entries.
    known, cut = entries["key"], keys.astype(entries["key"].dtype)
    # NumPy searches several times as fast for keys that rise.
    order, (low, high) = np.argsort(cut), np.empty((2, len(cut)), np.int64)
    low[order], high[order] = (known.searchsorted(cut[order], side) for side in ("left", "right"))
    runs = np.where(cut == keys, high - low, 0)
    found = entries.take(ranges(low, runs))
    sizes = found["stop"] - found["start"]
    counts = np.bincount(np.arange(len(keys)).repeat(runs), sizes, len(keys)).astype(np.int64)
    return counts, ranges(found["start"], sizes)
