"""Computes the expressions of `Edges` for a batch, from the inputs that travelled with its events."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from jaggraph._prepare.edges import unpacked
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.tensors import Values, to_array, values_of
from jaggraph._program.evaluator import Evaluator
from jaggraph._program.indexing import passing
from jaggraph._program.lists import full
from jaggraph._program.program import Program
from jaggraph._program.types import Step
from jaggraph._read.column import Array, Chunk, Column, Level, even_level
from jaggraph._spec.expression import Formula, Term
from jaggraph._spec.recipe import Relation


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
        cut, keep, left = self._relation.cut, np.zeros(index.shape[1], bool), np.arange(index.shape[1])
        assert cut is not None
        places = _places(index, origins)
        for condition in self._program.steps[cut].conditions():
            evaluator = self._evaluator([condition.term], places, np.array([0, len(left)]))
            with evaluator.blaming(cut):
                column = evaluator.value(condition)
            passed = np.flatnonzero(passing(full(column.below(), len(left))))
            left, places = left.take(passed), {place: at.take(passed) for place, at in places.items()}
        keep[left] = True
        return keep

    def tensors(self, index: Array, offsets: Array, origins: Array | None = None) -> dict[str, Tensor]:
        """The relation's `outputs`, for edges that have those offsets."""
        outputs, tensors = self._relation.outputs, {}
        terms = [formula.term for output in outputs.values() for formula in output.formulas]
        # With no edge to show the tensors' shapes, they are computed for a made-up one and left empty.
        level = Level(offsets) if offsets[-1] else even_level(1, 1)
        evaluator = self._evaluator(terms, _places(index, origins) if offsets[-1] else None, level.offsets)
        rows = None if offsets[-1] else np.zeros(0, np.int64)
        for name, output in outputs.items():
            columns = [_values(evaluator, formula, level) for formula in output.formulas]
            tensors[name] = torch.from_numpy(to_array(self._program, evaluator, output, columns, rows))
        return tensors

    def joined(self, computed: Tensor, geometry: Tensor) -> Tensor:
        """`edge_attr`: the columns of the expressions and those of the geometry, in the order of `attr`."""
        relation = self._relation
        deltas = relation.geometry.count("delta")
        widths = {
            "distance": 1,
            "delta": (geometry.shape[1] - len(relation.geometry) + deltas) // (deltas or 1),
        }
        own = iter(
            computed.split([self._program.width(each) for each in relation.outputs["edge_attr"].formulas], 1)
        )
        other = iter(geometry.split([widths[name] for name in relation.geometry], 1))
        return torch.cat([next(other if isinstance(each, str) else own) for each in relation.attr], 1)

    def _evaluator(self, terms: list[Term], places: dict[str, Array] | None, offsets: Array) -> Evaluator:
        """An evaluator that knows the inputs of those terms at the edges. With no `places`, zeros."""
        known, level = {}, Level(offsets)
        for step, (values, null) in self._inputs.items():
            if any(term.contains(step.term) for term in terms):
                if places is None:
                    values, null = np.zeros((1, *values.shape[1:]), values.dtype), None
                else:
                    at = places[step.value]
                    values, null = values.take(at, axis=0), None if null is None else null.take(at, axis=0)
                known[step] = _column(values, null).under(level)
        chunk = Chunk(self.flat.event["entry"], {}, "the split", 0, None)
        return Evaluator(chunk, self._program.steps, self._program.shapes, known)


def _places(index: Array, origins: Array | None) -> dict[str, Array]:
    return {"source": index[0], "target": index[1]} | ({} if origins is None else {"edge": origins})


def _column(values: Array, null: Array | None) -> Column:
    """An array `[n, ...]` as `n` items."""
    levels = [
        even_level(int(np.prod(values.shape[:axis])), values.shape[axis]) for axis in range(1, values.ndim)
    ]
    return Column(values.reshape(-1), None if null is None else null.reshape(-1), tuple(levels))


def _values(evaluator: Evaluator, formula: Formula, level: Level) -> Values:
    with evaluator.blaming(formula):
        column = evaluator.value(evaluator.steps[formula])
    return values_of(
        evaluator, formula, column if column.levels else full(column, level.offsets[-1]).under(level), 1
    )
