from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from jaggraph._formats import csv as csv_table

PAIRED = ["in/*-hits.csv", "--event-per-file", "--join", "in/*-truth.csv:hit"]


def save(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with pa.output_stream(name) as stream:
        stream.write(text.encode())


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".csv.bz2", ".tsv.zst", ".csv.lz4"])
def test_a_table_of_hits_may_be_compressed(suffix, convert):
    save(f"in/a{suffix}", f"id,t,p\n1,0.5,{2**60 + 1}\n1,,0\n2,2,{2**60}\n")
    assert convert("in", "--group-by", "id") == {
        "a.parquet": [{"id": 1, "t": [0.5, None], "p": [2**60 + 1, 0]}, {"id": 2, "t": [2.0], "p": [2**60]}]
    }


def test_a_type_that_shows_only_in_a_late_block_holds_for_all_rows(convert, refused, monkeypatch):
    monkeypatch.setattr(csv_table, "BLOCK_BYTES", 100)
    rows = "a,b,c,d\n" + "1,1,,1\n" * 200
    save("a.csv", f"{rows}0.5,{2**63},x,007\n")
    events = convert("a.csv")["a.parquet"]
    assert events == [{"a": 1, "b": 1, "c": None, "d": "1"}] * 200 + [
        {"a": 0.5, "b": 2**63, "c": "x", "d": "007"}
    ]
    save("b.csv", f"{rows}1,1O,,1\n")
    assert "'1O' is not one" in refused("b.csv")
    assert len(convert("b.csv", "--columns", "a")["b.parquet"]) == 201


def test_a_compressed_table_that_is_cut_short_is_refused(refused):
    save("a.csv.gz", "id\n" + "".join(f"{n}\n" for n in range(100_000)))
    Path("a.csv.gz").write_bytes(Path("a.csv.gz").read_bytes()[:-100])
    assert "a.csv.gz" in refused("a.csv.gz")


def test_a_first_hit_is_never_taken_for_the_header(convert, refused):
    save("a.csv", "0.5,-1,2\n3,4,5\n")
    assert "names its columns" in refused("a.csv", "--event-per-file")
    save("a.csv", ",0,1\n0,4,5\n")
    assert convert("a.csv") == {"a.parquet": [{"0": 4, "1": 5}]}


def test_a_table_may_be_remote(convert, tmp_path):
    save("a.csv.gz", "t\n1\n")
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a.csv.gz", Path("a.csv.gz").read_bytes())
    assert convert(f"memory://{tmp_path.name}") == {"a.parquet": [{"t": 1}]}


def test_a_csv_beside_parquet_files_is_not_passed_over(write, convert, refused):
    write("in/a.parquet", {"t": [1]})
    save("in/notes.csv", "a\n1\n")
    assert "Name one format" in refused("in")
    assert convert("in/*.parquet") == {"a.parquet": [{"t": 1}]}


def test_each_file_is_an_event_and_is_joined_to_its_own_truth(convert):
    rng, expected = np.random.default_rng(0), {}
    save("sensors.csv", "sensor,z\n0,0.5\n1,1.5\n")
    for number, size in zip((1, 2, 10, 11, 100), (3, 0, 7, 1, 3), strict=True):
        hits = {"hit": rng.permutation(size), "sensor": rng.integers(0, 2, size)}
        truth = {"hit": np.arange(size), "particle": 2**60 + rng.integers(0, 99, size)}
        save(f"in/e{number}-hits.csv", pd.DataFrame(hits).to_csv(index=False))
        save(f"in/e{number}-truth.csv", pd.DataFrame(truth).to_csv(index=False))
        lists = hits | {"particle": truth["particle"][hits["hit"]], "z": hits["sensor"] + 0.5}
        event = {"file": f"e{number}-hits"} | {name: values.tolist() for name, values in lists.items()}
        expected[f"e{number}-hits.parquet"] = [event]
    assert convert(*PAIRED, "--join", "sensors.csv:sensor") == expected
    expanded = sorted(Path("in").glob("*-hits.csv"))
    assert convert(*expanded, *PAIRED[1:], "--join", "sensors.csv:sensor", "--overwrite") == expected


@pytest.mark.parametrize(
    ("hits", "truth", "source"),
    [("{}/hits.csv", "{}/truth.csv", "*/hits.csv"), ("hits/{}.csv", "truth/t_{}.csv.gz", "hits")],
)
def test_pairs_may_lie_in_folders(hits, truth, source, convert):
    for name in ("a", "b"):
        save(hits.format(name), "hit\n1\n")
        save(truth.format(name), f"hit,y\n1,{name}\n")
    files = convert(source, "--event-per-file", "--join", f"{truth.format('*')}:hit")
    assert [event["y"] for (event,) in files.values()] == [["a"], ["b"]]


def test_an_event_is_never_joined_to_the_truth_of_another(refused):
    for name in ("e1-hits", "e2-hits"):
        save(f"in/{name}.csv", "hit,x\n1,1\n")
    save("in/e1-truth.csv", "hit,y\n1,1\n")
    assert "no file of the table belongs to" in (message := refused(*PAIRED)) and "e2-hits.csv" in message
    assert "in only one of" in refused("in", "--event-per-file")


def test_labels_can_be_joined_by_the_name_of_the_file(write, convert):
    write("in/chair.parquet", {"x": [1, 2]})
    save("labels.csv", "file,y\nchair,4\n")
    assert convert("in", "--event-per-file", "--join", "labels.csv:file") == {
        "chair.parquet": [{"file": "chair", "x": [1, 2], "y": 4}]
    }


def test_trackml_equals_a_pandas_merge(real, convert):
    hits, truth = (real / f"trackml/*-{name}.csv.gz" for name in ("hits", "truth"))
    ((event,),) = convert(hits, "--event-per-file", "--join", f"{truth}:hit_id").values()
    tables = [pd.read_csv(path, engine="pyarrow") for path in sorted(real.glob("trackml/*"))]
    merged = tables[0].merge(tables[1], "left", on="hit_id")
    assert event == {"file": "event000000001-hits", **merged.to_dict("list")}


@pytest.mark.parametrize("block", [100, 1 << 20])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bad", "later"), [('"bad', "ok"), ('"bad', '"ok"'), ('"bad""', "ok"), ('"big" dog', "ok")]
)
def test_an_unclosed_quote_is_refused_with_its_line(bad, later, newline, block, refused, monkeypatch):
    monkeypatch.setattr(csv_table, "BLOCK_BYTES", block)
    rows = [f"{n},0.5,{bad if n == 50 else later}" for n in range(200)]
    save("a.csv.gz", newline.join(["id,t,note", *rows]))
    assert "line 52 of" in refused("a.csv.gz", "--group-by", "id")


def test_a_quote_that_is_not_closed_is_refused_in_the_last_line_of_a_joined_table(write, refused):
    write("a.parquet", {"id": [1]})
    save("t.tsv", 'id\ty\n1\t"a')
    assert "line 2 of" in refused("a.parquet", "--join", "t.tsv:id")


@pytest.mark.parametrize("block", range(60, 70))
def test_sound_quotes_are_read_wherever_a_block_ends(block, convert, monkeypatch):
    monkeypatch.setattr(csv_table, "BLOCK_BYTES", block)
    save("a.csv", '\ufeff"a","b"' + '\n"x,\n""y""" ,5"\n"",""""' * 20)
    assert convert("a.csv")["a.parquet"] == [{"a": 'x,\n"y"', "b": '5"'}, {"a": None, "b": '"'}] * 20
