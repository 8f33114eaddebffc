"""Where predictions may go."""

import os
from pathlib import Path

import fsspec
import pytest

from jaggraph import DataError, PredictionWriter
from jaggraph._outputs import destination
from tests.outputs.test_callback import predict
from tests.reference import sized_module, write_sized


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("in", "in[1]", "_raw", "far", "linking"):
        os.mkdir(folder)
        write_sized(tmp_path / folder / "a.parquet", [2] * 10)
    os.symlink("in", "link")
    os.symlink("../far", "linking/more")


@pytest.mark.parametrize(
    ("sources", "path"),
    [
        ({"predict": "in"}, "in/p1.parquet"),
        ({"predict": "in/"}, "in/new/deep/p"),
        ({"predict": "in"}, "in/_p.parquet"),
        ({"predict": "in"}, "in/_run=1/p.parquet"),
        ({"predict": "far/../in"}, "in/p.parquet"),
        ({"predict": "in[1]"}, "in[1]/p.parquet"),
        ({"predict": "_raw"}, "_raw/p.parquet"),
        ({"predict": "in/*.parquet"}, "in/p.parquet"),
        ({"predict": "i?"}, "it/p.parquet"),
        ({"predict": "in/**/*.parquet"}, "in/a/b/p.parquet"),
        ({"predict": "link"}, "in/p.parquet"),
        ({"predict": "in"}, "link/p.parquet"),
        ({"predict": "linking"}, "far/p.parquet"),
        ({"predict": "file://in"}, "in/p.parquet"),
        ({"predict": "far", "train": {"one": ["_raw", "in"]}, "val": 0.1}, "in/p.parquet"),
        ({"predict": "in", "test": "later.parquet"}, "later.parquet"),
        ({"predict": "in", "train": "far/*.root*:Events"}, "far/a.root.parquet"),
        ({"predict": "in", "train": "simplecache::memory://bucket"}, "memory://bucket/p.parquet"),
    ],
)
def test_a_file_that_a_source_would_read_next_time_is_refused_before_the_work(sources, path):
    with pytest.raises(DataError, match=r"input files next time, because \w+ reads"):
        predict(sized_module(**sources), lambda b: 1 / 0, path, overwrite=True)
    assert not list(Path().rglob(".jaggraph-*"))


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ("in/a.parquet", "in/p.parquet"),
        ("in/a*.parquet", "in/p.parquet"),
        ("in/*.parquet", "in/out/p.parquet"),
        ("in", "in.parquet"),
        ("in", "in2/p.parquet"),
        ("in", "in/_out/p.parquet"),
        ("in/**/*.parquet", "in/.out/p.parquet"),
    ],
)
def test_a_file_beside_the_inputs_that_no_source_matches_is_written_and_never_read(source, path):
    for _ in range(2):
        data = sized_module(predict=source, train="unknown://store/in")
        assert len(predict(data, lambda b: b.y, path, columns=["*"], overwrite=True)) == 10


def test_the_same_path_in_another_store_is_another_file(tmp_path):
    assert len(predict(sized_module(predict="in"), lambda b: b.y, f"memory://{tmp_path}/in/p.parquet")) == 10
    fsspec.filesystem("memory").rm(str(tmp_path), recursive=True)


@pytest.mark.parametrize("path", ["out/", "out/.", "a.parquet/", "..", "", "memory://bucket/out/"])
def test_the_name_of_a_folder_is_refused(path):
    with pytest.raises(DataError, match=r"is a folder. Give the name of a file, such as \S*predictions"):
        PredictionWriter(path)


@pytest.mark.parametrize("source", ["runs/{}", "runs/{}/*.parquet"])
@pytest.mark.parametrize("output", ["out/{stem}.parquet", "{stem}.scores.parquet"])
def test_ten_times_the_folders_take_at_most_ten_times_the_checks(source, output, tmp_path, monkeypatch):
    calls = []

    def counted(function):
        return lambda *arguments, **options: calls.append(function) or function(*arguments, **options)

    def stop(batch):
        raise ZeroDivisionError

    for number in range(30):
        Path(f"runs/{number}").mkdir(parents=True)
        write_sized(tmp_path / f"runs/{number}/{number}.parquet", [2])
    monkeypatch.setattr(os.path, "realpath", counted(os.path.realpath))
    monkeypatch.setattr(destination, "fnmatchcase", counted(destination.fnmatchcase))

    counts = []
    for folders in (3, 3, 30):  # The first run also imports.
        calls.clear()
        with pytest.raises(ZeroDivisionError):
            predict(sized_module(predict=[source.format(number) for number in range(folders)]), stop, output)
        counts.append(len(calls))
    assert counts[2] <= 10 * counts[1]
