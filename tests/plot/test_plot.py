import awkward as ak
import matplotlib.pyplot as plt
import numpy as np
import pytest

from jaggraph import EventDataModule, plot, to_graphs, to_padded
from jaggraph.plot import _sampling
from tests.reference import as_awkward, edge_index, random_events, sized_module, write_sized

EVENTS = random_events(np.random.default_rng(3), 40)
NODES = {"x": ["e", "u", "v"], "pos": ["u", "v"], "extra": {"y": "kind"}}


@pytest.fixture(autouse=True)
def _drawn():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


@pytest.mark.parametrize("pad", [None, {}, {"channels_first": True, "mode": "wrap", "length": 20}])
def test_an_event_shows_its_real_nodes_and_edges_in_every_layout(pad):
    make = to_graphs if pad is None else lambda *a, **k: to_padded(*a, pad=pad, **k)
    batch = make(as_awkward(EVENTS[:8]), NODES, edges={"k": 2})
    for index in range(-8, 0):
        points = list(zip(EVENTS[8 + index]["u"], EVENTS[8 + index]["v"], strict=True))
        lines, dots = plot.event(batch, index, color="y").axes[0].collections
        assert [tuple(point) for point in dots.get_offsets().tolist()] == points
        assert dots.get_array().tolist() == EVENTS[8 + index]["kind"]
        pairs = edge_index(points, points, k=2).T.tolist()
        assert [each.tolist() for each in lines.get_segments()] == [
            [[*points[a]], [*points[b]]] for a, b in pairs
        ]


@pytest.mark.parametrize("make", [to_graphs, to_padded])
def test_edges_between_collections_join_their_own_points(make):
    event = {
        "label": 0,
        "mass": 1,
        "id": 0,
        "e": [1, 2, 3],
        "u": [0, 1, 5],
        "v": [0, 0, 1],
        "kind": [0, 0, 1],
    }
    nodes = {name: {"pos": ["u", "v"], "cut": f"kind == {kind}"} for kind, name in enumerate(["jet", "$mu^"])}
    batch = make(as_awkward([event]), nodes, edges={"near": {"k": 1, "source": "jet", "target": "$mu^"}})
    ax = plot.event(batch, channels_first=False).axes[0]
    assert ax.collections[0].get_segments()[0].tolist() == [[1, 0], [5, 1]]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["jet", "$mu^"]


