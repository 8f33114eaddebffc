"""What loaders need to know of the Trainer, or of plain `torch.distributed` where there is none."""

import os
from typing import Any

import torch
import torch.distributed as distributed
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from jaggraph._errors import DataError
from jaggraph._lightning.internals import fit_position, transferred_iterators
from jaggraph._scan.team import Team


def _grouped() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _gather(value: Any) -> list[Any]:
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def team_of(trainer: Trainer | None) -> Team:
    """The ranks that can share work. Use it only in a Trainer's hook, which all ranks are sure to call."""
    if trainer is None or trainer.world_size == 1 or not _grouped():
        return Team()
    return Team(distributed.get_rank(), distributed.get_world_size(), _gather)


class TrainerHost:
    def __init__(self, module: LightningDataModule) -> None:
        self._module = module

    @property
    def trainer(self) -> Trainer | None:
        """The module's Trainer, while it runs."""
        trainer = self._module.trainer
        return trainer if trainer is not None and trainer.state.status == TrainerStatus.RUNNING else None

    @property
    def fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == TrainerFn.FITTING

    def ranks(self) -> tuple[int, int, int]:
        if trainer := self.trainer:
            # With tensor parallelism, several ranks hold one replica and must see the same batches.
            replicas = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
            return replicas["rank"], replicas["num_replicas"], trainer.num_devices
        if not _grouped():
            return 0, 1, 1
        world = distributed.get_world_size()
        return distributed.get_rank(), world, int(os.environ.get("LOCAL_WORLD_SIZE", world))

    def position(self) -> tuple[int, int] | None:
        """Read from Lightning's own counters, so that the two can never disagree."""
        if self.trainer is None or not self.fitting:
            return None
        epoch, done = fit_position(self.trainer)
        ended = done and done >= self.trainer.num_training_batches
        return 0 if self.trainer.overfit_batches else epoch, 2**62 if ended else done  # type: ignore[attr-defined]

    def epoch_length(self, steps: int) -> int:
        """How many of a loader's training batches `limit_train_batches` lets the Trainer take."""
        limit = self.trainer.limit_train_batches if self.trainer else 1.0
        return min(steps, limit) if isinstance(limit, int) else int(steps * limit)

    def check_steps(self, split: str, steps: int) -> None:
        """Refuses ranks with different numbers of batches if the model is sharded, as they would hang."""
        strategy = self.trainer.strategy if self.trainer else None
        sharded = isinstance(strategy, FSDPStrategy | ModelParallelStrategy) or (
            isinstance(strategy, DeepSpeedStrategy) and strategy.zero_stage_3
        )
        counts = team_of(self.trainer).gather(steps) if sharded else [steps]
        if min(counts) != max(counts):
            raise DataError(
                f"{split}: some ranks get {min(counts)} batch(es) and others {max(counts)}, because there "
                "are too few events to divide. A sharded model needs the same number on every rank. Use a "
                "larger batch_size or node_budget, fewer devices, or strategy='ddp'."
            )

    def device(self) -> torch.device | None:
        return self.trainer.strategy.root_device if self.trainer else None

    def transfers(self, iterator: object) -> bool:
        return self.trainer is not None and iterator in transferred_iterators(self.trainer, self._module)
