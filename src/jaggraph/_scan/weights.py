"""Adds up the sizes of the weights in each row group, which `Reweight.sample` plans its draws from."""

from functools import partial

import numpy as np

from jaggraph._errors import DataError
from jaggraph._offsets import Array
from jaggraph._prepare.program import Program
from jaggraph._prepare.weights import Fitted, WeightTable
from jaggraph._recipe.fingerprint import digest
from jaggraph._scan import cache
from jaggraph._scan.counting import cache_key, tasks_of
from jaggraph._scan.split import Split
from jaggraph._scan.team import Team


def total_weights(split: Split, table: WeightTable, name: str, team: Team, workers: int) -> Array:
    """One scan of the columns that the weights need, cached as the index is. `name` identifies `table`."""
    program = split.program.only(weighted=True)
    key = cache_key(split, program.paths, None)
    key = key and digest([key, "weights", name])
    totals = cache.load(key) if key else None
    if not all(team.gather(totals is not None)) or totals is None:
        add_up = partial(_add_up, split, program, Fitted(weights=table))
        totals = np.concatenate(team.map(add_up, tasks_of(split), workers, "Adding up the weights"))
        if key and team.rank == 0:
            cache.save(key, totals)
    if not totals.any():
        raise DataError("reweight.sample: every training event has the weight 0, so none can be drawn.")
    return totals


def _add_up(split: Split, program: Program, fitted: Fitted, numbers: Array) -> Array:
    totals = np.zeros(len(numbers))
    for line, number in enumerate(numbers):
        for flat in split.flats(number, program, fitted):
            totals[line] += np.abs(flat.event["weight"]).sum(dtype=np.float64)
    return totals
