"""The guarantees of order, resuming, memory and predictions in every format, local and over HTTP."""

import multiprocessing
import os
import tracemalloc
from itertools import chain, islice

import awkward as ak
import numpy as np
import pyarrow as pa
import pytest

from jaggraph import DataError, PredictionWriter
from jaggraph._dataset import row_groups
from jaggraph._formats.opening import open_dataset
from tests.formats.formats import SUFFIXES, serving, sized, write_as
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.reference import as_rank, entries, sized_module

SIZES = np.random.default_rng(0).integers(0, 6, 150)
PASSING = [n for n in range(len(SIZES)) if n % 7]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture(params=SUFFIXES)
def kind(request, monkeypatch):
    monkeypatch.setattr(row_groups, "GROUP_ROWS", 20)
    monkeypatch.setattr(row_groups, "READ_BYTES", 50)
    return request.param


@pytest.fixture(params=["local", "http"])
def source(request, server):
    """Gives the source for a path."""
    return str if request.param == "local" else server.url


@pytest.fixture
def files(kind, source, tmp_path):
    spans = [(0, 61, 17), (61, 61, 5), (61, 64, 2), (64, 150, 50)]
    return [
        source(write_as(kind, tmp_path / str(n), sized(SIZES[start:stop], start), block))
        for n, (start, stop, block) in enumerate(spans)
    ]


def checked(batches):
    """The entries of each batch, whose values must be those of its rows."""
    batches = list(batches)
    for batch in batches:
        own = batch.entry.numpy()
        assert batch.id.tolist() == own.tolist()
        assert batch.x.flatten().tolist() == own.repeat(SIZES[own]).tolist()
    return entries(batches)


def test_ranks_take_equal_steps_and_share_the_events_exactly(files):
    arguments = {"train": files, "val": files, "cut": "id % 7", "batch_size": 4, "shuffle_buffer": 30}
    modules = [as_rank(sized_module(**arguments, num_workers=rank), rank, 3) for rank in range(3)]
    trained = [checked(data.train_dataloader()) for data in modules]
    seen = sorted(chain.from_iterable(chain(*trained)))
    assert len({len(batches) for batches in trained}) == 1
    assert len(PASSING) - 12 < len(seen) == len(set(seen) & set(PASSING))
    assert [n for data in modules for batch in checked(data.val_dataloader()) for n in batch] == PASSING


def test_an_epoch_gives_each_event_once_and_resumes_where_it_stopped(files):
    def loader(workers):
        return sized_module(
            train=files, node_budget=25, shuffle_buffer=30, num_workers=workers
        ).train_dataloader()

    unbroken, whole, states = loader(2), [], []
    for batch in unbroken:
        whole += checked([batch])
        states.append(unbroken.state_dict())
    assert sorted(chain(*whole)) == list(range(len(SIZES))) != list(chain(*whole))
    for step in (2, len(whole) - 4):
        resumed = loader(0)
        resumed.load_state_dict(states[step])
        assert checked(resumed) == whole[step + 1 :]


def test_predictions_line_up_with_the_rows(files, tmp_path):
    data = sized_module(predict=files, cut="id % 7", batch_size=16)
    writer = PredictionWriter(tmp_path / "scores.parquet", per_node=["node"], columns=["id"])
    quiet_trainer(callbacks=[writer]).predict(Recorder(), data, return_predictions=False)
    assert ak.from_parquet(tmp_path / "scores.parquet").to_list() == [
        {"entry": n, "id": n, "twice": 2 * n if n % 7 else None, "node": [[n]] * size if n % 7 else None}
        for n, size in enumerate(SIZES.tolist())
    ]


