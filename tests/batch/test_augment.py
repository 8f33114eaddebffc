"""A batch that `augment` has changed is one that could have been built that way."""

import awkward as ak
import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.transforms import AddSelfLoops

from jaggraph import EventDataModule, to_graphs
from tests.reference import assert_same

EVENTS = ak.Array(
    {
        "z": [[1.0, 2.0, 4.0], [], [8.0, 9.0, 11.0, 15.0], [20.0]],
        "s": [[0, 0, 2], [], [3, 1, 2], []],
        "t": [[1, 2, 1], [], [2, 0, 3], []],
        "label": [5, 6, 7, 8],
    }
)
NODES = {"pos": "z", "extra": {"twice": "2 * z"}}
STORED = {"index": ["s", "t"], "attr": ["distance", "source(z)"], "extra": {"gap": "target(z) - source(z)"}}
EDGES = [None, {"k": 2, "attr": ["delta"]}, STORED]


def changed(augment, events=EVENTS, nodes=NODES, **settings):
    settings = {"event": {"y": "label"}, "shuffle_buffer": 0, "num_workers": 0} | settings
    return EventDataModule(train=events, nodes=nodes, augment=lambda b, _: augment(b), **settings).preview()


def built(events=EVENTS, nodes=NODES, **settings):
    return to_graphs(events, nodes, event={"y": "label"}, **settings)


