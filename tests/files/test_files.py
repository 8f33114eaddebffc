import json
import os
import re
import shutil
import sys
from itertools import product

import awkward as ak
import duckdb
import fsspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot

from jaggraph import DataError, EventDataModule
from jaggraph._files.finding import find_files
from jaggraph._formats.opening import open_dataset
from tests.formats.formats import write_as
from tests.formats.reference import events, nodes, write


@pytest.fixture
def numbered(tmp_path):
    """Writes one event to each relative path: its number among them."""

    def numbered(*names):
        return [write(tmp_path / name, {"n": [number]}) for number, name in enumerate(names)]

    return numbered


def test_folders_and_globs_are_sorted_by_path_and_lists_are_not(tmp_path, numbered, monkeypatch):
    paths = numbered("d/a.parquet", "d/b/x.parquet", "d/b/y/z.PARQUET", "d/c.pq", "d/part-0", "e[1].parquet")
    monkeypatch.chdir(tmp_path)
    for source, wanted in (
        ("d", [0, 1, 2, 3, 4]),
        ("d/", [0, 1, 2, 3, 4]),
        (f"file://{tmp_path}/d/b", [1, 2]),
        ("d/*", [0, 1, 2, 3, 4]),
        ("d/**", [0, 1, 2, 3, 4]),
        ("d/*.p*q*", [0, 3]),
        ("*/?/*.parquet", [1]),
        ("**/[ax].parquet", [0, 1]),
        ("e[1].parquet", [5]),
        ([paths[3], "d/b", paths[0]], [3, 1, 2, 0]),
    ):
        assert events(source, "n") == wanted, source


@pytest.mark.parametrize("source", ["d", "d/*", "d/**/*.parquet"])
@pytest.mark.parametrize("remote", [False, True])
def test_what_spark_leaves_beside_the_data_is_ignored(tmp_path, numbered, source, remote):
    numbered("d/part-0.snappy.parquet", "d/_temporary/0/part-0.parquet", "d/_common_metadata", "d/_metadata")
    for name in ("_SUCCESS", "._SUCCESS.crc", "part-0.snappy.parquet.crc", "README.md", "_committed_7"):
        (tmp_path / "d" / name).write_bytes(b"crc\0" * ("crc" in name))
    if remote:
        fsspec.filesystem("memory").put(str(tmp_path / "d"), f"{tmp_path}/d", recursive=True)
    assert events(f"{'memory://' * remote}{tmp_path}/{source}", "n") == [0]


def test_hidden_names_are_read_when_spelled_out(tmp_path, numbered):
    numbered(".cache/_a.parquet", ".cache/b.parquet", ".cache/_temporary/_a.parquet")
    assert events(tmp_path / ".cache", "n") == [0, 1]
    assert events(tmp_path / ".c*/_*.parquet", "n") == [0]
    assert events(f"{in_memory(tmp_path)}/.c*/_*.parquet", "n") == [0]


def in_memory(folder):
    fsspec.filesystem("memory").put(str(folder), str(folder), recursive=True)
    return f"memory://{folder}"


@pytest.fixture(params=[str, in_memory], ids=["local", "remote"])
def located(request):
    """Gives the source for a folder that has been written."""
    return request.param


def suggested(error):
    return re.findall(r'"([^"]+)"', str(error.value))[1:]


