"""The cut, attributes and labels of edges, against a loop over each event's edges."""

import math

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from jaggraph import DataError, EventDataModule, PredictionWriter, to_graphs, to_padded
from tests.reference import (
    as_awkward,
    assert_same,
    edge_index,
    graph_batch,
    matrix,
    random_events,
    write_events,
)

NODES = {"x": "e", "pos": ["u", "v"], "cut": "e > 0.25", "sort_by": "-e", "limit": 7}
VALUES = {
    "cut": "source(e) <= target(e) + label and source(kind) + target(kind) != 1",
    "attr": ["target(e) - source(e / sum(e))", "delta", "mass", "distance", "2"],
    "extra": {"edge_label": "source(kind) == target(kind)", "gap": "source(local_index(e)) - target(kind)"},
}


def kept(event):
    return sorted((j for j, e in enumerate(event["e"]) if e > 0.25), key=lambda j: -event["e"][j])[:7]


def expected_edges(event, **search):
    """Each edge's ends, as numbers of kept nodes, and its values."""
    nodes, e, kind = kept(event), event["e"], event["kind"]
    pos = [(event["u"][j], event["v"][j]) for j in nodes]
    edges = []
    for a, b in edge_index(pos, pos, **search).T.tolist():
        s, t = nodes[a], nodes[b]
        if e[s] <= e[t] + event["label"] and kind[s] + kind[t] != 1:
            delta = [p - q for p, q in zip(pos[a], pos[b], strict=True)]
            attr = [e[t] - e[s] / sum(e), *delta, event["mass"], math.hypot(*delta), 2]
            edges.append((a, b, attr, kind[s] == kind[t], s - kind[t]))
    return edges


@pytest.mark.parametrize(
    "search", [{"k": 3}, {"radius": 2}, {}, {"k": 2, "loop": True}, {"radius": 0}], ids=str
)
def test_graphs_equal_a_loop_over_the_edges(search, tmp_path):
    events = random_events(np.random.default_rng(0), 60)
    path = write_events(tmp_path / "a.parquet", events, 11)
    for batch in EventDataModule(
        train=path, nodes=NODES, edges=search | VALUES, batch_size=3
    ).train_dataloader():
        graphs = []
        for entry in batch.entry.tolist():
            event, nodes = events[entry], kept(events[entry])
            a, b, attr, same, gap = list(zip(*expected_edges(event, **search), strict=True)) or [[]] * 5
            graphs.append(
                {"x": torch.tensor([event["e"][j] for j in nodes]), "entry": torch.tensor([entry])}
                | {
                    "pos": matrix([(event["u"][j], event["v"][j]) for j in nodes], 2),
                    "edge_attr": matrix(attr, 6),
                }
                | {"edge_index": torch.tensor([a, b]).long(), "gap": torch.tensor(gap).long()}
                | {"edge_label": torch.tensor(same).bool()}
            )
        assert_same(batch, graph_batch(graphs), 1e-6)


