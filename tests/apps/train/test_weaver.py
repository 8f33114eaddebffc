"""The JetClass configs give the tensors of weaver-core, which is run beside them."""

from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import torch
import yaml
from hydra.utils import instantiate

from tests.apps.train.runs import composed

weaver = pytest.importorskip("weaver.utils.dataset")

CLASSES = ["QCD", "Hbb", "Hcc", "Hgg", "H4q", "Hqql", "Zqq", "Wqq", "Tbqq", "Tbl"]
VECTORS = ["px", "py", "pz", "energy"]
KINDS = ["charge", "isChargedHadron", "isNeutralHadron", "isPhoton", "isElectron", "isMuon"]
JET_LABEL = {"type": "custom", "value": {"truth": "jet_label"}}


def from_weaver(path, length, labels, scale="1", selection=None):
    """In weaver, a feature is `[name, centre, scale, low, high]`."""
    variables = {f"v_{name}": f"part_{name} * {scale}" for name in VECTORS} | {
        "real": "ak.ones_like(part_energy)",
        "log_pt": "np.log(np.hypot(v_px, v_py))",
        "log_e": "np.log(v_energy)",
        "log_pt_share": "np.log(np.hypot(part_px, part_py) / jet_pt)",
        "log_e_share": "np.log(part_energy / jet_energy)",
        "delta_r": "np.hypot(part_deta, part_dphi)",
        "d0": "np.tanh(part_d0val)",
        "dz": "np.tanh(part_dzval)",
    }
    features = [
        *[["log_pt", 1.7, 0.7], ["log_e", 2.0, 0.7], ["log_pt_share", -4.7, 0.7], ["log_e_share", -4.7, 0.7]],
        ["delta_r", 0.2, 4.0],
        *[f"part_{kind}" for kind in KINDS],
        *["d0", ["part_d0err", 0, 1, 0, 1], "dz", ["part_dzerr", 0, 1, 0, 1], "part_deta", "part_dphi"],
    ]
    wrapped = {"x": features, "pos": ["part_deta", "part_dphi"], "vectors": [f"v_{name}" for name in VECTORS]}
    inputs = {name: {"length": length, "pad_mode": "wrap", "vars": names} for name, names in wrapped.items()}
    inputs["mask"] = {"length": length, "pad_mode": "constant", "vars": ["real"]}
    config = {"selection": selection, "new_variables": variables, "inputs": inputs, "labels": labels}
    Path("weaver.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    dataset = weaver.SimpleIterDataset(
        {"_": [str(path)]}, "weaver.yaml", for_training=False, fetch_by_files=True, fetch_step=1, name="test"
    )
    ((tensors, truth, _),) = torch.utils.data.DataLoader(dataset, batch_size=1000)
    return tensors | {"mask": tensors["mask"][:, 0].bool(), "y": next(iter(truth.values())).long()}


def from_config(name, path, *overrides):
    config = composed(f"data={name}", f"data.train={path}", f"data.test={path}", *overrides)
    (batch,) = instantiate(config.data).test_dataloader()
    return batch


def assert_equal_tensors(ours, theirs):
    for name in ("x", "pos", "vectors", "mask", "y"):
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-6, rtol=1e-6)


@pytest.fixture
def example(real):
    return real / "physics/JetClassII_example.parquet"


@pytest.mark.parametrize("length", [128, 32])
def test_jetclass(example, length):
    ours = from_config("jetclass", example, f"data.pad.length={length}", "data.event.y=jet_label")
    assert ours["x"].shape == (100, 17, length) and not ours["mask"].all()
    assert ours["mask"].all(1).any() == (length == 32)
    assert_equal_tensors(ours, from_weaver(example, length, JET_LABEL))


@pytest.mark.parametrize("length", [128, 32])
def test_jetclass2(example, length):
    selection = "(jet_pt > 200) & (jet_pt < 2500) & (jet_sdmass > 20) & (jet_sdmass < 500)"
    theirs = from_weaver(example, length, JET_LABEL, "500 / jet_pt", selection)
    assert 0 < len(theirs["y"]) < 100
    assert_equal_tensors(from_config("jetclass2", example, f"data.pad.length={length}"), theirs)


def test_jetclass_graphs_hold_the_real_particles(example):
    graphs, theirs = (
        from_config("jetclass_graph", example, "data.event.y=jet_label"),
        from_weaver(example, 128, JET_LABEL),
    )
    torch.testing.assert_close(graphs.x, theirs["x"].transpose(1, 2)[theirs["mask"]], atol=1e-6, rtol=1e-6)


def test_one_hot_labels_of_mixed_types_nan_and_an_empty_jet(example):
    jets = ak.from_parquet(example, columns=["part_*", "jet_*"])
    number = np.arange(len(jets))
    for name in [name for name in jets.fields if name.startswith("part_")]:
        jets[name] = jets[name][ak.local_index(jets[name]) < np.where(number == 3, 0, 1000)]
    jets["part_d0val"] = ak.where(jets.part_charge == 0, np.float32("nan"), jets.part_d0val)
    for label, name in enumerate(CLASSES):
        jets[f"label_{name}"] = (number % 10 == label).astype([np.float32, bool, np.int32][label % 3])
    ak.to_parquet(jets, "jets.parquet")
    theirs = from_weaver("jets.parquet", 128, {"type": "simple", "value": [f"label_{c}" for c in CLASSES]})
    assert theirs["y"].tolist() == (number % 10).tolist()
    assert_equal_tensors(from_config("jetclass", "jets.parquet"), theirs)
