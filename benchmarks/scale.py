"""Growth with the data, and the waits before the first batch."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import jets
from benchmarks.timing import rates, table
from jaggraph._order.index import Index
from jaggraph._order.lanes import cut_lanes
from jaggraph._order.plans import Pace, PassPlan


def run(folder: Path, repeats: int) -> None:
    many, fitting = jets.files(folder, 40), jets.files(folder, 4, 25_000)
    kept = jets.module(fitting)
    found = rates(
        {
            "small": lambda: jets.epoch(jets.module(many[:4])),
            "large": lambda: jets.epoch(jets.module(many)),
            "first": lambda: jets.epoch(jets.module(fitting)),
            "later": partial(jets.epoch, kept),
            "plan": _plan,
        },
        repeats,
    )
    thousand = jets.files(folder, 1000, 1000)[0].parent
    first = statistics.median(_first_batch(thousand) for _ in range(3))
    with tempfile.TemporaryDirectory() as empty:
        cold, warm = (_first_batch(fitting[0].parent, "knn", NUMBA_CACHE_DIR=empty) for _ in range(2))
    rows = [
        ["Time for 4,000,000 events, against 400,000", f"{10 * found['small'] / found['large']:.1f}x"],
        ["Later epochs of 100,000 events, against the first", f"{found['later'] / found['first']:.1f}x"],
        ["First batch from 1,000 files, after import", f"{first:.2f} s"],
        ["Compiling, in the first run ever (graphs with k=16 and sort_by)", f"{cold - warm:.1f} s"],
        ["One rank's plan for 10^9 events, 100,000 row groups, 512 ranks", f"{1 / found['plan']:.3f} s"],
    ]
    table("Scale", ["Measure", "Result"], rows)


def _plan() -> int:
    """Everything that a rank works out for an epoch. No rank needs another's plan."""
    numbers = np.arange(100_000)
    lanes = cut_lanes(Index.of_events(np.full(len(numbers), 10_000)), [numbers // 10, numbers // 10_000], 512)
    for lane in lanes:
        lane.shuffled(np.random.default_rng(0))
    plan = PassPlan([lane.units for lane in lanes], Pace(512, 100_000, 300, 512), 0, True)
    assert sum(len(bounds) - 1 for _, bounds, _ in plan.portions(0)) == 10**9 // 512 // 512
    return 1


def _first_batch(folder: Path, *flags: str, **environment: str) -> float:
    command = [sys.executable, "-m", "benchmarks.scale", str(folder), *flags]
    return float(subprocess.check_output(command, env=os.environ | environment))


if __name__ == "__main__":
    start = time.perf_counter()
    more = {"edges": {"k": 16}, "nodes": {"sort_by": "-pt"}} if "knn" in sys.argv[2:] else {}
    batches = iter(jets.module([Path(sys.argv[1])], **more).train_dataloader())
    next(batches)
    print(time.perf_counter() - start)
    batches.close()
