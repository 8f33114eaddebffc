"""Pulses in IceCube's shape, read in place: against the converted files, and against polars and a loop."""

import io
import os
import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from torch_geometric.data import Batch, Data

from benchmarks.processes import peak
from benchmarks.timing import cores, ratio, scaled, table, turns, typical
from jaggraph import EventDataModule, Join, Source
from jaggraph._apps.main import main as jaggraph

_EVENTS = 25_000  # in each file
_FILES = 8
_SENSORS = 5160
_BATCH = 512


def run(folder: Path, repeats: int) -> None:
    small, large = (_made(folder, _FILES * factor, 100 * factor) for factor in (1, 10))
    os.environ["JAGGRAPH_CACHE"] = str(index := folder / "tables_index")
    os.environ["POLARS_MAX_THREADS"] = "1"
    shutil.rmtree(index, ignore_errors=True)
    sides = {
        "In place": partial(_total, partial(_in_place, small)),
        "Converted": partial(_total, partial(_converted, small)),
        "polars and a Data for each event": partial(_total, partial(_polars, small)),
    }
    start = time.perf_counter()
    next(_in_place(small))
    first = time.perf_counter() - start
    sums = [sum(_checksum(batch) for batch in make(small)) for make in (_in_place, _converted, _polars)]
    np.testing.assert_allclose(sums[1:], [sums[0]] * 2, rtol=1e-5)
    found = turns(sides, repeats)
    rows = ([name, typical(rates), ratio(found["In place"], rates)] for name, rates in found.items())
    table("Tables", ["Epoch", "Events/s", "In place is this many times as fast"], rows)
    epoch = _FILES * scaled(_EVENTS) / statistics.median(found["In place"])
    print(
        f"\nThe first batch ever, with the keys to be read and sorted, took {first / epoch:.2f} of an epoch."
    )
    with cores(2):
        header = ["Events", "In place, with no index yet", "Converted"]
        table("Peak MiB above the imports, on two cores", header, map(_peaks, (small, large)))


def _peaks(folder: Path) -> list[str]:
    _converted(folder)
    in_place, converted = (
        peak(partial(_from_nothing, folder)),
        peak(partial(_total, partial(_converted, folder))),
    )
    return [f"{number:,}" for number in (*in_place, converted[1])]


def _from_nothing(folder: Path) -> int:
    os.environ["JAGGRAPH_CACHE"] = str(folder / "index")
    shutil.rmtree(folder / "index", ignore_errors=True)
    return _total(partial(_in_place, folder))


def _total(batches: Any) -> int:
    return sum(batch.num_graphs for batch in batches())


def _checksum(batch: Any) -> Any:
    """Changes if a pulse gets another sensor, or an event another's truth."""
    direction = batch.y.double().view(-1, 3).sum(1)[batch.batch]
    return np.array([batch.num_graphs, float((batch.x.double().abs().sum(1) * direction.abs()).sum())])


def _batches(train: Any, sensor: str, truth: str) -> Iterator[Any]:
    zenith, azimuth = f"{truth}zenith", f"{truth}azimuth"
    place = [f"{sensor}{axis} / 500" for axis in "xyz"]
    data = EventDataModule(
        train=train,
        nodes={"x": [*place, "(time - 1e4) / 3e4", "log10(charge) / 3", "auxiliary"], "pos": place},
        event={"y": [f"sin({zenith}) * cos({azimuth})", f"sin({zenith}) * sin({azimuth})", f"cos({zenith})"]},
        batch_size=_BATCH,
    )
    return iter(data.train_dataloader())


def _in_place(folder: Path) -> Iterator[Any]:
    join = {
        "truth": Join(folder / "meta.parquet", "event_id"),
        "sensor": Join(folder / "sensors.csv", "sensor_id"),
    }
    return _batches(Source(folder / "pulses", group_by="event_id", join=join), "sensor.", "truth.")


