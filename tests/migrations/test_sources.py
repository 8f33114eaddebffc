"""The runs that `record_sources.py` stopped with release 0.3, on every format."""

import json
import shutil

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest

from jaggraph import DataError, EventDataModule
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


def test_features_in_another_order_are_refused():
    with pytest.raises(ValueError, match="has moved"):
        EventDataModule.load_from_checkpoint(
            "fixed list.ckpt", nodes={"x": ["pos * origin", "moved"], "standardize": True}
        )


def test_only_the_expressions_that_it_was_trained_on_keep_their_old_meaning():
    nodes = settings_of("fixed list")["nodes"] | {"extra": {"new": "pos - origin"}}
    data, events = (
        EventDataModule.load_from_checkpoint("fixed list.ckpt", nodes=nodes),
        ak.from_parquet("points.parquet"),
    )
    assert (
        data.to_batch(events[:1]).new.tolist()
        == (np.array(events.pos[0]) - np.array(events.origin[0])).tolist()
    )
    assert "origin[..., None]" in json.dumps(data.describe())


def test_a_program_with_the_upgraded_spelling_finishes_the_epoch():
    upgraded = {"define": {"size": "np.max(np.abs(pos), axis=0)"}, "cut": "np.max(flatten(pos)) > 1"}
    model, data = Model(), EventDataModule(**settings_of("numpy reducer") | upgraded)
    trainer(max_epochs=1).fit(model, data, ckpt_path="numpy reducer.ckpt")
    assert summary(model.trained) == RELEASED["numpy reducer"]["rest"][: len(model.trained)] != []


@pytest.mark.parametrize("rows", [np.arange(70)[::-1], np.delete(np.arange(70), 40), np.r_[69, :70]])
def test_a_file_whose_rows_have_moved_is_named(rows):
    pq.write_table(pq.read_table("parquet/a.parquet").take(rows), "parquet/a.parquet")
    with pytest.raises(DataError, match=r"a\.parquet are not where they were"):
        EventDataModule.load_from_checkpoint("parquet.ckpt").test_dataloader()
