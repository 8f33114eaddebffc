"""The module under a Trainer."""

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.nn.functional import cross_entropy

from jaggraph import EventDataModule
from jaggraph.models import EventModel
from tests.models.events import NETWORKS, NODES, PADS, events, module, trainer, whole

SIZES = np.random.default_rng(0).integers(2, 9, 128)


def fitted(data, network, **settings):
    torch.manual_seed(0)
    model, run = EventModel.for_data(data, network, width=16, k=3, lr=0.02), trainer(**settings)
    run.fit(model, data)
    return model, run


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    "target", [{}, {"nodes": NODES | {"extra": {"y": "role"}}, "event": None}], ids=["event", "node"]
)
def test_every_network_learns_classes(network, target):
    pad = {"mode": "wrap"} if network in ("transformer", "gru") else None
    _, run = fitted(module(SIZES, pad=pad, **target), network, max_epochs=4)
    assert run.callback_metrics["val_auc"] > 0.97 and run.callback_metrics["val_accuracy"] > 0.9


def test_a_float_target_is_regressed():
    data = module(SIZES, event={"y": ["cos(direction)", "sin(direction)"]})
    model, run = fitted(data, "deepsets", max_epochs=4)
    loss = run.callback_metrics["val_loss"].item()
    assert run.callback_metrics["val_rmse"].item() == pytest.approx(loss**0.5, 1e-4)
    predicted = torch.cat([out["prediction"] for out in run.predict(model, data)])
    y = torch.cat([batch.y for batch in data.val_dataloader()])
    assert loss == pytest.approx((predicted - y).square().mean().item(), 1e-4)
    assert loss < 0.1 * y.var(0).mean()


@pytest.mark.parametrize("nodes", [None, {"x": "b"}], ids=["flat table", "beside a sequence"])
def test_unscaled_event_features_are_learned_from(nodes):
    data = module(SIZES, nodes=nodes, pad=nodes and {}, event={"y": "label == 1", "features": ["static"]})
    _, run = fitted(data, "gru", max_epochs=3)
    assert run.callback_metrics["val_accuracy"] > 0.95


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("pad", PADS)
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_other_precisions_train(network, pad, precision):
    data = module([0, 3, 1, 5], pad=pad, event={"y": "label", "features": "static"}, reweight={"by": "label"})
    _, run = fitted(data, network, max_epochs=1, precision=precision, num_sanity_val_steps=0)
    assert all(run.callback_metrics[name].isfinite() for name in ("train_loss", "val_loss", "val_auc"))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_float64_inputs_are_learned_from_in_any_precision(precision):
    event = {"y": "label", "features": "float64(1.7e9 + static / 20)", "weight": "float64(1.0 + label)"}
    data = module(SIZES, nodes={"pos": "float64(b)"}, event=event, pad={})
    model, run = fitted(data, "edgeconv", max_epochs=3, precision=precision)
    assert run.callback_metrics["val_accuracy"] > 0.95
    loaded = EventModel(**model.hparams)
    loaded.load_state_dict(model.state_dict())
    assert run.validate(loaded, data, verbose=False)[0]["val_accuracy"] > 0.95


@pytest.mark.parametrize("y", ["label", "direction"])
def test_a_model_that_was_validated_can_be_fitted(y):
    data, run = module(SIZES[:8], event={"y": y}), trainer(max_epochs=1)
    model = EventModel.for_data(data, "deepsets")
    (before,) = run.validate(model, data, verbose=False)
    run.fit(model, data)
    assert run.callback_metrics["val_loss"] != before["val_loss"]


def test_epoch_means_weigh_events_not_nodes():
    sizes = [40, 40, 1, 1, 2]
    model = EventModel.for_data(module(sizes), "deepsets").eval()
    batch = whole(module(sizes))
    (results,) = trainer().test(model, module(sizes, batch_size=2), verbose=False)
    assert results["test_loss"] == pytest.approx(cross_entropy(model(batch), batch.y).item(), 1e-5)
    assert results["test_accuracy"] == pytest.approx(
        (model(batch).argmax(1) == batch.y).float().mean().item()
    )


def test_metrics_span_the_loaders_of_separate_groups_and_one_class_has_no_auc():
    sample = events(SIZES)
    groups = {"zero": sample[sample.label == 0], "one": sample[sample.label == 1]}
    model = EventModel("deepsets", num_features=3)

    def validate(val, **settings):
        data = EventDataModule(val=val, nodes=NODES, event={"y": "label"}, **settings)
        return trainer().validate(model, data, verbose=False)[0]

    assert validate(groups, separate_groups=True)["val_auc"] == pytest.approx(
        validate(sample)["val_auc"], 1e-3
    )
    assert validate(groups["one"]).keys() == {"val_loss", "val_accuracy"}


def test_the_checkpoint_is_plain_and_needs_no_arguments(tmp_path):
    nodes = {"jet": NODES, "muon": {"x": "other"}}
    data = module(SIZES[:8], nodes=nodes, pad={"channels_first": True})
    given = OmegaConf.create({"num_features": {"jet": 3, "muon": 1}, "channels_first": ["jet.x", "jet.pos"]})
    model, run = EventModel("gru", outputs=np.int64(2), lr=np.float32(0.01), **given), trainer(max_epochs=1)
    run.fit(model, data)
    run.save_checkpoint(tmp_path / "a.ckpt")
    loaded = EventModel.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    torch.testing.assert_close(loaded.eval()(whole(data)), model.eval()(whole(data)))
