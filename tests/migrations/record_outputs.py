"""Stores outputs with a stamp, as release 0.3 wrote them. Run it with that release installed."""

from pathlib import Path

from lightning.pytorch import LightningModule

from jaggraph import EventDataModule, PredictionWriter
from tests.migrations.record_models import FOLDER, trainer

# Between them, these have every part of a recipe that the stamp's digest takes in.
_NODES = {"x": ["log1p(abs(e))", "local_e"], "pos": ["e"], "cut": "e >= 0", "sort_by": "-e", "limit": 3}
SETTINGS = {
    "graphs": {"edges": {"k": 2, "attr": ["distance", "source(e) - target(e)"]}, "missing": 0},
    "padded": {"pad": {"length": 3}, "standardize": {"total": {"mean": [1.0], "std": [2.0]}}},
}


class CountsBatches(LightningModule):
    batches = 0

    def predict_step(self, batch, batch_idx=0):
        self.batches += 1
        return {"twice": 2 * batch["total"]}


def predict(name, events, folder, **more):
    """Writes an output for each file in `events`, and gives the number of batches that it took."""
    settings = {
        "define": {"local_e": "e - mean(e)"},
        "cut": "id % 3 != 0",
        "nodes": _NODES,
        "event": {"total": "sum(e)", "y": "argmax([id % 2 == 0, id % 2 == 1])"},
    }
    data = EventDataModule(predict=str(events), **settings | SETTINGS[name] | more)
    writer = PredictionWriter(Path(folder, "{stem}.parquet"), per_node=[], columns=["id"], skip_existing=True)
    model = CountsBatches()
    trainer(writer).predict(model, data)
    return model.batches


if __name__ == "__main__":
    for name in SETTINGS:
        predict(name, FOLDER / "events", FOLDER / "outputs" / name)
