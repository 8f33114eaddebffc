"""What users of PyG and awkward try first. Each works, or gets an error whose hint works at the next try."""

import re

import ase
import awkward as ak
import datasets
import lightning.pytorch
import numpy as np
import pandas as pd
import polars as pl
import pytest
import pytorch_lightning
import torch
import torch_geometric.transforms as T
from matplotlib.figure import Figure
from torch_geometric.data import Data, InMemoryDataset

from jaggraph import EventDataModule, knn_graph, plot, radius_graph, to_graphs
from tests.reference import assert_same

RNG = np.random.default_rng(0)
COUNTS = RNG.integers(3, 7, 20)
FLAT = {"e": RNG.uniform(1, 2, COUNTS.sum()), "pos": RNG.normal(size=(COUNTS.sum(), 3))}
FLAT["pose"] = RNG.normal(size=(COUNTS.sum(), 4, 2))
LISTS = {name: ak.unflatten(values, COUNTS) for name, values in FLAT.items()}
MOMENTA = ak.zip({"px": LISTS["pos"][..., 0], "py": LISTS["pos"][..., 1]})
EVENTS = ak.Array(LISTS | {"p": MOMENTA, "label": np.arange(20) % 2}).to_list()  # No list has a fixed size.
NODES = {"x": ["e"], "pos": "pos"}
QUIET = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
}


@pytest.fixture
def folder(tmp_path):
    for number in range(2):
        ak.to_parquet(ak.Array(EVENTS[10 * number : 10 * number + 10]), tmp_path / f"{number}.parquet")
    return tmp_path


def module(folder, **arguments):
    return EventDataModule(**{"train": folder, "nodes": NODES, "event": {"y": "label"}} | arguments)


def x(text):
    return {"nodes": {"x": text}}


def y(text):
    return {"event": {"y": text}}


def as_dataset():
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate([Data(e=torch.ones(2), label=1) for _ in range(2)])
    return dataset


WORKS = [
    {"augment": T.RandomRotate(9)},
    {"augment": lambda batch: batch},
    {"graph_transform": T.Compose([T.NormalizeScale(), T.Cartesian(), T.VirtualNode()]), "edges": {"k": 2}},
    {"drop_last": True, "batch_size": 3},
    {"transform": lambda events: ak.with_field(events, events.e * 2, "twice"), **x("twice")},
    {"transform": lambda events: {"n": ak.num(events.e)}, **y("n")},
    {"transform": lambda events: {"n": events.p.px}, "columns": "p*", **x("n")},
    {"train": pd.DataFrame(EVENTS)},
    {"train": pl.DataFrame(EVENTS)},
    {"train": datasets.Dataset.from_list(EVENTS)},
    {"train": [Data(e=torch.ones(2), pos=torch.ones(2, 3), label=1)]},
    {"train": [ase.Atoms("H2", info={"label": 1})], **x("numbers")},
    x("pos - mean(pos, axis=0)"),
    x("cumsum(e)"),
    y("len(e)"),
]


@pytest.mark.parametrize("arguments", WORKS)
def test_it_works(folder, arguments):
    assert module(folder, **arguments).preview().num_graphs > 0


# Each first try, the hint that its error must have, and the next try, which does as the hint says
HINTED = [
    (
        {"transform": T.Compose([T.Center()])},
        "Pass it as graph_transform",
        {"graph_transform": T.Compose([T.Center()])},
    ),
    (
        {"edges": T.Distance()},
        "Pass it as graph_transform",
        {"edges": {"k": 2}, "graph_transform": T.Distance()},
    ),
    ({"pre_transform": T.Center()}, "Use graph_transform", {"graph_transform": T.Center()}),
    ({"collate_fn": list}, "Use batch_transform", {"batch_transform": lambda batch: batch}),
    ({"shuffle": True}, "Leave it out", {}),
    ({"shuffle": False}, "set shuffle_buffer=0", {"shuffle_buffer": 0}),
    ({"batchsize": 3}, 'Did you mean "batch_size"', {"batch_size": 3}),
    (
        x([lambda events: events.e]),
        'transform=lambda events: {"name": ...}',
        {"transform": lambda events: {"name": events.e}, **x(["name"])},
    ),
    (
        {"cut": lambda events: events.label > 0},
        'transform=lambda events: {"name": ...}',
        {"transform": lambda events: {"name": events.label > 0}, "cut": "name"},
    ),
    (y(lambda events: events.label), 'An expression is text, such as "log(pt)"', y("label")),
    (
        x("p.pt"),
        'define={"p.pt": "hypot(p.px, p.py)"}',
        {"define": {"p.pt": "hypot(p.px, p.py)"}, **x("p.pt")},
    ),
    ({"train": as_dataset(), **x("e")}, "Pass list(dataset)", {"train": list(as_dataset()), **x("e")}),
    (y("sum(e, axis=1)"), "leave the axis out", y("sum(e)")),
    ({"cut": "max(abs(pos)) < 5"}, "give that reducer axis=None", {"cut": "max(abs(pos), axis=None) < 5"}),
    (x("pose - pose[:, :1]"), "for pose[:, :1], write pose[:, 0, None]", x("pose - pose[:, 0, None]")),
    (y("ak.num(e)"), "Write len(e)", y("len(e)")),
    (y("ak.sum(e, axis=1)"), "Write sum(e).", y("sum(e)")),
    (x("pos @ pos[0]"), "sum(pos * pos[0][None], axis=-1)", x("sum(pos * pos[0][None], axis=-1)")),
    (
        x("pos @ pos[:3]"),
        "sum(pos[..., None] * pos[:3][None], axis=-2)",
        x("sum(pos[..., None] * pos[:3][None], axis=-2)"),
    ),
    (
        {"nodes": NODES | {"y": "e"}, "event": None},
        '{"extra": {"y": ...}}',
        {"nodes": NODES | {"extra": {"y": "e"}}, "event": None},
    ),
    ({"nodes": {"jet": ["e"]}}, '{"jet": {"x": ...}}', {"nodes": {"jet": {"x": ["e"]}}}),
    ({"edges": {"r": 1}}, 'Did you mean "radius"?', {"edges": {"radius": 1}}),
    ({"val": 200}, "as in val=0.1. For a number of events, divide it", {"val": 2 / 20}),
    (
        {"nodes": {"jet": NODES, "mu": NODES}, "edges": {("jet", "to", "mu"): {"k": 1}}},
        '{"to": {"source": "jet", "target": "mu", ...}}',
        {"nodes": {"jet": NODES, "mu": NODES}, "edges": {"to": {"source": "jet", "target": "mu", "k": 1}}},
    ),
    ({"nodes": None, "event": None}, 'as in nodes=["e"], event={"y": "label"}', {"nodes": ["e"]}),
]


