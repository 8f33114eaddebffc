"""Runs jobs on several numbers of ranks. The ranks are forked from here, so that torch is imported once."""

import json
import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path

import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from jaggraph import DataError
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.reference import sized_module

# The ranks, their batch size, and the step at which they are killed.
LAYOUTS = [(3, 8, 4), (2, 8, 9), (4, 5, None)]
SETTINGS = {
    "events": {},
    "budget": {"node_budget": 60, "mix": {"a": 1, "b": 2}, "epoch_size": 600},
    "drawn": {"reweight": {"by": "id < 85", "sample": True}, "epoch_size": 600},
}


def module(folder, name, batch_size):
    train = {group: folder / f"{group}.parquet" for group in "ab"}
    settings = SETTINGS[name] | ({} if name == "budget" else {"batch_size": batch_size})
    return sized_module(
        train=train, val=train, cut={"val": "id < 85"}, shuffle_buffer=50, num_workers=1, **settings
    )


def fit(folder, name, number, report):
    class Killer(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == last:
                report(trained=model.trained)
                trainer.strategy.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

    (world, batch_size, last), model = LAYOUTS[number], Recorder()
    saver = ModelCheckpoint(folder / name, str(number), every_n_train_steps=last)
    trainer = quiet_trainer(
        devices=world,
        strategy="ddp",
        max_epochs=2,
        num_sanity_val_steps=0,
        callbacks=[saver, Killer()] if last else [],
    )
    checkpoint = folder / name / f"{number - 1}.ckpt" if number else None
    trainer.fit(model, module(folder, name, batch_size), ckpt_path=checkpoint)
    report(trained=model.trained, validated=model.validated, length=trainer.num_training_batches)


class Sharded(Recorder):
    def configure_model(self):
        self.net = torch.nn.Linear(1, 2)
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def validation_step(self, batch, index):
        self.net(batch.x)
        self.validated[-1].append(batch.entry.tolist())


def evaluate(folder, report):
    def validate(name):
        strategy, model = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1), Sharded()
        trainer = quiet_trainer(devices=2, strategy=strategy, inference_mode=False)
        trainer.validate(model, sized_module(val=folder / f"{name}.parquet", node_budget=10))
        return model.validated[-1]

    found = {"small": validate("small")}
    try:
        validate("large")
    except DataError as error:
        found["large"] = str(error)
    data = sized_module(predict=folder / "small.parquet", cut="id == 3")
    predicted = quiet_trainer(devices=2, strategy="ddp").predict(Recorder(), data)
    report(predicted=[each["twice"].tolist() for each in predicted or []], **found)


def on_ranks(world, label, job, folder, *arguments):
    def main(rank):
        def report(**found):
            (folder / f"{label}-{rank}.json").write_text(json.dumps(found))

        os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        job(folder, *arguments, report)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = [multiprocessing.get_context("fork").Process(target=main, args=[rank]) for rank in range(world)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for setting in SETTINGS:
        # Compiles the kernels and imports what an optimizer needs, once for all ranks.
        quiet_trainer(max_steps=1, limit_val_batches=0).fit(Recorder(), module(root, setting, 8))
    for setting in SETTINGS:
        for stage, layout in enumerate(LAYOUTS):
            on_ranks(layout[0], f"{setting}-{stage}", fit, root, setting, stage)
    on_ranks(2, "evaluate", evaluate, root)
