"""The work of a join grows no faster than its data. It is counted, and never timed."""

import multiprocessing
import os
from collections import Counter

import awkward as ak
import fsspec
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph import EventDataModule, Join, Source
from jaggraph._files import drafts, mapped, store
from jaggraph._formats import key_index, open_dataset
from jaggraph._formats.parquet import ParquetReader


@pytest.fixture
def work(monkeypatch):
    """Counts sorts, checksums and listings of the index; and the openings and rows of tables of truth."""
    counts = Counter()

    def count_calls(owner, name, label):
        function = getattr(owner, name)

        def counted(*arguments):
            counts[label] += 1
            return function(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count_calls(key_index, "sorted_entries", "sorts")
    count_calls(mapped, "_checksum", "checksums")
    count_calls(drafts, "kept_files", "listings")
    describe, read = ParquetReader._describe, ParquetReader.read

    def counted_describe(self, wanted):
        counts["openings"] += self.name.endswith("truth.parquet")
        describe(self, wanted)

    def counted_read(self, *arguments):
        for batch in read(self, *arguments):
            counts["values"] += len(batch) * ("y" in batch.schema.names)
            yield batch

    monkeypatch.setattr(ParquetReader, "_describe", counted_describe)
    monkeypatch.setattr(ParquetReader, "read", counted_read)
    return counts


@pytest.fixture
def pairs(write):
    """A source of that many pairs of files, with row groups of ten events."""

    def pairs(count, rows, shuffled=True):
        ids = np.random.default_rng(0).permutation(rows) if shuffled else np.arange(rows)
        for file in range(count):
            events = {"id": np.arange(rows), "expected": np.arange(rows) + 1000 * file}
            write(f"events/{file}.parquet", events, row_group_size=10)
            write(f"truth/{file}.parquet", {"id": ids, "y": ids + 1000 * file}, row_group_size=50)
        return Source("events", join={"t": Join("truth", ["file()", "id"])})

    return pairs


@pytest.fixture
def joined(write):
    """A source of three events that joins `table`."""

    def joined(number, table, expected=(0, 10, 20), key="id", **more):
        events = write(f"events/{number}.parquet", {"id": [0, 1, 2], "expected": expected})
        return Source(events, join={"t": Join(table, key)}, **more)

    write("truth.parquet", {"id": [2, 1, 0], "other": [0, 1, 2], "y": [20, 10, 0]})
    return joined


def module(**splits):
    event = {"y": "t.y", "expected": "expected"}
    return EventDataModule(**splits, event=event, batch_size=40, shuffle_buffer=200, num_workers=0)


def check(batches):
    for batch in batches:
        assert batch["y"].tolist() == batch["expected"].tolist()


@pytest.mark.parametrize(("count", "rows"), [(4, 50), (4, 500), (40, 50)])
def test_each_pair_is_sorted_once_however_often_the_shuffle_returns_to_it(count, rows, pairs, work):
    data = module(train=pairs(count, rows))
    for _ in range(2):
        check(data.train_dataloader())
    assert work["sorts"] == count
    # Each epoch may decode eight rows in place for each that it uses, and a copy takes them all once more.
    assert work["values"] <= (2 * 8 + 1) * count * rows
    assert work["checksums"] <= 4 * count
    assert work["listings"] <= 2


def test_pairs_that_are_read_in_one_go_leave_nothing_on_disk(pairs):
    check(module(train=pairs(4, 10)).train_dataloader())
    assert not list(store.folder().glob("join-*"))


@pytest.mark.skipif(not hasattr(psutil.Process, "num_fds"), reason="counts file descriptors")
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("has_folder", [False, True])
@pytest.mark.filterwarnings("ignore:.*JAGGRAPH_CACHE")
def test_pairs_hold_no_files_open_beside_those_of_the_events(shuffled, has_folder, pairs, write, monkeypatch):
    if not has_folder:
        monkeypatch.setenv("JAGGRAPH_CACHE", write("a file", "text"))
    data = module(train=pairs(40, 40, shuffled))
    before = psutil.Process().num_fds()
    spare_files = 0 if has_folder else 1
    for batch in data.train_dataloader():
        check([batch])
        assert psutil.Process().num_fds() - before <= 32 + spare_files


def test_an_index_that_is_deleted_during_training_is_made_again(pairs):
    data = module(train=pairs(3, 50))
    check(data.train_dataloader())
    for path in store.folder().glob("join-*"):
        path.unlink()
    check(data.train_dataloader())


@pytest.mark.parametrize("count", [2, 20])
def test_sources_groups_and_splits_share_one_table(count, joined, work):
    sources = [joined(number, "truth.parquet") for number in range(3 * count)]
    groups = {"a": sources[:count], "b": sources[count : 2 * count]}
    data = module(train=groups, test=sources[2 * count :])
    check(data.train_dataloader())
    check(data.test_dataloader())
    assert (work["sorts"], work["values"], work["openings"]) == (1, 3, 2)


def test_sources_share_one_array_but_not_two(joined, work):
    tens = ak.Array({"id": [0, 1, 2], "y": [0, 10, 20]})
    ones = ak.Array({"id": [0, 1, 2], "y": [0, 1, 2]})
    check(module(test=[joined(0, tens), joined(1, tens), joined(2, ones, (0, 1, 2))]).test_dataloader())
    assert work["sorts"] == 2


def test_a_table_is_not_shared_under_another_key_or_other_csv_options(joined, write):
    by_other = joined(1, "truth.parquet", (20, 10, 0), key={"id": "other"})
    check(module(test=[joined(0, "truth.parquet"), by_other]).test_dataloader())

    table = write("t.csv", "id;y\n0;1,000\n1;2,000\n2;3,000\n")
    with_decimals = joined(0, table, (1, 2, 3), csv={"decimal_point": ","})
    with_thousands = joined(1, table, (1000, 2000, 3000), csv={"thousands": ","})
    check(module(test=[with_decimals, with_thousands]).test_dataloader())


def test_a_split_that_is_opened_later_gets_a_rewritten_table(joined, write):
    data = module(train=joined(0, "truth.parquet"), test=joined(1, "truth.parquet", (5, 6, 7)))
    check(data.train_dataloader())
    write("truth.parquet", {"id": [0, 1, 2], "other": [0, 1, 2], "y": [5, 6, 7]})
    check(data.test_dataloader())


def test_a_table_is_not_shared_between_two_urls_that_may_differ_in_credentials(joined, work, tmp_path):
    url = f"memory://{tmp_path.name}/truth.parquet"
    with fsspec.open(url, "wb") as file:
        pq.write_table(pa.table({"id": [0, 1, 2], "y": [0, 10, 20]}), file)
    check(module(test=[joined(0, url), joined(1, url), joined(2, f"simplecache::{url}")]).test_dataloader())
    assert work["sorts"] == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("paired", [False, True])
def test_workers_that_are_forked_anew_sort_and_copy_nothing_again(paired, pairs, joined, write, work):
    # A data module opens its files anew in a forked process, so this reads as a loader's worker does.
    if paired:
        sources = [pairs(3, 100)]
    else:
        second = write("truth_2.parquet", {"id": [0, 1, 2], "y": [0, 10, 20]})
        sources = [joined(0, "truth.parquet"), joined(1, second)]
    dataset = open_dataset("train", {None: sources}, ["t.y"])
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def epoch():
        work.clear()
        for number in range(len(dataset)):
            list(dataset.read(number, [("t.y",)], 10))
        results.put((work["sorts"], work["values"]))

    found = []
    for _ in range(2):
        worker = context.Process(target=epoch)
        worker.start()
        worker.join()
        assert worker.exitcode == 0
        found.append(results.get())
    assert found[0][0] == (3 if paired else 0)
    assert found[1] == (0, 0)
