"""The batch of chosen rows of a split."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from jaggraph._collate.assembly import assemble
from jaggraph._expressions.evaluator import only
from jaggraph._expressions.lists import ranges
from jaggraph._hashing import NODES, derived
from jaggraph._loader.pool import Pool
from jaggraph._prepare.steps import cut, explode, tensors
from jaggraph._recipe.settings import plain
from jaggraph._scan.catalog import Catalog
from jaggraph._scan.split import Split
from jaggraph._sources.column import Array, Chunk, offsets_of


def batch_of_entries(catalog: Catalog, name: str, entries: Any, seed: int) -> Any:
    """The events of the rows numbered `entries`, in that order. `seed` is that of the split's loader."""
    split = catalog.split(name)
    wanted = _checked(split, entries)
    chunks = [_events(split, rows) for rows in _rows(split, np.unique(wanted))]
    fitted = catalog.fitted(catalog.options.num_workers or 0, predicting=name == "predict")
    salt = derived(seed, NODES, 0) if name == "train" else 0  # as in the first pass
    flats = [tensors(split.program, chunk, fitted, salt) for chunk in chunks]
    found = np.concatenate([chunk.entry for chunk in chunks])
    starts, stops = found.searchsorted(wanted), found.searchsorted(wanted, "right")
    pool = Pool([(flat, 0, len(flat)) for flat in flats])
    return assemble(pool.take([ranges(starts, offsets_of(stops - starts))])[0], split.program)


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


def _rows(split: Split, wanted: Array) -> Iterator[Chunk]:
    """The rows `wanted`, which rise. A row group is decoded only as far as its last wanted row."""
    paths = split.program.paths
    numbers, chunk_rows = split.dataset.first.searchsorted(wanted, "right") - 1, split.chunk_rows(paths)
    for number in np.unique(numbers).tolist():
        own = wanted[numbers == number]
        with closing(split.read(number, paths, int(chunk_rows[number]))) as chunks:
            for chunk, _ in chunks:
                if (keep := np.isin(chunk.entry, own)).any():
                    yield only(chunk, keep)
                if chunk.entry[-1] >= own[-1]:
                    break


def _events(split: Split, rows: Chunk) -> Chunk:
    """The events of those rows. Each row must have one."""
    exploded = explode(split.program, rows)
    if len(lost := np.setdiff1d(rows.entry, exploded.entry)):
        raise ValueError(f"entries: entry {lost[0]} has no event, as its lists of explode are empty.")
    events = cut(split.program, exploded)
    if len(lost := np.setdiff1d(rows.entry, events.entry)):
        raise ValueError(f"entries: entry {lost[0]} does not pass {split.recipe.cut}, so no batch has it.")
    return events
