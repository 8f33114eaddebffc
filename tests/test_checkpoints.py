"""What was fitted for the model stays with it, and what describes the data follows the data."""

import io
import os
from itertools import permutations

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import DataError, EventDataModule
from tests.loader.lightning.recorder import Recorder, noise, quiet_trainer
from tests.reference import assert_same, sized_module, write_sized

load = EventDataModule.load_from_checkpoint
SCALED = {"x": ["energy"], "standardize": True}


@pytest.fixture(autouse=True)
def _two_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sized("a.parquet", [2] * 30, label=0)
    write_sized("b.parquet", [2] * 10, first=100, label=1)


def trained(data, model=None):
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(model or Recorder(), data)
    trainer.save_checkpoint("last.ckpt")
    return data


def weights(data, split="train"):
    batch = data.preview(split)
    return [batch.weight[batch.y == label].mean().item() for label in (0, 1)]


@pytest.mark.parametrize("train", ["a.parquet", None])
@pytest.mark.parametrize("shift", [{"define": {"energy": "e * 1.5"}}, {"nodes": SCALED | {"x": ["1.5 * e"]}}])
def test_shifted_inputs_get_the_checkpoints_scaling(shift, train):
    reweight = {"by": "label", "flatten": {"sum(energy)": [0, 20, 60]}}
    trained(sized_module(train="a.parquet", nodes=SCALED, define={"energy": "e"}, reweight=reweight))
    e = np.arange(30).repeat(2)
    x = load("last.ckpt", train=train, predict="a.parquet", **shift).preview("predict").x
    np.testing.assert_allclose(x[:, 0], (1.5 * e - e.mean()) / e.std(), atol=1e-5)


def test_inputs_of_another_width_are_refused():
    trained(sized_module(train="a.parquet", nodes=SCALED | {"x": ["e"]}))
    with pytest.raises(DataError, match=r"trained on x of shape \[1\] .* now gives \[2\]"):
        load("last.ckpt", nodes=SCALED | {"x": ["e", "id"]}).preview()


def test_a_subclass_s_checkpoint_keeps_its_scaling_in_the_plain_class():
    class Own(EventDataModule):
        pass

    data = trained(Own(train="a.parquet", predict="b.parquet", nodes=SCALED | {"x": ["e"]}))
    with open("last.ckpt", "rb") as file:
        assert_same(load(io.BytesIO(file.read()), train=None).preview("predict"), data.preview("predict"))


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("change", ["files", "added", "cut", "define", "array"])
def test_weights_follow_the_data(change, split):
    write_sized("c.parquet", [2] * 30, first=200, label=1)
    settings = {"train": "[abd].parquet", "val": 0.5, "define": {"kind": "label"}, "reweight": {"by": "kind"}}
    before = weights(trained(sized_module(**settings)), split)
    changes = {
        "files": {"train": "[ac].parquet"},
        "cut": {"cut": "id > 20"},
        "define": {"define": {"kind": "id % 10 == 0"}},
        "array": {"train": ak.from_parquet(["b.parquet", "a.parquet", "c.parquet"])},
    }.get(change, {})
    if change == "added":
        os.rename("c.parquet", "d.parquet")
    found = weights(load("last.ckpt", **changes), split)
    assert found == weights(sized_module(**settings | changes), split) != before


def test_weights_stay_where_the_training_files_are_not():
    write_sized("c.parquet", [2] * 4, label=1)
    trained(sized_module(train="[ab].parquet", reweight={"by": "label"}))
    os.remove("a.parquet"), os.remove("b.parquet")
    for more in ({}, {"cut": "id > 1"}, {"train": None}):
        assert load("last.ckpt", test="c.parquet", **more).preview("test").weight[0] == 2


def test_training_on_asks_for_augment_and_predicting_does_not():
    trained(sized_module(train="a.parquet", val="b.parquet", predict="b.parquet", augment=noise))
    assert quiet_trainer().predict(Recorder(), load("last.ckpt"))
    quiet_trainer().validate(Recorder(), load("last.ckpt"), verbose=False)
    for data, path in ((load("last.ckpt"), None), (sized_module(train="a.parquet"), "last.ckpt")):
        with pytest.raises(ValueError, match=r"pass augment=\.\.\. again, or augment=False"):
            quiet_trainer(max_steps=2).fit(Recorder(), data, ckpt_path=path)
    assert (next(iter(load("last.ckpt", augment=noise).train_dataloader())).x % 1).any()
    trained(load("last.ckpt", augment=False))
    assert not (next(iter(load("last.ckpt").train_dataloader())).x % 1).any()


@pytest.mark.parametrize("how", ["train", "test alone", "one group", "ckpt_path"])
def test_groups_keep_their_numbers(how):
    class Labels(Recorder):
        def predict_step(self, batch, index):
            return batch

    groups, other = {"qcd": "a.parquet", "top": "b.parquet"}, {"top": "b.parquet", "qcd": "a.parquet"}
    event = {"y": "group()", "label": "label"}
    trained(sized_module(train=groups, event=event))
    if how == "ckpt_path":
        (batch,) = quiet_trainer().predict(
            Labels(), sized_module(predict=other, event=event), ckpt_path="last.ckpt"
        )
    elif how == "train":
        batch = load("last.ckpt", train=other).preview()
    else:
        batch = load(
            "last.ckpt", train=None, test=other if how == "test alone" else {"top": "b.parquet"}
        ).preview("test")
    assert torch.equal(batch.y, batch.label)


