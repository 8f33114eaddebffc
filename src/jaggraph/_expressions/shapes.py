"""The rules for shapes: which axis of a result is the nodes, and which axes of two operands meet.

Lists of any length are matched from the outside, as in awkward: `weight * pos` scales each point. But a list
whose type fixes its size cannot have an item for each of a varying number of nodes. So it is matched from the
inside, as in NumPy: `pos - origin` moves each point.
"""

from collections.abc import Sequence
from types import EllipsisType

from jaggraph._errors import Unusable
from jaggraph._expressions.terms import Shape, Term, ValueType

# What stands between two commas in square brackets. A tuple is a list of places, as in `a[:, [0, 2]]`.
IndexPart = int | tuple[int, ...] | slice | EllipsisType | None
EVERYTHING = slice(None)


class ShapeRule:
    """How the first axis of a function's result relates to those of its operands.

    This base class is the usual rule: the result has an item for each item of its operands. Each method gets
    the term and the types of its operands.
    """

    def is_inner(self, term: Term, operands: list[ValueType]) -> bool | None:
        """Whether the first axis is an inner one. `None` says that it is, unless an operand has nodes."""
        return None

    def as_long_as(self, term: Term, operands: list[ValueType], lists: list[Term]) -> list[Term]:
        """Those of the operands `lists` whose first axis is as long as the result's."""
        return lists

    def length(self, term: Term, operands: list[ValueType]) -> int | None:
        """The size of the first axis, if the function makes one that the types fix."""
        return None


class _NewLists(ShapeRule):
    """The result's lists are nodes of their own, as for `concat`."""

    def is_inner(self, term: Term, operands: list[ValueType]) -> bool | None:
        return False

    def as_long_as(self, term: Term, operands: list[ValueType], lists: list[Term]) -> list[Term]:
        return []


def _is_along_first_axis(term: Term, num_axes: int) -> bool:
    return term.axis in (0, -num_axes)


class _Reduced(ShapeRule):
    """Once the nodes are reduced, only inner axes are left. With another axis, the nodes stay."""

    def is_inner(self, term: Term, operands: list[ValueType]) -> bool | None:
        return True if _is_along_first_axis(term, len(operands[0].sizes)) else None

    def as_long_as(self, term: Term, operands: list[ValueType], lists: list[Term]) -> list[Term]:
        return [] if _is_along_first_axis(term, len(operands[0].sizes)) else lists


class _AxisKept(ShapeRule):
    """With `keepdims`, a reducer's result has the axes of its operand, which is the second one here."""

    def is_inner(self, term: Term, operands: list[ValueType]) -> bool | None:
        return operands[1].inner

    def as_long_as(self, term: Term, operands: list[ValueType], lists: list[Term]) -> list[Term]:
        return [] if _is_along_first_axis(term, len(operands[1].sizes)) else lists


class _Shortened(ShapeRule):
    """`diff` makes its axis one shorter."""

    def as_long_as(self, term: Term, operands: list[ValueType], lists: list[Term]) -> list[Term]:
        return [] if _is_along_first_axis(term, len(operands[0].sizes)) else lists

    def length(self, term: Term, operands: list[ValueType]) -> int | None:
        (operand,) = operands
        is_shortened = _is_along_first_axis(term, len(operand.sizes))
        return operand.length - 1 if is_shortened and operand.length else None


class _Stacked(ShapeRule):
    """A new first axis has a fixed size, and so meets the last axis of deeper lists: `p * [1, -1, -1]`."""

    def is_inner(self, term: Term, operands: list[ValueType]) -> bool | None:
        return False if self._is_first(term, operands) else None

    def as_long_as(self, term: Term, operands: list[ValueType], lists: list[Term]) -> list[Term]:
        return [] if self._is_first(term, operands) else lists

    def _is_first(self, term: Term, operands: list[ValueType]) -> bool:
        return _is_along_first_axis(term, 1 + max(len(operand.sizes) for operand in operands))


class _LikeFirst(ShapeRule):
    """The result has the axes of the first operand, as for `index_of`."""

    def is_inner(self, term: Term, operands: list[ValueType]) -> bool | None:
        return operands[0].inner


class _Subscript(ShapeRule):
    """`a[i]` has the shape of the index. `a[mask]` shortens the lists of the mask's innermost level."""

    def is_inner(self, term: Term, operands: list[ValueType]) -> bool | None:
        _, index = operands
        return not index.has_nodes if index.dtype == "int64" else None

    def as_long_as(self, term: Term, operands: list[ValueType], lists: list[Term]) -> list[Term]:
        _, index = operands
        if index.dtype == "int64":
            return lists[-1:] if index.sizes else []
        return lists[:1] if len(index.sizes) > 1 else []


