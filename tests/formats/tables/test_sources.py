"""The layouts of public data sets, and the mistakes that broke other tools."""

import pickle

import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import uproot

from jaggraph import EventDataModule, Join, Source
from jaggraph._formats import grouping, key_index, side_table
from tests.reference import as_rank

pytestmark = pytest.mark.filterwarnings("error::UserWarning:jaggraph")


def with_truth(**join):
    return Source(
        "hits.parquet", group_by="id", join={"truth": {"files": "truth.parquet", "key": "id"} | join}
    )


def test_a_pandas_index_is_a_key_and_a_rank_may_start_inside_an_event(monkeypatch):
    monkeypatch.setattr(grouping, "GROUP_EVENTS", 1)
    pd.DataFrame({"t": [0, 1, 2, 3]}, pd.Index([7, 7, 7, 9], name="id")).to_parquet(
        "hits.parquet", row_group_size=2
    )
    pd.DataFrame({"y": [1, 2, 3]}, pd.RangeIndex(7, 13, 2, name="id")).to_parquet("truth.parquet")
    settings = {"test": with_truth(), "nodes": {"x": "t"}, "event": {"y": "truth.y"}}
    batches = [b for rank in (0, 1) for b in as_rank(EventDataModule(**settings), rank, 2).test_dataloader()]
    assert [(b.x.tolist(), b.y.tolist()) for b in batches] == [([0, 1, 2], [1]), ([3], [2])]


def test_truth_without_hits_is_no_event_and_geometry_comes_in_the_order_of_the_hits(write, read):
    write("hits.parquet", {"id": [7, 7, 7, 9], "sensor": pa.array([2, 0, 2, 1], pa.int16())})
    write("truth.parquet", {"id": [7, 9, 11], "y": [0, 1, 2]})
    write("sensors.csv", "sensor,z\n0,0.5\n1,1.5\n2,2.5\n")
    join = {
        "truth": {"files": "truth.parquet", "key": "id"},
        "sensor": {"files": "sensors.csv", "key": "sensor"},
    }
    source = {"files": "hits.parquet", "group_by": "id", "join": join}
    assert read(source, "id", "truth.y", "sensor", "sensor.z") == [
        (7, 0, [2, 0, 2], [2.5, 0.5, 2.5]),
        (9, 1, [1], [1.5]),
    ]


@pytest.mark.parametrize("ids", [([0, 0, 1], [0, 1, 1]), ([0, 0], [0]), ([0, 1], [1, 2])])
def test_with_file_among_the_keys_ids_may_restart(ids, write, read):
    expected = []
    for number, own in enumerate(ids):
        write(f"hits_{number}.parquet", {"id": own, "t": own})
        write(f"truth/{number}.csv", "id,y\n" + "".join(f"{n},{10 * number + n}\n" for n in (2, 1, 0)))
        expected += [(f"hits_{number}", [n] * own.count(n), 10 * number + n) for n in sorted(set(own))]
    source = Source("hits_*.parquet", group_by="id", join={"truth": Join("truth/*.csv", ["file()", "id"])})
    assert read(source, "file()", "t", "truth.y") == expected
    assert read(Source("hits_*", group_by=["file()", "id"]), "file()", "t") == [each[:2] for each in expected]


@pytest.mark.parametrize(("ids", "events"), [([0, 0], [([1, 2, 3],)]), ([0, 1], [([1, 3],), ([2],)])])
def test_without_file_among_the_keys_ids_that_seem_to_restart_are_named(ids, events, write, read):
    write("in/a.parquet", {"id": ids, "t": [1, 2]})
    write("in/b.parquet", {"id": [0], "t": [3]})
    with pytest.warns(UserWarning, match=r'a\.parquet and .*b\.parquet both begin with id 0.*"file\(\)"'):
        assert read(Source("in", group_by="id"), "t") == events


def test_an_event_goes_on_through_files_of_other_types(write, read):
    for name, text in {"a": "1,1\n2,2\n", "b": "", "c": "2,2.5\n", "d": "2,\n3,4\n"}.items():
        write(f"in/{name}.csv", f"id,t\n{text}")
    assert read(Source("in", group_by="id"), "file()", "t") == [("a", [1]), ("a", [2, 2.5, None]), ("d", [4])]


