"""Each short form gives what its long form does."""

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from jaggraph import DataError, EventDataModule, PredictionWriter, Source, to_graphs, to_padded
from tests.reference import as_awkward, assert_same, random_events, write_events

EVENTS = random_events(np.random.default_rng(0), 30)
ARRAY = as_awkward(EVENTS)
NODES = {"x": ["e"], "pos": ["u", "v"]}


def batch_of(events=ARRAY, **settings):
    return EventDataModule(events, shuffle_buffer=0, batch_size=1000, **settings).preview()


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ({"nodes": ["e", "u"]}, {"nodes": {"x": ["e", "u"]}}),
        ({"nodes": {"a": ["e"], "b": NODES}}, {"nodes": {"a": {"x": ["e"]}, "b": NODES}}),
        ({"nodes": ["e"], "pad": 5}, {"nodes": {"x": ["e"]}, "pad": {"length": 5}}),
        ({"nodes": ["e"], "pad": True}, {"nodes": {"x": ["e"]}, "pad": {}}),
        ({"nodes": ["e"], "pad": False}, {"nodes": {"x": ["e"]}}),
    ],
)
def test_nodes_and_pad(short, long):
    assert_same(batch_of(**short), batch_of(**long))
    assert EventDataModule(ARRAY, **short).hparams == EventDataModule(ARRAY, **long).hparams
    to_batch = to_padded if short.get("pad") else to_graphs
    assert_same(
        to_batch(ARRAY, short["nodes"], **{"pad": short["pad"]} if short.get("pad") else {}), batch_of(**long)
    )


# One expression for a relation

STORED = ak.Array(
    {
        "z": [[0.0, 1.0, 3.0], [], [5.0]],
        "ends": [[[0, 2, 1], [1, 0, 2]], [], [[], []]],
        "bond": [[1, 2, 3], [], []],
    }
)


def test_one_expression_as_index_has_the_sources_and_the_targets():
    short = to_graphs(STORED, {"pos": "z"}, edges={"index": "ends", "attr": "bond"})
    assert short.edge_index.tolist() == [[0, 2, 1], [1, 0, 2]]
    assert (short.edge_attr.tolist(), short.edge_attr.dtype) == ([1, 2, 3], torch.int64)


def test_a_pair_for_each_edge_is_not_taken_for_two_rows():
    events = ak.Array({"z": [[0.0, 1.0, 3.0]], "pairs": [[[0, 1], [2, 0], [1, 2]]]})
    with pytest.raises(DataError, match=r'shape \[2, E\], but has 3 lists.*\["a\[:, 0\]", "a\[:, 1\]"\]'):
        to_graphs(events, {"pos": "z"}, edges={"index": "pairs"})
    with pytest.raises(DataError, match="a list of two lists"):
        to_graphs(STORED, {"pos": "z"}, edges={"index": "bond"})


@pytest.mark.parametrize("pad", [None, True])
@pytest.mark.parametrize(
    ("text", "dtype"),
    [("source(kind)", torch.int64), ("source(e) > 1", torch.bool), ("distance", torch.float32)],
)
def test_one_expression_as_attr_keeps_its_shape_and_kind(text, dtype, pad):
    data = EventDataModule(test=ARRAY, nodes=NODES, edges={"k": 2, "attr": text}, pad=pad)
    found = data.preview("test")["edge_attr"]
    assert found.dtype == dtype
    assert_same(
        found.float(), batch_of(nodes=NODES, edges={"k": 2, "attr": [text]}, pad=pad)["edge_attr"][..., 0]
    )
    described = data.describe()["edges"][0]["tensors"]["edge_attr"]
    assert (described["matrix"], described["shape"], f"torch.{described['dtype']}") == (False, [], str(dtype))


# The length of an edge

CELL = {"nodes": {"pos": ["u", "v", "e"]}, "define": {"cell": "[[3, 0, 0], [0, 4, 0], [1, 0, 5]]"}}
SEARCHES = [
    ({"nodes": NODES}, {"k": 4}),
    ({"nodes": NODES}, {"k": 2, "undirected": True}),
    ({"nodes": NODES}, {"radius": 3}),
    ({"nodes": NODES}, {"period": [2.5, None]}),
    ({"nodes": {"a": NODES, "b": {"pos": ["v", "u"]}}}, {"k": 3, "source": "a", "target": "b"}),
    (CELL, {"radius": 3, "cell": "cell"}),
    ({"nodes": NODES}, {"index": ["local_index(e)", "kind % len(e)"], "undirected": True}),
]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(("settings", "search"), SEARCHES)
def test_distance_in_the_expressions_of_edges(settings, search, cached, tmp_path):
    def edges_of(**more):
        cache = {"cache": tmp_path / "cache"} if cached else {}
        batch = batch_of(
            write_events(tmp_path / "a.parquet", EVENTS), edges=search | more, **settings, **cache
        )
        return batch.edge_stores[0]

    whole = edges_of(attr=["distance", "delta"])
    kept = (whole.edge_attr[:, 0] > 0.75) & (whole.edge_attr[:, 0] < 1.25)
    assert 0 < kept.sum() < len(kept)
    found = edges_of(
        cut="0.75 < distance < 1.25", attr=["2 * distance", "delta"], extra={"far": "distance() > 1"}
    )
    assert_same(found.edge_index, whole.edge_index[:, kept])
    assert_same(found.edge_attr[:, 0], 2 * whole.edge_attr[kept, 0])
    assert_same(found.edge_attr[:, 1:], whole.edge_attr[kept, 1:])
    assert_same(found.far, whole.edge_attr[kept, 0] > 1)


