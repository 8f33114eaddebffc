"""Reading from a real S3 server on loopback."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from itertools import chain
from threading import Timer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
import torch

from jaggraph import DataError
from jaggraph._files import remote
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.reference import entries, sized_module, write_sized

SECRET = "dummy-secret-5f2a"
pytestmark = pytest.mark.xdist_group("s3")


class Server:
    def __init__(self, program, folder):
        with ExitStack() as stack:
            ports = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(8)
            ]
        names = [
            f"{role}.port{kind}" for role in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        self.command = [program, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        self.command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
        self.command += ["-master.volumeSizeLimitMB=32", "-volume.minFreeSpace=0", "-volume.preStopSeconds=0"]
        self.command += ["-master.telemetry=false", "-s3.port.iceberg=0"]
        self.folder = folder
        self.options = {"key": "dummy-key", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{ports[0]}"}
        self.options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}

    def start(self):
        credentials = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": SECRET}
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env=os.environ | credentials, stdout=log, stderr=log
            )

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = shutil.which("weed")
    if program is None:
        pytest.skip("SeaweedFS (weed) is not on the PATH")
    server = Server(program, tmp_path_factory.mktemp("s3"))
    server.local = tmp_path_factory.mktemp("local")
    for n in range(4):
        path = write_sized(server.local / f"{n}.parquet", [3] * 500, 100, 500 * n)
        blobs = pa.array([np.random.default_rng(row).bytes(2000) for row in range(500)])
        pq.write_table(pq.read_table(path).append_column("blob", blobs), path, row_group_size=100)
    server.start()
    try:
        fs, deadline = s3fs.S3FileSystem(**server.options), time.monotonic() + 90
        while True:
            try:
                fs.makedirs("events", exist_ok=True)
                fs.put(f"{server.local}/", "events/train", recursive=True)
                break
            except Exception:
                assert time.monotonic() < deadline, (server.folder / "log").read_text()
                time.sleep(0.5)
        yield server
    finally:
        server.stop()


def modules(server, **more):
    common = {"batch_size": 20, "shuffle_buffer": 100, "cut": "id % 7"} | more
    far = sized_module(train="s3://events/train/*.parquet", storage_options=server.options, **common)
    return far, sized_module(train=server.local, **common)


def test_only_the_named_columns_are_fetched(server, monkeypatch):
    far, near = modules(server)
    expected = entries(near.train_dataloader())  # first, because local footers are read by ranges too
    fetched, fetch = [], remote.RangeFile._fetch
    monkeypatch.setattr(remote.RangeFile, "_fetch", lambda f, a, b: fetched.append(b - a) or fetch(f, a, b))
    assert entries(far.train_dataloader()) == expected
    assert 0 < sum(fetched) < 0.05 * sum(path.stat().st_size for path in server.local.iterdir())


def test_credentials_reach_no_checkpoint_log_repr_or_error(server, tmp_path):
    far, _ = modules(server)
    trainer = quiet_trainer(max_steps=2, logger=True, default_root_dir=tmp_path)
    trainer.fit(Recorder(), far)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(DataError, match="s3://events/absent") as error:
        sized_module(train="s3://events/absent", storage_options=server.options).setup("fit")
    texts = [
        repr(far),
        repr(far.train_dataloader()),
        str(error.value),
        repr(torch.load(tmp_path / "last.ckpt")),
    ]
    assert "s3://events/train" in texts[0]
    assert "s3://events/train" in texts[-1]
    assert not any(SECRET in text for text in texts)
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_a_restart_of_the_server_repeats_and_skips_nothing(server, kind, forked, monkeypatch):
    monkeypatch.setenv("JAGGRAPH_WORKERS", kind)
    far, near = modules(server, shuffle_buffer=20)
    batches = iter(far.train_dataloader())
    first = next(batches)
    server.stop()
    restart = Timer(1, server.start)
    restart.start()
    try:
        assert entries(chain([first], batches)) == entries(near.train_dataloader())
        assert not restart.is_alive(), "the epoch ended before the server was back"
    finally:
        restart.join()


def test_a_server_that_stays_away_is_an_error_that_names_the_file(server, monkeypatch):
    far, _ = modules(server, num_workers=0)
    far.setup("fit")
    monkeypatch.setattr(remote, "ATTEMPTS", 2)
    server.stop()
    with pytest.raises(DataError, match=r"s3://events/train/\d.parquet cannot be read: .*after 2 attempts"):
        list(far.train_dataloader())
