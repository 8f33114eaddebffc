"""Finds the outputs' names and types when there was no event to predict on."""

import inspect
import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer

from jaggraph._batch.assembly import assemble
from jaggraph._scan.split import Split
from jaggraph._writer.outputs import Lists, to_rows


def rows_of_no_events(trainer: Trainer, split: Split, lists: Lists) -> Any | None:
    """What the model predicts for a batch of no events, as Arrow rows; `None` if it cannot take one."""
    model, precision = trainer.lightning_module, trainer.precision_plugin
    modes = {module: module.training for module in model.modules()}
    indexes = [0] * (len(inspect.signature(model.predict_step).parameters) > 1)
    try:
        batch = precision.convert_input(assemble(split.blank, split.program))
        batch = trainer.strategy.batch_to_device(batch, model.device)
        with torch.no_grad(), precision.predict_step_context():
            return to_rows(model.eval().predict_step(batch, *indexes), batch, split.recipe, lists)
    except Exception as error:  # whatever a model raises must not stop a production job
        warnings.warn(
            f"PredictionWriter: {split.name} has no events, and predict_step fails on an empty batch "
            f"({error!r}), so the file has no columns for the outputs.",
            stacklevel=1,
        )
        return None
    finally:
        for module, training in modes.items():
            module.training = training
