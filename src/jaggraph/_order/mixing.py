"""Shuffles the events of one window, and cuts them into batches."""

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
        packing: tuple[Integers, Integers] | None = None,
    ) -> list[Integers]:
        """The events of each batch, numbered through the window's spans.

        Args:
            counts: The number of events in each span.
            lengths: Each event's length, if events of like length are to share a batch.
            packing: Under a budget, each event's number of nodes, and its unit.
        """
        rng = generator(self.seed, WINDOW, *window.key)
        order = self._order(window, counts, rng)
        if packing is None and (spare := len(order) - sum(window.batches)):
            order = np.delete(order, rng.choice(len(order), spare, replace=False))
        if lengths is not None:
            order = order[np.argsort(lengths[order], kind="stable")]
        if packing is None:
            batches = np.split(order, np.cumsum(window.batches[:-1], dtype=np.int64))
        else:
            assert self.budget is not None
            nodes, units = packing[0][order], packing[1][order]
            packed = pack(nodes, units, len(window.batches), self.budget, rng, self.shuffle)
            batches = [order[batch] for batch in packed]
        if lengths is not None:
            batches = [batches[number] for number in rng.permutation(len(batches))]
        if packing is not None and self.budget and self.shuffle and not window.shared:
            end_well(batches, packing[0], self.budget)
        return batches

    def _order(self, window: Window, counts: Sequence[int], rng: np.random.Generator) -> Integers:
        order = rng.permutation(sum(counts)) if self.shuffle else np.arange(sum(counts))
        if len({(span.group, span.turn) for span in window.spans}) == 1:
            return order
        group = np.repeat([span.group for span in window.spans], counts)
        turn = np.repeat([span.turn for span in window.spans], counts)
        if not self.shuffle:
            sizes = np.bincount(group)
            progress = (order - (np.cumsum(sizes) - sizes)[group] + 0.5) / sizes[group]
            return np.argsort(progress, kind="stable")
        # Each group keeps its places in the order, and fills them with one pass before the next.
        places = np.argsort(group[order], kind="stable")
        order[places] = order[np.lexsort((turn[order], group[order]))]
        return order
