"""Sliding windows over one long sequence, against building the same windows with NumPy indices."""

from functools import partial
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import torch

from benchmarks.processes import peak
from benchmarks.timing import cores, ratio, scaled, table, turns
from jaggraph import EventDataModule, to_padded

_STEPS = 1_000_000
_BATCH = 512
_SHAPES = [(16, 1), (64, 1), (256, 1), (256, 64)]  # the length and the stride


def run(folder: Path, repeats: int) -> None:
    values = np.random.default_rng(0).standard_normal(max(scaled(_STEPS), 2000), np.float32)
    path = folder / "sequence.parquet"
    ak.to_parquet(ak.Array({"a": ak.unflatten(values, len(values))}), path)

    header = ["Length", "Stride", "`to_padded`", "A shuffled epoch from Parquet"]
    rows = (_times(values, path, length, stride, repeats) for length, stride in _SHAPES)
    table("Windows: the time, as a multiple of NumPy's", header, rows)

    with cores(2):
        header = ["`shuffle_buffer`", "MiB of windows in the buffer", "MiB of all windows", "Peak MiB"]
        table("Windows of 256 steps: memory", header, (_memory(path, size) for size in (10_000, 100_000)))


def _settings(length: int, stride: int) -> dict[str, Any]:
    return {"nodes": {"x": "w"}, "define": {"w": f"windows(a, {length}, {stride})"}, "explode": "w"}


def _module(path: Path, length: int, stride: int, **more: Any) -> EventDataModule:
    return EventDataModule(
        path, **_settings(length, stride), pad=True, batch_size=_BATCH, num_workers=0, **more
    )


def _count(data: EventDataModule) -> int:
    return sum(len(batch["x"]) for batch in data.train_dataloader())


def _times(values: Any, path: Path, length: int, stride: int, repeats: int) -> list[str]:
    events = ak.from_parquet(path)
    starts, steps = np.arange(0, len(values) - length + 1, stride), np.arange(length)
    data = _module(path, length, stride)

    def ours() -> Any:
        return to_padded(events, **_settings(length, stride))["x"].numpy()

    def by_index() -> Any:
        return values[starts[:, None] + steps]

    def epoch_by_index() -> int:
        """The sequence is in memory already."""
        shuffled = np.random.default_rng(0).permutation(starts)
        batches = np.split(shuffled, range(_BATCH, len(shuffled), _BATCH))
        return sum(len(torch.from_numpy(values[batch[:, None] + steps])) for batch in batches)

    assert np.array_equal(ours(), by_index()) and _count(data) == epoch_by_index()
    sides = {
        "to_padded": lambda: len(ours()),
        "NumPy": lambda: len(by_index()),
        "epoch": partial(_count, data),
        "NumPy's epoch": epoch_by_index,
    }
    rates = turns(sides, repeats)
    ratios = [ratio(rates["NumPy"], rates["to_padded"]), ratio(rates["NumPy's epoch"], rates["epoch"])]
    return [str(length), str(stride), *ratios]


def _epoch(path: Path, length: int, stride: int, buffer: int) -> int:
    return _count(_module(path, length, stride, shuffle_buffer=buffer))


def _memory(path: Path, buffer: int) -> list[str]:
    warm_up = partial(_epoch, path, 2, 1000, 10)
    count, mebibytes = peak(partial(_epoch, path, 256, 1, buffer), warm_up)
    window_bytes = 256 * 4
    return [f"{n:,}" for n in (buffer, buffer * window_bytes >> 20, count * window_bytes >> 20, mebibytes)]
