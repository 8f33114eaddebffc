from pathlib import Path

import awkward as ak
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph._formats import derived
from jaggraph._formats.opening import open_dataset
from tests.formats.formats import SUFFIXES, write_as, write_table

every_format = pytest.mark.parametrize("kind", SUFFIXES)


@every_format
def test_events_keep_their_values(kind, convert, monkeypatch):
    monkeypatch.setattr(derived, "CHUNK_BYTES", 300)
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 4, 30)
    columns = {"id": 2**60 + np.arange(30), "e": ak.unflatten(rng.random(counts.sum()), counts)}
    columns["box"] = rng.random((30, 2, 3))
    write_as(kind, "in/a", columns, block=7)
    Path("in/notes.txt").write_text("a\n1\n")
    result = convert("in", "--columns", *columns, "--row-group-size", 11)
    assert result == {"a.parquet": ak.Array(columns).to_list()}


@every_format
def test_hits_are_grouped_and_joined(kind, convert):
    hits = write_as(
        kind, "hits", {"run": np.array([1, 1, 2]), "id": np.full(3, 5), "s": np.array([1, 0, 1])}, 2
    )
    sensors = write_as(kind, "sensors", {"s": np.arange(2), "z": np.array([0.5, 1.5])})
    assert convert(hits, "--group-by", "run,id", "--join", f"{sensors}:s")["hits.parquet"] == [
        {"run": 1, "id": 5, "s": [1, 0], "z": [1.5, 0.5]},
        {"run": 2, "id": 5, "s": [1], "z": [1.5]},
    ]


@pytest.mark.parametrize("kind", ["feather", "stream"])
def test_arrow_files_keep_their_types_and_metadata(kind, convert):
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(3, 2, 2))
    table = pa.table({"t": tensor, "c": pa.array(["a", "b", "a"]).dictionary_encode()}, metadata={"by": "me"})
    assert convert(write_table(kind, "a.arrow", table, 2)) == {"a.parquet": table.to_pylist()}
    schema = pq.read_schema("out/a.parquet")
    assert (schema, schema.metadata[b"by"]) == (table.schema, b"me")


def test_an_hdf5_dataset_of_another_length_is_left_out_unless_it_is_chosen(convert):
    with h5py.File("a.h5", "w") as file:
        file.update({"hits/t": [1, 2, 3], "hits/q": [4, 5, 6], "geometry": [7]})
    assert len(convert("a.h5")["a.parquet"]) == 3
    assert 'left out the column "geometry"' in convert.notes
    assert convert("a.h5", "--columns", "geometry", "--overwrite") == {"a.parquet": [{"geometry": 7}]}


@pytest.mark.parametrize("text", ["true", "1e5", "1e+5", "007", "-3", "9" * 19])
def test_a_hive_folder_has_the_value_that_the_loader_gives_it(text, write, convert):
    write(f"in/k={text}/a.parquet", {"x": [1]})
    convert("in")
    loaded = next(open_dataset("train", {None: ["in"]}).read(0, [("k",)], 1))
    assert pq.read_table("out")["k"].combine_chunks() == loaded["k"]


@pytest.mark.parametrize(
    ("log", "name"), [("metadata/v1.metadata.json", "Iceberg"), ("_delta_log/0.json", "Delta")]
)
def test_a_table_with_a_log_is_refused(log, name, write, refused):
    write("table/data/a.parquet", {"id": [1]})
    write("a.parquet", {"id": [1]})
    Path("table", log).parent.mkdir()
    Path("table", log).write_text("{}")
    assert name in refused("table")
    assert name in refused("a.parquet", "--join", "table:id")


def test_an_encrypted_column_is_named_and_the_others_can_be_chosen(real, convert, refused):
    path = real / "format/encrypted_plain_footer.parquet"
    assert "is encrypted" in refused(path)
    (rows,) = convert(path, "--columns", "int32_field").values()
    assert rows == pq.ParquetFile(path).read(["int32_field"]).to_pylist()


def test_padded_hdf5_equals_what_h5py_reads(real, convert):
    (rows,) = convert(real / "physics/spanet_ttbar.h5", "--columns", "*.pt", "*.t1.b").values()
    with h5py.File(real / "physics/spanet_ttbar.h5") as file:
        for path in ("INPUTS/Source/pt", "TARGETS/t1/b"):
            assert [row[path.replace("/", ".")] for row in rows] == file[path][:].tolist()


def test_a_group_for_each_event_is_converted_only_if_it_is_named(convert, refused):
    with h5py.File("a.h5", "w") as file:
        file.update({"run0/x": [[1, 2]], "run1/x": [[3, 4]]})
    assert "one event each" in refused("a.h5")
    assert convert("a.h5", "--columns", "run1.x") == {"a.parquet": [{"run1.x": [3, 4]}]}
