import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from jaggraph import DataError
from jaggraph._apps.main import main
from jaggraph._dataset import row_groups
from jaggraph._dataset.reader import open_file
from jaggraph._files.finding import find_files
from tests.formats.formats import write_table
from tests.formats.reference import events, nodes

both = pytest.mark.parametrize("kind", ["feather", "stream"])
HITS = [[{"e": 1.5, "band": "g"}, {"e": None, "band": "r"}], None, [], [None, {"e": 4.0, "band": "g"}]] * 3
ENERGIES = [[1.5, None], [], [], [None, 4]] * 3


@both
@pytest.mark.parametrize("lists", [pa.list_, pa.large_list, pa.list_view, pa.large_list_view])
def test_lists_of_structs_with_nulls_are_read_a_field_at_a_time(tmp_path, monkeypatch, kind, lists):
    monkeypatch.setattr(row_groups, "GROUP_ROWS", 7)
    hits = pa.array(HITS, lists(pa.struct({"e": pa.float32(), "band": pa.string_view()})))
    path = write_table(kind, tmp_path / "a.arrow", pa.table({"other": range(12), "hits": hits}), 3)
    assert nodes(path, "hits.e", missing="keep") == ENERGIES
    reader = open_file(find_files([str(path)], "source")[0])
    assert reader.rows.tolist() == [9, 3]
    found = pa.Table.from_batches(reader.read(0, reader.schema.find(("hits", "band")), 2))
    assert found["hits"].to_pylist() == [
        row and [hit and {"band": hit["band"]} for hit in row] for row in HITS[:9]
    ]


@pytest.mark.parametrize(
    "write",
    [
        lambda table, path: feather.write_feather(table, path, chunksize=5),
        lambda table, path: feather.write_feather(table, path, compression="zstd"),
        lambda table, path: pl.from_arrow(table).write_ipc(path),
        lambda table, path: pl.from_arrow(table).write_ipc_stream(path, compression="lz4"),
    ],
)
def test_other_writers_and_compressions_read_alike(tmp_path, write):
    write(pa.table({"hits": HITS, "tag": pa.array(list("abc") * 4).dictionary_encode()}), tmp_path / "a")
    assert nodes(tmp_path / "a", "hits.e", missing="keep") == ENERGIES
    assert events(tmp_path / "a", 'tag == "b"') == [False, True, False] * 4


@pytest.mark.parametrize("deltas", [False, True])
def test_a_streams_dictionaries_may_grow_or_be_replaced(tmp_path, monkeypatch, deltas):
    monkeypatch.setattr(row_groups, "GROUP_ROWS", 3)
    texts = ["ab", "abc", "ca", "cab", "b"]
    batches = [pa.record_batch({"t": pa.array(list(text)).dictionary_encode()}) for text in texts]
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    with pa.ipc.new_stream(tmp_path / "a.arrows", batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    assert events(tmp_path, 'code(t, ["a", "b", "c"])') == ["abc".index(t) for t in "".join(texts)]


@both
def test_stored_types_are_kept_for_a_caller_that_wants_them(tmp_path, kind):
    images = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    columns = {
        "either": pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array("ab")]),
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
        "tags": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
    }
    table = pa.table(columns, metadata={"made": "here"})
    for each in (kind, "parquet"):
        path = write_table(each, tmp_path / each, table.drop_columns(["either"] * (each == "parquet")))
        assert events(path, "image") == images.tolist()
        reader = open_file(find_files([str(path)], "source")[0])
        main(["convert", str(path), "-o", str(tmp_path / f"from_{each}")])
        assert pq.read_table(tmp_path / f"from_{each}") == table.drop_columns("either")
        assert reader.stored_schema().names == ["image", "tags"]
        assert reader.stored_schema().metadata == {b"made": b"here"}
    with pytest.raises(DataError, match=r"its type \(sparse_union"):
        events(tmp_path / kind, "either")


