"""Shares, weights for nodes, standardised events, rules for each tensor, and cutflows."""

import math

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import DataError, EventDataModule, Source, to_graphs
from jaggraph.models import EventModel
from tests.loader.lightning.recorder import quiet_trainer
from tests.reference import as_awkward, random_events, write_events

EVENTS = random_events(np.random.default_rng(0), 300)
GROUPS = {"a": as_awkward(EVENTS[:100]), "b": as_awkward(EVENTS[100:])}


def whole(**settings):
    data = EventDataModule(**{"train": GROUPS, "batch_size": 1000, "shuffle_buffer": 0} | settings)
    return data, data.preview()


@pytest.mark.parametrize("more", [{}, {"base": "mass"}, {"flatten": {"mass": [0, 10, 40]}}])
@pytest.mark.parametrize("mix", [None, {"a": 1, "b": 1}])
def test_classes_get_their_shares(more, mix):
    reweight = {"by": "label", "shares": {0: 1, 1: 3, 2: 0}} | more
    data = EventDataModule(
        train=GROUPS, test=GROUPS, mix=mix, event={"y": "label"}, reweight=reweight, batch_size=300
    )
    batch = data.preview("test")
    # Under this mix, an event of the smaller group is trained on twice as often.
    often = torch.where(batch["entry"] < 100, 1.5, 0.75) if mix else 1
    assert torch.bincount(batch["y"], batch["weight"] * often).tolist() == pytest.approx(
        [75, 225, 0], rel=1e-5
    )


def test_groups_are_drawn_by_their_shares_and_may_go_by_name():
    reweight = {"by": "group()", "shares": {"a": 3, "b": 1}, "sample": True}
    data = EventDataModule(train=GROUPS, event={"y": "group()"}, reweight=reweight)
    assert torch.cat([batch["y"] for batch in data.train_dataloader()]).bincount().tolist() == [225, 75]
    _, batch = whole(event={"y": "label == 1"}, reweight={"by": "label == 1", "shares": {True: 1, False: 2}})
    assert batch["weight"][batch["y"]].sum() == pytest.approx(100)


@pytest.mark.parametrize(
    ("shares", "cause"),
    [
        ({0: 1, 1: 1, 2: 1, 3: 1}, "the class 3 has no sampled"),
        ({0: 1, 1: 1, "top": 1}, "the class top has no sampled"),
        ({0: 1, 1: 1}, "give the class 2 a share too"),
        ({0: 0}, "above zero"),
        ({0: -1}, "reweight.shares"),
    ],
)
def test_wrong_shares_are_refused_before_the_first_batch(shares, cause):
    with pytest.raises(ValueError, match=cause):
        whole(event={"y": "label"}, reweight={"by": "label", "shares": shares})


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"pad": {"value": -1, "channels_first": True}},
        {"batch_size": None, "node_budget": 2000, "fixed_shapes": True},
    ],
)
def test_a_class_for_each_node_gives_a_weight_for_each_node(layout):
    nodes = {"x": ["e"], "extra": {"y": "kind"}, "cut": "e > 0.25", "limit": 3}
    reweight = {"by": "kind", "base": "mass", "shares": {0: 1, 1: 1, 2: 2}}
    data, batch = whole(train=as_awkward(EVENTS), nodes=nodes, reweight=reweight, **layout)
    kept = [
        (kind, each["mass"])
        for each in EVENTS
        for kind in [k for k, e in zip(each["kind"], each["e"], strict=True) if e > 0.25][:3]
    ]
    totals = [sum(mass for kind, mass in kept if kind == own) for own in range(3)]
    expected = [len(kept) * [0.25, 0.25, 0.5][kind] * mass / totals[kind] for kind, mass in kept]
    real = batch["mask"] if "pad" in layout else batch["node_mask"] if layout else slice(None)
    assert batch["weight"][real].tolist() == pytest.approx(expected, rel=1e-5)
    assert (
        batch["weight"].sum() == pytest.approx(len(kept))
        and data.describe()["weight"]["collection"] == "nodes"
    )
    model = EventModel.for_data(data, "deepsets", outputs=3).eval()
    losses = torch.nn.functional.cross_entropy(model(batch)[real], batch["y"][real], reduction="none")
    assert model._loss(batch, record=False).item() == pytest.approx(
        (losses * torch.tensor(expected)).mean().item(), rel=1e-4
    )


