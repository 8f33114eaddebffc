"""The application in processes of its own: killed, and on two ranks."""

import subprocess
import time
from pathlib import Path

import pytest
import torch

from tests.apps.train.runs import COMMAND, LAST, QUIET, checkpoint, metrics


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(train, toy):
    arguments = [f"data.train={toy}", "model=deepsets", "data.batch_size=2", "trainer.max_epochs=1"]
    command = [*COMMAND, *QUIET, *arguments, "hydra.run.dir=run", "checkpoint_every_n_steps=1"]
    with subprocess.Popen(command) as process:
        while not Path(LAST).exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    stopped = checkpoint()["global_step"]
    resumed, unbroken = train(*arguments, "ckpt_path=last"), train(*arguments, folder="unbroken")
    expected = checkpoint("unbroken/checkpoints/last.ckpt")
    assert 0 < stopped < expected["global_step"] == checkpoint()["global_step"]
    torch.testing.assert_close(checkpoint()["state_dict"], expected["state_dict"])
    assert metrics(resumed) == metrics(unbroken)


def test_two_ranks_train_on_a_user_s_file_and_count_each_validation_event_once(train, toy):
    Path("my.yaml").write_text(f"""
        _target_: jaggraph.EventDataModule
        train: {toy}
        val: {toy}
        nodes:
          all: {{x: [part_energy, part_deta], pos: [part_deta, part_dphi]}}
          rare: {{x: [part_energy], cut: part_energy > 1000}}
        event: {{y: label}}
    """)
    arguments = ["data=my.yaml", "data.cut='jet_pt > 555'", "data.node_budget=1000", "trainer.max_epochs=2"]
    command = [*COMMAND, *QUIET, *arguments, "trainer.devices=2", "hydra.run.dir=run"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "Starting with 2 processes" in done.stdout + done.stderr and done.stdout.count("val_auc") == 1
    alone = metrics(train("stage=validate", f"ckpt_path={LAST}", folder="alone"))
    assert metrics(done.stdout) == pytest.approx(alone, abs=2e-4)


def test_the_first_run_prints_only_what_a_new_user_needs():
    short = ["trainer.max_steps=2", "trainer.accelerator=cpu", "trainer.enable_progress_bar=false"]
    done = subprocess.run([*COMMAND, *short], capture_output=True, text=True, timeout=600, check=True)
    first_words = [line.split()[0] for line in done.stdout.splitlines()]
    assert first_words == ["No", "Checkpoints", "val_accuracy:", "val_auc:", "val_loss:", "Checkpoint:"]
    expected = ("GPU available", "`Trainer.fit` stopped")
    assert [line for line in done.stderr.splitlines() if not any(text in line for text in expected)] == []
