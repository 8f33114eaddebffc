"""What each kernel of our own gains: the epoch with it, against the same epoch with awkward or NumPy."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import awkward as ak
import numpy as np
import torch

from benchmarks import jets
from benchmarks.timing import ratio, scaled, table, turns
from jaggraph._offsets import offsets_of
from jaggraph._prepare import floats
from jaggraph._prepare.flat import Flat, Pool, Ragged


def _taken(self: Pool, events: Any) -> Flat:
    """Joins the window's arrays once, and then indexes them for each batch."""
    if not hasattr(self, "joined"):
        event = {name: self.values(name) for name in self._flats[0].event}
        nodes = [flat.nodes["nodes"] for flat in self._flats]
        counts = self.sizes(["nodes"])
        arrays = {name: np.concatenate([each.arrays[name] for each in nodes]) for name in nodes[0].arrays}
        self.joined = event, counts, {name: ak.unflatten(array, counts) for name, array in arrays.items()}
    event, counts, arrays = self.joined
    taken = {name: ak.flatten(lists[events]).to_numpy() for name, lists in arrays.items()}
    nodes = Ragged(offsets_of(counts[events]), taken)
    return Flat({name: array[events] for name, array in event.items()}, {"nodes": nodes}, {})


def _written(arrays: list[Any], out: Any) -> bool:
    return bool(np.isfinite(np.concatenate(arrays, axis=1, out=out)).all())


# What replaces each kernel
_CASES = {
    "The shuffle's copy": patch.object(Pool, "take", _taken),
    "Laying columns side by side": patch.object(floats, "write_columns", _written),
}


def run(folder: Path, repeats: int) -> None:
    paths = jets.files(folder, 2, scaled(100_000))
    table("Our own kernels", ["Kernel", "The epoch's rate with it, against without"], _rows(paths, repeats))


def _rows(paths: list[Path], repeats: int) -> Iterator[list[str]]:
    def patched(context: Any, work: Callable[[Any], Any]) -> Any:
        with context:
            return work(jets.module(paths, shuffle_buffer=scaled(50_000)))

    for name, without in _CASES.items():
        sides = {"with": nullcontext(), "without": without}
        torch.testing.assert_close(
            *(patched(each, lambda data: data.preview().to_dict()) for each in sides.values())
        )
        found = turns({side: partial(patched, each, jets.epoch) for side, each in sides.items()}, repeats)
        yield [name, ratio(found["with"], found["without"])]
