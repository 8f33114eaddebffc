import math

import awkward as ak
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from jaggraph import DataError, EventDataModule
from tests.formats.reference import batches, events, nodes, write

SHAPES = [(3, 2), (2, 3, 4), (2, 1, 3, 2), (2, 2, 1, 3, 2)]


def counting(*shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def fixed_lists(values):
    array = pa.array(values.ravel())
    for size in values.shape[:0:-1]:
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def tensors(values):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(values)


def permuted(values):
    """Tensors stored with their last axis first. Logical axis `i` is stored axis `permutation[i]`."""
    stored = np.ascontiguousarray(np.moveaxis(values, -1, 1))
    kind = pa.fixed_shape_tensor(pa.float32(), stored.shape[1:], permutation=[*range(1, values.ndim - 1), 0])
    return pa.ExtensionArray.from_storage(kind, fixed_lists(stored.reshape(len(values), -1)))


def through_arrow(make, library=None):
    def writer(path, values, offsets):
        array = make(values) if offsets is None else pa.ListArray.from_arrays(offsets, make(values))
        table = pa.table({"a": array})
        library(table, path) if library else write(path, table, row_group_size=2)

    return writer


def through_awkward(path, values, offsets):
    ak.to_parquet(
        ak.Array({"a": values if offsets is None else ak.unflatten(values, np.diff(offsets))}), path
    )


def through_datasets(path, values, offsets):
    import datasets

    feature = getattr(datasets, f"Array{values.ndim - 1}D")(values.shape[1:], "float32")
    rows = list(values) if offsets is None else [list(part) for part in np.split(values, offsets[1:-1])]
    features = datasets.Features({"a": feature if offsets is None else datasets.List(feature)})
    datasets.Dataset.from_dict({"a": rows}, features).to_parquet(path)


WRITERS = {
    "nested lists": through_arrow(lambda values: pa.array(values.tolist())),
    "fixed-size lists": through_arrow(fixed_lists),
    "tensor": through_arrow(tensors),
    "permuted tensor": through_arrow(permuted),
    "polars": through_arrow(fixed_lists, lambda table, path: pl.from_arrow(table).write_parquet(path)),
    "duckdb": through_arrow(
        fixed_lists, lambda table, path: duckdb.from_arrow(table).write_parquet(str(path))
    ),
    "awkward": through_awkward,
    "datasets": through_datasets,
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("writer", WRITERS)
def test_tensors_keep_their_shape_per_event_and_per_node(tmp_path, writer, shape):
    values = counting(5, *shape)
    WRITERS[writer](tmp_path / "event.parquet", values, None)
    assert events(tmp_path / "event.parquet", "a") == values.tolist()
    assert nodes(tmp_path / "event.parquet", "a") == values.tolist()
    WRITERS[writer](tmp_path / "node.parquet", values, [0, 0, 0, 3, 5])
    assert nodes(tmp_path / "node.parquet", "a") == [[], [], values[:3].tolist(), values[3:].tolist()]


@pytest.mark.parametrize("order", [1, -1])
def test_all_ways_of_storing_tensors_mix_in_one_split(tmp_path, order):
    values = counting(3, 2, 3, 4)
    for number, writer in enumerate([*WRITERS.values()][::order]):
        writer(tmp_path / f"event_{number}.parquet", values, None)
        writer(tmp_path / f"node_{number}.parquet", values, [0, 3])
    assert events(tmp_path / "event_*", "a") == values.tolist() * len(WRITERS)
    assert nodes(tmp_path / "node_*", "a") == [values.tolist()] * len(WRITERS)


def test_poses_and_an_image_beside_them_in_a_graph_and_padded(tmp_path):
    pose, image = counting(5, 137, 2), counting(2, 4, 4, 3)
    path = write(
        tmp_path / "a.parquet", {"pose": [pose[:2].tolist(), pose[2:].tolist()], "img": tensors(image)}
    )
    arguments = {"nodes": {"x": "pose"}, "event": {"image": "img"}}
    (graph,), (dense,) = batches(path, **arguments), batches(path, pad={}, **arguments)
    assert graph.x.tolist() == pose.tolist()
    assert dense["x"].shape == (2, 3, 137, 2)
    assert dense["x"][dense["mask"]].tolist() == pose.tolist()
    assert graph.image.tolist() == dense["image"].tolist() == image.tolist()


def test_a_vector_column_gives_several_columns_of_a_matrix(tmp_path):
    path = write(
        tmp_path / "a.parquet", {"xy": [[[1, 2], [3, 4]]], "e": [[5, 6]], "v": [[7, 8, 9]], "n": [0]}
    )
    assert nodes(path, ["xy", "e"]) == [[[1, 2, 5], [3, 4, 6]]]
    assert events(path, ["n", "v"]) == [[0, 7, 8, 9]]


def test_null_tensors_are_nulls_per_event_and_no_nodes_per_node(tmp_path):
    storage = pa.array([[1.0, 2.0, 3.0, None], None], pa.list_(pa.float32(), 4))
    array = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), (2, 2)), storage)
    path = write(tmp_path / "a.parquet", {"a": array, "b": pa.ListArray.from_arrays([0, 0, 2], array)})
    both = [[[1, 2], [3, None]], [[None, None]] * 2]
    assert events(path, "a", missing="keep") == both
    assert nodes(path, "a", missing="keep") == [both[0], []]
    assert nodes(path, "b", missing="keep") == [[], both]


@pytest.mark.parametrize("odd", [[[1, 2], [3]], [[1, 2, 3], [4]], [[]]], ids=str)
def test_an_inner_size_that_varies_names_its_row(tmp_path, odd):
    write(tmp_path / "0.parquet", {"a": [[[1, 2]]]})
    write(tmp_path / "1.parquet", {"a": [[], [[1, 2], [3, 4]], odd]})
    with pytest.raises(DataError, match=r'"a" in row 2 of .*1\.parquet: its inner size varies'):
        nodes(tmp_path, "a")


def test_a_list_that_varies_is_no_event_tensor(tmp_path):
    with pytest.raises(DataError, match=r"row 1 of .*has 1 values where others have 2"):
        events(write(tmp_path / "a.parquet", {"a": [[1, 2], [3]]}), "a")


def test_the_inner_size_is_found_behind_files_with_no_nodes(tmp_path):
    write(tmp_path / "0.parquet", {"a": [[]] * 300})
    write(tmp_path / "1.parquet", {"a": [[]] * 300 + [[[1.0, 2.0]]]})
    found = batches(tmp_path, nodes={"x": "a"}, batch_size=400)
    assert [tuple(batch.x.shape) for batch in found] == [(0, 2), (1, 2)]


def test_a_large_row_group_is_decoded_a_piece_at_a_time(tmp_path):
    image = tensors(np.zeros((1000, 128, 128), np.float32))
    path = write(tmp_path / "a.parquet", {"image": image}, row_group_size=1000)
    whole, before = image.nbytes, pa.total_allocated_bytes()
    data = EventDataModule(predict=path, event={"top": "image[0]"}, batch_size=10, num_workers=0)
    held = [pa.total_allocated_bytes() - before for _ in data.predict_dataloader()]
    assert len(held) == 100
    assert 0 < max(held) < whole / 2
