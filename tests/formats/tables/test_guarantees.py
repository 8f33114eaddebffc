"""Hits in any order that span row groups and files, with side tables of every kind, against pandas."""

import errno
import fcntl
import warnings
from itertools import chain, islice
from pathlib import Path

import awkward as ak
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph import DataError, EventDataModule, Join, PredictionWriter, Source
from jaggraph._files import store as tables
from jaggraph._formats import derived, gathering, grouping, key_index, row_sorting, side_table
from jaggraph._formats.parquet import ParquetReader
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.reference import as_rank, entries

pytestmark = pytest.mark.filterwarnings("error::UserWarning:jaggraph")
KEYS = [
    lambda n: {"id": n - 20},
    lambda n: {"id": n.astype(np.uint64) + np.uint64(2**63)},
    lambda n: {"id": ["é" * (i % 3) + "0" * (i // 3) for i in n]},
    lambda n: {"run": (n // 7).astype(np.int16), "id": [f"{i % 7}, " for i in n]},
]
RECIPE = {
    "nodes": {"x": ["t", "sensor.z", "origin.w"]},
    "event": {"y": "truth.energy", "n": "count(tracks.p)", "p": "sum(tracks.p)", "old": "scores.s", "k": "k"},
    "num_workers": 0,
}


def in_files(folder, frame, rng, count, cuts=None):
    cuts = [0, *np.sort(rng.integers(0, len(frame) + 1, count - 1) if cuts is None else cuts), len(frame)]
    Path(folder).mkdir()
    table = pa.Table.from_pandas(frame, preserve_index=False)
    for n in range(len(cuts) - 1):
        pq.write_table(
            table[cuts[n] : cuts[n + 1]], f"{folder}/{n}.parquet", row_group_size=int(rng.integers(1, 40))
        )
    return folder


@pytest.fixture(params=["consecutive", "shuffled"])
def random_source(request, monkeypatch):
    return lambda seed: make_source(seed, monkeypatch, shuffled=request.param == "shuffled")


def make_source(seed, monkeypatch, shuffled):
    """A source, and each event's tensors as pandas finds them. Some seeds make every table a large one."""
    rng, keys_of = np.random.default_rng(seed), KEYS[seed % 4]
    monkeypatch.setattr(grouping, "GROUP_EVENTS", int(rng.choice([1, 4])))
    monkeypatch.setattr(derived, "STEP_ROWS", int(rng.choice([7, 1000])))
    if seed % 3:
        monkeypatch.setattr(side_table, "MEMORY_ROWS", 0)
        monkeypatch.setattr(side_table, "MEMORY_BYTES", 0)
        monkeypatch.setattr(side_table, "_MOST_DECODED", 8 if seed % 3 == 1 else 10**9)
        monkeypatch.setattr(key_index, "PIECE_BYTES", 200)
        monkeypatch.setattr(row_sorting, "PIECE_BYTES", 500)
        monkeypatch.setattr(gathering, "BLOCK_BYTES", 200)
        monkeypatch.setattr(gathering, "KEPT_ROWS", 0)
    ids = rng.permutation(60)[:24] if seed % 2 else np.arange(24)
    each = ids.repeat(sizes := rng.choice([1, 1, 2, 5, 30], 24))
    key, place = list(keys_of(each)), np.arange(len(each)) - (sizes.cumsum() - sizes).repeat(sizes)
    hits = pd.DataFrame(
        keys_of(each) | {"hit": place, "s": rng.integers(0, 9, len(each)), "t": rng.random(len(each))}
    )
    truth = pd.DataFrame(keys_of(rng.permutation(60)) | {"energy": rng.random(60)})
    sensors = pd.DataFrame({"sensor_id": rng.permutation(9), "z": rng.random(9)})
    origin = hits[[*key, "hit"]].assign(w=rng.random(len(hits))).sample(frac=1, random_state=seed)
    tracks = pd.DataFrame(keys_of(rng.integers(0, 60, 90)) | {"p": rng.integers(1, 99, 90)})
    scores = pd.DataFrame({"s": rng.random(24)})
    sensors.to_csv("sensors.csv", index=False)
    # An event that begins a file and goes on in the next gets a warning, so no such cut is made.
    cuts = []
    for cut in np.sort(rng.integers(0, len(each) + 1, 5)):
        start = cuts[-1] if cuts else 0
        cuts += [cut] * bool(cut in (start, len(each)) or each[cut] != each[start] or place[start])
    if shuffled:
        hits = hits.sample(frac=1, random_state=seed + 1)
    source = Source(
        in_files("hits", hits, rng, 0, cuts),
        group_by=key,
        join={
            "truth": Join(in_files("truth", truth, rng, 3), key),
            "sensor": Join("sensors.csv", {"s": "sensor_id"}),
            "origin": Join(in_files("origin", origin, rng, 2), [*key, "hit"]),
            "tracks": Join(in_files("tracks", tracks, rng, 2), key, many=True),
            "scores": Join(in_files("scores", scores, rng, 3)),
        },
        define={"k": "2 * count(t)"},
    )
    merged = (
        hits.merge(sensors, "left", left_on="s", right_on="sensor_id")
        .merge(origin, "left")
        .merge(truth, "left")
    )
    expected = []
    for (_, rows), old in zip(merged.groupby(key, sort=False), scores["s"], strict=True):
        own = rows[key][:1].merge(tracks)["p"]
        event = {"y": rows["energy"].iloc[0], "n": len(own), "p": own.sum(), "old": old, "k": 2 * len(rows)}
        expected.append(event | {"x": rows[["t", "z", "w"]].to_numpy(), "id": rows["id"].tolist()[0]})
    return source, expected


def checked(batches, expected):
    """The entries of each batch, whose tensors must be those of the reference."""
    batches = list(batches)
    for batch in batches:
        own = [expected[entry] for entry in batch.entry.tolist()]
        assert batch.ptr.diff().tolist() == [len(event["x"]) for event in own]
        assert batch.x.tolist() == np.concatenate([event["x"] for event in own]).astype(np.float32).tolist()
        for name in RECIPE["event"]:
            assert batch[name].tolist() == np.float32([event[name] for event in own]).tolist()
    return entries(batches)


@pytest.mark.parametrize("seed", range(12))
def test_ranks_take_equal_steps_and_evaluate_every_event_once(seed, random_source):
    source, expected = random_source(seed)
    settings = RECIPE | {"train": source, "val": source, "shuffle_buffer": 6, "num_workers": seed % 2 * 2}
    settings |= {"node_budget": 40, "cut": "truth.energy > 0.2"} if seed % 4 > 1 else {"batch_size": 4}
    passing = [n for n, event in enumerate(expected) if "cut" not in settings or event["y"] > 0.2]
    modules = [as_rank(EventDataModule(**settings), rank, 2) for rank in range(2)]
    with pytest.warns(UserWarning, match="val has the same files as train"):
        ranks = [checked(data.train_dataloader(), expected) for data in modules]
        evaluated = [
            n for data in modules for batch in checked(data.val_dataloader(), expected) for n in batch
        ]
    assert (
        {len(each) for each in ranks} == {len(data.train_dataloader()) for data in modules} == {len(ranks[0])}
    )
    seen = [n for each in ranks for batch in each for n in batch]
    assert (
        len(seen) == len(set(seen)) and set(seen) <= set(passing) and ("cut" in settings or len(seen) == 24)
    )
    assert evaluated == passing


@pytest.mark.parametrize("seed", [1, 6])
def test_a_run_resumes_from_every_step_and_on_other_ranks(seed, random_source):
    source, expected = random_source(seed)

    def loader(rank, world, state=None):
        data = EventDataModule(train=source, batch_size=6 // world, shuffle_buffer=5, **RECIPE)
        made = as_rank(data, rank, world).train_dataloader()
        if state:
            made.load_state_dict(state)
        return made

    whole = entries(loader(0, 1))
    for step in range(1, len(whole)):
        list(islice(stopped := loader(0, 1), step))
        assert checked(loader(0, 1, stopped.state_dict()), expected) == whole[step:]
        rest = (
            n
            for rank in range(2)
            for b in checked(loader(rank, 2, stopped.state_dict()), expected)
            for n in b
        )
        assert sorted(rest) == sorted(chain(*whole[step:]))


def test_the_cache_serves_until_any_table_changes(random_source, monkeypatch):
    source, expected = random_source(0)

    def epoch():
        data = EventDataModule(test=source, cache="cache", batch_size=5, **RECIPE)
        return data.test_dataloader()

    checked(old := epoch(), expected)
    with monkeypatch.context() as patch:
        patch.setattr(derived.Extended, "read", None)
        assert sum(map(len, checked(epoch(), expected))) == 24
    sensors = pd.read_csv("sensors.csv", float_precision="round_trip")
    sensors.assign(z=-sensors["z"]).to_csv("sensors.csv", index=False)
    with pytest.raises(DataError, match=r"sensors\.csv has changed"):
        list(old)
    checked(epoch(), [event | {"x": event["x"] * [1, -1, 1]} for event in expected])


@pytest.mark.parametrize("seed", [2, 4])
def test_predictions_have_a_row_for_each_event_and_a_value_for_each_hit(seed, random_source):
    class Model(Recorder):
        def predict_step(self, batch, index):
            return {"first": batch.x[:, 0], "y": batch.y}

    source, expected = random_source(seed)
    settings = RECIPE | {"nodes": RECIPE["nodes"] | {"cut": "t > 0.3", "sort_by": "sensor.z"}}
    data = EventDataModule(predict=source, cut="count(t) != 2", batch_size=5, **settings)
    writer = PredictionWriter("out.parquet", per_node=["first"], columns=["id", "truth.energy", "k"])
    quiet_trainer(callbacks=[writer]).predict(Model(), data, return_predictions=False)
    for entry, (row, event) in enumerate(
        zip(ak.from_parquet("out.parquet").to_list(), expected, strict=True)
    ):
        made = {
            "first": [np.float32(t) if t > 0.3 else None for t in event["x"][:, 0]],
            "y": np.float32(event["y"]),
        }
        copied = {"entry": entry, "id": event["id"], "truth.energy": event["y"], "k": event["k"]}
        assert row == copied | (dict.fromkeys(made) if len(event["x"]) == 2 else made)
    with pytest.raises(ValueError, match="truth"):
        quiet_trainer(callbacks=[PredictionWriter("truth/new.parquet")]).predict(Model(), data)


def test_a_checkpoint_keeps_the_source_and_its_held_out_events(random_source):
    source, expected = random_source(3)
    data = EventDataModule(train=source, val=0.3, batch_size=4, **RECIPE | {"nodes": {"x": ["sensor.z"]}})
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Recorder(), data)
    trainer.save_checkpoint("last.ckpt")
    loaded = EventDataModule.load_from_checkpoint("last.ckpt", weights_only=True, nodes=RECIPE["nodes"])
    held_out = entries(data.val_dataloader())
    assert held_out and checked(loaded.val_dataloader(), expected) == held_out
    fewer = EventDataModule(
        train=Source("hits", group_by=source.group_by), val=0.3, batch_size=4, nodes={"x": "t"}
    )
    assert entries(fewer.val_dataloader()) == held_out


@pytest.mark.parametrize(("shuffled", "copies"), [(False, 0), (True, 1)])
def test_a_large_table_is_read_in_place_unless_it_is_in_another_order(
    shuffled, copies, write, read, monkeypatch
):
    monkeypatch.setattr(side_table, "MEMORY_ROWS", 100)
    monkeypatch.setattr(side_table, "MEMORY_BYTES", 100)
    ids = np.random.default_rng(0).permutation(2000) if shuffled else np.arange(2000)
    write("a.parquet", {"id": np.arange(2000)}, row_group_size=100)
    write("t.parquet", {"id": ids, "y": 2 * ids, "unused": ids}, row_group_size=150)
    decoded, original = [], ParquetReader.read

    def counting(self, group, leaves, *more):
        for batch in original(self, group, leaves, *more):
            decoded.extend(batch.schema.names * len(batch))
            yield batch

    monkeypatch.setattr(ParquetReader, "read", counting)
    source = Source("a.parquet", join={"t": Join("t.parquet", "id")})
    assert read(source, "t.y") == [(2 * n,) for n in range(2000)]
    assert decoded.count("y") < 4 * 2000 and "unused" not in decoded
    kept = [path for path in tables.folder().glob("join-*") if not path.suffix]
    assert len(kept) == 1 + copies
    decoded.clear()
    assert read(source, "t.y") == [(2 * n,) for n in range(2000)]
    assert ("y" in decoded) != shuffled


def assert_all_events(source, expected):
    batches = checked(EventDataModule(test=source, **RECIPE).test_dataloader(), expected)
    assert list(chain(*batches)) == list(range(len(expected)))


def fail_to_lock(number):
    def lock(*arguments):
        raise OSError(number, "no locks here")

    return lock


@pytest.mark.parametrize("fault", ["no folder", errno.ENOLCK, 524])
@pytest.mark.parametrize("seed", [1, 2])
def test_large_tables_need_no_index_folder_and_no_lock(fault, seed, write, random_source, monkeypatch):
    source, expected = random_source(seed)
    if fault == "no folder":
        # Permissions would not stop root.
        monkeypatch.setenv("JAGGRAPH_CACHE", write("a file", "text"))
    else:
        monkeypatch.setenv("JAGGRAPH_CACHE", "index")
        for name in ("flock", "lockf"):
            monkeypatch.setattr(fcntl, name, fail_to_lock(fault))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*JAGGRAPH_CACHE")
        assert_all_events(source, expected)


@pytest.mark.parametrize("damage", ["empty", "half", "last byte", "zeros"])
def test_a_damaged_table_in_the_index_is_made_again(damage, random_source, monkeypatch):
    monkeypatch.setenv("JAGGRAPH_CACHE", "index")
    source, expected = random_source(1)
    assert_all_events(source, expected)
    files = [path for path in Path("index").rglob("*") if "join-" in str(path) and path.is_file()]
    assert files
    for path in files:
        whole = path.read_bytes()
        half = whole[: len(whole) // 2]
        damaged = {
            "empty": b"",
            "half": half,
            "last byte": whole[:-1],
            "zeros": half.ljust(len(whole), b"\0"),
        }
        path.unlink()  # The first module may still have it mapped.
        path.write_bytes(damaged[damage])
    assert_all_events(source, expected)
