"""Refuses splits whose cuts do not part the events of the files that they share."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from jaggraph._disk import tables
from jaggraph._errors import DataError
from jaggraph._offsets import Array
from jaggraph._prepare.weights import Fitted
from jaggraph._recipe.fingerprint import digest
from jaggraph._scan.counting import cache_key
from jaggraph._scan.split import Split
from jaggraph._scan.team import Team
from jaggraph._sources.reader import FileReader, Reader

_SUBENTRY_BITS = 26  # An event is numbered by its row, and in these last bits by its place in the row.


def refuse_shared_rows(first: Split, second: Split, team: Team, workers: int) -> None:
    """Reads the columns of the two cuts in the files that both splits have. A `team` must call together."""
    keys = [cache_key(split, split.program.counting(()).paths, None) for split in (first, second)]
    key = digest(["shared rows", *sorted(map(str, keys))]) if all(keys) else None
    if all(team.gather(key is not None and tables.load(key) is not None)):
        return
    pairs = list(_same_files(first, second))
    label = f"Comparing {first.name} and {second.name}"
    shared = team.map(partial(_shared_events, first, second), pairs, workers, label)
    for (file, _), (count, row) in zip(pairs, shared, strict=True):
        if count:
            raise DataError(
                f"{first.name} and {second.name} share {sum(count for count, _ in shared):,} event(s) that "
                f"pass the cuts of both, such as row {row} of {first.dataset.readers[file].name}. A folder "
                "also means the folders inside it. Name the files apart, or give the splits cuts that no "
                "event passes both of."
            )
    if key and team.rank == 0:
        tables.save(key, np.zeros(1))


def _same_files(first: Split, second: Split) -> Iterator[tuple[int, int]]:
    """The numbers that each shared file has in the two splits."""
    theirs: dict[Any, list[int]] = {}
    for file, reader in enumerate(second.dataset.readers):
        theirs.setdefault(_place(reader), []).append(file)
    for file, reader in enumerate(first.dataset.readers):
        for other in theirs.get(_place(reader), ()):
            if reader.rows.sum() != second.dataset.readers[other].rows.sum():
                raise DataError(
                    f"{first.name} and {second.name} both read {reader.name}, but make other events of its "
                    "rows, so nothing shows that their cuts part them. Give both the same Source."
                )
            yield file, other


def _place(reader: Reader) -> Any:
    base: Any = reader.base
    return (base.file.place, base.tree) if isinstance(base, FileReader) else id(base.events)


def _shared_events(first: Split, second: Split, files: tuple[int, int]) -> tuple[int, int]:
    """How many events of one file are in both splits, and the row of the first of them."""
    shared = np.intersect1d(_events(first, files[0]), _events(second, files[1]), assume_unique=True)
    return len(shared), int(shared[0] >> _SUBENTRY_BITS) if len(shared) else 0


def _events(split: Split, file: int) -> Array:
    program, start = split.program.counting(()), split.dataset.file_start[file]
    events = [np.empty(0, np.int64)]
    for number in split.dataset.row_groups(file):
        for flat in split.flats(number, program, Fitted()):
            rows = flat.event["entry"] - start
            events.append((rows << _SUBENTRY_BITS) + flat.event.get("subentry", 0))
    return np.concatenate(events)
