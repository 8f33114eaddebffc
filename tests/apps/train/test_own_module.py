"""`model._target_` may name any LightningModule."""

from pathlib import Path

import awkward as ak
import pytest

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
