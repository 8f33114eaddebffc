"""Text that is ordered, or read as numbers."""

import awkward as ak
import numpy as np
import pytest

from jaggraph import DataError, EventDataModule, to_graphs

US_TIMES = ak.Array({"n": [[0, 1, 2]], "t": [["3/1/2021 9:45", "3/1/2021 10:15", "12/1/2020 8:00"]]})


@pytest.mark.parametrize(
    "nodes",
    [{"sort_by": "t"}, {"cut": "t < '3/1/2021 9:50'"}, {"cut": "t >= t[0]"}, {"extra": {"o": "argsort(t)"}}],
)
def test_text_that_holds_no_iso_dates_has_no_order(nodes):
    with pytest.raises(DataError, match=r"only if it holds ISO dates.*csv=..timestamp_parsers"):
        to_graphs(US_TIMES, {"x": "n"} | nodes)


def test_iso_text_is_ordered_by_the_times_that_it_spells():
    times = ["2024-06-01T10:00+02:00", "2024-06-01 09:00", None, "2024-06-01T07:30:00Z", "2024-05-31"]
    events = ak.Array({"n": [[0, 1, 2, 3, 4]], "t": [times]})
    assert to_graphs(events, {"x": "n", "sort_by": "t"}).x.tolist() == [4, 3, 0, 1, 2]
    assert to_graphs(events, {"x": "n", "cut": "'2024-06' <= t < '2024-06-01 08:30'"}).x.tolist() == [0, 3]


def test_alphabetical_orders_any_text_and_is_described_as_it_was_written():
    nodes = {"x": "argsort(alphabetical(t))", "sort_by": "alphabetical(t)", "cut": "alphabetical(t) > '2'"}
    data = EventDataModule(test=US_TIMES, nodes=nodes | {"extra": {"n": "n"}})
    assert (data.preview("test").n.tolist(), data.preview("test").x.tolist()) == ([1, 0], [1, 2])
    described = data.describe()["nodes"]["nodes"]
    assert (described["tensors"]["x"]["columns"][0]["expression"], described["cut"]) == (
        nodes["x"],
        nodes["cut"],
    )


@pytest.mark.parametrize(
    ("cut", "passing"),
    [
        ("t > '2024-06-01'", [1]),
        ("t == '2024-06-01'", [0]),
        ("t in ['2024-06-01T02:00+02', '2030-01-01']", [0]),
        ("lookup(t, {'2024-06-02': 1, '2024-06-01': 0})", [1]),
    ],
)
def test_a_time_is_compared_with_an_iso_constant(cut, passing):
    events = ak.Array({"t": np.array(["2024-06-01", "2024-06-02"], "datetime64[s]")})
    assert to_graphs(events, event={"n": "entry()"}, cut=cut)["n"].tolist() == passing


def test_int_and_float_read_text():
    events = ak.Array({"a": [["01", "-007", None, "2.9", "9007199254740993"]]})
    nodes = {"x": "fill(int(a), 5)", "extra": {"real": "float64(fill(float(a), 0.5))"}}
    batch = to_graphs(events, nodes)
    assert batch.x.tolist() == [1, -7, 5, 2, 2**53 + 1] and batch.real.tolist() == [1, -7, 0.5, 2.9, 2**53]
    for function in ("int", "float"):
        with pytest.raises(DataError, match=r"row 1 of .* the text '1O' is not a number"):
            to_graphs(ak.Array({"a": ["10", "1O"]}), event={"y": f"{function}(a)"})
