"""Growth with the data, the cost of small batches, and the waits before the first batch."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import jets
from benchmarks.timing import ratio, scaled, spread, table, turns
from jaggraph._order.lanes import EventIndex, cut_lanes
from jaggraph._order.plans import PassPlan
from jaggraph._order.settings import OrderSettings


def run(folder: Path, repeats: int) -> None:
    table("Scale", ["Measure", "Result"], _rows(folder, repeats))


def _rows(folder: Path, repeats: int) -> Iterator[list[str]]:
    def epoch(paths: list[Path], **more: Any) -> int:
        return jets.epoch(jets.module(paths, **more))

    few, many = (jets.files(folder, scaled(count), 1000) for count in (100, 1000))
    epoch(few)  # which leaves the kernels in Numba's cache
    waits = [_first_batch(many[0].parent) for _ in range(repeats)]
    yield [f"First batch from {len(many):,} files, in a new process, after import (s)", spread(waits)]

    sides = {"few": few, "many": many}
    found = turns(
        {name: partial(epoch, paths, shuffle_buffer=25_000) for name, paths in sides.items()}, repeats
    )
    yield [f"Rate on {len(many):,} files, against {len(few):,}", ratio(found["many"], found["few"])]

    paths = jets.files(folder, 1, scaled(100_000))
    found = turns({str(size): partial(epoch, paths, batch_size=size) for size in (jets.BATCH, 10)}, repeats)
    yield [f"Rate with batch_size=10, against {jets.BATCH}", ratio(found["10"], found[str(jets.BATCH)])]

    seconds = [1 / rate for rate in turns({"plan": _plan}, repeats)["plan"]]
    yield ["One rank's plan for 10^9 events, 100,000 row groups, 512 ranks (s)", spread(seconds, ".3f")]

    with tempfile.TemporaryDirectory() as empty:
        cold, warm = (_first_batch(few[0], "knn", NUMBA_CACHE_DIR=empty) for _ in range(2))
    yield ["Compiling, in the first run ever, for graphs with k=16 and sort_by (s)", f"{cold - warm:.1f}"]


def _plan() -> int:
    """Everything that a rank works out for an epoch. No rank needs another's plan."""
    numbers = np.arange(100_000)
    order = OrderSettings(world=512, batch_units=512, window_units=100_000)
    lanes = cut_lanes(
        EventIndex.of_events(np.full(len(numbers), 10_000)), [numbers // 10, numbers // 10_000], order
    )
    for lane in lanes:
        lane.shuffled(np.random.default_rng(0))
    plan = PassPlan([lane.units for lane in lanes], order, 300)
    assert sum(len(bounds) - 1 for _, bounds, _ in plan.portions(0)) == 10**9 // 512 // 512
    return 1


def _first_batch(source: Path, *flags: str, **environment: str) -> float:
    command = [sys.executable, "-m", "benchmarks.scale", str(source), *flags]
    return float(subprocess.check_output(command, env=os.environ | environment))


if __name__ == "__main__":
    start = time.perf_counter()
    more = {"edges": {"k": 16}, "nodes": {"sort_by": "-pt"}} if "knn" in sys.argv[2:] else {}
    batches = iter(jets.module([Path(sys.argv[1])], **more).train_dataloader())
    next(batches)
    print(time.perf_counter() - start)
    batches.close()
