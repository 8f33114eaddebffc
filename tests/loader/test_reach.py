"""Batches mix the classes, every event can be drawn, and none is of a file that is gone."""

from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lightning import seed_everything

from jaggraph import DataError, EventDataModule
from tests.lightning.recorder import Recorder, quiet_trainer
from tests.reference import as_rank, entries, sized_module, write_sized


def labelled(path, label, row_group_size=None):
    pq.write_table(
        pa.table({"label": label, "id": np.arange(len(label))}), path, row_group_size=row_group_size
    )
    return str(path)


def halves(rows, classes=2):
    return np.arange(rows) * classes // rows


@pytest.mark.parametrize(
    ("rows", "files", "classes", "world", "settings"),
    [
        (400_000, 1, 2, 1, {}),
        (150_000, 1, 2, 1, {"event": {"label": "label", "id": "id"}}),
        (30_000, 8, 2, 1, {"cut": "id % 3"}),
        (40_000, 1, 2, 2, {}),
        (40_000, 1, 10, 1, {"shuffle_buffer": 5000, "event": {"y": [f"label == {n}" for n in range(10)]}}),
        (40_000, 1, 2, 1, {"shuffle_buffer": 5000, "epoch_size": 1000, "event": {"y": "label * 1.0"}}),
        (
            40_000,
            1,
            2,
            1,
            {"shuffle_buffer": 5000, "event": None, "reweight": {"by": "label", "sample": True}},
        ),
    ],
)
def test_large_row_groups_that_are_sorted_by_class_are_refused(
    tmp_path, rows, files, classes, world, settings
):
    train = [labelled(tmp_path / f"{n}.parquet", halves(rows, classes)) for n in range(files)]
    for _ in range(2):  # the second time, from the cache
        data = as_rank(EventDataModule(train=train, **{"event": {"y": "label"}} | settings), 0, world)
        with pytest.raises(DataError, match=r"is sorted inside .*\.parquet.* convert.* shuffle_buffer"):
            data.setup("fit")


@pytest.mark.parametrize(
    "how", ["shuffled", "small row groups", "a file for each", "whole buffer", "file order"]
)
def test_other_large_row_groups_are_trained_on(tmp_path, how):
    label = np.random.default_rng(0).permutation(halves(60_000)) if how == "shuffled" else halves(60_000)
    parts = np.split(label, 2 if how == "a file for each" else 1)
    size = 2000 if how == "small row groups" else None
    train = [labelled(tmp_path / f"{n}.parquet", part, size) for n, part in enumerate(parts)]
    buffer = {"whole buffer": 60_000, "file order": 0}.get(how, 6000)
    data = EventDataModule(
        train=train, event={"y": "label", "id": "id"}, shuffle_buffer=buffer, batch_size=500
    )
    shares = [batch["y"].double().mean() for batch in data.train_dataloader()]
    assert len(shares) == 120
    assert how == "file order" or 0.3 < min(shares) <= max(shares) < 0.7


