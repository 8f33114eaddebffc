"""Opens the files, and reads a bounded sample that is spread over them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaggraph._commands.inspect.names import counted, printable
from jaggraph._commands.inspect.profile import Profile, joined, profile_of
from jaggraph._errors import DataError
from jaggraph._read.column import Array
from jaggraph._read.dataset import Dataset
from jaggraph._read.files import find_files
from jaggraph._read.parquet import ParquetReader
from jaggraph._read.schema import Leaf
from jaggraph._spec.secrets import without_secrets

SAMPLE_BYTES = 128 << 20
MOST_GROUPS = 256
MOST_COLUMN_CHUNKS = 20_000


class BadFiles(DataError):
    """Files cannot be opened. The message has a line for each, safe to print."""


@dataclass(frozen=True)
class Sample:
    """Columns of the same events, which come from the starts of the row groups `groups`, `rows` from each."""

    dataset: Dataset
    columns: list[Profile]
    groups: Array
    rows: Array
    mismatched: dict[str, str]  # the error for each column that is not the same in all files

    @property
    def events(self) -> int:
        return int(self.rows.sum())

    @property
    def complete(self) -> bool:
        return self.events == int(self.dataset.first[-1])


def open_dataset(sources: Sequence[str]) -> Dataset:
    """Reads every file's footer. The error names all the bad files, not just the first."""
    try:
        return Dataset("FILES", {None: sources})
    except DataError as first:
        files, errors = find_files(sources, "FILES"), []
        for file in files:
            try:
                ParquetReader(file, (), without_secrets)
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
    groups = spread(dataset, int(np.clip(MOST_COLUMN_CHUNKS // max(len(readable), 1), 8, MOST_GROUPS)))
    rows = dataset.rows[groups]
    if len(groups):
        size = dataset.sizes([leaf.path for leaf in readable])[groups].sum()
        rows = np.ceil(rows * min(1, events / rows.sum(), SAMPLE_BYTES / size)).astype(np.int64)
        pieces = [
            next(read_group(dataset, n, readable, count)) for n, count in zip(groups, rows, strict=True)
        ]
        profiles |= {column[0].name: joined(column) for column in zip(*pieces, strict=True)}
    return Sample(dataset, list(profiles.values()), groups, rows, mismatched)


def spread(dataset: Dataset, most: int) -> Array:
    """At most `most` row groups: one of every file if that many allow it, and the rest evenly spaced."""
    if len(dataset) <= most:
        return np.arange(len(dataset))
    _, starts, counts = np.unique(dataset.file, return_index=True, return_counts=True)
    middles: Array = starts + counts // 2
    if len(middles) >= most:
        return middles.take(np.linspace(0, len(middles) - 1, most).round().astype(int))
    return np.union1d(middles, np.linspace(0, len(dataset) - 1, most - len(middles)).round().astype(int))


def read_group(dataset: Dataset, number: int, leaves: Sequence[Leaf], rows: int) -> Iterator[list[Profile]]:
    """Those columns of a row group, `rows` at a time."""
    reader = dataset.reader(number)
    own = [found for leaf in leaves if (found := dataset.locate(reader, leaf.path))]
    for batch in dataset.read(number, [leaf.path for leaf in leaves], int(rows)):
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        yield [profile_of(arrays[a.path[0]], a, common) for a, common in zip(own, leaves, strict=True)]
