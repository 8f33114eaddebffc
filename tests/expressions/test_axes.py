"""Expressions on lists of points mean what NumPy makes of one event, or are refused."""

import re

import awkward as ak
import numpy as np
import pyarrow as pa
import pytest

from jaggraph import DataError, EventDataModule, Source, to_graphs

NAMES = {"np": np, "sum": np.sum, "mean": np.mean, "where": np.where, "abs": np.abs}


def random_events(sizes, fixed_nodes=False, fixed_points=True):
    """Each event as NumPy arrays, and all as one array."""
    rng = np.random.default_rng(len(sizes))
    shapes = {"origin": (3,), "cell": (3, 3), "shift": (2,)}
    events = [
        {name: rng.integers(1, 9, shape) / 2 for name, shape in shapes.items()}
        | {"pos": rng.integers(-8, 9, (n, 3)) / 2, "pose": rng.normal(size=(n, 4, 2)), "w": rng.random(n)}
        for n in sizes
    ]
    columns = {name: np.array([event[name] for event in events]) for name in shapes}
    for name in ("pos", "pose", "w"):
        lists = ak.unflatten(np.concatenate([event[name] for event in events]), sizes)
        lists = lists if fixed_points else ak.from_regular(lists, axis=None)
        columns[name] = ak.to_regular(lists) if fixed_nodes else lists
    return events, ak.Array(columns)


def of_each(text, events):
    return [eval(text, NAMES, event) for event in events]  # noqa: S307


OF_NODES = [
    "pos - origin",
    "origin - pos",
    "(pos - 2 * origin) / origin + 1",
    "pos[:, :2] * origin[1:]",
    "where(pos > 0, pos, origin)",
    "sum((pos - origin) ** 2, axis=-1)",
    "pos - (pos[0] - origin)",
    "pos - mean(pos, axis=0) + origin",
    "pos - origin[None, :]",
    "pose - shift",
    "(pos - origin)[:, 0] * w",
]


@pytest.mark.parametrize("text", OF_NODES)
@pytest.mark.parametrize("sizes", [[3], [3, 3], [2, 2], [1, 3, 5, 4]], ids=str)
@pytest.mark.parametrize("fixed_points", [True, False])
def test_a_list_of_fixed_size_meets_the_last_axis(text, sizes, fixed_points):
    events, array = random_events(sizes, fixed_points=fixed_points)
    expected = of_each(text, events)
    np.testing.assert_allclose(to_graphs(array, {"x": text}).x, np.concatenate(expected), atol=1e-5)
    ordered = [values[np.argsort(event["w"])] for values, event in zip(expected, events, strict=True)]
    found = to_graphs(array, {"x": text, "sort_by": "w"}).x
    np.testing.assert_allclose(found, np.concatenate(ordered), atol=1e-5)


@pytest.mark.parametrize(
    "text", ["mean(pos - origin, axis=0)", "pos[0] - origin", "sum((pos[0] - origin) ** 2, axis=-1)"]
)
def test_so_it_does_in_an_event_s_tensor(text):
    events, array = random_events([3, 1, 3])
    np.testing.assert_allclose(to_graphs(array, event={"y": text})["y"], of_each(text, events), atol=1e-5)


@pytest.mark.parametrize(
    ("text", "meant"), [("pos * w", "pos * w[:, None]"), ("pos - origin", "pos - origin")]
)
def test_padded_arrays_are_matched_where_they_fit(text, meant):
    events, array = random_events([5, 5], fixed_nodes=True)
    np.testing.assert_allclose(to_graphs(array, {"x": text}).x, np.concatenate(of_each(meant, events)), 1e-6)


@pytest.mark.parametrize("where", ["nodes", "event"])
@pytest.mark.parametrize("text", ["pos - origin", "cell * (origin + 1)"])
def test_where_both_axes_fit_the_error_shows_two_spellings_that_work(where, text):
    def values(text):
        return to_graphs(array, **{where: {"x" if where == "nodes" else "y": text}})

    events, array = random_events([3, 3], fixed_nodes=True)
    with pytest.raises(DataError, match="fits both the first and the last axes") as error:
        values(text)
    spellings = re.findall(r"write (.*?\])", str(error.value))
    assert [each[each.index("[") :] for each in spellings] == ["[None, :]", "[:, None]"]
    for spelling in spellings:
        mended = text.replace(spelling[: spelling.index("[")], spelling)
        found = values(mended)["x" if where == "nodes" else "y"].reshape(2, 3, 3)
        np.testing.assert_allclose(found, of_each(mended, events))