@pytest.mark.parametrize("piece", [1, 1 << 20])
def test_a_key_that_comes_back_late_is_seen(piece, write, read, monkeypatch):
    monkeypatch.setattr(key_index, "PIECE_BYTES", piece)
    write("hits.parquet", {"id": [5, 6, 7, 8, 6], "t": range(5)}, row_group_size=2)
    assert read(Source("hits.parquet", group_by="id"), "t") == [([0],), ([1, 4],), ([2],), ([3],)]


def test_hdf5_tables_have_a_key_of_three_columns_and_only_one_lists_every_event(read):
    with h5py.File("a.h5", "w") as file:
        file["events/id"], file["events/label"] = [[1, 1, 5], [1, 1, 6], [1, 2, 5]], [0, 1, 2]
        file["hits/id"], file["hits/q"] = [[1, 1, 5], [1, 1, 5], [1, 1, 5], [1, 2, 5]], [1, 2, 3, 4]
        file["hits/id.seq_cnt"], file["hits/id.more"], file["hits/id.most"] = [[0, 3], [2, 1]], [0, 0], [0, 0]
    assert read(Source("a.h5", group_by="hits.id"), "hits.id", "hits.q") == [
        ([1, 1, 5], [1, 2, 3]),
        ([1, 2, 5], [4]),
    ]
    source = Source("a.h5", join={"hit": Join("a.h5", {"events.id": "hits.id"}, many=True)})
    assert read(source, "events.label", "hit.hits.q") == [(0, [1, 2, 3]), (1, []), (2, [4])]


def test_health_records_keep_their_static_rows_and_each_label_sees_only_its_past(write, read):
    write("data.parquet", {"subject": [9, 9, 9, 9, 3], "time": [None, 1, 2, 3, 1]})
    assert read(Source("data.parquet", group_by="subject"), "time") == [([None, 1, 2, 3],), ([1],)]
    write("labels/0.parquet", {"subject": [9, 9], "at": [2, 2.5]})
    write("labels/1.parquet", {"subject": pa.nulls(0), "at": pa.nulls(0)})
    source = Source("labels", join={"data": Join("data.parquet", "subject", many=True)})
    batch = EventDataModule(test=source, nodes={"x": "data.time", "cut": "data.time <= at"}).preview("test")
    assert (batch.x.tolist(), batch.ptr.tolist()) == ([1, 2, 1, 2], [0, 2, 4])


def test_trackml_s_noise_has_no_particle_and_cells_do_not_multiply_the_hits(write, read, refused):
    tables = {
        "hits": "hit_id,x\n1,0.1\n2,0.2\n3,0.3\n",
        "truth": "hit_id,particle_id\n3,5\n2,0\n1,5\n",
        "particles": "particle_id,q\n5,-1\n",
        "cells": "hit_id,value\n1,7\n1,8\n2,9\n",
    }
    for name, text in tables.items():
        write(f"event1-{name}.csv.gz", text)
        write(f"event2-{name}.csv.gz", text.partition("\n")[0] + "\n")

    def source(required):
        particle = {"file()": "file()", "truth.particle_id": "particle_id"}
        join = {
            "truth": Join("*-truth.csv.gz", ["file()", "hit_id"]),
            "particle": Join("*-particles.csv.gz", particle, required=required),
            "cell": Join("*-cells.csv.gz", ["file()", "hit_id"], many=True),
            "all": Join("*-particles.csv.gz", "file()", many=True),
            "label": Join(write("labels.csv", "name,y\nevent2-hits,0\nevent1-hits,1\n"), {"file()": "name"}),
        }
        return Source("*-hits.csv.gz", group_by="file()", join=join)

    assert read(source(False), "file()", "particle.q", "cell.value", "all.q", "label.y") == [
        ("event1-hits", [-1, None, -1], [[7, 8], [9], []], [-1], 1),
        ("event2-hits", [], [], [], 0),
    ]
    message = refused(source(True), "particle.q")
    assert "event1-particles.csv.gz has no row for particle_id 0 of" in message and "event1-hits" in message


def test_a_file_with_no_partner_is_an_error_unless_it_may_have_nulls(write, read, refused):
    for name in ("1-hits", "2-hits", "1-truth"):
        write(f"{name}.parquet", {"id": [4], "y": [5]})

    def source(pattern="*-truth.parquet", **more):
        return Source("*-hits.parquet", join={"t": Join(pattern, ["file()", "id"], **more)})

    assert "no file of the table belongs to" in refused(source(), "t.y")
    assert read(source(required=False), "t.y") == [(5,), (None,)]
    assert "no file of the table belongs to" in refused(source("*th.parquet", required=False), "t.y")


