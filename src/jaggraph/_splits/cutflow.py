"""Counts the events that are left after each step of a split's cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import awkward as ak
import numpy as np

from jaggraph._dataset.chunks import naming_the_row
from jaggraph._errors import blaming
from jaggraph._expressions.arithmetic import passing, reals
from jaggraph._expressions.terms import Expression
from jaggraph._offsets import Array
from jaggraph._prepare.exploding import explode, in_parts
from jaggraph._prepare.program import Program
from jaggraph._prepare.tensors import EventItems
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
        step_width, *widths = (max(map(len, column)) for column in columns)
        lines = []
        for step, *cells in zip(*columns, strict=True):
            numbers = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
            lines.append("  ".join([step.ljust(step_width), *numbers]))
        return "\n".join(lines)


def count_cutflow(split: Split, team: Team) -> Cutflow:
    """One scan of the columns that the cut and the weight need."""
    recipe = split.recipe
    dataset = split.dataset
    steps = recipe.cut.steps if recipe.cut else ()
    base = recipe.weighting.base if recipe.weighting and not split.program.weighted_collection else None
    program = split.program.only(weighted=base is not None)

    def count(numbers: Array) -> Array:
        """The totals of these row groups, `[1, named groups, events or weights, steps]`."""
        totals = np.zeros((1, len(dataset.names), 2, 1 + len(steps)))
        for chunk in split.chunks(numbers, program.paths):
            for events in in_parts(explode(chunk, program), program):
                totals[0, dataset.group[numbers[0]]] += sum(_totals(events, program, steps, base))
        return totals

    depends_on = [base.term.digest if base else None, *(step.term.digest for step in steps)]
    totals = split.scan(f"Cutflow of {split.name}", program, count, team, depends_on).sum(axis=0)
    names = [split.name if name is None else name for name in dataset.names]
    events = dict(zip(names, totals[:, 0].astype(int).tolist(), strict=True))
    weights = dict(zip(names, totals[:, 1].tolist(), strict=True))
    return Cutflow(["all", *(step.text for step in steps)], events, weights if base else None)


@naming_the_row
def _totals(
    chunk: ak.Array, program: Program, steps: Sequence[Expression], base: Expression | None
) -> Iterator[Array]:
    """The events and their weight, before the cut and after each step. A null weight counts as 0."""
    events = EventItems(program.evaluator(chunk), program)
    is_left = np.ones((1 + len(steps), events.length), bool)
    for number, step in enumerate(steps):
        with blaming(step):
            is_left[number + 1] = is_left[number] & passing(events.values(step))

    weights = np.zeros(events.length)
    if base:
        data, null = events.values(base)
        with blaming(base):
            (weights,) = reals(data)
        if null is not None:
            weights = np.where(null, 0, weights)
    yield np.array([is_left.sum(axis=1), np.where(is_left, weights, 0).sum(axis=1, dtype=np.float64)])
