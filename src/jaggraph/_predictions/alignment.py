"""Joins the ranks' predictions to the input: a row for each of its rows, a value for each of its nodes."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from glob import has_magic
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaggraph._errors import DataError, did_you_mean
from jaggraph._expressions.evaluator import only
from jaggraph._predictions.outputs import Lists
from jaggraph._prepare.nodes import Kept, kept_nodes
from jaggraph._prepare.steps import explode
from jaggraph._recipe.expression import Path
from jaggraph._scan.split import Split
from jaggraph._sources.column import Array, Chunk, offsets_of
from jaggraph._sources.dataset import Dataset

FORMAT = {"jaggraph.predictions": "1"}
_GROUP_BYTES = 16 << 20
_ENTRY = pa.field("entry", pa.int64(), nullable=False)


class Copied:
    """The input columns that go along. `schema` has types that hold them in every file."""

    def __init__(self, split: Split, names: Sequence[str]) -> None:
        self._dataset = dataset = split.dataset
        try:
            self.paths = list(dict.fromkeys(path for name in names for path in _paths(dataset, name)))
            # One row of each kind of file shows its types.
            kinds = {
                dataset.readers[file].schema: number for number, file in enumerate(dataset.file.tolist())
            }
            schemas = [next(self._read(number, 1)).schema for number in kinds.values()]
            self.schema = pa.unify_schemas(schemas or [self._without_rows()], promote_options="permissive")
        except (DataError, pa.ArrowException) as error:
            raise DataError(f"PredictionWriter columns: {error}") from None
        if "entry" in self.schema.names:
            raise ValueError('PredictionWriter columns: "entry" is always written, as the number of the row.')

    def _without_rows(self) -> Any:
        """The schema of files with no row to show it. Lists and structs get the null type, which fits any."""
        leaves = map(self._dataset.common, self.paths)
        return pa.schema(
            {leaf.path[0]: pa.null() if leaf.shape or leaf.path[1:] else leaf.type for leaf in leaves}
        )

    def _read(self, number: int, rows: int) -> Iterator[Any]:
        reader = self._dataset.reader(number)
        leaves = [leaf for path in self.paths if (leaf := self._dataset.locate(reader, path))]
        # Parquet holds a duration as a plain integer.
        times = {leaf.name: leaf.type for leaf in leaves if leaf.kind == "time" and not leaf.shape}
        for batch in self._dataset.read(number, self.paths, rows):
            names = dict.fromkeys(leaf.path[0] for leaf in leaves)
            yield pa.table({name: batch[name].cast(times.get(name, batch[name].type)) for name in names})

    def columns(self, number: int, rows: int) -> Iterator[dict[str, Any]]:
        for table in self._read(number, rows):
            yield {field.name: table[field.name].cast(field.type) for field in self.schema}


def _paths(dataset: Dataset, name: str) -> list[Path]:
    """The leaves of a column, of a struct, or of those that match a glob pattern."""
    leaves = dataset.leaves()
    if not has_magic(name) or any(leaf.within(name) for leaf in leaves):
        return dataset.under(name)
    matches = [
        leaf.name
        for leaf in leaves
        if any(fnmatchcase(prefix, name) for prefix in accumulate(leaf.path, "{}.{}".format))
    ]
    if not matches:
        raise DataError(f'no column matches "{name}". {did_you_mean(name, (leaf.name for leaf in leaves))}')
    return [path for match in matches if match != "entry" for path in dataset.under(match)]


class _Predictions:
    """The rows of the ranks' files, which follow each other in the order of `entry`."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = iter(batches)
        self._held = next(self._batches, pa.record_batch({"entry": pa.array([], pa.int64())}))
        self._none = self._held[:0]
        self.schema = self._none.schema

    def below(self, stop: int) -> Any:
        taken = [self._none]
        while self._held is not None:
            count = int(np.searchsorted(self._held["entry"].to_numpy(), stop))
            taken.append(self._held[:count])
            if count < len(self._held):
                self._held = self._held[count:]
                break
            self._held = next(self._batches, None)
        if any(batch.schema != self._none.schema for batch in taken):
            raise ValueError("predict_step must give the same outputs, of the same types, on every rank.")
        return pa.concat_batches(taken)


