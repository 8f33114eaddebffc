"""Every kind of table in memory gives the batches that the same events give from a Parquet file."""

import pickle
from itertools import islice

import ase
import awkward as ak
import datasets
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from ase.calculators.singlepoint import SinglePointCalculator
from lightning.pytorch import LightningModule, Trainer
from torch_geometric.data import Batch, Data, HeteroData

from jaggraph import DataError, EventDataModule, Join, PredictionWriter, Source, to_graphs, to_padded
from tests.reference import SCHEMA, as_rank, assert_same, entries, random_events, write_events

EVENTS = random_events(np.random.default_rng(0), 2500)  # more than two row groups in memory
ARROW = pa.Table.from_pylist(EVENTS, SCHEMA)
SETTINGS = {
    "nodes": {"x": ["e", "kind"], "pos": ["u", "v"]},
    "event": {"y": "label", "id": "id"},
    "edges": {"k": 2},
    "cut": "mass > 3",
}


def as_arrays(convert):
    """A column of numbers is one array, and a column of lists has an array for each event."""
    columns = {}
    for name, values in ARROW.to_pydict().items():
        is_list = isinstance(values[0], list)
        columns[name] = [convert(np.array(each)) for each in values] if is_list else convert(np.array(values))
    return columns


def shuffled_dataset():
    """Its rows are stored in another order and among others, and it has a selection that gives `EVENTS`."""
    order = np.random.default_rng(1).permutation(len(EVENTS))
    stored = pa.concat_tables([ARROW[:100], ARROW.take(order)])
    return datasets.Dataset(stored).select(100 + order.argsort())


TABLES = {
    "pyarrow": lambda: pa.concat_tables([ARROW[:7], ARROW[7:1500], ARROW[1500:]]),
    "record batch": lambda: ARROW.to_batches()[0],
    "stream": lambda: ARROW.to_reader(300),
    "pandas": ARROW.to_pandas,
    "pandas of lists": lambda: pd.DataFrame(EVENTS).set_index("id"),
    "pandas of Arrow": lambda: ARROW.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda: pl.from_arrow(ARROW),
    "duckdb": lambda: duckdb.connect().from_arrow(ARROW),
    "dict of lists": ARROW.to_pydict,
    "dict of NumPy": lambda: as_arrays(np.asarray),
    "dict of torch": lambda: as_arrays(torch.from_numpy),
    "dict of awkward": lambda: {name: ak.from_arrow(ARROW[name]) for name in ARROW.schema.names},
    "dict of series": lambda: pl.from_arrow(ARROW).to_dict(),
    "records": lambda: EVENTS,
    "Hugging Face": lambda: datasets.Dataset(ARROW).with_format("torch"),
    "Hugging Face with a selection": shuffled_dataset,
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    file = write_events(tmp_path_factory.mktemp("tables") / "a.parquet", EVENTS)
    return EventDataModule(test=file, batch_size=len(EVENTS), **SETTINGS).preview("test")


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_a_table_gives_what_its_file_gives(make, expected):
    data = EventDataModule(test=make(), batch_size=len(EVENTS), **SETTINGS)
    assert_same(data.preview("test"), expected)
    assert_same(pickle.loads(pickle.dumps(data)).preview("test"), expected)
    assert_same(data.to_batch(make()), expected)
    assert_same(to_graphs(make(), **SETTINGS), expected)
    assert_same(to_padded(make(), **SETTINGS), to_padded(ak.from_arrow(ARROW), **SETTINGS))
    assert data.hparams["test"] == []
    assert "a table of 2500 events" in repr(data)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["pandas", "Hugging Face with a selection"])