def test_a_null_origin_gives_nulls():
    origin = pa.array([[1.0, 2.0], None], pa.list_(pa.float64(), 2))
    events = ak.from_arrow(pa.table({"pos": [[[3.0, 3.0]], [[4.0, 4.0], [5.0, 5.0]]], "origin": origin}))
    assert to_graphs(events, {"x": "pos - origin"}, missing=-1).x.tolist() == [[2, 1], [-1, -1], [-1, -1]]


def test_served_lists_are_matched_as_the_training_files_were():
    events, array = random_events([3, 4])
    data = EventDataModule(train=array, nodes={"x": "pos - origin"})
    data.setup()
    served = data.to_batch(ak.Array(array[:1].to_list()))
    np.testing.assert_allclose(served.x, events[0]["pos"] - events[0]["origin"])


@pytest.mark.parametrize("call", ["max(a)", "min(a)", "sum(a)", "mean(a)", "argmax(a)", "quantile(a, 0.25)"])
def test_numpy_s_reducer_over_nested_lists_offers_each_meaning(call):
    events, array = random_events([2, 5])
    text = "np." + call.replace("(a", "(np.abs(pos)")
    with pytest.raises(DataError, match="has lists within lists") as error:
        to_graphs(array, {"x": "pos / scale"}, define={"scale": text})
    whole, of_nodes, innermost = re.findall(r"write (np\..*?\))\.(?: |$)", str(error.value))
    np.testing.assert_allclose(to_graphs(array, event={"y": whole})["y"], of_each(text, events), 1e-6)
    np.testing.assert_allclose(to_graphs(array, event={"y": of_nodes})["y"], of_each(of_nodes, events), 1e-6)
    assert to_graphs(array, {"x": innermost}).x.shape == (7,)
    with pytest.raises(DataError, match="has lists within lists"):
        EventDataModule(test=Source(array, define={"s": text}), event={"y": "s"}).preview("test")


def test_numpy_s_reducer_of_a_plain_list_and_one_with_no_prefix_need_no_axis():
    events, array = random_events([2, 5])
    batch = to_graphs(array, event={"a": "np.max(w)", "b": "max(pos)", "c": "np.sum(pos[0])"})
    for name, text in {"a": "np.max(w)", "b": "np.max(pos, axis=0)", "c": "np.sum(pos[0])"}.items():
        np.testing.assert_allclose(batch[name], of_each(text, events), 1e-6)


HADRONS = ak.Array(
    {
        "barcode": np.array([[7, 8]] * 2),
        "parent": np.array([[8, 7, 7]] * 2),
        "pt": np.array([[1.0, 3, 2]] * 2),
    }
)
MASK = "barcode[:, None] == parent[None, :]"


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize(
    ("tracks", "pad"),
    [({"cut": "pt > 1"}, None), ({"sort_by": "-pt"}, None), ({"limit": 2}, None), ({}, {"side": "left"})],
)
def test_pairs_whose_second_axis_is_another_collection_that_moves_are_refused(tracks, pad, fixed):
    events = HADRONS if fixed else ak.from_regular(HADRONS, axis=None)
    nodes = {
        "hadron": {"x": "barcode", "extra": {"m": MASK}},
        "track": {"x": "pt"} | tracks,
    }
    data = EventDataModule(test=events, nodes=nodes, pad=pad)
    with pytest.raises(DataError, match='keep the order that the nodes of "track" have in the file'):
        data.preview("test")


def test_pairs_of_nodes_that_are_padded_in_front_are_refused():
    nodes = {"x": "pt", "extra": {"m": "parent[:, None] == parent[None, :]"}}
    with pytest.raises(DataError, match='move only its first axis, as does side="left"'):
        EventDataModule(test=HADRONS, nodes=nodes, pad={"length": 5, "side": "left"}).preview("test")


def test_pairs_whose_second_axis_stays_are_right():
    hadrons = {"x": "barcode", "extra": {"m": MASK}, "sort_by": "-barcode"}
    batch = to_graphs(HADRONS[:1], {"hadron": hadrons, "track": {"x": "pt", "limit": 3}})
    assert batch["hadron"].m.tolist() == [[True, False, False], [False, True, True]]
