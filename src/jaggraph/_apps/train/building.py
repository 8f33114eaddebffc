"""Builds the data module and the model, anew or from a checkpoint."""

from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from lightning.pytorch import LightningModule
from omegaconf import DictConfig, OmegaConf

from jaggraph import EventDataModule
from jaggraph._apps.train import checkpoints, fine_tuning, modules, settings
from jaggraph._apps.train.labels import count_classes
from jaggraph._apps.train.settings import Settings
from jaggraph._apps.train.targets import check_keys, factory
from jaggraph._apps.train.toy import toy_jets
from jaggraph._settings.options import is_fraction

_SPLIT_OF = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


def new(config: DictConfig, storage_options: DictConfig) -> tuple[LightningModule, EventDataModule]:
    given, make_model = settings.from_config(config), modules.model_factory(config)
    if given.get("train") is None:
        if HydraConfig.get().runtime.choices.get("data") != "jets":
            raise ValueError("data.train is not set. Add data.train=FILES: a file, folder, glob or URL.")
        given["train"] = str(toy_jets(Path(config.toy_folder).absolute()))
        print(f"No data.train was given, so these are toy jets: {given['train']}")
    if _ignores_edges(make_model, given):
        given["edges"] = None
    data, arguments = _new_data(given, storage_options)
    return _new_model(make_model, data, arguments), data


def _new_data(given: Settings, storage_options: DictConfig) -> tuple[EventDataModule, Settings]:
    make = _data_factory(given, storage_options)
    return make.func(
        **{key: value for key, value in make.keywords.items() if value is not None}
    ), make.keywords


def _new_model(make: Any, data: EventDataModule, arguments: Settings) -> LightningModule:
    def classes() -> int | None:
        data.preview("train")  # a mistake in the settings should not wait for the scan
        if (None, "y") in data._catalog.recipe.standardized:
            return None
        return count_classes(arguments, per_edge=make.keywords.get("per_edge") is not False)

    return modules.new(make, data, classes)


def fine_tuned(
    config: DictConfig, storage_options: DictConfig, path: str
) -> tuple[LightningModule, EventDataModule]:
    """A new run from a checkpoint's weights and scaling; and without `data=`, from its data settings."""
    checkpoint = checkpoints.read(path, "init_from")
    saved_model, saved_data = (
        dict(checkpoint.get("hyper_parameters", {})),
        checkpoint["datamodule_hyper_parameters"],
    )
    if settings.is_typed("data"):
        given = settings.from_config(config)
    else:
        # Its files are not the new run's, but it may hold out the same fractions.
        kept = {
            k: v
            for k, v in saved_data.items()
            if k not in ("val", "test", "predict", "mix", "seed") or is_fraction(v)
        }
        given = settings.from_checkpoint(
            config, kept | {"seed": config.seed, "val": kept.get("val", config.data.val)}
        )
    make_model = fine_tuning.model_factory(config, saved_model)
    if _ignores_edges(make_model, given):
        given["edges"] = None
    data, arguments = _new_data(given, storage_options)
    fine_tuning.take_scaling(data, checkpoint)
    model = _new_model(make_model, data, arguments)
    fine_tuning.take_weights(model, checkpoint["state_dict"])
    return model, data


def _ignores_edges(make_model: Any, given: Settings) -> bool:
    is_not_edgeconv = make_model.keywords.get("network") not in (None, "edgeconv")
    return modules.is_reference(make_model.func) and is_not_edgeconv and not settings.has_edge_labels(given)


def restored(
    config: DictConfig, storage_options: DictConfig, path: str
) -> tuple[LightningModule, EventDataModule]:
    saved_model, saved_data = checkpoints.saved_settings(path)
    given = settings.from_checkpoint(config, saved_data)
    if settings.is_typed("data"):
        composed: Any = OmegaConf.to_container(config.data, resolve=True)
        edited, used = (
            _data_factory(each, storage_options).keywords for each in (composed | {"train": None}, given)
        )
        settings.refuse_edits(edited, used, saved_model)
        if config.stage == "fit":
            settings.refuse_deletions(edited, used)
    split = _SPLIT_OF[config.stage]
    if given.get(split) is None:
        raise ValueError(f"stage={config.stage} needs data.{split}. Add data.{split}=FILES.")
    if config.stage == "predict" and "network" in saved_model:
        given = settings.without_target(given)
    make = _data_factory(given, storage_options)
    data = make.func.load_from_checkpoint(path, map_location="cpu", weights_only=True, **make.keywords)
    return modules.restored(config, data, path, saved_model), data


def merged_storage_options(given: Any, storage_options: DictConfig) -> Any:
    """The options that a config gives, and those that were kept from Hydra, as a dict or `None`."""
    return OmegaConf.to_container(OmegaConf.merge(given or {}, storage_options), resolve=True) or None


def _data_factory(given: Settings, storage_options: DictConfig) -> Any:
    check_keys("data", given, EventDataModule)
    options = merged_storage_options(given.get("storage_options"), storage_options)
    return factory(given | {"storage_options": options}, "data")
