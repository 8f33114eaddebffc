"""The pipelines of docs/gallery.md train, and their tensors are those of a plain loop over the file."""

import csv
import gzip
import importlib
import math
import re
from functools import partial
from pathlib import Path

import ase.io
import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import uproot
from hydra.utils import instantiate

from jaggraph._apps.main import main as jaggraph
from tests.apps.train.runs import LAST, ONE_STEP, checkpoint, composed, metrics

QUARKS = [f"{top}_{quark}" for top in ("t1", "t2") for quark in ("b", "q1", "q2")]


def saved_from_the_gallery(class_name, monkeypatch):
    """The class that the manual shows, which is saved as a module of its name in lower case."""
    page = (Path(__file__).parents[3] / "docs/gallery.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    Path(f"{class_name.lower()}.py").write_text(
        next(each for each in blocks if f"class {class_name}" in each)
    )
    monkeypatch.syspath_prepend(".")
    return getattr(importlib.import_module(class_name.lower()), class_name)


def whole(name, source, *overrides, split="test"):
    """All events of `source` that the config keeps, as one batch in file order."""
    files = [f"data.train={source}", f"data.test={source}", "data.batch_size=20000"]
    data = instantiate(composed(f"data={name}", *files, *overrides).data)
    (batch,) = getattr(data, f"{split}_dataloader")()
    return batch


def rows_of(path, tree, names):
    with uproot.open(path) as file:
        columns = [file[tree][name].array().tolist() for name in names]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def items_of(row, prefix):
    """The lists of `row` whose names start with `prefix`, as a list of dicts."""
    lists = {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def prefixed(prefix, names):
    return [prefix + name for name in names.split()]


def turn(a, b):
    return (a - b + math.pi) % math.tau - math.pi


def assert_close(tensor, expected):
    expected = np.array(expected, float).reshape(-1, *tensor.shape[1:])
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-5, atol=1e-5)


def test_pfnano_gives_each_jet_its_own_candidates(real):
    source = real / "physics/pfnano_rntuple.root"
    names = prefixed("Jet_", "pt eta phi partonFlavour") + prefixed("JetPFCands_", "jetIdx pFCandsIdx")
    expected = []
    for entry, row in enumerate(
        rows_of(source, "Events", names + prefixed("PFCands_", "pt eta phi charge puppiWeight"))
    ):
        candidates, links = items_of(row, "PFCands_"), items_of(row, "JetPFCands_")
        for number, jet in enumerate(items_of(row, "Jet_")):
            own = [candidates[link["pFCandsIdx"]] for link in links if link["jetIdx"] == number]
            x = [
                [
                    math.log(c["pt"] / jet["pt"]),
                    c["eta"] - jet["eta"],
                    turn(c["phi"], jet["phi"]),
                    c["charge"],
                    c["puppiWeight"],
                ]
                for c in sorted(own, key=lambda c: -c["pt"])[:64]
            ]
            if jet["pt"] > 20:
                expected.append(((entry, number, {0: -1, 21: 1}.get(jet["partonFlavour"], 0)), x))
    graphs = whole("pfnano", source).to_data_list()
    assert len(graphs) == 48
    for graph, (numbers, x) in zip(graphs, expected, strict=True):
        assert (graph.entry.item(), graph.subentry.item(), graph.y.item()) == numbers
        assert_close(graph.x, x)


@pytest.mark.parametrize("converted", [False, True])
def test_pfnano_trains_and_its_scores_come_back_as_a_list_for_each_row(train, real, converted):
    source = original = real / "physics/pfnano_rntuple.root"
    if converted:
        source = "events"
        assert jaggraph(["convert", str(original), "-o", source]) == 0
    assert "val_loss" in metrics(train("data=pfnano", f"data.train={source}", *ONE_STEP))
    train("stage=predict", f"ckpt_path={LAST}", f"data.predict={source}")
    written = pq.read_table("run/predictions.parquet")["scores"].to_pylist()
    for scores, row in zip(written, rows_of(original, "Events", ["Jet_pt"]), strict=True):
        assert [each and round(sum(each), 4) for each in scores] == [
            1 if pt > 20 else None for pt in row["Jet_pt"]
        ]


