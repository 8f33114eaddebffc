"""Applies a function to a bounded, seeded sample of a split's events."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from typing import TypeVar

from jaggraph._expressions.evaluator import only
from jaggraph._recipe.expression import Path
from jaggraph._scan.split import Split
from jaggraph._scan.team import with_progress
from jaggraph._sources.column import Chunk
from jaggraph._sources.sample import Draw, draw_sample

R = TypeVar("R")
SAMPLE_BYTES = 1 << 30


def sampled(
    split: Split,
    paths: Collection[Path],
    function: Callable[[Chunk], R],
    seed: int,
    workers: int,
    label: str,
    budget: int = SAMPLE_BYTES,
) -> Iterator[tuple[R, float, int]]:
    """For each sampled chunk: `function` of it, the weight of each of its events, and its named group.

    A split of up to `budget` decoded bytes is used whole, with weights of 1.
    """
    dataset, chunk_rows = split.dataset, split.chunk_rows(paths)

    def read(draw: Draw) -> list[tuple[R, float, int]]:
        number, chosen, results = draw.row_group, draw.chosen(), []
        with closing(split.chunks(number, paths, int(chunk_rows[number]))) as chunks:
            for chunk in chunks:
                keep = chosen[chunk.entry - dataset.first[number]]
                if keep.any():
                    taken = chunk if keep.all() else only(chunk, keep)
                    results.append((function(taken), draw.weight, int(dataset.group[number])))
        return results

    for results in with_progress(
        read, draw_sample(dataset, split.sizes(paths), budget, seed), workers, label
    ):
        yield from results
