"""Turns runs of rows that share a key into events."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from tqdm import tqdm

from jaggraph._commands.convert.keys import as_keys, conform
from jaggraph._commands.convert.lookup import Lookup
from jaggraph._commands.convert.sources import Source, blaming, plain, undescribed
from jaggraph._errors import DataError


@dataclass
class Span:
    """The events that start in one file.

    The first `skip` rows end an earlier file's event, and this file's last event takes the rows that
    the spans in `tails` skip.
    """

    source: Source
    key: str
    skip: int = 0
    tails: list["Span"] = field(default_factory=list)

    def events(self, progress: Callable[[int], object]) -> Iterator[pa.Table]:
        """Tables of whole events, at least one. Keys and partitions stay plain; the rest become lists."""
        held = None
        for hits in self._hits(progress):
            held = hits if held is None else pa.concat_tables([held, hits])
            starts = _starts(as_keys(held[self.key], self.key, self.source.file.name))
            # The last event may go on in the next table.
            if len(starts) > 1:
                yield self._nest(held[: starts[-1]], starts[:-1])
                held = held[starts[-1] :]
        assert held is not None
        yield self._nest(held, np.arange(min(len(held), 1)))

    def notes(self) -> Iterator[str]:
        if self.tails:
            names = ", ".join(tail.source.file.name for tail in self.tails)
            yield f'the last event of {self.source.file.name} goes on in {names}, by its "{self.key}".'

    def _hits(self, progress: Callable[[int], object]) -> Iterator[pa.Table]:
        seen = 0
        for table in map(_plain, self.source.tables(progress=progress)):
            yield table[max(self.skip - seen, 0) :]
            seen += len(table)
        for tail in self.tails:
            left = tail.skip
            for rest in map(_plain, tail.source.tables()):
                if set(rest.column_names) != set(table.column_names):
                    raise DataError(
                        f"the last event of {self.source.file.name} goes on in {tail.source.file.name}, "
                        "which has other columns. Choose the common ones with --columns."
                    )
                yield rest[:left].select(table.column_names).cast(table.schema)
                if (left := left - len(rest)) <= 0:
                    break

    def _nest(self, hits: pa.Table, starts: NDArray[np.int64]) -> pa.Table:
        offsets = pa.array(np.append(starts, len(hits)), pa.int32())
        columns = {name: hits[name].take(starts) for name in (self.key, *self.source.partitions)}
        for name in (name for name in hits.column_names if name not in columns):
            columns[name] = pa.ListArray.from_arrays(offsets, hits[name].combine_chunks())
        return pa.table(columns, metadata=hits.schema.metadata)


def find_spans(sources: Sequence[Source], key: str, scratch: Path) -> list[Span]:
    """Reads every key once, to find the events that cross files and to prove that no key comes back."""
    spans = [Span(source, key) for source in sources]
    with tqdm(desc="Checking keys", total=sum(s.rows for s in sources), unit="row", unit_scale=True) as bar:
        if any(source.rows for source in sources):
            repeat = Lookup(_event_keys(spans, key, bar.update), scratch).repeat()
            if repeat:
                raise _scattered(key, *repeat)
    return spans


def _event_keys(
    spans: Sequence[Span], key: str, progress: Callable[[int], object]
) -> Iterator[tuple[str, pa.Table]]:
    """The key of each run of rows. Sets `skip` and `tails` on the way."""
    last: pa.Array | None = None
    owner = spans[0]
    for span in spans:
        name = span.source.file.name
        for table in filter(len, span.source.tables([key], progress)):
            with blaming(span.source.file, errors=pa.ArrowException):
                keys = as_keys(table[key], key, name)
            if last is not None:
                keys = conform(keys, last.type, key, name, owner.source.file.name)
            starts = _starts(keys)
            # An event has one value of each partition, so it cannot go on in another one.
            if (
                last is not None
                and keys[:1].equals(last)
                and owner.source.partitions == span.source.partitions
            ):
                starts = starts[1:]
                if owner is not span:
                    owner.tails += [] if span.skip else [span]
                    span.skip += int(starts[0]) if len(starts) else len(keys)
            if len(starts):
                owner, firsts = span, keys.take(starts)
                # Shuffled hits show here, before a key for nearly every hit is written to disk.
                counts = pc.value_counts(firsts)
                if len(counts) < len(firsts):
                    raise _scattered(key, _commonest(counts), name, name)
                yield name, pa.table({key: firsts})
            last = keys[-1:]


def _starts(keys: pa.Array) -> NDArray[np.int64]:
    """The first row of each run of equal keys."""
    if len(keys) == 0:
        return np.arange(0)
    return np.flatnonzero(np.append(True, pc.not_equal(keys[1:], keys[:-1])))


def _plain(table: pa.Table) -> pa.Table:
    columns = [plain(column) for column in table.columns]
    return pa.table(columns, names=table.column_names, metadata=undescribed(table).schema.metadata)


def _commonest(counts: pa.StructArray) -> Any:
    return counts.field("values")[int(np.argmax(counts.field("counts")))].as_py()


def _scattered(key: str, value: Any, first: str, second: str) -> DataError:
    if first == second:
        return DataError(
            f"{key} {value!r} comes back after other events in {first}. If those rows are one event, sort "
            f'the file by "{key}" first; if they are two, group by a column that is unique to an event.'
        )
    return DataError(
        f"{key} {value!r} is in both {first} and {second}. If those rows are one event, sort the rows of all "
        f'files by "{key}" first; if each file numbers its own events, convert the files one at a time.'
    )
