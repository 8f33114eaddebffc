"""What each ordinary setting costs."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import jets, peers
from benchmarks.timing import rates, table


def run(folder: Path, repeats: int) -> None:
    paths = jets.files(folder)
    layouts = {name: jets.files(folder, layout=name) for name in ("structs", "nullable")}
    plain, cases = "plain graphs", {
        "cut that keeps 84% of events": {"cut": "jet_pt > 550"},
        "val=0.1": {"val": 0.1},
        "Nodes.cut that keeps 94% of nodes": {"nodes": {"cut": "part_energy > 1"}},
        "sort_by": {"nodes": {"sort_by": "-pt"}},
        "limit=64": {"nodes": {"limit": 64}},
        "standardize": {"nodes": {"standardize": True}},
        "reweight": {"reweight": {"by": "label", "flatten": {"jet_pt": [400, 550, 650, 800]}}},
        "node_budget=28000": {"batch_size": None, "node_budget": 28_000},
        "padded to the longest, bucket": {"pad": {"bucket": True}},
        "list of structs": {"paths": layouts["structs"]},
        "nullable columns": {"paths": layouts["nullable"]},
        "row groups of 1,000": {"paths": jets.files(folder, group=1000)},
        **{f"batch_size={size}": {"batch_size": size} for size in (1000, 100, 10)},
    }  # fmt: skip

    def epoch(data: Any) -> int:
        jets.epoch(data)
        return 400_000

    sides: dict[str, Any] = {
        name: partial(epoch, jets.module(**{"paths": paths} | case))
        for name, case in ({plain: {}} | cases).items()
    }
    singles = jets.module(paths, batch_size=1, shuffle_buffer=10_000)
    sides["batch_size=1"] = lambda: sum(1 for _ in islice(singles.train_dataloader(), 20_000))
    sides |= {f"pyarrow alone, {name}": partial(peers.decode, each) for name, each in layouts.items()}
    found = rates(sides, repeats)
    rows = [[name, f"{rate:,.0f}", f"{rate / found[plain]:.2f}"] for name, rate in found.items()]
    table("Settings", ["Setting", "Input rows/s", "Share of plain"], rows)
