"""Predicts on two ranks, is killed at seeded moments, and carries on with `skip_existing` until it is done.

Each try is a fork of this process, which spares importing torch again.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch

from jaggraph import EventDataModule, PredictionWriter
from tests.loader.lightning.recorder import Recorder, quiet_trainer


class Slow(Recorder):
    def predict_step(self, batch, index):
        time.sleep(0.02)
        return {"twice": 2 * batch["e"]}


def predict(folder, pattern):
    torch.manual_seed(0)
    data = EventDataModule(
        predict=folder / "in", explode="e", event={"e": "e"}, cut="label == 0", batch_size=5
    )
    writer = PredictionWriter(folder / pattern, columns=["id"], skip_existing=True)
    trainer = quiet_trainer(devices=2, strategy="ddp_fork", callbacks=[writer])
    trainer.predict(Slow(), data, return_predictions=False)


def main(folder, pattern):
    rng, seen = np.random.default_rng(0), []

    def outputs():
        return {
            path.name: f"{path.stat().st_ino} {path.stat().st_mtime_ns}"
            for path in (folder / "out").glob("[!.]*")
        }

    for killed in (True, True, True, False):
        before = len(outputs())
        if not (child := os.fork()):
            os.setsid()
            predict(folder, pattern)
            os._exit(0)
        if killed:
            while len(outputs()) == before:
                assert os.waitpid(child, os.WNOHANG) == (0, 0)
                time.sleep(0.002)
            time.sleep(rng.random() * 0.05)
            os.killpg(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == (signal.SIGKILL if killed else 0)
        seen.append(outputs())
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
