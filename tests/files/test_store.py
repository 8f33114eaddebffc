import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import awkward as ak
import pytest
from tqdm import tqdm

from jaggraph import _workers
from jaggraph._files import store as tables
from jaggraph._splits import counting
from tests.reference import sized_module, write_sized


@pytest.fixture
def scans(monkeypatch):
    calls, count = [], counting._count
    monkeypatch.setattr(counting, "_count", lambda *args: calls.append(1) or count(*args))
    return calls


@pytest.fixture
def path(tmp_path):
    return write_sized(tmp_path / "a.parquet", [3] * 100, 30)


def events(path, **more):
    return sum(map(len, sized_module(train=path, **{"cut": "id < 50"} | more).train_dataloader()))


def test_footers_suffice_without_a_cut_or_budget(path, scans):
    assert (events(path, cut=None, val=0.1), scans) == (85, [])


def test_a_scan_shows_a_progress_bar(path, monkeypatch, capsys):
    monkeypatch.setattr(_workers, "tqdm", lambda *args, **options: tqdm(*args, **options | {"delay": 0}))
    assert events(path) == 50
    assert "Indexing train" in capsys.readouterr().err


def test_an_index_is_reused_whatever_else_changes(path, scans, tmp_path):
    assert events(path) == events(path, cut="low", define={"low": "id<50"}, seed=3, batch_size=7) == 50
    assert len(scans) == 1
    assert os.listdir(tmp_path) == ["a.parquet"]


def test_an_index_of_other_settings_or_files_is_not_used(path, scans):
    assert [events(path), events(path, cut="id < 51"), events(path, val=0.2)] == [50, 51, 37]
    for more in (
        {"node_budget": 9},
        {"node_budget": 20},
        {"node_budget": 20, "nodes": {"x": "e", "limit": 1}},
    ):
        assert events(path, **more) == 50
    before = os.stat(path)
    write_sized(path, [3] * 100, 30, first=10)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (events(path), len(scans)) == (40, 7)


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:130] + b"??" + b[132:]]
)
def test_a_damaged_index_is_rebuilt(path, scans, damage):
    events(path)
    (cached,) = Path(os.environ["JAGGRAPH_CACHE"]).iterdir()
    cached.write_bytes(damage(cached.read_bytes()))
    assert (events(path), events(path), len(scans)) == (50, 50, 2)


def test_jobs_share_the_folder(path):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(events, [path] * 8)) == [50] * 8
    assert len(os.listdir(os.environ["JAGGRAPH_CACHE"])) == 1


def test_a_folder_that_cannot_be_written_only_warns(path, monkeypatch):
    monkeypatch.setenv("JAGGRAPH_CACHE", f"{path}/cache")
    with pytest.warns(UserWarning, match="not cached.*JAGGRAPH_CACHE"):
        assert events(path) == 50


def test_an_index_that_depends_on_transform_is_not_cached(path):
    for top in (5, 9):
        arguments = {"transform": lambda e, top=top: ak.with_field(e, e.id < top, "ok"), "columns": ["id"]}
        assert events(path, cut="ok", **arguments) == top
    assert not os.listdir(os.environ["JAGGRAPH_CACHE"])


def test_old_indexes_and_drafts_go_but_not_the_user_s_files(path, scans, monkeypatch):
    folder = Path(os.environ["JAGGRAPH_CACHE"])
    for cut in ("id < 1", "id < 2"):
        events(path, cut=cut)
    monkeypatch.setattr(tables, "_MOST_BYTES", 1.5 * next(folder.iterdir()).stat().st_size)
    draft, own = folder / f".{'a' * 8}-1-{'a' * 32}", folder / "index-1-mine"
    for file in (draft, own, *folder.iterdir()):
        file.touch()
        os.utime(file, (0, 0))
    for cut in ("id < 1", "id < 3", "id < 1"):
        events(path, cut=cut)
    assert (len(scans), len(os.listdir(folder)), own.exists(), draft.exists()) == (3, 3, True, False)
