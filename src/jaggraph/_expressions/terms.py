"""A parsed expression: a tree of terms."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Path = tuple[str, ...]  # a column's name, after those of the structs above it
ENDS = ("source", "target")
FILE = "file()"  # the name of the column that `file()` reads, which every file has


@dataclass(eq=False)
class Term:
    """A function of other terms. Equal terms are one object.

    Attributes:
        value: What the function takes besides `args`, such as a column's path or a slice.
        elementwise: Whether each value of the result comes from the operands' values at the same place.
        from_numpy: Whether it is a reducer with the prefix `np.` and no axis. NumPy would reduce all axes.
        users: How often other terms have it among their `args`.
    """

    op: str
    args: tuple["Term", ...]
    value: Any
    depth: int
    elementwise: bool
    from_numpy: bool = False
    users: int = 0

    @cached_property
    def digest(self) -> str:
        """Identifies what is computed, however it is spelt. Checkpoints store it, so it must not change."""
        text = repr((self.op, self.value, [arg.digest for arg in self.args]))
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    @property
    def is_one_hot(self) -> bool:
        """Whether this is `argmax([a, b])`. The reducer `argmax(a)` has its axis as `value`."""
        return self.op == "argmax" and self.value is None

    @property
    def is_reindex(self) -> bool:
        return self.op == "reindex"

    @cached_property
    def is_constant(self) -> bool:
        return self.elementwise and all(arg.is_constant for arg in self.args)

    @cached_property
    def parts(self) -> frozenset["Term"]:
        """The term itself and all terms within it."""
        return frozenset([self]).union(*(arg.parts for arg in self.args))

    def uses(self, *ops: str) -> list["Term"]:
        """The parts of the term that are one of those functions."""
        return [part for part in self.parts if part.op in ops]

    @cached_property
    def columns(self) -> tuple[Path, ...]:
        """The columns that the term reads, from left to right."""
        if self.op == "column":
            return (self.value,)
        return tuple(dict.fromkeys(path for arg in self.args for path in arg.columns))

    @cached_property
    def filled_columns(self) -> frozenset[Path]:
        """The columns whose nulls the term deals with, in `fill` or `isnull`."""
        return frozenset(path for part in self.uses("fill", "isnull") for path in part.args[0].columns)

    @cached_property
    def hashed_columns(self) -> frozenset[Path]:
        """The columns that reach `hash` in their own type, and not through `int`."""
        hashed = [part.args[0] for part in self.uses("hash")]
        converted = {path for term in hashed for part in term.uses("int") for path in part.columns}
        return frozenset(path for term in hashed for path in term.columns) - converted

    def inputs(self, is_input: Callable[["Term"], bool] = lambda _: False) -> list["Term"]:
        """What the term's arithmetic starts from, left to right.

        Those are its outermost parts that are not elementwise, or that `is_input` picks. Constants are none.
        """
        found, waiting = dict[Term, bool](), [self]
        while waiting:
            if (part := waiting.pop()) not in found and not part.is_constant:
                found[part] = not part.elementwise or is_input(part)
                waiting += () if found[part] else part.args[::-1]
        return [part for part, chosen in found.items() if chosen]

    def conditions(self, is_boolean: Callable[["Term"], bool]) -> list["Term"]:
        """The parts of `a and b and c`, or of `a & b` on booleans, which must all hold."""
        if self.op != "logical_and" and (self.op != "bitwise_and" or not is_boolean(self)):
            return [self]
        return list(
            dict.fromkeys(part for arg in dict.fromkeys(self.args) for part in arg.conditions(is_boolean))
        )


@dataclass(frozen=True, eq=False)
class Expression:
    """A parsed expression, with its text and the argument that it came from.

    A cut also has its `steps`: the conditions, as they were written, that must all hold.
    """

    argument: str
    text: str
    term: Term
    steps: tuple["Expression", ...] = ()

    def __str__(self) -> str:
        return f'{self.argument} "{self.text}"'


def columns_of(expressions: Iterable[Expression]) -> dict[Path, Expression]:
    """Each column that the expressions read, with an expression that reads it."""
    found: dict[Path, Expression] = {}
    for expression in expressions:
        found |= {path: expression for path in expression.term.columns if path not in found}
    return found
