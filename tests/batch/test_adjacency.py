"""Edges without `k` in dense batches, and edges without `pos`, against a loop over each event's pairs."""

import ast
import math
import re
import tracemalloc

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import DataError, EventDataModule, plot, to_graphs, to_padded
from jaggraph._batch import dense_edges
from jaggraph._loader import parcels
from jaggraph.models import EventModel
from tests.loader.lightning.recorder import quiet_trainer
from tests.reference import assert_same

MASK = {
    "source": "hit",
    "target": "particle",
    "index": ["local_index(owner)", "index_of(owner, particle_id)"],
}


def random_events(rng, count=25):
    """Particles and hits on a line. A hit's `owner` is a particle's id, or 0 for noise."""
    events = []
    for _ in range(count):
        num_particles, num_hits = (int(rng.integers(most)) * (rng.random() > 0.15) for most in (6, 12))
        ids = (rng.permutation(9)[:num_particles] + 2**60).tolist()
        events.append(
            {
                "scale": int(rng.integers(1, 4)),
                "particle_id": ids,
                "particle_e": rng.integers(1, 9, num_particles).tolist(),
                "particle_z": (rng.integers(-4, 5, num_particles) / 2).tolist(),
                "owner": [[0, *ids][n] for n in rng.integers(num_particles + 1, size=num_hits)],
                "hit_e": rng.integers(1, 9, num_hits).tolist(),
                "hit_z": (rng.integers(-4, 5, num_hits) / 2).tolist(),
                "partner": rng.integers(-1, max(num_hits, 1), num_hits).tolist(),
            }
        )
    return events


def random_choice(rng, name):
    """The `Nodes` and `Pad` of a collection."""
    nodes = {
        "x": f"{name}_e",
        "cut": rng.choice([None, f"{name}_e > 2"]),
        "sort_by": rng.choice([None, f"-{name}_e"]),
        "limit": rng.choice([None, 3]),
        "keep": rng.choice(["first", "last", "window"]),
    }
    pad = {
        "side": rng.choice(["left", "right"]),
        "length": rng.choice([None, 4, 13]),
        "multiple": rng.choice([1, 4]),
        "mode": rng.choice(["constant", "wrap"]),
        "channels_first": rng.random() < 0.3,
        "value": 7,
    }
    return nodes, pad


