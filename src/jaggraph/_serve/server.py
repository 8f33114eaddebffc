"""Turns awkward arrays into the batches that `predict` would give, without the files."""

import copy
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from jaggraph._collate.assembly import assemble
from jaggraph._errors import DataError
from jaggraph._expressions.lists import end_to_end
from jaggraph._expressions.program import Program
from jaggraph._prepare.flat import Flat, Ragged
from jaggraph._prepare.steps import cut, explode, tensors
from jaggraph._recipe.expression import Path
from jaggraph._scan.catalog import Catalog
from jaggraph._scan.unlabelled import without_absent_targets
from jaggraph._serve.buffers import plain_column
from jaggraph._serve.known_types import KnownTypes, known_shapes, merged, nothing_known, typed, types_of
from jaggraph._sources.arrow import to_column
from jaggraph._sources.chunks import ChunkReader, Transform
from jaggraph._sources.column import Chunk, Column, Level, Unusable
from jaggraph._sources.dataset import Dataset
from jaggraph._sources.memory import to_arrow
from jaggraph._sources.schema import Leaf

NAME = "events"  # what errors call the array
_MOST_FORMS = 64


class _ArrayReader(ChunkReader):
    """Reads one array, whose columns that have no type get the one they had in the files."""

    def __init__(
        self, events: Any, transform: Transform | None, wanted: Collection[str], known: KnownTypes
    ) -> None:
        super().__init__(Dataset(NAME, {None: [events]}, wanted, array_name=NAME), transform, wanted)
        self._known = known

    def declare(self, path: Path) -> Leaf:
        self.types[path] = typed(super().declare(path), ".".join(path), self._known)
        return self.types[path]


class _Bound(NamedTuple):
    """The recipe bound to one form of array. `leaves` has each column as stored and as it is read."""

    program: Program
    leaves: dict[Path, tuple[Leaf, Leaf]]


class Server:
    """Serves one data module. Binding a recipe takes longer than running it, so programs are kept by form."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._saved = self._known = nothing_known()
        self._known_from: str | None = None
        self._bound: dict[str, _Bound] = {}
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_bound": {}}

    def known_types(self) -> KnownTypes:
        """What the checkpoint and the open files tell. This opens none. The training files count most."""
        split = self._catalog.first_open()
        if split is not None and split.name != self._known_from:
            found = types_of(split, self._catalog.recipe)
            self._known = merged(self._saved, found) if split.name == "train" else merged(found, self._saved)
            self._known_from, self._bound = split.name, {}
        return self._known

    def restore(self, saved: KnownTypes | None) -> None:
        """Takes over the types in a checkpoint, if it has any."""
        if saved is not None and saved["explode"] == list(self._catalog.recipe.explode):
            self._saved = self._known = copy.deepcopy(saved)
            self._known_from, self._bound = None, {}

    def to_batch(self, events: Any) -> Any:
        if not isinstance(events, ak.Array):
            raise ValueError(
                f"events must be an ak.Array, not a {type(events).__name__}. For one event of an array, "
                "pass events[i : i + 1]."
            )
        fitted = self._catalog.fitted(self._catalog.options.num_workers or 0, predicting=True)
        read = self._read_transformed if self._catalog.transform else self._read
        program, columns = read(events, self.known_types())
        # Sizes that these events show must not hold for the next call, or for another thread's.
        program = copy.copy(program)
        program.shapes = {key: list(sizes) for key, sizes in program.shapes.items()}
        chunk = explode(program, Chunk(np.arange(len(events)), columns, NAME, 0, None))
        return assemble(_copied(tensors(program, cut(program, chunk), fitted)), program)

    def _read(self, events: Any, known: KnownTypes) -> tuple[Program, dict[Path, Column]]:
        layout = events.layout
        form = layout.form
        bound = self._bound.get(key := form.to_json())
        if bound is None:
            # Bound to an empty array of the same form, the program keeps none of the caller's memory alive.
            program, reader = self._bind(ak.Array(form.length_zero_array()), known)
            leaves = {path: (reader.dataset.common(path), reader.types[path]) for path in program.paths}
            if len(self._bound) >= _MOST_FORMS:
                self._bound = {}
            bound = self._bound[key] = _Bound(program, leaves)
        seen: dict[bytes, Level] = {}
        columns = {}
        for path, (stored, leaf) in bound.leaves.items():
            column = plain_column(layout, stored, seen)
            columns[path] = _through_arrow(events, stored, leaf) if column is None else column
        return bound.program, columns

    def _read_transformed(self, events: Any, known: KnownTypes) -> tuple[Program, dict[Path, Column]]:
        """Only running `transform` shows what it gives, so nothing is kept between calls."""
        program, reader = self._bind(events, known)
        chunks = [
            chunk
            for number, rows in enumerate(reader.dataset.chunk_rows(reader.stored(program.paths)).tolist())
            for chunk, _ in reader.read(number, program.paths, rows)
        ] or [reader.empty()]
        return program, {path: end_to_end([each.columns[path] for each in chunks]) for path in program.paths}

    def _bind(self, events: Any, known: KnownTypes) -> tuple[Program, ChunkReader]:
        catalog = self._catalog
        reader = _ArrayReader(events, catalog.transform, catalog.wanted(), known)
        recipe, absent = without_absent_targets(catalog.recipe.for_split("predict"), reader, has_group=False)
        program = Program(recipe, reader)
        program.shapes = known_shapes(program, known)
        if not self._warned.issuperset(absent):
            self._warned.update(absent)
            warnings.warn(
                f"to_batch: events lack the columns of {', '.join(absent)}, so batches do too. This is said "
                "only once.",
                stacklevel=1,
            )
        return program, reader


def _through_arrow(events: Any, stored: Leaf, leaf: Leaf) -> Column:
    try:
        return to_column(to_arrow(events, [stored.path]).column(0), stored, leaf)
    except Unusable as error:
        raise DataError(f'the column "{leaf.name}" in {NAME}: {error}.') from None


def _copied(flat: Flat) -> Flat:
    """A flat whose arrays share no memory with the columns, or with each other."""

    def ragged(each: Ragged) -> Ragged:
        return Ragged(each.offsets.copy(), {name: array.copy() for name, array in each.arrays.items()})

    return Flat(
        {name: array.copy() for name, array in flat.event.items()},
        {name: ragged(each) for name, each in flat.nodes.items()},
        flat.links,
    )