@pytest.mark.parametrize("source", ["", "/*", "/**", "/**/*.parquet"])
def test_data_whose_name_starts_with_an_underscore_is_read(tmp_path, numbered, located, source):
    numbered("_b.parquet", "a.parquet", "x/_c.parquet", "_temporary/a.parquet", ".git/a.parquet")
    (tmp_path / "._a.parquet").write_bytes(b"\0\5\x16\7 Mac OS X")
    for name in (".DS_Store", "LICENSE", "plot.png", "meta.json", "SHA256SUMS"):
        (tmp_path / name).write_text("notes")
    assert events(located(tmp_path) + source, "n") == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "source"),
    [(".b.parquet", ""), (".b.parquet.Xy12Ab", ""), *product(["a.parquet.bak", "a.parquet~"], ["", "/*"])],
)
def test_what_may_be_a_draft_or_a_backup_is_an_error(tmp_path, numbered, located, name, source):
    numbered("a.parquet", name)
    folder = located(tmp_path)
    with pytest.raises(DataError, match=f"{name} .* copy"):
        events(folder + source, "n")
    assert events(f"{folder}/[!.]*.parquet", "n") == [0]
    assert events([f"{folder}/a.parquet", f"{folder}/{name}"], "n") == [0, 1]


@pytest.mark.parametrize("source", ["/*", "/*.parquet", "/**/*.parquet"])
def test_a_wildcard_does_not_match_a_leading_dot(tmp_path, numbered, located, source):
    numbered("a.parquet", ".a.parquet", ".b.parquet.Xy12Ab")
    assert events(located(tmp_path) + source, "n") == [0]


@pytest.mark.parametrize("source", ["", "/*", "/**"])
def test_files_of_no_format_that_we_read_are_passed_over(tmp_path, numbered, located, source):
    numbered("a.parquet", "x/b.parquet")
    np.save(tmp_path / "stats.npy", np.ones(3))
    np.savez(tmp_path / "_b.npz", np.ones(3))
    names = ["scaler.pkl", "model.pt", "job.o123", "job.e123", "slurm-7.out", "files.txt", "b.jsonl", "core"]
    for name in [*names, "a.parquet:Zone.Identifier", "x/run.sbatch", "x/code.tar.gz"]:
        (tmp_path / name).write_text("[ZoneTransfer]\n")
    assert events(located(tmp_path) + source, "n") == [0, 1]


@pytest.mark.parametrize("table", ["truth.csv", "truth.parquet"])
@pytest.mark.parametrize("source", ["", "/*"])
def test_a_table_that_the_source_joins_holds_no_events(tmp_path, numbered, source, table):
    numbered("a.parquet", "b.parquet")
    truth = pl.DataFrame({"n": [1, 0], "y": [7, 5]})
    (truth.write_csv if table.endswith("csv") else truth.write_parquet)(tmp_path / table)
    join = {"truth": {"files": tmp_path / table, "key": "n"}}
    assert events({"files": f"{tmp_path}{source}", "join": join}, "truth.y") == [5, 7]


@pytest.mark.parametrize("name", ["b.parquet.gz", "b.csv.zip", "x/part-1"])
def test_a_file_that_may_hold_events_is_never_skipped(tmp_path, numbered, located, name):
    numbered("x/part-0" if "part" in name else "x/a.parquet")
    (tmp_path / name).write_text("n\n1\n")
    with pytest.raises(DataError, match=f"{name} may hold events") as error:
        events(located(tmp_path), "n")
    assert events(suggested(error) or f"{tmp_path}/x/part-0", "n") == [0]


@pytest.mark.parametrize("kind", ["feather", "stream", "ttree", "hdf5"])
def test_data_with_no_suffix_is_read(tmp_path, kind):
    write_as(kind, tmp_path / "a", {"n": np.array([0])})
    write_as(kind, tmp_path / "b", {"n": np.array([1])}).rename(tmp_path / "b")
    assert events(tmp_path, "n") == [0, 1]


def test_the_cache_may_lie_in_the_folder(tmp_path, numbered, monkeypatch):
    numbered("a.parquet")
    monkeypatch.setenv("JAGGRAPH_CACHE", str(tmp_path / "index"))
    for _ in range(2):
        assert events(tmp_path, "n", cut="n < 1", cache=str(tmp_path / "cache")) == [0]


