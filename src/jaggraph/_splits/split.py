"""One split: a dataset, the share of its rows that belongs to the split, and the recipe bound to it.

Applies a function to a bounded, seeded sample of a split's events.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import awkward as ak
import numpy as np

from jaggraph._dataset.chunks import ChunkReader
from jaggraph._dataset.reader import check_unchanged, describe_files
from jaggraph._dataset.row_groups import Rows
from jaggraph._dataset.sample import Draw, draw_sample
from jaggraph._expressions.terms import ENTRY, Path
from jaggraph._offsets import Array
from jaggraph._prepare.edges import EdgeValues
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.pipeline import prepare
from jaggraph._prepare.program import Fitted, Program
from jaggraph._settings.recipe import Recipe
from jaggraph._splits.fractions import Share
from jaggraph._splits.pairs import PairCheck
from jaggraph._workers import with_progress

_FIRST_ROWS = 32


class Split:
    """The events of train, val, test or predict. `order` has the group names that `group()` numbers.

    The files with the numbers `left_out` are not read, and give no events. Their rows keep their numbers.

    Attributes:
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
        left_out: Sequence[int] = (),
    ) -> None:
        self.left_out, self._is_read = list(left_out), ~np.isin(reader.dataset.file, left_out)
        self.name, self.reader, self.dataset, self.share = name, reader, reader.dataset, share
        self.numbers = [order.index(name) if name in order else None for name in self.dataset.names]
        self.recipe, self.program = recipe, Program(recipe, reader, has_group=None not in self.numbers)
        self._measure(check_first_rows)
        (self.blank,) = prepare(self.program.no_rows(), self.program, Fitted())
        for relation in recipe.relations:
            EdgeValues(self.program, relation, self.blank).check()

    def chunks(
        self,
        number: int,
        paths: Collection[Path],
        rows: Rows | None = None,
    ) -> Generator[ak.Array, None, None]:
        """The split's rows in a row group, decoded `rows` at a time."""
        if not self._is_read[number]:
            return
        group, rows = (
            self.group_of(number),
            rows or int(self.dataset.chunk_rows(self.reader.stored(paths), number)),
        )
        for chunk, *_ in self.reader.read(number, paths, rows, group):
            yield self.own_rows(chunk)

    def rows_at(self, entries: Array) -> Iterator[ak.Array]:
        """The rows with those rising numbers, even of files that are left out.

        A row group is decoded only as far as its last wanted row.
        """
        paths = self.program.paths
        numbers = self.dataset.first.searchsorted(entries, "right") - 1
        unchanged: set[int] = set()
        for number in np.unique(numbers).tolist():
            check_unchanged(self.dataset.reader(number), unchanged)
            wanted = entries[numbers == number]
            rows = int(self.dataset.chunk_rows(self.reader.stored(paths), number))
            for chunk, *_ in self.reader.read(number, paths, rows, self.group_of(number)):
                found = ak.to_numpy(chunk[ENTRY])
                keep = np.isin(found, wanted)
                if keep.any():
                    yield chunk[keep]
                if found[-1] >= wanted[-1]:
                    break

    def flats(
        self, number: int, program: Program, fitted: Fitted, rows: int | None = None
    ) -> Generator[Flat, None, None]:
        """The events of a row group, prepared by the split's program or by one that it gave for a scan."""
        for chunk in self.chunks(number, program.paths, rows):
            yield from prepare(chunk, program, fitted)

    def group_of(self, number: int) -> int | None:
        """What `group()` gives in a row group."""
        return self.numbers[int(self.dataset.group[number])]

    def own_rows(self, chunk: ak.Array) -> ak.Array:
        """Leaves out the rows that a fraction gives to another split."""
        if self.share is None:
            return chunk
        first = int(chunk[ENTRY][0])
        return chunk[self.share.chosen(first, first + len(chunk))]

    def _measure(self, check_first_rows: bool) -> None:
        """Prepares the first rows, and more while the size of some tensor's inner axis is still unknown.

        That also shows lists that differ in length, before any training.
        """
        recipe, sizes = self.recipe, self.program.sizes
        nodes = {
            name: replace(own, outputs={key: output.unrounded() for key, output in own.outputs.items()})
            for name, own in recipe.nodes.items()
        }
        trial = self.program.only(
            nodes,
            {key: each.unrounded() for key, each in recipe.event.items()},
            with_edges=True,
            with_places=True,
        )
        list(prepare(trial.no_rows(), trial, Fitted()))
        pairs = PairCheck(self.program)
        rows = np.minimum(self.chunk_rows(trial.paths), _FIRST_ROWS).tolist()
        flats = (
            flat for number, each in enumerate(rows) for flat in self.flats(number, trial, Fitted(), each)
        )
        with closing(flats):
            while check_first_rows or any(None in own for own in sizes.values()) or pairs.wants_events:
                if (flat := next(flats, None)) is None:
                    break
                check_first_rows = False
                pairs.note(flat)
        for own in sizes.values():
            own[:] = [size or 0 for size in own]
        pairs.finish(self.dataset.readers[0].name)

    def identities(self, paths: Iterable[Path]) -> list[str | None] | None:
        """What changes whenever those columns do; `None` if nothing would, as for an array or `transform`."""
        files = [reader.version_id for reader in self.dataset.readers]
        return None if None in files or any(map(self.reader.is_transformed, paths)) else files

    @cached_property
    def rows(self) -> Array:
        """The split's rows in each row group, before any cut."""
        rows = self.dataset.rows
        if self.share is not None:
            rows = np.array(
                [self.share.count(*ends) for ends in pairwise(self.dataset.first.tolist())], np.int64
            )
        return np.where(self._is_read, rows, 0)

    def sizes(self, paths: Collection[Path]) -> Array:
        """The decoded bytes that those columns take in each row group."""
        return self.dataset.sizes(self.reader.stored(paths))

    def chunk_rows(self, paths: Collection[Path]) -> Array:
        return self.dataset.chunk_rows(self.reader.stored(paths))

    def describe(self) -> str:
        """Tells this split's files from others, wherever they lie."""
        return describe_files(self.dataset.readers, self.dataset.file_group)


R = TypeVar("R")
SAMPLE_BYTES = 1 << 30


def sampled(
    split: Split,
    program: Program,
    fitted: Fitted,
    function: Callable[[Flat], R],
    seed: int,
    workers: int,
    label: str,
    budget: int = SAMPLE_BYTES,
) -> Iterator[tuple[R, float, int]]:
    """For each sampled flat: `function` of it, the weight of each of its events, and its named group.

    A split of up to `budget` decoded bytes is used whole, with weights of 1.
    """
    dataset = split.dataset

    def read(draw: Draw) -> list[tuple[R, float, int]]:
        number, chosen, results = draw.row_group, draw.chosen(), list[R]()
        with closing(split.chunks(number, program.paths)) as chunks:
            for chunk in chunks:
                rows = chunk[chosen[ak.to_numpy(chunk[ENTRY]) - dataset.first[number]]]
                results += (function(flat) for flat in prepare(rows, program, fitted) if len(flat))
        return [(result, draw.weight, int(dataset.group[number])) for result in results]

    draws = draw_sample(dataset, split.sizes(program.paths), budget, seed)
    for results in with_progress(read, draws, workers, label):
        yield from results