def test_the_nodes_that_get_a_weight_are_those_that_use_its_column():
    nodes = {"a": {"x": "e", "limit": 1}, "b": {"x": "u", "extra": {"y": "kind"}}}
    _, batch = whole(nodes=nodes, reweight={"by": "kind"})
    assert (
        "weight" not in batch["a"]
        and len(set(torch.bincount(batch["b"].y, batch["b"].weight).round().tolist())) == 1
    )
    with pytest.raises(DataError, match="which collection"):
        whole(nodes=nodes, reweight={"by": "v > 0"})
    with pytest.raises(DataError, match="sample draws whole events"):
        whole(nodes=nodes, reweight={"by": "kind", "sample": True})
    with pytest.raises(ValueError, match="only if they have its target"):
        EventModel.for_data(whole(nodes={"x": "e"}, event={"y": "label"}, reweight={"by": "kind"})[0])


def test_given_statistics_need_no_training_files():
    nodes = {"x": ["e", "u"], "standardize": {"mean": [1, 2], "std": [2, 4]}}
    events = ak.Array([{"e": [3.0], "u": [0.0], "m": 5}])
    data = EventDataModule(
        test=events, nodes=nodes, event={"y": "m"}, standardize={"y": {"mean": 1, "std": 8}}
    )
    for batch in (data.preview("test"), data.to_batch(events)):
        assert (batch.x.tolist(), batch.y.tolist()) == ([[1, -0.5]], [0.5])
    assert to_graphs(events, nodes).x.tolist() == [[1, -0.5]]
    assert (data.unscale("x", batch.x).tolist(), data.unscale("y", [0.5, 0]).tolist()) == ([[3, 0]], [5, 1])
    described = data.describe()
    assert [described["nodes"]["nodes"]["tensors"]["x"]["std"], described["event"]["y"]["mean"]] == [
        [2, 4],
        [1],
    ]
    with pytest.raises(ValueError, match=r"shape \[3\] does not end with"):
        data.unscale("x", torch.zeros(3))
    with pytest.raises(ValueError, match='"pos" is not standardized'):
        data.unscale("pos", batch.x)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"mean": [0], "std": [1]}, "have 1 values, but x has 2"),
        ({"mean": [0] * 3, "std": [1] * 3}, "have 3 values, but x has 2"),
        ({"mean": [0, 0], "std": [1]}, "mean has 2 values but std has 1"),
        ({"mean": [0, 0], "std": [1, 0]}, r"standardize\.std\.1: .* greater than 0"),
        ({"mean": [0, 0], "sd": [1, 1]}, 'Did you mean "std"'),
    ],
)
def test_wrong_statistics_are_refused_in_setup(given, cause):
    with pytest.raises(ValueError, match=cause):
        EventDataModule(train=GROUPS, nodes={"x": ["e", "u"], "standardize": given}).setup("fit")


def test_a_model_learns_a_standardised_target_and_answers_in_the_file_s_units(tmp_path):
    path = write_events(tmp_path / "a.parquet", EVENTS)
    event = {"features": ["mass", "id"], "y": "1000 * mass + 5e4"}
    data = EventDataModule(train=path, val=path, event=event, standardize=["features", "y"], batch_size=300)
    batch, truth = data.preview("val"), torch.tensor([1000 * each["mass"] + 5e4 for each in EVENTS])
    for values in (batch["features"], batch["y"]):
        torch.testing.assert_close(
            values.mean(0).abs() + values.std(0, correction=0), torch.ones_like(values[0])
        )
    torch.testing.assert_close(data.unscale("y", batch["y"]), truth)
    model, trainer = (
        EventModel(num_features=0, event_features=2, outputs=1, regression=True),
        quiet_trainer(max_epochs=25),
    )
    trainer.fit(model, data)
    trainer.save_checkpoint(saved := tmp_path / "a.ckpt")
    served = EventDataModule.load_from_checkpoint(saved, train=None, val=None, predict=as_awkward(EVENTS[:5]))
    assert served.describe()["event"]["y"]["std"] == pytest.approx([truth.std(correction=0).item()], rel=1e-5)
    predicted = EventModel.load_from_checkpoint(saved).eval().predict_step(batch)["prediction"]
    error = (predicted - truth).square().mean().sqrt().item()
    assert (
        trainer.callback_metrics["val_rmse"] == pytest.approx(error, rel=1e-3) and 1 < error < truth.std() / 2
    )
    with pytest.raises(ValueError, match='no event tensor "x"'):
        EventDataModule(train=path, event=event, standardize=["x"])


