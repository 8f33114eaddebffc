"""What the application's tests share."""

import re
import sys

import torch
from hydra import compose, initialize_config_module

COMMAND = [sys.executable, "-m", "jaggraph._apps.train"]
QUIET = ["trainer.enable_progress_bar=false", "trainer.accelerator=cpu", "trainer.num_sanity_val_steps=0"]
ONE_STEP = ["trainer.max_steps=1", "trainer.limit_val_batches=1"]
LAST = "run/checkpoints/last.ckpt"


def metrics(printed):
    return {name: float(value) for name, value in re.findall(r"^((?:val|test)_\S+): (\S+)$", printed, re.M)}


def checkpoint(path=LAST):
    return torch.load(path, weights_only=True)


def composed(*overrides):
    with initialize_config_module("jaggraph.configs", version_base="1.3"):
        return compose("train", list(overrides))
