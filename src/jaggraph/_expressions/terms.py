"""A parsed expression: a tree of terms, each of which is a function of the terms below it.

Outside the parser and the writer of expressions, no code asks for a function's name. It asks for the `Kind`
and the `Trait`s that the function has in the table of `functions.py`.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from jaggraph._expressions.shapes import ShapeRule

Path = tuple[str, ...]  # a column's name, after those of the structs above it
FILE = "file()"  # the name of the column that `file()` reads, which every file has
# The fields of a chunk that are no columns. `field_of` gives no column such a name.
ENTRY = "entry()"
SUBENTRY = "subentry()"
GROUP = "group()"

Shape = Sequence[int | None]  # the size of each axis within one event, or `None` where no type fixes it


class Kind(Enum):
    """How a function is computed."""

    ELEMENTWISE = auto()  # by NumPy, on `Values` that have been lined up
    REDUCER = auto()  # on awkward arrays. It takes `axis` or `by`.
    STRUCTURAL = auto()  # on awkward arrays with an item for each event, as `concat` and `a[mask]` are
    COLUMN = auto()  # read from the file
    POSITION = auto()  # told by the chunk: where the event is, as in `entry()`
    REINDEX = auto()  # once the nodes have been cut and sorted
    EDGE_END = auto()  # once the edges are known: `source(a)` and `target(a)`
    EDGE_LENGTH = auto()  # from the positions of an edge's ends
    EXPLODED = auto()  # told by the chunk: one item of its operand, which was computed before `explode`


OF_EDGES = (Kind.EDGE_END, Kind.EDGE_LENGTH)


class Trait(Flag):
    """What else some part of the package needs to know of a function."""

    NONE = 0
    AND = auto()  # Of conditions, it is true if all are. So a cut can apply them one after the other.
    EQUALITY = auto()
    ORDERS = auto()  # It compares or sorts, and so takes the argument `by_characters`.
    ALPHABETICAL = auto()  # Its text may be ordered by its characters.
    GIVES_PLACES = auto()  # A reducer whose result is a place in the list
    NEEDS_AXIS = auto()  # Of lists within lists, NumPy would take all values, so the axis must be named.
    HANDLES_NULLS = auto()  # in its first operand, whose columns a file may therefore lack
    HASHES = auto()  # Its result depends on whether the operand is text or a number.
    TO_INTEGER = auto()
    KEEPS_FLOAT64 = auto()  # As the outermost function, it makes the tensor float64.
    LITERAL_INDEX = auto()  # `a[1:, None]`, whose `value` has what stands between the commas
    INNER_INDEX = auto()  # `a[:, 0]`, whose `value` has what follows the first comma


class Function(NamedTuple):
    """One function of the language: a row of the table in `functions.py`.

    Attributes:
        call: Takes the operands, and then any literal, such as a shape. `None` if the values are given.
        arguments: The number of operands; or how a call is written, if it has a form of its own; or `None`
            if it has only an operator.
        manual: Its line in the manual. Functions with the same line are listed together.
        shape: How the axes of its result relate to those of its operands.
        of_nothing: What a reducer gives for an empty list, if that is not null.
        field: The field of the chunk that a `Kind.POSITION` reads.
        axis: The axis by default, if it takes one and is no reducer. That of a reducer is 0.
    """

    kind: Kind
    call: Callable[..., Any] | None
    arguments: int | str | None
    manual: str
    shape: "ShapeRule"
    traits: Trait = Trait.NONE
    of_nothing: int | bool | None = None
    field: str | None = None
    axis: int | None = None


class ValueType(NamedTuple):
    """What a term has for each event: a value, under a level of lists for each of `sizes`.

    The first level counts the nodes, unless it is `inner`: what is left after the nodes were indexed or
    reduced. For example, `xyz` has the shape `[N, 3]` and `xyz[0]` has `[3]`. That axis is inner, so in
    `xyz - xyz[0]` it meets the second axis of `xyz`, as in NumPy.

    Attributes:
        length: The size of the first level, if the files' types fix it. `sizes` leaves that open for a
            column, in which a null list has no nodes.
        matches_inner_axes: Whether some of the term's arithmetic is like `pos - origin`: see `shapes.py`.
    """

    dtype: str
    sizes: tuple[int | None, ...]
    inner: bool
    length: int | None = None
    matches_inner_axes: bool = False

    @property
    def shape(self) -> Shape:
        """`sizes`, with all that the types fix."""
        return (self.length, *self.sizes[1:]) if self.sizes else ()

    @property
    def has_nodes(self) -> bool:
        return bool(self.sizes) and not self.inner


@dataclass(eq=False)
class Term:
    """A function of other terms. Equal terms are one object.

    Attributes:
        op: The name of `function`.
        value: What the function takes besides `args`, such as a column's path, a slice or an axis.
        depth: The number of levels of the tree, from this term down.
        lacks_axis: Whether it was written with no axis, and NumPy would take all axes, as for `np.sum(a)`.
        users: How often other terms have it among their `args`.
    """

    op: str
    function: Function = field(repr=False)
    args: tuple["Term", ...]
    value: Any
    depth: int
    lacks_axis: bool = False
    users: int = 0

    @cached_property
    def kind(self) -> Kind:
        return self.function.kind

    def has(self, trait: Trait) -> bool:
        return trait in self.function.traits

    @cached_property
    def digest(self) -> str:
        """Identifies what is computed, however it is spelt. Checkpoints store it, so it must not change."""
        text = repr((self.op, self.value, [arg.digest for arg in self.args]))
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    # What the term itself is

    @cached_property
    def elementwise(self) -> bool:
        """Whether each value of the result comes from the operands' values at the same place."""
        return self.kind is Kind.ELEMENTWISE

    @cached_property
    def is_constant(self) -> bool:
        return self.elementwise and all(arg.is_constant for arg in self.args)

    @cached_property
    def is_constant_vector(self) -> bool:
        """Whether this is `[1, -1, -1]`, a matrix of such rows, or arithmetic on those."""
        is_of_vectors = self.op == "stack" or (self.elementwise and not self.is_constant)
        return is_of_vectors and all(arg.is_constant or arg.is_constant_vector for arg in self.args)

    @property
    def is_one_hot(self) -> bool:
        """Whether this is `argmax([a, b])`. The reducer `argmax(a)` has its axis as `value`."""
        return self.op == "argmax" and self.value is None

    @property
    def axis(self) -> int | None:
        """The axis within one event that it works along, as it was written. `None` if it takes none."""
        if self.is_one_hot or (self.kind is not Kind.REDUCER and self.function.axis is None):
            return None
        axis: int = self.default_axis if self.value is None else self.value
        return axis

    @property
    def default_axis(self) -> int:
        return self.function.axis or 0

    # What it is made of

    @cached_property
    def parts(self) -> frozenset["Term"]:
        """The term itself and all terms within it."""
        return frozenset([self]).union(*(arg.parts for arg in self.args))

    def uses(self, *kinds: Kind) -> list["Term"]:
        """The parts of the term that are of one of those kinds."""
        return [part for part in self.parts if part.kind in kinds]

    def parts_with(self, trait: Trait) -> list["Term"]:
        return [part for part in self.parts if part.has(trait)]

    @cached_property
    def positions(self) -> frozenset[str | None]:
        """Which of `ENTRY`, `SUBENTRY` and `GROUP` the term reads."""
        return frozenset(part.function.field for part in self.uses(Kind.POSITION))

    @cached_property
    def columns(self) -> tuple[Path, ...]:
        """The columns that the term reads, from left to right."""
        if self.kind is Kind.COLUMN:
            return (self.value,)
        return tuple(dict.fromkeys(path for arg in self.args for path in arg.columns))

    @cached_property
    def filled_columns(self) -> frozenset[Path]:
        """The columns whose nulls the term deals with, as in `fill` or `isnull`."""
        return frozenset(
            path for part in self.parts_with(Trait.HANDLES_NULLS) for path in part.args[0].columns
        )

    @cached_property
    def hashed_columns(self) -> frozenset[Path]:
        """The columns that reach `hash` in their own type, and not through `int`."""
        hashed: set[Path] = set()
        converted: set[Path] = set()
        for call in self.parts_with(Trait.HASHES):
            hashed.update(call.columns)
            for conversion in call.parts_with(Trait.TO_INTEGER):
                converted.update(conversion.columns)
        return frozenset(hashed - converted)

    def inputs(self, is_input: Callable[["Term"], bool] = lambda _: False) -> list["Term"]:
        """What the term's arithmetic starts from, left to right.

        Those are its outermost parts that are not elementwise, or that `is_input` picks. Constants are none.
        For `log(pt / sum(pt)) + 1`, they are `pt` and `sum(pt)`.
        """
        inputs = []
        visited = set()
        waiting = [self]
        while waiting:
            part = waiting.pop()
            if part in visited or part.is_constant:
                continue
            visited.add(part)
            if not part.elementwise or is_input(part):
                inputs.append(part)
            else:
                waiting += reversed(part.args)
        return inputs

    def conditions(self, is_boolean: Callable[["Term"], bool]) -> list["Term"]:
        """The parts of `a and b and c`, or of `a & b` on booleans, which must all hold."""
        if not self.has(Trait.AND) or not is_boolean(self):
            return [self]
        parts = (part for arg in dict.fromkeys(self.args) for part in arg.conditions(is_boolean))
        return list(dict.fromkeys(parts))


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
    """Each column that the expressions read, with the first expression that reads it."""
    readers: dict[Path, Expression] = {}
    for expression in expressions:
        for path in expression.term.columns:
            readers.setdefault(path, expression)
    return readers
