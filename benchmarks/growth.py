"""Costs that must grow no faster than the data. Each is taken at one size, and at ten times that size."""

import logging
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import lightning
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.processes import peak
from benchmarks.timing import ratio, scaled, table, turns
from jaggraph import EventDataModule, Join, PredictionWriter, Source

_PAIRS = 6
_MOST_EPOCHS = 3  # of the large pairs, which take most of the suite's time
_GROUP_ROWS = 10_000
_TABLE_ROWS = 500_000


def run(folder: Path, repeats: int) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)  # Each Trainer would print its devices.
    header = ["Measure", "Small", "Ten times the size", "Ratio", "Ratio to expect"]
    table("Growth", header, _rows(folder / "growth", repeats))


def _rows(folder: Path, repeats: int) -> Iterator[list[str]]:
    rows = scaled(100_000)
    small, large = (partial(_epoch_of_pairs, _pairs(folder, size)) for size in (rows, 10 * rows))
    times = _times(small, large, min(repeats, _MOST_EPOCHS))
    yield [f"First epoch of {_PAIRS} pairs of files with {rows:,} rows (s)", *times]

    count = scaled(5)
    truth = _write(folder / f"truth_{scaled(_TABLE_ROWS)}.parquet", _truth(scaled(_TABLE_ROWS)))
    files = [file / "events.parquet" for file in _folders(folder, 10 * count)]
    warm_up = partial(_epoch, files[0], "id")
    few, many = (peak(partial(_epoch_of_sources, some, truth), warm_up)[1] for some in (files[:count], files))
    title = f"Peak memory of {count} Sources that join one table of {scaled(_TABLE_ROWS):,} rows (MiB)"
    yield [title, f"{few:,}", f"{many:,}", f"{many / max(few, 1):.2f}", "1"]

    count = scaled(30)
    small, large = (partial(_start_writer, _folders(folder, size)) for size in (count, 10 * count))
    yield [f"Start of PredictionWriter with {{stem}} on {count} folders (s)", *_times(small, large, repeats)]


def _times(small: Callable[[], int], large: Callable[[], int], repeats: int) -> list[str]:
    small()  # which loads the kernels
    rates = turns({"small": small, "large": large}, repeats)
    seconds = [f"{1 / statistics.median(side):.2f}" for side in rates.values()]
    return [*seconds, ratio(rates["small"], rates["large"]), "10"]


def _epoch_of_pairs(folder: Path) -> int:
    source = Source(folder / "events", join={"truth": Join(folder / "truth", ["file()", "id"])})
    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, JAGGRAPH_CACHE=empty):
        return _epoch(source, "truth.y")


def _epoch_of_sources(files: list[Path], truth: Path) -> int:
    sources = [Source(file, join={"truth": Join(truth, "id")}) for file in files]
    return _epoch(sources, "truth.y")


def _epoch(train: Any, column: str) -> int:
    data = EventDataModule(train=train, event={"y": column}, batch_size=4096, num_workers=0)
    for _ in data.train_dataloader():
        pass
    return 1


class _Started(Exception):
    """Ends a run at its first batch."""


class _Model(lightning.LightningModule):
    def predict_step(self, batch: Any) -> None:
        raise _Started


def _start_writer(folders: list[Path]) -> int:
    data = EventDataModule(predict=folders, event={"y": "id"}, num_workers=0)
    with tempfile.TemporaryDirectory() as output:
        writer = PredictionWriter(f"{output}/{{stem}}.parquet")
        trainer = lightning.Trainer(
            accelerator="cpu", callbacks=[writer], logger=False, enable_progress_bar=False
        )
        try:
            trainer.predict(_Model(), data, return_predictions=False)
        except _Started:
            return 1
    raise AssertionError("no batch came")


def _pairs(parent: Path, rows: int) -> Path:
    folder = parent / f"pairs_{rows}"
    for number in range(_PAIRS):
        _write(folder / f"events/{number}.parquet", {"id": np.arange(rows)})
        _write(folder / f"truth/{number}.parquet", _truth(rows))
    return folder


def _folders(parent: Path, count: int) -> list[Path]:
    """That many folders, each with one small file."""
    ids = np.arange(min(100, scaled(_TABLE_ROWS)))
    return [_write(parent / f"runs/{number}/events.parquet", {"id": ids}).parent for number in range(count)]


def _truth(rows: int) -> dict[str, Any]:
    """A table in another order than its events."""
    ids = np.random.default_rng(0).permutation(rows)
    return {"id": ids, "y": ids / rows}


def _write(path: Path, columns: dict[str, Any]) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, row_group_size=scaled(_GROUP_ROWS))
    return path
