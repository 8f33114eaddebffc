"""Computes terms on a chunk: an `ak.Array` of records, with a field for each column that is read.

The same evaluator, run on a chunk of no events, gives each term's type and the errors that the types show.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import awkward as ak
import numpy as np

from jaggraph._errors import Unusable
from jaggraph._expressions import axes, lists
from jaggraph._expressions.buffers import Values, array_of, dtype_of, innermost, sizes_of, take, values_of
from jaggraph._expressions.functions import FUNCTIONS, REDUCERS
from jaggraph._expressions.lists import TooLarge, itemwise, rectangular, with_null_items, with_sizes, wrapped
from jaggraph._expressions.reducers import one_hot
from jaggraph._expressions.reshaping import Operand, spelt_out
from jaggraph._expressions.terms import Path, Term
from jaggraph._expressions.writing import text_of
from jaggraph._offsets import Array

# The fields of a chunk that are no columns. `field_of` gives no column such a name.
ENTRY, SUBENTRY, GROUP = "entry()", "subentry()", "group()"
_ABSENT = {
    "subentry": "subentry() is the place of an item in the lists of explode, which is not set",
    "group": 'group() needs the file to be in a named group that train has too, as in {"signal": ..., '
    '"background": ...}',
}

# The inner sizes of the terms that must be rectangular, by `size_key`. `None` is a size yet to be seen.
Sizes = dict[str, list[int | None]]


@cache
def field_of(path: Path) -> str:
    """The field of a chunk that holds a column."""
    return ".".join(map(re.escape, path))


def kept_field(collection: str | None) -> str:
    """The field in which `reindex` finds the places that a collection's kept nodes had in the file."""
    return f"kept({collection or ''})"


def size_key(term: Term, axes: int) -> str:
    """Names the last `axes` of a term. Checkpoints store it."""
    return f"{term.digest} {axes}"


class Type(NamedTuple):
    """What a term has for each event: a value, under a level of lists for each of `sizes`.

    The first level counts the nodes, unless it is `inner`: what is left after the nodes were indexed or
    reduced. For a list of points `xyz`, the axis of `xyz[0]` meets the second axis of `xyz`.

    Attributes:
        length: The size of the first level, if the files' types fix it. `sizes` leaves that open for a
            column, in which a null list has no nodes.
        matches_inner_axes: Whether some of the term's arithmetic is like `pos - origin`: see `axes.py`.
    """

    dtype: str
    sizes: tuple[int | None, ...]
    inner: bool
    length: int | None = None
    matches_inner_axes: bool = False

    @property
    def shape(self) -> axes.Shape:
        """`sizes`, with all that the types fix."""
        return (self.length, *self.sizes[1:]) if self.sizes else ()

    @property
    def has_nodes(self) -> bool:
        return bool(self.sizes) and not self.inner


def compute(term: Term, known: dict[Term, Values]) -> Values:
    """An elementwise term, from the `known` values of its inputs.

    Only parts that are needed again are added to `known`. The memory of the others is reused while it is
    still in the processor's cache.
    """
    if term in known:
        return known[term]
    call, literal = FUNCTIONS[term.op].call, [] if term.value is None else [term.value]
    assert call is not None
    values: Values = call(*[compute(arg, known) for arg in term.args], *literal)
    if term.users > 1:
        known[term] = values
    return values


