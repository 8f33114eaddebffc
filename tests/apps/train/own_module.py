"""Models that a user might bring."""

import pandas as pd
import torch
from lightning.pytorch import LightningModule


class Linear(LightningModule):
    """Saves no hyperparameters, and has no validation."""

    def __init__(self, features, lr=0.125):
        super().__init__()
        self.layer, self.lr = torch.nn.Linear(features, 1), lr

    def training_step(self, batch, index):
        assert "edge_index" in batch
        return self.layer(batch.x).square().mean()

    def predict_step(self, batch, index):
        return {"bias": self.layer.bias.expand(len(batch))}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Validated(Linear):
    """Logs no `val_loss`."""

    def __init__(self, features):
        super().__init__(features)
        self.save_hyperparameters()

    def validation_step(self, batch, index):
        self.log("val_bias", self.layer.bias[0], batch_size=1)


def for_data(data):
    return Linear(data.num_features)


def as_pair(batch, scale):
    return scale * batch["x"], batch["y"]


def load_frame(path):
    return pd.read_parquet(path)


class OfPairs(Linear):
    """Takes what `as_pair` makes of a dense batch."""

    def training_step(self, batch, index):
        x, y = batch
        return (self.layer(x).mean((1, 2)) - y).square().mean()

    def predict_step(self, batch, index):
        x, _ = batch
        return {"scaled": x[..., 0]}


def as_tuple(batch, names):
    return tuple(batch[name] for name in names)
