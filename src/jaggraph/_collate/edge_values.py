"""Computes the expressions of `Edges` for a batch, from the inputs that travelled with its events."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from jaggraph._expressions.evaluator import Evaluator
from jaggraph._expressions.indexing import passing
from jaggraph._expressions.kinds import precision
from jaggraph._expressions.lists import full
from jaggraph._expressions.program import Program
from jaggraph._expressions.types import Domain, Step
from jaggraph._jit import kernel
from jaggraph._prepare.arithmetic import Arithmetic
from jaggraph._prepare.edges import unpacked
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.fusing import Fuser, is_plain
from jaggraph._prepare.tensors import Values, to_array, values_of
from jaggraph._recipe.expression import Expression, Term
from jaggraph._recipe.recipe import Output, Relation
from jaggraph._sources.column import Array, Chunk, Column, Level, even_level

_PLACES = ("source", "target", "edge")
_ORDERINGS = ("less", "less_equal", "greater", "greater_equal")


class EdgeValues:
    """The cut and the tensors of one relation.

    In every method, `index` is `[2, E]` with nodes numbered through the batch, and `origins` says which
    stored edge each edge is.
    """

    def __init__(self, program: Program, relation: Relation, flat: Flat) -> None:
        self._program, self._relation, self.flat = program, relation, flat

    @cached_property
    def _inputs(self) -> dict[Step, tuple[Array, Array | None]]:
        inputs = {}
        for number, step in enumerate(self._program.edge_inputs[self._relation.key]):
            arrays = self.flat.links[*self._relation.key, step.value].arrays
            inputs[step] = unpacked(arrays[f"values {number}"], arrays[f"flags {number}"])
        return inputs

    def check_nodes(self, ends: list[Array]) -> None:
        """Raises unless the batch, whose ends have those offsets, still has the nodes of the inputs."""
        for name, offsets in zip(self._relation.key[::2], ends, strict=True):
            if not np.array_equal(offsets, self.flat.nodes[name].offsets):
                raise ValueError(
                    f"{self._relation.argument}: augment added or dropped nodes, so source and target no "
                    "longer know their values. Drop nodes with Nodes.cut or limit."
                )

    def passing(self, index: Array, origins: Array | None = None) -> Array:
        """Which edges pass the cut. Each condition of `a and b` is computed only for the edges still left."""
        cut, keep = self._relation.cut, np.zeros(count := index.shape[1], bool)
        assert cut is not None
        rows = _numbered(_rows(index, origins))  # The edges that pass move to the front.
        for condition, comparison in self._conditions.items():
            if comparison is not None:
                count = comparison(rows, count)
                continue
            evaluator = self._evaluator([condition.term], rows[:, :count], np.array([0, count]))
            with evaluator.blaming(cut):
                passed = np.flatnonzero(passing(full(evaluator.value(condition).below(), count)))
            rows, count = rows.take(passed, axis=1), len(passed)
        keep[rows[-1, :count]] = True
        return keep

    @cached_property
    def _conditions(self) -> dict[Step, Callable[[Array, int], int] | None]:
        """The conditions of the cut. One that compares plain float32 values has a kernel to apply it."""
        assert self._relation.cut is not None
        return {each: self._comparison(each) for each in self._program.steps[self._relation.cut].conditions()}

    def _comparison(self, step: Step) -> Callable[[Array, int], int] | None:
        sides = step.args[:: -1 if step.term.op.startswith("greater") else 1]
        if step.op != "elementwise" or step.term.op not in _ORDERINGS or precision(sides) != "float32":
            return None
        if not all(is_plain(side) or side.type.domain == Domain.CONSTANT for side in sides):
            return None
        arithmetic = Arithmetic()
        low, high = map(self._fuser(arithmetic).slot, sides)
        if low is None or high is None:
            return None
        return partial(arithmetic.keep_less, low, high, step.term.op.endswith("equal"))

    def tensors(self, index: Array, offsets: Array, origins: Array | None = None) -> dict[str, Tensor]:
        """The relation's `outputs`, for edges that have those offsets."""
        rows, arrays = _rows(index, origins), {}
        for name, output in self._relation.outputs.items():
            fused = self._fused_matrix(output, rows) if output.matrix else None
            arrays[name] = self._array(output, rows, offsets) if fused is None else fused
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _fused_matrix(self, output: Output, rows: Array) -> Array | None:
        """What `_array` gives, but faster; `None` unless it is all plain float32, and finite."""
        arithmetic, steps = (
            Arithmetic(),
            [self._program.steps[expression] for expression in output.expressions],
        )
        fuser = self._fuser(arithmetic)
        slots = [slot for step in steps if is_plain(step) and (slot := fuser.slot(step)) is not None]
        if len(slots) < len(steps):
            return None
        matrix, finite = arithmetic.matrix(slots, rows.shape[1], rows)
        return matrix if finite else None

    def _fuser(self, arithmetic: Arithmetic) -> Fuser:
        def leaf(step: Step) -> int | None:
            if step.op != "input" or self._inputs[step][1] is not None:
                return None
            return arithmetic.columns(self._inputs[step][0], _PLACES.index(step.value))[0]

        return Fuser(arithmetic, leaf)

    def _array(self, output: Output, rows: Array, offsets: Array) -> Array:
        # With no edge to show the tensor's shape, it is computed for a made-up one and left empty.
        level, wanted = (Level(offsets), None) if offsets[-1] else (even_level(1, 1), np.zeros(0, np.int64))
        terms = [expression.term for expression in output.expressions]
        evaluator = self._evaluator(terms, rows if offsets[-1] else None, level.offsets)
        columns = [_values(evaluator, expression, level) for expression in output.expressions]
        return to_array(self._program, evaluator, output, columns, wanted)

    def joined(self, computed: Tensor, geometry: Tensor) -> Tensor:
        """`edge_attr`: the columns of the expressions and those of the geometry, in the order of `attr`."""
        relation = self._relation
        deltas = relation.geometry.count("delta")
        widths = {
            "distance": 1,
            "delta": (geometry.shape[1] - len(relation.geometry) + deltas) // (deltas or 1),
        }
        own = iter(
            computed.split(
                [self._program.width(each) for each in relation.outputs["edge_attr"].expressions], 1
            )
        )
        other = iter(geometry.split([widths[name] for name in relation.geometry], 1))
        return torch.cat([next(other if isinstance(each, str) else own) for each in relation.attr], 1)

    def _evaluator(self, terms: list[Term], rows: Array | None, offsets: Array) -> Evaluator:
        """An evaluator that knows the inputs of those terms at the edges. With no `rows`, zeros."""
        known, level = {}, Level(offsets)
        for step, (values, null) in self._inputs.items():
            if any(term.contains(step.term) for term in terms):
                if rows is None:
                    values, null = np.zeros((1, *values.shape[1:]), values.dtype), None
                else:
                    at = rows[_PLACES.index(step.value)]
                    values, null = values.take(at, axis=0), None if null is None else null.take(at, axis=0)
                known[step] = _column(values, null).under(level)
        chunk = Chunk(self.flat.event["entry"], {}, "the split", 0, None)
        return Evaluator(chunk, self._program.steps, self._program.shapes, known)


