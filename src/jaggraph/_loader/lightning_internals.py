"""Everything that relies on Lightning's private parts, but for those of `lightning_counters.py`.

tests/loader/lightning/test_internals.py has a test for each, which fails by name when Lightning changes.
"""

from collections.abc import Callable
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
    loop = trainer._active_loop
    fetcher: Any = None if loop is None else loop._data_fetcher
    if hooks.datamodule is not module or not isinstance(fetcher, _PrefetchDataFetcher):
        return []
    iterator = fetcher.combined_loader._iterator
    return list(iterator.iterators) if iterator is not None else []


def through_batch_hooks(trainer: Trainer, batch: Any) -> Any:
    """A batch as a step gets it: cast, on the model's device, and through the user's hooks around that."""
    model = trainer.lightning_module
    batch = model._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return trainer.strategy.batch_to_device(batch, model.device)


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
