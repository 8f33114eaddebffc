from itertools import count
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest

from jaggraph._apps.convert import command
from jaggraph._apps.main import main
from jaggraph._errors import DataError
from jaggraph._formats.opening import open_dataset


@pytest.mark.parametrize(
    ("inputs", "sources", "outputs"),
    [
        (["a/x.1.pq", "b/y.parquet"], ["a", "b/y.parquet"], ["x.1.parquet", "y.parquet"]),
        (["a/x.parquet", "b/x.parquet"], ["a", "b"], ["a/x.parquet", "b/x.parquet"]),
        (["in/train/x.parquet", "in/val/y.parquet"], ["in"], ["train/x.parquet", "val/y.parquet"]),
        (["_a/x.parquet", "b/x.parquet"], ["_a", "b"], ["a/x.parquet", "b/x.parquet"]),
        (["in/part.0", "in/part.1"], ["in"], ["part.0.parquet", "part.1.parquet"]),
    ],
)
def test_each_input_gets_a_visible_file_of_its_own(inputs, sources, outputs, write, convert):
    for number, name in enumerate(inputs):
        write(name, {"n": [number]})
    assert convert(*sources) == {name: [{"n": number}] for number, name in enumerate(outputs)}


def test_inputs_that_would_share_an_output_are_refused(write, refused):
    write("in/x.parquet", {"n": [1]})
    assert "named twice" in refused("in", "in/x.parquet")
    write("in/x.pq", {"n": [2]})
    assert "would both be written" in refused("in")


def test_an_existing_file_is_replaced_only_when_told(write, convert, refused):
    write("in/a.parquet", {"n": [1]})
    write("in/b.parquet", {"n": [2]})
    write("out/b.parquet", {"n": [0]})
    write("out/c.parquet", {"n": [0]})
    assert "--overwrite" in refused("in")
    assert [rows[0]["n"] for rows in convert("in", "--overwrite").values()] == [1, 2, 0]


def test_an_input_or_a_joined_table_is_never_replaced(write, refused):
    write("in/a.parquet", {"id": [1]})
    write("truth/a.parquet", {"id": [1], "y": [1]})
    Path("link").symlink_to("in")
    for output in ("in", "link", "truth"):
        assert "would replace the input" in refused("in", "--join", "truth:id", "--overwrite", output=output)


def test_bad_arguments_are_explained(write, refused):
    write("a.parquet", {"n": [1]})
    assert "local folder" in refused("a.parquet", output="memory://out")
    assert "not a folder" in refused("a.parquet", output="a.parquet")
    assert "at least 1" in refused("a.parquet", "--row-group-size", 0)
    assert "for ROOT files" in refused("a.parquet", "--tree", "t")
    assert "name of a column" in refused("a.parquet", "--group-by", "")
    assert "nowhere" in refused("nowhere")


def test_nothing_is_visible_before_the_end_and_ctrl_c_leaves_the_old_files(write, monkeypatch):
    for name in ("in/a", "in/b", "out/a"):
        write(f"{name}.parquet", {"n": [name]})
    old, write_events, seen = Path("out/a.parquet").read_bytes(), command.write_events, []

    def interrupted(*arguments):
        rows = write_events(*arguments)
        seen.append(sorted(path.name for path in Path("out").rglob("[!.]*")))
        if len(seen) == 2:
            raise KeyboardInterrupt
        return rows

    monkeypatch.setattr(command, "write_events", interrupted)
    assert main(["convert", "in", "-o", "out", "--overwrite"]) == 130
    assert seen == [["a.parquet"]] * 2
    assert [path.read_bytes() for path in Path("out").iterdir()] == [old]


@pytest.mark.parametrize("old", ["", "ab", "abc"])
def test_a_kill_at_any_rename_leaves_the_old_files_the_new_ones_or_an_error(old, write, convert, monkeypatch):
    for name in "abc":
        write(f"in/{name}.parquet", {"n": [1]})
    for name in old:
        write(f"out/{name}.parquet", {"n": [0]})
    replace, seen = Path.replace, []

    def rows(source):
        try:
            dataset = open_dataset("train", {None: [source]})
        except DataError:
            return None
        return [next(dataset.read(n, [("n",)], 1))["n"][0].as_py() for n in range(len(dataset))]

    def watched(path, target):
        replace(path, target)
        seen.append((rows("out"), rows("out/[bc].parquet")))

    monkeypatch.setattr(Path, "replace", watched)
    convert("in", "--overwrite")
    assert seen[-1] == ([1, 1, 1], [1, 1])
    for whole, part in seen[:-1]:
        assert whole is None
        assert part in (None, [0] * len(old[1:]), [1, 1])


@pytest.mark.parametrize("stop", range(6))
def test_ctrl_c_among_the_renames_finishes_them(stop, write, monkeypatch):
    for name in "abc":
        write(f"in/{name}.parquet", {"n": [1]})
    replace, calls = Path.replace, count()

    def interrupted(path, target):
        replace(path, target)
        if next(calls) == stop:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    assert main(["convert", "in", "-o", "out"]) == 130
    assert pq.read_table("out")["n"].to_pylist() == [1, 1, 1]


def test_a_file_that_appears_meanwhile_is_kept(write, monkeypatch):
    write("a.parquet", {"n": [1]})
    write_events = command.write_events
    monkeypatch.setattr(
        command, "write_events", lambda *a: (Path("out/a.parquet").write_text("x"), write_events(*a))
    )
    assert main(["convert", "a.parquet", "-o", "out"]) == 1
    assert Path("out/a.parquet").read_text() == "x"


def test_a_source_may_be_a_url(write, convert, tmp_path):
    write("a.parquet", {"id": [1, 1], "t": [1, 2]})
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a.parquet", Path("a.parquet").read_bytes())
    assert convert(f"memory://{tmp_path.name}", "--group-by", "id") == {"a.parquet": [{"id": 1, "t": [1, 2]}]}


def test_the_progress_bar_counts_every_row(write, convert):
    write("a.parquet", {"id": range(123)})
    convert("a.parquet")
    assert "Converting: 100%" in convert.notes and "123/123" in convert.notes


@pytest.mark.parametrize("moved", ["in/a2.parquet", "in/deeper/a.parquet", "elsewhere.parquet"])
@pytest.mark.parametrize("first", ["a.parquet", "sub/a.parquet"])
def test_overwriting_never_leaves_files_of_an_earlier_run(first, moved, write, convert, refused):
    write(f"in/{first}", {"n": [1]})
    write("in/b.parquet", {"n": [2]})
    convert("in")
    Path("in", first).unlink()
    write(moved, {"n": [1]})
    assert f"out/{first} is from an earlier run" in refused("in", "--overwrite")
    Path("out", first).unlink()
    assert len(convert("in", "--overwrite")) == len(list(Path("in").rglob("*.parquet")))


def test_files_can_be_added_to_a_folder_one_at_a_time(write, convert):
    for name in "ab":
        write(f"{name}.parquet", {"n": [1]})
        written = convert(f"{name}.parquet")
    assert list(written) == ["a.parquet", "b.parquet"]
