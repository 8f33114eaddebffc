"""How much of its rate a training loop keeps while the loader works beside it."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from resource import RUSAGE_THREAD, getrusage
from typing import Any

import torch

from benchmarks import jets, shapes
from benchmarks.timing import CORES, cores, rates, scaled, spread, table
from jaggraph.models import EventModel

_MILLISECONDS = 5
_MOST_STEPS = 780

Step = Callable[[Any], None]


def run(folder: Path, repeats: int) -> None:
    paths = jets.files(folder, rows=scaled(100_000))
    with cores(2), tempfile.TemporaryDirectory(dir=folder) as cache:
        jets.fill(paths, cache)
        loaders = {
            "Seven features": lambda: jets.module(paths).train_dataloader(),
            "Seven features, from the cache": lambda: jets.module(paths, cache=cache).train_dataloader(),
            "Five lists": shapes.lists(folder).loader,
        }
        _compare(loaders, repeats)
    if torch.cuda.is_available():
        with cores(len(CORES)):
            share = training_share(paths, torch.device("cuda"), repeats)
        table("EdgeConv", ["Card", "Share of preloaded"], [[torch.cuda.get_device_name(), f"{share:.2f}"]])


def _compare(loaders: dict[str, Callable[[], Iterable[Any]]], repeats: int) -> None:
    """Each epoch is held against the step with no loader, just before it and just after."""
    step = _launch_bound()
    alone = [_train(partial(range, scaled(100) + 1), step)[1]]
    found: dict[str, list[tuple[float, float, float]]] = {name: [] for name in loaders}
    for _ in range(repeats):
        for name, loader in loaders.items():
            whole, steady, waits = _train(loader, step)
            alone.append(_train(partial(range, scaled(100) + 1), step)[1])
            around = statistics.mean(alone[-2:])
            found[name].append((around / whole, around / steady, waits))
    table(
        f"Rate kept by a launch-bound step of {spread([1000 * each for each in alone], '.1f')} ms, two cores",
        ["Loader", "Whole epoch", "After the first batch", "The loop's waits per step"],
        ([name, *map(spread, zip(*each, strict=True))] for name, each in found.items()),
    )


def _launch_bound() -> Step:
    """A step of tiny operations, each of which gives up the GIL and takes it back, as kernel launches do."""
    tiny = torch.ones(8)

    def step(count: int, batch: Any) -> None:
        for _ in range(count):
            torch.add(tiny, tiny)

    def seconds() -> float:
        start = time.perf_counter()
        step(100_000, None)
        return time.perf_counter() - start

    return partial(step, round(100 * _MILLISECONDS / statistics.median(seconds() for _ in range(9))))


def _train(batches: Callable[[], Iterable[Any]], step: Step) -> tuple[float, float, float]:
    """Seconds per step with and without the wait for the first batch, and how often a step had to sleep."""
    start = time.perf_counter()
    rest = islice(batches(), _MOST_STEPS)
    step(next(rest))
    first, waits = time.perf_counter(), getrusage(RUSAGE_THREAD).ru_nvcsw
    steps = len([step(batch) for batch in rest])
    end, waits = time.perf_counter(), getrusage(RUSAGE_THREAD).ru_nvcsw - waits
    return (end - start) / (steps + 1), (end - first) / steps, waits / steps


def training_share(paths: list[Path], device: torch.device, repeats: int) -> float:
    """The EdgeConv example's rate from Parquet, against its rate on batches that are on the device."""
    data = jets.module(paths, edges={"k": 16})
    model = EventModel.for_data(data, "edgeconv", outputs=len(paths)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def moved() -> Iterator[Any]:
        return (data.transfer_batch_to_device(batch, device, 0) for batch in data.train_dataloader())

    def train(batches: Callable[[], Iterable[Any]]) -> int:
        steps = 0
        for batch in batches():
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(batch), batch.y)).backward()
            optimizer.step()
            steps += 1
        assert loss.isfinite()  # which also waits for the device
        return steps

    held = list(islice(moved(), 200))
    found = rates({"held": partial(train, lambda: held), "read": partial(train, moved)}, repeats)
    return found["read"] / found["held"]
