"""Adds the columns of another table to events, by a key."""

import re
from collections.abc import Iterator, Sequence
from glob import has_magic
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from jaggraph._cli.convert.csv_table import CSV_SUFFIXES, CsvInput, parse_keys
from jaggraph._cli.convert.inputs import Input, blaming, partition_values, plain, undescribed
from jaggraph._cli.convert.keys import as_keys, conform
from jaggraph._cli.convert.lookup import Lookup
from jaggraph._cli.convert.pairing import partners
from jaggraph._cli.convert.stored import UNNAMED_INDEX, StoredInput
from jaggraph._errors import DataError
from jaggraph._recipe.secrets import without_secrets
from jaggraph._sources.file import File
from jaggraph._sources.files import PARQUET_SUFFIXES, find_files
from jaggraph._sources.formats import format_by_name, format_by_start


class Join:
    """One `--join TABLE:KEY`. `columns` maps the table's names to their names in the output."""

    def __init__(self, text: str) -> None:
        table, _, self.key = text.rpartition(":")
        # Before the path of a URL, a colon starts a port or a password.
        if not table or not self.key or self.key.startswith("//") or re.search("://[^/]*$", table):
            raise ValueError(
                f'--join takes TABLE:KEY, such as truth.parquet:event_no, not "{without_secrets(text)}".'
            )
        self._table, self._name = table, without_secrets(table)
        self.files = files = find_files([table], "--join", suffixes=PARQUET_SUFFIXES + CSV_SUFFIXES)
        self._parts = [self._open(*pair) for pair in zip(files, partition_values(files), strict=True)]
        names = [part.columns for part in self._parts]
        for file, own in zip(files, names, strict=True):
            if odd := set(own) ^ set(names[0]):
                raise DataError(
                    f'--join: the column "{min(odd)}" is in only one of {files[0].name} and {file.name}. '
                    "Name the files of one table."
                )
        self.columns = {name: name for name in names[0] if name != self.key}
        self._lookup: Lookup | None = None
        self._partners: dict[File, Input] = {}

    def pair(self, events: Sequence[tuple[File, str]]) -> None:
        """If the table is a glob, gives each event's file, which comes with its name, its own file of it."""
        if has_magic(self._table) and not self.files[0].name.endswith(self._name):
            parts = {part.file: part for part in self._parts}
            self._partners = {
                file: parts[own] for file, own in partners(events, self.files, self._table).items()
            }

    def begin(self, file: File) -> None:
        """Prepares for the events of `file`."""
        if self._partners:
            self._parts, self._lookup = [self._partners[file]], None
            self._name = self._parts[0].file.name

    def avoid(self, taken: set[str]) -> None:
        """Puts the table's name before each column name that is `taken`."""
        path = Path(re.split(r"[*?\[]", self._name)[0])
        prefix = re.sub(r"\W+", "_", path.stem).strip("_") or "joined"
        for name in [name for name in self.columns if name in taken]:
            while self.columns[name] in taken or self.columns[name] in self.columns.keys() - {name}:
                self.columns[name] = f"{prefix}_{self.columns[name]}"
            taken = taken | {self.columns[name]}

    def notes(self) -> Iterator[str]:
        yield from (note for part in self._parts for note in part.notes)
        for name, output in self.columns.items():
            if name != output:
                yield f'"{name}" of {self._name} is written as "{output}", because its name is taken.'

    def leftovers(self, events: int) -> Iterator[str]:
        """A note on the rows that none of the `events` matched, given that each matched its own."""
        if self._lookup and (left := self._lookup.rows - events):
            yield f"{left:,} of the {self._lookup.rows:,} rows of {self._name} have no hits and are left out."

    def extend(self, events: pa.Table, file: str, scratch: Path) -> pa.Table:
        """`events` with the table's columns: plain for a plain key, and lists for a list of keys."""
        column, offsets, nulls = plain(events[self.key]), None, None
        if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            lengths = pc.list_value_length(column).fill_null(0)
            offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32())
            nulls = column.is_null().combine_chunks()
            column = pc.list_flatten(column)
        rows = self._rows(as_keys(column, self.key, file), file, scratch)
        events = undescribed(events)
        for name, output in self.columns.items():
            values = rows[name].combine_chunks()
            nested = values if offsets is None else pa.ListArray.from_arrays(offsets, values, mask=nulls)
            events = events.append_column(output, nested)
        return events

    def _rows(self, keys: pa.Array, file: str, scratch: Path) -> pa.Table:
        if self._lookup is None:
            # A file with no rows may have lost its key's type, which a CSV table is read by.
            if len(keys) == 0:
                return self._schema(keys.type).empty_table()
            self._lookup = self._load(keys.type, scratch)
        # Many hits share a sensor, so each distinct key is looked up once.
        coded = keys.dictionary_encode()
        rows = self._lookup.find(conform(coded.dictionary, self._lookup.key_type, self.key, file, self._name))
        if len(missing := np.flatnonzero(rows < 0)):
            values = ", ".join(map(repr, coded.dictionary.take(missing[:5]).to_pylist()))
            raise DataError(
                f"{self._name} has no row for {self.key} {values}{', ...' * (len(missing) > 5)} of {file}. "
                "Join the table that belongs to this file, or add the rows; their values may be null."
            )
        return self._lookup.take(rows).take(coded.indices)

    def _load(self, key_type: pa.DataType, scratch: Path) -> Lookup:
        schema = self._schema(key_type)

        def chunks() -> Iterator[tuple[str, pa.Table]]:
            yield self._name, schema.empty_table()
            for part in tqdm(self._parts, desc=f"Indexing {self._name}", unit="file", delay=1, leave=False):
                file = part.file
                for table in filter(len, part.tables()):
                    with blaming(file, "join"):
                        keys = table[self.key]
                        if isinstance(part, CsvInput) and self.key in part.stored:
                            keys = parse_keys(keys, key_type, self.key, file.name)
                        keys = as_keys(keys, self.key, file.name)
                        keys = conform(keys, schema[0].type, self.key, file.name, "the table's other files")
                        values = [plain(table[name]) for name in self.columns]
                        chunk = pa.table([keys, *values], names=schema.names).cast(schema)
                    yield file.name, chunk

        lookup = Lookup(chunks(), scratch)
        if repeat := lookup.repeat():
            value, first, second = repeat
            where = f"twice in {first}" if first == second else f"in both {first} and {second}"
            raise DataError(
                f"{self.key} {value!r} is {where}. A joined table needs one row per key: keep one."
            )
        return lookup

    def _schema(self, key_type: pa.DataType) -> pa.Schema:
        """The key, then the columns, in types that hold the values of all the table's files."""
        schemas, key_types = [], []
        for part in self._parts:
            table = part.empty(part.columns)
            schemas.append(pa.schema({name: plain(table[name]).type for name in self.columns}))
            if part.rows:
                key_types.append(as_keys(table[self.key], self.key, part.file.name).type)
        try:
            schema = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(
                f"the files of {self._name} differ: {error}. Store each column with one type."
            ) from None
        return schema.insert(0, pa.field(self.key, [*key_types, key_type][0]))

    def _open(self, file: File, partitions: dict[str, pa.Scalar]) -> Input:
        is_csv = not (format_by_name(file) or format_by_start(file))
        input_ = CsvInput(file, partitions, self.key) if is_csv else StoredInput(file, partitions)
        input_.choose(None, [self.key])
        # Row numbers left over from pandas say nothing about an event.
        input_.columns = [name for name in input_.columns if name != UNNAMED_INDEX or name == self.key]
        return input_
