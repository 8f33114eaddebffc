"""Predictions land in their rows and nodes, whatever the user's functions and hooks make of a batch."""

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch_geometric.transforms as T
from lightning.pytorch import LightningModule, Trainer

from jaggraph import EventDataModule, PredictionWriter
from tests.reference import random_events, write_events

EVENTS = random_events(np.random.default_rng(0), 40)
NODES = {"x": ["e"], "pos": ["u", "v"], "cut": "kind > 0", "sort_by": "-e"}
KEPT = [[e if kind > 0 else None for e, kind in zip(each["e"], each["kind"], strict=True)] for each in EVENTS]
QUIET = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}


@pytest.fixture
def written(tmp_path):
    file = write_events(tmp_path / "a.parquet", EVENTS, 16)

    def predict(step, writer, hooks=None, path="out.parquet", **settings):
        model = type(
            "Model", (LightningModule,), {"predict_step": lambda _, batch: step(batch), **(hooks or {})}
        )
        settings = {"nodes": NODES, "event": {"id": "id"}, "batch_size": 7, "num_workers": 0} | settings
        callback = PredictionWriter(tmp_path / "out" / path, **writer)
        Trainer(callbacks=[callback], **QUIET).predict(model(), EventDataModule(predict=file, **settings))
        return pq.read_table(tmp_path / "out" / path.format(stem="a")).to_pydict()

    return predict


def as_tuple(batch, *_):
    return {"tracks": batch["x"]}, {"tracks": batch["mask"].logical_not_()}, batch["id"]


def of_tuple(batch):
    inputs, _, ids = batch
    return {"id": ids, "e": inputs["tracks"][..., 0]}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("pad", [{}, {"length": 12, "side": "left"}])
def test_a_tuple_from_batch_transform(written, pad, workers, forked):
    settings = {"pad": pad, "batch_transform": as_tuple, "cut": "id % 5 > 0", "num_workers": workers}
    table = written(of_tuple, {"per_node": ["e"]}, **settings)
    assert table["id"] == [number if number % 5 else None for number in range(40)]
    assert table["e"] == [kept if number % 5 else None for number, kept in enumerate(KEPT)]


def test_a_tuple_from_augment(written):
    table = written(lambda batch: {"id": batch[-1]}, {}, pad={}, augment={"all": as_tuple})
    assert table["id"] == list(range(40))


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
def test_a_tuple_from_a_hook(written, hook):
    hooks = {hook: lambda _, batch, index: as_tuple(batch)}
    assert written(of_tuple, {"per_node": ["e"]}, hooks, pad={})["e"] == KEPT


@pytest.mark.parametrize(
    "mask_of",
    [torch.logical_not, lambda mask: mask[:, None], lambda mask: torch.where(mask, 0.0, -torch.inf)],
)
def test_a_mask_with_another_meaning(written, mask_of):
    def changed(batch):
        return batch | {"mask": mask_of(batch["mask"])}

    table = written(
        lambda batch: {"e": batch["x"][..., 0]}, {"per_node": ["e"]}, pad={}, batch_transform=changed
    )
    assert table["e"] == KEPT


def test_padding_that_is_cut_short(written):
    def trimmed(batch):
        longest = int(batch["lengths"].max())
        return batch | {name: batch[name][:, 20 - longest :] for name in ("x", "mask")}

    settings = {"pad": {"length": 20, "side": "left"}, "batch_transform": trimmed}
    assert written(lambda batch: {"e": batch["x"][..., 0]}, {"per_node": ["e"]}, **settings)["e"] == KEPT


def test_events_in_another_order_are_refused(written):
    def reversed_events(batch):
        return {name: tensor.flip(0) for name, tensor in batch.items()}

    with pytest.raises(ValueError, match="order"):
        written(lambda batch: batch["id"], {"per_node": []}, pad={}, batch_transform=reversed_events)


def shuffled(graph):
    graph = graph.subgraph(torch.randperm(graph.num_nodes)) if graph.num_nodes > 1 else graph
    graph.pos = graph.pos + 1
    return graph


@pytest.mark.parametrize("batch_transform", [None, lambda batch: [batch]])
@pytest.mark.parametrize("fixed", [{}, {"batch_size": None, "node_budget": 30, "fixed_shapes": True}])
def test_nodes_and_edges_that_graph_transform_has_shuffled(written, batch_transform, fixed):
    def step(batch):
        batch = batch[0] if isinstance(batch, list) else batch
        assert "jaggraph_node" not in batch
        e = batch.x[:, 0]
        return {"e": e, "ends": e[batch.edge_index].T}

    settings = {"edges": {"k": 2}, "graph_transform": shuffled, "batch_transform": batch_transform} | fixed
    table = written(step, {"per_node": ["e"], "per_edge": ["ends"]}, **settings)
    assert table["e"] == KEPT
    assert sum(map(len, table["ends"])) > 100
    for e, ends, sources, targets in zip(
        KEPT, table["ends"], table["edge_source"], table["edge_target"], strict=True
    ):
        assert ends == [[e[source], e[target]] for source, target in zip(sources, targets, strict=True)]


def test_a_virtual_node_is_left_out(written):
    settings = {"edges": {"k": 1}, "graph_transform": T.VirtualNode()}
    assert written(lambda batch: {"e": batch.x[:, 0]}, {"per_node": ["e"]}, **settings)["e"] == KEPT


@pytest.mark.parametrize("pad", [None, {}])
def test_nodes_that_are_dropped_get_nulls(written, pad):
    def dropping(batch):
        if pad is None:
            return batch.subgraph(batch.x[:, 0] > 1)
        return batch | {"mask": batch["mask"] & (batch["x"][..., 0] > 1)}

    table = written(
        lambda batch: {"e": batch["x"][..., 0]}, {"per_node": ["e"]}, pad=pad, augment={"predict": dropping}
    )
    assert table["e"] == [[e if e and e > 1 else None for e in kept] for kept in KEPT]


def test_nodes_that_cannot_be_followed_are_refused_only_for_their_outputs(written):
    def rebuilt(graph):
        return type(graph)(x=graph.x[:1], id=graph.id)

    assert written(lambda batch: batch.id, {}, graph_transform=rebuilt)["prediction"] == list(range(40))
    with pytest.raises(ValueError, match="cannot tell which node is which"):
        written(lambda batch: {"e": batch.x}, {"per_node": ["e"]}, path="b.parquet", graph_transform=rebuilt)


def test_skip_existing_probes_through_the_functions_and_hooks(written):
    def run(factor):
        hooks = {"on_before_batch_transfer": lambda _, batch, index: batch[0]}
        writer = {"skip_existing": True}
        return written(
            lambda ids: ids, writer, hooks, "{stem}.parquet", batch_transform=lambda b: (b.id * factor,)
        )

    assert run(2) == run(2)
    with pytest.raises(ValueError, match="predicts other values"):
        run(3)


def test_exploded_rows_keep_their_subentries(tmp_path):
    class Model(LightningModule):
        def predict_step(self, batch):
            return batch[0]

    events = ak.Array({"a": [[1, 2], [], [3]]})
    data = EventDataModule(predict=events, explode="a", event={"a": "a"}, batch_transform=lambda b: [b["a"]])
    Trainer(callbacks=[PredictionWriter(tmp_path / "a.parquet")], **QUIET).predict(Model(), data)
    assert pq.read_table(tmp_path / "a.parquet")["prediction"].to_pylist() == [[1, 2], [], [3]]
