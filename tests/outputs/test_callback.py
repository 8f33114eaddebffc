import datetime
import os
import threading

import awkward as ak
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from jaggraph import DataError, EventDataModule, PredictionWriter
from jaggraph._outputs import alignment, run
from jaggraph._workers import Team
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.reference import random_events, sized_module, write_events, write_sized


def predict(data, function, path, trainer=(), **arguments):
    class Model(Recorder):
        def predict_step(self, batch, index, dataloader_idx=0):
            return function(batch)

    writer = PredictionWriter(path, **arguments)
    quiet_trainer(callbacks=[writer], **dict(trainer)).predict(Model(), data, return_predictions=False)
    return ak.from_parquet(path)


@pytest.mark.parametrize("pad", [None, {}, {"length": 3, "mode": "wrap"}])
@pytest.mark.parametrize("size", [{"batch_size": 4}, {"node_budget": 9, "separate_groups": True}])
def test_every_row_and_node_gets_its_own_value_or_null(tmp_path, monkeypatch, pad, size):
    monkeypatch.setattr(alignment, "_GROUP_BYTES", 500)
    events = random_events(np.random.default_rng(0), 60)
    files = {str(n): write_events(tmp_path / f"{n}.parquet", events[n : n + 30], 7) for n in (0, 30)}
    nodes = {"x": ["e", "u"], "cut": "kind != 1", "sort_by": "-e", "limit": 3}
    cut = "mass > 9 and not 6 < id < 15 and id < 58"
    data = EventDataModule(
        predict=files, nodes=nodes, event={"pair": ["id", "mass"]}, cut=cut, pad=pad, **size
    )
    out = tmp_path / "out/scores.parquet"
    rows = predict(data, lambda b: {"pair": b["pair"], "x": b["x"]}, out, per_node=["x"], columns=["kind"])
    for row, event in zip(rows.to_list(), events, strict=True):
        kept = sorted((j for j, kind in enumerate(event["kind"]) if kind != 1), key=lambda j: -event["e"][j])[
            :3
        ]
        x = [[e, event["u"][j]] if j in kept else None for j, e in enumerate(event["e"])]
        passed = event["mass"] > 9 and not 6 < event["id"] < 15 and event["id"] < 58
        outputs = {"pair": [event["id"], event["mass"]], "x": x} if passed else {"pair": None, "x": None}
        assert row == {"entry": event["id"], "kind": event["kind"]} | outputs
    assert os.listdir(out.parent) == ["scores.parquet"]
    assert pq.read_metadata(out).num_row_groups > 1
    assert pq.read_schema(out).metadata[b"jaggraph.predictions"] == b"1"


def test_columns_are_copied_exactly_from_files_of_different_types(tmp_path):
    rows = [
        {
            "id": 2**53 + 1,
            "big": 2**64 - 1,
            "name": "é",
            "jets": [{"pt": 0.5}],
            "wait": datetime.timedelta(1),
        },
        {"id": None, "big": 0, "name": None, "jets": [], "wait": datetime.timedelta(0, 0, 7)},
    ]
    (tmp_path / "in").mkdir()
    for n, (lists, real) in enumerate([(pa.list_, pa.float32()), (pa.large_list, pa.float64())]):
        types = [pa.int64(), pa.uint64(), pa.string(), lists(pa.struct({"pt": real})), pa.duration("us")]
        pq.write_table(
            pa.Table.from_pylist(rows, pa.schema(zip(rows[0], types, strict=True))),
            tmp_path / f"in/{n}.parquet",
        )
    data = EventDataModule(predict=tmp_path / "in", nodes={"x": "jets.pt"})
    predict(data, lambda b: b.entry.bfloat16(), tmp_path / "out.parquet", columns=list(rows[0]))
    expected = [{"entry": n, "prediction": n} | row for n, row in enumerate(rows * 2)]
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == expected


def test_an_output_is_per_node_only_if_it_is_declared(tmp_path):
    events = ak.Array({"a": [[1.0, 2.0], []], "b": [[], [3.0, 4.0]]})
    data = EventDataModule(predict=events, nodes={"a": {"x": "a"}, "b": {"x": "b"}})

    def outputs(batch):
        return {"whole": batch["a"].x, "each": batch["b"].x}

    rows = predict(data, outputs, tmp_path / "out.parquet", per_node={"each": "b"})
    assert (rows.whole.to_list(), rows.each.to_list()) == ([1, 2], [[], [3, 4]])
    with pytest.raises(ValueError, match=r"give {output: collection}"):
        predict(data, outputs, tmp_path / "other.parquet", per_node=["each"])


