"""One split: a dataset, the share of its rows that belongs to the split, and the recipe bound to it."""

import hashlib
from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from threading import Event
from typing import Any

import numpy as np

from jaggraph._extract.extractor import Extractor
from jaggraph._order.shares import Share
from jaggraph._read.chunks import ChunkReader
from jaggraph._read.column import Array, Chunk
from jaggraph._spec.expression import Path
from jaggraph._spec.recipe import Recipe

_PROBE_ROWS = 32


def digest(items: Iterable[Any]) -> str:
    """A short name for a list of plain values."""
    return hashlib.blake2b(repr(list(items)).encode(), digest_size=16).hexdigest()


class Split:
    """`order` has the group names that `group()` numbers."""

    def __init__(
        self, name: str, reader: ChunkReader, recipe: Recipe, share: Share | None, order: Sequence[str]
    ) -> None:
        self.name, self.reader, self.dataset, self.share = name, reader, reader.dataset, share
        self.numbers = [order.index(name) if name in order else None for name in self.dataset.names]
        self.extractor = Extractor(recipe, reader, None if None in self.numbers else 0)
        self.recipe = recipe
        if len(self.dataset):
            rows = min(_PROBE_ROWS, int(self.chunk_rows(self.extractor.paths)[0]))
            with closing(self.chunks(0, self.extractor.paths, rows)) as chunks:
                self.extractor.probe(next(chunks))

    def rows(self) -> Array:
        """The split's rows in each row group, before any cut."""
        return self.dataset.rows if self.share is None else np.diff(self.share.before(self.dataset.first))

    def sizes(self, paths: Collection[Path]) -> Array:
        """The decoded bytes that those columns take in each row group."""
        return self.dataset.sizes(self.reader.stored(paths))

    def chunk_rows(self, paths: Collection[Path]) -> Array:
        return self.dataset.chunk_rows(self.reader.stored(paths))

    def whole_chunks(
        self, number: int, paths: Collection[Path], rows: int, stop: Event | None = None, hold: bool = True
    ) -> Generator[tuple[Chunk, Array | None, dict[str, Any]], None, None]:
        """Every row of a row group: each chunk, which of its rows are the split's, and its Arrow columns."""
        group = self.numbers[self.dataset.group[number]]
        for chunk, arrays in self.reader.read(number, paths, rows, stop, hold):
            chosen = self.share.chosen(chunk.entry[0], chunk.entry[-1] + 1) if self.share else None
            yield replace(chunk, group=group), chosen, arrays

    def chunks(
        self, number: int, paths: Collection[Path], rows: int, stop: Event | None = None, hold: bool = True
    ) -> Generator[Chunk, None, None]:
        """The split's events in a row group that pass the cut, from `rows` rows at a time."""
        for chunk, chosen, _ in self.whole_chunks(number, paths, rows, stop, hold):
            yield self.extractor.select(chunk, chosen)

    def describe(self) -> str:
        """Tells this split's files from others, wherever they lie."""
        readers = self.dataset.readers
        layout = [
            [reader.digest for reader in readers],
            self.dataset.rows.tolist(),
            self.dataset.group.tolist(),
        ]
        return f"{self.dataset.first[-1]} rows in {len(readers)} file(s), checksum {digest(layout)[:8]}"
