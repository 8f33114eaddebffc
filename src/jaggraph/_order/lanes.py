"""What is known of each row group, and the lanes: runs of row groups that are read from front to back.

All lanes are read at once, so that a window sees all of the dataset. The plan counts units. A unit is one
event; under a node budget, it is as many consecutive events as fit in one batch. So `n` units can always be
made into `n` batches, whatever the events' sizes. With `Reweight.sample`, a unit is one draw: see `draws.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaggraph._hashing import Integers
from jaggraph._order.settings import OrderSettings

NO_OPEN_UNIT = 2**62  # a `carry` that says that no unit is open


@dataclass(frozen=True)
class EventIndex:
    """A value for each row group.

    Attributes:
        events: The events that pass the cut.
        units: The units that begin in it.
        carry: The nodes that earlier row groups put in the unit that is open at its start. Row groups that
            are joined by open units form a block, and stay together when a lane is shuffled.
        oversize: Its events that are over the budget.
        copies: With `explode`, the nodes that its events take from the lists of their rows.
        fullest: The most events in a unit that has some in it.
        longest: Under a node budget, the most nodes in one of its events, in all collections together.
    """

    events: Integers
    units: Integers
    carry: Integers
    oversize: Integers
    copies: Integers
    fullest: Integers
    longest: Integers

    @classmethod
    def of_events(cls, events: Integers) -> "EventIndex":
        zeros = np.zeros_like(events)
        carry = np.full(len(events), NO_OPEN_UNIT)
        return cls(
            events, units=events, carry=carry, oversize=zeros, copies=zeros, fullest=zeros + 1, longest=zeros
        )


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
        blocks = self.blocks - self.blocks[0]
        new_places = rng.permutation(blocks[-1] + 1)[blocks]
        return self.row_groups[np.argsort(new_places, kind="stable")]


def whole_lane(index: EventIndex, row_groups: Integers) -> Lane:
    """One lane of those row groups, less the ones with no events."""
    blocks = np.cumsum(index.carry[row_groups] == NO_OPEN_UNIT)
    has_events = index.events[row_groups] > 0
    return Lane(row_groups[has_events], blocks[has_events], int(index.units[row_groups].sum()))


def cut_lanes(index: EventIndex, strata: Sequence[Integers], order: OrderSettings) -> list[Lane]:
    """Lanes of about equal size, each inside one stratum, such as a file.

    `strata` has several ways to number the row groups, from fine (by file) to coarse (by named group). This
    uses the finest that has few enough strata, or else the last.
    """
    whole = whole_lane(index, np.arange(len(index.events)))
    block_starts = np.flatnonzero(np.diff(whole.blocks, prepend=-1))
    block_units = np.add.reduceat(index.units[whole.row_groups], block_starts)

    # 1. How many lanes. A rank that starts inside a row group decodes its beginning for nothing, once in
    # every lane. That waste is worth it only to give every file a lane of its own.
    wanted_lanes = min(max(len(block_starts) // order.world, _FEWEST_LANES), MOST_LANES)
    most_strata = MOST_LANES if order.order_version > 1 else wanted_lanes

    # 2. Each block's stratum.
    for level in strata:
        _, stratum = np.unique(level[whole.row_groups[block_starts]], return_inverse=True)
        if stratum[-1] < most_strata:
            break
    stratum_units = np.bincount(stratum, block_units).astype(np.int64)

    # 3. Every stratum gets one lane, and its share of the rest. A block goes to the lane that has its middle.
    spare_lanes = max(wanted_lanes - len(stratum_units), 0)
    lanes_in_stratum = 1 + spare_lanes * stratum_units // whole.units
    stratum_starts = np.cumsum(stratum_units) - stratum_units
    middles = np.cumsum(block_units) - block_units / 2 - stratum_starts[stratum]
    lane_in_stratum = (middles * lanes_in_stratum[stratum] // stratum_units[stratum]).astype(np.int64)

    begins_lane = (np.diff(stratum) != 0) | (np.diff(lane_in_stratum) != 0)
    cuts = block_starts[1:][begins_lane]
    parts = zip(np.split(whole.row_groups, cuts), np.split(whole.blocks, cuts), strict=True)
    return [Lane(row_groups, blocks, int(index.units[row_groups].sum())) for row_groups, blocks in parts]
