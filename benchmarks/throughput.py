"""Events per second, against decoding alone and against other loaders."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import chart, jets, peers
from benchmarks.timing import CORES, cores, rates, table

DECODE, PIECES = "pyarrow read_row_group, and nothing else", "pyarrow iter_batches, and nothing else"
GRAPHS, PADDED, KNN = "jaggraph, graphs", "jaggraph, padded to 128", "jaggraph, graphs with k=16"
ROWS, ROWS_KNN = "a Data per row", "a Data per row + torch-cluster"
SLICES = "a Data per row, sliced from vectorised features"
WEAVER, WEAVER_FILES = "weaver-core, padded to 128", "weaver-core, a file at a time (classes unmixed)"
TWO = "jaggraph, graphs with k=16, two cores"
_PAD = {"length": 128, "channels_first": True}
_ROW_EVENTS = 20 * jets.BATCH


def run(folder: Path, repeats: int, picture: Path | None = None) -> None:
    paths = jets.files(folder)
    _check(paths)

    def ours(count: int = 1, **more: Any) -> int:
        with cores(count):
            return jets.epoch(jets.module(paths, **more))

    def weaver(**fetching: Any) -> int:
        return sum(len(labels["y"]) for _, labels, _ in peers.weaver(paths, **fetching))

    sides: dict[str, Callable[[], float]] = {
        DECODE: partial(peers.decode, paths),
        PIECES: partial(peers.decode, paths, 8192),
        GRAPHS: ours,
        PADDED: partial(ours, pad=_PAD),
        KNN: partial(ours, edges={"k": 16}),
        # As many events in memory as jaggraph's buffer holds.
        WEAVER: partial(weaver, fetch_step=0.25),
        WEAVER_FILES: partial(weaver, fetch_by_files=True, fetch_step=1),
        ROWS: lambda: sum(map(len, peers.row_loop(paths[0], _ROW_EVENTS))),
        SLICES: lambda: sum(map(len, peers.row_loop(paths[0], _ROW_EVENTS, ahead=True))),
    }
    if find_spec("torch_cluster"):
        sides[ROWS_KNN] = lambda: sum(map(len, peers.row_loop(paths[0], _ROW_EVENTS, 16)))
    if len(CORES) > 1:
        sides[TWO] = partial(ours, 2, edges={"k": 16})
    found = rates(sides, repeats)
    rows = [[name, f"{rate:,.0f}", f"{rate / found[DECODE]:.2f}"] for name, rate in found.items()]
    table("Throughput", ["Work", "Events/s", "Share of read_row_group"], rows)
    pairs = [
        (GRAPHS, PIECES),
        (GRAPHS, ROWS),
        (GRAPHS, SLICES),
        (PADDED, WEAVER),
        (PADDED, WEAVER_FILES),
        (KNN, ROWS_KNN),
        (TWO, KNN),
    ]
    rows = [[a, b, f"{found[a] / found[b]:.2f}"] for a, b in pairs if a in found and b in found]
    table("Ratios", ["Work", "Against", "Ratio"], rows)
    if picture:
        chart.save({name: rate for name, rate in found.items() if name != TWO}, picture)


def _check(paths: list[Path]) -> None:
    """Every side gives the same tensors for the first batch in file order."""
    close = partial(torch.testing.assert_close, atol=1e-5, rtol=1e-5)
    k = 16 if find_spec("torch_cluster") else None
    ours = jets.module(paths, shuffle_buffer=0, edges={"k": 16}).preview()
    theirs = next(peers.row_loop(paths[0], jets.BATCH, k, shuffle=False))
    sliced = next(peers.row_loop(paths[0], jets.BATCH, shuffle=False, ahead=True))
    for name in ("x", "pos", "y", "ptr", "batch"):
        close([ours[name]] * 2, [theirs[name], sliced[name]])
    if k:
        lengths = [
            (b.pos[b.edge_index[0]] - b.pos[b.edge_index[1]]).norm(dim=1).sort()[0] for b in (ours, theirs)
        ]
        close(*lengths)
    ours = jets.module(paths, shuffle_buffer=0, pad=_PAD).preview()
    tensors, labels, _ = next(iter(peers.weaver(paths[:1], shuffle=False, fetch_step=0.25)))
    theirs = {**tensors, "mask": tensors["mask"][:, 0].bool(), "y": labels["y"]}
    close({name: ours[name] for name in theirs}, theirs)
