"""Joins the predictions to the input: a row for each of its rows, and a value for each of its nodes.

The model saw only the events that passed the cut, and their nodes after the cut, the sort and the limit.
Here each value goes back to where its event and node are in the file, and all other places get a null.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._outputs.destination import OutputFile
from jaggraph._outputs.drafts import OUT_OF_ORDER
from jaggraph._outputs.formats import PASSED
from jaggraph._outputs.outputs import ListedOutputs
from jaggraph.core import Array, InputChunk, InputRows, KeptNodes, offsets_of, ranges

_GROUP_BYTES = 16 << 20  # about the size of each table, and so of a row group in the file
_ENTRY_FIELD = pa.field("entry", pa.int64(), nullable=False)
_ABSENT = -1  # in an array of indices: there is nothing to take


class _PredictionQueue:
    """Record batches of predictions, which follow each other in the order of `entry`."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = iter(batches)
        without_outputs = pa.record_batch({"entry": pa.array([], pa.int64())})
        self._current = next(self._batches, without_outputs)
        self._no_rows = self._current[:0]
        self.schema = self._current.schema

    def take_through(self, last_entry: int) -> Any:
        """Removes the predictions up to that of `last_entry`, and gives them as one record batch."""
        taken = [self._no_rows]
        while self._current is not None:
            count = int(np.searchsorted(self._current["entry"].to_numpy(), last_entry, "right"))
            taken.append(self._current[:count])
            if count < len(self._current):
                self._current = self._current[count:]
                break
            self._current = next(self._batches, None)
        return pa.concat_batches(taken)


class Aligner:
    """Makes the tables of an output file.

    Args:
        key_columns: The columns of the predictions that tell the event.
        marks_passed: Whether to add the column `passed`, as a format with no nulls needs.
    """

    def __init__(
        self, input_rows: InputRows, listed: ListedOutputs, key_columns: Sequence[str], marks_passed: bool
    ) -> None:
        self._input_rows = input_rows
        self._listed = listed
        self._key_columns = key_columns
        self._is_exploded = "subentry" in key_columns
        self._marks_passed = marks_passed
        self._collections = listed.collections

    def tables(self, output_file: OutputFile, batches: Iterable[Any]) -> Iterator[Any]:
        """One or more tables with a row for each input row. `batches` are predictions, in order."""
        queue = _PredictionQueue(batches)
        pending: list[Any] = []
        pending_bytes = 0
        for chunk in self._input_rows.chunks(output_file.row_groups, self._collections):
            predictions = queue.take_through(chunk.entries[-1])
            table = self._chunk_table(chunk, predictions, output_file.first_entry)
            if pending_bytes > _GROUP_BYTES:
                yield pa.concat_tables(pending)
                pending = []
                pending_bytes = 0
            pending.append(table)
            pending_bytes += table.nbytes
        if pending:
            yield pa.concat_tables(pending)
        else:
            yield self._empty_table(queue.schema)

    def _empty_table(self, prediction_schema: Any) -> Any:
        """The table of an input with no rows."""
        fields = [field for field in prediction_schema if field.name not in self._key_columns]
        if self._marks_passed:
            fields.insert(0, pa.field(PASSED, pa.bool_()))
        if self._is_exploded:
            fields = [field.with_type(pa.large_list(field.type)) for field in fields]
        return pa.schema([_ENTRY_FIELD, *fields, *self._input_rows.copied_schema]).empty_table()

    def _chunk_table(self, chunk: InputChunk, predictions: Any, first_entry: int) -> Any:
        """The output rows of one chunk of the input. Their `entry` counts from `first_entry`."""
        prediction_of_event = self._find_predictions(chunk, predictions)
        has_prediction = prediction_of_event != _ABSENT
        names = [name for name in predictions.schema.names if name not in self._key_columns]
        outputs = {name: predictions[name] for name in names}
        if outputs and self._collections:
            outputs |= self._in_file_terms(outputs, chunk.kept_nodes(has_prediction))

        columns = {}
        if self._marks_passed:
            columns[PASSED] = pa.array(has_prediction)
        for name, output in outputs.items():
            columns[name] = _take_or_null(output, prediction_of_event)
        if self._is_exploded:
            for name, column in columns.items():
                columns[name] = pa.LargeListArray.from_arrays(chunk.event_offsets, column)
        table = pa.table({"entry": chunk.entries - first_entry, **columns, **chunk.copies})
        return table.set_column(0, _ENTRY_FIELD, table["entry"])

    def _find_predictions(self, chunk: InputChunk, predictions: Any) -> Array:
        """For each event of the chunk, its row of `predictions`, or `_ABSENT`."""
        rows = predictions["entry"].to_numpy() - chunk.entries[0]
        if (rows < 0).any():
            raise ValueError(OUT_OF_ORDER)
        events = chunk.event_offsets[rows]
        if self._is_exploded and len(rows):  # Without any prediction, there may be no such column.
            events = events + predictions["subentry"].to_numpy()
        are_rising = (np.diff(events, prepend=-1) > 0).all()
        are_within_rows = (events < chunk.event_offsets[rows + 1]).all()
        if not (are_rising and are_within_rows):
            raise ValueError(OUT_OF_ORDER)
        return _inverse(events, chunk.event_offsets[-1])

    def _in_file_terms(self, outputs: Mapping[str, Any], kept: Mapping[str, KeptNodes]) -> dict[str, Any]:
        """The columns that depend on the order of the nodes, with the file's order and numbers."""
        columns = {}
        for name, collection in self._listed.per_node.items():
            is_per_pair = name in self._listed.per_pair
            columns[name] = _in_file_order(outputs[name], kept[collection], is_per_pair)
        for name, end in self._listed.ends.items():
            columns[name] = _in_file_numbers(outputs[name], kept[end.collection])
        return columns


