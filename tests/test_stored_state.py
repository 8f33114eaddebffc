"""State as version 1 wrote it. These literals never change: every later release must read them."""

import hashlib

import pytest
import torch

from jaggraph import DataError, EventDataModule
from tests.lightning.recorder import Recorder, quiet_trainer
from tests.reference import as_rank, entries, sized_module, write_sized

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
    with pytest.raises(DataError, match="format version 3"):
        data.load_state_dict(MODULE | {"version": 3})


def unequal_files(folder):
    sizes = [[1 + (7 * n + row * row) % 9 for row in range(60 if n else 9)] for n in range(20)]
    return [write_sized(folder / f"{n:02}.parquet", own, None, 60 * n, n) for n, own in enumerate(sizes)]


def checksum(batches):
    return hashlib.sha256(repr(batches).encode()).hexdigest()[:12]


MIXED = {"mix": {"rare": 1, "common": 3}, "pad": {"bucket": True}, "batch_size": 8}
# Settings, ranks, and a checksum of what release 2ebe55e gives from batch 3 of epoch 1 to the end of epoch 2.
RUNS = [
    ({"batch_size": 8, "shuffle_buffer": 50}, 8, "32d45c2379f3"),
    ({"node_budget": 40, "shuffle_buffer": 60}, 5, "5abd6e80f5c3"),
    ({"batch_size": 8, "epoch_size": 700, "pad": {"bucket": True}}, 3, "d2916f87e874"),
    (MIXED, 2, "7f6be612155b"),
    ({"mix": MIXED["mix"], "pad": {"bucket": True}, "node_budget": 60}, 3, "f693e1b6bf8e"),
]


def module_of(files, settings):
    train = {"rare": files[0], "common": files[1:]} if "mix" in settings else files
    return sized_module(train=train, num_workers=0, **settings)


@pytest.mark.parametrize(("settings", "world", "expected"), RUNS)
def test_a_run_keeps_the_order_that_it_began_with_through_later_saves(tmp_path, settings, world, expected):
    files, found, fresh = unequal_files(tmp_path), [], []
    for rank in range(world):
        first, second = (
            as_rank(module_of(files, settings), rank, world).train_dataloader() for _ in range(2)
        )
        second.set_epoch(2)
        fresh.append(entries(second))
        first.load_state_dict({"version": 1, "epoch": 1, "batch": 3, "order": {"the world size": world}})
        found.append(entries(first))
        second.load_state_dict(first.state_dict())
        found.append(entries(second))
    assert checksum(found) == expected
    assert fresh != found[1::2]


def test_a_version_1_position_on_other_ranks_carries_on_from_the_same_batch_number(tmp_path):
    loader = as_rank(module_of(unequal_files(tmp_path), RUNS[0][0]), 1, 2).train_dataloader()
    with pytest.warns(UserWarning, match=r"the world size \(8 -> 2\)"):
        loader.load_state_dict({"version": 1, "epoch": 1, "batch": 3, "order": {"the world size": 8}})
    assert checksum(entries(loader)) == "fe927e2f0bb0"


def test_a_version_1_checkpoint_keeps_its_order_in_a_trainer(tmp_path):
    class Dense(Recorder):
        def training_step(self, batch, index):
            self.trained.append(batch["entry"].tolist())
            return self.net(batch["x"][batch["mask"]]).sum()

    def fit(steps, checkpoint=None):
        model, trainer = Dense(), quiet_trainer(max_steps=steps, limit_val_batches=0)
        trainer.fit(model, module_of(files, MIXED | {"epoch_size": 200}), ckpt_path=checkpoint)
        trainer.save_checkpoint(path)
        return model.trained

    files, path = unequal_files(tmp_path), tmp_path / "saved.ckpt"
    fit(7)
    saved = torch.load(path)
    saved["EventDataModule"] = MODULE | {"statistics": {}, "order": {"batch_size": 8}, "length": 25}
    saved["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [LOADER]
    torch.save(saved, path)
    assert checksum(fit(30, path) + fit(40, path)) == "c96be182b8c2"
