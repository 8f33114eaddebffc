"""A split's events as awkward arrays, for looking at."""

from collections.abc import Iterator, Mapping
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._dataset.chunks import naming_the_row
from jaggraph._dataset.dataset import NoColumn
from jaggraph._dataset.memory import schema_of
from jaggraph._dataset.reader import check_unchanged
from jaggraph._dataset.transform import readable_columns
from jaggraph._dataset.user_arrays import user_array
from jaggraph._errors import DataError, blaming
from jaggraph._expressions.lists import counts_of
from jaggraph._expressions.terms import ENTRY, OF_EDGES, SUBENTRY, Expression, Kind, Path, columns_of
from jaggraph._offsets import Array, offsets_of
from jaggraph._prepare.binding import bind
from jaggraph._prepare.exploding import explode, in_parts
from jaggraph._prepare.pipeline import cut
from jaggraph._prepare.program import Program, declare
from jaggraph._splits.catalog import Catalog
from jaggraph._splits.split import Split

_MOST_COLUMNS_SHOWN = 100
_LABEL_NAMES = ("y", "label", "target")


def what_to_choose(catalog: Catalog, name: str | None = None) -> str:
    """For a data module that has been given only its files: their columns, and how to go on."""
    text = "Neither nodes nor event is set, so a batch would hold only row numbers."
    try:
        dataset = catalog.dataset(name or next(iter(catalog.sources)))
    except DataError as error:
        return f"{text} The columns are not known: {error}"
    leaves = [leaf for leaf in dataset.leaves() if leaf.kind != "map"]
    lines = [f"  {leaf.name}: {leaf.describe()}" for leaf in leaves[:_MOST_COLUMNS_SHOWN]]
    if len(leaves) > _MOST_COLUMNS_SHOWN:
        lines.append(f"  and {len(leaves) - _MOST_COLUMNS_SHOWN} more, which jaggraph inspect lists")

    numbers = [leaf for leaf in leaves if leaf.kind in ("bool", "int", "float")]
    lists = [leaf.name for leaf in numbers if len(leaf.shape) == 1]
    values = [leaf.name for leaf in numbers if not leaf.shape]
    labels = [name for name in values if name.lower() in _LABEL_NAMES]
    example = [f'nodes=["{name}"]' for name in lists[:1]]
    example += [f'event={{"y": "{name}"}}' for name in (labels or values)[:1]]
    as_in = f", as in {', '.join(example)}" if example else ""
    return "\n".join([f"{text} Choose among these columns{as_in}:", *lines])


def awkward_chunks(split: Split) -> Iterator[ak.Array]:
    """The events that pass the cut, in file order: `entry`, the columns that are named, and `define`."""
    reader = split.reader
    defined = _definitions_to_show(split)
    # The split's own program does not know the columns that were declared just now.
    program = bind(split.recipe, reader, has_group=None not in split.group_numbers, may_lack_definitions=True)
    program.sizes.update(split.program.sizes)
    for expression in defined.values():
        program.type(expression)  # raises if it cannot be computed
    paths = list(dict.fromkeys([*program.paths, *columns_of(defined.values())]))
    if not paths and not defined and split.recipe.is_empty:  # Nothing is named, so all is shown.
        paths = readable_columns(split.dataset)
        for path in paths:
            reader.declare(path)
    exploded = [reader.types[path].named_path for path in paths if path in program.exploded]

    unchanged: set[int] = set()
    for number, rows in enumerate(split.chunk_rows(paths).tolist()):
        check_unchanged(split.dataset.reader(number), unchanged)
        for chunk, stored, changes in reader.read(number, paths, rows, split.group_of(number)):
            columns = _columns(split, number, stored, changes, paths)
            first_entry = int(chunk[ENTRY][0])
            for events in in_parts(explode(split.own_rows(chunk), program), program):
                yield from _shown(events, program, defined, columns, exploded, first_entry)


def _definitions_to_show(split: Split) -> dict[str, Expression]:
    """Those that the files have the columns for, which are declared, and that have values outside a batch."""
    defined = {}
    for name, expression in split.recipe.defined.items():
        try:
            declare(split.reader, [expression])
        except NoColumn:  # as in files to predict on, which need no labels
            continue
        if not expression.term.uses(Kind.REINDEX, *OF_EDGES):
            defined[name] = expression
    return defined


def _columns(
    split: Split, number: int, stored: Any, changes: ak.Array | None, paths: list[Path]
) -> dict[str, ak.Array]:
    """The columns at `paths` and those that `transform` reads, with its `changes`."""
    reader = split.reader
    of_file = [path for path in paths if split.dataset.has(path) or not reader.is_made(path)]
    if changes is not None:
        of_file += reader.transform_columns
    parts = [reader.as_user_array(stored, of_file, split.dataset.reader(number))]
    if changes is not None:
        schema = schema_of(changes)
        parts.append(user_array(changes, [leaf for path in paths for leaf in schema.find(path)]))
    return {name: part[name] for part in parts for name in part.fields}


@naming_the_row
def _shown(
    events: ak.Array,
    program: Program,
    defined: Mapping[str, Expression],
    columns: Mapping[str, ak.Array],
    exploded: list[Path],
    first_entry: int,
) -> Iterator[ak.Array]:
    """`columns` are as they were stored, for the rows from `first_entry` on."""
    events = cut(events, program)
    if not len(events):
        return
    fields = {"entry": events[ENTRY]}
    row_of_event = ak.to_numpy(events[ENTRY]) - first_entry
    subentries = None
    if program.recipe.explode:
        fields["subentry"] = events[SUBENTRY]
        subentries = ak.to_numpy(events[SUBENTRY])
    for name, column in columns.items():
        fields[name] = _of_events(column, (name,), exploded, row_of_event, subentries)

    evaluator = program.evaluator(events)
    for name, expression in defined.items():
        with blaming(expression):
            fields[name] = ak.to_packed(evaluator(expression.term))
    yield ak.Array(fields)


def _of_events(
    column: ak.Array, path: Path, exploded: list[Path], rows: Array, subentries: Array | None
) -> ak.Array:
    """A stored column's value for each event, given the events' rows."""
    has_exploded_leaf = any(other[: len(path)] == path for other in exploded)
    if not has_exploded_leaf:
        return column if np.array_equal(rows, np.arange(len(column))) else column[rows]
    if column.ndim > 1:
        return ak.flatten(column)[offsets_of(counts_of(column))[rows] + subentries]
    # It is a struct, of which only some fields may be exploded.
    return ak.Array(
        {name: _of_events(column[name], (*path, name), exploded, rows, subentries) for name in column.fields}
    )