def _in_file_order(lists: Any, nodes: KeptNodes, is_per_pair: bool) -> Any:
    """Lists with a value for each kept node, as lists with one for each stored node. Or so for pairs."""
    kept_counts = np.diff(nodes.offsets)
    if not np.array_equal(lists.value_lengths(), kept_counts):
        raise ValueError("per_node: a batch's nodes were added to or dropped, so they cannot be put back.")
    items = lists.flatten()
    if is_per_pair:
        # Each kept node's item is a list with a value for each kept node of its event. Those are put first.
        partner_counts = kept_counts.repeat(kept_counts)
        first_partners = nodes.offsets[:-1].repeat(kept_counts)
        partner_numbers = nodes.stored_numbers[ranges(first_partners, partner_counts)]
        stored_partner_counts = nodes.stored_counts.repeat(kept_counts)
        items = _scatter(items.flatten(), partner_numbers, partner_counts, stored_partner_counts)
    return _scatter(items, nodes.stored_numbers, kept_counts, nodes.stored_counts)


def _in_file_numbers(lists: Any, nodes: KeptNodes) -> Any:
    """Lists of numbers of kept nodes, one for each edge, as lists of numbers of stored nodes."""
    edge_counts = lists.value_lengths().to_numpy()
    numbers = lists.flatten().to_numpy()
    kept_counts = np.diff(nodes.offsets)
    has_same_events = len(edge_counts) == len(kept_counts)
    if not has_same_events or (numbers < 0).any() or (numbers >= kept_counts.repeat(edge_counts)).any():
        raise ValueError("per_edge: a batch's nodes were added to, so its edges cannot be put back.")
    first_nodes = nodes.offsets[:-1].repeat(edge_counts)
    return pa.LargeListArray.from_arrays(offsets_of(edge_counts), nodes.stored_numbers[first_nodes + numbers])


def _scatter(items: Any, positions: Array, counts: Array, lengths: Array) -> Any:
    """Lists of those `lengths`. Each gets `counts` of the items, at their `positions`, and null elsewhere.

    The items `[a, b, c]` with the positions `[2, 0, 1]`, the counts `[2, 1]` and the lengths `[3, 2]` give
    `[[b, null, a], [null, c]]`.
    """
    offsets = offsets_of(lengths)
    flat_positions = offsets[:-1].repeat(counts) + positions
    item_at_position = _inverse(flat_positions, offsets[-1])
    return pa.LargeListArray.from_arrays(offsets, _take_or_null(items, item_at_position))


def _inverse(positions: Array, size: int) -> Array:
    """For each number below `size`, its index in `positions`, or `_ABSENT`."""
    indices = np.full(size, _ABSENT)
    indices[positions] = np.arange(len(positions))
    return indices


def _take_or_null(array: Any, indices: Array) -> Any:
    return array.take(pa.array(indices, mask=indices == _ABSENT))
