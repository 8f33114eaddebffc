import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

FORMS = {
    "rows": (lambda pairs: {"e": [p.T.tolist() for p in pairs]}, ["e[0]", "e[1]"]),
    "pairs": (lambda pairs: {"e": [p.tolist() for p in pairs]}, ["e[:, 0]", "e[:, 1]"]),
    "lists": (lambda pairs: {name: [p[:, n] for p in pairs] for n, name in enumerate("uv")}, ["u", "v"]),
}


@pytest.fixture
def graphs(rng, sizes, lists):
    """The columns of 200 graphs, whose names say nothing, and each graph's edges as rows of two."""
    pairs = [rng.integers(0, size, (rng.integers(0, 3 * size), 2)) for size in sizes]
    columns = {"a": lists(sizes), "b": lists([len(each) for each in pairs]), "label": rng.integers(0, 2, 200)}
    return columns, pairs


def edges_of(graph):
    return sorted(zip(*graph.edge_index.tolist(), graph.edge_attr.flatten().tolist(), strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_stored_edges_are_found_by_shape_and_values(inspect, start, write, graphs, form):
    (columns, pairs), (stored, index) = graphs, FORMS[form]
    config = inspect.config(write(columns | stored(pairs)))
    assert (config["nodes"]["x"], config["edges"]["index"], config["edges"]["attr"]) == (["a"], index, ["b"])
    batch = start("events.parquet").preview("val")
    for graph, entry in zip(batch.to_data_list(), batch.entry.tolist(), strict=True):
        values = np.float32(columns["b"][entry].as_py()).tolist()
        assert edges_of(graph) == sorted(zip(*pairs[entry].T.tolist(), values, strict=True))


def test_molecules_get_their_bonds(inspect, start, real):
    path = real / "molecules/esol.parquet"
    edges, rows = inspect.config(path)["edges"], pq.read_table(path).to_pylist()
    assert (edges["index"], edges["attr"]) == (["edge_index[0]", "edge_index[1]"], ["edge_attr"])
    batch = start(path).preview("val")
    for graph, entry in zip(batch.to_data_list(), batch.entry.tolist(), strict=True):
        row = rows[entry]
        assert len(graph.x) == row["num_nodes"]
        assert edges_of(graph) == sorted(zip(*row["edge_index"], np.ravel(row["edge_attr"]), strict=True))


def test_a_label_as_long_as_the_edges_is_theirs(inspect, start, write, graphs, lists, rng):
    columns, pairs = graphs
    counts = [len(each) for each in pairs]
    columns["label"] = lists(counts, rng.integers(0, 2, sum(counts)))
    config = inspect.config(write(columns | FORMS["rows"][0](pairs)))
    assert (config["nodes"]["x"], config["edges"]["extra"]) == (["a"], {"edge_label": "label"})
    batch = start("events.parquet").preview("val")
    assert batch.edge_label.sum() == sum(
        sum(columns["label"][entry].as_py()) for entry in batch.entry.tolist()
    )


@pytest.mark.parametrize("change", [lambda p: p + 1, lambda p: p % 2, lambda p: p * [1, 0]])
def test_integers_that_do_not_number_the_nodes_are_no_edges(inspect, write, graphs, change):
    columns, pairs = graphs
    assert "index" not in inspect.config(write(columns | FORMS["lists"][0]([*map(change, pairs)])))["edges"]


def test_links_from_each_parent_to_two_children_of_its_own_are_no_edges(inspect, write, lists, sizes):
    links = [np.arange(2 * size).reshape(-1, 2) for size in sizes]
    path = write({"a": lists(2 * sizes), "label": sizes % 2} | FORMS["lists"][0](links))
    assert "index" not in inspect.config(path)["edges"]


def test_a_graph_with_as_many_edges_as_nodes_is_found(inspect, write, lists, sizes):
    rings = [np.c_[np.arange(size), np.roll(np.arange(size), 1)] for size in sizes]
    config = inspect.config(write({"a": lists(sizes), "label": sizes % 2} | FORMS["pairs"][0](rings)))
    assert (config["nodes"]["x"], config["edges"]["index"]) == (["a"], ["e[:, 0]", "e[:, 1]"])


@pytest.mark.parametrize("fill", [0.0, -999.0, np.nan])
@pytest.mark.parametrize(("stored", "cut"), [(np.copy, "m"), (np.float32, "m == 1"), (np.invert, "m == 0")])
def test_the_mask_of_padded_arrays_cuts_the_nodes(inspect, start, write, rng, sizes, fill, stored, cut):
    real = np.arange(12) < sizes[:, None]
    arrays = {"tagged": real & (rng.random(real.shape) < 0.3), "m": stored(real)}
    arrays |= {name: np.where(real, rng.normal(size=real.shape), fill) for name in "ab"}
    columns = {name: pa.FixedSizeListArray.from_arrays(array.ravel(), 12) for name, array in arrays.items()}
    path = write(columns | {"label": rng.integers(0, 2, 200)})
    config = inspect.config(path)
    assert (config["nodes"]["x"], config["nodes"]["cut"], config["missing"]) == (
        ["tagged", "a", "b"],
        cut,
        "raise",
    )
    batch = start(path).preview("val")
    assert batch.ptr.diff().tolist() == sizes[batch.entry].tolist()


def test_a_flag_on_real_nodes_is_no_mask(inspect, write, lists, rng):
    columns = {"a": lists([5] * 200), "mask": lists([5] * 200, rng.random(1000) < 0.5)}
    assert inspect.config(write(columns | {"label": rng.integers(0, 2, 200)}))["nodes"]["cut"] is None


def test_lists_that_vary_inside_a_node_are_summed(inspect, start, write, lists, sizes, rng):
    inner = lists(rng.integers(0, 4, sizes.sum()))
    deep = lists(rng.integers(0, 3, sizes.sum()), lists(rng.integers(0, 3, 3 * sizes.sum())))
    columns = {"a": lists(sizes, inner), "b": lists(sizes, deep)}
    path = write(columns | {"label": rng.integers(0, 2, 200)})
    assert inspect.config(path)["nodes"]["x"] == ["sum(a, axis=-1)", "sum(sum(b, axis=-1), axis=-1)"]
    assert "explode" in inspect.text(path, "--config")
    batch = start(path).preview("val")
    sums = [sum(node) for entry in batch.entry.tolist() for node in columns["a"][entry].as_py()]
    assert batch.pos.flatten().tolist() == pytest.approx(sums, abs=1e-6)
