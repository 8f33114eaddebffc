"""Reads a sample of a split for the histograms. No other module of `plot` knows how events are prepared.

Tensors are asked for by collection. They then have a row for each of its nodes, and the event tensors are
repeated to match. With `None` for the collection, they are the event tensors alone.
"""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import TypeVar

import numpy as np

from jaggraph import DataError, EventDataModule
from jaggraph.core import Array, Fitted, Flat, Program

R = TypeVar("R")
_SAMPLE_BYTES = 32 << 20
_MOST_TITLE_CHARACTERS = 48


class SplitSampler:
    """One split of a data module: which tensors it has, and samples that are spread over all its files.

    Attributes:
        recipe: What the split's batches hold.
        reweighted_collection: The collection whose nodes each get a `weight` from `reweight`, if any.
    """

    def __init__(self, data: EventDataModule, split: str) -> None:
        if not isinstance(data, EventDataModule):
            raise ValueError(
                f"this plot takes the EventDataModule, not a {type(data).__name__}. To draw one event of a "
                "batch, use plot.event."
            )
        self._data = data
        self._split = data.open_split(split)
        self._program = self._split.program
        self.recipe = self._split.recipe
        self.reweighted_collection = self._program.weighted_collection

    @cached_property
    def _statistics(self) -> Fitted:
        """Those of `standardize` and `reweight`. Asking for them may fit them, so it waits until needed."""
        return self._data.statistics.fitted(workers=0)

    def empty_tensors(self, collection: str | None) -> dict[str, Array]:
        """The tensors of no events, which show their names, types and shapes."""
        empty = self._program.with_positions(self._split.empty)
        return self._tensors(empty, collection, needed=empty.event)

    def is_standardized(self, collection: str | None, tensor: str) -> bool:
        return (collection, tensor) in self._statistics.scales

    def column_titles(self, collection: str | None, tensor: str) -> list[str]:
        """The expression of each of a tensor's columns. Those of one expression are numbered."""
        outputs = self.recipe.event if collection is None else self.recipe.nodes[collection].outputs
        if tensor not in outputs:  # No expression gives `entry`, or the `weight` of `reweight`.
            return [tensor]
        titles = []
        for expression in outputs[tensor].expressions:
            text = expression.text[:_MOST_TITLE_CHARACTERS]
            width = self._program.width(expression)
            if width == 1:
                titles.append(text)
            else:
                titles.extend(f"{text} [{number}]" for number in range(width))
        return titles

    def sample_tensors(
        self, collection: str | None, needed: Collection[str], function: Callable[[dict[str, Array]], R]
    ) -> list[tuple[R, float]]:
        """Applies `function` to the tensors of each sampled chunk, as the model gets them.

        It is given at least those of `needed` that exist. Each result comes with its scale: the number of
        the split's events that each event of the chunk stands for.
        """

        def of_chunk(flat: Flat) -> R:
            return function(self._tensors(flat, collection, needed))

        return self._sample(self._program, self._statistics, of_chunk)

    def sample_node_counts(self, collection: str) -> tuple[Array, Array]:
        """Each sampled event's number of nodes before any limit, and how many events it stands for."""

        def node_counts(flat: Flat) -> Array:
            return np.diff(flat.nodes[collection].offsets)

        chunks = self._sample(self._program.counting([collection]), Fitted(), node_counts)
        all_counts = np.concatenate([counts for counts, _ in chunks])
        weights = np.concatenate([np.full(len(counts), scale) for counts, scale in chunks])
        return all_counts, weights

    def _sample(
        self, program: Program, statistics: Fitted, function: Callable[[Flat], R]
    ) -> list[tuple[R, float]]:
        results = self._split.sample("Sampling", program, function, statistics, budget=_SAMPLE_BYTES)
        chunks = [(sampled.result, sampled.scale) for sampled in results]
        if not chunks:
            raise DataError(f"{self._split.name}: no sampled event passes the cut.")
        return chunks

    def _tensors(self, flat: Flat, collection: str | None, needed: Collection[str]) -> dict[str, Array]:
        """The tensors of a chunk. Of the event tensors, only the `needed` are repeated for each node."""
        if collection is None:
            return flat.event
        nodes = flat.nodes[collection]
        counts = np.diff(nodes.offsets)
        repeated = {
            name: array.repeat(counts, axis=0) for name, array in flat.event.items() if name in needed
        }
        return repeated | nodes.arrays
