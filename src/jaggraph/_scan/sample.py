"""A bounded, seeded sample of a split, spread over all its files."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from itertools import islice
from typing import TypeVar

import numpy as np

from jaggraph._order.hashing import SAMPLE, derived, generator, scrambled
from jaggraph._read.column import Array, Chunk
from jaggraph._scan.split import Split
from jaggraph._scan.team import with_progress
from jaggraph._spec.expression import Path

R = TypeVar("R")
SAMPLE_BYTES = 1 << 30
_MOST_GROUPS = 512
# The start of a sorted row group is no sample of it, so a few are read to their ends and thinned.
_FEW_GROUPS = 8


def sampled(
    split: Split,
    paths: Collection[Path],
    function: Callable[[Chunk], R],
    seed: int,
    workers: int,
    label: str,
    budget: int = SAMPLE_BYTES,
) -> Iterator[tuple[R, float, int]]:
    """`function` of each sampled chunk, with the events that each of its own stands for, and its group.

    A split of up to `budget` decoded bytes is read whole.
    """
    dataset, sizes, chunk_rows = split.dataset, split.sizes(paths), split.chunk_rows(paths)
    numbers = np.arange(len(dataset))
    if sizes.sum() > budget and len(dataset) > _MOST_GROUPS:
        numbers = _spread(dataset.file, generator(seed, SAMPLE))
    fraction = 1.0 if len(dataset) <= _FEW_GROUPS else min(budget / sizes[numbers].sum(), 1.0)
    stride = max(int(sizes[numbers].sum() * fraction // budget), 1)
    salt = derived(seed, SAMPLE, 1) >> 2
    file_rows = np.bincount(dataset.file, dataset.rows)
    chosen_rows = np.bincount(dataset.file[numbers], dataset.rows[numbers])

    def thinned(chunk: Chunk) -> Chunk:
        return (
            chunk if stride == 1 else split.extractor.only(chunk, scrambled(chunk.entry + salt) % stride == 0)
        )

    def read(number: int) -> list[tuple[R, float, int]]:
        wanted = int(np.ceil(dataset.rows[number] * fraction))
        count = -(-wanted // int(chunk_rows[number]))
        rows, file = -(-wanted // count), dataset.file[number]
        scale = file_rows[file] / chosen_rows[file] * max(dataset.rows[number] / (rows * count), 1)
        with closing(split.chunks(number, paths, rows)) as chunks:
            taken = (chunk for chunk in map(thinned, islice(chunks, count)) if len(chunk.entry))
            return [(function(chunk), float(scale * stride), int(dataset.group[number])) for chunk in taken]

    for results in with_progress(read, numbers.tolist(), workers, label):
        yield from results


def _spread(file: Array, rng: np.random.Generator) -> Array:
    """Evenly spaced row groups from a random start in each file, and at least one of every file."""
    _, starts, counts = np.unique(file, return_index=True, return_counts=True)
    takes = -(-counts * _MOST_GROUPS // len(file))
    each = zip(starts, counts, takes, rng.integers(counts), strict=True)
    return np.concatenate(
        [start + (np.arange(take) * count + shift) // take for start, count, take, shift in each]
    )
