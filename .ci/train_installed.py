"""Trains with an installed jaggraph that has none of the extras. Run it outside the checkout."""

import sys
from pathlib import Path

import awkward as ak
import numpy as np
from lightning.pytorch import Trainer, seed_everything

import jaggraph
from jaggraph.models import EventModel

assert Path(jaggraph.__file__).is_relative_to(sys.prefix), f"jaggraph came from {jaggraph.__file__}"

seed_everything(0)
rng = np.random.default_rng(0)
sizes, label = rng.integers(1, 20, 1000), rng.integers(2, size=1000)
energy = ak.unflatten(rng.normal(2 * label.repeat(sizes)), sizes)
ak.to_parquet(ak.Array({"energy": energy, "label": label}), "events.parquet")

data = jaggraph.EventDataModule(
    train="events.parquet", val=0.2, nodes={"x": ["energy"]}, event={"y": "label"}, batch_size=32
)
trainer = Trainer(max_epochs=1, logger=False, enable_progress_bar=False, enable_model_summary=False)
trainer.fit(EventModel.for_data(data, "deepsets"), data)
auc = float(trainer.callback_metrics["val_auc"])
assert auc > 0.9, f"the model did not learn: its AUC is {auc:.2f}"
print(f"Trained to an AUC of {auc:.2f} with {jaggraph.__file__}")
