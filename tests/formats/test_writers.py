"""The same events give the same tensors, whoever wrote them and however they are laid out."""

import subprocess
import sys

import awkward as ak
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.formats.reference import batches, events, nodes, picked, plain, write

HIT = pa.struct({"e": pa.float32(), "q": pa.int16(), "on": pa.bool_(), "kind": pa.string()})


def random_events(seed, holes, count=40):
    """Lists of hits and event values. With `holes`, anything at any level may be null."""
    rng = np.random.default_rng(seed)

    def maybe(value):
        return None if holes and rng.random() < 0.15 else value

    def hit():
        values = (float(np.float32(rng.normal())), int(rng.integers(-9, 9)), bool(rng.integers(2)))
        return dict(zip(HIT.names, map(maybe, (*values, "ug"[rng.integers(2)])), strict=True))

    return [
        {"hits": maybe([maybe(hit()) for _ in range(rng.integers(5))]), "n": maybe(int(rng.integers(2**40)))}
        for _ in range(count)
    ]


def laid_out(rows, layout):
    """A table in which `hits.e` names the same values."""
    n = pa.array([row["n"] for row in rows], pa.int64())
    if layout == "list of structs":
        return pa.table({"hits": pa.array([row["hits"] for row in rows], pa.list_(HIT)), "n": n})
    lists = {f.name: pa.array([picked(row["hits"], [f.name]) for row in rows], pa.list_(f.type)) for f in HIT}
    if layout == "parallel lists":
        return pa.table({f"hits.{name}": values for name, values in lists.items()} | {"n": n})
    absent = pa.array([row["hits"] is None for row in rows], pa.bool_())
    return pa.table({"n": n, "hits": pa.StructArray.from_arrays(lists.values(), list(lists), mask=absent)})


def widened(kind):
    if pa.types.is_list(kind):
        return pa.large_list(widened(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: widened(field.type) for field in kind})
    return {pa.float32(): pa.float64(), pa.int16(): pa.int64(), pa.string(): pa.large_string()}.get(
        kind, kind
    )


def with_datasets(table, path):
    from datasets import Dataset

    Dataset(table).to_parquet(path)


WRITERS = {
    "pyarrow": lambda table, path: pq.write_table(table, path, row_group_size=7),
    "pyarrow, wide": lambda table, path: pq.write_table(
        table.cast(pa.schema({field.name: widened(field.type) for field in table.schema})), path
    ),
    "pyarrow, old": lambda table, path: pq.write_table(
        table, path, version="1.0", use_compliant_nested_type=False, store_schema=False, compression="gzip"
    ),
    "pyarrow, v2 pages": lambda table, path: pq.write_table(
        table, path, data_page_version="2.0", max_rows_per_page=3, write_page_checksum=True
    ),
    "awkward": lambda table, path: ak.to_parquet(ak.from_arrow(table), path),
    "awkward, plain": lambda table, path: ak.to_parquet(ak.from_arrow(table), path, extensionarray=False),
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(path, row_group_size=9),
    "duckdb": lambda table, path: duckdb.from_arrow(table).write_parquet(str(path)),
    "pandas": lambda table, path: table.to_pandas(integer_object_nulls=True).to_parquet(
        path, schema=table.schema
    ),
    "datasets": with_datasets,
}
LAYOUTS = ("list of structs", "struct of lists", "parallel lists")


def assert_reads_as(source, rows):
    x = ["hits.e", "hits.q", "hits.on", 'code(hits.kind, ["u", "g"])']
    found = batches(source, nodes={"x": x}, event={"n": "fill(n, -1)"}, missing="keep", batch_size=64)

    def expected(hit):
        hit = hit or dict.fromkeys(HIT.names)
        return [hit["e"], hit["q"], hit["on"], {"u": 0, "g": 1, None: None}[hit["kind"]]]

    got = [plain(x) for batch in found for x in batch.x.split(batch.ptr.diff().tolist())]
    assert got == [[expected(hit) for hit in row["hits"] or []] for row in rows]
    assert [n for batch in found for n in batch.n.tolist()] == [
        -1 if r["n"] is None else r["n"] for r in rows
    ]