def assert_same_graphs(found, expected):
    assert_same(found, expected)
    for ours, theirs in zip(found.to_data_list(), expected.to_data_list(), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("edges", EDGES)
@pytest.mark.parametrize("most", [0, 3, 12, 99])
def test_dropping_nodes_equals_cutting_them(edges, most):
    found = changed(lambda b: b.subgraph((b.pos < most) & (b.pos != 2)), edges=edges)
    assert_same_graphs(found, built(nodes=NODES | {"cut": f"(z < {most}) & (z != 2)"}, edges=edges))


@pytest.mark.parametrize("edges", EDGES)
def test_reordering_nodes_equals_sorting_them(edges):
    found = changed(lambda b: b.subgraph((100 * b.batch - b.pos).argsort()), edges=edges)
    assert_same_graphs(found, built(nodes=NODES | {"sort_by": "-z"}, edges=edges))


@pytest.mark.parametrize("edges", EDGES)
def test_one_of_several_collections_may_lose_nodes(edges):
    nodes, edges = {"a": NODES, "b": {"extra": {"z": "z"}}}, edges and {"a": edges}
    found = changed(lambda b: b.subgraph({"a": b["a"].pos > 1, "b": b["b"].z < 9}), nodes=nodes, edges=edges)
    cut = {"a": NODES | {"cut": "z > 1"}, "b": nodes["b"] | {"cut": "z < 9"}}
    assert_same_graphs(found, built(nodes=cut, edges=edges))


@pytest.mark.parametrize("edges", EDGES)
def test_events_may_be_dropped_repeated_and_reordered_before_nodes_are(edges):
    def augment(batch):
        batch = Batch.from_data_list(batch[[2, 0, 2]])
        return batch.subgraph(batch.pos != 9)

    expected = built(EVENTS[[2, 0, 2]], NODES | {"cut": "z != 9"}, edges=edges)
    expected.entry = torch.tensor([2, 0, 2])
    assert_same_graphs(changed(augment, edges=edges), expected)


def test_nodes_may_be_added():
    found = changed(lambda b: b.subgraph(torch.arange(8).repeat_interleave(2)))
    assert found.ptr.tolist() == [0, 6, 6, 14, 16] and found[3].twice.tolist() == [40, 40]


@pytest.mark.parametrize("z", [[[1.0, 2.0], [], [3.0]], [[1.0, 2.0], [4.0], [3.0]]], ids=["B", "B + 1"])
def test_labels_stay_when_there_are_about_as_many_nodes_as_events(z):
    events = ak.Array({"z": z, "label": [5, 6, 7]})
    found = changed(lambda b: b.subgraph(b.pos != 2), events)
    assert_same_graphs(found, built(events, NODES | {"cut": "z != 2"}))


def test_views_with_other_nodes_each_get_their_own_offsets_and_edges():
    views = changed(lambda b: [b.subgraph(b.pos > 2), b.subgraph(b.pos < 11), b], edges={"k": 1})
    for view, cut in zip(views, ["z > 2", "z < 11", None], strict=True):
        assert_same_graphs(view, built(nodes=NODES | {"cut": cut}, edges={"k": 1}))


def test_added_edges_join_their_events_with_their_values():
    edges, loops = {"index": ["s", "t"], "attr": ["source(z)"]}, AddSelfLoops("edge_attr", 0.5)
    for graph, plain in zip(changed(loops, edges=edges).to_data_list(), built(edges=edges)[:], strict=True):
        assert_same(graph, loops(plain))


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("pad", [{}, {"side": "left", "channels_first": True}])
def test_lengths_follow_the_mask_and_the_events(named, pad):
    def augment(batch):
        hits = batch["hit"] if named else batch
        hits["mask"] = hits["mask"] & (hits["twice"] != 18)
        return torch.utils._pytree.tree_map(lambda tensor: tensor[[2, 0]], batch)

    nodes = NODES | {"pos": ["z"]}
    found = changed(augment, nodes={"hit": nodes} if named else nodes, pad=pad, edges={"k": 1})
    hits = found["hit"] if named else found
    assert hits["lengths"].tolist() == [3, 3] and hits["neighbors"][0, :, 0].tolist() == [2, -1, 0, 2]


@pytest.mark.parametrize(
    ("augment", "settings", "message"),
    [
        (lambda b: b.subgraph(torch.arange(8).flip(0)), {}, "not sorted.*argsort"),
        (lambda b: b.update({"pos": b.pos[1:]}), {}, r'"pos" with the shape \[7\], but "batch" has 8 nodes'),
        (lambda b: b.update({"y": b.y[1:]}), {}, '"y" .* "entry" has 4 events'),
        (lambda b: b.update({"y": b.y[1:], "entry": b.entry[1:]}), {}, "runs from 0 to 3.*from_data_list"),
        (lambda b: b.update({"ptr": b.ptr // 2}), {}, 'changed "ptr" but not "batch"'),
        (lambda b: b.update({"edge_index": b.edge_index + 1}), {"edges": STORED}, "joins two events"),
        (lambda b: b.update({"edge_index": b.edge_index[:, 1:]}), {"edges": STORED}, "has 5 edges"),
        (lambda b: b | {"lengths": b["lengths"] // 2}, {"pad": {}}, 'changed "lengths" but not "mask"'),
        (lambda b: b | {"pos": b["pos"][:, :2]}, {"pad": {}}, '"pos" .* "mask" has 4 x 4 places'),
        (lambda b: b | {"y": b["y"][:2]}, {"nodes": None}, '"y" .* "entry" has 4 events'),
    ],
)
def test_tensors_that_no_longer_fit_each_other_are_refused(augment, settings, message):
    with pytest.raises(ValueError, match=message):
        changed(augment, **settings)


SWAP = torch.tensor([1, 0, 2, 3, 4, 5, 6, 7])


OF_NODES = {"k": 2, "attr": ["source(z)", "target(z)", "delta"], "cut": "source(z) != 9"}


@pytest.mark.parametrize(
    ("augment", "events", "nodes"),
    [
        (lambda b: b.subgraph(b.pos > 1), EVENTS, NODES | {"cut": "z > 1"}),
        (lambda b: b.subgraph(b.pos > 99), EVENTS, NODES | {"cut": "z > 99"}),
        (lambda b: b.subgraph(torch.tensor([2, 1, 0, 6, 5, 4, 3, 7])), EVENTS, NODES | {"sort_by": "-z"}),
        (lambda b: Batch.from_data_list(b[[2, 2, 1, 0]]), EVENTS[[2, 2, 1, 0]], NODES),
    ],
)
def test_edge_expressions_follow_nodes_that_are_treated_alike(augment, events, nodes):
    found = changed(augment, edges=OF_NODES)
    expected = built(events, nodes, edges=OF_NODES)
    found.entry = expected.entry
    assert_same_graphs(found, expected)


def test_edge_expressions_keep_stored_values_when_nodes_are_dropped_and_moved():
    def augment(batch):
        batch = batch.subgraph(batch.pos != 2)
        batch.pos = batch.pos + 0.5
        return batch

    found = changed(augment, edges=OF_NODES)
    assert_same(found.edge_attr, built(nodes=NODES | {"cut": "z != 2"}, edges=OF_NODES).edge_attr)


@pytest.mark.parametrize("pad", [{}, {"side": "left"}])
def test_edge_expressions_follow_the_mask_of_a_dense_batch(pad):
    def masked(batch):
        return batch | {"mask": batch["mask"] & (batch["pos"] != 2), "twice": batch["twice"] + 1}

    found = changed(masked, edges=OF_NODES, pad=pad)
    expected = built(nodes=NODES | {"cut": "z != 2"}, edges=OF_NODES)
    assert_same(found["edge_attr"][found["neighbors"] >= 0], expected.edge_attr)
    assert "jaggraph_node" not in found


def test_edge_expressions_follow_the_events_of_a_dense_batch():
    found = changed(lambda b: {name: each.flip(0) for name, each in b.items()}, edges=OF_NODES, pad={})
    expected = built(EVENTS[::-1], edges=OF_NODES)
    assert_same(found["edge_attr"][found["neighbors"] >= 0], expected.edge_attr)


def with_a_new_node(batch):
    for name in set(batch.node_attrs()) - {"batch"}:
        batch[name] = torch.cat([batch[name], batch[name].new_zeros(1)])
    batch.batch = torch.cat([batch.batch, batch.batch[-1:]])
    return batch


def closed_up(batch):
    """Drops each event's first node tensor by tensor, and changes the values, so that nothing tells."""
    moved = {name: batch[name].roll(-1, 1) + 0.5 for name in ("pos", "twice")}
    return batch | moved | {"mask": torch.arange(4) < batch["lengths"][:, None] - 1}


@pytest.mark.parametrize(
    ("augment", "pad"),
    [
        (lambda b: b.update({"pos": b.pos[SWAP], "twice": b.twice[SWAP]}), None),
        (lambda b: b.update({name: b[name][1:] for name in ("pos", "twice", "batch")}), None),
        (with_a_new_node, None),
        (lambda b: b | {name: b[name].flip(1) for name in ("pos", "twice", "mask")}, {}),
        (closed_up, {}),
    ],
)
def test_edge_expressions_refuse_nodes_that_are_new_or_moved_tensor_by_tensor(augment, pad):
    with pytest.raises(ValueError, match="the edges no longer know their source and target"):
        changed(augment, edges={"k": 1, "attr": ["source(z)"]}, pad=pad)


@pytest.mark.parametrize("nodes", [NODES, {"hit": NODES}])
def test_edge_expressions_allow_nodes_that_stay_in_place(nodes):
    edges = {"k": 1, "attr": ["source(z)"]}
    for view in changed(lambda b: [b, Batch.from_data_list(b.to_data_list())], nodes=nodes, edges=edges):
        assert_same_graphs(view, built(nodes=nodes, edges=edges))


@pytest.mark.parametrize("layout", ["graph", "named", "dense"])
def test_edges_of_its_own_are_never_replaced_by_the_search(layout):
    def link(batch, generator):
        store = batch["hit", "to", "hit"] if layout == "named" else batch
        store["neighbors" if layout == "dense" else "edge_index"] = torch.tensor([[0], [1]])
        return batch

    nodes = {"hit": {"pos": ["z"]}} if layout == "named" else {"pos": ["z"]}
    pad = {} if layout == "dense" else None
    settings = {"train": ak.Array({"z": [[0.0, 1.0, 3.0]]}), "nodes": nodes, "pad": pad, "augment": link}
    with pytest.raises(ValueError, match=r'augment sets "\w+", but edges is built after it'):
        EventDataModule(**settings, edges={"k": 1}).preview()
    assert EventDataModule(**settings).preview() is not None
