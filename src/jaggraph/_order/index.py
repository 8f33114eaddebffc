"""What is known of each row group before any batch is read.

The plan counts units. A unit is one event; under a node budget, it is as many consecutive events as fit in
one batch. So `n` units can always be made into `n` batches, whatever the events' sizes. With
`Reweight.sample`, a unit is one draw of an event: see `draws.py`.
"""

from dataclasses import dataclass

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
    """

    events: Integers
    units: Integers
    carry: Integers
    oversize: Integers
    copies: Integers

    @classmethod
    def of_events(cls, events: Integers) -> "Index":
        return cls(events, events, np.full(len(events), CLOSED), np.zeros_like(events), np.zeros_like(events))