@both
def test_offsets_that_point_outside_their_values_are_an_error(tmp_path, kind):
    path = write_table(kind, tmp_path / "a.arrow", pa.table({"a": [[0.5] * 77, [1.5] * 100]}))
    offsets = np.array([0, 77, 177], np.int32)
    path.write_bytes(
        path.read_bytes().replace(offsets.tobytes(), (offsets << [0, 20, 0]).astype("i4").tobytes())
    )
    with pytest.raises(DataError, match=r"a\.arrow cannot be read: .*offset"):
        nodes(path, "a")


def test_a_hugging_face_folder_gives_its_shards_but_not_its_caches(tmp_path):
    datasets = pytest.importorskip("datasets")
    poses = [np.full((n % 3, 2, 2), n).tolist() for n in range(7)]
    features = datasets.Features({"pose": datasets.Array3D((None, 2, 2), "float32")})
    datasets.Dataset.from_dict({"pose": poses}, features).save_to_disk(tmp_path, num_shards=3)
    datasets.load_from_disk(str(tmp_path)).map(lambda row: row)
    assert len(list(tmp_path.glob("*.arrow"))) == 4
    assert nodes(tmp_path, "pose") == poses
    next(tmp_path.glob("data-00001*")).unlink()
    with pytest.raises(DataError, match=r"state.json lists .*data-00001-of-00003.arrow, which is missing"):
        nodes(tmp_path, "pose")


def write_legacy(new, path):
    table = pa.table({"x": [3, 4, 5], "tag": pa.array(list("aba")).dictionary_encode()})
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(use_legacy_format=True)) as writer:
        writer.write_table(table, 2)


def test_a_file_in_the_legacy_format_is_read(tmp_path):
    write_table("feather", tmp_path / "a.arrow", pa.table({"x": [1, 2], "tag": ["b", "b"]}))
    write_legacy(pa.ipc.new_file, tmp_path / "b.arrow")
    assert events(tmp_path, 'x * (tag == "b")') == [1, 2, 0, 4, 0]


def test_a_stream_in_the_legacy_format_is_not_passed_over(tmp_path):
    write_table("stream", tmp_path / "a.arrow", pa.table({"x": [1, 2]}))
    write_legacy(pa.ipc.new_stream, tmp_path / "b.arrow")
    with pytest.raises(DataError, match=r"b\.arrow"):
        events(tmp_path, "x")


@pytest.mark.parametrize("seed", range(8))
def test_a_stream_is_entered_anywhere_whichever_of_its_dictionaries_change(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(row_groups, "GROUP_ROWS", 4)
    rng = np.random.default_rng(seed)
    dictionaries, batches = {"a": ["a"], "b": ["b"]}, []
    for number in range(30):
        for name, words in dictionaries.items():
            dictionaries[name] = [words, [*words, f"{name}{number}"], [f"{name}{number}"]][rng.integers(3)]
        rows = int(rng.integers(4))
        columns = {
            name: pa.DictionaryArray.from_arrays(rng.integers(len(words), size=rows), words)
            for name, words in dictionaries.items()
        }
        batches.append(pa.record_batch(columns | {"n": np.full(rows, number)}))
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=bool(seed % 2))
    with pa.ipc.new_stream(tmp_path / "a.arrows", batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    reader = open_file(find_files([str(tmp_path)], "source")[0])
    for name in ("a", "b", "n"):
        read = [reader.read(group, reader.schema.find((name,)), 3) for group in range(len(reader.rows))]
        values = [value for group in read for batch in group for value in batch[name].to_pylist()]
        assert values == [value for batch in batches for value in batch[name].to_pylist()]


def test_a_stream_that_is_cut_short_while_it_is_read_is_an_error(tmp_path):
    path = write_table("stream", tmp_path / "a.arrow", pa.table({"x": np.arange(9000)}), 3000)
    reader = open_file(find_files([str(path)], "source")[0])
    batches = reader.read(0, reader.schema.leaves, 1000)
    first = next(batches)
    path.write_bytes(b"")
    assert first["x"].to_pylist() == list(range(1000))
    with pytest.raises(DataError, match="has changed since it was opened"):
        list(batches)
