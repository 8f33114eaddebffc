"""Every network takes every kind of batch."""

import pytest
import torch

from jaggraph.models import EventModel
from tests.models.events import NETWORKS, NODES, PADS, module, whole

SIZES = [3, 0, 7, 1, 2, 0]
PER_NODE = {"nodes": NODES | {"extra": {"y": "role"}}, "event": None}
SEVERAL = {"jet": NODES | {"extra": {"y": "role"}}, "muon": {"x": "other"}}
pytestmark = pytest.mark.filterwarnings("ignore:You are trying to `self.log")


def model_for(data, network, **settings):
    torch.manual_seed(0)
    return EventModel.for_data(data, network, width=8, k=2, **settings)


def assert_every_parameter_gets_a_gradient(model, batch):
    model.training_step(batch).backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), name


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("pad", PADS)
@pytest.mark.parametrize("sizes", [[0, 2, 0], [1], [0], [0, 0]], ids=str)
def test_empty_and_tiny_batches_give_a_finite_row_per_event(network, pad, sizes):
    data = module(sizes, pad=pad, edges={"k": 2})
    model, batch = model_for(data, network, dynamic=True), whole(data)
    assert_every_parameter_gets_a_gradient(model, batch)
    for mode in (True, False):
        outputs = model.train(mode)(batch)
        assert outputs.shape == (len(sizes), 2) and outputs.isfinite().all()


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("target", [{}, PER_NODE], ids=["event", "node"])
@pytest.mark.parametrize(
    "settings",
    [
        {"edges": {"k": 2}},
        {"pad": {}},
        {"pad": {"length": 9, "value": 7}, "edges": {"k": 2}},
        {"pad": {"length": 9, "mode": "wrap", "channels_first": True}},
    ],
    ids=str,
)
def test_layout_and_padding_change_neither_outputs_nor_loss(network, target, settings):
    results = []
    for data in (module(SIZES, **target), module(SIZES, **target, **settings)):
        model, batch = model_for(data, network), whole(data)
        loss, outputs = model.training_step(batch), model.eval()(batch)
        results.append((loss, outputs[batch["mask"]] if outputs.ndim == 3 else outputs))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("network", NETWORKS)
def test_an_event_does_not_depend_on_the_rest_of_its_batch(network):
    data = module(SIZES)
    model = model_for(data, network, dynamic=True).eval()
    alone = [model(batch) for batch in module(SIZES, batch_size=1).val_dataloader()]
    torch.testing.assert_close(torch.cat(alone), model(whole(data)))


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("pad", [*PADS, {"length": 2, "channels_first": True}], ids=str)
@pytest.mark.parametrize(("x", "width"), [("pose", 10), ("role", 1), ("a > 0", 1), ("pose[:, 0]", 2)])
def test_x_may_have_any_shape_and_kind(network, pad, x, width):
    data = module(SIZES, nodes={"x": x}, pad=pad)
    model = model_for(data, network)
    assert model.hparams.num_features == data.num_features == width
    assert not model.hparams.channels_first
    assert model(whole(data)).shape == (len(SIZES), 2)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("pad", PADS)
@pytest.mark.parametrize("sizes", [SIZES, [1, 2]], ids=["both", "no muon"])
def test_several_collections_train_on_the_labels_of_one(network, pad, sizes):
    data = module(sizes, nodes=SEVERAL, event={"features": ["static"]}, edges={"k": 2}, pad=pad)
    model, batch = model_for(data, network), whole(data)
    assert model.hparams.per_node == "jet" and model.hparams.num_features == {"jet": 3, "muon": 1}
    assert_every_parameter_gets_a_gradient(model, batch)
    predictions = model.predict_step(batch)
    assert predictions["prediction"].shape == batch["jet"]["y"].shape
    torch.testing.assert_close(predictions["scores"].sum(-1), torch.ones(batch["jet"]["y"].shape))


@pytest.mark.parametrize("pad", PADS)
@pytest.mark.parametrize("nodes", [NODES, SEVERAL], ids=["one", "several"])
def test_edgeconv_prefers_the_batch_s_edges_to_its_own(pad, nodes):
    outputs = {}
    for k in (None, 2, 5):
        data = module(SIZES, nodes=nodes, pad=pad, edges=k and {"k": k})
        outputs[k] = model_for(data, "edgeconv")(whole(data))
    torch.testing.assert_close(outputs[None], outputs[2])
    assert not torch.allclose(outputs[2], outputs[5])


