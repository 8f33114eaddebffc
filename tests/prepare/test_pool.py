from dataclasses import replace

import numpy as np
import pytest

from jaggraph._prepare.flat import Flat, Pool, Ragged

KEY = ("a", "to", "a")


def random_flat(rng, count):
    def ragged(**kinds):
        offsets = np.cumsum([0, *rng.integers(0, 4, count)])
        return Ragged(
            offsets, {k: rng.integers(9, size=(offsets[-1], *s)).astype(t) for k, (s, t) in kinds.items()}
        )

    event = {"entry": rng.integers(99, size=count), "t": rng.random((count, 2))}
    nodes = ragged(x=((3,), np.float32), q=((), np.int8), ok=((), bool))
    return Flat(event, {"a": nodes}, {KEY: ragged(index=((2,), np.int64), w=((), np.float64))})


def as_lists(flat):
    raggeds = [*flat.nodes.values(), *flat.edges.values()]
    return [
        [(array.dtype, array[n].tolist()) for array in flat.event.values()]
        + [(a.dtype, a[r.offsets[n] : r.offsets[n + 1]].tolist()) for r in raggeds for a in r.arrays.values()]
        for n in range(len(flat))
    ]


def test_any_selection_is_copied_whatever_the_types():
    rng = np.random.default_rng(0)
    chunks = [random_flat(rng, 9).between(*sorted(rng.integers(10, size=2))) for _ in range(8)]
    events = [event for flat in chunks for event in as_lists(flat)]
    selections = [rng.integers(len(events), size=size) for size in (0, 1, 50)]
    for selection in selections:
        assert as_lists(Pool(chunks).take(selection)) == [events[number] for number in selection]


def test_what_the_kernels_would_misread_is_refused():
    flat = random_flat(np.random.default_rng(0), 5)
    for t in (flat.event["t"].astype(np.float32), np.asfortranarray(flat.event["t"]), flat.event["t"][:3]):
        with pytest.raises(RuntimeError, match='"t"'):
            Pool([flat, replace(flat, event=flat.event | {"t": t})])
    for pool in (Pool([flat]), Pool([Flat(flat.event, {}, {})])):
        for number in (-1, 5):
            with pytest.raises(IndexError):
                pool.take(np.array([number]))
