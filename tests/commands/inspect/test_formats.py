import awkward as ak
import h5py
import numpy as np
import pytest

from tests.read.formats import SUFFIXES, write_as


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


def test_spanet_is_cut_by_its_mask(inspect, start, real):
    path = real / "physics/spanet_ttbar.h5"
    assert inspect.config(path)["nodes"]["cut"] == "INPUTS.Source.MASK"
    batch = start(path).preview("val")
    with h5py.File(path) as file:
        assert batch.ptr.diff().tolist() == file["INPUTS/Source/MASK"][:][batch.entry].sum(axis=1).tolist()
