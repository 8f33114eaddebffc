"""Readers that are made from other readers. Grouping, joining and defining each give one for every file.

A derived reader follows the `Reader` protocol, so the steps can be stacked, and the core cannot tell the
result from a file. It reads its rows through the `Dataset` of the step before.

Row groups are counted in two ways here. A `group` counts within one reader, as in `Reader.read`. A `number`
counts through all the files of a `Dataset`, and skips the row groups that are empty.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._dataset.arrow_arrays import pruned, schema_of_fields
from jaggraph._dataset.dataset import CHUNK_BYTES, Dataset
from jaggraph._dataset.reader import Origin
from jaggraph._dataset.row_groups import Rows, rechunked
from jaggraph._dataset.schema import Leaf, Schema
from jaggraph._expressions.terms import Path
from jaggraph._hashing import digest
from jaggraph._offsets import Array

STEP_ROWS = 1 << 16  # the most rows in a batch whose size the caller leaves open


def arrow_batches(
    dataset: Dataset,
    number: int,
    paths: Collection[Path],
    rows: Rows | None = None,
) -> Iterator[Any]:
    """The columns at `paths` of row group `number` as Arrow batches, even if they come from an `ak.Array`.

    The batches have `rows` rows, or by default `step_rows`.
    """
    rows = rows or step_rows(dataset, number, paths)
    for batch in dataset.read(number, paths, rows):
        if not isinstance(batch, pa.RecordBatch):
            # Imported here, so that `jaggraph convert` does not wait for awkward.
            from jaggraph._dataset.memory import to_arrow

            leaves = [dataset.locate(dataset.reader(number), path) for path in paths]
            batch = to_arrow(batch, [leaf.path for leaf in leaves if leaf])
        yield batch


def step_rows(dataset: Dataset, number: int, paths: Collection[Path]) -> int:
    """How many rows of row group `number` to read at a time, so that those columns take `CHUNK_BYTES`."""
    rows_that_fit = CHUNK_BYTES * dataset.rows[number] // dataset.sizes(paths)[number]
    return int(np.clip(rows_that_fit, 1, STEP_ROWS))


class Origins:
    """Several readers as one `Origin`, with the `settings` by which they are used.

    Checkpoints store `content_id`, which takes in the `repr` of the settings. So a caller must never change
    the order or the types of those that it passes.
    """

    def __init__(self, inputs: Sequence[Origin], *settings: Any) -> None:
        self.inputs = inputs
        self.reads_array = any(origin.reads_array for origin in inputs)
        self._settings = settings
        versions = [origin.version_id for origin in inputs]
        self.version_id = None if None in versions else digest([versions, settings])

    @cached_property
    def content_id(self) -> str:
        return digest([[origin.content_id for origin in self.inputs], self._settings])


class Derived:
    """A `Reader` whose rows come from file number `file` of `dataset`, and depend on `others` too.

    A subclass sets `schema` and `rows`, calls `_set_values`, and gives `read`.

    Attributes:
        _dataset: The dataset that the rows are read from.
        _inner: The file's reader in that dataset.
        _numbers: The numbers of the file's row groups in that dataset.
    """

    schema: Schema
    rows: Array
    values: dict[int, Array]

    def __init__(self, dataset: Dataset, file: int, others: Origins) -> None:
        self._dataset = dataset
        self._inner = dataset.readers[file]
        self._numbers = dataset.row_groups(file)
        self._origins = Origins([self._inner, others])

        self.name = self._inner.name
        self.base = self._inner.base
        self.partitions = self._inner.partitions
        self.inputs = self._origins.inputs
        self.version_id = self._origins.version_id
        self.reads_array = self._origins.reads_array

    @property
    def content_id(self) -> str:
        return self._origins.content_id

    def _inner_values(self) -> dict[Path, Array]:
        """The inner reader's `values` by the paths of its leaves, without the row groups that are empty."""
        leaves = self._inner.schema.leaves
        has_rows = self._inner.rows > 0
        return {leaves[index].path: counts[has_rows] for index, counts in self._inner.values.items()}

    def _set_values(self, values: Mapping[Path, Array]) -> None:
        """Sets `values` from estimates by path. A path that `schema` lacks is left out."""
        self.values = {}
        for path, counts in values.items():
            for leaf in self.schema.find(path):
                self.values[leaf.index] = np.ceil(counts).astype(np.int64)


class Extended(Derived, ABC):
    """The rows of a file, with the `added` columns beside its own. An added column hides one of its name.

    A subclass says which columns the added ones are made from (`_inputs`), and makes them (`_extended`).
    """

    def __init__(self, dataset: Dataset, file: int, others: Origins, added: Schema) -> None:
        super().__init__(dataset, file, others)
        self._added_names = set(added.actual.names)
        self.schema = _side_by_side(self._inner.schema, added)
        self.rows = dataset.rows[self._numbers]
        self._set_values(self._inner_values())

    def read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Iterator[Any]:
        number = self._numbers[group]
        added_paths = [leaf.path for leaf in leaves if leaf.path[0] in self._added_names]
        inner_paths = [leaf.path for leaf in leaves if leaf.path[0] not in self._added_names]
        batches = arrow_batches(self._dataset, number, {*inner_paths, *self._inputs(added_paths)}, rows)
        if not added_paths:
            yield from batches
            return
        batches = rechunked(batches, rows)  # Each batch has a fixed cost here, so small ones are joined.
        for batch, added_columns in self._extended(number, added_paths, batches):
            inner_columns = {path[0]: batch[path[0]] for path in inner_paths}
            yield pa.record_batch(inner_columns | added_columns)

    @abstractmethod
    def _inputs(self, paths: Sequence[Path]) -> Collection[Path]:
        """The inner reader's columns that the added ones at `paths` are made from."""

    @abstractmethod
    def _extended(
        self, number: int, paths: Sequence[Path], batches: Iterator[Any]
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yields each of the `batches` of row group `number`, with its added columns at `paths` by name."""


def _side_by_side(inner: Schema, added: Schema) -> Schema:
    """The columns of `inner` that none of `added` hides, and then those of `added`."""
    hidden = set(added.actual.names)
    fields = list(inner.actual)
    if any(inner.find((name,)) for name in hidden):
        fields = pruned(fields, [leaf.path for leaf in inner.leaves if leaf.name not in hidden])
    fields.extend(added.actual)

    stored = [field for field in inner.stored or () if field.name not in hidden]
    stored.extend(added.stored or ())

    unreadable = {name: reason for name, reason in inner.unreadable.items() if name not in hidden}
    return schema_of_fields(fields, stored, unreadable | added.unreadable)
