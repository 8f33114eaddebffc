"""jaggraph against other loaders, each at its best setting, on the same Parquet and ROOT files."""

import statistics
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import awkward as ak
import torch
import uproot

from benchmarks import chart, jets, limit, rivals
from benchmarks.limit import decode as decode
from benchmarks.timing import fastest, ratio, scaled, table, turns, typical

_ROW_EVENTS = 20 * jets.BATCH  # a row loop is slow, so it reads only these
_FETCHING = {
    "a file at a time": {"fetch_by_files": True, "fetch_step": 1},
    "a quarter of each file at a time": {"fetch_step": 0.25},
}
_close = partial(torch.testing.assert_close, atol=1e-5, rtol=1e-5)


def run(folder: Path, repeats: int, picture: Path | None = None) -> None:
    parquet = jets.files(folder, rows=scaled(40_000))
    k = 16 if find_spec("torch_cluster") else None
    _check_row_loops(parquet, k)

    def ours(paths: list[Path], **more: Any) -> int:
        # The buffer holds as many events as weaver-core does, and so the loader streams.
        return jets.epoch(jets.module(paths, shuffle_buffer=scaled(40_000), **more))

    def rows(**more: Any) -> int:
        return sum(map(len, rivals.row_loop(parquet[0], min(_ROW_EVENTS, scaled(40_000)), **more)))

    ahead = fastest({"ahead": partial(rows, ahead=True), "by row": rows}) == "ahead"
    pairs = {"graphs": (partial(ours, parquet), "a PyG Data per row", partial(rows, ahead=ahead))}
    if k:
        pairs["graphs with k=16"] = (
            partial(ours, parquet, edges={"k": k}),
            "a PyG Data per row, and torch-cluster",
            partial(rows, ahead=ahead, k=k),
        )
    chosen = [f"The row loop computes features {'for all rows at once' if ahead else 'row by row'}."]
    for name, paths in (("Parquet", parquet), ("ROOT", [_as_root(path) for path in parquet])):
        _check_weaver(paths)
        settings = {key: partial(_weaver, paths, **each) for key, each in _FETCHING.items()}
        best = fastest(settings)
        chosen.append(f"weaver-core reads {name} fastest {best}.")
        work = f"padded, from {name}"
        pairs[work] = (partial(ours, paths, pad=jets.PAD), f"weaver-core, {work}", settings[best])
    sides = {"pyarrow iter_batches, and nothing else": limit.best(parquet)[1]}
    for work, (own, rival, other) in pairs.items():
        sides |= {f"jaggraph, {work}": own, rival: other}
    found = turns(sides, repeats)
    table(
        "Peers",
        ["Work", "jaggraph (events/s)", "Against", "Its events/s", "Ratio"],
        (
            [
                work,
                typical(own := found[f"jaggraph, {work}"]),
                rival,
                typical(found[rival]),
                ratio(own, found[rival]),
            ]
            for work, (_, rival, _) in pairs.items()
        ),
    )
    print("\n" + " ".join(chosen))
    if picture:
        chart.save({name: statistics.median(each) for name, each in found.items()}, picture)


def _weaver(paths: list[Path], **fetching: Any) -> int:
    return sum(len(labels["y"]) for _, labels, _ in rivals.weaver(paths, **fetching))


def _as_root(source: Path) -> Path:
    """The same jets as a TTree with LZ4, made if it is not there."""
    path = source.with_suffix(".root")
    if not path.exists():
        events, draft = ak.from_parquet(source), path.with_suffix(".part")
        starts = range(0, len(events), 5000)
        first, *rest = ({name: events[name][n : n + 5000] for name in jets.COLUMNS} for n in starts)
        with uproot.recreate(draft, compression=uproot.LZ4(1)) as file:
            tree = file.mktree("tree", first)
            for baskets in rest:
                tree.extend(baskets)
        draft.rename(path)
    return path


def _check_row_loops(paths: list[Path], k: int | None) -> None:
    """Both give jaggraph's first batch in file order, with edges of the same lengths."""
    ours = jets.module(paths, shuffle_buffer=0, edges={"k": 16}).preview()
    for ahead in (False, True):
        theirs = next(rivals.row_loop(paths[0], jets.BATCH, k, shuffle=False, ahead=ahead))
        for name in ("x", "pos", "y", "ptr", "batch"):
            _close(ours[name], theirs[name])
        if k:
            _close(*(b.pos[b.edge_index].diff(dim=0)[0].norm(dim=1).sort()[0] for b in (ours, theirs)))


def _check_weaver(paths: list[Path]) -> None:
    ours = jets.module(paths, shuffle_buffer=0, pad=jets.PAD).preview()
    tensors, labels, _ = next(iter(rivals.weaver(paths[:1], shuffle=False, fetch_step=0.25)))
    theirs = {**tensors, "mask": tensors["mask"][:, 0].bool(), "y": labels["y"]}
    _close({name: ours[name] for name in theirs}, theirs)
