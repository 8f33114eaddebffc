"""An output is written as one value for each event only if that is what it has."""

import awkward as ak
import pytest
import torch

from jaggraph import EventDataModule, PredictionWriter
from jaggraph.models import EventModel
from tests.loader.lightning.recorder import quiet_trainer
from tests.outputs.test_callback import predict
from tests.reference import write_sized

VARYING, ALIKE = [3, 1, 2, 2, 4], [3, 1, 2, 3]  # in batches of two


def module(sizes, **settings):
    events = ak.Array({"e": [[float(n) for n in range(size)] for size in sizes]})
    defaults = {"nodes": {"x": ["e"], "sort_by": "-e"}, "batch_size": 2, "num_workers": 0}
    return EventDataModule(predict=events, **defaults | settings)


def three_scores(batch):
    return batch["x"].amax(1).expand(-1, 3)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.parquet"


@pytest.mark.parametrize(
    ("sizes", "pad", "function"),
    [
        (VARYING, {"length": 4}, lambda b: b["x"][..., 0]),
        (VARYING, {"length": 3, "multiple": 4}, lambda b: b["x"]),
        (VARYING, {"length": 4, "channels_first": True}, lambda b: b["x"]),
        (VARYING, {}, lambda b: {"fine": three_scores(b), "each": b["x"].numpy()}),
        (VARYING, {}, lambda b: torch.cat([b["x"][:, :1], b["x"]], 1)),
        (VARYING, {"multiple": 8}, lambda b: b["x"]),
        (ALIKE, {}, lambda b: b["x"]),
        (ALIKE, {}, lambda b: b["x"] + torch.zeros(3, 1)),
        ([3], {}, lambda b: b["x"]),
    ],
)
def test_a_dense_output_for_each_node_must_be_declared(out, sizes, pad, function):
    with pytest.raises(ValueError, match=r'padded length.*per_node=\["\w+"\].*per_node=\[\]'):
        predict(module(sizes, pad=pad), function, out)
    assert not out.exists()
    assert len(predict(module(sizes, pad=pad), function, out, per_node=[])) == len(sizes)


def test_one_that_is_missing_from_per_node_is_named_with_its_collection(out):
    data = module(VARYING, nodes={"a": {"x": ["e"], "limit": 1}, "b": {"x": ["e"]}}, pad={})
    with pytest.raises(ValueError, match=r'per_node={"second": "b"}'):
        predict(data, lambda b: {"first": b["a"]["x"], "second": b["b"]["x"]}, out, per_node={"first": "a"})


@pytest.mark.parametrize("sizes", [VARYING, ALIKE, [3]])
def test_an_output_for_each_event_that_is_as_wide_as_the_first_batch_needs_an_empty_per_node(out, sizes):
    steps = []
    with pytest.raises(ValueError, match=r'length, 3.*per_node=\["prediction"\].*coincidence.*per_node=\[\]'):
        predict(module(sizes, pad={}), lambda b: steps.append(1) or three_scores(b), out)
    assert len(steps) == 1 and not out.exists()
    rows = predict(module(sizes, pad={}), three_scores, out, per_node=[])
    assert rows.prediction.to_list() == [[size - 1] * 3 for size in sizes]


def test_an_output_for_each_event_may_happen_to_be_as_wide_as_a_later_batch(out):
    rows = predict(module(VARYING[::-1], pad={}), three_scores, out)
    assert rows.prediction.to_list() == [[size - 1] * 3 for size in VARYING[::-1]]


def test_beside_declared_outputs_a_later_batch_clears_a_coincidence(out):
    def outputs(batch):
        return {"whole": three_scores(batch), "each": batch["x"].expand(-1, -1, 3)}

    rows = predict(module(VARYING, pad={}), outputs, out, per_node=["each"])
    assert (ak.num(rows.whole).to_list(), ak.num(rows.each).to_list()) == ([3] * 5, VARYING)


@pytest.mark.parametrize(
    ("other", "per_node", "remedy"),
    [
        (lambda x: x, ["each"], r'per_node=\["other"\]'),
        (lambda x: x * x.transpose(1, 2), ["each", "other"], "name it in per_pair"),
    ],
)
def test_no_file_appears_with_an_undeclared_axis_that_was_always_as_long_as_a_batch(
    tmp_path, other, per_node, remedy
):
    files = [write_sized(tmp_path / f"{name}.parquet", [3, 1]) for name in "ab"]
    data = EventDataModule(predict=files, nodes={"x": ["e"]}, pad={}, batch_size=2)
    path = tmp_path / "out/{stem}.parquet"
    with pytest.raises(ValueError, match=f"as long as the padded length, 3.*{remedy}"):
        predict(data, lambda b: {"each": b["x"], "other": other(b["x"])}, path, per_node=per_node)
    assert not list(path.parent.iterdir())


def test_an_empty_per_node_clears_a_coincidence_beside_pairs(out):
    def outputs(batch):
        return {"whole": three_scores(batch), "pairs": batch["x"] * batch["x"].transpose(1, 2)}

    rows = predict(module(ALIKE, pad={}), outputs, out, per_node=[], per_pair=["pairs"])
    assert (ak.num(rows.whole).to_list(), ak.num(rows.pairs).to_list()) == ([3] * 4, ALIKE)


def test_beside_declared_outputs_another_may_be_as_wide_as_the_fixed_length(out):
    data = module([2], pad={"length": 3})
    rows = predict(data, lambda b: {"whole": three_scores(b), "each": b["x"][..., 0]}, out, per_node=["each"])
    assert rows.to_list() == [{"entry": 0, "whole": [1, 1, 1], "each": [0, 1]}]


def test_the_reference_model_needs_per_node_only_for_a_target_per_node(out):
    def run(target, **arguments):
        model = EventModel(num_features=1, outputs=3, width=4, per_node=target)
        writer = PredictionWriter(out, overwrite=True, **arguments)
        quiet_trainer(callbacks=[writer]).predict(model, module(VARYING, pad={"length": 3}))
        return ak.num(ak.from_parquet(out).scores).to_list()

    assert run(False) == [3] * 5
    assert run(True, per_node=["scores", "prediction"]) == VARYING
    for arguments in ({}, {"per_node": ["scores"]}):
        with pytest.raises(ValueError, match="padded length"):
            run(True, **arguments)


@pytest.mark.parametrize("pad", [None, {}])
@pytest.mark.parametrize("width", [1, 3])
def test_a_squeeze_that_drops_the_axis_of_a_lone_event_is_named(out, pad, width):
    data = module([2] * 5, batch_size=4, pad=pad)
    with pytest.raises(ValueError, match=r"for 1 event.*squeeze\(-1\)") as error:
        predict(data, lambda b: torch.ones(len(b["entry"]), width).squeeze(), out)
    assert "per_node" not in str(error.value)


def test_so_is_one_in_an_output_for_each_node(out):
    with pytest.raises(ValueError, match=r"begins with \[1, 2\].*squeeze\(-1\)"):
        predict(module([2] * 3, pad={}), lambda b: b["x"].squeeze(), out, per_node=["prediction"])


def test_a_graph_s_output_for_each_node_is_recognised_in_a_batch_of_one_event(out):
    with pytest.raises(ValueError, match="pass per_node"):
        predict(module([3]), lambda b: b.x, out)
