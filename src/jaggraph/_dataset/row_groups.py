"""Row groups and even batches for formats that store rows in blocks: baskets, clusters or HDF5 chunks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._dataset.schema import is_named
from jaggraph._offsets import Array

# Saved loader states depend on the row groups, and so on these four numbers.
GROUP_ROWS = 10_000
GROUP_BYTES = 64 << 20
_GROUPS_IN_MEMORY = 64
_FEWEST_ROWS_IN_MEMORY = 1024

READ_BYTES = 1 << 20


@dataclass
class VaryingRows:
    """The most rows of the `next` batch. Whoever reads may change that number between two batches.

    A shuffle reads like that, a few rows at a time from each of `open_at_once` row groups.
    """

    open_at_once: int
    next: int = 1


Rows = int | VaryingRows


def next_rows(rows: Rows) -> int:
    return rows.next if isinstance(rows, VaryingRows) else rows


def stretches(total: int, rows: Rows) -> Iterator[tuple[int, int]]:
    """The start and stop of each batch of a row group that has `total` rows."""
    start = 0
    while start < total:
        stop = min(start + next_rows(rows), total)
        yield start, stop
        start = stop


def group_rows(row_bytes: float) -> int:
    """The fewest rows that make a row group, if a row of the file takes `row_bytes`."""
    return int(np.clip(GROUP_BYTES // max(row_bytes, 1), 1, GROUP_ROWS))


def in_memory_edges(total: int) -> Array:
    """Where the row groups of a table in memory begin, and where the last one ends."""
    rows = max(_FEWEST_ROWS_IN_MEMORY, total // _GROUPS_IN_MEMORY)
    return np.array([*range(0, total, rows), total], np.int64)


def common_length(lengths: dict[str, int], wanted: frozenset[str] | None) -> int:
    """The commonest length among the wanted columns, or else among all. In a tie, the longer wins."""
    voters = list(lengths)
    if wanted is not None:
        # If `id` is a dataset, that name does not also mean the datasets that begin with it, like `id.seq`.
        group_names = wanted - lengths.keys()
        wanted_columns = [name for name in lengths if name in wanted or is_named(name, group_names)]
        if wanted_columns:
            voters = wanted_columns
    votes = Counter(lengths[name] for name in voters)
    return max(votes, key=lambda length: (votes[length], length), default=0)


def other_lengths(lengths: Mapping[str, int], rows: int) -> dict[str, str]:
    """Why each column that does not have the `common_length` cannot be read."""
    return {
        name: f"it has {length:,} rows where the other columns have {rows:,}"
        for name, length in lengths.items()
        if length != rows
    }


def merged(edges: Array, fewest: int) -> Array:
    """Some of the sorted `edges`, the first and last among them, that lie at least `fewest` rows apart.

    Only the last two may be closer. `[0, 4, 8, 12, 14]` with `fewest=7` gives `[0, 8, 14]`.
    """
    kept = [0]
    while edges[kept[-1]] < edges[-1]:
        next_edge = int(edges.searchsorted(edges[kept[-1]] + fewest))
        kept.append(min(next_edge, len(edges) - 1))
    return edges[kept]


def sliced(blocks: Iterable[Any], rows: Rows) -> Iterator[Any]:
    """The same Arrow batches, cut so that none has more than `rows` rows."""
    for block in blocks:
        for start, stop in stretches(len(block), rows):
            yield block.slice(start, stop - start)
        del block  # or it would stay in memory while the next is decoded


def rechunked(blocks: Iterable[Any], rows: Rows) -> Iterator[Any]:
    """The same Arrow batches, cut and joined so that all but the last have `rows` rows."""
    pieces: list[Any] = []  # of the batch that is being filled
    lacking = 0  # the rows that the batch still needs
    for block in blocks:
        start = 0
        while start < len(block):
            if not lacking:
                lacking = next_rows(rows)
            taken = min(lacking, len(block) - start)
            pieces.append(block.slice(start, taken))
            start += taken
            lacking -= taken
            if not lacking:
                yield _joined(pieces)
        del block  # or it would stay in memory while the next is decoded
    if pieces:
        yield _joined(pieces)


def side_by_side(streams: Iterable[Iterable[Any]], rows: Rows) -> Iterator[Any]:
    """Batches of `rows` rows, from streams of batches that each have other columns and their own lengths."""
    even_streams = [rechunked(blocks, rows) for blocks in streams]
    for batches in zip(*even_streams, strict=True):
        yield pa.RecordBatch.from_pydict(
            {name: batch[name] for batch in batches for name in batch.schema.names}
        )


def _joined(pieces: list[Any]) -> Any:
    """Empties `pieces` into one batch."""
    whole = pieces[0] if len(pieces) == 1 else pa.concat_batches(pieces)
    pieces.clear()
    return whole
