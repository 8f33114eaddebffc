"""A split's events as awkward arrays, for looking at."""

from collections.abc import Iterator
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa

from jaggraph._expressions.evaluator import only, settled
from jaggraph._expressions.lists import emptied
from jaggraph._expressions.program import declare
from jaggraph._prepare.steps import explode, passes_cut
from jaggraph._recipe.expression import ENDS, Path
from jaggraph._scan.split import Split
from jaggraph._sources.chunks import to_awkward
from jaggraph._sources.column import Array, Column
from jaggraph._sources.dataset import NoColumn


def awkward_chunks(split: Split) -> Iterator[Any]:
    """The events that pass the cut, in file order: `entry`, the columns that are named, and `define`."""
    program, defined = split.program, {}
    for name, expression in split.recipe.defined.items():
        try:
            declare(split.reader, [expression])
        except NoColumn:  # as in files to predict on, which need no labels
            continue
        if not expression.term.uses("reindex", *ENDS):  # which have values only in a batch
            defined[name] = expression, program.bind(expression).type
    paths = list(dict.fromkeys([*program.paths, *program.paths_of(each for each, _ in defined.values())]))
    exploded = [split.reader.types[path].path for path in paths if program.explodes(path)]
    for number, rows in enumerate(split.chunk_rows(paths).tolist()):
        for chunk, arrays in split.read(number, paths, rows):
            events = explode(program, chunk)
            held = split.holds(events)
            keep = passes_cut(program, events) & (True if held is None else held)
            if not keep.any():
                continue
            events, stored = only(events, keep), to_awkward(arrays) if arrays else {}
            fields = {"entry": events.entry} | (
                {} if events.subentry is None else {"subentry": events.subentry}
            )
            for name in arrays:
                fields[name] = _of_events(
                    stored[name], (name,), exploded, events.entry - chunk.entry[0], keep
                )
            evaluator = program.evaluator(events)
            for name, (expression, type) in defined.items():
                fields[name] = to_awkward({name: _to_arrow(settled(evaluator.per_event(expression), type))})[
                    name
                ]
            yield ak.Array(fields)


def _of_events(column: Any, path: Path, exploded: list[Path], rows: Array, keep: Array) -> Any:
    """A stored column's value for each kept event, whose `rows` are known. `keep` marks them among all."""
    if not any(other[: len(path)] == path for other in exploded):
        return column if np.array_equal(rows, np.arange(len(column))) else column[rows]
    if column.ndim > 1:
        return ak.flatten(column)[keep]
    return ak.Array(
        {name: _of_events(column[name], (*path, name), exploded, rows, keep) for name in column.fields}
    )


def _to_arrow(column: Column) -> Any:
    for depth in range(len(column.levels)):
        column = emptied(column, depth)
    values = column.values.astype(object) if column.values.dtype.kind == "T" else column.values
    kind = {"O": pa.uint64(), "T": pa.large_string()}.get(column.values.dtype.kind)
    array = pa.array(values, kind, mask=None if column.null is None else np.ascontiguousarray(column.null))
    for level in reversed(column.levels):
        array = pa.LargeListArray.from_arrays(level.offsets, array)
    return array
