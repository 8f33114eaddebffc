import numpy as np
import pyarrow as pa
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


def edges_of(batch, number):
    graph = batch.get_example(number)
    return sorted(zip(*graph.edge_index.tolist(), graph.edge_attr.flatten().tolist(), strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_stored_edges_are_found_by_shape_and_values(inspect, write, graphs, form):
    (columns, pairs), (stored, index) = graphs, FORMS[form]
    config = inspect.config(write(columns | stored(pairs)))
    assert (config["nodes"]["x"], config["edges"]["index"], config["edges"]["attr"]) == (["a"], index, ["b"])


def test_a_label_as_long_as_the_edges_is_theirs(inspect, write, graphs, lists, rng):
    columns, pairs = graphs
    counts = [len(each) for each in pairs]
    columns["label"] = lists(counts, rng.integers(0, 2, sum(counts)))
    config = inspect.config(write(columns | FORMS["rows"][0](pairs)))
    assert (config["nodes"]["x"], config["edges"]["extra"]) == (["a"], {"edge_label": "label"})


@pytest.mark.parametrize("change", [lambda p: p + 1, lambda p: p % 2, lambda p: p * [1, 0]])
def test_integers_that_do_not_number_the_nodes_are_no_edges(inspect, write, graphs, change):
    columns, pairs = graphs
    assert "index" not in inspect.config(write(columns | FORMS["lists"][0]([*map(change, pairs)])))["edges"]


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
