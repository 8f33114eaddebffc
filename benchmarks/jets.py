"""The jets that the benchmarks read, and the work that is done on them."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaggraph import EventDataModule

BATCH = 512
MOST_PARTICLES = 180
PAD = {"length": 128, "channels_first": True}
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
    """`count` files of one class each. A file is one row group, unless `group` gives the rows of one.

    The `layout` is "lists", "structs" for one list of structs, or "nullable" for lists that allow nulls.
    """
    folder = folder / (f"jets_{rows}_{group or rows}" + ("" if layout == "lists" else f"_{layout}"))
    return [
        stored(
            folder / f"class_{n:04}.parquet",
            partial(columns, n, rows, layout),
            group or rows,
            layout == "nullable",
        )
        for n in range(count)
    ]


def stored(path: Path, make: Callable[[], Mapping[str, Any]], group: int, nullable: bool = False) -> Path:
    """Writes the columns that `make` gives, as `ak.to_parquet` does by default, unless the file is there."""
    if not path.exists():
        arrays = {name: pa.array(values) for name, values in make().items()}
        kinds = {name: array.type for name, array in arrays.items()}
        if nullable:
            kinds |= {k: pa.large_list(v.value_type) for k, v in kinds.items() if pa.types.is_large_list(v)}
        schema = pa.schema(pa.field(name, kind, nullable) for name, kind in kinds.items())
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")
        pq.write_table(pa.table(arrays, schema), draft, group, compression="zstd", use_dictionary=False)
        draft.rename(path)
    return path


def lists(sizes: Any, values: Any) -> Any:
    """An Arrow column of lists of those sizes."""
    values = pa.array(values)
    kind = pa.large_list(pa.field("item", values.type, nullable=False))
    return pa.LargeListArray.from_arrays(np.concatenate([[0], sizes.cumsum()]), values, kind)


def columns(label: int, rows: int, layout: str) -> dict[str, Any]:
    rng = np.random.default_rng(label)
    sizes = rng.gamma(9, 55 / 9, rows).round().clip(2, MOST_PARTICLES).astype(np.int64)

    def normal(width: float, size: int = int(sizes.sum())) -> Any:
        return rng.standard_normal(size, np.float32) * np.float32(width)

    particles = [normal(10), normal(10), np.exp(2 + normal(1.3)), normal(0.2), normal(0.2)]
    event = [600 + normal(50, rows), 900 + normal(100, rows), np.full(rows, label)]
    if layout == "structs":
        fields = [pa.field(name, pa.float32(), nullable=False) for name in PARTICLES]
        part = lists(sizes, pa.StructArray.from_arrays(particles, fields=fields))
        return dict(zip(["part", *COLUMNS[-3:]], [part, *event], strict=True))
    return dict(zip(COLUMNS, [*(lists(sizes, each) for each in particles), *event], strict=True))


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


def fill(paths: list[Path], cache: Path | str, **more: Any) -> None:
    """Fills a cache, and waits until it is on the disk, so that writing it slows no later side."""
    epoch(module(paths, cache=str(cache), **more))
    os.sync()
