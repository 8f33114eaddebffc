import subprocess
import sys
from pathlib import Path

import awkward as ak
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph._apps.convert import row_groups
from jaggraph._apps.main import main


def groups(path):
    footer = pq.read_metadata(path)
    return [footer.row_group(number) for number in range(footer.num_row_groups)]


@pytest.mark.parametrize("seed", range(10))
def test_row_groups_are_as_full_as_both_bounds_allow(seed, write, convert, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(row_groups, "ROW_GROUP_BYTES", 4000)
    rows = [
        {"x": rng.random(size).tolist()}
        for size in rng.choice([0, 3, 100, 700], 60, p=[0.2, 0.5, 0.25, 0.05])
    ]
    write("a.parquet", pa.Table.from_pylist(rows), row_group_size=int(rng.integers(1, 70)))
    most = int(rng.integers(1, 25))
    assert convert("a.parquet", "--row-group-size", most) == {"a.parquet": rows}
    start = 0
    for group in groups("out/a.parquet"):
        stop = start + group.num_rows
        size = sum(8 * len(row["x"]) for row in rows[start:stop])
        assert group.num_rows <= most and (size <= 4000 or group.num_rows == 1)
        # The margin is for offsets and validity bits.
        assert stop == 60 or group.num_rows == most or size + 8 * len(rows[stop]["x"]) > 3700
        start = stop


def test_output_is_zstd_with_plain_floats_and_a_version(write, convert):
    table = pa.table({"n": [1] * 25_000, "p": [[{"x": 1.0, "q": 1}]] * 25_000}, metadata={"origin": "sim"})
    write("a.parquet", table)
    convert("a.parquet")
    assert [group.num_rows for group in groups("out/a.parquet")] == [10_000, 10_000, 5_000]
    columns = [groups("out/a.parquet")[0].column(number) for number in range(3)]
    assert [column.has_dictionary_page for column in columns] == [True, False, True]
    assert {column.compression for column in columns} == {"ZSTD"}
    metadata = pq.read_metadata("out/a.parquet").metadata
    assert (metadata[b"jaggraph.convert"], metadata[b"origin"]) == (b"1", b"sim")


def test_arrow_types_survive(write, convert):
    table = pa.table(
        {
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(3, 2, 2)),
            "fixed": pa.array([[1, 2]] * 3, pa.list_(pa.int8(), 2)),
            "category": pa.array(["a", "b", "a"]).dictionary_encode(),
            "categories": pa.array([["a"], ["b"], []], pa.list_(pa.dictionary(pa.int32(), pa.string()))),
            "view": pa.array(["a", None, "c"], pa.string_view()),
            "half": np.ones(3, np.float16),
        }
    )
    write("a.parquet", table, row_group_size=2)
    assert convert("a.parquet") == {"a.parquet": table.to_pylist()}
    assert pq.read_schema("out/a.parquet") == pq.read_schema("a.parquet")


@pytest.mark.parametrize("columns", [["n", "p"], ["p"]])
def test_awkward_types_survive(columns, convert):
    events = ak.Array({"n": [1, None, 3], "p": ak.with_name([[{"x": 1.0}], [], [{"x": None}]], "Point")})
    ak.to_parquet(events, "a.parquet")
    convert("a.parquet", "--row-group-size", 2, "--columns", *columns)
    result = ak.from_parquet("out/a.parquet")
    assert result.type == events[columns].type and result.to_list() == events[columns].to_list()


def test_a_pandas_index_survives(convert):
    stored = pd.DataFrame({"x": [1, 2]}, index=pd.Index([9, 4], name="id"))
    stored.to_parquet("a.parquet")
    pd.DataFrame({"x": [1, 2]}, index=pd.RangeIndex(5, 7, name="id")).to_parquet("b.parquet")
    assert convert("a.parquet", "b.parquet")["b.parquet"] == [{"x": 1, "id": 5}, {"x": 2, "id": 6}]
    pd.testing.assert_frame_equal(pd.read_parquet("out/a.parquet"), stored)