@pytest.fixture(scope="module")
def atlas_jets(real):
    names = "pt eta NumTrkPt500 SumPtTrkPt500 PartonTruthLabelID"
    rows = rows_of(real / "physics/physlite.root", "CollectionTree", prefixed("AnalysisJetsAuxDyn.", names))
    return [[jet for jet in items_of(row, "AnalysisJetsAuxDyn.") if jet["pt"] > 20000] for row in rows]


def test_physlite_takes_the_first_vertex_and_the_sum_over_vertices(real, atlas_jets):
    graphs = whole("physlite", real / "physics/physlite.root").to_data_list()
    for graph, jets in zip(graphs, atlas_jets, strict=True):
        jets = sorted(jets, key=lambda jet: -jet["pt"])
        x = [
            [
                math.log(j["pt"] / 1000),
                j["eta"],
                j["NumTrkPt500"][0],
                sum(j["NumTrkPt500"]),
                j["SumPtTrkPt500"][0] / j["pt"],
            ]
            for j in jets
        ]
        assert_close(graph.x, x)
        assert graph.y.tolist() == [{-1: -1, 21: 1}.get(jet["PartonTruthLabelID"], 0) for jet in jets]


def test_physlite_vertices_makes_each_jet_an_event(real, atlas_jets):
    graphs = whole("physlite_vertices", real / "physics/physlite.root").to_data_list()
    for graph, jet in zip(graphs, [jet for jets in atlas_jets for jet in jets], strict=True):
        vertices = enumerate(zip(jet["NumTrkPt500"], jet["SumPtTrkPt500"], strict=True))
        assert_close(graph.x, [[n, pt / jet["pt"], place == 0] for place, (n, pt) in vertices if n])
        assert graph.y.item() == (jet["PartonTruthLabelID"] > 0)


def test_spanet_s_targets_name_the_same_jets_after_the_cut_sort_and_limit(real):
    source = real / "physics/spanet_ttbar.h5"
    with h5py.File(source) as file:
        inputs = {name: values[:].tolist() for name, values in file["INPUTS/Source"].items()}
        targets = {name: file[f"TARGETS/{name.replace('_', '/')}"][:].tolist() for name in QUARKS}
    x, places, moved = [], {name: [] for name in QUARKS}, 0
    for entry in range(10000):
        jets = items_of({name: values[entry] for name, values in inputs.items()}, "")
        good = [n for n, j in enumerate(jets) if j["MASK"] and j["pt"] > 25 and abs(j["eta"]) < 2.5]
        if len(good) >= 4:
            kept = sorted(good, key=lambda n: -jets[n]["btag"])[:8]
            x += [
                [
                    math.log(j["pt"]),
                    j["eta"],
                    math.sin(j["phi"]),
                    math.cos(j["phi"]),
                    j["mass"] / j["pt"],
                    j["btag"],
                ]
                for j in (jets[n] for n in kept)
            ]
            for name in QUARKS:
                stored = targets[name][entry]
                places[name].append(kept.index(stored) if stored in kept else -1)
                moved += places[name][-1] != stored
    batch = whole("spanet", source, "data.nodes.standardize=false")
    assert_close(batch["x"][batch["mask"]], x)
    assert {name: batch[name].tolist() for name in QUARKS} == places and moved > 10000


def test_spanet_feeds_the_module_that_the_manual_shows(train, real, monkeypatch):
    saved_from_the_gallery("Assigner", monkeypatch)
    model, source = "model._target_=assigner.Assigner", real / "physics/spanet_ttbar.h5"
    printed = train("data=spanet", f"data.train={source}", model, "trainer.max_epochs=1")
    assert metrics(printed)["val_loss"] < 1.5  # guessing among six jets gives 1.8
    train(
        "stage=predict", f"ckpt_path={LAST}", f"data.predict={source}", model, "predictions.per_node=[scores]"
    )
    scores = [row for row in pq.read_table("run/predictions.parquet")["scores"].to_pylist() if row]
    assert {len(row) for row in scores} == {10}
    assert np.sum([jet for jet in scores[0] if jet], axis=0) == pytest.approx([1] * 6)


def tracks(real):
    """The overrides that name the real TrackML files."""
    hits, truth = (f"{real}/trackml/*-{name}.csv.gz" for name in ("hits", "truth"))
    return [f"data.train.files={hits}", f"data.train.join.truth.files={truth}"]


