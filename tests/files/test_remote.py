"""How failures of a server on loopback are retried or named."""

import socket

import fsspec
import numpy as np
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from jaggraph import DataError
from jaggraph._files import remote
from jaggraph._formats.opening import open_dataset
from tests.formats.formats import serving
from tests.formats.reference import events, write


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "ATTEMPTS", 2)
    with serving(tmp_path) as server:
        server.file = server.url(write(tmp_path / "k=7/a.parquet", {"n": [4, 5]}))
        yield server


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("ranged", [False, True], ids=["at open", "on read"])
def test_a_busy_server_is_tried_again_and_then_named(server, status, ranged):
    # fsspec asks with HEAD and then with GET.
    faults = iter([status] * (1 if ranged else 2))
    server.fault = lambda request: ("Range" in request.headers) == ranged and next(faults, None)
    assert events(server.file, "n") == [4, 5]
    server.fault = lambda request: ("Range" in request.headers) == ranged and status
    with pytest.raises(DataError, match=f"a.parquet.* after 2 attempts: the server answers HTTP {status}"):
        events(server.file, "n")


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("ranged", [False, True], ids=["at open", "on read"])
def test_a_refusal_is_named_without_another_attempt(server, status, ranged):
    refused = []
    server.fault = lambda request: ("Range" in request.headers) == ranged and (refused.append(0) or status)
    with pytest.raises(DataError, match=rf"a.parquet.*access is denied \(HTTP {status}\)"):
        events(server.file, "n")
    assert len(refused) == (1 if ranged else 2)


def test_a_server_without_ranges_is_named_without_another_attempt(server):
    server.ranges, asked = False, []
    server.fault = lambda request: asked.append(request.headers["Range"])
    with pytest.raises(DataError, match=r"a\.parquet cannot be read: the server does not serve byte ranges"):
        events(server.file, "n")
    ranges = list(filter(None, asked))
    assert len(ranges) == len(set(ranges)) > 0


def test_an_absent_file_is_told_from_an_absent_server(server):
    with pytest.raises(DataError, match="no data file matches"):
        events(f"{server.file}.old", "n")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(DataError, match="after 2 attempts: Cannot connect"):
            events(f"http://127.0.0.1:{unused.getsockname()[1]}/a.parquet", "n")


def test_missing_credentials_are_named_without_another_attempt():
    errors, calls = pytest.importorskip("botocore.exceptions"), []

    def call():
        calls.append(0)
        raise errors.NoCredentialsError

    with pytest.raises(PermissionError, match=r"Unable to locate credentials\. Give credentials"):
        remote.patiently(call)
    assert len(calls) == 1


def test_a_query_is_no_folder_but_tells_files_apart(server):
    dataset = open_dataset("test", {None: [f"{server.file}?token=x/y", f"{server.file}?id=2"]})
    assert [leaf.name for leaf in dataset.leaves()] == ["n", "k"]
    assert [reader.name for reader in dataset.readers] == [server.file] * 2


def test_a_file_system_that_inherits_cat_file_does_not_read_ahead(tmp_path):
    noise = np.random.default_rng(0).random(100_000)
    data, fetched = write(tmp_path / "a.parquet", {"n": noise > 2, "noise": noise}).read_bytes(), []

    class Buffered(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(len(data[start:end]))
            return data[start:end]

    class Inheriting(AbstractFileSystem):
        protocol = "inheriting"

        def info(self, path, **options):
            return {"name": path, "size": len(data), "type": "file"}

        def _open(self, path, mode="rb", **options):
            return Buffered(self, path, mode, **options)

    fsspec.register_implementation("inheriting", Inheriting, clobber=True)
    assert events("inheriting://a.parquet", "n") == [False] * len(noise)
    assert 0 < sum(fetched) < len(data) / 50
