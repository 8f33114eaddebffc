import os

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import DataError, EventDataModule
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.reference import assert_same, random_events, sized_module, write_events, write_sized


def whole(loader, name):
    return torch.cat([batch[name] for batch in loader]).double().numpy()


@pytest.mark.parametrize("seed", range(3))
def test_standardize_is_fitted_on_the_training_nodes_that_are_kept(tmp_path, seed):
    events = random_events(np.random.default_rng(seed), 300)
    nodes = {"x": ["e + 1e4", "mass", "0.1"], "pos": ["u"], "cut": "u < 1", "limit": 4}
    common = {"train": write_events(tmp_path / "a.parquet", events, 37), "val": 0.3, "cut": "mass > 8"}
    raw = EventDataModule(**common, nodes=nodes)
    data = EventDataModule(**common, nodes=nodes | {"standardize": True}, pad={"value": -7})
    train, batch = whole(raw.train_dataloader(), "x"), data.preview("val")
    expected = (whole(raw.val_dataloader(), "x") - train.mean(0)) / [*train.std(0)[:2], 1]
    np.testing.assert_allclose(batch["x"][batch["mask"]], expected, atol=2e-3)
    assert (batch["x"][..., 2][batch["mask"]] == 0).all()
    assert (batch["x"][~batch["mask"]] == -7).all()
    assert_same(batch["pos"][batch["mask"]], raw.preview("val").pos)


def test_standardize_passes_over_missing_values_and_keeps_trailing_axes():
    events = ak.Array({"p": [[[1.0, 10], [3, None]], [[None, 30]]]})
    data = EventDataModule(train=events, val=events, nodes={"x": "p", "standardize": True}, missing=9)
    assert data.preview("val").x.tolist() == [[-1, -1], [1, 9], [9, 1]]


def test_statistics_travel_in_the_checkpoint(tmp_path):
    train, other = (write_sized(tmp_path / f"{n}.parquet", [2] * 50, first=100 * n) for n in range(2))
    nodes, trainer = {"x": ["e"], "standardize": True}, quiet_trainer(max_steps=1)
    data = sized_module(train=train, val=0.1, predict=other, nodes=nodes, reweight={"by": "id % 5 == 0"})
    trainer.fit(Recorder(), data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    expected = data.preview("predict")
    os.remove(train)
    loaded = EventDataModule.load_from_checkpoint(tmp_path / "last.ckpt", predict=other)
    assert loaded.num_features == 1
    assert_same(loaded.preview("predict"), expected)
    fresh = sized_module(predict=other, nodes=nodes)
    with pytest.raises(ValueError, match="fitted on train"):
        fresh.preview("predict")
    (predicted,) = quiet_trainer().predict(Recorder(), fresh, ckpt_path=tmp_path / "last.ckpt")
    assert_same(predicted["node"], expected.x)


@pytest.mark.parametrize("row_group_size", [2, 100])
def test_a_sample_is_bounded_seeded_and_stands_for_every_file(tmp_path, row_group_size):
    counts = [3000, 300, 10]
    files = [
        write_sized(tmp_path / f"{n}.parquet", [1] * c, row_group_size, label=n) for n, c in enumerate(counts)
    ]
    split = sized_module(train=files).open_split("train")

    def sample(seed):
        program = split.program.only(event={"y": split.recipe.event["y"]})
        return list(
            split.sample(
                "", program, lambda flat: flat.event["entry"].tolist(), seed=seed, workers=2, budget=4000
            )
        )

    found = sample(0)
    totals = np.bincount(
        [np.searchsorted([3000, 3300], e[0], "right") for e, _, _ in found], [len(e) * s for e, s, _ in found]
    )
    assert sum(len(entry) for entry, _, _ in found) < 600
    assert totals.tolist() == pytest.approx(counts)
    assert found == sample(0)


@pytest.fixture
def skewed():
    rng = np.random.default_rng(0)
    label = rng.choice([2, 5, 9], 5000, p=[0.8, 0.15, 0.05])
    return ak.Array({"label": label, "pt": rng.exponential(label + 2.0), "m": rng.random(5000)})


def test_weights_balance_the_classes_and_flatten_each(skewed):
    flatten = {"pt": [1, 2, 5, 9], "m": [0, 0.3, 1]}
    data = EventDataModule(
        train=skewed, val=skewed, reweight={"by": "label", "flatten": flatten}, cut="m < 0.9"
    )
    kept, weights = skewed[skewed.m < 0.9], whole(data.val_dataloader(), "weight")
    columns = [kept.label.to_numpy(), kept.pt.to_numpy().clip(1, 8), kept.m.to_numpy()]
    cells = np.histogramdd(np.stack(columns, 1), [[0, 3, 6, 10], *flatten.values()], weights=weights)[0]
    np.testing.assert_allclose(cells, np.full((3, 3, 2), len(kept) / 18), rtol=1e-5)


def test_a_cap_bounds_the_weights_and_an_unseen_class_weighs_one(skewed):
    data = EventDataModule(
        train=skewed, val=ak.Array({"label": [2, 3, 9, 11]}), reweight={"by": "label", "cap": 4}
    )
    assert data.preview("val")["weight"].tolist() == pytest.approx(
        [5000 / 3 / sum(skewed.label == 2), 1, 4, 1]
    )


def test_weights_do_not_balance_again_what_mix_has_balanced(skewed):
    groups = {"a": skewed[skewed.label == 2], "b": skewed[skewed.label == 9]}
    data = EventDataModule(train=groups, mix={"a": 1, "b": 1}, reweight={"by": "group()"})
    np.testing.assert_allclose(whole(data.train_dataloader(), "weight"), 1)


def test_a_class_must_be_an_integer(skewed):
    with pytest.raises(DataError, match=r'reweight.by "pt".* must be an integer'):
        EventDataModule(train=skewed, reweight={"by": "pt"}).setup("fit")
