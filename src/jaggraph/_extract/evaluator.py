"""Evaluates parsed expressions on one chunk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from jaggraph._errors import DataError
from jaggraph._extract import elementwise, structure
from jaggraph._extract.numbers import constant
from jaggraph._read.column import Array, Chunk, Column, Unusable, as_fixed
from jaggraph._spec.expression import REDUCERS, Formula, Path, Term

PER_NODE = (
    "it has a value for each node, where one for each event is needed. Reduce it with sum, max, any or [0], "
    "or put it under nodes"
)


class NoGroup(DataError):
    """`group()` has no number for these events."""


class Evaluator:
    """A term that is used twice is computed once. `size_of` gives the length of an event tensor's list."""

    def __init__(self, chunk: Chunk, size_of: Callable[[Path], int]) -> None:
        self.chunk, self._size_of = chunk, size_of
        self._known: dict[tuple[Term, bool], Column] = {}

    @contextmanager
    def blaming(self, formula: Formula) -> Iterator[None]:
        """Turns `Unusable` into a `DataError` that names the expression, file and row."""
        try:
            with np.errstate(all="ignore"):
                yield
        except Unusable as error:
            place = self.chunk.file if error.event is None else self.chunk.place(error.event)
            raise DataError(f"{formula} in {place}: {error}.") from None

    def natural(self, formula: Formula) -> Column:
        """Per node, per event or a literal: whatever the expression is."""
        with self.blaming(formula):
            return self._value(formula.term, False)

    def per_event(self, formula: Formula, tensor: bool = False) -> Column:
        """`[B]`; or for a `tensor`, whose lists must all be as long, `[B, ...]`."""
        with self.blaming(formula):
            column = self._value(formula.term, tensor)
            if column.offsets is not None or (column.values.ndim > 1 and not tensor):
                raise Unusable(PER_NODE)
            return _repeated(column, len(self.chunk.entry), None)

    def per_node(self, formula: Formula, offsets: Array, tensor: bool = False) -> Column:
        """`[N]`, or for a `tensor` `[N, ...]`."""
        with self.blaming(formula):
            column = structure.spread(self._value(formula.term, False), offsets)
            if column.values.ndim > 1 and not tensor:
                raise Unusable("it has several values for each node. Choose one, as in a[:, 0]")
            return _repeated(column, int(offsets[-1]), offsets)

    def _value(self, term: Term, fixed: bool) -> Column:
        if (term, fixed) in self._known:
            return self._known[term, fixed]
        column = self._compute(term, fixed)
        if term.shared:
            self._known[term, fixed] = column
        return column

    def _compute(self, term: Term, fixed: bool) -> Column:
        match term.op:
            case "constant":
                return Column(constant(term.value))
            case "column":
                return self._column(term.value, fixed)
            case "group":
                if self.chunk.group is None:
                    raise NoGroup(
                        f"group() needs {self.chunk.file} to be in a named group that train has too, as in "
                        '{"signal": ..., "background": ...}.'
                    )
                return Column(np.full(len(self.chunk.entry), self.chunk.group))
            case "subscript":
                return structure.subscript(*(self._value(arg, False) for arg in term.args))
            case "inner":
                return structure.inner(self._value(term.args[0], fixed), term.value)
            case op if op in REDUCERS:
                return structure.reduced(op, self._value(term.args[0], False))
        values, nulls, offsets = structure.aligned([self._value(arg, fixed) for arg in term.args])
        shapes = {each.shape[1:] for each in values if each.ndim > 1}
        if term.op != "argmax" and any(len({*sizes} - {1}) > 1 for sizes in zip(*shapes, strict=True)):
            raise Unusable(f"its operands have different shapes: {' and '.join(map(str, sorted(shapes)))}")
        result, null = elementwise.apply(term.op, term.value, values, nulls)
        result = np.asarray(result)
        if null is None or not null.any():
            return Column(result, None, offsets)
        return Column(result, np.broadcast_to(null, result.shape), offsets)

    def _column(self, path: Path, fixed: bool) -> Column:
        column = self.chunk.columns[path]
        if not fixed or column.offsets is None:
            return column
        size = self._size_of(path)
        try:
            return as_fixed(column, size)
        except Unusable as error:
            raise Unusable(f"{error}, so {PER_NODE}", error.event) from None


def _repeated(column: Column, length: int, offsets: Array | None) -> Column:
    if column.values.ndim:
        return column
    null = None if column.null is None else column.null.repeat(length)
    return Column(column.values.repeat(length), null, offsets)
