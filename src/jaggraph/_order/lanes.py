"""What is known of each row group, and the lanes: runs of row groups that are read from front to back.

All lanes are read at once, so that a window sees all of the dataset. The plan counts units. A unit is one
event; under a node budget, it is as many consecutive events as fit in one batch. So `n` units can always be
made into `n` batches, whatever the events' sizes. With `Reweight.sample`, a unit is one draw: see `draws.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from jaggraph._hashing import Integers

CLOSED = 2**62  # a `carry` that says that no unit is open


@dataclass(frozen=True)
class Index:
    """A value for each row group.

    Attributes:
        events: The events that pass the cut.
        units: The units that begin in it.
        carry: The nodes that earlier row groups put in the unit that is open at its start. Row groups that
            are joined by open units form a block, and stay together when a lane is shuffled.
        oversize: Its events that are over the budget.
        copies: With `explode`, the nodes that its events take from the lists of their rows.
        fullest: The most events in a unit that has some in it.
    """

    events: Integers
    units: Integers
    carry: Integers
    oversize: Integers
    copies: Integers
    fullest: Integers

    @classmethod
    def of_events(cls, events: Integers) -> "Index":
        zeros = np.zeros_like(events)
        return cls(events, events, np.full(len(events), CLOSED), zeros, zeros, zeros + 1)


MOST_LANES = 32
_FEWEST_LANES = 12


@dataclass(frozen=True)
class Lane:
    """Row groups of one named group, in path order, with the block of each."""

    row_groups: Integers
    blocks: Integers
    units: int

    def shuffled(self, rng: np.random.Generator) -> Integers:
        """The row groups, with the blocks in random order."""
        ranks = rng.permutation(self.blocks[-1] - self.blocks[0] + 1)[self.blocks - self.blocks[0]]
        return self.row_groups[np.argsort(ranks, kind="stable")]


def whole_lane(index: Index, row_groups: Integers) -> Lane:
    """One lane of those row groups, less the ones with no events."""
    blocks, held = np.cumsum(index.carry[row_groups] == CLOSED), index.events[row_groups] > 0
    return Lane(row_groups[held], blocks[held], int(index.units[row_groups].sum()))


def cut_lanes(index: Index, strata: Sequence[Integers], world: int, lane_per_file: bool = True) -> list[Lane]:
    """Lanes of about equal size, each inside one stratum, such as a file.

    `strata` has several ways to number the row groups, from fine (by file) to coarse (by named group). This
    uses the finest that has few enough strata, or else the last.
    """
    whole = whole_lane(index, np.arange(len(index.events)))
    starts = np.flatnonzero(np.diff(whole.blocks, prepend=-1))
    units = np.add.reduceat(index.units[whole.row_groups], starts)
    # A rank that starts inside a row group decodes its beginning for nothing, once in every lane.
    most = min(max(len(starts) // world, _FEWEST_LANES), MOST_LANES)
    levels = [np.unique(level[whole.row_groups[starts]], return_inverse=True)[1] for level in strata]
    # That waste is worth it to give every file a lane of its own.
    allowed = MOST_LANES if lane_per_file else most
    stratum = next((level for level in levels if level[-1] < allowed), levels[-1])
    sizes = np.bincount(stratum, units).astype(np.int64)
    lanes = 1 + max(most - len(sizes), 0) * sizes // whole.units
    middles = np.cumsum(units) - units / 2 - (np.cumsum(sizes) - sizes)[stratum]
    labels = stratum * MOST_LANES + (middles * lanes[stratum] // sizes[stratum]).astype(np.int64)
    cuts = starts[np.flatnonzero(np.diff(labels)) + 1]
    return [
        Lane(row_groups, blocks, int(index.units[row_groups].sum()))
        for row_groups, blocks in zip(
            np.split(whole.row_groups, cuts), np.split(whole.blocks, cuts), strict=True
        )
    ]


def apportion(position: int, sizes: Sequence[int]) -> list[int]:
    """Shares of `position` in proportion to `sizes`. They add up to it, and none falls as it rises."""
    edges = [0, *accumulate(sizes)]

    def halve(amount: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [amount]
        middle = (low + high) // 2
        left = amount * (edges[middle] - edges[low]) // (edges[high] - edges[low])
        return halve(left, low, middle) + halve(amount - left, middle, high)

    return halve(position, 0, len(sizes))
