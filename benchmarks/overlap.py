"""How much of its rate a training loop keeps while the loader works beside it."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from benchmarks import jets
from benchmarks.timing import CORES, cores, rates, table


class _InWorker(IterableDataset[Any]):
    def __init__(self, paths: list[Path], settings: dict[str, Any]) -> None:
        self.paths, self.settings = paths, settings

    def __iter__(self) -> Iterator[Any]:
        return iter(jets.module(self.paths, **self.settings).train_dataloader())


def run(folder: Path, repeats: int) -> None:
    paths, rows = jets.files(folder, 8), []
    with cores(min(2, len(CORES))):
        for name, settings, milliseconds in (
            ("graphs", {}, 4),
            ("graphs", {}, 8),
            ("k=16", {"edges": {"k": 16}}, 8),
        ):
            data, step = jets.module(paths, **settings), _launch_bound(milliseconds)
            sources = {
                "preloaded": [data.preview()] * 400,
                "threads": data.train_dataloader(),
                "process": DataLoader(_InWorker(paths, settings), batch_size=None, num_workers=1),
                "none": jets.module(paths, num_workers=0, **settings).train_dataloader(),
            }
            found = rates({key: partial(_train, each, step) for key, each in sources.items()}, repeats)
            preloaded = found.pop("preloaded")
            rows.append(
                [name, f"{1000 / preloaded:.1f} ms", *(f"{rate / preloaded:.2f}" for rate in found.values())]
            )
    table(
        "Beside a launch-bound step",
        ["Batches", "Step", "Threads", "A DataLoader process", "num_workers=0"],
        rows,
    )


def _launch_bound(milliseconds: float) -> Callable[[Any], None]:
    """A step of tiny operations, each of which gives up the GIL and takes it back, as kernel launches do."""
    tiny = torch.ones(8)

    def step(count: int, batch: Any) -> None:
        for _ in range(count):
            torch.add(tiny, tiny)

    start = time.perf_counter()
    step(200_000, None)
    return partial(step, round(200 * milliseconds / (time.perf_counter() - start)))


def _train(batches: Iterable[Any], step: Callable[[Any], None]) -> int:
    """The steps of a whole epoch, whose time includes the wait for the first batch."""
    return sum(step(batch) is None for batch in batches)
