"""A job for two ranks with each of the user's functions. Each rank writes down what it saw."""

import json
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning import LightningModule, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from jaggraph import EventDataModule, PredictionWriter, Source
from tests.loader.lightning.recorder import end_job, quiet_trainer


def noise():
    return random.random() + np.random.rand() + float(torch.rand(()))


def jitter(batch):
    return batch.update({"x": batch.x + noise()})


def mark(graph):
    return graph.update({"mark": torch.tensor([noise()])})


def as_tuple(batch):
    return batch.id, batch.x, float(batch.x.sum() + batch.mark.sum()) + noise()


def shuffling_reader(path):
    return pd.DataFrame(pickle.loads(Path(path).read_bytes())).sample(frac=1)


class TupleRecorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
        self.trained = []
        self.validated = []

    def training_step(self, batch):
        ids, x, drawn = batch
        self.trained.append([self.current_epoch, ids.tolist(), drawn])
        return self.net(x).square().mean()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        ids, _, drawn = batch
        self.validated[-1].append([ids.tolist(), drawn])

    def predict_step(self, batch):
        ids, x, _ = batch
        return {"seen": ids, "node": x[:, 0]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)


def main(folder):
    def trainer(**more):
        return quiet_trainer(devices=2, strategy="ddp", max_epochs=2, num_sanity_val_steps=0, **more)

    def module(**more):
        functions = {"augment": jitter, "graph_transform": mark, "batch_transform": as_tuple}
        return EventDataModule(nodes=["e"], event={"id": "id"}, batch_size=4, seed=0, **functions, **more)

    rows = [row for path in sorted(folder.glob("data/*")) for row in pickle.loads(path.read_bytes())]
    sources = {"reader": Source(folder / "data", reader=shuffling_reader), "table": pd.DataFrame(rows)}
    seen = {}
    for name, source in sources.items():
        saver = ModelCheckpoint(folder / name, "{step}", every_n_train_steps=3, save_top_k=-1)
        runs = {"whole": ({"callbacks": [saver]}, None, 2), "resumed": ({}, folder / name / "step=3.ckpt", 0)}
        for run, (arguments, checkpoint, workers) in runs.items():
            fitting = trainer(**arguments)
            seed_everything(len(seen) + 10 * fitting.local_rank)  # No two runs or ranks are seeded alike.
            model = TupleRecorder()
            data = module(train=source, val=0.25, shuffle_buffer=16, num_workers=workers)
            fitting.fit(model, data, ckpt_path=checkpoint)
            seen[f"{name} {run}"] = {"trained": model.trained, "validated": model.validated}

        writer = PredictionWriter(folder / f"{name}.parquet", per_node=["node"], columns=["id", "e"])
        trainer(callbacks=[writer]).predict(model, module(predict=source), return_predictions=False)
    (folder / f"rank{fitting.global_rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    end_job()
