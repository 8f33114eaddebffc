"""Everything that relies on Lightning's private parts, but for the counters that `counters.py` mends.

tests/loader/lightning/test_internals.py has a test for each, which fails by name when Lightning changes.

Mends the loop counters of a checkpoint before Lightning restores them.

The loader's position is Lightning's epoch and batch number. But left alone, Lightning counts an epoch that
`max_steps` cut short as done, counts an epoch twice if it is resumed at its end with `max_steps` set, and
after a resume from a last batch no longer recognises the middle of an epoch. A save on SLURM's requeue signal
can even come between two counters that belong together. So every checkpoint is brought to one of the two
states that resume rightly: inside an epoch, or between two.
"""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden


def fit_position(trainer: Trainer) -> tuple[int, int]:
    """The epoch that is being fitted, and the batches of it that a resumed run has already done."""
    loop: Any = trainer.fit_loop
    done = loop.epoch_loop.batch_progress.current.ready if loop.restarting else 0
    return loop.epoch_progress.current.processed, done


def epochs_begun(trainer: Trainer) -> tuple[int, int]:
    """How many epochs the fit loop has begun, and how many of them it has finished."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return epochs.ready, epochs.processed


def batches_begun(trainer: Trainer) -> int:
    """How many training batches the fit loop has begun, in all epochs."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.ready


def read_checkpoint(source: Any, weights_only: bool | None) -> dict[str, Any]:
    """A checkpoint's contents, from whatever `load_from_checkpoint` takes."""
    checkpoint: dict[str, Any] = _load(source, "cpu", weights_only)
    return checkpoint


def call_after_restoring(trainer: Trainer) -> None:
    """Has the Trainer call its data module's `_after_restoring` with the checkpoint, or `{}` if it has none.

    That is after `setup`, and before the loops' counters are restored. Lightning has no such hook.
    """
    connector: Any = trainer._checkpoint_connector
    # Unlike a closure, a partial can be pickled for a spawned process.
    connector.restore_datamodule = partial(_restore_datamodule, connector)


def _restore_datamodule(connector: Any) -> None:
    type(connector).restore_datamodule(connector)
    if hook := getattr(connector.trainer.datamodule, "_after_restoring", None):
        hook(connector._loaded_checkpoint)


def restored_hparams(trainer: Trainer | None) -> dict[str, Any]:
    """The data module's hyperparameters in the checkpoint that is being restored, if one is."""
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint if trainer else {}
    return dict(checkpoint.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY, {}))


def restored_fit_loop(trainer: Trainer) -> dict[str, Any] | None:
    """The fit loop's counters in the checkpoint that is being restored, if it has them."""
    loops = trainer._checkpoint_connector._loaded_checkpoint.get("loops")
    return loops["fit_loop"] if loops else None


def transferred_iterators(trainer: Trainer, module: LightningDataModule) -> list[Any]:
    """The iterators whose batches the Trainer will pass through `module.transfer_batch_to_device`.

    There are none if the Trainer was given loaders in place of the module, or if the model's step takes
    `dataloader_iter` and so moves its own batches.
    """
    hooks: Any = trainer._data_connector._datahook_selector
    fetcher: Any = trainer._active_loop and trainer._active_loop._data_fetcher
    if hooks.datamodule is not module or not isinstance(fetcher, _PrefetchDataFetcher):
        return []
    iterator = fetcher.combined_loader._iterator
    return list(iterator.iterators) if iterator is not None else []


def log_hyperparameters(module: LightningDataModule) -> None:
    """Has the Trainer give `module.hparams_initial` to its loggers, as `save_hyperparameters` would."""
    module._log_hyperparams = True


class NoLoaders(CombinedLoader):
    """No validation loaders. Lightning takes an empty list for one loader, and warns that it is empty."""

    def __init__(self) -> None:
        super().__init__([], "sequential")

    @property
    def flattened(self) -> list[Any]:
        return []

    @flattened.setter
    def flattened(self, loaders: list[Any]) -> None:
        pass


