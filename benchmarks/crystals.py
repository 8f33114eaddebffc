"""`periodic_graph` on a batch, against vesin and matscipy on each structure; and on ever larger cells.

The structures are `crystals/mptrj_1k.xyz` in the folder that `JAGGRAPH_TEST_DATA` names.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import torch
from matscipy.neighbours import neighbour_list
from vesin import NeighborList

from benchmarks.timing import fastest, ratio, scaled, spread, table, turns
from jaggraph import periodic_graph

_RADIUS = 6.0
_DENSITY = 0.07  # atoms in a cubic Å, as in those crystals


def run(folder: Path, repeats: int) -> None:
    header = ["Atoms in one cell", "ns for each edge", "Times as fast as vesin"]
    table("One large cell", header, (_large(scaled(atoms), repeats) for atoms in (1000, 10_000, 100_000)))
    if not (real := os.environ.get("JAGGRAPH_TEST_DATA")):
        print("\nJAGGRAPH_TEST_DATA is not set, so the real crystals are left out.")
        return
    frames = ase.io.read(Path(real, "crystals/mptrj_1k.xyz"), f":{scaled(1000)}")
    crystals = [(each.positions, each.cell.array) for each in frames]
    settings = {str(copy): partial(_vesin, crystals, copy) for copy in (True, False)}
    rivals = {"vesin": settings[fastest(settings, 2)], "matscipy": partial(_matscipy, crystals)}
    sides = {f"Batches of {size:,}": partial(_ours, _batches(crystals, size)) for size in (32, len(crystals))}
    assert len({side() for side in (sides | rivals).values()}) == 1
    found = turns(sides | rivals, repeats)
    rows = (
        [
            name,
            spread([1e9 / rate for rate in found[name]], ".0f"),
            *(ratio(found[name], found[each]) for each in rivals),
        ]
        for name in sides
    )
    table("Crystals", ["Search", "ns for each edge", "Times as fast as vesin", "As matscipy"], rows)


def _large(atoms: int, repeats: int) -> list[str]:
    cell = np.array([[1, 0, 0], [0.3, 1, 0], [0.2, -0.4, 1]]) * (atoms / _DENSITY) ** (1 / 3)
    crystals = [(np.random.default_rng(0).random((atoms, 3)) @ cell, cell)]
    sides = {"ours": partial(_ours, _batches(crystals, 1)), "vesin": partial(_vesin, crystals, False)}
    assert sides["ours"]() == sides["vesin"]()
    ours, theirs = turns(sides, repeats).values()
    return [f"{atoms:,}", spread([1e9 / rate for rate in ours], ".0f"), ratio(ours, theirs)]


def _batches(crystals: list[Any], size: int) -> list[Any]:
    parts = (zip(*crystals[start : start + size], strict=True) for start in range(0, len(crystals), size))
    return [
        (torch.tensor(np.concatenate(pos)), torch.tensor(np.array(cells)), np.cumsum([0, *map(len, pos)]))
        for pos, cells in parts
    ]


def _ours(batches: list[Any]) -> int:
    return sum(len(periodic_graph(pos, _RADIUS, cell, ptr=ptr)[1]) for pos, cell, ptr in batches)


def _vesin(crystals: list[Any], copy: bool) -> int:
    """One list is reused, and its edges are neither sorted nor joined into a batch."""
    search = NeighborList(cutoff=_RADIUS, full_list=True, n_threads=1)
    return sum(len(search.compute(pos, cell, True, "PS", copy=copy)[1]) for pos, cell in crystals)


def _matscipy(crystals: list[Any]) -> int:
    return sum(len(neighbour_list("ijS", None, _RADIUS, pos, cell, [True] * 3)[0]) for pos, cell in crystals)
