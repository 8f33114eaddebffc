"""Draws the events of a row group in proportion to the size of their weights, for `Reweight.sample`."""

from collections.abc import Iterator

import numpy as np

from jaggraph._errors import DataError
from jaggraph._hashing import DRAW, generator
from jaggraph._loader.preparing import Prepared, Preparer, Until
from jaggraph._order.draws import in_lots
from jaggraph._prepare.flat import EventRange, Pool

# Copies are spread over the draws of this many events. It is fixed, so that the order does not depend on
# how a file happens to be cut into chunks.
_EVENTS = 1024


def drawn(
    preparer: Preparer, number: int, draws: int, skip: int, until: Until, turn: int
) -> Iterator[Prepared]:
    """The `draws` of row group `number` in pass `turn`. Chunks that end before draw `skip` are left out."""
    schedule = preparer.schedule
    assert schedule.weights is not None
    rng, total = generator(schedule.mixer.seed, DRAW, turn, number), schedule.weights[number]
    start, summed, made, left = rng.random(), 0.0, 0, int(schedule.index.events[number])
    for pool in _pools(preparer.chunks(number, -1, until, turn)):
        sums = summed + np.cumsum(np.abs(pool.values("weight")), dtype=np.float64)
        ends = np.minimum(sums / total * draws + start, draws).astype(np.int64)
        summed, left = sums[-1], left - len(pool)
        if not left:
            if not np.isclose(summed, total, atol=0):
                raise DataError(
                    f"{schedule.split.dataset.reader(number).name} gave other weights than when it was "
                    "indexed. It has changed, or transform does not give the same result each time."
                )
            ends[sums == summed] = draws  # whatever the rounding
        copies = np.diff(ends, prepend=made)
        # An event is held once, however often it is drawn.
        (flat,), places = pool.take([np.flatnonzero(copies)]), np.cumsum(copies > 0) - 1
        np.sign(flat.event["weight"], out=flat.event["weight"])
        for chosen in in_lots(copies, _EVENTS, rng):
            if made + len(chosen) > skip:
                yield Prepared(flat, made + np.arange(len(chosen)), places[chosen])
            made += len(chosen)


def _pools(chunks: Iterator[Prepared]) -> Iterator[Pool]:
    """The chunks' events, `_EVENTS` at a time."""
    held: list[EventRange] = []
    room = _EVENTS
    for flat, *_ in chunks:
        start = 0
        while start < len(flat):
            stop = min(start + room, len(flat))
            held.append((flat, start, stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield Pool(held)
                held, room = [], _EVENTS
    if held:
        yield Pool(held)
