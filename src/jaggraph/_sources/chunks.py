"""Reads chosen columns of a dataset as chunks, through the user's `transform`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._errors import DataError, did_you_mean
from jaggraph._recipe.expression import Path
from jaggraph._sources.arrow import DTYPES, to_column
from jaggraph._sources.column import Chunk, Column, Unusable, even_level
from jaggraph._sources.dataset import Dataset, NoColumn
from jaggraph._sources.memory import schema_of, to_arrow
from jaggraph._sources.schema import Leaf, Schema


@dataclass(frozen=True)
class Transform:
    function: Callable[[Any], Any]
    columns: Sequence[str]


class ChunkReader:
    """A dataset whose columns are its own and those that `transform` gives, which come first."""

    def __init__(self, dataset: Dataset, transform: Transform | None, wanted: Collection[str]) -> None:
        self.dataset, self._transform, self._wanted = dataset, transform, wanted
        self.types: dict[Path, Leaf] = {}
        self._inputs: list[Path] = []
        self._made: Schema | None = None
        if transform is not None and len(dataset):
            try:
                self._inputs = [path for name in transform.columns for path in dataset.under(name)]
            except DataError as error:
                raise DataError(f"columns: {error}") from None
            rows = min(1024, int(dataset.chunk_rows(self._inputs)[0]))
            self._sample = self._transformed(next(dataset.read(0, self._inputs, rows)), 0)
            self._made = schema_of(self._sample, wanted)

    def declare(self, path: Path) -> Leaf:
        """Finds a column's type in the schema. `read` then holds the column to it."""
        if made := self._made and self._made.find(path):
            leaf = made[0]
        else:
            try:
                leaf = self.dataset.common(path)
            except NoColumn as error:
                if self._made is None:
                    raise
                names = did_you_mean(".".join(path), self._sample.fields)
                raise NoColumn(f"{error} transform does not give it either. {names}") from None
        if leaf.kind == "map":
            raise DataError(f'"{leaf.name}" is part of a map. Store it as a list of structs.')
        self.types[path] = leaf
        return leaf

    def leaves(self) -> list[Leaf]:
        """Every column that can be declared."""
        return [*(self._made.leaves if self._made else ()), *self.dataset.leaves()]

    def is_made(self, path: Path) -> bool:
        """Whether the column comes from `transform`."""
        return bool(self._made and self._made.find(path))

    def stored(self, paths: Collection[Path]) -> list[Path]:
        """The columns that must be decoded to give `paths`."""
        direct = [path for path in paths if not self.is_made(path)]
        return direct if len(direct) == len(paths) else list(dict.fromkeys(direct + self._inputs))

    def empty(self) -> Chunk:
        """No events, with the types of all declared columns."""
        columns = {}
        for path, leaf in self.types.items():
            values = np.zeros(0, DTYPES.get(leaf.kind, np.float32))
            columns[path] = Column(values, None, (even_level(0, 0),) * len(leaf.shape))
        return Chunk(np.zeros(0, np.int64), columns, self.dataset.readers[0].name, 0, None)

    def read(
        self, number: int, paths: Collection[Path], rows: int, stop: Event | None = None, hold: bool = True
    ) -> Iterator[tuple[Chunk, dict[str, Any]]]:
        """Row group `number`, `rows` at a time: each chunk, and the Arrow columns it was made from."""
        dataset = self.dataset
        reader, start = dataset.reader(number), int(dataset.first[number])
        leaves = {path: dataset.locate(reader, path) for path in paths if not self.is_made(path)}
        for batch in dataset.read(number, self.stored(paths), rows, stop, hold):
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            found = {path: (leaf, arrays[leaf.path[0]]) for path, leaf in leaves.items() if leaf}
            if len(leaves) < len(paths):
                found |= self._made_columns(batch, number, [path for path in paths if path not in leaves])
                arrays |= {leaf.path[0]: array for leaf, array in found.values()}
            entry = np.arange(start, start + batch.num_rows)
            columns: dict[Path, Column] = {}
            chunk = Chunk(
                entry,
                columns,
                reader.name,
                int(dataset.file_start[dataset.file[number]]),
                int(dataset.group[number]),
            )
            for path, (leaf, array) in found.items():
                try:
                    columns[path] = _sharing_offsets(to_column(array, leaf, self.types[path]), chunk)
                except Unusable as error:
                    raise DataError(f'the column "{leaf.name}" in {chunk.place(error)}: {error}.') from None
            start += batch.num_rows
            yield chunk, arrays

    def _transformed(self, batch: Any, number: int) -> Any:
        assert self._transform is not None
        names = list(dict.fromkeys(path[0] for path in self._inputs))
        events = self._transform.function(to_awkward({name: batch.column(name) for name in names}))
        if not isinstance(events, ak.Array) or not events.fields or len(events) != batch.num_rows:
            name = self.dataset.reader(number).name
            raise DataError(
                f"transform must return an ak.Array of the {batch.num_rows} events it was given from "
                f"{name}, with more fields. To drop events, use cut."
            )
        return events

    def _made_columns(self, batch: Any, number: int, paths: list[Path]) -> dict[Path, tuple[Leaf, Any]]:
        events = self._transformed(batch, number)
        arrow = to_arrow(events, (self.types[path].path for path in paths))
        schema, found = Schema(arrow.schema), {}
        for path in paths:
            leaf, first = next(iter(schema.find(path)), None), self.types[path]
            if leaf is None or (
                leaf.kind != "null" and (leaf.kind, len(leaf.shape)) != (first.kind, len(first.shape))
            ):
                raise DataError(
                    f'transform gave "{first.name}" as {first.describe()} at first, but as '
                    f"{leaf.describe() if leaf else 'nothing'} for "
                    f"{self.dataset.reader(number).name}. Give it one type."
                )
            found[path] = leaf, arrow.column(leaf.path[0])
        return found


def to_awkward(arrays: dict[str, Any]) -> Any:
    """Arrow columns as awkward events, with option types only where there are nulls."""

    def usual(layout: Any, continuation: Callable[[], Any], **_: Any) -> Any:
        layout = continuation()
        if layout.is_option and not layout.mask_as_bool(valid_when=False).any():
            layout = layout.project()
        # Several of awkward's functions, such as `sort`, fail on Arrow's 32-bit offsets.
        return layout.to_ListOffsetArray64(False) if layout.is_list and not layout.is_regular else layout

    return ak.Array({name: ak.transform(usual, ak.from_arrow(array)) for name, array in arrays.items()})


def _sharing_offsets(column: Column, chunk: Chunk) -> Column:
    """Parallel lists share one offsets object, so that later stages compare them by identity."""
    if not column.levels or column.levels[0].stretch is not None:
        return column
    for level in (other.levels[0] for other in chunk.columns.values() if other.levels):
        if level.stretch is None and level.offsets.tobytes() == column.levels[0].offsets.tobytes():
            return column.below().under(level)
    return column
