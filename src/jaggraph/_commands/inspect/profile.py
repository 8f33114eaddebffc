"""The sampled values of one column."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaggraph._read.arrow import DTYPES, descend, flat_column
from jaggraph._read.column import Array, Unusable
from jaggraph._read.schema import Leaf

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(eq=False)
class Profile:
    """One column of some events.

    Attributes:
        values: All the values, flat, with `null` beside them.
        sizes: The length of each event's list; `None` for a column of plain values.
        inner: The lengths seen at each deeper list level.
        problem: Why a data module cannot read the column.
    """

    leaf: Leaf
    values: Array = field(default_factory=lambda: np.zeros(0))
    null: Array = field(default_factory=lambda: np.zeros(0, bool))
    sizes: Array | None = None
    inner: tuple[frozenset[int], ...] = ()
    null_lists: int = 0
    null_inner_lists: int = 0
    problem: str | None = None

    @property
    def name(self) -> str:
        return self.leaf.name

    @property
    def kind(self) -> str:
        return self.leaf.kind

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
    try:
        column = flat_column(flat, leaf, common.kind)
    except Unusable as error:
        profile.problem = str(error)
    else:
        profile.values = column.values
        profile.null = np.zeros(len(flat), bool) if column.null is None else column.null
    return profile


def joined(pieces: Sequence[Profile]) -> Profile:
    """The events of all the pieces, in order."""
    inner = tuple(frozenset().union(*level) for level in zip(*(p.inner for p in pieces), strict=True))
    problems = [piece.problem for piece in pieces if piece.problem]
    if any(len(sizes) > 1 for sizes in inner):
        problems.append("its inner size varies, and only the outermost list may")
    sizes = [piece.sizes for piece in pieces if piece.sizes is not None]
    return Profile(
        pieces[0].leaf,
        np.concatenate([piece.values for piece in pieces]),
        np.concatenate([piece.null for piece in pieces]),
        np.concatenate(sizes) if sizes else None,
        inner,
        sum(piece.null_lists for piece in pieces),
        sum(piece.null_inner_lists for piece in pieces),
        problems[0] if problems else None,
    )