def test_memory_does_not_follow_the_size_of_the_file(kind, source, tmp_path, monkeypatch):
    monkeypatch.setattr(row_groups, "READ_BYTES", 1 << 16)
    # One row group, which is the hardest case. Parquet's buffers and pages are about a megabyte each.
    monkeypatch.setattr(row_groups, "GROUP_ROWS", 10**6)
    values = np.tile(np.random.default_rng(0).random(500), (4000, 1))
    path = write_as(kind, tmp_path / "a", {"x": values}, 4000 if kind == "parquet" else 200)
    dataset, peak, before = open_dataset("train", {None: [source(path)]}), 0, pa.total_allocated_bytes()
    assert len(dataset) == 1
    tracemalloc.start()
    try:
        for _ in dataset.read(0, [("x",)], 30):
            peak = max(peak, tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before)
    finally:
        tracemalloc.stop()
    assert 0 < peak < values.nbytes / 2


def test_a_remote_stream_is_fetched_once_to_find_its_batches_and_then_once_in_an_epoch(server, tmp_path):
    path = write_as("stream", tmp_path / "a", {"noise": np.zeros((150, 2000))} | sized(SIZES), 50)
    sent = []
    for _ in range(2):
        before = server.sent
        loader = sized_module(test=server.url(path)).test_dataloader()
        len(loader)
        opened = server.sent
        assert sum(map(len, checked(loader))) == len(SIZES)
        sent.append(np.array([opened - before, server.sent - opened]) / path.stat().st_size)
    assert sent[0] - sent[1] == pytest.approx([1, 0], abs=0.02)
    assert sent[1][1] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("kind", [kind for kind in SUFFIXES if kind != "stream"])
def test_only_the_named_columns_are_fetched(kind, server, tmp_path):
    noise = np.random.default_rng(0).random((150, 2000))
    path = write_as(kind, tmp_path / "a", {"noise": noise} | sized(SIZES), 50)
    before = server.sent
    assert sum(map(len, checked(sized_module(test=server.url(path)).test_dataloader()))) == len(SIZES)
    assert 0 < server.sent - before < 0.1 * path.stat().st_size


def test_a_file_rewritten_while_it_is_read_is_an_error(kind, source, tmp_path):
    path = write_as(kind, tmp_path / "a", {"x": np.arange(40.0)}, 20)
    other = write_as(kind, tmp_path / "b", {"x": np.arange(40.0).reshape(2, 20)[:, ::-1].ravel()}, 20)
    batches = open_dataset("train", {None: [source(path)]}).read(0, [("x",)], 5)
    assert next(batches)["x"].to_pylist() == [0, 1, 2, 3, 4]
    with path.open("r+b") as file:
        file.write(other.read_bytes())
    with pytest.raises(DataError, match=rf"a\.{SUFFIXES[kind]} has changed"):
        # A local file is checked after every batch, and a remote one before the last of the row group.
        list(islice(batches, 1 if source is str else 3))


def test_a_new_mode_or_link_is_no_rewrite(kind, tmp_path):
    path = write_as(kind, tmp_path / "a", {"x": np.arange(9)})
    dataset = open_dataset("train", {None: [str(path)]})
    path.chmod(0o400)
    os.link(path, tmp_path / "link")
    assert next(dataset.read(0, [("x",)], 9))["x"].to_pylist() == list(range(9))


@pytest.mark.parametrize("left", [0, 0.3, 0.9, 0.999])
def test_a_file_that_is_cut_short_is_named_before_training(kind, tmp_path, left):
    path = write_as(kind, tmp_path / "a", sized(SIZES), 50)
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * left)] if left < 0.999 else data[:-8])
    with pytest.raises(DataError, match=rf"a\.{SUFFIXES[kind]} (is cut short|cannot be read: .*truncated)"):
        sized_module(train=path).setup("fit")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_reads_beside_its_parent(kind, tmp_path):
    dataset = open_dataset("train", {None: [str(write_as(kind, tmp_path / "a", sized(SIZES), 10))]})

    def ids():
        return [
            n
            for group in range(len(dataset))
            for b in dataset.read(group, [("id",)], 3)
            for n in b["id"].tolist()
        ]

    begun = dataset.read(0, [("id",)], 3)
    next(begun)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(ids() != list(range(150))))
    child.start()
    assert ids() == list(range(150))
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert next(begun)["id"].to_pylist() == [3, 4, 5]
