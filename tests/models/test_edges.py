"""Edge features and edge labels."""

import pytest
import torch

from jaggraph.models import EventModel
from tests.models.events import NETWORKS, NODES, PADS, module, trainer, whole

SIZES = [3, 0, 7, 1, 2, 0]
EDGES = {"k": 2, "attr": ["distance", "delta"]}
pytestmark = pytest.mark.filterwarnings("ignore:You are trying to `self.log")


def labelled(batch):
    """An edge is true if its source lies to the right of its target."""
    batch["edge_label"] = batch["edge_attr"][..., 1] > 0
    return batch


def edge_model(network, **settings):
    torch.manual_seed(0)
    return EventModel(network, num_features=3, edge_features=3, per_edge=True, width=16, **settings)


@pytest.mark.parametrize("dynamic", [False, True])
def test_edgeconv_uses_edge_attr_in_either_layout(dynamic):
    outputs = []
    for pad in (None, {"length": 9}):
        data = module(SIZES, edges=EDGES, pad=pad)
        torch.manual_seed(0)
        model, batch = EventModel.for_data(data, width=8, k=2, dynamic=dynamic), whole(data)
        outputs.append(model(batch))
        batch["edge_attr"] = -batch["edge_attr"]
        assert not torch.allclose(model.eval()(batch), outputs[-1])
    torch.testing.assert_close(*outputs)


def test_each_relation_has_its_own_columns_of_edge_attr():
    edges = {"near": {"k": 1, "attr": ["distance"]}, "plain": {"k": 2}, "far": EDGES}
    data = module(SIZES, nodes={"jet": NODES}, edges=edges)
    model = EventModel.for_data(data, width=8)
    assert model.hparams.edge_features == {"jet": 4}
    assert model(whole(data)).isfinite().all()
    near, far = (whole(data)[name].edge_attr for name in ("near", "far"))
    torch.testing.assert_close(model.edge_scalers["0"].mean, torch.cat([near.mean(0), far.mean(0)]))


@pytest.mark.parametrize("network", NETWORKS)
def test_edge_scores_and_their_weighted_loss_are_the_same_in_either_layout(network):
    results = []
    for pad in (None, {}, {"length": 9, "mode": "wrap", "channels_first": True}):
        batch = labelled(whole(module(SIZES, edges=EDGES, pad=pad, event={"weight": "1.0 + count(a)"})))
        model = edge_model(network, channels_first=bool(pad))
        loss = model.training_step(batch)
        loss.backward()
        assert all(parameter.grad is not None for parameter in model.parameters())
        scores = model.eval().predict_step(batch)["scores"]
        results.append((loss, scores if pad is None else scores[batch["neighbors"] >= 0]))
    assert results[0][1].shape == (22, 2)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0])


@pytest.mark.parametrize("pad", PADS)
@pytest.mark.parametrize("sizes", [[0], [1, 0]], ids=str)
def test_a_batch_without_edges_has_no_loss(pad, sizes):
    assert edge_model("edgeconv").training_step(labelled(whole(module(sizes, edges=EDGES, pad=pad)))) == 0


@pytest.mark.parametrize("pad", PADS)
def test_edge_labels_are_learned(pad):
    batches = [labelled(batch) for batch in module([6] * 128, edges=EDGES, pad=pad).val_dataloader()]
    run, loader = trainer(max_epochs=4), lambda part: torch.utils.data.DataLoader(part, batch_size=None)
    run.fit(edge_model("edgeconv", lr=0.02), loader(batches[:6]), loader(batches[6:]))
    assert run.callback_metrics["val_auc"] > 0.97
