import gc
import multiprocessing
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref
from itertools import chain, islice

import awkward as ak
import fsspec
import numpy as np
import pytest
import torch

from jaggraph import DataError, EventDataModule
from jaggraph._splits import split
from tests.reference import as_rank, assert_same, edge_index, entries, sized_module, write_sized


@pytest.fixture
def files(tmp_path):
    return [write_sized(tmp_path / f"{n}.parquet", [3] * 300, 50, 300 * n) for n in range(3)]


def busy(folder):
    """Our threads, and the files open under `folder`."""
    links = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
    threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("jaggraph")]
    return threads + [link for link in links if link.startswith(str(folder))]


def small_windows(files, **more):
    return sized_module(train=files, **{"batch_size": 10, "shuffle_buffer": 60, "num_workers": 2} | more)


def test_no_worker_or_file_outlives_a_loop(files, tmp_path):
    loader = small_windows(files).train_dataloader()
    iterator = iter(loader)
    assert not busy(tmp_path)
    assert len(list(islice(iterator, len(loader)))) == 90
    assert not busy(tmp_path)
    for _ in loader:
        assert busy(tmp_path)
        break
    assert not busy(tmp_path)


def test_ctrl_c_while_waiting_leaves_no_worker(files, tmp_path):
    sent = threading.Lock()

    def interrupt(batch, generator):
        if sent.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        return batch

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        list(small_windows(files, augment=interrupt).train_dataloader())
    signal.signal(signal.SIGINT, previous)
    assert not busy(tmp_path)


@pytest.mark.parametrize("pool", ["footers", "scan", "read", "build"])
def test_ctrl_c_while_a_worker_starts_leaves_none(files, tmp_path, monkeypatch, pool):
    start = threading.Thread.start

    def interrupted(thread):
        if not thread.name.startswith(f"jaggraph-{pool}"):
            return start(thread)
        run = thread.run
        thread.run = lambda: (run(), time.sleep(0.2))  # so that it is still there unless waited for
        start(thread)
        raise KeyboardInterrupt

    url = f"memory://{tmp_path.name}/a.parquet"  # Only remote footers are read by workers.
    fsspec.filesystem("memory").put_file(str(files[0]), url)
    knn = {"nodes": {"x": "e", "pos": "e"}, "edges": {"k": 2}}  # Only then are batches built by workers.
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(small_windows(url, cut="id > 0", **knn).train_dataloader())
    assert not busy(tmp_path)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_workers_error_reaches_the_caller_as_itself(files, tmp_path, workers):
    def failing(events):
        if ak.any(events.id == 640):
            raise ZeroDivisionError("mine")
        return ak.with_field(events, events.id, "z")

    data = small_windows(files, transform=failing, columns=["id"], event={"z": "z"}, num_workers=workers)
    with pytest.raises(ZeroDivisionError, match="mine"):
        list(data.train_dataloader())
    assert not [name for name in busy(tmp_path) if name.startswith("jaggraph")]


def test_a_slow_consumer_holds_a_few_windows_at_most(tmp_path, monkeypatch):
    alive, extract = [], split.prepare_events

    def recording(*args):
        for flat in extract(*args):
            alive.append((weakref.ref(flat.nodes["nodes"].arrays["x"]), len(flat)))
            yield flat

    monkeypatch.setattr(split, "prepare_events", recording)
    path = write_sized(tmp_path / "a.parquet", [1] * 40_000, 50)
    most = 0
    for _ in small_windows(path, shuffle_buffer=3200, batch_size=100).train_dataloader():
        threading.Event().wait(0.002)
        most = max(most, sum(size for flat, size in list(alive) if flat() is not None))
    assert 3200 <= most <= 3 * 3200 + 2 * 32 * 50


