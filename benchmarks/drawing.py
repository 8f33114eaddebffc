"""Peak resident memory of an epoch that draws by weight, against a plain one, with the default buffer."""

from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import jets
from benchmarks.processes import peak
from benchmarks.timing import cores, scaled, table
from jaggraph import EventDataModule


def run(folder: Path, repeats: int) -> None:
    cases = {}
    for times in (1, 10):
        cases[f"{times} x 4 files of jets"] = partial(_jets, _linked(folder, times))
        cases[f"{times} x the rare, large class"] = partial(_rare, _rare_file(folder, times))
    with cores(2):
        # Compiling takes memory too, so a process that is not measured fills Numba's cache.
        peak(partial(_jets, _linked(folder, 1), True))
        rows = []
        for name, case in cases.items():
            runs = [[peak(partial(case, sample)) for sample in (False, True)] for _ in range(repeats)]
            plain, drawn = ([each[side][1] for each in runs] for side in (0, 1))
            spreads = (f"{median(each):,.0f} ({min(each)} to {max(each)})" for each in (plain, drawn))
            rows.append([name, f"{runs[0][0][0]:,}", *spreads, f"{median(drawn) / median(plain):.2f}"])
    table("Peak above the imports (MiB)", ["Data", "Events", "Plain", "Drawn by weight", "Ratio"], rows)


def _jets(paths: list[Path], sample: bool) -> int:
    reweight = {"by": "label > 0", "flatten": {"jet_pt": [400, 550, 600, 650, 800]}, "sample": True}
    return jets.epoch(jets.module(paths, reweight=reweight if sample else None))


def _rare(path: Path, sample: bool) -> int:
    reweight = {"by": "label", "sample": True} if sample else None
    return jets.epoch(
        EventDataModule(train=path, nodes={"x": ["e"]}, event={"y": "label"}, reweight=reweight)
    )


def _linked(folder: Path, times: int) -> list[Path]:
    """The usual four files of jets, each under that many names."""
    links = []
    for source in jets.files(folder, rows=scaled(100_000)):
        for number in range(times):
            links.append(
                source.parent.with_name(f"{source.parent.name}_linked") / f"{source.stem}_{number}.parquet"
            )
            links[-1].parent.mkdir(exist_ok=True)
            if not links[-1].exists():
                links[-1].hardlink_to(source)
    return links


def _rare_file(folder: Path, times: int) -> Path:
    """Events of 108 nodes, among which one in 10,000 is of a second class and has 20,000."""
    rows = max(scaled(100_000), 10_000) * times

    def columns() -> dict[str, Any]:
        rng, label = np.random.default_rng(0), np.arange(rows) % 10_000 == 5000
        sizes = np.where(label, 20_000, 108)
        return {"e": jets.lists(sizes, rng.random(sizes.sum(), np.float32)), "label": label.astype(np.int64)}

    return jets.stored(folder / f"rare_{rows}.parquet", columns, 100_000)
