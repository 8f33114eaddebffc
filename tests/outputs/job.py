"""Predicts on two processes that do not split the events evenly."""

import sys
from pathlib import Path

from lightning.pytorch.strategies import DDPStrategy

from jaggraph import PredictionWriter
from tests.loader.lightning.recorder import Recorder, end_job, quiet_trainer
from tests.reference import sized_module


class OneReplica(DDPStrategy):
    """Gives both ranks the same events, as tensor parallelism does."""

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": 1, "rank": 0}


def main(folder):
    cases = {"replica": (OneReplica(), None), "one": ("ddp", "id == 4"), "none": ("ddp", "id < 0")}
    for name, (strategy, cut) in cases.items():
        writer = PredictionWriter(folder / f"{name}.parquet", per_node=["node"], columns=["id"])
        data = sized_module(predict=folder / "in.parquet", cut=cut, batch_size=4)
        trainer = quiet_trainer(devices=2, strategy=strategy, callbacks=[writer])
        trainer.predict(Recorder(), data, return_predictions=False)
        assert (folder / f"{name}.parquet").exists()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    end_job()
