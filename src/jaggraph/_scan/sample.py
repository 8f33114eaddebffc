"""Applies a function to a bounded, seeded sample of a split's events."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TypeVar

import awkward as ak

from jaggraph._expressions.evaluator import ENTRY
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.pipeline import prepare
from jaggraph._prepare.program import Program
from jaggraph._prepare.weights import Fitted
from jaggraph._scan.split import Split
from jaggraph._sources.sample import Draw, draw_sample
from jaggraph._workers import with_progress

R = TypeVar("R")
SAMPLE_BYTES = 1 << 30


def sampled(
    split: Split,
    program: Program,
    fitted: Fitted,
    function: Callable[[Flat], R],
    seed: int,
    workers: int,
    label: str,
    budget: int = SAMPLE_BYTES,
) -> Iterator[tuple[R, float, int]]:
    """For each sampled flat: `function` of it, the weight of each of its events, and its named group.

    A split of up to `budget` decoded bytes is used whole, with weights of 1.
    """
    dataset = split.dataset

    def read(draw: Draw) -> list[tuple[R, float, int]]:
        number, chosen, results = draw.row_group, draw.chosen(), list[R]()
        with closing(split.chunks(number, program.paths)) as chunks:
            for chunk in chunks:
                rows = chunk[chosen[ak.to_numpy(chunk[ENTRY]) - dataset.first[number]]]
                results += (function(flat) for flat in prepare(rows, program, fitted) if len(flat))
        return [(result, draw.weight, int(dataset.group[number])) for result in results]

    draws = draw_sample(dataset, split.sizes(program.paths), budget, seed)
    for results in with_progress(read, draws, workers, label):
        yield from results