@pytest.mark.parametrize("side", ["left", "right"])
def test_dense_batches_have_them_beside_the_neighbors(side):
    events = random_events(np.random.default_rng(1), 30)
    batch = to_padded(as_awkward(events), NODES, edges={"k": 3} | VALUES, pad={"side": side, "multiple": 4})
    assert batch["edge_attr"].shape == (30, 8, 3, 6) and batch["edge_label"].shape == (30, 8, 3)
    for number, event in enumerate(events):
        real, shift = batch["neighbors"][number] >= 0, (8 - len(kept(event))) * (side == "left")
        a, b, attr, same, _ = list(zip(*expected_edges(event, k=3), strict=True)) or [[]] * 5
        assert (batch["neighbors"][number][real] - shift).tolist() == list(a)
        assert (real.nonzero()[:, 0] - shift).tolist() == list(b)
        assert batch["edge_label"][number][real].tolist() == list(same)
        assert_same(batch["edge_attr"][number][real], matrix(attr, 6), 1e-6)
        assert not batch["edge_attr"][number][~real].any()


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_stored_values_follow_their_edges_through_cuts_and_sorts(seed, undirected):
    rng, events = np.random.default_rng(seed), []
    for n in rng.integers(0, 9, 30).tolist():
        pairs = [
            (a, b) for a in [None, *range(-1, n)] for b in range(max(a or 0, 0), n) if rng.random() < 0.5
        ]
        bonds = rng.integers(1, 9, (len(pairs), 2)).tolist()
        events.append(
            {"e": rng.permutation(n).tolist(), "ends": [[p[i] for p in pairs] for i in (0, 1)], "bond": bonds}
        )
    edges = {"index": ["ends[0]", "ends[1]"], "undirected": undirected, "cut": "bond[:, 0] != target(e)"}
    edges |= {"attr": ["bond", "delta", "sum(bond * source(e), axis=-1)"], "extra": {"order": "bond[:, 1]"}}
    batch = to_graphs(
        ak.Array(events), {"pos": "e * 1.0", "cut": "e != 1", "sort_by": "-e", "limit": 5}, edges=edges
    )
    for graph, event in zip(batch.to_data_list(), events, strict=True):
        e, expected = event["e"], {}
        nodes = sorted(set(e) - {1}, reverse=True)[:5]
        for a, b, bond in zip(*event["ends"], event["bond"], strict=True):
            if a is not None and a >= 0 and {e[a], e[b]} <= {*nodes}:
                for s, t in [(e[a], e[b]), (e[b], e[a])][: 1 + undirected]:
                    if bond[0] != t:
                        expected[s, t] = [*bond, s - t, sum(bond) * s], bond[1]
        pairs = [tuple(pair) for pair in graph.pos[graph.edge_index].T.tolist()]
        assert len(pairs) == len(expected) and (undirected or pairs == list(expected))
        assert list(zip(graph.edge_attr.tolist(), graph.order.tolist(), strict=True)) == [
            expected[p] for p in pairs
        ]


def test_integers_and_float64_stay_exact_and_nulls_stay_null():
    ids = pa.array([[2**60, 2**60 + 1, 2**64 - 1, None]], pa.list_(pa.uint64()))
    events = ak.from_arrow(
        pa.table({"id": ids, "t": [[1e9, 1e9 + 0.25, 1e9 + 1, 1e9 + 2]], "z": [[0.0, 1, 3, 6]]})
    )
    extra = {"order": "fill(sign(source(id) - target(id)), 9)", "dt": "source(t) - target(t)"}
    batch = to_graphs(events, {"pos": "z"}, edges={"k": 1, "extra": extra})
    assert (batch.order.tolist(), batch.dt.tolist()) == ([1, -1, -1, 9], [0.25, -0.25, -0.75, -1])
    with pytest.raises(DataError, match=r'edges.extra.y "target\(id % 2\)" in row 0 .* it is null'):
        to_graphs(events, {"pos": "z"}, edges={"k": 1, "extra": {"y": "target(id % 2)"}})


def test_relations_between_collections_and_exploded_events_have_values_too():
    events = ak.Array({"scale": [[1, 10]], "jet": [[[0.0, 4.0], [1.0]]], "muon": [[0.5, 3.0]]})
    relation = {"source": "jet", "target": "muon", "k": 1, "attr": ["scale * (source(jet) - target(muon))"]}
    nodes = {"jet": {"pos": "jet"}, "muon": {"pos": "muon"}}
    batch = to_graphs(events, nodes, explode=["scale", "jet"], edges={"near": relation})
    assert batch["jet", "near", "muon"].edge_attr.flatten().tolist() == [-0.5, 1, 5, -20]


