"""Turns rows of hits into events: consecutive rows that share their keys, or all the rows of a file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from jaggraph._cli.convert.inputs import Input, blaming, plain, row_bar, undescribed
from jaggraph._cli.convert.keys import as_keys, combined, conform
from jaggraph._cli.convert.lookup import Lookup
from jaggraph._errors import DataError


@dataclass
class FileEvents:
    """The events that start in one file.

    The first `skip` rows end an earlier file's event, and this file's last event takes the rows that
    the files in `tails` skip.
    """

    input: Input
    keys: Sequence[str]
    skip: int = 0
    tails: list["FileEvents"] = field(default_factory=list)

    def events(self, progress: Callable[[int], object]) -> Iterator[pa.Table]:
        """Tables of whole events, at least one. Keys and partitions stay plain; the rest become lists."""
        held = None
        for hits in self._hits(progress):
            held = hits if held is None else pa.concat_tables([held, hits])
            starts = _starts([as_keys(held[key], key, self.input.file.name) for key in self.keys])
            # The last event may go on in the next table.
            if len(starts) > 1:
                yield self._nest(held[: starts[-1]], starts[:-1])
                held = held[starts[-1] :]
        assert held is not None
        yield self._nest(held, np.arange(min(len(held), 1)))

    def notes(self) -> Iterator[str]:
        if self.tails:
            names = ", ".join(tail.input.file.name for tail in self.tails)
            keys = ", ".join(self.keys)
            yield f'the last event of {self.input.file.name} goes on in {names}, by its "{keys}".'

    def _hits(self, progress: Callable[[int], object]) -> Iterator[pa.Table]:
        seen = 0
        for table in map(_plain, self.input.tables(progress=progress)):
            yield table[max(self.skip - seen, 0) :]
            seen += len(table)
        for tail in self.tails:
            left = tail.skip
            for rest in map(_plain, tail.input.tables()):
                if set(rest.column_names) != set(table.column_names):
                    raise DataError(
                        f"the last event of {self.input.file.name} goes on in {tail.input.file.name}, "
                        "which has other columns. Choose the common ones with --columns."
                    )
                yield rest[:left].select(table.column_names).cast(table.schema)
                if (left := left - len(rest)) <= 0:
                    break

    def _nest(self, hits: pa.Table, starts: NDArray[np.int64]) -> pa.Table:
        offsets = pa.array(np.append(starts, len(hits)), pa.int32())
        columns = {name: hits[name].take(starts) for name in (*self.keys, *self.input.partitions)}
        for name in (name for name in hits.column_names if name not in columns):
            columns[name] = pa.ListArray.from_arrays(offsets, hits[name].combine_chunks())
        return pa.table(columns, metadata=hits.schema.metadata)


def whole_file(input_: Input, progress: Callable[[int], object]) -> Iterator[pa.Table]:
    """One event with all the file's rows, even if it has none."""
    hits = _plain(pa.concat_tables(input_.tables(progress=progress)))
    columns = {name: pa.repeat(value, 1) for name, value in input_.partitions.items()}
    for name in (name for name in hits.column_names if name not in columns):
        columns[name] = pa.ListArray.from_arrays([0, len(hits)], hits[name].combine_chunks())
    yield pa.table(columns, metadata=hits.schema.metadata)


def find_events(inputs: Sequence[Input], keys: Sequence[str], scratch: Path) -> list[FileEvents]:
    """Reads every key once, to find the events that cross files and to prove that no key comes back."""
    files = [FileEvents(input_, keys) for input_ in inputs]
    with row_bar("Checking keys", inputs) as bar:
        found = _event_keys(files, keys, bar.update)
        if (first := next(found, None)) and (repeat := Lookup(chain([first], found), scratch).repeat()):
            raise _scattered(keys, *repeat)
    return files


def _event_keys(
    files: Sequence[FileEvents], names: Sequence[str], progress: Callable[[int], object]
) -> Iterator[tuple[str, pa.Table]]:
    """The key of each event, and the name of its file. Sets `skip` and `tails` on the way."""
    last: list[pa.Array] = []
    owner = files[0]
    for file in files:
        name = file.input.file.name
        for table in filter(len, file.input.tables(names, progress)):
            with blaming(file.input.file, "group"):
                keys = [as_keys(table[key], key, name) for key in names]
            for place, before in enumerate(last):
                keys[place] = conform(keys[place], before.type, names[place], name, owner.input.file.name)
            starts = _starts(keys)
            # An event has one value of each partition, so it cannot go on in another one.
            if [key[:1] for key in keys] == last and owner.input.partitions == file.input.partitions:
                starts = starts[1:]
                if owner is not file:
                    owner.tails += [] if file.skip else [file]
                    file.skip += int(starts[0]) if len(starts) else len(table)
            if len(starts):
                owner, firsts = file, combined([key.take(starts) for key in keys])
                # Shuffled hits show here, before a key for nearly every hit is written to disk.
                counts = pc.value_counts(firsts)
                if len(counts) < len(firsts):
                    raise _scattered(names, _commonest(counts), name, name)
                yield name, pa.table({"key": firsts})
            last = [key[-1:] for key in keys]


def _starts(keys: Sequence[pa.Array]) -> NDArray[np.int64]:
    """The first row, and every row in which some key differs from the row before."""
    if len(keys[0]) == 0:
        return np.arange(0)
    changes = reduce(pc.or_, (pc.not_equal(key[1:], key[:-1]) for key in keys))
    return np.flatnonzero(np.append(True, changes))


def _plain(table: pa.Table) -> pa.Table:
    columns = [plain(column) for column in table.columns]
    return pa.table(columns, names=table.column_names, metadata=undescribed(table).schema.metadata)


def _commonest(counts: pa.StructArray) -> Any:
    return counts.field("values")[int(np.argmax(counts.field("counts")))].as_py()


def _scattered(keys: Sequence[str], value: Any, first: str, second: str) -> DataError:
    key = ", ".join(keys)
    shown = repr(value) if len(keys) == 1 else f"({value.decode(errors='replace')})"
    if first == second:
        return DataError(
            f"{key} {shown} comes back after other events in {first}. If those rows are one event, sort "
            f'the file by "{key}" first; if they are two, add a column that tells them apart to --group-by.'
        )
    return DataError(
        f"{key} {shown} is in both {first} and {second}. If those rows are one event, sort the rows of all "
        f'files by "{key}" first; if each file numbers its own events, convert the files one at a time.'
    )
