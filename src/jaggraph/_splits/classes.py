"""Counts how often each class comes: for `reweight`, the plots, `jaggraph-train` and `jaggraph inspect`."""

from typing import Any

import numpy as np

from jaggraph._offsets import Array


class ClassCounts:
    """For each class, the number of its items, or the sum of their weights, in each of some bins."""

    def __init__(self) -> None:
        self._rows: dict[Any, Array] = {}

    @classmethod
    def of(
        cls, labels: Array, weights: Array | None = None, bins: Array | None = None, num_bins: int = 1
    ) -> "ClassCounts":
        """The counts of some items, given the class of each. Without `bins`, there is one."""
        classes, rows = np.unique(labels, return_inverse=True)
        cells = rows if bins is None else rows * num_bins + bins
        table = np.bincount(cells, weights, len(classes) * num_bins).reshape(len(classes), num_bins)
        counts = cls()
        counts._rows = dict(zip(classes.tolist(), table, strict=True))
        return counts

    def __len__(self) -> int:
        """The number of classes."""
        return len(self._rows)

    def add(self, other: "ClassCounts", scale: float = 1) -> None:
        """Takes in more items, each of which stands for `scale`."""
        for label, row in other._rows.items():
            self._rows[label] = self._rows.get(label, 0) + scale * row

    @property
    def classes(self) -> list[Any]:
        """In rising order."""
        return sorted(self._rows)

    @property
    def table(self) -> Array:
        """`[classes, bins]`."""
        return np.array([self._rows[label] for label in self.classes])

    def totals(self) -> dict[Any, float]:
        """For each of `classes`, over all bins."""
        return {label: self._rows[label].sum().item() for label in self.classes}
