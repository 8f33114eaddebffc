"""The application, run in this process."""

import shutil
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

from jaggraph._apps.main import main as jaggraph
from jaggraph._apps.train import main as entry
from tests.apps.train.runs import LAST, ONE_STEP, checkpoint, metrics

OWN = """
_target_: jaggraph.EventDataModule
train: {train}
nodes: {{x: [part_energy, part_deta]}}
event: {{y: label}}
pad: null
"""
PER_JET = """
_target_: jaggraph.EventDataModule
nodes:
  x: [log(jets.pt), jets.eta, jets.mass, jets.btag]
  pos: [jets.eta, jets.phi]
  extra: {y: jets.role}
  sort_by: jets.eta
  limit: 8
edges: {k: 3, period: [null, 2*pi]}
"""


def saved_data():
    return checkpoint()["datamodule_hyper_parameters"]


def test_with_no_data_it_learns_toy_jets(train):
    printed = train("trainer.max_epochs=1")
    assert metrics(printed)["val_auc"] > 0.7 and metrics(printed)["val_accuracy"] > 0.6
    assert str(Path(LAST).absolute()) in printed and Path("run/checkpoints/best.ckpt").exists()
    assert [path.name for path in Path("outputs").iterdir()] == ["toy_jets"]
    labels = [
        set(ak.from_parquet(path).label.tolist()) for path in sorted(Path("outputs/toy_jets").iterdir())
    ]
    assert labels == [{0}, {1}]


@pytest.mark.parametrize("name", ["my.yml", "MY.YAML"])
def test_a_user_s_file_may_have_either_extension_in_either_case(train, toy, name):
    Path(name).write_text(OWN.format(train=toy))
    train(f"data={name}", "model=deepsets", *ONE_STEP)
    assert saved_data()["nodes"]["x"] == ["part_energy", "part_deta"]


@pytest.mark.parametrize("model", ["deepsets", "edgeconv", "transformer", "gru"])
def test_a_user_s_file_takes_overrides_and_nothing_of_the_default_jets(train, toy, model):
    Path("my data.yaml").write_text(OWN.format(train=toy))
    train("data=my data.yaml", f"model={model}", "data.nodes.limit=5", "data.edges=null", *ONE_STEP)
    data = saved_data()
    assert data["nodes"] == {"x": ["part_energy", "part_deta"], "limit": 5} and not data.get("define")
    assert (data.get("pad") is not None) == (model in ("transformer", "gru"))


@pytest.mark.parametrize("model", ["edgeconv", "transformer"])
def test_the_config_that_inspect_prints_runs_as_it_is(train, toy, capsys, model):
    assert jaggraph(["inspect", str(toy), "--config"]) == 0
    Path("my.yaml").write_text(capsys.readouterr().out)
    assert np.isfinite(metrics(train("data=my.yaml", f"model={model}", *ONE_STEP))["val_loss"])


def test_node_budget_replaces_batch_size_and_unused_edges_are_dropped(train, toy):
    train(f"data.train={toy}", "model=deepsets", "data.node_budget=400", *ONE_STEP)
    data = saved_data()
    assert (data["node_budget"], data.get("batch_size"), data.get("edges"), data["val"]) == (
        400,
        None,
        None,
        0.1,
    )


def test_it_trains_without_validation(train, toy):
    assert not metrics(train(f"data.train={toy}", "data.val=null", "trainer.max_steps=1"))
    assert checkpoint()["global_step"] == 1


