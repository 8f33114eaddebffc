"""The arithmetic of `Reweight.sample`, under which a unit is one draw of an event.

Draws are systematic: they lie at equal distances along the running sum of the weights, from a random start.
So an event of weight 2.3 is drawn two or three times in a pass. A lane has a fixed number of draws, which
fall to its row groups by their total weights, and a row group's fall to its events in the same way.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from jaggraph._hashing import Integers
from jaggraph._order.lanes import Index, Lane

Reals = NDArray[np.float64]
_ROUND = 1 << 16  # the draws that are put in order at a time, which bounds memory whatever the weights


def by_weight(totals: Reals) -> Index:
    """An index whose sizes are the row groups' total weights, to cut lanes of equal weight from."""
    return Index.of_events(np.ceil(totals * (2**40 / totals.sum())).astype(np.int64))


def with_draws(lanes: Sequence[Lane], totals: Reals, draws: int) -> list[Lane]:
    """The lanes, with `draws` divided among them by their weight. Those that get none are left out."""
    ends = draws_before(np.array([totals[lane.row_groups].sum() for lane in lanes]), draws, 0.5)
    return [replace(lane, units=n) for lane, n in zip(lanes, np.diff(ends).tolist(), strict=True) if n]


def draws_before(weights: Reals, draws: int, start: float) -> Integers:
    """How many of the `draws` fall before each weight, and in all. `start` is random, from 0 to 1."""
    sums = np.cumsum(np.append(0, weights))
    before: Integers = np.minimum(sums / sums[-1] * draws + start, draws).astype(np.int64)
    return before


def in_lots(copies: Integers, size: int, rng: np.random.Generator) -> Iterator[Integers]:
    """Each event's number as often as `copies` says, spread out, and at most `size` at a time."""
    rounds = -(-int(copies.sum()) // _ROUND)
    shifts = rng.integers(max(rounds, 1), size=len(copies))
    for number in range(rounds):
        before, after = ((n * copies + shifts) // rounds for n in (number, number + 1))
        events = np.repeat(np.arange(len(copies)), after - before)
        events = events[spread(events, rng)[0]]
        yield from (events[first : first + size] for first in range(0, len(events), size))


def spread(events: Integers, rng: np.random.Generator) -> tuple[Integers, Integers]:
    """A random order of draws, in which the copies of each of the `events` are as far apart as can be.

    Also numbers stretches of that order, in none of which an event comes twice.
    """
    _, owners, copies = np.unique(events, return_inverse=True, return_counts=True)
    grouped = np.argsort(owners, kind="stable")
    nth = np.arange(len(events)) - np.repeat(np.cumsum(copies) - copies, copies)
    places = (nth + np.repeat(rng.random(len(copies)), copies)) / np.repeat(copies, copies)
    order = np.argsort(places, kind="stable")
    return grouped[order], (places[order] * copies.max(initial=1)).astype(np.int64)
