import inspect as introspection

import numpy as np
import pyarrow as pa
import pytest
import torch

import jaggraph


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
    data = start(write(hits | FORMS[form]))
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
    assert inspect.config(path, "--label", "energy")["event"] == {"y": "energy", "features": ["age"]}
    assert inspect.config(path, "--label", "hit_charge")["nodes"]["extra"] == {"y": "hit_charge"}
    assert 'Did you mean "energy"' in inspect.refusal(path, "--config", "--label", "enrgy")
    assert "is no label" in inspect.refusal(path, "--config", "--label", "hit_*")


def test_columns_chooses_the_collection_and_the_label_is_still_found(inspect, write, hits, lists, sizes):
    path = write(hits | {"mu_pt": lists(sizes // 4), "label": CLASSES})
    config = inspect.config(path, "--columns", "mu_*")
    assert (config["nodes"]["x"], config["event"]["y"]) == (["mu_pt"], "label")


def test_nothing_that_gives_the_label_away_is_a_feature(inspect, write, hits, lists, sizes, rng):
    leaks = {
        "event_id": rng.permutation(200),
        "eventNumber": rng.integers(0, 50, 200),
        "row": np.arange(200),
        "true_energy": rng.random(200),
        "weight": rng.random(200),
        "cross_section": np.array([0.1, 7.0, 3.5])[CLASSES],
        "is_top": CLASSES == 2,
        "best_hit": rng.integers(-1, sizes),
        "hit_origin": lists(sizes, np.repeat(CLASSES * 7, sizes)),
        "hit_trackId": lists(sizes, rng.integers(0, 5, sizes.sum())),
    }
    path = write(hits | leaks | {"label": CLASSES, "met": rng.random(200), "num_hits": sizes})
    config, text = inspect.config(path), inspect.text(path, "--config")
    assert config["nodes"]["x"] == list(hits)
    assert config["event"] == {"y": "label", "features": ["met", "num_hits"]}
    assert all(name in text for name in leaks)


def test_a_word_inside_a_name_does_not_make_a_measurement_truth(inspect, write, lists, sizes, rng):
    nodes = {"AnalysisJetsAuxDyn.pt": lists(sizes), "trackSip2dSig": lists(sizes)}
    flavour = {"jet_flavour": lists(sizes, rng.choice([0, 4, 5], sizes.sum()))}
    config = inspect.config(write(nodes | flavour | {"eventweight": rng.random(200), "label": CLASSES}))
    assert (config["nodes"]["x"], config["event"]["features"]) == (list(nodes), None)


def test_a_label_whose_name_only_holds_the_word_is_called_a_guess(inspect, write, hits):
    inspect.config(write(hits | {"target_name": np.array(["M31", "M42", "M87"])[CLASSES]}))
    assert 'y is a guess: "target_name"' in inspect.err


@pytest.mark.parametrize(
    ("columns", "x"),
    [
        (["hit_x", "hit_true_e"], ["hit_x", "hit_true_e"]),
        (["hit_x", "gen_*"], ["hit_x", "gen_e"]),
        (["hit_*"], ["hit_x"]),
    ],
)
def test_name_rules_give_way_to_what_columns_spells_out(inspect, write, lists, sizes, rng, columns, x):
    table = {name: lists(sizes) for name in ("hit_x", "hit_true_e", "gen_e")}
    table["gen_motherIdx"] = lists(sizes, rng.integers(0, 5, sizes.sum()))
    assert inspect.config(write(table | {"label": CLASSES}), "--columns", *columns)["nodes"]["x"] == x


def test_name_rules_never_leave_no_feature(inspect, write, lists, sizes):
    config = inspect.config(write({"gen_e": lists(sizes), "gen_m": lists(sizes), "label": CLASSES}))
    assert config["nodes"]["x"] == ["gen_e", "gen_m"]
    assert "named like truth" in inspect.err


@pytest.mark.filterwarnings("error:.*float32")
@pytest.mark.parametrize(
    ("name", "origin", "spread"), [("jd", 2459000, 0), ("a", -1e8, 1), ("time", 1.6e9, 1e8)]
)
def test_values_that_float32_would_flatten_are_counted_from_an_origin(
    start, write, lists, rng, name, origin, spread
):
    steps = np.array([0, 0.01, 0.05, 0.06, 0.11, 0.12])
    times = origin + spread * rng.random((200, 1)) + steps
    columns = {name: lists([6] * 200, times.ravel()), "mjd": 59000 + rng.random(200) / 1000, "label": CLASSES}
    batch = start(write(columns)).preview("train")
    assert (batch.x.reshape(-1, 6).diff() > 0).all()
    np.testing.assert_allclose(batch.pos.reshape(-1, 6).diff(), [np.diff(steps)] * len(batch.y), atol=1e-4)
    assert len(batch["features"].unique()) == len(batch.y)


def test_values_that_float32_holds_well_get_no_origin(inspect, write, lists, sizes, rng):
    columns = {"a": lists(sizes, 100 + rng.random(sizes.sum())), "sorted": np.sort(rng.random(200))}
    config = inspect.config(write(columns | {"label": CLASSES}))
    assert (config["nodes"]["x"], config["event"]["features"]) == (["a"], ["sorted"])


def test_a_guess_or_a_placeholder_is_announced(inspect, start, write, hits, sizes):
    inspect.config(write(hits | {"kind": CLASSES}))
    assert 'y is a guess: "kind"' in inspect.err
    found = labels(start(write(hits)))
    assert "No column looks like a label" in inspect.err
    assert list(found.values()) == pytest.approx(np.log1p(sizes[list(found)]))
    inspect.config(write(hits | {"label": CLASSES}))
    assert inspect.err == ""


@pytest.mark.parametrize(
    ("names", "pos", "period"),
    [
        (["p_pt", "p_eta", "p_phi"], ["p_eta", "p_phi"], [None, "2*pi"]),
        (["e", "posX", "posY", "posZ"], ["posX", "posY", "posZ"], None),
        (["flux", "mjd"], ["mjd"], None),
        (["a", "b", "c", "d"], ["a", "b", "c"], None),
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
    batch = start(write(columns, "a ${b} [1]: #.parquet")).preview("train")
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


def test_with_no_label_the_file_names_give_the_classes(start, write, hits):
    for name in ("train_qcd_0", "train_qcd_1", "train_top_0", "val_qcd_0", "val_top_0"):
        write(hits, f"d/{name}.parquet")
    assert torch.cat([batch.y for batch in start("d").val_dataloader()]).tolist() == [0] * 200 + [1] * 200


def test_numbered_parts_are_not_classes(inspect, write, hits):
    for name in ("part-00000-ab3f9c1e-c000", "part-00001-d41d8cd9-c000"):
        write(hits, f"d/{name}.snappy.parquet")
    assert isinstance(inspect.config("d")["train"], str)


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
    functions = {"transform", "columns", "augment"}
    assert (
        set(config) - {"_target_"}
        == set(introspection.signature(jaggraph.EventDataModule).parameters) - functions
    )
    assert set(config["nodes"]) == set(jaggraph.Nodes.model_fields)


def test_jets_and_spanet_get_their_labels(inspect, real):
    jets = inspect.config(real / "jets")
    assert [jets["train"], jets["val"]] == [
        str(real / f"jets/{split}_*.parquet") for split in ("train", "val")
    ]
    assert (jets["event"]["y"], jets["nodes"]["pos"]) == ("label", ["part_deta", "part_dphi"])
    assert not {"label", "event_id"} & set(jets["event"]["features"])
    spanet = inspect.config(real / "physics/spanet_ttbar.parquet")
    assert (spanet["nodes"]["extra"], spanet["edges"]["period"]) == ({"y": "jets.role"}, [None, "2*pi"])
    assert "role" not in str(spanet["nodes"]["x"])
    assert not spanet["event"]["features"]


UNUSABLE = {
    "encrypted_plain_footer": "is encrypted",
    "float16_nonzeros_and_nans": "no column is left",
    "nested_lists.snappy": "no label and no list",
    "null_list": "no label and no list",
    "zero-record-batches": "no events",
    "nano_dy_empty": "no events",
    "total": "jaggraph convert",
}


def test_every_real_source_gives_batches_or_says_why_not(inspect, start, real):
    files = [
        path for folder in ("format", "physics", "sequences") for path in real.glob(f"{folder}/*.parquet")
    ]
    for path in [*files, real / "jets", real / "hits/mc_truth", real / "hits/total"]:
        if path.stem in UNUSABLE:
            assert UNUSABLE[path.stem] in inspect.refusal(path, "--config")
            continue
        data = start(path)
        batches = list(data.train_dataloader())
        batches += (
            [] if "val: null" in inspect.text(path, "--config") else [next(iter(data.val_dataloader()))]
        )
        assert batches, path
        for batch in batches:
            assert all(batch[name].isfinite().all() for name in ("x", "y", "features") if name in batch), path
