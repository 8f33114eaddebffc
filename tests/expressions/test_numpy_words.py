"""Seeded random programs in NumPy's words, each of which NumPy itself runs on every event."""

import warnings

import awkward as ak
import numpy as np
import pytest

from jaggraph import EventDataModule, to_graphs
from tests.expressions.reference import choose

SHAPES = {"e": (), "p": (3,), "pose": (4, 2)}  # after the nodes
REDUCERS = ["sum", "mean", "min", "max", "std", "var", "median", "norm", "argmax", "argmin"]
IN_NUMPY = {
    name: getattr(np, name) for name in [*REDUCERS, "cumsum", "diff", "stack", "isin"] if name != "norm"
}
IN_NUMPY |= {"norm": np.linalg.norm, "float": lambda values: np.asarray(values, float)}


def random_events(rng, fixed_inner_sizes):
    counts = rng.integers(4, 8, 12)
    flat = {name: rng.integers(-40, 41, (counts.sum(), *shape)) / 4 for name, shape in SHAPES.items()}
    events = ak.Array({name: ak.unflatten(values, counts) for name, values in flat.items()})
    return events if fixed_inner_sizes else ak.Array(events.to_list())


def in_numpy(text, event):
    columns = {name: np.array(event[name].to_list()) for name in SHAPES}
    return np.asarray(eval(text, IN_NUMPY | columns))  # noqa: S307


def grown(rng, text, sample):
    """A longer program. `sample` is the value of `text` in one event."""
    ndim = sample.ndim
    axis = int(rng.integers(-ndim, ndim))
    inner = int(rng.integers(ndim))
    before = ":, " * inner
    name = choose(rng, REDUCERS)
    places = choose(rng, [[0, -1], [-1, 0, 0], [0]])
    forms = [
        f"float({name}({text}, axis={axis}))",
        f"float({name}({text}, axis={axis}, keepdims=True))",
        f"({text} - {name}({text}, axis={axis}, keepdims=True))",
        f"({text} * {name}({text}, axis=None))",
        f"cumsum({text}, axis={axis})",
        f"diff({text}, axis={axis})",
        f"diff({text})",
        f"stack([{text}, 2 * {text}], axis={int(rng.integers(-ndim - 1, ndim + 1))})",
        f"({text} * len({text}))",
        f"({text} * isin({text}, [0.25, 1, -2]))",
        f"{text}[{before}{places}]",
        f"({text}[..., None] * [1, -1, 2, 0.5, 3])",
    ]
    return choose(rng, forms)


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_equal_numpy_on_each_event(seed):
    rng = np.random.default_rng(seed)
    events = random_events(rng, fixed_inner_sizes=seed % 2 == 0)
    texts = list(SHAPES)
    while len(texts) < 20:
        first = choose(rng, texts)
        sample = in_numpy(first, events[0])
        if 0 < sample.ndim < 4 and len(first) < 150:
            text = grown(rng, first, sample)
            with warnings.catch_warnings(action="ignore"):
                # A tie between values that have been rounded would go either way.
                is_fragile = any(name in first for name in ("std", "var", "norm", "mean")) and (
                    "arg" in text.replace(first, "") or "isin" in text.replace(first, "")
                )
                if not is_fragile and all(in_numpy(text, event).size for event in events):
                    texts.append(text)

    data = EventDataModule(test=events, define={f"v{number}": text for number, text in enumerate(texts)})
    (found,) = data.events("test")
    for number, text in enumerate(texts):
        for values, event in zip(found[f"v{number}"].to_list(), events, strict=True):
            np.testing.assert_allclose(
                np.array(values), in_numpy(text, event), 1e-9, 1e-7, err_msg=text, strict=True
            )


