"""The time that `to_batch` takes for a few jets, beside `to_graphs`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import awkward as ak
import pyarrow.parquet as pq
import torch

from benchmarks import jets
from benchmarks.timing import ratio, spread, table, turns
from jaggraph import to_graphs

_CASES = [(1, None, False), (1, 16, False), (1, 16, True), (64, 16, False)]  # jets, k, option types


def run(folder: Path, repeats: int) -> None:
    paths = jets.files(folder, 1, 1000)
    header = ["Jets", "k", "Option types", "to_batch, ms", "to_graphs, ms", "Times as fast"]
    table("Serving", header, (_row(paths, repeats, *case) for case in _CASES))


def _row(paths: list[Path], repeats: int, size: int, k: int | None, optional: bool) -> list[str]:
    data, events = jets.module(paths, edges=k and {"k": k}), ak.from_arrow(pq.read_table(paths[0]))
    if optional:
        events = ak.Array({name: ak.mask(events[name], events.label >= 0) for name in events.fields})
    requests = [events[start : start + size] for start in range(200)]
    ordinary = partial(to_graphs, **{key: data.hparams[key] for key in ("nodes", "event", "define", "edges")})
    torch.testing.assert_close(
        data.to_batch(requests[7]).to_dict(), ordinary(requests[7]).to_dict(), rtol=0, atol=0
    )
    sides = {
        "to_batch": partial(_serve, data.to_batch, requests),
        "to_graphs": partial(_serve, ordinary, requests[:10]),
    }
    fast, slow = turns(sides, repeats).values()
    times = [spread([1000 / rate for rate in rates]) for rates in (fast, slow)]
    return [str(size), str(k or "none"), "yes" if optional else "no", *times, ratio(fast, slow)]


def _serve(function: Callable[[Any], Any], requests: list[Any]) -> int:
    for events in requests:
        function(events)
    return len(requests)
