"""The models, predictions and converted files that `record_models.py` stored with release 0.1."""

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest

from jaggraph import EventDataModule
from jaggraph.models import EventModel
from tests.migrations.record_models import FOLDER, NETWORKS, predict, trainer


@pytest.fixture(autouse=True)
def _in_folder(monkeypatch):
    monkeypatch.chdir(FOLDER)


@pytest.mark.parametrize("network", NETWORKS)
def test_a_checkpoint_gives_the_predictions_that_it_gave_and_trains_on(network, tmp_path):
    checkpoint, paths = f"models/{network}.ckpt", [tmp_path / "today.parquet", f"models/{network}.parquet"]
    predict(checkpoint, paths[0])
    assert pq.read_schema(paths[0]).equals(pq.read_schema(paths[1]), check_metadata=True)
    today, then = map(ak.from_parquet, paths)
    assert today.entry.tolist() == then.entry.tolist()
    np.testing.assert_allclose(today.scores.tolist(), then.scores.tolist(), atol=1e-5)
    data, run = EventDataModule.load_from_checkpoint(checkpoint), trainer(epochs=2)
    run.fit(EventModel.load_from_checkpoint(checkpoint), data, ckpt_path=checkpoint)
    assert run.global_step == 2 * len(data.train_dataloader())


def test_predictions_are_read_as_events():
    data = EventDataModule(predict="models/gru.parquet", event={"s": "scores"}, batch_size=1000)
    assert data.preview("predict")["s"].tolist() == pq.read_table("models/gru.parquet")["scores"].to_pylist()


def test_converted_files_give_the_events_that_they_were_made_from():
    converted, original = (
        ak.concatenate(list(EventDataModule(test=each, nodes={"x": "e"}, event={"id": "id"}).events("test")))
        for each in ("converted", "events/a.parquet")
    )
    assert converted.tolist() == original.tolist()