def test_tables_of_lists_are_matched_by_id_and_not_by_place(write, read):
    write("hits.parquet", {"id": [0, 1, 2], "from": [[[8], []], [], [[9, None], None]]})
    write(
        "particles.parquet", {"id": [2, 0], "p": [[{"e": 1, "m": 0}], [{"e": 2, "m": 0}, {"e": 3, "m": 0}]]}
    )
    write("kinds.parquet", {"from": [9, 8], "kind": ["mu", "e"]})
    join = {
        "p": Join("particles.parquet", "id", required=False),
        "k": Join("kinds.parquet", "from", required=False),
    }
    assert read(Source("hits.parquet", join=join), "p.p.e", "k.kind") == [
        ([2, 3], [["e"], []]),
        (None, []),
        ([1], [["mu", None], None]),
    ]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([1, 1, 2], "id 1 is twice in"),
        ([1, 2, 1], "id 1 is twice in"),
        ([1, 3], "has no row for id 2 of"),
        ([1, None], 'the key "id" is null or NaN'),
        (["1", "2"], 'the key "id" is int64 in'),
        ([[1], [2]], 'the key "id" in'),
    ],
)
def test_a_table_that_has_not_one_row_for_a_key_is_named(ids, cause, large, write, refused, monkeypatch):
    monkeypatch.setattr(side_table, "MEMORY_ROWS", 0 if large else 99)
    write("hits.parquet", {"id": [1, 1, 2]})
    write("truth.parquet", {"id": ids, "y": range(len(ids))})
    message = refused(with_truth(), "truth.y")
    assert cause in message and "truth.parquet" in message


def test_a_key_may_be_a_field_a_folder_or_longer_than_any_in_the_table(write, read):
    write("run=3/a.parquet", {"head": [{"id": "a", "t": 1}, {"id": "a", "t": 2}, {"id": "a\1b", "t": 3}]})
    write("t/run=3/a.parquet", {"id": ["a"], "y": [7]})
    join = {"t": Join("t", {"run": "run", "head.id": "id"}, required=False)}
    assert read(
        Source("run=3", group_by="head.id", join=join), "run", "head.id", "head.t", "t.y", "t.run"
    ) == [
        (3, "a", [1, 2], 7, 3),
        (3, "a\1b", [3], None, None),
    ]


def test_without_a_key_rows_are_matched_by_place_with_events_or_with_hits(write, read, refused):
    write("hits.parquet", {"id": [4, 4, 5]})
    with uproot.recreate("friend.root") as file:
        file.mktree("of_events", {"s": np.array([0.5, 1.5])})
        file.mktree("of_hits", {"s": np.array([1, 2, 3])})
        file.mktree("short", {"s": np.array([1])})
    join = {name: Join(f"friend.root:of_{name}") for name in ("events", "hits")}
    assert read(Source("hits.parquet", group_by="id", join=join), "events.s", "hits.s") == [
        (0.5, [1, 2]),
        (1.5, [3]),
    ]
    message = refused(Source("hits.parquet", group_by="id", join={"f": Join("friend.root:short")}), "f.s")
    assert all(part in message for part in ("1 rows", "friend.root", "2 events", "hits.parquet"))


def test_types_that_only_the_writer_knows_survive(write, read):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(2, 2, 2))
    write("a.parquet", {"id": [1, 2], "d": pa.array([1, 2], pa.duration("ms")), "m": tensors})
    source = Source("a.parquet", group_by="id", join={"t": Join("a.parquet", "id")})
    assert read(source, "d", "m", "t.d", "t.m")[1] == (
        [2_000_000],
        [[[4, 5], [6, 7]]],
        2_000_000,
        [[4, 5], [6, 7]],
    )


