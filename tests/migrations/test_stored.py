"""States and checkpoints as earlier releases stored them."""

import json
import os
import shutil
from collections import Counter

import awkward as ak
import pytest
import torch

from jaggraph import DataError, EventDataModule
from tests.migrations.record import GROUPS, LOADERS, STORED, TRAINED, Model, ids, loaders, module, trainer
from tests.reference import write_sized

RELEASES = {
    release: json.loads((STORED / f"{release}.json").read_text()) for release in ("0.1", "0.2", "0.3")
}
STATES = [(release, name) for release, record in RELEASES.items() for name in record if name != "checkpoint"]
each_release = pytest.mark.parametrize("release", RELEASES)
# These chose held-out rows by their number among the rows of all files.
each_numbering_release = pytest.mark.parametrize("release", ["0.1", "0.2"])


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def assert_as_released(data, release):
    for split in ("val", "test"):
        batches = list(getattr(data, f"{split}_dataloader")())
        for name, values in RELEASES[release]["checkpoint"][split].items():
            found = torch.cat([batch[name] for batch in batches]).flatten().tolist()
            assert found[: None if name == "id" else len(values)] == pytest.approx(values)


@pytest.mark.parametrize(("release", "name"), STATES)
def test_a_loader_finishes_its_epoch_with_the_events_that_the_release_had_left(release, name):
    saved, settings = RELEASES[release][name], LOADERS[name.split(",")[0]]
    rest = [ids(loader) for loader in loaders(settings, 2, saved["state"])]
    assert Counter(rest[0] + rest[1]) == Counter(saved["rest"][0] + saved["rest"][1])
    assert "twice" in name or rest == saved["rest"]


@pytest.mark.parametrize(("release", "name"), STATES)
def test_other_ranks_finish_it_too_and_can_be_resumed_in_turn(release, name):
    saved, settings, seen = RELEASES[release][name], LOADERS[name.split(",")[0]], Counter()
    for loader in loaders(settings, 3, saved["state"]):
        seen.update(ids([next(iter(loader))]))
    seen.update(ids(loaders(settings, 1, loader.state_dict())[0]))
    left = Counter(saved["rest"][0] + saved["rest"][1])
    if name.startswith(("mix", "epoch size")):
        assert not seen - left and (left - seen).total() < 5
    else:
        assert not left - seen and max((seen + Counter(saved["trained"])).values()) == 1


@each_release
def test_a_stream_finishes_its_pass_in_the_later_epochs(release):
    saved = RELEASES[release]["epoch size"]
    resumed = loaders(LOADERS["epoch size"], 2, saved["state"])
    seen = saved["trained"] + [number for _ in range(2) for loader in resumed for number in ids(loader)]
    assert sorted(Counter(Counter(seen).values()).items()) == [(1, 160), (2, 20)]


@each_release
def test_a_checkpoint_keeps_its_statistics_and_held_out_rows_through_later_ones(release):
    assert_as_released(EventDataModule.load_from_checkpoint(f"{release}.ckpt"), release)
    saved, model, fitting = RELEASES[release]["checkpoint"], Model(), trainer(max_epochs=2)
    fitting.fit(model, module(**TRAINED), ckpt_path=f"{release}.ckpt")
    train = sorted({*range(180)} - {*saved["val"]["id"], *saved["test"]["id"]})
    assert sorted(saved["trained"] + model.trained[: -len(train)]) == train
    assert sorted(model.trained[-len(train) :]) == train
    fitting.save_checkpoint("later.ckpt")
    assert_as_released(EventDataModule.load_from_checkpoint("later.ckpt"), release)


@each_release
def test_the_groups_keep_their_numbers_and_rows_in_another_order(release):
    data = EventDataModule.load_from_checkpoint(f"{release}.ckpt", train=dict(reversed(GROUPS.items())))
    batches = list(data.val_dataloader())
    assert sorted(ids(batches)) == sorted(RELEASES[release]["checkpoint"]["val"]["id"])
    assert all(torch.equal(batch.y == 0, (batch.id >= 70) & (batch.id < 100)) for batch in batches)


@each_numbering_release
def test_held_out_rows_stay_when_files_are_added_and_are_refused_when_they_cannot_be_found(release):
    write_sized("events/d.parquet", [1] * 100, first=1000)
    train = GROUPS | {"common": "events/[acd].parquet"}
    found = ids(EventDataModule.load_from_checkpoint(f"{release}.ckpt", train=train).test_dataloader())
    assert [number for number in found if number < 1000] == RELEASES[release]["checkpoint"]["test"]["id"]
    assert max(found) >= 1000
    write_sized("events/a.parquet", [1] * 75)
    with pytest.raises(DataError, match="the rows that it held out cannot be found"):
        EventDataModule.load_from_checkpoint(f"{release}.ckpt").test_dataloader()


@each_release
def test_the_weights_follow_other_files_and_the_scaling_does_not(release):
    train = {"rare": write_sized("r.parquet", [1] * 10), "common": write_sized("c.parquet", [1] * 30)}
    data = EventDataModule.load_from_checkpoint(f"{release}.ckpt", train=train, val=train, test=None)
    scale = torch.load(f"{release}.ckpt")["EventDataModule"]["statistics"]["standardize.nodes"]
    batch = data.preview("val", entries=[0, 10])
    assert batch.weight.tolist() == pytest.approx([2, 2 / 3])
    assert batch.x.flatten().tolist() == pytest.approx([-scale["mean"][0] / scale["std"][0]] * 2)


def test_a_later_version_is_refused():
    with pytest.raises(DataError, match="format version 5"):
        module().load_state_dict({"version": 5})


@each_numbering_release
def test_rows_that_cannot_be_found_are_refused_however_the_files_are_named_and_after_more_training(release):
    for train in ("events/c.parquet", [os.path.abspath(f"events/{name}.parquet") for name in "ca"]):
        data = EventDataModule.load_from_checkpoint(f"{release}.ckpt", train={"common": train}, val=None)
        (fitting := trainer(max_steps=1)).fit(Model(), data)
        fitting.save_checkpoint("later.ckpt")
        for each in (data, EventDataModule.load_from_checkpoint("later.ckpt")):
            with pytest.raises(DataError, match="cannot be found"):
                each.test_dataloader()
    other = {"common": write_sized("other.parquet", [1] * 100, first=1000)}
    assert ids(EventDataModule.load_from_checkpoint(f"{release}.ckpt", train=other).test_dataloader())


def test_an_array_that_has_grown_keeps_its_held_out_rows():
    checkpoint = torch.load("0.2.ckpt")
    checkpoint["datamodule_hyper_parameters"] |= {"train": [], "reweight": None, "event": {"id": "id"}}
    torch.save(checkpoint, "array.ckpt")
    # The recorded run had these rows in this order, and its fractions went by their numbers alone.
    events = ak.from_parquet([f"events/{name}.parquet" for name in "bacb"])
    found = ids(EventDataModule.load_from_checkpoint("array.ckpt", train=events).test_dataloader())
    expected = RELEASES["0.2"]["checkpoint"]["test"]["id"]
    assert found[: len(expected)] == expected


def test_a_secret_in_an_old_checkpoint_is_not_passed_on():
    checkpoint = torch.load("0.2.ckpt")
    checkpoint["datamodule_hyper_parameters"]["train"] = {"rare": ["nostore://SECRET@host/a.parquet"]}
    torch.save(checkpoint, "secret.ckpt")
    data = EventDataModule.load_from_checkpoint("secret.ckpt")
    saved = repr([data.state_dict(), data.hparams])
    assert "nostore://host" in saved and "SECRET" not in saved