def kept_nodes(event, name, nodes, pad):
    energies = event[f"{name}_e"]
    kept = [n for n, e in enumerate(energies) if not nodes["cut"] or e > 2]
    if nodes["sort_by"]:
        kept.sort(key=lambda n: -energies[n])
    limit = min(nodes["limit"] or 99, pad["length"] or 99, len(kept))
    start = {"first": 0, "last": len(kept) - limit, "window": (len(kept) - limit) // 2}[nodes["keep"]]
    return kept[start : start + limit]


def slots_of(events, name, nodes, pad):
    """The padded length, and for each event the slot of each node that it keeps."""
    kept = [kept_nodes(event, name, nodes, pad) for event in events]
    length = math.ceil((pad["length"] or max(map(len, kept))) / pad["multiple"]) * pad["multiple"]
    gaps = [length - len(each) if pad["side"] == "left" else 0 for each in kept]
    return length, [
        {n: gap + place for place, n in enumerate(each)} for each, gap in zip(kept, gaps, strict=True)
    ]


def is_edge(event, kind, edges, s, t):
    """Whether hit `s` is joined to node `t` of the target."""
    target = edges["target"]
    if kind == "index" and target == "particle":
        joined = event["owner"][s] == event["particle_id"][t]
    elif kind == "index":
        joined = event["partner"][s] == t or (edges["undirected"] and event["partner"][t] == s)
    else:
        is_near = kind == "all" or abs(event["hit_z"][s] - event[f"{target}_z"][t]) <= 1
        joined = is_near and (target == "particle" or s != t or edges["loop"])
    return joined and (not edges["cut"] or event["hit_e"][s] != event[f"{target}_e"][t] + event["scale"])


@pytest.mark.parametrize("seed", range(72))
def test_masks_and_pair_tensors_equal_a_loop(seed, monkeypatch, tmp_path):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(dense_edges, "BLOCK_PAIRS", int(rng.choice([3, 1000])))
    events = random_events(rng)
    kind = ["all", "radius", "index"][seed % 3]
    target = ["particle", "hit"][seed % 2]
    measures = kind == "radius" or rng.random() < 0.5
    nodes, pads = {}, {}
    for name in ("particle", "hit"):
        nodes[name], pads[name] = random_choice(rng, name)
        nodes[name]["pos"] = [f"{name}_z"] if measures else None

    edges = {
        "source": "hit",
        "target": target,
        "cut": rng.choice([None, f"source(hit_e) != target({target}_e) + scale"]),
        "attr": [f"source(hit_e) - scale * target({target}_e)", *["delta", "distance + 1"] * measures],
        "extra": {"number": "source(local_index(hit_e)) + 1", "same": f"source(hit_e) == target({target}_e)"},
        "undirected": target == "hit" and rng.random() < 0.5,
        "loop": target == "hit" and kind != "index" and rng.random() < 0.5,
        "radius": 1 if kind == "radius" else None,
    }
    if kind == "index":
        edges["index"] = MASK["index"] if target == "particle" else ["local_index(partner)", "partner"]

    source_length, source_slots = slots_of(events, "hit", nodes["hit"], pads["hit"])
    target_length, target_slots = slots_of(events, target, nodes[target], pads[target])
    shape = (len(events), target_length, source_length)
    expected = {
        "adjacency": torch.zeros(shape, dtype=torch.bool),
        "edge_attr": torch.zeros(*shape, len(edges["attr"])),
        "number": torch.zeros(shape, dtype=torch.int64),
        "same": torch.zeros(shape, dtype=torch.bool),
    }
    for row, event in enumerate(events):
        for t, target_slot in target_slots[row].items():
            for s, source_slot in source_slots[row].items():
                if is_edge(event, kind, edges, s, t):
                    energies = event["hit_e"][s], event[f"{target}_e"][t]
                    delta = event["hit_z"][s] - event[f"{target}_z"][t]
                    attr = [energies[0] - event["scale"] * energies[1], *[delta, abs(delta) + 1] * measures]
                    values = [True, torch.tensor(attr), s + 1, energies[0] == energies[1]]
                    for tensor, value in zip(expected.values(), values, strict=True):
                        tensor[row, target_slot, source_slot] = value

    suffix = "_hit" if target == "particle" else ""
    settings = {"nodes": nodes, "edges": edges, "pad": pads}
    data = EventDataModule(test=ak.Array(events), cache=str(tmp_path), num_workers=0, **settings)
    for batch in (to_padded(ak.Array(events), **settings), *data.test_dataloader(), *data.test_dataloader()):
        assert_same({name: batch[target][name + suffix] for name in expected}, expected)


@pytest.mark.parametrize(
    "positions", [{}, {"hit": ["hit_z"]}, {"hit": ["hit_z"], "particle": ["particle_z"] * 2}]
)
def test_a_graph_of_all_pairs_needs_no_positions_that_can_be_compared(positions, tmp_path):
    events = random_events(np.random.default_rng(0))
    nodes = {name: {"x": f"{name}_e", "pos": positions.get(name)} for name in ("particle", "hit")}
    edges = {"source": "hit", "target": "particle", "cut": "source(owner) == target(particle_id)"}
    (batch,) = EventDataModule(
        test=ak.Array(events), nodes=nodes, edges=edges, cache=str(tmp_path)
    ).test_dataloader()
    for graphs in (batch, to_graphs(ak.Array(events), nodes, edges=edges)):
        for graph, event in zip(graphs.to_data_list(), events, strict=True):
            assert graph["hit", "to", "particle"].edge_index.T.tolist() == [
                [s, t]
                for t, particle in enumerate(event["particle_id"])
                for s, owner in enumerate(event["owner"])
                if owner == particle
            ]


@pytest.mark.parametrize("edges", [{"k": 1}, {"radius": 1}, {"attr": ["delta"]}, {"cut": "distance() > 1"}])
def test_edges_that_measure_still_need_positions(edges):
    with pytest.raises(ValueError, match="needs pos"):
        EventDataModule(test="never opened", nodes={"x": "e"}, edges=edges)


def tracks(seed=0, **settings):
    """The nodes carry their ids, from which a batch's true mask can be seen."""
    nodes = {
        "particle": {"x": ["particle_e"], "extra": {"id": "particle_id"}},
        "hit": {"x": ["hit_e"], "extra": {"id": "owner"}},
    }
    defaults = {
        "nodes": nodes,
        "edges": MASK | {"extra": {"e": "hit_e"}},
        "pad": {"length": 13},
        "batch_size": 8,
    }
    return EventDataModule(ak.Array(random_events(np.random.default_rng(seed))), **defaults | settings)


def assert_is_true_mask(batch):
    particles, hits = batch["particle"], batch["hit"]
    is_real = particles["mask"][:, :, None] & hits["mask"][:, None, :]
    expected = is_real & (particles["id"][:, :, None] == hits["id"][:, None, :])
    assert_same(particles["adjacency_hit"], expected)
    assert_same(particles["e_hit"], expected * hits["x"][:, None, :, 0].long())


def changed_alike(batch, function):
    """A new batch, in which `function` has changed all tensors of each collection's nodes."""
    collections = {}
    for name in ("particle", "hit"):
        collections[name] = {key: function(each) for key, each in batch[name].items() if key != "lengths"}
    return batch | collections


def dropping(batch):
    for name in ("particle", "hit"):
        batch[name]["mask"] &= torch.rand(batch[name]["mask"].shape) < 0.7
    return batch


def shuffling(batch):
    order = torch.randperm(13)
    return changed_alike(batch, lambda tensor: tensor[:, order])


def reversing_events(batch):
    return changed_alike(batch, lambda tensor: tensor.flip(0)) | {"entry": batch["entry"].flip(0)}


def adding_noise(batch):
    batch["hit"]["mask"][:, -1] = True
    return batch


def two_views(batch):
    return [shuffling(batch), dropping(changed_alike(batch, torch.clone))]


@pytest.mark.parametrize("augment", [dropping, shuffling, reversing_events, adding_noise, two_views])
def test_a_mask_follows_the_nodes_that_augment_drops_moves_or_adds(augment):
    results = list(tracks(augment=augment).train_dataloader())
    batches = [view for views in results for view in views] if augment is two_views else results
    assert sum(batch["particle"]["adjacency_hit"].sum() for batch in batches) > 10
    for batch in batches:
        assert_is_true_mask(batch)


def moving_tensor_by_tensor(batch):
    for name in ("x", "id", "mask"):
        batch["hit"][name] = batch["hit"][name].flip(1)
    return batch


def setting_the_mask(batch):
    batch["particle"]["adjacency_hit"] = torch.zeros(1)
    return batch


@pytest.mark.parametrize(
    ("augment", "reason"),
    [
        (lambda batch: changed_alike(batch, lambda tensor: tensor.repeat_interleave(2, 1)), "repeated nodes"),
        (lambda batch: batch | {"hit": reversing_events(batch)["hit"]}, "different events"),
        (moving_tensor_by_tensor, "tensor by tensor"),
        (setting_the_mask, 'augment sets "adjacency"'),
    ],
)
def test_an_augment_that_a_mask_cannot_follow_is_refused(augment, reason):
    with pytest.raises(ValueError, match=reason):
        list(tracks(augment=augment).train_dataloader())


def test_a_large_mask_comes_whole_from_a_worker_process(forked, monkeypatch):
    monkeypatch.setattr(parcels, "_LARGE_MASK_BYTES", 1)
    settings = {"batch_size": 3, "shuffle_buffer": 6, "pad": {"length": 37, "side": "left"}}
    batches = list(tracks(num_workers=2, **settings).train_dataloader())
    for batch, expected in zip(batches, tracks(num_workers=0, **settings).train_dataloader(), strict=True):
        assert_is_true_mask(batch)
        assert_same(batch, expected)


def test_a_pair_that_is_stored_twice_may_not_lose_a_value():
    events = ak.Array({"z": [[0, 1]] * 2, "ends": [[[0, 0], [1, 1]]] * 2, "w": [[np.nan] * 2, [1, 2]]})
    edges = {"index": "ends", "attr": "w"}
    batch = to_padded(events[:1], {"x": "z"}, edges=edges, missing="keep")
    assert batch["adjacency"].tolist() == [[[False, False], [True, False]]]
    with pytest.raises(
        DataError, match='entry 1 has two edges between the same nodes whose "edge_attr" differs'
    ):
        to_padded(events, {"x": "z"}, edges=edges, missing="keep")


def test_a_mask_from_index_takes_little_more_than_its_own_bytes():
    ids = np.arange(1, 1001)
    owners = np.random.default_rng(0).integers(0, 1001, 20_000)
    events = ak.Array({"particle_id": ids[None], "owner": owners[None]})
    nodes = {"particle": {"x": "particle_id"}, "hit": {"x": "owner"}}
    to_padded(events, nodes, edges=MASK)
    tracemalloc.start()
    mask = to_padded(events, nodes, edges=MASK)["particle"]["adjacency_hit"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.25 * mask.numel()
    np.testing.assert_array_equal(mask[0], ids[:, None] == owners)


@pytest.mark.parametrize(
    ("hits", "edges"),
    [(100_000, {}), (100_000, {"radius": 1e9}), (20_000, {"attr": ["distance", "delta", "z"]})],
)
def test_a_batch_over_the_limit_is_refused_before_it_is_made(hits, edges):
    events = ak.Array({"z": [1, 1], "pos": ak.unflatten(np.zeros(hits + 1), [1, hits])})
    with pytest.raises(DataError, match=r"the limit is 4 GiB\. The most pairs are in entry 1\."):
        to_padded(events, {"pos": "pos"}, edges=edges)


def test_the_name_adjacency_is_free_unless_a_relation_needs_it():
    events = ak.Array({"z": [[0.0, 1.0]]})
    nodes = {"pos": "z", "extra": {"adjacency": "z[:, None] < z[None, :]"}}
    data = EventDataModule(test=events, nodes=nodes, pad=True, edges={"k": 1, "on_device": True})
    assert data.preview("test")["neighbors"].tolist() == [[[1], [0]]]
    with pytest.raises(ValueError, match='edges adds the tensor "adjacency"'):
        to_padded(events, nodes, edges={})


@pytest.mark.parametrize("edges", [{}, {"radius": 1, "attr": ["distance"]}])
def test_edges_that_wait_for_the_device_are_the_same(edges):
    def batches(on_device):
        seen = []

        class Model(EventModel):
            def predict_step(self, batch):
                seen.append(batch)

        data = EventDataModule(
            predict=ak.Array(random_events(np.random.default_rng(0))),
            nodes={"pos": ["hit_z"]},
            edges=edges | {"on_device": on_device},
            pad={"side": "left"},
        )
        quiet_trainer().predict(Model(num_features=1), data, return_predictions=False)
        return dict(enumerate(seen))

    assert_same(batches(on_device=True), batches(on_device=False))


def test_the_reference_model_and_the_plot_see_the_edges_of_the_graph():
    events = ak.Array(random_events(np.random.default_rng(1)))
    edges = {"radius": 1, "attr": ["delta"], "extra": {"edge_label": "source(owner) == target(owner)"}}
    settings = {"train": events, "nodes": {"x": ["hit_e"], "pos": ["hit_z"]}, "edges": edges}
    dense, graphs = (EventDataModule(pad=pad, **settings) for pad in ({"side": "left"}, None))
    model = EventModel.for_data(dense).eval()
    dense, graphs = (data.preview(entries=list(range(25))) for data in (dense, graphs))
    by_pair = (graphs.edge_index[1] * graphs.num_nodes + graphs.edge_index[0]).argsort()
    torch.testing.assert_close(model(dense)[dense["adjacency"]], model(graphs)[by_pair])

    longest = int(dense["lengths"].argmax())
    dense_lines, graph_lines = (
        sorted(line.tolist() for line in plot.event(batch, longest).axes[0].collections[0].get_segments())
        for batch in (dense, graphs)
    )
    assert dense_lines and dense_lines == graph_lines


@pytest.mark.parametrize("same_sizes", [False, True])
@pytest.mark.parametrize(
    ("collection", "text", "value"),
    [
        (
            "particle",
            "particle_id[:, None] == owner[None, :]",
            lambda e, t, s: e["particle_id"][t] == e["owner"][s],
        ),
        (
            "hit",
            "scale * abs(hit_e - hit_z[None, :])",
            lambda e, t, s: e["scale"] * abs(e["hit_e"][t] - e["hit_z"][s]),
        ),
        ("hit", "norm(p[:, None] - p[None, :], axis=-1)", lambda e, t, s: abs(e["hit_z"][t] - e["hit_z"][s])),
    ],
)
def test_the_error_for_a_tensor_of_pairs_shows_edges_that_give_it(collection, text, value, same_sizes):
    events = [event for event in random_events(np.random.default_rng(2)) if len(event["owner"]) > 6]
    events = [event for event in events if len(event["particle_id"]) > 1][: 1 if same_sizes else None]
    nodes = {name: {"x": f"{name}_e", "sort_by": f"-local_index({name}_e)"} for name in ("particle", "hit")}
    define = {"p": "stack([hit_z, 0], axis=-1)"}
    with pytest.raises(DataError) as error:
        with_pairs = nodes | {collection: nodes[collection] | {"extra": {"pairs": text}}}
        to_padded(ak.Array(events), with_pairs, define=define)

    edges, target, name = re.search(
        r'edges=({.*}). It is then batch\["(\w+)"]\["(\w+)"]', str(error.value)
    ).groups()
    batch = to_padded(ak.Array(events), nodes, define=define, edges=ast.literal_eval(edges))
    for pairs, event in zip(batch[target][name].tolist(), events, strict=True):
        targets, sources = (range(len(event[f"{end}_e"]))[::-1] for end in (collection, "hit"))
        real = [row[: len(sources)] for row in pairs[: len(targets)]]
        assert real == [[value(event, t, s) for s in sources] for t in targets]


def test_pairs_that_no_edge_can_compute_get_an_example():
    with pytest.raises(DataError, match=r"as edges: edges=.*target\(a\) == source\(b\)"):
        to_padded(ak.Array({"z": [[1, 2], [1, 2, 3]]}), {"x": "cumsum(z[:, None] - z[None, :], axis=-1)"})
