"""Sorts the keys of a table, which may be larger than memory, and finds the rows of a key.

An index is a NumPy array of *entries*, sorted by key and then by row. An entry has the fields `key`, `start`
and `stop`, and stands for one run of consecutive rows that have that key. Rows with the keys `9, 9, 7, 9`
give the entries `(7, 2, 3), (9, 0, 2), (9, 3, 4)`.

A large index is sorted in two passes. First, *pieces* of `PIECE_BYTES` are sorted and written to a scratch
file. Then the range of the keys is cut into *parts* of about that size, and each is collected from all the
pieces and sorted again.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaggraph._files.mapped import scratch_file
from jaggraph._formats.keys import KeyRuns
from jaggraph._hashing import scrambled
from jaggraph._offsets import Array, ranges

PIECE_BYTES = 8 << 20
_SAMPLES_PER_PIECE = 256  # keys, by which the range of all keys is cut into even parts
_HEADER_BYTES = 8  # of a stored index. They hold the NumPy type of its keys, such as `<i8`.


class Repeat(NamedTuple):
    """A key, and two rows that have it."""

    key: Any
    first_row: int
    second_row: int


class _WrittenPiece(NamedTuple):
    """Where a sorted piece lies in the scratch file. Pieces of text keys may differ in their width."""

    dtype: Any
    byte_offset: int
    length: int

    def entries(self, file: IO[bytes]) -> Array:
        """Maps the piece anew for each use, so that the pages that were read do not add up in memory."""
        return np.memmap(file, self.dtype, "r", self.byte_offset, self.length)

    def between(self, file: IO[bytes], start: int, stop: int) -> Array:
        file.seek(self.byte_offset + start * self.dtype.itemsize)
        return np.frombuffer(file.read((stop - start) * self.dtype.itemsize), self.dtype)


def sorted_entries(runs: Iterable[KeyRuns], folder: Path) -> Iterator[Array]:
    """Yields the index of `runs` in parts, which all have one dtype. All entries of a key are in one part.

    If there are more than `PIECE_BYTES` of entries, this uses a scratch file in `folder`.
    """
    pieces = _sorted_pieces(runs)
    first = next(pieces, None)
    if first is None:
        return
    second = next(pieces, None)
    if second is None:
        yield first
        return
    with scratch_file(folder) as file:
        yield from _merged_parts(chain([first, second], pieces), file)


def _sorted_pieces(runs: Iterable[KeyRuns]) -> Iterator[Array]:
    unsorted: list[Array] = []
    for keys, edges in runs:
        entries = np.empty(len(keys), _entry_dtype(keys.dtype))
        entries["key"] = keys
        entries["start"] = edges[:-1]
        entries["stop"] = edges[1:]
        unsorted.append(entries)
        if sum(block.nbytes for block in unsorted) >= PIECE_BYTES:
            yield _sorted_together(unsorted)
            unsorted = []
    if unsorted:
        yield _sorted_together(unsorted)


def _merged_parts(pieces: Iterable[Array], file: IO[bytes]) -> Iterator[Array]:
    """Writes sorted pieces to `file`, and then yields all their entries in order, a part at a time."""
    written: list[_WrittenPiece] = []
    samples = []
    for piece in pieces:
        samples.append(sample_of(piece["key"], piece_number=len(written)))
        written.append(_WrittenPiece(piece.dtype, file.tell(), len(piece)))
        file.write(piece.data)
    file.flush()

    bounds = part_bounds(samples)
    part_count = len(bounds) + 1

    # `cuts[p, i]` is the entry of piece `p` at which part `i` begins.
    cuts = np.zeros((len(written), part_count + 1), np.int64)
    for number, written_piece in enumerate(written):
        cuts[number, 1:-1] = written_piece.entries(file)["key"].searchsorted(bounds)
        cuts[number, -1] = written_piece.length

    for part in range(part_count):
        starts = cuts[:, part]
        stops = cuts[:, part + 1]
        contributors = np.flatnonzero(stops > starts).tolist()
        if contributors:
            blocks = [written[number].between(file, starts[number], stops[number]) for number in contributors]
            yield _sorted_together(blocks, bounds.dtype)


def sample_of(sorted_keys: Array, piece_number: int) -> Array:
    """Evenly spaced keys of a piece.

    Each piece starts at another key. If pieces are alike, their samples would otherwise all lie together.
    """
    stride = max(len(sorted_keys) // _SAMPLES_PER_PIECE, 1)
    first = int(scrambled(np.array([piece_number]))[0] % stride)
    return sorted_keys[first::stride].copy()  # A view would keep the whole piece in memory.


def part_bounds(samples: list[Array]) -> Array:
    """The lowest key of each part but the first, from the pieces' samples. Parts are as large as pieces."""
    sampled_keys = np.sort(np.concatenate(samples))
    samples_per_part = len(sampled_keys) // len(samples)
    return sampled_keys[samples_per_part::samples_per_part]


