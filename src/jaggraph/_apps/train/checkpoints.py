"""Writes and finds the checkpoints of a run."""

import os
import pickle
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from jaggraph._errors import NO_DATA_SETTINGS
from jaggraph._files.secrets import without_secrets


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint in one step, so that a killed job leaves the old one or the new one.

    Lightning moves the file from the system's temporary folder, which across file systems is a copy.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        draft = Path(f"{path}.part")
        draft.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


class _IfLogged(ModelCheckpoint):
    """Saves nothing for a model that does not log the monitored metric, where Lightning would fail."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor in trainer.callback_metrics:
            super().on_validation_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor in trainer.callback_metrics:
            super().on_train_epoch_end(trainer, pl_module)

    @property
    def state_key(self) -> str:
        """That of the plain callback, under which earlier checkpoints hold the best loss so far."""
        return super().state_key.replace(type(self).__qualname__, ModelCheckpoint.__qualname__, 1)


def savers(folder: Path, every_n_steps: int | None, *, best: bool) -> list[ModelCheckpoint]:
    """Callbacks that keep `last.ckpt` and, if asked, `best.ckpt`, the one with the lowest validation loss."""
    kinds: list[dict[str, Any]] = [{"every_n_train_steps": every_n_steps}] if every_n_steps else []
    kinds += [{"save_on_train_epoch_end": True}]
    last = [ModelCheckpoint(folder, "last", enable_version_counter=False, **kind) for kind in kinds]
    return [_IfLogged(folder, "best", "val_loss", enable_version_counter=False), *last] if best else last


def find(given: str | None, folder: Path) -> str | None:
    """The checkpoint that `ckpt_path` names. For `"last"`, that of `folder`, if it has one yet."""
    if given == "last":
        return str(folder / "last.ckpt") if (folder / "last.ckpt").exists() else None
    return None if given is None else os.path.expanduser(str(given))


def read(path: str, key: str = "ckpt_path") -> dict[str, Any]:
    """A checkpoint that has the settings of a data module. `key` names it in errors."""
    name = without_secrets(path)
    try:
        with fsspec.open(path, "rb") as file:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError):
        raise ValueError(f"{key}: there is no file {name}") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, OSError):
        checkpoint = None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ValueError(
            f"{key}: {name} is not a readable checkpoint of a model and its data module. "
            "It may hold only tensors and plain values."
        )
    if "datamodule_hyper_parameters" not in checkpoint:
        raise ValueError(f"{key}={name}: {NO_DATA_SETTINGS}")
    return checkpoint


def saved_settings(path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of the checkpoint's model, if it saved them, and of its data module."""
    checkpoint = read(path)
    return dict(checkpoint.get("hyper_parameters", {})), dict(checkpoint["datamodule_hyper_parameters"])
