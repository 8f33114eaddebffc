"""Computes terms on a chunk: an `ak.Array` of records, with a field for each column that is read.

The same evaluator, run on a chunk of no events, gives each term's type and the errors that the types show.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from jaggraph._errors import Unusable
from jaggraph._expressions import lists, shapes
from jaggraph._expressions.buffers import (
    Values,
    array_of,
    dtype_of,
    innermost,
    sizes_of,
    take,
    values_of,
    with_widened_values,
)
from jaggraph._expressions.lists import (
    TooLarge,
    UnequalLists,
    Unpacked,
    itemwise,
    rectangular,
    unpacked,
    with_null_items,
    with_sizes,
    wrapped,
)
from jaggraph._expressions.reducers import one_hot
from jaggraph._expressions.reshaping import Operand, reindex
from jaggraph._expressions.terms import ENTRY, GROUP, SUBENTRY, Kind, Path, Term, Trait, ValueType
from jaggraph._expressions.writing import argument_text, one_item_hint, text_of
from jaggraph._offsets import Array, even_parts

# What to say if a chunk lacks one of its fields that are no columns
_ABSENT = {
    SUBENTRY: "subentry() numbers the events that explode makes of a row, but explode is not set",
    GROUP: 'group() needs the file to be in a named group that train has too, as in {"signal": ..., '
    '"background": ...}',
}

# The inner sizes of the terms that must be rectangular, by `size_key`. `None` is a size yet to be seen.
InnerSizes = dict[str, list[int | None]]


@cache
def field_of(path: Path) -> str:
    """The field of a chunk that holds a column."""
    return ".".join(map(re.escape, path))


def kept_field(collection: str | None) -> str:
    """The field in which `reindex` finds the places that a collection's kept nodes had in the file."""
    return f"kept({collection or ''})"


def exploded_field(name: str) -> str:
    """The field that holds each event's item of a definition that `explode` names."""
    return f"exploded({name})"


def size_key(term: Term, axes: int) -> str:
    """Names the last `axes` of a term. Checkpoints store it."""
    return f"{term.digest} {axes}"


def compute(term: Term, known: dict[Term, Values]) -> Values:
    """An elementwise term, from the `known` values of its inputs.

    Only parts that are needed again are added to `known`. The memory of the others is reused while it is
    still in the processor's cache.
    """
    if term in known:
        return known[term]
    values: Values = _call(term, [compute(arg, known) for arg in term.args])
    if term.users > 1:
        known[term] = values
    return values


def _call(term: Term, operands: list[Any]) -> Any:
    call = term.function.call
    assert call is not None
    try:
        return call(*operands) if term.value is None else call(*operands, term.value)
    except Unusable as error:
        error.operand = error.operand or _operand_at_fault(error, term, operands)
        raise


def _operand_at_fault(error: Unusable, term: Term, operands: list[Any]) -> str | None:
    """The text of the operand that has the error's `values`, or else of the first."""
    for arg, operand in zip(term.args, operands, strict=True):
        data = operand.data if isinstance(operand, Values) else operand
        if error.values is operand or error.values is data:
            return argument_text(arg)
    return argument_text(term.args[0]) if term.args else None


class _Bounds(NamedTuple):
    """Where some lists lie. It is found by the ids of the arrays `made_from`, and so keeps those alive."""

    starts: Array
    counts: Array
    made_from: tuple[Any, Any]


