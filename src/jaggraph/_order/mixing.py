"""Shuffles the events of one window, and cuts them into batches. Under a node budget, that is packing."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from jaggraph._hashing import WINDOW, Integers, generator
from jaggraph._jit import kernel
from jaggraph._offsets import offsets_of
from jaggraph._order.draws import copies_apart
from jaggraph._order.lanes import NO_OPEN_UNIT
from jaggraph._order.plans import Window
from jaggraph._order.settings import OrderSettings


class Packing(NamedTuple):
    """What a node budget needs to know of a window.

    Attributes:
        nodes: Each event's number of nodes.
        units: Each event's unit, numbered through the window.
        most_events: In a batch, with `fixed_shapes`.
    """

    nodes: Integers
    units: Integers
    most_events: int | None


def shuffle_window(
    window: Window,
    settings: OrderSettings,
    counts: Sequence[int],
    lengths: Integers | None = None,
    packing: Packing | None = None,
    copies: Integers | None = None,
) -> list[Integers]:
    """The events of each batch, numbered through the window's spans; then those that are left out.

    Args:
        counts: The number of events in each span.
        lengths: Each event's length, if events of like length are to share a batch. That is bucketing.
        copies: If events are drawn by weight, a number that the copies of one event share.
    """
    rng = generator(settings.seed, WINDOW, *window.key)

    # 1. The order.
    if copies is None:
        order = _shuffled(window, counts, settings.shuffles, rng)
        stretches = None
    else:
        order, stretches = copies_apart(copies, rng)

    # Bucketing sorts within stretches. Sorting it all would put the copies of an event in one batch.
    stretch_of_event = np.zeros(0 if lengths is None else len(lengths), np.int64)
    if lengths is not None and window.order_version > 1:
        stretch_of_event[order] = _between_passes(window, counts, order) if stretches is None else stretches

    # 2. The events that are left out. Under a budget, whole batches are left out instead.
    left_out = []
    if packing is None and window.spare:
        places = rng.choice(len(order), window.spare, replace=False)
        left_out = [order[places]]
        order = np.delete(order, places)

    # 3. The batches.
    if lengths is not None:
        order = order[np.lexsort((lengths[order], stretch_of_event[order]))]
    if packing is None:
        batches = np.split(order, np.cumsum(window.batches[:-1], dtype=np.int64))
    else:
        batches, left_out = _packed(window, settings, order, packing, rng)

    # 4. Their order. Buckets would run from short to long, so they are shuffled within their stretches.
    if lengths is not None:
        batches = [batches[number] for number in rng.permutation(len(batches))]
        batches.sort(key=lambda batch: int(stretch_of_event[batch].min() + stretch_of_event[batch].max()))
    if packing is not None and settings.node_budget and settings.shuffles and not window.shared:
        _avoid_single_event_at_end(batches, packing.nodes, settings.node_budget)
    return batches + left_out


def _shuffled(window: Window, counts: Sequence[int], shuffles: bool, rng: np.random.Generator) -> Integers:
    """The window's events in a random order, or else with its named groups evenly interleaved."""
    order = rng.permutation(sum(counts)) if shuffles else np.arange(sum(counts))
    if len({(span.group, span.pass_number) for span in window.spans}) == 1:
        return order
    group = np.repeat([span.group for span in window.spans], counts)
    if not shuffles:
        sizes = np.bincount(group)
        place_in_group = order - offsets_of(sizes)[group]
        return np.argsort((place_in_group + 0.5) / sizes[group], kind="stable")
    # Each group keeps its places in the order, and fills them with one pass before the next.
    pass_number = np.repeat([span.pass_number for span in window.spans], counts)
    places = np.argsort(group[order], kind="stable")
    order[places] = order[np.lexsort((pass_number[order], group[order]))]
    return order


def _between_passes(window: Window, counts: Sequence[int], order: Integers) -> Integers:
    """Numbers the stretches of `order` in which no group starts a new pass, and so no event comes twice."""
    passes = sorted({(span.group, span.pass_number) for span in window.spans})
    numbers = {group_and_pass: number for number, group_and_pass in enumerate(passes)}
    pass_of_event = np.repeat([numbers[span.group, span.pass_number] for span in window.spans], counts)
    present, first_places = np.unique(pass_of_event[order], return_index=True)
    groups = np.array([group for group, _ in passes])[present]
    follows_another = groups[1:] == groups[:-1]
    stretch_starts = np.sort(first_places[1:][follows_another])
    return np.searchsorted(stretch_starts, np.arange(len(order)), "right")


# Packing under a node budget


def _packed(
    window: Window, settings: OrderSettings, order: Integers, packing: Packing, rng: np.random.Generator
) -> tuple[list[Integers], list[Integers]]:
    """The batches, and one more for each spare unit, which a resumed run can take up."""
    budget = settings.node_budget
    assert budget is not None
    count = len(window.batches)
    if window.order_version > 1:
        count += window.spare
    packed = pack(
        packing.nodes[order], packing.units[order], count, budget, rng, settings.shuffles, packing.most_events
    )
    batches = [order[batch] for batch in packed]
    left_out = _set_aside(batches, len(window.batches), packing.nodes, budget, rng)
    return batches, left_out


