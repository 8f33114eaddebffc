"""Turns parsed terms into typed steps. Every error that the schema can show is raised here."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaggraph._expressions import elementwise, kinds
from jaggraph._expressions.numbers import constant
from jaggraph._expressions.types import Axis, Domain, Step, Type, Untypable
from jaggraph._recipe.expression import REDUCERS, Path, Term
from jaggraph._sources.column import Column
from jaggraph._sources.schema import Leaf

_EVERYTHING = slice(None)


class Binder:
    """Binds terms to one schema. A term gives the same step each time.

    `leaves` gives each column's type, and `exploded` tells the columns that `explode` names.
    """

    def __init__(self, leaves: Callable[[Path], Leaf], exploded: Callable[[Leaf], bool] | None) -> None:
        self._leaves, self._exploded = leaves, exploded
        self._steps: dict[tuple[Term, bool], Step] = {}

    def bind(self, term: Term, as_tensor: bool = False) -> Step:
        """With `as_tensor`, the result is an event's tensor, in which every axis is an inner one."""
        if (term, as_tensor) in self._steps:
            self._steps[term, as_tensor].shared = True
            return self._steps[term, as_tensor]
        if term.op == "column":
            step = self._column(term, as_tensor)
        elif term.op == "subentry" and self._exploded is None:
            raise Untypable("subentry() is the place of an item in the lists of explode, which is not set")
        else:
            passed_on = as_tensor and (term.op in ("inner", "reindex") or is_elementwise(term))
            step = bound(term, [self.bind(arg, passed_on) for arg in term.args], as_tensor)
            step = (
                replace(step, type=replace(step.type, inner=True)) if as_tensor and step.type.axes else step
            )
        self._steps[term, as_tensor] = step
        return step

    def _column(self, term: Term, as_tensor: bool) -> Step:
        leaf = self._leaves(term.value)
        exploded = self._exploded is not None and self._exploded(leaf)
        sizes = list(leaf.shape[exploded:])
        if sizes and not as_tensor:
            sizes[0] = None  # Even where the type fixes it, a null list has no nodes.
        axes = tuple(Axis(leaf.name, size) for size in sizes)
        domain = Domain.EVENT if exploded else Domain.ROW
        return Step("column", (), term.value, Type(kinds.of_column(leaf), domain, axes, as_tensor), term)


def is_elementwise(term: Term) -> bool:
    """Whether each value of the result comes from the operands' values at the same place."""
    structural = (*REDUCERS, "subscript", "inner", "index", "concat", "flatten", "reshape", "local_index")
    return term.is_one_hot or (bool(term.args) and term.op not in (*structural, "reindex"))


def bound(term: Term, args: Sequence[Step], as_tensor: bool = False) -> Step:
    """The step that applies `term`'s operation to `args`."""
    match term.op:
        case "constant":
            return _constant(term, Column(constant(term.value)))
        case "group" | "entry" | "subentry":
            return Step(
                term.op, (), None, Type("int", Domain.EVENT if term.op == "subentry" else Domain.ROW), term
            )
        case _ if term.is_one_hot:
            kinds.check_numbers(*args)
            joined = _joined(args, as_tensor)
            axes = joined.axes[: joined.has_nodes]
            return Step("one_hot", tuple(args), None, Type("int", max(joined.domain, Domain.ROW), axes), term)
        case "subscript":
            return _subscript(term, *args)
        case "inner" | "index":
            return _literal_index(
                term, args[0], (_EVERYTHING, *term.value) if term.op == "inner" else term.value
            )
        case "concat":
            return _concat(term, args)
        case "flatten" | "reshape":
            return _reshaped(term, args[0])
        case "local_index":
            return _derived(term.op, _lists(args[0], term.op), None, term, kind="int")
        case "reindex":
            if args[0].type.kind != "int":
                raise Untypable("reindex takes integers, the places of nodes in their event")
            return _derived(term.op, args[0], term.value, term, domain=Domain.EVENT)
        case _ if term.op in REDUCERS:
            return _reduced(term, _lists(args[0], term.op))
    kind = kinds.of_result(term.op, args, term.value)
    if all(arg.type.domain == Domain.CONSTANT for arg in args):
        with np.errstate(all="ignore"):
            return _constant(term, elementwise.apply(term.op, term.value, [arg.value for arg in args]))
    return Step("elementwise", tuple(args), term.value, replace(_joined(args, as_tensor), kind=kind), term)


def as_list(step: Step) -> Step:
    """`step` with its first axis as the nodes, if that is an inner axis."""
    if not step.type.axes or step.type.has_nodes:
        return step
    axes = (replace(step.type.axes[0]), *step.type.axes[1:])
    return _derived("as_list", step, None, step.term, axes=axes, inner=False)


def _constant(term: Term, column: Column) -> Step:
    return Step("constant", (), column, Type(kinds.of_constant(column.values), Domain.CONSTANT), term)


def _derived(op: str, arg: Step, value: Any, term: Term, **changes: Any) -> Step:
    """A step on one operand, whose type is the operand's with some changes."""
    return Step(op, (arg,), value, replace(arg.type, **changes), term)


def _lists(step: Step, what: str) -> Step:
    if not step.type.axes:
        raise Untypable(f"{what} needs a list for each event, but this is a single value")
    return step


