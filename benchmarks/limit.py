"""The limit for a first epoch: pyarrow decoding every column of the files, and doing nothing else."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.timing import fastest

_READING = {
    "buffer_size=65536": {"buffer_size": 1 << 16},
    "memory_map=True": {"memory_map": True},
}


def decode(paths: list[Path], rows: int = 1024, reading: str = "buffer_size=65536") -> int:
    """Runs `iter_batches` through the files, and gives their rows."""
    total = 0
    for path in paths:
        with pq.ParquetFile(path, pre_buffer=False, **_READING[reading]) as file:
            total += sum(map(len, file.iter_batches(rows, use_threads=False)))
    return total


def best(paths: list[Path], sizes: tuple[int, ...] = (512, 2048, 8192)) -> tuple[str, Callable[[], int]]:
    """The name of the fastest setting on the first file, and a function that decodes all files with it."""
    settings = {f"batch_size={rows}, {reading}": (rows, reading) for rows in sizes for reading in _READING}
    name = fastest({name: partial(decode, paths[:1], *each) for name, each in settings.items()}, 3)
    return f"pyarrow iter_batches ({name})", partial(decode, paths, *settings[name])