def test_bad_arguments_are_named():
    batch, data = to_graphs(as_awkward(EVENTS), NODES), EventDataModule(train=as_awkward(EVENTS), nodes=NODES)
    for message, call in {
        "has 40 events": lambda: plot.event(batch, 40),
        "pos has 2 columns": lambda: plot.event(batch, axes=(0, 2)),
        'no node tensor "yy"': lambda: plot.event(batch, 1, color="yy"),
        "Pass channels_first": lambda: plot.event(to_padded(as_awkward(EVENTS), NODES, pad={"length": 2})),
        'no edge tensor "y"': lambda: plot.event(batch, edge_color="y"),
        'needs the event tensor "weight"': lambda: plot.features(data, weighted=True),
        'no tensor "z"': lambda: plot.features(data, by="z"),
        "one integer or boolean": lambda: plot.features(data, by="pos"),
        'no collection "jet"': lambda: plot.sizes(data, collection="jet"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("by", ["y", "label"])
def test_features_have_a_normalised_histogram_for_each_class(by):
    nodes = NODES | {"x": ["e", 'e * ("$a^" == "$a^")']}
    data = EventDataModule(train=as_awkward(EVENTS), nodes=nodes, event={"label": "label"})
    panels = plot.features(data, by=by).axes
    assert [ax.get_xlabel() for ax in panels] == nodes["x"]
    assert len(panels[0].patches) == 3
    for label, steps in enumerate(panels[0].patches):
        pairs = [
            (e, v["label"] if by == "label" else k)
            for v in EVENTS
            for e, k in zip(v["e"], v["kind"], strict=True)
        ]
        heights, edges, _ = steps.get_data()
        np.testing.assert_allclose(
            heights, np.histogram([e for e, c in pairs if c == label], edges, density=True)[0]
        )


def test_a_flat_table_with_a_float_target_has_one_histogram():
    data = EventDataModule(train=as_awkward(EVENTS), event={"x": ["mass", "sum(e)"], "y": "mass"})
    assert [len(ax.patches) for ax in plot.features(data).axes] == [1, 1]


@pytest.mark.parametrize("row_group_size", [None, 100])
def test_a_sample_of_sorted_files_has_every_class_and_stands_for_all(tmp_path, monkeypatch, row_group_size):
    monkeypatch.setattr(_sampling, "_SAMPLE_BYTES", 20_000)
    files = [
        write_sized(tmp_path / f"{n}.parquet", [n + 1] * 4000, row_group_size, label=n) for n in range(3)
    ]
    data = sized_module(train=files)
    assert len(plot.features(data).axes[0].patches) == 3
    assert plot.sizes(data).axes[0].patches[0].get_data().values == pytest.approx(
        [0, 4000, 4000, 4000], rel=0.15
    )


@pytest.mark.parametrize("more", [{"nodes": {"x": "e", "limit": 4}}, {"pad": {"length": 4}}])
def test_sizes_are_counted_before_the_limit_which_is_marked(tmp_path, more):
    path = write_sized(tmp_path / "a.parquet", [0, 4, 6, 10, 50])
    ax = plot.sizes(sized_module(train=path, cut="id < 4", **more)).axes[0]
    assert np.flatnonzero(ax.patches[0].get_data().values).tolist() == [0, 4, 6, 10]
    assert ax.lines[0].get_label() == "limit 4: cuts 50.0% of events short, loses 40.0% of nodes"


@pytest.mark.parametrize("ids", [[0, 1, 3, 2], [0, -(2**55), 3, 2], range(300)], ids=["close", "far", "many"])
def test_large_ids_each_get_a_colour_and_label_the_colour_bar(ids):
    ids = [2**55 + each for each in ids]
    batch = to_graphs(ak.Array({"id": [ids * 2]}), {"pos": ["id % 7", "id % 5"], "extra": {"id": "id"}})
    figure = plot.event(batch, color="id")
    figure.canvas.draw()
    colors = [tuple(each) for each in figure.axes[0].collections[0].get_facecolors()]
    assert colors[: len(ids)] == colors[len(ids) :] and len(set(colors)) == len(ids)
    labels = [int(text.get_text()) for text in figure.axes[1].get_yticklabels()]
    assert set(labels) <= set(ids) and (labels[0], labels[-1]) == (min(ids), max(ids))


@pytest.mark.parametrize("pad", [None, {}])
@pytest.mark.parametrize("named", [False, True])
def test_edges_are_coloured_by_a_tensor_and_axes_named_by_their_expressions(pad, named):
    nodes = {"pos": ["u", "2 * v", "e"]}
    edges = {"k": 2, "attr": ["delta"]}
    data = EventDataModule(
        val=as_awkward(EVENTS), nodes={"hit": nodes} if named else nodes, edges=edges, pad=pad
    )
    for index in range(4):
        ax = plot.event(data.preview("val"), index, axes=(2, 1), edge_color=("edge_attr", 1), data=data).axes[
            0
        ]
        rises = [source[1] - target[1] for source, target in ax.collections[0].get_segments()]
        assert ax.collections[0].get_array().tolist() == pytest.approx(rises)
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("e", "2 * v")


def test_features_can_count_each_event_by_its_weight():
    data = EventDataModule(train=as_awkward(EVENTS), nodes={"x": ["e"]}, event={"weight": "mass - 5"})
    heights, edges, _ = plot.features(data, weighted=True).axes[0].patches[0].get_data()
    values, weights = zip(*((e, event["mass"] - 5) for event in EVENTS for e in event["e"]), strict=True)
    np.testing.assert_allclose(heights, np.histogram(values, edges, weights=weights, density=True)[0])


def test_the_weights_of_reweight_flatten_a_weighted_histogram():
    events = ak.Array({"pt": [0] * 30 + [1] * 10, "label": [0] * 40})
    reweight = {"by": "label", "flatten": {"pt": [0, 0.5, 1]}}
    data = EventDataModule(train=events, event={"x": ["pt"]}, reweight=reweight)
    for weighted, heights in {False: [0.75, 0.25], True: [0.5, 0.5]}.items():
        steps = plot.features(data, weighted=weighted).axes[0].patches[0]
        assert steps.get_data().values == pytest.approx(heights)