def test_each_source_defines_its_own_columns(write):
    write("a.parquet", {"pt": [[1.0, 2.0]], "trigger": [False]})
    write("b.parquet", {"PT": [[3.0]]})
    groups = {
        "a": Source("a.parquet", define={"xsec": 0.5, "kind": "'qcd'", "pt": "2 * pt"}),
        "b": {"files": "b.parquet", "define": {"xsec": 3, "kind": "file()", "pt": "PT", "trigger": True}},
        "c": Source(
            ak.Array({"pt": [[], [4.0]]}), define={"xsec": "sum(pt)", "kind": "'top'", "trigger": "xsec > 1"}
        ),
    }
    event = {"w": "w", "trigger": "trigger", "kind": "code(kind, ['top', 'b', 'qcd'])"}
    data = EventDataModule(test=groups, define={"w": "10 * xsec"}, nodes={"x": "pt"}, event=event)
    batch = pickle.loads(pickle.dumps(data)).preview("test")
    assert (batch.x.tolist(), batch.w.tolist()) == ([2, 4, 3, 4], [5, 30, 0, 40])
    assert (batch.trigger.tolist(), batch.kind.tolist()) == ([False, True, False, True], [2, 1, 0, 0])


def test_the_same_settings_read_nested_files_and_arrays(write):
    write("hits.parquet", {"id": [1, 1], "t": [1, 2]})
    write("truth.parquet", {"id": [1], "y": [7]})
    nested = ak.Array([{"t": [1, 2], "truth": {"y": 7}}])
    flat = Source(ak.Array({"id": [1, 1], "t": [1, 2]}), group_by="id", join={"truth": Join(nested.truth)})
    data = EventDataModule(
        train=with_truth(), test=nested, val=flat, nodes={"x": "t"}, event={"y": "truth.y"}
    )
    for batch in (*map(data.preview, ("train", "val", "test")), data.to_batch(nested)):
        assert (batch.x.tolist(), batch.y.tolist()) == ([1, 2], [7])


def test_file_is_written_as_it_is_spelt(write):
    data = EventDataModule(train=write("a.b.parquet", {"t": [1]}), event={"y": "file() == 'a.b'"})
    assert data.preview()["y"].tolist() == [True]
    assert data.describe()["event"]["y"]["columns"][0]["expression"] == "file() == 'a.b'"


def test_an_error_in_a_definition_names_it_and_its_row(write, refused):
    write("a.parquet", {"a": [[1], [1]], "b": [[1], [1, 2]]})
    assert 'define.c "a + b" in row 1 of' in refused(Source("a.parquet", define={"c": "a + b"}), "c")
    assert 'define.c "d": no column "d"' in refused(Source("a.parquet", define={"c": "d"}), "c")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"groupby": "id"}, 'Did you mean "group_by"'),
        ({"group_by": []}, "train.group_by"),
        ({"join": {"t": {"key": "id"}}}, "train.join.t.files"),
        ({"join": {"t": {"files": "t", "many": True}}}, "need a key"),
        ({"define": {"a": "1 +"}}, "not an expression"),
        ({"define": {"a": "entry()"}}, "the data module's own define"),
        ({"csv": {"sep": ";"}}, 'unknown key "sep"'),
    ],
)
def test_wrong_settings_are_refused_before_any_file_is_read(settings, cause):
    with pytest.raises(ValueError, match=cause):
        EventDataModule(train={"files": "absent"} | settings)


def test_no_credentials_of_a_side_table_are_saved_or_shown():
    join = {"t": Join("https://me:secret@127.0.0.1/t.csv?token=secret", "id")}
    data = EventDataModule(train={"a": Source("a.parquet", join=join)})
    assert "secret" not in f"{data} {data.hparams}"
    assert data.hparams["train"] == {
        "a": {"files": "a.parquet", "join": {"t": {"files": "https://127.0.0.1/t.csv", "key": "id"}}}
    }


def test_the_real_hits_equal_a_pandas_merge(real, read):
    hits = real / "hits"
    join = {"truth": Join(hits / "mc_truth", "event_no"), "sensor": Join(hits / "sensors.csv", "sensor_id")}
    # Before 3.1, pandas' own parser of floats is off in the last digit.
    sensors = pd.read_csv(hits / "sensors.csv", converters={"z": float})
    truth = pd.read_parquet(hits / "mc_truth")
    rows = pd.read_parquet(hits / "total").reset_index().merge(sensors, "left", on="sensor_id")
    source = Source(hits / "total", group_by="event_no", join=join)
    assert read(source, "event_no", "t", "sensor.z", "truth.injection_zenith") == [
        (key, own["t"].tolist(), own["z"].tolist(), truth["injection_zenith"][key])
        for key, own in rows.groupby("event_no", sort=False)
    ]
