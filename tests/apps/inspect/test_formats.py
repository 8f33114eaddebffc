import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.formats.formats import BY_ROOT, SUFFIXES, write_as, write_table


@pytest.mark.parametrize("kind", SUFFIXES)
def test_every_format_gives_a_report_and_a_config_that_loads(inspect, start, kind, rng, sizes):
    label = rng.integers(0, 3, 200)
    for name in ("train_0", "train_1", "val_0"):
        write_as(kind, f"d/{name}", {"e": ak.unflatten(rng.random(sizes.sum()), sizes), "label": label}, 50)
    report = inspect.json("d", "--sample", 300)
    assert (report["events"], report["sample"]["events"], report["label"]["classes"]) == (600, 300, [0, 1, 2])
    assert report["collections"][0]["sizes"]["max"] == sizes.max()
    batch = start("d").preview("val")
    assert batch.y.tolist() == label[batch.entry].tolist()
    assert batch.ptr.diff().tolist() == sizes[batch.entry].tolist()


def test_the_config_names_the_tree_that_was_given(inspect, tmp_path):
    for name in "ab":
        write_as("ttree", name, {"x": np.arange(9.0), "label": np.arange(9) % 2})
    assert inspect.config("*.root:Events")["train"] == f"{tmp_path}/*.root:Events"


def test_columns_that_cannot_be_read_are_named(inspect):
    with h5py.File("a.h5", "w") as file:
        file.update({"a": [1, 2, 3], "b": [4, 5, 6], "geometry": [7]})
    assert "geometry" in inspect.warnings("a.h5")["unreadable"]
    assert "it has 1 rows" in inspect.refusal("a.h5", "--columns", "geometry")


def test_spanet_is_offered_its_mask(inspect, real):
    text = inspect.text(real / "physics/spanet_ttbar.h5", "--config", "--label", "TARGETS.t1.b")
    assert "# cut: INPUTS.Source.MASK == 1" in text


@pytest.mark.parametrize(
    "nested", [lambda a: a, lambda a: a.dictionary_encode(), lambda a: pa.ListArray.from_arrays([0, 1, 2], a)]
)
def test_an_interval_is_listed_as_unreadable(inspect, nested):
    spans = nested(pa.array([(1, 2, 3), (4, 5, 6)], pa.month_day_nano_interval()))
    write_table("feather", "a.arrow", pa.table({"span": spans, "x": [1, 2]}))
    assert [column["name"] for column in inspect.json("a.arrow")["columns"]] == ["x"]
    assert "month_day_nano_interval" in inspect.warnings("a.arrow")["unreadable"]


def test_odd_branches_do_not_hide_the_others(inspect):
    assert inspect.json(BY_ROOT / "odd_branches.root", "--columns", "Particle.*")["events"] == 3


@pytest.mark.parametrize(
    "shapes",
    [
        {f"mol{n}/pos": (5, 3) for n in range(3)},
        {f"set/{n}/{name}": (4 + n,) for n in range(3) for name in ("z", "charge")},
        {"water/pos": (3, 3), "methane/pos": (5, 3)},
        {"event_0": (4, 3), "event_1": (6, 3)},
    ],
)
def test_a_group_for_each_event_is_explained_and_not_offered(inspect, shapes):
    with h5py.File("a.h5", "w") as file:
        file.update({name: np.zeros(shape) for name, shape in shapes.items()})
        file["author"] = "me"
    assert "one event each" in inspect.refusal("a.h5")
    with h5py.File("a.h5", "a") as file:
        file["energy"] = np.arange(9.0)
    assert [column["name"] for column in inspect.json("a.h5")["columns"]] == ["energy"]
    assert "one event each" in inspect.warnings("a.h5")["unreadable"]


@pytest.mark.parametrize(
    "shapes",
    [
        {"jet1/pt": (9,), "jet2/pt": (9,)},
        {"layer0/e": (9, 4), "layer1/e": (9, 4), "label": (9,)},
        {"jets/pt": (9, 4), "muons/pt": (9, 2)},
        {"layer0": (9, 4), "layer1": (9, 2)},
    ],
)
def test_like_groups_that_are_columns_are_offered(inspect, shapes):
    with h5py.File("a.h5", "w") as file:
        file.update({name: np.zeros(shape) for name, shape in shapes.items()})
    assert len(inspect.json("a.h5")["columns"]) == len(shapes)


def test_a_pandas_frame_is_explained_and_its_blocks_are_not_offered(inspect):
    pytest.importorskip("tables")
    pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]}).to_hdf("a.h5", key="df")
    assert "pandas.read_hdf" in inspect.refusal("a.h5")
