"""Hands the float32 arithmetic of an expression to the kernel in `arithmetic.py`."""

import math
from collections.abc import Callable
from functools import lru_cache

from jaggraph._expressions.types import Domain, Step
from jaggraph._prepare.arithmetic import Arithmetic
from jaggraph._prepare.ufunc_loops import float32_loop
from jaggraph._recipe.expression import FLOAT_FUNCTIONS, FLOAT_PAIR_FUNCTIONS, ROUNDINGS

_ARITHMETIC = ("add", "subtract", "multiply", "minimum", "maximum", "abs", "negative", "square", "sign")
_UFUNCS = {*_ARITHMETIC, *FLOAT_FUNCTIONS, *FLOAT_PAIR_FUNCTIONS, *ROUNDINGS}


class Fuser:
    """Turns steps into instructions. `leaf` gives the slot of a step that the kernel cannot do, or `None`."""

    def __init__(self, arithmetic: Arithmetic, leaf: Callable[[Step], int | None]) -> None:
        self._arithmetic, self._leaf = arithmetic, leaf
        self._slots: dict[Step, int | None] = {}

    def slot(self, step: Step) -> int | None:
        """The slot with the step's values; `None` unless they are plain float32, with no nulls."""
        if step not in self._slots:
            self._slots[step] = self._new_slot(step)
        return self._slots[step]

    def _new_slot(self, step: Step) -> int | None:
        if step.type.domain == Domain.CONSTANT:
            return None if step.value.null is not None else self._arithmetic.constant(step.value.values)
        if not _fusable(step):
            return self._leaf(step)
        slots = [self.slot(arg) for arg in step.args]
        known = [slot for slot in slots if slot is not None]
        return self._applied(step.term.op, known) if len(known) == len(slots) else None

    def _applied(self, op: str, slots: list[int]) -> int:
        """The same operations, in the same order, as in `_program/elementwise.py`."""
        apply, constant = self._arithmetic.apply, self._arithmetic.constant
        if op == "clip":
            return apply("minimum", apply("maximum", slots[0], slots[1]), slots[2])
        if op == "power":
            return apply("square", slots[0])
        if op == "delta_phi":
            gap, turn = apply("subtract", *slots), constant(math.tau)
            turns = apply("floor", apply("divide", apply("add", gap, constant(math.pi)), turn))
            return apply("subtract", gap, apply("multiply", turn, turns))
        return apply(op, *slots)


def is_plain(step: Step) -> bool:
    """Whether a step is a single float32 for each event, node or edge, and this NumPy lets us fuse it."""
    single = len(step.type.axes) == step.type.has_nodes
    return single and step.type.kind == "float32" and float32_loop("subtract") is not None


@lru_cache(maxsize=4096)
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