def test_classes_are_counted_over_all_files(train, toy):
    y = "data.event.y='where(jet_pt > 640, 3 * label, where(jet_pt < 560, -1, label))'"
    train(f"data.train={toy}", y, "data.shuffle_buffer=0", *ONE_STEP)
    assert checkpoint()["hyper_parameters"]["outputs"] == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.train=nowhere"], 'no data file matches "nowhere"'),
        (["data=poses", "data.train=???"], "data.train is not set"),
        (["data.event.y=lable"], 'Did you mean "label"'),
        (["data.bach_size=3"], 'Did you mean "batch_size"'),
        (["data.edges.kk=3"], 'unknown key "kk"'),
        (["trainer.max_epoch=3"], 'Did you mean "max_epochs"'),
        (["data.cut=abs(jet_pt) > 2"], "quotes"),
        (["data.event.y='22 * label - 11'"], "the labels -11, 11"),
        (["data.event.y='200 * label + 11'"], "look like codes"),
        (["data.event.y='2 * label - 1'"], "fewer than two classes"),
        (["data.event.y=null"], 'one target called "y"'),
        (["data=absent.yaml"], "no such file"),
        (["stage=tune"], "stage must be one of"),
        (["stage=test"], "needs a checkpoint"),
        (["ckpt_path=absent.ckpt"], "there is no file absent.ckpt"),
        ([f"ckpt_path={__file__}"], "not a readable checkpoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_one_message(train, toy, arguments, message):
    (line,) = train(f"data.train={toy}", *arguments, status=1).splitlines()
    assert line.startswith("jaggraph-train: ") and message in line


def test_without_hydra_it_names_the_extra(train, monkeypatch):
    monkeypatch.setattr(entry, "find_spec", lambda name: None)
    assert '"hydra" extra' in train(status=1)


def test_later_stages_need_only_the_checkpoint_and_their_own_files(train, toy):
    shutil.copytree(toy, "training")
    settings = ["model=transformer", "data.nodes.standardize=true", "data.nodes.x=[part_px,part_deta]"]
    fit = train(
        "data.train=training", f"data.val={toy}", "data.reweight.by=label", *settings, "trainer.max_steps=7"
    )
    shutil.rmtree("training")
    restore = f"ckpt_path={LAST}"
    assert metrics(train("stage=validate", restore, folder="a")) == metrics(fit)
    tested = metrics(train("stage=test", restore, f"data.test={toy}", folder="b"))
    assert tested["test_auc"] == metrics(fit)["val_auc"]
    assert metrics(train("stage=validate", restore, "data.nodes.limit=2", folder="c")) != metrics(fit)
    assert "needs data.test" in train("stage=test", restore, status=1)
    assert "model.network is transformer" in train("stage=validate", restore, "model=gru", status=1)

    jets = pq.read_table(toy)
    pq.write_table(jets.drop_columns("label"), "unlabelled.parquet")
    predict = ["stage=predict", restore, "data.predict=unlabelled.parquet", "predictions.path=out.parquet"]
    assert "out.parquet" in train(*predict, "predictions.columns=[jet_pt]")
    written = ak.from_parquet("out.parquet")
    assert written.jet_pt.tolist() == jets["jet_pt"].to_pylist()
    accuracy = np.mean(written.prediction.to_numpy() == jets["label"].to_numpy())
    assert accuracy == pytest.approx(tested["test_accuracy"], abs=1e-4)
    assert "overwrite" in train(*predict, status=1)
    train(*predict, "predictions.overwrite=true")
    assert "jet_pt" not in ak.from_parquet("out.parquet").fields


@pytest.mark.parametrize("model", ["edgeconv", "transformer"])
def test_a_label_per_jet_trains_resumes_tests_and_predicts(train, real, model):
    source = real / "physics/spanet_ttbar.parquet"
    Path("my.yaml").write_text(PER_JET)
    train("data=my.yaml", f"model={model}", "model.width=16", f"data.train={source}", "trainer.max_steps=20")
    train("ckpt_path=last", "trainer.max_steps=50")
    assert checkpoint()["global_step"] == 50
    later = [f"ckpt_path={LAST}", "data.batch_size=2000"]
    tested = metrics(train("stage=test", f"data.test={source}", *later))
    assert tested["test_auc"] > 0.65
    train("stage=predict", f"data.predict={source}", *later)
    written, jets = ak.from_parquet("run/predictions.parquet"), ak.from_parquet(source).jets
    assert ak.all(ak.num(written.scores) == ak.num(jets))
    assert ak.all(ak.count(written.prediction, axis=1) == np.minimum(ak.num(jets), 8))
    assert ak.mean(written.prediction == jets.role) == pytest.approx(tested["test_accuracy"], abs=1e-4)


def test_a_finished_run_can_be_given_more_epochs(train, toy):
    command = [f"data.train={toy}", "model=deepsets", "ckpt_path=last"]
    train(*command, "trainer.max_epochs=1")
    first = checkpoint()
    train(*command, "trainer.max_epochs=2")
    assert checkpoint()["global_step"] == 2 * first["global_step"]
    assert not torch.equal(checkpoint()["state_dict"]["output.bias"], first["state_dict"]["output.bias"])


@pytest.mark.parametrize("mode", [[], ["hydra.sweep.dir=sweep", "--multirun"]], ids=["run", "sweep"])
def test_credentials_reach_the_file_system_and_nothing_that_is_saved(train, toy, monkeypatch, mode):
    seen, original = {}, LocalFileSystem.__init__
    monkeypatch.setattr(LocalFileSystem, "cachable", False)
    monkeypatch.setattr(LocalFileSystem, "__init__", lambda fs, **given: seen.update(given) or original(fs))
    monkeypatch.setenv("TOKEN", "hush-3")
    Path("my.yaml").write_text(
        OWN.format(train=toy) + "storage_options: {key: hush-1, token: '${oc.env:TOKEN}'}"
    )
    printed = train("data=my.yaml", "data.storage_options.secret=hush-2", *ONE_STEP, *mode)
    assert seen.items() >= {"key": "hush-1", "secret": "hush-2", "token": "hush-3"}.items()
    Path("my.yaml").unlink()
    saved = [path for path in Path().rglob("*") if path.is_file()]
    assert {"last.ckpt", "config.yaml", "hparams.yaml"} <= {path.name for path in saved}
    assert "hush" not in printed
    assert not [path for path in saved if b"hush" in path.read_bytes() or "hush" in str(path)]


def test_paths_may_have_any_letters(train, toy):
    shutil.copytree(toy, "José/données")
    for name, column in {"é": "part_px", "è": "part_py"}.items():
        Path(f"José/{name}.yaml").write_text(OWN.format(train="nowhere").replace("part_deta", column))
    common = ["data.train=[José/données]", "model=deepsets", *ONE_STEP]
    train("data=José/é.yaml", *common, folder="día 1")
    predict = ["stage=predict", "data.predict=José/données/*.parquet", "predictions.path=José/分数.parquet"]
    train(*predict, "ckpt_path=día 1/checkpoints/last.ckpt")
    assert len(ak.from_parquet("José/分数.parquet")) == 300
    train("data=José/é.yaml,José/è.yaml", *common, "hydra.sweep.dir=sweep", "--multirun")
    swept = [checkpoint(f"sweep/{job}/checkpoints/last.ckpt")["datamodule_hyper_parameters"] for job in "01"]
    assert [data["nodes"]["x"][1] for data in swept] == ["part_px", "part_py"]


def test_many_sparse_labels_are_a_vocabulary_with_no_auc(train, toy):
    printed = train(f"data.train={toy}", "model=deepsets", "data.event.y='int(jet_pt * 50)'", *ONE_STEP)
    assert 32000 < checkpoint()["hyper_parameters"]["outputs"] <= 32500
    assert metrics(printed).keys() == {"val_loss", "val_accuracy"}


def test_the_command_line_sets_explode_and_a_cut_for_each_split(train, toy):
    Path("my.yaml").write_text(
        f"{{_target_: jaggraph.EventDataModule, train: {toy}, event: {{y: label, features: [part_energy]}}}}"
    )
    cuts = ["data.cut.train='jet_pt < 600'", "data.cut.predict='subentry() == 1'"]
    train("data=my.yaml", "data.explode=['part_*']", *cuts, *ONE_STEP)
    train("stage=predict", f"ckpt_path={LAST}", f"data.predict={toy}")
    written, jets = ak.from_parquet("run/predictions.parquet"), ak.from_parquet(toy)
    assert ak.all(ak.is_none(written.prediction, axis=1) == (ak.local_index(jets.part_px) != 1))


@pytest.mark.parametrize(("model", "named"), [("edgeconv", True), ("transformer", False)])
def test_edge_labels_are_counted_and_predicted_for_each_edge(train, toy, model, named):
    nodes = "{x: [part_energy], pos: [part_deta, part_dphi], limit: 3}"
    label = "int(source(part_px) > 0) + int(target(part_px) > 0)"
    Path("my.yaml").write_text(f"""
        _target_: jaggraph.EventDataModule
        train: {toy}
        nodes: {f"{{part: {nodes}}}" if named else nodes}
        edges: {{k: 2, attr: [distance], extra: {{edge_label: {label}}}}}
    """)
    assert "val_auc" in metrics(train("data=my.yaml", f"model={model}", *ONE_STEP))
    shapes = checkpoint()["hyper_parameters"]
    assert (shapes["outputs"], shapes["per_edge"]) == (3, "part" if named else True)
    pq.write_table(pq.read_table(toy).drop_columns("part_px"), "unlabelled.parquet")
    train("stage=predict", f"ckpt_path={LAST}", "data.predict=unlabelled.parquet")
    written = ak.from_parquet("run/predictions.parquet")
    assert ak.to_numpy(written.scores).shape == (300, 6, 3)
    assert written.edge_target.tolist() == [[0, 0, 1, 1, 2, 2]] * 300


def test_lightning_s_own_name_for_a_checkpoint_needs_no_quotes(train, toy):
    shutil.copytree(toy, "year=2020")
    train("data.train=year=2020", "model=deepsets", *ONE_STEP)
    shutil.copy(LAST, "epoch=0-step=1.ckpt")
    assert metrics(train("stage=validate", "ckpt_path=epoch=0-step=1.ckpt", folder="lr=0.1"))


@pytest.mark.parametrize("model", ["deepsets", "transformer"])
def test_an_edit_of_the_data_config_is_taken_or_refused_on_a_resume(train, toy, model):
    def resume(text, *more, steps=2, **status):
        Path("my.yaml").write_text(text)
        return train(
            "data=my.yaml", "ckpt_path=last", *ONE_STEP, f"trainer.max_steps={steps}", *more, **status
        )

    text = OWN.format(train=toy) + 'val: "0.2"\nedges: null\n'
    resume(text + "batch_size: 8", f"model={model}", "seed=3", steps=1)
    for edited, key in (
        (text.replace("part_deta", "part_dphi"), "nodes"),
        (text.replace("0.2", "0.1"), "val"),
    ):
        assert f"data.{key} is " in resume(edited, status=1)
    assert "data.cut is label < 5" in resume(text + "cut: label < 5", status=1)
    assert "if_changed=new_epoch" in resume(text + "node_budget: 900", status=1)
    assert "data.batch_size is unset" in resume(text, status=1)
    assert "seed (3 -> 4)" in resume(text + "batch_size: 8", "seed=4", status=1)
    resume(text + "batch_size: 16")
    assert (saved_data()["batch_size"], saved_data()["seed"], saved_data()["val"]) == (16, 3, 0.2)
    resume(
        text + "batch_size: 16\ncut: label < 5", "data.cut='label < 5'", "data.if_changed=new_epoch", steps=3
    )
    train("ckpt_path=last", *ONE_STEP, "trainer.max_steps=4")
    assert (saved_data()["batch_size"], saved_data()["cut"], checkpoint()["epoch"]) == (16, "label < 5", 1)


def test_a_resume_takes_a_data_config_that_is_spelt_otherwise_but_means_the_same(train, toy):
    def resume(more, steps, **status):
        Path("my.yaml").write_text(OWN.format(train=toy) + more)
        command = ["data=my.yaml", "model=deepsets", "ckpt_path=last", *ONE_STEP]
        return train(*command, f"trainer.max_steps={steps}", **status)

    resume("define: {pt: jet_pt}\ncut: pt>0\nmissing: .nan", steps=1)
    assert "data.define is " in resume("define: {pt: jet_energy}\ncut: pt>0\nmissing: .nan", 2, status=1)
    assert "data.cut is pt >" in resume("define: {pt: jet_pt}\ncut: pt >\nmissing: .nan", 2, status=1)
    assert "data.missing is raise" in resume("define: {pt: jet_pt}\ncut: pt>0", 2, status=1)
    resume("define: {pt: jet_pt}\ncut: {all: (jet_pt > 0)}\nmissing: .nan", steps=2)
    assert (saved_data()["cut"], checkpoint()["global_step"]) == ("pt>0", 2)


def test_edges_that_the_model_has_no_use_for_need_not_be_valid(train, toy):
    train(f"data.train={toy}", "model=deepsets", "data.nodes.pos=null", *ONE_STEP)
    assert saved_data().get("edges") is None


def test_a_sweep_refuses_a_url_with_a_secret_as_hydra_would_save_it(train):
    refusal = train("data.train='nostore://SECRET@host/a.parquet'", "seed=1,2", "--multirun", status=1)
    assert "oc.env" in refusal and "SECRET" not in refusal


def test_a_new_run_keeps_the_checkpoints_of_an_earlier_one_in_its_folder(train, toy):
    train(f"data.train={toy}", *ONE_STEP)
    first = Path(LAST).read_bytes()
    printed = train(f"init_from={LAST}", *ONE_STEP)
    assert Path("run/earlier_checkpoints_1/last.ckpt").read_bytes() == first != Path(LAST).read_bytes()
    assert "earlier_checkpoints_1" in printed

    train("ckpt_path=last", "trainer.max_steps=2", "trainer.limit_val_batches=1")
    assert checkpoint()["global_step"] == 2 and not Path("run/earlier_checkpoints_2").exists()


def test_a_split_may_refer_to_the_files_of_the_checkpoint(train, toy):
    train(f"data.train={toy}", "data.val=null", *ONE_STEP)
    train(
        "stage=predict", f"ckpt_path={LAST}", "data.predict=${data.train}", "predictions.path=scores.parquet"
    )
    assert pq.read_metadata("scores.parquet").num_rows == 300


def test_first_mistakes_on_the_command_line_are_shown_mended(train, toy):
    assert "Write model.lr=..." in train(f"data.train={toy}", "+lr=0.1", status=1)
    train(f"data.train={toy}", "+lr=0.1", "model.lr=${lr}", *ONE_STEP)
    assert checkpoint()["hyper_parameters"]["lr"] == 0.1

    assert "\"data.cut='jet_pt>600'\"" in train(f"data.train={toy}", "data.cut=jet_pt>600", status=1)
    train(f"data.train={toy}", "data.cut='jet_pt>600'", *ONE_STEP)
    assert saved_data()["cut"] == "jet_pt>600"

    ak.to_parquet(ak.Array({"price": [[1.0], [2.0]], "label": [0, 1]}), "shop.parquet")
    for mistake in ("data=shop.parquet", "data.train=shop.parquet"):
        assert "jaggraph inspect shop.parquet --config > my.yaml" in train(mistake, status=1)
