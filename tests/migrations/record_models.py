"""Stores small models, predictions and converted files of release 0.1. Run it with that release installed."""

import os
from pathlib import Path

from lightning.pytorch import Trainer, seed_everything

from jaggraph import EventDataModule, PredictionWriter
from jaggraph.models import EventModel

FOLDER = Path(__file__).with_name("stored")
NETWORKS = {
    "edgeconv": {"edges": {"k": 2, "attr": ["distance"]}},
    "deepsets": {},
    "transformer": {"pad": {"length": 4}},
    "gru": {"pad": {}},
}


def trainer(*callbacks, epochs=1):
    quiet = dict.fromkeys(
        ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    return Trainer(accelerator="cpu", max_epochs=epochs, callbacks=list(callbacks), **quiet)


def predict(checkpoint, path):
    data = EventDataModule.load_from_checkpoint(checkpoint, predict="events/a.parquet")
    trainer(PredictionWriter(path)).predict(EventModel.load_from_checkpoint(checkpoint), data)


if __name__ == "__main__":
    os.chdir(FOLDER)
    for network, settings in NETWORKS.items():
        seed_everything(0)
        nodes = {"x": ["e", "local_e"], "pos": ["e"], "standardize": True}
        data = EventDataModule(
            train="events", define={"local_e": "e - mean(e)"}, nodes=nodes, event={"y": "id % 2"}, **settings
        )
        (run := trainer()).fit(EventModel.for_data(data, network, width=4, depth=1, outputs=2), data)
        run.save_checkpoint(f"models/{network}.ckpt", weights_only=False)
        predict(f"models/{network}.ckpt", f"models/{network}.parquet")
    os.system("jaggraph convert events/a.parquet -o converted --row-group-size 25")
