"""State as version 1 wrote it. These literals never change: every later release must read them."""

import pytest

from jaggraph import DataError, EventDataModule
from tests.reference import entries, write_sized

MODULE = {
    "version": 1,
    "transform": False,
    "statistics": {
        "reweight": {"of": "e8db09788381942bece2ed9dcd89203d", "classes": [0, 1], "weights": [[0.25], [3.0]]},
        "standardize.nodes": {"of": "2da97fed9b3f764916e8b1ca4d7f1339", "mean": [1.0], "std": [2.0]},
    },
}
ORDER = {"the world size": 1, "seed": 0, "batch_size": 3, "shuffle_buffer": 100000, "the events that pass": 9}
LOADER = {"version": 1, "epoch": 1, "batch": 1, "order": ORDER | {"the val and test fractions": [0.25, 0]}}


@pytest.fixture
def data(tmp_path):
    return EventDataModule(
        train=write_sized(tmp_path / "a.parquet", [1, 2, 3] * 4, 5),
        val=0.25,
        nodes={"x": ["e"], "standardize": True},
        reweight={"by": "id % 3 == 0"},
        batch_size=3,
    )


def test_saved_statistics_apply_to_the_same_validation_rows(data):
    data.load_state_dict(MODULE)
    batch = data.preview("val")
    assert batch.entry.tolist() == [3, 5, 10]
    assert batch.x[:, 0].tolist() == [1, 2, 2, 2, 4.5, 4.5]
    assert batch.weight.tolist() == [3, 0.25, 0.25]


@pytest.mark.filterwarnings("error:Changed since")
def test_a_saved_position_carries_on_with_the_same_batches(data):
    loader = data.train_dataloader()
    loader.load_state_dict(LOADER)
    assert entries(loader) == [[7, 8, 6], [1, 0, 11]]


def test_a_later_version_is_refused(data):
    with pytest.raises(DataError, match="format version 2"):
        data.load_state_dict(MODULE | {"version": 2})
