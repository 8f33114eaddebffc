from pathlib import Path

import awkward as ak
import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
import uproot

from jaggraph._apps.main import main
from jaggraph._files import formats
from jaggraph._formats import derived
from tests.formats.formats import BY_ROOT

both_formats = pytest.mark.parametrize("kind", ["mktree", "mkrntuple"])


def write_root(path, kind, **trees):
    """Each tree is a list of dicts of columns, which become its baskets or clusters."""
    with uproot.recreate(Path(path)) as file:
        for name, pieces in trees.items():
            tree = getattr(file, kind)(name, pieces[0])
            for piece in pieces[1:]:
                tree.extend(piece)


@both_formats
@pytest.mark.parametrize("seed", range(3))
def test_a_tree_keeps_its_values_however_it_is_cut(kind, seed, convert, monkeypatch):
    monkeypatch.setattr(derived, "CHUNK_BYTES", 200)
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 4, 30)
    columns = {
        "id": np.arange(30, dtype=np.uint64) + np.uint64(2**63),
        "pt": ak.unflatten(rng.random(counts.sum()), counts),
        "box": rng.random((30, 2, 2)),
        "name": ak.Array([f"e{i}" for i in range(30)]),
    }
    cuts = [0, *np.sort(rng.choice(np.arange(1, 30), 3, replace=False)), 30]
    write_root(
        "a.root", kind, t=[{k: v[cuts[i] : cuts[i + 1]] for k, v in columns.items()} for i in range(4)]
    )
    result = convert("a.root", "--row-group-size", 7, "--columns", *columns)
    assert result == {"a.parquet": ak.Array(columns).to_list()}


@both_formats
def test_an_empty_tree_gives_a_file_with_its_schema(kind, convert):
    write_root("a.root", kind, t=[{"pt": ak.Array([[1.0]])[:0]}])
    write_root("b.root", kind, t=[{"pt": ak.Array([[1.0]])}])
    assert convert("a.root", "b.root")["a.parquet"] == []
    assert pq.read_schema("out/a.parquet") == pq.read_schema("out/b.parquet")


@both_formats
def test_a_tree_of_hits_can_be_grouped(kind, convert):
    write_root(
        "a.root", kind, hits=[{"id": np.array(ids), "t": np.array(ids) * 2} for ids in ([1, 2], [2, 3])]
    )
    assert [event["t"] for event in convert("a.root", "--group-by", "id")["a.parquet"]] == [[2], [4, 4], [6]]


def test_one_of_several_trees_must_be_chosen(convert, refused):
    write_root("a.root", "mktree", **{"jets": [{"x": np.array([1])}], "dir/muons": [{"x": np.array([2])}]})
    assert "several trees: jets, dir/muons" in refused("a.root")
    assert 'Did you mean "jets"' in refused("a.root", "--tree", "jet")
    assert convert("a.root", "--tree", "dir/muons") == {"a.parquet": [{"x": 2}]}


def test_the_latest_cycle_of_events_is_the_default_and_the_others_are_named(convert):
    with uproot.recreate("a.root") as file:
        for number, name in enumerate(["Runs", "Events", "Events"]):
            file.mktree(name, {"x": np.array([number])})
    assert convert("a.root") == {"a.parquet": [{"x": 2}]}
    assert "not Runs" in convert.notes


def test_a_file_with_no_tree_or_cut_short_is_named(refused):
    write_root("a.root", "mktree")
    assert "a.root has no TTree or RNTuple" in refused("a.root")
    write_root("a.root", "mktree", t=[{"x": np.random.default_rng(0).random(10_000)}])
    Path("a.root").write_bytes(Path("a.root").read_bytes()[:-5000])
    assert "a.root is cut short" in refused("a.root")


def test_a_branch_that_uproot_cannot_read_is_named(convert, refused, monkeypatch):
    write_root("a.root", "mktree", t=[{"x": np.array([1]), "odd": np.array([2])}])
    identify = uproot.interpretation.identify
    known = identify.interpretation_of

    def interpretation_of(branch, *arguments):
        if branch.name == "odd":
            raise identify.UnknownInterpretation("no streamer", "a.root", "odd")
        return known(branch, *arguments)

    monkeypatch.setattr(identify, "interpretation_of", interpretation_of)
    assert 'the column "odd" of' in refused("a.root", "--columns", "x", "odd")
    assert convert("a.root") == {"a.parquet": [{"x": 1}]}
    assert 'left out the column "odd"' in convert.notes


