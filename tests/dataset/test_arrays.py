"""An `ak.Array` gives its own values, whatever buffers it shares with its parent."""

import gc
import weakref

import awkward as ak
import numpy as np
import pytest

from jaggraph import DataError, to_graphs
from tests.formats.reference import nodes, plain


@pytest.fixture(scope="module")
def parent():
    sizes = np.random.default_rng(0).integers(0, 5, 30)
    e = np.arange(sizes.sum(), dtype=np.float32)
    hits = ak.unflatten(ak.zip({"e": e, "xy": np.stack([e, -e]).T}, depth_limit=1), sizes)
    return ak.Array({"hits": hits, "n": np.arange(60)[::2], "image": np.arange(180).reshape(30, 2, 3)})


VIEWS = {
    "slice": lambda a: a[7:19],
    "step": lambda a: a[::-3],
    "indices": lambda a: a[[5, 5, 0, 29]],
    "filter": lambda a: a[a.n % 3 == 0],
    "masked events": lambda a: ak.mask(a, a.n % 3 == 0)[2:],
    "masked lists": lambda a: ak.with_field(a, ak.mask(a.hits, a.n % 4 == 0), "hits"),
    "masked nodes": lambda a: ak.with_field(a, ak.mask(a.hits, a.hits.e % 2 == 0), "hits")[3:],
    "sliced nodes": lambda a: ak.with_field(a, a.hits[:, 1:3], "hits"),
    "sorted nodes": lambda a: ak.with_field(a, a.hits[ak.argsort(-a.hits.e)], "hits"),
    "padded nodes": lambda a: ak.with_field(a, ak.pad_none(a.hits, 3, clip=True), "hits")[1:],
    "joined": lambda a: ak.concatenate([a[20:], a[:4]]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_its_own_values(parent, view):
    events = VIEWS[view](parent)
    rows = events.to_list()
    batch = to_graphs(events, nodes={"x": ["hits.e", "hits.xy"]}, event={"v": ["n", "image"]}, missing="keep")
    hits = [row and row["hits"] for row in rows]
    wanted = [[[hit["e"], *hit["xy"]] if hit else [None] * 3 for hit in each or []] for each in hits]
    assert [plain(x) for x in batch.x.split(batch.ptr.diff().tolist())] == wanted
    assert plain(batch.v) == [[r["n"], *r["image"][0], *r["image"][1]] if r else [None] * 7 for r in rows]
    assert nodes(events, ["hits.e", "hits.xy"], missing="keep") == wanted


def test_an_array_of_lists_of_records_needs_no_outer_record(parent):
    assert nodes(parent.hits[3:], "e") == parent.hits.e[3:].to_list()


def test_categories_tuples_and_small_numbers():
    fields = {"s": ak.str.to_categorical(["u", "g", "u"]), "t": [(1, 2.5), (3, 4.5), (5, 6.5)]}
    events = ak.Array(fields | {"h": np.array([0.5, 1, 2], np.float16), "b": np.array([1, 2, 3], np.uint8)})
    batch = to_graphs(events[1:], event={"v": ['s == "u"', 'col("t.1")', "h", "b"]})
    assert batch["v"].tolist() == [[0, 4.5, 1, 2], [1, 6.5, 2, 3]]


@pytest.mark.parametrize("odd", [[1, "a"], [1j, 2j]], ids=["union", "complex"])
def test_a_field_that_arrow_cannot_hold_matters_only_if_asked_for(odd):
    events = ak.Array({"odd": odd, "hits": [[{"e": 1.0, "odd": odd[0]}], [{"e": 2.0, "odd": odd[1]}]]})
    assert to_graphs(events, nodes={"x": "hits.e"}).x.tolist() == [1, 2]
    for name in ("odd", "hits.odd"):
        with pytest.raises(DataError, match=f'"{name}"'):
            to_graphs(events, nodes={"x": ["hits.e", name]})


def test_an_array_with_no_fields_is_refused():
    with pytest.raises(DataError, match="no fields"):
        to_graphs(ak.Array([[1.0], []]), nodes={"x": "a"})


def test_arrays_of_one_type_each_give_their_own_values_and_sizes():
    for width in (2, 3, 2):
        points = np.arange(4.0 * width).reshape(2, 2, width) + width
        events = ak.Array({"point": points.tolist(), "e": points[:, :, 0].tolist()})
        assert to_graphs(events, {"x": ["point"]}).x.tolist() == points.reshape(4, width).tolist()
        for factor in (1, 2):
            x = to_graphs(events, {"x": [f"e * {factor}"]}).x
            assert x.tolist() == (points[:, :, 0].reshape(4, 1) * factor).tolist()


def test_an_array_is_not_kept_in_memory_after_its_batch():
    values = np.arange(6.0)
    is_alive = weakref.ref(values)
    batch = to_graphs(ak.Array({"kept": ak.unflatten(values, [2, 4])}), {"x": ["kept"]})
    del values
    gc.collect()
    assert is_alive() is None
    assert batch.x.flatten().tolist() == [0, 1, 2, 3, 4, 5]
