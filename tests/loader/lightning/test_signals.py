"""SLURM's requeue signal has Lightning save a checkpoint at whatever line it has reached."""

import copy
import os
import sys

import lightning.pytorch.loops
import pytest
import torch
from lightning import LightningModule

from tests.loader.lightning.recorder import quiet_trainer
from tests.reference import sized_module, write_sized

LOOPS = os.path.dirname(lightning.pytorch.loops.__file__)
EVENTS, EPOCHS = 6, 2


class Counting(LightningModule):
    """Its weights count how often each event was trained on, in each epoch."""

    def __init__(self, automatic):
        super().__init__()
        self.automatic_optimization, self.counts = automatic, torch.nn.Parameter(torch.zeros(EPOCHS, EVENTS))

    def training_step(self, batch):
        loss = -self.counts[self.current_epoch, batch.entry].sum()
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


def every_state(fit):
    """The different checkpoints that a signal could save while `fit` runs."""
    states = {}

    def save(frame, event, _):
        if not frame.f_code.co_filename.startswith(LOOPS):
            return None
        if event == "line" and trainer.optimizers and trainer.fit_loop is frame.f_locals.get("self", 0):
            save.started |= frame.f_code.co_name == "run"
        if event == "line" and save.started and frame.f_code.co_name not in ("global_step", "restarting"):
            loop = trainer.fit_loop
            key = repr((loop.epoch_progress, loop.epoch_loop.batch_progress, loop.epoch_loop.global_step))
            key += repr((model.counts.tolist(), trainer.train_dataloader, data._host.moment(trainer)))
            if key not in states:
                states[key] = copy.deepcopy(trainer._checkpoint_connector.dump_checkpoint())
        return save

    save.started, (trainer, model, data, run) = False, fit()
    sys.settrace(save)
    try:
        run()
    finally:
        sys.settrace(None)
    return list(states.values())


@pytest.mark.parametrize(("automatic", "limit"), [(True, {"max_epochs": EPOCHS}), (False, {"max_steps": 4})])
def test_a_save_at_any_line_of_the_loops_resumes_exactly(tmp_path, automatic, limit):
    def fit(state=None):
        trainer, model = quiet_trainer(num_sanity_val_steps=0, **limit), Counting(automatic)
        data, checkpoint = (
            sized_module(train=path, val=path, batch_size=3, num_workers=0),
            tmp_path / "hpc.ckpt",
        )
        torch.save(state, checkpoint)
        return trainer, model, data, lambda: trainer.fit(model, data, ckpt_path=state and checkpoint)

    path = write_sized(tmp_path / "a.parquet", [2] * EVENTS)
    states = every_state(fit)
    assert len(states) > 50
    halfway = next(state for state in states if state["global_step"] == 1)
    for number, state in enumerate(states + every_state(lambda: fit(halfway))[:25]):
        trainer, model, _, run = fit(state)
        run()
        assert (model.counts.tolist(), trainer.global_step) == ([[1] * EVENTS] * EPOCHS, 4), number
