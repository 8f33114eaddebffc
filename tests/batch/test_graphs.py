import copy
import math
import pickle
from collections import Counter

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch_geometric.data import Batch, HeteroData

from jaggraph import DataError, EventDataModule, to_graphs, to_padded
from tests.reference import (
    as_awkward,
    assert_same,
    edge_index,
    graph_batch,
    matrix,
    padded,
    random_events,
    write_events,
)

NODES = {"x": ["e", "e * mass"], "pos": ["u", "v"], "extra": {"kind": "kind", "hot": "e > 1"}}
EVENT = {"y": "label", "both": ["mass", "sum(e)"]}
SEARCHES = [None, {"k": 3}, {"k": 3, "loop": True}, {"radius": 1.5}, {"k": 2, "radius": 1}, {}]


def reference(event, search):
    pos = list(zip(event["u"], event["v"], strict=True))
    graph = {
        "x": matrix([[e, e * event["mass"]] for e in event["e"]], 2),
        "pos": matrix(pos, 2),
        "kind": torch.tensor(event["kind"], dtype=torch.int64),
        "hot": torch.tensor([e > 1 for e in event["e"]], dtype=torch.bool),
        "y": torch.tensor([event["label"]]),
        "both": matrix([event["mass"], sum(event["e"])], 2),
        "entry": torch.tensor([event["id"]]),
    }
    if search is not None:
        index = graph["edge_index"] = edge_index(pos, pos, **search)
        delta = graph["pos"][index[0]] - graph["pos"][index[1]]
        graph["edge_attr"] = torch.cat([delta, delta.square().sum(1, keepdim=True).sqrt()], dim=1)
    return graph


def edges(search):
    return None if search is None else search | {"attr": ["delta", "distance"]}


@pytest.mark.parametrize("seed", range(12))
def test_streamed_graphs_equal_from_data_list(tmp_path, seed):
    rng, search = np.random.default_rng(seed), SEARCHES[seed % 6]
    events = random_events(rng, 90)
    files = [write_events(tmp_path / f"{i}.parquet", events[i : i + 30], seed + 3) for i in (0, 30, 60)]
    size = {"batch_size": 7} if seed % 4 else {"node_budget": 40}
    data = EventDataModule(
        train=files, nodes=NODES, event=EVENT, edges=edges(search), cut="mass > 6", shuffle_buffer=25, **size
    )
    seen = []
    for batch in data.train_dataloader():
        seen += batch.entry.tolist()
        assert_same(batch, graph_batch([reference(events[i], search) for i in batch.entry.tolist()]), 1e-6)
    assert sorted(seen) == [event["id"] for event in events if event["mass"] > 6]


def test_a_batch_does_all_that_pygs_own_does():
    events = random_events(np.random.default_rng(0), 8)
    events[-1] |= {name: [] for name in ("e", "u", "v", "kind")}
    ours = to_graphs(as_awkward(events), NODES, event=EVENT, edges=edges({"k": 2}))
    theirs = graph_batch([reference(event, {"k": 2}) for event in events])
    for use in (
        lambda batch: batch[7],
        lambda batch: Batch.from_data_list(batch.to_data_list()),
        lambda batch: Batch.from_data_list(batch.index_select([5, 0, 7])),
        lambda batch: pickle.loads(pickle.dumps(batch)),
        lambda batch: batch.clone(),
        copy.deepcopy,
        lambda batch: (len(batch), batch.num_graphs, batch.num_nodes, batch.num_edges),
    ):
        assert_same(use(ours), use(theirs), 1e-6)


def test_empty_events_are_kept_wherever_they_are():
    batch = to_graphs(ak.Array({"e": [[], [1.0, 2.0], None]}), {"pos": "e"}, edges={"k": 4})
    assert (batch.ptr.tolist(), batch.num_graphs, batch.edge_index.tolist()) == (
        [0, 0, 2, 2],
        3,
        [[1, 0], [0, 1]],
    )


def test_a_cut_that_keeps_nothing_gives_a_batch_of_no_events():
    events = ak.Array({"e": [[1.0]]})
    batch = to_graphs(events, {"x": ["e"], "pos": "e"}, cut="sum(e) > 5", edges={"k": 1})
    assert (batch.x.shape, batch.num_graphs, batch.edge_index.shape) == ((0, 1), 0, (2, 0))
    assert to_padded(events[:0], {"x": ["e"]}, pad={"length": 4})["x"].shape == (0, 4, 1)