class _InnerIndex(ShapeRule):
    """`a[:, 0]` and `a[:, None]`."""

    def is_inner(self, term: Term, operands: list[ValueType]) -> bool | None:
        return False if None in term.value else None  # With `None`, the user says which axis goes where.


class _LiteralIndex(_InnerIndex):
    """`a[1:]`, `a[..., 0]` and `a[None, :]`."""

    def is_inner(self, term: Term, operands: list[ValueType]) -> bool | None:
        if isinstance(self._first_part(term, operands), int):
            return True
        return super().is_inner(term, operands)

    def as_long_as(self, term: Term, operands: list[ValueType], lists: list[Term]) -> list[Term]:
        return lists if self._first_part(term, operands) == EVERYTHING else []

    def length(self, term: Term, operands: list[ValueType]) -> int | None:
        first = self._first_part(term, operands)
        if isinstance(first, slice) and operands[0].length is not None:
            return len(range(operands[0].length)[first])
        return None

    def _first_part(self, term: Term, operands: list[ValueType]) -> IndexPart:
        return spelt_out(term.value, len(operands[0].sizes))[0]


LIKE_OPERANDS = ShapeRule()
LIKE_FIRST = _LikeFirst()
NEW_LISTS = _NewLists()
REDUCED = _Reduced()
AXIS_KEPT = _AxisKept()
SHORTENED = _Shortened()
STACKED = _Stacked()
SUBSCRIPT = _Subscript()
INNER_INDEX = _InnerIndex()
LITERAL_INDEX = _LiteralIndex()


def axis_number(axis: int, num_axes: int) -> int:
    """An axis of one event's value, counted from 0."""
    if -num_axes <= axis < num_axes:
        return axis % num_axes
    fitting = "leave the axis out" if num_axes == 1 else f"use 0 to {num_axes - 1}, or -1 for the last"
    raise Unusable(
        f"there is no axis {axis}. Axes are counted within one event, as NumPy would count them, so "
        f"awkward's axis=1 is axis=0 here. For this value, {fitting}"
    )


def spelt_out(parts: Sequence[IndexPart], axes: int) -> list[IndexPart]:
    """The parts of a literal index for a value with that many axes, with slices in place of `...`."""
    named = sum(part is not None and part is not Ellipsis for part in parts)
    if named > axes or parts.count(Ellipsis) > 1:
        raise Unusable(
            f"the index does not fit: it names {named} axes of a value that has {axes}. An expression is "
            "about one event, so it has no axis for the events"
        )
    spelt: list[IndexPart] = []
    for part in parts:
        spelt += [EVERYTHING] * (axes - named) if part is Ellipsis else [part]
    return spelt


# Which axes meet, when an operand of the shape `short` stands beside one with more axes, `deep`


def fits_outer_axes(short: Shape, deep: Shape) -> bool:
    """Whether the types show that `short` has an item for each item of `deep`."""
    pairs = zip(short[1:], deep[1:], strict=False)
    return short[0] == deep[0] and all(size == 1 or other in (None, size) for size, other in pairs)


def fits_inner_axes(short: Shape, deep: Shape) -> bool:
    """Whether NumPy could match `short`, whose sizes are all fixed, with the last axes of `deep`."""
    if None in short or len(short) > len(deep):
        return False
    pairs = zip(short, deep[len(deep) - len(short) :], strict=True)
    return all(size == 1 or other in (None, 1, size) for size, other in pairs)


def is_ambiguous(short: Shape, deep: Shape) -> bool:
    """Whether the types fix both the first and the last axes of `deep` at the sizes of `short`."""
    same_as_last = list(short) == list(deep[len(deep) - len(short) :])
    return same_as_last and short[0] not in (None, 1) and fits_outer_axes(short, deep) and None not in short


def goes_last(short: Shape, deep: Shape) -> bool:
    """Whether `short` is matched with the last axes of `deep`."""
    return fits_inner_axes(short, deep) and not fits_outer_axes(short, deep)


def both_spellings(short_text: str, short: Shape, deep_text: str, deep: Shape) -> str:
    """The message for operands that are ambiguous."""
    kept = ", ".join([":"] * len(short))
    new = ", ".join(["None"] * (len(deep) - len(short)))
    return (
        f"{short_text} has the shape {list(short)}, which fits both the first and the last axes of "
        f"{deep_text}, {list(deep)}. For the last, as in NumPy, write {short_text}[{new}, {kept}]. For the "
        f"first, write {short_text}[{kept}, {new}]"
    )
