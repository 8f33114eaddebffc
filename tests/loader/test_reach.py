"""Batches mix the classes, every event can be drawn, and none is of a file that is gone."""

from itertools import chain, islice

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lightning import seed_everything

from jaggraph import DataError, EventDataModule
from tests.loader.lightning.recorder import Recorder, quiet_trainer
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
def test_large_row_groups_that_are_sorted_by_class_are_mixed(tmp_path, rows, files, classes, world, settings):
    train = [labelled(tmp_path / f"{n}.parquet", halves(rows, classes)) for n in range(files)]
    settings = {"event": {"y": "label"}, "batch_size": 200} | settings
    for rank in (0, world - 1):  # the second time, from the index
        data = as_rank(EventDataModule(train=train, **settings), rank, world)
        loader = data.train_dataloader()
        batches = [batch["entry"].numpy() for _ in range(1 + 200 // len(loader)) for batch in loader]
        assert_mixed([halves(rows, classes)[batch % rows] for batch in batches])


def assert_mixed(labels):
    """The manual's promise: class shares stray at most 1.25 times as far as after a perfect shuffle."""
    batches = np.array([batch for batch in labels if len(batch) == len(labels[0])], int)
    shares = np.array([(batches == label).mean(axis=1) for label in range(batches.max() + 1)])
    by_chance = shares.mean(axis=1) * (1 - shares.mean(axis=1)) / batches.shape[1]
    assert len(shares) > 1 and (shares.var(axis=1).sum() / by_chance.sum()) ** 0.5 < 1.25


@pytest.mark.parametrize(
    "settings",
    [
        {"event": {"y": "energy"}},
        {"event": {"y": ["1000 * noise", "energy"]}},
        {"event": {"target": "energy", "id": "id"}},
        {"nodes": {"x": "e", "extra": {"y": "kind"}}},
        {"nodes": {"x": "e", "extra": {"kind": "kind"}}},
        {"nodes": {"x": "e"}, "reweight": {"by": "kind"}},
        {"event": {"y": "kind"}, "explode": "kind"},
    ],
)
@pytest.mark.parametrize("is_sorted", [True, False])
def test_any_sorted_label_is_mixed_and_other_files_are_read_in_order(tmp_path, settings, is_sorted):
    rng, count = np.random.default_rng(0), 20_000
    energy = np.sort(rng.exponential(1, count)) if is_sorted else rng.exponential(1, count)
    high = energy > np.median(energy)
    kind = ak.unflatten(high.repeat(2) & (rng.random(2 * count) < 0.8), 2)
    events = {"id": np.arange(count), "energy": energy, "noise": rng.random(count), "kind": 1 * kind}
    ak.to_parquet(ak.Array(events | {"e": 1.0 * kind}), tmp_path / "a.parquet")
    loader = EventDataModule(
        train=tmp_path, shuffle_buffer=2000, batch_size=100, **settings
    ).train_dataloader()
    batches = entries(loader)
    assert_mixed([high[batch] for batch in batches])
    assert (max(batches[0]) > 4000) == is_sorted


@pytest.mark.parametrize("seed", range(10))
def test_sorted_row_groups_give_every_event_once_and_resume_anywhere(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes, world = rng.integers(0, 6, 5000), int(rng.choice([1, 2, 3]))
    path = write_sized(tmp_path / "a.parquet", sizes, int(rng.choice([2600, 5000])))
    settings = {"train": path, "event": {"y": "id / 2"}, "shuffle_buffer": int(rng.choice([150, 400]))}
    settings |= [{"batch_size": 50}, {"node_budget": 120}, {"batch_size": 50, "epoch_size": 4500}][seed % 3]
    settings |= {"cut": rng.choice(["id >= 0", "id % 7 != 0"]), "num_workers": 2 * (seed % 2)}
    settings |= {"cache": tmp_path / "cache"} if seed % 4 == 3 else {}
    passing = sum(n % 7 != 0 or "%" not in settings["cut"] for n in range(5000))
    settings |= {"epoch_size": passing // 300 * 300} if "epoch_size" in settings else {}

    def loaders(world, state=None):
        found = [as_rank(sized_module(**settings), rank, world).train_dataloader() for rank in range(world)]
        for loader in found if state else ():
            loader.load_state_dict(state)
        return found

    epoch = [list(loader) for loader in loaders(world)]
    for batch in chain(*epoch):
        assert batch.x[:, 0].tolist() == batch.entry.repeat_interleave(batch.ptr.diff()).tolist()
        assert batch.ptr.diff().tolist() == sizes[batch.entry].tolist()
    seen = [entry for batches in epoch for entry in chain(*entries(batches))]
    assert passing - 300 < len(seen) == len(set(seen)) and np.ptp(epoch[0][0].entry.numpy()) > 1500
    step, (stopped, *_) = int(rng.integers(1, len(epoch[0]))), loaders(world)
    list(islice(stopped, step))
    for loader, batches in zip(loaders(world, stopped.state_dict()), epoch, strict=True):
        assert entries(loader) == entries(batches[step:])
    before = [entry for batches in epoch for entry in chain(*entries(batches[:step]))]
    after = [
        entry for loader in loaders(world % 3 + 1, stopped.state_dict()) for entry in chain(*entries(loader))
    ]
    assert passing - 450 < len(before + after) == len({*before, *after})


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
def test_a_rare_class_at_the_end_of_a_row_group_comes_throughout_the_epoch(tmp_path, share):
    label = np.arange(40_000) >= 40_000 * (1 - share)
    data = EventDataModule(
        train=labelled(tmp_path / "a.parquet", label), event={"y": "label"}, shuffle_buffer=10_000
    )
    assert_mixed([batch["y"] for batch in data.train_dataloader()])


@pytest.mark.parametrize("classes", [2, 10])
def test_a_sorted_file_of_many_large_row_groups_is_trained_on(tmp_path, classes):
    path = labelled(tmp_path / "a.parquet", halves(400_000, classes), 13_000)
    assert EventDataModule(train=path, event={"y": "label"}).preview()["y"].unique().numel() == classes