def test_nodes_are_counted_with_neither_x_nor_pos():
    batch = to_graphs(ak.Array({"t": [[4, 5], []]}), {"extra": {"token": "t"}})
    graphs = [
        {"token": torch.tensor(t, dtype=torch.int64), "num_nodes": len(t), "entry": torch.tensor([i])}
        for i, t in enumerate([[4, 5], []])
    ]
    assert_same(batch, graph_batch(graphs))
    assert [graph.num_nodes for graph in batch.to_data_list()] == [2, 0]


def test_changing_a_batch_changes_no_later_one():
    data = EventDataModule(val=ak.Array({"e": [[1.0]]}), nodes={"x": "e"})
    next(iter(data.val_dataloader())).x.zero_()
    assert next(iter(data.val_dataloader())).x.tolist() == [1.0]


def test_a_period_joins_across_the_seam_and_is_checked_at_setup():
    events = ak.Array({"phi": [[3.1, -3.1, 2.0]]})
    batch = to_graphs(events, {"pos": ["phi"]}, edges={"k": 1, "period": ["2*pi"], "attr": ["delta"]})
    assert batch.edge_index[0].tolist() == [1, 0, 0]
    assert batch.edge_attr[0].item() == pytest.approx(math.tau - 6.2, abs=1e-6)
    with pytest.raises(ValueError, match=r"^edges: .*period"):
        EventDataModule(train=events, nodes={"pos": ["phi"]}, edges={"period": [None, 1]}).setup("fit")


@pytest.mark.parametrize("seed", range(4))
def test_several_collections_equal_a_heterogeneous_batch(seed):
    events = random_events(np.random.default_rng(seed), 20)
    nodes = {
        "hard": {"pos": ["u", "v"], "cut": "e > 1", "sort_by": "-e"},
        "soft": {"pos": ["u", "v"], "x": "kind", "cut": "e <= 1", "limit": 3},
    }
    relations = {"near": {"source": "hard", "target": "soft", "k": 2}, "hard": {"k": 1}}
    ours = to_graphs(as_awkward(events), nodes, event={"y": "label"}, edges=relations)
    graphs = []
    for event in events:
        hits = list(zip(event["e"], event["kind"], event["u"], event["v"], strict=True))
        hard = [hit[2:] for hit in sorted(hits, key=lambda hit: -hit[0]) if hit[0] > 1]
        soft = [hit for hit in hits if hit[0] <= 1][:3]
        graph = HeteroData(y=torch.tensor([event["label"]]), entry=torch.tensor([event["id"]]))
        graph["hard"].pos, graph["soft"].pos = matrix(hard, 2), matrix([hit[2:] for hit in soft], 2)
        graph["soft"].x = torch.tensor([hit[1] for hit in soft], dtype=torch.int64)
        graph["hard", "near", "soft"].edge_index = edge_index(hard, [hit[2:] for hit in soft], False, k=2)
        graph["hard", "hard", "hard"].edge_index = edge_index(hard, hard, k=1)
        graphs.append(graph)
    assert_same(ours, graph_batch(graphs))
    assert_same(graph_batch(pickle.loads(pickle.dumps(ours)).to_data_list()), graph_batch(graphs))


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_stored_edges_follow_their_nodes_through_cut_sort_and_limit(seed, undirected):
    rng = np.random.default_rng(seed)
    e = [rng.permutation(n).astype(float).tolist() for n in rng.integers(0, 9, 30)]
    pairs = [rng.integers(len(each) or 1, size=(2, len(each) * 2)).tolist() for each in e]
    events = ak.Array({"e": e, "a": [p[0] for p in pairs], "b": [p[1] for p in pairs]})
    nodes = {"pos": "e", "cut": "e != 1", "sort_by": "-e", "limit": 5}
    batch = to_graphs(events, nodes, edges={"index": ["a", "b"], "attr": ["delta"], "undirected": undirected})
    for graph, values, ends in zip(batch.to_data_list(), e, pairs, strict=True):
        kept = sorted((v for v in values if v != 1), reverse=True)[:5]
        expected = [
            (values[a], values[b]) for a, b in zip(*ends, strict=True) if {values[a], values[b]} <= {*kept}
        ]
        got = [tuple(pair) for pair in graph.pos[graph.edge_index].T.tolist()]
        assert graph.edge_attr.flatten().tolist() == [a - b for a, b in got]
        both_ways = Counter(expected) | Counter(pair[::-1] for pair in expected)
        assert Counter(got) == both_ways if undirected else got == expected


