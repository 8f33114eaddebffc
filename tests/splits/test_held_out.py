"""Which rows a fraction holds out, and which files two splits may share."""

import os
from itertools import product

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph import DataError, EventDataModule
from tests.formats.formats import write_as
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.reference import sized_module, write_sized


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, first, count=400, row_group_size=None):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return write_sized(path, [2] * count, row_group_size, first)


def ids(data, split):
    return {number for batch in getattr(data, f"{split}_dataloader")() for number in batch["id"].tolist()}


def trained(**settings):
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(Recorder(), data := sized_module(**settings))
    trainer.save_checkpoint("last.ckpt")
    return data


def test_the_rows_of_a_fraction_never_change():
    data = sized_module(train=write("data/a.parquet", 0, 10_000), val=0.1, test=0.1)
    assert sorted(ids(data, "val"))[:8] == [3, 5, 11, 16, 18, 19, 22, 34]
    assert sorted(ids(data, "test"))[:10] == [4, 7, 13, 14, 26, 27, 29, 30, 33, 48]
    data = sized_module(train=write("data/a.parquet", 0, 70), val=0.1)
    assert sorted(ids(data, "val")) == [32, 36, 44, 59, 62]
    assert ids(sized_module(train=ak.from_parquet("data/a.parquet")[:10], val=0.3), "val") == {0, 1, 9}


@pytest.mark.parametrize("train", ["data", "data/*/*.parquet", "data/**", {"a": "data"}])
def test_held_out_rows_stay_when_files_are_added_or_the_other_fraction_changes(train):
    write("data/m/part.parquet", 0), write("data/z/part.parquet", 400, row_group_size=70)
    before = {
        name: ids(sized_module(train=train, val=0.1, test=0.2), name) for name in ("train", "val", "test")
    }
    assert sorted(number for each in before.values() for number in each) == list(range(800))
    write("data/a/part.parquet", 1000, 333)
    for val in (None, 0.1, 0.3):
        assert {n for n in ids(sized_module(train=train, val=val, test=0.2), "test") if n < 800} == before[
            "test"
        ]
    assert {n for n in ids(sized_module(train=train, val=0.1), "val") if n < 800} == before["val"]


def test_rows_stay_when_a_folder_moves_another_has_the_same_names_or_a_file_grows():
    before = ids(sized_module(train=write("one/a.parquet", 0), val=0.2), "val")
    write("two/a.parquet", 0, 500, 30), write("other/a.parquet", 1000)
    assert {n for n in ids(sized_module(train=["other", "two"], val=0.2), "val") if n < 400} == before


@pytest.mark.parametrize("named", ["folder", "list", "folders"])
def test_many_files_of_one_row_and_one_name_are_split(named):
    files = [write(f"data/{number}/event.parquet", number, 1) for number in range(100)]
    train = {"folder": "data", "list": files, "folders": [os.path.dirname(each) for each in files]}[named]
    assert 15 <= len(ids(sized_module(train=train, val=0.3), "val")) <= 45


@pytest.mark.parametrize("period", [2, 5, 10, 144])
@pytest.mark.parametrize("fraction", [0.4, 0.25, 0.1])
def test_labels_that_cycle_each_get_their_share(period, fraction):
    events = ak.Array({"id": np.arange(1200 * period)})
    data = EventDataModule(train=events, val=fraction, test=fraction, event={"id": "id"}, batch_size=10**6)
    for split in ("val", "test"):
        counts = np.bincount(data.preview(split)["id"] % period)
        assert np.abs(counts - 1200 * fraction).max() < 4.5 * (1200 * fraction * (1 - fraction)) ** 0.5


def test_a_checkpoint_keeps_its_rows_when_files_are_renamed_or_added():
    write("data/b.parquet", 0), write("data/c.parquet", 400)
    before = ids(trained(train="data", val=0.1, test=0.2), "test")
    os.rename("data/c.parquet", "data/0.parquet")
    write("data/a.parquet", 1000)
    assert {n for n in ids(EventDataModule.load_from_checkpoint("last.ckpt"), "test") if n < 800} == before


def test_a_fraction_with_rows_that_the_model_was_trained_on_is_refused():
    write("data/a.parquet", 0)
    before = ids(trained(train="data", val=0.2), "val")
    assert ids(EventDataModule.load_from_checkpoint("last.ckpt", val=0.1), "val") < before
    assert ids(
        EventDataModule.load_from_checkpoint("last.ckpt", train=write("new/b.parquet", 900), val=0.5), "val"
    )
    with pytest.raises(DataError, match=r"val=0.3 has rows of \S*a.parquet .* Use val=0.2 or less"):
        quiet_trainer().validate(Recorder(), sized_module(train="data", val=0.3), "last.ckpt")
    with pytest.raises(DataError, match="give test files of its own"):
        EventDataModule.load_from_checkpoint("last.ckpt", test=0.1).test_dataloader()


