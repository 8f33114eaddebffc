"""Adds the columns that a source defines for its own files."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._dataset.chunks import ChunkReader, place_in
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.memory import schema_of, to_arrow
from jaggraph._dataset.schema import Schema
from jaggraph._errors import DataError, Unusable, blaming, located
from jaggraph._expressions.terms import Expression, Path, columns_of
from jaggraph._formats.derived import Extended, Origins
from jaggraph._prepare.binding import bind
from jaggraph._prepare.program import Program
from jaggraph._settings.parsing import make_recipe


class Defining:
    """The `define` of one source, or only those `names` of it. `inputs` has the columns that it reads."""

    def __init__(self, define: Mapping[str, Any], names: Collection[str] | None = None) -> None:
        recipe = make_recipe(define={name: str(value) for name, value in define.items()})
        chosen = {name: each for name, each in recipe.defined.items() if names is None or name in names}
        self._recipe = replace(recipe, defined=chosen)
        self.inputs = columns_of(chosen.values())
        self.input_names = [".".join(path) for path in self.inputs]

    def events(self, dataset: Dataset) -> Dataset:
        """The same events, with a column for each definition."""
        expressions = self._recipe.defined
        # A file may lack a column if every definition that reads it deals with nulls.
        terms = [expression.term for expression in expressions.values()]
        needed = {path for term in terms for path in set(term.columns) - term.filled_columns}
        dataset.allow_absence(self.inputs.keys() - needed)

        columns = ChunkReader(dataset, None, ())
        program = bind(self._recipe, columns)
        try:
            added = schema_of(_computed(program, program.no_rows(), expressions))
        except Unusable as error:
            raise DataError(f"{error.subject} in {dataset.readers[0].name}: {error}.") from None
        origins = Origins([], {name: expression.term.digest for name, expression in expressions.items()})
        return dataset.of(
            [_Defined(program, columns, file, origins, added) for file in range(len(dataset.readers))]
        )


def _computed(program: Program, rows: ak.Array, expressions: Mapping[str, Expression]) -> ak.Array:
    evaluator = program.evaluator(rows)
    columns = {}
    for name, expression in expressions.items():
        with blaming(expression):
            columns[name] = evaluator(expression.term)
            is_held_as_digits = evaluator.type(expression.term).dtype == "int64" and "string" in str(
                columns[name].type
            )
            if is_held_as_digits:
                raise Unusable("a column cannot hold integers of over 64 bits. Use the data module's define")
    return ak.Array(columns)


class _Defined(Extended):
    """One file, with the defined columns."""

    def __init__(
        self, program: Program, columns: ChunkReader, file: int, origins: Origins, added: Schema
    ) -> None:
        super().__init__(columns.dataset, file, origins, added)
        self._program = program
        self._columns = columns
        self._file = file
        self._expressions = program.recipe.defined

        # A definition's inputs are decoded for it, so it costs as much as the largest of them.
        values = self._inner_values()
        for name in self._expressions:
            leaves = [leaf for path in self._inputs([(name,)]) for leaf in self._inner.schema.find(path)]
            values[(name,)] = np.max(
                [self.rows, *(values.get(leaf.path, self.rows) for leaf in leaves)], axis=0
            )
        self._set_values(values)

    def _inputs(self, paths: Sequence[Path]) -> Collection[Path]:
        return columns_of(self._expressions[name] for (name,) in paths)

    def _extended(
        self, number: int, paths: Sequence[Path], batches: Iterator[Any]
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        expressions = {name: self._expressions[name] for (name,) in paths}
        entry = int(self._dataset.first[number])
        for batch in batches:
            entries = np.arange(entry, entry + len(batch))
            chunk = self._columns.chunk(batch, None, self._inputs(paths), entries)
            entry += len(batch)

            def compute(rows: slice, chunk: ak.Array = chunk) -> ak.Array:
                return _computed(self._program, chunk[rows], expressions)

            try:
                computed = to_arrow(compute(slice(None)), paths)
            except Unusable as error:
                raise located(error, compute, len(chunk), place_in(chunk)) from None
            yield batch, {name: computed[name] for name in expressions}
