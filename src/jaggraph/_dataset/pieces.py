"""Joins the rows that were read from many row groups, so that they are prepared in one go.

Preparing a chunk costs some milliseconds of Python, however few rows it has. A shuffle reads a few rows from
each of many files, so those pieces are joined first, while they are still Arrow.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jaggraph._dataset.dataset import Dataset, chunk_bytes
from jaggraph._dataset.memory import MemoryReader
from jaggraph._dataset.row_groups import Rows
from jaggraph._expressions.terms import Path
from jaggraph._offsets import Array, ranges


class Piece(NamedTuple):
    """Consecutive rows of one row group.

    Attributes:
        first: The `entry` of the first row.
        stored: The rows as their reader gave them: an Arrow batch, or a slice of an array in memory.
    """

    row_group: int
    first: int
    stored: Any


def read_pieces(
    dataset: Dataset, number: int, paths: Collection[Path], rows: Rows, as_records: bool = False
) -> Iterator[Piece]:
    """Those columns of row group `number`, `rows` at a time. `as_records` is as for `Dataset.read`."""
    first = int(dataset.first[number])
    for stored in dataset.read(number, paths, rows, as_records):
        yield Piece(number, first, stored)
        first += len(stored)


def joinable(
    dataset: Dataset, pieces: Iterable[Piece], paths: Collection[Path], chunk_share: float
) -> Iterator[list[Piece]]:
    """Collects pieces into lists that each make that share of a chunk. In a list, the entries rise."""
    sizes = dataset.sizes(paths)
    most_bytes = chunk_bytes(len(paths)) * chunk_share
    collected: list[Piece] = []
    collected_bytes = 0
    for piece in pieces:
        size = int(sizes[piece.row_group]) * len(piece.stored) // int(dataset.rows[piece.row_group])
        if collected and collected_bytes + size > most_bytes:
            yield from _alike(dataset, collected, paths)
            collected = []
            collected_bytes = 0
        collected.append(piece)
        collected_bytes += size
    yield from _alike(dataset, collected, paths)


def _alike(dataset: Dataset, pieces: list[Piece], paths: Collection[Path]) -> Iterator[list[Piece]]:
    """The pieces in file order, divided wherever the files store those columns in other ways."""

    def form(piece: Piece) -> tuple[Any, ...]:
        reader = dataset.reader(piece.row_group)
        if isinstance(reader, MemoryReader):
            return (reader,)
        return dataset.leaves_of(reader, paths), reader.base.schema.struct_names, piece.stored.schema

    pieces.sort(key=lambda piece: piece.first)
    for _, alike in groupby(pieces, form):
        yield list(alike)


def join(dataset: Dataset, pieces: Sequence[Piece]) -> tuple[Any, Array]:
    """The rows of a list from `joinable` as one, and the `entry` of each."""
    counts = np.array([len(piece.stored) for piece in pieces])
    entries = ranges(np.array([piece.first for piece in pieces]), counts)
    first = pieces[0]
    if len(pieces) == 1:
        return first.stored, entries

    reader = dataset.reader(first.row_group)
    if isinstance(reader, MemoryReader):
        rows = entries - dataset.file_start[dataset.file[first.row_group]]
        return reader.rows_at(rows), entries
    return pa.concat_batches([piece.stored for piece in pieces]), entries
