"""Jobs that the first release runs and today's code takes over. Run as a script, it does the release's part.

It uses only what that release has, so nothing here may be changed to a newer spelling.
"""

import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import awkward as ak
import numpy as np
import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing._internal.distributed.fake_pg import FakeStore

import jaggraph
from jaggraph import EventDataModule, PredictionWriter
from jaggraph._cli.main import main as command
from jaggraph._train.main import main as jaggraph_train
from jaggraph.models import EventModel

SAVED_AT = 3  # batches into the second epoch
NODES = {"x": ["log(e)", "u"], "pos": ["u", "v"]}
GROUPS = {"common": "events/[0-4].parquet", "rare": "events/5.parquet"}
LOADERS = {
    "plain": {},
    "cut and fractions": {"cut": "id % 7 != 0", "val": 0.15, "test": 0.1},
    "node budget": {"batch_size": None, "node_budget": 60},
    "mix": {"train": GROUPS, "mix": {"common": 1, "rare": 1}},
    "mix and bucket": {"train": GROUPS, "mix": {"common": 1, "rare": 1}, "pad": {"bucket": True}},
    "epoch size": {"epoch_size": 400},
    "random nodes": {"nodes": NODES | {"limit": 3, "keep": "random"}},
}
RANKS = [(0, 1), (5, 8)]  # rank and world size
MODELS = {
    "edgeconv": {"edges": {"k": 3, "attr": ["distance"]}},
    "deepsets": {},
    "transformer": {"pad": {"length": 8}},
    "gru": {"pad": {}},
}


def write_events():
    """Six files of one class each, the last of them small."""
    rng, first = np.random.default_rng(0), 0
    Path("events").mkdir()
    for number, count in enumerate([150, 90, 120, 100, 110, 30]):
        sizes = rng.integers(12, size=count)
        nodes = {"e": rng.exponential(1 + number, sizes.sum())}
        nodes["u"], nodes["v"] = rng.normal(size=(2, sizes.sum()))
        columns = {name: ak.unflatten(values.astype(np.float32), sizes) for name, values in nodes.items()}
        columns |= {"id": first + np.arange(count), "label": np.full(count, number % 2)}
        ak.to_parquet(ak.Array(columns), f"events/{number}.parquet", row_group_size=40)
        first += count


def jitter(batch, generator):
    batch["x"] = batch["x"] + torch.rand(batch["x"].shape, generator=generator)
    return batch


def module(**settings):
    common = {"train": "events", "nodes": NODES, "event": {"y": "label"}, "augment": jitter}
    return EventDataModule(**common | {"batch_size": 8, "shuffle_buffer": 100, "seed": 4} | settings)


def model_module(network):
    settings = {"nodes": NODES | {"standardize": True}, "reweight": {"by": "label"}, "cut": "id % 7 != 0"}
    return module(**settings, val=0.2, batch_size=64, **MODELS[network])


def tensors(batch):
    values = batch if isinstance(batch, dict) else batch.to_dict()
    return {name: value.clone() for name, value in values.items()}


@contextmanager
def as_rank(rank, world):
    """Makes this process one rank of many. A loader that is iterated by hand never calls the others."""
    torch.distributed.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


class Batches(Callback):
    """Keeps the training batches."""

    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, model, batch, index):
        self.seen.append(tensors(batch))


def trainer(*callbacks):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    return Trainer(
        accelerator="cpu", max_epochs=2, callbacks=list(callbacks), enable_checkpointing=saves, **quiet
    )


def predict(checkpoint, path):
    data = EventDataModule.load_from_checkpoint(checkpoint, predict="events")
    model = EventModel.load_from_checkpoint(checkpoint, weights_only=True)
    trainer(PredictionWriter(path, columns=["id"])).predict(model, data, return_predictions=False)


def train(folder, steps):
    """Runs `jaggraph-train`, from the folder's last checkpoint if it has one, and gives the new one."""
    arguments = [f"hydra.run.dir={folder}", "ckpt_path=last", "model=deepsets", f"trainer.max_steps={steps}"]
    assert jaggraph_train([*arguments, "trainer.accelerator=cpu", "trainer.limit_val_batches=1"]) == 0
    return torch.load(f"{folder}/checkpoints/last.ckpt")


def save_loader(name, rank, world):
    with as_rank(rank, world):
        loader = module(**LOADERS[name]).train_dataloader()
        loader.set_epoch(1)
        batches = iter(loader)
        for _ in range(SAVED_AT):
            next(batches)
        saved = {"state": loader.state_dict(), "rest": [tensors(batch) for batch in batches]}
        saved["next epoch"] = [tensors(batch) for batch in loader]
    torch.save(saved, f"{name}-{world}.pt")


def save_model(network):
    seed_everything(0, verbose=False)
    data, batches = model_module(network), Batches()
    model, step = EventModel.for_data(data, network, width=8), len(data.train_dataloader()) + SAVED_AT
    trainer(batches, ModelCheckpoint(".", network, every_n_train_steps=step)).fit(model, data)
    torch.save({"rest": batches.seen[step:], "weights": model.state_dict()}, f"{network}.pt")
    predict(f"{network}.ckpt", f"{network}.parquet")


def main(source):
    if not Path(jaggraph.__file__).is_relative_to(source):
        sys.exit(f"jaggraph came from {jaggraph.__file__}, not from the release in {source}")
    write_events()
    for name in LOADERS:
        for rank, world in RANKS:
            save_loader(name, rank, world)
    data = module(**LOADERS["cut and fractions"])
    held_out = {"val": data.val_dataloader(), "test": data.test_dataloader()}
    torch.save({split: [tensors(batch) for batch in each] for split, each in held_out.items()}, "held_out.pt")
    for network in MODELS:
        save_model(network)

    command(["convert", "events", "-o", "converted", "--row-group-size", "25"])
    train("stopped", steps=2)
    shutil.copytree("stopped", "finished")
    train("finished", steps=4)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
