"""Small events, and the settings that read them."""

import awkward as ak
import numpy as np
import pytest
from lightning.pytorch import Trainer

from jaggraph import EventDataModule

NETWORKS = ["deepsets", "edgeconv", "transformer", "gru"]
PADS = [pytest.param(None, id="graph"), pytest.param({}, id="dense")]
NODES = {"x": ["a", "b", "a * b"], "pos": ["a", "b"]}


def events(sizes, seed=0):
    """Events in which `label` and `direction` follow from the mean of `a`, and `role` from `b`."""
    rng = np.random.default_rng(seed)
    sizes = np.asarray(sizes)
    total, label = sizes.sum(), np.arange(len(sizes)) % 2
    a = rng.normal(size=total) + 3 * np.repeat(label, sizes)
    b = rng.normal(size=total)
    nodes = {
        "a": a.astype(np.float32),
        "b": b.astype(np.float32),
        "role": (b > 0).astype(np.int32),
        "pose": rng.normal(size=(total, 5, 2)).astype(np.float32),
    }
    others = sizes[::-1] // 3
    return ak.Array(
        {name: ak.unflatten(values, sizes) for name, values in nodes.items()}
        | {
            "other": ak.unflatten(rng.normal(size=others.sum()).astype(np.float32), others),
            "label": label,
            "direction": np.pi * label + rng.normal(0, 0.1, len(sizes)),
            "static": 1000 + 100 * label + rng.normal(size=len(sizes)),
        }
    )


def module(sizes, **settings):
    sample = events(sizes)
    defaults = {"nodes": NODES, "event": {"y": "label"}, "batch_size": 16, "num_workers": 0}
    return EventDataModule(train=sample, val=sample, test=sample, predict=sample, **defaults | settings)


def whole(data):
    """The only batch of the validation split, in the events' order."""
    (batch,) = data.val_dataloader()
    return batch


def trainer(**settings):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(accelerator="cpu", enable_model_summary=False, **quiet | settings)
