import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph._apps.inspect import reading


def members(report):
    return [collection["columns"] for collection in report["collections"]]


def test_counts_and_percentiles_are_those_of_the_files(inspect, write, lists):
    write({"a": lists(np.arange(1, 61))}, "d/0.parquet", row_group_size=25)
    write({"a": lists(np.arange(61, 101))}, "d/1.parquet")
    report = inspect.json("d")
    totals = [report[key] for key in ("version", "events", "row_groups", "largest_row_group")]
    assert totals == [1, 100, 4, 40]
    assert [(file["events"], file["row_groups"]) for file in report["files"]] == [(60, 3), (40, 1)]
    sizes = {"min": 1, "p50": 50, "p90": 90, "p99": 99, "max": 100, "mean": 50.5}
    assert report["collections"][0]["sizes"] == sizes
    assert "2 files, 100 events, 4 row groups" in inspect.text("d")


def test_types_nulls_and_ranges(inspect, write):
    columns = {
        "a": pa.array([[1.5, None], None, [np.nan, -np.inf, -2.0]], pa.list_(pa.float32())),
        "id": pa.array([2**64 - 1, None, 0], pa.uint64()),
        "name": ["u", "g", "u"],
        "nothing": pa.nulls(3),
        "pose": [[[1, 2]], [], [[3, 4], [5, 6]]],
        "ragged": [[[1], [2, 3]], [], []],
        "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        "blob": [b"\xff", b"", None],
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 4, 5), np.int8)),
    }
    found = {column["name"]: column for column in inspect.json(write(columns))["columns"]}
    keys = ("type", "shape", "nulls", "null_lists", "not_finite", "min", "max")
    assert [found["a"][key] for key in keys] == ["float32", [None], 1, 1, 2, -2.0, 1.5]
    assert [found["id"][key] for key in keys] == ["uint64", [], 1, 0, 0, 0, 2**64 - 1]
    assert (found["name"]["distinct"], found["nothing"]["nulls"]) == (2, 3)
    assert (found["pose"]["shape"], found["image"]["shape"]) == ([None, 2], [4, 5])
    problems = {name: column["problem"] for name, column in found.items() if column["problem"]}
    assert list(problems) == ["map.key", "map.value", "blob"]
    assert found["ragged"]["shape"] == [None, None]
    assert "unreadable: it is part of a map" in inspect.text("events.parquet")


def test_lengths_make_collections_whatever_the_names(inspect, write, lists, sizes):
    other = sizes.copy()
    other[[0, 1]] += [1, -1]
    columns = {"p_a": lists(sizes), "p_b": lists(other), "q_a": lists(sizes), "z": lists(other)}
    report = inspect.json(write(columns))
    assert members(report) == [["p_a", "q_a"], ["p_b", "z"]]
    assert all(collection["confirmed"] for collection in report["collections"])


@pytest.mark.parametrize("sizes", [[0] * 50, [0] * 49 + [1], [4] * 50], ids=["empty", "rare", "fixed"])
def test_lengths_that_could_agree_by_chance_do_not_join_two_families(inspect, write, lists, sizes):
    report = inspect.json(write({name: lists(sizes) for name in ("Tau_pt", "Tau_eta", "SV_x", "SV_y")}))
    assert members(report) == [["Tau_pt", "Tau_eta"], ["SV_x", "SV_y"]]
    assert not any(collection["confirmed"] for collection in report["collections"])


def test_plain_names_in_a_tiny_file_stay_together(inspect, write, lists):
    report = inspect.json(write({name: lists([2, 1]) for name in ("pt", "eta", "is_muon")}))
    assert members(report) == [["pt", "eta", "is_muon"]]


def test_the_sample_is_bounded_and_reaches_every_file(inspect, write, lists):
    for number in range(10):
        write({"a": lists([number] * 300)}, f"d/{number}.parquet", row_group_size=100)
    report = inspect.json("d", "--sample", 60)
    assert report["sample"] == {"events": 60, "files": 10, "row_groups": 30}
    assert [report["collections"][0]["sizes"][end] for end in ("min", "max")] == [0, 9]
    assert "from 60 events of 10 files" in inspect.text("d", "--sample", 60)


def test_the_sample_reaches_the_ends_of_sorted_row_groups(inspect, write, lists):
    for number in range(10):
        write({"a": lists([1] * 400 + [9] * 600)}, f"d/{number}.parquet")
    sizes = inspect.json("d", "--sample", 500)["collections"][0]["sizes"]
    assert (sizes["p50"], sizes["mean"]) == (9, pytest.approx(5.8, abs=0.2))


