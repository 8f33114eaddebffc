"""Builds the data module and the model, anew or from a checkpoint."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from jaggraph import EventDataModule
from jaggraph._errors import did_you_mean
from jaggraph._train import checkpoints, settings
from jaggraph._train.labels import count_classes
from jaggraph._train.settings import Settings
from jaggraph._train.toy import toy_jets
from jaggraph.models import EventModel

_SPLIT_OF = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


def factory(config: Any, group: str) -> Any:
    """The `_target_` of `config` as a `partial`, so that its own errors are not wrapped in Hydra's."""
    try:
        return instantiate(config, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise ValueError(f"{group}: {error}") from None


def check_keys(group: str, keys: Iterable[str], target: Callable[..., Any]) -> None:
    known = inspect.signature(target).parameters
    for key in keys:
        if key not in known and not key.startswith("_"):
            raise ValueError(f'{group}: unknown key "{key}". {did_you_mean(key, known)}')


def new(config: DictConfig, storage_options: DictConfig) -> tuple[EventModel, EventDataModule]:
    given = settings.from_config(config)
    if given.get("train") is None:
        if HydraConfig.get().runtime.choices.get("data") != "jets":
            raise ValueError("data.train is not set. Add data.train=FILES: a file, folder, glob or URL.")
        given["train"] = str(toy_jets(Path(config.toy_folder).absolute()))
        print(f"No data.train was given, so these are toy jets: {given['train']}")
    make = _data_factory(given, storage_options)
    data = make.func(**{key: value for key, value in make.keywords.items() if value is not None})
    check_keys("model", config.model, EventModel)
    outputs = config.model.get("outputs")
    if outputs is None:
        # A mistake in the settings should not wait for the scan.
        data.preview("train")
        outputs = count_classes(make.keywords)
    return factory(config.model, "model")(data, outputs=outputs), data


def restored(
    config: DictConfig, storage_options: DictConfig, path: str
) -> tuple[EventModel, EventDataModule]:
    saved_model, saved_data = checkpoints.saved_settings(path)
    _check_model(config, saved_model)
    given = settings.from_checkpoint(config, saved_data)
    split = _SPLIT_OF[config.stage]
    if given.get(split) is None:
        raise ValueError(f"stage={config.stage} needs data.{split}. Add data.{split}=FILES.")
    if config.stage == "predict":
        given = settings.without_target(given)
    make = _data_factory(given, storage_options)
    data = make.func.load_from_checkpoint(path, map_location="cpu", weights_only=True, **make.keywords)
    return EventModel.load_from_checkpoint(path, map_location="cpu", weights_only=True), data


def _data_factory(given: Settings, storage_options: DictConfig) -> Any:
    check_keys("data", given, EventDataModule)
    options = OmegaConf.merge(given.get("storage_options") or {}, storage_options)
    return factory(given | {"storage_options": OmegaConf.to_container(options, resolve=True) or None}, "data")


def _check_model(config: DictConfig, saved: Settings) -> None:
    """Refuses a model on the command line that is not the checkpoint's, rather than ignoring it."""
    typed = settings.overrides(config, "model")
    if any(override.startswith("model=") for override in HydraConfig.get().overrides.task):
        typed["network"] = config.model.network
    for key, value in typed.items():
        if value is not None and value != saved.get(key):
            raise ValueError(
                f"model.{key} is {saved.get(key)} in the checkpoint, and cannot become {value}. Leave it out."
            )