@pytest.mark.parametrize(
    ("function", "arguments", "reason"),
    [
        (lambda b: b.x, {}, r'pass per_node=\["prediction"\]'),
        (lambda b: {"s": b.y}, {"per_node": ["s"]}, r"begins with \[8\]"),
        (lambda b: {"score": b.y}, {"per_node": ["scores"]}, 'Did you mean "score"'),
        (lambda b: [b.y], {}, "a tensor or a dict"),
        (lambda b: {"id": b.y}, {"columns": ["id"]}, "both an output and a column"),
        (lambda b: b.y, {"columns": ["idd"]}, 'no column "idd"'),
        (lambda b: b.y, {"columns": ["z*"]}, r'no column matches "z\*"'),
        (lambda b: b.y if b.entry[0] else b.y.float(), {}, "same types"),
        (lambda b: b.y, {"trainer": {"limit_predict_batches": 1}}, "unset limit_predict_batches"),
        (lambda b: b.y if b.entry[0] < 8 else torch.ones(int("crash")), {}, "crash"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing(tmp_path, function, arguments, reason):
    data = sized_module(predict=write_sized(tmp_path / "in.parquet", [2] * 12), batch_size=4)
    with pytest.raises(ValueError, match=reason):
        predict(data, function, tmp_path / "out.parquet", **arguments)
    assert os.listdir(tmp_path) == ["in.parquet"]


def test_nothing_is_overwritten_unasked_and_an_input_never(tmp_path):
    data, out = sized_module(predict=write_sized(tmp_path / "in.parquet", [2] * 3)), tmp_path / "out.parquet"
    out.write_text("earlier")
    with pytest.raises(DataError, match="exists"):
        predict(data, lambda b: b.y, out)
    with pytest.raises(ZeroDivisionError):
        predict(data, lambda b: 1 / 0, out, overwrite=True)
    assert out.read_text() == "earlier"
    assert len(predict(data, lambda b: b.y, out, overwrite=True)) == 3
    with pytest.raises(DataError, match="one of the input files"):
        predict(data, lambda b: b.y, tmp_path / "in.parquet", overwrite=True)


@pytest.mark.parametrize("name", ["p.root.gz", "p.NPZ", "p.csv.gz", "p.arrow", "memory://out/p.feather"])
def test_the_suffix_of_another_format_is_refused(name):
    with pytest.raises(ValueError, match=r"writes Parquet, ROOT or HDF5, but .* ends in"):
        PredictionWriter(name)
    PredictionWriter(f"{name}.parquet")


def test_columns_take_globs(tmp_path):
    row = {"a_1": 1, "b": 2, "a_2": [3], "jets": [{"pt": 4, "phi": 5, "m": 6}], "c[0]": 7, "c0": 8}
    data = EventDataModule(predict=ak.Array([row]), event={"y": "b"})
    rows = predict(
        data, lambda b: b["y"], tmp_path / "out.parquet", columns=["a_*", "jets.p*", "c[0]", "a_1"]
    )
    copied = {"a_1": 1, "a_2": [3], "jets": [{"pt": 4, "phi": 5}], "c[0]": 7}
    assert rows.to_list() == [{"entry": 0, "prediction": 2} | copied]


def test_a_url_gets_the_whole_file_or_nothing(tmp_path, monkeypatch):
    fs, folder = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    url = f"memory://{folder}/out.parquet"
    data = sized_module(predict=write_sized(tmp_path / "in.parquet", [2] * 12), batch_size=4)

    def fail_halfway(*arguments):
        arguments[-1].write(b"PAR1")
        assert not fs.exists(url)
        raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run, "write_tables", fail_halfway)
        predict(data, lambda b: b.entry, url)
    assert fs.find(folder) == []
    assert predict(data, lambda b: 2 * b.entry, url).prediction.to_list() == list(range(0, 24, 2))
    assert fs.find(folder) == [f"{folder}/out.parquet"]
    with pytest.raises(DataError, match="exists"):
        predict(data, lambda b: b.entry, url)
    with pytest.raises(DataError, match="one of the input files"):
        predict(
            EventDataModule(predict=url, event={"y": "prediction"}), lambda b: b["y"], url, overwrite=True
        )
    fs.rm(folder, recursive=True)


def test_a_place_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    data = sized_module(predict=write_sized(tmp_path / "in.parquet", [2]))
    with pytest.raises(DataError, match=r"cannot write \S*in.parquet/out.parquet"):
        predict(data, lambda b: 1 / 0, tmp_path / "in.parquet/out.parquet")


def test_ranks_keep_meeting_during_a_long_merge_so_that_no_wait_times_out(monkeypatch):
    monkeypatch.setattr(run, "_MEETING_SECONDS", 0.001)
    meetings, merged = threading.Semaphore(0), []

    def gather(value):
        meetings.release()
        return [value, (False, None)]

    def merge():
        merged.append(all(meetings.acquire(timeout=30) for _ in range(5)))

    run._on_rank_zero(Team(0, 2, gather), merge)
    assert merged == [True]
    with pytest.raises(ZeroDivisionError):
        run._on_rank_zero(Team(0, 2, gather), lambda: 1 / 0)


def test_a_suffix_before_the_stem_does_not_choose_a_format_that_is_only_read(tmp_path):
    ak.to_parquet(ak.Array({"a": [1.0, 2.0]}), tmp_path / "in.parquet")
    data = EventDataModule(predict=str(tmp_path / "in.parquet"), event={"a": "a"})

    class Model(Recorder):
        def predict_step(self, batch, index):
            return batch["a"]

    quiet_trainer(callbacks=[PredictionWriter(tmp_path / "out/p.csv{stem}")]).predict(Model(), data)
    assert pq.read_table(tmp_path / "out/p.csvin")["prediction"].to_pylist() == [1.0, 2.0]