def test_a_fraction_that_holds_out_nothing_says_so():
    with pytest.raises(DataError, match=r"val=0.001 holds out 0 of the 100 rows .* Raise the fraction"):
        sized_module(train=write("data/a.parquet", 0, 100), val=0.001).setup("fit")
    with pytest.raises(DataError, match="holds out 0"):
        quiet_trainer(max_steps=1).fit(model := Recorder(), sized_module(train="data", val=0.001))
    assert not model.trained


@pytest.mark.parametrize("text", ["0.2", ".2", " 0.20", "2e-1"])
def test_a_fraction_may_be_text(text):
    path = write("data/a.parquet", 0)
    assert ids(sized_module(train=path, val=text), "val") == ids(sized_module(train=path, val=0.2), "val")


def test_a_folder_that_is_named_like_a_fraction_is_a_folder():
    write("0.2/a.parquet", 0, 5)
    assert len(ids(sized_module(val="0.2"), "val")) == 5


@pytest.mark.parametrize(
    ("sources", "stage"),
    [
        ({"train": "data", "val": "data/val/*.parquet"}, "fit"),
        ({"train": "data", "val": 0.1, "test": "data/val"}, "fit"),
        ({"train": "data", "test": "linked"}, "test"),
        ({"train": "data", "val": "data/val", "cut": {"train": "id > 3", "val": "id>3"}}, "fit"),
        ({"train": {"a": "data/a.parquet"}, "val": {"b": "data"}, "cut": "id > 3"}, "validate"),
        ({"val": "data", "test": ["data/a.parquet", "absent"]}, "validate"),
    ],
)
def test_splits_that_share_some_files_are_refused(sources, stage):
    write("data/a.parquet", 0), write("data/val/b.parquet", 400)
    os.symlink("data/val", "linked")
    with pytest.raises(DataError, match=r"share 1 of their files, such as \S*[ab].parquet"):
        sized_module(**sources).setup(stage)


@pytest.mark.parametrize(
    "more",
    [
        {"val": "data/**/*.parquet"},
        {"val": "data/val", "cut": {"train": "id < 400"}},
        {"predict": "data/val"},
        {"test": "on/another/machine"},
    ],
)
def test_the_same_files_a_cut_of_its_own_and_predict_may_overlap(more):
    write("data/a.parquet", 0), write("data/val/b.parquet", 400)
    assert ids(sized_module(train="data", **more), "train") >= {*range(400)}


def test_a_virtual_file_that_draws_on_another_split_is_refused():
    h5py = pytest.importorskip("h5py")
    layout = h5py.VirtualLayout((8,), "i8")
    for number, name in enumerate(["a.h5", "b.h5"]):
        with h5py.File(name, "w") as file:
            file["id"] = np.arange(4)
        layout[4 * number : 4 * number + 4] = h5py.VirtualSource(name, "id", (4,))
    with h5py.File("all.h5", "w") as file:
        file.create_virtual_dataset("id", layout)
    for train, val in (("all.h5", "b.h5"), ("b.h5", "all.h5")):
        with pytest.raises(DataError, match="share 1 of their files"):
            EventDataModule(train=train, val=val, event={"id": "id"}).setup("fit")
    EventDataModule(train="all.h5", val="all.h5", event={"id": "id"}).setup("fit")


def test_a_small_file_gives_a_fraction_its_share():
    for rows in range(5, 64, 3):
        data = sized_module(train=write(f"data/{rows}.parquet", 0, rows), val=0.2, test=0.3)
        assert abs(len(ids(data, "val")) - 0.2 * rows) < 1 and abs(len(ids(data, "test")) - 0.3 * rows) < 1


@pytest.mark.parametrize("rows", [50, 400])
@pytest.mark.parametrize("change", ["rewritten", "renamed too", "grown"])
def test_a_checkpoint_keeps_the_rows_of_files_that_were_written_again(rows, change):
    write("data/a.parquet", 0, rows), write("data/b.parquet", 1000, rows + 1)
    before = ids(trained(train="data", test=0.2), "test")
    os.remove("data/a.parquet")
    write(
        "data/z.parquet" if change == "renamed too" else "data/a.parquet",
        0,
        rows + 30 * (change == "grown"),
        7,
    )
    assert ids(EventDataModule.load_from_checkpoint("last.ckpt"), "test") - {*range(rows, 1000)} == before