def test_expressions_see_stored_values_and_geometry_sees_augmented_ones():
    def module(augment):
        edges = {"k": 1, "attr": ["source(z) - target(z)", "delta"]}
        return EventDataModule(
            train=ak.Array({"z": [[0.0, 1.0]]}), nodes={"pos": "z"}, edges=edges, augment=augment, pad={}
        )

    assert module(lambda b, _: b | {"pos": 3 * b["pos"]}).preview()["edge_attr"][0, :, 0].tolist() == [
        [1, 3],
        [-1, -3],
    ]
    alone = module(lambda b, _: b | {"mask": torch.tensor([[True, False]])}).preview()
    assert alone["neighbors"].tolist() == [[[-1], [-1]]]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"edges": {"k": 1, "attr": ["e"]}}, r"say at which end of the edge: write source\(e\)"),
        ({"edges": {"k": 1, "attr": ["sum(source(e))"]}}, "each edge by itself"),
        ({"edges": {"k": 1, "attr": ["source(e)[1:]"]}}, "each edge by itself"),
        ({"edges": {"k": 1, "attr": ["source(target(e))"]}}, "an expression of nodes"),
        ({"edges": {"k": 1, "cut": "source(w) == target(w)"}}, r"code or hash, as in hash\(w\)"),
        ({"edges": {"k": 1, "cut": "source(e)"}}, "must be boolean or integer"),
        ({"edges": {"k": 1, "cut": "source(e) > 0", "on_device": True}}, "cannot go with on_device"),
        ({"edges": {"k": 1, "extra": {"pos": "source(e)"}}}, "used twice"),
        ({"edges": {"k": 1, "extra": {"edge_attr": "source(e)"}}}, "reserved"),
        ({"edges": {"k": 1, "period": ["L"]}}, r"""edges.period: give a list with None, .* not \['L'\]"""),
        ({"event": {"y": "source(e)"}}, "only in the cut, attr and extra of Edges"),
    ],
)
def test_meaningless_edge_settings_name_their_cause(arguments, reason):
    with pytest.raises(ValueError, match=reason):
        to_graphs(ak.Array({"e": [[1.0, 2.0]], "w": [["a", "b"]]}), {"pos": "e"}, **arguments)


class Echo(LightningModule):
    def predict_step(self, batch):
        if "hit" not in (batch if isinstance(batch, dict) else getattr(batch, "node_types", ())):
            return {"gap": batch["gap"]}
        return {"gap": batch["hit"]["gap"] if isinstance(batch, dict) else batch["hit", "near", "hit"].gap}


@pytest.mark.parametrize("pad", [None, {"side": "left"}], ids=str)
@pytest.mark.parametrize("several", [False, True])
def test_predictions_for_edges_have_the_files_node_numbers(pad, several, tmp_path):
    events = random_events(np.random.default_rng(2), 40)
    nodes, edges, per_edge = NODES, {"k": 3} | VALUES, ["gap"]
    if several:
        nodes, per_edge = {"hit": NODES, "all": {"pos": ["u", "v"]}}, {"gap": "near"}
        edges = {"near": edges | {"target": "hit"}, "other": {"k": 1, "target": "all"}}
    path = write_events(tmp_path / "a.parquet", events, 9)
    data = EventDataModule(predict=path, nodes=nodes, edges=edges, pad=pad, cut="label > 0", batch_size=4)
    writer = PredictionWriter(tmp_path / "out.parquet", per_edge=per_edge)
    Trainer(callbacks=[writer], logger=False, enable_progress_bar=False).predict(Echo(), data)
    prefix = "near" if several else "edge"
    for event, row in zip(events, pq.read_table(tmp_path / "out.parquet").to_pylist(), strict=True):
        found, nodes = expected_edges(event, k=3), kept(event)
        lists = [[e[4] for e in found], [nodes[e[0]] for e in found], [nodes[e[1]] for e in found]]
        assert [row["gap"], row[f"{prefix}_source"], row[f"{prefix}_target"]] == (
            lists if event["label"] else [None] * 3
        )
