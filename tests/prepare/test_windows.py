"""Sliding windows and crops of sequences, against slices of Python lists."""

import tracemalloc
from collections import Counter
from itertools import chain, islice

import awkward as ak
import numpy as np
import pytest

from jaggraph import DataError, EventDataModule, to_graphs, to_padded
from jaggraph._expressions import lists
from jaggraph._loader import decoding
from jaggraph._splits import split
from tests.outputs.test_callback import predict
from tests.reference import as_rank


def sliding(values, length, stride):
    values = values or []
    return [values[start : start + length] for start in range(0, len(values) - length + 1, stride)]


def sequences(rng, count=30, longest=60):
    """Each value tells its row and its step. Some rows are empty or null."""
    sizes = rng.integers(0, longest, count) * (rng.random(count) > 0.2)
    return [
        None if size == 1 else [1000 * row + step for step in range(size)] for row, size in enumerate(sizes)
    ]


def written(path, rows, row_group_size=7):
    ak.to_parquet(ak.Array({"a": rows}), path, row_group_size=row_group_size, extensionarray=False)
    return path


def events_of(batches):
    """The entry, the subentry and the nodes of each event, batch by batch."""
    return [
        [
            (int(graph.entry), int(graph.get("subentry", 0)), graph.x.tolist())
            for graph in batch.to_data_list()
        ]
        for batch in batches
    ]


def defined(events, text):
    data = EventDataModule(test=events, define={"value": text})
    return [value for chunk in data.events("test") for value in chunk["value"].to_list()]


@pytest.mark.parametrize("seed", range(12))
def test_windows_equal_slices_of_lists_of_any_kind(seed):
    rng = np.random.default_rng(seed)
    length, stride = rng.integers(1, 9, 2).tolist()
    item = [
        lambda n: n,
        lambda n: None if n % 3 else n / 2,
        lambda n: [n, -n],
        lambda n: [n] * (n % 3),
        str,
        lambda n: n % 2 == 0,
    ][seed % 6]
    rows = [row and list(map(item, row)) for row in sequences(rng, longest=20)]
    events = ak.Array({"a": rows})
    expected = [sliding(row, length, stride) for row in rows]
    assert defined(events, f"windows(a, {length}, {stride})") == expected
    assert defined(events, f"windows(a[1:], {length}, {stride})[:, :-1]") == [
        [window[:-1] for window in sliding((row or [])[1:], length, stride)] for row in rows
    ]


@pytest.mark.parametrize("text", ["windows(a, 2)", "windows(a, length=2, stride=1)", "windows(a, size, 1)"])
def test_the_stride_may_be_left_out_and_the_sizes_named_or_defined(text):
    data = EventDataModule(test=ak.Array({"a": [[1, 2, 4]]}), nodes={"x": text}, define={"size": 2})
    assert data.preview("test").x.tolist() == [[1, 2], [2, 4]]
    (column,) = data.describe()["nodes"]["nodes"]["tensors"]["x"]["columns"]
    assert column["expression"] == "windows(a, 2, 1)"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("windows(a)", r"is written windows\(a, length, stride\)"),
        ("windows(a, 2, 1, 1)", "is written"),
        ("windows(a, 2, length=3)", "is written"),
        ("windows(a, 2, step=3)", "is written"),
        ("windows(a, 0)", "positive integers"),
        ("windows(a, 2, 0.5)", "positive integers"),
        ("windows(a, n)", "positive integers"),
        ("windows(n, 2)", "needs a list"),
    ],
)
def test_a_wrong_call_is_explained(text, reason):
    with pytest.raises(ValueError, match=reason):
        to_graphs(ak.Array({"a": [[1, 2, 4]], "n": [2]}), {"x": text})


@pytest.mark.parametrize("shape", [(), (3,), (5, 4)])
def test_a_forecast_s_inputs_and_target_come_from_one_window(shape):
    series = np.random.default_rng(0).random((100, *shape), np.float32)
    batch = to_padded(
        ak.Array({"a": ak.unflatten(series, [100]), "t": [list(range(100))]}),
        {"x": "w[:-1] - w[0]", "extra": {"t": "times[:-1]"}},
        event={"y": "w[-1]"},
        define={"w": "windows(a, 21, 4)", "times": "windows(t, 21, 4)"},
        explode=["w", "times"],
    )
    steps = np.arange(0, 80, 4)[:, None] + np.arange(21)
    np.testing.assert_array_equal(batch["x"], series[steps[:, :-1]] - series[steps[:, :1]])
    np.testing.assert_array_equal(batch["y"], series[steps[:, -1]])
    np.testing.assert_array_equal(batch["t"], steps[:, :-1])
    assert batch["mask"].all()


