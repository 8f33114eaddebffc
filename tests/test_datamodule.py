import threading

import awkward as ak
import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf

from jaggraph import DataError, EventDataModule
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.reference import assert_same, entries, random_events, sized_module, write_events, write_sized

NODES = {"x": ["e"], "pos": ["u", "v"], "extra": {"kind": "kind"}}


@pytest.fixture
def events():
    return random_events(np.random.default_rng(0), 40)


@pytest.fixture
def path(tmp_path, events):
    return write_events(tmp_path / "events.parquet", events, 16)


class Passing(Recorder):
    def predict_step(self, batch, index):
        return batch


def test_a_misspelt_column_names_the_argument_the_file_and_the_nearest_name(path):
    data = EventDataModule(train=path, nodes={"x": ["e", "log(kindd)"]})
    message = r'nodes.x\[1\] "log\(kindd\)": no column "kindd" in \S*events.parquet. Did you mean "kind"\?'
    with pytest.raises(DataError, match=message):
        data.setup("fit")


def test_lists_of_different_lengths_are_found_at_setup():
    data = EventDataModule(train=ak.Array({"a": [[1, 2]], "b": [[3]]}), nodes={"x": ["a"], "pos": ["b"]})
    with pytest.raises(DataError, match="different lengths"):
        data.setup("fit")


def test_events_are_awkward_chunks_after_define_and_cut(path, events):
    define = {"twice": "2 * e", "first": "e[0]", "mass": "mass + 1"}
    data = EventDataModule(train=path, val=0.25, nodes={"x": "twice"}, define=define, cut="mass > 10")
    held_out = {entry for batch in entries(data.val_dataloader()) for entry in batch}
    found = ak.concatenate(list(data.events("train")))[["entry", "e", "twice", "first", "mass"]]
    assert found.to_list() == [
        {"entry": e["id"], "e": e["e"], "twice": [2 * v for v in e["e"]], "mass": e["mass"] + 1}
        | {"first": e["e"][0] if e["e"] else None}
        for e in events
        if e["mass"] > 9 and e["id"] not in held_out
    ]


def test_transform_adds_fields_before_expressions(path, events):
    def add(chunk):
        assert chunk.fields == ["e", "u", "entry"]
        return ak.with_field(chunk, ak.sort(chunk.e), "ordered")

    data = EventDataModule(val=path, nodes={"x": "ordered + u"}, transform=add, columns=["e"])
    expected = [a + b for event in events for a, b in zip(sorted(event["e"]), event["u"], strict=True)]
    assert data.preview("val").x.tolist() == expected
    with pytest.raises(DataError, match="To drop events, use cut"):
        EventDataModule(val=path, event={"y": "id"}, transform=lambda c: c[1:], columns=["id"]).preview("val")


def test_preview_repr_and_num_features_disturb_nothing(path):
    data = EventDataModule(
        train=path, nodes={"a": {"x": ["e", "log(mass)"]}, "b": {"pos": "u"}}, batch_size=5
    )
    assert "columns: e, mass, u" in repr(data)
    assert "a.x: [e, log(mass)]" in str(data)
    assert data.num_features == {"a": 2, "b": 0}
    assert_same(data.preview(), next(iter(data.train_dataloader())))
    with pytest.raises(ValueError, match="test is not set"):
        data.test_dataloader()


def test_a_flat_table_gives_dicts(path, events):
    batch = EventDataModule(val=path, event={"x": ["mass"], "y": "label"}, batch_size=2).preview("val")
    x, y = ([event[name] for event in events[:2]] for name in ("mass", "label"))
    assert_same(batch, {"x": torch.tensor(x)[:, None], "y": torch.tensor(y), "entry": torch.arange(2)})


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("64-true", torch.float64)])
@pytest.mark.parametrize("kind", ["graph", "named", "dense"])
def test_the_trainers_precision_reaches_floats_and_edges_built_on_the_device(path, kind, precision, dtype):
    arguments = {"predict": path, "nodes": {"hit": NODES} if kind == "named" else NODES}
    arguments["pad"] = {} if kind == "dense" else None
    edges = {"k": 2, "attr": ["delta"]}
    expected = EventDataModule(**arguments, edges=edges).preview("predict")
    data = EventDataModule(**arguments, edges=edges | {"on_device": True})
    assert_same(data.preview("predict"), expected)
    (batch,) = quiet_trainer(precision=precision).predict(Passing(), data)

    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    assert_same(batch, {k: cast(v) for k, v in expected.items()} if kind == "dense" else expected.apply(cast))