@pytest.mark.parametrize(
    ("world", "row_group_size", "settings"),
    [(1, None, {}), (2, 500, {}), (1, None, {"epoch_size": 2000}), (2, None, {"mix": {"a": 1}})],
)
def test_epochs_that_are_cut_short_reach_every_part_of_the_rows(tmp_path, world, row_group_size, settings):
    train, seen = {"a": write_sized(tmp_path / "a.parquet", [1] * 2000, row_group_size)}, set()
    for rank in range(world):
        data = as_rank(sized_module(train=train, shuffle_buffer=200, batch_size=20, **settings), rank, world)
        for _ in range(15):
            seen.update(*entries(islice(data.train_dataloader(), 3)))
    assert {number // 100 for number in seen} == {*range(20)}


def test_limit_train_batches_reaches_every_part_of_the_rows(tmp_path):
    model, data = (
        Recorder(),
        sized_module(train=write_sized(tmp_path / "a.parquet", [1] * 10_000), shuffle_buffer=1000),
    )
    quiet_trainer(max_epochs=15, limit_train_batches=3).fit(model, data)
    assert {number // 500 for step in model.trained for number in step[2]} == {*range(20)}


@pytest.mark.parametrize(
    "settings", [{}, {"epoch_size": 4, "batch_size": 2}, {"shuffle_buffer": 5, "cache": "cache"}]
)
@pytest.mark.parametrize("split", ["train", "val"])
def test_events_in_memory_or_in_the_cache_are_not_given_for_a_replaced_file(
    tmp_path, monkeypatch, split, settings
):
    monkeypatch.chdir(tmp_path)
    loader = getattr(
        sized_module(**{split: write_sized("a.parquet", [2] * 20)}, **settings), f"{split}_dataloader"
    )()
    assert list(loader) and list(loader)
    write_sized("a.parquet", [2] * 20, first=100)
    with pytest.raises(DataError, match=r"a\.parquet has changed"):
        list(loader)


def test_seed_everything_decides_the_order_unless_there_is_a_seed(tmp_path):
    def order(**seed):
        data = sized_module(train=path, **seed)
        previewed, found = data.preview().entry.tolist(), list(chain(*entries(data.train_dataloader())))
        assert previewed == found
        return found

    path = write_sized(tmp_path / "a.parquet", [2] * 40)
    expected = [order(seed=seed) for seed in range(3)]
    assert order() == expected[0] != expected[1] != expected[2]
    data = sized_module(train=path)
    for seed in (1, 2):
        seed_everything(seed, verbose=False)
        quiet_trainer(max_epochs=1).fit(model := Recorder(), data)
        assert order() == model.trained[0][2] == expected[seed]
        assert order(seed=0) == expected[0]


def test_a_resumed_run_keeps_its_seed(tmp_path):
    def fit(seed, steps, checkpoint=None):
        seed_everything(seed, verbose=False)
        model, trainer = Recorder(), quiet_trainer(max_steps=steps)
        trainer.fit(model, sized_module(train=path, batch_size=8), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model.trained

    path = write_sized(tmp_path / "a.parquet", [2] * 40)
    assert fit(1, 8) == fit(1, 2) + fit(2, 8, tmp_path / "last.ckpt")
    first = sized_module(train=path, batch_size=8).train_dataloader()
    next(batches := iter(first))
    seed_everything(3, verbose=False)
    second = sized_module(train=path, batch_size=8).train_dataloader()
    second.load_state_dict(first.state_dict())
    assert entries(second) == entries(batches)


def test_whole_epochs_decode_each_row_once(tmp_path, decoded):
    loader = sized_module(
        train=write_sized(tmp_path / "a.parquet", [1] * 5000), shuffle_buffer=500
    ).train_dataloader()
    list(loader)
    decoded.clear()
    assert sorted(chain(*entries(chain(loader, loader)))) == sorted(2 * [*range(5000)])
    assert sum(decoded) == 10_000


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("settings", [{}, {"node_budget": 20, "batch_size": None}, {"epoch_size": 600}])
def test_after_an_epoch_is_cut_short_the_later_ones_are_whole_and_resume_exactly(tmp_path, world, settings):
    def loader(rank):
        given = {"train": path, "shuffle_buffer": 50, "batch_size": 10} | settings
        return as_rank(sized_module(**given), rank, world).train_dataloader()

    path, seen = write_sized(tmp_path / "a.parquet", [2] * 600, 70), []
    for rank in range(world):
        first, second = loader(rank), loader(rank)
        list(islice(first, 2))
        seen += entries(islice(batches := iter(first), 3))
        second.load_state_dict(first.state_dict())
        seen += (rest := entries(batches))
        assert entries(second) == rest and entries(second) == entries(first)
    assert len(set(chain(*seen))) == len(list(chain(*seen))) > 600 - world * 10


@pytest.mark.parametrize("share", [0.01, 0.12])
def test_a_rare_class_at_the_end_of_a_row_group_is_refused_and_one_that_is_spread_is_not(tmp_path, share):
    def module(label):
        return EventDataModule(
            train=labelled(tmp_path / "a.parquet", label), event={"y": "label"}, shuffle_buffer=10_000
        )

    label = np.arange(40_000) >= 40_000 * (1 - share)
    with pytest.raises(DataError, match="is sorted inside"):
        module(label).setup("fit")
    module(np.random.default_rng(0).permutation(label)).setup("fit")


@pytest.mark.parametrize("classes", [2, 10])
def test_a_sorted_file_of_many_large_row_groups_is_trained_on(tmp_path, classes):
    path = labelled(tmp_path / "a.parquet", halves(400_000, classes), 13_000)
    assert EventDataModule(train=path, event={"y": "label"}).preview()["y"].unique().numel() == classes
