"""Rows with lists, vectors, structs and text, and settings that use most of what a recipe can."""

import awkward as ak
import lightning
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from jaggraph import EventDataModule

FLOATS = pa.list_(pa.float32())
SCHEMA = pa.schema(
    {"e": FLOATS, "u": FLOATS, "v": FLOATS, "kind": pa.list_(pa.int8()), "owner": pa.list_(pa.int32())}
    | {"xyz": pa.list_(FLOATS), "jets": pa.list_(pa.struct({"pt": pa.float32(), "flavour": pa.int16()}))}
    | {"mass": pa.float64(), "label": pa.int32(), "trigger": pa.string(), "odd name": pa.bool_()}
)


def random_rows(count=40, seed=0):
    """Dicts of NumPy arrays. Coordinates lie on a grid, so that distances are exact and often tie."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        n, jets = int(rng.integers(1, 12)) * (number % 7 != 3), int(rng.integers(4))
        floats = {
            "e": rng.integers(0, 9, n) / 4,
            "xyz": rng.normal(size=(n, 3)),
            "jets.pt": 1 + rng.random(jets),
        }
        floats |= {name: rng.integers(-4, 5, n) / 2 for name in "uv"}
        rows.append(
            {name: values.astype(np.float32) for name, values in floats.items()}
            | {"kind": rng.integers(3, size=n), "owner": rng.integers(3, size=n)}
            | {"jets.flavour": rng.integers(5, size=jets), "mass": np.float64(rng.integers(1, 40))}
            | {
                "label": rng.integers(3),
                "trigger": np.str_(rng.choice(["e", "mu"])),
                "odd name": rng.random(()) > 0.5,
            }
        )
    return rows


def as_table(rows):
    def record(row):
        jets = zip(row["jets.pt"].tolist(), row["jets.flavour"].tolist(), strict=True)
        own = {name: np.asarray(values).tolist() for name, values in row.items()}
        return own | {"jets": [{"pt": pt, "flavour": flavour} for pt, flavour in jets]}

    return pa.Table.from_pylist(list(map(record, rows)), SCHEMA)


def write(path, rows, row_group_size=None):
    pq.write_table(as_table(rows), path, row_group_size)
    return path


def as_array(rows):
    return ak.from_arrow(as_table(rows))


def reloaded(data, path, without=(), **changes):
    """`data` through a checkpoint, less the entries of its state that are named in `without`."""
    state = {key: value for key, value in data.state_dict().items() if key not in without}
    checkpoint = {"datamodule_hyper_parameters": dict(data.hparams), "EventDataModule": state}
    torch.save(checkpoint | {"pytorch-lightning_version": lightning.__version__}, path)
    return EventDataModule.load_from_checkpoint(path, weights_only=True, **changes)


DEFINE = {"r": "hypot(u, v)", "share": "e / maximum(sum(e), 1)", "e": "e * 2", "near": "r < 2.5"}
HITS = {
    "x": ["log(e)", "share", "xyz", "mass", "kind in [0, 2]"],
    "pos": ["u", "v"],
    "extra": {"kind": "kind"},
}
EVENT = {
    "y": "label",
    "g": ["log(mass)", 'col("odd name")'],
    "t": 'code(trigger, ["e", "mu"])',
    "m": "float64(mass)",
}
COMMON = {"define": DEFINE, "event": EVENT, "missing": -9}
ATTR = ["source(e) - target(e)", "delta", "source(xyz)", "distance", "mass"]
SETTINGS = {
    name: COMMON | own
    for name, own in {
        "graph": {
            "nodes": HITS | {"cut": "near", "sort_by": "-e", "limit": 6, "standardize": True},
            "cut": {"all": "mass > 3", "train": "label != 1", "predict": "3 < mass < 37"},
            "edges": {"k": 3, "cut": "source(kind) <= target(kind)", "attr": ATTR}
            | {"extra": {"same": "source(owner) == target(owner)"}},
            "reweight": {"by": "label", "flatten": {"mass": [0, 10, 20, float("inf")]}},
        },
        "undirected": {
            "nodes": HITS | {"limit": 5, "keep": "random"},
            "edges": {"k": 3, "radius": 2, "undirected": True, "loop": True, "period": [None, 4.25]}
            | {"attr": ["delta"], "on_device": True},
            "reweight": {"by": "label", "base": "mass - 2", "cap": 1.5},
        },
        "wrapped": {
            "nodes": HITS | {"keep": "last", "standardize": True},
            "pad": {"length": 7, "multiple": 4, "mode": "wrap", "side": "left", "channels_first": True},
            "edges": {"k": 2, "attr": ATTR},
        },
        "padded": {
            "nodes": {"x": "xyz[:, :2]", "extra": {"kind": "kind", "near": "near"}, "standardize": True},
            "pad": {"value": {"x": float("nan"), "kind": -1, "near": 1}},
        },
        "exploded": {
            "explode": "jets",
            "nodes": {"x": ["e / jets.pt", "r"], "pos": ["u"], "cut": "owner == subentry()"}
            | {"standardize": True, "limit": 2, "keep": "random"},
            "event": {"y": "jets.flavour"},
            "cut": "jets.pt > 1.2",
            "edges": {"k": 2},
        },
        "named": {
            "nodes": {"hit": HITS, "jet": {"pos": ["jets.flavour", "1"]}},
            "edges": {"in": {"source": "hit", "target": "jet", "k": 2, "attr": ["distance"]}},
        },
        "named and padded": {
            "nodes": {"hit": HITS, "jet": {"pos": ["jets.flavour", "1"]}},
            "edges": {"in": {"source": "hit", "target": "jet", "k": 2, "attr": ["distance"]}},
            "pad": {"hit": {"side": "left"}},
        },
        "pairs of a crop": {
            "nodes": HITS | {"sort_by": "u", "limit": 4, "keep": "window"},
            "pad": {"side": "left"},
            "edges": {"radius": 2, "attr": ATTR},
        },
        "mask": {
            "nodes": {"hit": {"x": ["e"]}, "jet": {"x": ["jets.pt"]}},
            "edges": {
                "in": {"source": "hit", "target": "jet", "cut": "source(kind) == target(jets.flavour)"}
            },
            "pad": {"hit": {"side": "left"}},
        },
        "windows": {
            "define": {"w": "windows(e, 3, 2)"},
            "explode": "w",
            "nodes": {"x": "w[:-1]"},
            "event": {"y": "w[-1]"},
            "edges": {"attr": ["source(w[:-1]) - target(w[:-1])"]},
        },
        "table": {"event": EVENT | {"n": "count(e)"}},
    }.items()
}
