"""`group_by` on rows in any order. Ranks, resuming, joins and the cache are in `test_guarantees.py`."""

import resource
from contextlib import contextmanager
from pathlib import Path

import awkward as ak
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from tqdm.auto import tqdm

from jaggraph import DataError, EventDataModule, PredictionWriter, Source
from jaggraph._formats import derived, gathering, grouping, key_index, row_sorting
from jaggraph._formats.parquet import ParquetReader
from tests.loader.lightning.recorder import Mean, Recorder, quiet_trainer
from tests.reference import entries

pytestmark = pytest.mark.filterwarnings("error::UserWarning:jaggraph")


def random_log(rng, rows=300, users=40):
    """One user has about a third of the rows, and many have one."""
    return pd.DataFrame({"user": rng.zipf(1.4, rows) % users * 10**15, "t": np.arange(rows)})


def by_pandas(log, keys="user"):
    return [rows["t"].tolist() for _, rows in log.groupby(keys, sort=False)]


def lists_of(data, split="test"):
    batches = getattr(data, f"{split}_dataloader")()
    return {int(graph.entry): graph.x.tolist() for batch in batches for graph in batch.to_data_list()}


def clicks(source, **settings):
    return EventDataModule(test=Source(source, group_by="user"), nodes={"x": "t"}, **settings)


@pytest.fixture
def large(monkeypatch):
    """A few hundred rows pass every threshold."""
    monkeypatch.setattr(derived, "STEP_ROWS", 16)
    monkeypatch.setattr(key_index, "PIECE_BYTES", 600)
    monkeypatch.setattr(row_sorting, "PIECE_BYTES", 600)
    monkeypatch.setattr(gathering, "BLOCK_BYTES", 300)
    monkeypatch.setattr(gathering, "KEPT_ROWS", 0)
    monkeypatch.setattr(grouping, "GROUP_EVENTS", 7)
    monkeypatch.setattr(grouping, "GROUP_HITS", 50)
    monkeypatch.setenv("JAGGRAPH_CACHE", "index")


@pytest.mark.parametrize("seed", range(16))
def test_events_equal_pandas_groups_whatever_the_files_and_columns(seed, write, read, request):
    rng = np.random.default_rng(seed)
    if seed % 4:
        request.getfixturevalue("large")
    log = random_log(rng, rows=int(rng.integers(30, 400)))
    if seed % 2:
        log["user"] = log["user"].map(lambda user: "é" * (user % 7) + str(user))
    log["tags"] = [None if n == 3 else list(range(n)) for n in rng.integers(0, 4, len(log))]
    log["where"] = [{"city": f"c{n}", "zip": n or None} for n in rng.integers(0, 5, len(log)).tolist()]
    log["file"] = np.sort(rng.integers(0, 5, len(log)))
    apart = seed % 3 == 0
    if apart:  # One file needs no gathering.
        log = pd.concat([rows.sort_values("user") if n == 2 else rows for n, rows in log.groupby("file")])
    table = pa.Table.from_pandas(log, preserve_index=False)
    for number in range(6):  # The last has no rows.
        rows = table.filter(pa.array(log["file"] == number))
        write(f"log/{number}.parquet", rows, row_group_size=int(rng.integers(1, 60)))

    source = Source("log", group_by=["file()", "user"] if apart else "user")
    assert read(source, "user", "file()", "t", "tags", "where.city", "where.zip") == [
        (
            rows["user"].iloc[0],
            str(rows["file"].iloc[0]),
            rows["t"].tolist(),
            rows["tags"].tolist(),
            [place["city"] for place in rows["where"]],
            [place["zip"] for place in rows["where"]],
        )
        for _, rows in log.groupby(["file", "user"] if apart else "user", sort=False)
    ]


@pytest.mark.parametrize("kind", ["csv", "pandas", "polars", "awkward", "reader"])
def test_a_log_may_be_any_source(kind, large):
    log = random_log(np.random.default_rng(0))
    log.to_csv("log.csv", index=False)
    source = {
        "csv": "log.csv",
        "pandas": log,
        "polars": pl.from_pandas(log),
        "awkward": ak.Array({name: log[name].to_numpy() for name in log}),
        "reader": Source("log.csv", reader=pd.read_csv),
    }[kind]
    assert list(lists_of(clicks(source)).values()) == by_pandas(log)
    # Nothing would show that a table in memory has changed, so no copy of it outlasts the run.
    assert bool(list(Path("index").glob("join-*"))) == (kind in ("csv", "reader"))


def test_a_key_may_be_defined_and_files_may_differ_in_types(write, read, large):
    write("log/a.parquet", {"ip": pa.array([11, 25, 12], pa.int8()), "t": pa.array([1, 2, 3], pa.int8())})
    write("log/b.parquet", {"ip": [27, 13], "t": [4.5, None]})
    source = Source("log", group_by="net", define={"net": "ip // 10"})
    assert read(source, "net", "t") == [(1, [1, 3, None]), (2, [2, 4.5])]


def test_a_folder_belongs_to_each_row_only_if_it_differs_within_an_event(write, read):
    for shop, users in {"a": [1, 2, 1], "b": [3, 4, 3]}.items():
        for day in (1, 2):
            write(f"log/shop={shop}/day={day}/part.parquet", {"user": users[day - 1 :]})
    assert read(Source("log", group_by="user"), "user", "shop", "day") == [
        (1, "a", [1, 1, 2]),
        (2, "a", [1, 2]),
        (3, "b", [1, 1, 2]),
        (4, "b", [1, 2]),
    ]