@pytest.mark.parametrize("train", [{}, {"train": None}])
@pytest.mark.parametrize("predict", ["b.parquet", {"data": "b.parquet"}])
def test_a_model_labelled_by_group_predicts_on_other_files_with_no_label(train, predict):
    groups = {"qcd": "a.parquet", "top": "b.parquet"}
    trained(sized_module(train=groups, event={"y": "group()"}, reweight={"by": "group()"}))
    with pytest.warns(UserWarning, match="lack the columns of weight, y"):
        assert set(load("last.ckpt", predict=predict, **train).preview("predict").keys()) == {
            "x",
            "entry",
            "batch",
            "ptr",
        }


@pytest.mark.parametrize("more", [{}, {"predict": "a.parquet"}])
def test_a_checkpoint_saved_outside_the_training_processes_names_the_remedy(more):
    trainer = quiet_trainer()
    trainer.strategy.connect(Recorder())  # which is all that the parent of ddp_spawn has after fit
    trainer.save_checkpoint("last.ckpt")
    with pytest.raises(ValueError, match=r"no data settings.*ddp_spawn.*ModelCheckpoint"):
        load("last.ckpt", **more)


@pytest.mark.parametrize(
    "settings",
    [
        {"mix": {"a": 1, "b": 3, "c": 0}},
        {"mix": {"a": 1, "b": 1, "c": 2}},
        {"reweight": {"by": "group()", "sample": True}},
    ],
)
def test_the_scaling_is_of_the_mixture_that_is_trained_on(settings):
    train = {"a": "a.parquet", "b": "b.parquet", "c": write_sized("c.parquet", [7] * 20, first=500)}
    data = sized_module(train=train, nodes=SCALED | {"x": ["e"]}, epoch_size=2400, batch_size=60, **settings)
    x = torch.cat([batch.x for batch in data.train_dataloader()])
    assert (x.mean().item(), x.std().item()) == pytest.approx((0, 1), abs=0.02)


def test_a_checkpoint_that_was_only_evaluated_does_not_reach_another_model_s_training():
    settings = {"nodes": SCALED | {"x": ["e"]}, "val": "a.parquet"}
    trained(sized_module(train="a.parquet", augment=noise, **settings))
    data, baseline = sized_module(train="b.parquet", **settings), Recorder()
    quiet_trainer().validate(baseline, data, "last.ckpt", verbose=False)
    assert data.preview().x.mean() > 5
    quiet_trainer(max_epochs=1).fit(model := Recorder(), data)
    assert model.trained[0][3] == pytest.approx(0, abs=1e-4)


class Wide(Recorder):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 2)


class Plain(EventDataModule):
    pass


class WithState(EventDataModule):
    def state_dict(self):
        return {"base": super().state_dict(), "own": 1}

    def load_state_dict(self, state):
        super().load_state_dict(state["base"])


@pytest.mark.parametrize(("saving", "loading"), permutations([EventDataModule, Plain, WithState], 2))
def test_a_state_is_restored_whichever_class_saved_it(saving, loading):
    settings = {"train": "a.parquet", "test": 0.2, "nodes": SCALED | {"x": ["e"]}, "batch_size": 4}
    whole, stopped = Recorder(), quiet_trainer(max_steps=2)
    quiet_trainer(max_epochs=1).fit(whole, saving(**settings, seed=5))
    stopped.fit(Recorder(), saving(**settings, seed=5))
    stopped.save_checkpoint("last.ckpt")
    # Only the state knows the seed, and the held-out rows under another name.
    os.rename("a.parquet", "renamed.parquet")
    settings["train"], resumed = "renamed.parquet", Recorder()
    quiet_trainer(max_epochs=1).fit(resumed, loading(**settings), ckpt_path="last.ckpt")
    assert resumed.trained == whole.trained[2:]
    data = loading(**settings | {"train": None, "test": None, "predict": "b.parquet"})
    (scores, *_) = quiet_trainer().predict(Recorder(), data, ckpt_path="last.ckpt")
    assert scores["node"].min() > 5  # by the scaling of the first file


@pytest.mark.parametrize(
    "change",
    [
        {"nodes": SCALED | {"x": ["id", "e", "2 * e"]}},
        {"nodes": SCALED | {"x": ["2*e", "e + 1", "id + 1"]}},
        {"event": {"y": ["id", "label"]}},
    ],
)
def test_features_in_another_order_are_refused(change):
    settings = {"nodes": SCALED | {"x": ["e", "id", "2 * e"]}, "event": {"y": ["label", "id"]}}
    trained(sized_module(train="a.parquet", **settings), Wide())
    with pytest.raises(ValueError, match="has moved"):
        load("last.ckpt", **change)
    with pytest.raises(ValueError, match="has moved"):
        quiet_trainer().validate(Wide(), sized_module(val="a.parquet", **settings | change), "last.ckpt")


def test_features_can_be_swapped_on_purpose():
    trained(sized_module(train="a.parquet", nodes={"x": ["e"]}, event={"y": ["label", "id"]}))
    data = load("last.ckpt", define={"first": "id", "second": "label"}, event={"y": ["first", "second"]})
    assert not data.preview().y[:, 1].any()
