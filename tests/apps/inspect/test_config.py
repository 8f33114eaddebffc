import inspect as introspection
import re

import numpy as np
import pyarrow as pa
import pytest
import torch
import yaml

import jaggraph
from jaggraph._apps.main import main


def labels(data):
    """Every training and validation label, by `entry`."""
    batches = [*data.train_dataloader(), *data.val_dataloader()]
    return {entry: y for b in batches for entry, y in zip(b["entry"].tolist(), b["y"].tolist(), strict=True)}


CLASSES = np.random.default_rng(1).integers(0, 3, 200)
FORMS = {
    "plain": {"label": CLASSES},
    "y": {"y": CLASSES},
    "negative": {"target": CLASSES - 1},
    "sparse": {"jet_label": np.array([11, 13, 211])[CLASSES]},
    "float": {"label": CLASSES.astype(np.float32)},
    "text": {"class": np.array(['a"b', "c\\${d}", "é\n"])[CLASSES]},
    "one-hot": {"label_a": CLASSES == 0, "label_b": (CLASSES == 1) * 1.0, "label_c": (CLASSES == 2) * 1},
    "one-hot list": {"labels": np.eye(3)[CLASSES].tolist()},
    "unnamed one-hot": {f"is_{name}": n == CLASSES for n, name in enumerate("abc")},
    "unnamed": {"kind": CLASSES},
}


@pytest.mark.parametrize("form", FORMS)
def test_labels_of_every_form_become_classes_from_zero(start, write, hits, form):
    asked = {"one-hot": "label_*", "unnamed one-hot": "is_*", "unnamed": "kind"}.get(form)
    data = start(write(hits | FORMS[form]), *(["--label", asked] if asked else []))
    found = labels(data)
    assert len(found) > 150
    assert found == {entry: CLASSES[entry] for entry in found}
    batch = data.preview("train")
    assert (batch.y.dtype, batch.x.shape[1], "features" in batch) == (torch.int64, 3, False)


@pytest.mark.parametrize("values", [[0, 1, None, 1], [0.25, 1.5, np.nan, 2.5], ["a", "b", None, "b"]])
def test_events_with_no_label_are_cut(start, write, hits, values):
    found = labels(start(write(hits | {"label": values * 50})))
    assert {entry % 4 for entry in found} == {0, 1, 3}


def test_a_per_node_label_is_renumbered_and_its_gaps_are_marked(start, write, hits, lists, sizes, rng):
    roles = rng.choice([-1, 5, 9], sizes.sum())
    path = write(hits | {"hit_label": lists(sizes, pa.array(roles, mask=roles == 9)), "n": sizes})
    batch = start(path).preview("val")
    stored = np.concatenate([np.split(roles, np.cumsum(sizes))[entry] for entry in batch.entry])
    assert batch.y.tolist() == [{-1: 0, 5: 1, 9: -1}[role] for role in stored]
    assert "features" not in batch


def test_label_chooses_another_column(inspect, write, hits, rng):
    path = write(hits | {"label": CLASSES, "energy": rng.random(200), "age": rng.random(200)})
    assert inspect.config(path, "--label", "energy")["event"]["y"] == "energy"
    assert inspect.config(path, "--label", "hit_charge")["nodes"]["extra"] == {"y": "hit_charge"}
    assert 'Did you mean "energy"' in inspect.refusal(path, "--config", "--label", "enrgy")
    assert "is no label" in inspect.refusal(path, "--config", "--label", "hit_*")


