"""One split: a dataset, the rows of it that belong to the split, and the recipe bound to it.

There are two ways to go over a split ahead of training. `scan` reads all of it once, and keeps the result in
the index. `sample` reads a bounded part.
"""

import math
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Generic, NamedTuple, TypeVar

import awkward as ak
import numpy as np

from jaggraph._dataset.chunks import ChunkReader
from jaggraph._dataset.pieces import Piece, joinable, read_pieces
from jaggraph._dataset.reader import check_unchanged, describe_files
from jaggraph._dataset.row_groups import Rows
from jaggraph._dataset.sample import Draw, draw_sample
from jaggraph._expressions.terms import ENTRY, Path
from jaggraph._files import store
from jaggraph._hashing import NODES, SAMPLE, derived, digest, generator
from jaggraph._offsets import Array
from jaggraph._prepare.edges import EdgeValues
from jaggraph._prepare.exploding import Backlog, events_in_part, explode, in_parts, values_per_event
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.nodes import EVALUATION
from jaggraph._prepare.pipeline import prepare, prepare_events
from jaggraph._prepare.program import Fitted, Program
from jaggraph._settings.recipe import Output
from jaggraph._splits.fractions import SplitRows
from jaggraph._splits.pairs import PairCheck
from jaggraph._workers import Team, with_progress

R = TypeVar("R")

SAMPLE_BYTES = 1 << 30
_FIRST_ROWS = 32  # that are prepared when a split is opened
_TASK_ROWS = 1 << 17  # about, for a worker of a scan


class Sampled(NamedTuple, Generic[R]):
    """What a function gave for one sampled chunk.

    Attributes:
        scale: How many of the split's events each of the chunk's stands for.
        group: The chunk's named group, as an index into `dataset.names`.
    """

    result: R
    scale: float
    group: int


