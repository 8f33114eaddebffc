"""Epochs with and without the cache, as shares of pyarrow's rate at decoding the same columns."""

import gc
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import jets, limit, rivals
from benchmarks.timing import CORES, cores, ratio, scaled, table, turns, typical

_KNN = {"edges": {"k": 16}}


def run(folder: Path, repeats: int) -> None:
    for group in (scaled(100_000), scaled(10_000)):
        paths = jets.files(folder, rows=scaled(100_000), group=group)
        with tempfile.TemporaryDirectory(dir=folder) as caches:
            _compare(f"Throughput on row groups of {group:,}", paths, Path(caches), repeats)


def _compare(title: str, paths: list[Path], caches: Path, repeats: int) -> None:
    """Every epoch is the first of a new data module, on four times the events that its buffer holds."""

    def epoch(count: int = 1, **more: Any) -> int:
        with cores(count):
            return jets.epoch(jets.module(paths, **more))

    def tidy() -> None:
        shutil.rmtree(caches / "empty", ignore_errors=True)
        gc.collect()

    _check(paths, caches)
    name, decode = limit.best(paths)
    sides = {
        "before": decode,
        "Graphs": epoch,
        "Filling the cache": lambda: epoch(cache=str(caches / "empty")),
        "Padded to 128": lambda: epoch(pad=jets.PAD),
        "Graphs from the cache": lambda: epoch(cache=str(caches / "graphs")),
        "after": decode,
        "k=16 from the cache": lambda: epoch(cache=str(caches / "knn"), **_KNN),
        "Graphs with k=16": lambda: epoch(**_KNN),
    }
    pairs = {"Filling the cache": "Graphs"}
    if len(CORES) > 1:
        sides["k=16 on two cores"] = lambda: epoch(2, **_KNN)
        pairs["k=16 on two cores"] = "Graphs with k=16"
    found = turns(sides, repeats, tidy)
    # Every share depends on the limit, so each turn times it twice.
    both = zip(found.pop("before"), found.pop("after"), strict=True)
    found = {name: [statistics.harmonic_mean(each) for each in both]} | found
    table(
        title,
        ["Work", "Events/s", "Against", "Ratio"],
        (
            [side, typical(each), pairs.get(side, "iter_batches"), ratio(each, found[pairs.get(side, name)])]
            for side, each in found.items()
        ),
    )


def _check(paths: list[Path], caches: Path) -> None:
    """Holds the tensors to a loop over rows, and fills the caches, whose batches must be the same."""
    plain = next(rivals.row_loop(paths[0], jets.BATCH, shuffle=False))
    graphs = jets.module(paths, shuffle_buffer=0).preview()
    padded = jets.module(paths, shuffle_buffer=0, pad=jets.PAD).preview()
    for name in ("x", "pos", "y", "ptr"):
        torch.testing.assert_close(graphs[name], plain[name], atol=1e-5, rtol=1e-5)
    leading = torch.arange(len(graphs.x)) - graphs.ptr[graphs.batch] < jets.PAD["length"]
    torch.testing.assert_close(padded["x"].transpose(1, 2)[padded["mask"]], graphs.x[leading])
    for name, more in (("graphs", {}), ("knn", _KNN)):
        jets.fill(paths, caches / name, **more)
        cached, read = (
            jets.module(paths, **more, **each).preview() for each in ({"cache": str(caches / name)}, {})
        )
        torch.testing.assert_close(cached.to_dict(), read.to_dict(), atol=0, rtol=0)
