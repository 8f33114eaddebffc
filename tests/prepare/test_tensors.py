import math
import re

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from jaggraph import DataError, EventDataModule, to_graphs
from tests.reference import assert_same

BAD = {"null": None, "NaN": math.nan, "infinite": -math.inf, "too large for float32": 1e300}


@pytest.mark.parametrize("x", ["e", ["ok", "e"]])
@pytest.mark.parametrize("what", BAD)
def test_a_missing_value_names_the_expression_file_and_row(tmp_path, what, x):
    e = [[1.0]] * 70 + [[], [2.0, BAD[what]]]
    pq.write_table(pa.table({"e": e[:3], "ok": [1] * 3}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"e": e, "ok": range(72)}), tmp_path / "b.parquet", row_group_size=50)
    data = EventDataModule(train=tmp_path, nodes={"x": x}, cut="ok != 60")
    with pytest.raises(DataError, match=rf'nodes.x(\[1\])? "e" in row 71 of \S*b.parquet: it is .*{what}'):
        list(data.train_dataloader())


@pytest.mark.parametrize("x", ["e", ["e"]])
@pytest.mark.parametrize(
    ("missing", "expected"),
    [("keep", [1, math.nan, math.nan, -math.inf, math.inf]), (-9, [1, -9, -9, -9, -9])],
)
def test_missing_keeps_or_replaces(x, missing, expected):
    batch = to_graphs(ak.Array({"e": [[1.0, *BAD.values()]]}), {"x": x}, missing=missing)
    assert_same(batch.x.flatten(), torch.tensor(expected, dtype=torch.float32))


def test_a_missing_value_in_a_dropped_node_or_event_is_no_error():
    events = ak.Array({"e": [[1.0, 0.0], [None]], "n": [[1, None], [None]], "y": [1, None]})
    nodes = {"x": ["log(e)"], "extra": {"n": "n"}, "limit": 1}
    batch = to_graphs(events, nodes, event={"y": "y"}, cut="not isnull(y)")
    assert (batch.x.tolist(), batch.n.tolist(), batch.y.tolist()) == ([[0.0]], [1], [1])


@pytest.mark.parametrize("missing", ["raise", "keep", 0])
def test_a_null_label_always_raises(missing):
    with pytest.raises(DataError, match=r'event.y "y" in row 1 .*write fill\(y, 0\)'):
        to_graphs(ak.Array({"y": [1, None]}), event={"y": "y"}, missing=missing)


@pytest.mark.parametrize("cut", [None, "e > 0.3"])
@pytest.mark.parametrize("width", [1, 3, 700])
def test_a_matrix_has_a_column_for_each_value_of_each_expression(width, cut):
    rng = np.random.default_rng(width)
    counts = rng.integers(0, 40, 200 if width < 100 else 5)
    e, vector = rng.random(counts.sum(), np.float32), rng.random((counts.sum(), width, 2))
    events = ak.Array({"e": ak.unflatten(e, counts), "v": ak.unflatten(vector, counts), "n": counts})
    batch = to_graphs(events, {"x": ["e", "v", "n", "1", "e > 0.5"], "cut": cut})
    expected = np.column_stack([e, vector.reshape(len(e), -1), counts.repeat(counts), e * 0 + 1, e > 0.5])
    assert_same(batch.x, torch.tensor(expected[e > (0.3 if cut else -1)], dtype=torch.float32))


TIMES = 2459000 + np.array([0, 0.01, 0.05, 0.06, 0.11, 0.12])


@pytest.mark.parametrize(
    "t",
    [TIMES, 1_700_000_000 * 10**9 + ((TIMES - 2459000) * 2**36).astype(np.int64)],
    ids=["days", "nanoseconds"],
)
@pytest.mark.parametrize("x", ["t", ["t"]], ids=str)
def test_standardize_keeps_the_digits_of_times(x, t):
    data = EventDataModule(train=ak.Array({"t": [t]}), nodes={"x": x, "standardize": True})
    np.testing.assert_allclose(
        data.preview().x.flatten(), [-1.29, -1.07, -0.18, 0.04, 1.14, 1.36], atol=0.006
    )


