import awkward as ak
import pytest
import torch

from tests.apps.train.runs import LAST, ONE_STEP, checkpoint

TUNED = "tuned/checkpoints/last.ckpt"


@pytest.fixture
def tune(train, toy):
    """Trains a small model, and gives a function that fine-tunes it on heavier jets."""
    small = ["model=deepsets", "model.width=8", "data.nodes.standardize=true", "data.reweight={by:label}"]
    train(f"data.train={toy}", *small, "trainer.max_steps=3", "trainer.limit_val_batches=1")
    events = ak.from_parquet(toy)[50:]
    ak.to_parquet(ak.with_field(events, 3 * events.part_energy, "part_energy"), "new.parquet")

    def tune(*more, status=0):
        return train(
            f"init_from={LAST}", "data.train=new.parquet", *ONE_STEP, *more, folder="tuned", status=status
        )

    return tune


def test_weights_and_scaling_stay_and_the_rest_is_new(tune):
    tune("model.lr=1e-9", "ckpt_path=last")
    old, new = checkpoint(), checkpoint(TUNED)
    assert (new["global_step"], new["hyper_parameters"]["width"], new["hyper_parameters"]["lr"]) == (
        1,
        8,
        1e-9,
    )
    assert {int(each["step"]) for each in new["optimizer_states"][0]["state"].values()} == {1}
    for name in (name for name in old["state_dict"] if name.endswith("weight")):
        torch.testing.assert_close(new["state_dict"][name], old["state_dict"][name])
    before, after = (each["EventDataModule"]["statistics"] for each in (old, new))
    assert after["standardize.nodes"] == before["standardize.nodes"]
    assert after["reweight"]["weights"] != before["reweight"]["weights"]
    tune("ckpt_path=last", "trainer.max_steps=2")
    assert checkpoint(TUNED)["global_step"] == 2 and checkpoint(TUNED)["hyper_parameters"]["lr"] == 1e-9


def test_only_the_last_layer_may_differ(tune):
    for more, cause in [
        (["model.width=16"], "model.width is 8 in the checkpoint"),
        (["data=jets"], "trained with standardize"),
        (["data.nodes.x=[part_deta]"], "trained on x of shape [7]"),
        (["data.event.features=[jet_pt]"], "in the checkpoint but"),
        (["stage=test"], "init_from starts a new fit"),
    ]:
        assert cause in tune(*more, status=1)
    assert "last layer is new" in tune("data.event.y=jet_pt", "data.standardize=[y]")
    model = checkpoint(TUNED)["hyper_parameters"]
    assert model["regression"] and 500 < model["y_scale"]["mean"][0] < 700


@pytest.mark.parametrize("network", ["deepsets", "edgeconv"])
def test_a_model_of_three_classes_keeps_its_last_layer_on_its_own_data(train, toy, network):
    classes = "data.event.y='entry() % 3'"
    train(f"data.train={toy}", f"model={network}", "model.width=8", classes, *ONE_STEP)
    printed = train(f"init_from={LAST}", "model.lr=1e-9", "data.val=0", *ONE_STEP, folder="tuned")
    old, new = checkpoint(), checkpoint(TUNED)
    assert new["hyper_parameters"]["outputs"] == 3 and "last layer is new" not in printed
    torch.testing.assert_close(new["state_dict"]["output.weight"], old["state_dict"]["output.weight"])
