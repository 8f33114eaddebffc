"""What each kernel of our own gains: the epoch with it, against the same epoch with awkward or NumPy."""

from collections.abc import Callable, Iterator, Sequence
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


def _taken(self: Pool, selections: Sequence[Any]) -> list[Flat]:
    """Joins the window's arrays once, and then indexes them for each batch."""
    if not hasattr(self, "joined"):
        flats = self._ranges
        event = {k: np.concatenate([flat.event[k][a:b] for flat, a, b in flats]) for k in flats[0][0].event}
        own = [(flat.nodes["nodes"], a, b) for flat, a, b in flats]
        counts = np.concatenate([np.diff(each.offsets[a : b + 1]) for each, a, b in own])
        arrays = {
            k: np.concatenate([each.arrays[k][each.offsets[a] : each.offsets[b]] for each, a, b in own])
            for k in own[0][0].arrays
        }
        self.joined = event, counts, {k: ak.unflatten(array, counts) for k, array in arrays.items()}
    event, counts, arrays = self.joined
    return [
        Flat(
            {k: array[at] for k, array in event.items()},
            {
                "nodes": Ragged(
                    offsets_of(counts[at]), {k: ak.flatten(a[at]).to_numpy() for k, a in arrays.items()}
                )
            },
            {},
        )
        for at in selections
    ]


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
