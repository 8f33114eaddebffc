"""An epoch from each file format, against its own library decoding the same columns and nothing else."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import awkward as ak
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import uproot

from benchmarks import jets, limit
from benchmarks.timing import fastest, ratio, table, turns, typical

_FILES, _ROWS, _BLOCK, _SLOTS = 2, 50_000, 5_000, 128


def _write_root(kind: str, compression: Any, events: Any, path: Path) -> None:
    arrays = ak.from_arrow(events)
    first, *rest = ({k: arrays[k][n : n + _BLOCK] for k in jets.COLUMNS} for n in range(0, _ROWS, _BLOCK))
    with uproot.recreate(path, compression=compression) as file:
        tree = getattr(file, kind)("Events", first)
        for block in rest:
            tree.extend(block)


def _write_ipc(compression: str | None, events: Any, path: Path) -> None:
    with pa.ipc.new_file(
        path, events.schema, options=pa.ipc.IpcWriteOptions(compression=compression)
    ) as file:
        file.write_table(events, _BLOCK)


def _write_hdf5(compression: str | None, events: Any, path: Path) -> None:
    """Padded arrays and a mask, as SPANet's and ATLAS's files are."""
    arrays = ak.from_arrow(events)
    columns = {"mask": np.arange(_SLOTS) < ak.to_numpy(ak.num(arrays["part_px"]))[:, None]}
    for name in jets.COLUMNS:
        values = arrays[name]
        padded = (
            values
            if values.ndim == 1
            else ak.fill_none(ak.pad_none(values, _SLOTS, clip=True), np.float32(0))
        )
        columns[name] = ak.to_numpy(padded)
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            chunks = (1000, *values.shape[1:]) if compression else None
            file.create_dataset(name, data=values, chunks=chunks, compression=compression)


def _decode_root(paths: list[Path], rows: int) -> int:
    total = 0
    for path in paths:
        with uproot.open(path, array_cache=None, handler=uproot.MemmapSource) as file:
            total += sum(map(len, file["Events"].iterate(filter_name=jets.COLUMNS, step_size=rows)))
    return total


def _decode_ipc(paths: list[Path], opener: Callable[[str], Any]) -> int:
    total = 0
    for path in paths:
        with opener(str(path)) as stream:
            file = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
            total += sum(len(file.get_batch(n)) for n in range(file.num_record_batches))
    return total


def _decode_hdf5(paths: list[Path], rows: int) -> int:
    total = 0
    for path in paths:
        with h5py.File(path) as file:
            datasets = list(file.values())
            total += sum(max(len(each[n : n + rows]) for each in datasets) for n in range(0, _ROWS, rows))
    return total


# Each library is timed in two ways, and the faster counts.
_ROOT = [partial(_decode_root, rows=rows) for rows in (_BLOCK, _ROWS)]
_IPC = [partial(_decode_ipc, opener=opener) for opener in (pa.OSFile, pa.memory_map)]
_HDF5 = [partial(_decode_hdf5, rows=rows) for rows in (1000, _ROWS)]
_PARQUET = [partial(limit.decode, rows=rows) for rows in (1024, 8192)]
_write_parquet = partial(pq.write_table, compression="zstd", use_dictionary=False)
FORMATS: dict[str, tuple[Any, list[Any]]] = {
    "Parquet, zstd": (_write_parquet, _PARQUET),
    "TTree, zlib": (partial(_write_root, "mktree", uproot.ZLIB(1)), _ROOT),
    "TTree, lz4": (partial(_write_root, "mktree", uproot.LZ4(1)), _ROOT),
    "RNTuple, zstd": (partial(_write_root, "mkrntuple", uproot.ZSTD(5)), _ROOT),
    "HDF5, gzip": (partial(_write_hdf5, "gzip"), _HDF5),
    "HDF5, lzf": (partial(_write_hdf5, "lzf"), _HDF5),
    "HDF5, uncompressed": (partial(_write_hdf5, None), _HDF5),
    "Arrow, zstd": (partial(_write_ipc, "zstd"), _IPC),
    "Arrow, lz4": (partial(_write_ipc, "lz4"), _IPC),
    # A memory map would decode nothing at all, so the library must at least read the bytes.
    "Arrow, uncompressed": (partial(_write_ipc, None), _IPC[:1]),
}


def files(folder: Path, name: str) -> list[Path]:
    """The benchmark's jets in that format, made if they are not there."""
    paths = []
    for source in jets.files(folder, _FILES, _ROWS):
        paths.append(source.with_name(f"{source.stem}_{name.replace(', ', '_')}"))
        if not paths[-1].exists():
            draft = paths[-1].with_suffix(".part")
            FORMATS[name][0](pq.read_table(source), draft)
            draft.rename(paths[-1])
    return paths


def module(paths: list[Path], name: str, nodes: Any = (), **more: Any) -> Any:
    return jets.module(paths, dict(nodes) | ({"cut": "mask"} if name.startswith("HDF5") else {}), **more)


def _epoch(paths: list[Path], name: str) -> int:
    # The buffer holds half of the events, so that the loader streams.
    return jets.epoch(module(paths, name, shuffle_buffer=_ROWS))


def run(folder: Path, repeats: int) -> None:
    header = ["Format", "Its library alone (events/s)", "An epoch (events/s)", "Share"]
    table("Formats", header, _rows(folder, repeats))


def _rows(folder: Path, repeats: int) -> Iterator[list[str]]:
    expected = jets.module(jets.files(folder, _FILES, _ROWS), {"limit": _SLOTS}, shuffle_buffer=0).preview()
    for name, (_, decoders) in FORMATS.items():
        paths = files(folder, name)
        first = module(paths, name, {"limit": _SLOTS}, shuffle_buffer=0).preview()
        torch.testing.assert_close(first.to_dict(), expected.to_dict())
        ways = {str(number): partial(decode, paths) for number, decode in enumerate(decoders)}
        theirs, ours = turns(
            {"library": ways[fastest(ways)], "ours": partial(_epoch, paths, name)}, repeats
        ).values()
        yield [name, typical(theirs), typical(ours), ratio(ours, theirs)]