def test_an_unsupported_object_is_left_out_but_a_damaged_one_stops_the_run(convert, refused, monkeypatch):
    write_root("a.root", "mktree", t=[{"x": np.array([1]), "odd": ak.Array(["a"])}])

    def fail(method, error):
        def failing(branch, *arguments, **options):
            if branch.name == "odd":
                raise error
            return sound(branch, *arguments, **options)

        sound = getattr(uproot.TBranch, method)
        monkeypatch.setattr(uproot.TBranch, method, failing)

    fail("array", uproot.interpretation.objects.CannotBeAwkward("TList"))
    assert convert("a.root") == {"a.parquet": [{"x": 1}]}
    assert 'left out the column "odd"' in convert.notes
    fail("basket", ValueError("bad basket"))
    assert 'in the branch "odd"' in refused("a.root", "--overwrite")


@both_formats
def test_a_path_may_be_a_url_or_hold_a_colon(kind, convert, tmp_path):
    write_root("a.root", kind, t=[{"x": np.array([1])}])
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/b.root", Path("a.root").read_bytes())
    Path("a.root").rename("a.root:1.root")
    assert list(convert("a.root:1.root", f"memory://{tmp_path.name}/b.root").values()) == [[{"x": 1}]] * 2


def test_a_field_that_parquet_cannot_hold_is_named(convert):
    write_root("a.root", "mkrntuple", t=[{"x": np.array([1, 2]), "either": ak.Array([1, "a"])}])
    assert convert("a.root") == {"a.parquet": [{"x": 1}, {"x": 2}]}
    assert 'left out the column "either"' in convert.notes


def test_the_missing_extra_is_named(refused, monkeypatch):
    write_root("a.root", "mktree", t=[{"x": np.array([1])}])
    monkeypatch.setattr(formats, "find_spec", lambda name: None)
    assert '"root" extra' in refused("a.root")


def test_nanoaod_equals_its_published_parquet(real):
    assert main(["convert", str(real / "physics/nano_dy.root"), "-o", "out"]) == 0
    ours, theirs = pq.read_table("out/nano_dy.parquet"), pq.read_table(real / "physics/nano_dy.parquet")
    assert ours.column_names == theirs.column_names
    assert repr(ours.to_pydict()) == repr(theirs.to_pydict())


def test_a_nanoaod_rntuple_equals_the_published_parquet(real, convert):
    events = convert(real / "physics/nano_dy_rntuple.root", "--columns", "event", "Muon_p*")
    columns = list(events["nano_dy_rntuple.parquet"][0])
    assert {"event", "Muon_pt", "Muon_phi"} <= set(columns)
    expected = pq.read_table(real / "physics/nano_dy.parquet", columns=columns).to_pylist()
    assert events["nano_dy_rntuple.parquet"] == expected


def test_a_source_may_name_its_tree(convert):
    write_root("a.root", "mktree", jets=[{"x": np.array([1])}], muons=[{"x": np.array([2])}])
    assert convert("a.root:muons") == {"a.parquet": [{"x": 2}]}


def test_physlite_is_converted_without_the_branch_that_uproot_cannot_read(real, capsys):
    path, name = real / "physics/physlite.root", "AnalysisJetsAuxDyn.NumTrkPt500"
    assert main(["convert", str(path), "-o", "out"]) == 0
    assert 'left out the column "EventInfoAux."' in capsys.readouterr().err
    with uproot.open(path) as file:
        expected = file["CollectionTree"][name].array().to_list()
    assert len(expected) == 100
    assert pq.ParquetFile("out/physlite.parquet").read()[name].to_pylist() == expected


def test_odd_branches_are_left_out_and_named(convert):
    events = convert(BY_ROOT / "odd_branches.root")["odd_branches.parquet"]
    assert [event["Particle.fPdgCode"] for event in events] == [[], [11], [11, 12]]
    for name in ("Twice", "arrays", "Particle.fBits"):
        assert f'left out the column "{name}"' in convert.notes
