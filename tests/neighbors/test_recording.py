"""A compiled, traced or exported search finds the edges of each new input, not those of its example."""

import io

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

from jaggraph import knn_graph, radius_graph
from tests.neighbors.reference import random_points

SHAPES = [{0: Dim.DYNAMIC}] * 3


class Searches(torch.nn.Module):
    def forward(self, x, batch, ptr):
        return (
            knn_graph(x, 4, batch),
            knn_graph(x.double(), 3, loop=True, ptr=ptr, period=[None, "2*pi"]),
            radius_graph(x, 2**0.5, batch, period=[3, None]),
            radius_graph(x[:, 0], 1.0, loop=True, max_num_neighbors=5),
        )


def events(sizes, kind="normal"):
    x = random_points(np.random.default_rng(0), sum(sizes), 2, np.float32, kind)
    batch = np.arange(len(sizes)).repeat(sizes)
    return torch.from_numpy(x), torch.from_numpy(batch), torch.from_numpy(np.cumsum([0, *sizes]))


def exported(model, example):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, example, dynamic_shapes=SHAPES), file)
    return torch.export.load(file).module()


def in_onnxruntime(model, example):
    onnxruntime = pytest.importorskip("onnxruntime")
    proto = torch.onnx.export(model.eval(), example, dynamic_shapes=SHAPES, verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return lambda x, batch, ptr: session.run(
        None, {"x": x.numpy(), "batch": batch.numpy(), "ptr": ptr.numpy()}
    )


RECORDERS = {
    "compile": lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True),
    "export": exported,
    "trace": torch.jit.trace,
    "make_fx": lambda model, example: make_fx(model)(*example),
    "onnx": in_onnxruntime,
}


@pytest.mark.parametrize("name", RECORDERS)
def test_a_recorded_search_follows_its_input(name):
    recorded = RECORDERS[name](Searches(), events([9, 7]))
    inputs = [events([7, 9], "duplicates"), events([2, 0, 40, 1, 5], "lattice"), events([12], "not finite")]
    for arguments in inputs + [events([1]), events([0])] * (name != "compile"):
        for found, expected in zip(recorded(*arguments), Searches()(*arguments), strict=True):
            np.testing.assert_array_equal(found, expected)


def test_a_model_compiled_in_parts_may_search_with_offsets_in_a_list():
    def model(x):
        return x[knn_graph(x * 2, 4, ptr=[0, 9, 16])[0]].sum()

    x = events([16])[0]
    assert torch.compile(model, backend="eager")(x) == model(x)


def test_the_old_onnx_exporter_is_refused():
    with pytest.raises(ValueError, match="only with dynamo=True"):
        torch.onnx.export(Searches(), events([9, 7]), io.BytesIO(), dynamo=False)
