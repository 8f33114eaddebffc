"""Computes a tensor's expressions for the events, nodes or edges that it has a row for.

Awkward gives each input once, with an item for each row. The arithmetic on those is plain NumPy, on a block
of rows at a time, so that what lies between its steps stays small.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from jaggraph._errors import EXPRESSION, Unusable, blaming
from jaggraph._expressions.arithmetic import NOT_A_NUMBER, is_float, isnull
from jaggraph._expressions.buffers import DTYPES, TEXT, Values, sizes_of, values_of, widened
from jaggraph._expressions.evaluator import Evaluator, compute, size_key
from jaggraph._expressions.lists import WrongSize, check_sizes, rectangular, wrapped
from jaggraph._expressions.reducers import with_default
from jaggraph._expressions.terms import Expression, Kind, Term, ValueType
from jaggraph._expressions.writing import one_item_hint
from jaggraph._offsets import Array, even_parts
from jaggraph._prepare.floats import write_floats
from jaggraph._prepare.program import ONE_VALUE, PER_NODE, Program, Scale
from jaggraph._settings.recipe import Output

BLOCK_VALUES = 1 << 16


# An input's items, and the position of each row's item if they are not just one for each row
Fetched = tuple[ak.Array, Array | None]


class _Input(NamedTuple):
    """What arithmetic starts from. Row `i` has the value at `positions[i]`, or with no positions at `i`."""

    values: Values
    positions: Array | None = None

    def block(self, rows: slice) -> Values:
        data, null = self.values
        if self.positions is None:
            return Values(data[rows], None if null is None else null[rows])
        at = self.positions[rows]
        # `take` is quicker, but would first copy all of an array that has gaps.
        chosen = data.take(at, axis=0) if data.flags.c_contiguous else data[at]
        return Values(chosen, None if null is None else null.take(at, axis=0))


class Items(ABC):
    """The `length` events, nodes or edges that some tensors have a row for."""

    def __init__(self, program: Program, length: int) -> None:
        self.program = program
        self.length = length
        self._plain: dict[Term, _Input] = {}
        self._nested: dict[Term, ak.Array] = {}  # those with inner axes

    @abstractmethod
    def fetch(self, terms: Mapping[Term, object]) -> dict[Term, Fetched]:
        """The values of some inputs. `terms` has the expression to blame for each."""

    def is_input(self, term: Term) -> bool:
        """Whether an elementwise term is fetched whole, and not computed for each row."""
        return False

    def _wrong_size(self, error: WrongSize) -> tuple[str, str]:
        """What to say of lists that differ in size: the problem, and a remedy."""
        return (
            f"its inner size varies: {error}",
            f"A tensor needs lists of one size. Reduce each, as in sum({EXPRESSION}, axis=-1); or make all "
            f"their items the nodes, with flatten({EXPRESSION}); or make each list an event with explode",
        )

    def _pairs_as_edges(self, subject: object) -> str | None:
        """If the expression `subject` has a value for each pair of nodes, how to write it as edges."""
        return None

    def _with_axes_matched(self, items: dict[Term, ak.Array]) -> dict[Term, ak.Array]:
        """Items with inner axes, such that their first axes belong together."""
        return items

    def _fetch_inputs(self, inputs_of_terms: list[list[Term]], subjects: Sequence[object]) -> None:
        """Fetches the inputs that are new, all at once. A fault is blamed on the first term to use one."""
        wanted: dict[Term, object] = {}
        for inputs, subject in zip(inputs_of_terms, subjects, strict=True):
            for part in inputs:
                if part not in self._plain and part not in self._nested:
                    wanted.setdefault(part, subject)
        for part, (items, positions) in self.fetch(wanted).items():
            if items.ndim == 1:
                self._plain[part] = _Input(values_of(items), positions)
            else:
                self._nested[part] = items if positions is None else items[positions]

    def _lined_up(
        self, term: Term, parts: list[Term], subject: object
    ) -> tuple[dict[Term, _Input], tuple[int, ...]]:
        """The inputs `parts` of a term, ready for NumPy to broadcast, and its shape in one row."""
        inputs = {part: self._plain[part] for part in parts if part in self._plain}
        nested = {part: self._nested[part] for part in parts if part in self._nested}
        if not nested:
            return inputs, ()

        nested = self._with_axes_matched(nested)
        axes = zip_longest(*map(sizes_of, nested.values()), fillvalue=1)
        fixed_sizes = [check_sizes(sizes_of_axis) for sizes_of_axis in axes]
        sizes = self.program.sizes.setdefault(size_key(term, len(fixed_sizes)), fixed_sizes)
        # `_rectangular` fills in unknown sizes, and a later input may show one that an earlier one needed.
        rounds = 2 if None in sizes else 1
        try:
            for _ in range(rounds):
                for part, items in nested.items():
                    inputs[part] = _Input(_rectangular(part, items, sizes))
        except WrongSize as error:
            problem, remedy = self._wrong_size(error)
            remedy = self._pairs_as_edges(subject) or one_item_hint(term) or remedy
            raise Unusable(f"{problem}. {remedy}") from None
        # As in awkward, outer axes are matched first.
        widened = {part: _with_axes(values, 1 + len(sizes)) for part, values in inputs.items()}
        return widened, tuple(size or 0 for size in sizes)

    def blocks(
        self, terms: Sequence[Term], subjects: Sequence[object]
    ) -> Iterator[tuple[slice, list[Values]]]:
        """Some rows, and the terms' values `[rows, ...]` for them. There is one block even with no rows.

        `subjects` has the expression to blame for each term. A term that is just a column may give narrow
        integers.
        """
        inputs_of_terms = [term.inputs(self.is_input) for term in terms]
        self._fetch_inputs(inputs_of_terms, subjects)
        lined_up = []
        for term, parts, subject in zip(terms, inputs_of_terms, subjects, strict=True):
            with blaming(subject):
                lined_up.append(self._lined_up(term, parts, subject))

        widest = max(math.prod(shape) for _, shape in lined_up)
        num_blocks = max(min(self.length * widest // BLOCK_VALUES, self.length), 1)
        for start, stop in even_parts(self.length, num_blocks):
            rows = slice(start, stop)
            shared: dict[Term, Values] = {}  # among the terms that have no inner axes
            results = []
            with np.errstate(all="ignore"):  # `missing` deals with NaN and infinity.
                for term, subject, (inputs, shape) in zip(terms, subjects, lined_up, strict=True):
                    if not shape and term in inputs and inputs[term].values.data.dtype.kind in "iu":
                        results.append(_with_shape(inputs[term].block(rows), (stop - start,)))
                        continue
                    known = {} if shape else shared
                    for part, values in inputs.items():
                        if part not in known:
                            data, null = values.block(rows)
                            known[part] = Values(widened(data), null)
                    with blaming(subject):
                        results.append(_with_shape(compute(term, known), (stop - start, *shape)))
            yield rows, results

    def values(self, expression: Expression, part: Term | None = None) -> Values:
        """An expression, or a `part` of it, for all rows."""
        blocks = [values for _, (values,) in self.blocks([part or expression.term], [expression])]
        if len(blocks) == 1:
            return Values(widened(blocks[0].data), blocks[0].null)
        data = widened(np.concatenate([block.data for block in blocks]))
        if all(block.null is None for block in blocks):
            return Values(data)
        return Values(data, np.concatenate([isnull(block).data for block in blocks]))

    def tensors(self, outputs: Mapping[str, Output], scales: Mapping[str, Scale] = {}) -> dict[str, Array]:
        """The outputs as contiguous arrays. Those that have `scales` are standardised."""
        return {name: self._tensor(output, scales.get(name)) for name, output in outputs.items()}

    def _tensor(self, output: Output, scale: Scale | None) -> Array:
        expressions = output.expressions
        missing = "keep" if self.program.is_scan else output.missing
        out = np.empty(0)
        for rows, columns in self.blocks([expression.term for expression in expressions], expressions):
            if rows.start == 0:
                out = self._allocated(output, columns, scale)
            if is_float(out):
                write_floats(
                    out[rows], expressions, columns, scale, missing, self.program.recipe.checks_rounding
                )
            else:
                with blaming(expressions[0]):
                    out[rows] = whole_numbers(columns[0])
        return out

    def _allocated(self, output: Output, columns: list[Values], scale: Scale | None) -> Array:
        """Room for a tensor whose first block has those columns. It also notes their types."""
        for expression, (data, _) in zip(output.expressions, columns, strict=True):
            if data.dtype == TEXT:
                with blaming(expression):
                    raise Unusable(NOT_A_NUMBER)
            self.program.results[expression] = ValueType(DTYPES[data.dtype.char], data.shape[1:], inner=True)

        float_type = np.float64 if output.float64 else np.float32
        if output.matrix:
            width = sum(math.prod(data.shape[1:]) for data, _ in columns)
            return np.empty((self.length, width), float_type)
        data = columns[0].data
        shape = (self.length, *data.shape[1:])
        if is_float(data) or scale is not None:
            return np.empty(shape, float_type)
        return np.empty(shape, bool if data.dtype == bool else np.int64)


class EventItems(Items):
    """The events of a chunk. In their tensors, every list is an inner axis."""

    def __init__(self, evaluator: Evaluator, program: Program) -> None:
        super().__init__(program, len(evaluator.events))
        self._evaluator = evaluator

    def _wrong_size(self, error: WrongSize) -> tuple[str, str]:
        return f"{error}, so {PER_NODE}", ONE_VALUE

    def is_input(self, term: Term) -> bool:
        return self._evaluator.type(term).matches_inner_axes

    def fetch(self, terms: Mapping[Term, object]) -> dict[Term, Fetched]:
        fetched: dict[Term, Fetched] = {}
        for term, subject in terms.items():
            with blaming(subject):
                items = self._evaluator.one_hot(term, 0) if term.is_one_hot else self._evaluator.stored(term)
            fetched[term] = items, None
        return fetched

    def _with_axes_matched(self, items: dict[Term, ak.Array]) -> dict[Term, ak.Array]:
        """`xyz - xyz[0]` moves every point here too."""
        inner = {term for term in items if self._evaluator.type(term).inner}
        deepest = max((array.ndim for term, array in items.items() if term not in inner), default=0)
        return {
            term: wrapped(array) if term in inner and array.ndim < deepest else array
            for term, array in items.items()
        }


def _rectangular(term: Term, items: ak.Array, sizes: list[int | None]) -> Values:
    """A null list becomes a row of nulls here, and a reducer of no nodes gets its size."""
    if term.kind is Kind.REDUCER and term.axis not in (None, -1):
        return with_default(rectangular(items, sizes, may_be_empty=True), term.function.of_nothing)
    values = rectangular(items, sizes)
    return with_default(values, -1) if term.kind is Kind.REINDEX else values


def _with_axes(given: _Input, ndim: int) -> _Input:
    """The input with axes of size 1 added at the end, up to `ndim`."""
    data, null = given.values
    shape = data.shape + (1,) * (ndim - data.ndim)
    return _Input(Values(data.reshape(shape), None if null is None else null.reshape(shape)), given.positions)


def _with_shape(values: Values, shape: tuple[int, ...]) -> Values:
    """The values broadcast to `shape`, without a mask if none of them is null."""
    data = values.data if values.data.shape == shape else np.broadcast_to(values.data, shape)
    if values.null is None:
        return Values(data)
    null = np.broadcast_to(values.null, shape)
    return Values(data, null) if null.any() else Values(data)


def whole_numbers(values: Values) -> Array:
    """The values of an int64 or boolean tensor."""
    data, null = values
    if null is not None:
        raise Unusable(
            "it is null, which an integer or boolean tensor cannot hold, and the setting missing is only for "
            f"floats. To replace the nulls, write fill({EXPRESSION}, 0), with a value of your choice. To "
            f"leave them out, cut on not isnull({EXPRESSION}). If it uses code or lookup, a value may be "
            "missing from their list"
        )
    wrong: Any = data[(data >= 2**63) | (data < -(2**63))] if data.dtype == object else []
    if len(wrong):
        raise Unusable(
            f"{wrong[0]} does not fit in int64. Shorten it, as in ({EXPRESSION}) % 2**63. PredictionWriter "
            "can copy the column whole"
        )
    return data