def capacity(budget: int, training: bool) -> int:
    """The most nodes in a unit. Training leaves some room, so that shuffled events fit as many batches."""
    return budget - budget // 50 if training else budget


@kernel
def next_fit(nodes: Integers, limit: int, fill: int) -> tuple[Integers, int]:
    """Puts events into bins in their order, and gives each one's bin and the nodes in the last bin.

    Bin -1 is already open and holds `fill`. An event over `limit` is alone.
    """
    bins = np.empty(len(nodes), np.int64)
    current = -1
    for event in range(len(nodes)):
        if fill + nodes[event] > limit:
            current += 1
            fill = 0
        bins[event] = current
        fill += nodes[event]
    return bins, fill


def pack(
    nodes: Integers,
    units: Integers,
    count: int,
    budget: int,
    rng: np.random.Generator,
    may_reorder: bool,
    most_events: int | None,
) -> list[Integers]:
    """The events as `count` batches: in order if they fit so, and otherwise, if it `may_reorder`, by size.

    `units` labels a packing that is known to fit. If it has more than `count` units, some may be left out.
    A batch has at most `most_events`, if no unit has more.
    """
    methods = [_in_order, _largest_first] if may_reorder else [_in_order]
    numbers_of_bins = dict.fromkeys([count, len(np.unique(units))])
    bins = units
    for num_bins, method in product(numbers_of_bins, methods):
        attempt = method(nodes, num_bins, budget)
        if attempt is not None and (not most_events or np.bincount(attempt).max() <= most_events):
            bins = attempt
            break

    by_bin = np.argsort(bins, kind="stable")
    batches = np.split(by_bin, np.flatnonzero(np.diff(bins[by_bin])) + 1)
    batches.sort(key=lambda batch: int(batch[0]))
    _set_aside(batches, count, nodes, budget, rng)
    return _divided(batches, count)


def _set_aside(
    batches: list[Integers], count: int, nodes: Integers, budget: int, rng: np.random.Generator
) -> list[Integers]:
    """Takes random batches out until `count` are left, and returns them. Those over the budget go last."""
    is_oversize = [nodes[batch[0]] > budget for batch in batches]
    taken = []
    while len(batches) > count:
        number = min(rng.permutation(len(batches)), key=lambda number: is_oversize[number])
        taken.append(batches.pop(number))
        del is_oversize[number]
    return taken


def _in_order(nodes: Integers, count: int, budget: int) -> Integers | None:
    """Next fit with the lowest limit that needs no more than `count` bins, which makes them even."""

    def is_enough(limit: int) -> bool:
        bins, _ = next_fit(nodes, limit, NO_OPEN_UNIT)
        return bool(bins[-1] < count)

    limits = range(1, budget + 1)
    place = bisect_left(limits, True, key=is_enough)
    if place == len(limits):
        return None
    bins, _ = next_fit(nodes, limits[place], NO_OPEN_UNIT)
    return bins


def _largest_first(nodes: Integers, count: int, budget: int) -> Integers | None:
    bins = np.empty(len(nodes), np.int64)
    fits = _into_emptiest(nodes, np.argsort(-nodes, kind="stable"), count, budget, bins)
    return bins if fits else None


@kernel
def _into_emptiest(nodes: Integers, order: Integers, count: int, budget: int, bins: Integers) -> bool:
    """Puts each event, in that order, into the emptiest of `count` bins. Tells whether all fitted."""
    heap = [(np.int64(0), number) for number in range(count)]
    for event in order:
        fill, number = heap[0]
        if fill and fill + nodes[event] > budget:
            return False
        bins[event] = number
        heapq.heapreplace(heap, (fill + nodes[event], number))
    return True


def _divided(batches: list[Integers], count: int) -> list[Integers]:
    """Cuts the batches with the most events until there are `count`."""
    num_parts = [1] * len(batches)
    # On top is the batch whose parts would be largest after one more cut.
    heap = sorted((-len(batch) / 2, number) for number, batch in enumerate(batches))
    for _ in range(count - len(batches)):
        _, number = heap[0]
        num_parts[number] += 1
        heapq.heapreplace(heap, (-len(batches[number]) / (num_parts[number] + 1), number))
    return [
        part for batch, parts in zip(batches, num_parts, strict=True) for part in np.array_split(batch, parts)
    ]


def _avoid_single_event_at_end(batches: list[Integers], nodes: Integers, budget: int) -> None:
    """BatchNorm cannot train on one event, so a last batch of one gets a second event or another place."""
    if len(batches[-1]) > 1:
        return
    room = budget - nodes[batches[-1][0]]
    for number in reversed(range(len(batches) - 1)):
        donor = batches[number]
        smallest = int(nodes[donor].argmin())
        if len(donor) > 2 and nodes[donor[smallest]] <= room:
            batches[-1] = np.append(donor[smallest], batches[-1])
            batches[number] = np.delete(donor, smallest)
            return
    for number in reversed(range(len(batches))):
        if len(batches[number]) > 1:
            batches.append(batches.pop(number))
            return
