"""Files that are read whole: by the user's `reader`, and NumPy's, JSON lines and compressed XYZ."""

import gzip
import json
import pickle
import random
import traceback
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import ase.io
import awkward as ak
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from jaggraph import DataError, EventDataModule, Join, PredictionWriter, Source
from tests.loader.lightning.recorder import Mean
from tests.reference import as_awkward, as_rank, assert_same, entries, random_events, write_events

EVENTS = random_events(np.random.default_rng(0), 600)
PARTS = [EVENTS[:250], EVENTS[250:251], EVENTS[251:]]
SETTINGS = {
    "nodes": {"x": ["e", "kind"], "pos": ["u", "v"]},
    "event": {"y": "label", "id": "id"},
    "cut": "mass > 3",
}
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def load(path):
    return pickle.loads(Path(path).read_bytes())


def whole(source, **settings):
    return EventDataModule(test=source, batch_size=10**6, **SETTINGS | settings).preview("test")


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for number, part in enumerate(PARTS):
        (folder / f"part{number}.pkl").write_bytes(pickle.dumps(part))
    (folder / "README.md").write_text("Three files.")
    return folder


@pytest.fixture
def expected(tmp_path):
    return whole(write_events(tmp_path / "a.parquet", EVENTS))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("jaggraph._dataset.row_groups.GROUP_ROWS", 90)
    monkeypatch.setattr("jaggraph._formats.converted._BLOCK_BYTES", 3000)


@pytest.mark.parametrize("as_table", [list, pd.DataFrame, as_awkward, ak.from_iter, pa.Table.from_pylist])
def test_a_reader_may_return_any_table(folder, expected, as_table, small_blocks):
    assert_same(whole(Source(folder, reader=lambda path: as_table(load(path)))), expected)


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_the_guarantees_hold_and_each_file_is_read_once(folder, workers, small_blocks, forked, tmp_path):
    def shuffling(path):
        with (tmp_path / "calls").open("a") as calls:
            print(path, file=calls)
        events = load(path)
        random.shuffle(events)  # Each rank and each run must get the same order.
        return events

    def module(rank):
        settings = SETTINGS | {"val": 0.2, "batch_size": 20, "shuffle_buffer": 100, "num_workers": workers}
        return as_rank(EventDataModule(Source(folder, reader=shuffling), **settings), rank, 2)

    def ids(batches):
        return [number for batch in batches for number in batch.id.tolist()]

    data = module(0)
    epochs = [ids(data.train_dataloader()) for _ in range(2)]
    validated = ids(data.val_dataloader())
    assert len((tmp_path / "calls").read_text().split()) == 3
    assert epochs[0] != epochs[1]

    first = module(1).train_dataloader()
    batches = list(islice(first, 3))
    second = module(1).train_dataloader()
    second.load_state_dict(first.state_dict())
    batches += second
    assert ids(batches) == ids(module(1).train_dataloader())
    assert len(batches) == len(first) == len(data.train_dataloader()) == len(first.dataset) // 40

    validated += ids(module(1).val_dataloader())
    seen = epochs[0] + ids(batches) + validated
    assert len(set(seen)) == len(seen)
    assert len(validated) + len(first.dataset) == sum(event["mass"] > 3 for event in EVENTS)


def test_an_edited_reader_is_seen_by_the_index_and_the_cache(folder, tmp_path):
    def masses(shift):
        source = Source(
            folder, reader=lambda path: [event | {"mass": event["mass"] + shift} for event in load(path)]
        )
        data = EventDataModule(test=source, event={"m": "mass"}, cut="mass > 20", cache=tmp_path / "cache")
        return torch.cat([batch["m"] for batch in data.test_dataloader()]).tolist()

    for shift in (0, 5, 0):
        assert masses(shift) == [event["mass"] + shift for event in EVENTS if event["mass"] + shift > 20]


def test_a_reader_goes_with_grouping_joins_folders_and_the_writer(tmp_path):
    (tmp_path / "in/label=1").mkdir(parents=True)
    (tmp_path / "in/label=1/hits.dat").write_text("1 0.5\n1 1.5\n2 2.5\n")
    pq.write_table(pa.table({"event": [2, 1], "y": [20, 10]}), tmp_path / "in/truth.parquet")
    source = Source(
        tmp_path / "in",
        reader=lambda path: pd.read_csv(path, sep=" ", names=["event", "e"]),
        group_by="event",
        join={"truth": Join(tmp_path / "in/truth.parquet", key="event")},
    )

    class Model(LightningModule):
        def predict_step(self, batch):
            return batch.y

    data = EventDataModule(predict=source, nodes=["e"], event={"y": "truth.y + label"})
    writer = PredictionWriter(tmp_path / "out/{stem}.parquet", columns=["e"])
    Trainer(callbacks=[writer], **QUIET).predict(Model(), data)
    (output,) = (tmp_path / "out").iterdir()
    assert pq.read_table(output).to_pydict() == {
        "entry": [0, 1],
        "prediction": [11, 21],
        "e": [[0.5, 1.5], [2.5]],
    }


