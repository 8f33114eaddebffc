"""Computes a tensor's expressions for the events, nodes or edges that it has a row for.

Awkward gives each input once, with an item for each row. The arithmetic on those is plain NumPy, on a block
of rows at a time, so that what lies between its steps stays small.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

import awkward as ak
import numpy as np

from jaggraph._errors import Unusable, blaming
from jaggraph._expressions.arithmetic import NOT_A_NUMBER, is_float
from jaggraph._expressions.buffers import DTYPES, TEXT, Values, sizes_of, values_of
from jaggraph._expressions.evaluator import Evaluator, Type, compute, size_key
from jaggraph._expressions.functions import REDUCERS
from jaggraph._expressions.lists import WrongSize, check_sizes, rectangular, wrapped
from jaggraph._expressions.reducers import of_nothing
from jaggraph._expressions.terms import Expression, Term
from jaggraph._offsets import Array
from jaggraph._prepare.floats import check_rounding, write_columns
from jaggraph._prepare.program import PER_NODE, Program
from jaggraph._settings.recipe import Output

BLOCK_VALUES = 1 << 18
Scale = tuple[Array, Array]  # the means and deviations of a tensor's columns, float64


# An input's items, and the position of each row's item if they are not just one for each row
Fetched = tuple[ak.Array, Array | None]


class Input(NamedTuple):
    """What arithmetic starts from. Row `i` has the value at `positions[i]`, or with no positions at `i`."""

    values: Values
    positions: Array | None = None

    def block(self, rows: slice) -> Values:
        data, null = self.values
        if self.positions is None:
            return Values(data[rows], None if null is None else null[rows])
        at = self.positions[rows]
        return Values(data.take(at, axis=0), None if null is None else null.take(at, axis=0))


class Items(ABC):
    """The `length` events, nodes or edges that some tensors have a row for."""

    wrong_size = "its inner size varies: {}"

    def __init__(self, program: Program, length: int) -> None:
        self.program, self.length = program, length
        self._plain: dict[Term, Input] = {}
        self._nested: dict[Term, ak.Array] = {}  # those with inner axes

    @abstractmethod
    def fetch(self, terms: Mapping[Term, object]) -> dict[Term, Fetched]:
        """The values of some inputs. `terms` has the expression to blame for each."""

    def is_input(self, term: Term) -> bool:
        """Whether an elementwise term is fetched whole, and not computed for each row."""
        return False

    def _with_axes_matched(self, items: dict[Term, ak.Array]) -> dict[Term, ak.Array]:
        """Items with inner axes, such that their first axes belong together."""
        return items

    def _inputs(self, term: Term, parts: list[Term]) -> tuple[dict[Term, Input], tuple[int, ...]]:
        """The inputs `parts` of a term, ready for NumPy to broadcast, and its shape in one row."""
        inputs = {part: self._plain[part] for part in parts if part in self._plain}
        nested = {part: self._nested[part] for part in parts if part in self._nested}
        if not nested:
            return inputs, ()
        nested = self._with_axes_matched(nested)
        fixed = [check_sizes(each) for each in zip_longest(*map(sizes_of, nested.values()), fillvalue=1)]
        sizes = self.program.sizes.setdefault(size_key(term, len(fixed)), fixed)
        try:
            for _ in range(1 + (None in sizes)):  # A later input may show a size that an earlier one needed.
                inputs |= {part: Input(_rectangular(part, items, sizes)) for part, items in nested.items()}
        except WrongSize as error:
            raise Unusable(
                f"{self.wrong_size.format(error)}. A tensor needs lists of one size: join them with "
                "flatten(a), reduce each with axis=-1, or make each an event with explode"
            ) from None
        # As in awkward, outer axes are matched first.
        widened = {part: _with_axes(each, 1 + len(sizes)) for part, each in inputs.items()}
        return widened, tuple(size or 0 for size in sizes)

    def blocks(
        self, terms: Sequence[Term], subjects: Sequence[object]
    ) -> Iterator[tuple[slice, list[Values]]]:
        """Some rows, and the terms' values `[rows, ...]` for them. There is one block even with no rows."""
        parts, inputs, wanted = [term.inputs(self.is_input) for term in terms], [], dict[Term, object]()
        for own, subject in zip(parts, subjects, strict=True):
            wanted = dict.fromkeys(own, subject) | wanted
        new = {part: wanted[part] for part in wanted if part not in self._plain and part not in self._nested}
        for part, (items, positions) in self.fetch(new).items():
            if items.ndim == 1:
                self._plain[part] = Input(values_of(items), positions)
            else:
                self._nested[part] = items if positions is None else items[positions]
        for term, own, subject in zip(terms, parts, subjects, strict=True):
            with blaming(subject):
                inputs.append(self._inputs(term, own))
        widest = max(math.prod(shape) for _, shape in inputs)
        count = min(max(self.length * widest // BLOCK_VALUES, 1), max(self.length, 1))
        for start, stop in pairwise(number * self.length // count for number in range(count + 1)):
            rows, shared, results = slice(start, stop), dict[Term, Values](), []
            with np.errstate(all="ignore"):  # `missing` deals with NaN and infinity.
                for term, subject, (given, shape) in zip(terms, subjects, inputs, strict=True):
                    known = {} if shape else shared
                    known |= {part: each.block(rows) for part, each in given.items() if part not in known}
                    with blaming(subject):
                        results.append(_with_shape(compute(term, known), (stop - start, *shape)))
            yield rows, results

    def values(self, expression: Expression, part: Term | None = None) -> Values:
        """An expression, or a `part` of it, for all rows."""
        blocks = [values for _, (values,) in self.blocks([part or expression.term], [expression])]
        if len(blocks) == 1:
            return blocks[0]
        data = np.concatenate([each.data for each in blocks])
        if all(each.null is None for each in blocks):
            return Values(data)
        nulls = [np.zeros(each.data.shape, bool) if each.null is None else each.null for each in blocks]
        return Values(data, np.concatenate(nulls))

    def tensors(self, outputs: Mapping[str, Output], scales: Mapping[str, Scale] = {}) -> dict[str, Array]:
        """The outputs as contiguous arrays. Those that have `scales` are standardised."""
        return {name: self._tensor(each, scales.get(name)) for name, each in outputs.items()}

    def _tensor(self, output: Output, scale: Scale | None) -> Array:
        expressions, out = output.expressions, np.empty(0)
        for rows, columns in self.blocks([each.term for each in expressions], expressions):
            if not rows.start:
                out = self._allocated(output, columns, scale)
            if is_float(out):
                missing = "keep" if self.program.is_scan else output.missing
                _write_floats(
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
            self.program.results[expression] = Type(DTYPES[data.dtype.char], data.shape[1:], inner=True)
        first, floats = columns[0].data, np.float64 if output.float64 else np.float32
        if output.matrix:
            return np.empty((self.length, sum(math.prod(each.data.shape[1:]) for each in columns)), floats)
        dtype = floats if is_float(first) or scale else bool if first.dtype == bool else np.int64
        return np.empty((self.length, *first.shape[1:]), dtype)


class EventItems(Items):
    """The events of a chunk. In their tensors, every list is an inner axis."""

    wrong_size = "{}, so " + PER_NODE

    def __init__(self, evaluator: Evaluator, program: Program) -> None:
        super().__init__(program, len(evaluator.events))
        self._evaluator = evaluator

    def is_input(self, term: Term) -> bool:
        return self._evaluator.type(term).matches_inner_axes

    def fetch(self, terms: Mapping[Term, object]) -> dict[Term, Fetched]:
        evaluator, fetched = self._evaluator, dict[Term, Fetched]()
        for term, subject in terms.items():
            with blaming(subject):
                fetched[term] = (
                    evaluator.one_hot(term, 0) if term.is_one_hot else evaluator.stored(term),
                    None,
                )
        return fetched

    def _with_axes_matched(self, items: dict[Term, ak.Array]) -> dict[Term, ak.Array]:
        """`xyz - xyz[0]` moves every point here too."""
        inner = {term for term in items if self._evaluator.type(term).inner}
        deepest = max((each.ndim for term, each in items.items() if term not in inner), default=0)
        return {term: wrapped(a) if term in inner and a.ndim < deepest else a for term, a in items.items()}


def _rectangular(term: Term, items: ak.Array, sizes: list[int | None]) -> Values:
    """A null list becomes a row of nulls here, and a reducer of no nodes gets its size."""
    if term.op in REDUCERS and term.value != -1:
        return of_nothing(term.op, rectangular(items, sizes, may_be_empty=True))
    data, null = rectangular(items, sizes)
    return (
        Values(np.where(null, -1, data)) if term.op == "reindex" and null is not None else Values(data, null)
    )


def _with_axes(own: Input, ndim: int) -> Input:
    data, null = own.values
    shape = *data.shape, *[1] * (ndim - data.ndim)
    return Input(Values(data.reshape(shape), None if null is None else null.reshape(shape)), own.positions)


def _with_shape(values: Values, shape: tuple[int, ...]) -> Values:
    data = values.data if values.data.shape == shape else np.broadcast_to(values.data, shape)
    if values.null is None or not (null := np.broadcast_to(values.null, shape)).any():
        return Values(data)
    return Values(data, null)


def whole_numbers(values: Values) -> Array:
    """The values of an int64 or boolean tensor."""
    data, null = values
    if null is not None:
        raise Unusable(
            "it is null, which an integer or boolean tensor cannot hold. Use fill(a, value), or a cut"
        )
    if data.dtype == object and len(wrong := data[(data >= 2**63) | (data < -(2**63))]):
        raise Unusable(
            f"{wrong[0]} does not fit in int64. Shorten it, as in a % 2**63; PredictionWriter can copy the "
            "column whole"
        )
    return data


def _write_floats(
    out: Array,
    expressions: Sequence[Expression],
    columns: Sequence[Values],
    scale: Scale | None,
    missing: str | float,
    checks_rounding: bool,
) -> None:
    """Lays the columns side by side in some rows of a float tensor."""
    widths = [math.prod(each.data.shape[1:]) for each in columns]
    table, floats = out.reshape(len(out), sum(widths)), []
    bounds = pairwise(accumulate(widths, initial=0))
    if scale is not None and table.size and scale[0].size != sum(widths):
        with blaming(expressions[0]):
            raise Unusable(f"its tensor has {sum(widths)} values, but standardize has {scale[0].size}")
    with np.errstate(all="ignore"):
        for expression, (data, null), (start, stop) in zip(expressions, columns, bounds, strict=True):
            if scale is not None:
                # This comes before the cast, so that times keep their digits.
                dtype = np.float32 if data.dtype == np.float32 else np.float64
                mean, deviation = (
                    each.flat[start:stop].reshape(data.shape[1:]).astype(dtype) for each in scale
                )
                data = np.subtract(data.astype(dtype, copy=False), mean) / deviation
            if checks_rounding and out.dtype == np.float32:
                with blaming(expression):
                    check_rounding(data, null, expression.text)
            data = data.astype(out.dtype, copy=False)
            floats.append(
                (data if null is None else np.where(null, np.nan, data)).reshape(len(out), stop - start)
            )
    if write_columns(floats, table) or missing == "keep":
        return
    if missing != "raise":
        table[~np.isfinite(table)] = missing
        return
    for expression, values, own in zip(expressions, columns, floats, strict=True):
        if len(wrong := np.flatnonzero(~np.isfinite(own))):
            with blaming(expression):
                raise Unusable(
                    f'it is {_fault(values, wrong[0])}. Set missing to a number or "keep", or mend it with '
                    "fill, where or a cut"
                )


def _fault(values: Values, position: int) -> str:
    if values.null is not None and values.null.flat[position]:
        return "null"
    value = float(values.data.flat[position])
    return (
        "NaN"
        if math.isnan(value)
        else "infinite"
        if math.isinf(value)
        else f"{value:g}, too large for float32"
    )
