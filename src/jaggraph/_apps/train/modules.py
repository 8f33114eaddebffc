"""Makes the LightningModule that `model._target_` names.

The target is one of three things:

- `EventModel.for_data`, which gives a reference model: one of the networks that come with jaggraph.
- The user's own LightningModule class. It is called with the config's keys.
- The user's own function. It is called with the data module, and then the config's keys.
"""

import inspect
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from omegaconf import DictConfig, OmegaConf

from jaggraph import EventDataModule
from jaggraph._apps.train import checkpoints
from jaggraph._apps.train.overrides import chosen_option, is_typed, typed_values
from jaggraph._apps.train.settings import SettingsDict
from jaggraph._apps.train.targets import Factory, check_keys, factory
from jaggraph.models import EventModel

_SHIPPED_CONFIGS = ("edgeconv", "deepsets", "transformer", "gru")


def model_settings(config: DictConfig) -> SettingsDict:
    """Returns the keys under `model`. The user's own class gets none of a reference model's defaults."""
    configured: Any = OmegaConf.to_container(config.model, resolve=True, throw_on_missing=True)
    if chosen_option("model") not in _SHIPPED_CONFIGS:
        return dict(configured)
    target = factory({"_target_": configured.get("_target_")}, "model").func
    if not _is_module_class(target):
        return dict(configured)
    typed_keys = {dotted_key.partition(".")[0] for dotted_key in typed_values(config, "model")}
    return {key: value for key, value in configured.items() if key == "_target_" or key in typed_keys}


def typed_model_settings(config: DictConfig) -> SettingsDict:
    """Returns the model's settings that the command line chooses. `model=gru` chooses the `network`."""
    typed = typed_values(config, "model")
    if is_typed("model"):
        typed["network"] = config.model.get("network")
    return typed


def model_factory(config: DictConfig) -> Factory:
    """Returns the config's target with its keys, which have been checked."""
    make_model = factory(model_settings(config), "model")
    # `for_data` takes any key, and passes it on to the class.
    receiver = EventModel if makes_reference_model(make_model) else make_model.func
    check_keys("model", make_model.keywords, receiver)
    return make_model


def makes_reference_model(make_model: Factory) -> bool:
    return bool(make_model.func == EventModel.for_data)


def is_of_reference_model(saved: SettingsDict) -> bool:
    """Tells whether a checkpoint's hyperparameters are those of an `EventModel`."""
    return "network" in saved and "num_features" in saved


def may_use_edges(settings: SettingsDict) -> bool:
    """Tells whether a model with those settings may read edges. Of the reference networks, only one does."""
    return settings.get("network") in (None, "edgeconv")


def _is_module_class(target: Any) -> bool:
    return inspect.isclass(target) and issubclass(target, LightningModule)


def new(
    make_model: Factory, data: EventDataModule, count_classes: Callable[[], int | None]
) -> LightningModule:
    """Returns a model with fresh weights. `count_classes` is called only if the model needs `outputs`."""
    arguments = [] if _is_module_class(make_model.func) else [data]
    try:
        inspect.signature(make_model).bind(*arguments)
    except TypeError as error:
        raise ValueError(f"model: cannot call {make_model.func.__qualname__}: {error}") from None

    if _needs_outputs(make_model):
        model = make_model(*arguments, outputs=count_classes())
    else:
        model = make_model(*arguments)
    if not isinstance(model, LightningModule):
        raise ValueError(f"model._target_ must give a lightning.pytorch.LightningModule, not {type(model)}")
    return model


def _needs_outputs(make_model: Factory) -> bool:
    """Tells whether `outputs` is null. A reference model has that key even if its config leaves it out."""
    if "outputs" in make_model.keywords:
        return make_model.keywords["outputs"] is None
    return makes_reference_model(make_model)


def restored(config: DictConfig, data: EventDataModule, path: str, saved: SettingsDict) -> LightningModule:
    """Returns the model of the checkpoint at `path`, whose hyperparameters are `saved`.

    For safety, no class is imported by a name in the file. The config must name the user's own again.
    """
    make_model = model_factory(config)
    if _is_module_class(make_model.func):
        return _restored_user_class(make_model, path, saved)

    if is_of_reference_model(saved):
        typed = typed_model_settings(config)
        typed.pop("_target_", None)
        refuse_changes(typed, saved)
        return EventModel.load_from_checkpoint(path, map_location="cpu", weights_only=True)

    if makes_reference_model(make_model):
        raise ValueError(
            f"ckpt_path: {path} is not of a reference model. Name your own again, as when you trained it: "
            "model=FILE.yaml or model._target_=NAME."
        )

    # What remains is the user's own function.
    model = new(make_model, data, count_classes=lambda: saved.get("outputs"))
    model.load_state_dict(checkpoints.read(path)["state_dict"])
    return model


def _restored_user_class(make_model: Factory, path: str, saved: SettingsDict) -> LightningModule:
    """Loads the user's own class. The config supplies the arguments that the class did not save."""
    configured = make_model.keywords
    refuse_changes({key: value for key, value in configured.items() if key in saved}, saved)
    # A null in the config must not replace a saved value.
    arguments = {key: value for key, value in configured.items() if value is not None or key not in saved}
    model_class: Any = make_model.func
    model: LightningModule = model_class.load_from_checkpoint(
        path, map_location="cpu", weights_only=True, **arguments
    )
    return model


def refuse_changes(requested: SettingsDict, saved: SettingsDict) -> None:
    """Raises if a `requested` setting is not the checkpoint's, as it would otherwise be ignored."""
    for key, value in requested.items():
        if value is not None and value != saved.get(key):
            raise ValueError(
                f"model.{key} is {saved.get(key)} in the checkpoint, and cannot become {value}. Leave it out."
            )
