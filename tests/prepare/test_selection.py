import math
from collections import Counter

import awkward as ak
import numpy as np
import pytest

from jaggraph import DataError, EventDataModule, to_graphs
from tests.reference import as_rank


def lists(batch, name="x"):
    return [graph[name].tolist() for graph in batch.to_data_list()]


@pytest.mark.parametrize("seed", range(12))
def test_cut_then_stable_sort_then_limit_equal_python(seed):
    rng = np.random.default_rng(seed)
    pool = [
        [-math.inf, -1.5, -0.0, 0.0, 1e-300, 2.0, math.inf, math.nan, None],
        [-(2**63), -1, 2**53, 2**53 + 1, 2**63 - 1, None],
        ["b", "a", "", "ab", None],
    ][seed % 3]
    sizes = [0, 1, 2, 7, 127, 128, 129, 700, 0]
    keys = [[pool[i] for i in rng.integers(len(pool), size=n)] for n in sizes]
    passes = [[[True, True, False, None][i] for i in rng.integers(4, size=n)] for n in sizes]
    limit, keep = [None, 5, 200, 5][seed // 3], "last" if seed >= 9 else "first"
    events = ak.Array({"n": [list(range(n)) for n in sizes], "key": keys, "ok": passes})
    sort_by = "alphabetical(key)" if "a" in pool else "key"
    batch = to_graphs(events, {"x": "n", "cut": "ok", "sort_by": sort_by, "limit": limit, "keep": keep})
    for got, key, ok in zip(lists(batch), keys, passes, strict=True):
        kept = [j for j in range(len(key)) if ok[j]]
        last = [j for j in kept if key[j] is None or key[j] != key[j]]
        order = sorted((j for j in kept if j not in last), key=key.__getitem__) + last
        assert got == (order[-limit:] if keep == "last" else order[:limit])


def test_reducers_see_the_nodes_that_the_cut_drops():
    batch = to_graphs(ak.Array({"e": [[1.0, 3.0]]}), {"x": "e / sum(e)", "cut": "e > 2"})
    assert batch.x.tolist() == [0.75]


def test_random_keep_is_fair_ordered_and_decided_by_seed_epoch_and_entry():
    events = ak.Array({"n": [list(range(10))] * 400})

    def module(**more):
        nodes = {"x": "n", "limit": 3, "keep": "random"}
        return EventDataModule(train=events, val=events, nodes=nodes, **more)

    def kept(*loaders):
        return {int(g.entry): g.x.tolist() for each in loaders for b in each for g in b.to_data_list()}

    data = module()
    first, second = kept(data.train_dataloader()), kept(data.train_dataloader())
    assert all(len(set(nodes)) == 3 and nodes == sorted(nodes) for nodes in first.values())
    assert all(90 < count < 150 for count in Counter(n for nodes in first.values() for n in nodes).values())
    assert first != second
    assert first != kept(module(seed=1).train_dataloader())
    assert first == kept(*(as_rank(module(batch_size=20), r, 2).train_dataloader() for r in range(2)))
    assert kept(data.val_dataloader()) == kept(data.val_dataloader()) == kept(module(seed=1).val_dataloader())


def test_lists_of_different_lengths_name_the_expression_and_row():
    with pytest.raises(
        DataError, match=r'nodes.x\[1\] "b" in row 1 of .*different lengths, 2 and 1. Those are b and a'
    ):
        to_graphs(ak.Array({"a": [[1], [2]], "b": [[1], [2, 3]]}), {"x": ["a", "b"]})


def test_a_hit_table_is_told_how_to_group():
    with pytest.raises(DataError, match="group_by"):
        to_graphs(ak.Array({"t": [1.0, 2.0]}), {"x": ["t"]})


def test_a_node_expression_under_event_or_cut_is_refused_even_if_all_lists_are_as_long():
    events = ak.Array({"a": [[1, 2], [3, 4]]})
    for arguments in ({"event": {"y": "a"}}, {"cut": "a > 1"}):
        with pytest.raises(DataError, match="a value for each node"):
            to_graphs(events, {"x": "a"}, **arguments)


def test_a_cut_that_is_null_is_false():
    assert to_graphs(ak.Array({"a": [1, None, 0]}), cut="not a > 0")["entry"].tolist() == [2]


def test_two_collections_choose_their_random_nodes_independently():
    events = ak.Array({"a": ak.from_regular(np.tile(np.arange(30), (50, 1)))})
    batch = to_graphs(events, {name: {"x": "a", "limit": 4, "keep": "random"} for name in ("one", "two")})
    first, second = (batch[name].x.view(50, 4) for name in ("one", "two"))
    assert not (first == second).all(1).any()
