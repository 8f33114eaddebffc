"""Chooses a seeded sample of a dataset's rows that is fair however the rows are ordered.

A row group can only be decoded from its start, and its start is no sample of it if it is sorted. So the
sample has two steps: choose row groups to decode whole, then choose the rows to keep from each.
"""

from dataclasses import dataclass

import numpy as np

from jaggraph._dataset.dataset import Dataset
from jaggraph._hashing import SAMPLE, generator
from jaggraph._offsets import Array, ceil_div

# Decoding a row costs less than using it, and more row groups make a steadier sample.
DECODED_PER_KEPT = 16
FEWEST_ROW_GROUPS = 32
MOST_ROW_GROUPS = 2048


@dataclass(frozen=True)
class Draw:
    """The sample's share of one row group: `count` of its `rows`, each standing for `weight` rows."""

    row_group: int
    rows: int
    count: int
    weight: float
    seed: int

    def chosen(self) -> Array:
        """A boolean for each row. Every row is equally likely, and the chosen ones are spread evenly."""
        if self.count == self.rows:
            return np.ones(self.rows, bool)
        rng = generator(self.seed, SAMPLE, 1, self.row_group)
        edges = np.arange(self.count + 1) * self.rows // self.count
        chosen = np.zeros(self.rows, bool)
        chosen[rng.integers(edges[:-1], edges[1:])] = True
        # The intervals differ in length by one. A random rotation evens out their rows' chances.
        return np.roll(chosen, rng.integers(self.rows))


def draw_sample(
    dataset: Dataset,
    sizes: Array,
    budget: int,
    seed: int = 0,
    *,
    most_rows: int | None = None,
    fewest_row_groups: int = FEWEST_ROW_GROUPS,
    most_row_groups: int | None = None,
) -> list[Draw]:
    """About `budget` decoded bytes of rows, given the `sizes` of the row groups. All rows if they fit.

    A weighted sum over the sample is an unbiased estimate of the sum over the dataset. The weights add up
    to the dataset's rows and are nearly equal, except where a file is too small for a whole share.
    """
    if not len(dataset):
        return []
    total = int(dataset.rows.sum())
    fitting = max(total * budget // int(sizes.sum()), 1)
    wanted = min(fitting, most_rows or total, total)
    count = len(dataset)
    if wanted < total:
        # Large row groups are chosen more often, so the typical size is weighted by rows.
        affordable = int(DECODED_PER_KEPT * budget / np.average(sizes, weights=dataset.rows))
        count = max(min(affordable, wanted, MOST_ROW_GROUPS), fewest_row_groups)
    chosen = choose_row_groups(dataset, min(count, most_row_groups or count), seed)
    wanted = min(wanted, int(dataset.rows[list(chosen)].sum()))
    draws = []
    for number, stands_for in chosen.items():
        rows = int(dataset.rows[number])
        kept = min(ceil_div(stands_for * wanted, total), rows)
        draws.append(Draw(number, rows, kept, stands_for / kept, seed))
    return draws


def choose_row_groups(dataset: Dataset, count: int, seed: int = 0) -> dict[int, int]:
    """About `count` row groups, in order, each with the number of the dataset's rows that it stands for.

    Every file gets at least one if `count` allows. Otherwise every run of files with like names does, or
    every folder, or at least every named group. Each of these is cut into blocks of consecutive row groups,
    and one is drawn from each block, with a chance in proportion to its rows.
    """
    if count >= len(dataset):
        return dict(enumerate(dataset.rows.tolist()))
    strata = next((level for level in dataset.strata() if len(np.unique(level)) <= count), dataset.group)
    rng = generator(seed, SAMPLE)
    total = int(dataset.first[-1])
    chosen = {}
    for stratum in np.split(np.arange(len(dataset)), np.flatnonzero(np.diff(strata)) + 1):
        share = count * int(dataset.rows[stratum].sum()) // total
        for block in np.array_split(stratum, min(max(share, 1), len(stratum))):
            start = int(dataset.first[block[0]])
            stop = int(dataset.first[block[-1] + 1])
            random_row = rng.integers(start, stop)
            chosen[int(dataset.first.searchsorted(random_row, "right")) - 1] = stop - start
    return chosen