@pytest.mark.parametrize("nodes", [{"pos": "z"}, {"x": "z"}])
def test_a_column_or_a_definition_named_distance_keeps_its_meaning(nodes):
    edges = {"index": "ends", "cut": "distance < 2.5"}
    with_column = ak.with_field(STORED, STORED.bond, "distance")
    assert to_graphs(with_column, nodes, edges=edges).edge_index.tolist() == [[0, 2], [1, 0]]
    assert to_graphs(STORED, nodes, edges=edges, define={"distance": "bond"}).edge_index.tolist() == [
        [0, 2],
        [1, 0],
    ]
    if "pos" in nodes:
        measured = edges | {"cut": "distance() < 2.5"}
        assert to_graphs(with_column, nodes, edges=measured).edge_index.tolist() == [[0, 1], [1, 2]]


def test_distance_outside_edges_is_refused():
    with pytest.raises(ValueError, match="stand only in the cut, attr and extra of Edges"):
        EventDataModule(ARRAY, nodes=["distance()"])


# Defined names


@pytest.mark.parametrize("settings", [{}, {"cut": "hard > 1.5 and id > 3"}, {"node_budget": 40}])
def test_explode_of_a_definition_equals_that_of_a_stored_column(settings):
    define = {"is_hard": "e > 1", "hard": "e[is_hard]", "twice": "2 * u[is_hard]"}
    stored = ak.with_field(
        ak.with_field(ARRAY, ARRAY.e[ARRAY.e > 1], "hard"), 2 * ARRAY.u[ARRAY.e > 1], "twice"
    )
    settings = settings | {"explode": ["hard", "twice"], "nodes": ["e - hard"], "event": {"y": "twice + id"}}
    found = EventDataModule(test=ARRAY, define=define, **settings)
    expected = EventDataModule(test=stored, **settings)
    for ours, theirs in zip(found.test_dataloader(), expected.test_dataloader(), strict=True):
        assert_same(ours, theirs)
    assert_same(found.to_batch(ARRAY), expected.to_batch(stored))
    assert (
        next(found.events("test"))[["hard", "subentry"]].to_list()
        == next(expected.events("test"))[["hard", "subentry"]].to_list()
    )
    assert found.describe()["define"] == {"hard": "e[e > 1]", "twice": "2 * u[e > 1]"}


def test_a_definition_is_exploded_beside_the_columns_that_it_reads(tmp_path):
    class Model(LightningModule):
        def predict_step(self, batch):
            return batch["y"]

    settings = {"define": {"share": "e / sum(e)"}, "explode": ["e", "share"], "event": {"y": "e / share"}}
    data = EventDataModule(predict=write_events(tmp_path / "a.parquet", EVENTS, 7), cut="e > 1", **settings)
    Trainer(callbacks=[PredictionWriter(tmp_path / "b.parquet")], logger=False).predict(Model(), data)
    for event, found in zip(
        EVENTS, pq.read_table(tmp_path / "b.parquet")["prediction"].to_pylist(), strict=True
    ):
        assert found == [pytest.approx(sum(event["e"])) if e > 1 else None for e in event["e"]]


def test_a_definition_of_a_columns_own_name_still_applies_after_explode():
    assert (
        batch_of(define={"e": "2 * e"}, explode="e", event={"y": "e"})["y"].tolist()
        == ak.flatten(2 * ARRAY.e).to_list()
    )
    with pytest.raises(DataError, match=r'define\.m "mass".*explode needs a list'):
        batch_of(define={"m": "mass"}, explode="m", event={"y": "m"})


def test_group_by_of_a_definition():
    hits = {"run": [1, 1, 1, 2], "t": [0, 4, 12, 13], "e": [1.0, 2.0, 3.0, 4.0]}
    define = {"slot": "t // 10", "key": "100 * run + slot"}
    of_source = batch_of(
        Source(hits, group_by="key", define=define), nodes=["e", "slot"], event={"key": "key"}
    )
    of_module = batch_of(
        Source(hits, group_by="key"), define=define, nodes=["e", "slot"], event={"key": "key[0]"}
    )
    assert (of_source.ptr.tolist(), of_source.key.tolist()) == ([0, 2, 3, 4], [100, 101, 201])
    assert_same(of_module, of_source)
