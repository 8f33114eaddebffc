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
from jaggraph._offsets import ceil_div, ranges
from jaggraph._order.lanes import EventIndex, Lane

Reals = NDArray[np.float64]
_ROUND = 1 << 16  # the draws that are put in order at a time, which bounds memory whatever the weights


def by_weight(totals: Reals) -> EventIndex:
    """An index whose sizes are the row groups' total weights, to cut lanes of equal weight from."""
    return EventIndex.of_events(np.ceil(totals * (2**40 / totals.sum())).astype(np.int64))


def with_draws(lanes: Sequence[Lane], totals: Reals, draws: int) -> list[Lane]:
    """The lanes, with `draws` divided among them by their weight. Those that get none are left out."""
    lane_weights = np.array([totals[lane.row_groups].sum() for lane in lanes])
    counts = np.diff(draws_before(lane_weights, draws, 0.5)).tolist()
    return [replace(lane, units=count) for lane, count in zip(lanes, counts, strict=True) if count]


def draws_before(weights: Reals, draws: int, start: float) -> Integers:
    """How many of the `draws` fall before each weight, and in all. `start` is random, from 0 to 1."""
    sums = np.cumsum(np.append(0, weights))
    before: Integers = np.minimum(sums / sums[-1] * draws + start, draws).astype(np.int64)
    return before


def draws_in_rounds(copies: Integers, rng: np.random.Generator) -> Iterator[Integers]:
    """Each event's number as often as `copies` says, spread out, about `_ROUND` at a time."""
    rounds = ceil_div(int(copies.sum()), _ROUND)
    # Each round gets an equal share of an event's copies. The shifts say which rounds get the remainder.
    shifts = rng.integers(max(rounds, 1), size=len(copies))
    for number in range(rounds):
        before = (number * copies + shifts) // rounds
        after = ((number + 1) * copies + shifts) // rounds
        events = np.repeat(np.arange(len(copies)), after - before)
        order, _ = copies_apart(events, rng)
        yield events[order]


def copies_apart(events: Integers, rng: np.random.Generator) -> tuple[Integers, Integers]:
    """A random order of draws, in which the copies of each of the `events` are as far apart as can be.

    Also numbers stretches of that order, in none of which an event comes twice.
    """
    _, event_of_draw, copies = np.unique(events, return_inverse=True, return_counts=True)
    by_event = np.argsort(event_of_draw, kind="stable")
    # Copy `i` of `n` gets the time `(i + phase) / n`, from 0 to 1. Each event has its own random phase.
    copy_number = ranges(np.zeros_like(copies), copies)
    phases = np.repeat(rng.random(len(copies)), copies)
    times = (copy_number + phases) / np.repeat(copies, copies)
    order = np.argsort(times, kind="stable")
    stretches = (times[order] * copies.max(initial=1)).astype(np.int64)
    return by_event[order], stretches
