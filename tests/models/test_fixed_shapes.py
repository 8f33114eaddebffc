"""The models and the writer give the same results with `fixed_shapes` as without it."""

import copy

import awkward as ak
import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from jaggraph import EventDataModule, PredictionWriter, knn_graph, periodic_graph
from jaggraph.models import EventModel
from tests.models.events import trainer

NODES = {"x": ["e + 5", "u"], "pos": ["u", "v"]}
EDGES = {"k": 3, "attr": ["distance"]}
EVENT = {"features": ["count(e) + 9"], "weight": "label - 0.3"}
TARGETS = {
    "event": {"event": EVENT | {"y": "label"}},
    "value": {"event": EVENT | {"y": "sum(u) + 3"}},
    "node": {"nodes": NODES | {"extra": {"y": "e > 0"}}},
    "edge": {"edges": EDGES | {"extra": {"edge_label": "source(e) > target(e)"}}},
    "named": {"event": {"y": "label"}, "nodes": {"all": NODES, "hard": NODES | {"cut": "e > 1"}}},
}
CASES = [("edgeconv", target) for target in TARGETS]
CASES += [("deepsets", "event"), ("transformer", "node"), ("transformer", "named"), ("gru", "value")]


def module(target, fixed_shapes):
    rng = np.random.default_rng(0)
    sizes = rng.integers(0, 14, 70)
    lists = {name: ak.unflatten(rng.normal(size=sizes.sum()).astype("f4"), sizes) for name in "euv"}
    events = ak.Array(lists | {"label": rng.integers(2, size=len(sizes))})
    settings = {"nodes": NODES, "edges": EDGES, "event": EVENT, "cut": "entry() % 9 != 0"} | TARGETS[target]
    return EventDataModule(
        train=events, val=events, predict=events, node_budget=90, fixed_shapes=fixed_shapes, **settings
    )


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
@pytest.mark.parametrize(("network", "target"), CASES)
def test_losses_gradients_statistics_metrics_and_predictions_are_the_same(network, target, tmp_path):
    torch.manual_seed(0)
    first, results = EventModel.for_data(module(target, True), network, width=8), []
    for fixed_shapes in (False, True):
        model, data, found = copy.deepcopy(first), module(target, fixed_shapes), {}
        for step, batch in enumerate(data.train_dataloader()):
            model.zero_grad()
            (loss := model.training_step(batch)).backward()
            found[step] = loss, {name: each.grad for name, each in model.named_parameters()}
        found["state"], found["metrics"] = model.state_dict(), trainer().validate(model, data, verbose=False)
        outputs = ["prediction", "scores"]
        lists = {f"per_{target}": outputs} if target in ("node", "edge") else {}
        found["returned"] = trainer(
            callbacks=PredictionWriter(tmp_path / f"{fixed_shapes}.pq", **lists)
        ).predict(model, data)
        written = ak.from_parquet(tmp_path / f"{fixed_shapes}.pq")
        found["written"] = {name: ak.ravel(ak.drop_none(written[name])).to_numpy() for name in written.fields}
        found["nulls"] = ak.is_none(written.prediction).to_numpy()
        results.append(found)
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_the_writer_drops_the_padding_of_any_models_outputs(tmp_path):
    class Copying(EventModel):
        def predict_step(self, batch):
            return {"entry": batch.entry, "size": batch.features, "x": batch.x, "length": batch.edge_attr}

    written = []
    for fixed_shapes in (False, True):
        data, path = module("event", fixed_shapes), tmp_path / f"{fixed_shapes}.parquet"
        trainer(callbacks=PredictionWriter(path, ["x"], per_edge=["length"])).predict(
            Copying.for_data(data), data
        )
        written.append(ak.from_parquet(path).tolist())
    assert written[0] == written[1] and len(written[0]) == 70


@pytest.mark.parametrize(
    ("network", "target"), [("edgeconv", "event"), ("edgeconv", "edge"), ("deepsets", "named")]
)
def test_an_epoch_compiles_once(network, target):
    def compilations(fixed_shapes):
        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        class Counter(Callback):
            def on_train_batch_end(self, *_):
                counts.append(len(graphs))

        torch.compiler.reset()
        graphs, counts, data = [], [], module(target, fixed_shapes)
        model = torch.compile(EventModel.for_data(data, network, width=8), backend=backend)
        trainer(callbacks=Counter(), max_epochs=1, limit_val_batches=0).fit(model, data)
        return counts

    counts = compilations(True)
    assert len(counts) > 4 and set(counts) == {1}
    assert network != "deepsets" or compilations(False)[-1] > 1


@pytest.mark.parametrize(
    ("network", "settings"), [("edgeconv", {"dynamic": True}), ("transformer", {}), ("gru", {})]
)
@pytest.mark.parametrize("target", ["event", "node", "named"])
def test_a_batch_that_is_copied_into_another_gives_its_own_logits(network, settings, target):
    data = module(target, True)
    model = EventModel.for_data(data, network, width=8, **settings).eval()
    static, *others = data.val_dataloader()
    for batch in others:
        for into, store in zip(static.stores, batch.stores, strict=True):
            for name, tensor in store.items():
                into[name].copy_(tensor)
        torch.testing.assert_close(model.predict_step(static), model.predict_step(batch))


def test_a_search_refuses_to_be_captured(monkeypatch):
    class OnCuda(torch.Tensor):
        is_cuda = True

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    pos = torch.zeros(3, 3).as_subclass(OnCuda)
    for search in (lambda: knn_graph(pos, 1, ptr=[0, 3]), lambda: periodic_graph(pos, 1.0, torch.eye(3))):
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            search()
