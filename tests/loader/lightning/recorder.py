"""A model that notes the batches it is given."""

from functools import cache

import torch
from lightning import LightningModule, Trainer
from lightning.fabric.utilities import registry

# Each of the suite's thousands of Trainers would read every installed package's metadata again.
registry.entry_points = cache(registry.entry_points)


def end_job():
    """Ends gloo's threads. One that frees a tensor while Python exits would abort the process."""
    torch.distributed.destroy_process_group()


def quiet_trainer(**arguments):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    checkpoints = any(hasattr(callback, "dirpath") for callback in arguments.get("callbacks", ()))
    return Trainer(**quiet | {"accelerator": "cpu", "enable_checkpointing": checkpoints} | arguments)


def noise(batch, generator):
    batch.x += torch.rand(batch.x.shape, generator=generator)
    return batch


class Mean(LightningModule):
    """The least that can be fitted, to get a checkpoint."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return self.weight * batch.x.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


class Recorder(LightningModule):
    def __init__(self, one_cycle=False):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2))
        self.one_cycle, self.trained, self.validated = one_cycle, [], []

    def training_step(self, batch, index):
        self.trained.append((self.current_epoch, index, batch.entry.tolist(), batch.x.sum().item()))
        return self.net(batch.x).square().mean()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch, index):
        self.net(batch.x)
        self.validated[-1] += batch.entry.tolist()
        weight = len(batch) * self.trainer.world_size  # or Lightning rounds the mean count down
        self.log("mean", batch.entry.double().mean(), batch_size=weight, sync_dist=True)

    def predict_step(self, batch, index, dataloader_idx=0):
        return {"twice": 2 * batch.entry, "node": batch.x}

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        if not self.one_cycle:
            return optimizer
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}
