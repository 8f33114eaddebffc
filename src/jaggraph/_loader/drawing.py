"""Draws the events of a row group in proportion to the size of their weights, for `Reweight.sample`."""

from collections.abc import Iterator

import numpy as np

from jaggraph._errors import DataError
from jaggraph._hashing import DRAW, generator
from jaggraph._loader.preparing import Prepared, Preparer, Until
from jaggraph._order.draws import draws_in_parts
from jaggraph._prepare.flat import EventRange, Pool

# Copies are spread over the draws of this many events. It is fixed, so that the order does not depend on
# how a file happens to be cut into chunks.
_EVENTS = 1024


def drawn(
    preparer: Preparer, number: int, draws: int, skip: int, until: Until, pass_number: int
) -> Iterator[Prepared]:
    """The `draws` of row group `number` in one pass. Chunks that end before draw `skip` are left out."""
    schedule = preparer.schedule
    assert schedule.weights is not None
    total_weight = schedule.weights[number]
    rng = generator(schedule.order.seed, DRAW, pass_number, number)
    start = rng.random()

    weight_so_far = 0.0
    draws_so_far = 0
    events_left = int(schedule.index.events[number])
    for pool in _pools(preparer.chunks(number, -1, until, pass_number)):
        # 1. How often each event is drawn: see `_order/draws.py`.
        sums = weight_so_far + np.cumsum(np.abs(pool.values("weight")), dtype=np.float64)
        draws_up_to = np.minimum(sums / total_weight * draws + start, draws).astype(np.int64)
        weight_so_far = sums[-1]
        events_left -= len(pool)
        if not events_left:
            if not np.isclose(weight_so_far, total_weight, atol=0):
                raise DataError(
                    f"{schedule.split.dataset.reader(number).name} gave other weights than when it was "
                    "indexed. It has changed, or transform does not give the same result each time."
                )
            draws_up_to[sums == weight_so_far] = draws  # whatever the rounding
        copies = np.diff(draws_up_to, prepend=draws_so_far)

        # 2. An event is ranges once, however often it is drawn. Of its weight, only the sign is left.
        (flat,) = pool.take([np.flatnonzero(copies)])
        np.sign(flat.event["weight"], out=flat.event["weight"])
        place_in_flat = np.cumsum(copies > 0) - 1

        for chosen in draws_in_parts(copies, _EVENTS, rng):
            if draws_so_far + len(chosen) > skip:
                yield Prepared(flat, draws_so_far + np.arange(len(chosen)), place_in_flat[chosen])
            draws_so_far += len(chosen)


def _pools(chunks: Iterator[Prepared]) -> Iterator[Pool]:
    """The chunks' events, `_EVENTS` at a time."""
    ranges: list[EventRange] = []
    room = _EVENTS
    for flat, *_ in chunks:
        start = 0
        while start < len(flat):
            stop = min(start + room, len(flat))
            ranges.append((flat, start, stop))
            room -= stop - start
            start = stop
            if not room:
                yield Pool(ranges)
                ranges = []
                room = _EVENTS
    if ranges:
        yield Pool(ranges)
