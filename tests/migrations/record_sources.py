"""Records runs of release 0.3 on every format, and on settings whose meaning has changed since.

Each run stops in the middle of its first epoch. `stored/sources/NAME.ckpt` is its checkpoint, and
`stored/sources/runs.json` has what the release itself gave from there on. They never change. This script made
them, with that release first in `PYTHONPATH`.
"""

import json
import os
import warnings
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from lightning.pytorch import LightningModule

from jaggraph import EventDataModule, PredictionWriter
from tests.formats.formats import SUFFIXES, write_as
from tests.migrations.record import STORED, trainer

FOLDER = STORED / "sources"
HITS = {"files": "hits/*.csv", "group_by": "id", "join": {"truth": {"files": "truth.csv", "key": "id"}}}
FRIENDS = {"files": "parquet", "join": {"friend": {"files": "ttree"}}}
COMMON = {
    "val": 0.15,
    "test": 0.1,
    "nodes": {"x": ["e"], "standardize": True},
    "event": {"id": "id"},
    "batch_size": 5,
    "shuffle_buffer": 30,
    "seed": 3,
    "num_workers": 0,
}
RUNS = {
    **{kind: {"train": kind} for kind in SUFFIXES},
    "csv": {"train": HITS, "event": {"id": "id", "y": "truth.label"}},
    "xyz": {"train": "slabs.xyz", "nodes": {"x": ["positions"], "standardize": True}},
    "friends": {"train": FRIENDS, "event": {"id": "id", "other": "friend.id"}},
    "folders": {"train": "folders"},
    "sorted": {
        "train": "sorted.parquet",
        "val": 0.002,
        "test": 0.002,
        "event": {"id": "id", "y": "id / 7"},
        "batch_size": 500,
        "shuffle_buffer": 2000,
    },
    "numpy reducer": {
        "train": "points.parquet",
        "define": {"size": "np.max(np.abs(pos))"},
        "nodes": {"x": ["pos / size"], "standardize": True},
        "cut": "np.max(np.max(pos)) > 1",
    },
    "fixed list": {
        "train": "points.parquet",
        "define": {"moved": "pos - 2 * origin"},
        "nodes": {"x": ["moved", "pos * origin"], "standardize": True},
        "event": {"id": "id", "scaled": "cell * origin"},
    },
    "float64 columns": {
        "train": "parquet",
        "nodes": {"x": ["float64(e)", "float64(e / 3)"], "standardize": True},
    },
    "slab": {
        "train": "slabs.xyz",
        "nodes": {"x": ["positions"], "pos": "positions"},
        "edges": {"radius": 3.1, "cell": "cell"},
    },
    "dates": {
        "train": "visits.csv",
        "nodes": None,
        "event": {"id": "id", "fold": "hash(day) % 5"},
        "cut": "hash(day) % 7 != 0 and day > '2024-01-03'",
    },
    "text order": {
        "train": {"files": "visits.csv", "group_by": "patient"},
        "nodes": {"x": ["id"], "sort_by": "ward"},
        "event": {"id": "patient", "early": "sum(ward < 'c')", "first": "argsort(ward)[0]"},
    },
    "coarse": {"train": "points.parquet", "nodes": None, "event": {"id": "id", "time": ["time"]}},
}


def settings_of(name):
    return COMMON | RUNS[name]


def values_of(batches):
    """The ids of all events, and the first few values of every other tensor."""
    batches = [batch if isinstance(batch, dict) else batch.to_dict() for batch in batches]
    values = {"id": [number for batch in batches for number in batch["id"].tolist()]}
    for name, tensor in batches[0].items():
        if name != "id":
            values[name] = {"dtype": str(tensor.dtype), "shape": list(tensor.shape)}
            values[name]["start"] = tensor.flatten()[:12].tolist()
    return values


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.tested = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        self.trained.append(batch["id"].tolist())
        return 0 * self.weight.sum()

    def test_step(self, batch):
        self.tested.append(batch)

    def predict_step(self, batch):
        return {"twice": 2 * batch["id"], "x": batch["x"].repeat(1, 2)}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def sized(first, count):
    ids = np.arange(first, first + count)
    sizes = 1 + ids % 3
    return {"id": ids, "e": ak.unflatten((ids.repeat(sizes) / 4).astype(np.float32), sizes)}


def write_lines(path, lines):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def write_files():
    for name, first in (("a", 0), ("b", 70)):
        for kind in SUFFIXES:
            write_as(kind, f"{kind}/{name}", sized(first, 70), block=40)
        write_as("parquet", f"folders/{name}/events", sized(first, 70))
        hits = (f"{n},{n / 4}" for n in range(first, first + 70) for _ in range(1 + n % 3))
        write_lines(f"hits/{name}.csv", ["id,e", *hits])
    write_lines("truth.csv", ["id,label", *(f"{n},{n % 2}" for n in range(140))])

    cell = 'Lattice="3 0 0 0 3 0 0 0 3" Properties=species:S:1:pos:R:3 pbc="T T F"'
    write_lines("slabs.xyz", [f"1\n{cell} id={n}\nCu {n / 50} 0.5 1" for n in range(70)])

    wards = ["d", "B", "ab", "c", "a"]
    visits = (f"{n},{n // 3},2024-{1 + n // 28:02}-{1 + n % 28:02},{wards[n % 5]}" for n in range(210))
    write_lines("visits.csv", ["id,patient,day,ward", *visits])

    rng = np.random.default_rng(0)
    points = {
        "id": np.arange(70),
        "pos": ak.from_regular(ak.Array(rng.integers(-4, 5, (70, 3, 3)).astype(np.float32)), axis=1),
        "origin": rng.integers(1, 9, (70, 3)).astype(np.float32),
        "cell": rng.integers(1, 9, (70, 3, 3)).astype(np.float32),
        "time": 1.7e9 + np.arange(70) // 2 * 150 + np.arange(70) % 10 * 130,
    }
    write_as("parquet", "points", points)

    ids = np.arange(12_000)
    table = pa.table({"id": ids, "e": pa.ListArray.from_arrays(np.arange(12_001), ids % 9)})
    encodings = dict.fromkeys(["id", "e.list.element"], "DELTA_BINARY_PACKED")
    pq.write_table(table, "sorted.parquet", use_dictionary=False, column_encoding=encodings)


def record(name):
    data, stopped, run = EventDataModule(**settings_of(name)), Model(), trainer(max_steps=4)
    run.fit(stopped, data)
    run.save_checkpoint(f"{name}.ckpt")
    resumed = Model()
    trainer(max_epochs=1).fit(resumed, EventDataModule(**settings_of(name)), ckpt_path=f"{name}.ckpt")
    return {
        "rest": summary(resumed.trained),
        "val": values_of(data.val_dataloader()),
        "test": values_of(data.test_dataloader()),
    }


def summary(batches):
    """The ids of each batch, or for a large one their sum."""
    return [ids if len(ids) < 10 else sum(ids) for ids in batches]


def predict(path, **writer):
    data = EventDataModule.load_from_checkpoint("parquet.ckpt", predict="parquet")
    trainer(callbacks=[PredictionWriter(path, per_node=["x"], **writer)]).predict(Model(), data)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    FOLDER.mkdir()
    os.chdir(FOLDER)
    write_files()
    runs = ",\n".join(f"{json.dumps(name)}: {json.dumps(record(name))}" for name in RUNS)
    Path("runs.json").write_text(f"{{\n{runs}\n}}\n")
    for suffix in ("parquet", "root", "h5"):
        predict(f"scores/{{stem}}.{suffix}")
