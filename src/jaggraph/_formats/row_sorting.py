"""Sorts Arrow batches that may together be larger than memory, by their first column.

As in `key_index`, *pieces* of `PIECE_BYTES` are sorted and written to a scratch file. Then the range of the
numbers is cut into *parts* of about that size, and each is collected from all the pieces.
"""

import mmap
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from jaggraph._files.mapped import release, scratch_file
from jaggraph._formats.key_index import part_bounds, sample_of, stable_order

PIECE_BYTES = 16 << 20


def sorted_rows(batches: Iterable[Any], folder: Path) -> Iterator[Any]:
    """The same rows, sorted by the first column, which is int64. Rows with equal numbers keep their order.

    If there are more than `PIECE_BYTES` of them, this uses a scratch file in `folder`.
    """
    pieces = _sorted_pieces(batches)
    first_two = list(islice(pieces, 2))
    if len(first_two) < 2:
        yield from first_two
        return
    with scratch_file(folder) as file:
        samples = _write(chain(iter(first_two), pieces), first_two[0].schema, file)
        del first_two
        yield from _merged_parts(file, samples)


def _sorted_pieces(batches: Iterable[Any]) -> Iterator[Any]:
    unsorted = []
    size = 0
    for batch in batches:
        unsorted.append(batch)
        size += batch.nbytes
        if size >= PIECE_BYTES:
            yield _sorted_together(unsorted)
            unsorted = []
            size = 0
    if unsorted:
        yield _sorted_together(unsorted)


def _sorted_together(batches: list[Any]) -> Any:
    rows = pa.concat_batches(batches)
    return rows.take(stable_order(rows[0].to_numpy()))


def _write(pieces: Iterable[Any], schema: Any, file: IO[bytes]) -> list[Any]:
    """Writes the pieces, and returns a sample of each one's numbers."""
    samples: list[Any] = []
    with pa.ipc.new_file(file, schema) as writer:
        for piece in pieces:
            samples.append(sample_of(piece[0].to_numpy(), piece_number=len(samples)))
            writer.write_batch(piece)
    file.flush()
    return samples


def _merged_parts(file: IO[bytes], samples: list[Any]) -> Iterator[Any]:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    reader = pa.ipc.open_file(pa.py_buffer(mapping))
    pieces = [reader.get_batch(number) for number in range(len(samples))]

    # `cuts[p, i]` is the row of piece `p` at which part `i` begins.
    bounds = part_bounds(samples)
    cuts = np.zeros((len(pieces), len(bounds) + 2), np.int64)
    for number, piece in enumerate(pieces):
        cuts[number, 1:-1] = piece[0].to_numpy().searchsorted(bounds)
        cuts[number, -1] = len(piece)
        release(mapping)

    for starts, stops in zip(cuts.T[:-1], cuts.T[1:], strict=True):
        slices = []
        for number in np.flatnonzero(stops > starts).tolist():
            # The system maps megabytes around what is touched, so each slice is copied and let go at once.
            slices.append(pieces[number].take(np.arange(starts[number], stops[number])))
            release(mapping)
        if slices:
            yield _sorted_together(slices)
