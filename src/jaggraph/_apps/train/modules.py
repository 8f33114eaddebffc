"""Makes the LightningModule that `model._target_` names: a reference model, or one of the user's own."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from hydra.core.hydra_config import HydraConfig
from lightning.pytorch import LightningModule
from omegaconf import DictConfig, OmegaConf

from jaggraph import EventDataModule
from jaggraph._apps.train import checkpoints, settings
from jaggraph._apps.train.settings import Settings
from jaggraph._apps.train.targets import check_keys, factory
from jaggraph.models import EventModel


def model_settings(config: DictConfig) -> Settings:
    """The keys under `model`. A class of the user's own gets none of a reference model's defaults."""
    given: Any = OmegaConf.to_container(config.model, resolve=True, throw_on_missing=True)
    shipped = HydraConfig.get().runtime.choices.get("model") in ("edgeconv", "deepsets", "transformer", "gru")
    if not shipped or _takes_data(factory({"_target_": given.get("_target_")}, "model")):
        return dict(given)
    typed = {key.partition(".")[0] for key in settings.overrides(config, "model")}
    return {key: value for key, value in given.items() if key in typed | {"_target_"}}


def model_factory(config: DictConfig) -> "partial[Any]":
    """The target with its keys. A class takes just those; a function also takes the data module first."""
    make: partial[Any] = factory(model_settings(config), "model")
    check_keys("model", make.keywords, EventModel if is_reference(make.func) else make.func)
    return make


def is_reference(target: Any) -> bool:
    return bool(target == EventModel.for_data)


def _takes_data(make: "partial[Any]") -> bool:
    return not (inspect.isclass(make.func) and issubclass(make.func, LightningModule))


def new(
    make: "partial[Any]", data: EventDataModule, count_classes: Callable[[], int | None]
) -> LightningModule:
    """A model with fresh weights. The labels are scanned if it has the key `outputs`, and that is null."""
    unset = make.keywords.get("outputs", None if is_reference(make.func) else 0) is None
    arguments = [data] if _takes_data(make) else []
    try:
        inspect.signature(make).bind(*arguments)
    except TypeError as error:
        raise ValueError(f"model: cannot call {make.func.__qualname__}: {error}") from None
    model = make(*arguments, **{"outputs": count_classes()} if unset else {})
    if not isinstance(model, LightningModule):
        raise ValueError(f"model._target_ must give a lightning.pytorch.LightningModule, not {type(model)}")
    return model


def restored(config: DictConfig, data: EventDataModule, path: str, saved: Settings) -> LightningModule:
    """The checkpoint's model. `saved` are its hyperparameters. No class is imported by a name in the file."""
    make, loading = model_factory(config), {"map_location": "cpu", "weights_only": True}
    model: LightningModule
    if not _takes_data(make):
        given = {key: value for key, value in make.keywords.items() if value is not None or key not in saved}
        refuse_changes({key: value for key, value in given.items() if key in saved}, saved)
        model = make.func.load_from_checkpoint(path, **loading, **given)  # type: ignore[attr-defined]
    elif {"network", "num_features"} <= saved.keys():
        typed = settings.overrides(config, "model")
        if settings.is_typed("model"):
            typed["network"] = config.model.get("network")
        refuse_changes({key: value for key, value in typed.items() if key != "_target_"}, saved)
        model = EventModel.load_from_checkpoint(path, **loading)  # type: ignore[arg-type]
    elif is_reference(make.func):
        raise ValueError(
            f"ckpt_path: {path} is not of a reference model. Name your own again, as when you trained it: "
            "model=FILE.yaml or model._target_=NAME."
        )
    else:
        model = new(make, data, lambda: saved.get("outputs"))
        model.load_state_dict(checkpoints.read(path)["state_dict"])
    return model


def refuse_changes(given: Settings, saved: Settings) -> None:
    """A setting that is not the checkpoint's is refused, rather than ignored."""
    for key, value in given.items():
        if value is not None and value != saved.get(key):
            raise ValueError(
                f"model.{key} is {saved.get(key)} in the checkpoint, and cannot become {value}. Leave it out."
            )