def test_trackml_s_edges_features_and_labels(real):
    def table(name):
        with gzip.open(real / f"trackml/event000000001-{name}.csv.gz", "rt") as file:
            return list(csv.DictReader(file))

    particle_of, hits = {row["hit_id"]: int(row["particle_id"]) for row in table("truth")}, []
    for row in table("hits"):
        x, y, z = (float(row[name]) for name in "xyz")
        r = math.hypot(x, y)
        hits.append((r, math.atan2(y, x), z, math.asinh(z / r), particle_of[row["hit_id"]]))
    etas, expected = np.array([hit[3] for hit in hits]), {}
    for inner, (r, phi, z, eta, particle) in enumerate(hits):
        for outer in np.flatnonzero(abs(etas - eta) <= 0.25).tolist():
            dr, dphi, dz = hits[outer][0] - r, turn(hits[outer][1], phi), hits[outer][2] - z
            if 0 < dr < 200 and math.hypot(deta := hits[outer][3] - eta, dphi) <= 0.25:
                slope, z0 = dphi / dr, z - r * dz / dr
                if abs(slope) < 0.002 and abs(z0) < 200:
                    expected[inner, outer] = [dr, dphi, dz, deta, slope, z0], particle == hits[outer][4] != 0
    batch = instantiate(composed("data=trackml", *tracks(real), "data.epoch_size=null").data).preview()
    pairs = list(map(tuple, batch.edge_index.T.tolist()))
    assert sorted(pairs) == sorted(expected)
    assert_close(batch.x, [[r, z, eta] for r, _, z, eta, _ in hits])
    assert_close(batch.edge_attr, [expected[pair][0] for pair in pairs])
    assert batch.edge_label.tolist() == [expected[pair][1] for pair in pairs]


def test_trackml_learns_edges_in_a_sector_that_it_never_saw(train, real):
    train("data=trackml", *tracks(real), "data.nodes.cut='phi < 1.5'", "trainer.max_steps=40")
    later = [f"ckpt_path={LAST}", "data.nodes.cut='phi > 1.6'"]
    same = ["data=trackml", *tracks(real), "data.test=${data.train}"]
    assert metrics(train("stage=test", *same, *later))["test_auc"] > 0.85
    # The model also takes the files that `convert` writes.
    hits, truth = (each.partition("=")[2] for each in tracks(real))
    assert jaggraph(["convert", hits, "-o", "events", "--event-per-file", "--join", f"{truth}:hit_id"]) == 0
    train("stage=predict", "data.predict=events", *later)
    (written,), (stored,) = (
        pq.read_table(path).to_pylist() for path in ("run/predictions.parquet", "events")
    )
    ends = zip(written["edge_source"], written["edge_target"], strict=True)
    true = [stored["particle_id"][a] == stored["particle_id"][b] != 0 for a, b in ends]
    assert np.mean(np.equal(true, written["prediction"])) > max(np.mean(true), 1 - np.mean(true)) + 0.05


def test_a_tracker_learns_the_true_masks_and_writes_its_own(train, real, monkeypatch):
    hits, truth = (pd.read_csv(real / f"trackml/event000000001-{name}.csv.gz") for name in ("hits", "truth"))
    owners = hits.merge(truth, "left", on="hit_id").particle_id.tolist()
    particles = dict.fromkeys(owner for owner in owners if owner != 0)
    masks = np.array([[owner == particle for owner in owners] for particle in particles])
    batch = instantiate(composed("data=trackml_masks", *tracks(real), "data.epoch_size=null").data).preview()
    assert np.array_equal(batch["particle"]["adjacency_hit"], masks[None])

    saved_from_the_gallery("Tracker", monkeypatch)
    own = ["data=trackml_masks", *tracks(real), "model._target_=tracker.Tracker"]
    predict = ["stage=predict", f"ckpt_path={LAST}", "data.predict=${data.train}"]
    predict += ["predictions.per_pair={owns: [particle, hit]}", "predictions.overwrite=true"]

    def dice_after(steps):
        train(*own, f"trainer.max_steps={steps}")
        train(*own, *predict)
        owns = ak.to_numpy(ak.from_parquet("run/predictions.parquet").owns[0])
        return 2 * (owns & masks).sum() / (owns.sum() + masks.sum())

    assert dice_after(1) < 0.35 and dice_after(60) > 0.45


