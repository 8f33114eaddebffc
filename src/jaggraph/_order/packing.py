"""Packs events into a given number of batches under a node budget."""

import heapq

import numpy as np

from jaggraph._hashing import Integers
from jaggraph._jit import kernel
from jaggraph._order.lanes import CLOSED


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
