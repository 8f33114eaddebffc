"""`loader.dataset` has the split's events in file order."""

import pickle

import numpy as np
import pytest
import torch_geometric.transforms as T
from torch_geometric.loader import DataLoader

from jaggraph import EventDataModule
from tests.reference import as_rank, assert_same, random_events, write_events

NODES = {"x": ["e"], "pos": ["u", "v"]}
SETTINGS = [
    {"nodes": NODES, "edges": {"k": 2}},
    {"nodes": NODES | {"standardize": True}, "cut": "mass > 15", "val": 0.3},
    {
        "nodes": {"a": NODES, "b": NODES | {"limit": 1}},
        "edges": {"k": 1},
        "graph_transform": T.AddSelfLoops(),
    },
    {"nodes": NODES, "pad": {"length": 12}},
    {"explode": "e", "event": {"e": "e"}},
]


@pytest.fixture
def files(tmp_path):
    events = random_events(np.random.default_rng(0), 90)
    return [write_events(tmp_path / f"{n}.parquet", events[45 * n : 45 * n + 45], 20) for n in range(2)]


@pytest.mark.parametrize("settings", SETTINGS)
def test_events_come_in_file_order_by_any_route(files, settings, monkeypatch):
    monkeypatch.setattr("jaggraph._dataset.dataset.CHUNK_BYTES", 600)  # so that a row group has several
    settings = {"event": {"y": "label"}, "batch_size": 1, "num_workers": 0} | settings
    expected = []
    for batch in EventDataModule(files, shuffle_buffer=0, **settings).train_dataloader():
        expected.append(batch[0] if hasattr(batch, "stores") else {name: batch[name][0] for name in batch})

    data = EventDataModule(
        files, augment=lambda batch: 1 / 0, batch_transform=lambda batch: 1 / 0, **settings
    )
    dataset = as_rank(data, 1, 2).train_dataloader().dataset
    assert len(dataset) == len(expected) > 30
    for found, wanted in zip(dataset, expected, strict=True):
        assert_same(found, wanted)
    for number in np.random.default_rng(0).integers(-len(expected), len(expected), 20):
        assert_same(dataset[number], expected[number])
    assert_same(dataset[3:9:2][1], expected[5])
    with pytest.raises(IndexError, match=f"train has {len(expected)} events"):
        dataset[len(expected)]


def test_a_named_group_has_its_own_events(files):
    data = EventDataModule(val={"a": files[0], "b": files[1]}, nodes=NODES, separate_groups=True)
    dataset = data.val_dataloader()["b"].dataset
    assert (len(dataset), int(dataset[0].entry), int(dataset[-1].entry)) == (45, 45, 89)


def test_an_event_may_be_changed_and_the_loader_pickled(files):
    loader = EventDataModule(files, nodes=NODES, cut="count(e) > 0").train_dataloader()
    before = loader.dataset[0].x.clone()
    loader.dataset[0].x.zero_()
    assert_same(pickle.loads(pickle.dumps(loader)).dataset[0].x, before)
    assert_same(loader.dataset[0].x, before)


def test_pygs_loader_takes_it(files):
    data = EventDataModule(test=files, nodes=NODES, edges={"k": 2}, batch_size=32)
    loader = data.test_dataloader()
    for found, expected in zip(DataLoader(loader.dataset, loader.batch_size), loader, strict=True):
        assert_same(found, expected)


def test_preview_of_a_number_gives_the_first_events(files):
    data = EventDataModule(files, nodes=NODES, cut="id % 2 == 1")
    assert data.preview(3).entry.tolist() == [1, 3, 5]
    assert data.preview(500).num_graphs == 45
