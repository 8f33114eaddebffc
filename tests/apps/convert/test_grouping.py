import awkward as ak
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph._formats import derived, key_index

KEYS = {
    "int32": lambda n: pa.array(n - 20, pa.int32()),
    "above 2^53": lambda n: pa.array(n + 2**53),
    "above 2^63": lambda n: pa.array(n.astype(np.uint64) + np.uint64(2**63)),
    "float": lambda n: pa.array(n / 4),
    "string": lambda n: pa.array(["é" * (i % 3) + "0" * (i // 3) for i in n], pa.string()),
    "bytes": lambda n: pa.array([b"\xff" + b"\0" * i for i in n], pa.binary()),
    "category": lambda n: pa.array([f"e{i}" for i in n], pa.string()).dictionary_encode(),
    "time": lambda n: pa.array(n, pa.timestamp("ms", "UTC")),
}


def reference(files, truth, sensors):
    """One hit at a time: an event belongs to the file where it starts."""
    events, event = {name: [] for name in files}, None
    for name, table in files.items():
        for hit in table.to_pylist():
            if event is None or hit["id"] != event["id"]:
                energy = next(row["energy"] for row in truth if row["id"] == hit["id"])
                event = {"id": hit["id"], "sensor": [], "t": [], "energy": energy, "z": []}
                events[name].append(event)
            event["sensor"].append(hit["sensor"])
            event["t"].append(hit["t"])
            event["z"].append(next(row["z"] for row in sensors if row["sensor"] == hit["sensor"]))
    return events


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("seed", range(4))
def test_events_equal_a_loop_over_the_hits_however_the_rows_are_cut(kind, seed, write, convert, monkeypatch):
    rng = np.random.default_rng([seed, list(KEYS).index(kind)])
    monkeypatch.setattr(derived, "STEP_ROWS", int(rng.integers(2, 30)))
    monkeypatch.setattr(key_index, "PIECE_BYTES", 3)
    ids = np.repeat(rng.permutation(40)[:12], rng.choice([1, 1, 2, 5, 40], 12))
    t = pa.array(rng.random(len(ids)), mask=rng.random(len(ids)) < 0.1)
    hits = pa.table({"sensor": rng.integers(0, 9, len(ids)), "id": KEYS[kind](ids), "t": t})
    cuts = [0, *np.sort(rng.integers(0, len(ids) + 1, 6)), len(ids)]
    files = {f"{i}.parquet": hits[cuts[i] : cuts[i + 1]] for i in range(7)}
    for name, table in files.items():
        write(f"hits/{name}", table, row_group_size=int(rng.integers(1, 30)))
    truth = pa.table({"id": KEYS[kind](rng.permutation(40)), "energy": rng.random(40)})
    write("truth/a.parquet", truth[:25], row_group_size=7)
    write("truth/b.parquet", truth[25:])
    sensors = pa.table({"sensor": pa.array(rng.permutation(9), pa.uint8()), "z": rng.random(9)})
    write("sensors.parquet", sensors)

    flags = "--group-by id --join truth:id --join sensors.parquet:sensor --row-group-size 2"
    assert convert("hits", *flags.split()) == reference(files, truth.to_pylist(), sensors.to_pylist())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("flags", [["--group-by", "run,id"], ["--group-by", "run", "--group-by", "id"]])
def test_several_keys_group_as_pandas_does(seed, flags, write, convert):
    rng = np.random.default_rng(seed)
    # Joined with a plain comma, ("a, 1", "1") would equal ("a", "1, 1").
    pairs = rng.permutation([(run, id_) for run in ("a", "a, 1", "b") for id_ in ("1", "1, 1", "2")])
    hits = pd.DataFrame(np.repeat(pairs, rng.integers(1, 6, 9), axis=0), columns=["run", "id"])
    hits["t"] = range(len(hits))
    cuts = [0, *np.sort(rng.integers(0, len(hits), 3)), len(hits)]
    for n in range(4):
        write(f"in/{n}.parquet", pa.table(hits)[cuts[n] : cuts[n + 1]], row_group_size=3)
    assert [event for events in convert("in", *flags).values() for event in events] == [
        {"run": run, "id": id_, "t": rows["t"].tolist()}
        for (run, id_), rows in hits.groupby(["run", "id"], sort=False)
    ]


def test_several_keys_that_come_back_are_one_event(write, convert):
    big = 2**60 + 1
    write("a.parquet", {"run": [1, 2, 1], "id": [big] * 3, "t": [1, 2, 3]})
    assert convert("a.parquet", "--group-by", "run,id") == {
        "a.parquet": [{"run": 1, "id": big, "t": [1, 3]}, {"run": 2, "id": big, "t": [2]}]
    }


@pytest.mark.parametrize("kind", KEYS)
def test_rows_in_any_order_are_grouped_by_keys_of_every_type(kind, write, convert, monkeypatch):
    monkeypatch.setattr(key_index, "PIECE_BYTES", 200)
    monkeypatch.setattr(derived, "STEP_ROWS", 7)
    table = pa.table({"id": KEYS[kind](np.random.default_rng(0).integers(0, 30, 90)), "t": range(90)})
    for number in range(3):
        write(f"in/{number}.parquet", table[30 * number : 30 * number + 30], row_group_size=11)
    expected = {}
    for row in table.to_pylist():
        expected.setdefault(row["id"], []).append(row["t"])
    for name, events in convert("in", "--group-by", "id").items():
        own = [{"id": key, "t": t} for key, t in expected.items() if f"{t[0] // 30}.parquet" == name]
        assert events == own


def test_an_event_that_crosses_files_is_whole_and_reported(write, convert):
    write("in/a.parquet", {"id": [1, 2], "t": [1, 2]})
    write("in/b.parquet", {"t": pa.array([3], pa.int8()), "id": pa.array([2], pa.int32())})
    write("in/c.parquet", {"id": [2, 3], "t": [4, 5]})
    assert convert("in", "--group-by", "id") == {
        "a.parquet": [{"id": 1, "t": [1]}, {"id": 2, "t": [2, 3, 4]}],
        "b.parquet": [],
        "c.parquet": [{"id": 3, "t": [5]}],
    }
    assert "a.parquet goes on in" in convert.notes


def test_an_event_cannot_go_on_in_a_file_with_other_columns(write, refused):
    write("in/a.parquet", {"id": [1], "t": [1]})
    write("in/b.parquet", {"id": [1], "t": [1], "q": [1]})
    assert "is in only one of" in refused("in", "--group-by", "id")


@pytest.mark.parametrize("rows_per_group", [1, 2, 9])
def test_a_key_that_comes_back_in_its_file_is_one_event(rows_per_group, write, convert, monkeypatch):
    monkeypatch.setattr(key_index, "PIECE_BYTES", 1)
    write("a.parquet", {"id": ["x", "y", "z", "y"], "t": [1, 2, 3, 4]}, row_group_size=rows_per_group)
    events = convert("a.parquet", "--group-by", "id")["a.parquet"]
    assert events == [{"id": "x", "t": [1]}, {"id": "y", "t": [2, 4]}, {"id": "z", "t": [3]}]


def test_a_key_that_comes_back_in_another_file_is_written_to_the_first(write, convert):
    for name, ids in {"a": [5, 6], "b": [6], "c": [8, 5]}.items():
        write(f"in/{name}.parquet", {"id": ids, "from": [name] * len(ids)})
    assert convert("in", "--group-by", "id") == {
        "a.parquet": [{"id": 5, "from": ["a", "c"]}, {"id": 6, "from": ["a", "b"]}],
        "b.parquet": [],
        "c.parquet": [{"id": 8, "from": ["c"]}],
    }


@pytest.mark.parametrize("ids", [[1, None], [1.0, float("nan")], ["a", None], [None, None]])
def test_null_keys_are_refused(ids, write, refused):
    write("a.parquet", {"id": ids})
    assert "null or NaN" in refused("a.parquet", "--group-by", "id")


def test_a_wrong_key_is_explained(write, refused):
    write("a.parquet", {"event_no": [1], "t": [[1.0]]})
    assert 'Did you mean "event_no"' in refused("a.parquet", "--group-by", "event_n")
    assert "one number, string or time per row" in refused("a.parquet", "--group-by", "t")


@pytest.mark.parametrize(
    ("index", "key", "expected"),
    [
        (pd.Index([7, 7, 3], name="id"), "id", {7: [0, 1], 3: [2]}),
        (pd.Index([7, 7, 3]), "index", {7: [0, 1], 3: [2]}),
        (pd.Index([7, 7, 3]), "__index_level_0__", {7: [0, 1], 3: [2]}),
        (pd.RangeIndex(9, 3, -2, name="id"), "id", {9: [0], 7: [1], 5: [2]}),
        (pd.RangeIndex(3), "index", {0: [0], 1: [1], 2: [2]}),
    ],
)
def test_a_pandas_index_is_a_key(index, key, expected, convert):
    pd.DataFrame({"t": [0, 1, 2]}, index=index).to_parquet("a.parquet", row_group_size=2)
    assert convert("a.parquet", "--group-by", key)["a.parquet"] == [
        {key: k, "t": t} for k, t in expected.items()
    ]
    assert list(pd.read_parquet("out/a.parquet").columns) == [key, "t"]


def test_an_unnamed_index_is_offered_when_the_key_is_absent(refused):
    pd.DataFrame({"t": [0, 1]}, index=[4, 4]).to_parquet("a.parquet")
    assert 'by the name "index"' in refused("a.parquet", "--group-by", "id")


def test_hits_keep_strings_categories_structs_and_lists(convert):
    columns = {"s": ["a", None], "v": [[1], []], "r": [{"x": 1}, {"x": 2}]}
    frame = pl.DataFrame({"id": ["e", "e"], **columns, "c": pl.Series(["u", "g"], dtype=pl.Categorical)})
    frame.write_parquet("a.parquet")
    assert convert("a.parquet", "--group-by", "id")["a.parquet"] == [{"id": "e", **columns, "c": ["u", "g"]}]


def test_hits_written_by_awkward_are_grouped_and_read_back(convert):
    ak.to_parquet(ak.Array({"id": [1, 1, 2], "t": [1.0, None, 3.0]}), "a.parquet")
    convert("a.parquet", "--group-by", "id")
    assert ak.from_parquet("out/a.parquet").to_list() == [{"id": 1, "t": [1.0, None]}, {"id": 2, "t": [3.0]}]


def test_partitions_are_event_columns_and_may_be_the_key(write, convert):
    write("in/kind=mu/id=4/a.parquet", {"t": [1, 2]})
    write("in/kind=mu/id=4/b.parquet", {"t": [3]})
    write("in/kind=nu/id=5/a.parquet", {"t": [4]})
    events = [row for rows in convert("in", "--group-by", "id").values() for row in rows]
    assert events == [{"id": 4, "kind": "mu", "t": [1, 2, 3]}, {"id": 5, "kind": "nu", "t": [4]}]


def test_a_folder_that_differs_among_an_event_s_hits_is_written_for_each(write, convert):
    write("in/run=1/a.parquet", {"id": [0], "t": [1]})
    write("in/run=2/a.parquet", {"id": [0], "t": [2]})
    events = [row for rows in convert("in", "--group-by", "id").values() for row in rows]
    assert events == [{"id": 0, "t": [1, 2], "run": [1, 2]}]
    assert 'add "file()"' in convert.notes


def test_the_hit_sample_equals_a_pandas_merge(real, convert):
    hits = real / "hits"
    joins = ["--join", f"{hits}/mc_truth:event_no", "--join", f"{hits}/sensors.csv:sensor_id"]
    files = convert(hits / "total", "--group-by", "event_no", *joins)
    truth = pd.read_parquet(hits / "mc_truth")
    sensors = pd.read_csv(hits / "sensors.csv")
    assert len(files) == 10
    for name, events in files.items():
        rows = pd.read_parquet(hits / "total" / name).reset_index().merge(sensors, "left", on="sensor_id")
        assert events == [
            {**group.to_dict("list"), "event_no": key, **truth.loc[[key]].to_dict("records")[0]}
            for key, group in rows.groupby("event_no", sort=False)
        ]
    assert pq.read_table("out").num_rows == 50
