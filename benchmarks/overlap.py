"""How much of its rate a training loop keeps while the loader works beside it."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from benchmarks import jets
from benchmarks.timing import CORES, cores, rates, table
from jaggraph.models import EventModel

_BLOCK = 32  # batches that a process hands over at once


class _InWorker(IterableDataset[Any]):
    """The loader in another process. In `blocks`, it sends the tensors of many batches as one."""

    def __init__(self, paths: list[Path], settings: dict[str, Any], blocks: bool) -> None:
        self.paths, self.settings, self.blocks = paths, settings, blocks

    def __iter__(self) -> Iterator[Any]:
        batches = iter(jets.module(self.paths, **self.settings).train_dataloader())
        while self.blocks and (some := [batch.to_dict() for batch in islice(batches, _BLOCK)]):
            words = [tensor.flatten().view(torch.int32) for each in some for tensor in each.values()]
            layout = [
                {name: (t.numpy().dtype.str, tuple(t.shape)) for name, t in each.items()} for each in some
            ]
            yield torch.cat(words), layout
        yield from batches


def _unpacked(blocks: Iterable[Any]) -> Iterator[dict[str, torch.Tensor]]:
    for words, layout in blocks:
        rest = words.numpy()
        for each in layout:
            batch = {}
            for name, (dtype, shape) in each.items():
                size = torch.Size(shape).numel() * int(dtype[2:]) // 4
                batch[name], rest = torch.from_numpy(rest[:size].view(dtype).reshape(shape)), rest[size:]
            yield batch


def run(folder: Path, repeats: int) -> None:
    paths, rows = jets.files(folder, 8), []
    with cores(min(2, len(CORES))):
        for name, settings, milliseconds in (
            ("graphs", {}, 4),
            ("graphs", {}, 8),
            ("k=16", {"edges": {"k": 16}}, 8),
        ):
            rows.append([name, *_compare(paths, settings, _launch_bound(milliseconds), repeats)])
    header = ["Batches", "Step", "Threads", "A process, by batch", "A process, by shared block"]
    table("Beside a launch-bound step", header, rows)
    if torch.cuda.is_available():
        with cores(len(CORES)):
            share = training_share(paths, torch.device("cuda"), repeats)
        table("EdgeConv", ["Card", "Share of preloaded"], [[torch.cuda.get_device_name(), f"{share:.2f}"]])


def _compare(
    paths: list[Path], settings: dict[str, Any], step: Callable[[Any], Any], repeats: int
) -> list[str]:
    def process(blocks: bool) -> Any:
        return DataLoader(_InWorker(paths, settings, blocks), batch_size=None, num_workers=1)

    data = jets.module(paths, **settings)
    sources = {
        "preloaded": lambda: [None] * 600,
        "threads": data.train_dataloader,
        "batches": lambda: process(False),
        "blocks": lambda: _unpacked(process(True)),
    }
    found = rates({key: partial(_train, each, step) for key, each in sources.items()}, repeats)
    preloaded = found.pop("preloaded")
    return [f"{1000 / preloaded:.1f} ms", *(f"{rate / preloaded:.2f}" for rate in found.values())]


def _launch_bound(milliseconds: float) -> Callable[[Any], None]:
    """A step of tiny operations, each of which gives up the GIL and takes it back, as kernel launches do."""
    tiny = torch.ones(8)

    def step(count: int, batch: Any) -> None:
        for _ in range(count):
            torch.add(tiny, tiny)

    def seconds() -> float:
        start = time.perf_counter()
        step(100_000, None)
        return time.perf_counter() - start

    return partial(step, round(100 * milliseconds / statistics.median(seconds() for _ in range(15))))


def _train(batches: Callable[[], Iterable[Any]], step: Callable[[Any], Any]) -> int:
    """The steps of a whole epoch, whose time includes the wait for the first batch."""
    return len([step(batch) for batch in batches()])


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
