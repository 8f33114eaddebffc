"""The loader's worker processes: when there are any, what crosses over from them, and how they end."""

import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
import zipfile
from collections import namedtuple
from contextlib import suppress
from itertools import chain
from pathlib import Path

import awkward as ak
import fsspec
import numpy as np
import psutil
import pytest
import torch

from jaggraph import DataError, EventDataModule
from jaggraph._loader import epoch, forking
from tests.formats.formats import serving
from tests.reference import assert_same, entries, random_events, sized_module, write_events, write_sized

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks"),
    pytest.mark.usefixtures("forked"),
]


@pytest.fixture
def files(tmp_path):
    return [write_sized(tmp_path / f"{n}.parquet", [3] * 300, 50, 300 * n) for n in range(3)]


def note_builder(batch, _):
    batch.builder = torch.full((batch.num_graphs,), os.getpid())
    return batch


def note_reader(events):
    return ak.with_field(events, np.full(len(events), os.getpid()), "reader")


def module(files, **more):
    settings = {"train": files, "batch_size": 10, "shuffle_buffer": 60, "num_workers": 2}
    settings |= {"augment": note_builder, "transform": note_reader, "event": {"reader": "reader"}}
    return sized_module(**settings | {"columns": ["id"]} | more)


def processes(data):
    """Those that read the events of an epoch, and those that built its batches."""
    batches = list(data.train_dataloader())
    assert sorted(chain(*entries(batches))) == list(range(900))
    return [{pid for batch in batches for pid in batch[name].tolist()} for name in ("reader", "builder")]


def workers():
    return [child for child in multiprocessing.active_children() if child.name.startswith("jaggraph")]


