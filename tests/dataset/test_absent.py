"""Columns that some files or rows lack, and files that are one list of records."""

import uuid

import awkward as ak
import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph import DataError, EventDataModule, Join, PredictionWriter, Source, to_graphs
from tests.loader.lightning.recorder import Recorder, quiet_trainer

BOTH = ["old.parquet", "new.parquet"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table({"z": [[1, 2], [3]]}), "old.parquet")
    new = {"z": [[4]], "HLT": [True], "f": [[[0.5, 1.5]]], "virial": [[1.0, 2.0]], "q": [[7.0]]}
    pq.write_table(pa.table(new), "new.parquet")


def plain(tensor):
    return repr(tensor.tolist()).replace("nan", "None")


@pytest.mark.parametrize("source", [BOTH, Source(BOTH, define={"one": 1})], ids=["files", "source"])
@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("fill(HLT, False)", [False, False, True]),
        ("isnull(HLT)", [True, True, False]),
        ("where(isnull(HLT), -1, HLT)", [-1, -1, 1]),
        ("fill(q[0], 2)", [2, 2, 7]),
    ],
)
def test_a_column_that_a_file_lacks_is_null_where_the_expression_expects_nulls(source, text, values):
    data = EventDataModule(test=source, define={"value": text}, event={"y": "value"})
    assert data.preview("test")["y"].tolist() == values
    assert [value for chunk in data.events("test") for value in chunk.value.tolist()] == values
    defined = EventDataModule(test=Source(BOTH, define={"value": text}), event={"y": "value"})
    assert defined.preview("test")["y"].tolist() == values


@pytest.mark.parametrize("more", [{}, {"node_budget": 9}, {"transform": lambda e: e, "columns": ["z"]}])
def test_a_list_that_a_file_lacks_has_a_null_for_each_node(more):
    nodes = {"x": ["fill(q, -1)", "z"], "extra": {"forces": "f"}, "sort_by": "-z"}
    missing = {"forces": "keep", "virial": 0}
    batch = EventDataModule(
        test=BOTH, nodes=nodes, event={"virial": "virial"}, missing=missing, **more
    ).preview("test")
    assert batch.x.tolist() == [[-1, 2], [-1, 1], [-1, 3], [7, 4]]
    assert plain(batch.forces) == repr([[None, None]] * 3 + [[0.5, 1.5]])
    assert batch.virial.tolist() == [[0, 0], [0, 0], [1, 2]]


@pytest.mark.parametrize(
    "settings",
    [
        {"event": {"y": ["HLT"]}},
        {"event": {"y": ["HLT"]}, "missing": 0},
        {"event": {"y": ["HLT"], "n": ["count(z)"]}, "missing": {"n": 0}},
        {"event": {"y": "fill(HLT, False)"}, "cut": "HLT"},
    ],
    ids=str,
)
def test_elsewhere_it_is_an_error(settings):
    with pytest.raises(DataError, match=r'"HLT" is missing from \S*old.parquet.* fill\(HLT, 0\)'):
        EventDataModule(test=BOTH, **settings).preview("test")


def test_a_whole_split_may_lack_it_but_not_all_splits():
    data = EventDataModule(train="new.parquet", val="old.parquet", event={"y": "fill(HLT, False)"})
    assert data.preview("val")["y"].tolist() == [False, False] and data.preview()["y"].tolist() == [True]
    assert data.to_batch(ak.Array({"z": [[1]]}))["y"].tolist() == [False]
    alone = EventDataModule(val="old.parquet", event={"y": "fill(HLT, False)"})
    with pytest.raises(DataError, match='no column "HLT"'):
        alone.preview("val")
    alone.load_state_dict(data.state_dict())
    assert alone.preview("val")["y"].tolist() == [False, False]


def test_a_null_list_beside_others_has_a_null_for_each_node():
    events = ak.Array({"z": [[1, 2], [3]], "q": [None, [5.0]]})
    assert to_graphs(events, {"x": ["z", "q"]}, missing=-1).x.tolist() == [[1, -1], [2, -1], [3, 5]]
    with pytest.raises(DataError, match='"q" in row 0 of events: it is null'):
        to_graphs(events, {"x": ["z", "q"]})


@pytest.mark.parametrize("write", [ak.to_parquet, ak.to_feather])
def test_a_file_of_zipped_lists_reads_as_the_array_itself(write):
    particles = ak.zip({"px": [[1.0, 2.0], [], [3.0]], "E": [[4.0, 5.0], [], [6.0]]})
    write(particles, "zipped")
    for settings in ({"nodes": {"x": ["px", "E"]}}, {"explode": "*", "event": {"x": ["px", "E"]}}):
        from_file, from_array = (EventDataModule(predict=each, **settings) for each in ("zipped", particles))
        assert from_file.preview("predict")["x"].tolist() == [[1, 4], [2, 5], [3, 6]]
        assert next(from_file.events("predict")).tolist() == next(from_array.events("predict")).tolist()
    writer = PredictionWriter("out/p.parquet", per_node=["node"], columns=["p*"])
    quiet_trainer(callbacks=[writer]).predict(Recorder(), EventDataModule(predict="zipped", nodes={"x": "E"}))
    assert pq.read_table("out/p.parquet")["px"].to_pylist() == particles.px.tolist()


@pytest.mark.parametrize("writer", ["pyarrow", "duckdb"])
def test_a_uuid_is_its_text(writer):
    ids = [uuid.UUID(int=n * 0x0123456789ABCDEF0FEDCBA987654321) for n in (3, 0, 7)]
    table = pa.table({"id": pa.array([each.bytes for each in ids], pa.uuid())})
    pq.write_table(table, "a.parquet")
    if writer == "duckdb":
        duckdb.sql("COPY (FROM read_parquet('a.parquet')) TO 'a.parquet'")
    texts = {"id": [str(each) for each in ids], "n": [0, 1, 2]}
    pq.write_table(pa.table(texts), "text.parquet")
    with open("text.csv", "w") as file:
        file.writelines(["id,n\n", *(f"{str(each).upper()},{n}\n" for n, each in enumerate(ids))])

    def values(source, text):
        return EventDataModule(test=source, event={"y": text}).preview("test")["y"].tolist()

    assert values("a.parquet", "hash(id)") == values("text.parquet", "hash(id)")
    assert values("a.parquet", f"id == '{ids[1]}'") == [False, True, False]
    for other in ("text.parquet", "text.csv"):
        assert values(Source("a.parquet", join={"t": Join(other, "id")}), "t.n") == [0, 1, 2]
        assert values(Source(other, join={"t": Join("a.parquet", "id")}), f"t.id == '{ids[2]}'") == [0, 0, 1]
