"""Cuts for each split, and weights on top of the events' own."""

import awkward as ak
import numpy as np
import pytest

from jaggraph import DataError, EventDataModule
from tests.reference import entries, sized_module, write_sized


def seen(loader):
    return sorted(entry for batch in entries(loader) for entry in batch)


def test_cuts_by_split_give_folds_that_keep_a_patient_together(tmp_path):
    path, held = write_sized(tmp_path / "a.parquet", [1] * 300, 40), []
    for fold in range(3):
        cut = {
            "all": "id >= 20",
            "train": f"hash(id // 4) % 3 != {fold}",
            "val": f"hash(id // 4) % 3 == {fold}",
        }
        data = sized_module(train=path, val=path, test=path, cut=cut | {"predict": None})
        train, val = seen(data.train_dataloader()), seen(data.val_dataloader())
        assert sorted(train + val) == seen(data.test_dataloader()) == list(range(20, 300))
        assert not {entry // 4 for entry in train} & {entry // 4 for entry in val}
        held += val
    assert sorted(held) == list(range(20, 300))


def test_a_split_needs_only_the_columns_of_its_own_cut():
    train, predict = ak.Array({"a": [1, 2], "good": [True, False]}), ak.Array({"a": [3]})
    data = EventDataModule(train=train, predict=predict, event={"y": "a"}, cut={"train": "good"})
    assert (data.preview()["y"].tolist(), data.preview("predict")["y"].tolist()) == ([1], [3])
    assert "cut of train: good" in repr(data)
    with pytest.raises(ValueError, match=r'no split "valid". Did you mean "val"'):
        EventDataModule(train=train, cut={"valid": "good"})


def weighted(events, **reweight):
    data = EventDataModule(
        train=events,
        val=events,
        event={"y": "y"},
        reweight={"by": "y", "base": "w"} | reweight,
        batch_size=9999,
    )
    return data.preview("val")["weight"].numpy()


@pytest.mark.parametrize("flatten", [{}, {"pt": [0, 1, 2, 3]}], ids=str)
def test_classes_and_bins_get_equal_sums_of_the_events_own_weights(flatten):
    rng = np.random.default_rng(0)
    y, pt = rng.random(2000) < 0.2, rng.exponential(1, 2000)
    w = rng.normal(1, 1, 2000) * np.where(y, 3e4, 0.1)
    weight = weighted(ak.Array({"y": y, "pt": pt, "w": w}), flatten=flatten)
    bins = np.minimum(pt, 2).astype(int) * bool(flatten)
    for own in ((y == label) & (bins == number) for label in (0, 1) for number in set(bins)):
        np.testing.assert_allclose(weight[own], w[own] / w[own].sum() * 1000 / len(set(bins)), rtol=1e-5)
    assert (weight < 0).any() and weight.mean() == pytest.approx(1, 1e-4)
    np.testing.assert_array_equal(
        weighted(ak.Array({"y": y, "pt": pt, "w": w}), flatten=flatten, cap=1), weight.clip(-1, 1)
    )


def test_a_negative_total_never_flips_signs():
    events = ak.Array({"y": [0, 0, 0, 1], "pt": [0.5, 0.5, 1.5, 0.5], "w": [2.0, 2.0, -1.0, 5.0]})
    weight = weighted(events, flatten={"pt": [0, 1, 2]})
    assert np.sign(weight).tolist() == [1, 1, -1, 1] and weight[:3].sum() == pytest.approx(weight[3])
    with pytest.raises(DataError, match=r'reweight.base "w": it adds up to -1 for the class 0'):
        weighted(events[2:])
