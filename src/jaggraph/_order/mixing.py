"""Shuffles the events of one window, and cuts them into batches.

Packs events into a given number of batches under a node budget.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaggraph._hashing import WINDOW, Integers, generator
from jaggraph._jit import kernel
from jaggraph._order.draws import spread
from jaggraph._order.lanes import CLOSED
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


def capacity(budget: int, training: bool) -> int:
    """The most nodes in a unit. Training leaves some room, so that shuffled events fit as many batches."""
    return budget - budget // 50 if training else budget


@kernel
def next_fit(weights: Integers, limit: int, fill: int) -> tuple[Integers, int]:
    """Each event's bin, and the last one's fill. Bin -1 is already open and holds `fill`.

    An event over `limit` is alone.
    """
    bins, current = np.empty(len(weights), np.int64), -1
    for event in range(len(weights)):
        if fill + weights[event] > limit:
            current, fill = current + 1, 0
        bins[event], fill = current, fill + weights[event]
    return bins, fill


def pack(
    weights: Integers,
    units: Integers,
    count: int,
    budget: int,
    rng: np.random.Generator,
    reorder: bool,
    most: int | None,
) -> list[Integers]:
    """The events as `count` batches: in order if they fit so, and otherwise, with `reorder`, by size.

    `units` labels a packing that is known to fit. If it has more than `count` units, some may be left out.
    A batch has at `most` so many events, if no unit has more.
    """
    tries = (
        method(weights, size, budget)
        for size in dict.fromkeys((count, len(np.unique(units))))
        for method in (_in_order, _largest_first)[: 1 + reorder]
    )
    fitting = (each for each in tries if each is not None and (not most or np.bincount(each).max() <= most))
    bins = next(fitting, units)
    order = np.argsort(bins, kind="stable")
    batches = np.split(order, np.flatnonzero(np.diff(bins[order])) + 1)
    batches.sort(key=lambda batch: int(batch[0]))
    set_aside(batches, count, [weights[batch[0]] > budget for batch in batches], rng)
    return _divided(batches, count)


def set_aside(
    batches: list[Integers], count: int, oversize: list[bool], rng: np.random.Generator
) -> list[Integers]:
    """Takes random batches out until `count` are left, and returns them. `oversize` ones go last."""
    taken = []
    while len(batches) > count:
        number = min(rng.permutation(len(batches)), key=oversize.__getitem__)
        taken.append(batches.pop(number))
        del oversize[number]
    return taken


def _in_order(weights: Integers, count: int, budget: int) -> Integers | None:
    """Next fit with the lowest limit that needs no more than `count` bins, which makes them even."""
    low, high = 1, budget + 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if next_fit(weights, middle, CLOSED)[0][-1] < count else (middle + 1, high)
    return next_fit(weights, low, CLOSED)[0] if low <= budget else None


def _largest_first(weights: Integers, count: int, budget: int) -> Integers | None:
    bins = np.empty(len(weights), np.int64)
    return bins if _into_emptiest(weights, np.argsort(-weights, kind="stable"), count, budget, bins) else None


@kernel
def _into_emptiest(weights: Integers, order: Integers, count: int, budget: int, bins: Integers) -> bool:
    heap = [(np.int64(0), number) for number in range(count)]
    for event in order:
        fill, number = heap[0]
        if fill and fill + weights[event] > budget:
            return False
        bins[event] = number
        heapq.heapreplace(heap, (fill + weights[event], number))
    return True


def _divided(batches: list[Integers], count: int) -> list[Integers]:
    """Cuts the batches with the most events until there are `count`."""
    parts = [1] * len(batches)
    heap = sorted((-len(batch) / 2, number) for number, batch in enumerate(batches))
    for _ in range(count - len(batches)):
        number = heap[0][1]
        parts[number] += 1
        heapq.heapreplace(heap, (-len(batches[number]) / (parts[number] + 1), number))
    return [part for batch, n in zip(batches, parts, strict=True) for part in np.array_split(batch, n)]


def end_well(batches: list[Integers], weights: Integers, budget: int) -> None:
    """BatchNorm cannot train on one event, so a last batch of one gets a second event or another place."""
    if len(batches[-1]) > 1:
        return
    room = budget - weights[batches[-1][0]]
    for number in reversed(range(len(batches) - 1)):
        batch = batches[number]
        lightest = int(weights[batch].argmin())
        if len(batch) > 2 and weights[batch[lightest]] <= room:
            batches[number], batches[-1] = np.delete(batch, lightest), np.append(batch[lightest], batches[-1])
            return
    batches.append(batches.pop(max(reversed(range(len(batches))), key=lambda n: len(batches[n]) > 1)))
