"""Default epochs on wide data in many files, and `to_graphs`, each against what a user would write."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import torch
from torch_geometric.data import Batch

from benchmarks import shapes
from benchmarks.timing import ratio, scaled, table, turns
from jaggraph import to_graphs


def run(folder: Path, repeats: int) -> None:
    cases = [
        partial(shapes.lists, folder),
        partial(shapes.lists, folder, files=400, rows=1000),
        partial(shapes.lists, folder, files=8, rows=30_000, count=10, fields=12),
        partial(shapes.padded, folder),
        partial(shapes.padded, folder, rows=100_000, length=100, halves=4, small=2),
        partial(shapes.jetclass, folder),
        partial(shapes.jetclass, folder, files=8, rows=20_000, row_group=5000),
    ]
    table("Wide data", ["Work", "Against", "Ratio"], (_row(case(), repeats) for case in cases))
    table("to_graphs against plain awkward", ["Events", "Fields", "Mean nodes", "Ratio"], _arrays(repeats))


def _row(shape: shapes.Shape, repeats: int) -> list[str]:
    _check(shape)
    found = turns({"ours": partial(_epoch, shape.loader), "rival": partial(_epoch, shape.rival)}, repeats)
    return [shape.title, shape.rival_name, ratio(found["ours"], found["rival"])]


def _epoch(batches: Callable[[], Iterable[Any]]) -> int:
    for _ in batches():
        pass
    return 1


def _check(shape: shapes.Shape) -> None:
    """Both sides give the same features, if the rival gives any. This also makes the index."""
    ours = sum(_x(batch).sum(dtype=torch.float64) for batch in shape.loader())
    theirs = [x.sum(dtype=torch.float64) for x in shape.rival() if isinstance(x, torch.Tensor)]
    if theirs:
        torch.testing.assert_close(ours, sum(theirs))


def _x(batch: Any) -> torch.Tensor:
    return batch["x"] if isinstance(batch, dict) else batch.node_stores[0].x


def _arrays(repeats: int) -> Iterator[list[str]]:
    rng = np.random.default_rng(0)
    for rows, fields, mean in ((50_000, 20, 30), (50_000, 20, 5), (1000, 20, 30)):
        counts = rng.poisson(mean, scaled(rows))
        names = [f"v{number}" for number in range(fields)]
        columns = {name: ak.unflatten(rng.random(counts.sum(), np.float32), counts) for name in names}
        events = ak.Array(columns | {"label": counts % 2})
        ours = partial(to_graphs, events, {"x": names}, event={"y": "label"})
        plain = partial(_in_awkward, events, names)
        for name in ("x", "y", "ptr", "batch"):
            torch.testing.assert_close(ours()[name], plain()[name])
        found = turns({"ours": partial(_once, ours), "plain": partial(_once, plain)}, 3 * repeats)
        yield [f"{len(events):,}", str(fields), str(mean), ratio(found["ours"], found["plain"])]


def _once(work: Callable[[], Any]) -> int:
    work()
    return 1


def _in_awkward(events: ak.Array, names: list[str]) -> Any:
    counts = ak.to_numpy(ak.num(events[names[0]]))
    arrays = {
        "x": np.stack([ak.to_numpy(ak.flatten(events[name])) for name in names], axis=1),
        "y": ak.to_numpy(events.label).copy(),
        "ptr": np.append(0, counts.cumsum()),
        "batch": np.arange(len(counts)).repeat(counts),
    }
    return Batch(**{name: torch.from_numpy(array) for name, array in arrays.items()})
