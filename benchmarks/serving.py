"""The time that `to_batch` takes for a few jets, beside `to_graphs`, which binds the recipe on every call."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import awkward as ak
import torch

from benchmarks import jets
from benchmarks.timing import rates, table
from jaggraph import to_graphs

_CASES = [
    ("lists", 1, None),
    ("lists", 1, 16),
    ("nullable", 1, 16),
    ("structs", 1, 16),
    ("lists", 64, 16),
]


def run(folder: Path, repeats: int) -> None:
    rows = []
    for layout, size, k in _CASES:
        paths = jets.files(folder, 1, 10_000, layout)
        data, events = jets.module(paths, edges=k and {"k": k}), ak.from_parquet(paths[0])
        requests = [events[start : start + size] for start in range(100)]
        settings = {name: data.hparams[name] for name in ("nodes", "event", "define", "edges")}
        ordinary = partial(to_graphs, **settings)
        torch.testing.assert_close(
            data.to_batch(requests[7]).to_dict(), ordinary(requests[7]).to_dict(), rtol=0, atol=0
        )
        sides = {
            "to_batch": partial(_serve, data.to_batch, requests),
            "to_graphs": partial(_serve, ordinary, requests[:5]),
        }
        fast, slow = rates(sides, repeats).values()
        times = [f"{1000 / fast:.2f}", f"{1000 / slow:.1f}", f"{fast / slow:.0f}"]
        rows.append([layout, str(size), str(k or "none"), *times])
    table("Serving", ["Stored as", "Jets", "k", "to_batch, ms", "to_graphs, ms", "Ratio"], rows)


def _serve(function: Callable[[Any], Any], requests: list[Any]) -> int:
    for events in requests:
        function(events)
    return len(requests)