def _rows(index: Array, origins: Array | None) -> Array:
    """A line for each of `_PLACES`: where each edge finds its inputs."""
    return np.ascontiguousarray(index) if origins is None else np.vstack([index, origins])


@kernel
def _numbered(rows: Array) -> Array:
    """A copy with one more line, which numbers the edges. In 32 bits, there is half as much to move."""
    if rows.shape[1] >= 2**32:
        raise ValueError("an edge cut takes fewer than 2**32 edges at a time. Use smaller batches.")
    out = np.empty((len(rows) + 1, rows.shape[1]), np.uint32)
    for line in range(len(rows)):
        for edge in range(rows.shape[1]):
            out[line, edge] = rows[line, edge]
    for edge in range(rows.shape[1]):
        out[len(rows), edge] = edge
    return out


def _column(values: Array, null: Array | None) -> Column:
    """An array `[n, ...]` as `n` items."""
    levels = [
        even_level(int(np.prod(values.shape[:axis])), values.shape[axis]) for axis in range(1, values.ndim)
    ]
    return Column(values.reshape(-1), None if null is None else null.reshape(-1), tuple(levels))


def _values(evaluator: Evaluator, expression: Expression, level: Level) -> Values:
    with evaluator.blaming(expression):
        column = evaluator.value(evaluator.steps[expression])
    return values_of(
        evaluator, expression, column if column.levels else full(column, level.offsets[-1]).under(level), 1
    )