def _joined(args: Sequence[Step], as_tensor: bool) -> Type:
    """The domain and axes of operands that are broadcast. As in awkward, outer axes are matched first.

    Lists that are matched here must prove equally long when they are read.
    """
    inner = as_tensor or not any(arg.type.has_nodes for arg in args)
    places: dict[int, list[Axis]] = {}
    for arg in args:
        for place, axis in enumerate(arg.type.axes, arg.type.inner and not inner):
            places.setdefault(place, []).append(axis)
    axes = tuple(_matched(places[place]) for place in sorted(places))
    return Type("bool", max(arg.type.domain for arg in args), axes, inner)


def _matched(axes: list[Axis]) -> Axis:
    """The axis that stands for several that meet. One of size 1 stretches to fit the others."""
    longer = [axis for axis in axes if axis.size != 1] or axes
    fixed = {axis.size: axis for axis in longer if axis.size is not None}
    if len(fixed) > 1:
        sizes = " and ".join(f"{size} ({axis.name})" for size, axis in fixed.items())
        raise Untypable(f"its operands have different shapes: {sizes}. Slice one of them to fit the other")
    return next(iter(fixed.values()), longer[0])


def _reduced(term: Term, arg: Step) -> Step:
    kind, axes = kinds.of_result(term.op, [arg]), arg.type.axes
    if term.value == -1:
        return _derived("reduce", arg, len(axes) - 1, term, kind=kind, axes=axes[:-1])
    rest = () if term.op == "count" else tuple(map(replace, axes[1:]))
    return _derived("reduce", arg, 0, term, kind=kind, axes=rest, inner=True)


def _subscript(term: Term, lists: Step, index: Step) -> Step:
    own, other = _lists(lists, "[...]").type, index.type
    domain = max(own.domain, other.domain)
    if other.kind == "int":
        axes = (*other.axes, *map(replace, own.axes[1:]))
        return Step("pick", (lists, index), None, Type(own.kind, domain, axes, not other.has_nodes), term)
    if other.kind != "bool":
        raise Untypable("an index must be an integer, or a boolean for each node. For a float, use int(a)")
    if not 0 < (depth := len(other.axes)) <= len(own.axes):
        raise Untypable("a mask needs a boolean for each node, or for each item of the nodes' lists")
    kept = Axis(f"the masked {own.axes[depth - 1].name}")
    axes = (*own.axes[: depth - 1], kept, *own.axes[depth:])
    return Step("mask", (lists, index), depth, Type(own.kind, domain, axes, own.inner and other.inner), term)


def _literal_index(term: Term, step: Step, parts: tuple[Any, ...]) -> Step:
    """A step for each part of `a[1:, None, 0]`, the last first, so that earlier axes keep their places."""
    depth = sum(part is not None and part is not Ellipsis for part in parts)
    if depth > len(step.type.axes) or parts.count(Ellipsis) > 1:
        raise Untypable(
            f"the index does not fit: it names {depth} axes of a value that has {len(step.type.axes)}"
        )
    if Ellipsis in parts:
        at, rest = parts.index(Ellipsis), len(step.type.axes) - depth
        parts, depth = (*parts[:at], *[_EVERYTHING] * rest, *parts[at + 1 :]), len(step.type.axes)
    if None in parts:
        step = as_list(step)  # The user says which axis goes where.
    for part in reversed(parts):
        depth -= part is not None
        if part != _EVERYTHING:
            step = _indexed(term, step, depth, part)
    return step


def _indexed(term: Term, step: Step, depth: int, part: int | slice | None) -> Step:
    before, after = step.type.axes[:depth], step.type.axes[depth:]
    if part is None:
        axes, domain = (*before, Axis("None", 1), *after), max(step.type.domain, Domain.ROW)
        return _derived("new_axis", step, depth, term, axes=axes, domain=domain, inner=False)
    size = after[0].size
    if isinstance(part, slice):
        sliced = Axis(f"the slice of {after[0].name}", None if size is None else len(range(size)[part]))
        return _derived("slice", step, (depth, part), term, axes=(*before, sliced, *after[1:]))
    if depth and size is not None and not -size <= part < size:
        raise Untypable(f"the index does not fit: {part} is outside an inner axis of size {size}")
    axes = (*before, *map(replace, after[1:]))
    return _derived("item", step, (depth, part), term, axes=axes, inner=step.type.inner or not depth)


def _concat(term: Term, args: Sequence[Step]) -> Step:
    depth = max(1, *(len(arg.type.axes) for arg in args))
    if any(len(arg.type.axes) < depth - 1 for arg in args):
        raise Untypable(
            "concat joins lists whose items have as many axes. Use flatten or axis=-1 on the deeper"
        )
    # An operand with one axis fewer is a single item.
    items = [arg.type.axes[len(arg.type.axes) == depth :] for arg in args]
    sizes = [arg.type.axes[0].size if len(arg.type.axes) == depth else 1 for arg in args]
    joined = Axis("the concat", None if None in sizes else sum(filter(None, sizes)))
    inner = [
        Axis(same[0].name, same[0].size if len({axis.size for axis in same}) == 1 else None)
        for same in zip(*items, strict=True)
    ]
    domain = max(Domain.ROW, *(arg.type.domain for arg in args))
    return Step(
        "concat", tuple(args), depth, Type(kinds.of_result("concat", args), domain, (joined, *inner)), term
    )


def _reshaped(term: Term, arg: Step) -> Step:
    name = _lists(arg, term.op).type.axes[0].name
    flat = _derived("flatten", arg, None, term, axes=(Axis(f"the flattened {name}"),), inner=False)
    if term.op == "flatten":
        return flat
    axes = tuple(Axis(f"the reshaped {name}", None if size == -1 else size) for size in term.value)
    return _derived("reshape", flat, term.value, term, axes=axes)
