"""Predictions on a real S3 server on loopback."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest
import s3fs
import yaml

from jaggraph._apps.train.main import main
from tests.apps.train.runs import LAST, ONE_STEP, QUIET
from tests.loader.test_remote import SECRET, server  # noqa: F401

pytestmark = pytest.mark.xdist_group("s3")


def test_the_application_writes_to_s3_with_the_data_s_credentials(server, tmp_path, monkeypatch, capsys):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    config = {"_target_": "jaggraph.EventDataModule", "nodes": {"x": ["e"]}, "event": {"y": "id % 2"}}
    Path("my.yaml").write_text(yaml.safe_dump(config | {"storage_options": server.options}))
    common = ["data=my.yaml", "model=deepsets", "hydra.run.dir=run", *QUIET]
    assert main([*common, "data.train=s3://events/train", *ONE_STEP]) == 0
    predict = [*common, "stage=predict", f"ckpt_path={LAST}", "data.predict=s3://events/train"]
    predict += ["predictions.path=s3://events/out/scores.parquet", "predictions.columns=[id]"]
    assert main(predict) == 0
    assert main(predict) == 1
    assert main([*predict, "predictions.overwrite=true", f"data.storage_options.secret=not-{SECRET}"]) == 1
    printed = capsys.readouterr()
    assert "scores.parquet exists" in printed.err and SECRET not in printed.out + printed.err
    fs = s3fs.S3FileSystem(**server.options, skip_instance_cache=True)
    assert fs.find("events/out") == ["events/out/scores.parquet"]
    table = pq.read_table("events/out/scores.parquet", filesystem=fs)
    assert table["id"].to_pylist() == list(range(2000)) and table["scores"].null_count == 0