@pytest.mark.parametrize("source", ["", "/", "/*", "/**", "/d*", "/d/*", "/d/a.*"])
def test_two_formats_are_an_error_with_a_glob_for_each(tmp_path, located, source):
    for number, kind in enumerate(["parquet", "ttree"]):
        write_as(kind, tmp_path / "d/a", {"n": np.array([number])})
    with pytest.raises(DataError, match=r"Parquet files .* and ROOT files") as error:
        events(located(tmp_path) + source, "n")
    assert [events(glob, "n") for glob in suggested(error)] == [[0], [1]]


def test_a_dataset_dict_is_an_error_that_lists_its_splits(tmp_path, located):
    datasets = pytest.importorskip("datasets")
    splits = {name: datasets.Dataset.from_dict({"n": [n]}) for n, name in enumerate(["train", "test"])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    shutil.copy(next(tmp_path.glob("saved/test/*.arrow")), tmp_path / "saved/train/cache-7f.arrow")
    folder = located(tmp_path)
    for source in ("", "/saved", "/s*", "/saved/*", "/saved/t*", "/**/*.arrow", "/saved/*/data-*"):
        with pytest.raises(DataError, match="DatasetDict with the splits train, test"):
            events(folder + source, "n")
    for source in ("/saved/train", "/*/train", "/saved/train/*", "/saved/train/*.arrow"):
        assert events(folder + source, "n") == [0]
    assert events([f"{folder}/saved/train", f"{folder}/saved/test"], "n") == [0, 1]


def test_a_tree_may_follow_any_source(tmp_path, located):
    (tmp_path / "t=1:30").mkdir()
    for number, name in enumerate(["a.root", "b.root.1"]):
        with uproot.recreate(tmp_path / "t=1:30" / name) as file:
            file.mktree("Events", {"n": np.array([9])})
            file.mktree("x/Other", {"n": np.array([number])})
    folder = located(tmp_path)
    for source in ("", "/", "/t=1:30", "/*", "/*/*.root*", "/**/[ab]*"):
        assert events(f"{folder}{source}:x/Other", "n") == [0, 1], source
    assert events(f"{folder}/t=1:30", "n") == [9, 9]


@pytest.mark.parametrize("source", ["d", "d/*/*.parquet", "d/**/*.parquet"])
def test_links_are_followed_and_a_broken_one_is_named(tmp_path, numbered, source):
    numbered("d/a/0.parquet", "elsewhere/1.parquet", "blob")
    (tmp_path / "d/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/2.parquet").symlink_to(tmp_path / "blob")
    assert events(tmp_path / source, "n") == [0, 1, 2]
    shutil.rmtree(tmp_path / "elsewhere")
    with pytest.raises(DataError, match="d/b"):
        events(tmp_path / source, "n")


def test_a_link_to_its_own_folder_is_an_error(tmp_path, numbered):
    numbered("d/a.parquet")
    (tmp_path / "d/loop").symlink_to(tmp_path / "d")
    with pytest.raises(DataError, match="loop links to a folder that holds it"):
        events(tmp_path / "d", "n")


@pytest.mark.parametrize("source", ["d", "d/*/*.parquet"])
def test_a_folder_that_may_not_be_listed_is_never_skipped(tmp_path, numbered, monkeypatch, source):
    numbered("d/a/0.parquet", "d/locked/1.parquet")

    def guarded(function):
        def listing(path):
            if str(path).rstrip("/").endswith("/locked"):
                raise PermissionError(13, "Permission denied", path)
            return function(path)

        return listing

    # Permissions would not stop root.
    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    with pytest.raises(DataError, match=r"Permission denied.*locked"):
        find_files([str(tmp_path / source)], "train")


@pytest.mark.parametrize(
    ("table", "log"),
    [("Delta Lake", "_delta_log/0.checkpoint.parquet"), ("Iceberg", "metadata/00001-7f.metadata.json")],
)
def test_a_table_with_a_transaction_log_is_not_read_as_a_folder(tmp_path, numbered, table, log):
    numbered("t/part-0.parquet", f"t/{log}")
    for folder in (tmp_path, tmp_path / "t"):
        with pytest.raises(DataError, match=f"{table} table"):
            events(folder, "n")
    assert events(tmp_path / "t/*.parquet", "n") == [0]


LOGS = {
    "Delta Lake": ("_delta_log/00000000000000000001.json", {"remove": {"path": "part-0.parquet"}}),
    "Iceberg": ("metadata/v2.metadata.json", {"snapshots": [{"summary": {"operation": "overwrite"}}]}),
    "Hudi": (".hoodie/20240101.replacecommit", {}),
}


@pytest.mark.parametrize("table", LOGS)
@pytest.mark.parametrize("folder", ["", "year=2024/", "data/"])
def test_a_glob_gives_no_rows_that_a_log_has_removed(tmp_path, numbered, located, table, folder):
    numbered(f"t/{folder}part-0.parquet", f"t/{folder}part-1.parquet")
    name, content = LOGS[table]
    (tmp_path / "t" / name).parent.mkdir()
    (tmp_path / "t" / name).write_text(json.dumps(content))
    if table == "Delta Lake":
        (tmp_path / "t/_delta_log/00000000000000000000.json").write_text('{"add": {}}')
    root = located(tmp_path)
    for source in (f"t/{folder}*.parquet", "t/**/*.parquet", "*/**/part-*"):
        with pytest.raises(DataError, match=f"{table} table"):
            events(f"{root}/{source}", "n")
    assert events([f"{root}/t/{folder}part-1.parquet"], "n") == [1]


HIVE_WRITERS = {
    "pyarrow": lambda table, path, keys: pq.write_to_dataset(table, path, keys),
    "polars": lambda table, path, keys: pl.from_arrow(table).write_parquet(path, partition_by=keys),
    "duckdb": lambda table, path, keys: duckdb.from_arrow(table).write_parquet(str(path), partition_by=keys),
}


@pytest.mark.parametrize("writer", HIVE_WRITERS)
def test_hive_folders_become_typed_columns(tmp_path, writer):
    keys = {"year": [-1, 2024, None], "kind": ["a/b c", "é=%", "7"], "z": [0.5, 2**-20, 3.0]}
    keys |= {"ok": [True, False, True]}
    HIVE_WRITERS[writer](pa.table({"n": [0, 1, 2], **keys}), tmp_path / "d", list(keys))
    found = events(
        tmp_path / "d", ["n", "year", 'code(kind, ["a/b c", "é=%", "7"])', "z", "ok"], missing="keep"
    )
    assert sorted(found) == [[0, -1, 0, 0.5, 1], [1, 2024, 1, 2**-20, 0], [2, None, 2, 3, 1]]
    assert events(tmp_path / "d", "year", cut="year > 0") == [2024]


def test_a_stored_column_comes_before_a_folder_of_its_name(tmp_path, numbered):
    numbered("n=7/a.parquet")
    assert events(tmp_path, "n") == [0]


@pytest.mark.parametrize("source", ["absent.parquet", "absent/*.parquet", "empty"])
def test_a_source_that_matches_nothing_is_an_error_even_beside_others(tmp_path, numbered, source):
    (tmp_path / "empty").mkdir()
    with pytest.raises(DataError, match=f'no data file matches ".*{source[:5]}'):
        events([*numbered("a.parquet"), tmp_path / source], "n")


def test_the_error_names_the_kinds_of_file_that_were_looked_for(tmp_path):
    with pytest.raises(
        DataError, match=r"no data file matches .* Parquet, ROOT, Arrow, HDF5, XYZ or CSV file"
    ):
        find_files([str(tmp_path)], "SOURCE")


def test_a_file_named_twice_is_an_error(tmp_path, numbered):
    with pytest.raises(DataError, match="named twice"):
        events([tmp_path, *numbered("a.parquet")], "n")


def test_a_file_in_two_groups_is_an_error_unless_they_may_overlap(tmp_path, numbered):
    groups = {"bg": [f"{tmp_path}/*.parquet"], "sig": [str(numbered("qcd.parquet", "top.parquet")[1])]}
    with pytest.raises(DataError, match=r"train: .*top.parquet is named twice"):
        EventDataModule(train=groups, event={"y": "group()"}).setup("fit")
    assert open_dataset("val", groups, overlap=True).group.tolist() == [0, 0, 1]


def test_the_caller_names_an_array_in_errors():
    dataset = open_dataset("test", {None: [ak.Array({"a": [1]})]}, array_name="events")
    with pytest.raises(DataError, match=r'no column "b" in events\.'):
        dataset.common(("b",))


def test_a_folder_gives_its_one_format(tmp_path):
    for number, kind in enumerate(["ttree", "rntuple"]):
        write_as(kind, tmp_path / str(number), {"n": np.array([number])})
    (tmp_path / "1.root").rename(tmp_path / "1.root.1")
    (tmp_path / "notes.txt").write_text("root files")
    assert events(tmp_path, "n") == [0, 1]
    write_as("hdf5", tmp_path / "2", {"n": np.array([2])})
    with pytest.raises(DataError, match=r"ROOT files \(.*0.root\) and HDF5 files \(.*2.h5\)"):
        events(tmp_path, "n")
    assert events([tmp_path / "*.h5", tmp_path / "*.root"], "n") == [2, 0]


@pytest.mark.parametrize(("kind", "module", "extra"), [("ttree", "uproot", "root"), ("hdf5", "h5py", "hdf5")])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, kind, module, extra):
    path = write_as(kind, tmp_path / "a", {"n": np.array([0])})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DataError, match=f'{path.name} needs the "{extra}" extra'):
        events(path, "n")


