from types import SimpleNamespace

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot

from jaggraph import DataError, EventDataModule
from jaggraph._dataset import row_groups
from jaggraph._dataset.reader import open_file
from jaggraph._files.finding import find_files
from jaggraph._formats import ttree
from tests.formats.formats import BY_ROOT, sized, write_as
from tests.formats.reference import events, nodes


def reader_of(source, wanted=None):
    return open_file(find_files([str(source)], "source")[0], wanted)


def write_trees(path, **trees):
    with uproot.recreate(path) as file:
        for name, values in trees.items():
            file.mktree(name, {"x": np.array(values)})
    return path


def test_a_source_names_its_tree_unless_there_is_one_or_events(tmp_path):
    path = write_trees(tmp_path / "a.root", **{"jets": [1], "dir/muons": [2]})
    with pytest.raises(DataError, match=r'several trees: jets, dir/muons. Name one, as in ".*a.root:jets"'):
        events(path, "x")
    with pytest.raises(DataError, match='Did you mean "jets"'):
        events(f"{path}:jet", "x")
    assert events([f"{path}:dir/muons", f"{tmp_path}/*.root:jets"], "x") == [2, 1]
    assert events(write_trees(tmp_path / "b.root", Runs=[3], Events=[4]), "x") == [4]
    assert events(write_trees(tmp_path / "b.root:1.root", only=[5]), "x") == [5]
    with pytest.raises(DataError, match="has no TTree or RNTuple"):
        events(write_trees(tmp_path / "c.root"), "x")


def test_a_tree_is_named_twice_with_and_without_its_name(tmp_path):
    path = write_trees(tmp_path / "a.root", Events=[1])
    with pytest.raises(DataError, match="named twice"):
        events([path, f"{path}:Events"], "x")


def test_row_groups_follow_the_largest_branch_if_baskets_do_not_line_up(monkeypatch):
    monkeypatch.setattr(row_groups, "GROUP_ROWS", 10)

    def edges(small, large):
        branches = [
            SimpleNamespace(entry_offsets=offsets, embedded_baskets=[], member={"fTotBytes": size}.get)
            for offsets, size in ((small, 100), (large, 900))
        ]
        return ttree._tree_edges(branches, 60).tolist()

    assert edges([0, 24, 48, 60], [0, 4, 12, 24, 30, 48, 60]) == [0, 24, 48, 60]
    assert edges([0, 25, 60], [0, 4, 12, 24, 30, 48, 60]) == [0, 12, 24, 48, 60]


def test_a_row_group_may_begin_and_end_inside_baskets(tmp_path, monkeypatch):
    monkeypatch.setattr(ttree, "_tree_edges", lambda branches, total: np.array([0, 4, 5, 33, total]))
    monkeypatch.setattr(row_groups, "READ_BYTES", 1)
    path = write_as("ttree", tmp_path / "a", sized(np.arange(60) % 4), 7)
    assert nodes(path, "e + id") == [[2 * n] * (n % 4) for n in range(60)]


def test_only_the_named_fields_of_a_record_are_read(tmp_path):
    jets = ak.Array([[{"pt": 1.5, "tracks": [1, 2], "p": {"x": 3, "y": 4}}], []])
    path = write_as("rntuple", tmp_path / "a", {"jets": jets, "pair": ak.Array([(1, 2.5), (3, 4.5)])})
    assert nodes(path, "jets.pt + jets.p.y") == [[5.5], []]
    assert events(path, 'col("pair.1")') == [2.5, 4.5]
    reader = reader_of(path)
    (batch,) = reader.read(0, reader.schema.under(frozenset(["jets.tracks", "jets.p.y"])), 9)
    assert batch.to_pydict() == {"jets": [[{"tracks": [1, 2], "p": {"y": 4}}], []]}


def test_a_union_is_an_error_only_when_it_is_asked_for(tmp_path):
    path = write_as("rntuple", tmp_path / "a", {"x": np.array([1, 2]), "either": ak.Array([1, "a"])})
    assert events(path, "x") == [1, 2]
    with pytest.raises(DataError, match=r'"either" of .*a.root cannot be read: its type \(std::variant'):
        events(path, "either")