def test_columns_are_chosen_by_name_or_pattern(write, convert, refused):
    names = ["jet_pt", "jet_eta", "a[0]", "a0", "p.x", "label", "other"]
    write("a.parquet", {"p": [{"x": 1}], **{name: [1] for name in names}})
    assert 'Did you mean "label"' in refused("a.parquet", "--columns", "lable")
    assert 'no column "muon_*"' in refused("a.parquet", "--columns", "label", "muon_*")
    [event] = convert("a.parquet", "--columns", "label,jet_*", "a[0]", "--columns", "p.x")["a.parquet"]
    assert list(event) == ["jet_pt", "jet_eta", "a[0]", "p.x", "label"]


def test_partitions_become_columns_that_other_readers_accept(write, convert):
    write("in/label=0/mass=125/tag=a%20b/part.parquet", {"x": [1], "y": [0]})
    write("in/label=__HIVE_DEFAULT_PARTITION__/mass=0.5/tag=7/part.parquet", {"x": [2], "y": [0]})
    convert("in", "--columns", "x")
    assert pq.read_table("out").to_pylist() == [
        {"x": 1, "label": 0, "mass": 125.0, "tag": "a b"},
        {"x": 2, "label": None, "mass": 0.5, "tag": "7"},
    ]
    assert duckdb.sql("select sum(x) from 'out/**/*.parquet'").fetchall() == [(3,)]


def test_a_damaged_file_is_named_and_nothing_is_written(write, refused):
    write("in/a.parquet", {"x": [1]})
    write("in/b.parquet", {"x": np.arange(1000)})
    data = Path("in/b.parquet").read_bytes()
    for damaged in (data[:-20], data[:4] + bytes(500) + data[504:], b""):
        Path("in/b.parquet").write_bytes(damaged)
        assert "b.parquet" in refused("in")


@pytest.mark.parametrize(
    "name",
    [
        "format",
        "sequences",
        "physics/22980001_photons.parquet",
        "physics/nano_dy_empty.parquet",
    ],
)
def test_real_files_keep_their_schema_and_values(name, real):
    paths = list((real / name).glob("*.parquet")) if (real / name).is_dir() else [real / name]
    paths = [path for path in paths if "encrypted" not in path.name]
    assert main(["convert", *map(str, paths), "-o", "out", "--row-group-size", "300"]) == 0
    for path in paths:
        # As in the loader: in nanoseconds, Spark's date 9999-12-31 would wrap.
        before = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
        after = pq.ParquetFile(f"out/{path.name}").read()
        assert after.schema == before.schema
        # NaN equals nothing, but its text does.
        assert after.equals(before) or repr(after.to_pydict()) == repr(before.to_pydict())


def test_extension_types_survive_a_command_that_never_imports_them_or_torch(real):
    paths = [real / "sequences/hf_pose_137x2.parquet", real / "physics/22980001_photons.parquet"]
    code = f"""
import sys
import pyarrow.parquet as pq
from jaggraph._apps.main import main
assert main(["convert", *sys.argv[1:], "-o", "out"]) == 0
assert not {{"torch", "awkward", "uproot"}} & set(sys.modules)
for path, name in zip(sys.argv[1:], {[path.name for path in paths]}):
    before, after = pq.read_schema(path), pq.read_schema("out/" + name)
    assert [field.metadata for field in after] == [field.metadata for field in before]
    assert before.metadata.items() <= after.metadata.items()
"""
    subprocess.run([sys.executable, "-c", code, *paths], check=True)
    assert ak.from_parquet(f"out/{paths[1].name}").type == ak.from_parquet(paths[1]).type


def test_ordered_categories_become_their_values_and_never_get_another_order(convert):
    sizes = pa.DictionaryArray.from_arrays([2, 0, 1], ["low", "mid", "high"], ordered=True)
    pq.write_table(
        pa.table({"size": sizes, "sizes": pa.ListArray.from_arrays([0, 1, 1, 3], sizes)}), "a.parquet"
    )
    convert("a.parquet")
    table = pq.read_table("out/a.parquet")
    assert table.to_pydict() == {"size": ["high", "low", "mid"], "sizes": [["high"], [], ["low", "mid"]]}
    assert (table["size"].type, table["sizes"].type.value_type) == (pa.string(), pa.string())