def test_each_tensor_may_have_its_own_rule_for_missing_values():
    events = ak.Array([{"e": [math.nan, 1.0], "m": None}])
    nodes = {"a": {"x": ["e"], "pos": ["e"]}, "b": {"x": "e"}}
    settings = {"nodes": nodes, "event": {"y": "m", "z": "m"}}
    rules = {"all": 7, "y": "keep", "pos": 1, "b.x": 2}
    batch = to_graphs(events, **settings, missing=rules)
    assert [each.flatten()[0].item() for each in (batch["a"].x, batch["a"].pos, batch["b"].x, batch.z)] == [
        7,
        1,
        2,
        7,
    ]
    described = EventDataModule(test=events, **settings, missing=rules).describe()
    assert batch.y.isnan() and [described["missing"], described["event"]["y"]["missing"]] == [7, "keep"]
    with pytest.raises(DataError, match=r'nodes\.a\.x\[0\] "e" .* NaN'):
        to_graphs(events, **settings, missing={"y": "keep"})
    with pytest.raises(ValueError, match=r'no tensor "c\.x"'):
        to_graphs(events, **settings, missing={"c.x": 0})


@pytest.mark.parametrize("explode", [None, "e"])
def test_a_cutflow_equals_a_loop_over_the_events(explode, tmp_path):
    files = {"a": EVENTS[:100], "b": EVENTS[100:]}
    train = {
        name: Source(write_events(tmp_path / f"{name}.parquet", own, 30), define={"w": len(own)})
        for name, own in files.items()
    }
    cut = {
        "all": "5 < mass < 35  and (label != 1 or heavy)",
        "train": "(id % 3 > 0) & (u[0] > -1)",
        "val": "id & 1",
    }
    reweight = {"by": "label", "base": "w / mass"}
    data = EventDataModule(
        train=train, val=0.2, cut=cut, define={"heavy": "mass > 20"}, explode=explode, reweight=reweight
    )
    tests = [
        lambda e: True,
        lambda e: 5 < e["mass"] < 35,
        lambda e: e["label"] != 1 or e["mass"] > 20,
        lambda e: e["id"] % 3 > 0,
        lambda e: e["u"] and e["u"][0] > -1,
    ]
    rows = EventDataModule(train=train, val=0.2, event={"id": "id"}).events("train")
    trained, flow = set(ak.concatenate([chunk.id for chunk in rows]).to_list()), data.cutflow()
    assert flow.steps == ["all", "5 < mass < 35", "label != 1 or heavy", "id % 3 > 0", "u[0] > -1"]
    for name, own in files.items():
        left = [each for each in own if each["id"] in trained for _ in (each["e"] if explode else [0])]
        for step, test in enumerate(tests):
            left = list(filter(test, left))
            assert flow.events[name][step] == len(left)
            assert flow.weights[name][step] == pytest.approx(sum(len(own) / each["mass"] for each in left))
    assert sum(each[-1] for each in flow.events.values()) == sum(map(len, data.events("train")))
    assert data.cutflow("val").steps[-1] == "id & 1" and data.cutflow() == flow


def test_a_cutflow_prints_as_a_table():
    data = EventDataModule(test=ak.Array({"pt": np.arange(2000)}), cut="pt >= 500 and pt < 510")
    assert str(data.cutflow("test")).splitlines() == [
        "            test",
        "all        2,000",
        "pt >= 500  1,500",
        "pt < 510      10",
    ]
    assert data.cutflow("test").weights is None
