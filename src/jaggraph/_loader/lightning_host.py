"""What loaders need to know of the Trainer, or of plain `torch.distributed` where there is none.

That is the ranks, the seed, the position and the precision.
"""

import os
from collections import Counter
from collections.abc import Sized
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as distributed
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from jaggraph._batch.view import each_tensor
from jaggraph._errors import DataError
from jaggraph._loader.lightning_internals import (
    batches_begun,
    epochs_begun,
    fit_position,
    transferred_iterators,
)
from jaggraph._workers import Team

_PAST_THE_END = 2**62


def _has_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _gather(value: Any) -> list[Any]:
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def team_of(trainer: Trainer | None, workers: int = 0) -> Team:
    """The ranks that can share work. Use it only in a Trainer's hook, which all ranks are sure to call."""
    if trainer is None or trainer.world_size == 1 or not _has_process_group():
        return Team(workers=workers)
    return Team(distributed.get_rank(), distributed.get_world_size(), _gather, workers)


class TrainerHost:
    """The `Host` of a data module's loaders, with or without a Trainer."""

    def __init__(self, module: LightningDataModule) -> None:
        self._module = module
        self._seed = 0
        self._seed_fixed = False  # against later calls of `seed_everything`
        self._seed_agreed = False  # among the ranks
        self._counted_epoch: int | None = None  # the epoch that Lightning's batch counters are of
        self._stepped_batch: int | None = None  # the batch of the latest optimizer step, among all batches
        self._hooks: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_hooks": []}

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
        if not _has_process_group():
            return 0, 1, 1
        world = distributed.get_world_size()
        return distributed.get_rank(), world, int(os.environ.get("LOCAL_WORLD_SIZE", world))

    def seed(self) -> int:
        return self._seed if self._seed_fixed else _global_seed(self._seed)

    def fix_seed(self, files: str) -> None:
        self._seed = self.seed()
        self._seed_fixed = True
        if _has_process_group() and not self._seed_agreed:
            self.use_seed(_seed_of_rank_zero(self._seed, files))

    def use_seed(self, seed: int) -> None:
        self._seed = seed
        self._seed_fixed = True
        self._seed_agreed = True

    def start_fit(self) -> None:
        """Looks at `seed_everything` again. All ranks must call this."""
        self.use_seed(team_of(self.trainer).gather(_global_seed(self._seed))[0])
        self._counted_epoch = self._stepped_batch = None

    def watch(self, epoch: int) -> None:
        """Notes that Lightning now counts the batches of `epoch`, and follows the optimizers' steps."""
        self._counted_epoch = epoch
        self.stop_watching()
        optimizers = self.trainer.optimizers if self.trainer else []
        for optimizer in optimizers:
            with suppress(AttributeError):  # as for DeepSpeed's, which take no hooks
                self._hooks.append(optimizer.register_step_post_hook(self._note_step))

    def stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _note_step(self, *_: Any) -> None:
        self._stepped_batch = batches_begun(self.trainer) if self.trainer else None

    def moment(self, trainer: Trainer) -> dict[str, bool]:
        """What Lightning's counters do not tell, if a signal has a checkpoint saved at any line of its loops.

        `stepped`: the weights have learnt from the latest batch. `opening`: an epoch has begun, but the batch
        counters may still be those of the one before.
        """
        begun, finished = epochs_begun(trainer)
        return {
            "stepped": self._stepped_batch == batches_begun(trainer),
            "opening": finished < begun and self._counted_epoch != begun - 1,
        }

    def position(self) -> tuple[int, int] | None:
        """Read from Lightning's own counters, so that the two can never disagree."""
        if self.trainer is None or not self.fitting:
            return None
        epoch, done = fit_position(self.trainer)
        self.watch(epoch)
        if done and done >= self.trainer.num_training_batches:
            done = _PAST_THE_END  # The loader may have more batches than `limit_train_batches` allows.
        if self.trainer.overfit_batches:  # type: ignore[attr-defined]
            epoch = 0
        return epoch, done

    def epoch_length(self, steps: int) -> int:
        """How many of a loader's training batches `limit_train_batches` lets the Trainer take."""
        limit = self.trainer.limit_train_batches if self.trainer else 1.0
        return min(steps, limit) if isinstance(limit, int) else int(steps * limit)

    def cuts_short(self, steps: int) -> bool:
        return self.trainer is not None and self.fitting and self.trainer.num_training_batches < steps

    def check_steps(self, split: str, loader: Sized) -> None:
        """Refuses ranks with different numbers of batches if the model is sharded, as they would hang."""
        strategy = self.trainer.strategy if self.trainer else None
        sharded = isinstance(strategy, FSDPStrategy | ModelParallelStrategy) or (
            isinstance(strategy, DeepSpeedStrategy) and strategy.zero_stage_3
        )
        if not sharded:
            return
        counts = team_of(self.trainer).gather(len(loader))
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

    def skipping_cast(self, batch: Any) -> Any:
        return skipping_cast(batch, self.trainer.precision_plugin) if self.trainer else batch


# The seed of a data module that was given none is rank 0's `seed_everything` value, or else 0.

# All ranks begin training on some files equally often, so this numbers those runs alike.
_RUNS: Counter[str] = Counter()


def _global_seed(otherwise: int) -> int:
    """What `seed_everything` was last given in this process."""
    return int(os.environ.get("PL_GLOBAL_SEED", otherwise))


def _seed_of_rank_zero(seed: int, files: str) -> int:
    """Ranks are often seeded apart, but must agree on the order.

    It goes through the process group's store and not a broadcast, so that rank 0 waits for no other.
    """
    if distributed.get_backend() == "fake":  # torch's dry run, which has no other ranks
        return seed
    _RUNS[files] += 1
    store = distributed.distributed_c10d._get_default_store()
    key = f"jaggraph/seed/{files}/{_RUNS[files]}"
    if distributed.get_rank() == 0:
        store.set(key, str(seed))
    return int(store.get(key))


# Lightning casts the tensors of a dict to its precision before any hook sees them, which would round the
# positions that `on_device` edges are found from. So the loader has that cast skipped, and the data module
# casts later.


class _SkipsOneCast(Tensor):
    """`to(dtype)` gives the same values as a plain tensor, so no hook ever meets this class."""

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        plain = self.as_subclass(Tensor)
        return plain if args and isinstance(args[0], torch.dtype) else plain.to(*args, **kwargs)


def _casts(plugin: Precision) -> bool:
    dtypes = torch.float32, torch.float64
    return any(plugin.convert_input(torch.empty(0, dtype=dtype)).dtype != dtype for dtype in dtypes)


def skipping_cast(batch: Any, plugin: Precision) -> Any:
    """A batch for which `plugin.convert_input` gives back `batch`. Lightning does not cast graphs."""

    def marked(tensor: Tensor) -> Tensor:
        return tensor.as_subclass(_SkipsOneCast) if tensor.is_floating_point() else tensor

    return apply_to_collection(batch, Tensor, marked) if _casts(plugin) else batch


def in_precision(batch: Any, plugin: Precision) -> Any:
    """The batch in the plugin's precision. A tensor is float64 only if the user asked, so it stays."""
    if not _casts(plugin):
        return batch
    return each_tensor(
        batch, lambda tensor: tensor if tensor.dtype == torch.float64 else plugin.convert_input(tensor)
    )
