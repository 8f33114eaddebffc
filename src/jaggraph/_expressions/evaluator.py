"""Computes the steps of a program on one chunk."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from jaggraph._errors import DataError
from jaggraph._expressions import elementwise, indexing, reducing, reshaping
from jaggraph._expressions.broadcasting import WrongSize, broadcast, sized
from jaggraph._expressions.lists import (
    MOST_VALUES,
    Filter,
    Filtered,
    TooLarge,
    check_size,
    emptied,
    end_to_end,
    full,
    take,
    wrapped,
)
from jaggraph._expressions.types import Domain, Step, Type
from jaggraph._recipe.expression import Expression, Path
from jaggraph._sources.column import Array, Chunk, Column, Level, Unusable

# The sizes of the last axes of each step that must be a tensor, by the step and the number of those axes.
Shapes = dict[tuple[Step, int], list[int | None]]
PART_VALUES = 1 << 21  # Steps that make more values than this are computed for a few events at a time.
GROWTH = 2  # Whatever the limits, a step may make this many times the values of the chunk's largest column.
PER_NODE = (
    "it has a value for each node, where one for each event is needed. Reduce it with sum, max, any or [0], "
    "or put it under nodes"
)
_FOR_LISTS = (
    "A tensor needs lists of one size: join them with flatten(a), reduce each with axis=-1, or make each "
    "an event with explode"
)


class NoGroup(DataError):
    """`group()` has no number for these events."""


def kept_path(collection: str | None) -> Path:
    """Where `reindex` finds a collection's kept nodes among a chunk's columns. No file has such a path."""
    return "", "kept", collection or ""


def only(chunk: Chunk, keep: Array) -> Chunk:
    """The chunk with just the events marked in `keep`, and the rows that those are in."""
    events, used, row, subentry = Filter(keep), keep, None, None
    if chunk.row is not None and chunk.subentry is not None:
        used = np.bincount(chunk.row[keep], minlength=chunk.row[-1] + 1 if len(keep) else 0) > 0
        row, subentry = (used.cumsum() - 1)[chunk.row[keep]], chunk.subentry[keep]
    return replace(
        chunk,
        entry=chunk.entry[keep],
        row=row,
        subentry=subentry,
        columns=chunk.columns if used.all() else Filtered(chunk.columns, used),
        event_columns={path: events(column) for path, column in chunk.event_columns.items()},
    )


class Evaluator:
    """Computes the `steps` of expressions on a chunk. A step that is used twice is computed once.

    `known` has the values of steps that are given rather than computed.

    Attributes:
        most: The most values that a step may make before it raises `TooLarge`.
    """

    def __init__(
        self,
        chunk: Chunk,
        steps: Mapping[Expression, Step],
        shapes: Shapes,
        known: dict[Step, Column] | None = None,
    ) -> None:
        self.chunk, self.steps, self._shapes, self._known = chunk, steps, shapes, known or {}
        rows = chunk.columns.whole if isinstance(chunk.columns, Filtered) else chunk.columns
        columns = [*rows.values(), *chunk.event_columns.values()]
        self._read = max((len(column.values) for column in columns), default=0)
        self.most = max(GROWTH * self._read, MOST_VALUES)
        self._splitting = False
        self._positions: dict[object, tuple[Array, Level]] = {}

    def blaming(self, expression: Expression) -> "_Blame":
        """A context that turns errors in the data into a `DataError` with the expression, file and row."""
        return _Blame(expression, self.chunk)

    def per_event(self, expression: Expression) -> Column:
        """The expression's value, or list, for each event."""
        with self.blaming(expression):
            step = self.steps[expression]
            return full(self.for_events(step, self.value(step)), len(self.chunk.entry))

    def for_events(self, step: Step, column: Column) -> Column:
        """The `column` of a step, repeated for the events of each row if the step has one value a row."""
        owners = self.owners(step)
        return column if owners is None else take(column, owners, self.most)

    def owners(self, step: Step) -> Array | None:
        """For each event, its item in the step's column; `None` if each has its own."""
        return self.chunk.row if step.type.domain == Domain.ROW else None

    def value(self, step: Step) -> Column:
        """The step's column, in its own domain."""
        if self._splitting or not step.args or step.type.domain == Domain.EDGE:
            return self._value(step)
        return self.in_parts(lambda part: part._value(step), self.owners(step))

    def in_parts(self, function: Callable[["Evaluator"], Column], owners: Array | None = None) -> Column:
        """`function` of this evaluator; or if its steps make many values, of a few events at a time.

        So pairs that are reduced or cut need little memory. Events that share one of `owners` stay together.
        """
        entry, limit, part_size = self.chunk.entry, self.most, max(GROWTH * self._read, PART_VALUES)
        count = len(entry) if owners is None or not len(owners) else int(owners[-1]) + 1
        self.most, self._splitting = part_size if count > 1 else limit, True
        try:
            with _located(entry):
                return function(self)
        except TooLarge as error:
            if count <= 1:
                error.entry = int(entry[0])
                raise
            parts = min(count, 2 * error.size // part_size)
        finally:
            self.most, self._splitting = limit, False
        numbers, results = np.arange(count) if owners is None else owners, list[Column]()
        for start, stop in pairwise(np.arange(parts + 1) * count // parts):
            part = Evaluator(
                only(self.chunk, (numbers >= start) & (numbers < stop)), self.steps, self._shapes
            )
            results.append(part.in_parts(function, None if owners is None else part.chunk.row))
            check_size(sum(len(result.values) for result in results), limit)
        return end_to_end(results)

    def _value(self, step: Step) -> Column:
        if step in self._known:
            return self._known[step]
        try:
            column = _stretching(self._compute(step), step.type)
        except Unusable:
            with _located(self.chunk.row_entry if step.type.domain == Domain.ROW else self.chunk.entry):
                raise
        if step.shared:
            self._known[step] = column
        return column

    def _compute(self, step: Step) -> Column:
        chunk = self.chunk
        match step.op:
            case "constant":
                constant: Column = step.value
                return constant
            case "column":
                column = (chunk.columns if step.type.domain == Domain.ROW else chunk.event_columns)[
                    step.value
                ]
                return emptied(column) if step.type.has_nodes else column
            case "entry":
                return Column(chunk.row_entry)
            case "subentry":
                assert chunk.subentry is not None
                return Column(chunk.subentry)
            case "group":
                if chunk.group is None:
                    raise NoGroup(
                        f"group() needs {chunk.file} to be in a named group that train has too, as in "
                        '{"signal": ..., "background": ...}.'
                    )
                return Column(np.full(len(chunk.row_entry), chunk.group))
            case "elementwise":
                return self.elementwise(step, self._operands(step), step.type.has_nodes)
            case "one_hot":
                return self._one_hot(step)
            case "pick":
                return self._picked(step, *step.args)
        return self._restructured(step, [settled(self._operand(step, arg), arg.type) for arg in step.args])

    def _picked(self, step: Step, of_lists: Step, of_index: Step) -> Column:
        """`a[i]`. A row's lists are not repeated for its events, and parallel lists share the work."""
        columns, index = self.chunk.columns, settled(self._operand(step, of_index), of_index.type)
        owners = self.owners(of_lists) if step.type.domain == Domain.EVENT else None
        stored = (
            of_lists.op == "column" and of_lists.type.domain == Domain.ROW and len(of_lists.type.axes) == 1
        )
        if stored and isinstance(columns, Filtered):
            # A few items are wanted of lists that may be long, so those are not copied for the cut.
            lists, rows = emptied(columns.whole[of_lists.value]), np.flatnonzero(columns.keep)
            owners = rows if owners is None else rows[owners]
        else:
            lists = settled(self._value(of_lists), of_lists.type)
        level, key = lists.levels[0], (id(lists.levels[0]), of_lists.type.domain, of_index, stored)
        if key not in self._positions:
            self._positions[key] = indexing.looked_up(level, index, owners), level
        return take(lists.below(), self._positions[key][0], self.most).under(*index.levels)

    def _restructured(self, step: Step, operands: list[Column]) -> Column:
        """The steps that change a value's lists."""
        first = operands[0]

        def at(depth: int, function: Callable[[Column], Column]) -> Column:
            return function(first.below(depth)).under(*first.levels[:depth])

        match step.op, step.value:
            case "reduce", depth:
                return at(depth, partial(reducing.reduced, step.term.op, last_axis=step.term.value == -1))
            case "item", (depth, number):
                return at(
                    depth,
                    lambda lists: take(
                        lists.below(), indexing.looked_up(lists.levels[0], Column(np.array(number)))
                    ),
                )
            case "slice", (depth, part):
                return at(depth, lambda lists: indexing.sliced(lists, part))
            case "new_axis", depth:
                return at(depth, lambda items: wrapped(full(items, self._length(step))))
            case "local_index", _:
                return at(len(first.levels) - 1, reshaping.local_index)
            case "mask", depth:
                return indexing.masked(first, operands[1], depth, self.most)
            case "concat", depth:
                return reshaping.concatenated(operands, depth, self._length(step))
            case "flatten", _:
                return reshaping.flattened(first)
            case "reshape", shape:
                return reshaping.reshaped(first, shape)
            case "as_list", _:
                return emptied(first)
            case "reindex", collection:
                kept = self.chunk.event_columns[kept_path(collection)]
                return reshaping.place_in(kept, full(first, len(kept)))
        raise NotImplementedError(step.op)

    def _length(self, step: Step) -> int:
        return len(self.chunk.row_entry if step.type.domain == Domain.ROW else self.chunk.entry)

    def _operand(self, step: Step, arg: Step) -> Column:
        """`arg` in the domain of `step`."""
        column = self._value(arg)
        return self.for_events(arg, column) if step.type.domain == Domain.EVENT else column

    def _operands(self, step: Step) -> list[Column]:
        """The operands to broadcast. One with only inner axes gets a first axis that stretches."""
        columns = [self._operand(step, arg) for arg in step.args]
        return [
            wrapped(column, stretch=True)
            if column.levels and arg.type.inner and step.type.has_nodes
            else column
            for arg, column in zip(step.args, columns, strict=True)
        ]

    def elementwise(self, step: Step, operands: Sequence[Column], has_nodes: bool = True) -> Column:
        levels, items = broadcast(operands, len(step.type.axes), has_nodes, self.most)
        return elementwise.apply(step.term.op, step.value, items).under(*levels)

    def _one_hot(self, step: Step) -> Column:
        levels, items = broadcast(self._operands(step), len(step.type.axes), True, self.most)
        length, tables = int(levels[0].offsets[-1]) if levels else self._length(step), []
        for arg, column in zip(step.args, items, strict=True):
            values, null = self.tensor(arg, full(column, length).under(*levels), len(levels))
            shape = length, prod(values.shape[1:])
            tables.append((values.reshape(shape), None if null is None else null.reshape(shape)))
        return reducing.one_hot(tables).under(*levels)

    def tensor(self, step: Step, column: Column, depth: int) -> tuple[Array, Array | None]:
        """The items `depth` levels down in a step's column, as one array `[n, ...]`, and its nulls.

        An axis whose type has no size takes that of its first list that is not empty.
        """
        items = column.below(depth)
        if not items.levels:
            return items.values, items.null
        sizes = self._shapes.setdefault((step, len(items.levels)), step.type.sizes[-len(items.levels) :])
        for axis, level in enumerate(items.levels):
            if sizes[axis] is None:
                counts = level.counts if level.stretch is None else level.counts[~level.stretch]
                sizes[axis] = next(map(int, counts[counts > 0]), None)
        shape = [size or 0 for size in sizes]
        try:
            items = sized(column, [None] * depth + [*shape]).below(depth)
        except WrongSize as error:
            reason = f"its inner size varies: {error}" if depth else f"{error}, so {PER_NODE}"
            raise Unusable(f"{reason}. {_FOR_LISTS}", error.event) from None
        full_shape = len(items), *shape
        return items.values.reshape(full_shape), None if items.null is None else items.null.reshape(
            full_shape
        )


class _Blame(np.errstate):
    """Also keeps NumPy quiet about NaN and infinity, which `missing` deals with."""

    def __init__(self, expression: Expression, chunk: Chunk) -> None:
        super().__init__(all="ignore")
        self._expression, self._chunk = expression, chunk

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if isinstance(error, Unusable):
            raise DataError(f"{self._expression} in {self._chunk.place(error)}: {error}.") from None


@contextmanager
def _located(entries: Array) -> Iterator[None]:
    """Gives an error the number of its row, while it is known which events its position counts."""
    try:
        yield
    except Unusable as error:
        if error.entry is None and error.event is not None:
            error.entry = int(entries[error.event])
        raise


def _stretching(column: Column, type: Type) -> Column:
    """`column` with its axes of size 1 marked to stretch."""
    if 1 not in type.sizes:
        return column
    column = sized(column, [1 if size == 1 else None for size in type.sizes])
    levels = [
        Level(level.offsets, np.ones(len(level.offsets) - 1, bool)) if size == 1 else level
        for level, size in zip(column.levels, type.sizes, strict=True)
    ]
    return column.below(len(levels)).under(*levels)


def settled(column: Column, type: Type) -> Column:
    """`column` with the lists that stretch at their size, where their axis has one."""
    sizes = zip(column.levels, type.sizes, strict=True)
    return sized(column, [None if level.stretch is None else size for level, size in sizes])
