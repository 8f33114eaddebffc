"""A parsed expression, and the families of operations that it can hold."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Path = tuple[str, ...]

FLOAT_FUNCTIONS = (
    *("log", "log2", "log10", "log1p", "exp", "exp2", "expm1", "sqrt", "cbrt", "deg2rad", "rad2deg"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh"),
    *("arcsinh", "arccosh", "arctanh", "isnan", "isinf", "isfinite", "reciprocal"),
)
FLOAT_PAIR_FUNCTIONS = ("arctan2", "copysign", "logaddexp", "divide")
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
ROUNDINGS = ("floor", "ceil", "trunc", "rint")
REDUCERS = ("count", "sum", "mean", "min", "max", "any", "all", "argmin", "argmax")
ENDS = ("source", "target")


@dataclass(eq=False)
class Term:
    """An operation on other terms. `value` is what the operation takes besides, such as a column's path.

    Equal terms are one object.
    """

    op: str
    args: tuple["Term", ...]
    value: Any
    depth: int

    @cached_property
    def digest(self) -> str:
        """Identifies what is computed, however it is spelt. Checkpoints store it, so it must not change."""
        text = repr((self.op, self.value, [arg.digest for arg in self.args]))
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    @property
    def is_one_hot(self) -> bool:
        """Whether this is `argmax([a, b])`. The reducer `argmax(a)` has its axis as `value`."""
        return self.op == "argmax" and self.value is None

    @cached_property
    def _parts(self) -> frozenset["Term"]:
        return frozenset([self]).union(*(arg._parts for arg in self.args))

    def contains(self, part: "Term") -> bool:
        return part in self._parts

    def uses(self, *ops: str) -> list["Term"]:
        """The parts of the term that are one of those operations."""
        return [part for part in self._parts if part.op in ops]

    @cached_property
    def columns(self) -> tuple[Path, ...]:
        """The columns that the term reads, from left to right."""
        if self.op == "column":
            return (self.value,)
        return tuple(dict.fromkeys(path for arg in self.args for path in arg.columns))


@dataclass(frozen=True, eq=False)
class Expression:
    """A parsed expression and the argument it came from."""

    argument: str
    text: str
    term: Term

    def __str__(self) -> str:
        return f'{self.argument} "{self.text}"'


def columns_of(expressions: Iterable[Expression]) -> dict[Path, Expression]:
    """Each column that the expressions read, with an expression that reads it."""
    found: dict[Path, Expression] = {}
    for expression in expressions:
        found |= {path: expression for path in expression.term.columns if path not in found}
    return found
