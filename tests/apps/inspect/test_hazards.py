import re
import shlex

import numpy as np
import pyarrow.parquet as pq
import pytest

from jaggraph._apps.main import main


def follow(message, capsys):
    """Runs the command that a warning ends with."""
    assert main(shlex.split(message.partition("run: jaggraph ")[2])) == 0
    capsys.readouterr()


def test_ordinary_files_give_no_warning(inspect, write, hits, rng):
    assert inspect.warnings(write(hits | {"label": rng.integers(0, 2, 200)})) == {}


def test_truncation_loss_is_counted(inspect, write, lists):
    path = write({"a": lists([40] * 9 + [640])})
    assert 'truncate 10% of the events in "a" and drop 51.2% of' in inspect.warnings(path)["truncation"]
    assert "truncate 100% of" in inspect.warnings(path, "--limit", 39)["truncation"]
    assert inspect.warnings(path, "--limit", 640) == {}


@pytest.mark.parametrize("key", ["event_id", "event no", "eventNumber", "track_uid"])
def test_a_hit_table_gets_a_flag_that_works(inspect, write, rng, sizes, key):
    keys = np.repeat(rng.permutation(200), sizes)
    columns = {"run": np.arange(len(keys)) // 300, "sensor_id": rng.integers(0, 9, len(keys)), key: keys}
    path = write(columns | {"t": rng.normal(size=len(keys))}, "my hits.parquet")
    assert "--group-by" in inspect.refusal(path, "--config")
    flag = re.search(r"add (--group-by .*) here", inspect.warnings(path)["hit_table"])[1]
    report = inspect.json(path, *shlex.split(flag))
    assert (report["events"], report["warnings"]) == (200, [])


def test_scattered_hits_are_grouped_as_they_are(inspect, write, rng):
    path = write({"event": rng.integers(0, 20, 400), "t": rng.normal(size=400)})
    assert "events, add --group-by event here" in inspect.warnings(path)["hit_table"]
    assert inspect.json(path, "--group-by", "event")["events"] == 20


def test_a_flat_table_of_events_is_no_hit_table(inspect, write, rng):
    rows = np.arange(400)
    columns = {
        "run_id": rows // 50,
        "event_id": rows,
        "label": rows // 200,
        "shop_id": rng.integers(0, 9, 400),
    }
    assert inspect.warnings(write(columns)) == {}


def test_real_hits_are_recognised(inspect, real):
    assert "--group-by event_no " in inspect.warnings(real / "hits/total")["hit_table"]
    assert "hit_table" not in inspect.warnings(real / "hits/mc_truth")


@pytest.mark.parametrize("one_hot", [False, True])
def test_a_huge_row_group_sorted_by_class_is_found_beyond_the_sample(inspect, write, lists, capsys, one_hot):
    label = np.arange(30_000) // 10_000
    labels = {f"label_{n}": label == n for n in range(3)} if one_hot else {"label": label}
    path = write({"a": lists([1] * 30_000), **labels}, "sorted.parquet")
    options = ["--sample", 100, *["--label", "label_*"] * one_hot]
    assert inspect.json(path, *options)["label"]["classes"] == [0, 1, 2]
    message = inspect.warnings(path, *options)["sorted_row_group"]
    assert "sorted.parquet has a row group of 30,000 events" in message
    follow(message, capsys)
    assert pq.read_metadata("events/sorted.parquet").num_row_groups > 3
    assert inspect.warnings("events") == {}


def test_huge_row_groups_that_are_shuffled_or_of_one_class_are_fine(inspect, write, rng):
    write({"label": rng.integers(0, 2, 30_000)}, "d/mixed.parquet")
    write({"label": np.ones(30_000, int)}, "d/pure.parquet")
    assert inspect.warnings("d") == {}
    assert list(inspect.warnings("d/pure.parquet")) == ["one_class"]


def test_missing_values_and_empty_files_are_named(inspect, write):
    write({"a": [1.0, None], "b": [np.nan, 1.0], "c": [1.0, 2.0]}, "d/0.parquet")
    write({"a": np.zeros(0)}, "d/1.parquet")
    warnings = inspect.warnings("d")
    assert "2 columns: a, b." in warnings["missing"]
    assert warnings["empty_file"].endswith("1.parquet has no events.")
