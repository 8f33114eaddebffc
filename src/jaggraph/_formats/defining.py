"""Adds the columns that a source defines for its own files."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._dataset.chunks import ChunkReader, place_in
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.memory import schema_of, to_arrow
from jaggraph._errors import DataError, Unusable, blaming, located
from jaggraph._expressions.evaluator import Evaluator
from jaggraph._expressions.terms import Expression, Path, columns_of
from jaggraph._formats.derived import Extended, Origins
from jaggraph._settings.source import definitions


class Defining:
    """The `define` of one source."""

    def __init__(self, define: Mapping[str, Any]) -> None:
        parser = definitions(define)
        self.expressions, self._constants = parser.defined, parser.constants
        self.inputs = columns_of(self.expressions.values())

    def events(self, dataset: Dataset) -> Dataset:
        terms = [expression.term for expression in self.expressions.values()]
        needed = {path for term in terms for path in set(term.columns) - term.filled_columns}
        dataset.allow_absence(self.inputs.keys() - needed)
        reader, file = ChunkReader(dataset, None, ()), dataset.readers[0].name
        for name in self._constants.intersection(leaf.name for leaf in dataset.leaves()):
            raise DataError(f'"{name}" is both a column and a constant. Write col("{name}") or np.{name}.')
        for path, expression in self.inputs.items():
            try:
                reader.declare(path)
            except DataError as error:
                raise DataError(f"{expression}: {error}") from None
        blank = Evaluator(reader.empty(None), {})
        try:
            added = schema_of(_computed(blank, self.expressions))
        except Unusable as error:
            raise DataError(f"{error.subject} in {file}: {error}.") from None
        contents = Origins([], {name: each.term.digest for name, each in self.expressions.items()})
        files = range(len(dataset.readers))
        return dataset.of(
            [_Defined(self.expressions, reader, blank, file, contents, added) for file in files]
        )


def _computed(evaluator: Evaluator, expressions: Mapping[str, Expression]) -> ak.Array:
    columns = {}
    for name, expression in expressions.items():
        with blaming(expression):
            values = columns[name] = evaluator(expression.term)
            if evaluator.type(expression.term).dtype == "int64" and "string" in str(values.type):
                raise Unusable("a column cannot hold integers of over 64 bits. Use the data module's define")
    return ak.Array(columns)


class _Defined(Extended):
    def __init__(
        self,
        expressions: Mapping[str, Expression],
        reader: ChunkReader,
        blank: Evaluator,
        file: int,
        contents: Origins,
        added: Any,
    ) -> None:
        super().__init__(reader.dataset, file, contents, added)
        self._expressions, self._reader, self._blank, self._file = expressions, reader, blank, file
        values = self._inner_values()
        for name in expressions:
            # Its inputs are decoded for it, so it costs as much as the largest of them.
            leaves = (leaf for path in self._inputs([(name,)]) for leaf in self._inner.schema.find(path))
            values[(name,)] = np.max(
                [self.rows, *(values.get(leaf.path, self.rows) for leaf in leaves)], axis=0
            )
        self._set_values(values)

    def _inputs(self, paths: Sequence[Path]) -> Collection[Path]:
        return columns_of(self._expressions[name] for (name,) in paths)

    def _extended(
        self, number: int, paths: Sequence[Path], batches: Iterator[Any]
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        expressions, row = (
            {name: self._expressions[name] for (name,) in paths},
            int(self._dataset.first[number]),
        )
        for batch in batches:
            chunk, row = (
                self._reader.chunk(batch, None, self._inputs(paths), self._file, row, None),
                row + len(batch),
            )

            def compute(rows: slice, chunk: ak.Array = chunk) -> ak.Array:
                return _computed(self._blank.on(chunk[rows]), expressions)

            try:
                made = to_arrow(compute(slice(None)), paths)
            except Unusable as error:
                raise located(error, compute, len(chunk), place_in(chunk)) from None
            yield batch, {name: made[name] for name in expressions}
