from collections import Counter
from itertools import chain

import awkward as ak
import numpy as np
import pytest

from jaggraph import DataError, EventDataModule
from jaggraph._loader import schedule
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.reference import as_rank, entries, sized_module, write_sized


@pytest.fixture(scope="module")
def one_class_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    return [write_sized(folder / f"{n}.parquet", np.ones(100_000, int), label=n) for n in range(10)]


def distance(labels):
    """The mean total variation of the batches' class shares, over that of a perfect shuffle."""

    def mean(batches):
        return np.mean([np.abs(np.bincount(b, minlength=10) / len(b) - 0.1).sum() / 2 for b in batches])

    return mean(labels) / mean(np.random.default_rng(0).integers(10, size=(2000, 512)))


def test_ten_one_class_files_are_mixed_and_decoded_once(one_class_files, decoded):
    labels = [
        batch.y.numpy() for batch in sized_module(train=one_class_files, batch_size=512).train_dataloader()
    ]
    assert distance(labels) < 1.25
    assert 10**6 <= sum(decoded) < 1.01 * 10**6


@pytest.mark.parametrize("named", [True, False])
def test_a_hundred_files_are_mixed_by_their_groups_or_their_names(one_class_files, tmp_path, named):
    groups = {}
    for label, name in enumerate("abcdefghij"):
        groups[name] = [tmp_path / f"{name}_{copy:03}.parquet" for copy in range(10)]
        for path in groups[name]:
            path.write_bytes(open(one_class_files[label], "rb").read())  # noqa: SIM115
    data = sized_module(train=groups if named else tmp_path, batch_size=512, nodes=None, event={"y": "label"})
    assert distance([batch["y"].numpy() for batch in data.train_dataloader()]) < 1.25


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch", [20, 61, 130, 611, 799])
def test_a_resume_decodes_its_windows_and_one_row_group_per_lane(tmp_path, decoded, batch, workers):
    files = [write_sized(tmp_path / f"{n}.parquet", [1] * 20_000, 200) for n in range(4)]
    loader = sized_module(
        train=files, shuffle_buffer=2000, batch_size=100, num_workers=workers
    ).train_dataloader()
    loader.load_state_dict(loader.state_dict() | {"epoch": 3, "batch": batch})
    decoded.clear()
    next(iter(loader))
    windows = 3 if workers else 1  # workers read ahead
    assert 2000 <= sum(decoded) <= 2000 * windows + 200 * len(loader._schedule().lanes) * (1 + bool(workers))


def test_a_split_that_fits_the_buffer_is_decoded_once_for_all_epochs(tmp_path, decoded):
    data = sized_module(train=write_sized(tmp_path / "a.parquet", [2] * 500, 100), val=0.2)
    first = entries(chain(data.train_dataloader(), data.val_dataloader()))
    decoded.clear()
    second = entries(chain(data.train_dataloader(), data.val_dataloader()))
    assert not decoded
    assert first != second
    assert sorted(chain(*second)) == list(range(500))


def test_the_default_buffer_shrinks_for_large_events(tmp_path):
    path = write_sized(tmp_path / "a.parquet", [250_000] * 4)
    assert sized_module(train=path).train_dataloader().state_dict()["order"]["shuffle_buffer"] == 268


@pytest.fixture
def groups(tmp_path):
    return {
        "many": write_sized(tmp_path / "many.parquet", [2] * 900, 100),
        "few": write_sized(tmp_path / "few.parquet", [8] * 60, 25, 900, 1),
    }


@pytest.mark.parametrize("buffer", [0, 50, 10_000])
@pytest.mark.parametrize("cut", [None, "id % 3"])
def test_mix_sets_the_shares_and_a_group_that_runs_out_starts_a_new_pass(groups, buffer, cut):
    data = sized_module(
        train=groups, mix={"many": 3, "few": 1}, batch_size=20, epoch_size=400, shuffle_buffer=buffer, cut=cut
    )
    epochs = [entries(data.train_dataloader()) for _ in range(6)]
    assert [[len(batch) for batch in epoch] for epoch in epochs] == [[20] * 20] * 6
    stream = [event for epoch in epochs for batch in epoch for event in batch]
    for members, share in ((range(900), 0.75), (range(900, 960), 0.25)):
        members = [n for n in members if n % 3 or not cut]
        own = [event for event in stream if members[0] <= event <= members[-1]]
        assert len(own) / len(stream) == pytest.approx(share, abs=0.015)
        passes = [own[start : start + len(members)] for start in range(0, len(own), len(members))]
        assert all(sorted(each) == members for each in passes[:-1])
        assert len(set(passes[-1])) == len(passes[-1])
    assert (passes[0] != passes[1]) == bool(buffer)


@pytest.mark.parametrize("size", [{"batch_size": 10}, {"node_budget": 51}])
def test_shares_are_of_events_on_every_rank_and_under_a_budget(groups, size):
    arguments = {"train": groups, "mix": {"many": 1, "few": 1}, "epoch_size": 1500, "shuffle_buffer": 100}
    ranks = [entries(as_rank(sized_module(**arguments, **size), r, 3).train_dataloader()) for r in range(3)]
    counts = Counter(event for batches in ranks for batch in batches for event in batch)
    assert len({len(batches) for batches in ranks}) == 1
    assert counts.total() == pytest.approx(1500, rel=0.03)
    assert sum(n for event, n in counts.items() if event >= 900) == pytest.approx(750, rel=0.08)
    assert max(n for event, n in counts.items() if event < 900) == 1
    assert np.ptp([counts[event] for event in range(900, 960)]) <= 2