def run(program, *arguments):
    return subprocess.Popen(
        [sys.executable, "-c", program, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_several_processes_read_and_build_and_end_with_the_epoch(files):
    before = workers()
    readers, builders = processes(module(files))
    assert len(readers) == len(builders) == 2 and len(readers | builders | {os.getpid()}) == 5
    for _ in module(files).train_dataloader():
        assert len(workers()) == len(before) + 4
        break
    assert workers() == before


@pytest.mark.parametrize("cores", [1, 2])
def test_by_default_there_are_processes_unless_there_is_one_core(files, cores, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    readers, builders = processes(module(files, num_workers=None))
    assert (os.getpid() in readers | builders) == (cores == 1)


def refuse(*_):
    raise PermissionError("not here")


@pytest.mark.parametrize("why", ["chosen", "macOS", "daemon", "no fork", "no shared memory", "our threads"])
def test_where_forking_is_not_safe_or_not_allowed_threads_do_the_work(files, why, monkeypatch, request):
    if why == "chosen":
        monkeypatch.setenv("JAGGRAPH_WORKERS", "threads")
    elif why == "macOS":
        monkeypatch.setattr(forking, "sys", namedtuple("Sys", "platform")("darwin"))
    elif why == "daemon":
        monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    elif why == "no fork":
        monkeypatch.setattr(os, "fork", refuse)
    elif why == "no shared memory":
        monkeypatch.setattr(os, "ftruncate", refuse)
    else:
        done = threading.Event()
        thread = threading.Thread(target=done.wait, name="jaggraph-scan")
        thread.start()
        request.addfinalizer(lambda: (done.set(), thread.join()))
    assert processes(module(files)) == [{os.getpid()}] * 2


def test_an_unknown_kind_of_worker_is_an_error(files, monkeypatch):
    monkeypatch.setenv("JAGGRAPH_WORKERS", "thread")
    with pytest.raises(ValueError, match='"processes" or "threads", not "thread"'):
        processes(module(files))


def test_only_file_systems_that_survive_a_fork_are_read_in_processes(files, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(write_sized(tmp_path / "all.parquet", [3] * 900, 50), "0.parquet")
    fsspec.filesystem("memory").put_file(str(tmp_path / "all.parquet"), f"/{tmp_path.name}.parquet")
    assert os.getpid() not in processes(module(f"memory://{tmp_path.name}.parquet"))[0]
    assert processes(module(f"zip://0.parquet::{tmp_path}/a.zip"))[0] == {os.getpid()}


@pytest.mark.parametrize("seed", range(16))
def test_batches_are_the_same_for_any_number_and_kind_of_workers(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    events = random_events(rng, 400)
    groups = {str(n): write_events(tmp_path / f"{n}.parquet", events[n::3], 9 + 50 * n) for n in range(3)}
    choices = [
        [
            {"batch_size": 7},
            {"node_budget": 50},
            {"batch_size": 7, "reweight": {"by": "label", "sample": True}},
        ],
        [{}, {"pad": {}}, {"edges": {"k": 2}}],
        [{}, {"cut": "mass > 20"}, {"val": 0.3}],
        [{}, {"epoch_size": 150}, {"mix": {"0": 1, "1": 3, "2": 1}}],
        [{"shuffle_buffer": 45}, {"shuffle_buffer": 0}, {"shuffle_buffer": 150, "cache": tmp_path / "cache"}],
    ]
    settings = {"train": groups, "nodes": {"x": ["e"], "pos": ["u", "v"], "cut": "kind > 0"}}
    for options in choices:
        settings |= options[rng.integers(len(options))]

    def two_epochs(kind, count):
        monkeypatch.setenv("JAGGRAPH_WORKERS", kind)
        loader = EventDataModule(**settings, num_workers=count).train_dataloader()
        return [*loader, *loader]

    expected = two_epochs("threads", 0)
    for kind, count in (("threads", 2), ("processes", 1), ("processes", 3)):
        for found, wanted in zip(two_epochs(kind, count), expected, strict=True):
            assert_same(found, wanted)


@pytest.mark.parametrize("idle_share", [0, 2])
def test_plain_batches_are_the_same_whether_a_builder_or_the_idle_caller_makes_them(
    files, idle_share, monkeypatch
):
    monkeypatch.setattr(epoch, "_IDLE_SHARE", idle_share)
    earlier = module(files, augment=None, num_workers=0).train_dataloader()
    earlier.load_state_dict(earlier.state_dict() | {"batch": 7})
    found = []
    for count in (0, 2):
        # With another batch size, the rest of the epoch has batches that span two windows.
        loader = module(files, augment=None, num_workers=count, batch_size=13).train_dataloader()
        loader.load_state_dict(earlier.state_dict())
        found.append(entries(loader))
    assert found[0] == found[1] and len(set(chain(*found[0]))) == 830


def test_whatever_augment_returns_crosses_over(files):
    Pair = namedtuple("Pair", "batch more")

    def augment(batch, _):
        batch.names = ["a"] * batch.num_graphs
        more = {"half": batch.x.bfloat16(), "strided": batch.x.expand(-1, 3).T, "none": batch.x[:0]}
        return Pair(batch, more | {"one": batch.x.sum(), "sparse": batch.x.to_sparse()})

    ours, inline = (list(module(files, augment=augment, num_workers=n).train_dataloader()) for n in (2, 0))
    for found, wanted in zip(ours, inline, strict=True):
        assert type(found) is Pair and found.batch.names == wanted.batch.names
        assert_same(found.more, wanted.more)
        assert_same(found.batch[3].x, wanted.batch[3].x)


def test_a_tensor_that_is_kept_holds_only_its_own_memory(files):
    for batch in module(files).train_dataloader():
        assert batch.entry.untyped_storage().nbytes() == 8 * len(batch.entry)


def test_each_epoch_sees_the_functions_as_they_are_then_and_draws_other_numbers(files):
    strength = [1]

    def augment(batch, _):
        batch.drawn = [strength[0], random.random(), np.random.rand(), torch.rand((), dtype=float).item()]
        return batch

    loader = module(files, augment=augment, epoch_size=200).train_dataloader()
    first = [batch.drawn for batch in loader]
    strength[0] = 2
    strengths, *numbers = zip(*first, *(batch.drawn for batch in loader), strict=True)
    assert strengths == (1,) * 20 + (2,) * 20
    assert [len(set(each)) for each in numbers] == [40] * 3


def test_the_readers_of_a_stream_wait_for_the_next_epoch_until_the_loader_is_dropped(files):
    before = workers()
    data = module(files, epoch_size=200)
    first, second = ({int(batch.reader[0]) for batch in data.train_dataloader()} for _ in range(2))
    assert first == second and len(workers()) == len(before) + 2
    del data
    gc.collect()
    assert workers() == before


class TwoArguments(Exception):
    def __init__(self, what, where):
        super().__init__(f"{what} in {where}")
        self.lock = threading.Lock()


def test_an_error_keeps_its_type_and_message_and_shows_where_it_was_raised(files):
    class Local(KeyError):
        pass

    def failing_augment(*_):
        raise error

    errors = [Local("k"), TwoArguments("a", "b"), OSError(2, "gone", "f"), DataError("bad"), SystemExit(3)]
    for error in [*errors, ValueError(lambda: 0)]:
        with pytest.raises(type(error)) as caught:
            processes(module(files, augment=failing_augment))
        assert (type(caught.value), str(caught.value)) == (type(error), str(error))
        assert "in failing_augment" in str(caught.value.__cause__)


def test_a_result_that_cannot_cross_over_is_an_error_with_a_remedy(files):
    with pytest.raises(TypeError, match=r"pickle.*JAGGRAPH_WORKERS=threads"):
        processes(module(files, augment=lambda batch, _: [batch, threading.Lock()]))


def test_a_warning_reaches_the_training_process(files):
    def augment(batch, generator):
        warnings.warn("mine", FutureWarning, stacklevel=1)
        return note_builder(batch, generator)

    with pytest.warns(FutureWarning, match="mine"):
        processes(module(files, augment=augment))


@pytest.mark.parametrize("name", ["reader", "builder"])
def test_a_worker_that_is_killed_is_an_error(files, name):
    before = workers()
    batches = iter(module(files).train_dataloader())
    pid = int(next(batches)[name][0])
    assert pid != os.getpid()
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match=f"{pid} died: it was killed by SIGKILL"):
        list(batches)
    assert workers() == before


def test_a_signal_that_the_training_process_handles_leaves_the_workers_alone(files):
    previous = signal.signal(signal.SIGUSR1, lambda *_: os._exit(1))
    try:
        batches = iter(module(files).train_dataloader())
        first = next(batches)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    for pid in (first.reader[0], first.builder[0]):
        os.kill(int(pid), signal.SIGUSR1)
    assert len(list(batches)) == 89


# It has no `__main__` guard, and lambdas. One builder is busy, and the other workers wait.
# With `epoch_size`, the readers stay although they have read everything.
UNGUARDED = """
import multiprocessing, sys, time, jaggraph
multiprocessing.set_start_method("forkserver")
slow = lambda batch, _: time.sleep(600) if 899 in batch.entry else batch
data = jaggraph.EventDataModule(train=sys.argv[1:], nodes={"x": "e"}, shuffle_buffer=0, batch_size=300,
    epoch_size=900, augment=slow, num_workers=2)
for batch in data.train_dataloader():
    print(*(child.pid for child in multiprocessing.active_children()), flush=True)
"""


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_no_worker_outlives_a_killed_parent_and_none_uses_dev_shm(files):
    with run(UNGUARDED, *files) as parent:
        try:
            children = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
            paths = [mapping.path for child in children for mapping in child.memory_maps()]
        finally:
            parent.kill()
    assert len(children) == 4
    assert any("memfd:jaggraph" in path for path in paths)
    assert not any(path.startswith("/dev/shm/") and "sem." not in path for path in paths)
    deadline = time.monotonic() + 60
    while any(map(is_running, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, children))


# Each of these would hang or crash in a forked process, once the parent has run it.
POOLS = """
import sys, awkward as ak, numpy as np, torch, jaggraph
def epoch(work):
    def transform(events):
        return ak.with_field(events, np.full(len(events), work()), "z")
    data = jaggraph.EventDataModule(train=sys.argv[1:], event={"z": "z"}, transform=transform, columns=["id"],
        shuffle_buffer=300, num_workers=2)
    print(sum(int(batch["z"].sum()) for batch in data.train_dataloader()))
torch.set_num_threads(2)
epoch(lambda: int(torch.ones(1 << 20).max()))
"""
POLARS = """
import polars
epoch(lambda: polars.DataFrame({"a": np.ones(1 << 16, int)}).lazy().group_by("a").len().collect().height)
"""
NUMBA = """
import numba
parallel = numba.njit(lambda values: (values + 1).max(), parallel=True)
epoch(lambda: int(parallel(np.zeros(1 << 16))))
"""


@pytest.mark.parametrize("library", [POLARS, NUMBA], ids=["polars", "numba"])
def test_a_transform_may_use_libraries_that_have_thread_pools(files, library):
    with run(POOLS + library, *files) as process:
        try:
            printed, errors = process.communicate(timeout=200)
        finally:
            process.kill()
    assert printed.split() == ["900", "900"], errors


def test_processes_read_from_a_web_server_that_their_parent_has_used(tmp_path):
    pytest.importorskip("aiohttp")
    path = Path(write_sized(tmp_path / "a.parquet", [3] * 900, 50))
    with serving(tmp_path) as server:
        readers, _ = processes(module(server.url(path)))
    assert os.getpid() not in readers


def test_a_notebook_has_worker_processes_and_shows_what_they_print(files):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    source = f"""
import os, jaggraph
here = os.getpid()
def augment(batch, _):
    # In one write, since two workers print at the same time.
    print(str(os.getpid() != here) + os.linesep, end="")
    return batch
data = jaggraph.EventDataModule(train={files}, nodes=dict(x="e"), shuffle_buffer=300, batch_size=300,
    num_workers=2, augment=augment)
assert len(list(data.train_dataloader())) == 3
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    nbclient.NotebookClient(notebook, timeout=200, kernel_name="python3").execute()
    outputs = notebook.cells[0].outputs
    assert "".join(each.text for each in outputs if each.get("name") == "stdout").split() == ["True"] * 3