def _converted(folder: Path) -> Iterator[Any]:
    if not (folder / "events").exists():
        joins = [f"--join={folder}/meta.parquet:event_id", f"--join={folder}/sensors.csv:sensor_id"]
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            jaggraph(["convert", f"{folder}/pulses", "-o", f"{folder}/events", "--group-by=event_id", *joins])
    return _batches(folder / "events", "", "")


def _polars(folder: Path) -> Iterator[Any]:
    """A whole file's features are computed at once, so an event costs only a slice and a `Data`."""
    import polars as pl

    sensors, rng = pl.read_csv(folder / "sensors.csv"), np.random.default_rng(0)
    zenith, azimuth = pl.col("zenith"), pl.col("azimuth")
    direction = {"a": zenith.sin() * azimuth.cos(), "b": zenith.sin() * azimuth.sin(), "c": zenith.cos()}
    place = [pl.lit((sensors[axis] / 500).cast(pl.Float32)).gather(pl.col("sensor_id")) for axis in "xyz"]
    features = [*place, (pl.col("time") - 1e4) / 3e4, pl.col("charge").log10() / 3, pl.col("auxiliary")]
    for path in sorted((folder / "pulses").iterdir()):
        pulses = pl.read_parquet(path)
        events = pulses.set_sorted("event_id").group_by("event_id", maintain_order=True).len()
        ids = events["event_id"]
        truth = pl.scan_parquet(folder / "meta.parquet").filter(
            pl.col("event_id").is_between(ids[0], ids[-1])
        )
        truth = truth.select("event_id", "zenith", "azimuth").collect()
        y = events.join(truth, "event_id", "left", maintain_order="left").select(**direction).cast(pl.Float32)
        x = torch.from_numpy(pulses.select(features).cast(pl.Float32).to_numpy(order="c", writable=True))
        y, xs = torch.from_numpy(y.to_numpy(order="c", writable=True)), x.split(events["len"].to_list())
        for batch in np.array_split(rng.permutation(len(xs)), range(_BATCH, len(xs), _BATCH)):
            yield Batch.from_data_list([Data(x=xs[n], pos=xs[n][:, :3], y=y[n]) for n in batch.tolist()])


def _made(parent: Path, files: int, truths: int) -> Path:
    """That many files of pulses, and the truth of `truths` files' events, with pyarrow's defaults."""
    events = scaled(_EVENTS)
    if ((folder := parent / f"icecube_{files}_{events}") / "sensors.csv").exists():
        return folder
    (folder / "pulses").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    ids = np.cumsum(rng.integers(1, 30, truths * events))
    angles = {"azimuth": rng.uniform(0, 6.28, len(ids)), "zenith": rng.uniform(0, 3.14, len(ids))}
    pq.write_table(
        pa.table({"batch_id": np.arange(len(ids)) // events, "event_id": ids, **angles}),
        folder / "meta.parquet",
    )
    for number in range(files):
        sizes = np.maximum(rng.lognormal(np.log(60), 0.8, events).astype(int), 2)
        sizes[rng.integers(0, events, 2)] = scaled(100_000)
        # The files are spread over the truth table, as a user's share of them may be.
        first, count = number * (truths // files) * events, sizes.sum()
        pulses = {
            "sensor_id": rng.integers(0, _SENSORS, count, np.int16),
            "time": rng.integers(5_700, 20_000, count),
            "charge": (rng.geometric(0.05, count) * 0.05 - 0.025),
            "auxiliary": rng.random(count) < 0.3,
            "event_id": ids[first : first + events].repeat(sizes),
        }
        pq.write_table(pa.table(pulses), folder / f"pulses/batch_{number:03}.parquet")
    geometry = {axis: rng.uniform(-500, 500, _SENSORS).round(2) for axis in "xyz"}
    pyarrow.csv.write_csv(pa.table({"sensor_id": np.arange(_SENSORS), **geometry}), folder / "sensors.csv")
    return folder
