"""Readers that are made from one file of a dataset. Grouping, joining and defining each give one."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._dataset.dataset import CHUNK_BYTES, Dataset
from jaggraph._dataset.reader import Origin
from jaggraph._dataset.row_groups import Rows
from jaggraph._dataset.schema import Leaf, Schema
from jaggraph._expressions.terms import Path
from jaggraph._formats.arrow_arrays import pruned, schema_of_fields
from jaggraph._hashing import digest
from jaggraph._offsets import Array

STEP_ROWS = 1 << 16


def arrow_batches(
    dataset: Dataset,
    number: int,
    paths: Collection[Path],
    rows: Rows | None = None,
) -> Iterator[Any]:
    """A row group as Arrow batches, even if it is of an array. By default they have a handy size."""
    for batch in dataset.read(number, paths, rows or step_rows(dataset, number, paths)):
        if not isinstance(batch, pa.RecordBatch):
            # Imported here, so that `jaggraph convert` does not wait for awkward.
            from jaggraph._dataset.memory import to_arrow

            located = (dataset.locate(dataset.reader(number), path) for path in paths)
            batch = to_arrow(batch, [leaf.path for leaf in located if leaf])
        yield batch


def step_rows(dataset: Dataset, number: int, paths: Collection[Path]) -> int:
    return int(np.clip(CHUNK_BYTES * dataset.rows[number] // dataset.sizes(paths)[number], 1, STEP_ROWS))


class Origins:
    """Several readers as one `Origin`, with the `settings` by which they are used."""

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
    """A `Reader` whose rows come from file number `file` of `dataset`, and depend on `others` too."""

    schema: Schema
    rows: Array
    values: dict[int, Array]

    def __init__(self, dataset: Dataset, file: int, others: Origins) -> None:
        self._dataset, self._inner = dataset, dataset.readers[file]
        self._numbers = dataset.row_groups(file)
        self.name, self.base, self.partitions = self._inner.name, self._inner.base, self._inner.partitions
        self._origins = Origins([self._inner, others])
        self.inputs = self._origins.inputs
        self.version_id = self._origins.version_id
        self.reads_array = self._origins.reads_array

    @property
    def content_id(self) -> str:
        return self._origins.content_id

    def _inner_values(self) -> dict[Path, Array]:
        """For each measured leaf of the file, about how many values each row group that has rows holds."""
        inner = self._inner
        return {inner.schema.leaves[index].path: each[inner.rows > 0] for index, each in inner.values.items()}

    def _set_values(self, values: Mapping[Path, Array]) -> None:
        self.values = {
            leaf.index: np.ceil(each).astype(np.int64)
            for path, each in values.items()
            for leaf in self.schema.find(path)
        }


class Extended(Derived, ABC):
    """The file's rows, with more columns. Those hide any that have their names."""

    def __init__(self, dataset: Dataset, file: int, others: Origins, added: Schema) -> None:
        super().__init__(dataset, file, others)
        own, self._added = self._inner.schema, set(added.actual.names)
        fields = list(own.actual)
        if any(own.find((name,)) for name in self._added):
            fields = pruned(fields, [leaf.path for leaf in own.leaves if leaf.name not in self._added])
        stored = [each for each in own.stored or () if each.name not in self._added]
        unreadable = {name: why for name, why in own.unreadable.items() if name not in self._added}
        self.schema = schema_of_fields(
            [*fields, *added.actual], [*stored, *(added.stored or ())], unreadable | added.unreadable
        )
        self.rows = dataset.rows[self._numbers]
        self._set_values(self._inner_values())

    def read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Iterator[Any]:
        number = self._numbers[group]
        added = [leaf.path for leaf in leaves if leaf.path[0] in self._added]
        own = [leaf.path for leaf in leaves if leaf.path[0] not in self._added]
        batches = arrow_batches(self._dataset, number, {*own, *self._inputs(added)}, rows)
        if not added:
            yield from batches
            return
        for batch, columns in self._extended(number, added, batches):
            yield pa.record_batch({path[0]: batch[path[0]] for path in own} | columns)

    @abstractmethod
    def _inputs(self, paths: Sequence[Path]) -> Collection[Path]:
        """The file's own columns that those added ones are made from."""

    @abstractmethod
    def _extended(
        self, number: int, paths: Sequence[Path], batches: Iterator[Any]
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Each of the `batches` of row group `number`, with the added columns at `paths`."""
