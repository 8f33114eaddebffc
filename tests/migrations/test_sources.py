"""The runs that `record_sources.py` stopped with release 0.3, on every format."""

import json
import shutil

import pytest

from jaggraph import EventDataModule
from tests.migrations.record import trainer
from tests.migrations.record_sources import FOLDER, RUNS, Model, settings_of, summary, values_of

RELEASED = json.loads((FOLDER / "runs.json").read_text())
each_run = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "stored"))


def assert_as_released(batches, name, split):
    found, released = values_of(batches), RELEASED[name][split]
    assert found.keys() == released.keys()
    assert found.pop("id") == released["id"]
    for tensor, values in found.items():
        assert values == released[tensor] | {"start": pytest.approx(released[tensor]["start"])}, tensor


@each_run
def test_a_checkpoint_gives_the_held_out_rows_and_the_values_that_it_gave(name):
    data = EventDataModule.load_from_checkpoint(f"{name}.ckpt")
    assert_as_released(data.val_dataloader(), name, "val")
    assert_as_released(data.test_dataloader(), name, "test")


@each_run
def test_it_finishes_its_epoch_and_passes_all_that_on_to_later_checkpoints(name):
    model, run = Model(), trainer(max_steps=6)
    run.fit(model, EventDataModule.load_from_checkpoint(f"{name}.ckpt"), ckpt_path=f"{name}.ckpt")
    run.save_checkpoint("later.ckpt")
    trainer(max_epochs=1).fit(
        model, EventDataModule.load_from_checkpoint("later.ckpt"), ckpt_path="later.ckpt"
    )
    assert summary(model.trained) == RELEASED[name]["rest"]
    assert_as_released(EventDataModule.load_from_checkpoint("later.ckpt").test_dataloader(), name, "test")


@each_run
def test_the_program_that_saved_it_carries_on_with_the_same_meaning(name):
    model, run = Model(), trainer(max_steps=6)
    run.fit(model, EventDataModule(**settings_of(name)), ckpt_path=f"{name}.ckpt")
    run.save_checkpoint("later.ckpt")
    trainer(max_epochs=1).fit(model, EventDataModule(**settings_of(name)), ckpt_path="later.ckpt")
    assert summary(model.trained) == RELEASED[name]["rest"]
    trainer().test(model, EventDataModule(**settings_of(name)), ckpt_path="later.ckpt", verbose=False)
    assert_as_released(model.tested, name, "test")
