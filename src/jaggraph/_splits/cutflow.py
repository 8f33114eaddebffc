"""Counts the events that are left after each step of a split's cut."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import awkward as ak
import numpy as np

from jaggraph._errors import blaming
from jaggraph._expressions.arithmetic import passing, reals
from jaggraph._expressions.terms import Expression
from jaggraph._files import store
from jaggraph._hashing import digest
from jaggraph._offsets import Array
from jaggraph._prepare.pipeline import explode, naming_the_row
from jaggraph._prepare.program import Program
from jaggraph._prepare.tensors import EventItems
from jaggraph._splits.counting import cache_key, tasks_of
from jaggraph._splits.split import Split
from jaggraph._workers import Team


@dataclass(frozen=True)
class Cutflow:
    """What is left after each step of a cut. It prints as a table.

    Attributes:
        steps: `"all"`, and then each condition as it was written.
        events: For each named group, or else for the split's own name, the events left after each step.
        weights: The same for the sum of `Reweight.base`; `None` if the events have no such weight.
    """

    steps: list[str]
    events: dict[str, list[int]]
    weights: dict[str, list[float]] | None

    def __repr__(self) -> str:
        columns = [["", *self.steps]]
        for group, counts in self.events.items():
            columns.append([group, *(f"{count:,}" for count in counts)])
            if self.weights is not None:
                columns.append(["weighted", *(f"{total:.6g}" for total in self.weights[group])])
        first, *widths = (max(map(len, column)) for column in columns)
        rows = zip(*columns, strict=True)
        return "\n".join(
            "  ".join([step.ljust(first), *map(str.rjust, cells, widths)]) for step, *cells in rows
        )


def count_cutflow(split: Split, team: Team, workers: int) -> Cutflow:
    """One scan of the columns that the cut and the weight need, cached as the index is."""
    recipe, dataset = split.recipe, split.dataset
    steps = recipe.cut.steps if recipe.cut else ()
    base = recipe.weighting.base if recipe.weighting and not split.program.weighted_collection else None
    program = split.program.only(weighted=base is not None)
    key = cache_key(split, program.paths, None)
    key = key and digest([key, "cutflow", [each and each.term.digest for each in (base, *steps)]])
    totals = store.load(key) if key else None
    if not all(team.gather(totals is not None)) or totals is None:
        tasks = tasks_of(split) if len(dataset) else []
        totals = np.zeros((len(dataset.names), 2, 1 + len(steps)))
        counted = team.map(partial(_count, split, program, base), tasks, workers, f"Cutflow of {split.name}")
        for numbers, own in zip(tasks, counted, strict=True):
            totals[dataset.group[numbers[0]]] += own
        if key and team.rank == 0:
            store.save(key, totals)
    names = [split.name if name is None else name for name in dataset.names]
    events, weights = (
        dict(zip(names, each.tolist(), strict=True)) for each in (totals[:, 0].astype(int), totals[:, 1])
    )
    return Cutflow(["all", *(step.text for step in steps)], events, weights if base else None)


def _count(split: Split, program: Program, base: Expression | None, numbers: Array) -> Array:
    chunks = (chunk for number in numbers.tolist() for chunk in split.chunks(number, program.paths))
    return np.asarray(sum(totals for chunk in chunks for totals in _totals(chunk, program, base)))


@naming_the_row
def _totals(rows: ak.Array, program: Program, base: Expression | None) -> Iterator[Array]:
    """The events and their weight, before the cut and after each step. A null weight counts as 0."""
    events, cut = EventItems(program.evaluator(explode(rows, program)), program), program.recipe.cut
    left, weights = np.ones((1 + len(cut.steps if cut else ()), events.length), bool), np.zeros(events.length)
    for number, step in enumerate(cut.steps if cut else ()):
        with blaming(step):
            left[number + 1] = left[number] & passing(events.values(step))
    if base:
        data, null = events.values(base)
        with blaming(base):
            weights = np.where(False if null is None else null, 0, *reals(data))
    yield np.array([left.sum(axis=1), np.where(left, weights, 0).sum(axis=1, dtype=np.float64)])