def test_many_row_groups_and_large_events_bound_the_sample(inspect, write, lists, monkeypatch):
    monkeypatch.setattr(reading, "MOST_ROW_GROUPS", 8)
    monkeypatch.setattr(reading, "SAMPLE_BYTES", 80_000)
    write({"a": lists([100] * 2000)}, "d/large.parquet", row_group_size=50)
    write({"a": lists([7])}, "d/small.parquet")
    found = inspect.json("d")["sample"]
    assert found["files"] == 2
    assert found["row_groups"] <= 8
    assert 80 < found["events"] <= 108


def test_columns_takes_names_structs_and_patterns(inspect, write):
    path = write({"a_1": [1], "a_2": [1], "b": [{"c": 1, "d": 2}], "e[0]": [1], "f": [1]})
    report = inspect.json(path, "--columns", "a_*,b", "e[0]")
    assert [column["name"] for column in report["columns"]] == ["a_1", "a_2", "b.c", "b.d", "e[0]"]
    assert 'no column matches "a_3". Did you mean' in inspect.refusal(path, "--columns", "a_3")


def test_names_are_printed_as_text(inspect, write):
    names = ["[bold red]x[/]", "\x1b[2Jwiped", "two\nlines", "\u202eevil", "énergie"]
    path = write({name: [[1.0, None]] for name in names})
    for text in (inspect.text(path), inspect.refusal(path, "--columns", "absent")):
        assert all(line.isprintable() for line in text.split("\n"))
        for shown in ("[bold red]x[/]", r"\x1b[2Jwiped", r"two\nlines", r"\u202eevil", "énergie"):
            assert shown in text
    assert [column["name"] for column in inspect.json(path)["columns"]] == names


def test_every_bad_file_is_named(inspect, write, hits):
    whole = Path(write(hits, "d/good.parquet")).read_bytes()
    Path("d/short.parquet").write_bytes(whole[:-20])
    assert "short.parquet is cut short" in inspect.refusal("d")
    Path("d/text.parquet").write_text("a,b\n1,2\n3,4\n")
    message = inspect.refusal("d")
    assert "2 of 3 files" in message
    assert "short.parquet is cut short" in message
    assert "text.parquet is not a Parquet file" in message


def test_columns_that_differ_between_files_are_reported(inspect, write):
    write({"a": [1], "b": [1.0]}, "d/0.parquet")
    write({"a": [2.5], "b": ["x"], "c": [1]}, "d/1.parquet")
    problems = [column["problem"] for column in inspect.json("d")["columns"]]
    assert problems[0] is None
    assert "double in" in problems[1]
    assert "is missing from" in problems[2]
    assert inspect.warnings("d")["schema"].startswith("2 columns")


def test_a_null_typed_column_takes_the_other_files_type(inspect, write):
    write({"hits": pa.nulls(2)}, "d/0.parquet")
    write({"hits": [[{"x": 1.0}, {"x": 2.0}]]}, "d/1.parquet")
    (column,) = inspect.json("d")["columns"]
    assert [column[key] for key in ("name", "values", "null_lists")] == ["hits.x", 2, 2]


@pytest.mark.parametrize("flag", ["--limit", "--sample"])
def test_counts_must_be_positive(inspect, write, hits, flag):
    assert "at least 1" in inspect.refusal(write(hits), flag, 0)


def test_torch_and_lightning_are_not_imported(write, hits):
    script = (
        "import sys; from jaggraph._apps.main import main; "
        f"assert main(['inspect', {write(hits)!r}, '--config', '--label', 'hit_charge']) == 0; "
        "assert not {'torch', 'lightning', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_nanoaod_fits_on_a_page_and_has_the_collections_that_it_counts(inspect, real):
    path = real / "physics/nano_dy.parquet"
    lines = inspect.text(path).splitlines()
    assert len(lines) < 100
    assert max(len(line) for line in lines if not line.startswith(("Warning", f"  {path}"))) <= 110
    counters = {name[1:] for name in pq.read_schema(path).names if name[0] == "n"}
    found = [{name.partition("_")[0] for name in names} for names in members(inspect.json(path))]
    assert sorted(found, key=min) == [{name} for name in sorted(counters)]
    assert "Muon_pt " in inspect.text(path, "--columns", "Muon_*")


def test_every_real_file_is_counted(inspect, real):
    paths = [path for path in real.rglob("*.parquet") if not path.match("hits/*/*[1-9].parquet")]
    encrypted = real / "format/encrypted_plain_footer.parquet"
    assert "is encrypted" in inspect.refusal(encrypted)
    paths.remove(encrypted)
    for path in paths:
        metadata = pq.read_metadata(path)
        rows = sum(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))
        assert f" {rows:,} event" in inspect.text(path, "--sample", 500).splitlines()[0]
