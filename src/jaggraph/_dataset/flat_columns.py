"""Reads columns as flat NumPy arrays, with no expression in between, to examine unknown files."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
import pyarrow as pa

from jaggraph._dataset.columns import column_of
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.sample import Draw
from jaggraph._dataset.schema import Leaf
from jaggraph._errors import Unusable
from jaggraph._expressions.buffers import Values, values_of
from jaggraph._expressions.lists import joined
from jaggraph._workers import default_workers, with_progress


class FlatColumn(NamedTuple):
    """One column of some rows.

    The rows `[[1.5, None], None, [2.0]]` have the lengths `[2, null, 1]` and the values `[1.5, null, 2.0]`.

    Attributes:
        leaf: The type that the column has in all files.
        problem: Why a data module cannot read these rows, if it cannot. There are then no `values`.
        list_lengths: The lengths of the lists at each level, outermost first.
    """

    leaf: Leaf
    problem: str | None = None
    list_lengths: Sequence[Values] = ()
    values: Values | None = None


def drawn_columns(dataset: Dataset, draws: Sequence[Draw], leaves: Sequence[Leaf]) -> list[FlatColumn]:
    """Each leaf of all the drawn rows. The row groups are read on several threads."""
    paths = [leaf.path for leaf in leaves]
    chunk_rows = dataset.chunk_rows(paths)

    def read(draw: Draw) -> list[ak.Array | Unusable]:
        is_chosen = draw.chosen()
        kept_batches = []
        start = 0
        for batch in dataset.read(draw.row_group, paths, int(chunk_rows[draw.row_group])):
            is_kept = is_chosen[start : start + len(batch)]
            start += len(batch)
            kept_batches.append(batch if is_kept.all() else batch.take(np.flatnonzero(is_kept)))
        kept_rows = pa.concat_batches(kept_batches)
        return [_in_common_type(dataset, draw.row_group, kept_rows, leaf) for leaf in leaves]

    parts_by_draw = list(with_progress(read, draws, default_workers(1), label=None))
    parts_by_leaf = zip(*parts_by_draw, strict=True)
    return [_flattened(leaf, parts) for leaf, parts in zip(leaves, parts_by_leaf, strict=True)]


def row_group_columns(
    dataset: Dataset, number: int, leaves: Sequence[Leaf], rows: int | None = None
) -> Iterator[list[FlatColumn]]:
    """Each leaf of each chunk of a row group. A chunk has so many `rows`, or by default a few megabytes."""
    paths = [leaf.path for leaf in leaves]
    if rows is None:
        rows = int(dataset.chunk_rows(paths, number))
    for batch in dataset.read(number, paths, rows):
        yield [_flattened(leaf, [_in_common_type(dataset, number, batch, leaf)]) for leaf in leaves]


def _in_common_type(dataset: Dataset, number: int, batch: Any, common: Leaf) -> ak.Array | Unusable:
    """One column of an Arrow batch of row group `number`, or what is wrong with its values."""
    stored = dataset.locate(dataset.reader(number), common.path)
    assert stored is not None
    try:
        return ak.Array(column_of(batch, stored, common))
    except Unusable as problem:
        return problem


def _flattened(leaf: Leaf, parts: Sequence[ak.Array | Unusable]) -> FlatColumn:
    for part in parts:
        if isinstance(part, Unusable):
            return FlatColumn(leaf, problem=str(part))
    items: ak.Array = parts[0] if len(parts) == 1 else joined(parts, axis=0)
    list_lengths = []
    while items.ndim > 1:
        list_lengths.append(values_of(ak.num(items, axis=1)))
        items = ak.flatten(items)
    return FlatColumn(leaf, None, list_lengths, values_of(items))
