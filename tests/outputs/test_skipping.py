"""What `skip_existing` keeps, writes again, and refuses."""

import os
import shutil
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch import LightningModule

from jaggraph import DataError, EventDataModule, PredictionWriter
from tests.loader.lightning.recorder import quiet_trainer
from tests.migrations import record_sources
from tests.outputs.test_each_input import every_format, read

ROWS = 60_000  # The middle of such a file is far from both ends, which alone make its digest.


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


class Scaling(LightningModule):
    def __init__(self, factor=2.0, cut=0.5):
        super().__init__()
        self.save_hyperparameters()

    def predict_step(self, batch):
        return self.hparams.factor * batch["y"]


class Negating(Scaling):
    def predict_step(self, batch):
        return -super().predict_step(batch)


def predict(model=None, path="out/{stem}.parquet", **settings):
    data = EventDataModule(**{"predict": "in", "event": {"y": "e"}, "batch_size": 30_000} | settings)
    trainer = quiet_trainer(callbacks=[PredictionWriter(path, skip_existing=True)])
    trainer.predict(model or Scaling(), data, return_predictions=False)


def write(path, middle=5, rows=ROWS):
    """The size of the file does not depend on its `middle` value."""
    e = np.arange(rows) % 9 + 1.0
    e[rows // 2] = middle
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".csv"):
        np.savetxt(path, np.c_[np.arange(rows), e], "%d,%.1f", header="id,e", comments="")
    else:
        pq.write_table(
            pa.table({"id": np.arange(rows), "e": e}), path, use_dictionary=False, compression=None
        )


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("changed", ["in/a", "table"])
def test_an_input_or_table_that_is_newer_than_its_output_is_scored_again(suffix, changed):
    for name in ("in/a", "in/b", "table"):
        write(f"{name}.{suffix}")
    source = {"files": "in", "join": {"t": {"files": f"table.{suffix}", "key": "id"}}}
    predict(predict=source, event={"y": "e + t.e"})
    kept = os.stat("out/b.parquet").st_ino
    write(f"{changed}.{suffix}", middle=7)
    predict(predict=source, event={"y": "e + t.e"})
    assert read("out/a.parquet")["prediction"][ROWS // 2] == 24
    assert (os.stat("out/b.parquet").st_ino == kept) == (changed == "in/a")


def test_an_input_whose_store_tells_no_time_keeps_its_output():
    write("in/a.parquet", rows=100)
    source = f"zip://*.parquet::{shutil.make_archive('inputs', 'zip', 'in')}"
    predict(predict=source)
    kept = os.stat("out/a.parquet").st_ino
    predict(predict=source)
    assert os.stat("out/a.parquet").st_ino == kept


def test_a_text_file_that_changed_and_kept_its_time_is_refused():
    write("in/a.csv")
    predict()
    write("in/a.csv", middle=7)
    os.utime("in/a.csv", (1, 1))
    with pytest.raises(DataError, match=r"a\.parquet was not made"):
        predict()


def test_a_resume_on_a_text_file_that_changed_in_the_middle_is_refused():
    write("in/a.csv")
    settings = {"train": "in", "event": {"y": "e"}}
    loader = EventDataModule(**settings).train_dataloader()
    next(iter(loader))
    state = loader.state_dict()
    write("in/a.csv", middle=7)
    with pytest.raises(DataError, match="the text of the files"):
        EventDataModule(**settings).train_dataloader().load_state_dict(state)


def scaled_by(factor):
    return {"transform": lambda events: ak.with_field(events, factor * events.e, "e"), "columns": ["e"]}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (scaled_by(1), scaled_by(1.05)),
        (scaled_by(1) | {"cut": "e > 2"}, scaled_by(0.5) | {"cut": "e > 2"}),
        ({}, {"model": Negating()}),
        ({}, {"model": Scaling(factor=2.0001)}),
        ({}, {"model": Scaling(cut=0.6)}),
        ({}, {"predict": {"files": "in", "csv": {"null_values": ["9.0"]}}}),
    ],
)
@every_format
def test_an_output_of_other_code_or_options_is_refused(before, after, suffix):
    write("in/a.csv", rows=100)
    common = {"path": f"out/{{stem}}{suffix}", "missing": 0}
    for _ in range(2):
        predict(**common | before)
    with pytest.raises(DataError, match=f"a{suffix} was not made by this"):
        predict(**common | after)


def test_a_method_that_was_edited_is_seen(monkeypatch):
    write("in/a.parquet", rows=100)
    predict()
    monkeypatch.setattr(Scaling, "predict_step", lambda self, batch: 2 * batch["y"] + 0.1)
    with pytest.raises(DataError, match="predicts other values"):
        predict()


@pytest.mark.parametrize(
    "step",
    [lambda y: y + torch.rand_like(y), lambda y: y - y.mean(), lambda y: y * (1 + 1e-5 * torch.rand(()))],
)
def test_a_model_that_never_gives_the_same_twice_carries_on(step, monkeypatch):
    write("in/a.parquet", rows=100)
    monkeypatch.setattr(Scaling, "predict_step", lambda self, batch: step(batch["y"]))
    predict()
    write("in/b.parquet", rows=100)
    predict()
    assert len(read("out/b.parquet")["prediction"]) == 100


def test_a_folder_s_value_counts_if_it_is_read():
    write("in/run=1/year=2023/a.parquet", rows=100)
    settings = {"event": {"y": "where(entry() < 90, e, year)"}}
    predict(**settings)
    os.rename("in/run=1", "in/run=2")
    predict(**settings)
    os.rename("in/run=2/year=2023", "in/run=2/year=2024")
    with pytest.raises(DataError, match="was not made"):
        predict(**settings)


@every_format
@pytest.mark.parametrize("share", [0.3, 0.7, 0.999])
def test_an_output_that_was_cut_short_is_refused(suffix, share):
    write("in/a.parquet")
    predict(path=f"out/{{stem}}{suffix}")
    os.truncate(f"out/a{suffix}", int(os.path.getsize(f"out/a{suffix}") * share))
    with pytest.raises(DataError, match=f"a{suffix} is cut short"):
        predict(path=f"out/{{stem}}{suffix}")


@every_format
def test_the_outputs_of_release_0_3_are_kept(suffix, monkeypatch):
    monkeypatch.chdir(shutil.copytree(record_sources.FOLDER, "stored"))
    released = read(f"scores/b{suffix}")
    os.remove(f"scores/b{suffix}")
    os.utime(f"scores/a{suffix}")
    kept = Path(f"scores/a{suffix}").read_bytes()
    record_sources.predict(f"scores/{{stem}}{suffix}", skip_existing=True)
    assert Path(f"scores/a{suffix}").read_bytes() == kept
    assert read(f"scores/b{suffix}")["twice"] == released["twice"]