def test_encrypted_columns_under_a_plain_footer_are_refused_and_the_others_read(real):
    path = real / "format/encrypted_plain_footer.parquet"
    assert events(path, "boolean_field") == pq.read_table(path, columns=["boolean_field"])[0].to_pylist()
    with pytest.raises(DataError, match='is encrypted in its column "float_field"'):
        events(path, "float_field")
    with pytest.raises(DataError, match="is encrypted"):
        open_dataset("FILES", {None: [str(path)]})
    with pytest.raises(DataError, match="is encrypted"):
        next(open_dataset("test", {None: [str(path)]}, []).read(0, [("double_field",)], 1))


DAMAGE = {
    "is cut short": lambda data: data[:-30],
    "is cut short: it has no": lambda data: b"",
    "is not a Parquet file": lambda data: b"n\n1\n2\n3\n4\n5\n6\n",
    "is encrypted": lambda data: data.replace(b"PAR1", b"PARE"),
    "cannot be read": lambda data: data[:-200] + b"\xff" * 192 + data[-8:],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_one_bad_file_among_many_is_named_before_training(tmp_path, numbered, cause):
    bad = numbered(*(f"{n:02}.parquet" for n in range(20)))[13]
    bad.write_bytes(DAMAGE[cause](bad.read_bytes()))
    with pytest.raises(DataError, match=f"13.parquet {cause}"):
        EventDataModule(train=tmp_path, event={"n": "n"}).setup("fit")


def test_a_column_missing_from_one_file_names_that_file(tmp_path):
    for odd in (0, 2):
        for number in range(3):
            write(tmp_path / f"{number}.parquet", {"a": [number]} | ({} if number == odd else {"b": [0]}))
        assert events(tmp_path, "a") == [0, 1, 2]
        with pytest.raises(DataError, match=rf'"b" is missing from .*{odd}\.parquet'):
            events(tmp_path, "b")


@pytest.mark.parametrize("large", [2**60 + 1, -(2**53) - 1, 2**64 - 1])
def test_an_integer_is_not_rounded_to_fit_another_files_floats(tmp_path, large):
    kind = pa.uint64() if large > 0 else pa.int64()
    write(tmp_path / "b.parquet", {"id": [0.5], "ids": [[0.5]]})
    for value in (2**60, large):
        ids = pa.array([[1, 2], [3, value]], pa.list_(kind))
        write(tmp_path / "a.parquet", {"id": pa.array([1, value], kind), "ids": ids})
        for expression in ("float64(id)", "float64(max(ids))"):
            if value == large:
                with pytest.raises(DataError, match=rf"row 1 of .*a.parquet: .* the integer {large}"):
                    events(tmp_path, expression)
            else:
                assert events(tmp_path, expression)[1:] == [value, 0.5]


def test_a_folders_integer_is_not_rounded_to_fit_another_folders_float(tmp_path, numbered):
    numbered("id=0.5/a.parquet", f"id={10**17 + 1}/a.parquet")
    assert events(tmp_path, f'id == "{10**17 + 1}"') == [False, True]


def test_files_and_row_groups_with_no_rows_add_no_events(tmp_path):
    table = pa.table({"a": [[n] for n in range(9)]})
    with pq.ParquetWriter(tmp_path / "1.parquet", table.schema) as writer:
        for start, rows in ((0, 5), (5, 0), (5, 2), (7, 2)):
            writer.write_table(table.slice(start, rows))
    write(tmp_path / "0.parquet", {"a": pa.array([], pa.string())})
    write(tmp_path / "2.parquet", {})
    assert nodes(tmp_path, "a") == table["a"].to_pylist()


@pytest.mark.parametrize("element", [True, False], ids=["list.element", "list.item"])
def test_only_the_leaves_named_are_read(tmp_path, element):
    columns = {"a": [[{"b": 1.5, "c": 2.5}]], "d": [3.5]}
    path = write(tmp_path / "a.parquet", columns, use_compliant_nested_type=element, use_dictionary=False)
    data, group = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(0)
    for chunk in (group.column(1), group.column(2)):
        start, size = chunk.data_page_offset, chunk.total_compressed_size
        data[start : start + size] = b"\xff" * size
    path.write_bytes(data)
    assert nodes(path, "a.b") == [[1.5]]
    with pytest.raises(DataError, match=r"a\.parquet cannot be read"):
        nodes(path, "a.c")
    with pytest.raises(DataError, match=r'no column "a\.bb" in .*Did you mean "a\.b"'):
        nodes(path, "a.bb")


def test_a_page_that_fails_its_checksum_is_an_error(tmp_path):
    path = write(tmp_path / "a.parquet", {"s": ["right"]}, write_page_checksum=True, compression="none")
    path.write_bytes(path.read_bytes().replace(b"right", b"wrong", 1))
    with pytest.raises(DataError, match="checksum"):
        events(path, 's == "right"')


def test_a_file_rewritten_after_opening_is_an_error(numbered):
    (path,) = numbered("a.parquet")
    loader = EventDataModule(predict=path, event={"n": "n"}, num_workers=0).predict_dataloader()
    assert len(loader) == 1
    write(path, {"n": [5, 6]})
    with pytest.raises(DataError, match="has changed"):
        list(loader)
    assert events(path, "n") == [5, 6]


def test_many_files_need_few_open_at_once(tmp_path, numbered):
    resource = pytest.importorskip("resource")
    numbered(*(f"{n:03}.parquet" for n in range(500)))
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, before[1]))
    try:
        loader = EventDataModule(train=tmp_path, event={"n": "n"}, batch_size=50).train_dataloader()
        assert sorted(n for batch in loader for n in batch["n"].tolist()) == list(range(500))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("name", ["b.csv", "_b.csv"])
def test_a_csv_file_is_data_too(tmp_path, numbered, located, name):
    (tmp_path / name).write_text("n\n1\n")
    assert events(located(tmp_path), "n") == [1]
    numbered("a.parquet")
    with pytest.raises(DataError, match="Name one format"):
        events(located(tmp_path), "n")
