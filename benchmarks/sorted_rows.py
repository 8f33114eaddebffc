"""An epoch of one large row group that is sorted by class, against the same jets shuffled.

It uses only public names, so it can time the shuffled file with another copy of jaggraph.
"""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import jets
from benchmarks.processes import peak
from benchmarks.timing import cores, ratio, scaled, spread, table, turns, typical


def run(folder: Path, repeats: int) -> None:
    paths = {order: _file(folder, order) for order in ("shuffled", "sorted")}
    for path in paths.values():
        _first_batch(path)  # compiles the kernels, and fills the index
    rates = turns({order: partial(_epoch, path) for order, path in paths.items()}, repeats)
    waits = {order: [_first_batch(path) for _ in range(repeats)] for order, path in paths.items()}
    with cores(2):
        runs = [[peak(partial(_epoch, path))[1] for path in paths.values()] for _ in range(repeats)]
    peaks = dict(zip(paths, zip(*runs, strict=True), strict=True))
    table(
        f"One row group of {scaled(1_000_000):,} jets",
        ["Rows", "Events a second", "Share", "First batch (s)", "Peak on two cores (MiB)", "Ratio"],
        (
            [
                order,
                typical(rates[order]),
                ratio(rates[order], rates["shuffled"]),
                spread(waits[order], ".1f"),
                spread(peaks[order], ".0f"),
                ratio(peaks[order], peaks["shuffled"]),
            ]
            for order in paths
        ),
    )


def _epoch(path: Path) -> int:
    return jets.epoch(jets.module([path]))


def _first_batch(path: Path) -> float:
    start = time.perf_counter()
    jets.module([path]).preview()
    return time.perf_counter() - start


def _file(folder: Path, order: str) -> Path:
    rows = scaled(1_000_000)

    def columns() -> dict[str, Any]:
        label = 2 * np.arange(rows) // rows
        if order == "shuffled":
            label = np.random.default_rng(0).permutation(label)
        return jets.columns(0, rows, "lists") | {"label": label}

    return jets.stored(folder / f"{order}_{rows}.parquet", columns, rows)
