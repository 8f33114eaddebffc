"""The jets that the benchmarks read, and the work that is done on them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaggraph import EventDataModule

BATCH = 512
PARTICLES = ["px", "py", "energy", "deta", "dphi"]
COLUMNS = [*(f"part_{name}" for name in PARTICLES), "jet_pt", "jet_energy", "label"]
# JetClass's kinematic features: each is clip((value - centre) * scale, -5, 5), beside deta and dphi.
SCALED = {
    "log(pt)": (1.7, 0.7),
    "log(part_energy)": (2.0, 0.7),
    "log(pt / jet_pt)": (-4.7, 0.7),
    "log(part_energy / jet_energy)": (-4.7, 0.7),
    "hypot(part_deta, part_dphi)": (0.2, 4.0),
}
POS = ["part_deta", "part_dphi"]
X = [*(f"clip(({value} - {centre}) * {scale}, -5, 5)" for value, (centre, scale) in SCALED.items()), *POS]


def files(
    folder: Path, count: int = 4, rows: int = 100_000, layout: str = "lists", group: int | None = None
) -> list[Path]:
    """`count` files of one class each, made if they are not there. A file is one row group unless told."""
    folder = folder / f"jets_{rows}_{layout}_{group or rows}"
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"class_{label:04}.parquet" for label in range(count)]
    for label, path in enumerate(paths):
        if not path.exists():
            draft = path.with_suffix(".part")
            # As `ak.to_parquet` writes by default.
            pq.write_table(
                _jets(label, rows, layout), draft, group or rows, compression="zstd", use_dictionary=False
            )
            draft.rename(path)
    return paths


def _jets(label: int, rows: int, layout: str) -> Any:
    rng = np.random.default_rng(label)
    sizes = rng.gamma(9, 55 / 9, rows).round().clip(2, 180).astype(np.int64)
    offsets = np.concatenate([[0], sizes.cumsum()])

    def normal(width: float, size: int = int(offsets[-1])) -> Any:
        return rng.standard_normal(size, np.float32) * np.float32(width)

    def field(name: str, kind: Any) -> Any:
        return pa.field(name, kind, nullable=layout == "nullable")

    def lists(values: Any) -> Any:
        return pa.LargeListArray.from_arrays(offsets, values, pa.large_list(field("item", values.type)))

    values = [normal(10), normal(10), np.exp(2 + normal(1.3)), normal(0.2), normal(0.2)]
    if layout == "structs":
        fields = [field(name, pa.float32()) for name in PARTICLES]
        columns = {"part": lists(pa.StructArray.from_arrays(values, fields=fields))}
    else:
        columns = {
            f"part_{name}": lists(pa.array(each)) for name, each in zip(PARTICLES, values, strict=True)
        }
    event = [600 + normal(50, rows), 900 + normal(100, rows), np.full(rows, label)]
    columns |= dict(zip(COLUMNS[-3:], map(pa.array, event), strict=True))
    return pa.table(columns, pa.schema(field(name, array.type) for name, array in columns.items()))


def module(paths: list[Path], nodes: Iterable[tuple[str, Any]] = (), **more: Any) -> EventDataModule:
    """The seven features, the positions and the label, shuffled."""
    define = {"pt": "hypot(part_px, part_py)"}
    if "structs" in paths[0].parent.name:
        define |= {f"part_{name}": f"part.{name}" for name in PARTICLES}
    settings = {"train": paths, "define": define, "event": {"y": "label"}, "batch_size": BATCH}
    return EventDataModule(**settings | more, nodes={"x": X, "pos": POS, **dict(nodes)})


def epoch(data: EventDataModule) -> int:
    """Runs through one training epoch, and gives its events."""
    return sum(len(batch["entry"]) for batch in data.train_dataloader())