class Split:
    """The events of train, val, test or predict.

    Attributes:
        share: Which rows are the split's, if `val` or `test` is a fraction of the same files.
        group_numbers: What `group()` gives for each of `dataset.names`, or `None`.
        left_out: The numbers of the files that are not read, and give no events. Their rows keep their
            numbers.
        empty: The flat of no events, which has every array's type and shape.
        needs_values: Whether the columns' types left something open that only some events could show.
    """

    def __init__(
        self,
        name: str,
        reader: ChunkReader,
        program: Program,
        share: SplitRows | None = None,
        group_numbers: Sequence[int | None] = (None,),
        check_first_rows: bool = True,
        left_out: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.reader = reader
        self.dataset = reader.dataset
        self.program = program
        self.recipe = program.recipe
        self.share = share
        self.group_numbers = list(group_numbers)
        self.left_out = list(left_out)
        self._is_read = ~np.isin(self.dataset.file, left_out)  # for each row group

        self._measure(check_first_rows)
        (self.empty,) = prepare(program.no_rows(), program, Fitted())
        for relation in self.recipe.relations:
            EdgeValues(program, relation, self.empty).check()

    def _measure(self, check_first_rows: bool) -> None:
        """Prepares the first rows, and more while the size of some tensor's inner axis is still unknown.

        That also shows lists that differ in length, before any training.
        """
        nodes = {
            name: replace(collection, outputs=_unrounded(collection.outputs))
            for name, collection in self.recipe.nodes.items()
        }
        trial = self.program.only(nodes, _unrounded(self.recipe.event), with_edges=True, with_places=True)
        list(prepare(trial.no_rows(), trial, Fitted()))  # which notes the sizes that are needed
        inner_sizes = self.program.sizes.values()
        pairs = PairCheck(self.program)

        def wants_more() -> bool:
            return pairs.wants_events or any(None in sizes for sizes in inner_sizes)

        self.needs_values = wants_more()
        if check_first_rows or self.needs_values:
            with closing(self._small_flats(trial)) as flats:
                for flat in flats:
                    pairs.note(flat)
                    if not wants_more():
                        break
        for sizes in inner_sizes:
            sizes[:] = [size or 0 for size in sizes]  # The files have only empty lists there.
        pairs.finish(self.dataset.readers[0].name)

    def _small_flats(self, program: Program) -> Generator[Flat, None, None]:
        for number, rows in enumerate(self.chunk_rows(program.paths).tolist()):
            for piece in self.read([number], program.paths, min(rows, _FIRST_ROWS)):
                for chunk in self.join([piece], program.paths):
                    yield from prepare(chunk, program, Fitted())

    # What is known without reading

    @cached_property
    def rows(self) -> Array:
        """The split's rows in each row group, before any cut."""
        rows = self.dataset.rows
        if self.share is not None:
            bounds = pairwise(self.dataset.first.tolist())
            rows = np.array([self.share.count(start, stop) for start, stop in bounds], np.int64)
        return np.where(self._is_read, rows, 0)

    @cached_property
    def description(self) -> str:
        """Tells this split's files from others, wherever they lie."""
        return describe_files(self.dataset.readers, self.dataset.file_group)

    @property
    def fractions(self) -> list[float] | None:
        """Those of val and test, if either is taken from the same files."""
        return None if self.share is None else [self.share.val, self.share.test]

    def version_ids(self, paths: Iterable[Path]) -> list[str | None] | None:
        """What changes whenever those columns do; `None` if nothing would, as for an array or `transform`."""
        ids = [reader.version_id for reader in self.dataset.readers]
        return None if None in ids or any(map(self.reader.is_transformed, paths)) else ids

    def sizes(self, paths: Collection[Path]) -> Array:
        """The decoded bytes that those columns take in each row group."""
        return self.dataset.sizes(self.reader.stored(paths))

    def chunk_rows(self, paths: Collection[Path], number: int | slice = slice(None)) -> Array:
        """How many rows of each row group, or of one, to decode at a time."""
        return self.dataset.chunk_rows(self.reader.stored(paths), number)

    def group_of(self, number: int) -> int | None:
        """What `group()` gives in a row group."""
        return self.group_numbers[int(self.dataset.group[number])]

    # Read, join and prepare: the way from the files to tensors, for the loader and for every scan

    def read(
        self, numbers: Iterable[int], paths: Collection[Path], rows: Rows | None = None
    ) -> Generator[Piece, None, None]:
        """What is needed for those columns of some row groups, decoded `rows` or else a chunk at a time."""
        stored = self.reader.stored(paths)
        for number in map(int, numbers):
            if self._is_read[number]:
                piece_rows = rows or int(self.dataset.chunk_rows(stored, number))
                yield from read_pieces(self.dataset, number, stored, piece_rows, as_records=True)

    def join(
        self, pieces: Iterable[Piece], paths: Collection[Path], chunk_share: float = 1
    ) -> Generator[ak.Array, None, None]:
        """The split's rows among some pieces, in chunks of some megabytes, or of that share of them."""
        for alike in joinable(self.dataset, pieces, self.reader.stored(paths), chunk_share):
            groups = None
            if None not in self.group_numbers:
                of_pieces = np.array([self.group_of(piece.row_group) for piece in alike])
                groups = of_pieces.repeat([len(piece.stored) for piece in alike])
            chunk, _ = self.reader.joined(alike, paths, groups)
            alike.clear()  # which frees the pieces, now that they have been copied
            yield self.own_rows(chunk)

    def own_rows(self, chunk: ak.Array) -> ak.Array:
        """Leaves out the rows that a fraction gives to another split."""
        if self.share is None:
            return chunk
        return chunk[self.share.chosen(ak.to_numpy(chunk[ENTRY]))]

    def prepare(
        self,
        pieces: Iterable[Piece],
        program: Program,
        fitted: Fitted | None = None,
        salt: int | None = EVALUATION,
        chunk_share: float = 1,
        backlogs: Mapping[int, Backlog] | None = None,
    ) -> Generator[tuple[int, Flat], None, None]:
        """Joins and prepares some pieces. Gives their events as flats of one row group, with its number.

        `program` is the split's own, or one from its `only`. No flat is empty.

        `backlogs` has one for each row group. Once a chunk explodes into more than can be prepared at once,
        its events and all later ones go there instead, for the caller to prepare when it needs them.
        """
        has_backlog = False
        for chunk in self.join(pieces, program.paths, chunk_share):
            events = explode(chunk, program)
            if backlogs is not None:
                in_part = events_in_part(events, program)
                has_backlog = has_backlog or in_part < len(events)
                if has_backlog:
                    for number, start, stop in self._by_row_group(ak.to_numpy(events[ENTRY])):
                        backlogs[number].add(events[start:stop], in_part)
                    continue
            for part in in_parts(events, program):
                for flat in prepare_events(part, program, fitted or Fitted(), salt):
                    for number, start, stop in self._by_row_group(flat.event["entry"]):
                        yield number, flat.between(start, stop)

    def _by_row_group(self, entries: Array) -> Iterator[tuple[int, int, int]]:
        """The number of each row group among some rising `entries`, and where its own start and stop."""
        start = 0
        while start < len(entries):
            number = int(self.dataset.first.searchsorted(entries[start], "right")) - 1
            stop = int(entries.searchsorted(self.dataset.first[number + 1]))
            yield number, start, stop
            start = stop

    def chunks(self, numbers: Iterable[int], paths: Collection[Path]) -> Generator[ak.Array, None, None]:
        """The split's rows in the row groups with those rising numbers."""
        return self.join(self.read(numbers, paths), paths)

    def flats(
        self, numbers: Iterable[int], program: Program, fitted: Fitted | None = None
    ) -> Generator[tuple[int, Flat], None, None]:
        """The events of the row groups with those rising numbers, in order, as `prepare` gives them."""
        return self.prepare(self.read(numbers, program.paths), program, fitted)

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
            rows = int(self.chunk_rows(paths, number))
            for chunk, _, _ in self.reader.read(number, paths, rows, self.group_of(number)):
                in_chunk = ak.to_numpy(chunk[ENTRY])
                is_wanted = np.isin(in_chunk, wanted)
                if is_wanted.any():
                    yield chunk[is_wanted]
                if in_chunk[-1] >= wanted[-1]:
                    break

    # Scans and samples

    def scan(
        self,
        name: str,
        program: Program,
        function: Callable[[Any], Array],
        team: Team,
        depends_on: Sequence[Any] | None = (),
        tasks: Sequence[Any] | None = None,
    ) -> Array:
        """Runs `function` over the whole split, and joins its results. All of a `team` must call together.

        The result is kept in the index, so that later runs need not read the files.

        Args:
            name: For the progress bar. It also tells one kind of scan from another.
            program: What `function` prepares the events with.
            function: Gets the numbers of some consecutive row groups of one named group.
            depends_on: Plain values that the result depends on, besides the files and the split's cut. With
                `None`, it is not kept.
            tasks: What `function` gets, in place of row groups. There is at least one.
        """
        key = None if depends_on is None else self.scan_key(name, program, depends_on)
        table = None if key is None else store.load(key)
        all_have_it = all(team.gather(table is not None))
        if table is None or not all_have_it:
            table = np.concatenate(team.map(function, self._tasks() if tasks is None else tasks, name))
            if key is not None and team.rank == 0:
                store.save(key, table)
        return table

    def scan_key(self, name: str, program: Program, depends_on: Sequence[Any] = ()) -> str | None:
        """The name of a scan's result in the index; `None` where nothing would show that it is stale."""
        files = self.version_ids(program.paths)
        if files is None:
            return None
        groups = [self.dataset.group.tolist(), self.dataset.names, self.group_numbers, self.left_out]
        cut = self.recipe.cut.term.digest if self.recipe.cut else None
        exploded = [expression.term.digest for expression in self.recipe.exploded.values()]
        events = [self.share, cut, self.program.event_lists, self.recipe.explode, *exploded]
        return digest([name, files, groups, events, *depends_on])

    def _tasks(self) -> list[Array]:
        """The row groups, in parts that are worth giving to a worker. No part spans two named groups."""
        dataset = self.dataset
        begins_task = (np.diff(dataset.first[:-1] // _TASK_ROWS) != 0) | (np.diff(dataset.group) != 0)
        return np.split(np.arange(len(dataset)), np.flatnonzero(begins_task) + 1)

    def sample(
        self,
        name: str,
        program: Program,
        function: Callable[[Flat], R],
        fitted: Fitted | None = None,
        *,
        seed: int = 0,
        workers: int = 0,
        budget: int | None = None,
    ) -> Iterator[Sampled[R]]:
        """Applies `function` to each chunk of a seeded sample that is spread over all the files.

        A split of up to `budget` decoded bytes is used whole, with a scale of 1. `name` is for the progress
        bar.
        """
        budget = budget or SAMPLE_BYTES
        sizes = self.sizes(program.paths)
        sampled_bytes = min(int(sizes.sum()), budget)
        # Training sees windows from all over its events, and not only the middle ones.
        salt = derived(seed, NODES) if self.name == "train" else EVALUATION

        def read(draw: Draw) -> list[Sampled[R]]:
            number = draw.row_group
            is_chosen = draw.chosen()
            group = int(self.dataset.group[number])
            rng = generator(seed, SAMPLE, 2, number)
            budget_per_row = sizes[number] / self.dataset.rows[number] * budget / sampled_bytes
            results = []
            with closing(self.chunks([number], program.paths)) as chunks:
                for chunk in chunks:
                    rows = chunk[is_chosen[ak.to_numpy(chunk[ENTRY]) - self.dataset.first[number]]]
                    events, scale = _thinned(explode(rows, program), program, budget_per_row * len(rows), rng)
                    for part in in_parts(events, program):
                        for flat in filter(len, prepare_events(part, program, fitted or Fitted(), salt)):
                            result = function(program.with_positions(flat))
                            results.append(Sampled(result, draw.weight * scale, group))
            return results

        draws = draw_sample(self.dataset, sizes, budget, seed)
        for results in with_progress(read, draws, workers, name):
            yield from results


def _thinned(
    events: ak.Array, program: Program, most_bytes: float, rng: np.random.Generator
) -> tuple[ak.Array, float]:
    """Some of the events, if overlapping windows make them too large; and how many each then stands for."""
    event_bytes = np.float32().itemsize * values_per_event(events, program)
    if event_bytes * len(events) <= most_bytes:
        return events, 1
    count = math.ceil(most_bytes / event_bytes)
    return events[np.sort(rng.choice(len(events), count, replace=False))], len(events) / count


def _unrounded(outputs: Mapping[str, Output]) -> dict[str, Output]:
    return {name: output.unrounded() for name, output in outputs.items()}