@pytest.mark.parametrize(("device", "expected"), [("meta", True), ("cpu", False)])
def test_only_a_copy_to_an_accelerator_does_not_block(path, monkeypatch, device, expected):
    data, calls, move = EventDataModule(train=path, nodes=NODES), [], torch.Tensor.to
    batch = data.preview()
    monkeypatch.setattr(
        torch.Tensor, "to", lambda t, *a, **k: calls.append(k["non_blocking"]) or move(t, *a, **k)
    )
    moved = data.transfer_batch_to_device(batch, torch.device(device), 0)
    assert (moved.x.device.type, calls) == (device, [expected] * 6)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_batches_for_a_gpu_are_pinned_and_get_the_cpus_edges_there(path):
    torch.cuda.init()
    data = EventDataModule(predict=path, nodes=NODES, edges={"k": 2, "on_device": True})
    expected = data.preview("predict")
    assert expected.x.is_pinned()
    (batch,) = quiet_trainer(accelerator="cuda", devices=1).predict(Passing(), data)
    assert_same(batch.cpu(), expected)


def test_a_module_from_hydra_saves_a_checkpoint_of_plain_values(path, tmp_path):
    config = {"_target_": "jaggraph.EventDataModule", "train": [path], "val": 0.2, "event": {"y": "label"}}
    config["nodes"] = {"_target_": "jaggraph.Nodes", "x": ["e"], "standardize": True}
    data = instantiate(
        OmegaConf.create(config | {"reweight": {"by": "label", "flatten": {"mass": [0, 9, 40]}}})
    )
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(Recorder(), data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["EventDataModule"]["version"] == 4
    assert_same(
        EventDataModule.load_from_checkpoint(tmp_path / "last.ckpt").preview("val"), data.preview("val")
    )


def test_a_checkpoint_asks_for_its_transform_again(path, tmp_path):
    def add(chunk):
        return ak.with_field(chunk, chunk.e + 1, "more")

    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Recorder(), EventDataModule(train=path, nodes={"x": ["more"]}, transform=add, columns=["e"]))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(ValueError, match="Pass transform"):
        EventDataModule.load_from_checkpoint(tmp_path / "last.ckpt")
    assert EventDataModule.load_from_checkpoint(tmp_path / "last.ckpt", transform=add).num_features == 1


def test_files_to_predict_on_need_no_labels(path):
    data = EventDataModule(
        train=path,
        predict=ak.Array({"e": [[1.0]], "mass": [2.0]}),
        nodes={"x": ["e"], "extra": {"kind": "kind"}},
        event={"y": "label", "mass": "mass"},
        reweight={"by": "label"},
    )
    with pytest.warns(UserWarning, match="lack the columns of kind, weight, y"):
        assert set(data.preview("predict").keys()) == {"x", "mass", "entry", "batch", "ptr"}


def test_a_trainer_leaves_no_worker_even_if_it_stops_early_or_fails(tmp_path):
    class Failing(Recorder):
        def training_step(self, batch, index):
            raise ZeroDivisionError

    path = write_sized(tmp_path / "a.parquet", [2] * 400)
    data, trainer = sized_module(train=path, val=path, batch_size=4), quiet_trainer(max_steps=2)
    trainer.fit(Recorder(), data)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("jaggraph")]
    with pytest.raises(ZeroDivisionError):
        quiet_trainer(max_steps=2).fit(Failing(), data)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("jaggraph")]


def test_a_trainer_gets_the_epochs_that_a_plain_loop_does(tmp_path):
    path = write_sized(tmp_path / "a.parquet", [2] * 40)
    loader = sized_module(train=path, batch_size=8).train_dataloader()
    expected, data = entries(loader) + entries(loader), sized_module(train=path, batch_size=8)
    data.preview()
    for source in (data, data, loader):
        model = Recorder()
        quiet_trainer(max_epochs=2).fit(model, source)
        assert [step[2] for step in model.trained] == expected
    model = Recorder()
    quiet_trainer(max_epochs=2, overfit_batches=2).fit(model, data)
    assert [step[2] for step in model.trained] == expected[:2] * 2


def test_the_tuner_can_change_the_batch_size(tmp_path):
    data = sized_module(train=write_sized(tmp_path / "a.parquet", [2] * 400), batch_size=3)
    model, trainer = Recorder(), quiet_trainer(max_epochs=1, default_root_dir=tmp_path)
    size = Tuner(trainer).scale_batch_size(model, datamodule=data, max_trials=3)
    model.trained.clear()
    trainer.fit(model, data)
    assert len(model.trained[0][2]) == size > 3
    assert sorted(event for step in model.trained for event in step[2]) == list(range(400))


def test_a_checkpoint_without_data_settings_says_so(path, tmp_path):
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Recorder(), EventDataModule(train=path, nodes=NODES).train_dataloader())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(ValueError, match="the checkpoint has no data settings"):
        EventDataModule.load_from_checkpoint(tmp_path / "last.ckpt", predict=path)
    data = EventDataModule.load_from_checkpoint(tmp_path / "last.ckpt", predict=path, nodes=NODES)
    assert data.num_features == 1
