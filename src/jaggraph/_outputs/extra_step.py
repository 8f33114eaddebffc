"""Calls `predict_step` outside Lightning's loop, to learn what the loader's own batches did not show."""

import inspect
import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer

from jaggraph._batch.assembly import assemble
from jaggraph._outputs.outputs import Lists, to_rows
from jaggraph._splits.split import Split


def extra_step(trainer: Trainer, batch: Any) -> tuple[Any, Any]:
    """The model's outputs, and the batch as the model got it."""
    model, precision = trainer.lightning_module, trainer.precision_plugin
    modes = {module: module.training for module in model.modules()}
    indexes = [0] * (len(inspect.signature(model.predict_step).parameters) > 1)
    try:
        batch = trainer.strategy.batch_to_device(precision.convert_input(batch), model.device)
        with torch.no_grad(), precision.predict_step_context():
            return model.eval().predict_step(batch, *indexes), batch
    finally:
        for module, training in modes.items():
            module.training = training


def rows_of_no_events(trainer: Trainer, split: Split, lists: Lists) -> Any | None:
    """What the model predicts for a batch of no events, as Arrow rows; `None` if it cannot take one."""
    try:
        outputs, batch = extra_step(trainer, assemble(split.empty, split.program))
        return to_rows(outputs, batch, split.recipe, lists)
    except Exception as error:  # whatever a model raises must not stop a production job
        warnings.warn(
            f"PredictionWriter: {split.name} has no events, and predict_step fails on an empty batch "
            f"({error!r}), so the file has no columns for the outputs.",
            stacklevel=1,
        )
        return None
