"""Records the states in `stored/`. They never change: every later release must open them.

To add those of a release, run this with that release first in `PYTHONPATH`, and its name as the argument.
It uses only what the first release has.
"""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import awkward as ak
import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from jaggraph import EventDataModule

STORED = Path(__file__).with_name("stored")
GROUPS = {"rare": "events/b.parquet", "common": "events/[ac].parquet"}
MIX = {"train": GROUPS, "mix": {"rare": 1, "common": 2}}
LOADERS = {
    "plain": {},
    "fractions": {"cut": "id % 7 != 0", "val": 0.15, "test": 0.1},
    "budget": {"batch_size": None, "node_budget": 20},
    "epoch size": {"epoch_size": 100},
    "mix": MIX | {"pad": {"bucket": True}},
}
TRAINED = {
    "train": GROUPS,
    "val": 0.2,
    "test": 0.1,
    "nodes": {"x": ["e"], "standardize": True},
    "event": {"y": "group()", "id": "id"},
    "reweight": {"by": "group()"},
}


def module(**settings):
    common = {"train": "events", "nodes": {"x": ["e"]}, "event": {"id": "id"}, "num_workers": 0}
    return EventDataModule(**common | {"batch_size": 5, "shuffle_buffer": 30, "seed": 3} | settings)


def loaders(settings, world, state=None):
    made = []
    for rank in range(world):
        data = module(**settings)
        data._host.ranks = lambda rank=rank: (rank, world, 1)
        made.append(data.train_dataloader())
        if state:
            made[-1].load_state_dict(state)
    return made


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.trained = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.trained += batch["id"].tolist()
        return self.net(batch.x).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def trainer(**limits):
    quiet = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]
    return Trainer(accelerator="cpu", limit_val_batches=0, **dict.fromkeys(quiet, False), **limits)


def write_events():
    Path("events").mkdir()
    for name, (first, count) in {"a": (0, 70), "b": (70, 30), "c": (100, 80)}.items():
        numbers = np.arange(first, first + count)
        e = ak.unflatten(numbers.repeat(1 + numbers % 5).astype(np.float32), 1 + numbers % 5)
        ak.to_parquet(ak.Array({"id": numbers, "e": e}), f"events/{name}.parquet", row_group_size=40)


def record_loaders(settings, worlds):
    """Each number of ranks takes two batches of epoch 0; the last then shows what it would have given."""
    state, trained = None, []
    for world in worlds:
        for loader in loaders(settings, world, state):
            trained += ids(islice(loader, 2))
        state = loader.state_dict()
    rest = [ids(loader) for loader in loaders(settings, world, state)]
    return {"state": state, "trained": trained, "rest": rest}


def main(release):
    STORED.mkdir(exist_ok=True)
    os.chdir(STORED)
    if not Path("events").exists():
        write_events()
    record = {name: record_loaders(settings, [2]) for name, settings in LOADERS.items()}
    if release != "0.1":
        record |= {f"{name}, twice": record_loaders(settings, [3, 2]) for name, settings in LOADERS.items()}
    data, model, fitting = module(**TRAINED), Model(), trainer(max_steps=4)
    fitting.fit(model, data)
    fitting.save_checkpoint(f"{release}.ckpt")
    record["checkpoint"] = {"trained": model.trained}
    for split in ("val", "test"):
        batches = list(getattr(data, f"{split}_dataloader")())
        record["checkpoint"][split] = {
            name: torch.cat([batch[name] for batch in batches])
            .flatten()
            .tolist()[: None if name == "id" else 6]
            for name in ("id", "x", "y", "weight")
        }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in record.items())
    Path(f"{release}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main(sys.argv[1])