class Evaluator:
    """Gives terms as awkward arrays with an item for each of `events`, and computes each of them once.

    Args:
        sizes: Is shared by all chunks, so that an axis has one size in all of them.
        exploded: With `explode`, the columns that have a value for each event and not for each row.
        blank: The evaluator of no events, which knows the types. Without it, this one finds them itself.
        given: The values of terms that are not to be computed.
        lengths: The `Type.length` of some columns, by name, in place of what their types say.
    """

    def __init__(
        self,
        events: ak.Array,
        sizes: Sizes,
        exploded: Collection[Path] | None = None,
        blank: "Evaluator | None" = None,
        given: Mapping[Term, ak.Array] | None = None,
        lengths: Mapping[str, int | None] | None = None,
    ) -> None:
        self._lengths = lengths or {}
        self.events, self.sizes, self._exploded, self._blank = events, sizes, exploded, blank
        self._values = dict(given or {})
        self._types = {term: Type(dtype_of(a), sizes_of(a), False) for term, a in self._values.items()}
        self._is_busy = False

    def __call__(self, term: Term) -> ak.Array:
        if term not in self._values:
            self._values[term] = (
                self._computed(term) if self._is_busy or not term.args else self._in_parts(term)
            )
        return self._values[term]

    def on(self, events: ak.Array, sizes: Sizes | None = None) -> "Evaluator":
        """An evaluator of other events of the same type."""
        return Evaluator(events, self.sizes if sizes is None else sizes, self._exploded, self._blank or self)

    def stored(self, term: Term) -> ak.Array:
        """Like a call, except that a column's outermost list keeps a size that its type fixes."""
        if term.op != "column":
            return self(term)
        column = self.events.layout[field_of(term.value)]
        # A cut leaves an index over the columns. Applying it to lists moves their ends, and copies no items.
        return ak.Array(column.project() if column.is_indexed and not column.is_option else column)

    def numbers(self, field: str) -> Array:
        """The events' `ENTRY` or `SUBENTRY`."""
        return values_of(ak.Array(self.events.layout[field])).data

    def _computed(self, term: Term) -> ak.Array:
        if self._blank and self.is_of_row(term):
            return take(self.rows(term), self.row_of_event)
        if term.elementwise:
            return self._arithmetic(term)
        if term.is_one_hot:
            return self.one_hot(term, depth=int(self._has_nodes(term.args)))
        if term.op == "column":
            column = self.stored(term)
            # Even where the type fixes the number of nodes, a null list has none.
            return with_null_items(ak.from_regular(column) if any(sizes_of(column)[:1]) else column)
        if (call := FUNCTIONS[term.op].call) is None:
            if f"{term.op}()" not in self.events.fields:
                raise Unusable(_ABSENT[term.op])
            return self.events[f"{term.op}()"]
        if term.from_numpy and self(term.args[0]).ndim > 2:
            operand = text_of(term.args[0])
            rest = "".join(f", {text_of(arg)}" for arg in term.args[1:])
            raise Unusable(
                f"{operand} has lists within lists, so say what np.{term.op} is to reduce. For all of the "
                f"event's values, as in NumPy, write np.{term.op}(flatten({operand}){rest}). For the nodes "
                f"alone, write np.{term.op}({operand}{rest}, axis=0)"
            )
        if term.op == "reindex":
            return call(self(term.args[0]), self.events[kept_field(term.value)])
        return with_null_items(call(*self._operands(term), *[term.value] * (term.value is not None)))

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
        if new_axes:
            inputs = term.inputs(lambda part: part is not term)
        else:
            inputs = term.inputs(lambda part: part is not term and not self._has_shape_of(part, term))

        def arithmetic(*items: ak.Array) -> ak.Array:
            return array_of(compute(term, dict(zip(inputs, map(values_of, items), strict=True))))

        arrays = self._beside_each_other(inputs, self._has_nodes(set(inputs) - new_axes.keys()))
        for number, part in enumerate(inputs):
            if part in new_axes:
                arrays[number] = _with_length(arrays[number], self.type(part).length)
            for _ in range(new_axes.get(part, 0)):
                arrays[number] = wrapped(arrays[number])
        return itemwise(arithmetic, arrays, max(array.ndim for array in arrays) - 1)

    def new_axes(self, term: Term) -> dict[Term, int]:
        """The operands that are matched with the last axes of another, and how many axes go before theirs."""
        if not term.elementwise:
            return {}
        outer = {arg: self.type(arg) for arg in term.args if self.type(arg).has_nodes}
        # In `b[None, :]`, the user has said which axis goes where.
        movable = {arg: own.shape for arg, own in outer.items() if own.sizes[0] != 1}
        inner = max((self.type(arg).shape for arg in term.args if self.type(arg).inner), key=len, default=())
        if len(movable) == len(outer) and all(axes.fits_inner_axes(each, inner) for each in movable.values()):
            return {arg: len(inner) - len(shape) for arg, shape in movable.items()}  # as in `pos[0] - origin`

        deepest = max(outer, key=lambda arg: len(outer[arg].sizes))
        deep, new_axes = outer[deepest].shape, {}
        for arg, shape in movable.items():
            count = len(deep) - len(shape)
            if count and axes.is_ambiguous(shape, deep):
                raise Unusable(axes.both_spellings(text_of(arg), shape, text_of(deepest), deep))
            if count and axes.goes_last(shape, deep):
                new_axes[arg] = count
        return new_axes

    def _has_shape_of(self, part: Term, term: Term) -> bool:
        """If not, the part has fewer values, and is computed before it is repeated."""
        same_events = self.is_of_row(part) == self.is_of_row(term)
        if self._blank is None or not same_events:
            return False
        own = self.type(part)
        whole = self.type(term)
        return (own.sizes, own.inner) == (whole.sizes, whole.inner) and not own.matches_inner_axes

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
        if self._exploded is None or term.is_constant or term.uses("subentry", "reindex"):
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
        return Evaluator(self.events[self._starts_row], self.sizes, None, self._blank)

    # Memory

    def _in_parts(self, term: Term) -> ak.Array:
        """Computes a term, for a few events at a time if it makes many values on the way, as pairs do."""
        count = len(self.events)
        try:
            with self._busy(lists.PART_VALUES if count > 1 and self._blank else lists.MOST_VALUES):
                return self._computed(term)
        except TooLarge as error:
            if count == 1 or not self._blank or error.size > count * lists.MOST_VALUES:
                raise
            number = min(count, 2 * error.size // lists.PART_VALUES)
        parts, total = [], 0
        for start, stop in pairwise(np.arange(number + 1) * count // number):
            parts.append(self.on(self.events[start:stop])(term))
            if (total := total + innermost(parts[-1]).length) > lists.MOST_VALUES:
                raise TooLarge(total)
        return lists.joined(parts, axis=0)

    @contextmanager
    def _busy(self, most_values: int) -> Iterator[None]:
        """Also keeps NumPy quiet about NaN and infinity, which `missing` deals with."""
        self._is_busy, token = True, lists.most_values.set(most_values)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            self._is_busy = False
            lists.most_values.reset(token)

    # Types

    def type(self, term: Term) -> Type:
        if self._blank is not None:
            return self._blank.type(term)
        if term not in self._types:
            value = self(term)
            own = Type(dtype_of(value), sizes_of(value), value.ndim > 1 and self._is_inner(term))
            self._types[term] = own  # which `_length` reads
            self._types[term] = own._replace(
                length=self._length(term), matches_inner_axes=bool(self.new_axes(term))
            )
        return self._types[term]

    def _length(self, term: Term) -> int | None:
        sizes = self.type(term).sizes
        if not sizes:
            return None
        if term.op == "column":
            return self._lengths.get(".".join(term.value), sizes_of(self.stored(term))[0])
        if sizes[0] is not None:
            return sizes[0]
        if term.op == "index":
            operand = self.type(term.args[0])
            first = spelt_out(term.value, len(operand.sizes))[0]
            if isinstance(first, slice) and operand.length is not None:
                return len(range(operand.length)[first])
        known = [self.type(arg).length for arg in self._as_long_as(term)]
        return next((length for length in known if length is not None), None)

    def _is_inner(self, term: Term) -> bool:
        args = [self.type(arg) for arg in term.args]
        if term.op in ("column", "concat", "flatten", "reshape"):
            return False
        if term.op in REDUCERS and term.value != -1 and not term.is_one_hot:
            return True
        if term.op == "subscript" and args[1].dtype == "int64":
            return not args[1].has_nodes
        if term.op in ("index_of", "by"):
            return args[0].inner
        if term.op == "index" and isinstance(spelt_out(term.value, len(args[0].sizes))[0], int):
            return True
        if term.op in ("index", "inner") and None in term.value:
            return False  # The user says which axis goes where.
        return not self._has_nodes(set(term.args) - self.new_axes(term).keys())

    def lengths_from(self, term: Term, is_reliable: Callable[[Term], bool] = lambda _: True) -> Term:
        """The cheapest part of a term whose first lists are as long as its own; if it can, a reliable one."""

        @cache  # A part may be reached in very many ways.
        def cheapest(part: Term) -> Term:
            found = [cheapest(arg) for arg in self._as_long_as(part)]
            return next(filter(is_reliable, found), found[0]) if found else part

        return cheapest(term)

    def _as_long_as(self, term: Term) -> list[Term]:
        """The operands whose first lists are as long as the term's own."""
        own = self.type(term)
        operands = [arg for arg in term.args if self.type(arg).sizes and self.type(arg).inner == own.inner]
        if term.op == "subscript":  # An index gives its own shape, and a mask shortens its innermost lists.
            index = self.type(term.args[1])
            if index.dtype == "int64":
                operands = operands[-1:] if index.sizes else []
            else:
                operands = operands[:1] if len(index.sizes) > 1 else []
        elif term.op == "index":
            if spelt_out(term.value, len(self.type(term.args[0]).sizes))[0] != slice(None):
                return []
        elif term.op in ("concat", "flatten", "reshape") or (
            term.op in REDUCERS and not term.is_one_hot and term.value != -1
        ):
            return []
        moved = self.new_axes(term)
        return [arg for arg in operands if self.type(arg).sizes[:1] == own.sizes[:1] and arg not in moved]


def _with_length(array: ak.Array, length: int | None) -> ak.Array:
    """A list of fixed size with that size in its type again. A null list becomes a list of nulls."""
    return with_null_items(with_sizes(array, (length, *sizes_of(array)[1:])))
