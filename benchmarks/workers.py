"""An epoch with two workers against one with none, on two cores, when the loop does nothing with a batch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import explode, jets, shapes
from benchmarks.timing import cores, ratio, scaled, table, turns


def run(folder: Path, repeats: int) -> None:
    paths = jets.files(folder, rows=scaled(100_000))

    def of_jets(**more: Any) -> Any:
        return jets.module(paths, **more).train_dataloader()

    loaders = {
        "Five lists": shapes.lists(folder).loader,
        "Padded HDF5": shapes.padded(folder).loader,
        "JetClass's 17 features": shapes.jetclass(folder).loader,
        "Seven features": of_jets,
        "Seven features, k=16": partial(of_jets, edges={"k": 16}),
        "explode": partial(explode.loader, explode.files(folder)),
    }
    with cores(2):
        rows = ([name, _gain(loader, repeats)] for name, loader in loaders.items())
        table("Two workers against none", ["Work", "Ratio"], rows)


def _gain(loader: Callable[..., Any], repeats: int) -> str:
    def epoch(workers: int) -> int:
        return sum(1 for _ in loader(num_workers=workers))

    next(iter(loader(num_workers=0)))  # which makes the index and loads the kernels
    found = turns({"two": partial(epoch, 2), "none": partial(epoch, 0)}, repeats)
    return ratio(found["two"], found["none"])