def test_a_remote_file_is_passed_as_a_local_copy_that_does_not_stay(folder, expected):
    fsspec.filesystem("memory").put(str(folder), f"/{folder.parent.name}", recursive=True)
    paths = []
    assert_same(
        whole(Source(f"memory://{folder.parent.name}", reader=lambda path: paths.append(path) or load(path))),
        expected,
    )
    assert [Path(path).name for path in paths] == ["part0.pkl", "part1.pkl", "part2.pkl"]
    assert not any(Path(path).exists() for path in paths)


def test_structs_keep_their_names_for_transform(folder):
    class Point(ak.Array):
        @property
        def total(self):
            return self.u + self.v

    def reader(path):
        events = as_awkward(load(path))
        return {"p": ak.zip({"u": events.u, "v": events.v}, with_name="point"), "id": events.id}

    def transform(events):
        return {"total": ak.Array(events.p, behavior={("*", "point"): Point}).total}

    for each in (reader, lambda path: ak.Array(reader(path))):
        data = EventDataModule(test=Source(folder, reader=each), transform=transform, nodes={"x": "total"})
        assert data.preview("test", [0]).x.tolist() == [
            u + v for u, v in zip(EVENTS[0]["u"], EVENTS[0]["v"], strict=True)
        ]


def test_one_file_may_hold_all_splits(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.ones((5, 2)), x_val=np.zeros((3, 2)))
    sources = {name: Source(tmp_path / "a.npz", define={"x": f"x_{name}"}) for name in ("train", "val")}
    data = EventDataModule(**sources, nodes=["x"])
    assert [data.preview(name).x.sum() for name in sources] == [10, 0]


def test_a_checkpoint_asks_for_the_reader_again(folder, tmp_path):
    data = EventDataModule(Source(folder, reader=load), test=0.2, **SETTINGS)
    trainer = Trainer(max_steps=1, enable_checkpointing=False, **QUIET)
    trainer.fit(Mean(), data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")

    restored = EventDataModule.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert restored.to_batch(EVENTS[:50]).num_graphs > 0
    with pytest.raises(DataError, match="a reader, which is never saved"):
        restored.preview("test")
    again = EventDataModule.load_from_checkpoint(tmp_path / "a.ckpt", train=Source(folder, reader=load))
    assert entries(again.test_dataloader()) == entries(data.test_dataloader())

    reordered = Source(folder, reader=lambda path: load(path)[::-1])
    with pytest.raises(DataError, match="not where they were"):
        EventDataModule.load_from_checkpoint(tmp_path / "a.ckpt", train=reordered).test_dataloader()


def test_an_error_names_the_reader_and_the_file_and_keeps_the_traceback(folder):
    def failing(path):
        return {}["absent"]

    with pytest.raises(KeyError, match=r"reader failed on .*part0\.pkl") as caught:
        whole(Source(folder, reader=failing))
    assert 'return {}["absent"]' in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "not this NoneType"),
        (np.ones(3), "Give it a name"),
        ({"a": [1], "b": []}, "has 0 values"),
        (ak.Array([1]), "no fields"),
    ],
)
def test_a_wrong_result_is_an_error(folder, returned, message):
    with pytest.raises(DataError, match=rf"what reader returns for .*part0\.pkl.*{message}"):
        whole(Source(folder, reader=lambda path: returned))


def test_a_file_may_have_no_events(folder, expected):
    (folder / "empty.pkl").write_bytes(pickle.dumps([]))
    for as_table in (list, pd.DataFrame, ak.Array):
        assert_same(
            whole(Source(folder, reader=lambda path, as_table=as_table: as_table(load(path)))), expected
        )


def test_a_reader_that_cannot_work_is_refused_at_once(folder):
    for files, reader, message in [
        (folder, "load", "must be a function"),
        (folder, lambda: 1, "its parameters are"),
        (pd.DataFrame({"a": [1]}), load, "events in memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            EventDataModule({"files": files, "reader": reader})


def test_a_folder_of_several_kinds_of_file_asks_which(folder, expected):
    (folder / "scaler.json").write_text("{}")
    with pytest.raises(DataError, match=r'Name one format: ".*/\*\.pkl" or'):
        whole(Source(folder, reader=load))
    assert_same(whole(Source(folder / "*.pkl", reader=load)), expected)


# The formats that need no reader


@pytest.mark.parametrize("suffix", [".jsonl", ".ndjson.gz", ".JSONL", ".json"])
def test_json_lines(tmp_path, suffix, expected):
    (tmp_path / "data").mkdir()
    for number, part in enumerate(PARTS):
        text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, part))
        content = gzip.compress(text.encode()) if suffix.endswith("gz") else text.encode()
        (tmp_path / "data" / f"{number}{suffix}").write_bytes(content)
    assert_same(whole(tmp_path / "data"), expected)


