"""Absurd sizes and unusual machines."""

import os
import subprocess
import sys

import awkward as ak
import pytest
import torch

from jaggraph import EventDataModule, knn_graph, periodic_graph
from jaggraph._batch.view import each_tensor

EVENTS = ak.Array({"z": [[0.0, 1.0, 3.0], [2.0]] * 200})
FIXED = {"node_budget": 2000, "fixed_shapes": True}


@pytest.mark.parametrize(
    "settings",
    [
        {"pad": {"length": 10**9}},
        {"pad": {"multiple": 10**9}},
        {"pad": {}, "edges": {"k": 10**9}},
        {"pad": {"length": 10**6}, "edges": {"k": 10**6}},
        FIXED | {"node_budget": 10**9},
        FIXED | {"edges": {"k": 10**9}},
    ],
    ids=str,
)
def test_a_size_that_nothing_could_hold_is_refused_with_the_limit(settings):
    with pytest.raises(ValueError, match=r"the limit is (this machine's )?\d"):
        EventDataModule(test=EVENTS, nodes={"pos": ["z"]}, **settings).preview("test")


def test_a_huge_bound_that_nothing_is_padded_to_is_no_bound():
    data = EventDataModule(train=EVENTS, nodes={"pos": ["z"]}, edges={"k": 10**9}, node_budget=10**9)
    assert data.preview().edge_index.shape == (2, 6 * 200)


def test_numba_s_interpreter_is_refused_by_name():
    code = "import awkward, jaggraph; jaggraph.to_graphs(awkward.Array({'z': [[1.0]]}), {'x': ['z', 'z']})"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert run.stderr.splitlines()[-1].startswith("ValueError: NUMBA_DISABLE_JIT is set")


def jitter(batch, generator):
    batch["pos"] += torch.rand(batch["pos"].shape, generator=generator)
    return batch


@pytest.mark.parametrize(
    "settings",
    [
        FIXED | {"edges": {"k": 2, "attr": ["distance"], "undirected": True}},
        {"pad": {}, "edges": {"k": 2, "attr": ["source(z)"]}, "augment": jitter},
        {"edges": {"radius": 2, "cut": "source(z) > 0"}, "cache": "cache"},
    ],
    ids=["fixed", "dense", "cached"],
)
def test_batches_are_made_on_the_cpu_whatever_the_default_device(settings, tmp_path, monkeypatch):
    def tensors():
        found = []
        data = EventDataModule(train=EVENTS, nodes={"pos": ["z"]}, num_workers=0, **settings)
        for batch in data.train_dataloader():
            each_tensor(batch, lambda tensor: found.append(tensor) or tensor)
        points = torch.from_numpy(EVENTS.z[:1].to_numpy().repeat(3, axis=0))
        return [*found, knn_graph(points, 1), *periodic_graph(points, 1.0, [[2, 0, 0], [0, 2, 0], [0, 0, 2]])]

    monkeypatch.chdir(tmp_path)
    expected = tensors()
    with torch.device("meta"):
        found = tensors()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