def test_a_folder_may_be_the_key(write, read):
    for day, user in [(1, 7), (1, 8), (2, 7)]:
        write(f"log/day={day}/user={user}/part.parquet", {"t": [10 * day + user]})
    assert read(Source("log", group_by="user"), "user", "day", "t") == [(7, [1, 2], [17, 27]), (8, [1], [18])]


def test_a_null_key_is_named(write, refused):
    write("log.parquet", {"user": [1, 2, 1, 2, None], "t": range(5)}, row_group_size=4)
    assert '"user" is null or NaN' in refused(Source("log.parquet", group_by="user"), "t")


def test_worker_processes_give_every_event_once(write, large, forked):
    log = random_log(np.random.default_rng(1))
    source = Source(write("log.parquet", log), group_by="user")
    data = EventDataModule(source, nodes={"x": "t"}, batch_size=4, shuffle_buffer=8, num_workers=2)
    assert lists_of(data, "train") == dict(enumerate(by_pandas(log)))


def test_later_runs_read_only_the_copy_until_the_log_changes(write, large, monkeypatch):
    log = random_log(np.random.default_rng(2))
    first = clicks(write("log.parquet", log))
    expected = lists_of(first)
    with monkeypatch.context() as patch:
        patch.setattr(ParquetReader, "_read", None)
        assert lists_of(clicks("log.parquet")) == expected

    write("log.parquet", log[::-1])
    with pytest.raises(DataError, match=r"log\.parquet has changed"):
        lists_of(first)
    assert list(lists_of(clicks("log.parquet")).values()) == by_pandas(log[::-1])


@pytest.mark.parametrize("name", ["small", "consecutive"])
def test_no_copy_is_left_of_a_log_that_is(name, write, request, monkeypatch):
    monkeypatch.setenv("JAGGRAPH_CACHE", "index")
    log = random_log(np.random.default_rng(3))
    if name == "consecutive":
        request.getfixturevalue("large")
        log = log.sort_values("user", ascending=False, kind="stable")
    assert list(lists_of(clicks(write("log.parquet", log, row_group_size=70))).values()) == by_pandas(log)
    assert not list(Path("index").glob("join-*"))


def test_the_writer_copies_a_column_that_no_tensor_reads(write, large):
    log = random_log(np.random.default_rng(4))
    write("log.parquet", log.assign(note=log["t"].map(str)))
    data = EventDataModule(predict=Source("log.parquet", group_by="user"), nodes={"x": "t"})
    writer = PredictionWriter("out.parquet", per_node=["node"], columns=["note"])
    quiet_trainer(callbacks=[writer]).predict(Recorder(), data, return_predictions=False)
    written = ak.from_parquet("out.parquet")
    assert written["node"].to_list() == by_pandas(log)
    assert written["note"].to_list() == [list(map(str, event)) for event in by_pandas(log)]


def test_held_out_users_stay_when_a_later_day_is_added_but_not_an_earlier_one(write):
    rng = np.random.default_rng(5)
    days = [pd.DataFrame({"user": rng.integers(0, 200, 300), "t": rng.random(300)}) for _ in range(3)]
    write("log/1.parquet", days[1])

    def held_out_users(data):
        return {user for batch in data.val_dataloader() for user in batch.user.tolist()}

    settings = {"nodes": {"x": "t"}, "event": {"user": "user"}}
    data = EventDataModule(Source("log", group_by="user"), val=0.3, **settings)
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    with pytest.warns(UserWarning, match="validation_step"):
        trainer.fit(Mean(), data)
    trainer.save_checkpoint("last.ckpt")
    held_out = held_out_users(data)

    write("log/2.parquet", days[2])
    later = held_out_users(EventDataModule.load_from_checkpoint("last.ckpt"))
    assert held_out and later & set(days[1]["user"]) == held_out
    write("log/0.parquet", days[0])
    with pytest.raises(DataError, match=r"1\.parquet are not where they were"):
        entries(EventDataModule.load_from_checkpoint("last.ckpt").val_dataloader())


def test_the_first_scan_of_one_file_shows_its_progress(write, large, monkeypatch, capsys):
    def at_once(**options):
        return tqdm(**options | {"delay": 0, "mininterval": 0, "miniters": 1})

    monkeypatch.setattr(gathering, "tqdm", at_once)
    write("log.parquet", random_log(np.random.default_rng(6)))
    lists_of(clicks("log.parquet"))
    shown = capsys.readouterr().err
    for label in ("Finding the events", "Gathering each event's rows"):
        assert f"{label}:  50%" in shown and f"{label}: 100%" in shown


@contextmanager
def files_of_at_most(size):
    """Writes beyond that fail in the system itself, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("step", "room"), [("the keys", 1000), ("the sort", 100_000), ("the copy", 100_000)], ids=lambda x: str(x)
)
def test_a_full_disk_is_named_and_leaves_nothing_half_written(step, room, write, large, monkeypatch, capsys):
    log = random_log(np.random.default_rng(7), rows=1000)
    write("log.parquet", log.assign(noise=list(np.random.default_rng(0).random((1000, 40)))))
    if step == "the copy":
        monkeypatch.setattr(row_sorting, "PIECE_BYTES", 1 << 20)

    def data():
        return EventDataModule(test=Source("log.parquet", group_by="user"), nodes={"x": "t", "pos": "noise"})

    with files_of_at_most(room), pytest.raises(DataError, match=r"cannot hold.*Make room.*JAGGRAPH_CACHE"):
        lists_of(data())
    left = list(Path("index").iterdir())
    assert not [path for path in left if path.name.startswith(".") or path.stat().st_size >= room]
    assert list(lists_of(data()).values()) == by_pandas(log)
