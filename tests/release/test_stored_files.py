"""The first release, taken from git, writes its files. Today's code opens them."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from jaggraph import EventDataModule
from jaggraph.models import EventModel
from tests.release import jobs

ROOT = Path(__file__).parents[2]
RELEASE = "2ebe55e"

pytestmark = pytest.mark.xdist_group("release")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder that the release worked in."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    source, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("written")
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(source, filter="data")
    environment = os.environ | {"PYTHONPATH": str(source / "src"), "JAGGRAPH_CACHE": str(folder / "cache")}
    subprocess.run([sys.executable, "-P", jobs.__file__, source], cwd=folder, env=environment, check=True)
    return folder


@pytest.fixture(autouse=True)
def _in_that_folder(written, _own_cache, monkeypatch):
    """Today's code also finds the release's cached indexes."""
    monkeypatch.chdir(written)
    monkeypatch.setenv("JAGGRAPH_CACHE", str(written / "cache"))


def assert_same_batches(found, expected):
    assert [batch["entry"].tolist() for batch in found] == [batch["entry"].tolist() for batch in expected]
    assert expected
    torch.testing.assert_close([jobs.tensors(batch) for batch in found], expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("rank", "world"), jobs.RANKS)
@pytest.mark.parametrize("name", jobs.LOADERS)
def test_a_loader_s_state_resumes_with_the_release_s_batches(name, rank, world):
    saved = torch.load(f"{name}-{world}.pt")
    with jobs.as_rank(rank, world):
        loader = jobs.module(**jobs.LOADERS[name]).train_dataloader()
        loader.load_state_dict(saved["state"])
        assert_same_batches(list(loader), saved["rest"])
        assert len(list(loader)) == len(saved["next epoch"])


def test_a_saved_state_holds_out_the_same_rows():
    saved, data = torch.load("held_out.pt"), jobs.module(**jobs.LOADERS["cut and fractions"])
    data.train_dataloader().load_state_dict(torch.load("cut and fractions-1.pt")["state"])
    assert_same_batches(list(data.val_dataloader()), saved["val"])
    assert_same_batches(list(data.test_dataloader()), saved["test"])


@pytest.mark.parametrize("network", jobs.MODELS)
def test_a_checkpoint_resumes_with_the_release_s_batches_and_reaches_its_weights(network):
    saved, batches = torch.load(f"{network}.pt"), jobs.Batches()
    model = EventModel.load_from_checkpoint(f"{network}.ckpt", weights_only=True)
    jobs.trainer(batches).fit(model, jobs.model_module(network), ckpt_path=f"{network}.ckpt")
    assert_same_batches(batches.seen, saved["rest"])
    torch.testing.assert_close(model.state_dict(), saved["weights"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("network", jobs.MODELS)
def test_a_checkpoint_s_model_and_statistics_give_the_release_s_predictions(network, tmp_path):
    jobs.predict(f"{network}.ckpt", tmp_path / "today.parquet")
    paths = [tmp_path / "today.parquet", f"{network}.parquet"]
    assert pq.read_schema(paths[0]).equals(pq.read_schema(paths[1]), check_metadata=True)
    today, then = map(ak.from_parquet, paths)
    assert today[["entry", "id", "prediction"]].tolist() == then[["entry", "id", "prediction"]].tolist()
    np.testing.assert_allclose(*(ak.drop_none(each.scores).tolist() for each in (today, then)), atol=1e-5)


def test_predictions_are_read_as_events():
    data = EventDataModule(predict="gru.parquet", cut="id % 7 != 0", nodes={"x": "scores"}, batch_size=1000)
    scores = pq.read_table("gru.parquet")["scores"].drop_null().to_pylist()
    assert data.preview("predict").x.view(-1, 2).tolist() == scores


def test_converted_files_give_the_events_that_they_were_made_from():
    converted, original = (jobs.module(predict=each).predict_dataloader() for each in ("converted", "events"))
    assert_same_batches(list(converted), [jobs.tensors(batch) for batch in original])


def test_a_run_of_jaggraph_train_carries_on_to_the_release_s_weights():
    today, then = jobs.train("stopped", steps=4), torch.load("finished/checkpoints/last.ckpt")
    assert today["global_step"] == then["global_step"] == 4
    torch.testing.assert_close(today["state_dict"], then["state_dict"], rtol=1e-3, atol=1e-4)
