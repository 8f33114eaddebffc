"""`model._target_` may name any LightningModule."""

from pathlib import Path

import awkward as ak
import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf

from tests.apps.train.runs import LAST, checkpoint, metrics

OWN = "tests.apps.train.own_module"


@pytest.mark.parametrize(
    "model",
    [
        [f"model._target_={OWN}.Linear", "model.features=7"],
        ["model=gru", "data.pad=null", f"model._target_={OWN}.Validated", "model.features=7"],
        ["model=mine.yaml"],
    ],
    ids=["class", "class that validates", "function in a file"],
)
def test_a_user_s_module_trains_resumes_and_predicts(train, toy, model):
    Path("mine.yaml").write_text(f"_target_: {OWN}.for_data")
    printed = train(f"data.train={toy}", *model, "trainer.max_epochs=1")
    assert list(metrics(printed)) == ["val_bias"] * ("model=gru" in model)
    steps = checkpoint()["global_step"]
    train(*model, "ckpt_path=last", "trainer.max_epochs=2")
    assert checkpoint()["global_step"] == 2 * steps
    assert checkpoint()["optimizer_states"][0]["param_groups"][0]["lr"] == 0.125
    predict = ["stage=predict", f"ckpt_path={LAST}", f"data.predict={toy}"]
    train(*model, *predict)
    bias = checkpoint()["state_dict"]["layer.bias"].item()
    assert ak.from_parquet("run/predictions.parquet").bias.tolist() == [bias] * 300
    assert "Name your own again" in train(*predict, status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"model._target_={OWN}.Linear"], "missing a required argument: 'features'"),
        ([f"model._target_={OWN}.Linear", "model.feature=7"], 'Did you mean "features"'),
        ([f"model._target_={OWN}.Absent"], "Absent"),
        (["model.widht=3"], 'Did you mean "width"'),
        (["model=mine.yaml"], "must give a lightning.pytorch.LightningModule"),
    ],
)
def test_a_module_that_cannot_be_made_says_why(train, toy, arguments, message):
    Path("mine.yaml").write_text("_target_: torch.nn.Identity")
    assert message in train(f"data.train={toy}", *arguments, status=1)


OWN_CODE = f"""
_target_: jaggraph.EventDataModule
train:
  files: ???
  reader: {{_target_: {OWN}.load_frame, _partial_: true}}
predict: ${{.train}}
nodes: [part_deta]
event: {{y: label}}
pad: 200
drop_last: true
batch_size: {{train: 16, predict: 100}}
batch_transform:
  train: {{_target_: {OWN}.as_pair, _partial_: true, scale: 1}}
  predict: {{_target_: {OWN}.as_pair, _partial_: true, scale: 2}}
"""


def test_a_reader_and_functions_by_split_come_from_a_config(train, toy):
    Path("own.yaml").write_text(OWN_CODE)
    data = ["data=own.yaml", f"data.train.files={toy}", "data.val=null"]
    model = [f"model._target_={OWN}.OfPairs", "model.features=1"]
    train(*data, *model, "trainer.max_epochs=1")
    assert checkpoint()["global_step"] == 300 // 16
    train(*data, *model, "ckpt_path=last", "trainer.max_epochs=2")
    assert checkpoint()["global_step"] == 2 * (300 // 16)

    predict = ["stage=predict", f"ckpt_path={LAST}", "predictions.per_node=[scaled]", *model]
    assert "pass batch_transform=... again" in train(*predict, f"data.predict={toy}", status=1)
    train(*data, *predict)
    doubled = 2 * ak.from_parquet(toy).part_deta
    assert ak.from_parquet("run/predictions.parquet").scaled.tolist() == doubled.tolist()


def test_the_short_forms_merge_with_a_models_padding_and_with_overrides(train, toy):
    Path("short.yaml").write_text("train: ???\nnodes: [part_deta]\nevent: {y: label}\npad: 7\nval: 0.1")
    arguments = ["data=short.yaml", f"data.train={toy}", "+data.nodes.sort_by=part_deta"]
    train(*arguments, "model=transformer", "trainer.max_epochs=1")
    saved = checkpoint()["datamodule_hyper_parameters"]
    assert (saved["pad"]["length"], saved["nodes"]) == (7, {"x": ["part_deta"], "sort_by": "part_deta"})
    train(*arguments, "ckpt_path=last", "trainer.max_epochs=2")
    assert checkpoint()["epoch"] == 1


def test_the_shipped_models_say_that_they_take_no_tuple(train, toy):
    function = f"+data.batch_transform={{_target_:{OWN}.as_tuple,_partial_:true,names:[x,y]}}"
    assert "Unset the batch_transform" in train(f"data.train={toy}", function, status=1)


def test_hydra_itself_instantiates_the_functions_and_a_table():
    config = {
        "_target_": "jaggraph.EventDataModule",
        "train": {"_target_": "pandas.DataFrame", "data": {"z": [[0.0, 1.0, 3.0]]}, "_convert_": "all"},
        "nodes": {"pos": ["z"]},
        "edges": {"k": 1},
        "augment": {"all": [{"_target_": "torch_geometric.transforms.Center"}]},
        "graph_transform": {
            "_target_": "torch_geometric.transforms.Compose",
            "transforms": [{"_target_": "torch_geometric.transforms.Distance"}],
        },
        "batch_transform": {"_target_": f"{OWN}.as_tuple", "_partial_": True, "names": ["pos", "edge_attr"]},
    }
    pos, edge_attr = instantiate(OmegaConf.create(config)).preview()
    assert (float(pos.sum()), edge_attr.flatten().tolist()) == (pytest.approx(0, abs=1e-6), [0.5, 0.5, 1])
