"""The shipped configs."""

import inspect
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import torch
from hydra.utils import instantiate
from lightning.pytorch import Trainer
from omegaconf import OmegaConf

from jaggraph import Edges, EventDataModule, Nodes, Pad
from jaggraph._apps.main import main as jaggraph
from jaggraph.models import EventModel
from tests.apps.train.runs import ONE_STEP, checkpoint, composed, metrics
from tests.models.events import trainer


def options(group):
    return sorted(
        path.name.removesuffix(".yaml") for path in files("jaggraph.configs").joinpath(group).iterdir()
    )


@pytest.mark.parametrize("name", options("data"))
def test_every_data_config_instantiates_and_lists_every_key(name):
    config = composed(f"data={name}", "data.train=events").data
    assert isinstance(instantiate(config), EventDataModule)
    assert config.keys() - {"_target_"} == inspect.signature(EventDataModule).parameters.keys()
    for given, kind in [(config.nodes, Nodes), (config.edges, Edges), (config.pad, Pad)]:
        if given is not None:
            for settings in [given] if given.keys() & kind.model_fields.keys() else given.values():
                assert set(settings) == set(kind.model_fields)


@pytest.mark.parametrize("name", options("model"))
def test_every_model_config_instantiates_on_the_layout_it_asks_for(name, toy):
    config = composed(f"model={name}", f"data.train={toy}")
    data = instantiate(config.data)
    model, batch = instantiate(config.model, _partial_=True)(data), data.preview("train")
    assert isinstance(batch, dict) == (name in ("transformer", "gru"))
    assert model.hparams.network == name and model(batch).shape == (len(batch["entry"]), 2)


@pytest.mark.parametrize(("name", "ranks"), list(zip(options("trainer"), [2, 1], strict=True)))
def test_every_trainer_config_instantiates(name, ranks):
    made = instantiate(composed(f"trainer={name}", "trainer.accelerator=cpu").trainer)
    assert isinstance(made, Trainer) and made.world_size == ranks


def test_a_user_s_own_config_gives_a_plain_checkpoint(toy):
    config = OmegaConf.create(f"""
        _target_: jaggraph.EventDataModule
        train: {{qcd: [{toy}/qcd.parquet], top: [{toy}/top.parquet]}}
        nodes: {{_target_: jaggraph.Nodes, x: [part_px, part_py], pos: [part_deta], standardize: true}}
        event: {{y: group()}}
        edges: {{k: 3, period: [2*pi]}}
    """)
    data, run = instantiate(config), trainer(max_steps=1, limit_val_batches=0)
    run.fit(EventModel.for_data(data), data)
    run.save_checkpoint("own.ckpt")
    assert checkpoint("own.ckpt")["datamodule_hyper_parameters"]["nodes"]["x"] == ["part_px", "part_py"]


def assert_trains_a_step(train, data, model, source, *more):
    sources = [f"data.train={source}", f"data.val={source}"]
    printed = train(f"data={data}", f"model={model}", *sources, *ONE_STEP, *more)
    assert np.isfinite(metrics(printed)["val_loss"]) and checkpoint()["global_step"] == 1
    return checkpoint()["hyper_parameters"]


@pytest.mark.parametrize(
    ("data", "model", "source", "expected"),
    [
        ("nanoaod", "edgeconv", "physics/nano_dy.parquet", {"per_node": "jet", "event_features": 2}),
        ("nanoaod", "transformer", "physics/nano_dy.parquet", {"num_features": {"jet": 7, "muon": 6}}),
        ("sequences", "gru", "sequences/elasticc_sample_seed0.parquet", {"regression": True, "outputs": 1}),
        ("poses", "gru", "sequences/hf_pose_137x2.parquet", {"num_features": 274, "outputs": 7}),
        ("jetclass2", "edgeconv", "physics/JetClassII_example.parquet", {"num_features": 17, "outputs": 188}),
    ],
)
def test_real_files_train(train, real, data, model, source, expected):
    assert expected.items() <= assert_trains_a_step(train, data, model, real / source).items()


def test_hits_train_as_they_are_and_converted(train, real):
    files = [f"data.train.files={real}/hits/total", f"data.train.join.truth.files={real}/hits/mc_truth"]
    assert "data.train.join.truth.files=FILES" in train("data=telescope", files[0], status=1)
    in_place = metrics(train("data=telescope", *files, "data.val=${data.train}", *ONE_STEP, folder="first"))
    assert metrics(
        train(
            "data=telescope",
            "stage=test",
            "ckpt_path=first/checkpoints/last.ckpt",
            *files,
            "data.test=${data.train}",
            folder="again",
        )
    )
    joins = ["--join", f"{real}/hits/mc_truth:event_no"]
    assert jaggraph(["convert", f"{real}/hits/total", "-o", "events", "--group-by", "event_no", *joins]) == 0
    model = assert_trains_a_step(train, "telescope", "edgeconv", "events")
    assert model["regression"] and model["outputs"] == 3 and np.isfinite(in_place["val_loss"])


def test_icecube_has_dynedge_s_features_and_drops_single_pulses():
    pulses = {"x": 500.0, "y": -250.0, "z": 0.0, "time": 40000, "charge": 1000.0, "auxiliary": True}
    rows = {key: [pulses[key]] * 11 for key in ("time", "charge", "auxiliary")}
    pd.DataFrame(rows | {"sensor_id": 0}, pd.Index([4] + [9] * 10, name="event_id")).to_parquet(
        "pulses.parquet"
    )
    pd.DataFrame({"event_id": [9, 4], "zenith": np.pi / 2, "azimuth": [np.pi, 0]}).to_parquet("meta.parquet")
    pd.DataFrame({"sensor_id": [0]} | {axis: pulses[axis] for axis in "xyz"}).to_csv(
        "sensors.csv", index=False
    )
    files = {
        "files": "pulses.parquet",
        "join.truth.files": "meta.parquet",
        "join.sensor.files": "sensors.csv",
    }
    config = composed(
        "data=icecube", *(f"data.train.{key}={path}" for key, path in files.items()), "data.val=null"
    )
    batch = instantiate(config.data).preview()
    torch.testing.assert_close(batch.x, torch.tensor([[1, -0.5, 0, 1, 1, 1]] * 10))
    torch.testing.assert_close(batch.y, torch.tensor([[-1.0, 0, 0]]))
    assert batch.n_pulses.tolist() == [10] and batch.edge_index.shape == (2, 80)
