"""The batch of chosen rows of a split."""

from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._collate.assembly import assemble
from jaggraph._collate.pool import Pool
from jaggraph._expressions.evaluator import ENTRY
from jaggraph._hashing import NODES, derived
from jaggraph._offsets import Array, ranges
from jaggraph._prepare.pipeline import explode, prepare
from jaggraph._recipe.settings import plain
from jaggraph._scan.catalog import Catalog
from jaggraph._scan.split import Split


def batch_of_entries(catalog: Catalog, name: str, entries: Any, seed: int) -> Any:
    """The events of the rows numbered `entries`, in that order. `seed` is that of the split's loader."""
    split = catalog.split(name)
    wanted = _checked(split, entries)
    chunks = list(split.rows_at(np.unique(wanted)))
    fitted = catalog.fitted(catalog.options.num_workers or 0, predicting=name == "predict")
    salt = derived(seed, NODES, 0) if name == "train" else 0  # as in the first pass
    pool = Pool.of(flat for chunk in chunks for flat in prepare(chunk, split.program, fitted, salt))
    starts, stops = (pool.values("entry").searchsorted(wanted, side) for side in ("left", "right"))
    for entry in wanted[starts == stops]:
        if any(entry in ak.to_numpy(explode(chunk, split.program)[ENTRY]) for chunk in chunks):
            raise ValueError(f"entries: entry {entry} does not pass {split.recipe.cut}, so no batch has it.")
        raise ValueError(f"entries: entry {entry} has no event, as its lists of explode are empty.")
    return assemble(pool.take([ranges(starts, stops - starts)])[0], split.program)


def _checked(split: Split, entries: Any) -> Array:
    numbers = entries.tolist() if hasattr(entries, "tolist") else plain(entries)
    if not isinstance(numbers, list) or not numbers or any(type(each) is not int for each in numbers):
        raise ValueError("entries must be a list of one or more integers, such as a batch's entry.")
    total = int(split.dataset.first[-1])
    if outside := [number for number in numbers if not 0 <= number < total]:
        raise ValueError(
            f"entries: there is no entry {outside[0]}. The files of {split.name} have {total} rows, numbered "
            "from 0."
        )
    if split.share:
        for other in sorted({"train", "val", "test"} - {split.name}):
            share = replace(split.share, split=other)
            if held := [number for number in numbers if share.count(number, number + 1)]:
                raise ValueError(
                    f"entries: entry {held[0]} belongs to {other}, not to {split.name}. Use "
                    f'preview("{other}", entries=...).'
                )
    return np.array(numbers, np.int64)