@pytest.mark.parametrize(
    "arguments",
    [{"nodes": {"pos": "t"}}, {"nodes": {"x": ["id"]}}, {"event": {"y": "t"}}],
    ids=["positions", "integers", "event"],
)
def test_a_column_that_float32_flattens_is_an_error_with_the_remedies(arguments):
    events = ak.Array({"t": [TIMES], "id": [2**40 + np.arange(6)]})
    with pytest.raises(
        DataError, match=r'"(t|id)" in .*float32 cannot tell .* Subtract an origin.* float32\(\1\)'
    ):
        to_graphs(events, **arguments)


@pytest.mark.parametrize("kind", ["late", "shuffled", "among zeros", "repeated"])
@pytest.mark.parametrize("size", [100, 3000, 100_000])
def test_lost_digits_are_found_wherever_they_lie(kind, size):
    rng, t = np.random.default_rng(size), 1.7e9 + 0.01 * np.arange(size)
    t = {
        "late": np.append(np.arange(size // 2), t),
        "shuffled": rng.permutation(1.7e9 + 40 * np.arange(min(size, 3000))),
        "among zeros": t * (np.arange(size) % 47 == 40),
        "repeated": (1.7e9 + 50 * np.arange(size // 20)).repeat(100),
    }[kind]
    events = ak.Array({"t": t[None]})
    with pytest.raises(DataError, match="float32 cannot tell"):
        to_graphs(events, {"x": ["t"]})
    assert to_graphs(events, {"x": ["float32(t)"]}).x[:, 0].tolist() == t.astype(np.float32).tolist()


@pytest.mark.parametrize("size", [10, 3000, 300_000])
def test_ordinary_float64_values_are_rounded(size):
    rng = np.random.default_rng(size)
    columns = [
        rng.normal(100, 1, size),
        rng.choice([0.1 + 0.2, 0.3, 0.139], size),
        rng.integers(2**40, size=size),
    ]
    events = ak.Array({name: values[None] for name, values in zip("abc", columns, strict=True)})
    assert np.array_equal(to_graphs(events, {"x": list("abc")}).x, np.stack(columns, 1).astype(np.float32))


ANGLES = np.linspace(0, 6, 500)
HARMLESS = {
    "tanh": ("tanh(a)", [10, 12, 0.5]),
    "decay": ("exp(-a / 2)", np.arange(1000.0)),
    "a barrel's radius": ("hypot(a, 0)", np.hypot(*np.round([72 * np.cos(ANGLES), 72 * np.sin(ANGLES)], 6))),
    "a large barrel's radius": ("a", np.hypot(2e4 * np.cos(ANGLES), 2e4 * np.sin(ANGLES))),
    "a probability near 1": ("1 - a", 10.0 ** -np.arange(3, 15)),
    "a year of seconds": ("a", 1.7e9 + 40.0 * np.random.default_rng(0).permutation(800_000)),
    "two close values": ("a", [20000.1, 20000.9]),
    "a large constant": ("a", [2**40 + 1] * 5),
    "integers that float32 holds": ("a", 2**24 - np.arange(9)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_rounding_that_is_small_beside_the_spread_is_accepted(name):
    text, values = HARMLESS[name]
    events = ak.Array({"a": np.asarray(values)[None]})
    exact = to_graphs(events, {"x": f"float64({text})"}).x
    assert to_graphs(events, {"x": [text]}).x[:, 0].tolist() == exact.float().tolist()


@pytest.mark.parametrize("origin", [1.7e9, -1.7e9])
def test_rounding_that_is_large_beside_the_spread_is_refused_with_a_remedy_that_works(origin):
    events = ak.Array({"t": [origin + np.array([10.0, 200.0, 500.0])]})
    with pytest.raises(DataError, match="float32 cannot tell") as error:
        to_graphs(events, {"x": ["t"]})
    remedy = re.search(r"as in (.*?)\. Or", str(error.value))[1]
    assert to_graphs(events, {"x": remedy}).x.tolist() == [0, 190, 490]


def test_to_batch_never_refuses_to_round():
    data = EventDataModule(train=ak.Array({"t": [[1e9, 2e9]]}), nodes={"x": ["t"]})
    assert data.to_batch(ak.Array({"t": [[1.7e9, 1.7e9 + 1]]})).x.flatten().tolist() == [1.7e9, 1.7e9]


@pytest.mark.parametrize("pad", [None, {}, {"channels_first": True}])
def test_a_matrix_is_float64_if_every_column_asks_for_it(pad):
    e, pz = [[1e9 + 0.25, 1e9 + 0.5]], [[1e9, 1e9 - 0.125]]
    both = ["float64(E)", "float64(pz)"]
    data = EventDataModule(
        test=ak.Array({"E": e, "pz": pz}),
        nodes={"x": both, "pos": both[:1], "extra": {"mixed": ["float64(E - pz)", "E - pz"]}},
        event={"y": ["float64(sum(E))"]},
        edges={"k": 1, "attr": ["float64(source(E))"]},
        pad=pad,
    )
    batch = data.preview("test")
    x = batch["x"].transpose(1, 2) if pad else batch["x"]
    assert x.reshape(2, 2).T.tolist() == e + pz
    assert batch["y"].tolist() == [[2e9 + 0.75]] and batch["edge_attr"].flatten().tolist() == e[0][::-1]
    assert (batch["pos"].dtype, batch["mixed"].dtype) == (torch.float64, torch.float32)
    described = data.describe()["nodes"]["nodes"]["tensors"]
    assert (described["x"]["dtype"], described["mixed"]["dtype"]) == ("float64", "float32")


@pytest.mark.parametrize("size", [0, 1, 257, 524_287, 800_003])
def test_a_matrix_equals_numpy_in_every_block(size):
    a, b = np.random.default_rng(0).normal(3, 1, (2, size)).astype(np.float32) ** 2
    events = ak.Array({"a": ak.unflatten(a, [size // 3, size - size // 3]), "s": np.float32([2, 5])})
    events["b"], s = ak.unflatten(b, ak.num(events.a)), np.float32([2, 5]).repeat(ak.num(events.a))
    x = ["clip((log(a / b) - 0.3) * 0.7, -1, 1)", "log(s) - b", "fill(1 // int(a < 9), 7)"]
    expected = [np.clip((np.log(a / b) - 0.3) * 0.7, -1, 1), np.log(s) - b, np.where(a < 9, 1, 7)]
    assert np.array_equal(to_graphs(events, {"x": x}).x, np.stack(expected, 1))
    assert np.array_equal(to_graphs(events, {"x": x, "cut": "b > 8"}).x, np.stack(expected, 1)[b > 8])


@pytest.mark.filterwarnings("error:.*float32")
@pytest.mark.parametrize("pos", ["t - 2459000", "float64(t)"])
def test_both_remedies_give_the_right_neighbours(pos):
    batch = to_graphs(ak.Array({"t": [TIMES]}), {"pos": pos}, edges={"k": 1})
    assert batch.edge_index[0].tolist() == [1, 0, 3, 2, 5, 4]


def test_a_missing_column_of_an_array_is_named_in_the_callers_terms():
    with pytest.raises(DataError, match=r'no column "ee" in (?!.*\btest\b)'):
        to_graphs(ak.Array({"e": [[1.0]]}), {"x": "ee"})


@pytest.mark.parametrize("width", [2, 8, 9, 17])
def test_each_column_of_a_matrix_is_in_its_place_and_is_checked(width):
    table = np.random.default_rng(width).random((300, width), np.float32)
    nodes = {"x": [f"c{number}" for number in range(width)]}

    def events(values):
        return ak.Array(
            {name: ak.unflatten(values[:, n], [100, 0, 200]) for n, name in enumerate(nodes["x"])}
        )

    assert np.array_equal(to_graphs(events(table), nodes).x, table)
    for column in range(width):
        spoilt = table.copy()
        spoilt[299, column] = [np.nan, np.inf, -np.inf][column % 3]
        with pytest.raises(DataError, match=f'"c{column}".*row 2'):
            to_graphs(events(spoilt), nodes)
