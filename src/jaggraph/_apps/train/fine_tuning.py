"""Takes a checkpoint's network and weights for `init_from`. The data module takes its scaling."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from omegaconf import DictConfig

from jaggraph._apps.train import modules
from jaggraph._apps.train.settings import SettingsDict
from jaggraph._apps.train.targets import Factory
from jaggraph.models import EventModel

# The settings of a reference model that its weights were trained with. The data decides its shapes.
_NETWORK_KEYS = ("network", "width", "depth", "k", "dynamic", "heads")
_LAST_LAYER_PREFIX = "output."  # In the state dict of a reference model.


def model_factory(config: DictConfig, saved: SettingsDict) -> Factory:
    """Returns the config's model factory. A reference model gets the network that the checkpoint `saved`."""
    make_model = modules.model_factory(config)
    if not modules.makes_reference_model(make_model):
        return make_model
    if not modules.is_of_reference_model(saved):
        raise ValueError(
            "init_from: that is not a reference model. Name your own again, with model=FILE.yaml."
        )
    typed = modules.typed_model_settings(config)
    modules.refuse_changes(_network_settings(typed), saved)
    keywords = make_model.keywords | _network_settings(saved)
    # A `partial` of Hydra's own `partial` would hide its function and keywords.
    return partial(make_model.func, *make_model.args, **keywords)


def _network_settings(settings: SettingsDict) -> SettingsDict:
    return {key: settings[key] for key in _NETWORK_KEYS if key in settings}


def take_weights(model: LightningModule, saved_weights: Mapping[str, Any]) -> None:
    """Loads a checkpoint's state dict into `model`.

    Every tensor must fit, except that a reference model keeps its new last layer if it has another number
    of outputs.
    """
    initial_weights = model.state_dict()
    new_last_layer = {}
    for name in {**initial_weights, **saved_weights}:
        saved_shape = _shape_in(saved_weights, name)
        new_shape = _shape_in(initial_weights, name)
        if saved_shape == new_shape:
            continue
        if not (isinstance(model, EventModel) and name.startswith(_LAST_LAYER_PREFIX)):
            raise ValueError(
                f"init_from: {name} is {saved_shape} in the checkpoint but {new_shape} in the new model. "
                "Use data and a model with the inputs that it was trained on."
            )
        new_last_layer[name] = initial_weights[name]

    if new_last_layer:
        print(f"The last layer is new, as the model now has {model.hparams['outputs']} output(s).")
    model.load_state_dict({**saved_weights, **new_last_layer})


def _shape_in(state_dict: Mapping[str, Any], name: str) -> list[int] | str:
    """Returns the shape of an entry, or `"absent"`. A module's extra state is no tensor, and gives `[]`."""
    if name not in state_dict:
        return "absent"
    return list(getattr(state_dict[name], "shape", ()))
