"""The cache stays within its size, and deletes nothing that is in use or is not its own."""

import gc
import os
import shutil
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest

from jaggraph._files import store as entry
from jaggraph._files.store import FILE_VERSION
from tests.loader.cache.test_cache import assert_all_same, epochs, reads, stored  # noqa: F401
from tests.reference import sized_module, write_sized

KEY = "0123456789abcdef" * 2
GONE = 2**22 + 1  # above the number of any process


@pytest.fixture(autouse=True)
def _quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "c"


@pytest.fixture
def module(tmp_path, folder):
    """The data module after that many edits of its features."""
    path = write_sized(tmp_path / "a.parquet", np.full(80, 500), 20)
    settings = {"train": path, "cache": folder, "num_workers": 0, "shuffle_buffer": 10}
    return lambda edit, **more: sized_module(nodes={"x": [f"e + {edit}"]}, **settings | more)


@pytest.fixture
def room_for(module, folder, monkeypatch):
    """Sets the cache's size, as a number of data sets, and gives it in bytes."""
    epochs(module(0), 1)
    one = size(folder)
    gc.collect()
    shutil.rmtree(folder)
    return lambda count: monkeypatch.setenv("JAGGRAPH_CACHE_GB", str(count * one / 1e9)) or count * one


@pytest.fixture
def is_cached(reads):  # noqa: F811
    def run(data):
        reads.clear()
        epochs(data, 1)
        return not reads

    return run


def size(folder):
    return sum(path.stat().st_size for path in stored(folder))


def plant(path, days_old=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x" * 100)
    age(path, days_old)
    return path


def age(path, days):
    os.utime(path, (time.time() - days * 24 * 3600,) * 2)


def test_edits_do_not_grow_the_folder_past_its_size(module, folder, room_for):
    limit = room_for(2.5)
    for edit in range(6):
        epochs(module(edit), 1)
        assert size(folder) <= limit
    assert len(list(folder.glob("v*/*"))) == 2


def test_the_settings_that_were_used_longest_ago_go_first(module, room_for, is_cached):
    room_for(2.5)
    for edit in (0, 1, 0, 2):
        epochs(module(edit), 1)
        gc.collect()
    assert [is_cached(module(edit)) for edit in (0, 2, 1)] == [True, True, False]


def test_data_larger_than_the_size_is_cached_whole(module, room_for, is_cached):
    room_for(0.1)
    for first in (True, False):
        data = module(0, val=0.25)
        assert is_cached(SimpleNamespace(train_dataloader=data.val_dataloader)) != first
        assert is_cached(data) != first
        del data
        gc.collect()


@pytest.mark.parametrize("more", [{}, {"transform": lambda events: events, "columns": ["e"]}])
def test_a_running_job_keeps_its_entries(module, room_for, is_cached, more):
    room_for(0)
    running = module(0, **more)
    epochs(running, 1)
    epochs(module(1), 1)
    assert is_cached(running)


def test_a_job_on_another_machine_keeps_them_until_it_has_been_silent_for_a_day(
    module, folder, room_for, monkeypatch
):
    room_for(0)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "elsewhere")
        patch.setattr(os, "getpid", lambda: GONE)
        patch.setattr(psutil, "pid_exists", lambda _: True)
        elsewhere = module(0)
        epochs(elsewhere, 1)
    theirs, (claim,) = stored(folder), folder.glob("*/*/.in-use-*")
    epochs(module(1), 1)
    assert all(path.exists() for path in theirs)
    age(claim, 2)
    epochs(module(2), 1)
    assert not claim.parent.exists()


def test_what_killed_jobs_and_old_versions_left_goes_though_there_is_room(module, folder, monkeypatch):
    with monkeypatch.context() as patch:  # A job that neither renames its drafts nor cleans up.
        patch.setattr(os, "getpid", lambda: GONE)
        patch.setattr(psutil, "pid_exists", lambda _: True)
        killed = module(0, transform=lambda events: events, columns=["e"])
        epochs(killed, 1)
        patch.setattr(Path, "replace", lambda *_: None)
        patch.setattr(Path, "unlink", lambda *_, **__: None)
        epochs(module(1), 1)
    plant(folder / f"v{FILE_VERSION - 1}" / KEY / KEY / "0-5-0")
    plant(folder / f"v{FILE_VERSION}" / KEY / KEY / f".{KEY}", days_old=2)
    left = stored(folder)
    kept = [plant(folder / f"v{FILE_VERSION + 1}" / KEY / KEY / name) for name in ("0-5-0", f".{KEY}")]
    epochs(module(2), 1)
    assert len(left) == 10 and not any(path.exists() for path in left)
    assert all(path.exists() for path in kept)
    assert sorted(os.listdir(folder)) == [f"v{FILE_VERSION}", f"v{FILE_VERSION + 1}"]


def test_the_user_s_own_files_stay(module, folder, room_for, tmp_path):
    room_for(0)
    epochs(module(0), 1)
    ours = stored(folder)
    names = ["0-5-0", "v0/model.ckpt", f"v0/runs/{KEY}/2024-01-31", f"temporary-files/{KEY}/{KEY}/0-5-0"]
    own = [*(folder / name for name in names), ours[0].with_name("notes"), tmp_path / "far" / KEY / "0-5-0"]
    for path in own:
        plant(path, days_old=9)
    (folder / "v0" / KEY).symlink_to(tmp_path / "far")
    epochs(module(1), 1)
    assert all(path.exists() for path in own) and not any(path.exists() for path in ours)


@pytest.mark.parametrize("given", ["20GB", "-1", "nan"])
def test_a_size_that_is_no_number_is_refused(module, monkeypatch, given):
    monkeypatch.setenv("JAGGRAPH_CACHE_GB", given)
    with pytest.raises(ValueError, match=r"JAGGRAPH_CACHE_GB .* such as 200"):
        module(0)


@pytest.mark.parametrize("kind", ["ext4", "nfs4", "lustre", "fuse.sshfs", "NTFS"])
def test_files_are_mapped_only_where_replacing_them_harms_no_reader(module, tmp_path, monkeypatch, kind):
    mounts = [SimpleNamespace(mountpoint=path, fstype=own) for path, own in (("/", "xfs"), (tmp_path, kind))]
    mapped, memory_map = [], pa.memory_map
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(pa, "memory_map", lambda path: mapped.append(path) or memory_map(path))
    monkeypatch.setattr(entry, "_SMALL", 0)
    assert_all_same(epochs(module(0)), epochs(module(0, cache=None)))
    assert bool(mapped) == (kind == "ext4")


@pytest.mark.filterwarnings("error:cache")
@pytest.mark.parametrize("error", [PermissionError, FileNotFoundError])
def test_an_entry_that_another_job_holds_or_deletes_does_not_stop_the_cache(
    module, monkeypatch, folder, error
):
    errors, replace = [error], Path.replace

    def failing_once(draft, target):
        if errors and folder in target.parents:
            if errors.pop() is PermissionError:
                target.touch()
            raise error
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", failing_once)
    assert_all_same(epochs(module(0)), epochs(module(0, cache=None)))
    assert stored(folder) and not errors


def test_rewritten_files_do_not_grow_it_either(module, folder, room_for, tmp_path):
    limit = room_for(2.5)
    for first in range(4):
        write_sized(tmp_path / "a.parquet", np.full(80, 500), 20, first)
        epochs(module(0), 1)
    assert size(folder) <= limit