def test_dynamic_layers_choose_other_neighbours():
    data = module([20, 20])
    fixed, dynamic = (model_for(data, "edgeconv", dynamic=flag)(whole(data)) for flag in (False, True))
    assert not torch.allclose(fixed, dynamic)


@pytest.mark.parametrize("pad", PADS)
@pytest.mark.parametrize("target", [{"event": {"y": "label"}}, PER_NODE], ids=["event", "node"])
def test_weight_multiplies_each_event_s_loss(pad, target):
    def loss(weight):
        data = module(SIZES, pad=pad, **target | {"event": (target["event"] or {}) | {"weight": weight}})
        return model_for(data, "deepsets").training_step(whole(data))

    parts = loss("label * 1.0"), loss("1.0 - label")
    assert min(parts) > 0
    torch.testing.assert_close(parts[0] + parts[1], loss(None))
    torch.testing.assert_close(3 * parts[0] + parts[1], loss("1.0 + 2 * label"))


def test_the_label_minus_one_is_ignored_and_others_outside_the_classes_are_refused():
    def loss(**settings):
        data = module(SIZES, **settings)
        return model_for(data, "deepsets").eval().training_step(whole(data))

    torch.testing.assert_close(loss(event={"y": "where(count(a) > 1, label, -1)"}), loss(cut="count(a) > 1"))
    for y, label in [("label + 1", 2), ("label * -11", -11)]:
        with pytest.raises(ValueError, match=f"y has the label {label},"):
            loss(event={"y": y})


def test_nan_in_inputs_and_targets_stays_out_of_the_gradients():
    nodes, event = {"x": ["log(b)", "a"]}, {"y": "where(label == 1, direction, nan)"}
    data = module(SIZES, nodes=nodes, event=event, missing="keep")
    assert whole(data).x.isnan().any() and whole(data).y.isnan().any()
    assert_every_parameter_gets_a_gradient(model_for(data, "edgeconv"), whole(data))


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        ({"event": None}, {}, 'one target called "y"'),
        ({"nodes": None}, {}, "no input"),
        ({}, {"network": "lstm"}, "network must be one of"),
        ({}, {"width": 0}, "width must be a positive integer"),
        ({}, {"network": "transformer", "heads": 5}, "multiple of heads"),
        ({}, {"outputs": 1}, "number of classes"),
    ],
)
def test_a_model_that_cannot_work_says_why(data, model, message):
    with pytest.raises(ValueError, match=message):
        EventModel.for_data(module(SIZES, **data), **model)


@pytest.mark.parametrize("y", ["label", "direction"])
def test_a_negative_weight_subtracts_but_rewards_no_endless_error(y):
    def loss(weight, error=0.0):
        data = module(SIZES, event={"y": y, "weight": weight})
        model = model_for(data, "deepsets")
        model.output.bias.data[0] += error
        return model.training_step(whole(data))

    torch.testing.assert_close(loss("1.0 - 2 * label"), loss("1.0 - label") - loss("label * 1.0"))
    assert loss("-1.0 * label", 1e2) == loss("-1.0 * label", 1e4) > -50
    assert loss("1.0 * label", 1e4) > 1e3


@pytest.mark.parametrize("network", NETWORKS)
def test_padding_in_front_changes_no_output(network):
    data = module(SIZES, **PER_NODE, pad={}, edges={"k": 2})
    model, batch = model_for(data, network).eval(), whole(data)
    shifts = (batch["mask"].shape[1] - batch["lengths"]).tolist()
    front = batch | {
        name: torch.stack([row.roll(shift, 0) for row, shift in zip(batch[name], shifts, strict=True)])
        for name in ("x", "pos", "mask", "neighbors")
    }
    front["neighbors"] += torch.tensor(shifts)[:, None, None] * (front["neighbors"] >= 0)
    torch.testing.assert_close(model(front)[front["mask"]], model(batch)[batch["mask"]])
