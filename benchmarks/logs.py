"""A log of clicks in time order, grouped by user: against polars and a `Data` for each user."""

import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch_geometric.data import Batch, Data

from benchmarks.processes import peak
from benchmarks.timing import cores, ratio, scaled, table, turns
from jaggraph import EventDataModule, Source

_ROWS = 20_000_000
_BATCH = 512
_ROWS_PER_USER = 100
_SMALL_BUFFER = 10_000  # users, which even the small log fills


def run(folder: Path, repeats: int) -> None:
    os.environ["POLARS_MAX_THREADS"] = "1"
    header = [
        "Rows",
        "For each user",
        "Against",
        "A later epoch is this many times as fast",
        "First scan (s)",
    ]
    shapes = [(scaled(_ROWS), _ROWS_PER_USER), (scaled(_ROWS // 10), _ROWS_PER_USER // 5)]
    table("Logs", header, (row for shape in shapes for row in _speeds(folder, *shape, repeats)))

    with cores(2):
        header = [
            "Rows",
            "The first scan",
            f"With an epoch, and a buffer of {_SMALL_BUFFER:,}",
            "The default",
        ]
        logs = [_log(folder, scaled(rows), _ROWS_PER_USER) for rows in (_ROWS // 10, _ROWS, 2 * _ROWS)]
        table("Peak MiB above the imports, with no index yet", header, map(_peaks, logs))


def _log(folder: Path, rows: int, rows_per_user: int) -> Path:
    path = folder / f"log_{rows}_{rows_per_user}.parquet"
    if not path.exists():
        rng = np.random.default_rng(0)
        columns = {
            "user": rng.integers(0, max(rows // rows_per_user, 1), rows),
            "time": np.cumsum(rng.integers(0, 50, rows)),
            "item": rng.integers(0, 100_000, rows, np.int32),
            "dwell": rng.random(rows, np.float32),
        }
        pq.write_table(pa.table(columns), path)
    return path


def _without_an_index(path: Path, **settings: Any) -> EventDataModule:
    os.environ["JAGGRAPH_CACHE"] = str(index := path.with_name("logs_index"))
    shutil.rmtree(index, ignore_errors=True)
    nodes = {"x": ["dwell"], "extra": {"item": "item", "t": "time"}}
    return EventDataModule(Source(path, group_by="user"), nodes=nodes, batch_size=_BATCH, **settings)


def _grouped_by_polars(path: Path) -> tuple[Any, ...]:
    """The offsets of the users, and the log's columns with each user's rows together."""
    import polars as pl

    users = pl.read_parquet(path).group_by("user").agg("dwell", "item", "time")
    offsets = np.append(0, users["time"].list.len().cum_sum().to_numpy()).tolist()
    x, item, t = (users[name].explode().to_torch() for name in ("dwell", "item", "time"))
    return offsets, x[:, None], item.long(), t


def _data_for_each(offsets: list[int], x: Any, item: Any, t: Any) -> Iterable[Any]:
    order = np.random.default_rng(0).permutation(len(offsets) - 1)
    for users in np.split(order, range(_BATCH, len(order), _BATCH)):
        rows = [slice(offsets[user], offsets[user + 1]) for user in users.tolist()]
        yield Batch.from_data_list([Data(x=x[each], item=item[each], t=t[each]) for each in rows])


def _count(batches: Callable[[], Iterable[Any]]) -> int:
    return sum(batch.num_graphs for batch in batches())


def _checksum(batches: Iterable[Any]) -> int:
    """Changes if a click goes to another user, or to another place among the user's clicks."""
    total = 0
    for batch in batches:
        places = torch.arange(batch.num_nodes) - batch.ptr[batch.batch]
        total += int((places * (batch.item + batch.t % 1000)).sum())
    return total


def _speeds(folder: Path, rows: int, rows_per_user: int, repeats: int) -> list[list[str]]:
    path = _log(folder, rows, rows_per_user)
    scans = []
    for _ in range(min(repeats, 3)):
        data = _without_an_index(path, num_workers=0)
        start = time.perf_counter()
        len(data.train_dataloader())
        scans.append(time.perf_counter() - start)

    grouped = _grouped_by_polars(path)
    assert _checksum(data.train_dataloader()) == _checksum(_data_for_each(*grouped))
    rivals = {
        "polars, and a `Data` for each user": lambda: _data_for_each(*_grouped_by_polars(path)),
        "The same with the grouped log kept in memory": lambda: _data_for_each(*grouped),
    }
    sides = {"ours": data.train_dataloader, **rivals}
    rates = turns({name: partial(_count, batches) for name, batches in sides.items()}, repeats)
    scan = f"{statistics.median(scans):.1f}"
    return [
        [f"{rows:,}", str(rows_per_user), name, ratio(rates["ours"], rates[name]), scan] for name in rivals
    ]


def _scan(path: Path) -> int:
    return len(_without_an_index(path).train_dataloader())


def _scan_and_epoch(path: Path, **settings: Any) -> int:
    return _count(_without_an_index(path, **settings).train_dataloader)


def _peaks(path: Path) -> list[str]:
    works = [_scan, partial(_scan_and_epoch, shuffle_buffer=_SMALL_BUFFER), _scan_and_epoch]
    peaks = [peak(partial(work, path))[1] for work in works]
    return [f"{number:,}" for number in (pq.read_metadata(path).num_rows, *peaks)]