def test_a_larger_fraction_is_refused_for_the_same_events_and_not_for_others():
    array = ak.from_parquet(write("data/a.parquet", 0))
    for train, again, other in (
        ("data", lambda: write("data/a.parquet", 0, 400, 7), write("new/b.parquet", 900)),
        (array, lambda: array, ak.from_parquet("new/b.parquet")),
    ):
        trained(train=train, test=0.1)
        assert ids(EventDataModule.load_from_checkpoint("last.ckpt", train=other, test=0.3), "test")
        with pytest.raises(DataError, match=r"Use test=0\.1 or less"):
            EventDataModule.load_from_checkpoint("last.ckpt", train=again(), test=0.3).test_dataloader()


@pytest.mark.parametrize(
    "change", ["grown from a few rows", "grown", "renamed and rewritten", "both", "other events"]
)
def test_a_larger_fraction_is_refused_for_the_same_events_however_their_file_has_changed(tmp_path, change):
    def write(name, rows, first=0, **options):
        for old in tmp_path.glob("*.parquet"):
            old.unlink()
        pq.write_table(pa.table({"e": np.arange(first, first + rows) / 7}), tmp_path / name, **options)

    def module(test, state=None):
        data = EventDataModule(train=tmp_path, test=test, event={"e": "e"})
        data.load_state_dict(state) if state else None
        return data

    def trained(data):
        list(data.train_dataloader())
        return data.state_dict()

    write("a.parquet", 10 if "few" in change else 400)
    state = trained(module(0.1))
    rows = 400 if change == "renamed and rewritten" else 430
    name = "b.parquet" if change in ("renamed and rewritten", "both") else "a.parquet"
    write(name, rows, first=1000 * (change == "other events"), row_group_size=7)
    if change == "other events":
        assert sum(len(batch["e"]) for batch in module(0.3, state).test_dataloader()) > 100
        state = trained(module(0.3, state))
        write("a.parquet", 400)  # and the later checkpoint still knows the first file
    with pytest.raises(DataError, match=r"test=0\.3 has rows of .* trained on"):
        module(0.3, state).test_dataloader()


@pytest.mark.parametrize("rows", [20, 300, 10_000])
def test_the_same_rows_are_held_out_however_the_source_is_spelled(rows):
    qcd, top = write("data/qcd/events.parquet", 0, rows), write("data/top/events.parquet", rows, rows)
    before = ids(sized_module(train="data", test=0.1), "test")
    groups = {"top": "data/top", "qcd": "data/qcd"}
    for train in (["data/qcd", "data/top"], [top, qcd], groups, "data/*/*.parquet", "d*", {"files": "."}):
        assert ids(sized_module(train=train, test=0.1), "test") == before, train
    assert ids(sized_module(train="data/top", test=0.1), "test") == {n for n in before if n >= rows}


@pytest.mark.parametrize("kind", ["parquet", "ttree", "hdf5", "csv"])
def test_small_files_of_one_name_hold_out_other_rows_each(kind):
    folders = [f"run{number}" for number in range(60)]
    for number, folder in enumerate(folders):
        values = {"id": np.arange(70) + 70 * number}
        if kind == "csv":
            os.mkdir(folder)
            np.savetxt(f"{folder}/events.csv", values["id"], "%d", header="id", comments="")
        else:
            write_as(kind, f"{folder}/events", values)
    held = ids(EventDataModule(train=folders, val=0.02, event={"id": "id"}), "val")
    assert 55 < len(held) < 115 and len({number % 70 for number in held}) > 30


SHUFFLED = np.random.default_rng(0).permutation(400)
MOVES = {
    "loses its first row": SHUFFLED[1:],
    "loses a row": np.delete(SHUFFLED, 200),
    "loses a row and gains one": np.append(np.delete(SHUFFLED, 200), 900),
    "is sorted": np.arange(400),
    "is sorted after its first rows": np.append(SHUFFLED[:40], np.sort(SHUFFLED[40:])),
    "has two rows swapped": SHUFFLED[np.r_[:100, 101, 100, 102:400]],
    "gets rows in front": np.append(np.arange(900, 930), SHUFFLED),
    "gets rows inside": np.insert(SHUFFLED, 200, np.arange(900, 930)),
}


