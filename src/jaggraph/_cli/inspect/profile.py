"""The sampled values of one column."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaggraph._sources.arrow import DTYPES, descend, flat_column
from jaggraph._sources.column import Array, Unusable
from jaggraph._sources.schema import Leaf

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(eq=False)
class Profile:
    """One column of some events.

    Attributes:
        values: All the values, flat, with `null` beside them.
        sizes: The length of each event's list; `None` for a column of plain values.
        inner: The lengths seen at each deeper list level.
        problem: Why a data module cannot read the column.
        inner_sizes: The length of each list at the second level.
        asked: The parts of the name that `--columns` spelt out.
    """

    leaf: Leaf
    values: Array = field(default_factory=lambda: np.zeros(0))
    null: Array = field(default_factory=lambda: np.zeros(0, bool))
    sizes: Array | None = None
    inner: tuple[frozenset[int], ...] = ()
    null_lists: int = 0
    null_inner_lists: int = 0
    problem: str | None = None
    inner_sizes: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    asked: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.leaf.name

    @property
    def kind(self) -> str:
        return self.leaf.kind

    @property
    def ragged(self) -> bool:
        """Whether a list inside the outermost one varies in length."""
        return any(len(sizes) > 1 for sizes in self.inner)

    @property
    def rectangular(self) -> bool:
        """Whether `values` has equally many values for every node."""
        if self.sizes is None or self.ragged:
            return False
        return (
            len(self.values) == int(self.sizes.sum()) * math.prod(max(n, default=0) for n in self.inner) > 0
        )

    @cached_property
    def good(self) -> Array:
        """Which values are neither null nor, as float32, NaN or infinite."""
        if self.kind != "float":
            return ~self.null
        finite: Array = np.abs(self.values) <= _FLOAT32_MAX
        return finite & ~self.null

    @cached_property
    def valid(self) -> Array:
        return self.values if self.good.all() else self.values[self.good]

    @cached_property
    def distinct(self) -> Array:
        return np.unique(self.valid)

    @property
    def nulls(self) -> int:
        return int(self.null.sum()) + self.null_inner_lists

    @property
    def not_finite(self) -> int:
        return len(self.values) - len(self.valid) - int(self.null.sum())

    @cached_property
    def bounds(self) -> tuple[Any, Any] | None:
        """The least and greatest number."""
        if self.kind == "text" or not len(self.valid):
            return None
        low, high = self.valid[[self.valid.argmin(), self.valid.argmax()]].tolist()
        return low, high

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The size of each list level, `None` where it varies or was never seen."""
        if self.sizes is None:
            return self.leaf.shape
        fixed = len(self.sizes) > 1 and self.sizes.min() == self.sizes.max() > 0
        inner = (min(sizes) if len(sizes) == 1 else None for sizes in self.inner)
        return (int(self.sizes[0]) if fixed else self.leaf.shape[0], *inner)


def profile_of(array: Any, leaf: Leaf, common: Leaf) -> Profile:
    """`leaf` of the top-level Arrow column `array`. `common` is its type over all files."""
    levels, flat = descend(array, leaf)
    lengths = [np.diff(offsets) for offsets, _ in levels]
    absent = [np.zeros(len(offsets) - 1, bool) if null is None else null for offsets, null in levels]
    seen = [frozenset(np.unique(n[~null]).tolist()) for n, null in zip(lengths[1:], absent[1:], strict=True)]
    if leaf.tensor is not None:
        seen = [*seen[:-1], *(frozenset([n or 0]) for n in leaf.shape[max(len(levels) - 1, 1) :])]
        if len(levels) == 1:
            lengths[0] = ~absent[0] * leaf.shape[0]
    if common.shape and not levels:
        # A null-typed column where other files have lists.
        lengths, absent, flat = [np.zeros(len(flat), np.int64)], [np.ones(len(flat), bool)], flat[:0]
    profile = Profile(
        common,
        np.zeros(0, DTYPES.get(common.kind, np.float32)),
        sizes=lengths[0] if lengths else None,
        inner=(*seen, *[frozenset()] * (len(common.shape) - 1 - len(seen))),
        null_lists=sum(int(null.sum()) for null in absent[:1]),
        null_inner_lists=sum(int(null.sum()) for null in absent[1:]),
    )
    if len(lengths) > 1 and leaf.tensor is None:
        profile.inner_sizes = lengths[1]
    try:
        column = flat_column(flat, leaf, common.kind)
    except Unusable as error:
        profile.problem = str(error)
    else:
        profile.values = column.values
        profile.null = np.zeros(len(flat), bool) if column.null is None else column.null
    return profile


def joined(parts: Sequence[Profile]) -> Profile:
    """The events of all the parts, in order."""
    inner = tuple(frozenset().union(*level) for level in zip(*(p.inner for p in parts), strict=True))
    problems = [part.problem for part in parts if part.problem]
    sizes = [part.sizes for part in parts if part.sizes is not None]
    return Profile(
        parts[0].leaf,
        np.concatenate([part.values for part in parts]),
        np.concatenate([part.null for part in parts]),
        np.concatenate(sizes) if sizes else None,
        inner,
        sum(part.null_lists for part in parts),
        sum(part.null_inner_lists for part in parts),
        problems[0] if problems else None,
        np.concatenate([part.inner_sizes for part in parts]),
    )
