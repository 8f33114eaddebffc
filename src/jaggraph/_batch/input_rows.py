"""Reads a split's rows again, for something that has to line its results up with the input.

`InputRows` is the whole interface. It gives Arrow, NumPy and batches, and knows nothing of predictions.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
import pyarrow as pa

from jaggraph._batch.assembly import Assembly, assemble, one_batch
from jaggraph._dataset.arrow_arrays import cast, field_in, pruned
from jaggraph._dataset.chunks import TRIAL_ROWS
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.memory import to_arrow
from jaggraph._dataset.pieces import read_pieces
from jaggraph._dataset.schema import Leaf
from jaggraph._expressions.terms import ENTRY, Path
from jaggraph._offsets import Array, offsets_of
from jaggraph._prepare.exploding import events_in_rows
from jaggraph._prepare.flat import PLACE, Pool
from jaggraph._prepare.pipeline import prepare
from jaggraph._prepare.program import Fitted, Program
from jaggraph._splits.split import Split


class KeptNodes(NamedTuple):
    """The nodes of a collection that a batch has, after the cut, the sort and the limit.

    Attributes:
        offsets: Where each event's kept nodes begin, `[B + 1]`.
        stored_numbers: Each kept node's number in its event's list in the file, `[N]`.
        stored_counts: How many nodes each event has in the file, `[B]`.
    """

    offsets: Array
    stored_numbers: Array
    stored_counts: Array


class InputChunk:
    """Consecutive rows of one file, also those that are cut or that belong to another split.

    Attributes:
        entries: The `entry` of each row.
        event_offsets: Where each row's events begin among the chunk's. Only with `explode` can a row have
            more or fewer than one.
        copies: The copied columns, as Arrow arrays.
    """

    def __init__(self, rows: ak.Array, copies: dict[str, Any], split: Split, program: Program) -> None:
        self._rows = rows
        self._split = split
        self._program = program
        self.copies = copies
        self.entries: Array = ak.to_numpy(rows[ENTRY])
        if program.recipe.explode:
            self.event_offsets = offsets_of(events_in_rows(rows, program))
        else:
            self.event_offsets = np.arange(len(rows) + 1)

    def kept_nodes(self, is_wanted: Array) -> dict[str, KeptNodes]:
        """The nodes of the wanted events that pass the cut. `is_wanted` has a value for each event.

        The cut, sort and limit are worked out again: in evaluation they never vary.
        """
        pool = Pool(prepare(self._split.own_rows(self._rows), self._program, Fitted()))
        event_numbers = self.event_offsets[pool.values("entry") - self.entries[0]]
        if self._split.recipe.explode:
            event_numbers = event_numbers + pool.values("subentry")
        flat = pool.take(np.flatnonzero(is_wanted[event_numbers]))
        return {
            collection: KeptNodes(nodes.offsets, nodes.arrays[PLACE], flat.stored_counts[collection])
            for collection, nodes in flat.nodes.items()
        }


class InputRows:
    """The rows of a split.

    Args:
        fitted: The statistics that batches are made with.
        columns: The input columns to copy: names, structs or glob patterns.

    Attributes:
        copied_schema: Types that hold the copied columns of every file.
        copied_samples: Tables of those columns, with the first rows of each kind of file.
    """

    def __init__(self, split: Split, fitted: Fitted, columns: Sequence[str]) -> None:
        self._split = split
        self._fitted = fitted
        self._copied = _CopiedColumns(split, columns)
        self.copied_schema = self._copied.schema
        self.copied_samples = self._copied.samples

    def column_names(self) -> list[str]:
        """The columns that are decoded for the batches, and those that are copied."""
        for_batches = self._split.reader.stored(self._split.program.paths)
        return [".".join(path) for path in (*for_batches, *self._copied.paths)]

    def chunks(self, row_groups: range, collections: Collection[str]) -> Iterator[InputChunk]:
        """Every row of those row groups, in order. `InputChunk.kept_nodes` will tell of `collections`."""
        split = self._split
        without_tensors = {name: replace(split.recipe.nodes[name], outputs={}) for name in collections}
        program = split.program.only(without_tensors)
        program.with_places = True
        paths = program.paths if collections else program.explode_paths

        # What is joined to the rows tends to grow with the input, so all that was read sizes the chunks.
        sizing_paths = split.reader.stored([*split.program.paths, *self._copied.paths])
        for row_group in row_groups:
            chunk_rows = int(split.dataset.chunk_rows(sizing_paths, row_group))
            chunks = split.reader.read(row_group, paths, chunk_rows, split.group_of(row_group))
            copied_chunks = self._copied.read(row_group, chunk_rows)
            for (rows, *_), copies in zip(chunks, copied_chunks, strict=True):
                yield InputChunk(rows, copies, split, program)

    def batch_of(self, entries: Array, how: Assembly) -> Any:
        """One batch of the events in the rows with those rising numbers, even of files that are left out."""
        return one_batch(self._split.rows_at(entries), self._split.program, self._fitted, how)

    def empty_batch(self, how: Assembly) -> Any:
        """A batch of no events, which has every tensor."""
        return assemble(self._split.empty, self._split.program, how)


class _CopiedColumns:
    """Input columns as Arrow, with the values and types that the files have.

    A column that `transform` replaces is copied as the function returns it, in the order of the batches.
    """

    def __init__(self, split: Split, names: Sequence[str]) -> None:
        self._reader = split.reader
        self._dataset = split.dataset
        paths = [path for name in names for path in _paths(split.dataset, name)]
        self.paths = list(dict.fromkeys(paths))
        self._is_transformed = any(self._reader.is_transformed(path) for path in self.paths)
        self.samples = self._first_rows(left_out=set(split.left_out))
        schemas = [table.schema for table in self.samples]
        if not schemas:
            schemas = [self._schema_without_rows()]
        self.schema = pa.unify_schemas(schemas, promote_options="permissive")

    def read(self, row_group: int, chunk_rows: int) -> Iterator[dict[str, Any]]:
        """The columns of each chunk of a row group, with the types of `schema`."""
        for table in self._tables(row_group, chunk_rows):
            yield {field.name: cast(table[field.name], field.type) for field in self.schema}

    def _first_rows(self, left_out: Collection[int]) -> list[Any]:
        """The first rows of a row group of each kind of file, which show its types."""
        row_group_by_schema = {}
        for row_group, file in enumerate(self._dataset.file.tolist()):
            if file not in left_out:
                row_group_by_schema[self._dataset.readers[file].schema] = row_group
        num_rows = TRIAL_ROWS if self._is_transformed else 1
        return [next(self._tables(row_group, num_rows)) for row_group in row_group_by_schema.values()]

    def _schema_without_rows(self) -> Any:
        """The schema of files with no row to show it. Lists and structs get the null type, which fits any."""
        types = {}
        for path in self.paths:
            leaf = self._dataset.common(path)
            is_nested = bool(leaf.shape) or len(leaf.path) > 1
            types[leaf.column] = pa.null() if is_nested else leaf.type
        return pa.schema(types)

    def _tables(self, row_group: int, chunk_rows: int) -> Iterator[Any]:
        """Each chunk of a row group, with the types of its file."""
        reader = self._dataset.reader(row_group)
        located = [self._dataset.locate(reader, path) for path in self.paths]
        leaves = [leaf for leaf in located if leaf]
        named_paths = [leaf.named_path for leaf in leaves]
        stored_paths = self._reader.stored(self.paths)
        for _, first_entry, stored in read_pieces(self._dataset, row_group, stored_paths, chunk_rows):
            columns = _stored_columns(stored, leaves)
            if self._is_transformed:
                entries = np.arange(first_entry, first_entry + len(stored))
                changed = to_arrow(self._reader.changes(stored, entries), named_paths)
                columns.update(zip(changed.schema.names, changed.columns, strict=True))
            # A struct that `transform` gets whole has more fields than are copied.
            table = pa.table(columns)
            schema = pa.schema(pruned(table.schema, named_paths))
            yield pa.table([cast(table[field.name], field.type) for field in schema], schema=schema)


def _stored_columns(stored: Any, leaves: Sequence[Leaf]) -> dict[str, Any]:
    """The top-level columns that hold those leaves. `stored` is an Arrow batch, or a slice of an array."""
    if isinstance(stored, ak.Array):
        stored = to_arrow(stored, [leaf.path for leaf in leaves])
    columns = {}
    for leaf in leaves:
        column = stored[leaf.path[0]]
        if leaf.path != leaf.named_path:
            column = field_in(column, leaf.path[1:2])
        columns[leaf.column] = column
    # Parquet holds a duration as a plain integer.
    time_types = {leaf.name: leaf.type for leaf in leaves if leaf.kind == "time" and not leaf.shape}
    return {name: cast(column, time_types.get(name, column.type)) for name, column in columns.items()}


def _paths(dataset: Dataset, name: str) -> list[Path]:
    """The leaves of a column, of a struct, or of those that match a glob. A glob skips `entry`."""
    return [path for path in dataset.matching(name) if path != ("entry",) or name == "entry"]
