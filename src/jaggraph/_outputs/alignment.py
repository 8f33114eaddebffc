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
from jaggraph.core import Array, InputChunk, InputRows, KeptNodes, offsets_of, parts_of_about, ranges

_GROUP_BYTES = 16 << 20  # about the size of each table, and so of a row group in the file
_ENTRY_FIELD = pa.field("entry", pa.int64(), nullable=False)
_PAIRS_AT_A_TIME = 1 << 18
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
            second = self._listed.per_pair.get(name)
            partners = None if second is None else kept[second]
            columns[name] = _in_file_order(outputs[name], kept[collection], partners)
        for name, end in self._listed.ends.items():
            columns[name] = _in_file_numbers(outputs[name], kept[end.collection])
        return columns


def _in_file_order(lists: Any, nodes: KeptNodes, partners: KeptNodes | None) -> Any:
    """Lists with a value for each kept node, as lists with one for each stored node.

    With `partners`, each of those values is a list for that collection, and is put in order too.
    """
    kept_counts = np.diff(nodes.offsets)
    _check_counts(lists, kept_counts)
    items = lists.flatten()
    if partners is not None:
        _check_counts(items, np.diff(partners.offsets).repeat(kept_counts))
        items = _partners_in_file_order(items, kept_counts, partners)
    offsets = offsets_of(nodes.stored_counts)
    return pa.LargeListArray.from_arrays(offsets, _take_or_null(items, _kept_node_at(nodes)))


def _check_counts(lists: Any, kept_counts: Array) -> None:
    if not np.array_equal(lists.value_lengths(), kept_counts):
        raise ValueError("per_node: a batch's nodes were added to or dropped, so they cannot be put back.")


def _kept_node_at(nodes: KeptNodes) -> Array:
    """For each stored node of all events, its number among all the kept ones, or `_ABSENT`.

    If two events of 3 and 2 nodes keep their nodes `[2, 0]` and `[1]`, it is `[1, -1, 0, -1, 2]`.
    """
    offsets = offsets_of(nodes.stored_counts)
    positions = offsets[:-1].repeat(np.diff(nodes.offsets)) + nodes.stored_numbers
    return _inverse(positions, offsets[-1])


def _partners_in_file_order(rows: Any, rows_per_event: Array, partners: KeptNodes) -> Any:
    """`rows` are lists with a value for each kept partner of their event. They get one for each stored."""
    event_of_row = np.arange(len(rows_per_event)).repeat(rows_per_event)
    kept_at = _kept_node_at(partners)
    place_in_row = kept_at - partners.offsets[:-1].repeat(partners.stored_counts)  # negative if it is absent
    first_partners = offsets_of(partners.stored_counts)[event_of_row]
    lengths = partners.stored_counts[event_of_row]
    row_offsets = offsets_of(np.diff(partners.offsets)[event_of_row])
    values = rows.flatten()

    # The indices take several times the bytes of the values, so they are made for a few rows at a time.
    offsets = offsets_of(lengths)
    blocks = []
    for start, stop in parts_of_about(offsets, _PAIRS_AT_A_TIME):
        places = place_in_row[ranges(first_partners[start:stop], lengths[start:stop])]
        indices = places + row_offsets[start:stop].repeat(lengths[start:stop])
        blocks.append(_take_or_null(values, np.where(places < 0, _ABSENT, indices)))
    return pa.LargeListArray.from_arrays(offsets, pa.concat_arrays(blocks))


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


def _inverse(positions: Array, size: int) -> Array:
    """For each number below `size`, its index in `positions`, or `_ABSENT`."""
    indices = np.full(size, _ABSENT)
    indices[positions] = np.arange(len(positions))
    return indices


def _take_or_null(array: Any, indices: Array) -> Any:
    return array.take(pa.array(indices, mask=indices == _ABSENT))
