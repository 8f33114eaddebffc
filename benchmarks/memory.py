"""Peak resident memory of an epoch, each in a process of its own."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import jets
from benchmarks.timing import CORES, cores, table
from jaggraph import EventDataModule

_FRAMES = 1000  # of 137 x 2 float32, which makes an event of 1.1 MB


def run(folder: Path, repeats: int) -> None:
    def linked(source: Path, count: int) -> dict[str, Any]:
        links = [source.parent / "copies" / f"{number:04}.parquet" for number in range(count)]
        links[0].parent.mkdir(exist_ok=True)
        for link in (link for link in links if not link.exists()):
            link.hardlink_to(source)
        return {"paths": list(map(str, links))}

    small, usual, huge = (jets.files(folder, 1, rows)[0] for rows in (20_000, 100_000, 1_000_000))
    poses = {"train": str(_poses(folder)), "nodes": {"x": "pose"}, "batch_size": 8}
    cases = {
        "32 files of 20,000 events": linked(small, 32),
        "320 such files": linked(small, 320),
        "10 row groups of 100,000 events": linked(usual, 10),
        "10 row groups of 1,000,000 events": linked(huge, 10),
        "10 row groups of 100,000, shuffle_buffer=10000": linked(usual, 10) | {"shuffle_buffer": 10_000},
        "One row group of 2.2e9 values (8.8 GB), in events of 1.1 MB": poses,
    }
    rows = []
    for name, case in cases.items():
        with cores(min(2, len(CORES))):
            printed = subprocess.check_output([sys.executable, "-m", "benchmarks.memory", json.dumps(case)])
        events, before, peak = json.loads(printed)
        rows.append([name, f"{events:,}", f"{peak:,}", f"{peak - before:,}"])
    table("Memory", ["Data", "Events", "Peak (MiB)", "Above the imports (MiB)"], rows)


def _poses(folder: Path) -> Path:
    """One column chunk of more than 2^31 values, which compress to almost nothing."""
    path = folder / "poses_2e9.parquet"
    if not path.exists():
        values = pa.array(np.tile(np.arange(274, dtype=np.float32), 100 * _FRAMES))
        frames = pa.FixedSizeListArray.from_arrays(pa.FixedSizeListArray.from_arrays(values, 2), 137)
        clips = pa.LargeListArray.from_arrays(np.arange(101) * _FRAMES, frames)
        draft = path.with_suffix(".part")
        pq.write_table(pa.table({"pose": pa.chunked_array([clips] * 80)}), draft, compression="zstd")
        draft.rename(path)
    assert pq.read_metadata(path).row_group(0).column(0).num_values > 2**31
    return path


def _peak() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


if __name__ == "__main__":
    case, before = json.loads(sys.argv[1]), _peak()
    data = (
        jets.module(list(map(Path, case.pop("paths"))), **case)
        if "paths" in case
        else EventDataModule(**case)
    )
    print(json.dumps([jets.epoch(data), before, _peak()]))
