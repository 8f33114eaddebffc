"""A Fabric loop on two processes, which saves mid-epoch and then resumes with a new loader."""

import json
import sys
from pathlib import Path

from lightning import Fabric, seed_everything

from tests.loader.lightning.recorder import end_job
from tests.reference import sized_module


def main(folder):
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    seed_everything(7 + fabric.global_rank)  # The ranks must still agree on the order.

    def loader():
        return sized_module(train=folder / "data.parquet", batch_size=5, shuffle_buffer=20).train_dataloader()

    if fabric.global_rank == 0:
        len(loader())  # which must not put the ranks out of step
    first, second, unbroken = loader(), loader(), []
    for _ in range(2):
        for batch in first:
            unbroken.append(batch.entry.tolist())
            if len(unbroken) == 2:
                fabric.save(folder / "saved.ckpt", {"loader": first})
    fabric.load(folder / "saved.ckpt", {"loader": second})
    resumed = [batch.entry.tolist() for _ in range(2) for batch in second]
    (folder / f"rank{fabric.global_rank}.json").write_text(json.dumps([unbroken, resumed]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    end_job()
