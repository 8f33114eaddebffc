from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph import EventDataModule
from jaggraph._dataset.sample import draw_sample
from jaggraph._formats.opening import open_dataset
from jaggraph._splits import split as sample


def write(path, row_group_size=None, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return str(path)


def weights(dataset, draws):
    """The weight of every row of the dataset: 0 if it is not in the sample."""
    result = np.zeros(dataset.first[-1])
    for draw in draws:
        result[dataset.first[draw.row_group] + np.flatnonzero(draw.chosen())] = draw.weight
    return result


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 40_000)


@pytest.mark.parametrize(("layout", "row_groups"), [(0, 2), (1, 5), (2, 100)])
def test_every_row_has_an_expected_weight_of_one(tmp_path, layout, row_groups):
    rng = np.random.default_rng(layout)
    shapes = zip(rng.integers(1, 30, 4), rng.integers(2, 12, 4), strict=True)
    files = [write(tmp_path / f"{n}.parquet", size, a=range(rows)) for n, (rows, size) in enumerate(shapes)]
    dataset = open_dataset("train", {None: files})
    draw = partial(draw_sample, dataset, dataset.rows, dataset.first[-1] // 3, most_row_groups=row_groups)
    found = np.array([weights(dataset, draw(seed)) for seed in range(600)])
    np.testing.assert_allclose(found.sum(axis=1), dataset.first[-1])
    assert (found > 0).mean() < 0.6
    assert (np.abs(found.mean(axis=0) - 1) <= 4.5 * found.std(axis=0) / np.sqrt(len(found)) + 1e-9).all()


def test_a_dataset_within_the_budget_is_taken_whole(tmp_path):
    dataset = open_dataset("train", {None: [write(tmp_path / "a.parquet", 1, a=range(3000))]})
    assert (weights(dataset, draw_sample(dataset, dataset.rows, 3000)) == 1).all()


def test_decoding_is_bounded_and_every_run_of_like_names_keeps_its_share(tmp_path):
    counts = {"higgs": 1, "qcd": 150, "top": 49}
    files = [write(tmp_path / f"{k}_{n}.parquet", a=range(100)) for k in counts for n in range(counts[k])]
    dataset = open_dataset("train", {None: files})
    draws = draw_sample(dataset, dataset.rows, 200)
    assert len(draws) <= 35
    assert np.add.reduceat(weights(dataset, draws), [0, 100, 15_100]) == pytest.approx([100, 15_000, 4900])


def test_rows_that_alternate_are_not_sampled_in_step(tmp_path):
    dataset = open_dataset("train", {None: [write(tmp_path / "a.parquet", a=range(20_000))]})
    found = weights(dataset, draw_sample(dataset, dataset.rows, 2000))
    assert found[::2].sum() == pytest.approx(10_000, rel=0.1)


@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize("files", [10, 80])
def test_standardize_sees_both_halves_of_sorted_row_groups(tmp_path, files):
    values = np.repeat([0.0, 10.0], 5000) + np.random.default_rng(0).normal(size=10_000)
    for number in range(files):
        write(tmp_path / f"{number}.parquet", e=pa.FixedSizeListArray.from_arrays(values, 10))
    probe = write(tmp_path.with_suffix(".parquet"), e=[[5.0, 10.1]])
    data = EventDataModule(train=str(tmp_path), val=probe, nodes={"x": ["e"], "standardize": True})
    assert data.preview("val").x.flatten().tolist() == pytest.approx([0, 1], abs=0.05)


@pytest.mark.usefixtures("small_budget")
def test_reweight_sees_the_class_at_the_end_of_every_file(tmp_path):
    for number in range(100):
        write(tmp_path / f"{number}.parquet", label=np.repeat([0, 1], [900, 100]))
    probe = write(tmp_path.with_suffix(".parquet"), label=[0, 1])
    data = EventDataModule(train=str(tmp_path), val=probe, reweight={"by": "label"})
    assert data.preview("val")["weight"].tolist() == pytest.approx([0.556, 5], rel=0.05)