class ValidationHook:
    """Decorates `val_dataloader`, which then counts as undefined if neither data nor model validates.

    Lightning warns when only one of `val_dataloader` and `validation_step` is defined. It takes a function
    that wraps its own `val_dataloader` to be undefined.
    """

    def __init__(self, method: Callable[[Any], Any]) -> None:
        self._method = method

    def __get__(self, module: Any, owner: type | None = None) -> Callable[..., Any]:
        if module is None:
            return self._method
        hook: Callable[[], Any] = self._method.__get__(module)
        trainer = module.trainer
        if module.hparams.get("val") is not None or trainer is None:
            return hook
        if is_overridden("validation_step", trainer.lightning_module):
            return hook
        return wraps(LightningDataModule.val_dataloader)(lambda: hook())


_STAGES = ("ready", "started", "processed", "completed")
_BATCHES = "epoch_loop.batch_progress"


def mend(
    loop: dict[str, Any], saved: Mapping[str, Any], length: int, carry_on: Callable[[int, int], int | None]
) -> int:
    """Changes the counters in `loop`, and returns the epoch that the batch counters then belong to.

    Args:
        saved: The data module's state, which has the epoch's `length` and what `TrainerHost.moment` gave.
        length: The number of batches in an epoch now.
        carry_on: Is given the epoch and the batches done, and returns the batch to start from, or None to
            end the epoch. Lightning counts on from there to the usual length, so its epoch ends where the
            data does.
    """
    _settle_batch(loop, saved["stepped"])
    epochs, batches = loop["epoch_progress"], loop[_BATCHES]
    now, done = epochs["current"], batches["current"]["processed"]
    closed, tidy = now["processed"] == now["started"], done == batches["current"]["completed"]
    # The mark of the last batch is set when that is fetched, before it is counted.
    ended = done >= saved["length"] or (batches["is_last_batch"] and (closed or not tidy))
    opening = saved["opening"] or now["ready"] > now["started"]
    between = opening or ended or (closed and not done)
    epoch = now["ready"] - 1 if opening else now["started"] - (not between)
    start = carry_on(epoch, 0 if between else done)
    if ended and tidy and not (opening or closed) and length == saved["length"]:
        _enter_epoch(loop, epoch - 1, done, last=True)  # whose validation is still to come
        return int(epoch - 1)
    if between or start is None:
        _end_epoch(loop, epoch + (not between))
        return int(epoch - between)
    _enter_epoch(loop, epoch, start, last=False)
    return int(epoch)


def _settle_batch(loop: dict[str, Any], stepped: bool) -> None:
    """A batch that was under way counts as done if the optimizer had `stepped`, and else as not begun."""
    batches = loop[_BATCHES]
    total, current = batches["total"], batches["current"]
    # Each stage is counted in `total` first, and then in `current`.
    earlier = min(total[stage] - current[stage] for stage in _STAGES)
    if current["ready"] > current["processed"]:
        if stepped:
            current.update(started=current["ready"], processed=current["ready"])
        else:
            current.update(dict.fromkeys(_STAGES, current["processed"]))
            batches["is_last_batch"] = False
        automatic = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        for steps in (automatic, loop["epoch_loop.manual_optimization.optim_step_progress"]):
            for scope in steps.values():
                scope.update(dict.fromkeys(scope, scope["ready" if stepped else "completed"]))
    total.update({stage: earlier + current[stage] for stage in _STAGES})


def _enter_epoch(loop: dict[str, Any], epoch: int, start: int, last: bool) -> None:
    batches = loop[_BATCHES]
    jump = start - batches["current"]["processed"]
    batches.update(current={stage: batches["current"][stage] + jump for stage in _STAGES}, is_last_batch=last)
    for scope in loop["epoch_progress"].values():
        scope.update(ready=epoch + 1, started=epoch + 1, processed=epoch, completed=epoch)
    _restart_validation(loop)


def _end_epoch(loop: dict[str, Any], epochs_done: int) -> None:
    batches = loop[_BATCHES]
    if batches["total"]["processed"] > batches["total"]["completed"]:
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
    batches["total"] = dict.fromkeys(_STAGES, batches["total"]["processed"])
    batches.update(current=dict.fromkeys(_STAGES, 0), is_last_batch=False)
    for scope in loop["epoch_progress"].values():
        scope.update(dict.fromkeys(_STAGES, epochs_done))
    _restart_validation(loop)


def _restart_validation(loop: dict[str, Any]) -> None:
    """Lightning would skip as many validation batches as were done, but keeps none of their results."""
    loop["epoch_loop.val_loop.batch_progress"].update(current=dict.fromkeys(_STAGES, 0), is_last_batch=False)
