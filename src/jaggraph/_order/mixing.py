"""Shuffles the events of one window, and cuts them into batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaggraph._hashing import WINDOW, Integers, generator
from jaggraph._order.draws import spread
from jaggraph._order.packing import end_well, pack, set_aside
from jaggraph._order.plans import Window


@dataclass(frozen=True)
class Mixer:
    seed: int
    shuffle: bool
    budget: int | None
    most_events: int | None  # in a batch, with `fixed_shapes`

    def batches(
        self,
        window: Window,
        counts: Sequence[int],
        lengths: Integers | None = None,
        packing: tuple[Integers, Integers] | None = None,
        copies: Integers | None = None,
    ) -> list[Integers]:
        """The events of each batch, numbered through the window's spans; then those that are left out.

        Args:
            counts: The number of events in each span.
            lengths: Each event's length, if events of like length are to share a batch.
            packing: Under a budget, each event's number of nodes, and its unit.
            copies: If events are drawn by weight, a number that the copies of one event share.
        """
        rng = generator(self.seed, WINDOW, *window.key)
        order, stretches = (self._order(window, counts, rng), None) if copies is None else spread(copies, rng)
        # Buckets are sorted within stretches. Sorting it all would put the copies of an event in one batch.
        stretch = np.zeros(0 if lengths is None else len(lengths), np.int64)
        if lengths is not None and window.separates_passes:
            stretch[order] = _between_passes(window, counts, order) if stretches is None else stretches
        left_out = []
        if packing is None and window.spare:
            places = rng.choice(len(order), window.spare, replace=False)
            left_out, order = [order[places]], np.delete(order, places)
        if lengths is not None:
            order = order[np.lexsort((lengths[order], stretch[order]))]
        if packing is None:
            batches = np.split(order, np.cumsum(window.batches[:-1], dtype=np.int64))
        else:
            batches, left_out = self._packed(window, order, *packing, rng)
        if lengths is not None:
            batches = [batches[number] for number in rng.permutation(len(batches))]
            batches.sort(key=lambda batch: int(stretch[batch].min() + stretch[batch].max()))
        if packing is not None and self.budget and self.shuffle and not window.shared:
            end_well(batches, packing[0], self.budget)
        return batches + left_out

    def _packed(
        self, window: Window, order: Integers, nodes: Integers, units: Integers, rng: np.random.Generator
    ) -> tuple[list[Integers], list[Integers]]:
        """The batches under a budget, and one more for each spare unit, which a resumed run can take up."""
        assert self.budget is not None
        count = len(window.batches) + (window.spare if window.packs_spare else 0)
        packed = pack(nodes[order], units[order], count, self.budget, rng, self.shuffle, self.most_events)
        batches = [order[batch] for batch in packed]
        oversize = [nodes[batch[0]] > self.budget for batch in batches]
        return batches, set_aside(batches, len(window.batches), oversize, rng)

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


def _between_passes(window: Window, counts: Sequence[int], order: Integers) -> Integers:
    """Numbers the stretches of `order` in which no group starts a new pass, and so no event comes twice."""
    passes = sorted({(span.group, span.turn) for span in window.spans})
    numbers = {each: number for number, each in enumerate(passes)}
    each_event = np.repeat([numbers[span.group, span.turn] for span in window.spans], counts)
    present, firsts = np.unique(each_event[order], return_index=True)
    groups = np.array([group for group, _ in passes])[present]
    starts = np.sort(firsts[1:][groups[1:] == groups[:-1]])
    return np.searchsorted(starts, np.arange(len(order)), "right")
