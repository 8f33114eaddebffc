"""What is known of each row group before any batch is read.

Positions are counted in units. A unit is an event; or under a node budget a parcel, a run of events that
fit in one batch. So `n` units can always be made into `n` batches, whatever the events' sizes.
"""

from dataclasses import dataclass

import numpy as np

from jaggraph._order.hashing import Integers

CLOSED = 2**62  # the fill of a parcel that takes no more


@dataclass(frozen=True)
class Index:
    """A value for each row group.

    Attributes:
        events: The events that pass the cut.
        units: The units that begin in it.
        carry: The fill of the parcel that is open at its start. Row groups between two that are `CLOSED`
            form a block, which is shuffled as one.
        oversize: Its events that are over the budget.
    """

    events: Integers
    units: Integers
    carry: Integers
    oversize: Integers

    @classmethod
    def of_events(cls, events: Integers) -> "Index":
        return cls(events, events, np.full(len(events), CLOSED), np.zeros_like(events))
