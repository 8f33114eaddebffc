"""Only URLs on loopback are opened here."""

import numpy as np
import pytest

from jaggraph import DataError, EventDataModule, PredictionWriter
from jaggraph._apps.main import main
from jaggraph._files import remote
from tests.formats.formats import serving, write_as
from tests.formats.reference import events, write
from tests.loader.lightning.recorder import Recorder, quiet_trainer

DROPPED = {
    "https://SECRET@host/a": "https://host/a",
    "https://me:SECRET@host.org/a@b/c": "https://host.org/a@b/c",
    "https://me:a b'@SECRET@host/a": "https://host/a",
    "https://me:x#y?SECRET@host/a": "https://host/a",
    "https://me:SECRET@host/a?mail=a@b.org&sig=SECRET": "https://host/a",
    "https://host/a?mail=a@b.org&sig=SECRET": "https://host/a",
    "https://host:80/a?sig=x::SECRET": "https://host:80/a",
    "https://host/a?sig=x 'SECRET": "https://host/a",
    "HTTPS://host/a?sig=SECRET": "HTTPS://host/a",
    "https://host/a#SECRET": "https://host/a",
    "https://host/a.root?sig=SECRET:x/Events": "https://host/a.root:x/Events",
    "s3://KEY:x/SECRET@bucket/a": "s3://bucket/a",
    "S3://KEY:12/SECRET@bucket/k=1/a": "S3://bucket/k=1/a",
    "s3://KEY:x@y/SECRET@bucket/a": "s3://bucket/a",
    "s3://SECRET@bucket/a": "s3://bucket/a",
    "s3://b/a#SECRET": "s3://b/a",
    "s3://b/a.parquet#x/SECRET": "s3://b/a.parquet",
    "s3://b/a?versionId=7&token=SECRET": "s3://b/a?versionId=7",
    "s3://b/part-?.parquet?sig=SECRET": "s3://b/part-?.parquet",
    "abfs://host/a?sig=SECRET": "abfs://host/a",
    "abfs://c@account.net/a?SECRET": "abfs://c@account.net/a",
    "sftp://me:SECRET@host:22/a": "sftp://host:22/a",
    "root://host//a.root?authz=Bearer%20SECRET": "root://host//a.root",
    "hf://hf_SECRET@datasets/x/y@v1/a": "hf://datasets/x/y@v1/a",
    "other+ssl://SECRET@host/a?k=SECRET": "other+ssl://host/a",
    "zip://a?.pq::s3://KEY:x/SECRET@b/a.zip": "zip://a?.pq::s3://b/a.zip",
    "zip://a::filecache::https://SECRET@host/a.zip?SECRET": "zip://a::filecache::https://host/a.zip",
    "simplecache::https://host/a?sig=SECRET": "simplecache::https://host/a",
}
KEPT = [
    "abfs://container@account.dfs.core.windows.net/a",
    "hf://datasets/x/y@refs/convert/parquet/a.parquet",
    "hf://model@main/a.parquet",
    "github://org:repo@main/a.parquet",
    "sftp://user@host:22/a",
    "http://host:8080/a@b.parquet",
    "s3://b/part-?.parquet",
    "s3://b/part-??",
    "s3://b/run?_nominal",
    "s3://b/run?/k=1/*.root:Events",
    "s3://b/run#12/t=1:30/me@x.parquet",
    "s3://b/a.parquet?versionId=3.x-Y",
    "zip://a#b?c=d::/data/me@x.zip",
    "file:///data/a#b?c=d",
    "data/me:x@y#b?c=d.parquet",
]


@pytest.mark.parametrize(("source", "saved"), [*DROPPED.items(), *zip(KEPT, KEPT, strict=True)])
def test_a_saved_source_keeps_its_address_and_nothing_else(source, saved):
    data = EventDataModule(train=source, val={"a": [source, saved]}, event={"n": "n"})
    assert (data.hparams["train"], data.hparams["val"]) == (saved, {"a": [saved, saved]})
    assert "SECRET" not in repr(data)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "ATTEMPTS", 1)
    (tmp_path / "served").mkdir()
    with serving(tmp_path / "served") as server:
        server.signed = lambda path: server.url(path).replace("://", "://SECRET@") + "?a=b/k=SECRET/#SECRET"
        yield server


def assert_clean(error):
    while error:
        assert "SECRET" not in f"{error} {error!r}"
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize("status", [400, 403, 404, 503])
@pytest.mark.parametrize("chain", ["", "zip://a::", "filecache::"])
def test_no_error_from_a_server_holds_a_secret(server, status, chain):
    source = chain + server.signed(write(server.folder / "a.parquet", {"n": [1]}))
    for method in (("HEAD", "GET"), ("GET",)):
        server.fault = lambda request, method=method: request.command in method and status
        with pytest.raises(DataError, match=r"a\.parquet") as error:
            events(source, "n")
        assert_clean(error.value)


@pytest.mark.parametrize(
    "source", ["s3://KEY:SECRET/SECRET@bucket/a", "HTTP://{}/a?sig=SECRET", "http://me:SECRET/x@{}/a"]
)
def test_no_error_about_a_malformed_url_holds_a_secret(server, source):
    host = f"127.0.0.1:{server.server_port}"
    options = {"s3": {"key": "dummy", "secret": "dummy", "endpoint_url": f"http://{host}"}}
    with pytest.raises(DataError) as error:
        events(source.format(host), "n", storage_options=options if source.startswith("s3") else None)
    assert_clean(error.value)


def test_no_secret_is_printed_or_written(server, tmp_path, capsys):
    columns = {"n": np.arange(8), "e": np.ones((8, 2))}
    source = server.signed(write(server.folder / "a.parquet", {k: v.tolist() for k, v in columns.items()}))
    data = EventDataModule(train=source, predict=source, nodes={"x": ["e"]}, num_workers=0)
    writer = PredictionWriter(tmp_path / "scores.parquet", per_node=["node"])
    trainer = quiet_trainer(max_steps=1, logger=True, default_root_dir=tmp_path, callbacks=[writer])
    trainer.fit(Recorder(), data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    trainer.predict(Recorder(), data)
    tree = server.signed(write_as("ttree", server.folder / "b", columns)) + ":Events"
    for flags in ([], ["--json"], ["--config", "--label", "n"]):
        assert main(["inspect", source, *flags]) == 0
    assert main(["convert", source, tree, "-o", str(tmp_path / "out")]) == 0
    assert "SECRET" not in str([data, data.train_dataloader(), capsys.readouterr()])
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in written if b"SECRET" in path.read_bytes() or "SECRET" in str(path)]