def _entry_dtype(key_dtype: Any) -> Any:
    return np.dtype([("key", key_dtype), ("start", np.int64), ("stop", np.int64)], align=True)


def _sorted_together(blocks: list[Array], key_dtype: Any = None) -> Array:
    """The entries of all `blocks`, sorted by key. Their keys get `key_dtype`, or the widest among them."""
    if key_dtype is None:
        key_dtype = np.result_type(*(block["key"].dtype for block in blocks))
    entries = np.concatenate(blocks, dtype=_entry_dtype(key_dtype))
    # A stable sort leaves the entries of a key in the order of their rows.
    return entries.take(stable_order(entries["key"]))


def stable_order(keys: Array) -> Array:
    """A stable `np.argsort`. Most integers are sorted sooner with their positions packed into them."""
    position_bits = len(keys).bit_length()
    if keys.dtype != np.int64 or not len(keys):
        return np.argsort(keys, kind="stable")
    lowest = int(keys.min())
    if (int(keys.max()) - lowest).bit_length() + position_bits > 63:
        return np.argsort(keys, kind="stable")
    packed = ((keys - lowest) << position_bits) | np.arange(len(keys))
    packed.sort()
    order: Array = packed & ((1 << position_bits) - 1)
    return order


def key_in_two_runs(entries: Array) -> Repeat | None:
    """The lowest key that comes back after other keys, with the first rows of two of its runs."""
    keys = entries["key"]
    repeated = np.flatnonzero(keys[1:] == keys[:-1])
    if len(repeated) == 0:
        return None
    index = repeated[0]
    return Repeat(keys[index], entries["start"][index], entries["start"][index + 1])


def key_in_two_rows(entries: Array) -> Repeat | None:
    """A key that two rows have, whether they are next to each other or not."""
    long_runs = np.flatnonzero(entries["stop"] - entries["start"] > 1)
    if len(long_runs) == 0:
        return key_in_two_runs(entries)
    index = long_runs[0]
    start = entries["start"][index]
    return Repeat(entries["key"][index], start, start + 1)


def one_for_each_key(entries: Array) -> Array:
    """The first entry of each key, made as long as all its runs together.

    In the module's example, that is `(7, 2, 3), (9, 0, 3)`.
    """
    keys = entries["key"]
    firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    merged: Array = entries.take(firsts)
    merged["stop"] = merged["start"] + np.add.reduceat(entries["stop"] - entries["start"], firsts)
    return merged


def first_rows(entries: Array, keys: Array) -> Array:
    """The first row of each of the sortable `keys`, all of which the index has."""
    order = stable_order(keys)  # NumPy searches several times as fast for keys that rise.
    rows = np.empty(len(keys), np.int64)
    rows[order] = entries["start"][entries["key"].searchsorted(keys[order].astype(entries["key"].dtype))]
    return rows


def write_entries(parts: Iterable[Array], file: IO[bytes]) -> None:
    """Writes the header and then the entries. There must be at least one part, which gives the type."""
    for number, part in enumerate(parts):
        if number == 0:
            file.write(part["key"].dtype.str.encode().ljust(_HEADER_BYTES))
        file.write(part.data)


def read_entries(content: Any) -> Array:
    """The index in the bytes that `write_entries` wrote, without a copy."""
    key_dtype = content[:_HEADER_BYTES].decode().strip()
    return np.frombuffer(content, _entry_dtype(key_dtype), offset=_HEADER_BYTES)


def find(entries: Array, keys: Array) -> tuple[Array, Array]:
    """How many rows each of the sortable `keys` has; and all those rows, one key after another.

    In the module's example, the keys `[9, 8, 7]` give the counts `[3, 0, 1]` and the rows `[0, 1, 3, 2]`.
    """
    if len(entries) == 0:
        return np.zeros(len(keys), np.int64), np.empty(0, np.int64)

    # To search for a text that is longer than theirs, NumPy would copy all the entries. So it is cut short.
    known_keys = entries["key"]
    sought = keys.astype(known_keys.dtype)

    # NumPy searches several times as fast for keys that rise.
    order = np.argsort(sought)
    rising = sought[order]
    first_entry = np.empty(len(keys), np.int64)
    end_entry = np.empty(len(keys), np.int64)
    first_entry[order] = known_keys.searchsorted(rising, "left")
    end_entry[order] = known_keys.searchsorted(rising, "right")

    # A key that was cut short is longer than all the known ones, and so matches none.
    runs_per_key = np.where(sought == keys, end_entry - first_entry, 0)
    runs = entries.take(ranges(first_entry, runs_per_key))
    run_lengths = runs["stop"] - runs["start"]
    key_of_run = np.arange(len(keys)).repeat(runs_per_key)
    rows_per_key = np.bincount(key_of_run, weights=run_lengths, minlength=len(keys)).astype(np.int64)
    return rows_per_key, ranges(runs["start"], run_lengths)
