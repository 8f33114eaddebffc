"""The rows of many files are prepared together, and each still gets its own values and its own errors."""

import awkward as ak
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph import DataError, EventDataModule, to_graphs
from jaggraph._dataset import dataset
from tests.reference import sized_module, write_sized


def test_a_window_of_many_small_files_is_one_chunk(tmp_path):
    paths = [write_sized(tmp_path / f"{n:02}.parquet", [2] * 50, 10, 50 * n) for n in range(40)]
    sizes = []

    def transform(events):
        sizes.append(len(events))
        return ak.with_field(events, events.id - events.entry, "zero")

    settings = {"transform": transform, "columns": ["id"], "event": {"zero": "zero"}, "num_workers": 0}
    loader = sized_module(train=paths, shuffle_buffer=500, batch_size=50, **settings).train_dataloader()
    len(loader)
    sizes.clear()
    assert not any(batch.zero.any() for batch in loader)
    assert len(sizes) == 4 and sum(sizes) == 2000


@pytest.mark.parametrize("in_transform", [False, True])
def test_an_error_in_a_joined_chunk_names_its_own_file(tmp_path, in_transform):
    paths = [write_sized(tmp_path / f"{n}.parquet", [2] * 50, first=50 * n) for n in range(5)]

    def transform(events):
        return events[:1] if ak.any(events.id == 157) else events

    if in_transform:
        data = sized_module(train=paths, transform=transform, columns=["id"])
    else:
        data = sized_module(train=paths, nodes={"x": ["1 / (e - 157)"]})
    with pytest.raises(
        DataError, match=r"from \S*/3.parquet, " if in_transform else r"row 7 of \S*/3.parquet"
    ):
        list(data.train_dataloader())


TYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "f2", "f4"]
NODES = {
    "x": ["a", "b", "a * b * 200", "sum(b)"],
    "extra": {"b": "b", "negated": "-b", "other": "c"},
    "cut": "a != 3",
}


def expected(a, b):
    kept = [(p, q) for p, q in zip(a, b, strict=True) if p != 3]
    return [[p, q, p * q * 200, sum(b)] for p, q in kept], [-q for _, q in kept]


@pytest.mark.parametrize("seed", range(12))
def test_narrow_numbers_are_exact_in_files_of_several_types_and_formats(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(dataset, "CHUNK_BYTES", int(rng.choice([500, 1 << 20])))
    rows = []
    paths = []
    for number in range(6):
        if number % 3 == 0:
            types = [("a", rng.choice(TYPES)), ("b", rng.choice(TYPES[:7])), ("c", "?")]
        table = np.zeros((30, 4), types)
        for name in "abc":
            table[name] = rng.integers(0, 120 if name == "b" else 5, table.shape)
        if seed % 2:
            paths.append(tmp_path / f"{number}.h5")
            with h5py.File(paths[-1], "w", userblock_size=512 * (number % 2)) as file:
                file.create_dataset("t", data=table, chunks=(7, 4) if number == 2 else None)
            counts = np.full(30, 4)
        else:
            paths.append(tmp_path / f"{number}.parquet")
            counts = rng.integers(5, size=30)
            is_real = np.arange(4) < counts[:, None]
            items = pa.StructArray.from_arrays([table[name][is_real] for name in "abc"], list("abc"))
            lists = pa.ListArray.from_arrays(np.append(0, counts.cumsum()).astype("i4"), items)
            pq.write_table(pa.table({"t": lists}), paths[-1], 11)
        rows += [(row["a"][:n].tolist(), row["b"][:n].tolist()) for row, n in zip(table, counts, strict=True)]

    define = {name: f"t.{name}" for name in "abc"}
    data = EventDataModule(train=paths, define=define, nodes=NODES, cut="entry() % 7", shuffle_buffer=70)
    graphs = [graph for batch in data.train_dataloader() for graph in batch.to_data_list()]
    assert sorted(int(graph.entry) for graph in graphs) == [n for n in range(180) if n % 7]
    for graph in graphs:
        assert (graph.x.tolist(), graph.negated.tolist()) == expected(*rows[int(graph.entry)])
        assert graph.b.numpy().dtype == np.int64


def test_lists_with_equally_many_items_are_not_taken_for_equally_long():
    events = ak.Array({"a": [[1.0], [2.0, 3.0]], "b": [[4.0, 5.0], [6.0]]})
    batch = to_graphs(events, {"first": {"x": "a"}, "second": {"x": "b"}})
    assert (batch["first"].ptr.tolist(), batch["second"].ptr.tolist()) == ([0, 1, 3], [0, 2, 3])
    with pytest.raises(DataError, match="different lengths"):
        to_graphs(events, {"x": ["a", "b"]})


def test_a_batch_of_an_array_shares_no_memory_with_it():
    values = np.arange(6, dtype=np.float32)
    labels = np.arange(2)
    events = ak.Array({"a": ak.unflatten(values, [2, 4]), "y": labels})
    to_graphs(events, {"x": "a", "pos": ["a"]}, event={"y": "y"}).apply(lambda tensor: tensor.zero_())
    assert (values.tolist(), labels.tolist()) == ([0, 1, 2, 3, 4, 5], [0, 1])
