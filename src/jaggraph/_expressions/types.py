"""What is known of a value before any data is read."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal

from jaggraph._recipe.expression import Term

Kind = Literal["bool", "int", "float32", "float64", "text"]


class Untypable(Exception):
    """An expression has no meaning for these columns. The message gives a remedy."""


class Domain(IntEnum):
    """What there is one value, or one list, for. Coarser domains come first.

    A step's domain is the finest among its operands', so each step is computed as few times as it can be.
    """

    CONSTANT = 0
    ROW = 1
    EVENT = 2  # differs from ROW only with `explode`
    EDGE = 3


@dataclass(frozen=True, eq=False)
class Axis:
    """One level of lists. `name` says in messages where it comes from, and `size` is set if it is fixed."""

    name: str
    size: int | None = None


@dataclass(frozen=True)
class Type:
    """A kind of value, under a level of lists for each of `axes`, for each member of `domain`.

    The first axis counts the nodes, unless `inner` is set. For a list of points `xyz`, the axis of `xyz[0]`
    is an inner one: it meets the second axis of `xyz`, so `xyz - xyz[0]` moves every point.
    """

    kind: Kind
    domain: Domain
    axes: tuple[Axis, ...] = ()
    inner: bool = False

    @cached_property
    def has_nodes(self) -> bool:
        return bool(self.axes) and not self.inner

    @cached_property
    def sizes(self) -> list[int | None]:
        return [axis.size for axis in self.axes]


@dataclass(eq=False)
class Step:
    """One operation of a program. `value` is what it takes besides `args`, and `term` what it was made from.

    Attributes:
        shared: Whether it is used more than once, so that its result is worth keeping.
    """

    op: str
    args: tuple["Step", ...]
    value: Any
    type: Type
    term: Term
    shared: bool = False

    def lengths_from(self) -> "Step":
        """The cheapest step whose first lists are as long as this one's."""
        same = (arg for arg in self.args if arg.type.axes[:1] == self.type.axes[:1])
        return arg.lengths_from() if (arg := next(same, None)) else self

    def conditions(self) -> list["Step"]:
        """The parts of a condition such as `a and b and c`, which must all hold."""
        both = self.term.op == "logical_and" or (self.term.op == "bitwise_and" and self.type.kind == "bool")
        if self.op != "elementwise" or not both:
            return [self]
        return list(dict.fromkeys(part for arg in dict.fromkeys(self.args) for part in arg.conditions()))