class Evaluator:
    """Gives terms as awkward arrays with an item for each of `events`, and computes each of them once.

    Args:
        sizes: Is shared by all chunks, so that an axis has one size in all of them.
        exploded: With `explode`, the columns that have a value for each event and not for each row.
        typed: The evaluator of no events, which knows the types. Without it, this one finds them itself.
        given: The values of terms that are not to be computed.
        lengths: The `ValueType.length` of some columns, by name, in place of what their types say.
    """

    def __init__(
        self,
        events: ak.Array,
        sizes: InnerSizes,
        exploded: Collection[Path] | None = None,
        typed: "Evaluator | None" = None,
        given: Mapping[Term, ak.Array] | None = None,
        lengths: Mapping[str, int | None] | None = None,
    ) -> None:
        self._lengths = lengths or {}
        self.events = events
        self.sizes = sizes
        self._exploded = exploded
        self._typed = typed
        self._values = dict(given or {})
        self._types = {
            term: ValueType(dtype_of(array), sizes_of(array), inner=False)
            for term, array in self._values.items()
        }
        self._is_busy = False
        self._bounds: dict[tuple[int, int], _Bounds] = {}

    def __call__(self, term: Term) -> ak.Array:
        if term not in self._values:
            is_outermost_call = bool(term.args) and not self._is_busy
            self._values[term] = self._in_parts(term) if is_outermost_call else self._computed(term)
        return self._values[term]

    def on(self, events: ak.Array, sizes: InnerSizes | None = None) -> "Evaluator":
        """An evaluator of other events of the same type."""
        return Evaluator(events, self.sizes if sizes is None else sizes, self._exploded, self._typed or self)

    def stored(self, term: Term) -> ak.Array:
        """Like a call, except that a column's outermost list keeps a size that its type fixes."""
        if term.kind is not Kind.COLUMN:
            return self(term)
        column = self.events.layout[field_of(term.value)]
        # A cut leaves an index over the columns. Applying it to lists moves their ends, and copies no items.
        if column.is_indexed and not column.is_option:
            column = column.project()
        return ak.Array(with_widened_values(column))

    def plain_lists(self, term: Term) -> Unpacked | None:
        """A column that has lists of numbers and no nulls, opened without touching them. They may be narrow.

        Columns that share their offsets get the very same `starts` and `counts`. Other terms give `None`.
        """
        if term.kind is not Kind.COLUMN or term in self._values:
            return None
        column = self.events.layout[field_of(term.value)]
        index = column.index.data if column.is_indexed and not column.is_option else None
        lists = column if index is None else column.content
        has_offsets = isinstance(lists, ak.contents.ListOffsetArray)
        if not (has_offsets or lists.is_regular) or not lists.content.is_numpy or lists.parameters:
            return None

        offsets = lists.offsets.data if has_offsets else None
        key = (id(index), id(offsets) if has_offsets else lists.size)
        if key not in self._bounds:
            starts, counts, _ = unpacked(ak.Array(lists))
            if index is not None:
                starts = starts[index]
                counts = counts[index]
            self._bounds[key] = _Bounds(starts, counts, (index, offsets))
        return Unpacked(self._bounds[key].starts, self._bounds[key].counts, lists.content)

    def numbers(self, field: str) -> Array:
        """The events' `ENTRY` or `SUBENTRY`."""
        return values_of(ak.Array(self.events.layout[field])).data

    def _computed(self, term: Term) -> ak.Array:
        if self._typed and self.is_of_row(term):
            return take(self.rows(term), self.row_of_event)
        if term.is_one_hot:
            return self.one_hot(term, depth=1 if self._has_nodes(term.args) else 0)
        match term.kind:
            case Kind.ELEMENTWISE:
                return self._arithmetic(term)
            case Kind.COLUMN:
                column = self.stored(term)
                # Even where the type fixes the number of nodes, a null list has none.
                if any(sizes_of(column)[:1]):
                    column = ak.from_regular(column)
                return with_null_items(column)
            case Kind.POSITION:
                field = str(term.function.field)
                if field not in self.events.fields:
                    raise Unusable(_ABSENT[field])
                return self.events[field]
            case Kind.EXPLODED:
                return with_null_items(self.events[exploded_field(term.value)])
            case Kind.REINDEX:
                return reindex(self(term.args[0]), self.events[kept_field(term.value)])
        if term.lacks_axis and self(term.args[0]).ndim > 2:
            raise Unusable(_which_axis(term))
        return with_null_items(_call(term, self._operands(term)))

    def _operands(self, term: Term) -> list[Operand]:
        """Constants stay constants, unless there is no other operand to say how many events there are."""
        if all(arg.is_constant for arg in term.args):
            return list(map(self, term.args))
        return [compute(arg, {}) if arg.is_constant else self(arg) for arg in term.args]

    def _arithmetic(self, term: Term) -> ak.Array:
        """Lines up the inputs once, for all the arithmetic that has the term's own shape."""
        if term.is_constant:
            data, null = compute(term, {})
            return array_of(Values(data.repeat(len(self.events)), null))
        new_axes = self.new_axes(term)

        def is_input(part: Term) -> bool:
            return part is not term and (bool(new_axes) or not self._has_shape_of(part, term))

        inputs = term.inputs(is_input)
        arrays = self._beside_each_other(inputs, self._has_nodes(set(inputs) - new_axes.keys()))
        for number, part in enumerate(inputs):
            if part in new_axes:
                arrays[number] = _with_length(arrays[number], self.type(part).length)
                for _ in range(new_axes[part]):
                    arrays[number] = wrapped(arrays[number])

        def arithmetic(*items: ak.Array) -> ak.Array:
            known = {part: values_of(array) for part, array in zip(inputs, items, strict=True)}
            return array_of(compute(term, known))

        try:
            return itemwise(arithmetic, arrays, max(array.ndim for array in arrays) - 1)
        except UnequalLists as error:
            raise UnequalLists(*error.lengths, one_item_hint(term)) from None

    def new_axes(self, term: Term) -> dict[Term, int]:
        """The operands that are matched with the last axes of another, and how many axes go before theirs."""
        if not term.elementwise:
            return {}
        types = {arg: self.type(arg) for arg in term.args}
        with_nodes = [arg for arg in types if types[arg].has_nodes]
        # In `b[None, :]`, the user has said which axis goes where.
        movable = {arg: types[arg].shape for arg in with_nodes if types[arg].sizes[0] != 1}

        # Beside nothing but inner axes, as in `pos[0] - origin`
        inner = max((operand.shape for operand in types.values() if operand.inner), key=len, default=())
        all_fit_inner = all(
            shapes.fits_inner_axes(shape, inner) or (arg.is_constant_vector and len(shape) <= len(inner))
            for arg, shape in movable.items()
        )
        if len(movable) == len(with_nodes) and all_fit_inner:
            return {arg: len(inner) - len(shape) for arg, shape in movable.items()}

        # Beside nodes that have inner axes, as in `pos - origin`
        deepest = max(with_nodes, key=lambda arg: len(types[arg].sizes))
        deep = types[deepest].shape
        new_axes = {}
        for arg, shape in movable.items():
            if len(shape) == len(deep):
                continue
            if arg.is_constant_vector:  # It never has an item for each node.
                new_axes[arg] = len(deep) - len(shape)
                continue
            if shapes.is_ambiguous(shape, deep):
                raise Unusable(shapes.both_spellings(text_of(arg), shape, text_of(deepest), deep))
            if shapes.goes_last(shape, deep):
                new_axes[arg] = len(deep) - len(shape)
        return new_axes

    def _has_shape_of(self, part: Term, term: Term) -> bool:
        """If not, the part has fewer values, and is computed before it is repeated."""
        if self._typed is None or self.is_of_row(part) != self.is_of_row(term):
            return False
        of_part = self.type(part)
        of_term = self.type(term)
        return (of_part.sizes, of_part.inner) == (
            of_term.sizes,
            of_term.inner,
        ) and not of_part.matches_inner_axes

    def one_hot(self, term: Term, depth: int) -> ak.Array:
        """`argmax([a, b])` for each event, or at a depth of 1 for each node."""

        def largest(*operands: ak.Array) -> ak.Array:
            tables = []
            for arg, items in zip(term.args, operands, strict=True):
                sizes = self.sizes.setdefault(size_key(arg, items.ndim - 1), list(sizes_of(items)))
                tables.append(rectangular(items, sizes))
            return array_of(one_hot(tables))

        return itemwise(largest, self._beside_each_other(term.args, bool(depth)), depth)

    def _beside_each_other(self, terms: Collection[Term], has_nodes: bool) -> list[ak.Array]:
        """The terms' values. Beside nodes, an inner axis moves one level down."""
        return [wrapped(self(term)) if has_nodes and self.type(term).inner else self(term) for term in terms]

    def _has_nodes(self, terms: Collection[Term]) -> bool:
        return any(self.type(term).has_nodes for term in terms)

    # Exploded rows

    def is_of_row(self, term: Term) -> bool:
        """Whether there is an `explode`, and the term is the same for all the events of a row."""
        if self._exploded is None or term.is_constant:
            return False
        if SUBENTRY in term.positions or term.uses(Kind.REINDEX, Kind.EXPLODED):
            return False
        return not any(path in self._exploded for path in term.columns)

    @cached_property
    def _starts_row(self) -> Array:
        return np.diff(self.numbers(ENTRY), prepend=-1).astype(bool)

    @cached_property
    def row_of_event(self) -> Array:
        return np.asarray(self._starts_row.cumsum() - 1)

    @cached_property
    def rows(self) -> "Evaluator":
        """An evaluator of the first event of each row."""
        return Evaluator(self.events[self._starts_row], self.sizes, None, self._typed)

    # Memory

    def _in_parts(self, term: Term) -> ak.Array:
        """Computes a term, for a few events at a time if it makes many values on the way, as pairs do."""
        num_events = len(self.events)
        can_divide = num_events > 1 and self._typed is not None
        try:
            with self._busy(lists.PART_VALUES if can_divide else lists.MOST_VALUES):
                return self._computed(term)
        except TooLarge as error:
            if not can_divide or error.size > num_events * lists.MOST_VALUES:
                raise
            num_parts = min(num_events, 2 * error.size // lists.PART_VALUES)

        parts = []
        total = 0
        for start, stop in even_parts(num_events, num_parts):
            part = self.on(self.events[start:stop])(term)
            parts.append(part)
            total += innermost(part).length
            if total > lists.MOST_VALUES:
                raise TooLarge(total)
        return lists.joined(parts, axis=0)

    @contextmanager
    def _busy(self, most_values: int) -> Iterator[None]:
        """Also keeps NumPy quiet about NaN and infinity, which `missing` deals with."""
        self._is_busy = True
        token = lists.most_values.set(most_values)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            self._is_busy = False
            lists.most_values.reset(token)

    # Types

    def type(self, term: Term) -> ValueType:
        if self._typed is not None:
            return self._typed.type(term)
        if term not in self._types:
            value = self(term)
            is_inner = value.ndim > 1 and self._is_inner(term)
            # `_length` reads the first three fields, so they are set before it is called.
            self._types[term] = ValueType(dtype_of(value), sizes_of(value), is_inner)
            self._types[term] = self._types[term]._replace(
                length=self._length(term), matches_inner_axes=bool(self.new_axes(term))
            )
        return self._types[term]

    def _operand_types(self, term: Term) -> list[ValueType]:
        return [self.type(arg) for arg in _operands_of_event(term)]

    def _length(self, term: Term) -> int | None:
        sizes = self.type(term).sizes
        if not sizes:
            return None
        if term.kind is Kind.COLUMN:
            return self._lengths.get(".".join(term.value), sizes_of(self.stored(term))[0])
        lengths = [sizes[0], term.function.shape.length(term, self._operand_types(term))]
        lengths += [self.type(arg).length for arg in self._as_long_as(term)]
        return next((length for length in lengths if length is not None), None)

    def _is_inner(self, term: Term) -> bool:
        is_inner = term.function.shape.is_inner(term, self._operand_types(term))
        if is_inner is None:
            return not self._has_nodes(set(term.args) - self.new_axes(term).keys())
        return is_inner

    def lengths_from(self, term: Term, is_reliable: Callable[[Term], bool] = lambda _: True) -> Term:
        """The cheapest part of a term whose first lists are as long as its own; if it can, a reliable one.

        For `log(pt) * 2`, that is `pt`.
        """

        @cache  # A part may be reached in very many ways.
        def cheapest(part: Term) -> Term:
            candidates = [cheapest(arg) for arg in self._as_long_as(part)]
            if not candidates:
                return part
            return next(filter(is_reliable, candidates), candidates[0])

        return cheapest(term)

    def _as_long_as(self, term: Term) -> list[Term]:
        """The operands whose first lists are as long as the term's own."""
        result = self.type(term)
        args = _operands_of_event(term)
        alike = [arg for arg in args if self.type(arg).sizes and self.type(arg).inner == result.inner]
        operands = term.function.shape.as_long_as(term, self._operand_types(term), alike)
        moved = self.new_axes(term)
        return [arg for arg in operands if self.type(arg).sizes[:1] == result.sizes[:1] and arg not in moved]


def _operands_of_event(term: Term) -> tuple[Term, ...]:
    """The operand of an exploded definition is one of rows, which an evaluator of events cannot compute."""
    return () if term.kind is Kind.EXPLODED else term.args


def _with_length(array: ak.Array, length: int | None) -> ak.Array:
    """A list of fixed size with that size in its type again. A null list becomes a list of nulls."""
    return with_null_items(with_sizes(array, (length, *sizes_of(array)[1:])))


def _which_axis(term: Term) -> str:
    """The message for `np.max(pos)`, which in NumPy reduces all axes, and here would reduce the nodes."""
    operand = text_of(term.args[0])
    rest = "".join(f", {text_of(arg)}" for arg in term.args[1:])
    name = term.op if term.has(Trait.NEEDS_AXIS) else f"np.{term.op}"
    return (
        f"{operand} has lists within lists, so say what {name} is to work on. For all of the event's values, "
        f"as in NumPy, write {name}(flatten({operand}){rest}). For the nodes alone, write "
        f"{name}({operand}{rest}, axis=0). For each innermost list, write {name}({operand}{rest}, axis=-1)"
    )
