"""`reindex`, and the padding that it must follow."""

import itertools

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import to_graphs, to_padded


def random_events(seed):
    rng, events = np.random.default_rng(seed), []
    for n in rng.integers(0, 8, 40).tolist():
        places = [[None, *range(-2, n + 1)][i] for i in rng.integers(n + 4, size=n + 1)]
        events.append({"e": rng.permutation(n).tolist(), "best": places[0], "parent": places[1:]})
    return events


@pytest.mark.parametrize(
    "pad", [None, {}, {"side": "left"}, {"side": "left", "length": 3, "multiple": 4}], ids=str
)
@pytest.mark.parametrize("keep", ["first", "last"])
def test_a_stored_place_names_the_same_node_after_cut_sort_limit_and_padding(keep, pad):
    events = random_events(0)
    nodes = {"x": ["e", "reindex(parent)"], "extra": {"up": "reindex(parent)"}}
    nodes |= {"cut": "e != 2", "sort_by": "-e", "limit": 5, "keep": keep}
    event = {"y": "reindex(best)", "two": "reindex(concat(best, 0))", "z": ["count(e)", "reindex(best)"]}
    make = to_graphs if pad is None else lambda *args, **more: to_padded(*args, **more, pad=pad)
    batch = make(ak.Array(events), nodes, event=event)
    for number, own in enumerate(events):
        order, limit = (
            sorted((j for j, e in enumerate(own["e"]) if e != 2), key=lambda j: -own["e"][j]),
            3 if pad and "length" in pad else 5,
        )
        order = order[:limit] if keep == "first" else order[-limit:]
        shift = batch["mask"].shape[1] - len(order) if pad else 0
        place = {j: shift + i for i, j in enumerate(order)}
        mine = batch.batch == number if pad is None else (number, batch["mask"][number])
        assert batch["two"][number].tolist() == [place.get(own["best"], -1), place.get(0, -1)]
        assert batch["y"][number] == batch["z"][number, 1] == batch["two"][number, 0]
        assert batch["z"][number, 0] == len(own["e"])
        assert batch["up"][mine].tolist() == [place.get(own["parent"][j], -1) for j in order]
        assert batch["x"][mine].tolist() == [[own["e"][j], place.get(own["parent"][j], -1)] for j in order]


def test_reindex_names_its_collection_and_works_on_exploded_events():
    events = ak.Array({"least": [[0, 2]], "jet": [[1.0, 3.0, 2.0]], "muon_jet": [[0, 2]]})
    nodes = {
        "jet": {"x": "jet", "cut": "jet > least", "sort_by": "jet"},
        "muon": {"x": 'reindex(muon_jet, "jet") + 0'},
    }
    assert to_graphs(events, nodes, explode="least")["muon"].x.tolist() == [0, 1, -1, -1]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"cut": "reindex(best) >= 0"}, "only in tensors"),
        ({"nodes": {"x": "e", "sort_by": "reindex(parent)"}}, "only in tensors"),
        ({"nodes": {"a": {"x": "e"}, "b": {"x": "reindex(parent)"}}}, "or its name"),
        ({"event": {"y": 'reindex(best, "jets")'}}, "or its name"),
        ({"event": {"y": "reindex(best * 1.0)"}}, "takes integers"),
        ({"nodes": {"x": "e[reindex(parent) > 0]"}}, "cannot decide what the nodes are"),
        ({"event": {"y": "reindex(best) + 1"}, "pad": {"side": "left"}}, "outermost function"),
    ],
)
def test_reindex_is_refused_where_it_has_no_meaning(arguments, reason):
    with pytest.raises(ValueError, match=reason):
        to_padded(ak.Array(random_events(0)), **{"nodes": {"x": "e"}} | arguments)


@pytest.mark.parametrize("channels_first", [False, True])
def test_padding_in_front_and_to_a_multiple(channels_first):
    lists = [list(range(1, n + 1)) for n in (0, 1, 2, 3, 5, 7)]
    for side, mode, length, multiple in itertools.product(
        ("left", "right"), ("constant", "wrap"), (None, 5), (1, 4)
    ):
        pad = {"side": side, "mode": mode, "length": length, "multiple": multiple, "value": -1}
        nodes = {"x": ["n", "-n"], "extra": {"n": "n"}}
        batch = to_padded(ak.Array({"n": lists}), nodes, pad=pad | {"channels_first": channels_first})
        size = (length or 7) if multiple == 1 else 8
        for number, own in enumerate(own[:length] for own in lists):
            slots = range(len(own) - size, len(own)) if side == "left" else range(size)
            real = [0 <= slot < len(own) for slot in slots]
            expected = [
                own[s % len(own)] if r or (own and mode == "wrap") else -1
                for s, r in zip(slots, real, strict=True)
            ]
            x = batch["x"][number].T if channels_first else batch["x"][number]
            assert batch["n"][number].tolist() == x[:, 0].tolist() == expected, pad
            assert torch.equal(batch["mask"][number], torch.tensor(real)) and batch["lengths"][number] == len(
                own
            )