def test_columns_chooses_the_collection_and_the_label_is_still_found(inspect, write, hits, lists, sizes):
    path = write(hits | {"mu_pt": lists(sizes // 4), "label": CLASSES})
    config = inspect.config(path, "--columns", "mu_*")
    assert (config["nodes"]["x"], config["event"]["y"]) == (["mu_pt"], "label")


@pytest.mark.parametrize(
    ("names", "pos", "period"),
    [
        (["p_pt", "p_eta", "p_phi"], ["p_eta", "p_phi"], [None, "2*pi"]),
        (["e", "posX", "posY", "posZ"], ["posX", "posY", "posZ"], None),
    ],
)
def test_coordinates_are_found_by_name(inspect, write, lists, sizes, rng, names, pos, period):
    columns = {name: lists(sizes, rng.uniform(-3.1, 3.1, sizes.sum())) for name in names}
    config = inspect.config(write(columns | {"label": CLASSES}))
    assert (config["nodes"]["pos"], config["edges"]["period"]) == (pos, period)


def test_missing_values_are_filled_only_where_found(inspect, start, write, hits, lists, sizes):
    assert inspect.config(write(hits | {"label": CLASSES}))["missing"] == "raise"
    holes = pa.array(([1.0, None, np.nan, np.inf, 2.0] * sizes.sum())[: sizes.sum()])
    batch = start(write(hits | {"hit_t": lists(sizes, holes), "label": CLASSES})).preview("train")
    assert batch.x.shape[1] == 4
    assert batch.x.isfinite().all()


def test_any_column_or_file_name_survives_yaml_omegaconf_and_the_parser(start, write, lists, sizes):
    names = [
        "no",
        "null",
        "None",
        "1e3",
        "???",
        "${oc.env:HOME}",
        "\\${a}",
        "a: b #c",
        "q\"'",
        "\x1b\n\u2028",
    ]
    names += ["pi", "np.inf", "lambda", "a.b", "__c", "ﬁ", " ", "😀", "log", "a,b"]
    columns = {name: lists(sizes, np.arange(sizes.sum()) % (n + 2) * 0.25) for n, name in enumerate(names)}
    columns |= {"label": CLASSES, "\x00\ufffe\n_id": np.arange(200)}
    batch = start(write(columns, "a ${b} [1]: #.parquet"), "--columns", *names).preview("train")
    assert [len(column.unique()) for column in batch.x.T] == list(range(2, len(names) + 2))


@pytest.mark.parametrize(
    "pattern",
    [
        "d/{split}_{n}.parquet",
        "d/{split}/part-{n}.parquet",
        "d/split={split}/{n}.parquet",
        "d/{n}-{split}.pq",
    ],
)
def test_file_names_give_the_splits(start, write, hits, pattern):
    counts = {"train": 3, "valid": 2, "test": 1}
    for split, count in counts.items():
        for n in range(count):
            write(hits | {"label": CLASSES}, pattern.format(split=split, n=n))
    data = start("d")
    for split, count in zip(("train", "val", "test"), counts.values(), strict=True):
        assert sum(len(chunk) for chunk in data.events(split)) == 200 * count


def test_a_source_names_only_the_files_given(inspect, write, hits, tmp_path):
    paths = [write(hits | {"label": CLASSES}, f"test/{n}.parquet") for n in range(3)]
    config = inspect.config(*paths[:2])
    assert (config["train"], config["val"]) == ([str(tmp_path / path) for path in paths[:2]], 0.1)
    assert inspect.config("test")["train"] == str(tmp_path / "test")


def test_huge_events_get_a_limit_that_says_what_it_costs(inspect, write, lists):
    path = write({"t": lists([5] * 199 + [5000]), "label": CLASSES})
    assert inspect.config(path)["nodes"]["limit"] == 1024
    assert "limit truncates 0.5% of the events" in inspect.text(path, "--config")
    assert inspect.config(path, "--limit", 64)["nodes"]["limit"] == 64


def test_a_flat_table_gives_event_tensors(start, write, rng):
    batch = start(write({"a": rng.random(200), "b": rng.random(200), "label": CLASSES})).preview("train")
    assert batch["features"].shape == (len(batch["y"]), 2)


def test_the_config_lists_the_keys_to_override(inspect, write, hits):
    config = inspect.config(write(hits | {"label": CLASSES}))
    functions = {"transform", "columns", "augment", "graph_transform", "batch_transform"}
    assert (
        set(config) - {"_target_"}
        == set(introspection.signature(jaggraph.EventDataModule).parameters) - functions
    )
    assert set(config["nodes"]) == set(jaggraph.Nodes.model_fields)


def taken_in(text, key):
    """The config, with its first commented line for `key` in place of the setting above it."""
    return yaml.safe_load(text.replace(f"# {key}: ", f"{key}: ", 1))


@pytest.mark.parametrize(
    ("columns", "offered"),
    [
        ({"kind": CLASSES}, "kind"),
        ({"target_name": np.array(["M31", "M42", "M87"])[CLASSES]}, "target_name"),
        ({"label": CLASSES, "jet_class": CLASSES}, "label, jet_class"),
        ({f"is_{name}": n == CLASSES for n, name in enumerate("abc")}, "is_*"),
    ],
)
def test_a_label_that_is_not_plainly_named_is_only_offered(inspect, start, write, hits, columns, offered):
    path = write(hits | columns)
    assert f"It might be: {offered}" in unwrapped(inspect.text(path, "--config"))
    assert inspect.json(path)["label"] is None
    assert "y" not in start(path).preview()


def unwrapped(config):
    """The config with each of its notes on one line."""
    return re.sub(r"\n *#   ", " ", config)


def test_a_table_with_no_label_gets_a_config_without_y(start, write, rng):
    batch = start(write({"a": rng.random(200), "b": rng.random(200)})).preview()
    assert set(batch) == {"features", "entry"} and batch["features"].shape[1] == 2


@pytest.mark.parametrize("cell", ['Lattice="4 0 0 0 4 0 0 0 4"', ""])
@pytest.mark.parametrize("sizes", [[3], [2, 5, 4]])
def test_atoms_get_their_numbers_positions_and_cell_and_never_their_forces(
    inspect, start, tmp_path, rng, cell, sizes
):
    with (tmp_path / "a.xyz").open("w") as file:
        for atoms in sizes * 30:
            file.write(f"{atoms}\n{cell} Properties=species:S:1:pos:R:3:forces:R:3 energy={rng.random()}\n")
            for symbol in rng.choice(["H", "O"], atoms):
                file.write(f"{symbol} {' '.join(map(str, rng.random(6)))}\n")
    config = inspect.config(tmp_path / "a.xyz", "--label", "energy")
    assert (config["nodes"]["x"], config["nodes"]["pos"]) == (["numbers"], "positions")
    assert (config["event"]["y"], config["edges"]["cell"]) == ("energy", "cell" if cell else None)
    batch = start(tmp_path / "a.xyz", "--label", "energy").preview()
    assert batch.num_edges > 0 and ("edge_shift" in batch) == bool(cell)


def test_only_floats_with_harmless_names_are_features_and_the_rest_is_offered(
    inspect, write, hits, lists, sizes, rng
):
    doubtful = {"hit_true_e": lists(sizes), "hit_weight": lists(sizes)}
    doubtful |= {"hit_origin": lists(sizes, np.repeat(CLASSES * 7, sizes))}
    doubtful |= {"cross_section": np.array([0.1, 7.0, 3.5])[CLASSES], "row": np.arange(200)}
    path = write(hits | doubtful | {"label": CLASSES})
    config, text = inspect.config(path), inspect.text(path, "--config")
    assert (config["nodes"]["x"], config["event"]) == (list(hits), {"y": "label", "features": None})
    everything = yaml.safe_load(text.replace("  # - ", "  - "))
    assert everything["nodes"]["x"] + everything["event"]["features"] == [*hits, *doubtful]
    assert inspect.config(path, "--columns", "hit_x", "hit_true_e")["nodes"]["x"] == ["hit_x", "hit_true_e"]


def test_positions_that_are_not_named_as_such_are_only_offered(inspect, write, lists, sizes):
    path = write({"a": lists(sizes), "b": lists(sizes), "label": CLASSES})
    assert (inspect.config(path)["nodes"]["pos"], inspect.config(path)["edges"]) == (None, None)
    assert taken_in(inspect.text(path, "--config"), "pos")["nodes"]["pos"] == ["a"]


@pytest.mark.parametrize(("turned", "index"), [(True, ["e[0]", "e[1]"]), (False, ["e[:, 0]", "e[:, 1]"])])
def test_pairs_of_integers_are_only_offered_as_edges(inspect, write, lists, sizes, rng, turned, index):
    pairs = [rng.integers(0, size, (size + 2, 2)) for size in sizes]
    path = write({"a": lists(sizes), "e": [(p.T if turned else p).tolist() for p in pairs], "label": CLASSES})
    assert inspect.config(path, "--columns", "a", "e")["edges"] is None
    assert taken_in(inspect.text(path, "--config"), "edges")["edges"] == {"index": index}


def test_a_flag_beside_lists_of_one_length_is_only_offered_as_a_mask(inspect, write, lists, sizes):
    real = np.arange(12) < sizes[:, None]
    path = write({"a": lists([12] * 200), "real": real.tolist(), "label": CLASSES})
    assert inspect.config(path)["nodes"]["cut"] is None
    assert taken_in(inspect.text(path, "--config"), "cut")["nodes"]["cut"] == "real == 1"


def test_jets_and_spanet_get_their_labels(inspect, real):
    jets = inspect.config(real / "jets")
    assert [jets["train"], jets["val"]] == [
        str(real / f"jets/{split}_*.parquet") for split in ("train", "val")
    ]
    assert (jets["event"]["y"], jets["nodes"]["pos"]) == ("label", ["part_deta", "part_dphi"])
    assert "jets.role" in unwrapped(inspect.text(real / "physics/spanet_ttbar.parquet", "--config"))
    spanet = inspect.config(real / "physics/spanet_ttbar.parquet", "--label", "jets.role")
    assert (spanet["nodes"]["extra"], spanet["edges"]["period"]) == ({"y": "jets.role"}, [None, "2*pi"])
    assert "role" not in str(spanet["nodes"]["x"])


def test_every_real_source_gives_batches_or_says_why_not(inspect, start, real, capsys):
    files = [
        path for folder in ("format", "physics", "sequences") for path in real.glob(f"{folder}/*.parquet")
    ]
    configured = 0
    for path in [
        *files,
        real / "jets",
        real / "hits/mc_truth",
        real / "hits/total",
        *real.glob("crystals/*.xyz"),
    ]:
        status = main(["inspect", str(path), "--config"])
        config, message = capsys.readouterr()
        offered = re.search(r"It might be: ([^,]+?)(,|\. )", unwrapped(config))
        label = ["--label", offered[1]] if offered else []
        if label and main(["inspect", str(path), "--config", *label]):
            label = []  # It was only a candidate.
        if status:
            assert re.search("needs --label|is encrypted|no events|no column is left", message), path
            continue
        capsys.readouterr()
        batches, configured = list(start(path, *label).train_dataloader()), configured + 1
        assert batches, path
        for batch in batches:
            assert all(batch[name].isfinite().all() for name in ("x", "y", "features") if name in batch), path
    assert configured >= 5


@pytest.mark.parametrize("per_file", [False, True])
def test_a_config_for_tables_has_their_source(per_file, write, start, monkeypatch, tmp_path):
    for n in range(4):
        write({"id": [n, n], "hit": [0, 1], "t": [n + 0.5, 0.5]}, f"in/e{n}-hits.parquet")
        write(
            {"hit": [1, 0], "label": [1, 0]} if per_file else {"id": [n], "label": [n % 2]},
            f"in/e{n}-truth.parquet",
        )
    flags = ["--event-per-file"] if per_file else ["--group-by", "id"]
    flags += [
        "--join",
        f"in/*-truth.parquet:{'hit' if per_file else 'id'}",
        "--options",
        "{define: {u: 2 * t}}",
    ]
    data = start("in/*-hits.parquet", *flags, "--label", "truth.label")
    monkeypatch.chdir(tmp_path / "in")
    batches = [batch for loader in (data.train_dataloader(), data.val_dataloader()) for batch in loader]
    labels = {graph.entry.item(): graph.y.tolist() for batch in batches for graph in batch.to_data_list()}
    assert labels == {n: [0, 1] if per_file else [n % 2] for n in range(4)}
    assert data.hparams["nodes"]["x"] == ["t", "u"]
