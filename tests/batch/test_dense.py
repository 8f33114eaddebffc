import itertools

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import DataError, to_padded
from tests.reference import as_awkward, assert_same, matrix, neighbours, padded, random_events


@pytest.mark.parametrize(
    ("length", "mode", "channels_first"),
    list(itertools.product([None, 5, 40], ["constant", "wrap"], [False, True])),
)
def test_padded_tensors_equal_a_loop(length, mode, channels_first):
    events = random_events(np.random.default_rng(length or 0), 30)
    batch = to_padded(
        as_awkward(events),
        {"x": "e", "pos": ["u", "v"], "extra": {"kind": "kind", "hot": "e > 1"}},
        event={"both": ["mass", "label"]},
        edges={"k": 3, "attr": ["delta"]},
        pad={
            "length": length,
            "mode": mode,
            "channels_first": channels_first,
            "value": {"kind": -1, "pos": 9},
        },
    )
    size, wrap = length or max(len(event["e"]) for event in events), mode == "wrap"
    e = [torch.tensor(event["e"][:size]) for event in events]
    kind = [torch.tensor(event["kind"][:size], dtype=torch.int64) for event in events]
    pos = [matrix(list(zip(event["u"], event["v"], strict=True))[:size], 2) for event in events]
    near, delta = torch.full((30, size, 3), -1), torch.zeros(30, size, 3, 2)
    for row, points in enumerate(pos):
        for i, centre in enumerate(points):
            for rank, j in enumerate(neighbours(points.tolist(), centre.tolist(), k=3, own=i)):
                near[row, i, rank], delta[row, i, rank] = j, points[j] - centre
    expected = {
        "x": padded(e, size, 0, wrap),
        "pos": padded(pos, size, 9, wrap).transpose(1, 2 if channels_first else 1),
        "kind": padded(kind, size, -1, wrap),
        "hot": padded([each > 1 for each in e], size, False, wrap),
        "mask": padded([each > 0 for each in e], size, False),
        "lengths": torch.tensor([len(each) for each in e]),
        "neighbors": near,
        "edge_attr": delta,
        "both": matrix([[event["mass"], event["label"]] for event in events], 2),
        "entry": torch.arange(30),
    }
    assert_same(batch, expected)
    assert all(tensor.is_contiguous() for tensor in batch.values())


def test_trailing_axes_stay_behind_the_padded_one():
    poses = np.arange(5 * 3 * 2.0).reshape(5, 3, 2)
    batch = to_padded(
        ak.Array({"pose": ak.unflatten(poses, [2, 0, 3])}), {"x": "pose"}, pad={"channels_first": True}
    )
    assert_same(batch["x"], padded(torch.tensor(poses).float().split([2, 0, 3]), 3))


def test_collections_nest_with_their_own_padding_and_neighbours():
    events = ak.Array({"j": [[1.0, 5.0, 9.0], []], "m": [[6.0], [2.0]], "y": [0, 1]})
    batch = to_padded(
        events,
        {"jet": {"pos": "j"}, "muon": {"pos": "m"}},
        event={"y": "y"},
        pad={"jet": {"length": 4, "value": -1}},
        edges={"near": {"source": "jet", "target": "muon", "k": 2}},
    )
    assert batch.keys() == {"jet", "muon", "y", "entry"}
    assert batch["jet"]["pos"].tolist() == [[1, 5, 9, -1], [-1] * 4]
    assert batch["muon"]["neighbors_jet"].tolist() == [[[1, 2]], [[-1, -1]]]


def test_a_batch_of_empty_events_has_no_real_node():
    batch = to_padded(ak.Array({"e": [[1.0], [2.0]]}), {"pos": ["e"], "cut": "e > 5"}, edges={"k": 2})
    assert (batch["pos"].shape, batch["neighbors"].shape) == ((2, 0, 1), (2, 0, 2))


def test_an_integer_tensor_refuses_padding_that_it_cannot_hold():
    with pytest.raises(ValueError, match='"x" cannot hold nan'):
        to_padded(ak.Array({"n": [[1]]}), {"x": "n"}, pad={"value": float("nan")})


def one_long_event(longest):
    sizes = [3] * 100 + [longest] + [3] * 923
    return ak.Array({"e": ak.unflatten(np.zeros(sum(sizes), np.float32), sizes)})


@pytest.mark.parametrize(
    "arguments",
    [
        {"nodes": {"x": ["e"] * 8}},
        {"nodes": {"small": {"x": "e", "limit": 2}, "hit": {"x": ["e"] * 8}}},
        {"nodes": {"pos": "e"}, "edges": {"k": 16}},
    ],
)
def test_padding_a_batch_to_one_huge_event_is_refused(arguments):
    with pytest.raises(DataError, match=r"200,000 nodes, is entry 100\. .* length .* limit"):
        to_padded(one_long_event(200_000), **arguments)


def test_a_large_batch_is_padded_if_it_is_mostly_nodes_or_has_a_length(monkeypatch):
    monkeypatch.setattr("jaggraph._batch.dense.MOST_BYTES", 100)
    assert to_padded(one_long_event(20), {"x": "e"})["x"].shape == (1024, 20)
    assert to_padded(one_long_event(99), {"x": "e"}, pad={"length": 99})["x"].shape == (1024, 99)


def test_a_length_that_no_memory_holds_is_named():
    with pytest.raises(DataError, match=r"not enough memory.* length .* limit"):
        to_padded(one_long_event(3), {"x": "e"}, pad={"length": 2**50})


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_settings_that_print_alike_are_told_apart(kind):
    def scaled(mean):
        scaling = {"mean": kind([mean]), "std": [2**-20]}
        return to_padded(ak.Array({"a": [[1.0]]}), {"x": ["a"], "standardize": scaling})["x"].item()

    assert [scaled(1 + step * 2**-20) for step in (1, 2)] == [-1, -2]