def test_a_stream_carries_on_across_epochs_without_decoding_again(groups, decoded):
    loader = sized_module(train=groups, epoch_size=96, batch_size=8, shuffle_buffer=40).train_dataloader()
    assert sorted(event for _ in range(10) for batch in entries(loader) for event in batch) == list(
        range(960)
    )
    assert sum(decoded) < 1.05 * 960


def test_a_share_of_zero_leaves_a_group_out_and_an_emptied_group_is_an_error(groups):
    data = sized_module(train=groups, mix={"many": 0, "few": 1}, batch_size=10)
    assert sorted(chain(*entries(data.train_dataloader()))) == list(range(900, 960))
    with pytest.raises(DataError, match='group "few" has no events'):
        sized_module(train=groups, mix={"many": 1, "few": 1}, cut="label == 0").setup("fit")


def test_groups_are_numbered_by_train_and_evaluated_apart_on_request(groups):
    val = dict(reversed(groups.items()))
    data = sized_module(train=groups, val=val, test=0.1, event={"y": "group()"}, separate_groups=True)
    found = {name: list(loader) for name, loader in data.val_dataloader().items()}
    assert list(chain(*entries(found["many"]))) == list(range(60, 960))
    assert {name: {*chain(*(b.y.tolist() for b in own))} for name, own in found.items()} == {
        "few": {1},
        "many": {0},
    }
    assert [sum(map(len, loader)) for loader in data.test_dataloader().values()] == [93, 6]
    with pytest.raises(DataError, match="named group that train has too"):
        sized_module(train=groups, val={"other": list(groups.values())}, event={"y": "group()"}).setup(
            "validate"
        )


@pytest.mark.parametrize("size", [{"batch_size": 128}, {"node_budget": 2600}])
def test_buckets_keep_the_passes_of_a_small_group_in_order(tmp_path, size):
    rng = np.random.default_rng(0)
    train = {
        "many": write_sized(tmp_path / "many.parquet", rng.integers(1, 40, 20_000)),
        "few": write_sized(tmp_path / "few.parquet", rng.integers(1, 40, 300)),
    }
    data = sized_module(train=train, mix={"many": 1, "few": 1}, pad={"bucket": True}, **size)
    batches = list(data.train_dataloader())
    rare = [[event - 20_000 for event in batch if event >= 20_000] for batch in entries(batches)]
    assert sum(len(set(batch)) for batch in rare) > 0.48 * sum(len(batch["entry"]) for batch in batches)
    assert max(max(Counter(batch).values()) for batch in rare) <= 2
    counts = np.cumsum([np.bincount(batch, minlength=300) for batch in rare], axis=0)
    assert np.ptp(counts, axis=1).max() == 1
    unsorted = 39 * sum(len(batch["entry"]) for batch in batches)
    assert sum(batch["mask"].numel() for batch in batches) < 0.85 * unsorted


@pytest.mark.parametrize("more", [{}, {"epoch_size": 3200}])
@pytest.mark.parametrize("count", [10, 20])
def test_every_rank_sees_every_file_and_other_events_in_the_next_epoch(tmp_path, count, more):
    files = [write_sized(tmp_path / f"{n:02}.parquet", [1] * (3200 // count), label=n) for n in range(count)]
    for rank in range(8):
        loader = as_rank(sized_module(train=files, batch_size=50, **more), rank, 8).train_dataloader()
        first, second = (set(chain(*entries(loader))) for _ in range(2))
        assert {event * count // 3200 for event in first} == set(range(count))
        assert not first & second


def test_the_default_buffer_gives_way_to_open_row_groups_but_a_chosen_one_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "BUFFER_EVENTS", 1000)
    events = ak.Array({"e": ak.unflatten(np.ones(32_000, "f4"), 8)})
    ak.to_parquet(events, tmp_path / "a.parquet", row_group_size=125)  # of 5,000 bytes, in 32 lanes

    def buffer(held, **more):
        monkeypatch.setattr(schedule, "_HELD_BYTES", held)
        loader = EventDataModule(train=tmp_path / "a.parquet", nodes={"x": ["e"]}, **more).train_dataloader()
        assert sorted(entry for batch in loader for entry in batch.entry.tolist()) == list(range(4000))
        return loader.state_dict()["order"]["shuffle_buffer"]

    assert buffer(420_000) == 1000
    assert buffer(380_000) == pytest.approx(750, abs=1)
    assert buffer(1) == 500
    assert buffer(1, shuffle_buffer=1000) == 1000


def test_a_group_that_the_cut_empties_has_no_batches(tmp_path):
    groups = {
        name: write_sized(tmp_path / f"{name}.parquet", [2] * 10, first=first)
        for name, first in (("low", 0), ("high", 50))
    }
    data = sized_module(train=groups, val=groups, cut="id >= 50", separate_groups=True)
    assert {name: len(list(loader)) for name, loader in data.val_dataloader().items()} == {
        "low": 0,
        "high": 1,
    }

    class Model(Recorder):
        def validation_step(self, batch, index, dataloader_idx):
            self.validated[-1] += batch.id.tolist()

    quiet_trainer(max_epochs=1).fit(model := Model(), data)
    assert model.validated[-1] == list(range(50, 60))


@pytest.mark.parametrize("nothing", [0, 0.0, "0", "0.0"])
def test_a_fraction_of_zero_holds_out_nothing(tmp_path, nothing):
    data = sized_module(train=write_sized(tmp_path / "a.parquet", [2] * 10), val=nothing, test=nothing)
    quiet_trainer(max_epochs=1).fit(model := Recorder(), data)
    assert sorted(model.trained[0][2]) == list(range(10)) and not any(model.validated)