def test_the_guarantees_hold(name, workers, forked):
    def module(rank):
        settings = SETTINGS | {"val": 0.2, "batch_size": 50, "shuffle_buffer": 400, "num_workers": workers}
        return as_rank(EventDataModule(TABLES[name](), **settings), rank, 3)

    passing = {event["id"] for event in EVENTS if event["mass"] > 3}
    trained = []
    validated = []
    for rank in range(3):
        first = module(rank).train_dataloader()
        batches = list(islice(first, 4))
        second = module(rank).train_dataloader()
        second.load_state_dict(first.state_dict())
        batches += second
        assert len(batches) == len(first) == len(first.dataset) // 150
        assert entries(batches) == entries(module(rank).train_dataloader())
        assert all(torch.equal(batch.id, batch.entry) for batch in batches)
        trained += torch.cat([batch.id for batch in batches]).tolist()
        validated += torch.cat([batch.id for batch in module(rank).val_dataloader()]).tolist()
    assert len({*trained, *validated}) == len(trained) + len(validated)
    assert len(validated) + len(first.dataset) == len(passing)
    assert {*trained, *validated} <= passing


def test_tables_as_named_groups_in_a_list_and_in_a_source():
    frame = pd.DataFrame({"event": [1, 1, 2], "e": [1.0, 2.0, 3.0]})
    labels = {"event": np.array([2, 1]), "y": np.array([20, 10])}
    source = Source(frame, group_by="event", join={"truth": Join(labels, key="event")})
    as_dict = {"files": {name: frame[name].to_numpy() for name in frame}, "group_by": "event"}
    batch = EventDataModule(test=source, nodes=["e"], event={"y": "truth.y"}).preview("test")
    assert (batch.ptr.tolist(), batch.y.tolist()) == ([0, 2, 3], [10, 20])
    assert EventDataModule(test=as_dict, nodes=["e"]).preview("test").ptr.tolist() == [0, 2, 3]

    groups = {"a": frame, "b": [pl.from_pandas(frame), ak.Array({"e": [4.0]})], "c": {"e": [5.0]}}
    batch = EventDataModule(test=groups, event={"e": "e", "y": "group()"}).preview("test")
    assert (batch["e"].tolist(), batch["y"].tolist()) == ([1, 2, 3, 1, 2, 3, 4, 5], [0, 0, 0, 1, 1, 1, 1, 2])


def test_cuts_that_are_to_part_one_frame_are_checked():
    frame = pd.DataFrame({"id": range(10)})
    data = EventDataModule(frame, val=frame, event={"id": "id"}, cut={"train": "id < 6", "val": "id > 4"})
    with pytest.raises(DataError, match="share 1 event"):
        len(data.val_dataloader())


def test_arrays_of_several_axes_keep_them():
    padded = np.arange(24, dtype=">f4").reshape(2, 4, 3)[:, ::2]
    fields = np.array([[(1, 2.0)], [(3, 4.0)]], [("n", "i2"), ("e", "f4")])
    masked = np.ma.array([1.0, 2.0], mask=[False, True])
    batch = to_graphs(
        {"p": padded, "f": fields, "m": masked}, {"x": "p"}, event={"n": "f.n[0]", "m": "fill(m, -1)"}
    )
    assert batch.x.tolist() == padded.reshape(4, 3).tolist()
    assert (batch.n.tolist(), batch.m.tolist()) == ([1, 3], [1, -1])
    assert to_graphs(fields[:, 0], event={"e": "e"})["e"].tolist() == [2, 4]


def test_a_frame_may_have_matrices_gaps_categories_and_columns_that_are_of_no_use():
    frame = pd.DataFrame(
        {
            "pos": [np.ones((2, 3)), None, np.array([]), np.zeros((1, 3))],
            "kind": pd.Categorical(["b", "a", "b", "b"]),
            "junk": [object(), 1, "a", None],
            7: pd.array([1, None, 3, 4], "Int64"),
        }
    )
    event = {"kind": 'code(kind, ["a", "b"])', "seven": 'fill(col("7"), 0)'}
    batch = EventDataModule(test=frame, nodes={"pos": "pos"}, event=event).preview("test")
    assert (batch.ptr.tolist(), batch.pos.sum(1).tolist()) == ([0, 2, 2, 2, 3], [3, 3, 0])
    assert (batch.kind.tolist(), batch.seven.tolist()) == ([1, 0, 1, 1], [1, 0, 3, 4])
    for use in (
        EventDataModule(frame, event={"a": "junk"}).preview,
        lambda: to_graphs(frame, event={"a": "junk"}),
    ):
        with pytest.raises(DataError, match=r'"junk".*not of one plain type'):
            use()