def test_a_bad_value_in_a_window_names_its_row(monkeypatch):
    monkeypatch.setattr(lists, "PART_VALUES", 8)
    events = ak.Array({"a": [[1.0] * 9, [1.0] * 30 + [np.nan]]})
    data = EventDataModule(test=events, nodes={"x": "w"}, define={"w": "windows(a, 4)"}, explode="w")
    with pytest.raises(DataError, match=r'"w" in row 1 of .* it is NaN'):
        list(data.test_dataloader())


def random_windows(seed, tmp_path, monkeypatch):
    """Settings under which rows explode into more than is prepared at once, and the events that they give."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(lists, "PART_VALUES", int(rng.choice([1, 40, 200])))
    monkeypatch.setattr(decoding, "_FEWEST_PASSED", int(rng.choice([1, 5])))
    monkeypatch.setattr(decoding, "_FEWEST_ROWS", int(rng.choice([1, 1000])))
    rows = [*sequences(rng, count=int(rng.choice([2, 12])), longest=80), list(range(90_000, 90_100))]
    length, stride = int(rng.integers(2, 9)), int(rng.integers(1, 4))
    settings = {
        "train": written(tmp_path / "a.parquet", rows, int(rng.choice([1, 4, 99]))),
        "define": {"w": f"windows(a, {length}, {stride})"},
        "explode": "w",
        "nodes": {"x": "w[:-1]"},
        "cut": "w[0] % 1000 < 70 and w[0] % 5 > 0" if seed % 2 else None,
        "shuffle_buffer": int(rng.choice([0, 16, 60])),
        "num_workers": int(rng.choice([0, 2])),
        "cache": str(tmp_path / "cache") if rng.random() < 0.5 else None,
    }
    settings |= {"node_budget": 40} if seed % 4 > 1 else {"batch_size": 10}
    expected = [
        (entry, subentry, window[:-1])
        for entry, row in enumerate(rows)
        for subentry, window in enumerate(sliding(row, length, stride))
        if not settings["cut"] or (window[0] % 1000 < 70 and window[0] % 5 > 0)
    ]
    return settings, expected


@pytest.mark.parametrize("seed", range(16))
def test_every_window_comes_once_on_any_ranks(seed, tmp_path, monkeypatch):
    settings, expected = random_windows(seed, tmp_path, monkeypatch)
    loader = EventDataModule(**settings).train_dataloader()
    for _ in range(2):
        assert sorted(chain(*events_of(loader))) == expected

    settings["test"] = settings.pop("train")
    ranks = [as_rank(EventDataModule(**settings), rank, 3).test_dataloader() for rank in range(3)]
    assert list(chain(*events_of(chain(*ranks)))) == expected
    data = EventDataModule(**settings)
    assert data.cutflow("test").events["test"][-1] == len(expected)
    assert [w[:-1] for chunk in data.events("test") for w in chunk["w"].to_list()] == [
        x for *_, x in expected
    ]
    assert events_of([data.preview(3)]) == [expected[:3]]


def assert_resumes_from_every_step(settings):
    """Checks the second epoch, and returns both."""
    loader = EventDataModule(**settings).train_dataloader()
    first = events_of(loader)
    start = loader.state_dict()
    second = events_of(loader)
    for step in range(1, len(second)):
        stopped, resumed = (EventDataModule(**settings).train_dataloader() for _ in range(2))
        stopped.load_state_dict(start)
        list(islice(stopped, step))
        resumed.load_state_dict(stopped.state_dict())
        assert events_of(resumed) == second[step:]
    return first, second


@pytest.mark.parametrize("seed", range(4))
def test_a_run_resumes_inside_a_row(seed, tmp_path, monkeypatch):
    settings, _ = random_windows(seed, tmp_path, monkeypatch)
    assert_resumes_from_every_step(settings | ({"node_budget": 150} if seed > 1 else {"batch_size": 40}))


def test_scores_come_back_as_a_list_for_each_sequence(tmp_path, monkeypatch):
    settings, _ = random_windows(1, tmp_path, monkeypatch)
    settings["predict"] = settings.pop("train")
    settings["define"] = {"w": "windows(a, 3, 2)"}
    rows = predict(
        EventDataModule(**settings | {"cut": None}), lambda b: b.x, tmp_path / "out", per_node=["prediction"]
    )
    sources = ak.from_parquet(settings["predict"])["a"].to_list()
    assert rows.prediction.to_list() == [[window[:-1] for window in sliding(row, 3, 2)] for row in sources]


def long_series(steps=200_000, length=128, **settings):
    events = ak.Array({"a": ak.unflatten(np.arange(steps, dtype=np.float32), [steps])})
    defaults = {"nodes": {"x": "w"}, "pad": True, "batch_size": 500, "num_workers": 0}
    return EventDataModule(events, define={"w": f"windows(a, {length})"}, explode="w", **defaults | settings)


def test_memory_follows_the_buffer_and_not_the_windows_of_a_row():
    list(long_series(1000).train_dataloader())
    tracemalloc.start()
    count = sum(len(batch["x"]) for batch in long_series(length=512, shuffle_buffer=2000).train_dataloader())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 200_000 - 511
    assert peak < count * 512 * 4 / 8


def test_by_default_a_batch_has_windows_from_far_apart():
    assert np.ptp(next(iter(long_series().train_dataloader()))["subentry"].numpy()) > 50_000


def test_a_target_that_drifts_along_one_series_is_mixed():
    data = long_series(20_000, 4, event={"y": "w[-1]"}, shuffle_buffer=2000)
    targets = [batch["y"].numpy() for batch in data.train_dataloader()]
    assert min(map(np.ptp, targets)) > 18_000
    np.testing.assert_array_equal(np.sort(np.concatenate(targets)), np.arange(3, 20_000))


@pytest.mark.parametrize(("budget", "tolerance"), [(1 << 30, 1e-4), (1 << 20, 0.05)])
def test_statistics_are_fitted_on_all_windows_or_on_a_bounded_sample(budget, tolerance, monkeypatch):
    monkeypatch.setattr(split, "SAMPLE_BYTES", budget)
    prepared = []
    original = split.prepare_events
    data = long_series(20_000, nodes={"x": "w", "standardize": True})
    assert data.num_features == 1  # The files are opened, and nothing is fitted yet.
    monkeypatch.setattr(
        split, "prepare_events", lambda e, *rest: prepared.append(len(e)) or original(e, *rest)
    )
    scaling = data.describe()["nodes"]["nodes"]["tensors"]["x"]
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(20_000), 128)
    assert scaling["mean"] + scaling["std"] == pytest.approx([windows.mean(), windows.std()], rel=tolerance)
    assert 0 < sum(prepared) * 128 * 4 < 1.01 * budget


# Crops

CROP = {"x": "a", "cut": "a % 7 > 0", "sort_by": "-a", "limit": 5, "keep": "window"}


def candidates(row):
    return sorted((value for value in row or [] if value % 7), reverse=True)


def test_evaluation_keeps_the_middle_run(tmp_path):
    rows = sequences(np.random.default_rng(0), longest=14)
    data = EventDataModule(test=written(tmp_path / "a.parquet", rows), nodes=CROP)
    starts = [max(len(candidates(row)) - 5, 0) // 2 for row in rows]
    expected = [candidates(row)[start : start + 5] for row, start in zip(rows, starts, strict=True)]
    for batches in (data.test_dataloader(), [data.to_batch(ak.Array({"a": rows}))]):
        assert [x for *_, x in chain(*events_of(batches))] == expected


def test_training_draws_every_run_equally_often_and_crops_collections_alike():
    events = ak.Array({"a": [list(range(8))] * 2000})
    nodes = {name: {"x": "a", "keep": "window"} for name in ("pose", "sound")}
    loader = EventDataModule(events, nodes=nodes, pad=5, batch_size=2000).train_dataloader()
    epochs = []
    for (batch,) in (loader, loader):
        x = batch["pose"]["x"][batch["entry"].argsort()]
        assert (x.diff() == 1).all() and batch["pose"]["x"].equal(batch["sound"]["x"])
        counts = Counter(x[:, 0].tolist())
        assert sorted(counts) == [0, 1, 2, 3] and all(420 < count < 580 for count in counts.values())
        epochs.append(x[:, 0])
    assert 0.2 < (epochs[0] == epochs[1]).float().mean() < 0.3


def test_statistics_are_fitted_on_runs_from_all_over_the_events():
    nodes = {"x": "a", "limit": 1, "keep": "window", "standardize": True}
    data = EventDataModule(ak.Array({"a": [list(range(100))] * 3000}), nodes=nodes)
    assert data.describe()["nodes"]["nodes"]["tensors"]["x"]["std"] == pytest.approx([28.9], rel=0.05)


@pytest.mark.parametrize("size", [{"batch_size": 6}, {"node_budget": 25}])
@pytest.mark.parametrize("edges", [None, {"extra": {"gap": "source(a) - target(a)"}}])
def test_crops_resume_exactly_and_are_the_same_from_the_cache(size, edges, tmp_path):
    rows = sequences(np.random.default_rng(1))
    path = written(tmp_path / "a.parquet", rows)
    settings = {"train": path, "nodes": CROP, "edges": edges, "shuffle_buffer": 12, **size}
    first, second = assert_resumes_from_every_step(settings)
    assert sorted(chain(*first)) != sorted(chain(*second))
    for entry, _, x in chain(*first, *second):
        assert x in (sliding(candidates(rows[entry]), 5, 1) or [candidates(rows[entry])])

    cached = settings | {"cache": str(tmp_path / "cache")}
    assert assert_resumes_from_every_step(cached) == (first, second)
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
    for batch in EventDataModule(**cached).train_dataloader() if edges else ():
        assert batch.gap.equal(batch.x[batch.edge_index[0]] - batch.x[batch.edge_index[1]])
