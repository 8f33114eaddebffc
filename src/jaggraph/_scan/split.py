"""One split: a dataset, the share of its rows that belongs to the split, and the recipe bound to it."""

from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from threading import Event
from typing import Any

import numpy as np

from jaggraph._expressions.program import Program
from jaggraph._prepare.fitted import Fitted
from jaggraph._prepare.steps import cut, explode, measure, tensors
from jaggraph._recipe.expression import Path
from jaggraph._recipe.recipe import Recipe
from jaggraph._scan.held_out import Share
from jaggraph._sources.chunks import ChunkReader
from jaggraph._sources.column import Array, Chunk
from jaggraph._sources.reader import describe_files

_MEASURED_ROWS = 32


class Split:
    """The events of train, val, test or predict. `order` has the group names that `group()` numbers.

    Attributes:
        empty: The chunk of no events.
        blank: The flat of no events, which has every array's type and shape.
    """

    def __init__(
        self,
        name: str,
        reader: ChunkReader,
        recipe: Recipe,
        share: Share | None,
        order: Sequence[str],
        check_first_rows: bool = True,
    ) -> None:
        self.name, self.reader, self.dataset, self.share = name, reader, reader.dataset, share
        self.numbers = [order.index(name) if name in order else None for name in self.dataset.names]
        self.recipe, self.program = recipe, Program(recipe, reader)
        self.empty = explode(self.program, replace(reader.empty(), group=None if None in self.numbers else 0))
        self._measure(check_first_rows)
        self.blank = tensors(self.program, self.empty, Fitted())

    def _measure(self, check_first_rows: bool) -> None:
        """Reads the first rows, and more while the size of some tensor's inner axis is still unknown."""
        program = self.program
        measure(program, cut(program, self.empty))
        with closing(self.all_chunks(_MEASURED_ROWS)) as chunks:
            while check_first_rows or any(None in sizes for sizes in program.shapes.values()):
                if (chunk := next(chunks, None)) is None:
                    break
                measure(program, chunk)
                check_first_rows = False
        for sizes in program.shapes.values():
            sizes[:] = [size or 0 for size in sizes]

    def all_chunks(self, most_rows: int | None = None) -> Generator[Chunk, None, None]:
        """`chunks` of every row group in turn, with all the columns that a batch needs."""
        for number, rows in enumerate(self.chunk_rows(self.program.paths).tolist()):
            yield from self.chunks(number, self.program.paths, min(rows, most_rows or rows))

    def identities(self, paths: Iterable[Path]) -> list[str | None] | None:
        """What changes whenever those columns do; `None` if nothing would, as for an array or `transform`."""
        files = [reader.identity for reader in self.dataset.readers]
        return None if None in files or any(map(self.reader.is_made, paths)) else files

    @cached_property
    def rows(self) -> Array:
        """The split's rows in each row group, before any cut."""
        if self.share is None:
            return self.dataset.rows
        return np.array([self.share.count(*ends) for ends in pairwise(self.dataset.first.tolist())], np.int64)

    def sizes(self, paths: Collection[Path]) -> Array:
        """The decoded bytes that those columns take in each row group."""
        return self.dataset.sizes(self.reader.stored(paths))

    def chunk_rows(self, paths: Collection[Path]) -> Array:
        return self.dataset.chunk_rows(self.reader.stored(paths))

    def read(
        self, number: int, paths: Collection[Path], rows: int, stop: Event | None = None, hold: bool = True
    ) -> Generator[tuple[Chunk, dict[str, Any]], None, None]:
        """A row group's rows, the split's or not, `rows` at a time: chunks and their Arrow columns."""
        group = self.numbers[self.dataset.group[number]]
        for chunk, arrays in self.reader.read(number, paths, rows, stop, hold):
            yield replace(chunk, group=group), arrays

    def holds(self, chunk: Chunk) -> Array | None:
        """Which events of a chunk are the split's, where a fraction shares the rows out; else `None`."""
        if self.share is None or not len(chunk.entry):
            return None
        first, last = int(chunk.entry[0]), int(chunk.entry[-1])
        held: Array = self.share.chosen(first, last + 1)[chunk.entry - first]
        return held

    def chunks(
        self, number: int, paths: Collection[Path], rows: int, stop: Event | None = None, hold: bool = True
    ) -> Generator[Chunk, None, None]:
        """Read, explode, cut: the split's events in a row group, from `rows` rows at a time."""
        for chunk, _ in self.read(number, paths, rows, stop, hold):
            events = explode(self.program, chunk)
            yield cut(self.program, events, self.holds(events))

    def describe(self) -> str:
        """Tells this split's files from others, wherever they lie."""
        return describe_files(self.dataset.readers, self.dataset.file_group)
