"""A job that finds nothing to predict on still writes a row for each input row."""

import pyarrow.parquet as pq
import pytest

from jaggraph import EventDataModule, PredictionWriter
from jaggraph.models import EventModel
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.models.events import PADS
from tests.reference import write_sized


def written(model, folder, name, settings, **arguments):
    writer = PredictionWriter(folder / "out.parquet", columns=["id"], overwrite=True, **arguments)
    data = EventDataModule(predict=folder / name, **{"nodes": {"x": ["e"], "pos": ["e"]}} | settings)
    quiet_trainer(callbacks=[writer]).predict(model, data, return_predictions=False)
    return pq.read_table(folder / "out.parquet")


@pytest.fixture
def folder(tmp_path):
    full = write_sized(tmp_path / "full.parquet", [2, 3, 4])
    pq.write_table(pq.read_table(full).slice(0, 0), tmp_path / "empty.parquet")
    return tmp_path


@pytest.mark.parametrize("pad", PADS)
@pytest.mark.parametrize("target", [None, "per_node", "per_edge"])
def test_outputs_are_null_and_have_the_types_that_they_would_have_had(folder, pad, target):
    model = EventModel("gru", num_features=1, width=4, **{target: True} if target else {})
    settings, lists = {"pad": pad, "edges": {"k": 1}}, {target: ["scores", "prediction"]} if target else {}
    expected = written(model, folder, "full.parquet", settings, **lists)
    cut = written(model, folder, "full.parquet", settings | {"cut": "id < 0"}, **lists)
    empty = written(model, folder, "empty.parquet", settings, **lists)
    assert cut.schema == empty.schema == expected.schema and model.training
    assert (cut["id"].to_pylist(), cut["scores"].to_pylist(), len(empty)) == ([0, 1, 2], [None] * 3, 0)


def test_exploded_events_are_null_items(folder):
    settings = {"nodes": None, "explode": ["e"], "event": {"features": ["e"]}}
    model = EventModel(num_features=0, event_features=1)
    expected = written(model, folder, "full.parquet", settings)
    cut = written(model, folder, "full.parquet", settings | {"cut": "id < 0"})
    assert cut["prediction"].to_pylist() == [[None] * size for size in (2, 3, 4)]
    assert written(model, folder, "empty.parquet", settings).schema == cut.schema == expected.schema


def test_a_model_that_cannot_take_an_empty_batch_does_not_stop_the_job(folder):
    class Picky(Recorder):
        def predict_step(self, batch):
            return batch.x.max()

    with pytest.warns(UserWarning, match="no columns for the outputs"):
        table = written(Picky(), folder, "full.parquet", {"cut": "id < 0"})
    assert table.to_pydict() == {"entry": [0, 1, 2], "id": [0, 1, 2]}
