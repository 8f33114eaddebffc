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
    source, sizes, piece_rows = split.source, split.sizes(paths), split.piece_rows(paths)
    numbers = np.arange(len(source))
    if sizes.sum() > budget and len(source) > _MOST_GROUPS:
        numbers = _spread(source.part, generator(seed, SAMPLE))
    fraction = 1.0 if len(source) <= _FEW_GROUPS else min(budget / sizes[numbers].sum(), 1.0)
    stride = max(int(sizes[numbers].sum() * fraction // budget), 1)
    salt = derived(seed, SAMPLE, 1) >> 2
    file_rows = np.bincount(source.part, source.rows)
    chosen_rows = np.bincount(source.part[numbers], source.rows[numbers])

    def thinned(chunk: Chunk) -> Chunk:
        return (
            chunk if stride == 1 else split.extractor.only(chunk, scrambled(chunk.entry + salt) % stride == 0)
        )

    def read(number: int) -> list[tuple[R, float, int]]:
        wanted = int(np.ceil(source.rows[number] * fraction))
        count = -(-wanted // int(piece_rows[number]))
        rows, part = -(-wanted // count), source.part[number]
        scale = file_rows[part] / chosen_rows[part] * max(source.rows[number] / (rows * count), 1)
        with closing(split.chunks(number, paths, rows)) as chunks:
            taken = (chunk for chunk in map(thinned, islice(chunks, count)) if len(chunk.entry))
            return [(function(chunk), float(scale * stride), int(source.group[number])) for chunk in taken]

    for results in with_progress(read, numbers.tolist(), workers, label):
        yield from results


def _spread(part: Array, rng: np.random.Generator) -> Array:
    """Evenly spaced row groups from a random start in each file, and at least one of every file."""
    _, starts, counts = np.unique(part, return_index=True, return_counts=True)
    takes = -(-counts * _MOST_GROUPS // len(part))
    each = zip(starts, counts, takes, rng.integers(counts), strict=True)
    return np.concatenate(
        [start + (np.arange(take) * count + shift) // take for start, count, take, shift in each]
    )
