"""Joins the ranks' predictions to the input: a row for each of its rows, a value for each of its nodes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from glob import has_magic
from itertools import accumulate
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa

from jaggraph._dataset.chunks import TRIAL_ROWS
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.memory import to_arrow
from jaggraph._errors import DataError, did_you_mean
from jaggraph._expressions.evaluator import field_of
from jaggraph._expressions.lists import counts_of
from jaggraph._expressions.terms import ENTRY, Path
from jaggraph._formats.arrow_arrays import field_in, pruned
from jaggraph._offsets import Array, offsets_of, ranges
from jaggraph._outputs.formats import PASSED
from jaggraph._outputs.outputs import Lists
from jaggraph._outputs.targets import Target
from jaggraph._prepare.flat import PLACE, Flat, Pool
from jaggraph._prepare.pipeline import prepare
from jaggraph._prepare.program import Fitted
from jaggraph._splits.split import Split

_GROUP_BYTES = 16 << 20
_ENTRY = pa.field("entry", pa.int64(), nullable=False)


class Copied:
    """The input columns that go along. `schema` has types that hold them in every file.

    A column that `transform` replaces is copied as the function returns it, in the order of the outputs.
    """

    def __init__(self, split: Split, names: Sequence[str]) -> None:
        self._reader, self._dataset = split.reader, split.dataset
        dataset = split.dataset
        left_out = set(split.left_out)
        try:
            self.paths = list(dict.fromkeys(path for name in names for path in _paths(dataset, name)))
            # The first rows of each kind of file show its types.
            kinds = {
                dataset.readers[file].schema: number
                for number, file in enumerate(dataset.file.tolist())
                if file not in left_out
            }
            rows = TRIAL_ROWS if any(map(split.reader.is_transformed, self.paths)) else 1
            self.first_rows = [next(self._read(number, rows)) for number in kinds.values()]
            schemas = [table.schema for table in self.first_rows]
            self.schema = pa.unify_schemas(schemas or [self._without_rows()], promote_options="permissive")
        except (DataError, pa.ArrowException) as error:
            raise DataError(f"PredictionWriter columns: {error}") from None
        if "entry" in self.schema.names:
            raise ValueError('PredictionWriter columns: "entry" is always written, as the number of the row.')

    def _without_rows(self) -> Any:
        """The schema of files with no row to show it. Lists and structs get the null type, which fits any."""
        leaves = map(self._dataset.common, self.paths)
        return pa.schema(
            {leaf.column: pa.null() if leaf.shape or leaf.path[1:] else leaf.type for leaf in leaves}
        )

    def _read(self, number: int, rows: int) -> Iterator[Any]:
        reader = self._dataset.reader(number)
        leaves = [leaf for path in self.paths if (leaf := self._dataset.locate(reader, path))]
        # Parquet holds a duration as a plain integer.
        times = {leaf.name: leaf.type for leaf in leaves if leaf.kind == "time" and not leaf.shape}
        file = int(self._dataset.file[number])
        start = int(self._dataset.first[number])
        for stored in self._dataset.read(number, self._reader.stored(self.paths), rows):
            batch = (
                to_arrow(stored, (leaf.path for leaf in leaves)) if isinstance(stored, ak.Array) else stored
            )
            columns = {}
            for leaf in leaves:
                column = batch[leaf.path[0]]
                columns[leaf.column] = (
                    column if leaf.path == leaf.named_path else field_in(column, leaf.path[1:2])
                )
            columns = {name: column.cast(times.get(name, column.type)) for name, column in columns.items()}
            if any(map(self._reader.is_transformed, self.paths)):
                made = to_arrow(
                    self._reader.changes(stored, file, start), (leaf.named_path for leaf in leaves)
                )
                columns |= dict(zip(made.schema.names, made.columns, strict=True))
            start += len(stored)
            # A struct that `transform` gets whole has more fields than are copied.
            table = pa.table(columns)
            yield table.cast(pa.schema(pruned(table.schema, [leaf.named_path for leaf in leaves])))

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
        if any(fnmatchcase(prefix, name) for prefix in accumulate(leaf.named_path, "{}.{}".format))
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
        return pa.concat_batches(taken)


def aligned(
    split: Split, target: Target, batches: Iterable[Any], lists: Lists, copied: Copied
) -> Iterator[Any]:
    """One or more tables with a row for each input row. `batches` are outputs, in the order of `entry`."""
    predictions = _Predictions(batches)
    outputs = list(predictions.schema)[1 + bool(split.recipe.explode) :]
    outputs = [pa.field(PASSED, pa.bool_())] * lists.fixed + outputs
    if split.recipe.explode:
        outputs = [field.with_type(pa.large_list(field.type)) for field in outputs]
    pending, size = [pa.schema([_ENTRY, *outputs, *copied.schema]).empty_table()], 0
    for table in _tables(split, target, predictions, lists, copied):
        if (size := size + pending[-1].nbytes) > _GROUP_BYTES:
            yield pa.concat_tables(pending)
            pending, size = [], 0
        pending = [*filter(len, pending), table]
    yield pa.concat_tables(pending)


def _tables(
    split: Split, target: Target, predictions: _Predictions, lists: Lists, copied: Copied
) -> Iterator[Any]:
    recipe = split.recipe
    collections = {*lists.per_node.values(), *(each.ends[end] for each, end in lists.ends.values())}
    # The cut, sort and limit are worked out again: in evaluation they never vary.
    program = split.program.only({name: replace(recipe.nodes[name], outputs={}) for name in collections})
    program.with_places = True
    paths = program.paths if collections else list(filter(None, [program.event_lists]))
    # Outputs tend to grow with the input, so the chunks are sized by all that was read.
    sizing = split.reader.stored([*split.program.paths, *copied.paths])
    for number in target.numbers:
        rows = int(split.dataset.chunk_rows(sizing, number))
        chunks = split.reader.read(number, paths, rows, split.group_of(number))
        for (chunk, *_), columns in zip(chunks, copied.columns(number, rows), strict=True):
            entry = ak.to_numpy(chunk[ENTRY])
            found, offsets = predictions.below(entry[-1] + 1), np.arange(len(entry) + 1)
            if program.event_lists:
                offsets = offsets_of(counts_of(chunk[field_of(program.event_lists)]))
            order = _order(found, entry[0], offsets, bool(recipe.explode))
            outputs = {name: found[name] for name in found.schema.names[1 + bool(recipe.explode) :]}
            if outputs and collections:
                pool = Pool.of(prepare(split.own_rows(chunk), program, Fitted()))
                places = offsets[pool.values("entry") - entry[0]] + (
                    pool.values("subentry") if recipe.explode else 0
                )
                (flat,) = pool.take([np.flatnonzero(order[places] >= 0)])
                for name, collection in lists.per_node.items():
                    outputs[name] = _in_file_order(outputs[name], flat, collection, name in lists.per_pair)
                for name, (relation, end) in lists.ends.items():
                    outputs[name] = _in_file_numbers(outputs[name], flat, relation.ends[end])
            own = {PASSED: pa.array(order >= 0)} if lists.fixed else {}
            own |= {name: array.take(pa.array(order, mask=order < 0)) for name, array in outputs.items()}
            if recipe.explode:
                own = {name: pa.LargeListArray.from_arrays(offsets, each) for name, each in own.items()}
            table = pa.table({"entry": entry - target.first, **own, **columns})
            yield table.cast(table.schema.set(0, _ENTRY))


def _order(found: Any, first: int, offsets: Array, exploded: bool) -> Array:
    """For each event of the rows from `first` on, whose `offsets` are known, its row of `found`, or -1."""
    rows = found["entry"].to_numpy() - first
    places = offsets[rows.clip(0)] + (found["subentry"].to_numpy() if exploded and len(rows) else 0)
    if (rows < 0).any() or (np.diff(places, prepend=-1) <= 0).any() or (places >= offsets[rows + 1]).any():
        raise ValueError("PredictionWriter needs the batches in the loader's order, with entry unchanged.")
    order = np.full(offsets[-1], -1)
    order[places] = np.arange(len(places))
    return order


def _in_file_order(lists: Any, flat: Flat, collection: str, pairs: bool) -> Any:
    """A value for each kept node as one for each stored node; or with `pairs`, for each pair of them."""
    kept, stored = flat.nodes[collection], flat.stored_counts[collection]
    if not np.array_equal(lists.value_lengths(), counts := np.diff(kept.offsets)):
        raise ValueError("per_node: a batch's nodes were added to or dropped, so they cannot be put back.")
    items, places = lists.flatten(), kept.arrays[PLACE]
    if pairs:
        own, starts = counts.repeat(counts), kept.offsets[:-1].repeat(counts)
        items = _spread(items.flatten(), places[ranges(starts, own)], own, stored.repeat(counts))
    return _spread(items, places, counts, stored)


def _spread(items: Any, places: Array, counts: Array, lengths: Array) -> Any:
    """Lists of those `lengths`, each with `counts` of the items at their `places`, and null elsewhere."""
    offsets = offsets_of(lengths)
    order = np.full(offsets[-1], -1)
    order[places + offsets[:-1].repeat(counts)] = np.arange(len(places))
    return pa.LargeListArray.from_arrays(offsets, items.take(pa.array(order, mask=order < 0)))


def _in_file_numbers(lists: Any, flat: Flat, collection: str) -> Any:
    """Numbers of kept nodes as numbers of stored nodes."""
    kept, counts, numbers = (
        flat.nodes[collection],
        lists.value_lengths().to_numpy(),
        lists.flatten().to_numpy(),
    )
    if len(counts) != len(flat) or ((numbers < 0) | (numbers >= np.diff(kept.offsets).repeat(counts))).any():
        raise ValueError("per_edge: a batch's nodes were added to, so its edges cannot be put back.")
    stored = kept.arrays[PLACE][numbers + kept.offsets[:-1].repeat(counts)]
    return pa.LargeListArray.from_arrays(offsets_of(counts), stored)