def test_an_object_that_uproot_cannot_decode_is_told_from_a_damaged_basket(tmp_path, monkeypatch):
    path = write_as("ttree", tmp_path / "a", {"x": np.arange(500), "s": ak.Array(["same"] * 500)})
    with monkeypatch.context() as patch:
        patch.setattr(uproot.AsStrings, "basket_array", lambda *arguments: 1 / 0)
        assert list(reader_of(path).schema.unreadable) == ["s"]
        with pytest.raises(DataError, match=r"uproot cannot read its type \(char\*\). Use other columns.$"):
            events(path, 's == "same"')
    with uproot.open(path) as file:
        start = int(file["Events/s"].member("fBasketSeek")[0] + file["Events/s"].basket_compressed_bytes(0))
    data = bytearray(path.read_bytes())
    data[start - 40 : start] = bytes(40)
    path.write_bytes(data)
    assert events(path, "x") == list(range(500))
    with pytest.raises(DataError, match=r'a.root cannot be read: .*in the branch "s"'):
        events(path, 's == "same"')


@pytest.mark.parametrize("name", ["nano_dy.root", "nano_dy_rntuple.root"])
def test_nanoaod_equals_its_published_parquet(real, name):
    expected = pq.read_table(real / "physics/nano_dy.parquet")
    assert nodes(real / "physics" / name, "Muon_pt") == expected["Muon_pt"].to_pylist()
    reader = reader_of(real / "physics" / name)
    names = [name for name in expected.column_names if name.startswith(("Jet_", "event", "nJet", "HLT_Mu1"))]
    found = pa.Table.from_batches(reader.read(0, reader.schema.under(frozenset(names)), 7))
    stored = {field.name: field.type for field in reader.stored_schema() if field.name in names}
    assert dict(zip(found.schema.names, found.schema.types, strict=True)) == stored
    assert repr(found.select(names).to_pydict()) == repr(expected.select(names).to_pydict())


def test_physlite_gives_nested_lists_and_names_what_uproot_cannot_read(real):
    path, name = real / "physics/physlite.root", "AnalysisJetsAuxDyn.NumTrkPt500"
    with uproot.open(path) as file:
        expected = file["CollectionTree"].arrays([name, "AnalysisJetsAuxDyn.pt"])
    assert nodes(path, "AnalysisJetsAuxDyn.pt") == expected["AnalysisJetsAuxDyn.pt"].to_list()
    reader = reader_of(path, [name])
    (leaf,) = reader.schema.find((name,))
    assert leaf.shape == (None, None)
    assert [row for batch in reader.read(0, [leaf], 30) for row in batch[name].to_pylist()] == expected[
        name
    ].to_list()
    assert "EventInfoAux." in reader.schema.unreadable
    with pytest.raises(DataError, match=r'"AnalysisJets" of .* uproot cannot read its type \(DataVector'):
        EventDataModule(test=path, nodes={"x": "AnalysisJets"}).setup("test")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Twice", "several branches have this name"),
        ("Particle", "several branches have this name"),
        ("arrays", r"uproot cannot read its type \(a\[3\]/F:b\[3\]/F\)"),
        ("Particle.fBits", "it holds ROOT's own flags"),
    ],
)
def test_an_odd_branch_is_an_error_only_when_it_is_asked_for(name, cause):
    path = BY_ROOT / "odd_branches.root"
    assert nodes(path, "Particle.fPdgCode + x") == [[], [12], [13, 14]]
    with pytest.raises(DataError, match=f'"{name}" of .*odd_branches.root cannot be read: {cause}'):
        nodes(path, f"Particle.fPdgCode + {name}")


def test_files_whose_classes_share_a_name_and_version_are_each_read_by_their_own_members():
    with uproot.open(BY_ROOT / "hit_ba.root") as file:
        file["Events/hit"].array()
    assert events([BY_ROOT / "hit_ab.root", BY_ROOT / "hit_ba.root"], "hit.a") == [0, 1, 2] * 2


def test_a_tree_that_does_not_count_the_entries_of_its_branches_is_not_taken_for_empty():
    with pytest.raises(DataError, match=r"entries_unset.root says that it has no entries.*SetEntries"):
        events([BY_ROOT / "odd_branches.root", BY_ROOT / "entries_unset.root"], "x")