@pytest.mark.parametrize("holes", [False, True], ids=["clean", "nulls"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("writer", WRITERS)
def test_each_writer_and_layout(tmp_path, writer, layout, holes):
    rows = random_events([*WRITERS].index(writer), holes)
    WRITERS[writer](laid_out(rows, layout), tmp_path / "a.parquet")
    assert_reads_as(tmp_path / "a.parquet", rows)


@pytest.mark.parametrize("seed", range(3))
def test_all_writers_and_layouts_mixed_in_one_split(tmp_path, seed):
    rng, rows = np.random.default_rng(seed), []
    for number, writer in enumerate(rng.permutation([*WRITERS] * 2)):
        some = random_events([seed, number], holes=number % 2, count=rng.choice([0, 1, 3, 30]))
        WRITERS[writer](laid_out(some, rng.choice(LAYOUTS)), tmp_path / f"{number:02}.parquet")
        rows += some
    assert_reads_as(tmp_path, rows)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_awkward_array_reads_as_its_file_does(layout):
    rows = random_events(0, holes=True, count=2500)
    assert_reads_as(ak.from_arrow(laid_out(rows, layout)), rows)


def test_types_that_writers_infer_from_too_little_data_agree(tmp_path):
    """pandas and pyarrow make a column with only nulls or empty lists null-typed."""
    files = [[None, None], [[], None], [[{"e": None}], []], [[{"e": 1}]], [[{"e": 2.5}, None]]]
    for number, hits in enumerate(files):
        write(tmp_path / f"{number}.parquet", {"hits": hits})
    assert nodes(tmp_path, "hits.e", missing="keep") == [[], [], [], [], [None], [], [1], [2.5, None]]


def test_fixed_size_lists_read_as_lists(tmp_path):
    write(tmp_path / "0.parquet", {"a": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))})
    write(tmp_path / "1.parquet", {"a": pa.array([[5], [6, 7, 8]], pa.list_(pa.int8()))})
    pl.DataFrame({"a": [[1, 2, 3], None]}, {"a": pl.Array(pl.Int8, 3)}).write_parquet(tmp_path / "2.parquet")
    assert nodes(tmp_path, "a") == [[1, 2], [3, 4], [5], [6, 7, 8], [1, 2, 3], []]


@pytest.mark.skipif(pa.cpp_version_info < (25,), reason="this pyarrow cannot write list views")
def test_view_lists_read_as_lists(tmp_path):
    write(tmp_path / "0.parquet", {"a": pa.array([[5], [6, 7, 8]], pa.list_(pa.int8()))})
    write(tmp_path / "1.parquet", {"a": pa.array([[], [9]], pa.list_view(pa.int8()))})
    write(tmp_path / "2.parquet", {"a": pa.array([[1], [2]], pa.large_list_view(pa.int8()))})
    assert nodes(tmp_path, "a") == [[5], [6, 7, 8], [], [9], [1], [2]]


def test_a_pandas_index_and_categories_are_columns(tmp_path):
    frame = pa.table({"id": [7, 3, 5], "band": ["r", "g", "r"], "a": [[1.0], [], [2.0]]}).to_pandas()
    frame.astype({"band": "category"}).set_index("id").to_parquet(tmp_path / "a.parquet")
    assert events(tmp_path, ["id", 'code(band, ["g", "r"])', "count(a)"]) == [[7, 1, 1], [3, 0, 0], [5, 1, 1]]


def test_hugging_face_arrays_read_alike_before_and_after_datasets_is_imported(tmp_path):
    from datasets import Array3D, Dataset, Features

    clips = [np.random.default_rng(n).random((n, 5, 2), np.float32).tolist() for n in (3, 1, 2)]
    features = Features({"pose": Array3D((None, 5, 2), "float32")})
    Dataset.from_dict({"pose": clips}, features).to_parquet(tmp_path / "a.parquet")
    assert nodes(tmp_path, "pose") == clips
    flat = [value for clip in clips for frame in clip for joint in frame for value in joint]
    # The reader alone, which spares the child process the import of torch.
    script = f"""
import sys
import awkward as ak
from jaggraph._dataset.chunks import ChunkReader
from jaggraph._formats.opening import open_dataset
reader = ChunkReader(open_dataset("train", {{None: [{str(tmp_path)!r}]}}), None, [])
reader.declare(("pose",))
for imported in (False, True):
    assert ("datasets" in sys.modules) == imported
    ((chunk, *_),) = reader.read(0, [("pose",)], 10, None)
    assert ak.ravel(chunk.pose).tolist() == {flat}
    import datasets
"""
    subprocess.run([sys.executable, "-c", script], check=True)
