"""How the functions that sort or match grow with the size of one event."""

from functools import partial
from pathlib import Path

import awkward as ak
import numpy as np

from benchmarks.timing import ratio, scaled, spread, table, turns
from jaggraph import EventDataModule

_TEXTS = [
    "sum(t, by=sensor)",
    "argmin(t, by=sensor)",
    "t - quantile(t, 0.9)",
    "argsort(t)",
    "index_of(sensor, id)",
    "lookup(sensor % 4, {0: 0.5, 1: 1.5, 2: 2.5, 3: 9})",
]


def run(folder: Path, repeats: int) -> None:
    hits = scaled(100_000)
    header = [
        "Expression",
        f"One event of {hits:,} hits, ms",
        "Ten times the hits take this many times as long",
    ]
    table("Functions", header, (_row(text, hits, repeats) for text in _TEXTS))


def _row(text: str, hits: int, repeats: int) -> list[str]:
    small, large = (_event(size) for size in (hits, 10 * hits))
    data = EventDataModule(test=small, nodes={"x": text})
    data.to_batch(small)
    sides = {name: partial(_once, data, each) for name, each in (("small", small), ("large", large))}
    fast, slow = turns(sides, repeats).values()
    return [f"`{text}`", spread([1000 / rate for rate in fast], ".0f"), ratio(fast, slow)]


def _once(data: EventDataModule, event: ak.Array) -> int:
    return len(data.to_batch(event))


def _event(hits: int) -> ak.Array:
    rng = np.random.default_rng(0)
    columns = {
        "t": rng.random(hits),
        "sensor": rng.integers(0, hits // 10 + 1, hits),
        "id": rng.permutation(hits),
    }
    return ak.Array({name: ak.unflatten(values, [hits]) for name, values in columns.items()})