@pytest.mark.parametrize(("first", "hint", "then"), HINTED, ids=[hint for _, hint, _ in HINTED])
def test_the_hint_works_at_the_next_try(folder, first, hint, then):
    with pytest.raises((ValueError, TypeError), match=re.escape(hint)) as caught:
        module(folder, **first).preview()
    assert "jaggraph" in str(caught.traceback[-1].path)  # It is our own message, and not a library's.
    assert module(folder, **then).preview().num_graphs > 0


def test_the_hints_for_arithmetic_give_numpys_values():
    events = ak.Array(EVENTS[:1])
    pos, pose = (np.array(EVENTS[0][name]) for name in ("pos", "pose"))
    for text, expected in [
        ("pose - pose[:, 0, None]", pose - pose[:, :1]),
        ("sum(pos * pos[0][None], axis=-1)", pos @ pos[0]),
        ("sum(pos[..., None] * pos[:3][None], axis=-2)", pos @ pos[:3]),
    ]:
        np.testing.assert_allclose(to_graphs(events, {"x": f"float64({text})"}).x, expected)
    assert_same(
        to_graphs({"pose": pose[None]}, {"x": "pose - pose[:, :1]"}).x,
        torch.tensor(pose - pose[:, :1]).float(),
    )


def test_a_loader_is_like_one_of_a_data_set(folder):
    data = module(folder, train=folder.glob("*.parquet"), edges={"k": 2})
    loader = data.train_dataloader()
    assert (len(loader.dataset), loader.batch_size, loader.dataset[11].num_nodes) == (20, 128, COUNTS[11])
    assert data.preview(5).num_graphs == 5
    with pytest.raises(ValueError, match=r"Loop over its train_dataloader\(\)"):
        next(iter(data))


@pytest.mark.parametrize("settings", [{}, {"pad": True}, {"nodes": {"a": NODES, "b": NODES}}])
def test_a_single_event_can_be_drawn(folder, settings):
    data = module(folder, edges={"k": 2}, **settings)
    assert isinstance(plot.event(data.train_dataloader().dataset[0]), Figure)
    if "pad" not in settings:
        assert isinstance(plot.event(data.preview()[0]), Figure)


def test_flow():
    pos = torch.rand(9, 2)
    assert_same(knn_graph(pos, 2, flow="source_to_target"), knn_graph(pos, 2))
    assert_same(knn_graph(pos, 2, None, False, "target_to_source"), knn_graph(pos, 2).flip(0))
    assert_same(radius_graph(pos, 0.5, flow="target_to_source"), radius_graph(pos, 0.5).flip(0))
    with pytest.raises(ValueError, match="flow must be"):
        knn_graph(pos, 2, flow="up")


def test_an_empty_start_shows_the_columns(folder):
    data = EventDataModule(train=folder)
    assert "  pose: var * var * var * double\n  p.px: var * double" in repr(data)
    with pytest.warns(UserWarning, match="label: int64"):
        data.train_dataloader()
    assert next(data.events()).fields == ["entry", "e", "pos", "pose", "p", "label"]
    assert "The columns are not known" in repr(EventDataModule(folder / "absent"))


@pytest.mark.parametrize("by_name", [False, True])
def test_the_other_copy_of_lightning_is_told_what_to_import(folder, by_name):
    def fit(library):
        class Model(library.LightningModule):
            def __init__(self):
                super().__init__()
                self.linear = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                return self.linear(batch.x).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer = library.Trainer(max_steps=1, **QUIET)
        trainer.fit(Model(), datamodule=module(folder)) if by_name else trainer.fit(Model(), module(folder))
        return trainer.global_step

    with pytest.raises(ValueError, match=r"import lightning\.pytorch as pl"):
        fit(pytorch_lightning)
    assert fit(lightning.pytorch) == 1