def test_a_list_of_graphs_comes_back_as_it_was():
    graphs = [
        Data(
            x=torch.rand(n, 4),
            edge_index=torch.randint(max(n, 1), (2, e)),
            edge_attr=torch.rand(e, 2),
            y=torch.tensor([n]),
        )
        for n, e in [(3, 5), (0, 0), (2, 2), (4, 0)]
    ]
    edges = {"index": "edge_index", "attr": "edge_attr"}
    batch = EventDataModule(test=graphs, nodes={"x": "x"}, edges=edges, event={"y": "y[0]"}).preview("test")
    del batch.entry
    assert_same(batch.to_dict(), Batch.from_data_list(graphs).to_dict())


def test_atoms_have_the_columns_of_their_xyz_file(tmp_path):
    structures = [
        ase.Atoms("H2O", np.eye(3), cell=[3, 4, 5], pbc=True),
        ase.Atoms("Cu", cell=[2, 2, 2], pbc=True),
    ]
    for number, atoms in enumerate(structures):
        atoms.info["source"] = number
        atoms.calc = SinglePointCalculator(atoms, energy=-1.5 * number, forces=atoms.positions + 1)
    ase.io.write(tmp_path / "a.xyz", structures)
    settings = {
        "nodes": {"pos": "positions", "extra": {"z": "numbers", "f": "forces"}},
        "event": {"energy": "energy", "source": "source"},
        "edges": {"radius": 3, "cell": "cell"},
    }
    expected = EventDataModule(test=tmp_path / "a.xyz", **settings).preview("test")
    assert_same(to_graphs(structures, **settings), expected)


def test_predictions_are_written_with_a_tables_columns(tmp_path):
    class Model(LightningModule):
        def predict_step(self, batch):
            return batch.y

    data = EventDataModule(predict=shuffled_dataset(), **SETTINGS)
    writer = PredictionWriter(tmp_path / "a.parquet", columns=["id", "e"])
    Trainer(callbacks=[writer], logger=False, enable_progress_bar=False).predict(Model(), data)
    table = pq.read_table(tmp_path / "a.parquet").to_pydict()
    assert table["e"] == [event["e"] for event in EVENTS]
    assert table["prediction"] == [event["label"] if event["mass"] > 3 else None for event in EVENTS]


def test_a_table_with_no_rows_gives_an_empty_batch():
    assert to_graphs(ARROW[:0], **SETTINGS).num_graphs == 0
    assert len(EventDataModule(predict=ARROW[:0], **SETTINGS).predict_dataloader()) == 0


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"a": np.ones(3), "b": np.ones(2)}, '"b" has 2 values, but "a" has 3'),
        ({"a": np.ones(3), "b": 1.5}, '"b" is a single float'),
        ({"a": np.ones(3, complex)}, "no column that can be read"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), 'several columns named "a"'),
        (pd.Series([1, 2]), "no table of columns"),
        (pl.LazyFrame({"a": [1]}), r"frame.collect\(\)"),
        (np.ones((3, 2)), r'as in \{"x": array\}'),
        ([{"a": 1}, 3], "also a int"),
        ([HeteroData()], "Pass a dict"),
        (datasets.DatasetDict(train=datasets.Dataset(ARROW)), "Pass one of its splits"),
        (datasets.Dataset(ARROW).with_transform(dict), "a transform of its own"),
        (datasets.Dataset(ARROW[:3]).to_iterable_dataset(), "Its length is unknown"),
        (iter([]), "gives no files"),
    ],
)
def test_a_table_that_cannot_work_is_refused_in_the_constructor(table, message):
    with pytest.raises(ValueError, match=message):
        EventDataModule(table, event={"a": "a"})
