"""Puts the events of one window in order, and cuts them into batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaggraph._order.hashing import WINDOW, Integers, generator
from jaggraph._order.packing import end_well, pack
from jaggraph._order.plans import Window


@dataclass(frozen=True)
class Mixer:
    seed: int
    shuffle: bool
    budget: int | None

    def batches(
        self,
        window: Window,
        counts: Sequence[int],
        lengths: Integers | None = None,
        parcels: tuple[Integers, Integers] | None = None,
    ) -> list[Integers]:
        """Each batch's events, which are numbered through the slices. `counts` has the events of each slice.

        Given each event's `lengths`, like ones go together. A budget needs their weights and `parcels`.
        """
        rng = generator(self.seed, WINDOW, *window.key)
        order = self._order(window, counts, rng)
        if parcels is None and (spare := len(order) - sum(window.batches)):
            order = np.delete(order, rng.choice(len(order), spare, replace=False))
        if lengths is not None:
            order = order[np.argsort(lengths[order], kind="stable")]
        if parcels is None:
            batches = np.split(order, np.cumsum(window.batches[:-1], dtype=np.int64))
        else:
            assert self.budget is not None
            weights, labels = parcels[0][order], parcels[1][order]
            packed = pack(weights, labels, len(window.batches), self.budget, rng, self.shuffle)
            batches = [order[batch] for batch in packed]
        if lengths is not None:
            batches = [batches[number] for number in rng.permutation(len(batches))]
        if parcels is not None and self.budget and self.shuffle and not window.dealt:
            end_well(batches, parcels[0], self.budget)
        return batches

    def _order(self, window: Window, counts: Sequence[int], rng: np.random.Generator) -> Integers:
        passes = {(each.source, each.turn) for each in window.slices}
        order = rng.permutation(sum(counts)) if self.shuffle else np.arange(sum(counts))
        if len(passes) == 1:
            return order
        source = np.repeat([each.source for each in window.slices], counts)
        turn = np.repeat([each.turn for each in window.slices], counts)
        if not self.shuffle:
            sizes = np.bincount(source)
            progress = (order - (np.cumsum(sizes) - sizes)[source] + 0.5) / sizes[source]
            return np.argsort(progress, kind="stable")
        # Each source keeps its places in the order, and fills them with one pass before the next.
        places = np.argsort(source[order], kind="stable")
        order[places] = order[np.lexsort((turn[order], source[order]))]
        return order