@pytest.mark.parametrize(
    ("stored", "added"),
    [
        ([(0, 1, 1), (0, 1, 2)], [(1, 0, 1), (1, 0, 2)]),
        ([(0, 1, 1), (0, 1, 1)], [(1, 0, 1), (1, 0, 1)]),
        ([(0, 1, 1), (1, 0, 2)], []),
        ([(0, 1, 1), (0, 1, 2), (1, 0, 2), (1, 0, 1)], []),
        ([(0, 1, 1), (0, 1, 2), (1, 0, 2)], [(1, 0, 1)]),
        ([(0, 1, 1), (0, 1, 2), (1, 0, 3)], [(1, 0, 2)]),
        ([(1, 1, 1), (1, 1, 2), (2, 0, 3)], [(0, 2, 3)]),
    ],
)
def test_undirected_keeps_every_stored_edge_and_gives_each_one_reverse(stored, added):
    event = {"z": [0, 1, 2]} | dict(zip("stw", map(list, zip(*stored, strict=True)), strict=True))
    edges = {"index": ["s", "t"], "attr": ["w"], "undirected": True}
    events = ak.Array([event, {"z": [0], "s": [], "t": [], "w": []}, event])
    for graph in to_graphs(events, {"x": "z"}, edges=edges)[::2]:
        found = list(zip(*graph.edge_index.tolist(), graph.edge_attr[:, 0].tolist(), strict=True))
        assert found == sorted(stored + added, key=lambda edge: edge[1])


def test_large_integer_positions_keep_their_digits_in_the_search():
    events = ak.Array({"t": [[10**9, 10**9 + 10, 10**9 + 11]]})
    batch = to_graphs(events, {"pos": "t"}, edges={"k": 1, "attr": ["distance"]})
    assert (batch.edge_index[0].tolist(), batch.edge_attr[:, 0].tolist()) == ([1, 2, 1], [10, 1, 1])


def test_stored_edges_may_join_two_collections_and_never_point_outside():
    events = ak.Array(
        {"j": [[1.0, 2.0], [3.0]], "m": [[5.0], [6.0, 7.0]], "a": [[1], [-1, 0]], "b": [[0], [0, 1]]}
    )
    nodes, relation = {"jet": {"x": "j"}, "muon": {"x": "m"}}, {"source": "jet", "target": "muon"}
    batch = to_graphs(events, nodes, edges={"in": relation | {"index": ["a[a >= 0]", "b[a >= 0]"]}})
    assert batch["jet", "in", "muon"].edge_index.tolist() == [[1, 2], [0, 2]]
    assert_same(to_graphs(events, nodes, edges={"in": relation | {"index": ["a", "b"]}}), batch)
    with pytest.raises(DataError, match=r'edges.in.index\[0\] "b" in row 1 .* names node 1 in an event of 1'):
        to_graphs(events, nodes, edges={"in": relation | {"index": ["b", "b"]}})


def test_real_jets_equal_a_loop_over_their_rows(real):
    path = real / "physics/JetClassII_example.parquet"
    nodes = {"x": ["log(pt)", "log(pt / jet_pt)", "tanh(part_d0val)"], "pos": ["part_deta", "part_dphi"]}
    common = {"val": path, "define": {"pt": "hypot(part_px, part_py)"}, "event": {"y": "jet_label"}}
    graphs = []
    for entry, row in enumerate(pq.read_table(path).to_pylist()):
        pts = map(math.hypot, row["part_px"], row["part_py"])
        x = [
            [math.log(pt), math.log(pt / row["jet_pt"]), math.tanh(d)]
            for pt, d in zip(pts, row["part_d0val"], strict=True)
        ]
        pos = list(zip(row["part_deta"], row["part_dphi"], strict=True))
        graph = {"x": matrix(x, 3), "pos": matrix(pos, 2), "edge_index": edge_index(pos, pos, k=16)}
        graphs.append(graph | {"y": torch.tensor([row["jet_label"]]), "entry": torch.tensor([entry])})
    assert_same(
        EventDataModule(**common, nodes=nodes, edges={"k": 16}).preview("val"), graph_batch(graphs), 1e-6
    )
    dense = EventDataModule(**common, nodes=nodes, pad={"length": 32}).preview("val")
    assert_same(dense["x"], padded([graph["x"][:32] for graph in graphs], 32), 1e-6)