@pytest.mark.parametrize("named", [False, True])
def test_five_hundred_files_work_under_a_limit_of_open_files(tmp_path, named):
    paths = [write_sized(tmp_path / f"{n:03}.parquet", [1] * 4, 2, 4 * n) for n in range(500)]
    gc.collect()  # Earlier tests' streams keep their files open until they are collected.
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        data = small_windows(
            {str(n): path for n, path in enumerate(paths)} if named else paths, shuffle_buffer=500
        )
        assert sorted(chain(*entries(data.train_dataloader()))) == list(range(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_process_reads_after_its_parent_has(files, method):
    loader = small_windows(files, epoch_size=200).train_dataloader()
    entries(loader)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(entries, [loader]).get(120) == entries(loader)


def test_augment_is_seeded_by_the_batch_and_comes_before_the_edges(files):
    def jitter(batch, generator):
        batch.pos += torch.randint(9, batch.pos.shape, generator=generator)
        return batch

    def module(workers):
        nodes = {"pos": ["0 * e"]}
        return small_windows(
            files, val=files, nodes=nodes, edges={"k": 1}, augment=jitter, num_workers=workers
        )

    data = module(0)
    first, second = list(data.train_dataloader()), list(data.train_dataloader())
    for ours, theirs in zip(first, module(3).train_dataloader(), strict=True):
        assert_same(ours, theirs)
    assert len({tuple(batch.pos.flatten().tolist()) for batch in first + second}) == 180
    for graph in first[0].to_data_list():
        assert_same(graph.edge_index, edge_index(graph.pos.tolist(), graph.pos.tolist(), k=1))
    assert not data.preview("val").pos.any()


def test_set_epoch_chooses_the_epoch_and_keeps_a_restored_position(files):
    loader = small_windows(files).train_dataloader()
    epochs = [entries(loader) for _ in range(3)]
    loader.sampler.set_epoch(1)
    assert entries(islice(loader, 4)) == epochs[1][:4]
    state = pickle.loads(pickle.dumps(loader.state_dict()))
    loader.load_state_dict(state)
    loader.set_epoch(1)
    assert entries(loader) == epochs[1][4:]
    with pytest.raises(DataError, match="format version 99"):
        loader.load_state_dict(state | {"version": 99})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"seed": 1}, r"seed \(0 -> 1\)"),
        ({"cut": "id > 3"}, r"cut \(None -> id > 3\)"),
        ({"batch_size": None, "node_budget": 50}, r"node_budget \(None -> 50\)"),
    ],
)
def test_a_state_from_other_settings_is_refused_or_starts_a_new_epoch(files, change, reason):
    state = small_windows(files).train_dataloader().state_dict() | {"batch": 50}
    with pytest.raises(DataError, match=f'{reason}.*if_changed="new_epoch"'):
        small_windows(files, **change).train_dataloader().load_state_dict(state)
    loader, fresh = (
        small_windows(files, **change, if_changed="new_epoch").train_dataloader() for _ in range(2)
    )
    loader.load_state_dict(state)
    fresh.set_epoch(1)
    assert entries(loader) == entries(fresh)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stop_iteration_from_augment_is_an_error(files, workers):
    data = small_windows(files, augment=lambda batch, _: next(iter(())), num_workers=workers)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(data.train_dataloader())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_forked_child_cannot_carry_on_with_its_parents_iterator(files, workers, forked):
    def carry_on():
        with pytest.raises(RuntimeError, match="before the process forked"):
            next(iterator)
        assert len(list(loader)) == 90

    loader = small_windows(files, num_workers=workers).train_dataloader()
    iterator = iter(loader)
    first = entries([next(iterator)])
    child = multiprocessing.get_context("fork").Process(target=carry_on, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert sorted(chain(*first, *entries(iterator))) == list(range(900))


def test_an_iterator_that_is_alive_at_exit_prints_nothing(files):
    program = f"""
import os, jaggraph
del os.environ["JAGGRAPH_WORKERS"]
data = jaggraph.EventDataModule(train={files}, nodes=dict(x="e"), shuffle_buffer=60, num_workers=2)
iterator = iter(data.train_dataloader())
next(iterator)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=200, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_a_file_that_changes_under_a_run_is_an_error(files):
    data = small_windows(files)
    data.setup("fit")
    write_sized(files[1], [3] * 299, 50)
    with pytest.raises(DataError, match=r"1.parquet has changed"):
        list(data.train_dataloader())


@pytest.mark.parametrize("later", [2, 4])
def test_a_transform_that_changes_its_mind_is_caught(files, later):
    period = [3]

    def flag(events):
        return ak.with_field(events, events.id % period[0] == 0, "ok")

    data = small_windows(files, transform=flag, columns=["id"], cut="ok")
    data.setup("fit")
    period[0] = later
    with pytest.raises(DataError, match="other events than when it was indexed"):
        list(data.train_dataloader())


def test_an_array_in_memory_streams_like_a_file():
    events = ak.Array({"e": ak.unflatten(np.arange(6000.0), 2)})[::-1]
    batches = list(EventDataModule(train=events, nodes={"x": "e"}, shuffle_buffer=500).train_dataloader())
    assert sorted(chain(*entries(batches))) == list(range(3000))
    assert all((batch.x[::2] == 5998 - 2 * batch.entry).all() for batch in batches)


def test_evening_out_the_ranks_rounds_no_times_that_standardize_would_keep():
    times = ak.unflatten(1.7e9 + 0.01 * np.arange(60), [4] * 15)
    seen = []
    for rank in range(2):
        data = EventDataModule(
            train=ak.Array({"t": times}),
            test=ak.Array({"t": times[:9]}),
            nodes={"x": ["t"], "standardize": True},
            node_budget=12,
        )
        seen += [
            entry for batch in as_rank(data, rank, 2).test_dataloader() for entry in batch.entry.tolist()
        ]
    assert sorted(seen) == list(range(9))
