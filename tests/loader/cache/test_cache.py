"""Batches are the same with and without `cache`, whatever happens to its folder."""

import builtins
import errno
import gc
import os
import signal
import subprocess
import sys
import warnings
from itertools import islice
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import EventDataModule
from jaggraph._batch import cached_edges
from jaggraph._batch import edges as batch_edges
from jaggraph._dataset.dataset import Dataset
from jaggraph._files import store as entry
from jaggraph._loader import decoding
from tests.formats.formats import SUFFIXES, sized, write_as
from tests.reference import as_rank, assert_same, random_events, sized_module, write_events, write_sized

NODES = {"x": ["e", "mass"], "pos": ["u", "v"], "extra": {"kind": "kind"}}
VALUES = {
    "cut": "source(e) <= target(e)",
    "attr": ["delta", "source(mass * e)"],
    "extra": {"same": "source(kind) == target(kind)"},
}
SETTINGS = {
    "plain": {},
    "kNN": {"edges": {"k": 3, "attr": ["distance"]}},
    "edge values": {"edges": {"radius": 2, "loop": True} | VALUES, "cut": "mass > 5"},
    "undirected": {"edges": {"k": 2, "undirected": True, "period": [3, None]}, "val": 0.2},
    "dense": {"edges": {"k": 2} | VALUES, "pad": {"side": "left", "bucket": True}},
    "two collections": {
        "nodes": {"a": NODES, "b": NODES | {"cut": "e > 1"}},
        "edges": {"r": {"source": "a", "target": "b", "k": 2} | VALUES, "b": {"radius": 1}},
    },
    "stored edges": {
        "edges": {"index": ["local_index(e)[1:]", "local_index(e)[:-1]"], "attr": ["e[1:]", "delta"]}
    },
    "budget": {"batch_size": None, "node_budget": 60, "edges": {"k": 2}},
    "random nodes": {"nodes": NODES | {"limit": 4, "keep": "random"}, "edges": {"k": 2} | VALUES},
    "augment": {
        "edges": {"k": 2},
        "augment": lambda batch, rng: batch.update({"pos": torch.rand(batch.pos.shape, generator=rng)}),
    },
    "statistics": {"nodes": NODES | {"standardize": True}, "reweight": {"by": "label", "sample": True}},
    "explode": {
        "explode": ["e"],
        "nodes": {"x": "u * e", "cut": "kind == subentry()", "limit": 1, "keep": "random"},
    },
}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(decoding, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(decoding, "_FEWEST_PASSED", 1)
    monkeypatch.setattr(cached_edges, "_SEARCHED_NODES", 40)


@pytest.fixture
def reads(monkeypatch):
    """The row groups that are opened."""
    opened, read = [], Dataset.read
    monkeypatch.setattr(
        Dataset, "read", lambda self, number, *more: opened.append(number) or read(self, number, *more)
    )
    return opened


@pytest.fixture
def module(tmp_path):
    events = random_events(np.random.default_rng(0), 240)
    paths = [write_events(tmp_path / f"{n}.parquet", events[n::2], 60 * (n + 1)) for n in range(2)]
    settings = {
        "train": paths,
        "nodes": NODES,
        "event": {"y": "label"},
        "batch_size": 10,
        "shuffle_buffer": 60,
    }
    return lambda **more: EventDataModule(**settings | more)


def epochs(data, count=2):
    loader = data.train_dataloader()
    return [batch for _ in range(count) for batch in loader]


def assert_all_same(found, expected):
    assert len(found) == len(expected) > 0
    for actual, wanted in zip(found, expected, strict=True):
        assert_same(actual, wanted)


def stored(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize("name", SETTINGS)
def test_batches_are_the_same_and_a_later_run_reads_no_source(module, name, tmp_path, reads, monkeypatch):
    settings = SETTINGS[name] | {"cache": tmp_path / "cache"}
    expected = epochs(module(**SETTINGS[name]))
    assert_all_same(epochs(module(**settings)), expected)
    reads.clear()
    if name not in ("random nodes", "augment"):
        monkeypatch.setattr(
            batch_edges,
            "connect",
            lambda pos, *args, f=batch_edges.connect, **more: (
                pytest.fail("searched") if len(pos) else f(pos, *args, **more)
            ),
        )
    assert_all_same(epochs(module(**settings, num_workers=0)), expected)
    assert not reads


@pytest.mark.parametrize("kind", SUFFIXES)
def test_every_format_is_cached(kind, tmp_path, reads):
    path = write_as(kind, tmp_path / "a", sized(np.arange(300) % 5), 70)
    expected = epochs(sized_module(train=path, shuffle_buffer=50, batch_size=8))
    for _ in range(2):
        reads.clear()
        assert_all_same(
            epochs(sized_module(train=path, shuffle_buffer=50, batch_size=8, cache=tmp_path / "c")), expected
        )
    assert not reads


@pytest.mark.parametrize("name", ["kNN", "budget"])
def test_ranks_fill_one_folder_in_an_epoch_that_other_layouts_then_use(module, name, tmp_path, reads):
    for world, more in ((3, {}), (2, {"shuffle_buffer": 37}), (5, {"seed": 1})):
        expected = [epochs(as_rank(module(**SETTINGS[name] | more), rank, world), 1) for rank in range(world)]
        reads.clear()
        for rank in range(world):
            data = as_rank(module(**SETTINGS[name] | more, cache=tmp_path / "c"), rank, world)
            assert_all_same(epochs(data, 1), expected[rank])
        assert bool(reads) == (world == 3)


@pytest.mark.parametrize("name", ["kNN", "budget"])
def test_a_resume_from_any_step_is_the_same_with_a_cache_that_has_gaps(module, name, tmp_path):
    running = module(**SETTINGS[name]).train_dataloader()
    steps = [(batch, running.state_dict()) for batch in running]
    for step in reversed(range(1, len(steps))):
        resumed = module(**SETTINGS[name], cache=tmp_path / "c", num_workers=0).train_dataloader()
        resumed.load_state_dict(steps[step - 1][1])
        assert_all_same(list(islice(resumed, 3)), [batch for batch, _ in steps[step : step + 3]])
        for path in stored(tmp_path / "c")[step % 3 :: 3]:
            path.unlink()


@pytest.mark.parametrize("nodes", [255, 256, 300, 66_000])
def test_large_events_keep_their_edges(nodes, tmp_path):
    z = ak.unflatten(np.random.default_rng(0).random(nodes + 3), [1, nodes, 0, 2])
    settings = {
        "train": ak.Array({"z": z}),
        "nodes": {"pos": "z"},
        "edges": {"k": 2} if nodes > 300 else {"loop": True},
    }
    assert_all_same(epochs(EventDataModule(**settings, cache=tmp_path)), epochs(EventDataModule(**settings)))


def test_damaged_deleted_and_swapped_entries_are_rebuilt(module, tmp_path, reads, monkeypatch):
    monkeypatch.setattr(entry, "_SMALL", 3000)  # so that some files are mapped
    settings, rng = {"edges": {"k": 2}, "cache": tmp_path / "c"}, np.random.default_rng(0)
    expected = epochs(module(**settings), 1)
    files = stored(tmp_path / "c")
    contents = [path.read_bytes() for path in files]
    for number, (path, content) in enumerate(zip(files, contents, strict=True)):
        at = int(rng.integers(len(content)))
        flipped = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
        path.write_bytes([flipped, content[:at], b"", contents[number - 1]][number % 4])
    files[0].unlink()
    assert_all_same(epochs(module(**settings), 1), expected)
    assert [path.read_bytes() for path in files] == contents
    reads.clear()
    epochs(module(**settings), 1)
    assert not reads


def test_entries_hold_only_plain_arrays(module, tmp_path):
    epochs(module(**SETTINGS["edge values"], cache=tmp_path / "c"), 1)
    kinds = {
        array.dtype.kind
        for path in stored(tmp_path / "c")
        for array in entry.read(path, "/".join(path.parts[-3:]))
    }
    assert kinds == set("fiu")


@pytest.mark.parametrize(
    "change",
    [
        {"nodes": NODES | {"x": ["2 * e", "mass"]}},
        {"nodes": NODES | {"limit": 2}},
        {"nodes": NODES | {"standardize": True}},
        {"define": {"e": "e + 1"}},
        {"edges": {"k": 3}},
        {"cut": "mass > 9"},
        {"val": 0.5},
        {"pad": {"length": 3}},
        {"batch_size": None, "node_budget": 50},
        {"augment": SETTINGS["augment"]["augment"]},
    ],
    ids=lambda change: str(list(change)),
)
def test_a_changed_setting_is_never_served_old_entries(module, change, tmp_path):
    epochs(module(edges={"k": 2}, cache=tmp_path / "c"), 1)
    settings = {"edges": {"k": 2}} | change
    assert_all_same(epochs(module(**settings, cache=tmp_path / "c"), 1), epochs(module(**settings), 1))


def test_a_changed_or_added_file_is_never_served_old_entries(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name, label in (("b", 0), ("b", 1), ("a", 2)):
        write_sized(folder / f"{name}.parquet", [2] * 50, label=label, first=label)
        settings = {"train": folder, "nodes": {"x": ["e"], "standardize": True}}
        assert_all_same(
            epochs(sized_module(**settings, cache=tmp_path / "c")), epochs(sized_module(**settings))
        )


def test_with_a_transform_entries_last_as_long_as_the_data_module(module, tmp_path, reads):
    for factor in (1, 2):
        settings = {"transform": lambda c, f=factor: ak.with_field(c, c.e * f, "e"), "columns": ["e"]}
        expected, data = epochs(module(**settings)), module(**settings, cache=tmp_path / "c")
        first = epochs(data, 1)
        reads.clear()
        assert_all_same(first + epochs(data, 1), expected)
        assert stored(tmp_path / "c") and not reads
        del data
        gc.collect()
        assert not stored(tmp_path / "c")


def test_a_full_disk_gives_one_warning_and_the_same_batches(module, tmp_path, monkeypatch):
    written, opened = [], Path.open

    def filling(path, mode="r", *args, **more):
        file = opened(path, mode, *args, **more)
        if tmp_path / "c" in path.parents and mode == "wb":
            written.append(path)
            if len(written) > 3:
                file.close()
                return builtins.open("/dev/full", "wb")
        return file

    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    monkeypatch.setattr(Path, "open", filling)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = module(cache=tmp_path / "c", val=0.2)
        found = epochs(data) + list(data.val_dataloader())
    plain = module(val=0.2)
    assert_all_same(found, epochs(plain) + list(plain.val_dataloader()))
    (warning,) = (str(each.message) for each in caught if "cache" in str(each.message))
    assert os.strerror(errno.ENOSPC) in warning and len(stored(tmp_path / "c")) == 3


def test_a_folder_that_cannot_be_made_gives_a_warning_too(module, tmp_path):
    with pytest.warns(UserWarning, match="nothing more is written"):
        assert_all_same(epochs(module(cache=tmp_path / "0.parquet/c")), epochs(module()))


def test_what_cannot_be_cached_says_so(module, tmp_path):
    settings = {"nodes": NODES | {"limit": 2, "keep": "random"}, "event": {"first": "reindex(0)"}}
    with pytest.warns(UserWarning, match="train is not cached"):
        assert_all_same(epochs(module(**settings, cache=tmp_path / "c")), epochs(module(**settings)))
    with pytest.raises(ValueError, match="must be a local folder"):
        module(cache="s3://bucket/cache")


KILLED = """
import os, pathlib, signal, sys
from tests.reference import sized_module
published, replace = [], pathlib.Path.replace
def dying(draft, target):
    published.extend([target] * (sys.argv[2] in str(target)))
    if len(published) == 4:
        os.truncate(draft, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(draft, target)
pathlib.Path.replace = dying
list(sized_module(train=sys.argv[1], cache=sys.argv[2], shuffle_buffer=50, num_workers=0).train_dataloader())
"""


def test_a_run_that_is_killed_while_it_fills_leaves_a_sound_cache(tmp_path, reads):
    path, folder = write_sized(tmp_path / "a.parquet", np.arange(400) % 4, 40), tmp_path / "c"
    run = subprocess.run(
        [sys.executable, "-c", KILLED, path, folder], cwd=Path(__file__).parents[3], timeout=300
    )
    assert run.returncode == -signal.SIGKILL and len(stored(folder)) == 4
    expected = epochs(sized_module(train=path, shuffle_buffer=50))
    reads.clear()
    assert_all_same(epochs(sized_module(train=path, cache=folder, shuffle_buffer=50)), expected)
    assert len(reads) == 10 - 3


def test_arrays_of_one_length_in_two_splits_do_not_share_entries(tmp_path):
    val, test = ak.Array({"id": [1, 2]}), ak.Array({"id": [3, 4]})
    data = EventDataModule(val=val, test=test, event={"id": "id"}, cache=tmp_path)
    loaders = data.val_dataloader(), data.test_dataloader()
    assert [batch["id"].tolist() for loader in loaders for batch in loader] == [[1, 2], [3, 4]]
