"""The loader's workers beside CUDA: they must not spoil a capture, and must survive being forked."""

import os
import time
from unittest.mock import patch

import psutil
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from jaggraph import EventDataModule
from tests.gpu_check.processes import Result
from tests.gpu_check.training import make_events

CAPTURE_SECONDS = 0.5  # for which a capture stays open, so that the workers build batches during it


def capture(device: str) -> Result:
    """Captures a CUDA graph in the first step of an epoch, and replays it for every batch."""
    for kind in ("processes", "threads"):
        with patch.dict(os.environ):
            os.environ.pop("JAGGRAPH_WORKERS", None)
            if kind == "threads":
                os.environ["JAGGRAPH_WORKERS"] = "threads"
            model = Capturing()
            _fit(model, _module(num_workers=2, augment=_slow), device)
        assert model.steps > 1, f"with {kind}, the epoch ended at the capture"
    done = "captured" if device == "cuda" else "ran eagerly"
    return Result("ok", f"{done} beside processes and beside threads")


def forked(device: str) -> Result:
    """Worker processes that start once CUDA is in use, against batches that are built in this process."""
    os.environ.pop("JAGGRAPH_WORKERS", None)
    torch.ones(1, device=device).item()  # initialises CUDA
    expected = _epoch(0, device)
    children = set(psutil.Process().children(recursive=True))
    found = _epoch(2, device)
    left_behind = set(psutil.Process().children(recursive=True)) - children
    assert not left_behind, f"processes outlive the epoch: {left_behind}"

    assert {int(batch.pop("pid")[0]) for batch in expected} == {os.getpid()}, "num_workers=0 used workers"
    builders = {int(batch.pop("pid")[0]) for batch in found}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert os.getpid() not in builders, "batches were built in the training process"
    return Result("ok", f"{len(found)} equal batches from {len(builders)} other process(es)")


def _epoch(num_workers: int, device: str) -> list[dict[str, torch.Tensor]]:
    """The tensors of each training batch, as the loader gives them to Lightning."""
    data = _module(num_workers, augment=_jitter_and_note_pid)
    _fit(Idle(), data, device)
    return data.kept


def _jitter_and_note_pid(batch, generator):
    batch.pos = batch.pos + torch.rand(batch.pos.shape, generator=generator)
    batch.pid = torch.full((batch.num_graphs,), os.getpid())
    return batch


def _slow(batch, generator):
    """Keeps the workers from finishing their read-ahead before the capture begins."""
    time.sleep(0.02)
    return batch


def _module(num_workers: int, augment) -> "KeepingModule":
    data = KeepingModule(
        train=make_events(ranks=8),
        nodes={"x": ["e"], "pos": ["u", "v"]},
        edges={"k": 4},
        node_budget=400,
        fixed_shapes=True,
        shuffle_buffer=500,
        augment=augment,
        num_workers=num_workers,
        seed=0,
    )
    data.kept = []
    return data


def _fit(model: LightningModule, data: EventDataModule, device: str) -> None:
    """One epoch. It takes a Trainer, since that is how a loader learns its device and so pins its batches."""
    trainer = Trainer(
        accelerator=device,
        devices=1,
        max_epochs=1,
        limit_val_batches=0,
        plugins=[LightningEnvironment()],  # even inside a SLURM or MPI job
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, data)


class KeepingModule(EventDataModule):
    """Keeps each batch's tensors in `kept`, and checks that they are pinned if they go to a GPU."""

    def on_before_batch_transfer(self, batch, dataloader_idx):
        tensors = batch.to_dict()
        if self.trainer.strategy.root_device.type == "cuda":
            loose = [name for name, tensor in tensors.items() if not tensor.is_pinned()]
            assert not loose, f"{loose} are not pinned"
        # Since they are kept, each batch needs new pinned memory, whose allocation spoils a capture.
        self.kept.append(tensors)
        return super().on_before_batch_transfer(batch, dataloader_idx)


class Idle(LightningModule):
    """Takes training batches, and learns nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return None

    def training_step(self, batch):
        pass


class Capturing(Idle):
    """Doubles `x` in a CUDA graph. The CPU has no graphs, and does it eagerly."""

    steps = 0

    def training_step(self, batch):
        if not self.steps:
            self.x = batch.x.clone()
            self.doubled = torch.empty_like(self.x)
            self.replay = self._captured()
        self.x.copy_(batch.x)
        self.replay()
        assert self.doubled.equal(2 * batch.x), f"the replay is wrong in step {self.steps}"
        self.steps += 1

    def _double(self) -> None:
        torch.mul(self.x, 2, out=self.doubled)

    def _captured(self):
        self._double()  # loads the kernel
        if self.x.is_cpu:
            time.sleep(CAPTURE_SECONDS)
            return self._double
        graph = torch.cuda.CUDAGraph()
        # In the default capture_error_mode, an unsafe CUDA call from any thread is an error.
        with torch.cuda.graph(graph):
            self._double()
            time.sleep(CAPTURE_SECONDS)
        return graph.replay