def write_aligned(split: Split, batches: Iterable[Any], lists: Lists, copied: Copied, target: Any) -> None:
    """Writes the Parquet file `target`. `batches` are Arrow batches of outputs, in the order of `entry`."""
    predictions = _Predictions(batches)
    tables = _tables(split, predictions, lists, copied)
    outputs = list(predictions.schema)[1:]
    if split.recipe.explode:
        outputs = [field.with_type(pa.large_list(field.type)) for field in outputs[1:]]
    no_rows = pa.schema([_ENTRY, *outputs, *copied.schema]).empty_table()
    pending = [next(tables, no_rows)]
    with pq.ParquetWriter(target, pending[0].schema.with_metadata(FORMAT), compression="zstd") as writer:
        size = 0
        for table in tables:
            if (size := size + pending[-1].nbytes) > _GROUP_BYTES:
                writer.write_table(pa.concat_tables(pending))
                pending, size = [], 0
            pending.append(table)
        writer.write_table(pa.concat_tables(pending))


def _tables(split: Split, predictions: _Predictions, lists: Lists, copied: Copied) -> Iterator[Any]:
    program = split.program
    collections = {*lists.per_node.values(), *(each.key[::2][end] for each, end in lists.ends.values())}
    nodes = [split.recipe.nodes[name] for name in collections]
    paths = program.paths_of((f for each in nodes for f in (each.cut, each.sort_by)), collections)
    paths = paths if collections else list(filter(None, [program.event_lists]))
    # Outputs tend to grow with the input, so the chunks are sized by all that was read.
    for number, rows in enumerate(split.chunk_rows([*program.paths, *copied.paths]).tolist()):
        for (chunk, _), columns in zip(
            split.read(number, paths, rows), copied.columns(number, rows), strict=True
        ):
            events, found = explode(program, chunk), predictions.below(chunk.entry[-1] + 1)
            offsets = offsets_of(np.bincount(events.entry - chunk.entry[0], minlength=len(chunk.entry)))
            order = _order(found, chunk, offsets, bool(split.recipe.explode))
            outputs = {name: found[name] for name in found.schema.names[1 + bool(split.recipe.explode) :]}
            if outputs and collections:
                # The cut, sort and limit are worked out again: in evaluation they never vary.
                evaluator = program.evaluator(only(events, order >= 0))
                kept = {name: kept_nodes(program, evaluator, name) for name in collections}
                for name, collection in lists.per_node.items():
                    outputs[name] = _in_file_order(outputs[name], kept[collection])
                for name, (relation, end) in lists.ends.items():
                    outputs[name] = _in_file_numbers(outputs[name], kept[relation.key[::2][end]])
            aligned = {name: array.take(pa.array(order, mask=order < 0)) for name, array in outputs.items()}
            if split.recipe.explode:
                aligned = {
                    name: pa.LargeListArray.from_arrays(offsets, each) for name, each in aligned.items()
                }
            table = pa.table({"entry": chunk.entry, **aligned, **columns})
            yield table.cast(table.schema.set(0, _ENTRY))


def _order(found: Any, chunk: Chunk, offsets: Array, exploded: bool) -> Array:
    """For each event of the chunk's rows, whose `offsets` are known, its row of `found`, or -1."""
    rows = found["entry"].to_numpy() - chunk.entry[0]
    places = offsets[rows.clip(0)] + (found["subentry"].to_numpy() if exploded and len(rows) else 0)
    if (rows < 0).any() or (np.diff(places, prepend=-1) <= 0).any() or (places >= offsets[rows + 1]).any():
        raise ValueError("PredictionWriter needs the batches in the loader's order, with entry unchanged.")
    order = np.full(offsets[-1], -1)
    order[places] = np.arange(len(places))
    return order


def _in_file_order(lists: Any, kept: Kept) -> Any:
    """A value for each kept node as one for each stored node."""
    if not np.array_equal(lists.value_lengths(), kept.level.counts):
        raise ValueError("per_node: a batch's nodes were added to or dropped, so they cannot be put back.")
    if kept.rows is None:
        return lists
    order = np.full(kept.stored[-1], -1)
    order[kept.rows] = np.arange(len(kept.rows))
    return pa.LargeListArray.from_arrays(kept.stored, lists.flatten().take(pa.array(order, mask=order < 0)))


def _in_file_numbers(lists: Any, kept: Kept) -> Any:
    """Numbers of kept nodes as numbers of stored nodes."""
    counts, numbers = lists.value_lengths().to_numpy(), lists.flatten().to_numpy()
    if ((numbers < 0) | (numbers >= kept.level.counts.repeat(counts))).any():
        raise ValueError("per_edge: a batch's nodes were added to, so its edges cannot be put back.")
    stored = kept.numbers().values[numbers + kept.offsets[:-1].repeat(counts)]
    return pa.LargeListArray.from_arrays(offsets_of(counts), stored)