def test_poses_are_cropped_anew_in_each_epoch_and_in_the_middle_for_evaluation(real):
    source = real / "sequences/hf_pose_137x2.parquet"
    clips = [torch.tensor(clip) for clip in pq.read_table(source)["pose"].to_pylist()]

    def starts(batch):
        """Where each clip's crop begins. A crop that is no run of 8 frames, or the whole clip, has none."""
        found = {}
        for entry, x, mask in zip(batch["entry"].tolist(), batch["x"], batch["mask"], strict=True):
            places = range(max(len(clips[entry]) - 8, 0) + 1)
            found[entry] = next(n for n in places if torch.equal(clips[entry][n : n + 8], x[mask]))
        return [found[entry] for entry in range(len(clips))]

    assert starts(whole("poses", source, "data.nodes.limit=8")) == [max(len(c) - 8, 0) // 2 for c in clips]
    config = composed("data=poses", f"data.train={source}", "data.val=null", "data.nodes.limit=8")
    loader = instantiate(config.data).train_dataloader()
    assert len({tuple(starts(batch)) for _ in range(4) for batch in loader}) == 4


def test_a_model_tells_the_clips_apart_from_their_crops(train, real):
    source = real / "sequences/hf_pose_137x2.parquet"
    own = ["data=poses", f"data.train={source}", f"data.val={source}", "data.nodes.limit=8", "model=gru"]
    assert metrics(train(*own, "trainer.max_epochs=30"))["val_loss"] < 1.2  # guessing gives 1.95


def test_molecules_have_each_bond_both_ways_with_its_order(real):
    source = real / "molecules/esol.parquet"
    for graph, row in zip(
        whole("molecules", source).to_data_list(), pq.read_table(source).to_pylist(), strict=True
    ):
        ends = row["edge_index"][0] + row["edge_index"][1]
        x = [
            [z == 6, z == 7, z == 8, z == 16, z in (9, 17, 35, 53), math.log(z), ends.count(atom)]
            for atom, (z,) in enumerate(row["node_feat"])
        ]
        bonds = []
        for a, b, (order,) in zip(*row["edge_index"], row["edge_attr"], strict=True):
            bonds += [[*ends, *(order == each for each in (1, 1.5, 2, 3))] for ends in ((a, b), (b, a))]
        assert_close(graph.x, x)
        assert_close(graph.y, row["y"])
        assert sorted(torch.cat([graph.edge_index.T, graph.edge_attr], dim=1).tolist()) == sorted(bonds)


def test_molecules_learn_solubility_better_than_its_mean(train, real):
    source = real / "molecules/esol.parquet"
    rmse = metrics(train("data=molecules", f"data.train={source}", "trainer.max_epochs=8"))["val_rmse"]
    held_out, y = (
        whole("molecules", source, "data.test=null", split="val"),
        np.ravel(pq.read_table(source)["y"].to_pylist()),
    )
    mean = np.delete(y, held_out.entry).mean()
    assert rmse < 0.65 * np.sqrt(np.mean((y[held_out.entry] - mean) ** 2))


def test_nanoaod_events_merge_collections_drop_overlaps_and_keep_signed_weights(real):
    source = real / "physics/nano_dy.root"
    names = [f"{kind}_{name}" for kind in ("Electron", "Muon", "Jet") for name in ("pt", "eta", "phi")]
    rows = rows_of(source, "Events", [*names, "MET_pt", "MET_phi", "genWeight", "LHE_Njets"])
    batch, dropped = whole("nanoaod_events", source), 0
    for graph, row in zip(batch.to_data_list(), rows, strict=True):
        electrons, muons, jets = (items_of(row, kind) for kind in ("Electron_", "Muon_", "Jet_"))
        isolated = [
            jet
            for jet in jets
            if all(
                math.hypot(jet["eta"] - each["eta"], turn(jet["phi"], each["phi"])) >= 0.4
                for each in electrons + muons
            )
        ]
        dropped += len(jets) - len(isolated)
        met = {"pt": row["MET_pt"], "eta": 0, "phi": row["MET_phi"]}
        x = [
            [math.log(n["pt"]), n["eta"], math.sin(n["phi"]), math.cos(n["phi"]), *np.eye(4)[kind]]
            for kind, nodes in enumerate([electrons, muons, isolated, [met]])
            for n in nodes
        ]
        assert_close(graph.x, x)
    assert dropped > 20 and batch.y.tolist() == [row["LHE_Njets"] > 0 for row in rows]

    folds = [
        whole("nanoaod_events", source, f"data.define.fold={n}", split="val").entry.tolist() for n in range(5)
    ]
    assert sorted(entry for fold in folds for entry in fold) == list(range(40))
    trained = sorted(whole("nanoaod_events", source, split="train").entry.tolist())
    assert trained == sorted(set(range(40)) - set(folds[0]))
    totals = [sum(rows[n]["genWeight"] for n in trained if (rows[n]["LHE_Njets"] > 0) == y) for y in (0, 1)]
    assert_close(batch.weight, [r["genWeight"] * len(trained) / 2 / totals[r["LHE_Njets"] > 0] for r in rows])
    assert batch.weight.min() < 0


def test_sessions_keep_the_last_item_out_of_the_latest_twenty_padded_in_front(real):
    source = real / "sequences/data_seq.parquet"
    batch, rows = whole("sessions", source), pq.read_table(source).to_pylist()
    assert len(batch["entry"]) == len(rows)
    for number, row in enumerate(rows):
        clicks = list(zip(row["item_id/list"], row["ts/list"], row["timestamp/age_days/list"], strict=True))
        seen, start = clicks[:-1][-20:], clicks[0][1]
        padding = 20 - len(seen)
        assert batch["y"][number] == clicks[-1][0]
        assert batch["item"][number].tolist() == [0] * padding + [item for item, _, _ in seen]
        assert batch["mask"][number].tolist() == [False] * padding + [True] * len(seen)
        assert_close(
            batch["x"][number], [[0, 0]] * padding + [[math.log1p(t - start), age] for _, t, age in seen]
        )


@pytest.mark.parametrize(
    ("data", "model", "source", "expected"),
    [
        ("physlite", "edgeconv", "physics/physlite.root", {"per_node": True, "outputs": 2}),
        ("physlite_vertices", "deepsets", "physics/physlite.root", {"num_features": 3, "event_features": 2}),
        ("nanoaod_events", "edgeconv", "physics/nano_dy.root", {"num_features": 8}),
        ("sessions", "gru", "sequences/data_seq.parquet", {"num_features": 2, "regression": False}),
    ],
)
def test_a_config_trains_on_its_file_as_it_is(train, real, data, model, source, expected):
    printed = train(f"data={data}", f"model={model}", f"data.train={real / source}", *ONE_STEP)
    assert np.isfinite(metrics(printed)["val_loss"])
    assert expected.items() <= checkpoint()["hyper_parameters"].items()


def test_an_analysis_goes_from_samples_to_friend_trees(train, real):
    files = [f"data.train.{name}.files={real}/jets/train_{name}.parquet" for name in ("qcd", "top")]
    printed = train("data=analysis", *files, "model=deepsets", "trainer.max_steps=60")
    assert metrics(printed)["val_auc"] > 0.85
    flows = [Path(f"run/cutflow_{split}.txt").read_text() for split in ("train", "val")]
    assert all(flow in printed for flow in flows)

    def passes(jets, scale=1):
        return (jets["jet_pt"] * scale > 570) & (jets["jet_mass"] * scale > 40) & (abs(jets["jet_eta"]) < 2)

    def jets_of(name):
        return pq.read_table(
            real / f"jets/{name}.parquet", columns=["jet_pt", "jet_mass", "jet_eta", "event_id"]
        ).to_pandas()

    last = np.sum([[float(cell.replace(",", "")) for cell in flow.split()[-4:]] for flow in flows], axis=0)
    qcd, top = (passes(jets_of(f"train_{name}")).sum() for name in ("qcd", "top"))
    assert last == pytest.approx([qcd, qcd * 40 / 4000, top, top * 0.5 / 4000], rel=1e-5)
    factors = np.ravel(checkpoint()["EventDataModule"]["statistics"]["reweight"]["weights"])
    totals = factors * [float(cell) for cell in flows[0].split()[-3::2]]
    assert totals[0] / totals[1] == pytest.approx(3, rel=1e-4)

    predict = ["stage=predict", f"ckpt_path={LAST}", f"data.predict={real}/jets/val_*.parquet"]
    predict += ["predictions.columns=[event_id]", "predictions.skip_existing=true"]
    train(*predict, "predictions.path=nominal/{stem}.root")
    shifted = [*predict, "data.define.scale=1.02"]
    assert "with these settings" in train(*shifted, "predictions.path=nominal/{stem}.root", status=1)
    train(*shifted, "predictions.path=up/{stem}.root")
    means = []
    for name in ("val_qcd", "val_top"):
        jets, scores = jets_of(name), []
        for folder, scale in (("nominal", 1), ("up", 1.02)):
            with uproot.open(f"{folder}/{name}.root") as file:
                tree = file["Events"].arrays(library="np")
            assert tree["event_id"].tolist() == jets["event_id"].tolist()
            assert (
                tree["passed"].tolist()
                == passes(jets, scale).tolist()
                == np.isfinite(tree["scores"][:, 1]).tolist()
            )
            scores.append(tree["scores"][passes(jets), 1])
        assert 0 < np.abs(scores[1] - scores[0]).mean() < 0.1
        means.append(scores[0].mean())
    assert means[1] > means[0] + 0.3


@pytest.fixture
def potential(monkeypatch):
    return saved_from_the_gallery("Potential", monkeypatch)


def test_a_potential_fits_a_few_crystals_and_predicts_forces(train, real, potential):
    source = real / "crystals/mptrj_1k.xyz"
    own = ["model._target_=potential.Potential", "trainer.inference_mode=false"]
    own += [f"data.train={source}", f"data.val={source}", "data.cut='entry() < 9'"]
    runs = [train("data=crystals", *own, "trainer.max_epochs=-1", f"trainer.max_steps={n}") for n in (1, 30)]
    before, after = (metrics(each)["val_loss"] for each in runs)
    assert after < 0.8 * before
    train(
        "stage=predict",
        f"ckpt_path={LAST}",
        f"data.predict={source}",
        *own[:2],
        "predictions.per_node=[forces]",
    )
    rows = pq.read_table("run/predictions.parquet").slice(0, 9).to_pylist()
    assert [len(row["forces"]) for row in rows] == [len(each) for each in ase.io.read(source, ":9")]
    assert max(np.abs(np.sum(row["forces"], axis=0)).max() for row in rows) < 1e-4


def test_a_potential_s_forces_and_stress_are_differences_and_a_supercell_has_the_same_energy(real, potential):
    source = real / "crystals/mptrj_1k.xyz"
    config = composed("data=crystals", f"data.train={source}", "data.nodes.pos='float64(positions)'")
    data, model, atoms = instantiate(config.data), potential().double(), ase.io.read(source, 0)
    atoms.rattle(0.1, seed=0)  # or symmetry would cancel the forces

    def batch_of(each):
        columns = {
            "numbers": each.numbers,
            "positions": each.positions,
            "cell": each.cell.array,
            "pbc": each.pbc,
        }
        labels = {"energy": 0.0, "forces": each.positions, "stress": each.cell.array}
        return data.to_batch(
            ak.Array([{name: np.asarray(v).tolist() for name, v in (columns | labels).items()}])
        )

    def energy(step=0, strain=0):
        moved = atoms.copy()
        moved.positions[2, 1] += step
        moved.set_cell(moved.cell.array * [1, 1, 1 + strain], scale_atoms=True)
        return model(batch_of(moved))["energy"].item()

    made, close = model(batch_of(atoms)), partial(pytest.approx, rel=1e-5)
    assert made["forces"][2, 1].item() == close((energy(-1e-5) - energy(1e-5)) / 2e-5)
    assert made["stress"][0, 2, 2].item() == close(
        (energy(0, 1e-6) - energy(0, -1e-6)) / 2e-6 / atoms.get_volume()
    )
    assert model(batch_of(atoms * (2, 3, 1)))["energy"].item() == pytest.approx(6 * energy(), rel=1e-12)
    stored = ase.io.read(source, 0).get_potential_energy() + batch_of(atoms).energy.item()
    assert data.to_batch(
        next(data.events("train"))[["numbers", "positions", "cell", "pbc", "energy", "forces", "stress"]][:1]
    ).energy.tolist() == [stored]
