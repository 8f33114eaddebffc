"""Shapes of data that users have, each with our settings and with what they would write by hand.

The scripts mix less than jaggraph does, and have no ranks, resuming or checks.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.lib.recfunctions import structured_to_unstructured

from benchmarks import jets
from benchmarks.timing import scaled
from jaggraph import EventDataModule


class Shape(NamedTuple):
    """`rival` goes through an epoch as `settings` do. If it makes batches, it gives the `x` of each."""

    title: str
    settings: dict[str, Any]
    rival_name: str
    rival: Callable[[], Iterable[Any]]

    def loader(self, **more: Any) -> Any:
        """That of a new data module, so that nothing is left in memory."""
        return EventDataModule(**self.settings | more).train_dataloader()


# Whole collider events: several short lists, each with a cut


def lists(folder: Path, files: int = 40, rows: int = 30_000, count: int = 5, fields: int = 6) -> Shape:
    rows = scaled(rows)
    columns = {f"c{n}": [f"c{n}_v{field}" for field in range(fields)] for n in range(count)}
    paths = [folder / f"lists_{rows}_{count}_{fields}/{number:04}.parquet" for number in range(files)]
    for seed, path in enumerate(paths):
        _write(path, partial(_collisions, seed, rows, columns))

    nodes = {
        name: {"x": [f"log({first})", *rest], "cut": f"{first} > 0.3"}
        for name, (first, *rest) in columns.items()
    }
    settings = {"train": paths, "nodes": nodes, "event": {"y": "label"}, "batch_size": jets.BATCH}
    title = f"{count} lists of {fields} fields with cuts, in {files} files of {rows:,} rows"
    script = partial(_list_script, paths, columns, files_at_once=max(scaled(90_000) // rows, 1))
    return Shape(title, settings | {"cut": "count(c0_v0) >= 2"}, "an awkward script", script)


def _collisions(seed: int, rows: int, columns: dict[str, list[str]]) -> dict[str, Any]:
    """The first list has five items on average, and the others one."""
    rng = np.random.default_rng(seed)
    events = {"label": rng.integers(2, size=rows)}
    for number, names in enumerate(columns.values()):
        counts = rng.poisson(1 if number else 5, rows)
        for name in names:
            events[name] = ak.unflatten(rng.random(counts.sum(), np.float32) + 0.1, counts)
    return events


def _list_script(paths: list[Path], columns: dict[str, list[str]], files_at_once: int) -> Iterator[Any]:
    rng = np.random.default_rng(0)
    for first in range(0, len(paths), files_at_once):
        tables = [pq.read_table(path, use_threads=False) for path in paths[first : first + files_at_once]]
        events = ak.from_arrow(pa.concat_tables(tables).combine_chunks())
        events = events[ak.num(events.c0_v0) >= 2]
        events = events[rng.permutation(len(events))]

        collections = []
        for names in columns.values():
            nodes = ak.zip({name: events[name] for name in names})
            nodes = nodes[nodes[names[0]] > 0.3]
            leading, *others = map(ak.to_numpy, ak.unzip(ak.flatten(nodes)))
            offsets = np.append(0, ak.to_numpy(ak.num(nodes)).cumsum())
            collections.append((offsets, np.stack([np.log(leading), *others], axis=1)))

        for start in range(0, len(events), jets.BATCH):
            batch = []
            for offsets, x in collections:
                ptr = offsets[start : start + jets.BATCH + 1]
                event_of_node = np.arange(len(ptr) - 1).repeat(np.diff(ptr))
                batch.append(list(map(torch.from_numpy, (x[ptr[0] : ptr[-1]], ptr - ptr[0], event_of_node))))
            yield batch[0][0]


# Flavour tagging: one HDF5 table of padded tracks, with many narrow fields and a mask

_PADDED_BATCH = 4000


def padded(folder: Path, rows: int = 200_000, length: int = 40, halves: int = 10, small: int = 9) -> Shape:
    import h5py  # The GPU check imports this module, and must do without extras.

    rows = scaled(rows)
    features = [(f"f{n}", "f2") for n in range(halves)] + [(f"n{n}", "u1") for n in range(small)]
    names = [name for name, _ in features]
    path = folder / f"padded_{rows}_{length}_{halves}_{small}.h5"
    if not path.exists():
        rng = np.random.default_rng(0)
        tracks = np.zeros((rows, length), [*features, ("origin", "i4"), ("valid", "?")])
        valid = np.arange(length) < rng.poisson(length // 4, rows)[:, None]
        tracks["valid"] = valid
        for name in [*names, "origin"]:
            tracks[name][valid] = 5 * rng.random(valid.sum())
        with h5py.File(path.with_suffix(".part"), "w") as file:
            file["tracks"] = tracks
            file["label"] = rng.integers(4, size=rows)
        path.with_suffix(".part").rename(path)

    nodes = {"x": [f"tracks.{name}" for name in names], "extra": {"origin": "tracks.origin"}}
    settings = {"train": path, "nodes": nodes | {"cut": "tracks.valid"}, "event": {"y": "label"}}
    settings |= {"pad": {"length": length}, "batch_size": _PADDED_BATCH}
    title = f"Padded HDF5: {rows:,} rows of {length} tracks with {len(names) + 2} fields"
    return Shape(title, settings, "slices of whole batches", partial(_padded_script, path, names))


def _padded_script(path: Path, names: list[str]) -> Iterator[Any]:
    """As Salt reads them: only the order of the batches is shuffled."""
    import h5py

    with h5py.File(path) as file:
        for start in np.random.default_rng(0).permutation(range(0, len(file["label"]), _PADDED_BATCH)):
            rows = slice(start, start + _PADDED_BATCH)
            tracks = file["tracks"][rows]
            x = torch.from_numpy(structured_to_unstructured(tracks[names], np.float32))
            mask = torch.from_numpy(tracks["valid"].copy())
            x[~mask] = 0
            assert x.isfinite().all()
            batch = x, mask, torch.from_numpy(tracks["origin"].astype(np.int64)), file["label"][rows]
            yield batch[0]


# JetClass's 17 features, in the small row groups that weaver's converter writes

_KINDS = ["is_charged_hadron", "is_neutral_hadron", "is_photon", "is_electron", "is_muon"]


def jetclass(folder: Path, files: int = 40, rows: int = 10_000, row_group: int = 1000) -> Shape:
    rows = scaled(rows)
    paths = [folder / f"jetclass_{rows}_{row_group}/{number:04}.parquet" for number in range(files)]
    for seed, path in enumerate(paths):
        _write(path, partial(_jets, seed, rows), row_group_size=row_group, compression="lz4")

    impact = ["tanh(d0)", "tanh(dz)", "clip(d0err, 0, 1)", "clip(dzerr, 0, 1)"]
    x = [*jets.X[:-2], "charge", *_KINDS, *impact, *jets.POS]
    settings = {"train": paths, "define": {"pt": "hypot(part_px, part_py)"}, "event": {"y": "label"}}
    settings |= {"nodes": {"x": x, "pos": jets.POS}, "batch_size": jets.BATCH}
    title = f"JetClass's 17 features: {files} files of {rows:,} rows, in row groups of {row_group:,}"
    return Shape(title, settings, "pyarrow's decode alone", partial(_decode, paths))


def _jets(seed: int, rows: int) -> dict[str, Any]:
    events = {
        name: ak.from_arrow(pa.array(values)) for name, values in jets.columns(seed, rows, "lists").items()
    }
    counts = ak.to_numpy(ak.num(events["part_px"]))
    rng = np.random.default_rng(seed)
    kind = rng.choice(len(_KINDS), counts.sum(), p=[0.5, 0.1, 0.38, 0.01, 0.01])
    is_track = kind == 0
    values = {name: (kind == number).astype(np.int32) for number, name in enumerate(_KINDS)}
    values["charge"] = rng.choice(np.float32([-1, 1]), len(kind)) * is_track
    values |= {name: rng.random(len(kind), np.float32) * is_track for name in ("d0", "dz", "d0err", "dzerr")}
    return events | {name: ak.unflatten(each, counts) for name, each in values.items()}


def _decode(paths: list[Path]) -> Iterator[Any]:
    for path in paths:
        with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            yield from file.iter_batches(8192, use_threads=False)


def _write(path: Path, make: Callable[[], dict[str, Any]], **options: Any) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        ak.to_parquet(ak.Array(make()), path.with_suffix(".part"), **options)
        path.with_suffix(".part").rename(path)
