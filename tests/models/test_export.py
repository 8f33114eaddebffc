"""Compiled and exported models give PyTorch's results on events of other sizes than the example's."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch_geometric.data import Data

from jaggraph import to_graphs, to_padded
from jaggraph.models import DynamicEdgeConv, EventModel
from tests.models.events import NODES, events

EXAMPLE = [9, 7, 12]
# Fewer nodes than k, none at all, one event, and enough edges for onnxruntime to use its threads.
OTHERS = [[2, 0, 30, 1, 5], [3], [1], [0, 0], [70] * 40]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Scores(nn.Module):
    def __init__(self, model, kind):
        super().__init__()
        self.model, self.kind = model, kind

    def forward(self, tensors):
        return self.model(self.kind(**tensors))


def graph_tensors(sizes):
    batch = to_graphs(events(sizes), NODES)
    return {name: batch[name] for name in ("x", "pos", "batch", "ptr")}


def dense_tensors(sizes):
    batch = to_padded(events(sizes), NODES)
    return {name: batch[name] for name in ("x", "pos", "mask")}


def in_onnxruntime(model, arguments, shapes, names):
    onnxruntime = pytest.importorskip("onnxruntime")
    program = torch.onnx.export(model, arguments, dynamic_shapes=shapes, input_names=names, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    return lambda tensors: session.run(
        None, {each.name: tensors[each.name].numpy() for each in session.get_inputs()}
    )[0]


@pytest.mark.parametrize(
    ("network", "kind", "settings"),
    [
        ("edgeconv", Data, {"dynamic": True, "depth": 2}),
        ("edgeconv", dict, {"per_node": True}),
        ("transformer", dict, {}),
        ("gru", Data, {"per_node": True, "depth": 2}),
    ],
)
def test_onnxruntime_gives_the_model_s_scores(network, kind, settings):
    tensors_of = dense_tensors if kind is dict else graph_tensors
    model, example = (
        Scores(EventModel(network, num_features=3, width=8, k=4, **{"depth": 1} | settings), kind),
        tensors_of(EXAMPLE),
    )
    model(example)  # The scaler learns its means.
    shapes = {name: dict.fromkeys(range(1 + (kind is dict)), Dim.DYNAMIC) for name in example}
    run = in_onnxruntime(model.eval(), (example, {}), [shapes], list(example))
    for tensors in map(tensors_of, OTHERS):
        np.testing.assert_allclose(run(tensors), model(tensors).detach(), atol=2e-5)


@pytest.mark.parametrize("way", ["compile", "export", "onnx"])
def test_dynamic_edge_conv_follows_its_input(way):
    def inputs(sizes):
        tensors = graph_tensors(sizes)
        return tensors["x"], tensors["batch"]

    layer, shapes = DynamicEdgeConv(nn.Linear(6, 5), k=4).eval(), [{0: Dim.DYNAMIC}] * 2
    if way == "compile":
        recorded = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    elif way == "export":
        recorded = torch.export.export(layer, inputs(EXAMPLE), dynamic_shapes=shapes).module()
    else:
        run = in_onnxruntime(layer, inputs(EXAMPLE), shapes, ["x", "batch"])

        def recorded(x, batch):
            return torch.from_numpy(run({"x": x, "batch": batch}))

    for arguments in map(inputs, [EXAMPLE, OTHERS[0], OTHERS[-1]]):
        found, expected = recorded(*arguments), layer(*arguments)
        torch.testing.assert_close(found, expected)
        if way == "compile":
            gradients = [torch.autograd.grad(each.sum(), layer.nn.weight)[0] for each in (found, expected)]
            torch.testing.assert_close(*gradients)
