"""Each use of Lightning's private parts. A failure here names what an upgrade of Lightning changed."""

import warnings

import pytest
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import CSVLogger

from jaggraph import EventDataModule
from jaggraph._loader import lightning_internals as internals
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.reference import sized_module, write_sized


@pytest.fixture
def path(tmp_path):
    return write_sized(tmp_path / "a.parquet", [2] * 20)


def test_the_fit_loop_s_counters_can_be_read_from_a_checkpoint_and_from_the_loop(path, tmp_path):
    seen = {}

    class Watching(Recorder):
        def on_load_checkpoint(self, checkpoint):
            seen["saved"] = internals.restored_fit_loop(self.trainer)["epoch_loop.batch_progress"]

        def on_train_start(self):
            seen["position"] = internals.fit_position(self.trainer)

    trainer = quiet_trainer(max_steps=7)
    trainer.fit(Recorder(), sized_module(train=path, batch_size=4))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    quiet_trainer(max_steps=8).fit(
        Watching(), sized_module(train=path, batch_size=4), ckpt_path=tmp_path / "a.ckpt"
    )
    assert (seen["saved"]["total"]["processed"], seen["position"]) == (7, (1, 2))


@pytest.mark.parametrize("stage", ["fit", "validate", "predict"])
def test_the_iterators_that_the_trainer_draws_from_can_be_found(path, stage):
    data, counts = sized_module(train=path, val=path, predict=path), []

    class Watching(Recorder):
        def on_after_batch_transfer(self, batch, index):
            counts.append([len(internals.transferred_iterators(self.trainer, each)) for each in (data, None)])
            return batch

    getattr(quiet_trainer(max_epochs=1), stage)(Watching(), data)
    assert counts and all(count == [1, 0] for count in counts)


def test_loggers_get_the_data_settings_beside_the_model_s(path, tmp_path):
    class Seeded(Recorder):
        def __init__(self, seed=5):
            super().__init__()
            self.save_hyperparameters()

    logger = CSVLogger(tmp_path)
    data = EventDataModule(train=path, nodes={"x": ["e"]}, seed=1, storage_options={"token": "hidden"})
    data.batch_size = 4
    quiet_trainer(max_steps=1, logger=logger).fit(Seeded(), data)
    logged = (tmp_path / "lightning_logs/version_0/hparams.yaml").read_text()
    for line in ["batch_size: 4\n", "nodes:\n  x:\n  - e\n", "seed: 5\n", "data/seed: 1\n"]:
        assert line in logged
    assert "hidden" not in logged


@pytest.mark.parametrize("validates", [True, False])
def test_training_without_val_raises_no_warning(path, validates):
    class Training(Recorder):
        validation_step = LightningModule.validation_step

    model, data = Recorder() if validates else Training(), sized_module(train=path, batch_size=4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        quiet_trainer(max_epochs=2, enable_progress_bar=True).fit(model, data)
    assert [str(each.message) for each in caught if issubclass(each.category, UserWarning)] == []
    assert (len(model.trained), model.validated, data.val_dataloader()) == (10, [], [])


def test_the_data_module_is_called_between_setup_and_the_loaders_with_the_checkpoint(path, tmp_path):
    calls = []

    class Watching(EventDataModule):
        def setup(self, stage):
            calls.append("setup")

        def _after_restoring(self, checkpoint):
            calls.append(checkpoint.get("global_step"))

        def train_dataloader(self):
            calls.append("loader")
            return super().train_dataloader()

    data, trainer = Watching(**sized_module(train=path).hparams), quiet_trainer(max_steps=1)
    trainer.fit(Recorder(), data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    quiet_trainer(max_steps=2).fit(Recorder(), data, ckpt_path=tmp_path / "a.ckpt")
    assert calls == ["setup", None, "loader", "setup", 1, "loader"]
