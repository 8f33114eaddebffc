"""Writes, finds and reads the checkpoints of a run."""

import itertools
import os
import pickle
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from jaggraph.core import NO_DATA_SETTINGS, without_secrets

# Where Lightning keeps the arguments of the model, if that saved them, and those of the data module.
_MODEL_SETTINGS_KEY = "hyper_parameters"
_DATA_SETTINGS_KEY = "datamodule_hyper_parameters"


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint in one step, so that a killed job leaves the old one or the new one.

    Lightning moves the file from the system's temporary folder, which across file systems is a copy.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        is_url = "://" in str(path)
        if is_url:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        draft = Path(f"{path}.part")
        draft.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


class _CheckpointIfLogged(ModelCheckpoint):
    """Saves nothing for a model that does not log the monitored metric, where Lightning would fail."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor in trainer.callback_metrics:
            super().on_validation_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor in trainer.callback_metrics:
            super().on_train_epoch_end(trainer, pl_module)

    @property
    def state_key(self) -> str:
        """The key of the plain callback, under which earlier checkpoints hold the best loss so far."""
        return super().state_key.replace(type(self).__qualname__, ModelCheckpoint.__qualname__, 1)


class KeepsEarlierRun(Callback):
    """Moves aside the checkpoints that another run has left in the folder, which this run would replace."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = last_path(run_folder).parent

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """By now every rank has read what it starts from, which `init_from` may name in this very folder."""
        is_resumed = trainer.ckpt_path is not None
        if is_resumed or not trainer.is_global_zero or not any(self._folder.glob("*.ckpt")):
            return
        names = (self._folder.with_name(f"earlier_checkpoints_{number}") for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        self._folder.rename(aside)
        print(f"The checkpoints of an earlier run in this folder are now in {aside}", flush=True)


def saving_callbacks(
    run_folder: Path, every_n_steps: int | None, *, keep_best: bool
) -> list[ModelCheckpoint]:
    """Returns callbacks that write `last.ckpt` after each epoch, and also every so many steps if that is set.

    With `keep_best`, they also keep `best.ckpt`, the one with the lowest validation loss.
    """
    folder = last_path(run_folder).parent
    callbacks: list[ModelCheckpoint] = []
    if keep_best:
        best = _CheckpointIfLogged(folder, "best", monitor="val_loss", enable_version_counter=False)
        callbacks.append(best)
    if every_n_steps:
        by_steps = ModelCheckpoint(
            folder, "last", every_n_train_steps=every_n_steps, enable_version_counter=False
        )
        callbacks.append(by_steps)
    by_epochs = ModelCheckpoint(folder, "last", save_on_train_epoch_end=True, enable_version_counter=False)
    callbacks.append(by_epochs)
    return callbacks


def last_path(run_folder: Path) -> Path:
    """Returns where a run keeps its latest checkpoint."""
    return run_folder / "checkpoints" / "last.ckpt"


def find(ckpt_path: str | None, run_folder: Path) -> str | None:
    """Returns the path that `ckpt_path` stands for. `"last"` stands for `None` until the run has saved."""
    if ckpt_path is None:
        return None
    if ckpt_path == "last":
        last = last_path(run_folder)
        return str(last) if last.exists() else None
    return os.path.expanduser(str(ckpt_path))


def read(path: str, config_key: str = "ckpt_path") -> dict[str, Any]:
    """Loads a checkpoint, which must have the settings of a data module. `config_key` names it in errors."""
    shown_path = without_secrets(path)
    try:
        with fsspec.open(path, "rb") as file:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError):
        raise ValueError(f"{config_key}: there is no file {shown_path}") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, OSError):
        checkpoint = None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ValueError(
            f"{config_key}: {shown_path} is not a readable checkpoint of a model and its data module. "
            "It may hold only tensors and plain values."
        )
    if _DATA_SETTINGS_KEY not in checkpoint:
        raise ValueError(f"{config_key}={shown_path}: {NO_DATA_SETTINGS}")
    return checkpoint


def saved_settings(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arguments of a checkpoint's model, if it saved any, and those of its data module."""
    model_settings = dict(checkpoint.get(_MODEL_SETTINGS_KEY, {}))
    data_settings = dict(checkpoint[_DATA_SETTINGS_KEY])
    return model_settings, data_settings
