"""Opens the files, and profiles the columns of a sample of their rows."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import awkward as ak
import numpy as np
import pyarrow as pa

from jaggraph._apps.arguments import counted
from jaggraph._apps.inspect.names import BadFiles, printable
from jaggraph._apps.inspect.profile import Profile
from jaggraph._dataset.columns import column_of
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import TextOptions, open_file
from jaggraph._dataset.sample import Draw, draw_sample
from jaggraph._dataset.schema import Leaf
from jaggraph._errors import DataError, Unusable
from jaggraph._expressions.lists import joined
from jaggraph._formats.opening import event_files, open_dataset
from jaggraph._settings.source import Source
from jaggraph._workers import Workers, default_workers

SAMPLE_BYTES = 128 << 20
FEWEST_ROW_GROUPS = 16
MOST_ROW_GROUPS = 256
MOST_COLUMN_CHUNKS = 20_000


@dataclass(frozen=True)
class Sample:
    """The profile of each column, over the rows that the `draws` chose."""

    dataset: Dataset
    columns: list[Profile]
    draws: list[Draw]
    mismatched: dict[str, str]  # the error for each column that is not the same in all files

    @property
    def events(self) -> int:
        return sum(draw.count for draw in self.draws)


def open_source(source: Source) -> Dataset:
    """Reads every file's footer. The error names all the bad files, not just the first."""
    try:
        return open_dataset("FILES", {None: [source]})
    except DataError as first:
        files, errors = list(event_files("FILES", [source])), []
        for file in files:
            try:
                open_file(file, None, TextOptions(source.csv))
            except DataError as error:
                errors.append(printable(str(error)))
        if len(errors) < 2:
            raise first
        heading = f"{len(errors)} of {counted(len(files), 'file')} cannot be read:"
        raise BadFiles("\n  ".join([heading, *errors])) from None


def read_sample(dataset: Dataset, leaves: Sequence[Leaf], events: int) -> Sample:
    """About `events` events of those columns, or as many as `SAMPLE_BYTES` hold."""
    profiles: dict[str, Profile] = {}
    readable, mismatched = [], {}
    for leaf in leaves:
        try:
            common = dataset.common(leaf.path)
        except DataError as error:
            mismatched[leaf.name] = str(error)
            profiles[leaf.name] = Profile(leaf, problem=str(error))
            continue
        profiles[leaf.name] = Profile(common, problem="it is part of a map" if leaf.kind == "map" else None)
        readable += [common] if leaf.kind != "map" else []
    paths = [leaf.path for leaf in readable]
    most = min(max(MOST_COLUMN_CHUNKS // max(len(readable), 1), FEWEST_ROW_GROUPS), MOST_ROW_GROUPS)
    draws = draw_sample(
        dataset,
        dataset.sizes(paths),
        SAMPLE_BYTES,
        most_rows=events,
        fewest_row_groups=FEWEST_ROW_GROUPS,
        most_row_groups=most,
    )
    chunk_rows = dataset.chunk_rows(paths)

    def read(draw: Draw) -> list[Profile]:
        chosen, start, kept = draw.chosen(), 0, []
        for batch in dataset.read(draw.row_group, paths, int(chunk_rows[draw.row_group])):
            keep = chosen[start : start + len(batch)]
            start += len(batch)
            kept.append(batch if keep.all() else batch.take(np.flatnonzero(keep)))
        return _profiles(dataset, draw.row_group, readable, pa.concat_batches(kept))

    with closing(Workers(default_workers(1), "inspect", give_way=False)) as workers:
        parts = list(workers.map(read, draws if readable else [], len(draws)))
    profiles |= {column[0].name: _joined(column) for column in zip(*parts, strict=True)}
    return Sample(dataset, list(profiles.values()), draws, mismatched)


def read_row_group(
    dataset: Dataset, number: int, leaves: Sequence[Leaf], rows: int
) -> Iterator[list[Profile]]:
    """Those columns of a row group, `rows` consecutive rows at a time."""
    for batch in dataset.read(number, [leaf.path for leaf in leaves], int(rows)):
        yield _profiles(dataset, number, leaves, batch)


def _profiles(dataset: Dataset, number: int, leaves: Sequence[Leaf], batch: pa.RecordBatch) -> list[Profile]:
    def profile(common: Leaf) -> Profile:
        own = dataset.locate(dataset.reader(number), common.path)
        assert own is not None
        try:
            return Profile(common, ak.Array(column_of(batch, own, common)))
        except Unusable as error:
            return Profile(common, problem=str(error))

    return list(map(profile, leaves))


def _joined(parts: Sequence[Profile]) -> Profile:
    """The events of all the parts, or the first part that has a problem."""
    for part in (part for part in parts if part.problem or len(parts) == 1):
        return part
    return Profile(parts[0].leaf, joined([part.array for part in parts], axis=0))
