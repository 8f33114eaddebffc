"""Hands the float32 arithmetic of a node matrix to the kernel that writes it."""

import math

import numpy as np

from jaggraph._prepare.matrix import Matrix
from jaggraph._prepare.nodes import Kept, at_nodes
from jaggraph._prepare.ufunc_loops import float32_loop
from jaggraph._program.evaluator import Evaluator
from jaggraph._program.types import Domain, Step
from jaggraph._spec.expression import FLOAT_FUNCTIONS, FLOAT_PAIR_FUNCTIONS, ROUNDINGS, Formula

_ARITHMETIC = ("add", "subtract", "multiply", "minimum", "maximum", "abs", "negative", "square", "sign")
_UFUNCS = {*_ARITHMETIC, *FLOAT_FUNCTIONS, *FLOAT_PAIR_FUNCTIONS, *ROUNDINGS}


class Fuser:
    """Turns steps into a matrix's instructions. What the kernel cannot do, the evaluator computes for it."""

    def __init__(self, matrix: Matrix, evaluator: Evaluator, kept: Kept) -> None:
        self._matrix, self._evaluator, self._kept = matrix, evaluator, kept
        self._slots: dict[Step, int | None] = {}

    def slot(self, formula: Formula) -> int | None:
        """The slot with the formula's values; `None` unless they are plain float32, with no nulls."""
        step = self._evaluator.steps[formula]
        plain = step.type.kind == "float32" and len(step.type.axes) == step.type.has_nodes
        return self._slot(formula, step) if plain and float32_loop("subtract") else None

    def _slot(self, formula: Formula, step: Step) -> int | None:
        if step not in self._slots:
            self._slots[step] = self._new_slot(formula, step)
        return self._slots[step]

    def _new_slot(self, formula: Formula, step: Step) -> int | None:
        if step.type.domain == Domain.CONSTANT:
            return None if step.value.null is not None else self._matrix.constant(step.value.values)
        if not _fusable(step):
            column = at_nodes(self._evaluator, formula, self._kept, step)
            if column.null is not None or column.values.dtype != np.float32:
                return None
            return self._matrix.columns(np.ascontiguousarray(column.values))[0]
        slots = [self._slot(formula, arg) for arg in step.args]
        known = [slot for slot in slots if slot is not None]
        return self._applied(step.term.op, known) if len(known) == len(slots) else None

    def _applied(self, op: str, slots: list[int]) -> int:
        """The same operations, in the same order, as in `_program/elementwise.py`."""
        apply, constant = self._matrix.apply, self._matrix.constant
        if op == "clip":
            return apply("minimum", apply("maximum", slots[0], slots[1]), slots[2])
        if op == "power":
            return apply("square", slots[0])
        if op == "delta_phi":
            gap, turn = apply("subtract", *slots), constant(math.tau)
            turns = apply("floor", apply("divide", apply("add", gap, constant(math.pi)), turn))
            return apply("subtract", gap, apply("multiply", turn, turns))
        return apply(op, *slots)


def _fusable(step: Step) -> bool:
    """Whether the step is float32 arithmetic with a value for each node, which the kernel can do."""
    constants = [arg.type.domain == Domain.CONSTANT for arg in step.args]
    kinds = {
        step.type.kind,
        *(arg.type.kind for arg, fixed in zip(step.args, constants, strict=True) if not fixed),
    }
    if step.op != "elementwise" or kinds != {"float32"} or not step.type.has_nodes:
        return False
    match step.term.op:
        case "hypot":
            return not any(constants)
        case "power":
            return constants[1] and bool(step.args[1].value.values == 2)
        case op:
            return op in ("clip", "delta_phi") or (op in _UFUNCS and float32_loop(op) is not None)