def test_other_json_is_sent_to_a_reader(tmp_path, expected):
    (tmp_path / "a.json").write_text(json.dumps(EVENTS))
    with pytest.raises(DataError, match=r"cannot be read as JSON lines.*reader="):
        whole(tmp_path / "a.json")
    assert_same(
        whole(Source(tmp_path / "a.json", reader=lambda path: json.loads(Path(path).read_text()))), expected
    )


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    p4 = np.random.default_rng(0).normal(size=(30, 5, 4))
    p4[::2, 3:] = 0
    notes = {"names": np.array(["E", "px"]), "version": 2, "objects": np.array([{}] * 30)}
    save(tmp_path / "a.npz", p4=p4, label=np.arange(30), **notes)
    nodes = {"x": "float64(p4)", "cut": "p4[:, 0] != 0"}
    batch = whole(tmp_path, nodes=nodes, event={"y": "label"}, cut=None)
    assert batch.x.tolist() == p4[p4[..., 0] != 0].tolist()
    assert batch.y.tolist() == list(range(30))
    for name, reason in [("objects", "pickled"), ("version", "single value"), ("names", "has 2 rows")]:
        with pytest.raises(DataError, match=f'"{name}".*{reason}'):
            whole(tmp_path, nodes=nodes, event={"y": "label", "other": name}, cut=None)


def test_npy(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(12.0).reshape(2, 3, 2))
    np.save(tmp_path / "y.npy", np.array([(7, 0.5), (8, 1.5)], [("label", "i4"), ("w", "f8")]))
    source = Source(tmp_path / "x.npy", join={"y": Join(tmp_path / "y.npy")})
    batch = whole(source, nodes={"x": "data"}, event={"y": "y.label"}, cut=None)
    assert (batch.x.flatten().tolist(), batch.y.tolist()) == (list(range(12)), [7, 8])


def test_no_pickle_is_ever_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    np.save(tmp_path / "a.npy", np.array([Trap()]))
    np.savez(tmp_path / "b.npz", a=np.array([Trap()]))
    (tmp_path / "c.npz").write_bytes(pickle.dumps(Trap()))
    for name in ("a.npy", "b.npz", "c.npz"):
        with pytest.raises(DataError, match=name):
            whole(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("codec", ["gz", "bz2", "zst"])
def test_compressed_xyz(tmp_path, codec):
    structures = [
        ase.Atoms("H" * n, np.eye(3)[:n] * n, info={"energy": -n} if n > 1 else {}) for n in (3, 1, 2)
    ]
    ase.io.write(tmp_path / "a.xyz", structures)
    with pa.output_stream(tmp_path / f"b.xyz.{codec}") as stream:
        stream.write((tmp_path / "a.xyz").read_bytes())
    settings = {"nodes": {"pos": "positions"}, "event": {"y": "fill(energy, 9)"}, "cut": None}
    assert_same(whole(tmp_path / f"b.xyz.{codec}", **settings), whole(tmp_path / "a.xyz", **settings))
    with pytest.raises(DataError, match="may hold events"):
        whole(tmp_path, **settings)


def test_in_a_folder_they_are_data_only_if_nothing_else_is(tmp_path, expected):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "info.json").write_text('{"about": "jets"}')
    (folder / "events.jsonl").write_text("\n".join(map(json.dumps, EVENTS[:10])))
    assert whole(folder, cut=None).num_graphs == 10
    np.savez(folder / "scaler.npz", mean=np.ones(3))
    with pytest.raises(DataError, match="Name one format"):
        whole(folder)
    write_events(folder / "events.parquet", EVENTS)
    assert_same(whole(folder), expected)


def test_a_note_is_not_taken_for_the_data_of_an_unknown_format(tmp_path):
    (tmp_path / "info.json").write_text('{"about": "jets"}')
    (tmp_path / "events.lhe").write_text("<event>")
    with pytest.raises(DataError, match=r"events\.lhe may hold events.*reader="):
        whole(tmp_path)


@dataclass
class FirstEvents:
    count: int

    def __call__(self, path):
        return load(path)[: self.count]


def test_a_reader_may_be_a_dataclass(folder):
    assert whole(Source(folder, reader=FirstEvents(1)), cut=None).id.tolist() == [0, 250, 251]


@pytest.mark.parametrize(
    ("name", "stem"), [("top.pkl", "top"), ("top.a.PKL.gz", "top.a"), ("top.7", "top.7"), ("top", "top")]
)
def test_the_stem_of_a_readers_file_has_no_suffix(tmp_path, name, stem):
    (tmp_path / name).write_bytes(pickle.dumps(EVENTS))
    source = Source(tmp_path / name, reader=load)
    assert len(whole(source, cut=f"file() == '{stem}'").id) == len(EVENTS)
