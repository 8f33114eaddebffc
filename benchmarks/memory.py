"""Peak resident memory of an epoch on two cores, each in a process of its own.

It uses only public names, so it can measure another copy of jaggraph: put that copy first in `PYTHONPATH`.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import jaggraph
from benchmarks import jets
from benchmarks.processes import peak
from benchmarks.timing import cores, scaled, table

_FRAMES = 1000  # of 137 x 2 float32, which makes an event of 1.1 MB


def run(folder: Path, repeats: int) -> None:
    small, usual, large = (scaled(rows) for rows in (20_000, 100_000, 400_000))
    four = jets.files(folder, rows=usual)
    cases = {
        f"32 files of {small:,} events": partial(_jets, _copies(folder, small, 32)),
        "128 such files": partial(_jets, _copies(folder, small, 128)),
        f"{scaled(1000):,} files of 1,000 events": partial(_jets, jets.files(folder, scaled(1000), 1000)),
        f"{scaled(1000):,} files of {small // 4:,} events": partial(
            _jets, _copies(folder, small // 4, scaled(1000))
        ),
        f"4 row groups of {usual:,} events": partial(_jets, four),
        f"4 row groups of {large:,} events": partial(_jets, _copies(folder, large, 4)),
        f"40 row groups of {usual // 10:,} events": partial(
            _jets, jets.files(folder, 4, usual, group=usual // 10)
        ),
        f"4 row groups of {usual:,}, k=16": partial(_jets, four, edges={"k": 16}),
        f"4 row groups of {usual:,}, shuffle_buffer=10000": partial(_jets, four, shuffle_buffer=10_000),
        "One row group, in events of 1.1 MB": partial(_clips, _poses(folder)),
    }
    with cores(2):
        # Compiling takes memory too, so a process that is not measured fills Numba's cache.
        peak(partial(_jets, four[:1], edges={"k": 16}))
        peak(cases["One row group, in events of 1.1 MB"])
        table(
            f"Memory, with the jaggraph in {Path(jaggraph.__file__).parent}",
            ["Data", "Events", "Peak above the imports (MiB)"],
            ([name, *(f"{number:,}" for number in peak(case))] for name, case in cases.items()),
        )


def _jets(paths: list[Path], **more: Any) -> int:
    return jets.epoch(jets.module(paths, **more))


def _clips(path: Path) -> int:
    return jets.epoch(jaggraph.EventDataModule(train=path, nodes={"x": "pose"}, batch_size=8))


def _copies(folder: Path, rows: int, count: int) -> list[Path]:
    """Hard links to one file of jets."""
    (source,) = jets.files(folder, 1, rows)
    links = [folder / f"copies_{rows}" / f"{number:04}.parquet" for number in range(count)]
    links[0].parent.mkdir(exist_ok=True)
    for link in links:
        if not link.exists():
            link.hardlink_to(source)
    return links


def _poses(folder: Path) -> Path:
    """One row group, which decodes to 1.1 GB but compresses to almost nothing."""
    clips = scaled(1000)

    def columns() -> dict[str, Any]:
        values = pa.array(np.tile(np.arange(274, dtype=np.float32), clips * _FRAMES))
        frames = pa.FixedSizeListArray.from_arrays(pa.FixedSizeListArray.from_arrays(values, 2), 137)
        return {"pose": pa.LargeListArray.from_arrays(np.arange(clips + 1) * _FRAMES, frames)}

    return jets.stored(folder / f"poses_{clips}.parquet", columns, clips)
