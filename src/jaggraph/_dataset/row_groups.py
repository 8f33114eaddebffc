"""Row groups and even batches for formats that store rows in blocks: baskets, clusters or HDF5 chunks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._offsets import Array

# Saved loader states depend on the row groups, and so on these two numbers.
GROUP_ROWS = 10_000
GROUP_BYTES = 64 << 20
READ_BYTES = 1 << 20

# The rows of every batch; or a function that gives those of the next batch, from the rows before it.
Rows = int | Callable[[int], int]


def next_rows(rows: Rows, before: int) -> int:
    return rows(before) if callable(rows) else rows


def stretches(total: int, rows: Rows) -> Iterator[tuple[int, int]]:
    """The start and stop of each batch of a row group."""
    stop = 0
    while stop < total:
        start, stop = stop, min(stop + next_rows(rows, stop), total)
        yield start, stop


def group_rows(row_bytes: float) -> int:
    """The fewest rows that make a row group, if a row of the file takes `row_bytes`."""
    return int(np.clip(GROUP_BYTES // max(row_bytes, 1), 1, GROUP_ROWS))


def merged(edges: Array, fewest: int) -> Array:
    """Some of the sorted `edges`, the first and last among them, that lie at least `fewest` rows apart.

    Only the last two may be closer.
    """
    kept = [0]
    while edges[kept[-1]] < edges[-1]:
        kept.append(min(int(edges.searchsorted(edges[kept[-1]] + fewest)), len(edges) - 1))
    return edges[kept]


def rechunked(blocks: Iterable[Any], rows: Rows) -> Iterator[Any]:
    """The same Arrow batches, cut and joined so that all but the last have `rows` rows."""
    held: list[Any] = []
    before = lacking = 0
    for block in blocks:
        start = 0
        while start < len(block):
            lacking = lacking or next_rows(rows, before)
            held.append(block.slice(start, lacking))
            taken = len(held[-1])
            start, before, lacking = start + taken, before + taken, lacking - taken
            if not lacking:
                yield _joined(held)
        del block  # or it would stay in memory while the next is decoded
    if held:
        yield _joined(held)


def side_by_side(streams: Iterable[Iterable[Any]], rows: Rows) -> Iterator[Any]:
    """Batches of `rows` rows, from streams of batches that each have other columns and their own lengths."""
    for batches in zip(*(rechunked(blocks, rows) for blocks in streams), strict=True):
        yield pa.RecordBatch.from_pydict({name: each[name] for each in batches for name in each.schema.names})


def _joined(held: list[Any]) -> Any:
    """Empties `held` into one batch."""
    whole = held[0] if len(held) == 1 else pa.concat_batches(held)
    held.clear()
    return whole