def write_rows(path, numbers, scale=1.0):
    os.makedirs("data", exist_ok=True)
    e = ak.unflatten(scale * numbers.repeat(2), 2)
    ak.to_parquet(ak.Array({"id": numbers, "label": 0 * numbers, "e": e}), path, row_group_size=150)


@pytest.mark.parametrize(("move", "name"), product(MOVES, ["a", "renamed"]))
def test_a_file_whose_rows_have_moved_is_named(move, name):
    write_rows("data/a.parquet", SHUFFLED), write_rows("data/b.parquet", np.arange(400, 500))
    trained(train="data", test=0.1)
    os.remove("data/a.parquet")
    write_rows(f"data/{name}.parquet", MOVES[move])
    with pytest.raises(DataError, match=rf"rows of \S*{name}.parquet are not where they were"):
        EventDataModule.load_from_checkpoint("last.ckpt").test_dataloader()


def test_files_that_were_merged_or_trained_on_after_a_move_hold_out_nothing():
    write_rows("data/a.parquet", SHUFFLED), write_rows("data/b.parquet", np.arange(400, 500))
    trained(train="data", test=0.1)
    os.remove("data/b.parquet")
    write_rows("data/a.parquet", np.append(SHUFFLED, np.arange(400, 500)))
    data = EventDataModule.load_from_checkpoint("last.ckpt")
    with pytest.raises(DataError, match=r"a\.parquet are not where they were"):
        data.test_dataloader()
    list(data.train_dataloader())
    later = sized_module(train="data", test=0.1)
    later.load_state_dict(data.state_dict())
    with pytest.raises(DataError, match=r"has rows of \S*a\.parquet"):
        later.test_dataloader()


def test_a_file_with_new_values_for_the_same_rows_keeps_them():
    write_rows("data/a.parquet", SHUFFLED)
    before = ids(trained(train="data", test=0.1), "test")
    write_rows("data/a.parquet", SHUFFLED, scale=1.05)
    assert ids(EventDataModule.load_from_checkpoint("last.ckpt"), "test") == before


def test_a_run_that_held_out_nothing_gives_no_fraction_of_a_changed_file():
    write_rows("data/a.parquet", SHUFFLED)
    trained(train="data")
    write_rows("data/a.parquet", MOVES["gets rows in front"])
    with pytest.raises(DataError, match=r"a\.parquet"):
        EventDataModule.load_from_checkpoint("last.ckpt", test=0.1).test_dataloader()


@pytest.mark.parametrize(
    ("sources", "cut", "shared"),
    [
        ({"train": "data", "val": "data/val"}, {"train": "id % 7 != 0"}, 343),
        ({"train": "data", "val": "data/val"}, {"val": "id > 700"}, 99),
        ({"train": "data", "test": "data/val"}, {"train": "id < 401"}, 1),
        ({"train": "data", "val": "data"}, {"train": "id % 5 != 0", "val": "id % 5 == 1"}, 160),
        ({"val": "data", "test": "data"}, {"val": "id % 5 == 0", "test": "id % 2 == 0"}, 80),
        ({"train": "data", "val": 0.5, "test": "data/val"}, {"train": "id < 400", "test": "id > 0"}, r"\d+"),
    ],
)
@pytest.mark.parametrize("use", ["setup", "loader", "events"])
def test_cuts_that_do_not_part_shared_files_are_refused(sources, cut, shared, use):
    write("data/a.parquet", 0), write("data/val/b.parquet", 400, row_group_size=90)
    data, split = sized_module(**sources, cut=cut), list(sources)[-1]
    uses = {
        "setup": data.setup,
        "loader": lambda: ids(data, split),
        "events": lambda: list(data.events(split)),
    }
    with pytest.raises(DataError, match=rf"share {shared} event.* row \d+ of \S*[ab]\.parquet"):
        uses[use]()


def test_folds_of_an_array_or_of_exploded_items_are_compared_too():
    events = ak.Array({"id": np.arange(50), "e": ak.unflatten(np.arange(100), 2)})

    def set_up(train, val, **more):
        cut = {"train": train, "val": val}
        EventDataModule(train=events, val=events, event={"id": "id"}, cut=cut, **more).setup()

    set_up("id % 5 != 0", "id % 5 == 0")
    set_up("e % 2 == 0", "e % 2 == 1", explode="e")
    with pytest.raises(DataError, match="share 10 event"):
        set_up("id % 5 != 0", "id % 5 == 1")
    with pytest.raises(DataError, match="share 17 event"):
        set_up("e % 2 == 0", "e % 3 == 0", explode="e")
