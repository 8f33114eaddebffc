"""A split's events as awkward arrays, for looking at."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from jaggraph._extract.extractor import declare
from jaggraph._read.chunks import to_awkward
from jaggraph._read.column import Column
from jaggraph._read.dataset import NoColumn
from jaggraph._scan.split import Split


def awkward_chunks(split: Split) -> Iterator[Any]:
    """The events that pass the cut, in file order: `entry`, the columns that are named, and `define`."""
    defined, paths = {}, list(split.extractor.paths)
    for name, formula in split.recipe.defined.items():
        try:
            paths += declare(split.reader, [formula])
        except NoColumn:  # as in files to predict on, which need no labels
            continue
        defined[name] = formula
    paths = list(dict.fromkeys(paths))
    for number, rows in enumerate(split.chunk_rows(paths).tolist()):
        for chunk, chosen, arrays in split.whole_chunks(number, paths, rows):
            keep = split.extractor.passing(chunk, chosen)
            if keep is not None and not keep.any():
                continue
            columns = {"entry": pa.array(chunk.entry), **arrays}
            if keep is not None:
                columns = {name: array.filter(keep) for name, array in columns.items()}
                chunk = split.extractor.only(chunk, keep)
            evaluator = split.extractor.evaluator(chunk)
            for name, formula in defined.items():
                column = evaluator.natural(formula)
                columns[name] = _to_arrow(column if column.values.ndim else evaluator.per_event(formula))
            yield to_awkward(columns)


def _to_arrow(column: Column) -> Any:
    values = column.values.reshape(-1)
    values = values.astype(object) if values.dtype.kind == "T" else values
    kind = pa.uint64() if column.values.dtype == object else None
    array = pa.array(values, kind, mask=None if column.null is None else column.null.reshape(-1))
    for size in column.values.shape[:0:-1]:
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array if column.offsets is None else pa.LargeListArray.from_arrays(column.offsets, array)
