"""Writes and finds the checkpoints of a run."""

import os
import pickle
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO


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


def savers(folder: Path, every_n_steps: int | None, *, best: bool) -> list[ModelCheckpoint]:
    """Callbacks that keep `last.ckpt` and, if asked, `best.ckpt`, the one with the lowest validation loss."""
    kinds: list[dict[str, Any]] = [{"filename": "best", "monitor": "val_loss"}] if best else []
    kinds += [{"filename": "last", "every_n_train_steps": every_n_steps}] if every_n_steps else []
    kinds += [{"filename": "last", "save_on_train_epoch_end": True}]
    return [ModelCheckpoint(folder, enable_version_counter=False, **kind) for kind in kinds]


def find(given: str | None, folder: Path) -> str | None:
    """The checkpoint that `ckpt_path` names. For `"last"`, that of `folder`, if it has one yet."""
    if given == "last":
        return str(folder / "last.ckpt") if (folder / "last.ckpt").exists() else None
    return None if given is None else os.path.expanduser(str(given))


def saved_settings(path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of the checkpoint's model and of its data module."""
    try:
        with fsspec.open(path, "rb") as file:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        model, data = checkpoint["hyper_parameters"], checkpoint["datamodule_hyper_parameters"]
    except (FileNotFoundError, IsADirectoryError):
        raise ValueError(f"ckpt_path: there is no file {path}") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, OSError):
        model = data = {}
    if "network" not in model:
        raise ValueError(
            f"ckpt_path: {path} is not a readable checkpoint of an EventModel and its data module"
        )
    return dict(model), dict(data)
