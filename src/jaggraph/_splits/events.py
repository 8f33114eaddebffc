"""A split's events as awkward arrays, for looking at."""

from collections.abc import Iterator, Mapping
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._dataset.dataset import NoColumn
from jaggraph._dataset.memory import schema_of
from jaggraph._dataset.reader import check_unchanged
from jaggraph._dataset.user_arrays import user_array
from jaggraph._errors import blaming
from jaggraph._expressions.lists import counts_of
from jaggraph._expressions.terms import ENTRY, SUBENTRY, Expression, Kind, Path, columns_of
from jaggraph._offsets import Array, offsets_of
from jaggraph._prepare.pipeline import cut, explode, naming_the_row
from jaggraph._prepare.program import Program, declare
from jaggraph._splits.split import Split


def awkward_chunks(split: Split) -> Iterator[ak.Array]:
    """The events that pass the cut, in file order: `entry`, the columns that are named, and `define`."""
    reader, defined = split.reader, {}
    for name, expression in split.recipe.defined.items():
        try:
            declare(reader, [expression])
        except NoColumn:  # as in files to predict on, which need no labels
            continue
        if not expression.term.uses(Kind.REINDEX, Kind.EDGE_END):  # which have values only in a batch
            defined[name] = expression
    program = Program(split.recipe, reader, has_group=None not in split.numbers)
    program.sizes.update(split.program.sizes)
    for expression in defined.values():
        program.type(expression)
    paths = list(dict.fromkeys([*program.paths, *columns_of(defined.values())]))
    unchanged: set[int] = set()
    for number, rows in enumerate(split.chunk_rows(paths).tolist()):
        check_unchanged(split.dataset.reader(number), unchanged)
        for chunk, stored, made in reader.read(number, paths, rows, split.group_of(number)):
            columns = _columns(split, number, stored, made, paths)
            exploded = [reader.types[path].named_path for path in paths if path in program.exploded]
            first = int(chunk[ENTRY][0])
            yield from _shown(split.own_rows(chunk), program, defined, columns, exploded, first)


def _columns(
    split: Split, number: int, stored: Any, made: ak.Array | None, paths: list[Path]
) -> dict[str, ak.Array]:
    """The columns at `paths` and those that `transform` reads, with its changes."""
    reader, dataset = split.reader, split.dataset
    direct = [path for path in paths if dataset.has(path) or not reader.is_made(path)]
    parts = [
        reader.as_user_array(
            stored, direct if made is None else direct + reader.transform_columns, int(dataset.file[number])
        )
    ]
    if made is not None:
        changed = schema_of(made)
        leaves = [leaf for path in paths for leaf in changed.find(path)]
        parts.append(user_array(made, leaves))
    return {name: part[name] for part in parts for name in part.fields}


@naming_the_row
def _shown(
    rows: ak.Array,
    program: Program,
    defined: Mapping[str, Expression],
    columns: Mapping[str, ak.Array],
    exploded: list[Path],
    first: int,
) -> Iterator[ak.Array]:
    """`columns` are as they were stored, for the rows from `entry` number `first` on."""
    if not len(events := cut(explode(rows, program), program)):
        return
    fields = {"entry": events[ENTRY]} | ({"subentry": events[SUBENTRY]} if exploded else {})
    places = [ak.to_numpy(each) for each in (fields["entry"] - first, *list(fields.values())[1:])]
    fields |= {name: _of_events(column, (name,), exploded, places) for name, column in columns.items()}
    evaluator = program.evaluator(events)
    for name, expression in defined.items():
        with blaming(expression):
            fields[name] = evaluator(expression.term)
    yield ak.Array(
        {name: ak.to_packed(values) if name in defined else values for name, values in fields.items()}
    )


def _of_events(column: ak.Array, path: Path, exploded: list[Path], places: list[Array]) -> ak.Array:
    """A stored column's value for each event. `places` has their rows, and any subentries."""
    if not any(other[: len(path)] == path for other in exploded):
        return column if np.array_equal(places[0], np.arange(len(column))) else column[places[0]]
    if column.ndim > 1:
        return ak.flatten(column)[offsets_of(counts_of(column))[places[0]] + places[1]]
    return ak.Array(
        {name: _of_events(column[name], (*path, name), exploded, places) for name in column.fields}
    )
