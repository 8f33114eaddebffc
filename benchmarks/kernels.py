"""What each kernel of our own gains: the epoch with it, against the same epoch with awkward or NumPy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import awkward as ak
import numpy as np
import torch
from jaggraph._sources.column import Column, Level, offsets_of

from benchmarks import jets
from benchmarks.timing import ratio, scaled, table, turns
from jaggraph._collate.pool import Pool
from jaggraph._expressions import broadcasting, elementwise, lists
from jaggraph._prepare import fusing, nodes
from jaggraph._prepare.flat import Flat, Ragged


def _masked(self: lists.Filter, column: Column) -> Column:
    return lists.from_awkward(lists.as_awkward(column)[self._keep])


def _repeated(column: Column, counts: Any, most: int | None = None) -> Column:
    if not column.values.ndim or not len(counts):
        return lists.repeated(column, counts)
    like = lists.as_awkward(Column(np.empty(counts.sum(), bool), None, (Level(offsets_of(counts)),)))
    return lists.from_awkward(ak.broadcast_arrays(lists.as_awkward(column), like)[0]).below()


def _taken(self: Pool, selections: Sequence[Any]) -> list[Flat]:
    """Joins the window's arrays once, and then indexes them for each batch."""
    if not hasattr(self, "joined"):
        flats = self._chunks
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


_UNFUSED = patch.object(fusing, "float32_loop", lambda name: None)
# Each has the settings of the epoch, what both sides change, and what replaces the kernel.
_CASES: dict[str, tuple[dict[str, Any], list[Any], list[Any]]] = {
    "Arithmetic inside the kernel that writes a matrix": ({}, [], [_UNFUSED]),
    "hypot": ({}, [_UNFUSED], [patch.dict(elementwise._SPECIAL, hypot=np.hypot)]),
    "The mask of a cut": ({"cut": "jet_pt > 550"}, [], [patch.object(lists.Filter, "__call__", _masked)]),
    "Broadcasting": ({}, [], [patch.object(each, "repeated", _repeated) for each in (nodes, broadcasting)]),
    "The shuffle's copy": ({}, [], [patch.object(Pool, "take", _taken)]),
}


def run(folder: Path, repeats: int) -> None:
    paths = jets.files(folder, 2, scaled(100_000))
    table("Our own kernels", ["Kernel", "The epoch's rate with it, against without"], _rows(paths, repeats))


def _rows(paths: list[Path], repeats: int) -> Iterator[list[str]]:
    def patched(patches: list[Any], settings: dict[str, Any], work: Callable[[Any], Any]) -> Any:
        with ExitStack() as stack:
            for each in patches:
                stack.enter_context(each)
            return work(jets.module(paths, shuffle_buffer=scaled(50_000), **settings))

    for name, (settings, both, without) in _CASES.items():
        sides = {"with": both, "without": both + without}
        first = [patched(each, settings, lambda data: data.preview().to_dict()) for each in sides.values()]
        torch.testing.assert_close(*first)
        found = turns(
            {side: partial(patched, each, settings, jets.epoch) for side, each in sides.items()}, repeats
        )
        yield [name, ratio(found["with"], found["without"])]
