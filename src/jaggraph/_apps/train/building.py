"""Builds the model and the data module of a run: `new`, `fine_tuned` or `restored`.

`storage_options` are always those that `command_line` has kept from Hydra.
"""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from omegaconf import DictConfig, OmegaConf

from jaggraph import DataError, EventDataModule
from jaggraph._apps.train import checkpoints, edits, fine_tuning, labels, modules, settings
from jaggraph._apps.train.command_line import how_to_make_config
from jaggraph._apps.train.overrides import chosen_option, is_typed
from jaggraph._apps.train.settings import SettingsDict
from jaggraph._apps.train.targets import Factory, check_keys, factory
from jaggraph._apps.train.toy import toy_jets
from jaggraph.core import NoColumn

_SPLIT_OF_STAGE = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


def new(config: DictConfig, storage_options: DictConfig) -> tuple[LightningModule, EventDataModule]:
    """Builds a run from the config alone."""
    data_settings = settings.from_config(config)
    make_model = modules.model_factory(config)
    if data_settings.get("train") is None:
        data_settings["train"] = _toy_source(config)
    data_settings = _without_unused_edges(data_settings, make_model)

    make_data = _data_factory(data_settings, storage_options)
    data = _new_data(make_data)
    try:
        model = _new_model(make_model, data, make_data.keywords)
    except NoColumn as error:
        files = config.data.train
        if is_typed("data") or not isinstance(files, str):
            raise
        advice = f"The settings are those of the default config, jets. {how_to_make_config(files)}"
        raise DataError(f"{error} {advice}") from error
    return model, data


def fine_tuned(
    config: DictConfig, storage_options: DictConfig, path: str
) -> tuple[LightningModule, EventDataModule]:
    """Builds a new run from the weights and scaling of the checkpoint at `path`, for `init_from`."""
    checkpoint = checkpoints.read(path, "init_from")
    saved_model, saved_data = checkpoints.saved_settings(checkpoint)
    data_settings = settings.for_fine_tuning(config, saved_data)
    make_model = fine_tuning.model_factory(config, saved_model)
    data_settings = _without_unused_edges(data_settings, make_model)

    make_data = _data_factory(data_settings, storage_options)
    data = _new_data(make_data)
    data.prepare_fine_tuning(checkpoint)
    model = _new_model(make_model, data, make_data.keywords)
    fine_tuning.take_weights(model, checkpoint["state_dict"])
    return model, data


def restored(
    config: DictConfig, storage_options: DictConfig, path: str
) -> tuple[LightningModule, EventDataModule]:
    """Builds the run of the checkpoint at `path` again, to resume it or for a later stage."""
    saved_model, saved_data = checkpoints.saved_settings(checkpoints.read(path))
    data_settings = settings.from_checkpoint(config, saved_data)
    if is_typed("data"):
        _check_data_config(config, storage_options, data_settings, saved_model)

    split = _SPLIT_OF_STAGE[config.stage]
    if data_settings.get(split) is None:
        raise ValueError(f"stage={config.stage} needs data.{split}. Add data.{split}=FILES.")
    # A reference model predicts without its target. The user's own model may read it.
    if config.stage == "predict" and "network" in saved_model:
        data_settings = settings.without_target(data_settings)

    make_data = _data_factory(data_settings, storage_options)
    data_class: Any = make_data.func
    data = data_class.load_from_checkpoint(path, map_location="cpu", weights_only=True, **make_data.keywords)
    model = modules.restored(config, data, path, saved_model)
    return model, data


def _check_data_config(
    config: DictConfig, storage_options: DictConfig, data_settings: SettingsDict, saved_model: SettingsDict
) -> None:
    """Raises if the data config that the command line names contradicts the restored `data_settings`."""
    composed: Any = OmegaConf.to_container(config.data, resolve=True)
    composed["train"] = None  # It may still be "???", and files are not compared.
    # A factory's keywords have any nested `_target_`, such as jaggraph.Nodes, instantiated.
    configured = _data_factory(composed, storage_options).keywords
    in_force = _data_factory(data_settings, storage_options).keywords
    edits.refuse_edits(configured, in_force, model_uses_edges=modules.may_use_edges(saved_model))
    if config.stage == "fit":
        edits.refuse_deletions(configured, in_force)


def _toy_source(config: DictConfig) -> str:
    """Returns the folder of toy jets, which stand in for `data.train` in the default config only."""
    if chosen_option("data") != "jets":
        raise ValueError("data.train is not set. Add data.train=FILES: a file, folder, glob or URL.")
    folder = toy_jets(Path(config.toy_folder).absolute())
    print(f"No data.train was given, so these are toy jets: {folder}")
    return str(folder)


def _without_unused_edges(data_settings: SettingsDict, make_model: Factory) -> SettingsDict:
    """Unsets `edges` if nothing reads them, and the model is not to classify them."""
    if not modules.makes_reference_model(make_model):
        return data_settings
    if modules.may_use_edges(make_model.keywords) or settings.has_edge_labels(data_settings):
        return data_settings
    if data_settings.get("graph_transform") or data_settings.get("batch_transform"):
        return data_settings  # They may turn the edges into features.
    return data_settings | {"edges": None}


def _data_factory(data_settings: SettingsDict, storage_options: DictConfig) -> Factory:
    """Returns the data module's class with all its arguments, among them the credentials."""
    check_keys("data", data_settings, EventDataModule)
    options = merged_storage_options(data_settings.get("storage_options"), storage_options)
    return factory(data_settings | {"storage_options": options}, "data")


def merged_storage_options(configured: Any, storage_options: DictConfig) -> Any:
    """Returns a config's own options, updated with those kept from Hydra, as a dict; or `None` if empty."""
    merged = OmegaConf.merge(configured or {}, storage_options)
    return OmegaConf.to_container(merged, resolve=True) or None


def _new_data(make_data: Factory) -> EventDataModule:
    """Makes the data module. Nulls are left out, so that its class's defaults apply."""
    arguments = {key: value for key, value in make_data.keywords.items() if value is not None}
    data: EventDataModule = make_data.func(**arguments)
    return data


def _new_model(make_model: Factory, data: EventDataModule, data_arguments: SettingsDict) -> LightningModule:
    """Makes a model with fresh weights, and scans the labels if it needs the number of classes."""

    def count_classes() -> int | None:
        data.preview("train")  # A mistake in the settings should not wait for the scan.
        if (None, "y") in data.recipe.standardized:
            return None  # A standardised target means regression.
        prefer_edge_labels = make_model.keywords.get("per_edge") is not False
        return labels.count_classes(data.recipe, data_arguments, prefer_edge_labels=prefer_edge_labels)

    return modules.new(make_model, data, count_classes)
