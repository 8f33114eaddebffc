"""A job for several processes, each of which writes down what it saw."""

import json
import os
import signal
import sys
from pathlib import Path

from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from jaggraph import DataError, PredictionWriter
from tests.loader.lightning.recorder import Recorder, end_job, noise, quiet_trainer
from tests.reference import sized_module


class Killer(Callback):
    def on_train_batch_start(self, trainer, model, batch, index):
        if trainer.global_step == 7:
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def main(folder, task, nodes):
    seed_everything(int(os.environ.get("LOCAL_RANK", 0)) + int(os.environ.get("RANK", 0)))  # ranks differ
    common = {"train": folder / "data", "val": folder / "data", "cut": "not 57 <= id", "shuffle_buffer": 20}
    sizes = {"events": {"batch_size": 6}, "budget": {"node_budget": 30}}
    seen = {}

    def trainer(**more):
        return quiet_trainer(devices=2 // nodes, num_nodes=nodes, strategy="ddp", max_epochs=3, **more)

    def fit(name, data, checkpoint=None, **more):
        model, fitting = Recorder(one_cycle=True), trainer(**more)
        fitting.fit(model, data, ckpt_path=checkpoint)
        seen[name] = {"trained": model.trained, "validated": model.validated[-1]}
        seen[name] |= {
            "mean": fitting.callback_metrics["mean"].item(),
            "state": data.state_dict()["statistics"],
        }
        return fitting

    def module(size, **more):
        return sized_module(
            **common | {"nodes": {"x": ["e"], "standardize": True}, "augment": noise} | size | more
        )

    if task == "killed":
        saver = ModelCheckpoint(folder, "saved", every_n_train_steps=1, enable_version_counter=False)
        fit("killed", module(sizes["events"]), callbacks=[saver, Killer()])
    for name, size in sizes.items():
        rank = fit(name, module(size)).global_rank
    fit("resumed", module(sizes["events"]), folder / "saved.ckpt" if task == "resumed" else None)
    fit("tiny", module({"batch_size": 64}, cut={"all": common["cut"], "val": "id < 7"}))
    for name, more in {"few": {"cut": "id == 0"}, "broken": {"cut": "sum(e + e[e < 55]) > 0"}}.items():
        try:
            trainer().validate(
                Recorder(),
                module(
                    {},
                    train=None,
                    nodes={"x": ["e"]},
                    val={str(n): folder / f"data/{n}.parquet" for n in (0, 2)},
                    **more,
                ),
            )
        except DataError as error:
            seen[name] = str(error)
    writer = PredictionWriter(folder / "scores.parquet", per_node=["node"], columns=["id"])
    data = sized_module(predict=folder / "data", cut="id % 4", nodes={"x": "e", "limit": 2}, batch_size=4)
    trainer(callbacks=[writer]).predict(Recorder(), data, return_predictions=False)
    (folder / f"rank{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
    end_job()