TENSORS = [
    "p * [1, -1, -1]",
    "pose * [2, -1]",
    "pose * [[1, 2], [3, 4], [5, 6], [7, 8]]",
    "p[:, [0, 2]]",
    "pose[:, [3, 0], 1]",
    "p - mean(p, axis=0, keepdims=True)",
    "p / norm(p, axis=1, keepdims=True)",
    "pose - mean(pose, axis=1, keepdims=True)",
    "std(pose, axis=-2)",
    "stack([e, 2 * e], axis=-1)",
    "cumsum(e)",
    "cumsum(p, axis=0)",
    "diff(p, axis=0)",
    "diff(pose, axis=1)",
    "e - median(e)",
    "e / len(e)",
]


@pytest.mark.parametrize("fixed_inner_sizes", [False, True])
@pytest.mark.parametrize("text", TENSORS)
def test_as_tensors_of_nodes_that_are_limited_and_with_an_empty_event(text, fixed_inner_sizes):
    events = random_events(np.random.default_rng(0), fixed_inner_sizes)
    with_empty = ak.concatenate([ak.Array({name: events[name][:1, :0] for name in SHAPES}), events])
    data = EventDataModule(test=with_empty, nodes={"x": f"float64({text})", "limit": 3})
    expected = np.concatenate([in_numpy(text, event)[:3] for event in events])
    np.testing.assert_allclose(data.preview("test").x, expected, 1e-9, 1e-9)

    (column,) = data.describe()["nodes"]["nodes"]["tensors"]["x"]["columns"]
    np.testing.assert_allclose(
        to_graphs(events, {"x": column["expression"], "limit": 3}).x, expected, 1e-9, 1e-9
    )


def test_as_tensors_of_events_and_edges():
    events = ak.Array({"p": [[[3.0, 4.0], [0.0, 0.0]], []], "id": [[5, 7], []], "wanted": [[7], [1]]})
    event = {
        "std": "fill(std(p, axis=0), -1)",
        "norm": "norm(p, axis=0)",
        "largest": "fill(max(p, axis=None), 0)",
    }
    edges = {"k": 1, "attr": ["norm(source(p) - target(p), axis=-1)", "sum(source(p * [1, 10]), axis=1)"]}
    batch = to_graphs(events, {"pos": "p", "extra": {"is": "isin(id, wanted)"}}, event=event, edges=edges)
    assert (batch.std.tolist(), batch.norm.tolist()) == ([[1.5, 2], [-1, -1]], [[3, 4], [0, 0]])
    assert (batch.largest.tolist(), batch["is"].tolist()) == ([4, 0], [False, True])
    assert batch.edge_attr.tolist() == [[5, 0], [5, 43]]


def test_a_constant_vector_always_meets_the_last_axis():
    cell = np.arange(9.0).reshape(1, 3, 3)
    event = {"a": "cell * [1, -1, 2]", "b": "cell[:, :1] * -[1, -1, 2]"}
    batch = to_graphs({"cell": cell}, event=event)
    assert batch["a"].tolist() == (cell * [1, -1, 2]).tolist()
    assert batch["b"].tolist() == (cell[:, :, :1] * [-1, 1, -2]).tolist()
    with pytest.raises(ValueError, match="different shapes"):
        to_graphs({"pose": np.ones((1, 5, 4, 2))}, event={"a": "mean(pose) * [1, 2, 3]"})


def test_cumsum_keeps_each_event_and_large_integers_exact():
    events = ak.Array({"f": [[1e30, np.nan], [0.1, 0.2]], "i": [[2**62, 2**62], [1, 2]]})
    (found,) = EventDataModule(test=events, define={"a": "cumsum(f)", "b": "cumsum(i) - 2**62"}).events(
        "test"
    )
    assert found.a[1].to_list() == np.cumsum([0.1, 0.2]).tolist()
    assert found.b.to_list() == [[0, 2**62], [1 - 2**62, 3 - 2**62]]


def test_std_of_values_that_lie_close_together():
    times = 1e9 + np.array([[0.0, 1.0, 2.0]])
    assert to_graphs({"t": times}, event={"s": "float64(std(t))"})["s"].tolist() == [np.std([0, 1, 2])]
