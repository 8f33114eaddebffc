"""Archives, hosts and local copies each give their own file's values."""

import multiprocessing
import os
import shutil
import time

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractFileSystem

from jaggraph import DataError, EventDataModule
from jaggraph._files.finding import find_files
from jaggraph._formats.opening import open_dataset
from tests.formats.formats import serving, write_as
from tests.formats.reference import events, write

ROWS = 8000


def twin(folder, middle):
    """A file whose size, footer and both ends do not depend on `middle`."""
    n = np.arange(ROWS)
    n[ROWS // 2] = middle
    return write(folder / "a.parquet", {"n": n}, compression="none", use_dictionary=False)


def middle(source, **arguments):
    return events(source, "n", **arguments)[ROWS // 2 :: ROWS]


def packed(path, name, kind):
    """The source for the file `path` in a new archive."""
    os.utime(path, (1e9, 1e9))
    archive = shutil.make_archive(path.parent.parent / name, kind, path.parent, path.name)
    return f"{kind}://{path.name}::{archive}"


@pytest.fixture
def hosts():
    """The files of `hosted://HOST/a.parquet`, by host, each with what the host says of it."""
    files = {}

    class Hosted(AbstractFileSystem):
        protocol, cachable = "hosted", False

        @classmethod
        def _strip_protocol(cls, path):
            return path.rpartition("/")[2]

        @staticmethod
        def _get_kwargs_from_urls(path):
            return {"host": path.split("/")[2]}

        def info(self, path, **options):
            data, said = files[self.storage_options["host"]]
            return {"name": path, "size": len(data), "type": "file", **said}

        def cat_file(self, path, start=None, end=None, **options):
            return files[self.storage_options["host"]][0][start:end]

    fsspec.register_implementation("hosted", Hosted, clobber=True)
    return files


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_threads_that_share_an_archive_get_their_own_bytes(tmp_path, monkeypatch, kind):
    source = packed(write_as("parquet", tmp_path / "in/a", {"n": np.arange(160_000)}, 20_000), "all", kind)
    opened = LocalFileSystem._open

    def yielding(*args, **kwargs):
        """Lets other threads in between a seek and its read."""
        file = opened(*args, **kwargs)
        file.seek = lambda *where: (file.f.seek(*where), time.sleep(0.001))[0]
        return file

    monkeypatch.setattr(LocalFileSystem, "_open", yielding)
    data = EventDataModule(train=source, event={"n": "n"}, batch_size=20_000, num_workers=8)
    for batch in data.train_dataloader():
        assert batch["n"].equal(batch["entry"])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_forked_process_does_not_move_its_parents_place_in_an_archive(tmp_path, kind):
    (file,) = find_files([packed(twin(tmp_path / "in", 1), "all", kind)], "train")
    start, descriptor = file.head(4), file.fs.fo.fileno()
    before = os.lseek(descriptor, 0, os.SEEK_CUR)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(file.ranges().read()[-4:] != start)
    )
    child.start()
    child.join()
    assert (child.exitcode, os.lseek(descriptor, 0, os.SEEK_CUR)) == (0, before)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_archives_with_like_members_each_give_their_own(tmp_path, kind):
    cache = str(tmp_path / "cache")
    sources = [packed(twin(tmp_path / "in", n), str(n), kind) for n in (1, 2)]
    assert [middle(source, cache=cache) for source in sources] == [[1], [2]]
    assert middle(sources, cache=cache) == [1, 2]
    loader = EventDataModule(predict=sources[0], event={"n": "n"}).predict_dataloader()
    assert len(loader)
    assert middle(packed(twin(tmp_path / "in", 3), "1", kind), cache=cache) == [3]
    with pytest.raises(DataError, match="has changed"):
        list(loader)
    with pytest.raises(DataError, match="named twice"):
        middle([sources[0], sources[0].replace("a.parquet", "*")])


@pytest.mark.parametrize("key", ["blob_id", "ETag", "created", "nothing"])
def test_a_replaced_remote_file_is_not_served_from_the_cache(tmp_path, hosts, key):
    versioned = key in ("blob_id", "ETag")
    for n in (1, 2):
        hosts["one"] = twin(tmp_path, n).read_bytes(), {key: n if versioned else 1}
        assert middle("hosted://one/a.parquet", cache=str(tmp_path / "cache")) == [n]
    (reader,) = open_dataset("test", {None: ["hosted://one/a.parquet"]}).readers
    assert (reader.version_id is not None) == versioned


def test_hosts_with_like_files_each_give_their_own(tmp_path, hosts):
    hosts |= {str(n): (twin(tmp_path, n).read_bytes(), {"mtime": 1}) for n in (1, 2)}
    sources = [f"hosted://{host}/a.parquet" for host in hosts]
    assert [middle(source, cache=str(tmp_path / "cache")) for source in sources] == [[1], [2]]
    assert middle(sources) == [1, 2]


def test_a_change_to_a_file_with_no_version_is_noticed(tmp_path, hosts):
    hosts["one"] = write(tmp_path / "a", {"n": [1]}).read_bytes(), {}
    (reader,) = open_dataset("test", {None: ["hosted://one/a.parquet"]}).readers
    reader.check_unchanged()
    hosts["one"] = write(tmp_path / "a", {"n": [2]}).read_bytes(), {}
    with pytest.raises(DataError, match="has changed"):
        reader.check_unchanged()
    assert events("hosted://one/a.parquet", "n") == [2]


@pytest.mark.parametrize("layer", ["filecache", "simplecache", "blockcache"])
def test_a_local_copy_is_fetched_once_for_each_version(tmp_path, layer):
    options = {"storage_options": {layer: {"cache_storage": str(tmp_path / "copies")}}}
    with serving(tmp_path) as server:
        server.ranges = False
        for n in (1, 2):
            path, server.sent = twin(tmp_path, n), 0
            for _ in range(2):
                assert middle(f"{layer}::{server.url(path)}", **options) == [n]
            assert server.sent == path.stat().st_size
        with pytest.raises(DataError, match="named twice"):
            middle([f"{layer}::{server.url(path)}", server.url(path)])


@pytest.mark.parametrize("kind", ["ttree", "hdf5", "feather"])
@pytest.mark.parametrize("chain", ["filecache::{0}", "zip://*::{1}", "zip://::filecache::{1}"])
def test_every_format_is_read_through_a_chain(tmp_path, kind, chain):
    path = write_as(kind, tmp_path / "in/a", {"n": np.arange(3)})
    packed(path, "all", "zip")
    with serving(tmp_path) as server:
        source = chain.format(server.url(path), server.url(tmp_path / "all.zip"))
        assert events(source + ":Events" * (kind == "ttree"), "n") == [0, 1, 2]


def test_a_glob_of_archives_never_gives_just_the_first(tmp_path):
    for n in (1, 2):
        packed(twin(tmp_path / "in", n), str(n), "zip")
    with pytest.raises(DataError, match="List each archive"):
        middle(f"zip://a.parquet::{tmp_path}/*.zip")
