"""The sampled values of one column."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._dataset.schema import Leaf
from jaggraph._expressions.buffers import Values, values_of, without_nulls
from jaggraph._expressions.lists import counts_of
from jaggraph._offsets import Array

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(eq=False)
class Profile:
    """One column of some events, or the `problem` for which a data module cannot read it."""

    leaf: Leaf
    array: ak.Array | None = None
    problem: str | None = None

    @property
    def name(self) -> str:
        return self.leaf.name

    @property
    def kind(self) -> str:
        return self.leaf.kind

    @cached_property
    def _levels(self) -> list[ak.Array]:
        """The events' items, the items of those, and so on down to the values."""
        levels = [] if self.array is None else [self.array]
        while levels and levels[-1].ndim > 1:
            levels.append(ak.flatten(levels[-1]))
        return levels

    @cached_property
    def _flat(self) -> Values:
        return values_of(self._levels[-1]) if self._levels else Values(np.zeros(0))

    @property
    def values(self) -> Array:
        return self._flat.data

    @cached_property
    def sizes(self) -> Array | None:
        """The length of each event's list; `None` for a column of plain values."""
        return counts_of(self._levels[0]) if self._levels[1:] else None

    @cached_property
    def good(self) -> Array:
        """Which values are neither null nor, as float32, NaN or infinite."""
        data, null = self._flat
        finite: Array = np.abs(data) <= _FLOAT32_MAX if self.kind == "float" else np.ones(len(data), bool)
        return finite if null is None else finite & ~null

    @cached_property
    def valid(self) -> Array:
        return self.values if self.good.all() else self.values[self.good]

    @cached_property
    def distinct(self) -> Array:
        return np.unique(self.valid)

    @cached_property
    def _nulls(self) -> list[int]:
        return [len(level) - len(without_nulls(level)[0]) for level in self._levels]

    @property
    def null_lists(self) -> int:
        return 0 if self.sizes is None else self._nulls[0]

    @property
    def nulls(self) -> int:
        """The null values and inner lists."""
        return sum(self._nulls) - self.null_lists

    @property
    def not_finite(self) -> int:
        return len(self.values) - len(self.valid) - sum(self._nulls[-1:])

    @cached_property
    def bounds(self) -> tuple[Any, Any] | None:
        """The least and greatest number."""
        if self.kind == "text" or not len(self.valid):
            return None
        low, high = self.valid[[self.valid.argmin(), self.valid.argmax()]].tolist()
        return low, high

    @cached_property
    def shape(self) -> tuple[int | None, ...]:
        """The size of each list level, `None` where it varies or was never seen."""
        if self.sizes is None:
            return self.leaf.shape
        fixed = len(self.sizes) > 1 and self.sizes.min() == self.sizes.max() > 0
        seen = (np.unique(counts_of(without_nulls(level)[0])).tolist() for level in self._levels[1:-1])
        inner = (sizes[0] if len(sizes) == 1 else None for sizes in seen)
        return int(self.sizes[0]) if fixed else self.leaf.shape[0], *inner
