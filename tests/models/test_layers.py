"""The layers and the AUC, against plain references."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import EdgeConv
from torchmetrics.functional.classification import binary_auroc

from jaggraph import knn_graph
from jaggraph.models import GRU, DynamicEdgeConv
from jaggraph.models._graph import _EdgeLayer
from jaggraph.models._layers import InputScaler
from jaggraph.models._metrics import HistogramAUC


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_dynamic_edge_conv_takes_the_maximum_over_the_nearest_features_itself_included():
    sizes, k = [6, 0, 1, 2], 3
    x, layer = torch.randn(sum(sizes), 4), DynamicEdgeConv(nn.Linear(8, 5), k)
    expected = [
        torch.stack([layer.nn(torch.cat([node, other - node])) for other in nearest]).amax(0)
        for event in x.split(sizes)
        for node in event
        for nearest in [event[(event - node).norm(dim=1).argsort()[:k]]]
    ]
    batch = torch.repeat_interleave(torch.tensor(sizes))
    torch.testing.assert_close(layer(x, batch), torch.stack(expected))
    torch.testing.assert_close(layer(x, ptr=torch.tensor([0, 6, 6, 7, 9])), torch.stack(expected))


def test_the_network_s_layer_is_pyg_s_edge_conv():
    x, layer = torch.randn(20, 4), _EdgeLayer(4, 0.0)
    edges = knn_graph(x, 3)
    reference = EdgeConv(lambda e: (layer.centre(e[:, :4]) + layer.difference(e[:, 4:])).relu(), aggr="mean")
    torch.testing.assert_close(layer(x, edges), layer.update(reference(x, edges)))


def test_the_gru_stops_at_each_length():
    x, lengths, gru = torch.randn(3, 5, 2), torch.tensor([2, 0, 5]), GRU(2, width=4)
    states, summary = gru(x, lengths)
    expected, _ = gru.rnn(x[:1, :2])
    torch.testing.assert_close(states[0, :2], expected[0])
    torch.testing.assert_close(summary[0, :4], expected[0, -1])
    assert not states[0, 2:].any() and not summary[1].any()


def test_the_scaler_standardises_by_all_it_has_seen_and_leaves_a_constant_column_at_zero():
    x = torch.stack([torch.randn(100).sort().values * 50 + 1000, torch.full([100], 0.1)], dim=1)
    scaler = InputScaler(2)
    for part in x.split([1, 0, 30, 69]):
        scaler(part)
    scaled = scaler.eval()(x)
    expected = (x[:, 0] - x[:, 0].mean()) / x[:, 0].std(correction=0)
    torch.testing.assert_close(scaled[:, 0], expected, atol=1e-4, rtol=0)
    assert scaled[:, 1].abs().max() < 1e-6


@pytest.mark.parametrize(("classes", "present", "scale"), [(2, 2, 1), (2, 2, 0.05), (2, 2, 6), (188, 90, 2)])
def test_auc_is_the_exact_one_over_the_classes_that_occur(classes, present, scale):
    labels = torch.randint(-1, present, [3000])
    logits = scale * (torch.randn(3000, classes) + (labels[:, None] == torch.arange(classes)))
    metric = HistogramAUC(classes)
    for part in torch.arange(3000).split(700):
        metric.update(logits[part], labels[part])
    scores, known = logits.double().softmax(1)[labels >= 0], labels[labels >= 0]
    exact = torch.stack([binary_auroc(scores[:, c], known == c) for c in range(present)]).mean()
    assert metric.compute().item() == pytest.approx(exact.item(), abs=5e-4)


def test_auc_of_one_class_is_undefined():
    metric = HistogramAUC(2)
    metric.update(torch.randn(5, 2), torch.ones(5, dtype=torch.int64))
    assert metric.compute().isnan()
